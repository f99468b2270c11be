"""What every model provides. Scores are arrays of classes by rows, and softmax makes them probabilities."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from dimly.archive import stored
from dimly.arrays import Array, Matrix
from dimly.objective.compiled import Objective


class Predictor(ABC):
    """A fitted map from encoded rows to scores."""

    @abstractmethod
    def scores(self, X: Matrix) -> Array: ...


@stored("blend")
@dataclass(frozen=True)
class Blend(Predictor):
    """A weighted sum of scores. The weights need not sum to 1: their total sets the confidence."""

    weights: list[float]
    members: list[Predictor]

    def scores(self, X: Matrix) -> Array:
        return np.asarray(sum(w * member.scores(X) for w, member in zip(self.weights, self.members, strict=True)))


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
    def fit(self, strength: float, effort: Effort) -> None:
        """Go on from the current parameters, at the objective's current temperature and channels."""

    @abstractmethod
    def scores(self, rows: Array | None = None) -> Array:
        """The scores of some or all of the training rows."""

    def update_channels(self) -> float:
        """Improve the objective's channels at the current scores. Returns the largest change."""
        sources = self.objective.row_sources
        scores = self.scores(sources.rows)
        return self.objective.update_channels(lambda channels: sources.expect(channels, scores)[0])

    @abstractmethod
    def predictor(self) -> Predictor: ...


class Learner(ABC):
    """A family of models over one matrix of rows. Its `strength` is its one knob for smoothness."""

    # Whether a fit can be repeated from where it ended, as EM and annealing do. Boosting cannot.
    refits = True

    @abstractmethod
    def path(self) -> list[float]:
        """The strengths worth trying, smoothest first."""

    @abstractmethod
    def default_strength(self) -> float:
        """The strength for when there are too few statements to choose one."""

    @abstractmethod
    def start(self, objective: Objective, warm: Fitter | None = None, noise: Array | None = None) -> Fitter:
        """A fitter that starts from scratch, from another of this learner's, or near the scores `noise`."""
