"""Calibration: a scale and a bias on scores, and the four things that they can be fitted to.

Models are chosen for how they rank rows. How sure they are is set here, on scores that were held out.
"""

from collections.abc import Callable

import numpy as np
from scipy import optimize

from dimly.arrays import Array, safe_log, softmax
from dimly.label_model.calibration import Calibration
from dimly.objective.paper_reading import set_term
from dimly.simplex.losses import Log
from dimly.supervision.evidence import Evidence

# A scale lies within these limits, and is found to about this relative precision.
_SCALES, _SCALE_TOLERANCE = (0.03, 3.0), 0.15
# A balance sets the shares of predicted classes, so a sample's scores are sharpened to this spread while they shift.
_BALANCE_SHARPNESS, _BALANCE_STEPS, _BALANCE_ROWS = 10.0, 200, 40_000


def to_evidence(loss: Callable[[float], float]) -> Calibration:
    """The scale with the least held-out `loss`, under a standard normal prior on its logarithm."""
    found = optimize.minimize_scalar(
        lambda x: loss(float(np.exp(x))) + x * x / 2, bounds=np.log(_SCALES), options={"xatol": _SCALE_TOLERANCE}
    )
    return Calibration(float(np.exp(found.x)))


def to_balance(scores: Array, evidence: Evidence) -> Calibration:
    """The bias that gives the predicted classes the stated shares."""
    shift, spread = np.zeros(len(scores)), scores.std(axis=1).mean()
    sharpness = _BALANCE_SHARPNESS / spread if spread > 1e-9 else 1.0
    sample = scores[:, :: 1 + scores.shape[1] // _BALANCE_ROWS]
    for term in (set_term(source, Log(), anneals=False) for source in evidence.sources if source.is_balance):
        for _ in range(_BALANCE_STEPS):
            shares = softmax(sharpness * (sample + shift[:, None])).mean(axis=1) + 1e-9
            shift += np.clip(safe_log(term.of_means(shares[None], 1.0)[2][0] / shares), -1, 1) * 0.7 / sharpness
    return Calibration(bias=shift)
