"""Shift the class biases so that the predicted classes match a stated class balance."""

import numpy as np

from dimly.arrays import Array, safe_log, softmax
from dimly.fitting.recipes import ROUGH_ITERATIONS
from dimly.label_model.calibration import Calibration, calibration_rows
from dimly.objective.paper_reading import set_term
from dimly.simplex.losses import Log
from dimly.supervision.evidence import Evidence

# Scores are scaled to this standard deviation while the bias is fitted, so that softmax approximates the argmax.
_BALANCE_SHARPNESS = 10.0


def bias_for_balance(scores: Array, evidence: Evidence) -> Calibration:
    """Return a calibration whose per-class bias makes the predicted class shares match the evidence's balance.

    `scores` has shape (n_classes, n_rows). Each step moves the bias by a damped log-ratio of the nearest allowed shares
    to the current shares.
    """
    shift, spread = np.zeros(len(scores)), scores.std(axis=1).mean()
    sharpness = _BALANCE_SHARPNESS / spread if spread > 1e-9 else 1.0
    sample = scores[:, calibration_rows(np.ones(scores.shape[1], dtype=bool))]
    for term in (set_term(source, Log(), anneals=False) for source in evidence.sources if source.is_balance):
        for _ in range(ROUGH_ITERATIONS):
            shares = softmax(sharpness * (sample + shift[:, None])).mean(axis=1) + 1e-9
            allowed_shares = term.loss_at_means(shares[None], 1.0)[2][0]
            shift += np.clip(safe_log(allowed_shares / shares), -1, 1) * 0.7 / sharpness
    return Calibration(bias=shift)
