"""The replies that `dimly label` has recorded, as votes on today's rows."""

from pathlib import Path
from typing import Any

import pandas as pd

from dimly.checking.events import Asked, Event, Voter
from dimly.checking.history import History
from dimly.files import read_votes
from dimly.files.exports.replies import class_in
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


def batch_replies(history: History, voter: Voter, dataset: Dataset, out: Path) -> list[Event]:
    """The results of this voter's batch that the folder was last fitted on, and that the record does not have yet."""
    if [one.digest for one in history.copies[BATCH][-1:]] != [voter.id] or not (out / "job.toml").is_file():
        return []
    found: list[Event] = []
    for spec in read_job(out / "job.toml").source:
        if isinstance(spec, ExportSpec) and spec.path and spec.path.is_file():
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
