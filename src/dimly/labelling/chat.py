"""Send one text to an OpenAI-compatible server, with retries. No other part of dimly sends rows to a language model."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dimly.checking.events import Voter
from dimly.checking.history import History
from dimly.errors import short_repr
from dimly.estimators.base import whole_number
from dimly.files.exports.replies import FAILED, Reply
from dimly.labelling.budget import Budget, Stopped
from dimly.labelling.endpoint import Endpoint, Unreachable
from dimly.labelling.questions import chat_request, max_input_tokens
from dimly.labelling.responses import NO_RESPONSE, OPTIONAL, UNREACHABLE, Action, Response, match_rule

# The default limit on the tokens of a reply.
MAX_TOKENS = 300
# How often a request is tried when it fails, and when it is rate limited.
_TRIES, _RATE_LIMITED_TRIES = 4, 10
# The first pause of the exponential backoff, and the longest pause that a server may ask for, in seconds.
_PAUSE, _LONGEST_PAUSE = 0.5, 120


@dataclass(eq=False)
class ChatModel:
    """A language model behind an OpenAI-compatible endpoint. It needs the extra `llm`.

    Without a record, the object keeps its replies in memory, and does not ask for them again under the same prompt.

    Parameters
    ----------
    name : The model's name on the server.
    endpoint : The base URL, to which `/chat/completions` is added. There is no default. It may end in `?api-version=`.
    key_variable : The environment variable that holds the API key. The default is `DIMLY_API_KEY`, or the
        provider's usual variable for the hosts of OpenAI, Azure and Anthropic.
    max_tokens : The maximum number of tokens in a reply. A reasoning model needs a few thousand.
    concurrency : The maximum number of simultaneous requests.
    timeout : The time limit for one request, in seconds.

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
    # The request options that this server has rejected, which later requests leave out.
    _refused: frozenset[str] = field(default=frozenset(), init=False, repr=False)
    has_answered: bool = field(default=False, init=False, repr=False)
    _resumes_at: float = field(default=0.0, init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("max_tokens", "concurrency"):
            whole_number(name, getattr(self, name), 1)
        self._server = Endpoint(self.endpoint, self.key_variable, self.timeout)

    @property
    def host(self) -> str:
        """The endpoint's host name, with its port if the URL has one."""
        return self._server.host

    @property
    def client(self) -> Any:
        """The `openai` client, which is created on first use."""
        return self._server.client

    def ask(
        self, voter: Voter, text: str, budget: Budget, stop: threading.Event, once_afforded: Callable[[], object]
    ) -> tuple[Reply, list[int] | None]:
        """Send one text under the voter's prompt, and return the reply with its input and output token counts.

        Failures and rate limits are retried with backoff, and options that the server rejects are dropped. The counts
        are None for a failure that should not be recorded. Raise Stopped if the whole run cannot go on, or if `stop` is
        set. `once_afforded` is called whenever the budget for a try has been reserved.
        """
        refused, tries = self._refused, Counter[Action]()
        while (n_faults := tries[Action.RETRY]) < _TRIES and tries[Action.WAIT] < _RATE_LIMITED_TRIES:
            if stop.wait(max(self._resumes_at - time.monotonic(), _PAUSE * 2 ** (n_faults - 1) * bool(n_faults))):
                raise Stopped("It was interrupted.")
            with budget.reserve(max_input_tokens(voter, text), self.max_tokens) as usage:
                once_afforded()
                response = self._post(self._build_request(voter, text, refused))
                usage[:] = [
                    reserved if used is None else used for reserved, used in zip(usage, response.usage, strict=True)
                ]
            optional = [name for name in OPTIONAL if name not in refused]
            rule, to_drop = match_rule(response, text, optional, self.has_answered)
            tries[rule.action] += 1
            match rule.action:
                case Action.USE if response.reply is not None:
                    self._refused, self.has_answered = self._refused | refused, True
                    return response.reply, usage
                case Action.WAIT:
                    backoff = min(_PAUSE * 2 ** tries[Action.WAIT], 30)
                    self._pause(backoff if response.retry_after is None else response.retry_after)
                case Action.RETRY:
                    self._pause(response.retry_after or 0)
                    # A server that cannot compile the JSON schema may just return 500 every time, so try without it.
                    if response.status == 500 and n_faults and not self.has_answered:
                        refused |= {"response_format"}
                case Action.SIMPLIFY:
                    refused |= {*to_drop}
                case Action.STOP:
                    raise Stopped(self._format_error(rule.outcome, response))
                case _:
                    return Reply(response.body, rule.outcome), None
        return Reply(response.body, FAILED), None

    def _build_request(self, voter: Voter, text: str, refused: frozenset[str]) -> dict[str, Any]:
        """Return the request body for a text, without the `refused` options."""
        request = chat_request(voter, text) | {"logprobs": True, "temperature": 0, "max_tokens": self.max_tokens}
        # Some servers read only the older name, and reasoning models only the newer.
        request |= {"max_completion_tokens": self.max_tokens} if "max_tokens" in refused else {}
        return {name: value for name, value in request.items() if name not in refused}

    def _post(self, request: dict[str, Any]) -> Response:
        """Send a request. A failed connection is fatal only if the server has never answered."""
        try:
            return self._server.post(request)
        except Unreachable:
            return Response(NO_RESPONSE if self.has_answered else UNREACHABLE, "no connection", usage=(0, 0))

    def _format_error(self, message: str, response: Response) -> str:
        """Fill in the placeholders of a rule's error message."""
        key_problem = "refuses the key" if self._server.key else "asks for a key"
        details = {"host": self.host, "model": short_repr(self.name), "variable": self._server.variable}
        return message.format(key_problem=key_problem, body=repr(response.body[:300]), **details)

    def _pause(self, seconds: float) -> None:
        """Delay the next request of every thread by `seconds`, or raise Stopped if that is too long."""
        if seconds > _LONGEST_PAUSE:
            raise Stopped(f"{self.host} asks for a pause of {seconds / 60:,.0f} minutes. Wait that long.")
        self._resumes_at = max(self._resumes_at, time.monotonic() + seconds)
