"""OpenAI's batch output and error files, from Chat Completions or from Responses."""

from collections.abc import Sequence

from dimly.files.exports.export import Export
from dimly.files.exports.opened import Opened, Part, Scalar
from dimly.files.exports.replies import Reply, export_of

FORMAT = "openai"


class _Token(Part):
    token: str
    logprob: float


class _Logprobs(Part):
    content: list[_Token] | None = None


class _Function(Part):
    arguments: str


class _Call(Part):
    function: _Function


class _Message(Part):
    content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Part):
    message: _Message
    logprobs: _Logprobs | None = None


class _Text(Part):
    text: str | None = None
    logprobs: list[_Token] | None = None


class _Output(Part):
    type: str
    content: list[_Text] | None = None
    arguments: str | None = None


class _Body(Part):
    choices: list[_Choice] | None = None
    output: list[_Output] | None = None


class _Response(Part):
    status_code: int = 200
    body: _Body | None = None


class _Result(Part):
    custom_id: Scalar
    response: _Response | None


def bookkeeping(names: Sequence[str]) -> list[str]:
    return (
        ["id", "response", "error"]
        if {"custom_id", "response", "error"} <= set(names) or set(names) - {"id"} == {"custom_id", "response"}
        else []
    )


def read(file: Opened) -> Export:
    return export_of(file, FORMAT, (_reply(*record) for record in file.records(_Result, "OpenAI")))


def _reply(place: str, result: _Result) -> Reply:
    if result.response is None or result.response.status_code != 200 or (body := result.response.body) is None:
        return Reply(place, result.custom_id, None, "a failed request")
    if body.choices:
        message, logprobs = body.choices[0].message, body.choices[0].logprobs
        text = message.tool_calls[0].function.arguments if message.tool_calls else message.content
        tokens = (logprobs and logprobs.content) or []
    else:
        parts = [part for one in body.output or () if one.type == "message" for part in one.content or ()]
        text = next(
            (one.arguments for one in body.output or () if one.arguments), "".join(part.text or "" for part in parts)
        )
        tokens = [token for part in parts for token in part.logprobs or ()]
    return Reply(place, result.custom_id, text, None, [(one.token, one.logprob) for one in tokens])
