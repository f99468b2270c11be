"""OpenAI's batch output and error files, and plain completions, from Chat Completions or from Responses."""

from collections.abc import Sequence

from dimly.files.exports.export import Export
from dimly.files.exports.opened import Opened, Part, Scalar
from dimly.files.exports.replies import CUT_OFF, FAILED, REFUSED, Reply, export_of

FORMAT = "openai"


class _Token(Part):
    token: str
    logprob: float
    bytes: list[int] | None = None


class _Logprobs(Part):
    content: list[_Token] | None = None


class _Function(Part):
    arguments: str


class _Call(Part):
    function: _Function


class _Message(Part):
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Part):
    message: _Message
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Text(Part):
    text: str | None = None
    logprobs: list[_Token] | None = None


class _Output(Part):
    type: str
    content: list[_Text] | None = None
    arguments: str | None = None


class Completion(Part):
    status: Scalar | None = None
    choices: list[_Choice] | None = None
    output: list[_Output] | None = None


class _Response(Completion):
    status_code: int = 200
    body: Completion | None = None


class _Result(Completion):
    custom_id: Scalar
    response: _Response | None = None


def bookkeeping(names: Sequence[str]) -> list[str]:
    if {"custom_id", "choices"} <= set(names) and {"object", "model", "usage", "id"} & set(names):
        return [name for name in names if name != "custom_id"]
    is_batch = {"custom_id", "response", "error"} <= set(names) or set(names) - {"id"} == {"custom_id", "response"}
    return ["id", "response", "error"] if is_batch else ["choices"] if set(names) == {"custom_id", "choices"} else []


def read(file: Opened) -> Export:
    return export_of(
        file, FORMAT, ((place, one.custom_id, _reply(one)) for place, one in file.records(_Result, "OpenAI"))
    )


def _reply(result: _Result) -> Reply:
    if result.response is None:
        return reply_in(result)
    return (
        reply_in(result.response.body or result.response) if result.response.status_code == 200 else Reply(None, FAILED)
    )


def reply_in(body: Completion) -> Reply:
    if body.choices:
        message, logprobs = body.choices[0].message, body.choices[0].logprobs
        text = message.tool_calls[0].function.arguments if message.tool_calls else message.content
        tokens = (logprobs and logprobs.content) or []
        ending = "content_filter" if message.refusal else body.choices[0].finish_reason
        failure = {"length": CUT_OFF, "content_filter": REFUSED}.get(ending or "")
    elif body.output is not None:
        parts = [part for one in body.output if one.type == "message" for part in one.content or ()]
        text = next((one.arguments for one in body.output if one.arguments), "".join(part.text or "" for part in parts))
        tokens = [token for part in parts for token in part.logprobs or ()]
        failure = CUT_OFF if body.status == "incomplete" else None
    else:
        return Reply(None, FAILED)
    # A character may be split between tokens, which only their bytes show.
    pieces = (
        one.token.encode(errors="replace") if one.bytes is None else bytes(n % 256 for n in one.bytes) for one in tokens
    )
    return Reply(text, failure, list(zip(pieces, (one.logprob for one in tokens), strict=True)))
