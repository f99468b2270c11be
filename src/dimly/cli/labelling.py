"""`dimly label`: the only command that sends rows anywhere."""

import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dimly.checking.events import Copy, Event, Voter
from dimly.cli import runs
from dimly.cli.describing import describe
from dimly.cli.printing import collected_warnings, say, say_warnings, working
from dimly.errors import DimlyError, listed, on_command_line, shown
from dimly.estimators.base import encoder_for
from dimly.estimators.leaks import warn_of_leaks
from dimly.files.delimited import as_utf8
from dimly.files.readers import first_bytes
from dimly.files.writing import check_not_inputs, staged_folder
from dimly.jobs.dataset import Dataset, placed_in
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.job_file import as_toml, job_of
from dimly.jobs.outputs import OUTPUTS
from dimly.jobs.replies import BATCH, batch_replies
from dimly.jobs.sources.cells import in_text
from dimly.jobs.sources.voters import DescriptionsSpec
from dimly.labelling.asker import Asker, Function, known_replies
from dimly.labelling.batches import batch_files
from dimly.labelling.budget import Budget, LimitReached, money
from dimly.labelling.chat import ChatModel
from dimly.labelling.loop import Loop
from dimly.labelling.outcome import Labelling
from dimly.labelling.questions import Questions, most_tokens_in, voter_for

# About as many bytes make a token, and a plain reply has about as many tokens.
_BYTES_A_TOKEN, _USUAL_REPLY = 4, 10


@dataclass
class Plan:
    """What could be asked, of whom. Making it sends nothing, and writes nothing."""

    job: Job
    inputs: Inputs
    voter: Voter
    questions: Questions
    from_batch: list[Event]

    @classmethod
    def of(cls, job: Job, out: Path, name: str, prompt_file: Path | None, quiet: bool = False) -> "Plan":
        if not job.data or job.is_partitioned or job.model.multi_label:
            raise DimlyError("dimly label needs DATA as one file of texts, and gives each row one class.")
        check_not_inputs((out / one for one in OUTPUTS), job.inputs)
        prompt = as_utf8(prompt_file, None)[0].decode() if prompt_file and first_bytes(prompt_file) else ""
        with collected_warnings() as warnings, working("Reading"):
            job, descriptions = _described(job)
            inputs = Inputs(job, out, may_lack_labels=True)
            job.classifier()
            warn_of_leaks(inputs.X, descriptions)
        if not quiet:
            describe(inputs.dataset, inputs.kinds, inputs.given if inputs.given.sources else None)
        say_warnings(warnings)
        if not (columns := [one for one, kind in inputs.kinds.items() if kind == "text"]):
            raise DimlyError(f"{job.data} has no column of free text to send. Name it with --text.")
        questions = Questions.of({one: inputs.dataset.table.text(one) for one in columns})
        voter, history = voter_for(name, descriptions, job.other, columns, prompt), inputs.checks.history
        history.add(*(from_batch := batch_replies(history, voter, inputs.dataset, out)))
        if (earlier := sum(map(len, history.replies.values()))) and not history.replies[voter.id]:
            say(
                f"The model, prompt or classes have changed, so the {earlier:,} replies in {out} save no request.",
                "yellow",
            )
        return cls(job, inputs, voter, questions, from_batch)

    def unpaid(self, max_tokens: int) -> list[int]:
        known = known_replies(self.inputs.checks.history, self.voter, max_tokens)
        return [number for number, key in enumerate(self.questions.ids) if key not in known]

    def record(self, *more: Event) -> None:
        """Put all the replies that have been paid for into the folder's own record."""
        with collected_warnings(), self.inputs.folder.changing() as checks:
            self.inputs.bring_records(checks)
            checks.history.add(*self.from_batch, *more)

    def say_what_goes(self, where: str) -> None:
        say(
            f"The column(s) {listed(self.voter.columns, 20)} go to {shown(self.voter.name)} {where}, and no others.",
            "bold",
        )


def _described(job: Job) -> tuple[Job, dict[str, str]]:
    """The job with its classes declared. Only a pretrained model can learn from their descriptions."""
    specs = [one for one in job.source if isinstance(one, DescriptionsSpec)]
    if len(specs) != 1:
        raise DimlyError("Give one --describe FILE: a line for each class, under the header class,description.")
    descriptions = specs[0].read_from(Dataset(job))
    if unlisted := [one for one in in_text(job.classes or job.order or []) if one not in (*descriptions, job.other)]:
        raise DimlyError(f"{specs[0].file} has no description of {listed(unlisted)}. Add a line for each class.")
    if len({*descriptions, job.other} - {None}) < 2:
        raise DimlyError(f"{specs[0].file} has only one class. Add another, or name the rest with --other NAME.")
    kept = job.with_keys(source=[one for one in job.source if job.model.embed or one is not specs[0]])
    return job_of(kept.as_table() | {"classes": job.order or list(descriptions)}), descriptions


