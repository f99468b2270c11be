"""The replies that `dimly label` has recorded, as votes on today's rows."""

from typing import Any

import pandas as pd

from dimly.checking.events import Voter
from dimly.checking.history import History
from dimly.jobs.dataset import Dataset
from dimly.jobs.sources.cells import in_text, renamed
from dimly.kinds.ballots import votes
from dimly.labelling.questions import Questions
from dimly.supervision.core import Supervision


def voters_in(history: History, dataset: Dataset) -> list[Voter]:
    """Those that chose among the job's classes, or else among the newest one's. Another list would erase a class."""
    voters = [one for one in history.voters.values() if set(one.columns) <= set(dataset.table.names)]
    declared = set(in_text(dataset.job.classes or []))
    classes = (
        declared if any(set(one.classes) == declared for one in voters) else set(voters[-1].classes if voters else ())
    )
    return [one for one in voters if set(one.classes) == classes]


def recorded_votes(history: History, dataset: Dataset) -> Supervision:
    answers, scores, classes = dict[str, Any](), dict[str, Any](), list[str]()
    for voter in voters_in(history, dataset):
        ids = Questions.of({name: dataset.table.text(name) for name in voter.columns}).row_ids
        replies = list(map(history.replies[voter.id].get, ids))
        if any(one and one.label is not None for one in replies):
            name = voter.name if voter.name not in answers else f"{voter.name} ({len(answers) + 1})"
            answers[name] = renamed(dataset, [one and one.label for one in replies])
            scores[name], classes = [one and one.confidence for one in replies], list(renamed(dataset, voter.classes))
    if not answers:
        return Supervision((), len(dataset.table))
    confidence = pd.DataFrame(scores, dtype=float).dropna(axis=1, how="all")
    return votes(
        pd.DataFrame(answers, dtype=object),
        confidence=confidence if confidence.size else None,
        name="language model",
        classes=list(dict.fromkeys(classes)),
    )
