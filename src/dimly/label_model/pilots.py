"""Thin out the extra votes on checked rows from a pilot: a voter that was asked because the rows were checked."""

import numpy as np

from dimly.arrays import Array
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Source
from dimly.supervision.voted import Voted


def thin_pilot_votes(evidence: Evidence, checked: Array) -> Evidence:
    """Drop pilot voters' votes on `checked` rows at random, until they cover those no more than the other rows.

    Weights learnt on rows with many votes would mislead on rows with one, and the checked rows' labels would be more
    accurate than those of the rows that they represent. If there is no pilot, return the same `Evidence` object.
    """
    unchecked, uniform_draws = (
        np.setdiff1d(np.arange(evidence.n_rows), checked),
        np.random.default_rng(0).random(evidence.n_rows),
    )

    def thinned(source: Source) -> Source:
        """Return the source with each pilot's votes on the checked rows thinned to its coverage of the others."""
        if isinstance(source, Voted) and len(unchecked):
            for name, coverage in source.find_pilot_voters(checked, unchecked).items():
                source = source.without_voters([name], checked[uniform_draws[checked] >= coverage])
        return source

    sources = list(map(thinned, evidence.sources))
    is_unchanged = all(new is old for new, old in zip(sources, evidence.sources, strict=True))
    return evidence if is_unchanged else evidence.with_sources(sources)
