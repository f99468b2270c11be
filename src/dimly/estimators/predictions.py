"""From new rows to predictions. The estimators, `predict`, `serve`, `evaluate` and Dask all call `predict_rows`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.errors import DimlyError
from dimly.estimators.base import WeakEstimator, state_of, training_table
from dimly.estimators.guarantee import VoterCoverage, voter_coverage
from dimly.estimators.scoring import unwrapped
from dimly.fitting.state import State
from dimly.kinds.labels import as_supervision
from dimly.monitoring.drift import Drift, detect_drift
from dimly.monitoring.profile import SAMPLE_ROWS, Seen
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
    """New rows with their `probabilities` from the features alone. The rest is computed when it is first read."""

    state: State
    X: Any
    y: Supervision
    texts: Any
    probabilities: Array
    # The label model and the drift test were fitted to these, which no tuned transformer has a part in.
    untuned: Array

    @cached_property
    def posterior(self) -> Array:
        """The probabilities given also the rows' evidence and the model's keywords."""
        return self.state.posterior_of(self.y, self.untuned, self.texts)

    @cached_property
    def drift_sample(self) -> Seen:
        """The rows that the drift test takes: all of them, or a sample of many."""
        if len(self.probabilities) <= SAMPLE_ROWS:
            return self.state.seen(self.X, self.untuned)
        return self.state.sample_of(self.X, self.untuned)

    @cached_property
    def unfamiliar(self) -> Array:
        """Whether each row is out of the training rows' distribution."""
        is_whole = len(self.probabilities) <= SAMPLE_ROWS
        return self.drift_sample.unfamiliar if is_whole else self.state.unfamiliar(self.X)

    @cached_property
    def drift(self) -> Drift:
        """Whether these rows as a whole differ from the training rows."""
        return detect_drift(self.state.reference, self.drift_sample)

    @cached_property
    def voters(self) -> VoterCoverage:
        """How each row's voters compare with those that the model was measured with."""
        return voter_coverage(self.state, self.y, len(self.probabilities))

    def _is_guaranteed(self, accuracy: float | None) -> Array:
        """Return which labels reach the accuracy. A row that lacks a voter has only the features' guarantee."""
        state, target = self.state, self.state.target
        by_features = state.accepted(self.probabilities, "predictions", accuracy)
        if not (self.y.sources and state.thresholds):
            return by_features
        by_features &= np.all(target.decided(self.probabilities) == target.decided(self.posterior), axis=1)
        by_votes = state.accepted(self.posterior, "labels", accuracy)
        return np.asarray(np.where(self.voters.is_complete, by_votes, by_features) & ~self.voters.has_new_voter)

    def decide(
        self,
        min_confidence: float = 0.0,
        accuracy: float | None = None,
        drift: Drift | None = None,
        with_keywords: bool = False,
    ) -> "Predictions":
        """Choose each row's label, and whether to accept it. Under drift no label is accepted.

        A label that misses `min_confidence` or `accuracy` is left out, and under either so is an unfamiliar row's.
        `drift` stands in for these rows' own, where they are a part of more. `with_keywords` adds the posterior under
        the model's own keywords, which does not change the label.
        """
        state, has_evidence, tables = self.state, bool(self.y.sources), {"p": self.probabilities}
        if has_evidence or (with_keywords and state.keyword_columns is not None):
            tables["posterior"] = self.posterior
        decisive = tables["posterior" if has_evidence else "p"]
        is_sure = (state.target.confidence(decisive) >= min_confidence) & ~self.unfamiliar
        accepted = self._is_guaranteed(accuracy) & is_sure & (not (drift or self.drift).shifted)
        has_label = accepted if accuracy else is_sure if min_confidence else None
        return Predictions(state.target, decisive, tables, accepted, self.unfamiliar, has_label)


@dataclass(frozen=True)
class Predictions:
    """What every command says of each row. The label follows from `decisive`. `tables` become columns NAME_CLASS."""

    target: Target
    decisive: Array
    tables: dict[str, Array]
    accepted: Array
    unfamiliar: Array
    has_label: Array | None = None

    def _trust_columns(self) -> dict[str, Array]:
        confidence = self.target.confidence(self.decisive)
        return {"confidence": confidence, "accepted": self.accepted, "unfamiliar": self.unfamiliar}

    def table(self) -> Any:
        """Return the columns of a file of predictions, without the ids."""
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
    """Compare new rows with those that a model was measured on. If they differ, its stated accuracy no longer holds.

    It takes 100 rows. Rows like the model's own are called shifted in under one run in 200, however many there are.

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
    model, X = unwrapped(model, X)
    if not isinstance(model, WeakEstimator):
        raise DimlyError(f"drift needs a fitted estimator of dimly's, not {type(model).__name__}.")
    state = state_of(model).untuned
    return detect_drift(state.reference, state.sample_of(X))
