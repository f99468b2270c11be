"""Calibration, of predicted classes against true ones or of predicted evidence against the evidence."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, softmax
from dimly.diagnosis.study import Study
from dimly.diagnosis.suspects import chance_of_finding, expected_counts
from dimly.objective.channels import channel_of
from dimly.supervision.kinds import ClassSets, Counts, Positives, Presence, Votes
from dimly.supervision.source import Source

_SAMPLE = 20_000


def reliability(predicted: Array, happened: Array, n_bins: int = 10) -> Any:
    """The mean predicted probability and the observed frequency, in bins of equal width."""
    frame = pd.DataFrame({"predicted": predicted, "observed": happened.astype(float)})
    bins = frame.groupby(np.minimum(predicted * n_bins, n_bins - 1).astype(int))
    return bins.mean().assign(count=bins.size()).reset_index(drop=True)


def _events(study: Study, source: Source) -> tuple[Array, Array] | None:
    """Out-of-fold probabilities of things that the source might have reported, and whether it did."""
    if isinstance(source, Presence):
        tested = ~np.isnan(source.found)
        return chance_of_finding(study, source)[tested], source.found[tested] == 1
    source = source.select(np.arange(0, len(source), 1 + len(source) // _SAMPLE)) if source.rows is not None else source
    eta = softmax(study.out_of_fold[:, source.rows]).T if source.rows is not None else np.zeros(0)
    if isinstance(source, Positives):
        return eta[:, source.classes.index(source.positive)] * channel_of(source, study.channels)[0], source.flagged
    if isinstance(source, ClassSets) and source.kind == "labels":
        return eta.ravel(), source.masks[source.answer].ravel()
    if isinstance(source, Votes):
        cast = source.ballots.tocoo()
        single = np.flatnonzero(source.ballot_mask.sum(axis=1)[cast.col] == 1)[: 2_000_000 // eta.shape[1] ** 2 + 50]
        tables = channel_of(source, study.channels)[source.ballot_annotator[cast.col[single]]]
        return np.einsum("vk,vkg->vg", eta[cast.row[single]], tables).ravel(), source.ballot_mask[
            cast.col[single]
        ].ravel()
    return None


def evidence_calibration(study: Study) -> Any:
    """For each source that reports single answers, how often they came at the rate that the model expected."""
    found = {source.name: _events(study, source) for source in study.evidence.observed if len(source)}
    tables = [reliability(*events).assign(source=name) for name, events in found.items() if events and len(events[0])]
    return (
        pd.concat(tables, ignore_index=True)
        if tables
        else pd.DataFrame(columns=["predicted", "observed", "count", "source"])
    )


def group_shares(study: Study) -> Any:
    """Each reported share, beside the out-of-fold model's."""
    tables = []
    for source in study.evidence.observed:
        if isinstance(source, Counts) and source.groups is not None:
            group, k = np.nonzero(~np.isnan(source.counts))
            reported, predicted = (
                table[group, k] / source.sizes[group] for table in (source.counts, expected_counts(study, source)[0])
            )
            names = {"source": source.name, "group": source.groups.ids[group], "class": np.array(study.classes)[k]}
            tables.append(pd.DataFrame(names | {"reported": reported, "predicted": predicted}))
    return (
        pd.concat(tables, ignore_index=True)
        if tables
        else pd.DataFrame(columns=["source", "group", "class", "reported", "predicted"])
    )
