"""OpenAI's batch output and error files, and plain replies: from Chat Completions, Completions or Responses."""

from collections.abc import Sequence
from typing import Any

from dimly.files.exports.export import Export
from dimly.files.exports.opened import Opened, Part, Scalar
from dimly.files.exports.replies import FAILED, REFUSED, Reply, export_of, failure_of

FORMAT = "openai"


class _Token(Part):
    token: str
    logprob: float | None = None
    bytes: list[int] | None = None


class _Logprobs(Part):
    content: list[_Token] | None = None
    # The older Completions have two lists.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None


class _Arguments(Part):
    """Of a function, or of a custom tool."""

    arguments: Any = None
    input: Any = None

    @property
    def given(self) -> Any:
        return self.input if self.arguments is None else self.arguments


class _Call(Part):
    function: _Arguments | None = None
    custom: _Arguments | None = None


class _Text(Part):
    type: str = "text"
    text: str | None = None
    logprobs: list[_Token] | None = None


class _Audio(Part):
    transcript: str = ""


class _Message(Part):
    content: str | list[_Text] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Arguments | None = None
    audio: _Audio | None = None


class _Choice(Part):
    message: _Message | None = None
    text: str = ""
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Output(_Arguments):
    type: str
    phase: str | None = None
    status: str | None = None
    content: list[_Text] | None = None


class _Incomplete(Part):
    reason: str | None = None


class Completion(Part):
    status: Scalar | None = None
    choices: list[_Choice] | None = None
    output: list[_Output] | None = None
    incomplete_details: _Incomplete | None = None


class _Response(Completion):
    status_code: int | None = None
    # An error's may be a list, or a text.
    body: Completion | list[Any] | str | None = None


class _Result(Completion):
    custom_id: Scalar
    response: _Response | None = None


def bookkeeping(names: Sequence[str]) -> list[str]:
    own = set(names)
    if "custom_id" in own and own & {"choices", "output"} and own & {"object", "model", "usage", "id"}:
        is_reply = "choices" in own or "object" in own
        return [name for name in names if name != "custom_id" and is_reply]
    is_batch = {"custom_id", "response", "error"} <= own or own - {"id"} == {"custom_id", "response"}
    return (
        ["id", "response", "error"] if is_batch else ["choices"] if own - {"error"} == {"custom_id", "choices"} else []
    )


def read(file: Opened) -> Export:
    return export_of(
        file, FORMAT, ((place, one.custom_id, _reply(one)) for place, one in file.records(_Result, "OpenAI"))
    )


def _reply(result: _Result) -> Reply:
    if result.response is None:
        return reply_in(result)
    body = result.response.body or result.response
    return (
        reply_in(body)
        if result.response.status_code in (200, None) and isinstance(body, Completion)
        else Reply(None, FAILED)
    )


def reply_in(body: Completion) -> Reply:
    if body.choices:
        return _of_a_choice(body.choices[0])
    return Reply(None, FAILED) if body.output is None else _of_a_response(body, body.output)


def _of_a_choice(choice: _Choice) -> Reply:
    message, logprobs = choice.message or _Message(content=choice.text), choice.logprobs or _Logprobs()
    parts = message.content if isinstance(message.content, list) else [_Text(text=message.content)]
    calls = [*(one.function or one.custom for one in message.tool_calls or ()), message.function_call]
    older = zip(logprobs.tokens or (), logprobs.token_logprobs or (), strict=False)
    tokens = logprobs.content or [_Token(token=token, logprob=logprob) for token, logprob in older]
    failure = REFUSED if message.refusal or _refuses(parts) else failure_of(choice.finish_reason)
    text = _text_of(parts) or (message.audio.transcript if message.audio else "")
    return Reply.of(text, [one.given for one in calls if one], failure, _pieces(tokens))


def _of_a_response(body: Completion, output: list[_Output]) -> Reply:
    """Reasoning, commentary and the calls of the server's own tools are no answer."""
    messages = [one for one in output if one.type == "message" and one.phase != "commentary"][-1:]
    parts = [part for one in messages for part in one.content or ()]
    calls = [one for one in output if one.type in ("function_call", "custom_tool_call")]
    endings = [
        body.incomplete_details and body.incomplete_details.reason,
        body.status,
        *(one.status for one in messages + calls),
    ]
    failures = (failure_of(ending) for ending in endings if isinstance(ending, str))
    failure = REFUSED if _refuses(parts) else next(filter(None, failures), None)
    tokens = [token for part in parts for token in part.logprobs or ()]
    return Reply.of(_text_of(parts), [one.given for one in calls], failure, _pieces(tokens))


def _text_of(parts: list[_Text]) -> str:
    return "".join(part.text or "" for part in parts if part.type in ("text", "output_text"))


def _refuses(parts: list[_Text]) -> bool:
    return any(part.type == "refusal" for part in parts)


def _pieces(tokens: list[_Token]) -> list[tuple[bytes, float]]:
    """A character may be split between tokens, which only their bytes show."""
    pieces = [
        (one.token.encode(errors="replace") if one.bytes is None else bytes(n % 256 for n in one.bytes), one.logprob)
        for one in tokens
        if one.logprob is not None
    ]
    return pieces if len(pieces) == len(tokens) else []
