"""Turn the replies that `dimly label` has recorded into votes on the current rows."""

from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dimly.checking.events import Asked, Event, Price, Voter
from dimly.checking.history import History
from dimly.errors import DimlyError, short_repr
from dimly.files import read_votes
from dimly.files.exports.replies import find_class
from dimly.files.exports.stored import is_stored_votes
from dimly.jobs.dataset import Dataset
from dimly.jobs.job_file import read_job
from dimly.jobs.sources.cells import apply_renames, labels_as_text
from dimly.jobs.spec import ExportSpec
from dimly.kinds.ballots import votes
from dimly.labelling.asker import OFF_LIST, known_replies
from dimly.labelling.questions import Questions, is_question_id
from dimly.supervision.classes import format_class_sets
from dimly.supervision.core import Supervision
from dimly.supervision.voted import Voted

# The name of the `Copy` event that says which voter the batch request files were written for.
BATCH = "batch"
# The name of the source that the recorded replies make.
REPLIES = "language model"


def usable_voters(history: History, dataset: Dataset) -> list[Voter]:
    """Return the recorded voters that have replies and were offered the job's classes.

    If none was, return those that were offered the same classes as the newest voter. A voter with another list is left
    out, because it could never vote for a class that it was not offered.
    """
    voters = [
        voter
        for voter in history.voters.values()
        if history.replies[voter.id] and set(voter.columns) <= set(dataset.table.names)
    ]
    class_sets = [set(apply_renames(dataset, voter.classes)) for voter in voters]
    declared = set(labels_as_text(dataset.job.classes or []))
    return [
        voter
        for voter, offered in zip(voters, class_sets, strict=True)
        if offered == (declared if declared in class_sets else class_sets[-1])
    ]


def voter_names(history: History, dataset: Dataset) -> dict[str, str]:
    """Return the display name of each voter that has given an answer, by voter id.

    The name is the one that the user chose, or else the model's name, with a number if that is taken.
    """
    chosen, names = history.voter_names, dict[str, str]()
    for voter in usable_voters(history, dataset):
        if any(reply.label is not None for reply in known_replies(history, voter).values()):
            numbered = (f"{voter.name} ({number})" for number in count(len(names) + 1))
            taken = {*names.values(), *chosen.values()}
            names[voter.id] = chosen.get(voter.id) or next(n for n in chain([voter.name], numbered) if n not in taken)
    return names


def costs_per_row(history: History, dataset: Dataset) -> dict[str, float]:
    """Return each voter's mean cost per reply, by name, for the voters whose price and token usage are recorded."""
    prices, costs = {event.voter: event for event in history.of(Price)}, {}
    for id, name in voter_names(history, dataset).items():
        if id in prices and (usage := [reply.usage for reply in history.replies[id].values() if any(reply.usage)]):
            costs[name] = float(np.mean(usage, axis=0) @ [prices[id].read, prices[id].written]) / 1e6
    return costs


def check_answers_can_be_votes(voter: Voter, dataset: Dataset) -> None:
    """Raise DimlyError if a vote for one of the voter's classes would not be read back as that class.

    This runs before any answer is paid for.
    """
    classes = list(dict.fromkeys(apply_renames(dataset, voter.classes)))
    (source,) = votes(pd.DataFrame({voter.name: classes}, dtype=object), name=REPLIES, classes=classes).sources
    assert isinstance(source, Voted)
    read_back = format_class_sets(source.majority(), source.classes).tolist()
    if misread := [label for label in classes if label not in read_back]:
        raise DimlyError(f"An answer {short_repr(misread[0])} would not be read as that class. Give it another name.")


def recorded_votes(history: History, dataset: Dataset) -> Supervision:
    """Return all recorded replies as one source of votes, which is empty if no reply matches a row."""
    answers, scores, classes = dict[str, Any](), dict[str, Any](), list[str]()
    unanswered = {}
    for id, name in voter_names(history, dataset).items():
        voter = history.voters[id]
        questions = Questions.of({column: dataset.table.text(column) for column in voter.columns}).row_ids
        replies = list(map(known_replies(history, voter).get, questions))
        if any(reply and reply.label is not None for reply in replies):
            answers[name] = apply_renames(dataset, [reply and reply.label for reply in replies])
            scores[name] = [reply and reply.confidence for reply in replies]
            classes = list(apply_renames(dataset, voter.classes))
            unanswered[name] = np.flatnonzero([reply is not None and reply.label is None for reply in replies])
    if not answers:
        return Supervision((), len(dataset.table))
    confidence = pd.DataFrame(scores, dtype=float).dropna(axis=1, how="all")
    y = votes(
        pd.DataFrame(answers, dtype=object),
        confidence=confidence if confidence.size else None,
        name=REPLIES,
        classes=list(dict.fromkeys(classes)),
    )
    sources = (replace(source, follows_checks=True) if isinstance(source, Voted) else source for source in y.sources)
    return replace(y, sources=tuple(sources), unanswered=unanswered)


def batch_replies(history: History, voter: Voter, dataset: Dataset, out: Path) -> list[Event]:
    """Return events for the voter's batch results that are not in the record yet.

    The results are looked for among the exports of the last job in `out`, and only if the last batch of requests was
    written for this voter.
    """
    if [written.digest for written in history.copies[BATCH][-1:]] != [voter.id] or not (out / "job.toml").is_file():
        return []
    events: list[Event] = []
    for spec in read_job(out / "job.toml").source:
        if isinstance(spec, ExportSpec) and spec.path and spec.path.is_file() and not is_stored_votes(spec.path):
            export = read_votes(spec.path, dataset.job.read_options(spec), **spec.export_keywords)
            reply_texts = dict(zip(export.votes["item"], export.votes["label"], strict=True))
            for question in (
                item for item in reply_texts if is_question_id(item) and item not in history.replies[voter.id]
            ):
                label = find_class(reply_texts[question], voter.classes)
                failure = OFF_LIST if label is None else None
                events.append(
                    Asked(
                        voter.id,
                        question,
                        reply_texts[question],
                        label,
                        None,
                        failure,
                        [0, 0],
                        0,
                        spec.path.stat().st_mtime,
                    )
                )
    return [voter, *events] if events else []
