"""Read votes from Anthropic's Message Batches results, or from plain messages with a `custom_id`."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from dimly.files.exports.export import Export
from dimly.files.exports.export_file import ExportFile, RecordModel, Scalar
from dimly.files.exports.replies import FAILED, Reply, export_from_replies, failure_for_stop_reason

FORMAT = "anthropic"


class _Block(RecordModel):
    """A block of a message's content, such as text or a tool call."""

    type: str
    text: str = ""
    input: Any = None


class _Message(RecordModel):
    """A message from the model."""

    content: list[_Block] | None = None
    stop_reason: str | None = None


class _Outcome(RecordModel):
    """The outcome of one request in a batch, with a message if it succeeded."""

    type: str
    message: _Message | None = None


class _Result(_Message):
    """One record of the file: a batch result, or a plain message."""

    custom_id: Scalar
    result: _Outcome | None = None


def bookkeeping(names: Sequence[str]) -> list[str]:
    """Return the keys among `names` that are not the items' data, or [] if the file is not Anthropic's."""
    is_anthropic = set(names) == {"custom_id", "result"} or {"custom_id", "content", "stop_reason"} <= set(names)
    return [name for name in names if is_anthropic and name != "custom_id"]


def read(file: ExportFile) -> Export:
    """Read each of the model's replies as a vote on the item with its `custom_id`."""
    return export_from_replies(
        file,
        FORMAT,
        ((place, record.custom_id, _extract_reply(record)) for place, record in file.records(_Result, "Anthropic")),
    )


def _extract_reply(record: _Result) -> Reply:
    """Extract a record's reply: its tool call or its final text, and any failure."""
    message = record if record.result is None else record.result.message
    if message is None or message.content is None:
        return Reply(None, (record.result and failure_for_stop_reason(record.result.type)) or FAILED)
    # Text before a search, or before more thinking, is not yet the answer.
    final_text_blocks = list(takewhile(lambda block: block.type == "text", reversed(message.content)))[::-1]
    calls = [block.input for block in message.content if block.type == "tool_use"]
    return Reply.of(
        "".join(block.text for block in final_text_blocks), calls, failure_for_stop_reason(message.stop_reason)
    )
