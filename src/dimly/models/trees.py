"""Define the gradient-boosted tree model: LightGBM, trained on the objective's gradient.

The penalty is 1 divided by the number of boosting rounds.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from dimly.archive import stored
from dimly.arrays import Array, Matrix
from dimly.errors import DimlyError
from dimly.models.base import Fitter, Learner, Predictor, StoppingRule, Traits
from dimly.objective.compiled import Objective
from dimly.parallel import n_threads

# The numbers of boosting rounds that the search tries.
_ROUNDS = (10, 20, 40, 70, 120, 200, 330, 550)
# LightGBM uses several threads from this many rows.
_THREADED_ROWS = 10_000


def import_lightgbm() -> Any:
    """Import and return LightGBM, or raise DimlyError with installation advice."""
    try:
        import lightgbm
    except (ImportError, OSError) as error:
        raise DimlyError(
            "LightGBM cannot be loaded, so tree models are unavailable. It needs OpenMP: run 'brew install libomp' "
            f"on a Mac, or install libgomp on Linux. ({str(error).splitlines()[0][:100]})"
        ) from error
    return lightgbm


def lightgbm_import_error() -> str:
    """Return the reason why LightGBM cannot be loaded, or an empty string if it can."""
    try:
        import_lightgbm()
    except DimlyError as error:
        return str(error)
    return ""


def _for_lightgbm(X: Matrix) -> Matrix:
    """Return X in a format that LightGBM accepts: a CSR matrix or a float32 array."""
    return sparse.csr_matrix(X) if sparse.issparse(X) else np.asarray(X[:], dtype=np.float32)


def _as_scores(raw: Any, intercept: Array) -> Array:
    """Convert LightGBM's raw output to scores of shape (n_classes, n_rows), and add the intercept.

    With two classes, LightGBM returns one value for each row: the log-odds.
    """
    return np.asarray((np.array([-raw / 2, raw / 2]) if raw.ndim == 1 else raw.T) + intercept[:, None], order="C")


@stored("trees")
@dataclass(frozen=True)
class Trees(Predictor):
    """A fitted LightGBM model, stored as its text dump and an intercept for each class."""

    text: str
    intercept: Array

    @cached_property
    def _booster(self) -> Any:
        """The LightGBM model, loaded from its stored text."""
        return import_lightgbm().Booster(model_str=self.text)

    def scores(self, X: Matrix) -> Array:
        """Return the trees' raw scores plus the intercept, with shape (n_classes, n_rows)."""
        return _as_scores(self._booster.predict(_for_lightgbm(X), raw_score=True, verbosity=-1), self.intercept)


class TreeLearner(Learner):
    """Gradient-boosted trees, regularised by the number of rounds.

    `alpha` is the L2 penalty on the leaves. `step_factor` multiplies the learning rate and divides the numbers of
    rounds.
    """

    traits = Traits(refits=False)

    def __init__(
        self, X: Matrix, alpha: float | None, seed: int, step_factor: float = 1.0, max_rounds: int = _ROUNDS[-1]
    ) -> None:
        self.step_factor, self.max_rounds = step_factor, max_rounds
        self.X, self.alpha, self.seed = _for_lightgbm(X), 1.0 if alpha is None else alpha, seed

    def penalty_path(self) -> list[float]:
        """Return the reciprocals of the numbers of boosting rounds to try, fewest rounds first."""
        return [1 / round(rounds / self.step_factor) for rounds in _ROUNDS if rounds <= self.max_rounds]

    def default_penalty(self) -> float:
        """Return the penalty that stands for 60 rounds."""
        return 1 / 60

    def penalties(self, alpha: float | None) -> list[float]:
        """Return the whole path, since `alpha` regularises the leaves and does not fix the number of rounds."""
        return self.penalty_path()

    def alpha_at(self, penalty: float) -> float:
        """Return the L2 penalty on the leaves, which does not depend on the number of rounds."""
        return self.alpha

    def start(self, objective: Objective, warm: Fitter | None = None, initial_scores: Array | None = None) -> Fitter:
        """Return a fitter with no trees yet. `warm` and `initial_scores` are ignored."""
        return TreeFitter(self, objective)


