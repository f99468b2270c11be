"""`label`: ask a language model about a job's rows, and publish the labels. Nothing else in a project sends a row."""

import time
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.checking.events import Copy, Event, Labelled, Price
from dimly.checking.rows import packed
from dimly.diagnosis.sources.voter_accuracy import CHECKS
from dimly.diagnosis.verdict.sentences import how_right
from dimly.errors import DimlyError, again_with, counted, for_shell, shown, warn
from dimly.estimators.base import encoder_for
from dimly.files.writing import staged_folder
from dimly.input_checks.leaks import warn_of_leaks
from dimly.jobs.asking import Asking, Request, with_described_classes
from dimly.jobs.dataset import placed_in
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.job_file import as_toml
from dimly.jobs.replies import BATCH, batch_replies, voter_names
from dimly.jobs.result import Result, has_exact_label
from dimly.jobs.screening import reason_to_stop
from dimly.labelling.asker import NO_ANSWER, Asker, Function
from dimly.labelling.budget import Budget, LimitReached, Stopped
from dimly.labelling.chat import ChatModel
from dimly.labelling.loop import Loop
from dimly.labelling.outcome import Labelling
from dimly.labelling.questions import most_tokens_in
from dimly.labelling.quote import Quote
from dimly.labelling.request_files import request_files, request_paths
from dimly.labelling.truncation import cut_in_words
from dimly.project import running
from dimly.project.turn import Turn
from dimly.supervision.evidence import resolve

_GOING_ON = "No reply is lost: run the same command again to go on."
_TRY_FIRST = (
    "No row is checked yet, so nothing can show how good this model is. To find out before paying for all, add "
    "--pilot 50, and check a few dozen rows with: dimly review {}."
)
_FREE_DESCRIPTIONS = " The descriptions alone give labels at no cost: dimly fit DATA --describe FILE --embed."


