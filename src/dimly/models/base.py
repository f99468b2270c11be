"""What every model provides. Scores are arrays of classes by rows, and softmax makes them probabilities."""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dimly.archive import stored
from dimly.arrays import Array, Matrix
from dimly.objective.compiled import Objective
from dimly.supervision.source import Channels


class Predictor(ABC):
    """A fitted map from encoded rows to scores."""

    @abstractmethod
    def scores(self, X: Matrix) -> Array: ...


@stored("blend")
@dataclass(frozen=True)
class Blend(Predictor):
    """A weighted sum of scores."""

    weights: list[float]
    members: list[Predictor]

    def scores(self, X: Matrix) -> Array:
        return np.asarray(sum(w * member.scores(X) for w, member in zip(self.weights, self.members, strict=True)))


@stored("on_columns")
@dataclass(frozen=True)
class OnColumns(Predictor):
    columns: Array
    inner: Predictor
    is_dense: bool

    def scores(self, X: Matrix) -> Array:
        return self.inner.scores(X[:, self.columns].toarray() if self.is_dense else X[:, self.columns])


@dataclass(frozen=True)
class Effort:
    """When a stage of a fit may stop. `share` is how much of the whole fit will then be done."""

    max_iter: int
    tolerance: float
    share: float = 1.0


class Fitter(ABC):
    """One model's parameters, on their way to a minimum of one objective."""

    objective: Objective
    value = np.inf
    converged = False
    n_iter = 0

    @abstractmethod
    def fit(self, penalty: float, effort: Effort) -> None:
        """Go on from the current parameters. Between calls, `objective` may get another temperature or channels."""

    @abstractmethod
    def scores(self, rows: Array | None = None) -> Array:
        """The scores of some or all of the training rows."""

    def snapshot(self) -> "Fitter":
        """Its parameters as they are now, for another fit to start from."""
        return copy(self)

    def unseen_scores(self) -> Array:
        """Those of all the training rows, out of fold where the model memorises."""
        return self.scores()

    def improved_channels(self, steps: int) -> Channels:
        """EM steps on the objective's channels, at the current scores."""
        sources = self.objective.row_sources
        return sources.improved(self.objective.channels, self.scores(sources.rows), steps)

    @abstractmethod
    def predictor(self) -> Predictor: ...


@dataclass(frozen=True)
class Traits:
    """What the search and the verdict need to know of a family of models."""

    # A fit can be repeated from where it ended, as EM and annealing do. Boosting cannot.
    refits: bool = True
    # It is smooth along the rows' neighbour graph, so unlabelled rows shape it.
    uses_graph: bool = False
    # Its scores for the training rows repeat their evidence, and each fit is costly.
    memorises: bool = False


class Learner(ABC):
    """A family of models over one matrix of rows. The penalty is its one knob for smoothness."""

    traits: ClassVar[Traits] = Traits()

    @abstractmethod
    def path(self) -> list[float]:
        """The penalties worth trying, smoothest first."""

    @abstractmethod
    def default_penalty(self) -> float:
        """For when there are too few statements to choose one."""

    def penalties(self, alpha: float | None) -> list[float]:
        """What the user's `alpha` leaves to try."""
        return self.path() if alpha is None else [alpha]

    def alpha_at(self, penalty: float) -> float:
        return penalty

    @abstractmethod
    def start(self, objective: Objective, warm: Fitter | None = None, noise: Array | None = None) -> Fitter:
        """A fitter that starts from scratch, from another of this learner's, or near the scores `noise`."""

    def sketch(self, width: int) -> "Learner":
        """A cheaper likeness for the search, from whose fitters this learner can start."""
        return self

    def resume(self, objective: Objective, last: Predictor, X: Matrix) -> Fitter | None:
        """A fitter that starts from an earlier fit's predictor, where this family can. `X` are the encoded rows."""
        return None
