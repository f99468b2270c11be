"""Hold everything that a fit has learnt, for the estimators, diagnosis, saving and Dask."""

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
from dimly.features.vectors import stack_vectors
from dimly.findings import Finding
from dimly.fitting.examples import Points
from dimly.fitting.gate import Gate
from dimly.fitting.heldout import FoldScores
from dimly.fitting.new_rows import match_to_fitted_sources
from dimly.fitting.recipes import Recipe
from dimly.fitting.tuned import Tuned, texts_of
from dimly.kinds.rules import FALLBACK_RULE
from dimly.label_model.calibration import Calibration
from dimly.label_model.model import LabelModel
from dimly.models.base import Predictor
from dimly.monitoring.familiarity import Familiarity
from dimly.monitoring.profile import DriftReference, Profile, ScoredRows, monitoring_sample
from dimly.monitoring.reading import MonitoredRows
from dimly.objective.compiled import Objective
from dimly.objective.inference import check_no_contradictions
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import classes_of, resolve_evidence
from dimly.supervision.source import FittedSource
from dimly.supervision.target import Target, single_label_target

# The default accuracy that accepted labels must reach.
DEFAULT_TARGET_ACCURACY = 0.95
# The number of new rows that monitoring reads at a time, to bound the memory.
_CHUNK = 20_000


