"""Score models by the likelihood of held-out evidence, which needs no true label."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dimly.arrays import Array
from dimly.fitting.candidates import MIN_LABELS_FOR_SEARCH
from dimly.fitting.effort import Stream
from dimly.fitting.recipes import Learners, Recipe
from dimly.fitting.stand_ins import exact_evidence
from dimly.label_model.calibration import Calibration
from dimly.objective.compiled import Criterion, Objective
from dimly.objective.inference import Losses, statement_losses
from dimly.supervision.evidence import Evidence, fingerprint
from dimly.supervision.source import Channels
from dimly.supervision.splitting import StatementFolds

# The number of standard errors at which a difference in held-out loss is significant. Fewer would choose by chance.
SIGNIFICANT_STANDARD_ERRORS = 2
# Up to this many exact labels per class, five folds are used: holding out a third would understate the final model.
_FEW_LABELS_PER_CLASS = 40
# On more rows with evidence than this, those extra folds would cost too much time.
_MAX_ROWS_FOR_EXTRA_FOLDS = 10_000


@dataclass(frozen=True)
class Trial:
    """The cross-validation result of one recipe.

    `scores` has the held-out scores of each fold that was fitted, and `losses` the loss of each held-out unit.
    """

    recipe: Recipe
    scores: list[Array]
    losses: Array

    @property
    def total(self) -> float:
        """The total held-out loss."""
        return float(self.losses.sum())


def best_of(trials: Iterable[Trial]) -> Trial:
    """Return the trial with the lowest total held-out loss."""
    return min(trials, key=lambda trial: trial.total)


class HeldOut:
    """Cross-validation folds of the statements, with their training and test objectives under fixed channels.

    A unit is a set of statements that are held out together, such as all those about one row. Losses are summed by
    unit. A fold's scores have shape (n_classes, len(rows(fold))).
    """

    def __init__(
        self,
        evidence: Evidence,
        criterion: Criterion,
        channels: Channels,
        n_folds: int,
        rng: np.random.Generator,
        duplicates: Array | None,
    ) -> None:
        self.evidence, self.criterion, self.channels = evidence, criterion, channels
        self.folds = StatementFolds(evidence, n_folds, rng, duplicates)
        self.n_folds, self.n_units = self.folds.n_folds, self.folds.n_units
        self._training: dict[tuple[int, bool, bool], Objective] = {}
        self._testing: dict[int, Objective] = {}
        self._held_evidence = [self.folds.split(fold)[1] for fold in range(self.n_folds)]
        self._rows = [np.flatnonzero(part.covered()) for part in self._held_evidence]

    def rows(self, fold: int) -> Array:
        """Return the positions of the rows that are in any statement that the fold holds out."""
        return self._rows[fold]

    def single_rows_of(self, fold: int) -> Array:
        """Return the rows whose single-row statements the fold holds out, without those that are only in its groups."""
        held_evidence = self._held_evidence[fold]
        return np.flatnonzero(
            held_evidence.covered(source for source in held_evidence.sources if source.rows is not None)
        )

    @classmethod
    def for_fit(cls, evidence: Evidence, channels: Channels, learners: Learners) -> "HeldOut":
        """Split the evidence into the folds that a fit uses: two, three or five, by the amount of evidence.

        The same evidence, settings and seed always give the same folds.
        """
        settings = learners.settings
        fewer_folds = settings.effort.fewer_folds if all(source.groups is None for source in evidence.sources) else 3
        n_rows, n_classes = evidence.covered().sum(), len(evidence.classes)
        n_folds = 5 if n_rows <= settings.effort.five_fold_rows * max(n_classes / 15, 1) else fewer_folds
        n_exact = np.sum(evidence.exact_labels() >= 0)
        if (
            MIN_LABELS_FOR_SEARCH <= n_exact <= _FEW_LABELS_PER_CLASS * n_classes
            and n_rows <= _MAX_ROWS_FOR_EXTRA_FOLDS
        ):
            n_folds = 5
        if n_rows >= settings.effort.two_fold_rows and all(source.groups is None for source in evidence.sources):
            n_folds = 2
        return cls(evidence, settings.criterion, channels, n_folds, settings.rng(Stream.FOLDS), learners.duplicates)

    def training_objective(self, fold: int, exact_only: bool = False, stand_ins: bool = False) -> Objective:
        """Return the cached objective of the evidence outside the fold.

        `exact_only` leaves out the weak sources, and `stand_ins` then adds pseudo-labels for classes without an exact
        label.
        """
        if (key := (fold, exact_only, stand_ins)) not in self._training:
            part = self.folds.split(fold)[0]
            part = exact_evidence(part, stand_ins) if exact_only else part
            self._training[key] = Objective(part, self.criterion, self.channels)
        return self._training[key]

    def test_objective(self, fold: int) -> Objective:
        """Return the cached likelihood objective of the fold's held-out statements."""
        if fold not in self._testing:
            self._testing[fold] = Objective(
                self._held_evidence[fold].for_testing(self.evidence), channels=self.channels
            )
        return self._testing[fold]

    def padded(self, fold: int, scores: Array) -> Array:
        """Expand a fold's scores to shape (n_classes, n_rows), with zeros for the rows outside the fold."""
        full = np.zeros((len(scores), self.evidence.n_rows))
        full[:, self.rows(fold)] = scores
        return full

    def pooled(self, scores: Sequence[Array]) -> Array:
        """Merge the folds' scores into out-of-fold scores of shape (n_classes, n_rows).

        A row takes the fold that holds out its single-row statements, or else one that holds out its group. Rows in no
        fold get zeros.
        """
        full = np.zeros((len(scores[0]), self.evidence.n_rows))
        for fold, part in enumerate(scores):
            full[:, self.rows(fold)] = part
        for fold, part in enumerate(scores):
            single_rows = self.single_rows_of(fold)
            full[:, single_rows] = part[:, np.searchsorted(self.rows(fold), single_rows)]
        return full

    def losses(self, fold: int, scores: Array) -> Losses:
        """Return the losses of the fold's held-out statements under the fold's scores."""
        return statement_losses(self.test_objective(fold), self.padded(fold, scores))

    def unit_losses(self, scores: Sequence[Array]) -> Array:
        """Return each unit's weighted held-out loss.

        `scores` may cover only the first few folds. The units of the other folds then get 0.
        """
        total = np.zeros(self.n_units)
        for fold, fold_scores in enumerate(scores):
            total += self.by_unit(self.losses(fold, fold_scores), fold)
        return total

    def unit_weights(self, fold: int) -> Array:
        """Return for each unit the total weight of its statements that this fold tests."""
        losses = statement_losses(
            self.test_objective(fold), np.zeros((len(self.evidence.classes), self.evidence.n_rows))
        )
        of_groups = {name: np.ones(len(values)) for name, values in losses.of_groups.items()}
        return self.by_unit(replace(losses, of_rows=np.ones(len(losses.of_rows)), of_groups=of_groups), fold)

    def by_unit(self, losses: Losses, fold: int | None = None) -> Array:
        """Sum the statements' weighted losses by unit. They are one fold's, or all statements' if `fold` is None."""
        unit_of_row = np.zeros(self.evidence.n_rows, dtype=int)
        for source in self.evidence.observed:
            if source.rows is not None:
                unit_of_row[source.rows] = self.folds.unit_of[source.name]
        total = np.bincount(unit_of_row, losses.of_rows * losses.row_weights, minlength=self.n_units)
        for name, values in losses.of_groups.items():
            units = self.folds.unit_of[name]
            units = units if fold is None else units[self.folds.fold_of_unit[units] == fold]
            total += np.bincount(units, values * losses.group_weights[name], minlength=self.n_units)
        return total


