"""Searches the rows for the Find rows view, by their words, state, class, reviewer or source."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel

from dimly.arrays import Array
from dimly.checking.checks import Checks
from dimly.checking.events import PICKED, Answer, Opinion
from dimly.checking.reviewers import reviewer_pairs, workloads
from dimly.jobs.sheet import describe_statements
from dimly.review.questions import DRAWN
from dimly.review.session import ReviewSession
from dimly.supervision.evidence import Evidence
from dimly.supervision.voted import Voted

# The number of rows on one page of results.
PAGE_ROWS = 50


class Search(BaseModel, strict=True):
    """The request to find rows. An empty filter matches every row.

    A row must have all the `words`, in its text, id or answer. `label` is compared with its answer, or else with its
    current label. `start` is the index of the first match to show.
    """

    words: str = ""
    label: str = ""
    source: str = ""
    reviewer: str = ""
    among: Literal["all", "answered", "skipped", "disputed", "conflicting", "open"] = "all"
    start: int = 0


def source_filters(evidence: Evidence) -> dict[str, tuple[Any, int | None]]:
    """Return the choices of the source filter, by display name: each weak source, and each of its rules or voters.

    Each value is the source and the voter's index, which is None for the whole source.
    """
    by_name: dict[str, tuple[Any, int | None]] = {}
    for source in (candidate for candidate in evidence.weak if candidate.rows is not None):
        by_name[str(source.name)] = source, None
        voters = source.voters if isinstance(source, Voted) and len(source.voters) > 1 else ()
        by_name |= {f"{source.name} › {voter}": (source, number) for number, voter in enumerate(voters)}
    return by_name


def rows_of(source: Any, voter: int | None) -> Array:
    """Return the rows that a source has a statement on, or only those on which the voter with this index voted."""
    rows = np.asarray(source.rows)
    return rows if voter is None else rows[source.ballots @ (source.ballot_annotator == voter) > 0]


def last_answer_id(checks: Checks, row: int) -> str:
    """Return the id of a row's newest answer or skip, or an empty string if there is none."""
    answer = checks.history.latest.get(checks.recorded_key(row) or "")
    return answer.id if answer else ""


def find_rows(session: ReviewSession, search: Search) -> dict[str, Any]:
    """Return one page of the rows that match a search, the number of matches, and the choices for the filters."""
    with session.lock:
        checks, labels = session.checks(), session.current_labels()
        answers, passed_over = session.labels(checks), checks.unanswered_draws
        rows = _filter_rows(session, checks, search, _rows_in_state(session, checks, search.among), labels)
        start = max(min(search.start, (len(rows) - 1) // PAGE_ROWS * PAGE_ROWS), 0)
        statements, cards = describe_statements(session.evidence, page := rows[start : start + PAGE_ROWS]), []
        for i, row in enumerate(page.tolist()):
            key = checks.recorded_key(row) if row in answers else None
            is_drawn = checks.history.why(key) != PICKED if key else row in passed_over
            # A drawn row measures accuracy, so its label and votes are hidden until it is answered.
            is_blind = is_drawn and not answers.get(row)
            cards.append(
                {
                    "row": row,
                    "id": session.name_of(row),
                    "text": session.summaries[row],
                    "answer": answers.get(row),
                    "seen": last_answer_id(checks, row),
                    "label": "" if is_blind else labels[row],
                    "kind": DRAWN if is_drawn else PICKED,
                    "reviewer": checks.history.latest[key].reviewer if key else "",
                    "said": [[name, cells[i]] for name, cells in statements.items() if cells[i] and not is_blind],
                }
            )
        filters = {"sources": list(source_filters(session.evidence)), "reviewers": sorted(workloads(checks.history))}
    return {"rows": cards, "count": len(rows), "start": start, "size": PAGE_ROWS} | filters


def _rows_in_state(session: ReviewSession, checks: Checks, among: str) -> Array:
    """Return the rows in the state `among`: answered or skipped rows newest first, and others in table order."""
    all_rows, answers = np.arange(len(session.inputs.rows)), checks.labels
    if among in ("answered", "skipped"):
        return np.array([row for row in reversed(answers) if bool(answers[row]) == (among == "answered")], dtype=int)
    if among == "disputed":
        pairs = reviewer_pairs(checks.history, session.inputs.renamed)
        return np.intersect1d(all_rows, [checks.row_of[pair.first.key] for pair in pairs if pair.is_unsettled]).astype(
            int
        )
    if among == "conflicting":
        return np.flatnonzero(np.count_nonzero(session.evidence.tally(all_rows), axis=1) > 1)
    return np.flatnonzero(session.known_labels() == "") if among == "open" else all_rows


def _filter_rows(session: ReviewSession, checks: Checks, search: Search, rows: Array, labels: Array) -> Array:
    """Return those of `rows` that pass the search's filters by source, reviewer, label and words."""
    if search.source:
        speaker = source_filters(session.evidence).get(search.source)
        rows = rows[np.isin(rows, rows_of(*speaker) if speaker else [])]
    if search.reviewer:
        events: list[Answer | Opinion] = [*checks.history.latest.values(), *checks.history.opinions.values()]
        keys = [answer.key for answer in events if answer.reviewer == search.reviewer and answer.label is not None]
        rows = rows[np.isin(rows, [checks.row_of[key] for key in keys])]
    if search.label:
        matching_labels = [
            label for label in set(labels) if search.label in (label, *session.job.target.split_answer(label))
        ]
        rows = rows[pd.Series(labels[rows]).isin(matching_labels).to_numpy()]
    if words := search.words.casefold().split():
        answers = session.labels(checks)
        lines = (f"{session.name_of(row)} {session.summaries[row]} {answers.get(row, '')}" for row in rows.tolist())
        rows = rows[np.array([all(map(line.casefold().__contains__, words)) for line in lines], dtype=bool)]
    return rows