class FixedLabels(NamedTuple):
    """Labels that were fixed earlier for the table's first rows, without using those rows' exact labels.

    `labels` holds indices into `classes`, or -1 where no label is fixed. The labels in the mask `accepted` have been
    shown to reach `accuracy`.
    """

    labels: Array
    classes: Sequence[Label]
    accepted: Array | None = None
    accuracy: float | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class State(ABC):
    """The fitted state that every estimator has.

    `probabilities` (from the features alone) and `posterior` (given the evidence too) are the training rows', with
    shape (n_rows, n_classes). In the methods, `owner` is the name that error messages give the model.
    """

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
    # For "labels" and "predictions", a table: each line is a target accuracy, then each class's confidence threshold.
    thresholds: dict[str, Array] = field(default_factory=dict)
    # The job's target accuracy.
    accuracy: float = DEFAULT_TARGET_ACCURACY
    # The voters who answered nearly all rows. The thresholds for labels do not hold without them.
    regular_voters: list[str] = field(default_factory=list)
    # Whether the newest checks have contradicted an accuracy guarantee that was established on earlier rows.
    has_lapsed: bool = False
    # The out-of-distribution detector, and the training rows' summary for the drift test.
    familiarity: Familiarity = field(default_factory=Familiarity)
    profile: Profile = field(default_factory=Profile)
    seed: int | None = field(default=None, metadata=UNSAVED)
    # The estimator's parameters at the fit. A warm start needs the same ones.
    parameters: str = field(default="", metadata=UNSAVED)
    # Whether the model is a user's pipeline, which takes X unencoded.
    takes_rows_as_given: bool = field(default=False, metadata=UNSAVED)
    # The encoded training rows, kept with `warm_start`: encoding text again would take most of a refit's time.
    encoded: Matrix = field(default=None, metadata=UNSAVED)

    @property
    @abstractmethod
    def target(self) -> Target:
        """The `Target` that turns probabilities into labels."""

    @property
    @abstractmethod
    def keyword_columns(self) -> list[str] | None:
        """The names of the columns in which the model's keywords are matched, or None if it has no keywords."""

    @property
    @abstractmethod
    def voters(self) -> dict[str, bool]:
        """The names of the voters that the model knows, each mapped to whether it is a rule. Keywords are left out."""

    @abstractmethod
    def probabilities_of(self, X: Any, owner: str = "the model") -> Array:
        """Return the class probabilities of X from the features alone, with shape (n_rows, n_classes)."""

    @abstractmethod
    def posterior_of(self, y: Supervision, probabilities: Array, X: Any) -> Array:
        """Return the posterior of new rows, given their feature-based `probabilities` and the evidence `y`.

        The model's own keywords are matched in X, and count as evidence too.
        """

    @property
    def untuned(self) -> Self:
        """The state without its fine-tuned transformer, to which the label model and the drift test were fitted."""
        return self

    def with_tuning(self, probabilities: Array, X: Any) -> Array:
        """Return the `probabilities` that `untuned` gives X, averaged with the fine-tuned model's if it is used."""
        return probabilities

    @property
    def notes(self) -> list[str]:
        """The texts of the findings that are warnings."""
        return [finding.text for finding in self.findings if finding.warns]

    @property
    def reference(self) -> DriftReference:
        """The summaries of the training rows that the drift test compares new rows with."""
        return DriftReference(self.encoder, self.target, self.profile, self.familiarity)

    def with_monitoring_reference(
        self, table: Any, is_taught: Array, probabilities: Array | None = None, kept: Familiarity | None = None
    ) -> Self:
        """Return the state with summaries of the training rows, for detecting drift and out-of-distribution rows.

        `is_taught` marks the rows that the model learnt from. If `table` is only a sample of the training rows, pass
        the sample's `probabilities`. `kept` is an earlier out-of-distribution detector to reuse.
        """
        row_probabilities = self.probabilities if probabilities is None else probabilities
        state = replace(
            self, familiarity=kept or Familiarity.fit(self.encoder, table, row_probabilities.argmax(axis=1), is_taught)
        )
        return state.with_drift_profile(
            table,
            np.arange(len(row_probabilities)),
            row_probabilities,
            self._out_of_fold_probabilities if probabilities is None else None,
        )

    @property
    def _out_of_fold_probabilities(self) -> Array | None:
        """The training rows' out-of-fold probabilities, or None if the fit has none."""
        return None

    def with_drift_profile(self, table: Any, rows: Array, probabilities: Array, held_out: Array | None) -> Self:
        """Return the state with its drift profile computed from these `rows` of the table, or from a sample of them.

        `probabilities` and the out-of-fold `held_out` cover the whole table. A model without features is unchanged.
        """
        if not self.encoder.n_columns:
            return self
        rows = rows[monitoring_sample(len(rows))]
        seen = self.drift_input(_safe_indexing(table, rows), probabilities[rows])
        return replace(
            self, profile=Profile.of(seen, None if held_out is None else held_out[rows], self.target, self.encoder)
        )

    @property
    def label_probabilities(self) -> Array:
        """The probabilities that the training rows' labels follow: the posterior if there is one, else the model's."""
        return self.posterior if len(self.posterior) else self.probabilities

    def _as_table(self, X: Any) -> Any:
        """Convert X to the table that the encoder reads, for a comparison with the training rows."""
        if X is None:
            raise DimlyError("X is None, so there are no rows to compare with the training rows. Give X.")
        return as_table(table_for_pipeline(X) if self.takes_rows_as_given else X, self.encoder.n_columns)

    def _read(self, X: Any, owner: str) -> Iterator[MonitoredRows]:
        """Yield the rows of X in chunks, each as the `MonitoredRows` that monitoring works on."""
        table = self.encoder.align_columns(self._as_table(X), owner)
        for start in range(0, table.shape[0], _CHUNK):
            part = table if table.shape[0] <= _CHUNK else _safe_indexing(table, slice(start, start + _CHUNK))
            yield MonitoredRows.of(self.encoder, part)

    def _is_unfamiliar(self, rows: MonitoredRows) -> Array:
        """Return a mask of the out-of-distribution rows. Without features there are none."""
        return self.familiarity.is_unfamiliar(rows) & bool(self.encoder.n_columns)

    def unfamiliar(self, X: Any, owner: str = "the model") -> Array:
        """Return a mask of the rows of X that are out of the training rows' distribution."""
        return np.concatenate([self._is_unfamiliar(rows) for rows in self._read(X, owner)])

    def drift_input(self, X: Any, probabilities: Array) -> ScoredRows:
        """Return the drift test's input for all rows of X: readings, probabilities and out-of-distribution mask."""
        rows = MonitoredRows.concatenate(list(self._read(X, "the model")))
        return ScoredRows(rows, probabilities, self._is_unfamiliar(rows))

    def sampled_drift_input(self, X: Any, probabilities: Array | None = None) -> ScoredRows:
        """Return the drift test's input for X, sampled down to as many rows as the test takes.

        `probabilities` are those of all rows of X. If None, they are predicted for the sample.
        """
        rows = monitoring_sample(self._as_table(X).shape[0])
        part = _safe_indexing(X if self.takes_rows_as_given else self._as_table(X), rows)
        return self.drift_input(part, self.probabilities_of(part) if probabilities is None else probabilities[rows])

    def accepted(self, probabilities: Array, of: str, accuracy: float | None = None) -> Array:
        """Return a mask of the rows whose confidence reaches their class's threshold for the target accuracy.

        `of` is "labels" or "predictions". `accuracy` defaults to the model's own target. An accuracy between two stored
        targets gets the stricter one's thresholds, and one above them all accepts no row.
        """
        eligible = [line for line in self.thresholds.get(of, ()) if line[0] >= (accuracy or self.accuracy) - 1e-9]
        if not eligible:
            return np.zeros(len(probabilities), dtype=bool)
        return np.asarray(
            self.target.confidence(probabilities) >= self.target.predicted_mask(probabilities) @ eligible[0][1:]
        )

    def _encoded(self, X: Any, owner: str) -> Matrix:
        """Return X as the predictor takes it: encoded, or unchanged for a user's pipeline."""
        if X is None:
            raise DimlyError("X is None, so there are no rows to predict. The training rows are in posterior_.")
        if self.takes_rows_as_given:
            return X
        table = self.encoder.align_columns(as_table(X, self.encoder.n_columns), owner)
        return self.encoder.transform(table, np.float32 if table.shape[0] * self.encoder.width > 2e7 else float)


