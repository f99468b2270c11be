"""Saves answers and second opinions from the review page, and lists the disagreements between reviewers."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from dimly.checking.checks import Checks
from dimly.checking.events import PAGE, Answer, Opinion
from dimly.checking.reviewers import describe_agreement, reviewer_pairs, workloads
from dimly.errors import DimlyError, did_you_mean, short_repr
from dimly.review.lookup import last_answer_id
from dimly.review.questions import DRAWN, SECOND
from dimly.review.session import ReviewSession


class ConflictError(DimlyError):
    """Raised when a request rests on something that has changed since the page showed it, such as a row's answer."""


class AnswerRequest(BaseModel, strict=True):
    """The request to save an answer for one row.

    Attributes
    ----------
    answer : The class; an empty string for a skip; or None to withdraw the answer.
    before : The answer that the page believed the row to have.
    kind : How the row was asked ("drawn", "picked" or "second"), or empty if it was looked up.
    settles : True settles a disagreement on the row, and False reopens it.
    seen : The id of the row's last answer when the page listed the row, since a list may stay open for long.
    """

    row: int
    answer: str | None
    before: str | None = None
    kind: str = ""
    settles: bool | None = None
    seen: str | None = None


def save_answer(session: ReviewSession, request: AnswerRequest, reviewer: str) -> None:
    """Validate an answer or second opinion, and append it to the record.

    Raises DimlyError if it names no class, and `ConflictError` if the row's answer has changed since the page showed
    it.
    """
    target = session.job.target
    for part in target.split_answer(request.answer or ""):
        if part not in session.choices and session.inputs.renamed([part])[0] not in session.choices:
            raise DimlyError(f"{short_repr(part)} is not a class. {did_you_mean(part, session.choices)}")
    if len(parts := target.split_answer(request.answer or "")) > 1 and session.choices[-1] in parts:
        raise DimlyError(f"{short_repr(session.choices[-1])} means no label at all. Give it alone, or leave it out.")
    label, before = (text and target.canonical_answer(text) for text in (request.answer, request.before))
    with session.appending() as checks:
        history, (key,) = checks.history, checks.keys(np.array([request.row]))
        # Date the answer after the one that it corrects, even if the clocks disagree.
        earlier: list[Answer | Opinion | None] = [history.latest.get(key), history.opinions.get(key)]
        timestamp = max([time.time(), *(event.time + 1e-6 for event in earlier if event)])
        if request.kind == SECOND:
            if not history.label_of(key):
                raise ConflictError("That row's first answer has been taken back, so it needs no second opinion.")
            history.add(Opinion(key, label, reviewer, history.latest[key].id, False, timestamp))
            return
        current, expected = session.labels(checks).get(request.row), [before, label]
        if request.seen not in (None, last_answer_id(checks, request.row)):
            expected = [label]
        if current and current not in session.inputs.renamed(filter(None, expected)):
            answered_by = history.latest[key].reviewer or "Someone"
            raise ConflictError(
                f"{answered_by} has answered that row {short_repr(current)} meanwhile. That answer is kept. "
                "You can change it under Find rows."
            )
        if request.settles is not None and key in history.opinions:
            history.add(replace(history.opinions[key], is_settled=request.settles, time=timestamp))
        history.add(
            Answer(key, label, timestamp, reviewer, PAGE, _round_of(checks, key) if request.kind == DRAWN else None)
        )


def _round_of(checks: Checks, key: str) -> str | None:
    """Return the id of the round that drew a row which the page asked, or None if there is none."""
    page_rounds = (
        round_event
        for round_event in reversed(checks.history.rounds.values())
        if round_event.asker == PAGE and key in round_event.keys
    )
    drawing_round = checks.unanswered_draws.get(checks.row_of[key]) or next(page_rounds, None)
    return drawing_round.id if drawing_round else None


def reviewer_summary(session: ReviewSession) -> dict[str, Any]:
    """Return the data of the Reviewers view: each reviewer's workload, their agreement, and the open disagreements."""
    with session.lock:
        checks = session.checks()
        pairs = reviewer_pairs(checks.history, session.inputs.renamed)
        disagreements = [
            {
                "row": row,
                "id": session.name_of(row),
                "text": session.summaries[row],
                "answer": pair.now,
                "seen": last_answer_id(checks, row),
                "said": [[pair.first.reviewer, pair.labels[0]], [pair.second.reviewer, pair.labels[1]]],
            }
            for pair in pairs
            if pair.is_unsettled and (row := checks.row_of[pair.first.key]) >= 0
        ]
        workload = workloads(checks.history).most_common()
    return {"reviewers": workload, "agreement": describe_agreement(pairs), "disagreements": disagreements}
