"""What the user asked for, the models that it leaves open, and the learner for each."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from dimly.archive import stored
from dimly.arrays import Matrix
from dimly.errors import DimlyError
from dimly.models.base import Learner
from dimly.models.graph import GraphLearner
from dimly.models.kernel import KernelLearner
from dimly.models.laplacian import LaplacianLearner
from dimly.models.linear import LinearLearner
from dimly.models.mixture import MixtureLearner
from dimly.models.trees import TreeLearner
from dimly.objective.compiled import Reading
from dimly.supervision.evidence import Evidence

MODELS = ("auto", "linear", "kernel", "graph", "laplacian", "mixture", "trees")
KERNEL_WIDTHS = (1.0, 0.5)


@dataclass(frozen=True)
class Settings:
    model: str
    reading: Reading
    alpha: float | None
    unlabelled: str
    covariance: str
    max_iter: int
    seed: int
    adjacency: Matrix = None

    def rng(self, purpose: int) -> np.random.Generator:
        """A stream of its own for each purpose, so that one choice does not disturb another's draws."""
        return np.random.default_rng([self.seed, purpose])


@stored("recipe")
@dataclass(frozen=True)
class Recipe:
    """All that is needed to fit one model again.

    `size` is a kernel's width, or a graph's number of eigenvectors relative to the usual.
    `annealed` brings in the unlabelled rows. `weight` is its share of the final scores.
    """

    model: str
    size: float = 1.0
    strength: float = 0.0
    annealed: bool = False
    weight: float = 1.0


class Learners:
    """Builds the learner for a recipe once, since feature maps are costly."""

    def __init__(self, X: Matrix, n_classes: int, settings: Settings) -> None:
        self.X, self.n_classes, self.settings = X, n_classes, settings
        self._built: dict[tuple[str, float], Learner] = {}
        self.is_featureless = X.shape[1] == 0 or not np.any(self._linear().moments.variance)
        model, has_graph = settings.model, settings.adjacency is not None
        if has_graph and model not in ("auto", "graph", "laplacian"):
            raise DimlyError(f"model={model!r} cannot use an adjacency matrix. Use model='graph' or 'laplacian'.")
        if X.shape[1] == 0 and not has_graph and model not in ("auto", "linear"):
            raise DimlyError(f"model={model!r} needs features, but X has none. Give X, or use model='auto'.")

    def _linear(self) -> LinearLearner:
        learner = self[Recipe("linear")]
        assert isinstance(learner, LinearLearner)
        return learner

    def __getitem__(self, recipe: Recipe) -> Learner:
        key = recipe.model, recipe.size
        if key not in self._built:
            self._built[key] = self._build(recipe)
        return self._built[key]

    def _build(self, recipe: Recipe) -> Learner:
        X, settings = self.X, self.settings
        match recipe.model:
            case "kernel":
                return KernelLearner(X, recipe.size, settings.rng(1))
            case "graph":
                return GraphLearner(X, self.n_classes, settings.rng(2), settings.adjacency, recipe.size)
            case "laplacian":
                graph = self[Recipe("graph")]
                assert isinstance(graph, GraphLearner)
                return LaplacianLearner(X, graph, settings.adjacency)
            case "mixture":
                return MixtureLearner(X, settings.covariance, self.n_classes)
            case "trees":
                return TreeLearner(X, settings.alpha, settings.seed % 2**31)
        return LinearLearner(X)

    def strengths(self, recipe: Recipe) -> list[float]:
        if self.settings.alpha is None or recipe.model == "trees":
            return self[recipe].path()
        return [self.settings.alpha]

    def default(self, evidence: Evidence) -> Recipe:
        """The recipe for too few statements to tell: the graph where most of many rows are unlabelled, else linear."""
        model = self.settings.model
        if self.settings.adjacency is not None:
            model = "graph" if model == "auto" else model
        elif self.is_featureless:
            model = "linear"
        elif model == "auto":
            model = "graph" if self._suits_a_graph(evidence, unlabelled=0.5) else "linear"
        recipe = Recipe(model)
        strengths = self.strengths(recipe)
        return replace(recipe, strength=strengths[0] if len(strengths) == 1 else self[recipe].default_strength())

    def candidates(self, evidence: Evidence) -> list[Recipe]:
        """The models worth comparing, simplest first. `"auto"` leaves out those that would break its budget."""
        if self.settings.model == "kernel" and not self.is_featureless:
            return [Recipe("kernel", width) for width in KERNEL_WIDTHS]
        if self.settings.model != "auto" or self.is_featureless or self.settings.adjacency is not None:
            return [Recipe(self.default(evidence).model)]
        recipes, covered = [Recipe("linear")], int(evidence.covered().sum())
        if self._linear_is_saturated():
            return recipes
        wide = sparse.issparse(self.X) and self.X.shape[1] > 1000
        if not wide:
            recipes += [Recipe("kernel", width) for width in KERNEL_WIDTHS]
        if not wide and covered >= 200 and self.n_classes <= 30 and self.X.shape[1] * self.n_classes <= 5000:
            recipes.append(Recipe("trees"))
        if self._suits_a_graph(evidence, unlabelled=0.2):
            recipes.append(Recipe("graph"))
        return recipes

    def _linear_is_saturated(self) -> bool:
        """Whether there are so few kinds of row that a linear model can give each its own probabilities."""
        if sparse.issparse(self.X) or self.X.shape[1] > 100:
            return False
        kinds = np.unique(self.X[:: 1 + self.X.shape[0] // 20_000], axis=0)
        return bool(
            len(kinds) <= min(self.X.shape[0] / 5, 101) and np.linalg.matrix_rank(kinds - kinds[0]) == len(kinds) - 1
        )

    def _suits_a_graph(self, evidence: Evidence, unlabelled: float) -> bool:
        return evidence.n_rows >= 200 and 1 - evidence.covered().mean() > unlabelled
