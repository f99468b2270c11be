"""Implements `dimly label`: asks a language model about a job's rows, and publishes the labels.

Apart from the naming of clusters, no other command sends rows anywhere.
"""

import time
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.checking.events import Copy, Event, Labelled, Price
from dimly.checking.rows import to_base64
from dimly.diagnosis.sources.voter_accuracy import CHECKS
from dimly.diagnosis.verdict.sentences import accuracy_phrase
from dimly.errors import DimlyError, format_count, rerun_hint, shell_join, short_repr, warn
from dimly.estimators.base import encoder_for
from dimly.files.writing import staged_folder
from dimly.input_checks.leaks import warn_of_leaks
from dimly.jobs.asking import LabelRequest, PromptedModel, with_described_classes
from dimly.jobs.dataset import locating_errors
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.job_file import as_toml
from dimly.jobs.replies import BATCH, batch_replies, voter_names
from dimly.jobs.result import Result, has_exact_label
from dimly.jobs.screening import reason_to_stop
from dimly.labelling.asker import NO_ANSWER, AnswerFunction, Asker
from dimly.labelling.budget import Budget, LimitReached, Stopped
from dimly.labelling.chat import ChatModel
from dimly.labelling.loop import LabellingLoop
from dimly.labelling.outcome import Labelling
from dimly.labelling.questions import max_input_tokens
from dimly.labelling.quote import Quote
from dimly.labelling.request_files import request_files, request_paths
from dimly.labelling.truncation import describe_truncation
from dimly.project import running
from dimly.project.command_context import CommandContext
from dimly.supervision.evidence import resolve_evidence

# Advice that is added to the messages of a run.
_RESUME_ADVICE = "No reply is lost: run the same command again to continue."
_PILOT_ADVICE = (
    "No row is checked yet, so nothing can show how good this model is. To find out before paying for all rows, "
    "add --pilot 50, and check a few dozen rows with: dimly review {}."
)
_DESCRIPTIONS_ADVICE = " The descriptions alone give labels at no cost: dimly fit DATA --describe FILE --embed."


