"""Track a job's goal: the progress towards it, when to stop checking, and the labels that were frozen for it."""

import time
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from math import floor
from typing import NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.checking.checks import Checks
from dimly.checking.events import PAGE, RANDOM, Frozen
from dimly.checking.rows import from_base64, to_base64
from dimly.diagnosis.accuracy.snapshot import AccuracySnapshot
from dimly.diagnosis.verdict.verdict import Verdict
from dimly.errors import short_repr
from dimly.estimation import CONFIRMING_CHECKS, Sample, is_contradicted
from dimly.estimation.certifying import Certification, certify_accuracy
from dimly.fitting.state import DEFAULT_TARGET_ACCURACY, FixedLabels
from dimly.jobs.inputs import Inputs

# Labels are frozen at once if _FEW_DRAWS should certify them. An attempt that needs over _TOO_MANY_DRAWS is given up.
_FEW_DRAWS, _TOO_MANY_DRAWS = 80, 600
# Frozen labels are replaced if the current ones would need this many times fewer draws to be certified.
_MUCH_SOONER = 2.5
# No goal is declared out of reach before this many checks.
_MIN_CHECKS_TO_GIVE_UP = 200
# A diagnosis is stale if it lacks more than this many of the record's answers.
_MAX_UNSEEN_ANSWERS = 10
# The advice that a `Progress` can give.
_REACHED = "Stop: the goal is reached."
_GO_ON = "Next: check more rows."
_OUT_OF_REACH = "Stop, and improve the sources or ask for less: checks alone would take very long."


class Progress(NamedTuple):
    """The progress towards a goal: a `sentence` on it, `advice` on the next step, and the fraction `done` (0 to 1)."""

    sentence: str
    advice: str
    done: float

    @property
    def is_reached(self) -> bool:
        """Whether the goal has been reached."""
        return self.advice == _REACHED

    def added_to(self, verdict: Verdict) -> Verdict:
        """Return the verdict with this progress as its goal sentence and its advice."""
        advice = "Next: use the labels. The goal is reached." if self.is_reached else self.advice
        return replace(verdict, goal=[self.sentence], advice=[advice])


class Goal(ABC):
    """Base class for a goal that tells the user when to stop checking rows. `value` is the target to reach.

    A goal is always evaluated on the current record, so undoing an answer also undoes any progress that it brought.
    """

    def __init__(self, inputs: Inputs, checks: Checks, value: float) -> None:
        self.inputs, self.checks, self.value = inputs, checks, value

    @abstractmethod
    def progress(self, snapshot: AccuracySnapshot) -> Progress:
        """Return the progress towards the goal, given the figures of the latest diagnosis."""

    def labels_to_freeze(self, snapshot: AccuracySnapshot) -> Frozen | None:
        """Return an event that freezes the current labels, or None if they should not be frozen now."""
        return None

    @property
    def fixed_labels(self) -> FixedLabels | None:
        """The frozen labels that reached the goal and are to be delivered, or None if there are none."""
        return None

    @property
    def is_certifying(self) -> bool:
        """Whether a certification is in progress, so that every row to check should be drawn uniformly."""
        return False

    @cached_property
    def _sample(self) -> Sample:
        """The sample of checked rows."""
        return self.inputs.sample(self.checks, self.inputs.source_evidence(self.checks.history))

    def _find_frozen_events(self, accuracy: float, is_accepted: bool) -> list[Frozen]:
        """Return the `Frozen` events for `accuracy` that belong to the current table and classes, oldest first.

        `is_accepted` selects the events with a mask of accepted rows, instead of those made for certifying.
        """
        history = self.checks.history
        wanted = self.checks.rows.frame.id, accuracy, is_accepted, set(self.inputs.classes(history))
        return [
            frozen
            for frozen in history.frozen
            if (frozen.frame, frozen.accuracy, bool(frozen.accepted), set(self.inputs.renamed(frozen.classes)))
            == wanted
        ]

    def _freeze(
        self, snapshot: AccuracySnapshot, accuracy: float, accepted: Array | None, error_rate: float = 0
    ) -> Frozen:
        """Pack the current labels, and any mask of accepted rows, into a `Frozen` event."""
        labels, mask = (
            to_base64(snapshot.labels.astype("<i2")),
            None if accepted is None else to_base64(np.packbits(accepted)),
        )
        return Frozen(self.checks.rows.frame.id, snapshot.classes, labels, accuracy, mask, error_rate, time.time())

    def _is_stale(self, snapshot: AccuracySnapshot) -> bool:
        """Return whether the diagnosis is stale, meaning that it lacks more than a few of the record's answers.

        A second attempt must be planned from figures that include the answers that ended the first.
        """
        return len(self._sample.rows) - len(snapshot.sample.rows) > _MAX_UNSEEN_ANSWERS

    def _is_wrong(self, frozen: Frozen) -> Array:
        """Return, for each row of the sample, whether its recorded answer differs from its frozen label."""
        (frozen_labels, classes, *_), labels, rows = (
            self._unpack(frozen),
            self.checks.labels,
            self._sample.rows.tolist(),
        )
        answers = zip(rows, self.inputs.renamed(labels.get(row, "") for row in rows), strict=True)
        return np.array([bool(answer) and answer != classes[frozen_labels[row]] for row, answer in answers], dtype=bool)

    def _unanswered_when_frozen(self, frozen: Frozen) -> Array:
        """Return a mask of the rows that had no answer when the labels were frozen."""
        is_open = np.ones(self._sample.n_rows, dtype=bool)
        is_open[self.inputs.source_evidence(self.checks.history).sample.rows] = False
        answered = np.array([self.checks.row_of[key] for key in self.checks.history.before(frozen).labels], dtype=int)
        is_open[answered[answered >= 0]] = False
        return is_open

    def _is_contradicted(self, frozen: Frozen, rows: Array, accuracy: float) -> bool:
        """Return whether the random checks among `rows` show the frozen labels to be less accurate than `accuracy`."""
        return is_contradicted(~self._is_wrong(frozen)[self._sample.answered], self._sample, rows, accuracy)

    def _unpack(self, frozen: Frozen) -> FixedLabels:
        """Unpack a `Frozen` event into its labels, its classes under their current names, and its accepted rows."""
        labels = from_base64(frozen.labels, "<i2").astype(int)
        bits = np.unpackbits(from_base64(frozen.accepted or "", "u1"), count=len(labels))
        accepted = (bits.astype(bool), frozen.accuracy) if frozen.accepted else ()
        return FixedLabels(labels, self.inputs.renamed(frozen.classes), *accepted)


