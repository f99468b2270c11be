"""Provide the estimators' base class, with their shared parameter validation and feature encoding."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from dimly import archive
from dimly.arrays import Array
from dimly.errors import DimlyError, check_choice, short_repr
from dimly.features.columns import infer_column_kind
from dimly.features.encoder import Encoder, as_table
from dimly.features.image_models import DEFAULT_IMAGE_MODEL
from dimly.features.text_models import DEFAULT_TEXT_MODEL
from dimly.fitting.effort import EFFORTS
from dimly.fitting.recipes import LEARNERS, USER_MODEL, Settings
from dimly.fitting.state import State
from dimly.models.mixture import COVARIANCES
from dimly.models.neighbours import validate_adjacency
from dimly.objective.compiled import criterion_for
from dimly.simplex.losses import NAMED_LOSSES, CostWeighted, ProperLoss, Tsallis
from dimly.simplex.sets import Box
from dimly.supervision.source import Source

StateT = TypeVar("StateT", bound=State)

# The allowed values of the parameters that take one of a few strings.
CHOICES: dict[str, Iterable[str]] = {
    "model": ("auto", *LEARNERS),
    "unlabelled": ("auto", "ignore", "anneal", "entropy"),
    "covariance": COVARIANCES,
    "effort": EFFORTS,
}


class NotFitted(DimlyError, NotFittedError):  # type: ignore[misc]
    """The error for using an unfitted model, which is both a DimlyError and scikit-learn's NotFittedError."""


def state_property(name: str) -> Any:
    """Return a read-only property that gives this attribute of the estimator's `state_`."""
    return property(lambda model: getattr(state_of(model), name))


class WeakEstimator(BaseEstimator, Generic[StateT]):  # type: ignore[misc]
    """The base class of dimly's estimators.

    `state_` holds everything that the fit learnt, and the other fitted attributes are read from it.
    """

    state_: StateT
    alpha_, principle_, probabilities_ = map(state_property, ("alpha", "principle", "probabilities"))
    converged_, n_iter_, objective_ = map(state_property, ("converged", "n_iter", "objective"))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = self.model != "mixture", True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "state_")

    @property
    def model_(self) -> str:
        """The name of the leading model, such as 'linear'."""
        return state_of(self).recipes[0].model

    @property
    def n_features_in_(self) -> int:
        """The number of columns seen in `fit`."""
        return self.state_.encoder.n_columns

    @property
    def feature_names_in_(self) -> Array:
        """The names of the columns seen in `fit`. It raises AttributeError if they had none."""
        if not self.state_.encoder.names:
            raise AttributeError("The model was fitted without column names.")
        return np.array(self.state_.encoder.names, dtype=object)

    def _probabilities(self, X: Any) -> Array:
        """Return the probabilities of X from the features alone, with shape (n_rows, n_classes)."""
        return state_of(self).probabilities_of(X, type(self).__name__)

    def unfamiliar(self, X: Any) -> Array:
        """Return whether each row is out of distribution, such as an empty text or an extreme number.

        The model's confidence is meaningless on such rows. Up to about one ordinary row in a hundred is flagged too.
        """
        return state_of(self).unfamiliar(X, type(self).__name__)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to a file that `dimly.load` opens. The file contains no pickle."""
        if not isinstance(self.model, str):
            raise DimlyError(
                f"A model file holds no code, so it cannot hold a {type(self.model).__name__}. Save the whole "
                "estimator with joblib.dump or skops.io.dump, or fit one of dimly's own models."
            )
        parameters = {name: _storable(value) for name, value in self.get_params(deep=False).items()}
        estimator_name = next(cls for cls in type(self).__mro__ if WeakEstimator in cls.__bases__).__name__
        archive.write(path, {"estimator": estimator_name, "parameters": parameters, "state": state_of(self)})


def state_of(model: WeakEstimator[StateT]) -> StateT:
    """Return the model's `state_`, or raise NotFitted if it has none."""
    if not model.__sklearn_is_fitted__():
        raise NotFitted(f"This {type(model).__name__} is not fitted yet. Call fit first.")
    return model.state_


def warm_start_key(model: WeakEstimator[Any], has_adjacency: bool = False) -> str:
    """Return a string of the parameters that must be unchanged for a warm start, to compare with a later fit's.

    Whether the fit was given an adjacency matrix counts as one, since it decides which models can be chosen.
    """
    parameters = model.get_params(deep=False)
    names = sorted(parameters.keys() - {"warm_start", "verbose", "max_iter", "tune"})
    return repr([(name, _storable(parameters[name])) for name in names] + ["adjacency"] * has_adjacency)


