"""Read votes from OpenAI's batch output and error files, or from Chat Completions, Completions or Responses replies."""

from collections.abc import Sequence
from typing import Any

from dimly.files.exports.export import Export
from dimly.files.exports.export_file import ExportFile, RecordModel, Scalar
from dimly.files.exports.replies import FAILED, REFUSED, Reply, export_from_replies, failure_for_stop_reason

FORMAT = "openai"


class _Token(RecordModel):
    """A token of the reply, with its log-probability."""

    token: str
    logprob: float | None = None
    bytes: list[int] | None = None


class _Logprobs(RecordModel):
    """The log-probabilities of a choice's tokens."""

    content: list[_Token] | None = None
    # The older Completions API gives these two parallel lists instead.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None


class _Arguments(RecordModel):
    """The arguments of a call to a function, or the input of a call to a custom tool."""

    arguments: Any = None
    input: Any = None

    @property
    def payload(self) -> Any:
        """The arguments or the input, whichever the call has."""
        return self.input if self.arguments is None else self.arguments


class _Call(RecordModel):
    """A tool call in a chat message."""

    function: _Arguments | None = None
    custom: _Arguments | None = None


class _Text(RecordModel):
    """A part of a message's content, such as text or a refusal."""

    type: str = "text"
    text: str | None = None
    logprobs: list[_Token] | None = None


class _Audio(RecordModel):
    """A spoken reply."""

    transcript: str = ""


class _Message(RecordModel):
    """A message of the Chat Completions API."""

    content: str | list[_Text] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Arguments | None = None
    audio: _Audio | None = None


class _Choice(RecordModel):
    """One choice of the Chat Completions or Completions API."""

    message: _Message | None = None
    text: str = ""
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Output(_Arguments):
    """One output item of the Responses API, such as a message, reasoning or a tool call."""

    type: str
    phase: str | None = None
    status: str | None = None
    content: list[_Text] | None = None


class _Incomplete(RecordModel):
    """The reason why a response is incomplete."""

    reason: str | None = None


class Completion(RecordModel):
    """The body of a reply: `choices` from Chat Completions or Completions, or `output` from Responses."""

    status: Scalar | None = None
    choices: list[_Choice] | None = None
    output: list[_Output] | None = None
    incomplete_details: _Incomplete | None = None


class _Response(Completion):
    """The HTTP response to one request in a batch, or its body alone."""

    status_code: int | None = None
    # The body of an error may be a list or a string.
    body: Completion | list[Any] | str | None = None


class _Result(Completion):
    """One record of the file: a batch result, or a plain reply."""

    custom_id: Scalar
    response: _Response | None = None


def bookkeeping(names: Sequence[str]) -> list[str]:
    """Return the keys among `names` that are not the items' data, or [] if the file is not OpenAI's."""
    keys = set(names)
    if "custom_id" in keys and keys & {"choices", "output"} and keys & {"object", "model", "usage", "id"}:
        is_reply = "choices" in keys or "object" in keys
        return [name for name in names if name != "custom_id" and is_reply]
    is_batch = {"custom_id", "response", "error"} <= keys or keys - {"id"} == {"custom_id", "response"}
    return (
        ["id", "response", "error"] if is_batch else ["choices"] if keys - {"error"} == {"custom_id", "choices"} else []
    )


def read(file: ExportFile) -> Export:
    """Read each of the model's replies as a vote on the item with its `custom_id`."""
    return export_from_replies(
        file,
        FORMAT,
        ((place, record.custom_id, _reply_from_record(record)) for place, record in file.records(_Result, "OpenAI")),
    )


def _reply_from_record(result: _Result) -> Reply:
    """Extract the reply from one record of the file. An HTTP error gives a failed reply."""
    if result.response is None:
        return reply_from_completion(result)
    body = result.response.body or result.response
    return (
        reply_from_completion(body)
        if result.response.status_code in (200, None) and isinstance(body, Completion)
        else Reply(None, FAILED)
    )


def reply_from_completion(body: Completion) -> Reply:
    """Extract the reply from the body of a response, in any of the three APIs' formats."""
    if body.choices:
        return _reply_from_choice(body.choices[0])
    return Reply(None, FAILED) if body.output is None else _reply_from_output(body, body.output)


def _reply_from_choice(choice: _Choice) -> Reply:
    """Extract the reply from a choice of the Chat Completions or Completions API."""
    message, logprobs = choice.message or _Message(content=choice.text), choice.logprobs or _Logprobs()
    parts = message.content if isinstance(message.content, list) else [_Text(text=message.content)]
    calls = [*(call.function or call.custom for call in message.tool_calls or ()), message.function_call]
    legacy_tokens = zip(logprobs.tokens or (), logprobs.token_logprobs or (), strict=False)
    tokens = logprobs.content or [_Token(token=token, logprob=logprob) for token, logprob in legacy_tokens]
    failure = REFUSED if message.refusal or _has_refusal(parts) else failure_for_stop_reason(choice.finish_reason)
    text = _text_of(parts) or (message.audio.transcript if message.audio else "")
    return Reply.of(text, [call.payload for call in calls if call], failure, _token_logprobs(tokens))


def _reply_from_output(body: Completion, output: list[_Output]) -> Reply:
    """Extract the reply from the output of the Responses API.

    Reasoning, commentary and calls to the server's built-in tools are ignored.
    """
    messages = [entry for entry in output if entry.type == "message" and entry.phase != "commentary"][-1:]
    parts = [part for message in messages for part in message.content or ()]
    calls = [entry for entry in output if entry.type in ("function_call", "custom_tool_call")]
    stop_reasons = [
        body.incomplete_details and body.incomplete_details.reason,
        body.status,
        *(entry.status for entry in messages + calls),
    ]
    failures = (failure_for_stop_reason(reason) for reason in stop_reasons if isinstance(reason, str))
    failure = REFUSED if _has_refusal(parts) else next(filter(None, failures), None)
    tokens = [token for part in parts for token in part.logprobs or ()]
    return Reply.of(_text_of(parts), [call.payload for call in calls], failure, _token_logprobs(tokens))


def _text_of(parts: list[_Text]) -> str:
    """Join the text parts of a message."""
    return "".join(part.text or "" for part in parts if part.type in ("text", "output_text"))


def _has_refusal(parts: list[_Text]) -> bool:
    """Return whether a message has a part that is a refusal."""
    return any(part.type == "refusal" for part in parts)


def _token_logprobs(tokens: list[_Token]) -> list[tuple[bytes, float]]:
    """Return each token's bytes and log-probability, or [] if any token lacks a log-probability.

    Bytes are used because a character may be split between tokens.
    """
    pieces = [
        (
            token.token.encode(errors="replace") if token.bytes is None else bytes(n % 256 for n in token.bytes),
            token.logprob,
        )
        for token in tokens
        if token.logprob is not None
    ]
    return pieces if len(pieces) == len(tokens) else []