@dataclass(frozen=True)
class FoldScores:
    """The out-of-fold scores that a fit keeps, for its posterior, a diagnosis and warm refits.

    `pooled` has a column for each of `rows`. `scores` has the scores by fold, and `fingerprints` identifies the sources
    that those folds were made from. Both are empty where the folds cannot be reused, as after a search on a sample.
    """

    rows: Array
    pooled: Array
    scores: list[Array] = field(default_factory=list)
    fingerprints: list[tuple[str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, held_out: HeldOut, scores: list[Array], sample: Array | None) -> "FoldScores":
        """Pool the folds' scores of the rows that have evidence.

        If the folds were made from a sample, `sample` has its rows' positions in the whole table.
        """
        rows = np.flatnonzero(held_out.evidence.covered())
        pooled = held_out.pooled(scores)[:, rows]
        if sample is not None:
            return cls(sample[rows], pooled)
        return cls(rows, pooled, scores, list(map(fingerprint, held_out.evidence.sources)))

    def calibrated(self, calibration: Calibration) -> "FoldScores":
        """Return a copy with the calibration applied to all scores."""
        return replace(self, pooled=calibration(self.pooled), scores=list(map(calibration, self.scores)))

    def substitute_into(self, scores: Array, wanted: Array) -> Array:
        """Return a copy of `scores` with out-of-fold scores, where there are any, on the rows in the mask `wanted`."""
        scores, kept = scores.copy(), wanted[self.rows]
        scores[:, self.rows[kept]] = self.pooled[:, kept]
        return scores


def paired_difference(losses: Array, reference: Array) -> tuple[float, float]:
    """Return the sum of the paired differences `losses - reference`, and the standard error of that sum."""
    differences = losses - reference
    return float(differences.sum()), float(differences.std() * np.sqrt(len(differences)))
