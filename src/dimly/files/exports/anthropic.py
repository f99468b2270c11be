"""Anthropic's Message Batches results."""

from collections.abc import Sequence
from typing import Any

from dimly.files.exports.export import Export
from dimly.files.exports.opened import Opened, Part, Scalar
from dimly.files.exports.replies import Reply, export_of

FORMAT = "anthropic"


class _Block(Part):
    type: str
    text: str = ""
    input: dict[str, Any] | None = None


class _Message(Part):
    content: list[_Block]
    stop_reason: str | None = None


class _Outcome(Part):
    type: str
    message: _Message | None = None


class _Result(Part):
    custom_id: Scalar
    result: _Outcome


def bookkeeping(names: Sequence[str]) -> list[str]:
    return ["result"] if set(names) == {"custom_id", "result"} else []


def read(file: Opened) -> Export:
    return export_of(file, FORMAT, (_reply(*record) for record in file.records(_Result, "Anthropic")))


def _reply(place: str, record: _Result) -> Reply:
    message = record.result.message
    if record.result.type != "succeeded" or message is None or message.stop_reason == "refusal":
        return Reply(place, record.custom_id, None, "a failed request")
    calls = [block.input for block in message.content if block.type == "tool_use"]
    return Reply(place, record.custom_id, calls[0] if calls else "".join(block.text for block in message.content))
