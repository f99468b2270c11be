"""Calibration: a scale and a bias on scores, and the four things that they can be fitted to.

Models are chosen for how they rank rows. How sure they are is set here, on scores that were held out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from dimly.archive import stored
from dimly.arrays import TINY, Array, Matrix, log_softmax, normalise_logs, safe_log, softmax
from dimly.objective.paper_reading import set_term
from dimly.objective.row_sources import RowSources, error_rate, largest_change
from dimly.simplex.losses import Log
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels

# Fewer exact labels cannot calibrate, and more would only cost time.
_LEAST_LABELS, _MOST_LABELS = 8, 5000
# Exact labels are held out in this many parts, where each has to be predicted without itself.
LABEL_FOLDS = 5
# A scale lies within these limits, and is found to about this relative precision.
_SCALES, _SCALE_TOLERANCE = (0.03, 3.0), 0.15
# Precisions of the priors on a model's weight and on a bias. Labels on picked rows say little of the classes' shares.
_MODEL_PRECISION, _BIAS_PRECISION, _PICKED_BIAS_PRECISION = 1.0, 1.0, 30.0
# Channels are found on ever sharper scores, in some EM steps each, until they are some nats past the best.
_SHARPENINGS, SHARPENING_STEPS, _SHARPENING_NATS = (1.0, 1.25, 1.6, 2.0, 2.6, 3.4, 4.5, 6.0), 15, 3
# EM has settled once its steps are small and shrink quickly. Otherwise it leaps toward more noise, within a limit.
_SHARPENING_SETTLED, _QUICK_DECAY, _LONGEST_LEAP = 2e-3, 0.75, 20.0
# A balance sets the shares of predicted classes, so a sample's scores are sharpened to this spread while they shift.
_BALANCE_SHARPNESS, _BALANCE_STEPS, _BALANCE_ROWS = 10.0, 200, 40_000


@stored("calibration")
@dataclass(frozen=True)
class Calibration:
    """`scale * scores + bias`, for scores that are classes by rows."""

    scale: float = 1.0
    bias: Array | None = None

    def __call__(self, scores: Array) -> Array:
        scaled = scores if self.scale == 1 else self.scale * scores
        return scaled if self.bias is None else scaled + self.bias[:, None]

    def then(self, later: "Calibration") -> "Calibration":
        return Calibration(
            self.scale * later.scale, later.bias if self.bias is None else later(self.bias[:, None])[:, 0]
        )


def to_evidence(loss: Callable[[float], float]) -> Calibration:
    """The scale with the least held-out `loss`, under a standard normal prior on its logarithm."""
    found = optimize.minimize_scalar(
        lambda x: loss(float(np.exp(x))) + x * x / 2, bounds=np.log(_SCALES), options={"xatol": _SCALE_TOLERANCE}
    )
    return Calibration(float(np.exp(found.x)))


def to_labels(models: Sequence[Array], evidence: Evidence, rows: Array) -> tuple[Array, Calibration]:
    """Each model's share of a blend, and the blend's calibration, from these rows' exact labels (stacking).

    The first model is presumed to be the right one.
    """
    design, prior = np.column_stack([scores[:, rows].T.ravel() for scores in models]), np.eye(len(models))
    weights, bias = logistic_fit(
        design, evidence.exact_labels()[rows], prior[0], _MODEL_PRECISION * prior, bias_precision(evidence)
    )
    return weights / weights.sum() if weights.any() else prior[-1], Calibration(float(weights.sum()), bias)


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


def can_calibrate(known: Array) -> bool:
    """`known` has each row's exact label, or -1."""
    return bool(np.count_nonzero(known >= 0) >= _LEAST_LABELS and len(np.unique(known[known >= 0])) > 1)


def calibration_rows(known: Array) -> Array:
    rows = np.flatnonzero(known >= 0)
    return rows[:: 1 + len(rows) // _MOST_LABELS]


def bias_precision(evidence: Evidence, usual: float = _BIAS_PRECISION) -> float:
    return usual if evidence.labels_show_shares else _PICKED_BIAS_PRECISION


def logistic_fit(
    design: Matrix, labels: Array, mean: Array, precision: Matrix, bias_precision: float
) -> tuple[Array, Array]:
    """Non-negative weights and a bias for each class, under Gaussian priors.

    `design` has a line for each row and class.
    """
    n_classes = design.shape[0] // len(labels)
    truth = np.eye(n_classes)[labels]

    def penalised(x: Array) -> tuple[float, Array]:
        weights, bias = x[:-n_classes], x[-n_classes:]
        logp = log_softmax((design @ weights).reshape(truth.shape) + bias, axis=1)
        slope = np.exp(logp) - truth
        pull = np.append(precision @ (weights - mean), bias_precision * bias)
        value = (x - np.append(mean, 0 * bias)) @ pull / 2 - (logp * truth).sum()
        return value, np.append(design.T @ slope.ravel(), slope.sum(axis=0)) + pull

    bounds = [(0, None)] * len(mean) + [(None, None)] * n_classes
    x = optimize.minimize(penalised, np.append(mean, np.zeros(n_classes)), jac=True, bounds=bounds, method="L-BFGS-B").x
    return x[:-n_classes], x[-n_classes:]
