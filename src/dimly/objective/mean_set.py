"""Define the losses that constrain a group's mean probabilities to an allowed set (the paper's eq. 24)."""

import numpy as np

from dimly.arrays import TINY, Array, as_array_like, at_least, safe_log
from dimly.simplex.losses import Log, ProperLoss
from dimly.simplex.sets import Box, Points, SetBatch
from dimly.supervision.term import Members, Sums, Term


def member_sums(members: Members) -> Sums:
    """Return each group's weighted sum of its members' probabilities, and its total membership."""
    return np.einsum("kbm,bm->bk", members.probabilities, members.weights), members.weights.sum(axis=1)


class MeanInSet(Term):
    """The loss of statements that a group's class shares lie in a set P of allowed distributions.

    The loss is `min over p in P of H(p, m) - T J(p)`, where m is the mean of the members' probabilities, H the
    cross-entropy, J the entropy and T the temperature. Without `anneals`, T stays at 1, which is the Bregman
    projection. `order` lists the classes in the order that the sets and the loss expect, where that is not the
    objective's.
    """

    conditioned = False
    counts_members = False
    certain = False

    def __init__(self, sets: SetBatch, loss: ProperLoss, *, anneals: bool, order: Array | None = None) -> None:
        self.sets, self.loss, self.anneals = sets, loss, anneals
        self.order: Array | slice = slice(None) if order is None else order

    @property
    def takes_tensors(self) -> bool:
        """Whether `loss_at_means` accepts PyTorch tensors. A user-defined loss or set is written for NumPy only."""
        return self.loss.is_built_in and isinstance(self.sets, Box | Points)

    def loss_at_means(self, means: Array, temperature: float) -> tuple[Array, Array, Array]:
        """Return the losses for group means, their derivatives in the log-means, and the minimising distributions.

        `means` has shape (n_groups, n_classes).
        """
        T = min(temperature, 1.0) if self.anneals else 1.0
        m = at_least(means[:, self.order], TINY if isinstance(self.loss, Log) else 1e-30)
        p = self.sets.argmin(m, self.loss, T)
        losses = self.loss.cross_entropy(p, m) - (T * self.loss.entropy(p) if T else 0)
        inverse_order = self.order if isinstance(self.order, slice) else np.argsort(self.order)
        return losses, self.loss.log_slope(p, m)[:, inverse_order], p[:, inverse_order]

    def solve(self, members: Members, temperature: float) -> tuple[Array, Sums]:
        """Return each group's loss, and as the message its derivative in the log-means and its probability sums."""
        sums, sizes = members.total(member_sums)
        losses, slope, _ = self.loss_at_means(sums / sizes[:, None], temperature)
        return losses, (slope, sums)

    @staticmethod
    def gradient(members: Members, *message: Array) -> Array:
        """Return the gradient in the members' log-probabilities, in proportion to each member's part of the mean."""
        slope, sums = message
        return np.asarray(members.probabilities * members.weights / sums.T[:, :, None] * slope.T[:, :, None])

    def _tilt(self, members: Members) -> Array:
        """Return the per-class log-factors that move each group's mean to its projection, by iterative scaling."""
        sums, sizes = member_sums(members)
        target = safe_log(self.loss_at_means(sums / sizes[:, None], 1.0)[2] * sizes[:, None])
        tilt = target - safe_log(sums)
        for _ in range(50 if members.weights.shape[1] > 1 else 0):
            sums = np.einsum("kbm,bm->bk", members.tilted(tilt)[0], members.weights)
            if np.abs(sums - np.exp(target)).max() < 1e-6:
                break
            tilt = tilt + np.clip(target - safe_log(sums), -2, 2)
        return np.asarray(tilt)

    def posterior(self, members: Members) -> Array:
        """Return the members' probabilities, rescaled so that each group's mean lies in its allowed set."""
        return members.tilted(self._tilt(members))[0]


class Survey(MeanInSet):
    """The loss of a survey: a multinomial sample of `sample_size` people from the group's mean probabilities.

    Its negative log-likelihood is the projection's divergence times the sample size, plus `offset`.
    """

    conditioned = True
    certain = True

    def __init__(self, sets: SetBatch, sample_size: Array, offset: Array) -> None:
        super().__init__(sets, Log(), anneals=False)
        self.sample_size, self.offset = sample_size, offset

    def loss_at_means(self, means: Array, temperature: float) -> tuple[Array, Array, Array]:
        """Return the negative log-likelihoods, their derivatives in the log-means, and the minimising distributions."""
        losses, slope, minimisers = super().loss_at_means(means, temperature)
        sample_size = as_array_like(self.sample_size, means)
        return losses * sample_size + as_array_like(self.offset, means), slope * sample_size[:, None], minimisers

    def posterior(self, members: Members) -> Array:
        """Return the members' probabilities, moved toward the survey's shares the further the larger its sample is."""
        # The survey informs a member's posterior to the extent that the member is likely to be in the sample.
        sampled_share = (self.sample_size / (self.sample_size + members.weights.sum(axis=1)))[:, None]
        return np.asarray(sampled_share * super().posterior(members) + (1 - sampled_share) * members.probabilities)


class EntropyPenalty(MeanInSet):
    """The entropy minimisation loss `(1 - T) J(m)`, an upper bound on the paper's loss for an unlabelled row."""

    def __init__(self, loss: ProperLoss) -> None:
        super().__init__(Box([0, 0], [1, 1]), loss, anneals=True)

    def loss_at_means(self, means: Array, temperature: float) -> tuple[Array, Array, Array]:
        """Return the means' scaled entropies, their derivatives in the log-means, and the means themselves."""
        m, strength = at_least(means, 1e-30), 1 - min(temperature, 1.0)
        return strength * self.loss.entropy(m), strength * m * self.loss.by_class(m), m
