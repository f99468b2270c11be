"""Answers and second opinions from the page, and the disagreements between them."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from dimly.checking.checks import Checks
from dimly.checking.events import PAGE, Answer, Opinion
from dimly.checking.reviewers import agreement_in_words, pairs_of, workloads
from dimly.errors import DimlyError, shown, suggestion
from dimly.review.lookup import last_answer_id
from dimly.review.questions import DRAWN, SECOND
from dimly.review.session import ReviewSession


class Clash(DimlyError):
    """The row's answer is no longer the one that the page showed."""


class Given(BaseModel, strict=True):
    """`answer` is empty for a skip, and None to take one back. `before` is what the page took the answer to be.

    `kind` is how the row was asked, if it was. `settles` closes a disagreement on it, or opens that again.
    `seen` is the id of the row's last answer in a list that may have been open for long.
    """

    row: int
    answer: str | None
    before: str | None = None
    kind: str = ""
    settles: bool | None = None
    seen: str | None = None


def save(session: ReviewSession, given: Given, reviewer: str) -> None:
    target = session.job.target
    for part in target.parts(given.answer or ""):
        if part not in session.choices and session.inputs.renamed([part])[0] not in session.choices:
            raise DimlyError(f"{shown(part)} is not a class. {suggestion(part, session.choices)}")
    if len(parts := target.parts(given.answer or "")) > 1 and session.choices[-1] in parts:
        raise DimlyError(f"{shown(session.choices[-1])} means no label at all. Give it alone, or leave it out.")
    label, before = (one and target.spelt(one) for one in (given.answer, given.before))
    with session.appending() as checks:
        history, (key,) = checks.history, checks.keys(np.array([given.row]))
        # It is newer than what it corrects, whatever the clocks say.
        earlier: list[Answer | Opinion | None] = [history.latest.get(key), history.opinions.get(key)]
        when = max([time.time(), *(one.time + 1e-6 for one in earlier if one)])
        if given.kind == SECOND:
            if not history.label_of(key):
                raise Clash("That row's first answer has been taken back, so it needs no second opinion.")
            history.add(Opinion(key, label, reviewer, history.latest[key].id, False, when))
            return
        now, expected = session.labels(checks).get(given.row), [before, label]
        if given.seen not in (None, last_answer_id(checks, given.row)):
            expected = [label]
        if now and now not in session.inputs.renamed(filter(None, expected)):
            who = history.latest[key].reviewer or "Someone"
            raise Clash(f"{who} has answered that row {shown(now)} meanwhile. That is kept: change it under Find rows.")
        if given.settles is not None and key in history.opinions:
            history.add(replace(history.opinions[key], is_settled=given.settles, time=when))
        history.add(Answer(key, label, when, reviewer, PAGE, _round_of(checks, key) if given.kind == DRAWN else None))


def _round_of(checks: Checks, key: str) -> str | None:
    own = (one for one in reversed(checks.history.rounds.values()) if one.asker == PAGE and key in one.keys)
    found = checks.passed_over.get(checks.row_of[key]) or next(own, None)
    return found.id if found else None


def team(session: ReviewSession) -> dict[str, Any]:
    with session.lock:
        checks = session.checks()
        pairs = pairs_of(checks.history, session.inputs.renamed)
        disagreements = [
            {
                "row": row,
                "id": session.name_of(row),
                "text": session.summaries[row],
                "answer": one.now,
                "seen": last_answer_id(checks, row),
                "said": [[one.first.reviewer, one.labels[0]], [one.second.reviewer, one.labels[1]]],
            }
            for one in pairs
            if one.is_open and (row := checks.row_of[one.first.key]) >= 0
        ]
        workload = workloads(checks.history).most_common()
    return {"reviewers": workload, "agreement": agreement_in_words(pairs), "disagreements": disagreements}
