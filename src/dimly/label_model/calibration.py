"""Calibrate scores with a scale and a class bias, and fit weights to exact labels by logistic regression."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from dimly.archive import stored
from dimly.arrays import Array, Matrix, log_softmax
from dimly.supervision.evidence import Evidence

# The fewest exact labels to calibrate on. With fewer, the calibration would fit noise.
MIN_CALIBRATION_LABELS = 8
# The most rows to calibrate on. More would only cost time.
_MAX_ROWS = 5000
# The number of folds in which exact labels are held out, so that no label helps to predict itself.
LABEL_FOLDS = 5
# The precision of a bias's prior where labelled rows were picked by their class, and must not set the class shares.
_PICKED_BIAS_PRECISION = 30.0
# The limits of a scale, which would grow without bound on separable rows.
_SCALE_LIMITS = 0.03, 3.0
# The relative precision to which a scale is found. More would cost time and change no choice.
_SCALE_TOLERANCE = 0.15


@stored("calibration")
@dataclass(frozen=True)
class Calibration:
    """The map `scale * scores + bias`, for scores of shape (n_classes, n_rows) and one bias per class."""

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
    """Return the calibration whose scale minimises `loss(scale)`, as in temperature scaling.

    The logarithm of the scale has a standard normal prior.
    """
    optimum = optimize.minimize_scalar(
        lambda x: loss(float(np.exp(x))) + x * x / 2, bounds=np.log(_SCALE_LIMITS), options={"xatol": _SCALE_TOLERANCE}
    )
    return Calibration(float(np.exp(optimum.x)))


def can_calibrate(known: Array) -> bool:
    """Return whether there are enough exact labels, of at least two classes, to calibrate on.

    `known` has each row's class index, or -1 where it has no exact label.
    """
    return bool(np.count_nonzero(known >= 0) >= MIN_CALIBRATION_LABELS and len(np.unique(known[known >= 0])) > 1)


def calibration_rows(is_wanted: Array) -> Array:
    """Return the positions where the mask is true, evenly subsampled if there are too many."""
    rows = np.flatnonzero(is_wanted)
    return rows[:: 1 + len(rows) // _MAX_ROWS]


def logistic_fit(
    design: Matrix, targets: Array, mean: Array, precision: Matrix, evidence: Evidence
) -> tuple[Array, Array]:
    """Fit a multinomial logistic regression, and return its non-negative weights and a bias for each class.

    `design` has shape (n_rows * n_classes, n_weights), with the classes of one row adjacent. `targets` has shape
    (n_rows, n_classes), and sums to each row's weight. The weights have a Gaussian prior with this `mean` and
    `precision`. Each bias has a standard normal prior, or a much tighter one if the evidence's exact labels may have
    been picked by their class.
    """
    n_classes, row_weights = targets.shape[1], targets.sum(axis=1, keepdims=True)
    bias_precision = 1.0 if evidence.labels_reflect_class_shares else _PICKED_BIAS_PRECISION
    start = np.append(mean, np.zeros(n_classes))

    def loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        """Return the cross-entropy plus the priors' penalty, and the gradient."""
        weights, bias = parameters[:-n_classes], parameters[-n_classes:]
        logp = log_softmax((design @ weights).reshape(targets.shape) + bias, axis=1)
        residuals = row_weights * np.exp(logp) - targets
        prior_gradient = np.append(precision @ (weights - mean), bias_precision * bias)
        loss = (parameters - start) @ prior_gradient / 2 - (logp * targets).sum()
        return loss, np.append(design.T @ residuals.ravel(), residuals.sum(axis=0)) + prior_gradient

    bounds = [(0, None)] * len(mean) + [(None, None)] * n_classes
    solution = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds, method="L-BFGS-B").x
    return solution[:-n_classes], solution[-n_classes:]
