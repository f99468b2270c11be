"""Define the interfaces that every model implements: `Learner`, `Fitter` and `Predictor`.

Scores are logits of shape (n_classes, n_rows), and softmax turns them into probabilities.
"""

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
    """A fitted model, which maps encoded rows to class scores."""

    @abstractmethod
    def scores(self, X: Matrix) -> Array:
        """Return the class scores (logits) of encoded rows, with shape (n_classes, n_rows)."""


@stored("blend")
@dataclass(frozen=True)
class Blend(Predictor):
    """An ensemble whose scores are a weighted sum of its members' scores."""

    weights: list[float]
    members: list[Predictor]

    def scores(self, X: Matrix) -> Array:
        """Return the weighted sum of the members' scores."""
        return np.asarray(sum(w * member.scores(X) for w, member in zip(self.weights, self.members, strict=True)))


@stored("on_columns")
@dataclass(frozen=True)
class OnColumns(Predictor):
    """A predictor that applies `inner` to a subset of the columns, made dense first if `is_dense`."""

    columns: Array
    inner: Predictor
    is_dense: bool

    def scores(self, X: Matrix) -> Array:
        """Return the inner predictor's scores on the selected columns."""
        return self.inner.scores(X[:, self.columns].toarray() if self.is_dense else X[:, self.columns])


@dataclass(frozen=True)
class StoppingRule:
    """The stopping rule for one stage of a fit.

    `tolerance` is the relative improvement below which the optimiser stops. `share` is the fraction of the whole fit
    that is done at the end of this stage.
    """

    max_iter: int
    tolerance: float
    share: float = 1.0


class Fitter(ABC):
    """The state of one model's training: its current parameters, and the objective that it minimises.

    `value` is the latest value of the penalised objective.
    """

    objective: Objective
    value = np.inf
    converged = False
    n_iter = 0

    @abstractmethod
    def fit(self, penalty: float, effort: StoppingRule) -> None:
        """Continue minimising the penalised objective from the current parameters.

        Between calls, `objective` may be replaced by one with another temperature or other noise models.
        """

    @abstractmethod
    def scores(self, rows: Array | None = None) -> Array:
        """Return the current scores of the given training rows, or of all of them if `rows` is None."""

    def snapshot(self) -> "Fitter":
        """Return a copy with the current parameters, from which another fit can warm-start."""
        return copy(self)

    def out_of_fold_scores(self) -> Array:
        """Return the scores of all training rows, out of fold if the model memorises its training labels."""
        return self.scores()

    def channels_after_em(self, steps: int) -> Channels:
        """Return the sources' noise models after `steps` EM steps at the current scores."""
        sources = self.objective.row_sources
        return sources.run_em(self.objective.channels, self.scores(sources.rows), steps)

    @abstractmethod
    def predictor(self) -> Predictor:
        """Return a `Predictor` for new rows, with the current parameters."""


@dataclass(frozen=True)
class Traits:
    """The properties of a family of models that the search and the verdict depend on."""

    # Whether a finished fit can be refitted from its parameters, as EM and annealing need. Boosting cannot.
    refits: bool = True
    # Whether the model is smooth along the rows' neighbour graph, so that unlabelled rows affect it.
    uses_graph: bool = False
    # Whether its scores on the training rows just repeat their evidence, and each fit is costly.
    memorises: bool = False


class Learner(ABC):
    """A family of models on one feature matrix, with one regularisation parameter, the penalty."""

    traits: ClassVar[Traits] = Traits()

    @abstractmethod
    def penalty_path(self) -> list[float]:
        """Return the regularisation path: the penalties worth trying, strongest first."""

    @abstractmethod
    def default_penalty(self) -> float:
        """Return the penalty to use when there are too few statements to choose one by cross-validation."""

    def penalties(self, alpha: float | None) -> list[float]:
        """Return the penalties to search: the user's `alpha` if it is given, and otherwise the whole path."""
        return self.penalty_path() if alpha is None else [alpha]

    def alpha_at(self, penalty: float) -> float:
        """Return the value of `alpha` to report for a fit with this penalty."""
        return penalty

    @abstractmethod
    def start(self, objective: Objective, warm: Fitter | None = None, initial_scores: Array | None = None) -> Fitter:
        """Return a new fitter for the objective.

        The fitter starts from the parameters of `warm`, an earlier fitter of this learner, or else near
        `initial_scores`. With neither, it starts from scratch.
        """

    def approximation(self, width: int) -> "Learner":
        """Return a cheaper approximation of this learner for the search, or the learner itself if there is none.

        `width` is the number of features to keep. This learner can warm-start from the approximation's fitters.
        """
        return self

    def resume(self, objective: Objective, last: Predictor, X: Matrix) -> Fitter | None:
        """Return a fitter that starts from an earlier fit's predictor, or None if this family cannot do so.

        `X` holds the encoded training rows.
        """
        return None
