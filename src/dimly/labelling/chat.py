"""`ChatModel`: one request to an OpenAI-compatible server, with its retries. Nothing else in dimly sends a row."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dimly.checking.events import Voter
from dimly.checking.history import History
from dimly.errors import shown
from dimly.estimators.base import whole_number
from dimly.files.exports.replies import FAILED, Reply
from dimly.labelling.budget import Budget, Stopped
from dimly.labelling.endpoint import Endpoint, Unreachable
from dimly.labelling.questions import chat_request, most_tokens_in
from dimly.labelling.responses import NO_RESPONSE, OPTIONAL, UNREACHABLE, Action, Response, rule_for

MAX_TOKENS = 300
# Tries after a fault and after a rate limit; the first pause, and the longest that is waited out, in seconds.
_TRIES, _RATE_LIMITED_TRIES, _PAUSE, _LONGEST_PAUSE = 4, 10, 0.5, 120


@dataclass(eq=False)
class ChatModel:
    """A language model behind an OpenAI-compatible endpoint. It needs the extra `llm`.

    It keeps its replies for as long as it lives, and never sends a text twice under the same prompt.

    Parameters
    ----------
    name : The model's name on the server.
    endpoint : The address that `/chat/completions` is added to. There is no default. It may end in `?api-version=`.
    key_variable : The environment variable that holds the key. By default it is `DIMLY_API_KEY`, or for OpenAI's,
        Azure's and Anthropic's own hosts their usual one.
    max_tokens : The most that a reply may have. A reasoning model needs some thousands.
    concurrency : The requests that may be in flight.
    timeout : The seconds that one may take.

    Examples
    --------
    >>> import dimly
    >>> dimly.ChatModel("qwen3", "http://127.0.0.1:8080/v1").host
    '127.0.0.1:8080'
    """

    name: str
    endpoint: str
    key_variable: str | None = None
    max_tokens: int = MAX_TOKENS
    concurrency: int = 8
    timeout: float = 120
    history: History = field(default_factory=History, init=False, repr=False)
    _refused: frozenset[str] = field(default=frozenset(), init=False, repr=False)
    has_answered: bool = field(default=False, init=False, repr=False)
    _resumes_at: float = field(default=0.0, init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("max_tokens", "concurrency"):
            whole_number(name, getattr(self, name), 1)
        self._server = Endpoint(self.endpoint, self.key_variable, self.timeout)

    @property
    def host(self) -> str:
        return self._server.host

    @property
    def client(self) -> Any:
        return self._server.client

    def ask(
        self, voter: Voter, text: str, budget: Budget, stop: threading.Event, once_afforded: Callable[[], object]
    ) -> tuple[Reply, list[int] | None]:
        """Return the reply, with its tokens read and written if it is to be kept. A fault of the run is `Stopped`."""
        refused, tries = self._refused, Counter[Action]()
        while (n_faults := tries[Action.RETRY]) < _TRIES and tries[Action.WAIT] < _RATE_LIMITED_TRIES:
            if stop.wait(max(self._resumes_at - time.monotonic(), _PAUSE * 2 ** (n_faults - 1) * bool(n_faults))):
                raise Stopped("It was interrupted.")
            with budget.request(most_tokens_in(voter, text), self.max_tokens) as usage:
                once_afforded()
                response = self._post(self._request(voter, text, refused))
                usage[:] = [most if used is None else used for most, used in zip(usage, response.usage, strict=True)]
            optional = [name for name in OPTIONAL if name not in refused]
            rule, to_give_up = rule_for(response, text, optional, self.has_answered)
            tries[rule.action] += 1
            match rule.action:
                case Action.USE if response.reply is not None:
                    self._refused, self.has_answered = self._refused | refused, True
                    return response.reply, usage
                case Action.WAIT:
                    usual = min(_PAUSE * 2 ** tries[Action.WAIT], 30)
                    self._pause(usual if response.retry_after is None else response.retry_after)
                case Action.RETRY:
                    self._pause(response.retry_after or 0)
                    # A server that cannot compile a schema may only say that it has failed, each time.
                    if response.status == 500 and n_faults and not self.has_answered:
                        refused |= {"response_format"}
                case Action.SIMPLIFY:
                    refused |= {*to_give_up}
                case Action.STOP:
                    raise Stopped(self._worded(rule.outcome, response))
                case _:
                    return Reply(response.body, rule.outcome), None
        return Reply(response.body, FAILED), None

    def _request(self, voter: Voter, text: str, refused: frozenset[str]) -> dict[str, Any]:
        request = chat_request(voter, text) | {"logprobs": True, "temperature": 0, "max_tokens": self.max_tokens}
        # Some servers read only the older name, and reasoning models only the newer.
        request |= {"max_completion_tokens": self.max_tokens} if "max_tokens" in refused else {}
        return {name: value for name, value in request.items() if name not in refused}

    def _post(self, request: dict[str, Any]) -> Response:
        try:
            return self._server.post(request)
        except Unreachable:
            return Response(NO_RESPONSE if self.has_answered else UNREACHABLE, "no connection", usage=(0, 0))

    def _worded(self, message: str, response: Response) -> str:
        key_problem = "refuses the key" if self._server.key else "asks for a key"
        details = {"host": self.host, "model": shown(self.name), "variable": self._server.variable}
        return message.format(key_problem=key_problem, body=repr(response.body[:300]), **details)

    def _pause(self, seconds: float) -> None:
        """Make all the requests wait."""
        if seconds > _LONGEST_PAUSE:
            raise Stopped(f"{self.host} asks for a pause of {seconds / 60:,.0f} minutes. Wait that long.")
        self._resumes_at = max(self._resumes_at, time.monotonic() + seconds)
