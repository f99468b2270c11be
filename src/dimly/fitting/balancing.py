"""Holding the predictions to a stated balance, where the sources say nothing of the classes' shares."""

import numpy as np

from dimly.arrays import Array, safe_log, softmax
from dimly.fitting import policy
from dimly.objective.paper_reading import set_term
from dimly.simplex.losses import Log
from dimly.supervision.evidence import Evidence


def balancing_shift(scores: Array, evidence: Evidence) -> Array:
    """The bias that gives the predicted classes the stated shares. Rules leave the shares open, so nothing is lost."""
    shift, spread = np.zeros(len(scores)), scores.std(axis=1).mean()
    sharpness = policy.BALANCE_SHARPNESS / spread if spread > 1e-9 else 1.0
    sample = scores[:, :: 1 + scores.shape[1] // policy.MANY_ROWS]
    for term in (set_term(source, Log(), anneals=False) for source in evidence.sources if source.is_balance):
        for _ in range(policy.BALANCE_STEPS):
            shares = softmax(sharpness * (sample + shift[:, None])).mean(axis=1) + 1e-9
            shift += np.clip(safe_log(term.of_means(shares[None], 1.0)[2][0] / shares), -1, 1) * 0.7 / sharpness
    return shift
