"""`Standing`: what a goal needs to know of a diagnosis, as plain values."""

from typing import NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.diagnosis.accuracy.acceptance import Acceptance
from dimly.diagnosis.audit import Audit
from dimly.estimation import Estimate, Sample


class Standing(NamedTuple):
    """`labels` are each row's class by its number, as it would be without the row's own check.

    `accepted` rows are checked, or vouched for at `target`; `within_reach` ones may be after more checks. `margin` is
    half the wider of the intervals for the `focus`. Labels that are `is_held` were fixed earlier.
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
    is_held: bool

    @classmethod
    def of(cls, audit: Audit, accepting: Acceptance, accepted: Array, focus: int | None) -> "Standing":
        measured, names, margin = accepting.measured, list(map(str, audit.classes)), 0.5
        if focus is not None and audit.n_measuring:
            one = measured.by_class().iloc[focus]
            widths = [one[f"{name}_upper"] - one[f"{name}_lower"] for name in ("precision", "recall")]
            margin = float(np.nan_to_num(widths, nan=1).max() / 2)
        return cls(
            names,
            measured.given,
            audit.sample,
            measured.accuracy(),
            accepting.target,
            accepted,
            accepted | accepting.deciding,
            None if focus is None else names[focus],
            margin,
            audit.state.settled is not None,
        )
