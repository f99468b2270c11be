"""The term for a group's counts, by a saddle point that is linear in the rows.

With `q_i ∝ η_i exp(λ)` and noise s, λ solves `Σ q + s² λ = c`. With `V = diag(Σ q) - QᵀQ`, the loss is
`λ·c - Σ log(η_i · exp(λ)) - s² |λ|² / 2 + logdet(I + V / max(s², 0.16)) / 2`.
"""

import numpy as np

from dimly.arrays import BARRED, Array
from dimly.supervision.term import Members, Sums, Term

# About 1 / 2π: the determinant is then Gaussian for a wide count, and vanishes for a certain one.
LEAST_VARIANCE = 0.16
# Newton's steps end here, so that impossible counts cannot hang a fit. Some cheap steps of scaling save most of them.
_MAX_STEPS, _SCALINGS = 200, 8
# The rounding errors of single precision do not add up over so many people.
_MOST_IN_SINGLE = 256
# The variance of a row's own random effect, relative to its group's. Without it, small rows absorb surprises.
_OWN_EFFECT = 3.0
# Up to this many classes, LAPACK spends most of its time between one matrix and the next.
_MOST_SWEPT = 20


def _inverted(matrices: Array) -> tuple[Array, Array]:
    """The inverses and log-determinants of a stack of positive definite matrices, by the sweep operator."""
    if matrices.shape[1] > _MOST_SWEPT:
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
    q, log_totals = members.tilted(tilt)
    weighted = (q * members.weights).transpose(1, 0, 2)
    expected = np.einsum("bkm->bk", weighted)
    if members.tilt_share is not None:
        weighted, log_totals = weighted * members.tilt_share[:, None], log_totals / members.tilt_share
    spread = -(weighted @ q.transpose(1, 2, 0))
    # The rows of V sum to zero. The direct diagonal would cancel to noise once q is nearly certain.
    diagonal = np.einsum("bkk->bk", spread)
    diagonal[:] = 0
    diagonal[:] = -np.einsum("bkl->bk", spread)
    return np.einsum("bm,bm->b", log_totals, members.weights, dtype=float), expected, spread


def _determinant_slope(members: Members, tilt: Array, inverse: Array, through_tilt: Array | float) -> Array:
    """The derivative of the determinant's term in each member's logits, before memberships."""
    q = members.tilted(tilt)[0]
    slope = np.empty_like(q)
    np.matmul(-inverse.astype(q.dtype), q.transpose(1, 0, 2), out=slope.transpose(1, 0, 2))
    slope += (0.5 * np.einsum("bkk->bk", inverse) - through_tilt).T[:, :, None].astype(q.dtype)
    slope -= np.einsum("kbm,kbm->bm", q, slope)
    slope *= q
    return slope


def _determinant_slope_in_tilt(members: Members, tilt: Array, inverse: Array) -> Sums:
    slope = _determinant_slope(members, tilt, inverse, 0.0)
    return (np.einsum("kbm,bm->bk", slope, members.weights),)


