"""Which labels can go unchecked at a target accuracy, and where further checks would count."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.accuracy.measured import Measured
from dimly.estimation import ChecksNeeded, Threshold, mean, threshold
from dimly.fitting.state import USUAL_TARGET

SHOWN_TARGETS = (0.9, 0.95, 0.99)
# A model keeps its thresholds for these, and for the job's own target.
_KEPT_TARGETS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, *np.arange(90, 100) / 100, 0.995, 0.999)
_RISK, _FEW_UNREACHED = 0.05, 0.005
# The commonest class's share is only an estimate, so it counts from this far below the target.
_SHARE_MARGIN = 0.01


@dataclass(frozen=True)
class Acceptance:
    """Where the commonest class alone would meet the target, each class that is given must meet it by itself."""

    measured: Measured
    target: float

    @cached_property
    def is_by_class(self) -> bool:
        measured, sample = self.measured, self.measured.sample
        shares = [np.bincount(measured.given), np.bincount(measured.truth, sample.weights.rows[sample.answered])]
        return any(one.max(initial=0) > (self.target - _SHARE_MARGIN) * one.sum() for one in shares)

    @property
    def _vouched(self) -> Array | None:
        """The rows whose labels were accepted at this target, and then fixed."""
        settled = self.measured.settled
        return settled.accepted if settled is not None and settled.accuracy == self.target else None

    @cached_property
    def parts(self) -> list[tuple[Array, Threshold | ChecksNeeded]]:
        """The classes that share a threshold, and that threshold."""
        measured, every = self.measured, np.arange(len(self.measured.target.classes))
        if (vouched := self._vouched) is not None:
            found = mean(measured.right, measured.sample, among=vouched)
            return [(every, Threshold(np.nan, found.value, self.target, max(found.n, 1), np.inf))]
        groups = list(np.unique(measured.given)[:, None]) if self.is_by_class else [every]
        if measured.new_rows and _has_unknown_rows(measured):
            return [(every, ChecksNeeded())]
        arguments = measured.confidence, measured.right, measured.sample, self.target, _RISK / len(groups)
        return [
            (own, threshold(*arguments, among=np.isin(measured.given, own) & measured.is_familiar)) for own in groups
        ]

    @cached_property
    def cuts(self) -> Array:
        """For each class, the confidence from which a label is accepted. Above 1, none is."""
        cuts = np.full(len(self.measured.target.classes), 2.0)
        for own, found in self.parts:
            if isinstance(found, Threshold):
                cuts[own] = found.confidence
        return cuts

    @cached_property
    def open_rows(self) -> Array:
        """Those that nobody has been asked about; or all, in a sample that only stands for new rows."""
        sample, is_open = self.measured.sample, np.ones(self.measured.sample.n_rows, dtype=bool)
        is_open[sample.rows] = len(sample.checked) == sample.n_rows
        return is_open

    @cached_property
    def accepted(self) -> Array:
        """Which open rows are accepted. One that is unfamiliar, or had no chance to be checked, never is."""
        measured = self.measured
        is_sure = measured.confidence >= self.cuts[measured.given] if self._vouched is None else self._vouched
        return np.asarray(is_sure & measured.is_familiar & self.open_rows & ~measured.sample.is_unreached)

    @property
    def lacking(self) -> list[tuple[Array, ChecksNeeded]]:
        return [(own, found) for own, found in self.parts if isinstance(found, ChecksNeeded)]

    @property
    def deciding(self) -> list[Array]:
        """For each part, the rows whose checks could win or lower its threshold."""
        measured = self.measured
        return [
            np.isin(measured.given, own) & (measured.confidence >= found.hoped)
            for own, found in self.parts
            if np.isfinite(found.hoped)
        ]

    def line(self) -> tuple[Any, ...]:
        """With several thresholds, one confidence is given only where it is safe for every class."""
        found = [one for _, one in self.parts if isinstance(one, Threshold)]
        if not found:
            return self.target, np.nan, 0, 0.0, np.nan, np.nan, 0
        confidence, accuracy, lower, n = np.transpose(found)[:4]
        least = np.nan if self.lacking else confidence.max()
        rows, share = int(self.accepted.sum()), self.accepted.sum() / max(self.open_rows.sum(), 1)
        return self.target, least, rows, share, np.average(accuracy, weights=n), lower.min(), int(n.sum())


def _has_unknown_rows(measured: Measured) -> bool:
    """New rows may be like those that had no chance, and nothing would tell."""
    among = np.broadcast_to(measured.is_familiar, measured.sample.n_rows)
    return bool(np.sum(measured.sample.is_unreached & among) > _FEW_UNREACHED * among.sum())


def acceptance_table(measured: Measured, target: float = USUAL_TARGET) -> Any:
    """`lower` is what the accepted rows' accuracy is guaranteed to be, and `accuracy` what their `n` checks show."""
    lines = [Acceptance(measured, one).line() for one in sorted({*SHOWN_TARGETS, target}) if len(measured.truth)]
    return pd.DataFrame(lines, columns=["target", "min_confidence", "rows", "share", "accuracy", "lower", "n"])


def thresholds_of(measured: Measured, target: float) -> Array:
    """A line for each target, lowest first: the target, and each class's cut. They are for new rows."""
    measured = replace(measured, new_rows=True)
    return np.array([[one, *Acceptance(measured, one).cuts] for one in sorted({*_KEPT_TARGETS, target})])