class AccuracyToCertify(Goal):
    """The goal of certifying, at 95% confidence, that the accuracy of all labels is at least `value`.

    The labels are frozen first, and only rows that are drawn afterwards count towards the certification.
    """

    @cached_property
    def _frozen_events(self) -> list[Frozen]:
        """The `Frozen` events for this accuracy, or those for a higher accuracy if that has been certified."""
        higher = {
            frozen.accuracy
            for frozen in self.checks.history.frozen
            if frozen.accuracy > self.value and not frozen.accepted
        }
        goals = (AccuracyToCertify(self.inputs, self.checks, value) for value in sorted(higher)[:1])
        return next(
            (goal._frozen_events for goal in goals if goal.fixed_labels is not None),
            self._find_frozen_events(self.value, False),
        )

    @cached_property
    def _attempt(self) -> Certification | None:
        """The certification that is in progress or has passed, or None if there is none or it was given up."""
        if not self._frozen_events:
            return None
        frozen, checks, sample = self._frozen_events[-1], self.checks, self._sample
        history = checks.history
        # Only the page's uniform draws after the freeze count. Number them within their rounds; other rows get 0.
        places = {
            checks.row_of[key]: place
            for round_ in history.rounds.values()
            if (round_.asker, round_.why) == (PAGE, RANDOM)
            and history.index_of[round_.id] > history.index_of[frozen.id]
            for place, key in enumerate(round_.keys[: history.n_reached(round_)], start=1)
        }
        place = np.array([places.get(row, 0) for row in sample.rows.tolist()], dtype=int) * (sample.chance > 0)
        order = np.lexsort((place, sample.round))
        asked = self._is_wrong(frozen)[order], place[order] > 0, sample.answered[order]
        attempt = certify_accuracy(*asked, sample.n_rows, self.value, frozen.errors, len(self._frozen_events) - 1)
        # Rows that were answered before the freeze are right, so all the allowed errors may lie among the others.
        is_open = self._unanswered_when_frozen(frozen)
        if self._is_contradicted(frozen, is_open, 1 - (1 - self.value) / max(is_open.mean(), 1 - self.value)):
            return None
        is_worth_continuing = attempt.n_drawn < CONFIRMING_CHECKS or (
            attempt.is_promising and attempt.n_more_draws <= _TOO_MANY_DRAWS
        )
        return attempt if self._passes(attempt) or (is_worth_continuing and attempt.n_more_draws) else None

    def _passes(self, attempt: Certification | None) -> bool:
        """Return whether the attempt's lower confidence bound on the accuracy reaches the target."""
        return attempt is not None and attempt.lower >= self.value - 1e-9

    def _plan(self, snapshot: AccuracySnapshot) -> tuple[float, Certification]:
        """Return the expected error rate among the unchecked rows, and a forecast for certifying the current labels."""
        sample, (accuracy, _, _, n) = snapshot.sample, snapshot.accuracy
        rate = (1 - np.nan_to_num(accuracy)) * sample.n_rows / max(sample.n_rows - len(sample.rows), 1)
        error_rate, all_false = float((min(rate, 1) * n + 0.5) / (n + 1)), np.zeros(len(sample.rows), dtype=bool)
        return error_rate, certify_accuracy(
            all_false, all_false, sample.answered, sample.n_rows, self.value, error_rate
        )

    def labels_to_freeze(self, snapshot: AccuracySnapshot) -> Frozen | None:
        """Return an event that freezes the current labels if certifying them looks quick enough, or else None.

        An attempt in progress is replaced only if the current labels would be certified much sooner.
        """
        if self._passes(running := self._attempt) or (self._frozen_events and self._is_stale(snapshot)):
            return None
        error_rate, plan = self._plan(snapshot)
        if running is None:
            # Labels improve fast at first, so wait until certifying needs no more checks than have been made so far.
            is_due = plan.n_more_draws <= min(max(len(snapshot.sample.rows), _FEW_DRAWS), _TOO_MANY_DRAWS / 2)
        else:
            is_due = running.n_drawn >= CONFIRMING_CHECKS and _MUCH_SOONER * plan.n_more_draws < running.n_more_draws
        is_ready = snapshot.accuracy.n >= CONFIRMING_CHECKS and plan.is_promising and plan.n_more_draws > 0 and is_due
        return self._freeze(snapshot, self.value, None, error_rate) if is_ready or self._passes(plan) else None

    @property
    def fixed_labels(self) -> FixedLabels | None:
        """The frozen labels once they have been certified, and None until then."""
        return self._unpack(self._frozen_events[-1]) if self._passes(self._attempt) else None

    @property
    def is_certifying(self) -> bool:
        """Whether labels have been frozen and are still waiting for enough draws to certify them."""
        return self._attempt is not None and not self._passes(self._attempt)

    def progress(self, snapshot: AccuracySnapshot) -> Progress:
        """Return whether the labels are certified, are being certified, or are not yet good enough to try."""
        level, attempt = _percent(self.value), self._attempt
        if self._passes(attempt):
            return Progress(f"Certified: at least {level} of the labels are right, at 95% confidence.", _REACHED, 1)
        goal = f"Goal: to certify {level} of the labels as right."
        if attempt is not None:
            n_skipped = int(np.sum(~self._sample.answered))
            return Progress(
                f"{goal} Only fresh checks of the labels that were frozen for it count: {attempt.n_drawn:,} so far."
                + (f" Skipped rows ({n_skipped:,}) count as wrong, until they are answered." if n_skipped else ""),
                f"Next: check about {attempt.n_more_draws:,} more rows on the review page.",
                attempt.n_drawn / (attempt.n_drawn + attempt.n_more_draws),
            )
        if snapshot.accuracy.n < CONFIRMING_CHECKS:
            return Progress(f"{goal} There are too few random checks to measure them yet.", _GO_ON, 0)
        is_far = (
            snapshot.accuracy.n >= _MIN_CHECKS_TO_GIVE_UP and self._plan(snapshot)[1].n_more_draws > _TOO_MANY_DRAWS
        )
        return Progress(
            f"{goal} They do not yet look clearly better than that.", _OUT_OF_REACH if is_far else _GO_ON, 0
        )


