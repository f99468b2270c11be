"""Anthropic's Message Batches results, and plain messages."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from dimly.files.exports.export import Export
from dimly.files.exports.opened import Opened, Part, Scalar
from dimly.files.exports.replies import FAILED, Reply, export_of, failure_of

FORMAT = "anthropic"


class _Block(Part):
    type: str
    text: str = ""
    input: Any = None


class _Message(Part):
    content: list[_Block] | None = None
    stop_reason: str | None = None


class _Outcome(Part):
    type: str
    message: _Message | None = None


class _Result(_Message):
    custom_id: Scalar
    result: _Outcome | None = None


def bookkeeping(names: Sequence[str]) -> list[str]:
    is_own = set(names) == {"custom_id", "result"} or {"custom_id", "content", "stop_reason"} <= set(names)
    return [name for name in names if is_own and name != "custom_id"]


def read(file: Opened) -> Export:
    return export_of(
        file, FORMAT, ((place, one.custom_id, _reply(one)) for place, one in file.records(_Result, "Anthropic"))
    )


def _reply(record: _Result) -> Reply:
    message = record if record.result is None else record.result.message
    if message is None or message.content is None:
        return Reply(None, (record.result and failure_of(record.result.type)) or FAILED)
    # Text before a search, or before more thinking, is not yet the answer.
    last = list(takewhile(lambda block: block.type == "text", reversed(message.content)))[::-1]
    calls = [block.input for block in message.content if block.type == "tool_use"]
    return Reply.of("".join(block.text for block in last), calls, failure_of(message.stop_reason))
