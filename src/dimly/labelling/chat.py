"""`ChatModel`: one request to an OpenAI-compatible server, with its retries. Nothing else in dimly sends a row."""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from dimly.checking.events import Voter
from dimly.checking.history import History
from dimly.errors import DimlyError, needs_extra, shown, worded
from dimly.estimators.base import whole_number
from dimly.files.exports.openai import Completion, reply_in
from dimly.files.exports.replies import FAILED, Reply
from dimly.labelling.budget import Budget, Stopped
from dimly.labelling.questions import chat_request, most_tokens_in
from dimly.loopback import is_loopback

KEY, MAX_TOKENS = "DIMLY_API_KEY", 300
TOO_LONG, REJECTED = "a text past the model's context", "a rejected request"
# A provider's usual variable is read for its own host alone.
_PROVIDERS = {"api.openai.com": "OPENAI_API_KEY", "api.anthropic.com": "ANTHROPIC_API_KEY"}
# The client adds headers from the environment, which may be meant for another host.
_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent"}
# What a server may refuse, by the words for it in a refusal, in the order of giving it up.
_OPTIONAL = {
    "logprobs": "logprob",
    "temperature": "temperature",
    "response_format": "response.?format|schema|grammar",
    "max_tokens": "max_completion_tokens",
}
_PAST_THE_CONTEXT = re.compile("context.?(length|size|window)|too long|too many tokens|input token count", re.I)
_SPENT = re.compile("insufficient_quota|credit balance", re.I)
# Tries after a fault and after a rate limit; the first pause, and the longest that is waited out, in seconds.
_TRIES, _RATE_LIMITED_TRIES, _PAUSE, _LONGEST_PAUSE = 4, 10, 0.5, 120


