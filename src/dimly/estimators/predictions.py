"""Predict new rows. `predict_posterior`, Dask and the commands that predict all go through `predict_rows`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.errors import DimlyError
from dimly.estimators.base import WeakEstimator, state_of, training_table
from dimly.estimators.guarantee import VoterCoverage, voter_coverage
from dimly.estimators.scoring import final_estimator
from dimly.fitting.state import State
from dimly.kinds.labels import as_supervision
from dimly.monitoring.drift import Drift, detect_drift
from dimly.monitoring.profile import SAMPLE_ROWS, ScoredRows
from dimly.supervision.core import Supervision
from dimly.supervision.inputs import common_index, pandas_index
from dimly.supervision.target import Target


def predict_rows(model: WeakEstimator[Any], X: Any, y: Any = None, texts: Any = None) -> "NewRows":
    """Apply a fitted model to new rows, and to any evidence `y` about them.

    `X` is None for a model without features. The model's keywords are matched in `texts`, or else in `X`.
    """
    state, y = state_of(model), Supervision((), None) if y is None else as_supervision(y)
    rows = training_table(None, y.n_rows) if X is None and not state.encoder.n_columns else X
    untuned = state.untuned.probabilities_of(rows, type(model).__name__)
    common_index(pandas_index(X), y.index, "X and y")
    return NewRows(state, rows, y, X if texts is None else texts, state.with_tuning(untuned, rows), untuned)


@dataclass
class NewRows:
    """A fitted model applied to new rows.

    `probabilities` come from the features alone. The posterior, the drift test and the rest are computed on first use.
    """

    state: State
    X: Any
    y: Supervision
    texts: Any
    probabilities: Array
    # The probabilities without the fine-tuned transformer, to which the label model and the drift test were fitted.
    untuned: Array

    @cached_property
    def posterior(self) -> Array:
        """The class probabilities given the features, the rows' evidence and the model's keywords."""
        return self.state.posterior_of(self.y, self.untuned, self.texts)

    @cached_property
    def drift_sample(self) -> ScoredRows:
        """The drift test's input: all rows, or a sample if there are many."""
        if len(self.probabilities) <= SAMPLE_ROWS:
            return self.state.drift_input(self.X, self.untuned)
        return self.state.sampled_drift_input(self.X, self.untuned)

    @cached_property
    def unfamiliar(self) -> Array:
        """Whether each row is out of the training rows' distribution."""
        sample_has_all_rows = len(self.probabilities) <= SAMPLE_ROWS
        return self.drift_sample.unfamiliar if sample_has_all_rows else self.state.unfamiliar(self.X)

    @cached_property
    def drift(self) -> Drift:
        """The result of testing whether these rows' distribution differs from the training rows'."""
        return detect_drift(self.state.reference, self.drift_sample)

    @cached_property
    def voters(self) -> VoterCoverage:
        """How each row's voters compare with those that the model was measured with."""
        return voter_coverage(self.state, self.y, len(self.probabilities))

    def _is_guaranteed(self, accuracy: float | None) -> Array:
        """Return a mask of the rows whose label passes the confidence threshold for the target accuracy.

        A row with all regular voters is judged by its posterior. A row that lacks one is judged by the features alone,
        and only if the posterior gives the same label. A row with a new voter never passes.
        """
        state, target = self.state, self.state.target
        by_features = state.accepted(self.probabilities, "predictions", accuracy)
        if not (self.y.sources and state.thresholds):
            return by_features
        by_features &= np.all(
            target.predicted_mask(self.probabilities) == target.predicted_mask(self.posterior), axis=1
        )
        by_votes = state.accepted(self.posterior, "labels", accuracy)
        return np.asarray(np.where(self.voters.is_complete, by_votes, by_features) & ~self.voters.has_new_voter)

    def decide(
        self,
        min_confidence: float = 0.0,
        accuracy: float | None = None,
        drift: Drift | None = None,
        with_keywords: bool = False,
    ) -> "Predictions":
        """Choose each row's label and whether to accept it. Under drift, no label is accepted.

        With `accuracy`, only accepted rows get a label. With only `min_confidence`, rows that reach it and are not out
        of distribution do. Pass `drift` to replace these rows' own drift test, where they are part of a larger table.
        `with_keywords` adds the posterior under the model's own keywords, which does not change the label.
        """
        state, has_evidence, tables = self.state, bool(self.y.sources), {"p": self.probabilities}
        if has_evidence or (with_keywords and state.keyword_columns is not None):
            tables["posterior"] = self.posterior
        decisive = tables["posterior" if has_evidence else "p"]
        is_confident = (state.target.confidence(decisive) >= min_confidence) & ~self.unfamiliar
        accepted = self._is_guaranteed(accuracy) & is_confident & (not (drift or self.drift).shifted)
        has_label = accepted if accuracy else is_confident if min_confidence else None
        return Predictions(state.target, decisive, tables, accepted, self.unfamiliar, has_label)


