"""A block of rows with the terms that lie wholly within it: small enough to stay in cache."""

from dataclasses import dataclass, field

import numpy as np

from dimly.arrays import Array, log_softmax, normalise_logs
from dimly.objective.padded_groups import GroupBatch
from dimly.objective.pseudo_labels import RowPseudoLabels
from dimly.objective.row_evidence import RowEvidence


def through_softmax(in_logs: Array, logp: Array) -> Array:
    """A gradient in log-probabilities, as a gradient in the scores."""
    return np.asarray(in_logs - np.exp(np.maximum(logp, -60.0)) * in_logs.sum(axis=0))


@dataclass
class Block:
    """`likelihood` is the rows' own evidence, which conditions what their groups see."""

    rows: Array
    likelihood: RowEvidence | None = None
    entropies: list[RowEvidence] = field(default_factory=list)
    groups: list[GroupBatch] = field(default_factory=list)
    targets: RowPseudoLabels | None = None
    of_guests: bool = False

    @property
    def selector(self) -> Array | slice:
        """The rows as a slice where they are consecutive, so that indexing makes no copy."""
        start, stop = int(self.rows[0]), int(self.rows[-1]) + 1
        return slice(start, stop) if stop - start == len(self.rows) else self.rows

    @property
    def row_terms(self) -> list[RowEvidence]:
        return self.entropies if self.likelihood is None or self.of_guests else [self.likelihood, *self.entropies]

    def conditioned(self, logp: Array) -> Array:
        """The log-probabilities given each row's own evidence."""
        if self.likelihood is None:
            return logp
        joint = logp.copy()
        joint[:, self.likelihood.rows] += self.likelihood.log_evidence
        return log_softmax(joint)

    def evaluate(self, scores: Array, temperature: float, mean_slope: Array | None = None) -> tuple[float, Array]:
        """The weighted loss, and its gradient in the scores (classes by rows).

        `mean_slope` is the derivative, in every row's probabilities, of terms that span all blocks.
        """
        exact = scores if all(batch.term.takes_single for batch in self.groups) else scores.astype(float, copy=False)
        eta, log_total = normalise_logs(exact)
        value, gradient = 0.0, None
        if self.targets is not None:
            losses, gradient = self.targets.evaluate(exact, eta, log_total)
            value = float(losses.sum())
        for term in self.row_terms:
            losses, part = term.evaluate(exact, eta, log_total, temperature)
            value = value + float(losses @ term.weights)
            gradient = term.add_to(gradient, part, eta)
        if gradient is None:
            gradient = np.zeros_like(eta)
        if mean_slope is not None and not self.of_guests:
            slope = mean_slope.astype(eta.dtype)
            gradient += eta * (slope[:, None] - slope @ eta)
        for conditioned in sorted({batch.term.conditioned for batch in self.groups}):
            is_plain = not conditioned or self.likelihood is None
            logp = exact - log_total if is_plain else self.conditioned(exact)
            in_logs = np.zeros_like(logp)
            for batch in self.groups:
                if batch.term.conditioned == conditioned:
                    members = batch.bags.members(logp)
                    losses, message = batch.term.solve(members, temperature)
                    value += float(losses @ batch.weights)
                    slope = batch.term.gradient(members, *message)
                    batch.bags.add_to(in_logs, np.multiply(slope, batch.weights[:, None], dtype=logp.dtype))
            gradient += in_logs - eta * in_logs.sum(axis=0) if is_plain else through_softmax(in_logs, logp)
        return value, gradient.astype(scores.dtype, copy=False)

    def masses(self) -> tuple[Array, Array]:
        """For each row, a bound on the weight of its curvature; and its share of the statements' information."""
        mass, share = np.zeros((2, len(self.rows))) + (0 if self.targets is None else self.targets.weights)
        for term in self.row_terms:
            mass[term.rows] += term.weights
            share[term.rows] += term.weights
        for batch in self.groups:
            people, weights = batch.bags.weights, batch.weights[:, None]
            sizes = people.sum(axis=1, keepdims=True)
            own = weights * people / (1 if batch.term.counts_members else sizes)
            batch.bags.add_to(mass[None], own[None])
            batch.bags.add_to(share[None], (own * (people / sizes if batch.term.counts_members else 1))[None])
        return mass, share
