"""Sampling designs, which give every unasked row a weight, and the random drawing of rows by those weights.

The estimators need only the inclusion probabilities and the smallest weights, so a new design changes nothing else.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from dimly.arrays import Array
from dimly.checking.events import COMPARED, RANDOM, TARGETED
from dimly.checking.rows import to_base64
from dimly.estimation import Sample, SamplingPriorities
from dimly.estimation.sample import N_BANDS, confidence_bands

# The share of questions that are drawn at random: before this many random checks, and after. Picked rows improve the
# model most early on.
_EARLY_SHARE, _N_EARLY_DRAWS, _LATER_SHARE = 0.6, 120, 0.9
# The relative parts of the draws that go to all rows alike, to uncertain rows, and to rows that could be accepted.
_EVEN, _DOUBTFUL, _DECIDING = 2.0, 1.0, 4.0
# With a focus class, the parts that go to rows labelled with it, and to other rows that may belong to it.
_LABELLED_AS_FOCUS, _MAY_BE_FOCUS = 3.0, 2.0
# Until it has `_N_EARLY_DRAWS` checks, the last batch gets at least this many draws for each draw of an older row.
_LAST_BATCH_RATIO = 4.0


class SamplingDesign(NamedTuple):
    """A sampling design: a weight for every row, which is 0 for the rows that have been asked.

    `why` is the value of the column `why` for rows that it draws. Within a cohort, the weights are proportional to
    `interest`. `least_interest` is the smallest interest in each band of confidence, as in `Sample.least_weights`.
    `among` marks the only rows that a restricted design could ever draw, and is None for other designs.
    """

    weights: Array
    why: str
    interest: Array
    least_interest: Array
    among: Array | None = None

    @property
    def packed_among(self) -> str | None:
        """The mask `among` as bits in base64, which is how a `Round` stores it."""
        return None if self.among is None else to_base64(np.packbits(self.among))


def _sampling_interest(priorities: SamplingPriorities, n_measuring: int) -> Array:
    """Return each row's relative sampling weight, which is higher where a check would narrow the estimates more.

    `n_measuring` is the number of randomly drawn checks so far.
    """
    confidence, deciding, focus = priorities

    def summed(*parts: tuple[float, Array]) -> Array:
        """Return the uniform weight plus each (share, values) part, with the values scaled to a mean of 1."""
        return np.asarray(_EVEN + sum(share * values / values.mean() for share, values in parts if values.any()))

    doubtful = _DOUBTFUL, np.sqrt((confidence * (1 - confidence)).clip(0))
    if focus is not None:
        return summed(doubtful, (_LABELLED_AS_FOCUS, focus[1]), (_MAY_BE_FOCUS, np.sqrt(focus[0]) * ~focus[1]))
    if deciding is None or not deciding.any():
        return summed(doubtful) + np.zeros(len(confidence))
    bands = confidence_bands(confidence)
    deciding = bands <= bands[deciding].max()
    # Ramp up slowly: early checks say little about the threshold, and are needed for the overall accuracy.
    ramp = min(n_measuring / _N_EARLY_DRAWS, 1) ** 3
    interest = summed(doubtful, (_DECIDING * ramp, deciding))
    # The test of a threshold gains only from the smallest weight among its rows, so their weights are evened out.
    return np.asarray(interest + ramp * deciding * (interest[deciding].mean() - interest))


def adaptive_design(
    sample: Sample, count: int, priorities: SamplingPriorities | None = None, batch: Array | None = None
) -> SamplingDesign:
    """Return the sampling design for the next `count` draws, favouring the rows that matter most by `priorities`.

    Rows that were added later get more weight, until they catch up with the others' sampling rate. So does the last
    `batch`, which is also measured by itself, however small it is.
    """
    sizes = np.bincount(sample.cohort)
    n_drawn = np.bincount(sample.cohort[sample.rows], sample.chance > 0, len(sizes))
    shortfall = (n_drawn.sum() + count) / sample.n_rows - n_drawn / np.maximum(sizes, 1)
    interest = (
        np.ones(sample.n_rows)
        if priorities is None
        else _sampling_interest(priorities, int(sample.is_random_check.sum()))
    )
    weights = np.maximum(shortfall, 1e-6)[sample.cohort] * interest[: sample.n_rows]
    weights[sample.rows] = 0
    if (
        batch is not None
        and np.sum((is_last := batch == batch.max())[sample.rows] & sample.is_random_check) < _N_EARLY_DRAWS
    ):
        last_weight, other_weight = weights[is_last].sum(), weights[~is_last].sum()
        weights[is_last] *= max(_LAST_BATCH_RATIO * other_weight / last_weight, 1) if last_weight else 1
    bands = np.zeros(sample.n_rows, dtype=int) if priorities is None else confidence_bands(priorities.confidence)
    open_rows, min_interest = np.flatnonzero(weights), np.full(N_BANDS, interest.max())
    np.minimum.at(min_interest, bands[open_rows], interest[open_rows])
    why = RANDOM if np.allclose(weights[open_rows], weights.max(), atol=0) else TARGETED
    return SamplingDesign(weights, why, interest, np.minimum.accumulate(min_interest))


def uniform_design(sample: Sample) -> SamplingDesign:
    """Return the design that gives every unasked row the same weight."""
    uniform = np.ones(sample.n_rows)
    return SamplingDesign(uniform * ~np.isin(np.arange(sample.n_rows), sample.rows), RANDOM, uniform, np.ones(1))


def restricted_design(sample: Sample, among: Array) -> SamplingDesign:
    """Return a uniform design over the unasked rows marked in `among`, on which two voters differ."""
    design = uniform_design(sample)
    return design._replace(weights=design.weights * among, why=COMPARED, among=among)


def draw_rows(weights: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Draw up to `count` rows by weight without replacement, and return them with their inclusion probabilities.

    The rows are drawn one at a time, as the sequential test needs. The probabilities are Rosén's (1997), which are
    exact for equal weights and close otherwise.
    """
    rows = np.flatnonzero(weights)
    chosen = np.argsort(rng.exponential(size=len(rows)) / weights[rows])[:count]
    return rows[chosen], _chances_of_successive_draws(weights[rows], np.ones(len(rows)), count)[chosen]


