"""Find the confidence thresholds above which unchecked labels are guaranteed to reach a target accuracy."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.accuracy.measured import HeldOutPredictions
from dimly.estimation import RISK, ChecksNeeded, Threshold, find_threshold, is_contradicted, mean
from dimly.fitting.state import DEFAULT_TARGET_ACCURACY

# The target accuracies that every acceptance table shows.
SHOWN_TARGETS = (0.9, 0.95, 0.99)
# A saved model stores thresholds for these target accuracies, and for the job's target.
_STORED_TARGETS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, *np.arange(90, 100) / 100, 0.995, 0.999)
# New rows get no guarantee while more than this share of the table could not be drawn for checking.
_MAX_UNREACHED_SHARE = 0.005
# The largest class's share is only an estimate, so it counts as meeting the target from this far below it.
_SHARE_MARGIN = 0.01


# Each entry has the indices of the classes that share a threshold, and that threshold or the checks that it needs.
ThresholdGroups = list[tuple[Array, Threshold | ChecksNeeded]]


@dataclass(frozen=True)
class Acceptance:
    """The confidence thresholds for one target accuracy, and the unchecked rows that they accept.

    All classes normally share one threshold. If always giving the largest class would meet the target, each class gets
    its own threshold, and must meet the target by itself. A cohort is the rows that the same rounds could draw, such as
    a batch that was added later.
    """

    measured: HeldOutPredictions
    target: float

    @cached_property
    def is_by_class(self) -> bool:
        """Whether each class needs its own threshold, because the largest class alone would meet the target."""
        measured, sample = self.measured, self.measured.sample
        class_counts = [
            np.bincount(measured.label_indices),
            np.bincount(measured.truth, sample.weights.rows[sample.answered]),
        ]
        return any(counts.max(initial=0) > (self.target - _SHARE_MARGIN) * counts.sum() for counts in class_counts)

    @property
    def _frozen_accepted(self) -> Array | None:
        """A mask of the rows that were accepted at this target and then frozen, or None if there are none."""
        settled = self.measured.settled
        return settled.accepted if settled is not None and settled.accuracy == self.target else None

    @property
    def _is_for_new_rows(self) -> bool:
        """Whether the guarantee is about new rows, as it must be if every row of the table is checked."""
        return self.measured.new_rows or len(self.measured.sample.checked) == self.measured.sample.n_rows

    @cached_property
    def contradicting_rows(self) -> Array:
        """A mask of the rows in later cohorts whose checks contradict the accuracy guarantee.

        The thresholds under test come from all cohorts but the newest.
        """
        measured, sample = self.measured, self.measured.sample
        cohorts = np.unique(sample.cohort[sample.rows[sample.is_random_check & self._familiar[sample.rows]]])
        if len(cohorts) < 2 or self._frozen_accepted is not None:
            return np.zeros(sample.n_rows, dtype=bool)
        cuts = self._thresholds_by_class(self._find_thresholds(self._familiar & (sample.cohort < cohorts[-1])))
        is_confident = self._familiar & (measured.confidence >= cuts[measured.label_indices])
        accepted_by_cohort = {cohort: is_confident & (sample.cohort == cohort) for cohort in cohorts[1:]}
        contradicting_cohorts = [
            cohort
            for cohort, rows in accepted_by_cohort.items()
            if is_contradicted(measured.right, sample, rows, self.target)
        ]
        return np.isin(sample.cohort, contradicting_cohorts)

    @property
    def _familiar(self) -> Array:
        """For each row, whether it is like the training rows."""
        return np.broadcast_to(self.measured.is_familiar, self.measured.sample.n_rows)

    @cached_property
    def population(self) -> Array:
        """A mask of the rows that the guarantee is about: familiar rows whose cohort does not contradict it.

        The guarantee for new rows instead starts again from the last cohort that contradicts it.
        """
        cohort = self.measured.sample.cohort
        if self._is_for_new_rows:
            return np.asarray(self._familiar & (cohort >= cohort[self.contradicting_rows].max(initial=0)))
        return np.asarray(self._familiar & ~self.contradicting_rows)

    @cached_property
    def threshold_groups(self) -> ThresholdGroups:
        """Each group of classes that shares a threshold, with its `Threshold` or the `ChecksNeeded` to get one."""
        measured, all_classes = self.measured, np.arange(len(self.measured.target.classes))
        if (frozen_rows := self._frozen_accepted) is not None:
            accuracy = mean(measured.right, measured.sample, among=frozen_rows)
            return [(all_classes, Threshold(np.nan, accuracy.value, max(accuracy.n, 1), np.inf))]
        # New rows may resemble the rows that could not be drawn, whose accuracy no check measures.
        if measured.new_rows:
            n_unreached = np.sum(measured.sample.unrestricted.is_unreached[self.population])
            if n_unreached > _MAX_UNREACHED_SHARE * np.sum(self.population):
                return [(all_classes, ChecksNeeded())]
        return self._find_thresholds(self.population)

    def _find_thresholds(self, rows: Array) -> ThresholdGroups:
        """Find each group of classes' threshold on the mask `rows`, with the risk split equally among the groups."""
        measured, all_classes = self.measured, np.arange(len(self.measured.target.classes))
        groups = list(np.unique(measured.label_indices)[:, None]) if self.is_by_class else [all_classes]
        arguments = measured.confidence, measured.right, measured.sample, self.target, RISK / len(groups)
        return [
            (
                classes,
                find_threshold(*arguments, np.isin(measured.label_indices, classes) & rows, self._is_for_new_rows),
            )
            for classes in groups
        ]

    @cached_property
    def class_thresholds(self) -> Array:
        """For each class, the lowest confidence at which a label is accepted. Above 1, no label is accepted."""
        return self._thresholds_by_class(self.threshold_groups)

    def _thresholds_by_class(self, groups: ThresholdGroups) -> Array:
        """Return each class's confidence threshold, or 2, which accepts no row, for a class that has none."""
        cuts = np.full(len(self.measured.target.classes), 2.0)
        for classes, result in groups:
            if isinstance(result, Threshold):
                cuts[classes] = result.confidence
        return cuts

    @property
    def has_lapsed(self) -> bool:
        """Whether newer checks contradict the guarantee, and are too few or too often wrong to give a new one."""
        return bool(self.contradicting_rows.any() and (self.class_thresholds > 1).all())

    @cached_property
    def open_rows(self) -> Array:
        """A mask of the rows that nobody has been asked to check.

        If every row is checked, the table only stands for new rows, and all its rows count as open.
        """
        sample, is_open = self.measured.sample, np.ones(self.measured.sample.n_rows, dtype=bool)
        is_open[sample.rows] = len(sample.checked) == sample.n_rows
        return is_open

    @cached_property
    def accepted(self) -> Array:
        """A mask of the unchecked rows whose labels are accepted.

        A row that is out of distribution, or that could not be drawn for checking, is never accepted.
        """
        measured = self.measured
        is_confident = (
            measured.confidence >= self.class_thresholds[measured.label_indices]
            if self._frozen_accepted is None
            else self._frozen_accepted
        )
        return np.asarray(is_confident & self.population & self.open_rows & ~measured.sample.unrestricted.is_unreached)

    @property
    def classes_without_threshold(self) -> list[tuple[Array, ChecksNeeded]]:
        """The groups of classes that have no threshold yet, each with the checks that it needs."""
        return [(classes, result) for classes, result in self.threshold_groups if isinstance(result, ChecksNeeded)]

    @property
    def informative_rows(self) -> Array:
        """A mask of the rows whose checks could establish a threshold, or lower one."""
        reachable_thresholds = np.full(len(self.measured.target.classes), np.inf)
        for classes, result in self.threshold_groups:
            reachable_thresholds[classes] = result.reachable_confidence
        return np.asarray(self.measured.confidence >= reachable_thresholds[self.measured.label_indices])

    def table_line(self) -> tuple[Any, ...]:
        """Return this target's line of `acceptance_table`.

        With a threshold for each class, `min_confidence` is the highest of them, or NaN if some class has none.
        """
        thresholds = [result for _, result in self.threshold_groups if isinstance(result, Threshold)]
        if not thresholds:
            return self.target, np.nan, 0, 0.0, np.nan, np.nan, 0
        confidence, accuracy, n = np.transpose(thresholds)[:3]
        min_confidence = np.nan if self.classes_without_threshold else confidence.max()
        n_accepted, share = int(self.accepted.sum()), self.accepted.sum() / max(self.open_rows.sum(), 1)
        return (
            self.target,
            min_confidence,
            n_accepted,
            share,
            np.average(accuracy, weights=n),
            self.target,
            int(n.sum()),
        )


def acceptance_table(measured: HeldOutPredictions, target: float = DEFAULT_TARGET_ACCURACY) -> Any:
    """Return the confidence threshold and the number of accepted rows, for `target` and the usual targets.

    `lower` is the guaranteed accuracy of the accepted rows, and `accuracy` is what the `n` checks above the threshold
    show. The table is empty without checks.
    """
    lines = [
        Acceptance(measured, level).table_line() for level in sorted({*SHOWN_TARGETS, target}) if len(measured.truth)
    ]
    return pd.DataFrame(lines, columns=["target", "min_confidence", "rows", "share", "accuracy", "lower", "n"])


def thresholds_for_new_rows(measured: HeldOutPredictions, target: float) -> Array:
    """Return the thresholds that a saved model uses to accept its predictions on new rows.

    The array has a line for each target accuracy, lowest first: the target, and then each class's threshold.
    """
    measured = replace(measured, new_rows=True)
    return np.array(
        [[level, *Acceptance(measured, level).class_thresholds] for level in sorted({*_STORED_TARGETS, target})]
    )
