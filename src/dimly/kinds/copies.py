"""Sources that repeat each other. Counted apart, copies would outvote independent sources."""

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

# On fewer rows in common, two voters may agree throughout by chance.
MIN_SHARED_ROWS = 30


class Copy(NamedTuple):
    source: str
    voter: str
    original: str

    @property
    def finding(self) -> Finding:
        return Finding(
            "copy", f"{self.voter} repeats {self.original}, so the two are counted once.", self.source, warns=True
        )


# A source's name and the number of one of its voters.
Voter = tuple[str, int]


class _Cast:
    """Every vote, with its voter's number among all sources', its row, and a code for its row and answer."""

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
        self.said = np.unique(self.row * len(codes) + answer, return_inverse=True)[1]

    def by(self, column: Array) -> Matrix:
        shape = len(self.voters), column.max(initial=0) + 1
        return sparse.csr_array((np.ones(len(column)), (self.voter, column)), shape)


def overlaps(sources: Iterable[Source]) -> tuple[Array, Matrix, Matrix]:
    """Each voter's votes; and for each pair, the rows where both vote, and agree. They add up over partitions."""
    cast = _Cast(sources)
    on_rows, on_answers = cast.by(cast.row), cast.by(cast.said)
    return on_rows.sum(axis=1), on_rows @ on_rows.T, on_answers @ on_answers.T


def originals_of(sources: Iterable[Source], volume: Array, shared: Matrix, agree: Matrix) -> dict[Voter, Voter]:
    """A copy agrees with its original wherever both vote: on at least 30 rows, and nine tenths of its own.

    Two rules with one answer cannot disagree, so they are copies only if they fire on the very same rows.
    """
    cast, pairs = _Cast(sources), agree.tocoo()
    voters = cast.voters
    one_sided = np.concatenate([np.zeros(0, dtype=bool), *(one.one_sided() for one in cast.sources)])
    copy, original = pairs.row, pairs.col
    senior = (volume[original] > volume[copy]) | ((volume[original] == volume[copy]) & (original < copy))
    close = senior & (pairs.data >= np.maximum(MIN_SHARED_ROWS, 0.9 * volume[copy]))
    close &= ~one_sided[copy] | (pairs.data == volume[original])
    found = sorted(zip(copy[close], original[close], pairs.data[close], strict=True), reverse=True)
    return dict(
        sorted({voters[one]: voters[other] for one, other, agreed in found if shared[one, other] == agreed}.items())
    )


def thinned(evidence: Evidence, originals: dict[Voter, Voter]) -> tuple[Evidence, list[Copy]]:
    """The evidence without each copy's votes on its original's rows, and the copies by name."""
    if not originals:
        return evidence, []
    cast = _Cast(evidence.sources)
    repeated = np.zeros(len(cast.voter), dtype=bool)
    for one, other in (map(cast.voters.index, pair) for pair in originals.items()):
        repeated |= (cast.voter == one) & np.isin(cast.row, cast.row[cast.voter == other])
    kept = {}
    names: dict[object, str] = {}
    drops = np.split(repeated, np.cumsum([cells.nnz for cells in cast.cells]))
    for source, cells, drop in zip(cast.sources, cast.cells, drops, strict=False):
        ballots = sparse.csr_array((cells.data[~drop], (cells.row[~drop], cells.col[~drop])), cells.shape)
        kept[source.name] = replace(source, ballots=ballots).select(np.flatnonzero(np.diff(ballots.indptr)))
        names |= {(source.name, i): source.voter_name(i) for i in range(len(source.voters))}
    by_name = {source.name: source.voters for source in cast.sources}
    for name, source in kept.items():
        own = [
            (source.voters[i], (other, by_name[other][j])) for (one, i), (other, j) in originals.items() if one == name
        ]
        kept[name] = source.having({"copies": own} if own else {})
    copies = [Copy(one[0], names[one], names[other]) for one, other in originals.items()]
    return evidence.with_sources(kept.get(source.name, source) for source in evidence.sources), copies


def without_copies(evidence: Evidence) -> tuple[Evidence, list[Copy]]:
    return thinned(evidence, originals_of(evidence.sources, *overlaps(evidence.sources)))
