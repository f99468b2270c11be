"""Read votes from Argilla's records: nested, as from `to_json`, or flat, as from `to_datasets` and the hub."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from dimly.errors import DimlyError, short_repr
from dimly.files.exports.export import Export
from dimly.files.exports.export_file import AnswerLine, ExportFile, RecordModel, Scalar, merge_fields

FORMAT = "argilla"
# Argilla's keys that are not an item's fields.
_BOOKKEEPING = re.compile(
    r"(status|_server_id|inserted_at|updated_at|score|metadata|suggestions|responses|vectors?)$|(metadata|vector)\.|.*\.(responses|suggestion)\b"
)


class _Response(RecordModel):
    """One user's response to one question."""

    value: Any = None
    user_id: Scalar | None = None
    status: str | None = None


class _Record(RecordModel):
    """An item, with its responses listed by question."""

    id: Scalar
    fields: dict[str, Any]
    responses: dict[str, list[_Response]] = Field(default_factory=dict)


def bookkeeping(names: Sequence[str]) -> list[str]:
    """Return the columns among `names` that are not the items' data, or [] if the file is not Argilla's."""
    is_argilla = {"fields", "responses"} <= set(names) or any(name.endswith(".responses.users") for name in names)
    return [name for name in names if is_argilla and _BOOKKEEPING.match(name)]


def read(file: ExportFile) -> Export:
    """Read the responses to one question as votes, leaving out those that were not submitted."""
    if "fields" not in file.names:
        file.objects = [(place, _to_nested(file.path, place, record)) for place, record in file.objects]
    records = list(file.records(_Record, "Argilla"))
    question = file.choose_question(dict.fromkeys(name for _, record in records for name in record.responses))
    lines = [
        AnswerLine(
            place,
            merge_fields({"id": record.id}, record.fields, "fields."),
            response.user_id,
            response.value,
            None if response.status in (None, "submitted") else response.status,
        )
        for place, record in records
        for response in record.responses.get(question) or [_Response()]
    ]
    answer_lines = file.collect_lines(lines, "id")
    if not any(response.status for _, record in records for response in record.responses.get(question, ())):
        answer_lines.table.notes.append(
            "this export cannot show drafts or discarded answers, so they count as votes. Export with flatten=True "
            "to leave them out"
        )
    return answer_lines.as_export(FORMAT, file.missing, question)


def _to_nested(path: Path, place: str, record: dict[str, Any]) -> dict[str, Any]:
    """Convert a flat record to the nested form.

    A flat record does not mark its metadata. Argilla's fields are text, so values of other types are taken for
    metadata.
    """
    responses = {}
    for name in (name for name in record if name.endswith(".responses") and record[name] is not None):
        try:
            statuses = record.get(f"{name}.status") or [None] * len(record[name])
            columns = zip(record[name], record[f"{name}.users"], statuses, strict=True)
            responses[name.removesuffix(".responses")] = [
                dict(zip(("value", "user_id", "status"), values, strict=True)) for values in columns
            ]
        except (KeyError, TypeError, ValueError):
            raise DimlyError(
                f"{path}, {place}: {short_repr(name)} does not match its users. Export the file again."
            ) from None
    fields = {name: value for name, value in record.items() if isinstance(value, str) and not _BOOKKEEPING.match(name)}
    return {"id": record.get("id"), "fields": fields, "responses": responses}
