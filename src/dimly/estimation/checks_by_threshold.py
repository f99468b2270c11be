"""Sums of the checks at or above each confidence threshold, in the form that the sequential test needs."""

from typing import NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.estimation.sample import N_BANDS, Sample, confidence_bands
from dimly.estimation.sequential import Tally

# A sample is split into about this many steps, and at each new round. Fewer would lose power, and more would cost time.
_N_STEPS = 40


class ChecksByThreshold(NamedTuple):
    """Sums of the checks at or above each confidence threshold, for each step of the sequential test.

    `tally`, `n_asked` and `n_wrong` have the shape (thresholds, steps). The last two are unweighted counts of rows.
    `is_drawn` is True for a step of randomly drawn rows, and False for a step of picked rows.
    """

    tally: Tally
    n_asked: Array
    n_wrong: Array
    is_drawn: Array


def checks_by_threshold(
    cuts: Array, confidence: Array, among: Array, is_wrong: Array, sample: Sample, new_rows: bool
) -> ChecksByThreshold:
    """Sum the sample's rows at or above each threshold in `cuts`, in steps that follow the order of asking.

    `cuts` is in decreasing order, and only the rows marked in `among` count. `confidence` and `among` cover all rows,
    and `is_wrong` covers the sample's rows. A draw's weight in the tally is the smallest draw weight of any row at or
    above the threshold, divided by the drawn row's, times a factor for its cohort. A row's draw weight is proportional
    to its probability of being drawn.
    """
    first_cut = np.where(among, np.searchsorted(-cuts, -confidence), len(cuts))
    step, is_drawn = _assign_steps(sample), sample.chance > 0
    shape, cell = (len(cuts) + 1, step.max(initial=0) + 1), (first_cut[sample.rows], step)

    def totals(values: Array) -> Array:
        """Sum the values of the sample's rows at or above each threshold, as an array (thresholds, steps)."""
        sums = np.bincount(np.ravel_multi_index(cell, shape), values, np.prod(shape))
        return np.asarray(sums.reshape(shape).cumsum(axis=0)[:-1])

    weights, min_weights = np.full(len(step), np.inf), np.zeros((len(cuts), shape[1]))
    lowest_bands = -_min_above(-confidence_bands(confidence), first_cut, len(cuts)).astype(int)
    for round_number in np.unique(sample.round[is_drawn]):
        in_round = is_drawn & (sample.round == round_number)
        if round_number in sample.least_weights:
            weights[in_round] = np.broadcast_to(sample.draw_weights, len(in_round))[in_round]
            by_cut = np.broadcast_to(sample.least_weights[round_number], N_BANDS)[lowest_bands]
        else:
            by_row = _weights_from_chances(
                sample, in_round, sample.stated_chances if round_number == 0 else None, new_rows
            )
            weights[in_round], by_cut = by_row[sample.rows[in_round]], _min_above(by_row, first_cut, len(cuts))
        min_weights[:, np.unique(step[in_round])] = by_cut[:, None]
    draw_share = _cohort_shares(sample, among, new_rows)[sample.cohort[sample.rows]] / weights
    right, wrong, squares = map(totals, Tally.of(is_wrong, draw_share))
    tally = Tally(min_weights * right, min_weights * wrong, min_weights**2 * squares)
    return ChecksByThreshold(
        tally, totals(np.ones(len(step))), totals(is_wrong), np.bincount(step, is_drawn, shape[1]) > 0
    )


def _assign_steps(sample: Sample) -> Array:
    """Assign each of the sample's rows to a step of the sequential test. A round's picked rows come before its draws.

    Rows that were drawn all at once get a random order, as if each had arrived after an exponential waiting time.
    """
    uniform = np.random.default_rng(0).random(len(sample.rows))
    arrival = _draw_rate(uniform * sample.chance) / np.maximum(_draw_rate(sample.chance), 1e-300)
    is_in_order, part = np.isin(sample.round, list(sample.least_weights)), 2 * sample.round + (sample.chance > 0)
    order = np.lexsort((np.where(is_in_order, 0, arrival), part))
    block = np.arange(len(order)) * _N_STEPS // max(len(order), 1)
    step = np.empty(len(order), dtype=int)
    step[order] = np.unique(part[order] * _N_STEPS + block, return_inverse=True)[1]
    return step


def _draw_rate(chance: Array, new_rows: bool = False) -> Array:
    """Convert inclusion probabilities to the weights that would give them when rows are drawn one at a time.

    With `new_rows` the population never runs out, so the weight is the probability itself.
    """
    return chance if new_rows else np.asarray(-np.log1p(-np.minimum(chance, 1 - 1e-9)))


def _weights_from_chances(sample: Sample, is_in_round: Array, stated: Array | None, new_rows: bool) -> Array:
    """Return every row's draw weight in one round, relative to the mean of its cohort's drawn rows.

    `stated` has all rows' inclusion probabilities, if they are known. A row without a known one gets infinity.
    """
    drawn, chances = sample.rows[is_in_round], np.zeros(sample.n_rows) if stated is None else stated.copy()
    chances[drawn] = sample.chance[is_in_round]
    rates, cohort, n_cohorts = _draw_rate(chances, new_rows), sample.cohort, sample.cohort.max() + 1
    mean_rate = np.bincount(cohort[drawn], rates[drawn], n_cohorts) / np.bincount(cohort[drawn], None, n_cohorts).clip(
        1
    )
    is_known = (rates > 0) & (mean_rate[cohort] > 0)
    return np.asarray(np.divide(rates, mean_rate[cohort], out=np.full(len(rates), np.inf), where=is_known))


def _min_above(values: Array, first_cut: Array, n_cuts: int) -> Array:
    """Return the smallest finite value among the rows at or above each threshold, or 0 where there is none."""
    minima = np.full(n_cuts + 1, np.inf)
    np.minimum.at(minima, first_cut, values)
    return np.asarray(np.nan_to_num(np.minimum.accumulate(minima)[:-1], posinf=0))


def _cohort_shares(sample: Sample, among: Array, new_rows: bool) -> Array:
    """Return a factor for each cohort's draws, so that no cohort outweighs the most thinly sampled one."""
    sizes = np.bincount(sample.cohort)
    rates = _draw_rate(np.bincount(sample.cohort[sample.rows], sample.chance > 0, len(sizes)) / sizes.clip(1), new_rows)
    is_relevant = (np.bincount(sample.cohort, among) > 0) & (rates > 0)
    return np.asarray(
        np.divide(rates[is_relevant].min(initial=np.inf), rates, out=np.zeros(len(rates)), where=is_relevant)
    )
