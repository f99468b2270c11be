"""Define the Gaussian mixture model, whose smoothness term is `-log P(x)` (the paper's eq. 5).

The likelihood principle gives maximum likelihood (ML). Minimum entropy, with equal fixed
weights, gives classification maximum likelihood (CML).
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from dimly import limits
from dimly.archive import stored
from dimly.arrays import Array, Matrix, softmax, softmax_and_logsumexp
from dimly.errors import DimlyError
from dimly.models.base import Fitter, Learner, Predictor, StoppingRule
from dimly.models.linear import LinearLearner
from dimly.objective.compiled import Objective

COVARIANCES = ("full", "tied", "diagonal", "spherical", "tied_spherical")


@stored("mixture")
@dataclass(frozen=True)
class Mixture(Predictor):
    """A fitted Gaussian mixture with one component for each class.

    `covariances` has a matrix, or only its diagonal, for each class.
    """

    weights: Array
    means: Array
    covariances: Array

    def scores(self, X: Matrix) -> Array:
        """Return the joint log-densities `log P(class, x)`, with shape (n_classes, n_rows)."""
        scores = np.empty((len(self.means), X.shape[0]))
        for k, (mean, covariance) in enumerate(zip(self.means, self.covariances, strict=True)):
            root = np.linalg.cholesky(covariance) if covariance.ndim == 2 else np.sqrt(covariance)
            whitened = (X - mean) @ np.linalg.inv(root).T if root.ndim == 2 else (X - mean) / root
            log_volume = np.log(np.sqrt(2 * np.pi) * (np.diag(root) if root.ndim == 2 else root)).sum()
            scores[k] = np.log(self.weights[k]) - log_volume - 0.5 * np.einsum("ij,ij->i", whitened, whitened)
        return scores


class MixtureLearner(Learner):
    """A Gaussian mixture model on dense features.

    The penalty is added to every variance, which keeps a component from collapsing onto a point.
    """

    def __init__(self, X: Matrix, covariance: str, n_classes: int) -> None:
        if sparse.issparse(X):
            raise DimlyError(
                "model='mixture' cannot take sparse features, such as text: it would make them dense. "
                "Use model='linear', or reduce them to a few dense columns first."
            )
        if covariance in ("full", "tied"):
            what = f"covariance={covariance!r}: classes times columns squared"
            limits.check(what, n_classes * X.shape[1] ** 2, 50_000_000, "Use covariance='diagonal'.")
        self.X = np.asarray(X[:], dtype=float)
        self.covariance = covariance
        self.guide = LinearLearner(X)
        self.variance: float = self.guide.moments.total_variance / X.shape[1]

    def penalty_path(self) -> list[float]:
        """Return penalties that fall by factors of 5 from the columns' mean variance."""
        return [self.variance * 5.0**-step for step in range(7)]

    def default_penalty(self) -> float:
        """Return a hundredth of the columns' mean variance."""
        return 0.01 * self.variance

    def start(self, objective: Objective, warm: Fitter | None = None, initial_scores: Array | None = None) -> Fitter:
        """Return a fitter whose responsibilities come from `warm`, else `initial_scores`, else a linear fit."""
        if isinstance(warm, MixtureFitter):
            return MixtureFitter(self, objective, warm.responsibilities)
        if initial_scores is not None:
            return MixtureFitter(self, objective, np.eye(len(initial_scores))[:, initial_scores.argmax(axis=0)])
        guide = self.guide.start(objective)
        guide.fit(self.guide.default_penalty(), StoppingRule(200, 1e-6))
        return MixtureFitter(self, objective, _e_step(objective, guide.scores())[1])

    def estimate(self, responsibilities: Array, floor: float, equal_weights: bool) -> Mixture:
        """Run the M step: fit a mixture to responsibilities of shape (n_classes, n_rows).

        `floor` is added to every variance.
        """
        responsibilities = responsibilities + 1e-12
        mass = responsibilities.sum(axis=1)
        means = responsibilities @ self.X / mass[:, None]
        shares = mass / mass.sum()
        class_covariances = []
        for weights, mean in zip(responsibilities / mass[:, None], means, strict=True):
            centred = self.X - mean
            class_covariances.append(
                (centred.T * weights) @ centred if self.covariance in ("full", "tied") else weights @ centred**2
            )
        covariances = np.array(class_covariances)
        if self.covariance.endswith("spherical"):
            covariances[:] = covariances.mean(axis=1, keepdims=True)
        if self.covariance.startswith("tied"):
            covariances[:] = np.tensordot(shares, covariances, axes=1)
        covariances += max(floor, 1e-10 * self.variance) * (np.eye(means.shape[1]) if covariances.ndim == 3 else 1)
        return Mixture(np.full(len(mass), 1 / len(mass)) if equal_weights else shares, means, covariances)


def _e_step(objective: Objective, scores: Array) -> tuple[float, Array]:
    """Run the E step, and return the objective including `-log P(x)`, and the new responsibilities.

    The responsibilities are minus that objective's gradient with respect to `log P(class, x)`, clipped at 0.
    """
    loss, gradient = objective(scores - scores.max(axis=0))
    return loss - float(softmax_and_logsumexp(scores)[1].sum()), np.maximum(softmax(scores) - gradient, 0)


class MixtureFitter(Fitter):
    """The state of EM for a Gaussian mixture."""

    def __init__(self, learner: MixtureLearner, objective: Objective, responsibilities: Array) -> None:
        self.learner, self.objective, self.responsibilities = learner, objective, responsibilities

    def fit(self, penalty: float, effort: StoppingRule) -> None:
        """Run EM, shortening the step whenever it would raise the objective."""
        equal_weights = self.objective.criterion.is_min_entropy
        self.value, self.converged, step, targets = np.inf, False, 1.0, self.responsibilities
        for _ in range(effort.max_iter):
            self.n_iter += 1
            trial = self.responsibilities + step * (targets - self.responsibilities)
            mixture = self.learner.estimate(trial, penalty, equal_weights)
            value, new_targets = _e_step(self.objective, mixture.scores(self.learner.X))
            gain = self.value - value
            if gain >= 0:
                self.mixture, self.value, self.responsibilities, targets = mixture, value, trial, new_targets
            # Plain EM always descends, but a heavy statement about a group can make a full step overshoot.
            step = min(1.0, 1.5 * step) if gain >= 0 else step / 4
            if 0 <= gain <= max(effort.tolerance, 1e-8) * len(self.learner.X) or step < 1e-3:
                self.converged = True
                break

    def scores(self, rows: Array | None = None) -> Array:
        """Return the joint log-densities of some or all training rows."""
        return self.mixture.scores(self.learner.X if rows is None else self.learner.X[rows])

    def predictor(self) -> Predictor:
        """Return the fitted mixture."""
        return self.mixture