class Labeller:
    """One run of `dimly label` on a project folder.

    The constructor reads the job and builds the prompt, but sends and writes nothing. Then call `quote` for a dry run,
    `write_requests` for a batch API, or `ask`.
    """

    def __init__(
        self,
        context: CommandContext,
        job: Job,
        request: LabelRequest,
        budget: Budget,
        max_tokens: int,
        pilot: int | None,
    ) -> None:
        self.context, self.budget, self.max_tokens = context, budget, max_tokens
        self._stopped: Stopped | None = None
        self._why_useless = ""
        context.check_not_overwritten(job)
        self.job, descriptions = with_described_classes(job)
        self.inputs = inputs = context.folder.read_inputs(self.job, may_lack_labels=True)
        self.job.make_classifier()
        warn_of_leaks(inputs.X, inputs.classes(history := inputs.checks.history))
        context.listener.table_read(
            inputs.dataset, inputs.kinds, inputs.job_sources if inputs.job_sources.sources else None
        )
        self.asking = PromptedModel.of(inputs, request, descriptions)
        self._pilot = None if pilot is None else self.asking.pilot_questions(pilot)
        self._batch_replies = batch_replies(history, self.asking.voter, inputs.dataset, context.path)
        history.add(*self._batch_replies)
        self._voter_events = self.asking.naming_events(request.name)
        if budget.price is not None:
            self._voter_events.append(Price(self.asking.voter.id, *budget.price, time.time()))
        n_earlier_replies = sum(map(len, history.replies.values()))
        if n_earlier_replies and not history.replies[self.asking.voter.id] and request.name is None:
            warn(
                f"The model, prompt, columns or classes have changed, so the {n_earlier_replies:,} replies in "
                f"{context.path} cannot be reused."
            )
        if not n_earlier_replies and pilot is None and not has_exact_label(inputs.y, len(inputs.rows)).any():
            context.listener.note(
                _PILOT_ADVICE.format(shell_join(context.path)) + (_DESCRIPTIONS_ADVICE if not job.model.embed else "")
            )

    def _unanswered_questions(self) -> list[int]:
        """Return the indices of the questions that still need a reply, limited to the pilot's in a pilot run."""
        numbers = self.asking.unpaid_questions(self.max_tokens)
        return numbers if self._pilot is None else sorted({*numbers} & {*self._pilot.tolist()})

    def quote(self, host: str | None) -> Quote:
        """Return a quote with an example prompt and the run's maximum cost, which assumes the longest texts."""
        texts = self.asking.questions.texts
        longest = sorted(self._unanswered_questions(), key=lambda number: -len(texts[number].encode()))
        return self._quote(longest[: self.budget.max_requests], f"at {host}" if host else "at the --endpoint")

    def _quote(self, numbers: list[int], where: str) -> Quote:
        """Return a quote for the questions with these indices. `where` says where they would be sent."""
        return Quote.of(self.asking.voter, self.asking.questions, numbers, self.budget, self.max_tokens, where)

    def write_requests(self, provider: str) -> Quote:
        """Write request files for a provider's batch API and a job file, `batch.toml`, and return their quote.

        If a limit on requests or cost excludes some rows, those that are written are a random sample.
        """
        voter, questions, budget, folder = self.asking.voter, self.asking.questions, self.budget, self.context.path
        numbers = np.random.default_rng(self.job.seed).permutation(self._unanswered_questions())
        numbers = numbers[: budget.max_requests]
        costs = np.cumsum(
            [budget.cost_of(max_input_tokens(voter, questions.texts[i]), self.max_tokens) for i in numbers]
        )
        chosen = sorted(numbers[costs <= (np.inf if budget.max_cost is None else budget.max_cost)].tolist())
        if not chosen:
            raise DimlyError("There is nothing to ask: every row has its reply, or the limits allow no request.")
        texts, written = ((questions.ids[i], questions.texts[i]) for i in chosen), []
        with staged_folder(folder, [*(path.name for path in request_paths(folder)), "batch.toml"]) as stage:
            for name, content in request_files(provider, voter, texts, self.max_tokens):
                (stage / name).write_bytes(content)
                written.append(name)
            (stage / "batch.toml").write_text(as_toml(self.job.with_keys(columns=self.inputs.kinds), folder), "utf-8")
        self._record_paid_replies(Copy(BATCH, voter.id, time.time()))
        return replace(self._quote(chosen, "once you upload the files"), files=written)

    def _record_paid_replies(self, *events: Event) -> None:
        """Add replies from other folders and batch results, the voter's name and price, and `events` to the record."""
        with warnings.catch_warnings(action="ignore"), self.context.folder.appending(self.inputs) as checks:
            self.inputs.import_other_records(checks)
            checks.history.add(*self._batch_replies, *self._voter_events, *events)

    def ask(self, llm: ChatModel | AnswerFunction, agreement: float, regardless: bool) -> Result:
        """Send rows to the language model, then fit the job, publish the results and return them.

        A pilot sends only its own rows. A full run sends rows until the target `agreement` is proved or the run must
        stop. Unless `regardless`, it first tries the model on checked rows, and stops if the model is not useful. After
        a pilot or such a stop, the replies only count as votes. Call `report_early_stop` afterwards.
        """
        inputs, voter = self.inputs, self.asking.voter
        model: Any = self.job.make_classifier()
        X = inputs.X[: len(inputs.rows)]
        with warnings.catch_warnings(action="ignore"), locating_errors(inputs.dataset.table):
            # Build the encoder now, so that any error comes before a paid request.
            encoder_for(model, X)
        if isinstance(llm, ChatModel) and llm.client:
            self.context.listener.note(self._quote([], f"at {llm.host}").columns_sentence)
        self._record_paid_replies()
        asker = Asker(llm, voter, self.asking.questions, self.budget, inputs.record, inputs.renamed(voter.classes))
        loop = LabellingLoop(asker, model, X, inputs.job_sources, list(asker.classes), agreement)
        try:
            if self._pilot is not None:
                asker.n_planned = len(self._pilot)
                asker.ask(self._pilot)
            elif loop.needs_new_proof and not regardless and (reason := reason_to_stop(inputs, asker)):
                self._why_useless = reason
            else:
                loop.run()
        except KeyboardInterrupt:
            self.context.listener.note(
                f"The replies so far are kept in {self.context.path}. Run the same command to continue."
            )
            raise
        self._stopped = asker.stopped
        if len(truncated_rows := asker.find_truncated_rows()):
            warn(describe_truncation([" / ".join(inputs.rows.id_cells(row)) for row in truncated_rows]))
        if self._why_useless and (runs := inputs.checks.history.of(Labelled)):
            # Invalidate the last run's labels, which follow a useless model: an empty digest matches no inputs.
            asker.record(replace(runs[-1], inputs="", time=time.time()))
        if self._pilot is not None or self._why_useless:
            return self._publish_as_votes(asker)
        self._labelling = Labelling.of(loop, agreement)
        result = running.run(self.context, self.job, self._labelling_events, quiet=True)
        result.labelling = self._labelling
        return result

    def _publish_as_votes(self, asker: Asker) -> Result:
        """Fit and publish the job with the replies as one more voter, without claiming any agreement with the model."""
        asker.check_has_answers()
        result = running.run(self.context, self.job, quiet=True)
        if self._pilot is not None:
            self.context.listener.note(self._describe_pilot(asker, result))
        return result

    def _describe_pilot(self, asker: Asker, result: Result) -> str:
        """Return a message on a pilot's answers and cost, the model's accuracy on the checks, and how to continue."""
        assert result.inputs is not None
        name = voter_names(result.inputs.checks.history, result.inputs.dataset).get(asker.voter.id)
        n_asked, n_answered = (
            asker.rows_per_question[asker.answers >= lowest_code].sum() for lowest_code in (NO_ANSWER, 0)
        )
        message = f"The pilot of {short_repr(name)} has answers for {n_answered:,} of {format_count(n_asked, 'row')}."
        message += f" This run made {self.budget}."
        voters = [] if result.diagnosis is None else result.diagnosis.voters.to_dict("records")
        for voter in (voter for voter in voters if (voter["annotator"], voter["measured_by"]) == (name, CHECKS)):
            message += f" It is {accuracy_phrase(voter)}, from {format_count(voter['checks'], 'check')}."
        return f"{message} Without --pilot, the same command continues from these replies."

    def report_early_stop(self) -> None:
        """Raise DimlyError if `ask` stopped early on a failure or a useless model, or warn if it hit the user's limit.

        `ask` has already written the results in either case.
        """
        if self._why_useless:
            fix = "Try another model or prompt with --pilot." + (
                _DESCRIPTIONS_ADVICE if not self.job.model.embed else ""
            )
            raise DimlyError(
                f"It stopped early. {self._why_useless} {fix} To go on regardless, {rerun_hint('regardless')}"
            )
        if self._stopped is not None:
            if not isinstance(self._stopped, LimitReached):
                raise DimlyError(f"{self._stopped.message} {_RESUME_ADVICE}")
            warn(f"{self._stopped.message} {_RESUME_ADVICE} The limits apply to each run separately.")

    def _labelling_events(self, inputs: Inputs) -> list[Event]:
        """Return the events that fix the run's labels in the record, so that the results deliver exactly those labels.

        They are the labels whose agreement with the language model was measured. Exact labels still override them.
        """
        if inputs.rows.frame.id != self.inputs.rows.frame.id:
            raise DimlyError(f"{self.job.data} changed while the model was asked. {_RESUME_ADVICE}")
        codes, classes = pd.factorize(self._labelling.labels)
        evidence = resolve_evidence(inputs.y, len(inputs.y), other=self.job.other)
        exact = np.array([*evidence.classes, None], dtype=object)[evidence.exact_labels()[: len(inputs.rows)]]
        self._labelling = labelling = self._labelling.overruled_by(exact)
        cost_sentence, *agreement_sentences = labelling.sentences()
        digest, labels = inputs.digest(inputs.checks.history), to_base64(codes.astype("<i2"))
        event = Labelled(
            inputs.rows.frame.id,
            digest,
            list(classes),
            labels,
            labelling.summary(),
            [*agreement_sentences, cost_sentence],
            time.time(),
        )
        return [inputs.rows.frame, event]
