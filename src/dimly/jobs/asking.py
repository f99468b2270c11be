"""Build the prompt and the questions that a job would send to a language model, without sending or writing anything."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.checking.events import Event, Voter, VoterName
from dimly.checking.history import History
from dimly.errors import DimlyError, format_list, option, short_repr
from dimly.jobs.dataset import Dataset
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.job_file import parse_job
from dimly.jobs.replies import check_answers_can_be_votes, voter_names
from dimly.jobs.result import has_exact_label
from dimly.jobs.sources.cells import apply_renames, labels_as_text
from dimly.jobs.sources.voters import DescriptionsSpec, joined_descriptions
from dimly.labelling.asker import known_replies
from dimly.labelling.columns import choose_voter
from dimly.labelling.questions import Questions, build_voter, random_order

# Pairs of a class name, as written in the descriptions, and one line of that class's description.
DescriptionLines = list[tuple[str, str]]


def with_described_classes(job: Job) -> tuple[Job, DescriptionLines]:
    """Return the job with the classes of its `--describe` source declared, and the lines of those descriptions.

    The descriptions remain a source only if the job uses embeddings, because only a pretrained model can learn from
    them.
    """
    if not job.data or job.is_partitioned or job.model.multi_label:
        raise DimlyError("dimly label needs DATA as one file of texts, and gives each row one class.")
    specs = [spec for spec in job.source if isinstance(spec, DescriptionsSpec)]
    if len(specs) != 1:
        raise DimlyError("Give one --describe FILE: a line for each class, under the header class,description.")
    dataset, where = Dataset.without_rows(job), specs[0].file or "describe"
    lines = specs[0].lines(dataset)
    classes = sorted({*apply_renames(dataset, [label for label, _ in lines])})
    if undescribed := [
        name for name in labels_as_text(job.classes or job.order or []) if name not in (*classes, job.other)
    ]:
        raise DimlyError(f"{where} has no description of {format_list(undescribed)}. Add a line for each class.")
    if len({*classes, job.other} - {None}) < 2:
        raise DimlyError(f"{where} has only one class. Add another, or name the rest with --other NAME.")
    trimmed = job.with_keys(source=[spec for spec in job.source if job.model.embed or spec is not specs[0]])
    already_declared = job.classes and {*labels_as_text(job.classes), job.other} == {*classes, job.other}
    return parse_job(trimmed.as_table() | {"classes": job.classes if already_declared else job.order or classes}), lines


class LabelRequest(NamedTuple):
    """The user's choices for a run of `dimly label`.

    `model` is the language model's name, `prompt` the user's extra instructions, `columns` the columns given with
    `--text`, and `name` the voter name given with `--as`.
    """

    model: str
    prompt: str
    columns: list[str]
    name: str | None


@dataclass
class PromptedModel:
    """A language model under one prompt, and the distinct texts that it could be asked about."""

    inputs: Inputs
    voter: Voter
    questions: Questions

    @classmethod
    def of(cls, inputs: Inputs, request: LabelRequest, lines: DescriptionLines) -> "PromptedModel":
        """Build the voter (the model with its prompt) and its questions.

        A recorded voter is reused, with its paid replies, if nothing but the names of its classes has changed.
        """
        table, history, written = inputs.dataset.table, inputs.checks.history, [label for label, _ in lines]
        texts = {column: table.text(column) for column, kind in inputs.kinds.items() if kind == "text"}
        if unusable := [column for column in request.columns if column not in texts]:
            raise DimlyError(
                f"--text names {format_list(unusable)}, which the job ignores or uses otherwise. Leave one out."
            )
        prompts = [
            partial(build_voter, request.model, joined_descriptions(classes, lines), other, prompt=request.prompt)
            for classes, other in _class_name_variants(inputs, written)
        ]
        named = [column for column in texts if column in request.columns]
        voter = choose_voter(prompts, texts, named, history, str(inputs.job.data))
        if request.name is None:
            _check_columns_not_dropped(voter, history)
        check_answers_can_be_votes(voter, inputs.dataset)
        return cls(inputs, voter, Questions.of({column: texts[column] for column in voter.columns}))

    def naming_events(self, name: str | None) -> list[Event]:
        """Return the events that record the voter under `name`, or under its model's name if `name` is None.

        The list is empty if the record is already up to date. Raise DimlyError if the name is blank or taken.
        """
        history = self.inputs.checks.history
        if name is not None:
            taken_names = {*(str(voter) for source in self.inputs.job_sources.sources for voter in source.voters)}
            taken_names |= {
                taken for id, taken in voter_names(history, self.inputs.dataset).items() if id != self.voter.id
            }
            if name in taken_names or not name.strip():
                problem = (
                    "is the name of another model, prompt or column. To go on with that voter, give the model, prompt "
                    "and classes that it had. For a new voter, choose another name."
                    if name.strip()
                    else "is blank. Give a name."
                )
                raise DimlyError(f"{option('voter', short_repr(name), 'as')} {problem}")
        is_known = self.voter.id in history.voter_names and name in (None, history.voter_names[self.voter.id])
        return [] if is_known else [self.voter, VoterName(self.voter.id, name or "", time.time())]

    def pilot_questions(self, n_rows: int) -> Array:
        """Return the question indices for a pilot run: those of `n_rows` random rows, then those of the checked rows.

        The random choice depends only on the rows' ids.
        """
        rows = self.inputs.rows
        random_rows = random_order(["\n".join(rows.id_cells(row)) for row in range(len(rows))], "pilot")[:n_rows]
        checked = np.flatnonzero(has_exact_label(self.inputs.y, len(rows)))
        return np.asarray(pd.unique(self.questions.of_row[np.append(random_rows, checked)]))

    def unpaid_questions(self, max_tokens: int) -> list[int]:
        """Return the indices of the questions that have no usable recorded reply."""
        known = known_replies(self.inputs.checks.history, self.voter, max_tokens)
        return [number for number, id in enumerate(self.questions.ids) if id not in known]


def _check_columns_not_dropped(voter: Voter, history: History) -> None:
    """Raise DimlyError if a new voter differs from an unnamed recorded voter only by sending fewer columns.

    Unnamed voters were recorded by releases in which `--text` added a column, instead of listing all the columns to
    send. The same command would otherwise pay for every reply again.
    """
    for earlier in history.voters.values() if voter.id not in history.voters else ():
        is_wider = {*voter.columns} < {*earlier.columns} and replace(earlier, columns=voter.columns).id == voter.id
        if is_wider and earlier.id not in history.voter_names:
            raise DimlyError(
                f"This model and prompt were recorded with the columns {format_list(earlier.columns, 20)}, and --text "
                "sends only those that it names. To go on with the replies that are paid for, leave --text out or "
                "name them all. To start afresh with fewer columns, add --as NAME."
            )


def _class_name_variants(inputs: Inputs, written: list[str]) -> Iterator[tuple[list[str], str | None]]:
    """Yield candidate names for the described classes and for the `other` class.

    The current names come first, then the names that each recorded voter's prompt used. `written` has the names as they
    stand in the descriptions.
    """
    current, other = inputs.renamed(written), inputs.job.other
    yield current, other
    for voter in inputs.checks.history.voters.values():
        earlier_name = dict(zip(inputs.renamed(voter.classes), voter.classes, strict=True))
        pairs = zip(written, current, strict=True)
        yield (
            [name if name in voter.classes else earlier_name.get(now, now) for name, now in pairs],
            other and earlier_name.get(other, other),
        )
