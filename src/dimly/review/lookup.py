"""Finding rows by their words, their class, or a source that speaks of them."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel

from dimly.arrays import Array
from dimly.checking.events import PICKED
from dimly.jobs.sheet import what_was_said
from dimly.review.session import ReviewSession
from dimly.supervision.evidence import Evidence
from dimly.supervision.voted import Voted

_MOST_ROWS = 50


class Search(BaseModel, strict=True):
    """A row has all the `words`, in its text, id or answer. Its class is its answer, or else its present label."""

    words: str = ""
    label: str = ""
    source: str = ""
    among: Literal["all", "answered", "open"] = "all"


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


def find(session: ReviewSession, search: Search) -> dict[str, Any]:
    """Answered rows come newest first, and the others in the table's order."""
    known, guessed = session.known(), session.latest.labels
    with session.lock:
        answers, evidence = session.labels(checks := session.checks()), session.evidence
        rows = np.array(list(answers)[::-1], dtype=int) if search.among == "answered" else np.arange(len(known))
        rows = rows[~np.isin(rows, list(answers)) & (known == "")] if search.among == "open" else rows
        labels = known if guessed is None else np.where(known == "", guessed[: len(known)], known)
        if search.source:
            speaker = speakers(evidence).get(search.source)
            rows = rows[np.isin(rows, rows_of(*speaker) if speaker else [])]
        if search.label:
            wanted = [one for one in set(labels) if search.label in (one, *session.job.target.parts(one))]
            rows = rows[pd.Series(labels[rows]).isin(wanted).to_numpy()]
        if words := search.words.casefold().split():
            lines = (f"{session.name_of(row)} {session.summaries[row]} {answers.get(row, '')}" for row in rows.tolist())
            rows = rows[np.array([all(map(line.casefold().__contains__, words)) for line in lines], dtype=bool)]
        said, history = what_was_said(evidence, first := rows[:_MOST_ROWS]), checks.history
        answered = [row for row in first.tolist() if row in answers]
        keys = dict(zip(answered, checks.keys(np.array(answered, dtype=int)), strict=True))
        found = [
            {
                "row": row,
                "id": session.name_of(row),
                "text": session.summaries[row],
                "answer": answers.get(row),
                "label": labels[row],
                "kind": "drawn" if row in keys and history.why(keys[row]) != PICKED else PICKED,
                "reviewer": history.latest[keys[row]].reviewer if row in keys else "",
                "said": [[name, cells[i]] for name, cells in said.items() if cells[i]],
            }
            for i, row in enumerate(first.tolist())
        ]
    return {"rows": found, "count": len(rows)}
