"""The scale and the bias of a model's scores, where no exact label sets them.

Models are chosen for how they rank rows. How sure they are is set here, on scores that were held out.
"""

from collections.abc import Callable

import numpy as np
from scipy import optimize

from dimly.arrays import Array, safe_log, softmax
from dimly.label_model.calibration import Calibration, calibration_rows
from dimly.objective.paper_reading import set_term
from dimly.simplex.losses import Log
from dimly.supervision.evidence import Evidence

# A scale lies within these limits, since separable rows would make it endless.
_SCALES = 0.03, 3.0
# It is found to about this relative precision. More would cost time and change no choice.
_SCALE_TOLERANCE = 0.15
# A balance is about predicted classes, so scores are sharpened to this spread while they shift, in so many steps.
_BALANCE_SHARPNESS, _BALANCE_STEPS = 10.0, 200


def best_scale(loss: Callable[[float], float]) -> Calibration:
    """Return the scale with the least held-out `loss`, under a standard normal prior on its logarithm."""
    found = optimize.minimize_scalar(
        lambda x: loss(float(np.exp(x))) + x * x / 2, bounds=np.log(_SCALES), options={"xatol": _SCALE_TOLERANCE}
    )
    return Calibration(float(np.exp(found.x)))


def bias_for_balance(scores: Array, evidence: Evidence) -> Calibration:
    """Return the bias that gives the predicted classes the stated shares."""
    shift, spread = np.zeros(len(scores)), scores.std(axis=1).mean()
    sharpness = _BALANCE_SHARPNESS / spread if spread > 1e-9 else 1.0
    sample = scores[:, calibration_rows(np.ones(scores.shape[1], dtype=bool))]
    for term in (set_term(source, Log(), anneals=False) for source in evidence.sources if source.is_balance):
        for _ in range(_BALANCE_STEPS):
            shares = softmax(sharpness * (sample + shift[:, None])).mean(axis=1) + 1e-9
            shift += np.clip(safe_log(term.of_means(shares[None], 1.0)[2][0] / shares), -1, 1) * 0.7 / sharpness
    return Calibration(bias=shift)
