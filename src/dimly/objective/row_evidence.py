"""The term for evidence about single rows: `-T log Σ (e_k η_k)^(1/T)`."""

from typing import Literal

import numpy as np

from dimly.arrays import NEVER, Array, normalise_logs

# "hot" follows temperatures above 1 (the likelihood's start), and "cold" those below (minimum entropy).
Annealing = Literal["hot", "cold"]


class RowEvidence:
    """Rows of a block, each with a log-likelihood for every class; None stands for no evidence at all."""

    def __init__(
        self, rows: Array, weights: Array, log_evidence: Array | None, annealing: Annealing, block_size: int
    ) -> None:
        self.rows, self.weights, self.annealing = rows, weights, annealing
        self._whole_block = len(rows) == block_size and bool(np.all(np.diff(rows) == 1))
        self._unit_weights = bool(np.all(weights == 1))
        self.log_evidence, self._labels = log_evidence, None
        if log_evidence is not None and np.count_nonzero(log_evidence > NEVER / 2) == len(self.rows):
            labels = log_evidence.argmax(axis=0)
            if not log_evidence[labels, np.arange(len(labels))].any():
                self._labels = labels

    @property
    def is_exact(self) -> bool:
        return self._labels is not None

    def own_temperature(self, temperature: float) -> float:
        return max(temperature, 1.0) if self.annealing == "hot" else min(temperature, 1.0)

    def evaluate(self, scores: Array, eta: Array, log_total: Array, temperature: float) -> tuple[Array, Array]:
        """Each row's loss, and the weighted gradient in its scores. All three arrays cover the whole block."""
        if not self._whole_block:
            scores = scores.take(self.rows, axis=1)
            eta = eta.take(self.rows, axis=1)
            log_total = log_total[self.rows]
        T = self.own_temperature(temperature)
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
            target, log_mass = normalise_logs(joint if T == 1 else joint / T)
            losses, gradient = log_total - T * log_mass, np.subtract(eta, target, out=target)
        if not self._unit_weights:
            gradient *= self.weights.astype(gradient.dtype)
        return losses, gradient

    def add_to(self, total: Array | None, gradient: Array, like: Array) -> Array:
        """`total` plus this term's gradient, over the whole block."""
        if self._whole_block:
            return gradient if total is None else np.asarray(total + gradient)
        total = np.zeros_like(like) if total is None else total
        total[:, self.rows] += gradient
        return total
