"""Which row each reviewer is asked next."""

import time
from typing import Any, NamedTuple

import numpy as np

from dimly.checking.checks import Checks
from dimly.checking.drawing import Design, design_for, drawn_share, is_turn_to_draw, uniform_design
from dimly.checking.events import PAGE, Round, digest_of
from dimly.checking.reviewers import workloads
from dimly.jobs.sheet import own_cells, what_was_said
from dimly.review.session import ReviewSession

DRAWN, PICKED, SECOND = "drawn", "picked", "second"
# Rows are drawn so many at a time. One question in so many is a row that another reviewer has answered.
_ROUND, _SECOND_EVERY = 10, 10
# Seconds for which a row is kept for the tab that shows it: at most, and after the tab has fallen silent.
_HOLD, _SILENCE = 300, 10


class _Shown(NamedTuple):
    row: int
    reviewer: str
    since: float
    last_heard: float


class Questions:
    def __init__(self, session: ReviewSession) -> None:
        self.session, self._shown = session, dict[str, _Shown]()

    def in_other_tabs(self, tab: str) -> list[_Shown]:
        """Return the rows that are kept for other tabs. Asking shows that this tab is still open."""
        with self.session.lock:
            now = time.monotonic()
            if tab in self._shown:
                self._shown[tab] = self._shown[tab]._replace(last_heard=now)
            others = (shown for other, shown in self._shown.items() if other != tab)
            return [shown for shown in others if now - shown.since < _HOLD and now - shown.last_heard < _SILENCE]

    def leave(self, tab: str) -> None:
        """Free the row of a tab that was closed."""
        with self.session.lock:
            self._shown.pop(tab, None)

    def next(self, tab: str, reviewer: str) -> dict[str, Any] | None:
        """A row that another tab shows is left to that one, for a while."""
        with self.session.lock:
            checks, held = self.session.checks(), {one.row for one in self.in_other_tabs(tab)}
            row, kind = _for_a_second_opinion(checks, reviewer, held), SECOND
            if row is None:
                row, kind = self._open_row(checks, held)
            if row is None:
                return None
            self._shown[tab] = _Shown(row, reviewer, time.monotonic(), time.monotonic())
            return self._question(row, kind)

    def _open_row(self, checks: Checks, held: set[int]) -> tuple[int | None, str]:
        session, latest = self.session, self.session.latest
        is_certifying = (goal := session.goal) is not None and goal.is_certifying
        sample, passed_over = session.inputs.sample(checks, session.evidence), checks.passed_over
        comparing = compared.design if (compared := session.compared) and not is_certifying else None
        draws = passed_over | _rest_of_last_round(checks, comparing)
        taken = {*sample.rows.tolist(), *draws, *held}
        picked = None if comparing else next((row for row in latest.hints if row not in taken), None)
        # A drawn row that later ones have passed widens the interval until it is answered.
        is_overdue = bool(passed_over.keys() - held)
        if not (
            picked is None or is_certifying or is_overdue or is_turn_to_draw(len(checks.labels), drawn_share(sample))
        ):
            return picked, PICKED
        if not draws.keys() - held:
            with session.appending() as checks:
                sample = session.inputs.sample(checks, session.evidence)
                design = comparing or (
                    uniform_design(sample)
                    if is_certifying
                    else design_for(sample, _ROUND, latest.stakes, session.inputs.dataset.batch)
                )
                draws |= checks.draw(design, _ROUND, PAGE, session.job.seed)
        return min(draws, key=held.__contains__, default=None), DRAWN

    def _question(self, row: int, kind: str) -> dict[str, Any]:
        """Only a picked row has votes and a suggestion, which could sway a measurement."""
        session, rows = self.session, np.array([row])
        own, kinds = own_cells(session.inputs, rows), session.inputs.kinds
        fields = [{"name": name, "value": cells[0], "kind": kinds.get(name, "other")} for name, cells in own.items()]
        question = {"row": row, "id": session.name_of(row), "fields": fields, "kind": kind}
        if kind != PICKED:
            return question
        likeliest, why = session.latest.hints.get(row, ("", ""))
        said = [[name, cells[0]] for name, cells in what_was_said(session.evidence, rows).items() if cells[0]]
        return question | {"suggestion": likeliest, "why": why, "said": said}


def _rest_of_last_round(checks: Checks, comparing: Design | None) -> dict[int, Round]:
    """Return the open rows of the page's own last round, unless a comparison has begun or ended since."""
    last = next((one for one in reversed(checks.history.rounds.values()) if one.asker == PAGE), None)
    if last is None or (last.frame, last.among) != (checks.rows.frame.id, comparing and comparing.packed_among):
        return {}
    labels = checks.labels
    return {row: last for key in last.keys if (row := checks.row_of[key]) not in labels}


def _for_a_second_opinion(checks: Checks, reviewer: str, held: set[int]) -> int | None:
    """Any of the others' answers is as likely as another, so that the agreement speaks for them all."""
    history = checks.history
    if not reviewer or (workloads(history)[reviewer] + 1) % _SECOND_EVERY:
        return None
    asked = {key for key, one in history.opinions.items() if one.label is not None} | history.outdated
    keys = [
        key
        for key, one in history.latest.items()
        if one.label and one.reviewer and key not in asked and checks.row_of[key] not in (-1, *held)
        if all(earlier.reviewer != reviewer for earlier in history.given[key])
    ]
    return checks.row_of[min(keys, key=lambda key: digest_of(key.encode()))] if keys else None
