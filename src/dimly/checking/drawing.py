"""How rows are drawn. A design gives every open row a weight, and `drawn` turns weights into rows and chances.

The estimates need only those chances and the least weights, so a new design changes nothing else.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from dimly.arrays import Array
from dimly.checking.events import COMPARED, RANDOM, TARGETED
from dimly.checking.rows import packed
from dimly.estimation import Sample, Stakes
from dimly.estimation.sample import N_BANDS, confidence_bands

# The share of the questions that are drawn, until so many have been, and after. Picked rows teach most early on.
_FIRST_SHARE, _FIRST_DRAWN, _LATER_SHARE = 0.6, 120, 0.9
# Draws go in these parts to all rows alike, to the doubtful ones, and to those that decide an acceptance.
_EVEN, _DOUBTFUL, _DECIDING = 2.0, 1.0, 4.0
# With a focus, these further parts go to the rows that are given the class, and to those that may hide it.
_GIVEN, _HIDING = 3.0, 2.0
# Until it has its first draws, the last batch gets at least so many for each one among the older rows.
_LAST_BATCH = 4.0


class Design(NamedTuple):
    """`weights` are 0 for the rows that have been asked. `why` is what the files say of a row that was drawn so.

    Within a cohort the weights are in proportion to `interest`. `least_interest` is by band of confidence, as
    `Sample.least_weights` has it. `among` marks the only rows that a restricted design could ever draw.
    """

    weights: Array
    why: str
    interest: Array
    least_interest: Array
    among: Array | None = None

    @property
    def packed_among(self) -> str | None:
        """`among`, as a round of the record has it."""
        return None if self.among is None else packed(np.packbits(self.among))


def _interest(stakes: Stakes, n_measuring: int) -> Array:
    """Return how much a check of each row would narrow the figures."""
    confidence, deciding, focus = stakes

    def summed(*parts: tuple[float, Array]) -> Array:
        return np.asarray(_EVEN + sum(share * values / values.mean() for share, values in parts if values.any()))

    doubtful = _DOUBTFUL, np.sqrt((confidence * (1 - confidence)).clip(0))
    if focus is not None:
        return summed(doubtful, (_GIVEN, focus[1]), (_HIDING, np.sqrt(focus[0]) * ~focus[1]))
    if deciding is None or not deciding.any():
        return summed(doubtful) + np.zeros(len(confidence))
    bands = confidence_bands(confidence)
    deciding = bands <= bands[deciding].max()
    # The first checks say little of where a threshold will lie, and the accuracy of all rows needs them.
    ramp = min(n_measuring / _FIRST_DRAWN, 1) ** 3
    interest = summed(doubtful, (_DECIDING * ramp, deciding))
    # The test of a threshold counts only the chance that all its rows have, so theirs become equal.
    return np.asarray(interest + ramp * deciding * (interest[deciding].mean() - interest))


def design_for(sample: Sample, count: int, stakes: Stakes | None = None, batch: Array | None = None) -> Design:
    """Weigh rows by what is at stake, except that those which came late catch up with the others' share of draws.

    The last `batch` is measured by itself too, however small it is beside the rest.
    """
    sizes = np.bincount(sample.cohort)
    had = np.bincount(sample.cohort[sample.rows], sample.chance > 0, len(sizes))
    behind = (had.sum() + count) / sample.n_rows - had / np.maximum(sizes, 1)
    interest = np.ones(sample.n_rows) if stakes is None else _interest(stakes, int(sample.measures.sum()))
    weights = np.maximum(behind, 1e-6)[sample.cohort] * interest[: sample.n_rows]
    weights[sample.rows] = 0
    if batch is not None and np.sum((is_last := batch == batch.max())[sample.rows] & sample.measures) < _FIRST_DRAWN:
        own, others = weights[is_last].sum(), weights[~is_last].sum()
        weights[is_last] *= max(_LAST_BATCH * others / own, 1) if own else 1
    bands = np.zeros(sample.n_rows, dtype=int) if stakes is None else confidence_bands(stakes.confidence)
    is_open, least = np.flatnonzero(weights), np.full(N_BANDS, interest.max())
    np.minimum.at(least, bands[is_open], interest[is_open])
    why = RANDOM if np.allclose(weights[is_open], weights.max(), atol=0) else TARGETED
    return Design(weights, why, interest, np.minimum.accumulate(least))


def uniform_design(sample: Sample) -> Design:
    """Give every open row the same weight."""
    ones = np.ones(sample.n_rows)
    return Design(ones * ~np.isin(np.arange(sample.n_rows), sample.rows), RANDOM, ones, np.ones(1))


def restricted_design(sample: Sample, among: Array) -> Design:
    """Give the same weight to every open row on which two voters differ, and none to the others."""
    design = uniform_design(sample)
    return design._replace(weights=design.weights * among, why=COMPARED, among=among)


def drawn(weights: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Draw rows one at a time, each in proportion to its weight, and return them with their chances of being drawn.

    The sequential test needs such draws. The chances are Rosén's (1997), exact for equal weights and close otherwise.
    """
    rows = np.flatnonzero(weights)
    chosen = np.argsort(rng.exponential(size=len(rows)) / weights[rows])[:count]
    return rows[chosen], _chances_of_successive_draws(weights[rows], np.ones(len(rows)), count)[chosen]


def chances_among_the_first(chances: list[float], count: int) -> Array:
    """Return what a round's rows' chances were of being among its first `count`."""
    whole = np.array(chances)
    if count == len(whole):
        return whole
    return _chances_of_successive_draws(-np.log1p(-np.minimum(whole, 1 - 1e-9)), 1 / whole, count)


def _chances_of_successive_draws(weights: Array, stands_for: Array, count: int) -> Array:
    """Return `1 - exp(-time * weights)`, at the time when `count` rows are expected to have been drawn."""
    if count >= stands_for.sum() or not count:
        return np.full(len(weights), float(count > 0))

    def chances(log_time: float) -> Array:
        return np.asarray(-np.expm1(-np.exp(log_time) * weights / weights.max()))

    return chances(brentq(lambda log_time: stands_for @ chances(log_time) - count, -40, 80))


def drawn_share(sample: Sample) -> float:
    """The share of the questions that measure. The others are picked, and teach more."""
    return _FIRST_SHARE if sample.measures.sum() < _FIRST_DRAWN else _LATER_SHARE


def is_turn_to_draw(number: int, share: float) -> bool:
    """Drawn rows are spread evenly among the picked ones, so that a person may stop anywhere."""
    return int((number + 1) * share + 1e-9) > int(number * share + 1e-9)


def interleaved(picked: Iterable[int], draws: Iterable[int], share: float) -> Iterator[int]:
    queues = iter(picked), iter(draws)
    for number in itertools.count():
        turn = is_turn_to_draw(number, share)
        if (row := next(itertools.chain(queues[turn], queues[not turn]), None)) is None:
            return
        yield row