class SaddleCounts(Term):
    """Counts by group and class, NaN where unreported. It keeps each group's λ as the next call's start."""

    def __init__(self, counts: Array, noise_sd: Array, sizes: Array, overdispersed: bool = False) -> None:
        self.overdispersed = overdispersed
        reported, noiseless = ~np.isnan(counts), (noise_sd == 0)[:, None]
        self.counts, self.variance, self.sizes = np.where(reported, counts, 0.0), noise_sd**2, sizes
        accounted = noiseless & (self.counts.sum(axis=1) >= sizes * (1 - 1e-9))[:, None]
        self.barred = noiseless & np.where(reported, self.counts == 0, accounted)
        self.certain, self.takes_single = noise_sd == 0, bool(sizes.max() <= _MOST_IN_SINGLE)
        self.free = reported & ~self.barred
        self._pairs = self.free[:, :, None] & self.free[:, None, :]
        # Complete noiseless counts fix λ only up to a constant.
        self.gauge = accounted[:, 0] / np.maximum(self.free.sum(axis=1), 1)
        self.tilt = np.zeros(counts.shape)
        self._unsolved = np.zeros(0, dtype=int)

    @property
    def full_tilt(self) -> Array:
        return np.where(self.barred, BARRED, self.tilt)

    def forbidden(self) -> Array:
        return np.asarray(self.barred)

    def unsolved(self) -> Array:
        return self._unsolved

    def _dual(self, members: Members, groups: Array | slice, tilt: Array) -> tuple[Array, Array, Array]:
        """The convex function that λ minimises, its residual, and V."""
        log_total, expected, spread = members.total(_moments, np.where(self.barred[groups], BARRED, tilt))
        counts, variance = self.counts[groups], self.variance[groups, None]
        value = log_total + (tilt * (variance * tilt / 2 - counts)).sum(axis=1)
        return value, (counts - expected - variance * tilt) * self.free[groups], spread * self._pairs[groups]

    def _system(self, groups: Array | slice, spread: Array, damping: Array | float) -> Array:
        matrix = spread + self.gauge[groups, None, None] * self._pairs[groups]
        ridge = self.variance[groups] + damping + 1e-13 * self.sizes[groups]
        np.einsum("bkk->bk", matrix)[:] += np.where(self.free[groups], ridge[:, None], 1.0)
        return np.asarray(matrix)

    def _move_near(self, members: Members) -> None:
        """Proportional scaling, whose steps cost a tenth of Newton's. It only solves complete, noiseless counts."""
        if not members.is_local or members.tilt_share is not None or not self.gauge.any():
            return
        p, people = members.probabilities.transpose(1, 0, 2), members.weights[:, None]
        with np.errstate(all="ignore"):
            counts, factors = (one[:, None].astype(p.dtype) for one in (self.counts, np.exp(self.full_tilt)))
            for _ in range(_SCALINGS):
                factors = counts / ((people / (factors @ p)) @ p.transpose(0, 2, 1))
            tilt = np.where(self.free, np.log(factors[:, 0]), 0)
        self.tilt = np.where(((self.gauge > 0) & np.isfinite(tilt).all(axis=1))[:, None], tilt, self.tilt)

    def find_tilt(self, members: Members) -> tuple[Array, Array, Array]:
        """Damped Newton steps. Returns `_dual` at the solution."""
        tolerance, rounding = (1e-4, 1e-6) if members.is_single else (1e-8, 1e-12)
        self._move_near(members)
        everyone = np.arange(len(self.counts))
        value, residual, spread = self._dual(members, slice(None), self.tilt)
        radius, groups, part = np.full(len(everyone), 8.0), everyone, members
        for _ in range(_MAX_STEPS):
            worst = np.abs(residual).max(axis=1)
            self._unsolved = np.flatnonzero(worst > tolerance * np.maximum(self.sizes, 1))
            if not len(self._unsolved):
                break
            if len(self._unsolved) < 0.5 * len(groups):
                groups, part = self._unsolved, members.subset(self._unsolved)
            system = self._system(groups, spread[groups], worst[groups] / radius[groups])
            trial = self.tilt[groups] + np.linalg.solve(system, residual[groups, :, None])[..., 0]
            new_value, new_residual, new_spread = self._dual(part, groups, trial)
            good = new_value <= value[groups] + rounding * (np.abs(value[groups]) + self.sizes[groups])
            radius[groups] = np.clip(radius[groups] * np.where(good, 2.0, 0.25), 1e-9, 1e5)
            moved = groups[good]
            self.tilt[moved], value[moved] = trial[good], new_value[good]
            residual[moved], spread[moved] = new_residual[good], new_spread[good]
        return value, residual, spread

    def solve(self, members: Members, temperature: float) -> tuple[Array, Sums]:
        value, residual, spread = self.find_tilt(members)
        tilt = self.full_tilt
        scale = np.maximum(self.variance, LEAST_VARIANCE)[:, None, None]
        inverse, log_determinant = _inverted(np.eye(tilt.shape[1]) + spread / scale)
        inverse *= self._pairs / scale
        (in_tilt,) = members.total(_determinant_slope_in_tilt, tilt, inverse)
        system = self._system(slice(None), spread, 0.0)
        through_tilt = np.linalg.solve(system, (in_tilt * self.free)[..., None])[..., 0]
        # The determinant is corrected for what is left of the residual, to first order.
        value -= np.einsum("bk,bk->b", through_tilt, residual)
        return 0.5 * log_determinant - value, (tilt, inverse, through_tilt)

    @staticmethod
    def gradient(members: Members, *message: Array) -> Array:
        slope = _determinant_slope(members, *message)
        slope -= members.tilted(message[0])[0]
        slope *= members.weights
        return slope

    def posterior(self, members: Members) -> Array:
        if self.overdispersed:
            # Real groups stray as a whole, and each row's people by themselves too. A row that holds
            # most of the group then explains more of a surprising total than a small one does.
            tilt_share = 1 + _OWN_EFFECT * members.weights / self.sizes[:, None]
            members = Members(members.logp, members.weights, tilt_share / tilt_share.max(axis=1, keepdims=True))
        self.find_tilt(members)
        return members.tilted(self.full_tilt)[0]
