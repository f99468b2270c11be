"""What a fit learnt about its sources, kept by name so that new evidence from them can be read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Label
from dimly.kinds.reading import as_read
from dimly.kinds.rules import claimed_tables
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import LearntChannel
from dimly.supervision.source import Channels, Learnt


def learnt_from(evidence: Evidence, channels: Channels) -> dict[str, Learnt]:
    """Return, by name, what a model stores of each source."""
    return {str(source.name): source.learnt(channels.get(str(source.name))) for source in evidence.sources}


def recall(learnt: Mapping[str, Learnt], evidence: Evidence) -> tuple[Evidence, Channels]:
    """Return new evidence with its sources' facts, and frozen channels. A new source gets its own estimate."""
    evidence = as_read(evidence, {name: one.numbers for name, one in learnt.items()})
    found = {str(one.name): one.recalled(learnt.get(str(one.name), Learnt())) for one in evidence.of(LearntChannel)}
    channels = {name: channel for name, channel in found.items() if channel is not None}
    return evidence, channels if len(channels) == len(found) else RowSources(evidence).featureless_channels() | channels


def channel_tables(learnt: Mapping[str, Learnt], classes: Sequence[Label]) -> dict[str, Any]:
    """Return a true-by-given data frame for each source. That of votes is indexed by annotator and true class."""
    true, frames = pd.Index(classes, name="true"), {}
    for name, source in learnt.items():
        tables = claimed_tables(source, len(classes)) if source.numbers.get("answer_weights") else source.tables
        if tables is not None and source.voters:
            by_voter = pd.MultiIndex.from_product([source.voters, true], names=["annotator", "true"])
            index = true if source.voters == [None] else by_voter
            frames[name] = pd.DataFrame(np.vstack(list(tables)), index, source.reports or true.rename("given"))
    return frames
