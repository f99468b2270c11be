"""A confidence sequence for the mean over a subset of rows, such as those on which two voters differ."""

from functools import reduce

import numpy as np

from dimly.arrays import Array, indices_by_key
from dimly.estimation.means import Estimate, fill_skipped
from dimly.estimation.sample import Sample
from dimly.estimation.sequential import RISK, log_wealth_by_draw

# The mean is tested on a grid of this many steps between 0 and 1, and its limits are rounded outward to the grid.
_GRID_STEPS = 400


def sequential_mean(values: Array, sample: Sample, among: Array, scale: float = 1.0) -> Estimate:
    """Estimate the mean of values in [0, 1] over the rows marked in `among`, with a 95% confidence sequence.

    The interval stays valid however often it is recomputed. `values` has one entry per row of `sample.checked`, and a
    skipped row may have any value. Each stratum of the sample is tested by betting, and the strata's wealths multiply.
    A mean is rejected only if every way of dividing its total among the strata is rejected.

    Parameters
    ----------
    scale : The rows are a random sample of a population that is `scale` times as large, whose mean is wanted.

    Examples
    --------
    >>> sample, all_rows = Sample.of(np.arange(50), chance=0.05, n_rows=1000), np.ones(1000, dtype=bool)
    >>> sequential_mean(np.arange(50) % 5 > 0, sample, all_rows).lower > 0.5
    True
    """
    lower = 1 - _upper_limit(1 - fill_skipped(values, sample, 0), sample, among, scale)
    upper = _upper_limit(fill_skipped(values, sample, 1), sample, among, scale)
    is_known = among[sample.checked]
    weights = sample.weights.rows[sample.answered][is_known]
    value = np.average(values[is_known], weights=weights) if is_known.any() else 0.5
    return Estimate(float(np.clip(value, lower, upper)), min(lower, upper), max(lower, upper), int(is_known.sum()))


def _upper_limit(losses: Array, sample: Sample, among: Array, scale: float) -> float:
    """Return the highest mean loss that the sequential test does not reject at the level `RISK / 2`.

    `losses` has one entry per row of the sample. For each stratum, the evidence is computed against a grid of totals of
    its unseen rows. The strata are then combined under the least favourable division of each overall total.
    """
    rows, order, bet_weights = np.flatnonzero(among), _order_of_asking(sample), _bet_weights(sample, among)
    step, strata = scale * len(rows) / _GRID_STEPS, indices_by_key(sample.stratum[rows])
    evidence, known_total = [], 0.0
    for members in strata:
        positions = order[np.isin(sample.rows[order], rows[members])]
        seen_losses, n_unseen = losses[positions], scale * len(members) - len(positions)
        # A grid point covers the totals up to one step above it, since the evidence against those is only stronger.
        totals = np.arange(0, n_unseen + 1e-9, step)[:, None]
        n_remaining = n_unseen + np.arange(len(positions), 0, -1)
        log_wealth = log_wealth_by_draw(
            seen_losses, bet_weights[positions], (totals + np.cumsum(seen_losses[::-1])[::-1]) / n_remaining
        )
        log_wealth = np.hstack([np.zeros_like(totals), log_wealth])
        # Taking the running maximum of the evidence is valid only when there is a single stratum.
        evidence.append((log_wealth.max(axis=1) if len(strata) == 1 else log_wealth[:, -1], min(step, n_unseen)))
        known_total += seen_losses.sum()
    min_evidence = reduce(_min_plus_convolution, (log_wealth for log_wealth, _ in evidence))
    highest = np.flatnonzero(min_evidence < np.log(2 / RISK)).max(initial=0)
    n_unseen = scale * len(rows) - among[sample.rows].sum()
    unseen_total = min(highest * step + sum(rounding for _, rounding in evidence), n_unseen)
    return float((known_total + unseen_total) / (scale * len(rows)))


def _min_plus_convolution(first: Array, second: Array) -> Array:
    """Return the min-plus convolution: for each n, the smallest `first[i] + second[n - i]`."""
    minima = np.full(len(first) + len(second) - 1, np.inf)
    np.minimum.at(minima, np.add.outer(np.arange(len(first)), np.arange(len(second))), np.add.outer(first, second))
    return minima


def _order_of_asking(sample: Sample) -> Array:
    """Return the indices that sort the sample by round, with each round's picked rows first.

    Rows that were drawn all at once get a random order.
    """
    is_in_order = np.isin(sample.round, list(sample.least_weights))
    shuffled = np.random.default_rng(0).random(sample.n_rows)[sample.rows]
    return np.lexsort((np.where(is_in_order, 0, shuffled), sample.chance > 0, sample.round))


def _bet_weights(sample: Sample, among: Array) -> Array:
    """Return each draw's weight in the test: the smallest sampling probability in its round, divided by the draw's.

    A picked row gets 0, and so does a row outside `among`.
    """
    weights = np.zeros(len(sample.rows))
    for round_number in np.unique(sample.round[is_drawn := (sample.chance > 0) & among[sample.rows]]):
        in_round = is_drawn & (sample.round == round_number)
        if round_number in sample.least_weights:
            draw_weights = np.broadcast_to(sample.draw_weights, len(weights))[in_round]
            weights[in_round] = np.min(sample.least_weights[round_number]) / draw_weights
        else:
            chances = sample.chance[in_round] if sample.stated_chances is None else sample.stated_chances[among]
            weights[in_round] = np.min(chances[chances > 0], initial=1) / sample.chance[in_round]
    return np.minimum(weights, 1)
