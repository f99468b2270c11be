"""What a fit learnt about its sources, kept by name so that new evidence from them can be scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.archive import stored
from dimly.arrays import Array, Label
from dimly.objective.channels import Channels, channel_of, is_learnt
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence
from dimly.supervision.kinds import Counts, Positives, Presence, Votes


@stored("learnt_sources")
@dataclass(frozen=True)
class LearntSources:
    """By source: annotators' tables; the positive class and its chance of a flag; dependence; spread."""

    votes: dict[str, tuple[list[Any], Array]]
    flags: dict[str, tuple[Label, float]]
    dependences: dict[str, float]
    spreads: dict[str, float]

    @classmethod
    def of(cls, evidence: Evidence, channels: Channels, every_annotator: bool = False) -> "LearntSources":
        learnt = cls({}, {}, {}, {})
        for source in evidence.sources:
            name = str(source.name)
            if isinstance(source, Votes) and (len(source) or every_annotator):
                active = (
                    np.arange(len(source.annotators))
                    if every_annotator
                    else np.unique(source.ballot_annotator[source.ballots.indices])
                )
                learnt.votes[name] = ([source.annotators[i] for i in active], channel_of(source, channels)[active])
            elif isinstance(source, Positives):
                learnt.flags[name] = source.positive, float(channel_of(source, channels)[0])
            elif isinstance(source, Presence):
                learnt.dependences[name] = source.dependence or 0.0
            elif isinstance(source, Counts) and source.spread:
                learnt.spreads[name] = source.spread
        return learnt

    def tables(self, classes: Sequence[Label]) -> dict[str, Any]:
        """A true-by-given data frame for each source. That of votes is indexed by annotator and true class."""
        true, given, tables = pd.Index(classes, name="true"), pd.Index(classes, name="given"), {}
        for name, (annotators, stack) in self.votes.items():
            index = (
                true
                if annotators == [None]
                else pd.MultiIndex.from_product([annotators, true], names=["annotator", "true"])
            )
            tables[name] = pd.DataFrame(stack.reshape(-1, len(classes)), index, given)
        for name, (positive, rate) in self.flags.items():
            flagged = rate * (true == positive)
            tables[name] = pd.DataFrame({"unflagged": 1 - flagged, "flagged": flagged}, true)
        return tables

    def applied_to(self, evidence: Evidence) -> tuple[Evidence, Channels]:
        """Frozen channels for new evidence. A new annotator gets the average table; a new source, its own estimate."""
        evidence = evidence.with_sources(
            replace(one, dependence=self.dependences.get(str(one.name), 0.0))
            if isinstance(one, Presence) and one.dependence is None
            else one
            for one in evidence.sources
        )
        channels: Channels = {}
        for source in filter(is_learnt, evidence.sources):
            name = str(source.name)
            if isinstance(source, Votes) and name in self.votes:
                annotators, stack = self.votes[name]
                known, average = dict(zip(annotators, stack, strict=True)), stack.mean(axis=0)
                channels[name] = np.array([known.get(one, average) for one in source.annotators])
            elif isinstance(source, Positives) and name in self.flags:
                channels[name] = np.array([self.flags[name][1]])
        if len(channels) < sum(map(is_learnt, evidence.sources)):
            channels = RowSources(evidence).featureless_channels() | channels
        return evidence, channels