@stored("fit_state")
@dataclass(frozen=True, eq=False, kw_only=True)
class FitState(State):
    """The fitted state of a model that gives each row one class. `objective` is the leading model's final loss."""

    predictor: Predictor
    calibration: Calibration = field(default_factory=Calibration)
    label_model: LabelModel = field(default_factory=LabelModel)
    # The recipes of the model on the exact labels alone, where there are weak sources too.
    baseline: list[Recipe] = field(default_factory=list)
    # The classes from lowest to highest, where they are ordered.
    order: tuple[Label, ...] = ()
    # The class of rows that belong to no other class, and, where there are features, the detector of those rows.
    other: Label | None = None
    gate: Gate | None = None
    tuned: Tuned | None = None
    # The labels that `with_fixed_labels` has made the posterior give.
    fixed_labels: FixedLabels | None = field(default=None, metadata=UNSAVED)
    # For a diagnosis to reuse: the out-of-fold scores before the gate, and a hash of the training rows.
    folds: FoldScores | None = field(default=None, metadata=UNSAVED)
    digest: str = field(default="", metadata=UNSAVED)

    @property
    def target(self) -> Target:
        """The `Target` that picks the likeliest class, or the median of ordered classes."""
        return single_label_target(self.classes, self.order)

    @property
    def sources(self) -> dict[str, FittedSource]:
        """What the fit learnt about each source, by the source's name."""
        return self.label_model.sources

    @property
    def keyword_columns(self) -> list[str] | None:
        """The names of the columns in which the model's keywords are matched, or None if it has no keywords."""
        column_lists = [
            learnt.numbers.get("columns", []) for learnt in self.sources.values() if "phrases" in learnt.numbers
        ]
        return [name for names in column_lists for name in names] if column_lists else None

    @property
    def voters(self) -> dict[str, bool]:
        """The names of the model's voters, each mapped to whether it is a rule."""
        return {
            str(voter): "answer_weights" in learnt.numbers
            for learnt in self.sources.values()
            for voter in learnt.voters
            if voter not in (None, FALLBACK_RULE) and "phrases" not in learnt.numbers
        }

    @property
    def _out_of_fold_probabilities(self) -> Array | None:
        """The training rows' probabilities, out of fold where available, or None if the fit kept no folds.

        It is None with a gate too: the folds' scores precede the gate, so they say nothing about `other`.
        """
        if self.folds is None or self.gate is not None:
            return None
        all_rows = np.ones(len(self.probabilities), dtype=bool)
        return np.asarray(softmax(self.folds.substitute_into(safe_log(self.probabilities.T), all_rows)).T)

    @property
    def dependence(self) -> float:
        """The largest within-group dependence that was given or chosen for any source, or 0."""
        return max((learnt.numbers.get("dependence", 0.0) for learnt in self.sources.values()), default=0.0)

    @property
    def scaled_recipes(self) -> list[Recipe]:
        """The recipes, with their weights multiplied by the calibration's scale."""
        return [replace(recipe, weight=recipe.weight * self.calibration.scale) for recipe in self.recipes]

    def scores(self, X: Any, owner: str = "the model") -> Array:
        """Return the logits of X from the features alone, with shape (n_classes, n_rows).

        They include the calibration, the gate and the fine-tuned model.
        """
        scores = self.scores_of_encoded(encoded := self._encoded(X, owner))
        scores = scores if self.gate is None else self.gate(scores, Points.of(self.encoder, encoded))
        return scores if self.tuned is None else safe_log(self.with_tuning(softmax(scores).T, X).T)

    @property
    def untuned(self) -> Self:
        """The state without its fine-tuned transformer, with the frozen model's probabilities."""
        if self.tuned is None:
            return self
        return replace(self, tuned=None, probabilities=self.tuned.frozen[: len(self.probabilities)])

    def with_tuning(self, probabilities: Array, X: Any) -> Array:
        """Return the frozen model's `probabilities` of X, averaged with the fine-tuned model's if it is used."""
        if self.tuned is None:
            return probabilities
        return self.tuned.averaged_with(probabilities, texts_of(self.encoder, self._as_table(X)))

    def scores_of_encoded(self, encoded: Matrix) -> Array:
        """Return the calibrated logits of encoded rows, before the gate and the fine-tuned model are applied."""
        return self.calibration(self.predictor.scores(encoded).astype(float, copy=False))

    def probabilities_of(self, X: Any, owner: str = "the model") -> Array:
        """Return the softmax of `scores`, with shape (n_rows, n_classes)."""
        return np.ascontiguousarray(softmax(self.scores(X, owner)).T)

    def posterior_of(self, y: Supervision, probabilities: Array, X: Any) -> Array:
        """Return the label model's posterior for new rows, or raise DimlyError if their evidence is contradictory."""
        # Evidence that was read from a file names the classes as text.
        is_text = any(isinstance(label, str) for label in classes_of(y))
        evidence = resolve_evidence(y, len(probabilities), list(map(str, self.classes)) if is_text else self.classes)
        evidence, channels = match_to_fitted_sources(evidence, self.sources, self.classes, self.encoder, X)
        objective = Objective(evidence, channels=channels)
        check_no_contradictions(objective)
        posterior = self.label_model.posterior(evidence, channels, safe_log(probabilities.T), objective)
        return np.ascontiguousarray(posterior.T)

    def with_fixed_labels(self, settled: FixedLabels, is_exact: Array) -> "FitState":
        """Return the state with its posterior shifted to give the `settled` labels, except on the `is_exact` rows."""
        padding = 0, len(self.posterior) - len(settled.labels)
        class_indices = np.append(pd.Index(self.classes, dtype=object).get_indexer(settled.classes), -1)
        labels = np.pad(class_indices[settled.labels], padding, constant_values=-1)
        posterior = self.target.shifted_toward(self.posterior, np.where(np.pad(is_exact, padding), -1, labels))
        return replace(self, fixed_labels=settled._replace(labels=labels, classes=self.classes), posterior=posterior)

    def was_fitted_on(self, table: Any) -> bool:
        """Return whether the table holds exactly the rows that the model was fitted on, judged by its hash."""
        return bool(self.digest) and self.digest == digest_of(self.encoder.align_columns(table))

    def check_estimates_shares(self) -> None:
        """Raise DimlyError if the fit used `dependence > 0`, under which probabilities do not estimate class shares."""
        if self.dependence > 0:
            raise DimlyError(
                f"With dependence={self.dependence:g} the probabilities only rank the rows, and give no prevalence. "
                "Use predict_presence, or fit with dependence=0."
            )


def digest_of(table: Any) -> str:
    """Return a hash of a table's values, without its index or column names."""
    if not isinstance(table, pd.DataFrame):
        return digest([table])
    return digest(
        stack_vectors(column)
        if holds_lists(column)
        else pd.util.hash_pandas_object(column, index=False, categorize=False).to_numpy()
        for _, column in table.items()
    )
