"""What a fit learnt about its sources, kept by name so that new evidence from them can be read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, Label
from dimly.objective.compiled import Objective
from dimly.objective.inference import posterior, refuse_contradictions
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels, Learnt


def learnt_from(evidence: Evidence, channels: Channels) -> dict[str, Learnt]:
    return {str(source.name): source.learnt(channels.get(str(source.name))) for source in evidence.sources}


def recall(learnt: Mapping[str, Learnt], evidence: Evidence) -> tuple[Evidence, Channels]:
    """New evidence with its sources' facts, and frozen channels. A new source gets its own estimate."""
    evidence = evidence.having({name: one.numbers for name, one in learnt.items()})
    found = {
        str(one.name): one.recalled(learnt.get(str(one.name), Learnt())) for one in evidence.sources if one.is_learnt
    }
    channels = {name: channel for name, channel in found.items() if channel is not None}
    return evidence, channels if len(channels) == len(found) else RowSources(evidence).featureless_channels() | channels


def channel_tables(learnt: Mapping[str, Learnt], classes: Sequence[Label]) -> dict[str, Any]:
    """A true-by-given data frame for each source. That of votes is indexed by annotator and true class."""
    true, tables = pd.Index(classes, name="true"), {}
    for name, one in learnt.items():
        if one.tables is not None and one.voters:
            index = (
                true
                if one.voters == [None]
                else pd.MultiIndex.from_product([one.voters, true], names=["annotator", "true"])
            )
            tables[name] = pd.DataFrame(np.vstack(list(one.tables)), index, one.reports or true.rename("given"))
    return tables


def posterior_of(learnt: Mapping[str, Learnt], evidence: Evidence, scores: Array) -> Array:
    """New rows' probabilities by row and class, given their own evidence.

    A pool of voters is known by its members too.
    """
    pools = [one for one in learnt.values() if one.voters not in ([], [None])]
    matched = {
        str(source.name): max(pools, key=lambda pool: len(set(source.voters).intersection(pool.voters)))
        for source in evidence.sources
        if pools and None not in source.voters
    }
    evidence, channels = recall(matched | dict(learnt), evidence.with_sources(evidence.observed))
    objective = Objective(evidence, channels=channels)
    refuse_contradictions(objective)
    return np.ascontiguousarray(posterior(objective, scores).T)
