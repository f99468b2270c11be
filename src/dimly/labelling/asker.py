"""Get a language model's answers, reusing recorded replies and recording each new reply before it is used."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.checking.events import Asked, Event, Proof, Voter
from dimly.checking.history import History
from dimly.checking.record import Record
from dimly.errors import DimlyError, option, short_repr
from dimly.files.cells import as_text
from dimly.files.exports.replies import CUT_OFF, FAILED, REPLY_WITHOUT_ANSWER, Reply, find_class, read_reply
from dimly.labelling.budget import Budget, Stopped
from dimly.labelling.chat import ChatModel
from dimly.labelling.questions import Questions, max_input_tokens
from dimly.labelling.responses import REJECTED
from dimly.labelling.truncation import detect_truncation
from dimly.progress import logger

# A user's function that stands in for a language model. It returns one answer for each text.
AnswerFunction = Callable[[list[str]], Iterable[Any]]
# The values in `Asker.answers` for a question that got no usable answer, and for one that has not been asked.
NO_ANSWER, NOT_ASKED = -1, -2
# The reason for failure of a reply that is not one of the classes.
OFF_LIST = "a reply that names no class"
# A run stops after this many failures of any kind without a single answer.
_MAX_FAILURES_WITHOUT_ANSWER = 20
# It also stops after this many consecutive server errors, or after the second number if there is no answer yet.
_MAX_SERVER_ERRORS, _MAX_SERVER_ERRORS_AT_START = 10, 3
# The number of texts in one call of a user's function.
_FUNCTION_BATCH_SIZE = 32
# After Ctrl+C, requests in flight have this many seconds to finish and be recorded.
_GRACE_SECONDS = 3.0


class Asker:
    """Asks a language model or a function to classify texts within a budget, and keeps the answers.

    Attributes
    ----------
    answers : For each question, the index of its answer in `classes`, or `NO_ANSWER` or `NOT_ASKED`.
    failures : Why a question got no answer, by question index.
    rows_per_question : For each question, the number of rows that have its text.
    known : The recorded replies, by question id.
    n_planned : How many questions are expected to be asked in all.
    stopped : Why no more can be asked, or None.
    """

    def __init__(
        self,
        llm: ChatModel | AnswerFunction,
        voter: Voter,
        questions: Questions,
        budget: Budget,
        record: Record | None,
        renamed: Sequence[str] | None = None,
    ) -> None:
        """Load the voter's recorded replies. Without a `record`, replies are kept only in memory.

        `renamed` has the current name of each of the voter's classes, if they were renamed after its prompt was
        written.
        """
        self.llm, self.voter, self.questions, self.budget, self._record = llm, voter, questions, budget, record
        self._current_name = dict(zip(voter.classes, renamed or voter.classes, strict=True))
        self.classes = list(dict.fromkeys(self._current_name.values()))
        self._memory = llm.history if isinstance(llm, ChatModel) else History()
        self._max_tokens = llm.max_tokens if isinstance(llm, ChatModel) else 0
        history = record.read() if record else self._memory
        self.known = known_replies(history, voter, self._max_tokens)
        self.proofs = [proof for proof in history.of(Proof) if proof.voter == voter.id]
        self.answers, self.failures = np.full(len(questions.texts), NOT_ASKED), dict[int, str]()
        self.rows_per_question, self.n_planned = np.bincount(questions.of_row), len(questions.texts)
        self.stopped: Stopped | None = None
        self._lock, self._n_consecutive_errors = threading.Lock(), 0
        self._use_known_replies()

    def _use_known_replies(self) -> None:
        """Fill in the answers from recorded replies, and tell the budget if any exceeded its token limits."""
        for number, id in enumerate(self.questions.ids if self.known else ()):
            if (reply := self.known.get(id)) is not None:
                self._set_answer(number, reply.label, reply.failure)
                if self.budget.max_cost is not None and reply.most_tokens:
                    limits = max_input_tokens(self.voter, self.questions.texts[number]), reply.most_tokens
                    self.budget.note_excess(*np.subtract(reply.usage, limits).tolist())

    def class_index(self, label: str) -> int:
        """Return the index in `classes` of a class name as the voter's prompt has it."""
        return self.classes.index(self._current_name[label])

    def record(self, *events: Event) -> None:
        """Append events to the record for later runs, together with the voter that they are about."""
        with self._appending() as history:
            history.add(self.voter, *events)

    def ask(self, numbers: Sequence[int] | Array) -> None:
        """Ask the questions with the indices `numbers`, skipping those that have already been asked.

        If a limit or a fault ends the run, the remaining questions stay unasked and `stopped` says why.
        """
        open_numbers = (int(number) for number in numbers if self.answers[number] == NOT_ASKED)
        waiting = deque(() if self.stopped else dict.fromkeys(open_numbers))
        try:
            if isinstance(self.llm, ChatModel):
                self._ask_server(self.llm, waiting)
            else:
                self._ask_function(self.llm, waiting)
        except Stopped as reason:
            self.stopped = self.stopped or reason

    def _ask_function(self, function: AnswerFunction, waiting: deque[int]) -> None:
        """Pass the waiting questions to a user's function in batches. Each text counts as one request."""
        while waiting:
            batch_size = max(
                min(len(waiting), _FUNCTION_BATCH_SIZE, self.budget.max_requests - self.budget.n_requests), 1
            )
            batch = [waiting.popleft() for _ in range(batch_size)]
            # Count the requests first, so that the limit stops the run before the call.
            for _ in batch:
                with self.budget.reserve(0, 0):
                    pass
            returned = function([self.questions.texts[number] for number in batch])
            answers = list(returned) if isinstance(returned, Iterable) and not isinstance(returned, str) else None
            if answers is None or len(answers) != len(batch):
                raise DimlyError(
                    f"llm was given {len(batch)} texts, and returned {short_repr(returned)}. Return an answer for each."
                )
            self._record_replies(
                *(
                    (number, Reply(answer if isinstance(answer, dict) else as_text(answer)), [0, 0])
                    for number, answer in zip(batch, answers, strict=True)
                )
            )

    def _ask_server(self, model: ChatModel, waiting: deque[int]) -> None:
        """Send the waiting questions to the server from a pool of threads, and re-raise the first error."""
        stop, errors, in_order = threading.Event(), list[Exception](), threading.Lock()

        def work(until_it_answers: bool = False) -> None:
            """Ask questions until none is left or the run stops. With `until_it_answers`, stop at the first reply."""
            while True:
                # Hold the lock until the budget is reserved, so that a limit cuts off the same questions in every run.
                with ExitStack() as turn:
                    turn.enter_context(in_order)
                    if stop.is_set() or not waiting or (until_it_answers and model.has_answered):
                        return
                    try:
                        text = self.questions.texts[number := waiting.popleft()]
                        self._record_replies((number, *model.ask(self.voter, text, self.budget, stop, turn.close)))
                    except Exception as error:
                        errors.append(error)
                        stop.set()

        # Start with one thread, to learn which options the server accepts.
        # The threads are daemons, so that Ctrl+C works even if the server hangs.
        for alone in (True, False) if waiting and model.client else ():
            threads = [
                threading.Thread(target=work, args=[alone], daemon=True)
                for _ in range(1 if alone else model.concurrency)
            ]
            try:
                for thread in threads:
                    thread.start()
                for thread in threads:
                    thread.join()
            except BaseException:
                stop.set()
                deadline = time.monotonic() + _GRACE_SECONDS
                while self.budget.has_requests_in_flight and time.monotonic() < deadline:
                    time.sleep(0.05)
                time.sleep(0.2)
                raise
        if errors:
            raise errors[0]

    def _record_replies(self, *replies: tuple[int, Reply, list[int] | None]) -> None:
        """Record and apply replies, each given as a question index, a `Reply` and its token usage.

        A reply without usage stands for a failed request. It is not recorded, so a later run asks that question again.
        """
        events = [self._make_event(number, reply, usage or []) for number, reply, usage in replies]
        with self._lock:
            if paid := [event for event in events if event.usage]:
                self.record(*paid)
                self.known |= {event.question: event for event in paid}
            for (number, _, _), event in zip(replies, events, strict=True):
                self._set_answer(number, event.label, event.failure)
                self._n_consecutive_errors = (
                    self._n_consecutive_errors + 1 if event.failure in (FAILED, REJECTED) else 0
                )
            is_asked = self.answers != NOT_ASKED
            progress = (
                f"Asking: {self.rows_per_question[is_asked].sum():,} of {self.rows_per_question.sum():,} rows, "
                f"{self.budget}"
            )
            logger.info(progress, extra={"done": (done := int(is_asked.sum())), "total": max(self.n_planned, done)})
            self._stop_if_failing(events[-1])

    def _appending(self) -> AbstractContextManager[History]:
        """Return a context for appending events to the record, or to memory if there is no record."""
        return nullcontext(self._memory) if self._record is None else self._record.appending()

    def _make_event(self, number: int, reply: Reply, usage: list[int]) -> Asked:
        """Parse a reply to the question `number`, and return it as an `Asked` event."""
        label, confidence, failure = _parse_reply(reply, self.voter)
        content, question = as_text(reply.content).encode(errors="replace").decode(), self.questions.ids[number]
        return Asked(self.voter.id, question, content, label, confidence, failure, usage, self._max_tokens, time.time())

    def _set_answer(self, number: int, label: str | None, failure: str | None) -> None:
        """Store a question's answer, or the reason why it has none."""
        self.answers[number] = NO_ANSWER if label is None else self.class_index(label)
        if failure:
            self.failures[number] = failure

    def _stop_if_failing(self, last: Asked) -> None:
        """Raise Stopped if the server keeps failing, or if many replies have come without a single answer."""
        has_answers = bool(np.any(self.answers >= 0))
        if self._n_consecutive_errors >= (
            _MAX_SERVER_ERRORS if has_answers or last.failure == REJECTED else _MAX_SERVER_ERRORS_AT_START
        ):
            raise Stopped(
                f"The server has failed on {self._n_consecutive_errors} rows in a row, with: {last.content[:300]}"
            )
        if not has_answers and len(self.failures) >= _MAX_FAILURES_WITHOUT_ANSWER:
            raise Stopped(self._describe_failures(f" The last was {last.content[:300]!r}."))

    def find_truncated_rows(self) -> Array:
        """Return the positions of the rows whose prompts the server silently truncated."""
        replies = [self.known.get(id) for id in self.questions.ids]
        n_tokens = np.array([reply.usage[0] if reply else 0 for reply in replies])
        lengths = [len(self.voter.instructions.encode()) + len(text.encode()) for text in self.questions.texts]
        return np.flatnonzero(detect_truncation(np.array(lengths), n_tokens)[self.questions.of_row])

    def check_has_answers(self) -> None:
        """Raise DimlyError with the cause if no question has an answer."""
        if not np.any(self.answers >= 0):
            nothing_asked = "There was nothing to ask. Give a pilot some rows, or check some first."
            raise self.stopped or DimlyError(self._describe_failures() if self.failures else nothing_asked)

    def _describe_failures(self, example: str = "") -> str:
        """Return a message with the commonest reason why no row got an answer."""
        reason = Counter(self.failures.values()).most_common(1)[0][0]
        fix = f" Raise {option('max_tokens')}, since reasoning tokens count towards it." if reason == CUT_OFF else ""
        return f"None of {len(self.failures):,} rows got an answer, mostly for {reason}.{example}{fix}"


def _parse_reply(reply: Reply, voter: Voter) -> tuple[str | None, float | None, str | None]:
    """Return a reply's class, the model's confidence, and the reason for failure. Each may be None."""
    answer, confidence, failure = read_reply(reply, None)
    label = None if failure else find_class(answer, voter.classes)
    return label, confidence, failure or (OFF_LIST if label is None else None)


def known_replies(history: History, voter: Voter, most_tokens: int = 0) -> dict[str, Asked]:
    """Return the voter's reusable recorded replies, by question id.

    Failed requests are left out, and so are replies that were cut off at a lower token limit than `most_tokens`. A
    reply that gave no class when it arrived is parsed again, since a newer version of dimly may understand it.
    """
    known = {}
    for question, event in history.replies[voter.id].items():
        if event.failure in (OFF_LIST, REPLY_WITHOUT_ANSWER):
            label, _, failure = _parse_reply(Reply(event.content), voter)
            known[question] = replace(event, label=label, failure=failure)
        elif event.failure != FAILED and (event.failure != CUT_OFF or event.most_tokens >= most_tokens):
            known[question] = event
    return known