def chances_among_the_first(chances: list[float], count: int) -> Array:
    """Convert the inclusion probabilities of a round's rows to those of being among its first `count` draws."""
    full_chances = np.array(chances)
    if count == len(full_chances):
        return full_chances
    return _chances_of_successive_draws(-np.log1p(-np.minimum(full_chances, 1 - 1e-9)), 1 / full_chances, count)


def _chances_of_successive_draws(weights: Array, stands_for: Array, count: int) -> Array:
    """Return the inclusion probabilities `1 - exp(-t * weights)`, with t set so that `count` draws are expected.

    `stands_for` is the number of rows that each weight represents.
    """
    if count >= stands_for.sum() or not count:
        return np.full(len(weights), float(count > 0))

    def chances(log_time: float) -> Array:
        """Return each row's probability of arriving by this time, if rows arrive at rates given by their weights."""
        return np.asarray(-np.expm1(-np.exp(log_time) * weights / weights.max()))

    return chances(brentq(lambda log_time: stands_for @ chances(log_time) - count, -40, 80))


def drawn_share(sample: Sample) -> float:
    """Return the share of the next questions to draw at random. The others are picked by active learning."""
    return _EARLY_SHARE if sample.is_random_check.sum() < _N_EARLY_DRAWS else _LATER_SHARE


def is_turn_to_draw(number: int, share: float) -> bool:
    """Return whether the question with this index should be drawn at random, for a given `share` of such questions.

    Drawn rows are spread evenly among the picked ones, so that a person may stop at any point.
    """
    return int((number + 1) * share + 1e-9) > int(number * share + 1e-9)


def interleave(picked: Iterable[int], draws: Iterable[int], share: float) -> Iterator[int]:
    """Yield picked and drawn rows mixed evenly, a `share` of them drawn. When one kind runs out, yield the other."""
    queues = iter(picked), iter(draws)
    for number in itertools.count():
        is_draw = is_turn_to_draw(number, share)
        if (row := next(itertools.chain(queues[is_draw], queues[not is_draw]), None)) is None:
            return
        yield row
