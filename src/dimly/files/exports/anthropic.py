"""Anthropic's Message Batches results."""

from collections.abc import Sequence
from typing import Any

from dimly.files.exports.export import Export
from dimly.files.exports.opened import Opened, Part, Scalar
from dimly.files.exports.replies import CUT_OFF, FAILED, REFUSED, Reply, export_of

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
    return export_of(
        file, FORMAT, ((place, one.custom_id, _reply(one)) for place, one in file.records(_Result, "Anthropic"))
    )


def _reply(record: _Result) -> Reply:
    if record.result.type != "succeeded" or (message := record.result.message) is None:
        return Reply(None, FAILED)
    calls = [block.input for block in message.content if block.type == "tool_use"]
    failures = {"refusal": REFUSED, "max_tokens": CUT_OFF, "model_context_window_exceeded": CUT_OFF}
    content = calls[0] if calls else "".join(block.text for block in message.content)
    return Reply(content, failures.get(message.stop_reason or ""))
