"""A scale and a bias on scores, and the logistic regression by which exact labels choose such weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from dimly.archive import stored
from dimly.arrays import Array, Matrix, log_softmax
from dimly.supervision.evidence import Evidence

# Fewer exact labels would calibrate to chance.
LEAST_LABELS = 8
# More rows would only cost time.
_MOST_ROWS = 5000
# Exact labels are held out in this many parts, so that none is predicted with its own help.
LABEL_FOLDS = 5
# Rows that were picked by their class must not set the classes' shares, so the prior on a bias is then this firm.
_PICKED_BIAS_PRECISION = 30.0
# A scale lies within these limits, since separable rows would make it endless.
_SCALES = 0.03, 3.0
# It is found to about this relative precision. More would cost time and change no choice.
_SCALE_TOLERANCE = 0.15


@stored("calibration")
@dataclass(frozen=True)
class Calibration:
    """`scale * scores + bias`, for scores that are classes by rows."""

    scale: float = 1.0
    bias: Array | None = None

    def __call__(self, scores: Array) -> Array:
        scaled = scores if self.scale == 1 else self.scale * scores
        return scaled if self.bias is None else scaled + self.bias[:, None]

    def then(self, later: "Calibration") -> "Calibration":
        """Return the calibration that applies this one, and then `later`."""
        bias = later.bias if self.bias is None else later(self.bias[:, None])[:, 0]
        return Calibration(self.scale * later.scale, bias)


def best_scale(loss: Callable[[float], float]) -> Calibration:
    """Return the scale with the least held-out `loss`, under a standard normal prior on its logarithm."""
    found = optimize.minimize_scalar(
        lambda x: loss(float(np.exp(x))) + x * x / 2, bounds=np.log(_SCALES), options={"xatol": _SCALE_TOLERANCE}
    )
    return Calibration(float(np.exp(found.x)))


def can_calibrate(known: Array) -> bool:
    """Return whether there are enough exact labels, of more than one class. `known` has each row's, or -1."""
    return bool(np.count_nonzero(known >= 0) >= LEAST_LABELS and len(np.unique(known[known >= 0])) > 1)


def calibration_rows(is_wanted: Array) -> Array:
    """Return the positions of the wanted rows, evenly thinned where they are many."""
    rows = np.flatnonzero(is_wanted)
    return rows[:: 1 + len(rows) // _MOST_ROWS]


def logistic_fit(
    design: Matrix, targets: Array, mean: Array, precision: Matrix, evidence: Evidence
) -> tuple[Array, Array]:
    """Fit a multinomial logistic regression, and return its non-negative weights and a bias for each class.

    `design` has a line for each row and class. `targets` are by row and class, and sum to each row's weight. The
    weights have a Gaussian prior with this `mean` and `precision`. A bias has a standard normal one, unless the
    evidence's exact labels were picked.
    """
    n_classes, row_weights = targets.shape[1], targets.sum(axis=1, keepdims=True)
    bias_precision = 1.0 if evidence.labels_show_shares else _PICKED_BIAS_PRECISION
    start = np.append(mean, np.zeros(n_classes))

    def loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        weights, bias = parameters[:-n_classes], parameters[-n_classes:]
        logp = log_softmax((design @ weights).reshape(targets.shape) + bias, axis=1)
        slope = row_weights * np.exp(logp) - targets
        pull = np.append(precision @ (weights - mean), bias_precision * bias)
        loss = (parameters - start) @ pull / 2 - (logp * targets).sum()
        return loss, np.append(design.T @ slope.ravel(), slope.sum(axis=0)) + pull

    bounds = [(0, None)] * len(mean) + [(None, None)] * n_classes
    found = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds, method="L-BFGS-B").x
    return found[:-n_classes], found[-n_classes:]
