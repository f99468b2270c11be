"""Finding rows by their words, their state, their class, their reviewer, or a source that speaks of them."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel

from dimly.arrays import Array
from dimly.checking.checks import Checks
from dimly.checking.events import PICKED, Answer, Opinion
from dimly.checking.reviewers import pairs_of, workloads
from dimly.jobs.sheet import what_was_said
from dimly.review.session import ReviewSession
from dimly.supervision.evidence import Evidence
from dimly.supervision.voted import Voted

PAGE_ROWS = 50


class Search(BaseModel, strict=True):
    """A row has all the `words`, in its text, id or answer. Its class is its answer, or else its present label.

    `start` is the number of the first row to show, among those that are found.
    """

    words: str = ""
    label: str = ""
    source: str = ""
    reviewer: str = ""
    among: Literal["all", "answered", "skipped", "disputed", "conflicting", "open"] = "all"
    start: int = 0


def speakers(evidence: Evidence) -> dict[str, tuple[Any, int | None]]:
    """By the name that the page shows: each source, and each of its rules or voters by its number."""
    found: dict[str, tuple[Any, int | None]] = {}
    for source in (one for one in evidence.weak if one.rows is not None):
        found[str(source.name)] = source, None
        voters = source.voters if isinstance(source, Voted) and len(source.voters) > 1 else ()
        found |= {f"{source.name} › {voter}": (source, number) for number, voter in enumerate(voters)}
    return found


def rows_of(source: Any, voter: int | None) -> Array:
    rows = np.asarray(source.rows)
    return rows if voter is None else rows[source.ballots @ (source.ballot_annotator == voter) > 0]


def last_answer_id(checks: Checks, row: int) -> str:
    """Return the id of a row's newest answer or skip. It is empty where there is none."""
    answer = checks.history.latest.get(checks.recorded_key(row) or "")
    return answer.id if answer else ""


def find(session: ReviewSession, search: Search) -> dict[str, Any]:
    """Return one page of the rows that match, their number, and the choices of the filters."""
    with session.lock:
        checks, labels = session.checks(), session.present_labels()
        answers, passed_over = session.labels(checks), checks.passed_over
        rows = _matching(session, checks, search, _rows_among(session, checks, search.among), labels)
        start = max(min(search.start, (len(rows) - 1) // PAGE_ROWS * PAGE_ROWS), 0)
        said, cards = what_was_said(session.evidence, page := rows[start : start + PAGE_ROWS]), []
        for i, row in enumerate(page.tolist()):
            key = checks.recorded_key(row) if row in answers else None
            is_drawn = checks.history.why(key) != PICKED if key else row in passed_over
            # A drawn row's answer measures, and must not be swayed.
            is_blind = is_drawn and not answers.get(row)
            cards.append(
                {
                    "row": row,
                    "id": session.name_of(row),
                    "text": session.summaries[row],
                    "answer": answers.get(row),
                    "seen": last_answer_id(checks, row),
                    "label": "" if is_blind else labels[row],
                    "kind": "drawn" if is_drawn else PICKED,
                    "reviewer": checks.history.latest[key].reviewer if key else "",
                    "said": [[name, cells[i]] for name, cells in said.items() if cells[i] and not is_blind],
                }
            )
        filters = {"sources": list(speakers(session.evidence)), "reviewers": sorted(workloads(checks.history))}
    return {"rows": cards, "count": len(rows), "start": start, "size": PAGE_ROWS} | filters


def _rows_among(session: ReviewSession, checks: Checks, among: str) -> Array:
    """Return the rows in one state. Answered and skipped rows come newest first, and others in the table's order."""
    every, answers = np.arange(len(session.inputs.rows)), checks.labels
    if among in ("answered", "skipped"):
        return np.array([row for row in reversed(answers) if bool(answers[row]) == (among == "answered")], dtype=int)
    if among == "disputed":
        pairs = pairs_of(checks.history, session.inputs.renamed)
        return np.intersect1d(every, [checks.row_of[pair.first.key] for pair in pairs if pair.is_open]).astype(int)
    if among == "conflicting":
        return np.flatnonzero(np.count_nonzero(session.evidence.tally(every), axis=1) > 1)
    return np.flatnonzero(session.known() == "") if among == "open" else every


def _matching(session: ReviewSession, checks: Checks, search: Search, rows: Array, labels: Array) -> Array:
    if search.source:
        speaker = speakers(session.evidence).get(search.source)
        rows = rows[np.isin(rows, rows_of(*speaker) if speaker else [])]
    if search.reviewer:
        given: list[Answer | Opinion] = [*checks.history.latest.values(), *checks.history.opinions.values()]
        keys = [answer.key for answer in given if answer.reviewer == search.reviewer and answer.label is not None]
        rows = rows[np.isin(rows, [checks.row_of[key] for key in keys])]
    if search.label:
        wanted = [label for label in set(labels) if search.label in (label, *session.job.target.parts(label))]
        rows = rows[pd.Series(labels[rows]).isin(wanted).to_numpy()]
    if words := search.words.casefold().split():
        answers = session.labels(checks)
        lines = (f"{session.name_of(row)} {session.summaries[row]} {answers.get(row, '')}" for row in rows.tolist())
        rows = rows[np.array([all(map(line.casefold().__contains__, words)) for line in lines], dtype=bool)]
    return rows
