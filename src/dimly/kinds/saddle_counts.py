"""Approximate the likelihood of a group's class counts by a saddle point, in time linear in the rows.

Let η_i be row i's class probabilities, c the counts, and s the standard deviation of their noise. The tilt λ makes the
tilted probabilities `q_i ∝ η_i exp(λ)` match the counts: `Σ q + s² λ = c`. With the counts' covariance
`V = diag(Σ q) - QᵀQ`, the loss is
`λ·c - Σ log(η_i · exp(λ)) - s² |λ|² / 2 + logdet(I + V / max(s², 0.16)) / 2`.
"""

import numpy as np

from dimly.arrays import BARRED, Array
from dimly.supervision.term import Members, Sums, Term

# The floor on a count's variance, about 1 / 2π. The determinant term then matches a Gaussian's for a count with a large
# variance, and vanishes for a certain count.
MIN_COUNT_VARIANCE = 0.16
# The most Newton steps, so that impossible counts cannot hang a fit; and the cheap scaling steps that come first.
_MAX_STEPS, _SCALING_STEPS = 200, 8
# The largest group for which the rounding errors of single precision stay negligible.
_MAX_FLOAT32_SIZE = 256
# The variance of a row's own random effect, relative to its group's. Without it, small rows absorb surprises.
_ROW_EFFECT_VARIANCE = 3.0
# The most classes for which the sweep operator is used. Up to this size, LAPACK's overhead for each matrix dominates.
_MAX_SWEEP_CLASSES = 20


def _inverse_and_logdet(matrices: Array) -> tuple[Array, Array]:
    """Return the inverses and log-determinants of a stack of positive definite matrices.

    Small matrices are inverted all at once by the sweep operator, and larger ones by LAPACK.
    """
    if matrices.shape[1] > _MAX_SWEEP_CLASSES:
        return np.linalg.inv(matrices), np.linalg.slogdet(matrices)[1]
    swept, pivots = matrices.transpose(1, 2, 0).copy(), np.empty(matrices.shape[1::-1])
    for k in range(len(swept)):
        pivots[k] = swept[k, k]
        row = swept[k] / pivots[k]
        swept -= swept[:, k, None] * row
        swept[k] = swept[:, k] = row
        swept[k, k] = -1 / pivots[k]
    return np.negative(swept.transpose(2, 0, 1), order="C"), np.log(pivots).sum(axis=0)


def _moments(members: Members, tilt: Array) -> Sums:
    """Return each group's summed log-normaliser, and the mean and covariance V of its counts under the tilt."""
    q, log_totals = members.tilted(tilt)
    weighted = (q * members.weights).transpose(1, 0, 2)
    expected = np.einsum("bkm->bk", weighted)
    if members.tilt_share is not None:
        weighted, log_totals = weighted * members.tilt_share[:, None], log_totals / members.tilt_share
    covariance = -(weighted @ q.transpose(1, 2, 0))
    # The rows of V sum to zero. The direct diagonal would cancel to noise once q is nearly certain.
    diagonal = np.einsum("bkk->bk", covariance)
    diagonal[:] = 0
    diagonal[:] = -np.einsum("bkl->bk", covariance)
    return np.einsum("bm,bm->b", log_totals, members.weights, dtype=float), expected, covariance


def _logdet_gradient(members: Members, tilt: Array, inverse: Array, through_tilt: Array | float) -> Array:
    """Return the gradient of the log-determinant term in each member's logits, before membership weights.

    `inverse` is the scaled inverse of the determinant's matrix, and `through_tilt` corrects for how λ changes with the
    logits.
    """
    q = members.tilted(tilt)[0]
    slope = np.empty_like(q)
    np.matmul(-inverse.astype(q.dtype), q.transpose(1, 0, 2), out=slope.transpose(1, 0, 2))
    slope += (0.5 * np.einsum("bkk->bk", inverse) - through_tilt).T[:, :, None].astype(q.dtype)
    slope -= np.einsum("kbm,kbm->bm", q, slope)
    slope *= q
    return slope


