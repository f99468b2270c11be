"""Held-out likelihood: the measure that needs no true label."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dimly.arrays import Array
from dimly.fitting.candidates import ENOUGH_LABELS
from dimly.fitting.effort import Stream
from dimly.fitting.recipes import Learners, Recipe
from dimly.fitting.stand_ins import exact_evidence
from dimly.label_model.calibration import Calibration
from dimly.objective.compiled import Criterion, Objective
from dimly.objective.inference import Losses, statement_losses
from dimly.supervision.evidence import Evidence, fingerprint
from dimly.supervision.source import Channels
from dimly.supervision.splitting import StatementFolds

# The standard errors that make a difference in held-out losses clear. Fewer would choose by chance.
CLEAR_ERRORS = 2
# Below so many exact labels a class, a fold that lacks a third of them measures a worse model than is delivered.
_STILL_LEARNING = 40
# More folds then mend that, but on more rows than this they would cost too much time.
_MOST_ROWS = 10_000


@dataclass(frozen=True)
class Trial:
    """A recipe's held-out scores in each fold that was tried, and the loss of each unit."""

    recipe: Recipe
    scores: list[Array]
    losses: Array

    @property
    def total(self) -> float:
        return float(self.losses.sum())


def best_of(trials: Iterable[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.total)


class HeldOut:
    """Folds of statements, with frozen channels. Scores are given for each fold's `rows` only."""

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
        self._held = [self.folds.split(fold)[1] for fold in range(self.n_folds)]
        self._rows = [np.flatnonzero(part.covered()) for part in self._held]

    def rows(self, fold: int) -> Array:
        return self._rows[fold]

    def own_rows(self, fold: int) -> Array:
        """The rows whose own statements the fold holds out, beside those that are only in its groups."""
        held = self._held[fold]
        return np.flatnonzero(held.covered(one for one in held.sources if one.rows is not None))

    @classmethod
    def dealt(cls, evidence: Evidence, channels: Channels, learners: Learners) -> "HeldOut":
        """The fit's own folds, which the same evidence and seed deal again."""
        settings = learners.settings
        fewer = settings.effort.fewer_folds if all(one.groups is None for one in evidence.sources) else 3
        n_rows, n_classes = evidence.covered().sum(), len(evidence.classes)
        n_folds = 5 if n_rows <= settings.effort.five_fold_rows * max(n_classes / 15, 1) else fewer
        n_exact = np.sum(evidence.exact_labels() >= 0)
        if ENOUGH_LABELS <= n_exact <= _STILL_LEARNING * n_classes and n_rows <= _MOST_ROWS:
            n_folds = 5
        if n_rows >= settings.effort.two_fold_rows and all(source.groups is None for source in evidence.sources):
            n_folds = 2
        return cls(evidence, settings.criterion, channels, n_folds, settings.rng(Stream.FOLDS), learners.duplicates)

    def training(self, fold: int, exact_only: bool = False, stand_ins: bool = False) -> Objective:
        if (key := (fold, exact_only, stand_ins)) not in self._training:
            part = self.folds.split(fold)[0]
            part = exact_evidence(part, stand_ins) if exact_only else part
            self._training[key] = Objective(part, self.criterion, self.channels)
        return self._training[key]

    def testing(self, fold: int) -> Objective:
        if fold not in self._testing:
            self._testing[fold] = Objective(self._held[fold].for_testing(self.evidence), channels=self.channels)
        return self._testing[fold]

    def padded(self, fold: int, scores: Array) -> Array:
        """The scores in an array for all rows."""
        full = np.zeros((len(scores), self.evidence.n_rows))
        full[:, self.rows(fold)] = scores
        return full

    def pooled(self, scores: Sequence[Array]) -> Array:
        """Out-of-fold scores for all rows: from the fold that holds out the row's own evidence, or else its group's."""
        full = np.zeros((len(scores[0]), self.evidence.n_rows))
        for fold, part in enumerate(scores):
            full[:, self.rows(fold)] = part
        for fold, part in enumerate(scores):
            own = self.own_rows(fold)
            full[:, own] = part[:, np.searchsorted(self.rows(fold), own)]
        return full

    def losses(self, fold: int, scores: Array) -> Losses:
        return statement_losses(self.testing(fold), self.padded(fold, scores))

    def unit_losses(self, scores: Sequence[Array]) -> Array:
        """The weighted loss of each unit, from the scores of the first few folds; 0 in the other folds."""
        total = np.zeros(self.n_units)
        for fold, fold_scores in enumerate(scores):
            total += self.by_unit(self.losses(fold, fold_scores), fold)
        return total

    def unit_weights(self, fold: int) -> Array:
        """The weight of each unit's statements that test in this fold."""
        losses = statement_losses(self.testing(fold), np.zeros((len(self.evidence.classes), self.evidence.n_rows)))
        of_groups = {name: np.ones(len(values)) for name, values in losses.of_groups.items()}
        return self.by_unit(replace(losses, of_rows=np.ones(len(losses.of_rows)), of_groups=of_groups), fold)

    def by_unit(self, losses: Losses, fold: int | None = None) -> Array:
        """Each unit's weighted loss, from the losses of one fold's statements or of all."""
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
    """`pooled` are out-of-fold scores of `rows`. Those by fold are kept with their sources' fingerprints."""

    rows: Array
    pooled: Array
    scores: list[Array] = field(default_factory=list)
    fingerprints: list[tuple[str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, held_out: HeldOut, scores: list[Array], sample: Array | None) -> "FoldScores":
        rows = np.flatnonzero(held_out.evidence.covered())
        pooled = held_out.pooled(scores)[:, rows]
        if sample is not None:
            return cls(sample[rows], pooled)
        return cls(rows, pooled, scores, list(map(fingerprint, held_out.evidence.sources)))

    def under(self, calibration: Calibration) -> "FoldScores":
        return replace(self, pooled=calibration(self.pooled), scores=list(map(calibration, self.scores)))

    def over(self, scores: Array, wanted: Array) -> Array:
        """The scores, with the out-of-fold ones in their place on the wanted rows."""
        scores, kept = scores.copy(), wanted[self.rows]
        scores[:, self.rows[kept]] = self.pooled[:, kept]
        return scores


def excess(losses: Array, reference: Array) -> tuple[float, float]:
    """How much larger one model's total loss is than another's, and the standard error of that."""
    gaps = losses - reference
    return float(gaps.sum()), float(gaps.std() * np.sqrt(len(gaps)))