@dataclass(eq=False)
class ChatModel:
    """A language model behind an OpenAI-compatible endpoint. It needs the extra `llm`.

    It keeps its replies for as long as it lives, and never sends a text twice under the same prompt.

    Parameters
    ----------
    name : The model's name on the server.
    endpoint : The address that `/chat/completions` is added to. There is no default.
    key_variable : The environment variable that holds the key. By default it is `DIMLY_API_KEY`, or for OpenAI's and
        Anthropic's own hosts their usual one.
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
        where = worded("The endpoint", "--endpoint")
        try:
            parts = urlsplit(self.endpoint if isinstance(self.endpoint, str) else "")
            is_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_address = False
        if not is_address or not self.endpoint.isprintable():
            raise DimlyError(f"{where} is no address. Give one such as http://127.0.0.1:8080/v1; there is no default.")
        if "@" in parts.netloc or parts.query:
            raise DimlyError(f"{where} holds a password or a query. Take it out, and put any key in {KEY}.")

    @property
    def host(self) -> str:
        return urlsplit(self.endpoint).netloc

    @property
    def _variable(self) -> str:
        usual = _PROVIDERS.get(self.host, KEY) if self.endpoint.startswith("https") and not os.environ.get(KEY) else KEY
        return self.key_variable or usual

    @property
    def _key(self) -> str:
        key = os.environ.get(self._variable, "").strip()
        if self.key_variable and not key:
            # The name is not shown, since it may be the key itself.
            raise DimlyError(
                f"{worded('key_variable', '--key-variable')} names no variable that is set. "
                "Give the name of one, and not the key."
            )
        if not re.fullmatch("[!-~]*", key):
            raise DimlyError(f"{self._variable} holds a space or an odd character. Set it to the key alone.")
        return key

    @cached_property
    def client(self) -> Any:
        try:
            import openai
        except ImportError:
            raise DimlyError(needs_extra("Asking a model", "llm")) from None
        key, address = self._key, self.endpoint.rstrip("/").removesuffix("/chat/completions")

        def with_own_headers(request: Any) -> None:
            for name in set(request.headers) - _HEADERS:
                del request.headers[name]
            request.headers.update({"Authorization": f"Bearer {key}"} if key else {})

        # A proxy from the environment must not be sent what is meant for this machine.
        is_local = is_loopback(str(urlsplit(self.endpoint).hostname))
        http = openai.DefaultHttpxClient(
            follow_redirects=False, trust_env=not is_local, event_hooks={"request": [with_own_headers]}
        )
        return openai.OpenAI(base_url=address, api_key="unused", max_retries=0, timeout=self.timeout, http_client=http)

    def ask(
        self, voter: Voter, text: str, budget: Budget, stop: threading.Event, once_afforded: Callable[[], object]
    ) -> tuple[Reply, list[int] | None]:
        """The reply, with its tokens read and written where it was paid for. A fault of the whole run is `Stopped`."""
        refused, faults, waits = self._refused, 0, 0
        while faults < _TRIES and waits < _RATE_LIMITED_TRIES:
            if stop.wait(max(self._resumes_at - time.monotonic(), _PAUSE * 2 ** (faults - 1) * bool(faults))):
                raise Stopped("It was interrupted.")
            with budget.request(most_tokens_in(voter, text), self.max_tokens) as usage:
                once_afforded()
                status, said, headers = self._post(self._request(voter, text, refused), usage)
                if status == 200 and (reply := _reply_in(said, usage)) is not None:
                    self._refused, self.has_answered = self._refused | refused, True
                    return reply, usage
            self._check_it_can_go_on(status, said)
            if status == 429:
                waits += 1
                self._pause(_seconds_in(headers.get("retry-after", ""), min(_PAUSE * 2**waits, 30)))
            elif status in (0, 200, 408, 409) or status >= 500:
                faults += 1
                self._pause(_seconds_in(headers.get("retry-after", ""), 0))
            elif status == 413 or _PAST_THE_CONTEXT.search(said):
                return Reply(said, TOO_LONG), None
            elif (fewer := refused | self._to_give_up(said, refused)) != refused:
                refused = fewer
            else:
                return Reply(said, REJECTED), None
        return Reply(said, FAILED), None

    def _request(self, voter: Voter, text: str, refused: frozenset[str]) -> dict[str, Any]:
        request = chat_request(voter, text) | {"logprobs": True, "temperature": 0, "max_tokens": self.max_tokens}
        # Some servers read only the older name, and reasoning models only the newer.
        request |= {"max_completion_tokens": self.max_tokens} if "max_tokens" in refused else {}
        return {name: value for name, value in request.items() if name not in refused}

    def _post(self, request: dict[str, Any], usage: list[int]) -> tuple[int, str, Any]:
        """The status, or 0 where none came; the body, without the key; and the headers."""
        import openai

        headers: Any
        try:
            status, said, headers = 200, self.client.post("/chat/completions", body=request, cast_to=str), {}
        except openai.APIStatusError as error:
            status, said, headers, usage[:] = error.status_code, error.response.text, error.response.headers, [0, 0]
        except openai.APIConnectionError as error:
            # Any other request that broke off may still be billed.
            if type(error.__cause__).__name__ == "ConnectError":
                usage[:] = 0, 0
                if not self.has_answered:
                    raise Stopped(
                        f"{self.host} cannot be reached. Check the address, and that the server runs."
                    ) from None
            return 0, "no reply in time" if isinstance(error, openai.APITimeoutError) else "a broken connection", {}
        key = self._key
        # A short key is a placeholder, and may be a part of any word.
        return status, said.replace(key, "[key]") if len(key) > 7 else said, headers

    def _check_it_can_go_on(self, status: int, said: str) -> None:
        if status == 402 or (status != 200 and _SPENT.search(said)):
            raise Stopped(f"The quota at {self.host} is spent. Add credit there.")
        if status == 401 or (status == 403 and not self.has_answered):
            problem = "refuses the key" if self._key else "asks for a key"
            raise Stopped(f"{self.host} {problem}. Put a valid one in the environment variable {self._variable}.")
        if 300 <= status < 400:
            raise Stopped(f"{self.host} redirects the request, which is never followed. Give the final address.")
        if status in (404, 405):
            raise Stopped(
                f"{self.host} has no model {shown(self.name)}, or no chat at this path, which often ends in /v1. "
                f"It says: {said[:300]}"
            )

    def _to_give_up(self, said: str, refused: frozenset[str]) -> set[str]:
        """What a refusal names. Until a request has worked, it may be anything."""
        kept = [name for name in _OPTIONAL if name not in refused]
        named = {name for name in kept if re.search(_OPTIONAL[name], said, re.I)}
        return named or set(kept[: not self.has_answered])

    def _pause(self, seconds: float) -> None:
        """All the requests wait."""
        if seconds > _LONGEST_PAUSE:
            raise Stopped(f"{self.host} asks for a pause of {seconds / 60:,.0f} minutes. Wait that long.")
        self._resumes_at = max(self._resumes_at, time.monotonic() + seconds)


def _reply_in(said: str, usage: list[int]) -> Reply | None:
    """It corrects `usage` to what the server reports."""
    try:
        body = Completion.model_validate_json(said)
    except ValidationError:
        return None
    stated = getattr(body, "usage", None)
    for i, name in enumerate(("prompt_tokens", "completion_tokens")):
        if isinstance(stated, dict) and isinstance(stated.get(name), int) and stated[name] >= 0:
            usage[i] = stated[name]
    return reply_in(body) if body.choices else None


def _seconds_in(retry_after: str, otherwise: float) -> float:
    readings: tuple[Callable[[str], float], ...] = (
        float,
        lambda date: parsedate_to_datetime(date).timestamp() - time.time(),
    )
    for read in readings:
        with suppress(ValueError):
            return max(0.0, read(retry_after))
    return otherwise
