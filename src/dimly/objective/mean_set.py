"""The term for a set of allowed distributions on a group's mean: eq. 24, and its annealed form."""

import numpy as np

from dimly.arrays import TINY, Array, at_least, like, safe_log
from dimly.simplex.losses import Log, ProperLoss
from dimly.simplex.sets import Box, Points, SetBatch
from dimly.supervision.term import Members, Sums, Term


def member_sums(members: Members) -> Sums:
    return np.einsum("kbm,bm->bk", members.probabilities, members.weights), members.weights.sum(axis=1)


class MeanInSet(Term):
    """`min over p in P of H(p, m) - T J(p)`, with m the mean of the members' probabilities.

    Without `anneals` it stays at T = 1, the Bregman projection. `order` lists the classes in the
    order that the sets and the loss expect, where that is not the objective's.
    """

    conditioned = False
    counts_members = False
    certain = False

    def __init__(self, sets: SetBatch, loss: ProperLoss, *, anneals: bool, order: Array | None = None) -> None:
        self.sets, self.loss, self.anneals = sets, loss, anneals
        self.order: Array | slice = slice(None) if order is None else order

    @property
    def takes_tensors(self) -> bool:
        """A loss or a set of the user's own is written for NumPy."""
        return self.loss.is_built_in and isinstance(self.sets, Box | Points)

    def of_means(self, means: Array, temperature: float) -> tuple[Array, Array, Array]:
        """The losses, their derivatives in the logarithms of the means, and the minimisers."""
        T = min(temperature, 1.0) if self.anneals else 1.0
        m = at_least(means[:, self.order], TINY if isinstance(self.loss, Log) else 1e-30)
        p = self.sets.argmin(m, self.loss, T)
        losses = self.loss.cross_entropy(p, m) - (T * self.loss.entropy(p) if T else 0)
        back = self.order if isinstance(self.order, slice) else np.argsort(self.order)
        return losses, self.loss.log_slope(p, m)[:, back], p[:, back]

    def solve(self, members: Members, temperature: float) -> tuple[Array, Sums]:
        sums, sizes = members.total(member_sums)
        losses, slope, _ = self.of_means(sums / sizes[:, None], temperature)
        return losses, (slope, sums)

    @staticmethod
    def gradient(members: Members, *message: Array) -> Array:
        slope, sums = message
        return np.asarray(members.probabilities * members.weights / sums.T[:, :, None] * slope.T[:, :, None])

    def _tilt(self, members: Members) -> Array:
        """The tilt that carries the mean to its projection, by iterative scaling."""
        sums, sizes = member_sums(members)
        target = safe_log(self.of_means(sums / sizes[:, None], 1.0)[2] * sizes[:, None])
        tilt = target - safe_log(sums)
        for _ in range(50 if members.weights.shape[1] > 1 else 0):
            sums = np.einsum("kbm,bm->bk", members.tilted(tilt)[0], members.weights)
            if np.abs(sums - np.exp(target)).max() < 1e-6:
                break
            tilt = tilt + np.clip(target - safe_log(sums), -2, 2)
        return np.asarray(tilt)

    def posterior(self, members: Members) -> Array:
        return members.tilted(self._tilt(members))[0]


class Survey(MeanInSet):
    """A multinomial draw of `sample_size` people from the group's mean.

    Its negative log-likelihood is the projection's divergence times the sample size, plus `offset`.
    """

    conditioned = True
    certain = True

    def __init__(self, sets: SetBatch, sample_size: Array, offset: Array) -> None:
        super().__init__(sets, Log(), anneals=False)
        self.sample_size, self.offset = sample_size, offset

    def of_means(self, means: Array, temperature: float) -> tuple[Array, Array, Array]:
        losses, slope, best = super().of_means(means, temperature)
        asked = like(self.sample_size, means)
        return losses * asked + like(self.offset, means), slope * asked[:, None], best

    def posterior(self, members: Members) -> Array:
        # A survey says as much about a member as it is likely to have reached them.
        reach = (self.sample_size / (self.sample_size + members.weights.sum(axis=1)))[:, None]
        return np.asarray(reach * super().posterior(members) + (1 - reach) * members.probabilities)


class OwnEntropy(MeanInSet):
    """`(1 - T) J(m)`: entropy minimisation, which bounds the paper's loss for an unlabelled row from above."""

    def __init__(self, loss: ProperLoss) -> None:
        super().__init__(Box([0, 0], [1, 1]), loss, anneals=True)

    def of_means(self, means: Array, temperature: float) -> tuple[Array, Array, Array]:
        m, strength = at_least(means, 1e-30), 1 - min(temperature, 1.0)
        return strength * self.loss.entropy(m), strength * m * self.loss.by_class(m), m
