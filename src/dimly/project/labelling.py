"""`label`: ask a language model about a job's rows, and publish the labels. Nothing else in a project sends a row."""

import time
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.checking.events import Copy, Event, Labelled
from dimly.checking.rows import packed
from dimly.errors import DimlyError, warn
from dimly.estimators.base import encoder_for
from dimly.files.writing import staged_folder
from dimly.input_checks.leaks import warn_of_leaks
from dimly.jobs.asking import Asking, with_described_classes
from dimly.jobs.dataset import placed_in
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.job_file import as_toml
from dimly.jobs.replies import BATCH, batch_replies
from dimly.jobs.result import Result
from dimly.labelling.asker import Asker, Function
from dimly.labelling.budget import Budget, LimitReached
from dimly.labelling.chat import ChatModel
from dimly.labelling.loop import Loop
from dimly.labelling.outcome import Labelling
from dimly.labelling.questions import most_tokens_in
from dimly.labelling.quote import Quote
from dimly.labelling.request_files import request_files, request_paths
from dimly.project import running
from dimly.project.turn import Turn
from dimly.supervision.evidence import resolve

_GOING_ON = "No reply is lost: run the same command again to go on."


class Labeller:
    """One run of `label` on a folder. Making it reads the job, and neither sends nor writes anything."""

    def __init__(self, turn: Turn, job: Job, name: str, prompt: str, budget: Budget, max_tokens: int) -> None:
        self.turn, self.budget, self.max_tokens = turn, budget, max_tokens
        turn.check_not_overwritten(job)
        self.job, lines = with_described_classes(job)
        self.inputs = inputs = turn.folder.read_inputs(self.job, may_lack_labels=True)
        self.job.classifier()
        warn_of_leaks(inputs.X, inputs.classes(history := inputs.checks.history))
        turn.listener.table_read(inputs.dataset, inputs.kinds, inputs.given if inputs.given.sources else None)
        self.asking = Asking.of(inputs, name, lines, prompt)
        self._from_batch = batch_replies(history, self.asking.voter, inputs.dataset, turn.path)
        history.add(*self._from_batch)
        if (earlier := sum(map(len, history.replies.values()))) and not history.replies[self.asking.voter.id]:
            warn(
                f"The model, prompt or classes have changed, so the {earlier:,} replies in {turn.path} save no request."
            )

    def quote(self, host: str | None) -> Quote:
        """Return the prompt, and the most that asking could cost."""
        texts = self.asking.questions.texts
        longest = sorted(self.asking.unpaid(self.max_tokens), key=lambda number: -len(texts[number].encode()))
        return self._quote(longest[: self.budget.max_requests], f"at {host}" if host else "at the --endpoint")

    def _quote(self, numbers: list[int], where: str) -> Quote:
        return Quote.of(self.asking.voter, self.asking.questions, numbers, self.budget, self.max_tokens, where)

    def write_requests(self, provider: str) -> Quote:
        """Write files of requests for a provider's batch service. Under a limit, their rows are a random sample."""
        voter, questions, budget, folder = self.asking.voter, self.asking.questions, self.budget, self.turn.path
        numbers = np.random.default_rng(self.job.seed).permutation(self.asking.unpaid(self.max_tokens))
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
            checks.history.add(*self._from_batch, *more)

    def ask(self, llm: ChatModel | Function, agreement: float) -> Result:
        """Ask until the agreement is shown or a limit is reached, and then fit and publish."""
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
            loop.run()
        except KeyboardInterrupt:
            self.turn.listener.note(
                f"The replies so far are kept in {self.turn.path}. The same command goes on from them."
            )
            raise
        self._labelling = Labelling.of(loop, agreement)
        result = running.run(self.turn, self.job, self._finished, quiet=True)
        result.labelling = self._labelling
        return result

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


def check_it_was_not_cut_short(labelling: Labelling | None) -> None:
    """Raise the fault that stopped the asking, or warn of the user's own limit. The results are written either way."""
    if labelling is not None and (stopped := labelling.stopped) is not None:
        if not isinstance(stopped, LimitReached):
            raise DimlyError(f"{stopped.message} {_GOING_ON}")
        warn(f"{stopped.message} {_GOING_ON} The limits count afresh in each run.")
