"""`Asker`: answers to questions, from the record where it has them. A new reply is recorded before it is used."""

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
from dimly.errors import DimlyError, option, shown
from dimly.files.cells import as_text
from dimly.files.exports.replies import CUT_OFF, FAILED, UNREAD, Reply, class_in, read_reply
from dimly.labelling.budget import Budget, Stopped
from dimly.labelling.chat import ChatModel
from dimly.labelling.questions import Questions, most_tokens_in
from dimly.labelling.responses import REJECTED
from dimly.labelling.truncation import cut_prompts
from dimly.progress import logger

Function = Callable[[list[str]], Iterable[Any]]
NO_ANSWER, NOT_ASKED = -1, -2
OFF_LIST = "a reply that names no class"
# The run stops once so many rows in a row have failed: for any reason before the first answer, or by the server.
_USELESS, _DOWN, _NEVER_UP = 20, 10, 3
# A function gets so many texts at a time. After Ctrl+C, requests in flight have so many seconds to be recorded.
_CALL, _GRACE = 32, 3.0


class Asker:
    """`answers` has each question's number among `classes`, or that it got no answer, or that it was not asked."""

    def __init__(
        self,
        llm: ChatModel | Function,
        voter: Voter,
        questions: Questions,
        budget: Budget,
        record: Record | None,
        renamed: Sequence[str] | None = None,
    ) -> None:
        """`renamed` has the present name of each of the voter's classes, where they have changed since its prompt."""
        self.llm, self.voter, self.questions, self.budget, self._record = llm, voter, questions, budget, record
        self._name_of = dict(zip(voter.classes, renamed or voter.classes, strict=True))
        self.classes = list(dict.fromkeys(self._name_of.values()))
        self._memory = llm.history if isinstance(llm, ChatModel) else History()
        self._most_tokens = llm.max_tokens if isinstance(llm, ChatModel) else 0
        history = record.read() if record else self._memory
        self.known = known_replies(history, voter, self._most_tokens)
        self.proofs = [proof for proof in history.of(Proof) if proof.voter == voter.id]
        self.answers, self.failures = np.full(len(questions.texts), NOT_ASKED), dict[int, str]()
        self.copies, self.planned = np.bincount(questions.of_row), len(questions.texts)
        self.stopped: Stopped | None = None
        self._lock, self._in_a_row = threading.Lock(), 0
        self._use_known_replies()

    def _use_known_replies(self) -> None:
        for number, id in enumerate(self.questions.ids if self.known else ()):
            if (known := self.known.get(id)) is not None:
                self._use(number, known.label, known.failure)
                if self.budget.max_cost is not None and known.most_tokens:
                    limits = most_tokens_in(self.voter, self.questions.texts[number]), known.most_tokens
                    self.budget.foresee(*np.subtract(known.usage, limits).tolist())

    def number_of(self, label: str) -> int:
        """Return the number among `classes` of one of the voter's own class names."""
        return self.classes.index(self._name_of[label])

    def record(self, *events: Event) -> None:
        """Keep events for later runs, with the voter that they are about."""
        with self._appending() as history:
            history.add(self.voter, *events)

    def ask(self, numbers: Sequence[int] | Array) -> None:
        """Ask the questions that have no reply yet. Some are left unasked only where `stopped` is set."""
        open_numbers = (int(number) for number in numbers if self.answers[number] == NOT_ASKED)
        waiting = deque(() if self.stopped else dict.fromkeys(open_numbers))
        try:
            if isinstance(self.llm, ChatModel):
                self._ask_the_server(self.llm, waiting)
            else:
                self._call(self.llm, waiting)
        except Stopped as reason:
            self.stopped = self.stopped or reason

    def _call(self, function: Function, waiting: deque[int]) -> None:
        while waiting:
            room = max(min(len(waiting), _CALL, self.budget.max_requests - self.budget.n_requests), 1)
            part = [waiting.popleft() for _ in range(room)]
            for _ in part:
                with self.budget.request(0, 0):
                    pass
            given = function([self.questions.texts[number] for number in part])
            answers = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
            if answers is None or len(answers) != len(part):
                raise DimlyError(
                    f"llm was given {len(part)} texts, and returned {shown(given)}. Return an answer for each."
                )
            self._take(
                *(
                    (number, Reply(one if isinstance(one, dict) else as_text(one)), [0, 0])
                    for number, one in zip(part, answers, strict=True)
                )
            )

    def _ask_the_server(self, model: ChatModel, waiting: deque[int]) -> None:
        stop, errors, in_order = threading.Event(), list[Exception](), threading.Lock()

        def work(until_it_answers: bool = False) -> None:
            while True:
                # Questions take the budget in their order, so that a limit cuts off the same ones in every run.
                with ExitStack() as turn:
                    turn.enter_context(in_order)
                    if stop.is_set() or not waiting or (until_it_answers and model.has_answered):
                        return
                    try:
                        text = self.questions.texts[number := waiting.popleft()]
                        self._take((number, *model.ask(self.voter, text, self.budget, stop, turn.close)))
                    except Exception as error:
                        errors.append(error)
                        stop.set()

        # One request goes alone, to learn what the server takes. Daemons let Ctrl+C end a server that hangs.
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
                deadline = time.monotonic() + _GRACE
                while self.budget.has_requests_in_flight and time.monotonic() < deadline:
                    time.sleep(0.05)
                time.sleep(0.2)
                raise
        if errors:
            raise errors[0]

    def _take(self, *replies: tuple[int, Reply, list[int] | None]) -> None:
        """Record the replies that were paid for, so that another run tries only the rest again, and use them all."""
        events = [self._event(number, reply, usage or []) for number, reply, usage in replies]
        with self._lock:
            if paid := [event for event in events if event.usage]:
                self.record(*paid)
                self.known |= {event.question: event for event in paid}
            for (number, _, _), event in zip(replies, events, strict=True):
                self._use(number, event.label, event.failure)
                self._in_a_row = self._in_a_row + 1 if event.failure in (FAILED, REJECTED) else 0
            is_asked = self.answers != NOT_ASKED
            progress = f"Asking: {self.copies[is_asked].sum():,} of {self.copies.sum():,} rows, {self.budget}"
            logger.info(progress, extra={"done": (done := int(is_asked.sum())), "total": max(self.planned, done)})
            self._check_it_is_of_use(events[-1])

    def _appending(self) -> AbstractContextManager[History]:
        return nullcontext(self._memory) if self._record is None else self._record.appending()

    def _event(self, number: int, reply: Reply, usage: list[int]) -> Asked:
        label, confidence, failure = _answer_in(reply, self.voter)
        content, question = as_text(reply.content).encode(errors="replace").decode(), self.questions.ids[number]
        return Asked(
            self.voter.id, question, content, label, confidence, failure, usage, self._most_tokens, time.time()
        )

    def _use(self, number: int, label: str | None, failure: str | None) -> None:
        self.answers[number] = NO_ANSWER if label is None else self.number_of(label)
        if failure:
            self.failures[number] = failure

    def _check_it_is_of_use(self, last: Asked) -> None:
        has_answers = bool(np.any(self.answers >= 0))
        if self._in_a_row >= (_DOWN if has_answers or last.failure == REJECTED else _NEVER_UP):
            raise Stopped(f"The server has failed on {self._in_a_row} rows in a row, with: {last.content[:300]}")
        if not has_answers and len(self.failures) >= _USELESS:
            raise Stopped(self._why_nothing(f" The last was {last.content[:300]!r}."))

    def rows_with_cut_prompts(self) -> Array:
        """Return the rows whose texts the server did not read in full."""
        replies = [self.known.get(id) for id in self.questions.ids]
        n_tokens = np.array([reply.usage[0] if reply else 0 for reply in replies])
        lengths = [len(self.voter.instructions.encode()) + len(text.encode()) for text in self.questions.texts]
        return np.flatnonzero(cut_prompts(np.array(lengths), n_tokens)[self.questions.of_row])

    def check_it_has_answers(self) -> None:
        """Raise what kept every row from an answer, if none has one."""
        if not np.any(self.answers >= 0):
            nothing_asked = "There was nothing to ask. Give a pilot some rows, or check some first."
            raise self.stopped or DimlyError(self._why_nothing() if self.failures else nothing_asked)

    def _why_nothing(self, example: str = "") -> str:
        reason = Counter(self.failures.values()).most_common(1)[0][0]
        fix = f" Raise {option('max_tokens')}, which reasoning counts toward." if reason == CUT_OFF else ""
        return f"None of {len(self.failures):,} rows got an answer, mostly for {reason}.{example}{fix}"


def _answer_in(reply: Reply, voter: Voter) -> tuple[str | None, float | None, str | None]:
    """Return a reply's class, how sure the model was, and why there is no class."""
    answer, confidence, failure = read_reply(reply, None)
    label = None if failure else class_in(answer, voter.classes)
    return label, confidence, failure or (OFF_LIST if label is None else None)


def known_replies(history: History, voter: Voter, most_tokens: int = 0) -> dict[str, Asked]:
    """Return the recorded replies by question, without the server's errors and those that could now be longer.

    One that gave no class when it came is read again, since a later dimly may understand it.
    """
    known = {}
    for question, event in history.replies[voter.id].items():
        if event.failure in (OFF_LIST, UNREAD):
            label, _, failure = _answer_in(Reply(event.content), voter)
            known[question] = replace(event, label=label, failure=failure)
        elif event.failure != FAILED and (event.failure != CUT_OFF or event.most_tokens >= most_tokens):
            known[question] = event
    return known
