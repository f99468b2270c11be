"""All that a fit found. The estimators, diagnosis, saving and Dask share it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.utils import _safe_indexing

from dimly.archive import ROUNDED, UNSAVED, stored
from dimly.arrays import Array, Label, Matrix, digest, safe_log, softmax
from dimly.errors import DimlyError
from dimly.features.columns import holds_lists
from dimly.features.encoder import Encoder, as_table, table_for_pipeline
from dimly.features.vectors import stacked_cells
from dimly.findings import Finding
from dimly.fitting.examples import Points
from dimly.fitting.gate import Gate
from dimly.fitting.heldout import FoldScores
from dimly.fitting.new_rows import recognised
from dimly.fitting.recipes import Recipe
from dimly.fitting.tuned import Tuned, texts_of
from dimly.kinds.rules import SILENCE
from dimly.label_model.calibration import Calibration
from dimly.label_model.model import LabelModel
from dimly.models.base import Predictor
from dimly.monitoring.familiarity import Familiarity
from dimly.monitoring.profile import Profile, Reference, Seen, sampled_rows
from dimly.monitoring.reading import Reading
from dimly.objective.compiled import Objective
from dimly.objective.inference import refuse_contradictions
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import classes_of, resolve
from dimly.supervision.source import Learnt
from dimly.supervision.target import Target, one_class

# The accuracy that accepted labels must reach, unless another is asked for.
USUAL_TARGET = 0.95
# New rows are read so many at a time, to bound the memory.
_CHUNK = 20_000


class Settled(NamedTuple):
    """Labels that were fixed for the first rows without their exact ones: numbers of `classes`, or -1.

    The `accepted` ones have been shown to reach `accuracy`.
    """

    labels: Array
    classes: Sequence[Label]
    accepted: Array | None = None
    accuracy: float | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class State(ABC):
    """What every fitted estimator has. `probabilities` and `posterior` are the training rows', by row and class."""

    encoder: Encoder
    recipes: list[Recipe]
    principle: str
    alpha: float
    classes: tuple[Label, ...]
    probabilities: Array = field(metadata=ROUNDED)
    posterior: Array = field(metadata=ROUNDED)
    converged: bool
    n_iter: int
    objective: float
    findings: list[Finding] = field(default_factory=list)
    # The columns that identify a row, for `dimly predict`.
    id_columns: tuple[str, ...] = ()
    # The decimal mark and the order of dates in the file that it was fitted on.
    conventions: dict[str, str] = field(default_factory=dict)
    # For "labels" and "predictions": lines of a target and each class's least confidence. And the job's own target.
    thresholds: dict[str, Array] = field(default_factory=dict)
    accuracy: float = USUAL_TARGET
    # The voters who answered nearly all rows. The thresholds for labels do not hold without them.
    regular_voters: list[str] = field(default_factory=list)
    # Whether the newest checks have ended a guarantee that the rows before them gave.
    has_lapsed: bool = False
    familiarity: Familiarity = field(default_factory=Familiarity)
    profile: Profile = field(default_factory=Profile)
    seed: int | None = field(default=None, metadata=UNSAVED)
    # The estimator's parameters at the fit. A warm start needs the same ones.
    parameters: str = field(default="", metadata=UNSAVED)
    takes_rows_as_given: bool = field(default=False, metadata=UNSAVED)
    # With `warm_start`, the encoded rows too: reading text again would be most of a refit.
    encoded: Matrix = field(default=None, metadata=UNSAVED)

    @property
    @abstractmethod
    def target(self) -> Target: ...

    @property
    @abstractmethod
    def keyword_columns(self) -> list[str] | None:
        """Where the model's keywords are matched; None where it has none."""

    @property
    @abstractmethod
    def voters(self) -> dict[str, bool]:
        """Those that the model knows, each with whether it is a rule. Keywords are none of them."""

    @abstractmethod
    def probabilities_of(self, X: Any, owner: str = "the model") -> Array:
        """By row and class, from the features alone."""

    @abstractmethod
    def posterior_of(self, y: Supervision, probabilities: Array, X: Any) -> Array:
        """The probabilities of new rows, given also what `y` and the model's own keywords say of them."""

    @property
    def untuned(self) -> Self:
        """The state without a tuned transformer. The label model and the drift test were fitted to that."""
        return self

    def with_tuning(self, probabilities: Array, X: Any) -> Array:
        """Return the delivered probabilities of the rows, given those of `untuned`."""
        return probabilities

    @property
    def notes(self) -> list[str]:
        return [finding.text for finding in self.findings if finding.warns]

    @property
    def reference(self) -> Reference:
        """What new rows are compared with."""
        return Reference(self.encoder, self.target, self.profile, self.familiarity)

    def with_reference(
        self, table: Any, is_taught: Array, probabilities: Array | None = None, kept: Familiarity | None = None
    ) -> Self:
        """Return the state with summaries of the training rows. Pass `probabilities` where they are only a sample."""
        own = self.probabilities if probabilities is None else probabilities
        known = replace(self, familiarity=kept or Familiarity.fit(self.encoder, table, own.argmax(axis=1), is_taught))
        return known.measured_on(table, np.arange(len(own)), own, self._held_out if probabilities is None else None)

    @property
    def _held_out(self) -> Array | None:
        """The training rows' probabilities from fits without them, where there were any."""
        return None

    def measured_on(self, table: Any, rows: Array, probabilities: Array, held_out: Array | None) -> Self:
        """With these of the table's rows as what new rows are compared with."""
        if not self.encoder.n_columns:
            return self
        rows = rows[sampled_rows(len(rows))]
        seen = self.seen(_safe_indexing(table, rows), probabilities[rows])
        return replace(
            self, profile=Profile.of(seen, None if held_out is None else held_out[rows], self.target, self.encoder)
        )

    def _as_table(self, X: Any) -> Any:
        return as_table(table_for_pipeline(X) if self.takes_rows_as_given else X, self.encoder.n_columns)

    def _read(self, X: Any, owner: str) -> Iterator[Reading]:
        if X is None:
            raise DimlyError("X is None, so there are no rows to judge. Give X.")
        table = self.encoder.in_training_order(self._as_table(X), owner)
        for start in range(0, table.shape[0], _CHUNK):
            part = table if table.shape[0] <= _CHUNK else _safe_indexing(table, slice(start, start + _CHUNK))
            yield Reading.of(self.encoder, part)

    def _is_unfamiliar(self, rows: Reading) -> Array:
        return self.familiarity.unfamiliar(rows) & bool(self.encoder.n_columns)

    def unfamiliar(self, X: Any, owner: str = "the model") -> Array:
        return np.concatenate([self._is_unfamiliar(rows) for rows in self._read(X, owner)])

    def seen(self, X: Any, probabilities: Array) -> Seen:
        rows = Reading.joined(list(self._read(X, "the model")))
        return Seen(rows, probabilities, self._is_unfamiliar(rows))

    def sample_of(self, X: Any, probabilities: Array | None = None) -> Seen:
        """Return as many of the rows as the drift test takes."""
        if X is None:
            raise DimlyError("X is None, so there are no rows to judge. Give X.")
        rows = sampled_rows(self._as_table(X).shape[0])
        part = _safe_indexing(X if self.takes_rows_as_given else self._as_table(X), rows)
        return self.seen(part, self.probabilities_of(part) if probabilities is None else probabilities[rows])

    def accepted(self, probabilities: Array, of: str, accuracy: float | None = None) -> Array:
        """Which new rows are sure enough. An accuracy between two that were kept gets the stricter one's thresholds."""
        lines = [one for one in self.thresholds.get(of, ()) if one[0] >= (accuracy or self.accuracy) - 1e-9]
        if not lines:
            return np.zeros(len(probabilities), dtype=bool)
        return np.asarray(self.target.confidence(probabilities) >= self.target.decided(probabilities) @ lines[0][1:])

    def _encoded(self, X: Any, owner: str) -> Matrix:
        if X is None:
            raise DimlyError("X is None, so there are no rows to predict. The training rows are in posterior_.")
        if self.takes_rows_as_given:
            return X
        table = self.encoder.in_training_order(as_table(X, self.encoder.n_columns), owner)
        return self.encoder.transform(table, np.float32 if table.shape[0] * self.encoder.width > 2e7 else float)


