"""Precondition a linear model's parameters, so that the optimiser needs few steps."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.fft import dct

from dimly.arrays import Array, Matrix
from dimly.models.products import Linear
from dimly.supervision.evidence import Evidence

# Wider matrices are only scaled, without the rotation to principal axes.
_MAX_WHITENED_COLUMNS = 1024
# The moments of a dense matrix are estimated from about this many of its cells.
_MOMENT_CELLS = 4_000_000


@dataclass(frozen=True)
class Moments:
    """The columns' means, and their variances along the principal axes in `rotation`.

    If `rotation` is None, the variances are those of the columns themselves.
    """

    mean: Array
    variance: Array
    rotation: Array | None

    @classmethod
    def of(cls, X: Matrix, whiten: bool = True) -> "Moments":
        """Estimate the moments of X, from a subsample of the rows if X is dense and large.

        With `whiten`, the principal axes are computed too, unless X is sparse or very wide.
        """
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
        """Return the moments along the principal axes of a covariance matrix."""
        variance, rotation = np.linalg.eigh(covariance)
        return cls(mean, np.maximum(variance, 0), rotation)

    @property
    def total_variance(self) -> float:
        """The sum of the variances, or 1 if all columns are constant."""
        return float(self.variance.sum()) or 1.0


class Preconditioner:
    """A preconditioner: coordinates in which the penalised objective has similar curvature in every direction.

    The methods convert between the optimiser's variables `x` and `weights`, which are the coefficients with the score
    at the mean row as a last column. `mass` and `information` are `Objective.total_masses`, and `row_curvature` is a
    typical row's curvature in one score. With `drift`, the last column moves with the coefficients so that the
    predicted class shares stay unchanged.
    """

    def __init__(
        self,
        moments: Moments,
        evidence: Evidence,
        alpha: float,
        mass: float,
        information: float,
        row_curvature: float,
        drift: Array | None,
    ) -> None:
        self.moments, self._drift, n_classes = moments, drift, len(evidence.classes)
        self._class_basis, roughness = _ordinal_basis(evidence)
        # With two classes, their weights are ±w / 2, so their squares sum to half of |w|².
        self.alpha = alpha * (2 if n_classes == 2 else 1) * roughness
        curvature = np.hstack(
            [row_curvature * information * moments.variance + self.alpha, np.full_like(roughness, row_curvature * mass)]
        )
        self.scale = 1 / np.sqrt(np.maximum(curvature, 1e-12 * curvature.max() + 1e-30))

    def _rotate(self, weights: Array, inverse: bool = False) -> Array:
        """Rotate weights to the features' principal axes and the ordered classes' cosine basis, or back."""
        rotation = self.moments.rotation
        if self._class_basis is not None:
            weights = (self._class_basis.T if inverse else self._class_basis).astype(weights.dtype) @ weights
        if rotation is None:
            return weights
        return np.column_stack([weights[:, :-1] @ (rotation.T if inverse else rotation), weights[:, -1]])

    def from_weights(self, weights: Array) -> Array:
        """Convert weights to the optimiser's variables."""
        return np.asarray(self._rotate(self._shift_intercepts(weights, 1)) / self.scale)

    def _shift_intercepts(self, weights: Array, sign: int) -> Array:
        """Add (`sign=1`) or subtract (`sign=-1`) the intercept shift that `drift` ties to the coefficients."""
        if self._drift is None:
            return weights
        shift = np.tensordot(self._drift, weights[:, :-1], axes=2).astype(weights.dtype)
        return np.column_stack([weights[:, :-1], weights[:, -1] + sign * shift])

    def to_weights(self, x: Array) -> Array:
        """Convert the optimiser's variables back to weights."""
        return self._shift_intercepts(self._rotate(x * self.scale.astype(x.dtype), inverse=True), -1)

    def add_penalty(
        self, weights: Array, loss: float, coefficient_gradient: Array, intercept_gradient: Array
    ) -> tuple[float, Array]:
        """Return the loss plus the L2 penalty, and its gradient with respect to the optimiser's variables.

        The gradients passed in are those of the loss, with respect to the parameters of a `Linear` model.
        """
        if self._class_basis is None:
            gradient = self.alpha.item() * weights
        else:
            gradient = (self._class_basis.T @ (self.alpha * self._class_basis)).astype(weights.dtype) @ weights
        penalty = 0.5 * float(np.einsum("kd,kd->k", weights[:, :-1], gradient[:, :-1]).sum(dtype=float))
        gradient[:, :-1] += coefficient_gradient
        gradient[:, :-1] -= np.outer(intercept_gradient.astype(weights.dtype), self.moments.mean.astype(weights.dtype))
        gradient[:, -1] = intercept_gradient
        if self._drift is not None:
            gradient[:, :-1] -= np.tensordot(intercept_gradient, self._drift, axes=1)
        return loss + penalty, self._rotate(gradient) * self.scale.astype(weights.dtype)


def _ordinal_basis(evidence: Evidence) -> tuple[Array | None, Array]:
    """Return a cosine basis over ordered classes, and the penalty factor of each basis vector.

    Higher frequencies are penalised more, which draws the weights of neighbouring classes together. Unordered classes
    get None and a factor of 1.
    """
    if not evidence.order:
        return None, np.ones((1, 1))
    ranks, n_classes = [evidence.order.index(label) for label in evidence.classes], len(evidence.classes)
    roughness = np.maximum(np.arange(n_classes), 1.0) ** 3
    return dct(np.eye(n_classes), norm="ortho", axis=0)[:, ranks], (roughness * np.mean(1 / roughness[1:]))[:, None]


def as_linear(weights: Array, moments: Moments) -> Linear:
    """Convert weights, whose last column is the score at the mean row, to a `Linear` model."""
    coefficients = np.ascontiguousarray(weights[:, :-1])
    return Linear(coefficients, weights[:, -1] - coefficients @ moments.mean.astype(weights.dtype))


def as_weights(model: Linear, moments: Moments) -> Array:
    """Convert a `Linear` model to weights: its coefficients, with the score at the mean row as a last column."""
    return np.column_stack([model.coefficients, model.scores(moments.mean[None])]).astype(model.coefficients.dtype)
