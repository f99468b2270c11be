"""Calibration: a scale and a bias on scores, and the four things that they can be fitted to.

Models are chosen for how they rank rows. How sure they are is set here, on scores that were held out.
"""

from collections.abc import Callable

import numpy as np
from scipy import optimize

from dimly.arrays import TINY, Array, log_softmax, normalise_logs, safe_log, softmax
from dimly.label_model.calibration import Calibration
from dimly.objective.paper_reading import set_term
from dimly.objective.row_sources import RowSources, error_rate, largest_change
from dimly.simplex.losses import Log
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels

# A scale lies within these limits, and is found to about this relative precision.
_SCALES, _SCALE_TOLERANCE = (0.03, 3.0), 0.15
# Channels are found on ever sharper scores, in some EM steps each, until they are some nats past the best.
_SHARPENINGS, SHARPENING_STEPS, _SHARPENING_NATS = (1.0, 1.25, 1.6, 2.0, 2.6, 3.4, 4.5, 6.0), 15, 3
# EM has settled once its steps are small and shrink quickly. Otherwise it leaps toward more noise, within a limit.
_SHARPENING_SETTLED, _QUICK_DECAY, _LONGEST_LEAP = 2e-3, 0.75, 20.0
# A balance sets the shares of predicted classes, so a sample's scores are sharpened to this spread while they shift.
_BALANCE_SHARPNESS, _BALANCE_STEPS, _BALANCE_ROWS = 10.0, 200, 40_000


def to_evidence(loss: Callable[[float], float]) -> Calibration:
    """The scale with the least held-out `loss`, under a standard normal prior on its logarithm."""
    found = optimize.minimize_scalar(
        lambda x: loss(float(np.exp(x))) + x * x / 2, bounds=np.log(_SCALES), options={"xatol": _SCALE_TOLERANCE}
    )
    return Calibration(float(np.exp(found.x)))


def to_noisy_labels(
    evidence: Evidence, channels: Channels, scores: Array, shift: bool, has_one_rate: bool = False
) -> tuple[Channels, Calibration]:
    """The channels and the scale that together explain the evidence best. With `shift` the shares may move meanwhile.

    A penalised model is unsure of itself, and in its own fit passes that off as the truth of noisy labels.
    Held-out scores that are free to sharpen leave the noise to the channel.
    With `has_one_rate` each table is built anew at its simplest, where a voter errs alike in all classes.
    """
    sources = RowSources(evidence)
    scores, best = sources.rounded(scores.take(sources.rows, axis=1)), (-np.inf, channels, 1.0)
    for scale in _SHARPENINGS:
        channels, sharp = _by_em(sources, channels, scale * scores, shift, has_one_rate)
        scores = sharp / scale if shift else scores
        value = float(normalise_logs(log_softmax(sharp) + sources.log_evidence(channels)[0])[1] @ sources.weights)
        if value < best[0] - _SHARPENING_NATS:
            break
        best = max(best, (value, channels, scale), key=lambda entry: entry[0])
    return best[1], Calibration(best[2])


def _by_em(
    sources: RowSources, channels: Channels, scores: Array, shift: bool, has_one_rate: bool
) -> tuple[Channels, Array]:
    """The channels after some steps, and the scores as they were shifted."""
    weights, change, step = sources.rounded(sources.weights), 0.0, np.zeros((len(scores), 1), scores.dtype)
    for _ in range(SHARPENING_STEPS):
        posterior, before = sources.posterior(channels, scores), channels
        channels = sources.updated({} if has_one_rate else channels, sources.statistics(channels, posterior))
        if shift:
            eta = softmax(scores)
            step = np.clip((posterior.T - eta) @ weights / (1 + (eta * (1 - eta)) @ weights), -1, 1)[:, None]
            scores = scores + step
        # Where noise and doubt look alike EM creeps, so only a large table takes small steps for the end.
        change, last = largest_change(channels, before), change
        if sources.is_large and change < min(_SHARPENING_SETTLED, _QUICK_DECAY * last):
            break
        if change > _QUICK_DECAY * last > 0 and error_rate(channels) > error_rate(before):
            steps = {name: one - before[name] for name, one in channels.items()}
            leap = min(change / max(last - change, TINY), _LONGEST_LEAP, _room(channels, steps))
            channels, change = {name: one + leap * steps[name] for name, one in channels.items()}, 0.0
            scores = scores + leap * step
    return channels, scores


def _room(channels: Channels, steps: Channels) -> float:
    """How many such steps take a probability half way to 0 or 1."""
    gaps = [
        np.where(step < 0, channels[name], 1 - channels[name]) / (np.abs(step) + TINY) for name, step in steps.items()
    ]
    return float(min(one.min() for one in gaps) / 2)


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
