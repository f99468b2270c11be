"""Sources that repeat each other. Counted apart, copies would outvote independent sources."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dimly.findings import Finding
from dimly.kinds.votes import Votes
from dimly.supervision.evidence import Evidence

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


def without_copies(evidence: Evidence) -> tuple[Evidence, list[Copy]]:
    """The evidence with repeated votes counted once, and the copies.

    A copy agrees with its original wherever both vote: on at least 30 rows, and nine tenths of its own.
    """
    sources = [source for source in evidence.sources if isinstance(source, Votes)]
    voters = [(source, annotator) for source in sources for annotator in range(len(source.annotators))]
    if len(voters) < 2:
        return evidence, []
    starts = np.cumsum([0] + [len(source.annotators) for source in sources])
    answers = np.unique(np.vstack([source.ballot_mask for source in sources]), axis=0, return_inverse=True)[1]
    answers_of = np.split(answers, np.cumsum([len(source.ballot_mask) for source in sources]))
    cast = [source.ballots.tocoo() for source in sources]
    voter = np.concatenate(
        [s.ballot_annotator[c.col] + start for s, c, start in zip(sources, cast, starts, strict=False)]
    )
    row = np.concatenate([np.asarray(s.rows)[c.row] for s, c in zip(sources, cast, strict=True)])
    answer = np.concatenate([codes[c.col] for codes, c in zip(answers_of, cast, strict=False)])
    volume = np.bincount(voter, minlength=len(voters))
    busy = volume[voter] >= MIN_SHARED_ROWS
    if not busy.any():
        return evidence, []
    said = np.unique(row * (answer.max() + 1) + answer, return_inverse=True)[1]
    on_rows, on_answers = (
        sparse.csr_array((np.ones(busy.sum()), (voter[busy], column[busy])), (len(voters), column.max() + 1))
        for column in (row, said)
    )
    agree = (on_answers @ on_answers.T).tocoo()
    copy, original = agree.row, agree.col
    senior = (volume[original] > volume[copy]) | ((volume[original] == volume[copy]) & (original < copy))
    close = senior & (agree.data >= np.maximum(MIN_SHARED_ROWS, 0.9 * volume[copy]))
    originals: dict[int, int] = {}
    repeated = np.zeros(len(voter), dtype=bool)
    for one, other, agreed in sorted(zip(copy[close], original[close], agree.data[close], strict=True)):
        if one not in originals and on_rows[[one]].multiply(on_rows[[other]]).sum() == agreed:
            originals[one] = other
            repeated |= (voter == one) & np.isin(row, on_rows[[other]].indices)
    if not originals:
        return evidence, []
    thinned = {}
    for source, votes, drop in zip(sources, cast, np.split(repeated, np.cumsum([c.nnz for c in cast])), strict=False):
        ballots = sparse.csr_array((votes.data[~drop], (votes.row[~drop], votes.col[~drop])), votes.shape)
        thinned[source.name] = replace(source, ballots=ballots).select(np.flatnonzero(np.diff(ballots.indptr)))
    copies = [
        Copy(str(voters[one][0].name), Votes.voter_name(*voters[one]), Votes.voter_name(*voters[other]))
        for one, other in originals.items()
    ]
    return evidence.with_sources(thinned.get(source.name, source) for source in evidence.sources), copies