@stored("fit_state")
@dataclass(frozen=True, eq=False, kw_only=True)
class FitState(State):
    """One class a row. `objective` is the leading model's."""

    predictor: Predictor
    calibration: Calibration = field(default_factory=Calibration)
    label_model: LabelModel = field(default_factory=LabelModel)
    # The exact labels' own model, where weak sources stand beside them.
    baseline: list[Recipe] = field(default_factory=list)
    # The classes from lowest to highest, where they are ordered.
    order: tuple[Label, ...] = ()
    # The class of rows that belong to none of the others; and where there are features, what finds those rows.
    other: Label | None = None
    gate: Gate | None = None
    tuned: Tuned | None = None
    # What the posterior is held to.
    settled: Settled | None = field(default=None, metadata=UNSAVED)
    # What lets a diagnosis reuse the fit's folds: their scores before the gate, and a digest of the rows.
    folds: FoldScores | None = field(default=None, metadata=UNSAVED)
    digest: str = field(default="", metadata=UNSAVED)

    @property
    def target(self) -> Target:
        return one_class(self.classes, self.order)

    @property
    def sources(self) -> dict[str, Learnt]:
        """By name, what the fit learnt of each source."""
        return self.label_model.sources

    @property
    def keyword_columns(self) -> list[str] | None:
        found = [one.numbers.get("columns", []) for one in self.sources.values() if "phrases" in one.numbers]
        return [name for names in found for name in names] if found else None

    @property
    def voters(self) -> dict[str, bool]:
        return {
            str(voter): "answer_weights" in one.numbers
            for one in self.sources.values()
            for voter in one.voters
            if voter not in (None, SILENCE) and "phrases" not in one.numbers
        }

    @property
    def _held_out(self) -> Array | None:
        """The folds' scores are from before the gate, so they say nothing of `other`."""
        if self.folds is None or self.gate is not None:
            return None
        every = np.ones(len(self.probabilities), dtype=bool)
        return np.asarray(softmax(self.folds.over(safe_log(self.probabilities.T), every)).T)

    @property
    def dependence(self) -> float:
        return max((learnt.numbers.get("dependence", 0.0) for learnt in self.sources.values()), default=0.0)

    @property
    def scaled_recipes(self) -> list[Recipe]:
        """The recipes with the calibration's scale in their weights."""
        return [replace(one, weight=one.weight * self.calibration.scale) for one in self.recipes]

    def scores(self, X: Any, owner: str = "the model") -> Array:
        """Classes by rows, from the features alone."""
        scores = self.scores_of_encoded(encoded := self._encoded(X, owner))
        scores = scores if self.gate is None else self.gate(scores, Points.of(self.encoder, encoded))
        return scores if self.tuned is None else safe_log(self.with_tuning(softmax(scores).T, X).T)

    @property
    def untuned(self) -> Self:
        if self.tuned is None:
            return self
        return replace(self, tuned=None, probabilities=self.tuned.frozen[: len(self.probabilities)])

    def with_tuning(self, probabilities: Array, X: Any) -> Array:
        if self.tuned is None:
            return probabilities
        return self.tuned.joined(probabilities, texts_of(self.encoder, self._as_table(X)))

    def scores_of_encoded(self, encoded: Matrix) -> Array:
        """Before the gate."""
        return self.calibration(self.predictor.scores(encoded).astype(float, copy=False))

    def probabilities_of(self, X: Any, owner: str = "the model") -> Array:
        return np.ascontiguousarray(softmax(self.scores(X, owner)).T)

    def posterior_of(self, y: Supervision, probabilities: Array, X: Any) -> Array:
        # In files, classes are text.
        is_text = any(isinstance(label, str) for label in classes_of(y))
        evidence = resolve(y, len(probabilities), list(map(str, self.classes)) if is_text else self.classes)
        evidence, channels = recognised(evidence, self.sources, self.classes, self.encoder, X)
        objective = Objective(evidence, channels=channels)
        refuse_contradictions(objective)
        posterior = self.label_model.posterior(evidence, channels, safe_log(probabilities.T), objective)
        return np.ascontiguousarray(posterior.T)

    def with_fixed_labels(self, settled: Settled, is_exact: Array) -> "FitState":
        """Return the state whose posterior gives these labels, except on the rows that have an exact label."""
        padding = 0, len(self.posterior) - len(settled.labels)
        numbers = np.append(pd.Index(self.classes, dtype=object).get_indexer(settled.classes), -1)
        labels = np.pad(numbers[settled.labels], padding, constant_values=-1)
        posterior = self.target.favouring(self.posterior, np.where(np.pad(is_exact, padding), -1, labels))
        return replace(self, settled=settled._replace(labels=labels, classes=self.classes), posterior=posterior)

    def is_of(self, table: Any) -> bool:
        """Whether these are the very rows that it was fitted on."""
        return bool(self.digest) and self.digest == digest_of(self.encoder.in_training_order(table))

    def check_shares_have_meaning(self) -> None:
        if self.dependence > 0:
            raise DimlyError(
                f"With dependence={self.dependence:g} the rows' outputs only rank them, so they give no prevalence. "
                "Use predict_presence, or fit with dependence=0."
            )


def digest_of(table: Any) -> str:
    if not isinstance(table, pd.DataFrame):
        return digest([table])
    return digest(
        stacked_cells(column)
        if holds_lists(column)
        else pd.util.hash_pandas_object(column, index=False, categorize=False).to_numpy()
        for _, column in table.items()
    )
