"""Detect voters that duplicate one another, and remove their repeated votes.

If they were counted separately, the copies would outvote independent voters.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dimly.arrays import Array, Matrix
from dimly.findings import Finding
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Source
from dimly.supervision.voted import Voted

# The fewest rows in common on which two voters are compared. On fewer, they may agree throughout by chance.
MIN_SHARED_ROWS = 30


class Copy(NamedTuple):
    """A voter that duplicates another: its source's name, and the display names of the copy and the original."""

    source: str
    voter: str
    original: str

    @property
    def finding(self) -> Finding:
        """The warning that tells the user about the duplicate voter."""
        return Finding(
            "copy", f"{self.voter} repeats {self.original}, so the two are counted once.", self.source, warns=True
        )


# A source's name and the index of one of its voters.
Voter = tuple[str, int]


class _FlatVotes:
    """All the votes of several sources, as flat arrays with an entry for each vote.

    `voter` is an index into `voters`, which lists the voters of all sources. `row` is the vote's row. `row_answer` is a
    code that is shared by votes with the same row and answer.
    """

    def __init__(self, sources: Iterable[Source]) -> None:
        self.sources = [source for source in sources if isinstance(source, Voted)]
        self.voters = [(str(source.name), i) for source in self.sources for i in range(len(source.voters))]
        self.cells = [source.ballots.tocoo() for source in self.sources]
        codes: dict[bytes, int] = {}
        parts, start = [np.zeros((3, 0), dtype=int)], 0
        for source, cells in zip(self.sources, self.cells, strict=True):
            answers = np.array([codes.setdefault(mask.tobytes(), len(codes)) for mask in source.ballot_mask], dtype=int)
            parts.append(
                np.array(
                    [start + source.ballot_annotator[cells.col], np.asarray(source.rows)[cells.row], answers[cells.col]]
                )
            )
            start += len(source.voters)
        self.voter, self.row, answer = np.hstack(parts)
        self.row_answer = np.unique(self.row * len(codes) + answer, return_inverse=True)[1]

    def count_by(self, column: Array) -> Matrix:
        """Return a sparse matrix that counts the votes by voter and by their value in `column`."""
        shape = len(self.voters), column.max(initial=0) + 1
        return sparse.csr_array((np.ones(len(column)), (self.voter, column)), shape)


def voter_overlaps(sources: Iterable[Source]) -> tuple[Array, Matrix, Matrix]:
    """Return each voter's number of votes, and for each pair of voters the rows in common and the agreements.

    All three are counts, so they can be summed over the partitions of a table.
    """
    votes = _FlatVotes(sources)
    on_rows, on_answers = votes.count_by(votes.row), votes.count_by(votes.row_answer)
    return on_rows.sum(axis=1), on_rows @ on_rows.T, on_answers @ on_answers.T


def find_copied_voters(sources: Iterable[Source], volume: Array, shared: Matrix, agree: Matrix) -> dict[Voter, Voter]:
    """Return a mapping from each voter that is a copy to its original, given the counts from `voter_overlaps`.

    A copy agrees with its original wherever both vote, and that is on at least 30 rows and 90% of the copy's rows. The
    original is the voter with more votes, or else the earlier one. Two rules with one answer cannot disagree, so they
    are copies only if they fire on exactly the same rows.
    """
    votes, pairs = _FlatVotes(sources), agree.tocoo()
    voters = votes.voters
    one_sided = np.concatenate([np.zeros(0, dtype=bool), *(source.single_answer_voters() for source in votes.sources)])
    copy, original = pairs.row, pairs.col
    is_senior = (volume[original] > volume[copy]) | ((volume[original] == volume[copy]) & (original < copy))
    is_candidate = is_senior & (pairs.data >= np.maximum(MIN_SHARED_ROWS, 0.9 * volume[copy]))
    is_candidate &= ~one_sided[copy] | (pairs.data == volume[original])
    # Sorted in reverse, so that a copy with several originals ends up mapped to the earliest.
    candidates = sorted(
        zip(copy[is_candidate], original[is_candidate], pairs.data[is_candidate], strict=True), reverse=True
    )
    return dict(
        sorted(
            {
                voters[copy_index]: voters[original_index]
                for copy_index, original_index, agreed in candidates
                if shared[copy_index, original_index] == agreed
            }.items()
        )
    )


def drop_copied_votes(evidence: Evidence, originals: dict[Voter, Voter]) -> tuple[Evidence, list[Copy]]:
    """Remove each copy's votes on the rows where its original votes, and return the evidence and the copies."""
    if not originals:
        return evidence, []
    votes = _FlatVotes(evidence.sources)
    repeated = np.zeros(len(votes.voter), dtype=bool)
    for copy_index, original_index in (map(votes.voters.index, pair) for pair in originals.items()):
        repeated |= (votes.voter == copy_index) & np.isin(votes.row, votes.row[votes.voter == original_index])
    # Rebuild each source without the repeated votes.
    kept = {}
    names: dict[object, str] = {}
    drops = np.split(repeated, np.cumsum([cells.nnz for cells in votes.cells]))
    for source, cells, drop in zip(votes.sources, votes.cells, drops, strict=False):
        ballots = sparse.csr_array((cells.data[~drop], (cells.row[~drop], cells.col[~drop])), cells.shape)
        kept[source.name] = replace(source, ballots=ballots).select(np.flatnonzero(np.diff(ballots.indptr)))
        names |= {(source.name, i): source.voter_name(i) for i in range(len(source.voters))}
    # Record the copies in their sources, so that a stored model can treat new rows in the same way.
    voters_of = {source.name: source.voters for source in votes.sources}
    for name, source in kept.items():
        source_copies = [
            (source.voters[i], (original_source, voters_of[original_source][j]))
            for (copy_source, i), (original_source, j) in originals.items()
            if copy_source == name
        ]
        kept[name] = source.with_parameters({"copies": source_copies} if source_copies else {})
    copies = [Copy(copy[0], names[copy], names[original]) for copy, original in originals.items()]
    return evidence.with_sources(kept.get(source.name, source) for source in evidence.sources), copies


def without_copies(evidence: Evidence) -> tuple[Evidence, list[Copy]]:
    """Detect duplicate voters, and return the evidence without their repeated votes, and the list of copies."""
    return drop_copied_votes(evidence, find_copied_voters(evidence.sources, *voter_overlaps(evidence.sources)))