class ShareToAccept(Goal):
    """The goal of having a share `value` of the rows either checked or accepted at the target accuracy.

    Once the usual acceptance threshold reaches that share, the labels are frozen, so that no later fit delivers less.
    Only a change in the checks can undo that.
    """

    @property
    def _target(self) -> float:
        """The accuracy that the accepted labels must have."""
        return float(self.inputs.job.diagnosis_options.get("accuracy", DEFAULT_TARGET_ACCURACY))

    @cached_property
    def fixed_labels(self) -> FixedLabels | None:
        """The frozen labels that reached the goal, or None.

        They stop counting if an answer that they relied on has changed, or if later checks contradict them.
        """
        history = self.checks.history
        for frozen in self._find_frozen_events(self._target, is_accepted=True)[-1:]:
            still_stands = history.before(frozen).labels.items() <= history.labels.items()
            if still_stands and _share((settled := self._unpack(frozen)).accepted) >= self.value:
                return (
                    None
                    if self._has_lapsed(frozen, settled.accepted & self._unanswered_when_frozen(frozen))
                    else settled
                )
        return None

    def _has_lapsed(self, frozen: Frozen, is_accepted: Array) -> bool:
        """Return whether later checks found too many errors, or too high an error rate, among the accepted rows."""
        n_wrong = np.sum(self._is_wrong(frozen) & is_accepted[self._sample.rows])
        return n_wrong > (1 - self._target) * is_accepted.sum() or self._is_contradicted(
            frozen, is_accepted, self._target
        )

    def _is_current(self, snapshot: AccuracySnapshot) -> bool:
        """Return whether the diagnosis used this goal's target accuracy, and frozen labels only if they still count."""
        return (snapshot.target, snapshot.is_frozen) == (self._target, self.fixed_labels is not None)

    def labels_to_freeze(self, snapshot: AccuracySnapshot) -> Frozen | None:
        """Return an event that freezes the labels and the accepted rows if they newly reach the goal, or else None."""
        is_met = self._is_current(snapshot) and _share(snapshot.accepted) >= self.value
        is_needed = self.fixed_labels is None and np.delete(snapshot.accepted, snapshot.sample.rows).any()
        if self._find_frozen_events(self._target, is_accepted=True) and self._is_stale(snapshot):
            return None
        if is_met and is_needed and np.isin(snapshot.sample.checked, self._sample.checked).all():
            return self._freeze(snapshot, self._target, snapshot.accepted)
        return None

    def progress(self, snapshot: AccuracySnapshot) -> Progress:
        """Return the share of the rows that are checked or accepted, and whether more checks can reach the goal."""
        is_current = self._is_current(snapshot)
        share = _share(snapshot.accepted if is_current else self.fixed_labels and self.fixed_labels.accepted)
        sentence = (
            f"Goal: {_percent(self.value)} of the rows checked, or accepted as {_percent(self._target)} right. "
            f"{floor(100 * share)}% are."
        )
        n_lacking = (self.value - snapshot.within_reach.mean()) * len(snapshot.accepted)
        is_far = snapshot.accuracy.n >= _MIN_CHECKS_TO_GIVE_UP and n_lacking > _TOO_MANY_DRAWS and is_current
        advice = _REACHED if share >= self.value else _OUT_OF_REACH if is_far else _GO_ON
        return Progress(sentence, advice, min(share / self.value, 1))


