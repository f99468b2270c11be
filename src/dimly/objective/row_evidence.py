"""Define the loss of evidence about single rows."""

from typing import Literal

import numpy as np

from dimly.arrays import LOG_ZERO, Array, softmax_and_logsumexp

# A "hot" term (a likelihood) anneals at temperatures above 1, and a "cold" one (minimum entropy) below 1.
Annealing = Literal["hot", "cold"]


class RowEvidence:
    """The loss `-T log Σ (e_k η_k)^(1/T)` on some rows of a block.

    Here η is a row's predicted probabilities, e its likelihood for each class, and T the temperature. `rows` are
    positions within the block. `log_evidence` is log e, with shape (n_classes, len(rows)), or None for unlabelled rows.
    """

    def __init__(
        self, rows: Array, weights: Array, log_evidence: Array | None, annealing: Annealing, block_size: int
    ) -> None:
        self.rows, self.weights, self.annealing = rows, weights, annealing
        self._whole_block = len(rows) == block_size and bool(np.all(np.diff(rows) == 1))
        self._unit_weights = bool(np.all(weights == 1))
        self.log_evidence, self._labels = log_evidence, None
        # Exact labels (one possible class a row, with likelihood 1) get a faster path in `evaluate`.
        if log_evidence is not None and np.count_nonzero(log_evidence > LOG_ZERO / 2) == len(self.rows):
            labels = log_evidence.argmax(axis=0)
            if not log_evidence[labels, np.arange(len(labels))].any():
                self._labels = labels

    @property
    def is_exact(self) -> bool:
        """Whether every row's evidence is an exact label."""
        return self._labels is not None

    def _clip_temperature(self, temperature: float) -> float:
        """Return the temperature clipped to this term's range: at least 1 if "hot", and at most 1 if "cold"."""
        return max(temperature, 1.0) if self.annealing == "hot" else min(temperature, 1.0)

    def evaluate(self, scores: Array, eta: Array, log_total: Array, temperature: float) -> tuple[Array, Array]:
        """Return the unweighted loss of each of the term's rows, and the weighted gradient in their scores.

        `scores`, their softmax `eta` and their log-sum-exp `log_total` cover the whole block.
        """
        if not self._whole_block:
            scores = scores.take(self.rows, axis=1)
            eta = eta.take(self.rows, axis=1)
            log_total = log_total[self.rows]
        T = self._clip_temperature(temperature)
        joint = scores
        if self._labels is None and self.log_evidence is not None:
            joint = np.add(scores, self.log_evidence, dtype=scores.dtype)
        if self._labels is not None or T == 0:
            labels = joint.argmax(axis=0) if self._labels is None else self._labels
            cells = labels * len(labels) + np.arange(len(labels))
            losses = log_total - joint.ravel()[cells]
            gradient = eta.copy()
            gradient.ravel()[cells] -= 1
        else:
            target, log_mass = softmax_and_logsumexp(joint if T == 1 else joint / T)
            losses, gradient = log_total - T * log_mass, np.subtract(eta, target, out=target)
        if not self._unit_weights:
            gradient *= self.weights.astype(gradient.dtype)
        return losses, gradient

    def add_to(self, total: Array | None, gradient: Array, like: Array) -> Array:
        """Add this term's gradient to the block's gradient `total`, and return the sum.

        A `total` of None stands for zeros with the shape and dtype of `like`.
        """
        if self._whole_block:
            return gradient if total is None else np.asarray(total + gradient)
        total = np.zeros_like(like) if total is None else total
        total[:, self.rows] += gradient
        return total
