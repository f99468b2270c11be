"""Which rows to ask a person about. Picked rows improve the result, and random rows measure it."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, Matrix
from dimly.diagnosis.queries import doubt_of, most_telling
from dimly.fitting.multilabel import MultiLabelState
from dimly.fitting.policy import Stream
from dimly.fitting.state import FitState
from dimly.kinds.appraisal import voted
from dimly.supervision.evidence import Evidence

RANDOM_SHARE = 0.3
# Past this many random labels, more would hardly narrow the interval.
_ENOUGH_RANDOM, _LATER_RANDOM_SHARE = 400, 0.1
# A stretch of the random order is a sample once this share of it is answered; or, unmarked, this many rows in a row.
_MOSTLY_ANSWERED, _UNMARKED_RUN = 0.8, 10


def picks(state: FitState, posterior: Array, evidence: Evidence, encoded: Matrix, count: int) -> Array:
    """The rows without an exact label whose answers should help most. `posterior` is by row and class."""
    doubt = (
        1 - state.confidence_in(posterior) if isinstance(state, MultiLabelState) else doubt_of(posterior.T, evidence)
    )
    doubt = np.maximum(doubt, 1e-12) * (evidence.exact_labels() < 0)
    return most_telling(doubt, encoded, count, np.random.default_rng([state.seed or 0, Stream.QUERIES]))


def reasons(state: FitState, posterior: Array, evidence: Evidence, rows: Array) -> list[str]:
    """Why each row was picked."""
    if isinstance(state, MultiLabelState):
        return [f"least sure of {state.classes[k]}" for k in np.abs(posterior[rows] - 0.5).argmin(axis=1)]
    tallies = [one.membership(evidence.n_rows).T.tocsr()[rows] @ one.tally() for one in voted(evidence)]
    tally, covered = sum(tallies, np.zeros_like(posterior[rows])), evidence.covered()[rows]
    cases = {
        "no source covers it": ~covered,
        "the sources disagree": np.count_nonzero(tally, axis=1) > 1,
        "the model doubts the sources": tally.any(axis=1) & (tally.argmax(axis=1) != posterior[rows].argmax(axis=1)),
    }
    return list(np.select(list(cases.values()), list(cases), "the evidence is weak").tolist())


def random_order(ids: Array) -> Array:
    """The order in which random rows are drawn. It follows the ids alone, so it outlasts any change to the job."""
    return np.argsort(pd.util.hash_array(ids, categorize=False), kind="stable")


def drawn_so_far(order: Array, answered: Array, marked: Array) -> Array:
    """The rows that are a random sample: those `marked` so, and those whose turn came after they had been picked."""
    share = np.cumsum(answered[order]) / np.arange(1, len(order) + 1)
    end = np.flatnonzero(marked[order] & (share >= _MOSTLY_ANSWERED)).max(initial=-1) + 1
    run = np.sum(share == 1)
    drawn = marked.copy()
    # A short run past the last random row holds only picked rows, which would bias the sample.
    drawn[order[: run if run >= min(end + _UNMARKED_RUN, len(order)) else end]] = True
    return np.asarray(drawn & answered)


def random_share(n_random: Any) -> float:
    return RANDOM_SHARE if n_random < _ENOUGH_RANDOM else _LATER_RANDOM_SHARE


def questions(picked: Array, order: Array, done: Array, share: float, turn: int = 0) -> Iterator[tuple[int, bool]]:
    """Rows that are not `done`, and whether each is random. Those are spread evenly, so one may stop anywhere."""
    done = done.copy()
    queues = {False: iter(picked), True: iter(order[~done[order]])}
    for number in itertools.count(turn):
        is_random_turn = int((number + 1) * share + 1e-9) > int(number * share + 1e-9)
        found = ((int(row), kind) for kind in (is_random_turn, True) for row in queues[kind] if not done[row])
        if (question := next(found, None)) is None:
            return
        done[question[0]] = True
        yield question
