"""A job's goal: how far it is, when to stop, and the labels that were frozen for it."""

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
from dimly.checking.rows import packed, unpacked
from dimly.diagnosis.accuracy.standing import Standing
from dimly.diagnosis.verdict.verdict import Verdict
from dimly.errors import shown
from dimly.estimation import CONFIRMING_CHECKS, Sample, is_contradicted
from dimly.estimation.certifying import Certification, certification
from dimly.fitting.state import USUAL_TARGET, Settled
from dimly.jobs.inputs import Inputs

# Labels that so few draws should certify are frozen at once, and those that would take the second number are given up.
_FEW_DRAWS, _TOO_MANY_DRAWS = 80, 600
# Frozen labels give way to newer ones that would be certified so many times sooner.
_MUCH_SOONER = 2.5
# Before so many checks, no goal is called out of reach.
_PATIENCE = 200
_FEW_ANSWERS = 10
_REACHED = "Stop: the goal is reached."
_GO_ON = "Next: check more rows."
_OUT_OF_REACH = "Stop, and improve the sources or ask for less: checks alone would take very long."


class Progress(NamedTuple):
    """`done` runs from 0 to 1."""

    sentence: str
    advice: str
    done: float

    @property
    def is_reached(self) -> bool:
        return self.advice == _REACHED

    def told_in(self, verdict: Verdict) -> Verdict:
        advice = "Next: use the labels. The goal is reached." if self.is_reached else self.advice
        return replace(verdict, goal=[self.sentence], advice=[advice])


class Goal(ABC):
    """It is judged from the record as it stands, so taking an answer back takes back what that answer had shown."""

    def __init__(self, inputs: Inputs, checks: Checks, value: float) -> None:
        self.inputs, self.checks, self.value = inputs, checks, value

    @abstractmethod
    def progress(self, standing: Standing) -> Progress: ...

    def to_freeze(self, standing: Standing) -> Frozen | None:
        return None

    @property
    def settled(self) -> Settled | None:
        """The labels to deliver, once the goal has been reached with them."""
        return None

    @property
    def is_certifying(self) -> bool:
        """Whether every question should be a uniform draw."""
        return False

    @cached_property
    def _sample(self) -> Sample:
        return self.inputs.sample(self.checks, self.inputs.own_evidence(self.checks.history))

    def _attempts(self, accuracy: float, is_accepted: bool) -> list[Frozen]:
        """Those for this very table and these classes."""
        history = self.checks.history
        wanted = self.checks.rows.frame.id, accuracy, is_accepted, set(self.inputs.classes(history))
        return [
            one
            for one in history.frozen
            if (one.frame, one.accuracy, bool(one.accepted), set(self.inputs.renamed(one.classes))) == wanted
        ]

    def _frozen(self, standing: Standing, accuracy: float, accepted: Array | None, errors: float = 0) -> Frozen:
        labels, mask = (
            packed(standing.labels.astype("<i2")),
            None if accepted is None else packed(np.packbits(accepted)),
        )
        return Frozen(self.checks.rows.frame.id, standing.classes, labels, accuracy, mask, errors, time.time())

    def _is_behind(self, standing: Standing) -> bool:
        """The figures that speak for a second attempt must know the answers that ended the first."""
        return len(self._sample.rows) - len(standing.sample.rows) > _FEW_ANSWERS

    def _is_wrong(self, frozen: Frozen) -> Array:
        """Return whether each of the sample's rows has an answer here that differs from its frozen label."""
        (given, classes, *_), labels, rows = self._thawed(frozen), self.checks.labels, self._sample.rows.tolist()
        answers = zip(rows, self.inputs.renamed(labels.get(row, "") for row in rows), strict=True)
        return np.array([bool(answer) and answer != classes[given[row]] for row, answer in answers], dtype=bool)

    def _open_when_frozen(self, frozen: Frozen) -> Array:
        """Return which rows had no answer yet."""
        is_open = np.ones(self._sample.n_rows, dtype=bool)
        is_open[self.inputs.own_evidence(self.checks.history).sample.rows] = False
        answered = np.array([self.checks.row_of[key] for key in self.checks.history.before(frozen).labels], dtype=int)
        is_open[answered[answered >= 0]] = False
        return is_open

    def _is_contradicted(self, frozen: Frozen, rows: Array, accuracy: float) -> bool:
        """Return whether the draws among these rows show their frozen labels to be less accurate."""
        return is_contradicted(~self._is_wrong(frozen)[self._sample.answered], self._sample, rows, accuracy)

    def _thawed(self, frozen: Frozen) -> Settled:
        labels = unpacked(frozen.labels, "<i2").astype(int)
        bits = np.unpackbits(unpacked(frozen.accepted or "", "u1"), count=len(labels))
        accepted = (bits.astype(bool), frozen.accuracy) if frozen.accepted else ()
        return Settled(labels, self.inputs.renamed(frozen.classes), *accepted)


