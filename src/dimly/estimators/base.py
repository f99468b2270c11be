"""What the estimators share: checks of their parameters, encoding, and scores for new rows."""

import os
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from dimly import archive
from dimly.arrays import Array, Matrix, softmax
from dimly.errors import DimlyError, check_choice, shown
from dimly.features.encoder import Encoder, as_table
from dimly.fitting.recipes import Recipe, Settings
from dimly.models.base import Predictor
from dimly.models.mixture import COVARIANCES
from dimly.models.neighbours import checked_adjacency
from dimly.models.trees import DEFAULT_ALPHA
from dimly.objective.compiled import reading_for
from dimly.simplex.losses import NAMED_LOSSES, CostWeighted, ProperLoss, Tsallis
from dimly.simplex.sets import Box
from dimly.supervision.source import Source


class NotFitted(DimlyError, NotFittedError):  # type: ignore[misc]
    """A refusal that scikit-learn also recognises."""


class WeakEstimator(BaseEstimator):  # type: ignore[misc]
    _encoder: Encoder
    _predictor: Predictor
    _recipes: list[Recipe]
    # The command line notes here which columns identify a row, for `dimly predict`.
    _id_columns: tuple[str, ...] = ()
    # The attributes that a model file holds.
    _saved: tuple[str, ...] = (
        *("_encoder", "_predictor", "_recipes", "_id_columns"),
        *("model_", "alpha_", "principle_", "converged_", "n_iter_", "objective_", "probabilities_"),
    )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = self.model != "mixture", True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFitted(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    @property
    def n_features_in_(self) -> int:
        return self._encoder.n_columns

    @property
    def feature_names_in_(self) -> Array:
        if not self._encoder.names:
            raise AttributeError("The model was fitted without column names.")
        return np.array(self._encoder.names, dtype=object)

    def _settings(self, sources: Iterable[Source], adjacency: Any, n_rows: int, unlabelled: str = "auto") -> Settings:
        """The checked parameters."""
        check_choice("covariance", self.covariance, COVARIANCES)
        reading = reading_for(self.principle, self.loss, sources)
        automatic = isinstance(self.alpha, str) and self.alpha == "auto"
        if not automatic and not (isinstance(self.alpha, Real) and 0 <= float(self.alpha) < np.inf):
            raise DimlyError(f"alpha={shown(self.alpha)}. Give a number, 0 or more, or 'auto'.")
        return Settings(
            model=self.model,
            reading=replace(reading, upper_bound=reading.principle == "min_entropy" and unlabelled == "entropy"),
            alpha=None if automatic else float(self.alpha),
            unlabelled=unlabelled,
            covariance=self.covariance,
            max_iter=whole_number("max_iter", self.max_iter, 1),
            seed=_seed(self.random_state),
            adjacency=None if adjacency is None else checked_adjacency(adjacency, n_rows),
        )

    def _keep(self, encoder: Encoder, predictor: Predictor, recipes: list[Recipe], settings: Settings) -> None:
        self._encoder, self._predictor, self._recipes = encoder, predictor, recipes
        self.model_, self.alpha_, self.principle_ = (recipes[0].model, recipes[0].strength, settings.reading.principle)
        if self.model_ == "trees":
            self.alpha_ = DEFAULT_ALPHA if settings.alpha is None else settings.alpha

    def _encoded(self, X: Any) -> Matrix:
        self._check_fitted()
        if X is None:
            raise DimlyError("X is None, so there are no rows to predict. The training rows are in posterior_.")
        table = self._encoder.in_training_order(as_table(X), type(self).__name__)
        return self._encoder.transform(table, np.float32 if table.shape[0] * self._encoder.width > 2e7 else float)

    def _scores(self, X: Any) -> Array:
        encoded = self._encoded(X)
        return self._predictor.scores(encoded).astype(float, copy=False)

    def _probabilities(self, X: Any) -> Array:
        return np.ascontiguousarray(softmax(self._scores(X)).T)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `dimly.load` opens. It holds no pickle."""
        self._check_fitted()
        parameters = {name: _storable(value) for name, value in self.get_params().items()}
        state = {name: getattr(self, name) for name in self._saved}
        kind = next(cls for cls in type(self).__mro__ if WeakEstimator in cls.__bases__).__name__
        archive.write(path, {"estimator": kind, "parameters": parameters, "state": state})


archive.stored("tsallis")(Tsallis)
archive.stored("cost_weighted")(CostWeighted)
for _name, _loss in NAMED_LOSSES.items():
    archive.stored(_name)(type(_loss))


def _storable(value: Any) -> Any:
    """A parameter as a file can hold it. A user's own loss is code, so only its name is kept."""
    if isinstance(value, CostWeighted):
        base = _storable(value.base)
        return base if isinstance(base, str) else value
    if isinstance(value, ProperLoss):
        return value if value.is_built_in else f"{type(value).__name__} (not saved)"
    if isinstance(value, Box):
        return list(zip(value.lower, value.upper, strict=True))
    if hasattr(value, "to_dict"):
        return value.to_numpy()
    return None if isinstance(value, np.random.Generator | np.random.RandomState) else value


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise DimlyError(f"{name}={shown(value)}. Give a whole number, {least} or more.")
    return int(value)


def _seed(random_state: Any) -> int:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return whole_number("random_state", random_state, 0)


def training_table(X: Any, n_rows: int | None) -> Any:
    """X as a table. None stands for rows with no features, and then `n_rows` must be known."""
    if X is None:
        if not n_rows:
            raise DimlyError("X is None, and nothing else says how many rows there are. Give X.")
        return np.zeros((n_rows, 0))
    table = as_table(X)
    if table.shape[1] == 0 and not hasattr(table, "columns"):
        raise DimlyError(
            f"X has 0 feature(s) (shape={table.shape}) while a minimum of 1 is required. Pass X=None for no features."
        )
    return table
