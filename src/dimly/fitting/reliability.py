"""How far the sources can be trusted: channels, and the spread of real groups, from held-out scores."""

from dataclasses import replace

import numpy as np

from dimly.arrays import Array, log_softmax, normalise_logs
from dimly.fitting.heldout import HeldOut
from dimly.objective.channels import Channels
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence
from dimly.supervision.kinds import Counts

_SCALES = (1.0, 1.25, 1.6, 2.0, 2.6, 3.4, 4.5, 6.0)
_EM_STEPS = 15


def calibrated_channels(held_out: HeldOut, scores: list[Array], shift: bool) -> tuple[Channels, float]:
    """The channels and the scale of scores that together explain held-out evidence best.

    A penalised model is unsure of itself, and in its own fit passes that off as the truth of noisy
    labels. Held-out scores that are free to sharpen leave the noise to the channel. With `shift` the
    class shares may move too.
    """
    sources = RowSources(held_out.evidence)
    pooled = held_out.pooled(scores)[:, sources.rows]
    channels, offset = held_out.channels, np.zeros((len(pooled), 1))
    best = (-np.inf, channels, 1.0)
    for scale in _SCALES:
        for _ in range(_EM_STEPS):
            logp = log_softmax(scale * (pooled + offset))
            posterior = sources.posterior(channels, logp)
            channels = sources.updated(channels, posterior)
            if shift:
                eta, excess = np.exp(logp), sources.weights @ (posterior - np.exp(logp).T)
                offset += np.clip(excess / (1 + (eta * (1 - eta)) @ sources.weights), -1, 1)[:, None] / scale
        logp = log_softmax(scale * (pooled + offset))
        value = float(normalise_logs(logp + sources.log_evidence(channels)[0])[1] @ sources.weights)
        if value < best[0] - 3:
            break
        best = max(best, (value, channels, scale), key=lambda entry: entry[0])
    return best[1], best[2]


def group_spread(source: Counts, eta: Array) -> float:
    """The correlation between two members of a group that `eta` (classes by rows) leaves unexplained.

    It is 0 unless the counts clearly vary more than those of independent people would.
    """
    membership = source.membership(eta.shape[1])
    people = source.sizes if source.sample_size is None else source.sample_size
    variance = membership @ (eta * (1 - eta)).T + 0.16
    if source.sample_size is not None:
        mean = membership @ eta.T / source.sizes[:, None]
        variance = (mean * (1 - mean) + 1e-3) * (source.sizes**2 / people)[:, None]
    noise = source.noise_sd[:, None] ** 2
    squares, signal = ((source.counts - membership @ eta.T) ** 2 / (variance + noise), variance / (variance + noise))
    pearson, reach = np.nanmean(squares, axis=1), (people - 1) * signal.mean(axis=1)
    if len(source) < 8 or np.median(pearson) < 3:
        return 0.0
    trials = np.geomspace(1e-7, 1, 141)
    inflation = 1 + trials[:, None] * np.maximum(reach, 0)
    return float(trials[np.argmin((pearson / inflation + np.log(inflation)).sum(axis=1))])


def with_spreads(evidence: Evidence, spreads: dict[str, float]) -> Evidence:
    """Each group weighed by the number of independent people that it is worth."""

    def weighed(source: Counts, spread: float) -> Counts:
        people = source.sizes if source.sample_size is None else source.sample_size
        return replace(source, spread=spread, weight=source.weights / (1 + spread * np.maximum(people - 1, 0)))

    return evidence.with_sources(
        weighed(one, spreads[str(one.name)]) if isinstance(one, Counts) and spreads.get(str(one.name)) else one
        for one in evidence.sources
    )