class AccuracyToCertify(Goal):
    """The labels are frozen first, and only rows that are drawn after that can certify them."""

    @cached_property
    def _earlier(self) -> list[Frozen]:
        """The attempts at this accuracy; or those that have certified a higher one."""
        higher = {one.accuracy for one in self.checks.history.frozen if one.accuracy > self.value and not one.accepted}
        goals = (AccuracyToCertify(self.inputs, self.checks, value) for value in sorted(higher)[:1])
        return next((one._earlier for one in goals if one.settled is not None), self._attempts(self.value, False))

    @cached_property
    def _attempt(self) -> Certification | None:
        """The one that is running, or that has passed."""
        if not self._earlier:
            return None
        frozen, checks, sample = self._earlier[-1], self.checks, self._sample
        history = checks.history
        places = {
            checks.row_of[key]: place
            for one in history.rounds.values()
            if (one.asker, one.why) == (PAGE, RANDOM) and history.place_of[one.id] > history.place_of[frozen.id]
            for place, key in enumerate(one.keys[: history.n_reached(one)], start=1)
        }
        place = np.array([places.get(row, 0) for row in sample.rows.tolist()], dtype=int) * (sample.chance > 0)
        order = np.lexsort((place, sample.round))
        asked = self._is_wrong(frozen)[order], place[order] > 0, sample.answered[order]
        found = certification(*asked, sample.n_rows, self.value, frozen.errors, len(self._earlier) - 1)
        is_open = self._open_when_frozen(frozen)
        if self._is_contradicted(frozen, is_open, 1 - (1 - self.value) / max(is_open.mean(), 1 - self.value)):
            return None
        is_alive = found.n_drawn < CONFIRMING_CHECKS or (found.is_promising and found.more <= _TOO_MANY_DRAWS)
        return found if self._passes(found) or (is_alive and found.more) else None

    def _passes(self, found: Certification | None) -> bool:
        return found is not None and found.lower >= self.value - 1e-9

    def _plan(self, standing: Standing) -> tuple[float, Certification]:
        """The share of the unasked rows that looks wrong, and what a certification would take."""
        sample, (accuracy, _, _, n) = standing.sample, standing.accuracy
        rate = (1 - np.nan_to_num(accuracy)) * sample.n_rows / max(sample.n_rows - len(sample.rows), 1)
        errors, none = float((min(rate, 1) * n + 0.5) / (n + 1)), np.zeros(len(sample.rows), dtype=bool)
        return errors, certification(none, none, sample.answered, sample.n_rows, self.value, errors)

    def to_freeze(self, standing: Standing) -> Frozen | None:
        if self._passes(running := self._attempt) or (self._earlier and self._is_behind(standing)):
            return None
        errors, plan = self._plan(standing)
        if running is None:
            # Labels improve fast at first, so certifying may take only about as long as learning has.
            is_due = plan.more <= min(max(len(standing.sample.rows), _FEW_DRAWS), _TOO_MANY_DRAWS / 2)
        else:
            is_due = running.n_drawn >= CONFIRMING_CHECKS and _MUCH_SOONER * plan.more < running.more
        is_ready = standing.accuracy.n >= CONFIRMING_CHECKS and plan.is_promising and plan.more > 0 and is_due
        return self._frozen(standing, self.value, None, errors) if is_ready or self._passes(plan) else None

    @property
    def settled(self) -> Settled | None:
        return self._thawed(self._earlier[-1]) if self._passes(self._attempt) else None

    @property
    def is_certifying(self) -> bool:
        return self._attempt is not None and not self._passes(self._attempt)

    def progress(self, standing: Standing) -> Progress:
        level, found = _percent(self.value), self._attempt
        if self._passes(found):
            return Progress(f"Certified: at least {level} of the labels are right, at 95% confidence.", _REACHED, 1)
        goal = f"Goal: to certify {level} of the labels as right."
        if found is not None:
            skips = int(np.sum(~self._sample.answered))
            return Progress(
                f"{goal} Only fresh checks of the labels that were frozen for it count: {found.n_drawn:,} so far."
                + (f" Skipped rows ({skips:,}) count as wrong, until they are answered." if skips else ""),
                f"Next: check about {found.more:,} more rows on the review page.",
                found.n_drawn / (found.n_drawn + found.more),
            )
        if standing.accuracy.n < CONFIRMING_CHECKS:
            return Progress(f"{goal} First they must be measured.", _GO_ON, 0)
        is_far = standing.accuracy.n >= _PATIENCE and self._plan(standing)[1].more > _TOO_MANY_DRAWS
        return Progress(
            f"{goal} They do not yet look clearly better than that.", _OUT_OF_REACH if is_far else _GO_ON, 0
        )