@dataclass(frozen=True)
class Predictions:
    """The labels, probabilities and flags that the commands report for each row.

    `decisive` has the probabilities that decide the label. Each of `tables` becomes columns named NAME_CLASS.
    `has_label` marks the rows whose label is reported, and None means all.
    """

    target: Target
    decisive: Array
    tables: dict[str, Array]
    accepted: Array
    unfamiliar: Array
    has_label: Array | None = None

    def _trust_columns(self) -> dict[str, Array]:
        """Return the columns that say how far to trust each label: confidence, accepted and unfamiliar."""
        confidence = self.target.confidence(self.decisive)
        return {"confidence": confidence, "accepted": self.accepted, "unfamiliar": self.unfamiliar}

    def table(self) -> Any:
        """Return a data frame of the labels, probabilities, confidences and flags, without the id columns."""
        labels = pd.DataFrame(self.target.columns(self.decisive))
        if self.has_label is not None:
            labels["label"] = labels["label"].convert_dtypes().where(self.has_label)
        probabilities = [
            pd.DataFrame(table, columns=[f"{name}_{label}" for label in self.target.classes])
            for name, table in self.tables.items()
        ]
        return pd.concat([labels, *probabilities, pd.DataFrame(self._trust_columns())], axis=1)

    def records(self) -> list[dict[str, Any]]:
        """Return a dictionary of plain values for each row, with the probabilities that decide its label."""
        arrays = self.target.columns(self.decisive) | self._trust_columns()
        columns = {name: values.tolist() for name, values in arrays.items()}
        if self.has_label is not None:
            columns["label"] = np.where(
                self.has_label, np.array(columns["label"], dtype=object), np.array(None)
            ).tolist()
        names = list(map(str, self.target.classes))
        columns["probabilities"] = [dict(zip(names, line, strict=True)) for line in self.decisive.tolist()]
        return [dict(zip(columns, line, strict=True)) for line in zip(*columns.values(), strict=True)]


def drift(model: Any, X: Any) -> Drift:
    """Test new rows for drift from those that a model was measured on. Under drift, its stated accuracy does not hold.

    The test needs at least 100 rows. Its false-alarm rate is under one in 200, however many rows there are.

    Parameters
    ----------
    model : A fitted estimator of dimly's, or a pipeline or search that ends in one.
    X : The new rows.

    Examples
    --------
    >>> import dimly
    >>> X = np.random.default_rng(0).normal(size=(600, 2))
    >>> model = dimly.WeakClassifier("linear").fit(X[:300], X[:300, 0] > 0)
    >>> dimly.drift(model, X[300:]).shifted, dimly.drift(model, X[300:] + [0, 1]).shifted
    (False, True)
    """
    model, X = final_estimator(model, X)
    if not isinstance(model, WeakEstimator):
        raise DimlyError(f"drift needs a fitted dimly estimator, not {type(model).__name__}.")
    state = state_of(model).untuned
    return detect_drift(state.reference, state.sampled_drift_input(X))
