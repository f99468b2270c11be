"""`Asking`: what a job would put to a language model. Making one sends nothing, and writes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

from dimly.checking.events import Voter
from dimly.errors import DimlyError, listed
from dimly.jobs.dataset import Dataset
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.job_file import job_of
from dimly.jobs.sources.cells import in_text, renamed
from dimly.jobs.sources.voters import DescriptionsSpec, joined_descriptions
from dimly.labelling.asker import known_replies
from dimly.labelling.questions import Questions, voter_for

# Each class as it is written in the descriptions, with a line about it.
Lines = list[tuple[str, str]]


def with_described_classes(job: Job) -> tuple[Job, Lines]:
    """Return the job with its described classes declared, and the descriptions.

    They stay among its sources only with a pretrained model, since no other can learn from them.
    """
    if not job.data or job.is_partitioned or job.model.multi_label:
        raise DimlyError("dimly label needs DATA as one file of texts, and gives each row one class.")
    specs = [spec for spec in job.source if isinstance(spec, DescriptionsSpec)]
    if len(specs) != 1:
        raise DimlyError("Give one --describe FILE: a line for each class, under the header class,description.")
    dataset, where = Dataset.without_rows(job), specs[0].file or "describe"
    lines = specs[0].lines(dataset)
    classes = sorted({*renamed(dataset, [label for label, _ in lines])})
    if unlisted := [name for name in in_text(job.classes or job.order or []) if name not in (*classes, job.other)]:
        raise DimlyError(f"{where} has no description of {listed(unlisted)}. Add a line for each class.")
    if len({*classes, job.other} - {None}) < 2:
        raise DimlyError(f"{where} has only one class. Add another, or name the rest with --other NAME.")
    kept = job.with_keys(source=[spec for spec in job.source if job.model.embed or spec is not specs[0]])
    has_them = job.classes and {*in_text(job.classes), job.other} == {*classes, job.other}
    return job_of(kept.as_table() | {"classes": job.classes if has_them else job.order or classes}), lines


@dataclass
class Asking:
    """A language model under one prompt, and the distinct texts that it could be asked about."""

    inputs: Inputs
    voter: Voter
    questions: Questions

    @classmethod
    def of(cls, inputs: Inputs, name: str, lines: Lines, prompt: str) -> "Asking":
        """Make the prompt. A recorded voter is asked again if only its classes have been renamed since."""
        if not (columns := [column for column, kind in inputs.kinds.items() if kind == "text"]):
            raise DimlyError(f"{inputs.job.data} has no column of free text to send. Name it with --text.")
        written, recorded = [label for label, _ in lines], inputs.checks.history.voters
        voters = [
            voter_for(name, joined_descriptions(classes, lines), other, columns, prompt)
            for classes, other in _namings(inputs, written)
        ]
        voter = next((voter for voter in voters if voter.id in recorded), voters[0])
        return cls(inputs, voter, Questions.of({column: inputs.dataset.table.text(column) for column in columns}))

    def unpaid(self, max_tokens: int) -> list[int]:
        """Return the numbers of the questions that have no reply yet."""
        known = known_replies(self.inputs.checks.history, self.voter, max_tokens)
        return [number for number, id in enumerate(self.questions.ids) if id not in known]


def _namings(inputs: Inputs, written: list[str]) -> Iterator[tuple[list[str], str | None]]:
    """Yield names for the described classes and for `other`: today's, and then those that each recorded voter had."""
    today, other = inputs.renamed(written), inputs.job.other
    yield today, other
    for voter in inputs.checks.history.voters.values():
        then = dict(zip(inputs.renamed(voter.classes), voter.classes, strict=True))
        pairs = zip(written, today, strict=True)
        yield (
            [name if name in voter.classes else then.get(now, now) for name, now in pairs],
            other and then.get(other, other),
        )
