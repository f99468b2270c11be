"""Summarise a diagnosis as the plain values that a goal needs to measure its progress."""

from typing import NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.diagnosis.accuracy.acceptance import Acceptance
from dimly.diagnosis.audit import Audit
from dimly.estimation import Estimate, Sample


class AccuracySnapshot(NamedTuple):
    """A snapshot of the labels, their accuracy and the accepted rows, from which a goal measures its progress.

    Attributes
    ----------
    labels : Each row's class index, as it would be without the row's own check.
    accepted : Which rows are checked, or accepted at the `target` accuracy.
    within_reach : Which rows are accepted, or may be after more checks.
    focus, margin : The name of the focus class, and half the wider of its intervals for precision and recall.
    is_frozen : Whether the labels were frozen earlier.
    """

    classes: list[str]
    labels: Array
    sample: Sample
    accuracy: Estimate
    target: float
    accepted: Array
    within_reach: Array
    focus: str | None
    margin: float
    is_frozen: bool

    @classmethod
    def of(cls, audit: Audit, acceptance: Acceptance, accepted: Array, focus: int | None) -> "AccuracySnapshot":
        """Take the snapshot from a diagnosis's parts. The margin is 0.5 without a focus class or checks."""
        measured, names, margin = acceptance.measured, list(map(str, audit.classes)), 0.5
        if focus is not None and audit.n_random_checks:
            line = measured.by_class().iloc[focus]
            widths = [line[f"{name}_upper"] - line[f"{name}_lower"] for name in ("precision", "recall")]
            margin = float(np.nan_to_num(widths, nan=1).max() / 2)
        return cls(
            names,
            measured.label_indices,
            audit.sample,
            measured.accuracy(),
            acceptance.target,
            accepted,
            accepted | acceptance.informative_rows,
            None if focus is None else names[focus],
            margin,
            audit.state.fixed_labels is not None,
        )