class Labeller:
    """One run of `label` on a folder. Making it reads the job, and neither sends nor writes anything."""

    def __init__(
        self, turn: Turn, job: Job, request: Request, budget: Budget, max_tokens: int, pilot: int | None
    ) -> None:
        self.turn, self.budget, self.max_tokens = turn, budget, max_tokens
        self._stopped: Stopped | None = None
        self._why_useless = ""
        turn.check_not_overwritten(job)
        self.job, lines = with_described_classes(job)
        self.inputs = inputs = turn.folder.read_inputs(self.job, may_lack_labels=True)
        self.job.classifier()
        warn_of_leaks(inputs.X, inputs.classes(history := inputs.checks.history))
        turn.listener.table_read(inputs.dataset, inputs.kinds, inputs.given if inputs.given.sources else None)
        self.asking = Asking.of(inputs, request, lines)
        self._pilot = None if pilot is None else self.asking.pilot(pilot)
        self._from_batch = batch_replies(history, self.asking.voter, inputs.dataset, turn.path)
        history.add(*self._from_batch)
        self._naming = self.asking.naming(request.name)
        if budget.price is not None:
            self._naming.append(Price(self.asking.voter.id, *budget.price, time.time()))
        earlier = sum(map(len, history.replies.values()))
        if earlier and not history.replies[self.asking.voter.id] and request.name is None:
            warn(
                f"The model, prompt, columns or classes have changed, so the {earlier:,} replies in {turn.path} save "
                "no request."
            )
        if not earlier and pilot is None and not has_exact_label(inputs.y, len(inputs.rows)).any():
            turn.listener.note(
                _TRY_FIRST.format(for_shell(turn.path)) + (_FREE_DESCRIPTIONS if not job.model.embed else "")
            )

    def _unpaid(self) -> list[int]:
        """Return the questions that this run could have to pay for."""
        numbers = self.asking.unpaid(self.max_tokens)
        return numbers if self._pilot is None else sorted({*numbers} & {*self._pilot.tolist()})

    def quote(self, host: str | None) -> Quote:
        """Return the prompt, and the most that asking could cost."""
        texts = self.asking.questions.texts
        longest = sorted(self._unpaid(), key=lambda number: -len(texts[number].encode()))
        return self._quote(longest[: self.budget.max_requests], f"at {host}" if host else "at the --endpoint")

    def _quote(self, numbers: list[int], where: str) -> Quote:
        return Quote.of(self.asking.voter, self.asking.questions, numbers, self.budget, self.max_tokens, where)

    def write_requests(self, provider: str) -> Quote:
        """Write files of requests for a provider's batch service. Under a limit, their rows are a random sample."""
        voter, questions, budget, folder = self.asking.voter, self.asking.questions, self.budget, self.turn.path
        numbers = np.random.default_rng(self.job.seed).permutation(self._unpaid())
        numbers = numbers[: budget.max_requests]
        costs = np.cumsum([budget.cost_of(most_tokens_in(voter, questions.texts[i]), self.max_tokens) for i in numbers])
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

    def _record_paid_replies(self, *more: Event) -> None:
        """Put the replies from other folders and from a batch's results into this folder's own record."""
        with warnings.catch_warnings(action="ignore"), self.turn.folder.appending(self.inputs) as checks:
            self.inputs.bring_records(checks)
            checks.history.add(*self._from_batch, *self._naming, *more)

    def ask(self, llm: ChatModel | Function, agreement: float, regardless: bool) -> Result:
        """Ask the pilot's questions, or until the agreement is shown or the run must stop. Then fit and publish."""
        inputs, voter = self.inputs, self.asking.voter
        model: Any = self.job.classifier()
        X = inputs.X[: len(inputs.rows)]
        with warnings.catch_warnings(action="ignore"), placed_in(inputs.dataset.table):
            # What would fail must do so before anything is paid for.
            encoder_for(model, X)
        if isinstance(llm, ChatModel) and llm.client:
            self.turn.listener.note(self._quote([], f"at {llm.host}").what_goes)
        self._record_paid_replies()
        asker = Asker(llm, voter, self.asking.questions, self.budget, inputs.record, inputs.renamed(voter.classes))
        loop = Loop(asker, model, X, inputs.given, list(asker.classes), agreement)
        try:
            if self._pilot is not None:
                asker.planned = len(self._pilot)
                asker.ask(self._pilot)
            elif loop.needs_new_proof and not regardless and (reason := reason_to_stop(inputs, asker)):
                self._why_useless = reason
            else:
                loop.run()
        except KeyboardInterrupt:
            self.turn.listener.note(
                f"The replies so far are kept in {self.turn.path}. The same command goes on from them."
            )
            raise
        self._stopped = asker.stopped
        if len(cut := asker.rows_with_cut_prompts()):
            warn(cut_in_words([" / ".join(inputs.rows.cells(row)) for row in cut]))
        if self._why_useless and (runs := inputs.checks.history.of(Labelled)):
            # Labels that follow a useless model must not stand, and no digest is empty.
            asker.record(replace(runs[-1], inputs="", time=time.time()))
        if self._pilot is not None or self._why_useless:
            return self._publish_as_votes(asker)
        self._labelling = Labelling.of(loop, agreement)
        result = running.run(self.turn, self.job, self._finished, quiet=True)
        result.labelling = self._labelling
        return result

    def _publish_as_votes(self, asker: Asker) -> Result:
        """Fit the folder with the replies as one more voter, and claim no agreement."""
        asker.check_it_has_answers()
        result = running.run(self.turn, self.job, quiet=True)
        if self._pilot is not None:
            self.turn.listener.note(self._pilot_in_words(asker, result))
        return result

    def _pilot_in_words(self, asker: Asker, result: Result) -> str:
        """Say what a pilot has cost, how right the model is on the checks, and how to go on."""
        assert result.inputs is not None
        name = voter_names(result.inputs.checks.history, result.inputs.dataset).get(asker.voter.id)
        n_asked, n_answered = (asker.copies[asker.answers >= least].sum() for least in (NO_ANSWER, 0))
        said = f"The pilot of {shown(name)} has answers for {n_answered:,} of {counted(n_asked, 'row')}."
        said += f" This run made {self.budget}."
        voters = [] if result.diagnosis is None else result.diagnosis.voters.to_dict("records")
        for voter in (voter for voter in voters if (voter["annotator"], voter["measured_by"]) == (name, CHECKS)):
            said += f" It is {how_right(voter)}, from {counted(voter['checks'], 'check')}."
        return f"{said} Without --pilot, the same command goes on from these replies."

    def check_it_was_not_cut_short(self) -> None:
        """Raise what stopped the asking, or warn of the user's own limit. The results are written either way."""
        if self._why_useless:
            fix = "Try another model or prompt with --pilot." + (_FREE_DESCRIPTIONS if not self.job.model.embed else "")
            raise DimlyError(
                f"It stopped early. {self._why_useless} {fix} To go on regardless, {again_with('regardless')}"
            )
        if self._stopped is not None:
            if not isinstance(self._stopped, LimitReached):
                raise DimlyError(f"{self._stopped.message} {_GOING_ON}")
            warn(f"{self._stopped.message} {_GOING_ON} The limits count afresh in each run.")

    def _finished(self, inputs: Inputs) -> list[Event]:
        """Return the event that holds the results to the labels whose agreement was shown."""
        if inputs.rows.frame.id != self.inputs.rows.frame.id:
            raise DimlyError(f"{self.job.data} changed while the model was asked. {_GOING_ON}")
        codes, classes = pd.factorize(self._labelling.labels)
        evidence = resolve(inputs.y, len(inputs.y), other=self.job.other)
        exact = np.array([*evidence.classes, None], dtype=object)[evidence.exact_labels()[: len(inputs.rows)]]
        self._labelling = found = self._labelling.overruled_by(exact)
        cost, *shown_in_words = found.sentences()
        digest, labels = inputs.digest(inputs.checks.history), packed(codes.astype("<i2"))
        event = Labelled(
            inputs.rows.frame.id, digest, list(classes), labels, found.summary(), [*shown_in_words, cost], time.time()
        )
        return [inputs.rows.frame, event]
