"""How rows are drawn. A design gives every open row a weight, and `drawn` turns weights into rows and chances.

The estimates need only those chances, so a new design changes nothing else.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.checking.events import RANDOM, TARGETED
from dimly.estimation import Sample, Stakes

# The share of the questions that are drawn, until so many have been, and after. Picked rows teach most early on.
_FIRST_SHARE, _FIRST_DRAWN, _LATER_SHARE = 0.6, 120, 0.9
# Draws go in these parts to all rows alike, to the doubtful ones, and to those that decide an acceptance.
_EVEN, _DOUBTFUL, _DECIDING = 2.0, 1.0, 2.5
# With a focus, these further parts go to the rows that are given the class, and to those that may hide it.
_GIVEN, _HIDING = 3.0, 2.0
# Until it has its first draws, the last batch gets at least so many for each one among the older rows.
_LAST_BATCH = 4.0


class Design(NamedTuple):
    """`weights` are 0 for the rows that have been asked. `why` is what the files say of a row that was drawn so."""

    weights: Array
    why: str


def _interest(stakes: Stakes, n_measuring: int) -> Array:
    """How much a check of each row would narrow the figures."""
    confidence, deciding, focus = stakes
    parts = [(_EVEN, np.ones(len(confidence))), (_DOUBTFUL, np.sqrt((confidence * (1 - confidence)).clip(0)))]
    # The first checks say little of where a threshold will lie, and the accuracy of all rows needs them.
    share = _DECIDING * min(n_measuring / _FIRST_DRAWN, 1) ** 3
    parts += [(share / len(deciding), rows) for rows in deciding if focus is None]
    if focus is not None:
        parts += [(_GIVEN, focus[1]), (_HIDING, np.sqrt(focus[0]) * ~focus[1])]
    return np.asarray(sum(share * values / values.mean() for share, values in parts if values.any()))


def design_for(sample: Sample, count: int, stakes: Stakes | None = None, batch: Array | None = None) -> Design:
    """By what is at stake, except that rows which came late catch up with the others' share of draws.

    The last `batch` is measured by itself too, however small it is beside the rest.
    """
    sizes = np.bincount(sample.cohort)
    had = np.bincount(sample.cohort[sample.rows], sample.chance > 0, len(sizes))
    behind = (had.sum() + count) / sample.n_rows - had / np.maximum(sizes, 1)
    weights = np.maximum(behind, 1e-6)[sample.cohort]
    weights *= 1 if stakes is None else _interest(stakes, int(sample.measures.sum()))[: sample.n_rows]
    weights[sample.rows] = 0
    if batch is not None and np.sum((is_last := batch == batch.max())[sample.rows] & sample.measures) < _FIRST_DRAWN:
        own, others = weights[is_last].sum(), weights[~is_last].sum()
        weights[is_last] *= max(_LAST_BATCH * others / own, 1) if own else 1
    return Design(weights, RANDOM if np.allclose(weights[weights > 0], weights.max(), atol=0) else TARGETED)


def uniform_design(sample: Sample) -> Design:
    return Design(1.0 * ~np.isin(np.arange(sample.n_rows), sample.rows), RANDOM)


def drawn(weights: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Rows in random order, and their chances: as nearly in proportion to the weights as a chance can be.

    Any first few of them are a sample too, whose chances are smaller in proportion.
    """
    rows = rng.permutation(np.flatnonzero(weights))
    count, chances = min(count, len(rows)), np.zeros(len(rows))
    while (spare := count - chances.sum()) > 1e-9:
        is_open = chances < 1
        chances = np.minimum(chances + is_open * weights[rows] * spare / weights[rows][is_open].sum(), 1)
    # Evenly spaced points on the shuffled chances, laid end to end.
    points = rng.random() + np.arange(count)
    chosen = rng.permutation(np.unique(np.searchsorted(np.cumsum(chances), points).clip(max=len(rows) - 1)))
    return rows[chosen], chances[chosen]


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
