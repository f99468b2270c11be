"""Evaluate the objective on one block of rows, small enough to stay in the CPU cache."""

from dataclasses import dataclass, field

import numpy as np

from dimly.arrays import Array, log_softmax, softmax_and_logsumexp
from dimly.objective.padded_groups import GroupBatch
from dimly.objective.pseudo_labels import RowPseudoLabels
from dimly.objective.row_evidence import RowEvidence


def backprop_log_softmax(logp_gradient: Array, logp: Array) -> Array:
    """Convert a gradient with respect to log-probabilities into a gradient with respect to the scores."""
    return np.asarray(logp_gradient - np.exp(np.maximum(logp, -60.0)) * logp_gradient.sum(axis=0))


@dataclass
class Block:
    """A subset of the rows, with the loss terms that involve only those rows.

    - `rows`: the rows' sorted indices in the table.
    - `likelihood`: the evidence on single rows. It also conditions the probabilities that group terms see.
    - `entropies`: closed-form minimum-entropy terms on single rows.
    - `groups`: the terms on groups.
    - `targets`: soft pseudo-labels.
    - `is_pair_block`: whether the block exists only for pairs. Its rows ("guests") also belong to ordinary blocks,
      which count their single-row losses.
    """

    rows: Array
    likelihood: RowEvidence | None = None
    entropies: list[RowEvidence] = field(default_factory=list)
    groups: list[GroupBatch] = field(default_factory=list)
    targets: RowPseudoLabels | None = None
    is_pair_block: bool = False

    @property
    def selector(self) -> Array | slice:
        """The rows as a slice where they are consecutive, so that indexing makes no copy."""
        start, stop = int(self.rows[0]), int(self.rows[-1]) + 1
        return slice(start, stop) if stop - start == len(self.rows) else self.rows

    @property
    def row_terms(self) -> list[RowEvidence]:
        """The single-row terms whose losses count in this block."""
        return self.entropies if self.likelihood is None or self.is_pair_block else [self.likelihood, *self.entropies]

    def conditioned(self, logp: Array) -> Array:
        """Return the log-probabilities after conditioning each row on its single-row evidence."""
        if self.likelihood is None:
            return logp
        joint = logp.copy()
        joint[:, self.likelihood.rows] += self.likelihood.log_evidence
        return log_softmax(joint)

    def evaluate(self, scores: Array, temperature: float, mean_slope: Array | None = None) -> tuple[float, Array]:
        """Return the block's weighted loss and its gradient with respect to the scores.

        Scores and gradient have shape (n_classes, n_block_rows). The loss sums the pseudo-label, single-row and group
        terms. `mean_slope` is the derivative of the balance terms, which span all blocks, with respect to any row's
        probabilities. It adds only to the gradient.
        """
        logits = (
            scores if all(batch.term.accepts_float32 for batch in self.groups) else scores.astype(float, copy=False)
        )
        eta, log_total = softmax_and_logsumexp(logits)
        value, gradient = 0.0, None
        if self.targets is not None:
            losses, gradient = self.targets.evaluate(logits, eta, log_total)
            value = float(losses.sum())
        for term in self.row_terms:
            losses, term_gradient = term.evaluate(logits, eta, log_total, temperature)
            value = value + float(losses @ term.weights)
            gradient = term.add_to(gradient, term_gradient, eta)
        if gradient is None:
            gradient = np.zeros_like(eta)
        if mean_slope is not None and not self.is_pair_block:
            slope = mean_slope.astype(eta.dtype)
            gradient += eta * (slope[:, None] - slope @ eta)
        # Some group terms see the probabilities after conditioning on single-row evidence, and some before.
        for conditioned in sorted({batch.term.conditioned for batch in self.groups}):
            is_unconditioned = not conditioned or self.likelihood is None
            logp = logits - log_total if is_unconditioned else self.conditioned(logits)
            logp_gradient = np.zeros_like(logp)
            for batch in self.groups:
                if batch.term.conditioned == conditioned:
                    members = batch.bags.members(logp)
                    losses, message = batch.term.solve(members, temperature)
                    value += float(losses @ batch.weights)
                    slope = batch.term.gradient(members, *message)
                    batch.bags.add_to(logp_gradient, np.multiply(slope, batch.weights[:, None], dtype=logp.dtype))
            gradient += (
                logp_gradient - eta * logp_gradient.sum(axis=0)
                if is_unconditioned
                else backprop_log_softmax(logp_gradient, logp)
            )
        return value, gradient.astype(scores.dtype, copy=False)

    def masses(self) -> tuple[Array, Array]:
        """Return two weights for each row: its curvature weight and its share of the statements' weight.

        The first bounds the weight of the row's curvature. The second measures the information in the row: it divides
        each group's weight among the members.
        """
        mass, share = np.zeros((2, len(self.rows))) + (0 if self.targets is None else self.targets.weights)
        for term in self.row_terms:
            mass[term.rows] += term.weights
            share[term.rows] += term.weights
        for batch in self.groups:
            memberships, weights = batch.bags.weights, batch.weights[:, None]
            sizes = memberships.sum(axis=1, keepdims=True)
            member_mass = weights * memberships / (1 if batch.term.counts_members else sizes)
            batch.bags.add_to(mass[None], member_mass[None])
            batch.bags.add_to(
                share[None], (member_mass * (memberships / sizes if batch.term.counts_members else 1))[None]
            )
        return mass, share
