"""Chooses the next row to ask each reviewer about."""

import time
from typing import Any, NamedTuple

import numpy as np

from dimly.checking.checks import Checks
from dimly.checking.drawing import SamplingDesign, adaptive_design, drawn_share, is_turn_to_draw, uniform_design
from dimly.checking.events import PAGE, PICKED, Round, digest_of
from dimly.checking.reviewers import workloads
from dimly.jobs.sheet import content_cells, describe_statements
from dimly.review.session import ReviewSession

# The kinds of question besides `PICKED`: drawn at random, and asked for a second opinion.
DRAWN, SECOND = "drawn", "second"
# The number of rows drawn at a time, and the number of a reviewer's questions per second opinion.
_ROUND_SIZE, _SECOND_EVERY = 10, 10
# How long a row stays reserved for the tab that shows it: at most, and after the tab's last request.
_MAX_HOLD_SECONDS, _MAX_SILENCE_SECONDS = 300, 10


class _Shown(NamedTuple):
    """The row that a browser tab shows, its reviewer, since when it is shown, and when the tab was last heard from."""

    row: int
    reviewer: str
    since: float
    last_heard: float


class Questions:
    """Chooses the next question for each browser tab, and keeps two tabs from showing the same row."""

    def __init__(self, session: ReviewSession) -> None:
        self.session, self._shown = session, dict[str, _Shown]()

    def in_other_tabs(self, tab: str) -> list[_Shown]:
        """Return the rows that are reserved for other tabs, and note that this tab is still open."""
        with self.session.lock:
            now = time.monotonic()
            if tab in self._shown:
                self._shown[tab] = self._shown[tab]._replace(last_heard=now)
            others = (shown for other, shown in self._shown.items() if other != tab)
            return [
                shown
                for shown in others
                if now - shown.since < _MAX_HOLD_SECONDS and now - shown.last_heard < _MAX_SILENCE_SECONDS
            ]

    def leave(self, tab: str) -> None:
        """Release the row of a tab that was closed."""
        with self.session.lock:
            self._shown.pop(tab, None)

    def next(self, tab: str, reviewer: str) -> dict[str, Any] | None:
        """Return the next question for a tab, and reserve its row. Return None if no row is left to ask.

        A second opinion comes first if one is due. A row that another tab shows is left to that tab for a while.
        """
        with self.session.lock:
            checks, reserved = self.session.checks(), {shown.row for shown in self.in_other_tabs(tab)}
            row, kind = _row_for_second_opinion(checks, reviewer, reserved), SECOND
            if row is None:
                row, kind = self._next_unanswered_row(checks, reserved)
            if row is None:
                return None
            self._shown[tab] = _Shown(row, reviewer, time.monotonic(), time.monotonic())
            return self._question(row, kind)

    def _next_unanswered_row(self, checks: Checks, reserved: set[int]) -> tuple[int | None, str]:
        """Return the next unanswered row and its kind, `DRAWN` or `PICKED`, drawing a new round if one is needed.

        Drawn and picked rows take turns, except that all rows are drawn while an accuracy is being certified or two
        voters are compared. Rows in `reserved` are avoided. The row is None if none is left.
        """
        session, latest = self.session, self.session.latest
        is_certifying = (goal := session.goal) is not None and goal.is_certifying
        sample, passed_over = session.inputs.sample(checks, session.evidence), checks.unanswered_draws
        comparing = compared.design if (compared := session.voter_comparison) and not is_certifying else None
        draws = passed_over | _rest_of_last_round(checks, comparing)
        taken = {*sample.rows.tolist(), *draws, *reserved}
        picked = None if comparing else next((row for row in latest.hints if row not in taken), None)
        # A drawn row that was left blank widens the confidence interval until it is answered, so it comes first.
        is_overdue = bool(passed_over.keys() - reserved)
        if not (
            picked is None or is_certifying or is_overdue or is_turn_to_draw(len(checks.labels), drawn_share(sample))
        ):
            return picked, PICKED
        if not draws.keys() - reserved:
            with session.appending() as checks:
                sample = session.inputs.sample(checks, session.evidence)
                design = comparing or (
                    uniform_design(sample)
                    if is_certifying
                    else adaptive_design(sample, _ROUND_SIZE, latest.sampling_priorities, session.inputs.dataset.batch)
                )
                draws |= checks.draw(design, _ROUND_SIZE, PAGE, session.job.seed)
        return min(draws, key=reserved.__contains__, default=None), DRAWN

    def _question(self, row: int, kind: str) -> dict[str, Any]:
        """Return what the page shows for a row.

        Only a picked row comes with its votes and a suggestion, since they could bias an answer that measures accuracy.
        """
        session, rows = self.session, np.array([row])
        cells_by_column, kinds = content_cells(session.inputs, rows), session.inputs.kinds
        fields = [
            {"name": name, "value": cells[0], "kind": kinds.get(name, "other")}
            for name, cells in cells_by_column.items()
        ]
        question = {"row": row, "id": session.name_of(row), "fields": fields, "kind": kind}
        if kind != PICKED:
            return question
        likeliest, why = session.latest.hints.get(row, ("", ""))
        statements = [
            [name, cells[0]] for name, cells in describe_statements(session.evidence, rows).items() if cells[0]
        ]
        return question | {"suggestion": likeliest, "why": why, "said": statements}


def _rest_of_last_round(checks: Checks, comparing: SamplingDesign | None) -> dict[int, Round]:
    """Return the unanswered rows of the page's last round, each with that round.

    The result is empty if the table has changed, or a comparison of voters has begun or ended, since the round.
    """
    last = next(
        (round_event for round_event in reversed(checks.history.rounds.values()) if round_event.asker == PAGE), None
    )
    if last is None or (last.frame, last.among) != (checks.rows.frame.id, comparing and comparing.packed_among):
        return {}
    labels = checks.labels
    return {row: last for key in last.keys if (row := checks.row_of[key]) not in labels}


def _row_for_second_opinion(checks: Checks, reviewer: str, reserved: set[int]) -> int | None:
    """Return a row that another reviewer answered, if this reviewer is due to give a second opinion, or else None.

    All eligible rows are equally likely, so that the measured agreement represents them all.
    """
    history = checks.history
    if not reviewer or (workloads(history)[reviewer] + 1) % _SECOND_EVERY:
        return None
    excluded = {key for key, opinion in history.opinions.items() if opinion.label is not None} | history.outdated
    keys = [
        key
        for key, answer in history.latest.items()
        if answer.label and answer.reviewer and key not in excluded and checks.row_of[key] not in (-1, *reserved)
        if all(earlier.reviewer != reviewer for earlier in history.answers_by_key[key])
    ]
    return checks.row_of[min(keys, key=lambda key: digest_of(key.encode()))] if keys else None