def _logdet_gradient_in_tilt(members: Members, tilt: Array, inverse: Array) -> Sums:
    """Return the gradient of the log-determinant term with respect to each group's tilt λ."""
    slope = _logdet_gradient(members, tilt, inverse, 0.0)
    return (np.einsum("kbm,bm->bk", slope, members.weights),)


class SaddleCounts(Term):
    """The saddle-point approximation to the loss `-log P(counts)`, for a batch of groups.

    `counts` has shape (groups, classes), with NaN where unreported. Each group's tilt λ is kept as a warm start for the
    next call.
    """

    def __init__(self, counts: Array, noise_sd: Array, sizes: Array, overdispersed: bool = False) -> None:
        self.overdispersed = overdispersed
        reported, noiseless = ~np.isnan(counts), (noise_sd == 0)[:, None]
        self.counts, self.variance, self.sizes = np.where(reported, counts, 0.0), noise_sd**2, sizes
        is_complete = noiseless & (self.counts.sum(axis=1) >= sizes * (1 - 1e-9))[:, None]
        # The classes that a group cannot contain: counted as 0, or unreported where the counts already fill the group.
        self.barred = noiseless & np.where(reported, self.counts == 0, is_complete)
        self.certain, self.accepts_float32 = noise_sd == 0, bool(sizes.max() <= _MAX_FLOAT32_SIZE)
        self.free = reported & ~self.barred
        self._pairs = self.free[:, :, None] & self.free[:, None, :]
        # Complete noiseless counts fix λ only up to a constant.
        self.gauge = is_complete[:, 0] / np.maximum(self.free.sum(axis=1), 1)
        self.tilt = np.zeros(counts.shape)
        self._unsolved = np.zeros(0, dtype=int)

    @property
    def full_tilt(self) -> Array:
        """The tilt λ, with a huge negative value for each class that the group cannot contain."""
        return np.where(self.barred, BARRED, self.tilt)

    def forbidden(self) -> Array:
        """Return a mask of the classes that noiseless counts rule out in each group."""
        return np.asarray(self.barred)

    def unsolved(self) -> Array:
        """Return the indices of the groups whose tilt did not converge in the last call."""
        return self._unsolved

    def _dual(self, members: Members, groups: Array | slice, tilt: Array) -> tuple[Array, Array, Array]:
        """Return the convex function that λ minimises, the residual (its negative gradient), and V, at `tilt`."""
        log_total, expected, covariance = members.total(_moments, np.where(self.barred[groups], BARRED, tilt))
        counts, variance = self.counts[groups], self.variance[groups, None]
        value = log_total + (tilt * (variance * tilt / 2 - counts)).sum(axis=1)
        return value, (counts - expected - variance * tilt) * self.free[groups], covariance * self._pairs[groups]

    def _newton_matrix(self, groups: Array | slice, covariance: Array, damping: Array | float) -> Array:
        """Return the matrix of each group's Newton step: V plus the noise variance and damping, made invertible."""
        matrix = covariance + self.gauge[groups, None, None] * self._pairs[groups]
        ridge = self.variance[groups] + damping + 1e-13 * self.sizes[groups]
        np.einsum("bkk->bk", matrix)[:] += np.where(self.free[groups], ridge[:, None], 1.0)
        return np.asarray(matrix)

    def _warm_start_by_scaling(self, members: Members) -> None:
        """Move λ close to its solution by iterative proportional scaling, whose steps cost a tenth of Newton's.

        Only groups with complete, noiseless counts are updated.
        """
        if not members.is_local or members.tilt_share is not None or not self.gauge.any():
            return
        p, membership_weights = members.probabilities.transpose(1, 0, 2), members.weights[:, None]
        with np.errstate(all="ignore"):
            counts, factors = (array[:, None].astype(p.dtype) for array in (self.counts, np.exp(self.full_tilt)))
            for _ in range(_SCALING_STEPS):
                factors = counts / ((membership_weights / (factors @ p)) @ p.transpose(0, 2, 1))
            tilt = np.where(self.free, np.log(factors[:, 0]), 0)
        self.tilt = np.where(((self.gauge > 0) & np.isfinite(tilt).all(axis=1))[:, None], tilt, self.tilt)

    def find_tilt(self, members: Members) -> tuple[Array, Array, Array]:
        """Solve for each group's tilt λ by damped Newton steps, and store it in `tilt`.

        Return the dual value, the residual and the covariance V at the solution.
        """
        tolerance, rounding = (1e-4, 1e-6) if members.is_float32 else (1e-8, 1e-12)
        self._warm_start_by_scaling(members)
        all_groups = np.arange(len(self.counts))
        value, residual, covariance = self._dual(members, slice(None), self.tilt)
        radius, groups, active_members = np.full(len(all_groups), 8.0), all_groups, members
        for _ in range(_MAX_STEPS):
            max_residual = np.abs(residual).max(axis=1)
            self._unsolved = np.flatnonzero(max_residual > tolerance * np.maximum(self.sizes, 1))
            if not len(self._unsolved):
                break
            if len(self._unsolved) < 0.5 * len(groups):
                groups, active_members = self._unsolved, members.subset(self._unsolved)
            system = self._newton_matrix(groups, covariance[groups], max_residual[groups] / radius[groups])
            trial = self.tilt[groups] + np.linalg.solve(system, residual[groups, :, None])[..., 0]
            new_value, new_residual, new_covariance = self._dual(active_members, groups, trial)
            is_accepted = new_value <= value[groups] + rounding * (np.abs(value[groups]) + self.sizes[groups])
            # As in a trust region, a successful step lowers the damping and a failed one raises it.
            radius[groups] = np.clip(radius[groups] * np.where(is_accepted, 2.0, 0.25), 1e-9, 1e5)
            moved = groups[is_accepted]
            self.tilt[moved], value[moved] = trial[is_accepted], new_value[is_accepted]
            residual[moved], covariance[moved] = new_residual[is_accepted], new_covariance[is_accepted]
        return value, residual, covariance

    def solve(self, members: Members, temperature: float) -> tuple[Array, Sums]:
        """Solve for λ, and return each group's loss and the message for `gradient`."""
        value, residual, covariance = self.find_tilt(members)
        tilt = self.full_tilt
        scale = np.maximum(self.variance, MIN_COUNT_VARIANCE)[:, None, None]
        inverse, log_determinant = _inverse_and_logdet(np.eye(tilt.shape[1]) + covariance / scale)
        inverse *= self._pairs / scale
        # The determinant also depends on the scores through λ. Implicit differentiation gives that part.
        (tilt_gradient,) = members.total(_logdet_gradient_in_tilt, tilt, inverse)
        system = self._newton_matrix(slice(None), covariance, 0.0)
        through_tilt = np.linalg.solve(system, (tilt_gradient * self.free)[..., None])[..., 0]
        # The determinant is corrected for what is left of the residual, to first order.
        value -= np.einsum("bk,bk->b", through_tilt, residual)
        return 0.5 * log_determinant - value, (tilt, inverse, through_tilt)

    @staticmethod
    def gradient(members: Members, *message: Array) -> Array:
        """Return the gradient in the log-probabilities: the determinant's part minus the tilted probabilities."""
        slope = _logdet_gradient(members, *message)
        slope -= members.tilted(message[0])[0]
        slope *= members.weights
        return slope

    def posterior(self, members: Members) -> Array:
        """Return the members' probabilities, tilted so that their expected counts match the reported ones."""
        if self.overdispersed:
            # Both the group and each of its rows have a random effect. A row that holds most of the group's people
            # therefore explains more of a surprising total than a small row does.
            tilt_share = 1 + _ROW_EFFECT_VARIANCE * members.weights / self.sizes[:, None]
            members = Members(members.logp, members.weights, tilt_share / tilt_share.max(axis=1, keepdims=True))
        self.find_tilt(members)
        return members.tilted(self.full_tilt)[0]
