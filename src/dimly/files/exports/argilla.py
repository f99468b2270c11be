"""Argilla's records: nested, as `to_json` writes them, or flat, as in `to_datasets` and on the hub."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from dimly.errors import DimlyError, shown
from dimly.files.exports.export import Export
from dimly.files.exports.opened import Line, Opened, Part, Scalar, with_own

FORMAT = "argilla"
_BOOKKEEPING = re.compile(
    r"(status|_server_id|inserted_at|updated_at|score|metadata|suggestions|responses|vectors?)$|(metadata|vector)\.|.*\.(responses|suggestion)\b"
)


class _Response(Part):
    value: Any = None
    user_id: Scalar | None = None
    status: str | None = None


class _Record(Part):
    id: Scalar
    fields: dict[str, Any]
    responses: dict[str, list[_Response]] = Field(default_factory=dict)


def bookkeeping(names: Sequence[str]) -> list[str]:
    is_argilla = {"fields", "responses"} <= set(names) or any(name.endswith(".responses.users") for name in names)
    return [name for name in names if is_argilla and _BOOKKEEPING.match(name)]


def read(file: Opened) -> Export:
    if "fields" not in file.names:
        file.objects = [(place, _nested(file.path, place, record)) for place, record in file.objects]
    records = list(file.records(_Record, "Argilla"))
    question = file.question(dict.fromkeys(name for _, record in records for name in record.responses))
    lines = [
        Line(
            place,
            with_own({"id": record.id}, record.fields, "fields."),
            one.user_id,
            one.value,
            None if one.status in (None, "submitted") else one.status,
        )
        for place, record in records
        for one in record.responses.get(question) or [_Response()]
    ]
    found = file.lines_of(lines, "id")
    if not any(one.status for _, record in records for one in record.responses.get(question, ())):
        found.table.notes.append(
            "this export cannot show drafts or discarded answers, so any that it has count. One with flatten=True can"
        )
    return found.as_export(FORMAT, file.missing, question)


def _nested(path: Path, place: str, record: dict[str, Any]) -> dict[str, Any]:
    """A flat record does not mark its metadata. Fields are text, so other values are taken for that."""
    responses = {}
    for name in (name for name in record if name.endswith(".responses") and record[name] is not None):
        try:
            statuses = record.get(f"{name}.status") or [None] * len(record[name])
            columns = zip(record[name], record[f"{name}.users"], statuses, strict=True)
            responses[name.removesuffix(".responses")] = [
                dict(zip(("value", "user_id", "status"), one, strict=True)) for one in columns
            ]
        except (KeyError, TypeError, ValueError):
            raise DimlyError(
                f"{path}, {place}: {shown(name)} does not match its users. Export the file again."
            ) from None
    fields = {name: value for name, value in record.items() if isinstance(value, str) and not _BOOKKEEPING.match(name)}
    return {"id": record.get("id"), "fields": fields, "responses": responses}
