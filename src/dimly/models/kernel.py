"""Define the kernel model: a linear model on Nyström features of a Gaussian (RBF) kernel.

The features are exact when every row is a landmark.
"""

from copy import copy
from dataclasses import dataclass

import numpy as np
from scipy import linalg
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils.extmath import row_norms, safe_sparse_dot

from dimly.archive import stored
from dimly.arrays import Array, Matrix
from dimly.models.base import Predictor
from dimly.models.coordinates import Moments
from dimly.models.linear import LinearLearner
from dimly.models.products import Linear
from dimly.parallel import thread_map

# The rows that one thread transforms at a time.
_CHUNK = 512


def n_landmarks(n_rows: int) -> int:
    """Return the number of Nyström landmarks: up to 1,000, and fewer on large tables to stay near 2 GB of features."""
    return min(n_rows, 1000 if n_rows <= 10_000 else int(np.clip(500_000_000 // n_rows, 64, 500)))


def landmark_rows(n_rows: int, count: int, rng: np.random.Generator) -> Array:
    """Return the sorted indices of `count` random rows, to serve as landmarks."""
    return np.sort(rng.choice(n_rows, count, replace=False))


@stored("nystrom")
@dataclass(frozen=True)
class Nystrom:
    """The Nyström feature map: the kernel values `exp(-gamma |x - landmark|²)`, times the matrix `projection`."""

    landmarks: Matrix
    gamma: float
    projection: Array

    @classmethod
    def from_landmarks(cls, landmarks: Matrix, gamma: float, dtype: type = float) -> "Nystrom":
        """Fit the feature map by eigendecomposition of the landmarks' kernel matrix, largest components first."""
        landmarks = landmarks.astype(float)
        values, vectors = linalg.eigh(rbf_kernel(landmarks, gamma=gamma).astype(dtype), driver="evd")
        kept = values > (1e-9 if dtype is float else 3e-7) * values[-1]
        return cls(landmarks, gamma, (vectors[:, kept] / np.sqrt(values[kept]))[:, ::-1].astype(float))

    def transform(self, X: Matrix, dtype: type = float) -> Array:
        """Return the features of X, with shape (n_rows, n_components)."""
        features: Array = np.empty((X.shape[0], self.projection.shape[1]), dtype=dtype)

        projection: Array = self.projection.astype(dtype)
        landmarks = self.landmarks.astype(dtype)
        squared_norms = row_norms(landmarks, squared=True)

        def fill(start: int) -> None:
            """Compute the features of the chunk of rows that begins at `start`."""
            rows = X[start : start + _CHUNK].astype(dtype)
            kernel = safe_sparse_dot(rows * (2 * self.gamma), landmarks.T, dense_output=True)
            kernel -= self.gamma * squared_norms
            kernel -= self.gamma * row_norms(rows, squared=True)[:, None]
            # Subnormal numbers would slow the product a hundredfold.
            features[start : start + _CHUNK] = np.exp(np.clip(kernel, -60, 0, out=kernel), out=kernel) @ projection

        thread_map(fill, range(0, X.shape[0], _CHUNK))
        return features

    def with_head(self, head: Linear) -> "Kernel":
        """Compose the feature map with a linear model into one predictor."""
        return Kernel(Nystrom(self.landmarks, self.gamma, self.projection @ head.coefficients.T), head.intercept)


@stored("kernel")
@dataclass(frozen=True)
class Kernel(Predictor):
    """A fitted kernel model. The linear coefficients are folded into the projection of `expansion`."""

    expansion: Nystrom
    intercept: Array

    def scores(self, X: Matrix) -> Array:
        """Return the kernel expansion of X plus the intercept, with shape (n_classes, n_rows)."""
        return np.asarray(self.expansion.transform(X).T + self.intercept[:, None], order="C")


def gamma_for(total_variance: float, width: float) -> float:
    """Return the RBF kernel's gamma for a relative bandwidth. At `width=1`, two typical rows have kernel 1 / e."""
    return 1 / (2 * total_variance * width**2)


class KernelLearner(LinearLearner):
    """A linear model on Nyström features. `width` is the kernel's relative bandwidth, as in `gamma_for`."""

    def __init__(self, X: Matrix, width: float, max_landmarks: int, rng: np.random.Generator) -> None:
        n_rows = X.shape[0]
        chosen = landmark_rows(n_rows, min(n_landmarks(n_rows), max_landmarks), rng)
        dtype = np.float32 if n_rows > 300 else float
        self.map = Nystrom.from_landmarks(
            X[chosen],
            gamma_for(Moments.of(X, whiten=False).total_variance, width),
            float if len(chosen) == n_rows else dtype,
        )
        # The features are the landmarks' principal components, so they need no rotation.
        super().__init__(self.map.transform(X, dtype), whiten=False)

    def approximation(self, width: int) -> "KernelLearner":
        """Return a copy that fits only the first `width` features, unless every row is a landmark.

        In that case the kernel is exact and cheap, and its small components matter.
        """
        other = copy(self)
        other.width = width if self.X.shape[0] > self.map.landmarks.shape[0] else None
        return other

    def predictor(self, head: Linear) -> Predictor:
        """Return the feature map and the linear head as one predictor."""
        return self.map.with_head(head)
