"""The rows whose answers should improve the result most, and why."""

from typing import Any

import numpy as np

from dimly.arrays import Array, Matrix
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.queries import doubt_of, most_telling
from dimly.estimation import Stakes
from dimly.fitting.effort import Stream
from dimly.fitting.multilabel import MultiLabelState
from dimly.fitting.state import State
from dimly.supervision.evidence import Evidence


def picks(state: State, posterior: Array, evidence: Evidence, encoded: Matrix, count: int) -> Array:
    """The rows without an exact label whose answers should help most. `posterior` is by row and class."""
    doubt = (
        1 - state.target.confidence(posterior)
        if isinstance(state, MultiLabelState)
        else doubt_of(posterior.T, evidence)
    )
    doubt = np.maximum(doubt, 1e-12) * (evidence.exact_labels() < 0)
    return most_telling(doubt, encoded, count, np.random.default_rng([state.seed or 0, Stream.QUERIES]))


def stakes_of(state: State, posterior: Array, diagnosis: Any = None) -> Stakes:
    """What the rows are drawn by."""
    return diagnosis.stakes if isinstance(diagnosis, Diagnosis) else Stakes(state.target.confidence(posterior))


def reasons(state: State, posterior: Array, evidence: Evidence, rows: Array) -> list[str]:
    """Why each row was picked."""
    if isinstance(state, MultiLabelState):
        return [f"least sure of {state.classes[k]}" for k in np.abs(posterior[rows] - 0.5).argmin(axis=1)]
    tally, covered = evidence.tally(rows), evidence.covered()[rows]
    cases = {
        "no source covers it": ~covered,
        "the sources disagree": np.count_nonzero(tally, axis=1) > 1,
        "the model doubts the sources": tally.any(axis=1) & (tally.argmax(axis=1) != posterior[rows].argmax(axis=1)),
    }
    return list(np.select(list(cases.values()), list(cases), "the evidence is weak").tolist())
