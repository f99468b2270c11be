"""Calibration, of predicted classes against true ones or of predicted evidence against the evidence."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.kinds.counts import Counts
from dimly.supervision.roles import Forecastable

_SAMPLE = 20_000


def reliability(predicted: Array, happened: Array, n_bins: int = 10) -> Any:
    """The mean predicted probability and the observed frequency, in bins of equal width."""
    frame = pd.DataFrame({"predicted": predicted, "observed": happened.astype(float)})
    bins = frame.groupby(np.minimum(predicted * n_bins, n_bins - 1).astype(int))
    return bins.mean().assign(count=bins.size()).reset_index(drop=True)


def evidence_calibration(audit: Audit) -> Any:
    """For each source that reports single answers, how often they came at the rate that the model expected."""
    if audit.tuned_sample is not None:
        # A tuned model has seen all the other evidence.
        checks, is_unseen = audit.checks, np.isin(audit.checks.rows, audit.tuned_sample.checked)
        happened = np.eye(len(audit.classes))[checks.truth[is_unseen]]
        return reliability(checks.predictions[is_unseen].ravel(), happened.ravel()).assign(source="checks")
    tables = []
    for source in (one for one in audit.evidence.of(Forecastable) if len(one)):
        sample = source if source.rows is None else source.select(np.arange(0, len(source), 1 + len(source) // _SAMPLE))
        if len((events := sample.events(audit))[0]):
            tables.append(reliability(*events).assign(source=source.name))
    return _joined(tables, ["predicted", "observed", "count", "source"])


def _joined(tables: list[Any], columns: list[str]) -> Any:
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=columns)


def group_shares(audit: Audit) -> Any:
    """Each reported share, beside the out-of-fold model's."""
    tables = []
    for source in audit.evidence.observed:
        if isinstance(source, Counts) and source.groups is not None:
            group, k = np.nonzero(~np.isnan(source.counts))
            reported, predicted = (
                table[group, k] / source.sizes[group] for table in (source.counts, audit.sums(source, np.exp))
            )
            names = {"source": source.name, "group": source.groups.ids[group], "class": np.array(audit.classes)[k]}
            tables.append(pd.DataFrame(names | {"reported": reported, "predicted": predicted}))
    return _joined(tables, ["source", "group", "class", "reported", "predicted"])
