"""The replies that `dimly label` has recorded, as votes on today's rows."""

from pathlib import Path
from typing import Any

import pandas as pd

from dimly.checking.events import Asked, Event, Voter
from dimly.checking.history import History
from dimly.files import read_votes
from dimly.files.exports.replies import class_in
from dimly.files.exports.stored import is_stored_votes
from dimly.jobs.dataset import Dataset
from dimly.jobs.job_file import read_job
from dimly.jobs.sources.cells import in_text, renamed
from dimly.jobs.spec import ExportSpec
from dimly.kinds.ballots import votes
from dimly.labelling.asker import OFF_LIST
from dimly.labelling.questions import Questions, is_question_id
from dimly.supervision.core import Supervision

# The name under which a record notes whose requests the batch files hold.
BATCH = "batch"


def voters_in(history: History, dataset: Dataset) -> list[Voter]:
    """Return the voters that chose among the job's classes, or else among the newest voter's.

    One that had another list would erase a class.
    """
    voters = [voter for voter in history.voters.values() if set(voter.columns) <= set(dataset.table.names)]
    lists = [set(renamed(dataset, voter.classes)) for voter in voters]
    declared = set(in_text(dataset.job.classes or []))
    return [
        voter for voter, own in zip(voters, lists, strict=True) if own == (declared if declared in lists else lists[-1])
    ]


def recorded_votes(history: History, dataset: Dataset) -> Supervision:
    """Return the recorded replies as one source of votes."""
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


def batch_replies(history: History, voter: Voter, dataset: Dataset, out: Path) -> list[Event]:
    """Return the results of this voter's batch that the folder was last fitted on, and that the record lacks."""
    if [one.digest for one in history.copies[BATCH][-1:]] != [voter.id] or not (out / "job.toml").is_file():
        return []
    found: list[Event] = []
    for spec in read_job(out / "job.toml").source:
        if isinstance(spec, ExportSpec) and spec.path and spec.path.is_file() and not is_stored_votes(spec.path):
            export = read_votes(spec.path, dataset.job.options(spec), **spec.export_keywords)
            said = dict(zip(export.votes["item"], export.votes["label"], strict=True))
            for question in (one for one in said if is_question_id(one) and one not in history.replies[voter.id]):
                label = class_in(said[question], voter.classes)
                failure = OFF_LIST if label is None else None
                found.append(
                    Asked(
                        voter.id, question, said[question], label, None, failure, [0, 0], 0, spec.path.stat().st_mtime
                    )
                )
    return [voter, *found] if found else []
