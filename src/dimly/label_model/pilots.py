"""Making the checked rows like the others, where a pilot has given them more votes."""

import numpy as np

from dimly.arrays import Array
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Source
from dimly.supervision.voted import Voted


def without_pilots_favour(evidence: Evidence, checked: Array) -> Evidence:
    """Return the evidence in which the `checked` rows have a pilot's votes no more often than the other rows do.

    Weights that were learnt on rows with many votes would mislead on rows with one, and the checked rows' labels would
    measure better than those that they stand for. Without a pilot it is the same object.
    """
    others, luck = np.setdiff1d(np.arange(evidence.n_rows), checked), np.random.default_rng(0).random(evidence.n_rows)

    def thinned(source: Source) -> Source:
        if isinstance(source, Voted) and len(others):
            for name, coverage in source.pilots(checked, others).items():
                source = source.without_voters([name], checked[luck[checked] >= coverage])
        return source

    sources = list(map(thinned, evidence.sources))
    is_same = all(new is old for new, old in zip(sources, evidence.sources, strict=True))
    return evidence if is_same else evidence.with_sources(sources)
