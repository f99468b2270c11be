"""Which labels can go unchecked at a target accuracy, and where further checks would count."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.accuracy.measured import Measured
from dimly.estimation import RISK, ChecksNeeded, Threshold, is_contradicted, mean, threshold
from dimly.fitting.state import USUAL_TARGET

SHOWN_TARGETS = (0.9, 0.95, 0.99)
# A model keeps its thresholds for these, and for the job's own target.
_KEPT_TARGETS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, *np.arange(90, 100) / 100, 0.995, 0.999)
# New rows get no guarantee while more than this share of the table had no chance to be checked.
_FEW_UNREACHED = 0.005
# The commonest class's share is only an estimate, so it counts from this far below the target.
_SHARE_MARGIN = 0.01


# The classes that share a threshold, and that threshold.
Parts = list[tuple[Array, Threshold | ChecksNeeded]]


@dataclass(frozen=True)
class Acceptance:
    """The thresholds for one target accuracy, and the rows that they accept.

    Where the commonest class alone would meet the target, each class that is given must meet it by itself.
    """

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

    @property
    def _is_for_new_rows(self) -> bool:
        """A table that is checked throughout can only stand for new rows."""
        return self.measured.new_rows or len(self.measured.sample.checked) == self.measured.sample.n_rows

    @cached_property
    def contradicting(self) -> Array:
        """Which rows came in a later cohort, whose checks contradict the guarantee from the rows before the newest."""
        measured, sample = self.measured, self.measured.sample
        cohorts = np.unique(sample.cohort[sample.rows[sample.measures & self._familiar[sample.rows]]])
        if len(cohorts) < 2 or self._vouched is not None:
            return np.zeros(sample.n_rows, dtype=bool)
        cuts = self._cuts_of(self._parts_among(self._familiar & (sample.cohort < cohorts[-1])))
        is_sure = self._familiar & (measured.confidence >= cuts[measured.given])
        claims = {cohort: is_sure & (sample.cohort == cohort) for cohort in cohorts[1:]}
        ended = [
            cohort for cohort, rows in claims.items() if is_contradicted(measured.right, sample, rows, self.target)
        ]
        return np.isin(sample.cohort, ended)

    @property
    def _familiar(self) -> Array:
        return np.broadcast_to(self.measured.is_familiar, self.measured.sample.n_rows)

    @cached_property
    def population(self) -> Array:
        """The rows that the guarantee is about. That for new rows starts afresh with a cohort that contradicts it."""
        cohort = self.measured.sample.cohort
        if self._is_for_new_rows:
            return np.asarray(self._familiar & (cohort >= cohort[self.contradicting].max(initial=0)))
        return np.asarray(self._familiar & ~self.contradicting)

    @cached_property
    def parts(self) -> Parts:
        measured, every = self.measured, np.arange(len(self.measured.target.classes))
        if (vouched := self._vouched) is not None:
            found = mean(measured.right, measured.sample, among=vouched)
            return [(every, Threshold(np.nan, found.value, max(found.n, 1), np.inf))]
        # New rows may be like those that had no chance, and nothing would tell.
        if measured.new_rows and np.sum(
            measured.sample.unrestricted.is_unreached[self.population]
        ) > _FEW_UNREACHED * np.sum(self.population):
            return [(every, ChecksNeeded())]
        return self._parts_among(self.population)

    def _parts_among(self, rows: Array) -> Parts:
        measured, every = self.measured, np.arange(len(self.measured.target.classes))
        groups = list(np.unique(measured.given)[:, None]) if self.is_by_class else [every]
        arguments = measured.confidence, measured.right, measured.sample, self.target, RISK / len(groups)
        return [
            (classes, threshold(*arguments, np.isin(measured.given, classes) & rows, self._is_for_new_rows))
            for classes in groups
        ]

    @cached_property
    def cuts(self) -> Array:
        """For each class, the confidence from which a label is accepted. Above 1, none is."""
        return self._cuts_of(self.parts)

    def _cuts_of(self, parts: Parts) -> Array:
        cuts = np.full(len(self.measured.target.classes), 2.0)
        for classes, found in parts:
            if isinstance(found, Threshold):
                cuts[classes] = found.confidence
        return cuts

    @property
    def has_lapsed(self) -> bool:
        """Whether newer checks have ended a guarantee, and are too few or too poor for a new one."""
        return bool(self.contradicting.any() and (self.cuts > 1).all())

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
        return np.asarray(is_sure & self.population & self.open_rows & ~measured.sample.unrestricted.is_unreached)

    @property
    def lacking(self) -> list[tuple[Array, ChecksNeeded]]:
        return [(own, found) for own, found in self.parts if isinstance(found, ChecksNeeded)]

    @property
    def deciding(self) -> Array:
        """Which rows' checks could win or lower a threshold."""
        hoped = np.full(len(self.measured.target.classes), np.inf)
        for classes, found in self.parts:
            hoped[classes] = found.hoped
        return np.asarray(self.measured.confidence >= hoped[self.measured.given])

    def line(self) -> tuple[Any, ...]:
        """Return the table's line. Of several thresholds, it gives one only if that is safe for every class."""
        found = [one for _, one in self.parts if isinstance(one, Threshold)]
        if not found:
            return self.target, np.nan, 0, 0.0, np.nan, np.nan, 0
        confidence, accuracy, n = np.transpose(found)[:3]
        least = np.nan if self.lacking else confidence.max()
        rows, share = int(self.accepted.sum()), self.accepted.sum() / max(self.open_rows.sum(), 1)
        return self.target, least, rows, share, np.average(accuracy, weights=n), self.target, int(n.sum())


def acceptance_table(measured: Measured, target: float = USUAL_TARGET) -> Any:
    """`lower` is what the accepted rows' accuracy is guaranteed to be, and `accuracy` what their `n` checks show."""
    lines = [Acceptance(measured, one).line() for one in sorted({*SHOWN_TARGETS, target}) if len(measured.truth)]
    return pd.DataFrame(lines, columns=["target", "min_confidence", "rows", "share", "accuracy", "lower", "n"])


def thresholds_of(measured: Measured, target: float) -> Array:
    """A line for each target, lowest first: the target, and each class's cut. They are for new rows."""
    measured = replace(measured, new_rows=True)
    return np.array([[one, *Acceptance(measured, one).cuts] for one in sorted({*_KEPT_TARGETS, target})])
