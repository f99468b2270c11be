"""Measure calibration: predicted probabilities against true classes, or against the observed evidence."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.kinds.counts import Counts
from dimly.supervision.roles import Forecastable

# A source's reliability curve uses at most this many of its rows.
_MAX_ROWS = 20_000


def reliability_curve(predicted: Array, happened: Array, n_bins: int = 10) -> Any:
    """Return a reliability curve: the mean predicted probability and observed frequency in equal-width bins."""
    frame = pd.DataFrame({"predicted": predicted, "observed": happened.astype(float)})
    bins = frame.groupby(np.minimum(predicted * n_bins, n_bins - 1).astype(int))
    return bins.mean().assign(count=bins.size()).reset_index(drop=True)


def evidence_calibration(audit: Audit) -> Any:
    """Return a reliability curve for each source, of how well its held-out answers were predicted.

    Only sources that give single answers have one. With a fine-tuned model there is one curve, for the checks that it
    was not trained on.
    """
    if audit.tuned_sample is not None:
        # A fine-tuned model was trained on all the other evidence, so none of that is held out.
        checks, is_unseen = audit.checks, np.isin(audit.checks.rows, audit.tuned_sample.checked)
        happened = np.eye(len(audit.classes))[checks.truth[is_unseen]]
        return reliability_curve(checks.predictions[is_unseen].ravel(), happened.ravel()).assign(source="checks")
    tables = []
    for source in (candidate for candidate in audit.evidence.of(Forecastable) if len(candidate)):
        sample = (
            source if source.rows is None else source.select(np.arange(0, len(source), 1 + len(source) // _MAX_ROWS))
        )
        if len((events := sample.report_probabilities(audit))[0]):
            tables.append(reliability_curve(*events).assign(source=source.name))
    return _concat_or_empty(tables, ["predicted", "observed", "count", "source"])


def _concat_or_empty(tables: list[Any], columns: list[str]) -> Any:
    """Concatenate the tables, or return an empty table with these columns if there are none."""
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=columns)


def group_shares(audit: Audit) -> Any:
    """Return each class share that was reported for a group, beside the share predicted out of fold."""
    tables = []
    for source in audit.evidence.observed:
        if isinstance(source, Counts) and source.groups is not None:
            group, k = np.nonzero(~np.isnan(source.counts))
            reported, predicted = (
                table[group, k] / source.sizes[group] for table in (source.counts, audit.statement_sums(source, np.exp))
            )
            names = {"source": source.name, "group": source.groups.ids[group], "class": np.array(audit.classes)[k]}
            tables.append(pd.DataFrame(names | {"reported": reported, "predicted": predicted}))
    return _concat_or_empty(tables, ["source", "group", "class", "reported", "predicted"])
