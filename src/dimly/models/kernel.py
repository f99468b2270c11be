"""The kernel model: Nyström features of a Gaussian kernel, which are exact when every row is a landmark."""

from copy import copy
from dataclasses import dataclass

import numpy as np
from scipy import linalg
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils.extmath import row_norms, safe_sparse_dot

from dimly.archive import stored
from dimly.arrays import Array, Matrix
from dimly.models.base import Predictor, Traits
from dimly.models.coordinates import Moments
from dimly.models.linear import LinearLearner
from dimly.models.products import Linear
from dimly.parallel import thread_map

_CHUNK = 512


def n_landmarks(n_rows: int) -> int:
    """Every row up to 1,000; fewer for so many rows that the features would pass about 2 GB."""
    return min(n_rows, 1000 if n_rows <= 10_000 else int(np.clip(500_000_000 // n_rows, 64, 500)))


def landmark_rows(n_rows: int, count: int, rng: np.random.Generator) -> Array:
    return np.sort(rng.choice(n_rows, count, replace=False))


@stored("nystrom")
@dataclass(frozen=True)
class Nystrom:
    """`exp(-gamma |x - landmark|²)`, times `projection`."""

    landmarks: Matrix
    gamma: float
    projection: Array

    @classmethod
    def on(cls, landmarks: Matrix, gamma: float, dtype: type = float) -> "Nystrom":
        landmarks = landmarks.astype(float)
        values, vectors = linalg.eigh(rbf_kernel(landmarks, gamma=gamma).astype(dtype), driver="evd")
        kept = values > (1e-9 if dtype is float else 3e-7) * values[-1]
        return cls(landmarks, gamma, (vectors[:, kept] / np.sqrt(values[kept]))[:, ::-1].astype(float))

    def transform(self, X: Matrix, dtype: type = float) -> Array:
        features: Array = np.empty((X.shape[0], self.projection.shape[1]), dtype=dtype)

        projection: Array = self.projection.astype(dtype)
        landmarks = self.landmarks.astype(dtype)
        lengths = row_norms(landmarks, squared=True)

        def fill(start: int) -> None:
            rows = X[start : start + _CHUNK].astype(dtype)
            kernel = safe_sparse_dot(rows * (2 * self.gamma), landmarks.T, dense_output=True)
            kernel -= self.gamma * lengths
            kernel -= self.gamma * row_norms(rows, squared=True)[:, None]
            # Subnormal numbers would slow the product a hundredfold.
            features[start : start + _CHUNK] = np.exp(np.clip(kernel, -60, 0, out=kernel), out=kernel) @ projection

        thread_map(fill, range(0, X.shape[0], _CHUNK))
        return features

    def followed_by(self, head: Linear) -> "Kernel":
        return Kernel(Nystrom(self.landmarks, self.gamma, self.projection @ head.coefficients.T), head.intercept)


@stored("kernel")
@dataclass(frozen=True)
class Kernel(Predictor):
    expansion: Nystrom
    intercept: Array

    def scores(self, X: Matrix) -> Array:
        return np.asarray(self.expansion.transform(X).T + self.intercept[:, None], order="C")


def gamma_for(total_variance: float, width: float) -> float:
    """At width 1, the kernel of two typical rows is 1 / e."""
    return 1 / (2 * total_variance * width**2)


class KernelLearner(LinearLearner):
    traits = Traits()

    def __init__(self, X: Matrix, width: float, most_landmarks: int, rng: np.random.Generator) -> None:
        n_rows = X.shape[0]
        chosen = landmark_rows(n_rows, min(n_landmarks(n_rows), most_landmarks), rng)
        dtype = np.float32 if n_rows > 300 else float
        self.map = Nystrom.on(
            X[chosen],
            gamma_for(Moments.of(X, whiten=False).total_variance, width),
            float if len(chosen) == n_rows else dtype,
        )
        # The features are the landmarks' principal components, so they need no rotation.
        super().__init__(self.map.transform(X, dtype), whiten=False)

    def sketch(self, width: int) -> "KernelLearner":
        """Where every row is a landmark the kernel is exact and cheap, and its small components matter."""
        other = copy(self)
        other.width = width if self.X.shape[0] > self.map.landmarks.shape[0] else None
        return other

    def predictor(self, head: Linear) -> Predictor:
        return self.map.followed_by(head)
