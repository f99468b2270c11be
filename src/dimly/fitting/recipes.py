"""Define a fit's settings and model recipes, and build the learner for each recipe."""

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
from dimly.fitting.duplicate_rows import identical_rows
from dimly.fitting.effort import EFFORTS, Budget, Stream
from dimly.models.base import Fitter, Learner, OnColumns, Predictor, StoppingRule, Traits
from dimly.models.coordinates import Moments
from dimly.models.graph import GraphLearner
from dimly.models.kernel import KernelLearner
from dimly.models.laplacian import LaplacianLearner
from dimly.models.linear import LinearLearner
from dimly.models.mixture import MixtureLearner
from dimly.models.sklearn_model import SklearnLearner
from dimly.models.trees import TreeLearner
from dimly.objective.compiled import Criterion

# A "vectors" view with more columns than this stays sparse, to save memory.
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
# The model name for a scikit-learn classifier that the user supplies.
USER_MODEL = "own"


@dataclass(frozen=True)
class Settings:
    """The validated parameters of one fit. `alpha` is None where the search is to choose the penalty."""

    model: str
    criterion: Criterion
    alpha: float | None
    unlabelled: str
    covariance: str
    max_iter: int
    seed: int
    adjacency: Matrix = None
    # The user's scikit-learn classifier, if any, and the unencoded X if that classifier is a pipeline.
    estimator: Any = None
    pipeline_input: Any = None
    effort: Budget = EFFORTS["normal"]
    may_use_graph: bool = True

    def rng(self, purpose: Stream) -> np.random.Generator:
        """Return a new random generator, seeded by the fit's seed and this purpose."""
        return np.random.default_rng([self.seed, purpose])

    def rough_effort(self, recipe: "Recipe") -> StoppingRule:
        """Return the loose stopping rule for fits that only have to rank models.

        Boosting's rounds are the model itself, so they are not cut short.
        """
        return StoppingRule(
            min(self.max_iter, ROUGH_ITERATIONS) if recipe.traits.refits else self.max_iter, self.effort.rough_tolerance
        )

    @property
    def may_rescale(self) -> bool:
        """Whether the search may blend models and rescale their scores.

        That needs an automatic model and `alpha`, under the likelihood. A model that the user names is fitted as it is.
        """
        return self.model == "auto" and self.alpha is None and not self.criterion.is_min_entropy

    @property
    def may_calibrate(self) -> bool:
        """Whether the fit may calibrate its probabilities and weight the sources.

        With a given `alpha`, or under the minimum-entropy principle, the fit minimises the stated objective and no
        more.
        """
        return self.alpha is None and not self.criterion.is_min_entropy


@stored("model_recipe")
@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of one model: all that is needed to fit it again.

    - `size` is a kernel's width, or a graph's number of eigenvectors relative to the default.
    - `penalty` is the regularisation strength.
    - `annealed` adds a semi-supervised stage on the unlabelled rows.
    - `weight` is the model's share of the blended scores.
    - `exact_only` fits it to the exact labels, without the weak sources. `stand_ins` then adds pseudo-labels for
      the classes that have no exact label.
    - `view` names a subset of the columns, "vectors" or "words". The empty string means all columns.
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
        """The properties of this recipe's model family, such as whether it can be warm-started."""
        return (SklearnLearner if self.model == USER_MODEL else LEARNERS[self.model]).traits


class Learners:
    """The encoded rows of a fit, and a cache of their learners: `learners[recipe]`.

    Each learner is built once, since feature maps are costly.
    """

    def __init__(
        self,
        X: Matrix,
        n_classes: int,
        settings: Settings,
        views: Mapping[str, Array] | None = None,
        are_items: bool = False,
    ) -> None:
        """Keep the rows, and raise DimlyError if the chosen model cannot use them.

        `views` maps a view's name to its columns. `are_items` says that the rows are texts or images, so that equal
        rows are duplicates of one thing.
        """
        self.views, self.are_items = views or {}, are_items
        self.X, self.n_classes, self.settings = X, n_classes, settings
        self._built: dict[tuple[str, float, str], Learner] = {}
        self.is_featureless = X.shape[1] == 0 or not np.any(Moments.of(X, whiten=False).variance)
        model, has_graph = settings.model, settings.adjacency is not None
        shown = repr(model) if settings.estimator is None else type(settings.estimator).__name__
        if has_graph and model != "auto" and not Recipe(model).traits.uses_graph:
            raise DimlyError(f"model={shown} cannot use an adjacency matrix. Use model='graph' or 'laplacian'.")
        if X.shape[1] == 0 and not has_graph and model not in ("auto", "linear"):
            raise DimlyError(f"model={shown} needs features, but X has none. Give X, or use model='auto'.")

    @property
    def learns_only_class_shares(self) -> bool:
        """Whether there are no features, graph or pipeline, so that a model can learn only the class shares."""
        return self.is_featureless and self.settings.adjacency is None and self.settings.pipeline_input is None

    @cached_property
    def duplicates(self) -> Array | None:
        """The position of each row's first duplicate, with which it is held out, or None if no rows are tied."""
        return None if self.is_featureless else identical_rows(self.X, self.are_items, self.settings.rng(Stream.GRAPH))

    @property
    def copies(self) -> Array | None:
        """`duplicates` where the rows are texts or images, whose duplicates presumably have one class, or else None.

        Rows that are equal in a few categorical columns need not have one class.
        """
        return self.duplicates if self.are_items else None

    def on_rows(self, rows: Array | None) -> "Learners":
        """Return new learners for a subset of the rows, or these learners if `rows` is None."""
        if rows is None:
            return self
        raw_rows = None if self.settings.pipeline_input is None else _safe_indexing(self.settings.pipeline_input, rows)
        return Learners(
            self.X[rows], self.n_classes, replace(self.settings, pipeline_input=raw_rows), self.views, self.are_items
        )

    def with_settings(self, **changes: Any) -> "Learners":
        """Return a copy with some settings changed, which shares the cache of built learners."""
        changed = copy(self)
        changed.settings = replace(self.settings, **changes)
        return changed

    def rows_for(self, recipe: Recipe) -> Matrix:
        """Return the encoded rows, with only the columns of the recipe's view."""
        part = self.X[:, self.views[recipe.view]] if recipe.view else self.X
        return part.toarray() if self._is_dense(recipe) else part

    def _is_dense(self, recipe: Recipe) -> bool:
        """Return whether to make the recipe's columns dense, which is far faster for embeddings without word counts."""
        return recipe.view == "vectors" and len(self.views["vectors"]) <= _DENSE_COLUMNS

    def predictor(self, recipe: Recipe, fitter: Fitter) -> Predictor:
        """Return the fitter's predictor, wrapped to select the columns of the recipe's view if it has one."""
        inner = fitter.predictor()
        return OnColumns(self.views[recipe.view], inner, self._is_dense(recipe)) if recipe.view else inner

    def clear_cache(self) -> None:
        """Drop the cached learners, to free their memory."""
        self._built.clear()

    def __getitem__(self, recipe: Recipe) -> Learner:
        key = recipe.model, recipe.size, recipe.view
        if key not in self._built:
            self._built[key] = self._build(recipe)
        return self._built[key]

    def _build(self, recipe: Recipe) -> Learner:
        """Construct the learner for the recipe's model."""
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
                estimator_input = X[:] if settings.pipeline_input is None else settings.pipeline_input
                return SklearnLearner(
                    settings.estimator, estimator_input, LinearLearner(X), self.duplicates, settings.seed % 2**31
                )
        return LinearLearner(X)
