"""Define the Laplacian model, which is the paper's eq. 25.

Each row has free class probabilities η, under the penalty `alpha Σ w_ij |η_i - η_j|²`.
"""

import numpy as np
from scipy.sparse.csgraph import laplacian

from dimly.arrays import Array, Matrix, softmax
from dimly.models.base import Fitter, Learner, Predictor, StoppingRule, Traits
from dimly.models.graph import GraphLearner
from dimly.models.lbfgs import minimise
from dimly.models.neighbours import NeighbourIndex, NeighbourScores
from dimly.objective.compiled import Objective


class LaplacianLearner(Learner):
    """A transductive model with free scores for each row, smoothed along the neighbour graph."""

    traits = Traits(uses_graph=True)

    def __init__(self, X: Matrix, graph: GraphLearner, adjacency: Matrix = None) -> None:
        self.X, self.graph = X[:], graph
        self.adjacency = NeighbourIndex(self.X).adjacency() if adjacency is None else adjacency
        self.laplacian = laplacian(self.adjacency).tocsr()

    def penalty_path(self) -> list[float]:
        """Return five penalties, falling by factors of 4 from four times the default."""
        return [self.default_penalty() * 4.0**-step for step in range(-1, 4)]

    def default_penalty(self) -> float:
        """Return a penalty that is inversely proportional to the graph's mean degree."""
        return 0.25 / (float(self.laplacian.diagonal().mean()) or 1.0)

    def start(self, objective: Objective, warm: Fitter | None = None, initial_scores: Array | None = None) -> Fitter:
        """Return a fitter that starts from the scores of `warm`, or otherwise from a fit of the graph model."""
        if warm is not None:
            return LaplacianFitter(self, objective, warm.scores())
        # Information spreads slowly from row to row; the graph model carries it everywhere at once.
        guide = self.graph.start(objective, initial_scores=initial_scores)
        guide.fit(self.graph.default_penalty(), StoppingRule(200, 1e-6))
        return LaplacianFitter(self, objective, guide.scores())


class LaplacianFitter(Fitter):
    """The training state of the Laplacian model, whose parameters are the training rows' scores."""

    def __init__(self, learner: LaplacianLearner, objective: Objective, scores: Array) -> None:
        self.learner, self.objective, self._scores = learner, objective, scores

    def fit(self, penalty: float, effort: StoppingRule) -> None:
        """Minimise the loss plus the Laplacian penalty by L-BFGS, with a diagonal preconditioner."""
        matrix = self.learner.laplacian
        scale = 2 / np.sqrt(self.objective.masses[0] + penalty * matrix.diagonal() + 1e-9)

        def penalised(x: Array) -> tuple[float, Array]:
            """Return the penalised loss and its gradient at the rescaled scores `x`."""
            scores = x * scale
            loss, gradient = self.objective(scores)
            eta = softmax(scores)
            # The sum over ordered pairs is twice ηᵀLη.
            slope = 4 * penalty * (matrix @ eta.T).T
            gradient += eta * (slope - (eta * slope).sum(axis=0))
            return loss + float((eta * slope).sum()) / 2, gradient * scale

        # The scores of a row whose probability tends to 1 diverge, so a tight tolerance would never be met.
        solution = minimise(penalised, self._scores / scale, StoppingRule(effort.max_iter, max(effort.tolerance, 1e-6)))
        self._scores, self.value, self.converged = solution.x * scale, solution.value, solution.converged
        self.n_iter += solution.n_iter

    def scores(self, rows: Array | None = None) -> Array:
        """Return the current scores of some or all training rows."""
        return self._scores if rows is None else self._scores.take(rows, axis=1)

    def predictor(self) -> Predictor:
        """Return a predictor that scores only rows that were in the training data."""
        return NeighbourScores(self.learner.X, self._scores, transductive=True)