def settings_of(
    model: WeakEstimator[Any], sources: Iterable[Source], adjacency: Any, n_rows: int, unlabelled: str = "auto"
) -> Settings:
    """Validate the estimator's parameters, and return them as the `Settings` of a fit."""
    check_choice("covariance", model.covariance, COVARIANCES)
    check_choice("effort", model.effort, EFFORTS)
    criterion = criterion_for(model.principle, model.loss, sources)
    automatic = isinstance(model.alpha, str) and model.alpha == "auto"
    if not automatic and not (isinstance(model.alpha, Real) and 0 <= float(model.alpha) < np.inf):
        raise DimlyError(f"alpha={short_repr(model.alpha)}. Give a number, 0 or more, or 'auto'.")
    return Settings(
        model=model.model if isinstance(model.model, str) else USER_MODEL,
        estimator=None if isinstance(model.model, str) else model.model,
        criterion=replace(criterion, upper_bound=criterion.is_min_entropy and unlabelled == "entropy"),
        alpha=None if automatic else float(model.alpha),
        unlabelled=unlabelled,
        covariance=model.covariance,
        max_iter=whole_number("max_iter", model.max_iter, 1),
        seed=_seed(model.random_state),
        adjacency=None if adjacency is None else validate_adjacency(adjacency, n_rows),
        effort=EFFORTS[model.effort],
    )


# Register the built-in losses, so that a model file can hold them as parameters.
archive.stored("tsallis")(Tsallis)
archive.stored("cost_weighted")(CostWeighted)
for _name, _loss in NAMED_LOSSES.items():
    archive.stored(_name)(type(_loss))


def _storable(value: Any) -> Any:
    """Convert a parameter's value to one that a model file can hold.

    A custom loss is code, so only its name is kept. A random generator becomes None.
    """
    if isinstance(value, CostWeighted):
        base = _storable(value.base)
        return base if isinstance(base, str) else value
    if isinstance(value, ProperLoss):
        return value if value.is_built_in else f"{type(value).__name__} (not saved)"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {key: _storable(inner) for key, inner in value.items()}
    if isinstance(value, Box):
        return list(zip(value.lower, value.upper, strict=True))
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "to_dict") or isinstance(value, pd.Index):
        return value.tolist() if value.ndim == 1 else value.to_numpy()
    return None if isinstance(value, np.random.Generator | np.random.RandomState) else value


def whole_number(name: str, value: Any, minimum: int) -> int:
    """Return the parameter's value as an int, or raise DimlyError unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise DimlyError(f"{name}={short_repr(value)}. Give a whole number, {minimum} or more.")
    return int(value)


def _seed(random_state: Any) -> int:
    """Return an integer seed for `random_state`: an integer, a NumPy generator to draw it from, or None."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return whole_number("random_state", random_state, 0)


def training_table(X: Any, n_rows: int | None) -> Any:
    """Validate X, and return it as a table.

    If X is None, return a table with `n_rows` rows and no columns. `n_rows` is ignored otherwise.
    """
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


def encoder_for(model: WeakEstimator[Any], table: Any) -> Encoder:
    """Fit a feature encoder to the table, with the pretrained models that `embed` and `images` ask for.

    If the table has images and no text, `embed` names the image model. `tune=True` implies `embed`.
    """
    embed, images = model.embed or getattr(model, "tune", False), model.images
    if not isinstance(embed, bool | str | os.PathLike | None):
        raise DimlyError(f"embed={short_repr(embed)}. Give True, a model's name on the hub, or a folder.")
    model_name = None if isinstance(embed, bool) or not embed else os.fspath(embed)
    image_columns = [] if images is None else [images] if np.isscalar(images) else list(images)
    other_columns = [name for name in getattr(table, "columns", ()) if image_columns and name not in image_columns]
    has_text = not image_columns or any(
        name in table.attrs.get("text", ()) or infer_column_kind(table[name]) == "text" for name in other_columns
    )
    image_models = dict.fromkeys(image_columns, DEFAULT_IMAGE_MODEL if has_text or model_name is None else model_name)
    image_models |= (
        {name: os.fspath(image_model) for name, image_model in images.items()} if isinstance(images, Mapping) else {}
    )
    return Encoder.fit(table, (model_name or DEFAULT_TEXT_MODEL) if embed and has_text else None, image_models)
