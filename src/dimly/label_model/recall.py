"""Store what a fit learnt about its sources, by name, and apply it to new evidence from the same sources."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Label
from dimly.kinds.rules import implied_confusion_matrices
from dimly.kinds.vote_preparation import apply_voter_parameters
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import LearntChannel
from dimly.supervision.source import Channels, FittedSource


def learnt_by_source(evidence: Evidence, channels: Channels) -> dict[str, FittedSource]:
    """Return what a model stores of each source, by name: its fitted parameters, voters and confusion matrices."""
    return {str(source.name): source.fitted_state(channels.get(str(source.name))) for source in evidence.sources}


def apply_learnt(learnt: Mapping[str, FittedSource], evidence: Evidence) -> tuple[Evidence, Channels]:
    """Apply the stored parameters to new evidence, and return it with its sources' stored channels.

    A source that has no stored channel gets one that is estimated from the new evidence alone.
    """
    evidence = apply_voter_parameters(evidence, {name: stored.numbers for name, stored in learnt.items()})
    recalled = {
        str(source.name): source.stored_channel(learnt.get(str(source.name), FittedSource()))
        for source in evidence.of(LearntChannel)
    }
    channels = {name: channel for name, channel in recalled.items() if channel is not None}
    return evidence, channels if len(channels) == len(recalled) else RowSources(
        evidence
    ).channels_from_agreement() | channels


def channel_tables(learnt: Mapping[str, FittedSource], classes: Sequence[Label]) -> dict[str, Any]:
    """Return each source's confusion matrix as a data frame, with true classes as rows and answers as columns.

    The rows of a source with named voters are indexed by annotator and true class.
    """
    true_classes, frames = pd.Index(classes, name="true"), {}
    for name, source in learnt.items():
        tables = (
            implied_confusion_matrices(source, len(classes)) if source.numbers.get("answer_weights") else source.tables
        )
        if tables is not None and source.voters:
            by_voter = pd.MultiIndex.from_product([source.voters, true_classes], names=["annotator", "true"])
            index = true_classes if source.voters == [None] else by_voter
            frames[name] = pd.DataFrame(np.vstack(list(tables)), index, source.reports or true_classes.rename("given"))
    return frames
