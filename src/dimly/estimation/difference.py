"""A confidence sequence for a mean over some rows, such as those on which two voters differ."""

from functools import reduce

import numpy as np

from dimly.arrays import Array, split_by
from dimly.estimation.means import Estimate, filled
from dimly.estimation.sample import Sample
from dimly.estimation.sequential import RISK, log_wealth_by_draw

# The mean is tested at this many steps between 0 and 1, and its limits are rounded outward to one.
_STEPS = 400


def sequential_mean(values: Array, sample: Sample, among: Array, scale: float = 1.0) -> Estimate:
    """Return the mean of values from 0 to 1 over the rows `among`, with a 95% interval that holds at every look.

    `values` are known on `sample.checked`. A skipped row may have any value. Each stratum of the sample has its own
    bets, whose wealths multiply; a mean is ruled out if every way of sharing it among the strata is.

    Parameters
    ----------
    scale : The rows are a random sample of so many times as many, and the mean is wanted over those.

    Examples
    --------
    >>> sample, every = Sample.of(np.arange(50), chance=0.05, n_rows=1000), np.ones(1000, dtype=bool)
    >>> sequential_mean(np.arange(50) % 5 > 0, sample, every).lower > 0.5
    True
    """
    lower = 1 - _upper_limit(1 - filled(values, sample, 0), sample, among, scale)
    upper = _upper_limit(filled(values, sample, 1), sample, among, scale)
    is_known = among[sample.checked]
    weights = sample.weights.rows[sample.answered][is_known]
    value = np.average(values[is_known], weights=weights) if is_known.any() else 0.5
    return Estimate(float(np.clip(value, lower, upper)), min(lower, upper), max(lower, upper), int(is_known.sum()))


def _upper_limit(losses: Array, sample: Sample, among: Array, scale: float) -> float:
    """Return the highest mean that half of the risk does not rule out. `losses` are for all the sample's rows."""
    rows, order, bet_weights = np.flatnonzero(among), _order_of_asking(sample), _bet_weights(sample, among)
    step, strata = scale * len(rows) / _STEPS, split_by(sample.stratum[rows])
    evidence, known_total = [], 0.0
    for members in strata:
        places = order[np.isin(sample.rows[order], rows[members])]
        seen, n_unseen = losses[places], scale * len(members) - len(places)
        # A total of the unseen rows stands for those up to a step above it, against which there is more evidence.
        totals = np.arange(0, n_unseen + 1e-9, step)[:, None]
        left = n_unseen + np.arange(len(places), 0, -1)
        logs = log_wealth_by_draw(seen, bet_weights[places], (totals + np.cumsum(seen[::-1])[::-1]) / left)
        logs = np.hstack([np.zeros_like(totals), logs])
        # Only by itself may a stratum keep the best evidence that it has ever had.
        evidence.append((logs.max(axis=1) if len(strata) == 1 else logs[:, -1], min(step, n_unseen)))
        known_total += seen.sum()
    least_evidence = reduce(_least_sums, (logs for logs, _ in evidence))
    highest = np.flatnonzero(least_evidence < np.log(2 / RISK)).max(initial=0)
    n_unseen = scale * len(rows) - among[sample.rows].sum()
    unseen_total = min(highest * step + sum(rounding for _, rounding in evidence), n_unseen)
    return float((known_total + unseen_total) / (scale * len(rows)))


def _least_sums(first: Array, second: Array) -> Array:
    """Return for each n the least `first[i] + second[n - i]`."""
    least = np.full(len(first) + len(second) - 1, np.inf)
    np.minimum.at(least, np.add.outer(np.arange(len(first)), np.arange(len(second))), np.add.outer(first, second))
    return least


def _order_of_asking(sample: Sample) -> Array:
    """Return the sample's places by round, picked rows first. Rows that were drawn all at once get a random order."""
    is_in_order = np.isin(sample.round, list(sample.least_weights))
    shuffled = np.random.default_rng(0).random(sample.n_rows)[sample.rows]
    return np.lexsort((np.where(is_in_order, 0, shuffled), sample.chance > 0, sample.round))


def _bet_weights(sample: Sample, among: Array) -> Array:
    """Return for each draw the least chance of any row in question, over its own chance. A picked row gets 0."""
    weights = np.zeros(len(sample.rows))
    for number in np.unique(sample.round[is_drawn := (sample.chance > 0) & among[sample.rows]]):
        in_round = is_drawn & (sample.round == number)
        if number in sample.least_weights:
            own_weights = np.broadcast_to(sample.draw_weights, len(weights))[in_round]
            weights[in_round] = np.min(sample.least_weights[number]) / own_weights
        else:
            stated = sample.chance[in_round] if sample.stated_chances is None else sample.stated_chances[among]
            weights[in_round] = np.min(stated[stated > 0], initial=1) / sample.chance[in_round]
    return np.minimum(weights, 1)