def dry_run(plan: Plan, budget: Budget, max_tokens: int, host: str | None) -> None:
    unpaid, texts = plan.unpaid(max_tokens), plan.questions.texts
    say("\nThe instructions:", "bold")
    say(plan.voter.instructions)
    say("\nThe first row, as a message of its own:", "bold")
    say(f"{texts[0][:2000]}\n")
    plan.say_what_goes(f"at {host}" if host else "at the --endpoint")
    _say_the_most(
        plan, sorted(unpaid, key=lambda number: -len(texts[number].encode()))[: budget.max_requests], budget, max_tokens
    )
    say("Nothing was sent or written.", "dim")


def _say_the_most(plan: Plan, numbers: list[int], budget: Budget, max_tokens: int) -> None:
    read, written = (
        sum(most_tokens_in(plan.voter, plan.questions.texts[one]) for one in numbers),
        max_tokens * len(numbers),
    )
    say(
        f"Of {len(plan.questions.texts):,} distinct texts, at most {len(numbers):,} are asked about: at most "
        f"{read:,} tokens in, and {written:,} out."
    )
    if budget.price is None:
        say("For the cost, add the price of a million tokens in and out, as in --price 0.15,0.6.")
        return
    most = min(budget.cost_of(read, written), np.inf if budget.max_cost is None else budget.max_cost)
    usual = min(budget.cost_of(read // _BYTES_A_TOKEN, _USUAL_REPLY * len(numbers)), most)
    say(
        f"That costs at most {money(most + 0.00005)}. With usual texts and replies, under {money(usual + 0.00005)}.",
        "bold",
    )


def write_batch(plan: Plan, provider: str, out: Path, budget: Budget, max_tokens: int) -> None:
    """Under a limit, the rows are a random sample."""
    texts, job = plan.questions.texts, plan.job
    numbers = np.random.default_rng(job.seed).permutation(plan.unpaid(max_tokens))[: budget.max_requests]
    costs = np.cumsum([budget.cost_of(most_tokens_in(plan.voter, texts[one]), max_tokens) for one in numbers])
    chosen = sorted(numbers[costs <= (np.inf if budget.max_cost is None else budget.max_cost)].tolist())
    if not chosen:
        raise DimlyError("There is nothing to ask: every row has its reply, or the limits allow no request.")
    old, written = [path.name for path in out.glob("requests-*.json*") if path.stem[9:].isdigit()], []
    with staged_folder(out, [*old, "batch.toml"]) as stage:
        for name, content in batch_files(
            provider, plan.voter, ((plan.questions.ids[one], texts[one]) for one in chosen), max_tokens
        ):
            (stage / name).write_bytes(content)
            written.append(name)
        (stage / "batch.toml").write_text(as_toml(job.with_keys(columns=plan.inputs.kinds), out), "utf-8")
    plan.record(Copy(BATCH, plan.voter.id, time.time()))
    plan.say_what_goes("once you upload the files")
    _say_the_most(plan, chosen, budget, max_tokens)
    say(f"Wrote {', '.join(written)} to {out}. Nothing was sent. With each file of results as a --votes, run:", "bold")
    flags = "--job", str(out / "batch.toml"), "--votes", "results.jsonl", "--unknown", "abstain", "--out", str(out)
    say(f"  dimly fit {shlex.join(flags)}")


def label(
    plan: Plan,
    llm: ChatModel | Function,
    out: Path,
    job_file: Path | None,
    budget: Budget,
    agreement: float,
    quiet: bool = False,
) -> Labelling:
    inputs, job = plan.inputs, plan.job
    model: Any = job.classifier()
    X = inputs.X[: len(inputs.rows)]
    with collected_warnings(), placed_in(inputs.dataset.table):
        # What would fail must do so before anything is paid for.
        encoder_for(model, X)
    if isinstance(llm, ChatModel) and llm.client:
        plan.say_what_goes(f"at {llm.host}")
    with staged_folder(out, ()):
        pass
    plan.record()
    asker = Asker(llm, plan.voter, plan.questions, budget, inputs.folder.record)
    try:
        with working("Asking"):
            (loop := Loop(asker, model, X, inputs.given, list(plan.voter.classes), agreement)).run()
    except KeyboardInterrupt:
        say(f"\nThe replies so far are kept in {out}. The same command goes on from them.")
        raise
    runs.fit(job, out, job_file, quiet, found := Labelling.of(loop, agreement))
    if found.stopped is not None:
        going_on = "No reply is lost: run the same command again to go on."
        if not isinstance(found.stopped, LimitReached):
            raise DimlyError(f"{found.stopped.message} {going_on}")
        say(f"{on_command_line(found.stopped)} {going_on} The limits count afresh in each run.", "bold yellow")
    return found