class ShareToAccept(Goal):
    """What the usual acceptance has shown is frozen, so that no later fit delivers less. Only checks can end that."""

    @property
    def _target(self) -> float:
        return float(self.inputs.job.aims.get("accuracy", USUAL_TARGET))

    @cached_property
    def settled(self) -> Settled | None:
        history = self.checks.history
        for frozen in self._attempts(self._target, is_accepted=True)[-1:]:
            still_stands = history.before(frozen).labels.items() <= history.labels.items()
            if still_stands and _share((settled := self._thawed(frozen)).accepted) >= self.value:
                return None if self._has_lapsed(frozen, settled.accepted & self._open_when_frozen(frozen)) else settled
        return None

    def _has_lapsed(self, frozen: Frozen, vouched: Array) -> bool:
        """Return whether later checks have found too many errors among the vouched rows, or too high a rate."""
        n_wrong = np.sum(self._is_wrong(frozen) & vouched[self._sample.rows])
        return n_wrong > (1 - self._target) * vouched.sum() or self._is_contradicted(frozen, vouched, self._target)

    def _is_current(self, standing: Standing) -> bool:
        return (standing.target, standing.is_held) == (self._target, self.settled is not None)

    def to_freeze(self, standing: Standing) -> Frozen | None:
        is_met = self._is_current(standing) and _share(standing.accepted) >= self.value
        is_needed = self.settled is None and np.delete(standing.accepted, standing.sample.rows).any()
        if self._attempts(self._target, is_accepted=True) and self._is_behind(standing):
            return None
        if is_met and is_needed and np.isin(standing.sample.checked, self._sample.checked).all():
            return self._frozen(standing, self._target, standing.accepted)
        return None

    def progress(self, standing: Standing) -> Progress:
        is_current = self._is_current(standing)
        share = _share(standing.accepted if is_current else self.settled and self.settled.accepted)
        sentence = (
            f"Goal: {_percent(self.value)} of the rows checked, or accepted as {_percent(self._target)} right. "
            f"{floor(100 * share)}% are."
        )
        n_lacking = (self.value - standing.within_reach.mean()) * len(standing.accepted)
        is_far = standing.accuracy.n >= _PATIENCE and n_lacking > _TOO_MANY_DRAWS and is_current
        advice = _REACHED if share >= self.value else _OUT_OF_REACH if is_far else _GO_ON
        return Progress(sentence, advice, min(share / self.value, 1))


class ClassToMeasure(Goal):
    def progress(self, standing: Standing) -> Progress:
        focus, n = self.inputs.job.aims["focus"], standing.accuracy.n
        margin = standing.margin if standing.focus == focus else 0.5
        sentence = (
            f"Goal: the precision and recall of {shown(focus)} to within {100 * self.value:g} points. "
            f"They are known to within {-floor(-100 * margin + 1e-9)} points."
        )
        if margin <= self.value and n >= CONFIRMING_CHECKS:
            return Progress(sentence, _REACHED, 1)
        done, n_open = min((self.value / margin) ** 2, 0.99), standing.sample.n_rows - len(standing.sample.rows)
        more = min(max(round(n / done - n, -1), 10), n_open)
        advice = _GO_ON if n < CONFIRMING_CHECKS or margin >= 0.5 else f"Next: check about {more:,.0f} more rows."
        return Progress(sentence, advice, done)


def goal_of(inputs: Inputs, checks: Checks) -> Goal | None:
    kinds: dict[str, type[Goal]] = {"certify": AccuracyToCertify, "accept": ShareToAccept, "within": ClassToMeasure}
    return next((kinds[key](inputs, checks, value) for key, value in inputs.job.goal.wanted.items()), None)


def _share(rows: Array | None) -> float:
    return 0.0 if rows is None else float(rows.mean())


def _percent(share: float) -> str:
    return f"{100 * share:g}%"
