"""The coordinates in which a linear model is fitted, so that few steps reach its minimum."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.fft import dct

from dimly.arrays import Array, Matrix
from dimly.models.products import Linear
from dimly.supervision.evidence import Evidence

_MAX_WHITENED_COLUMNS = 1024
_MOMENT_CELLS = 4_000_000


@dataclass(frozen=True)
class Moments:
    """The columns' means, and their variances along the axes of `rotation` (None: the columns themselves)."""

    mean: Array
    variance: Array
    rotation: Array | None

    @classmethod
    def of(cls, X: Matrix, whiten: bool = True) -> "Moments":
        if sparse.issparse(X):
            mean = np.asarray(X.mean(axis=0), dtype=float)
            return cls(mean, np.maximum(np.asarray(X.multiply(X).mean(axis=0)) - mean**2, 0), None)
        stride = max(1, X.shape[0] // max(_MOMENT_CELLS // max(X.shape[1], 1), 2000))
        sample = np.asarray(X[::stride], dtype=float)
        mean = sample.mean(axis=0)
        sample = sample - mean
        if whiten and X.shape[1] <= _MAX_WHITENED_COLUMNS:
            return cls.of_covariance(mean, sample.T @ sample / len(sample))
        return cls(mean, np.einsum("ij,ij->j", sample, sample) / len(sample), None)

    @classmethod
    def of_covariance(cls, mean: Array, covariance: Array) -> "Moments":
        variance, rotation = np.linalg.eigh(covariance)
        return cls(mean, np.maximum(variance, 0), rotation)

    @property
    def total_variance(self) -> float:
        return float(self.variance.sum()) or 1.0


class Coordinates:
    """Coordinates in which the penalised objective bends about equally in every direction.

    `weights` are the coefficients, with the score at the mean row as their last column. With `drift`, that score
    moves with the coefficients so that the class shares stay as they are.
    """

    def __init__(
        self,
        moments: Moments,
        evidence: Evidence,
        alpha: float,
        mass: float,
        information: float,
        bend: float,
        drift: Array | None,
    ) -> None:
        self.moments, self._drift, n_classes = moments, drift, len(evidence.classes)
        self._waves, roughness = _waves(evidence)
        # Two columns of scores are ±w / 2, so their squares sum to half of |w|².
        self.alpha = alpha * (2 if n_classes == 2 else 1) * roughness
        curvature = np.hstack(
            [bend * information * moments.variance + self.alpha, np.full_like(roughness, bend * mass)]
        )
        self.scale = 1 / np.sqrt(np.maximum(curvature, 1e-12 * curvature.max() + 1e-30))

    def _rotated(self, weights: Array, inverse: bool = False) -> Array:
        rotation = self.moments.rotation
        if self._waves is not None:
            weights = (self._waves.T if inverse else self._waves).astype(weights.dtype) @ weights
        if rotation is None:
            return weights
        return np.column_stack([weights[:, :-1] @ (rotation.T if inverse else rotation), weights[:, -1]])

    def of(self, weights: Array) -> Array:
        return np.asarray(self._rotated(self._drifted(weights, 1)) / self.scale)

    def _drifted(self, weights: Array, sign: int) -> Array:
        if self._drift is None:
            return weights
        shift = np.tensordot(self._drift, weights[:, :-1], axes=2).astype(weights.dtype)
        return np.column_stack([weights[:, :-1], weights[:, -1] + sign * shift])

    def weights(self, x: Array) -> Array:
        return self._drifted(self._rotated(x * self.scale.astype(x.dtype), inverse=True), -1)

    def penalised(
        self, weights: Array, loss: float, in_coefficients: Array, in_intercept: Array
    ) -> tuple[float, Array]:
        """The objective and its gradient in these coordinates, from the loss and its gradient in a `Linear`."""
        if self._waves is None:
            gradient = self.alpha.item() * weights
        else:
            gradient = (self._waves.T @ (self.alpha * self._waves)).astype(weights.dtype) @ weights
        penalty = 0.5 * float(np.einsum("kd,kd->k", weights[:, :-1], gradient[:, :-1]).sum(dtype=float))
        gradient[:, :-1] += in_coefficients
        gradient[:, :-1] -= np.outer(in_intercept.astype(weights.dtype), self.moments.mean.astype(weights.dtype))
        gradient[:, -1] = in_intercept
        if self._drift is not None:
            gradient[:, :-1] -= np.tensordot(in_intercept, self._drift, axes=1)
        return loss + penalty, self._rotated(gradient) * self.scale.astype(weights.dtype)


def _waves(evidence: Evidence) -> tuple[Array | None, Array]:
    """Cosines along ordered classes, and each one's share of the penalty. Neighbours' weights are drawn together."""
    if not evidence.order:
        return None, np.ones((1, 1))
    ranks, n_classes = [evidence.order.index(label) for label in evidence.classes], len(evidence.classes)
    roughness = np.maximum(np.arange(n_classes), 1.0) ** 3
    return dct(np.eye(n_classes), norm="ortho", axis=0)[:, ranks], (roughness * np.mean(1 / roughness[1:]))[:, None]


def as_linear(weights: Array, moments: Moments) -> Linear:
    coefficients = np.ascontiguousarray(weights[:, :-1])
    return Linear(coefficients, weights[:, -1] - coefficients @ moments.mean.astype(weights.dtype))


def as_weights(model: Linear, moments: Moments) -> Array:
    return np.column_stack([model.coefficients, model.scores(moments.mean[None])]).astype(model.coefficients.dtype)