class ClassToMeasure(Goal):
    """The goal of measuring one class's precision and recall to within a margin of error `value`."""

    def progress(self, snapshot: AccuracySnapshot) -> Progress:
        """Return the current margin of error, and about how many more checks the goal needs.

        The forecast assumes that the margin shrinks with the square root of the number of checks.
        """
        focus, n = self.inputs.job.diagnosis_options["focus"], snapshot.accuracy.n
        margin = snapshot.margin if snapshot.focus == focus else 0.5
        sentence = (
            f"Goal: the precision and recall of {short_repr(focus)} to within {100 * self.value:g} points. "
            f"They are known to within {-floor(-100 * margin + 1e-9)} points."
        )
        if margin <= self.value and n >= CONFIRMING_CHECKS:
            return Progress(sentence, _REACHED, 1)
        done, n_open = min((self.value / margin) ** 2, 0.99), snapshot.sample.n_rows - len(snapshot.sample.rows)
        n_more = min(max(round(n / done - n, -1), 10), n_open)
        advice = _GO_ON if n < CONFIRMING_CHECKS or margin >= 0.5 else f"Next: check about {n_more:,.0f} more rows."
        return Progress(sentence, advice, done)


def goal_of(inputs: Inputs, checks: Checks) -> Goal | None:
    """Return the goal that the job's `[goal]` table sets, or None if it sets none."""
    kinds: dict[str, type[Goal]] = {"certify": AccuracyToCertify, "accept": ShareToAccept, "within": ClassToMeasure}
    return next((kinds[key](inputs, checks, value) for key, value in inputs.job.goal.chosen_goals.items()), None)


def _share(rows: Array | None) -> float:
    """Return the share of True in a mask, or 0 for None."""
    return 0.0 if rows is None else float(rows.mean())


def _percent(share: float) -> str:
    """Format a share as a percentage."""
    return f"{100 * share:g}%"
