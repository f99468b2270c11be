"""The checks of the rows at or above each cut of confidence, as the sequential test takes them."""

from typing import NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.estimation.sample import N_BANDS, Sample, confidence_bands
from dimly.estimation.sequential import Tally

# Beyond its rounds, a sample is split into about this many steps. Fewer would lose power, and more would cost time.
_STEPS = 40


class ChecksByCut(NamedTuple):
    """Arrays are by cut and step. `n_asked` and `n_wrong` count rows. A step that `is_drawn` has no picked row."""

    tally: Tally
    n_asked: Array
    n_wrong: Array
    is_drawn: Array


def checks_by_cut(
    cuts: Array, confidence: Array, among: Array, is_wrong: Array, sample: Sample, new_rows: bool
) -> ChecksByCut:
    """Sum the sample's rows in steps, in the order of their asking. The cuts fall, and only rows `among` count."""
    first_cut = np.where(among, np.searchsorted(-cuts, -confidence), len(cuts))
    step, is_drawn = _steps(sample), sample.chance > 0
    shape, cell = (len(cuts) + 1, step.max(initial=0) + 1), (first_cut[sample.rows], step)

    def totals(values: Array) -> Array:
        sums = np.bincount(np.ravel_multi_index(cell, shape), values, np.prod(shape))
        return np.asarray(sums.reshape(shape).cumsum(axis=0)[:-1])

    weights, least = np.full(len(step), np.inf), np.zeros((len(cuts), shape[1]))
    lowest_bands = -_least_above(-confidence_bands(confidence), first_cut, len(cuts)).astype(int)
    for number in np.unique(sample.round[is_drawn]):
        own = is_drawn & (sample.round == number)
        if number in sample.least_weights:
            weights[own] = np.broadcast_to(sample.draw_weights, len(own))[own]
            by_cut = np.broadcast_to(sample.least_weights[number], N_BANDS)[lowest_bands]
        else:
            by_row = _weights_from_chances(sample, own, sample.stated_chances if number == 0 else None, new_rows)
            weights[own], by_cut = by_row[sample.rows[own]], _least_above(by_row, first_cut, len(cuts))
        least[:, np.unique(step[own])] = by_cut[:, None]
    share = _cohort_shares(sample, among, new_rows)[sample.cohort[sample.rows]] / weights
    right, wrong, squares = map(totals, Tally.of(is_wrong, share))
    tally = Tally(least * right, least * wrong, least**2 * squares)
    return ChecksByCut(tally, totals(np.ones(len(step))), totals(is_wrong), np.bincount(step, is_drawn, shape[1]) > 0)


def _steps(sample: Sample) -> Array:
    """Return each row's step. A round's picked rows come before its draws.

    Rows that were drawn all at once get a random order, as if each had come at an exponential time.
    """
    uniform = np.random.default_rng(0).random(len(sample.rows))
    arrival = _rate(uniform * sample.chance) / np.maximum(_rate(sample.chance), 1e-300)
    is_in_order, part = np.isin(sample.round, list(sample.least_weights)), 2 * sample.round + (sample.chance > 0)
    order = np.lexsort((np.where(is_in_order, 0, arrival), part))
    block = np.arange(len(order)) * _STEPS // max(len(order), 1)
    step = np.empty(len(order), dtype=int)
    step[order] = np.unique(part[order] * _STEPS + block, return_inverse=True)[1]
    return step


def _rate(chance: Array, new_rows: bool = False) -> Array:
    """Return the weight at which drawing one row at a time gives a chance. New rows do not run out."""
    return chance if new_rows else np.asarray(-np.log1p(-np.minimum(chance, 1 - 1e-9)))


def _weights_from_chances(sample: Sample, is_in_round: Array, stated: Array | None, new_rows: bool) -> Array:
    """Return every row's weight in a round, beside its cohort's. It is infinite where there was no known chance."""
    drawn, chances = sample.rows[is_in_round], np.zeros(sample.n_rows) if stated is None else stated.copy()
    chances[drawn] = sample.chance[is_in_round]
    rates, cohort, n_cohorts = _rate(chances, new_rows), sample.cohort, sample.cohort.max() + 1
    usual = np.bincount(cohort[drawn], rates[drawn], n_cohorts) / np.bincount(cohort[drawn], None, n_cohorts).clip(1)
    is_known = (rates > 0) & (usual[cohort] > 0)
    return np.asarray(np.divide(rates, usual[cohort], out=np.full(len(rates), np.inf), where=is_known))


def _least_above(values: Array, first_cut: Array, n_cuts: int) -> Array:
    """Return the least finite value of the rows at or above each cut, or 0 where there is none."""
    least = np.full(n_cuts + 1, np.inf)
    np.minimum.at(least, first_cut, values)
    return np.asarray(np.nan_to_num(np.minimum.accumulate(least)[:-1], posinf=0))


def _cohort_shares(sample: Sample, among: Array, new_rows: bool) -> Array:
    """Return how much each cohort's draws count, so that none outweighs the one that is checked most thinly."""
    sizes = np.bincount(sample.cohort)
    rates = _rate(np.bincount(sample.cohort[sample.rows], sample.chance > 0, len(sizes)) / sizes.clip(1), new_rows)
    counts = (np.bincount(sample.cohort, among) > 0) & (rates > 0)
    return np.asarray(np.divide(rates[counts].min(initial=np.inf), rates, out=np.zeros(len(rates)), where=counts))
