"""Check which new rows have the same voters as the rows on which a model's accuracy guarantee was measured."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dimly.arrays import Array, indices_by_key
from dimly.fitting.state import FitState, State
from dimly.supervision.core import Supervision
from dimly.supervision.roles import Exact
from dimly.supervision.voted import Voted


class VoterCoverage(NamedTuple):
    """How the voters on new rows compare with those of the fit.

    `is_complete` marks the rows that have weak evidence and a vote from every regular voter. `has_new_voter` marks the
    rows with a vote from any of `new_voters`, whom the fit has not seen.
    """

    is_complete: Array
    has_new_voter: Array
    new_voters: list[str]


def voter_coverage(state: State, y: Supervision, n_rows: int) -> VoterCoverage:
    """Return which new rows have all of the fit's regular voters, which have unknown voters, and those voters' names.

    A source without named voters counts as one voter, under the source's name.
    """
    sources = state.sources if isinstance(state, FitState) else {}
    known = {*state.voters, *sources, *(str(voter) for learnt in sources.values() for voter in learnt.voters)}
    has_evidence, has_new_voter, new_voters = np.zeros(n_rows, dtype=bool), np.zeros(n_rows, dtype=bool), []
    has_regular = {name: np.zeros(n_rows, dtype=bool) for name in state.regular_voters}
    for name, rows in _rows_by_voter(y, n_rows):
        has_regular.get(name, has_evidence)[rows] = has_evidence[rows] = True
        if name not in known and len(rows):
            has_new_voter[rows] = True
            new_voters.append(name)
    return VoterCoverage(np.all([has_evidence, *has_regular.values()], axis=0), has_new_voter, new_voters)


def _rows_by_voter(y: Supervision, n_rows: int) -> Iterator[tuple[str, Array]]:
    """Yield each voter's name and the rows that it voted on. Exact labels need no guarantee, and are left out."""
    for source in y.named_sources():
        if isinstance(source, Voted):
            ballots = source.ballots.tocoo()
            for votes in indices_by_key(voters := source.ballot_annotator[ballots.col]):
                name = source.annotators[voters[votes[0]]]
                yield str(source.name if name is None else name), np.asarray(source.rows)[ballots.row[votes]]
        elif source.is_observed and not (source.is_balance or isinstance(source, Exact)):
            yield str(source.name), source.membership(n_rows).indices
