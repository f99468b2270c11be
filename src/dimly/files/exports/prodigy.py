"""Prodigy's `db-out`: choices among options, or one label that was accepted or rejected."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from dimly.errors import DimlyError
from dimly.files.cells import as_text
from dimly.files.exports.export import Export
from dimly.files.exports.opened import Line, Opened, Part, Scalar

FORMAT = "prodigy"
_FIELDS = ("id", "text", "image")


class _Task(Part):
    answer: Literal["accept", "reject", "ignore"]
    input_hash: int = Field(alias="_input_hash")
    annotator: Scalar | None = Field(None, alias="_annotator_id")
    session: Scalar | None = Field(None, alias="_session_id")
    accept: list[Scalar] | None = None
    label: Scalar | None = None
    meta: dict[str, Any] | None = None


def bookkeeping(names: Sequence[str]) -> list[str]:
    return [name for name in names if name not in _FIELDS] if {"_input_hash", "answer"} <= set(names) else []


def read(file: Opened) -> Export:
    tasks = list(file.records(_Task, "Prodigy"))
    labels = sorted({as_text(task.label) for _, task in tasks if task.accept is None} - {""})
    verdicts: dict[Any, dict[str, str]] = defaultdict(dict)
    lines, binary = [], {}
    for place, task in tasks:
        given, who = (task.meta or {}) | (task.model_extra or {}), task.annotator or task.session or file.path.stem
        fields = {name: given[name] for name in (*file.item, *file.known, *_FIELDS[1:]) if name in given}
        line = Line(place, {"_input_hash": task.input_hash} | fields, who, task.accept)
        if task.answer == "ignore" or (task.answer == "reject" and (task.accept is not None or task.label is None)):
            lines.append(line._replace(left_out="ignored" if task.answer == "ignore" else "rejected"))
        elif task.accept is None and task.label is not None:
            verdicts[task.input_hash, who][as_text(task.label)], binary[task.input_hash, who] = task.answer, line
        else:
            lines.append(line)
    lines += [binary[key]._replace(answer=_allowed(own, labels)) for key, own in verdicts.items()]
    if not any(line.answer for line in lines):
        raise DimlyError(f"{file.path} has no answer from a choice or classification view. dimly reads only those.")
    return file.lines_of(lines, "_input_hash").as_export(FORMAT, file.missing, "label" if binary else "accept")


def _allowed(verdicts: dict[str, str], labels: list[str]) -> list[str]:
    """The labels that were accepted; or else those that were not rejected."""
    accepted = [label for label, verdict in verdicts.items() if verdict == "accept"]
    return (
        accepted
        or [label for label in labels if label not in verdicts]
        or ([f"not {labels[0]}"] if len(labels) == 1 else [])
    )