class TreeFitter(Fitter):
    """A LightGBM booster in training, with the objective as its custom loss."""

    def __init__(self, learner: TreeLearner, objective: Objective) -> None:
        self.learner, self.objective, lightgbm = learner, objective, import_lightgbm()
        self._rows = objective.rows if len(objective.rows) else np.arange(objective.n_rows)
        few_rows = len(self._rows) <= 5000
        parameters = {
            "objective": "none",
            "num_class": 1 if objective.n_classes == 2 else objective.n_classes,
            "learning_rate": (0.15 if few_rows else 0.1) * learner.step_factor,
            "num_leaves": 8 if few_rows else 12,
            "lambda_l2": learner.alpha,
            "max_delta_step": 3.0,
            "min_data_in_leaf": int(np.clip(len(self._rows) // 20, 1, 20)),
            "min_data_in_bin": 1,
            "min_sum_hessian_in_leaf": 1e-6,
            "feature_fraction": float(np.clip(20 / learner.X.shape[1], 0.2 if few_rows else 0.7, 1)),
            "feature_fraction_bynode": 0.7 if learner.X.shape[1] > 4 else 1.0,
            "max_bin": 31 if few_rows else 255,
            "feature_pre_filter": False,
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": self._thread_count(),
            "seed": learner.seed,
            "verbosity": -1,
        }
        data = lightgbm.Dataset(learner.X[self._rows], label=np.zeros(len(self._rows)), params=parameters)
        self._booster = lightgbm.Booster(parameters, data)
        self._intercept, self._curvature_ratio = np.zeros(objective.n_classes), 1.0
        self._last: tuple[Array, Array] | None = None
        self._predicted: tuple[Array | None, int, Any] = None, 0, 0.0

    def _thread_count(self) -> int:
        """Return LightGBM's number of threads.

        Small data get one: threads would only wait for each other, and on a busy machine for very long.
        """
        return n_threads() if len(self._rows) >= _THREADED_ROWS else 1

    def fit(self, penalty: float, effort: StoppingRule) -> None:
        """Add boosting rounds until there are `effort.share / penalty`, but at most `effort.max_iter` in this call."""
        rounds_left = round(round(1 / penalty) * effort.share) - self.n_iter
        self._last = None
        # LightGBM keeps its verbosity for each thread, and this may be a new one.
        self._booster.reset_parameter({"verbosity": -1, "num_threads": self._thread_count()})
        for _ in range(min(rounds_left, effort.max_iter)):
            self._booster.update(fobj=self._gradient_and_hessian)
            self.n_iter += 1
        self.converged = rounds_left <= effort.max_iter

    def _gradient_and_hessian(self, raw: Array, _: Any) -> tuple[Array, Array]:
        """Return the gradient and the diagonal Hessian for LightGBM's next round.

        The intercept is first refitted by Newton steps, and its direction is removed from the gradient. The Hessian is
        that of exact labels, times `_curvature_ratio`.
        """
        scores = np.zeros((self.objective.n_classes, self.objective.n_rows))
        # A large group constrains the intercept very tightly. If the trees had to fit it, it would oscillate.
        for _ in range(10):
            scores[:, self._rows] = _as_scores(raw, self._intercept)
            self.value, gradient = self.objective(scores)
            hessian = self.objective.curvature(scores) + 1e-12
            shift = gradient.sum(axis=1) / hessian.sum(axis=1) * (1 - 1 / len(scores))
            self._intercept = self._intercept - np.clip(shift, -1, 1)
            if np.abs(shift).max() < 0.05 * self._curvature_ratio**0.5:
                break
        scores, gradient, hessian = (part[:, self._rows] for part in (scores, gradient, hessian))
        gradient -= hessian * (gradient.sum(axis=1) / hessian.sum(axis=1))[:, None]
        self._update_curvature_ratio(scores, gradient, hessian)
        hessian *= self._curvature_ratio
        return (gradient[1], hessian[1]) if raw.ndim == 1 else (gradient.T, hessian.T)

    def _update_curvature_ratio(self, scores: Array, gradient: Array, hessian: Array) -> None:
        """Update the ratio of the true curvature to the approximate Hessian, from the last round's gradient change.

        The approximate Hessian is that of exact labels, and weak labels have less curvature.
        """
        if self._last is not None:
            step = scores - self._last[0]
            step -= ((step * hessian).sum(axis=1) / hessian.sum(axis=1))[:, None]
            expected = float((step * step * hessian).sum()) * (2 if len(scores) == 2 else 1)
            if expected > 0:
                ratio = float((step * (gradient - self._last[1])).sum()) / expected
                self._curvature_ratio = float(np.clip(ratio, max(0.7 * self._curvature_ratio, 1e-3), 1.0))
        self._last = scores, gradient

    def scores(self, rows: Array | None = None) -> Array:
        """Return the current scores of some or all training rows.

        The search asks for the same rows repeatedly, so the last result is cached and only new trees are evaluated.
        """
        cached_rows, cached_rounds, raw = self._predicted
        cached_rounds, raw = (cached_rounds, raw) if cached_rows is rows else (0, 0.0)
        if cached_rounds < (n_rounds := self._booster.current_iteration()) or not cached_rounds:
            X = self.learner.X if rows is None else self.learner.X[rows]
            raw = raw + self._booster.predict(
                X, cached_rounds, raw_score=True, verbosity=-1, num_threads=self._thread_count()
            )
        self._predicted = rows, n_rounds, raw
        return _as_scores(raw, self._intercept)

    def predictor(self) -> Predictor:
        """Return the trees grown so far as a `Predictor`."""
        return Trees(self._booster.model_to_string(), self._intercept)
