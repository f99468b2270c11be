"""What the user asked for, and the learner for each model."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from dimly.archive import stored
from dimly.arrays import Array, Matrix
from dimly.errors import DimlyError
from dimly.fitting.effort import EFFORTS, Budget, Stream
from dimly.fitting.repeats import identical_rows
from dimly.models.base import Effort, Fitter, Learner, OnColumns, Predictor, Traits
from dimly.models.coordinates import Moments
from dimly.models.graph import GraphLearner
from dimly.models.kernel import KernelLearner
from dimly.models.laplacian import LaplacianLearner
from dimly.models.linear import LinearLearner
from dimly.models.mixture import MixtureLearner
from dimly.models.own import OwnLearner
from dimly.models.trees import TreeLearner
from dimly.objective.compiled import Criterion

# Vectors beside more columns than this stay sparse, for memory.
_DENSE_COLUMNS = 4096
# A fit that only has to rank models stops after this many iterations, to save time.
ROUGH_ITERATIONS = 200

LEARNERS: dict[str, type[Learner]] = {
    "linear": LinearLearner,
    "kernel": KernelLearner,
    "graph": GraphLearner,
    "laplacian": LaplacianLearner,
    "mixture": MixtureLearner,
    "trees": TreeLearner,
}
OWN = "own"


@dataclass(frozen=True)
class Settings:
    model: str
    criterion: Criterion
    alpha: float | None
    unlabelled: str
    covariance: str
    max_iter: int
    seed: int
    adjacency: Matrix = None
    # The user's own classifier; and X as it was given, where that is a pipeline.
    estimator: Any = None
    given: Any = None
    effort: Budget = EFFORTS["normal"]
    may_use_graph: bool = True

    def rng(self, purpose: Stream) -> np.random.Generator:
        return np.random.default_rng([self.seed, purpose])

    def rough(self, recipe: "Recipe") -> Effort:
        """Enough to rank models. Boosting's rounds are the model itself, so they are not cut short."""
        return Effort(
            min(self.max_iter, ROUGH_ITERATIONS) if recipe.traits.refits else self.max_iter, self.effort.rough
        )

    @property
    def may_rescale(self) -> bool:
        """A model that the user names is fitted as it is; only "auto" may change its confidence."""
        return self.model == "auto" and self.alpha is None and not self.criterion.is_min_entropy

    @property
    def may_calibrate(self) -> bool:
        """With an `alpha` of the user's own, the fit is the stated objective and no more."""
        return self.alpha is None and not self.criterion.is_min_entropy


@stored("model_recipe")
@dataclass(frozen=True)
class Recipe:
    """All that is needed to fit one model again.

    `size` is a kernel's width, or a graph's number of eigenvectors relative to the usual.
    `annealed` brings in the unlabelled rows. `weight` is its share of the final scores.
    With `exact_only` it is fitted to the exact labels, and to no weak source but for `stand_ins`.
    A `view` is some of the columns.
    """

    model: str
    size: float = 1.0
    penalty: float = 0.0
    annealed: bool = False
    weight: float = 1.0
    exact_only: bool = False
    view: str = ""
    stand_ins: bool = False

    @property
    def traits(self) -> Traits:
        return (OwnLearner if self.model == OWN else LEARNERS[self.model]).traits


class Learners:
    """Builds the learner for a recipe once, since feature maps are costly."""

    def __init__(
        self,
        X: Matrix,
        n_classes: int,
        settings: Settings,
        views: Mapping[str, Array] | None = None,
        are_items: bool = False,
    ) -> None:
        """`are_items` says that the rows are texts or images, so that equal ones are copies of one thing."""
        self.views, self.are_items = views or {}, are_items
        self.X, self.n_classes, self.settings = X, n_classes, settings
        self._built: dict[tuple[str, float, str], Learner] = {}
        self.is_featureless = X.shape[1] == 0 or not np.any(Moments.of(X, whiten=False).variance)
        model, has_graph = settings.model, settings.adjacency is not None
        if has_graph and model != "auto" and not Recipe(model).traits.uses_graph:
            raise DimlyError(f"model={model!r} cannot use an adjacency matrix. Use model='graph' or 'laplacian'.")
        if X.shape[1] == 0 and not has_graph and model not in ("auto", "linear"):
            raise DimlyError(f"model={model!r} needs features, but X has none. Give X, or use model='auto'.")

    @property
    def has_only_shares(self) -> bool:
        return self.is_featureless and self.settings.adjacency is None and self.settings.given is None

    @cached_property
    def duplicates(self) -> Array | None:
        """For each row the first that is held out with it. None where every row is by itself."""
        return None if self.is_featureless else identical_rows(self.X, self.are_items, self.settings.rng(Stream.GRAPH))

    @property
    def copies(self) -> Array | None:
        """The duplicates that are presumed to have one class. Equal rows of a few categories are not."""
        return self.duplicates if self.are_items else None

    def on_rows(self, rows: Array | None) -> "Learners":
        if rows is None:
            return self
        given = None if self.settings.given is None else _safe_indexing(self.settings.given, rows)
        return Learners(self.X[rows], self.n_classes, replace(self.settings, given=given), self.views, self.are_items)

    def under(self, **changes: Any) -> "Learners":
        """The same learners, with other settings for the search."""
        other = copy(self)
        other.settings = replace(self.settings, **changes)
        return other

    def rows_for(self, recipe: Recipe) -> Matrix:
        part = self.X[:, self.views[recipe.view]] if recipe.view else self.X
        return part.toarray() if self._is_dense(recipe) else part

    def _is_dense(self, recipe: Recipe) -> bool:
        """Vectors without their words are far faster as a dense matrix."""
        return recipe.view == "vectors" and len(self.views["vectors"]) <= _DENSE_COLUMNS

    def predictor(self, recipe: Recipe, fitter: Fitter) -> Predictor:
        inner = fitter.predictor()
        return OnColumns(self.views[recipe.view], inner, self._is_dense(recipe)) if recipe.view else inner

    def forget(self) -> None:
        self._built.clear()

    def __getitem__(self, recipe: Recipe) -> Learner:
        key = recipe.model, recipe.size, recipe.view
        if key not in self._built:
            self._built[key] = self._build(recipe)
        return self._built[key]

    def _build(self, recipe: Recipe) -> Learner:
        X, settings = self.rows_for(recipe), self.settings
        match recipe.model:
            case "kernel":
                return KernelLearner(X, recipe.size, settings.effort.landmarks, settings.rng(Stream.KERNEL))
            case "graph":
                return GraphLearner(
                    X,
                    self.n_classes,
                    settings.rng(Stream.GRAPH),
                    settings.adjacency,
                    recipe.size,
                    settings.effort.graph_points,
                )
            case "laplacian":
                graph = self[Recipe("graph", view=recipe.view)]
                assert isinstance(graph, GraphLearner)
                return LaplacianLearner(X, graph, settings.adjacency)
            case "mixture":
                return MixtureLearner(X, settings.covariance, self.n_classes)
            case "trees":
                return TreeLearner(
                    X, settings.alpha, settings.seed % 2**31, settings.effort.step_factor, settings.effort.rounds
                )
            case "own":
                own = X[:] if settings.given is None else settings.given
                return OwnLearner(settings.estimator, own, LinearLearner(X), self.duplicates, settings.seed % 2**31)
        return LinearLearner(X)
