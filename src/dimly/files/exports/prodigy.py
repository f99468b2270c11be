"""Read votes from Prodigy's `db-out`: choices among options, or single labels that were accepted or rejected."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from dimly.errors import DimlyError
from dimly.files.cells import as_text
from dimly.files.exports.export import Export
from dimly.files.exports.export_file import AnswerLine, ExportFile, RecordModel, Scalar

FORMAT = "prodigy"
# The keys that hold an item's id and content.
_FIELDS = ("id", "text", "image")


class _Task(RecordModel):
    """One annotator's decision on one item."""

    answer: Literal["accept", "reject", "ignore"]
    input_hash: int = Field(alias="_input_hash")
    annotator: Scalar | None = Field(None, alias="_annotator_id")
    session: Scalar | None = Field(None, alias="_session_id")
    accept: list[Scalar] | None = None
    label: Scalar | None = None
    meta: dict[str, Any] | None = None


def bookkeeping(names: Sequence[str]) -> list[str]:
    """Return the keys among `names` that are not the items' data, or [] if the file is not Prodigy's."""
    return [name for name in names if name not in _FIELDS] if {"_input_hash", "answer"} <= set(names) else []


def read(file: ExportFile) -> Export:
    """Read the choices or the binary decisions as votes.

    An annotator's binary decisions on one item are merged into one answer. Ignored tasks and rejected choices are left
    out.
    """
    tasks = list(file.records(_Task, "Prodigy"))
    labels = sorted({as_text(task.label) for _, task in tasks if task.accept is None} - {""})
    decisions: dict[Any, dict[str, str]] = defaultdict(dict)
    lines, binary_lines = [], {}
    for place, task in tasks:
        task_data, annotator = (
            (task.meta or {}) | (task.model_extra or {}),
            task.annotator or task.session or file.path.stem,
        )
        fields = {
            name: task_data[name] for name in (*file.item, *file.known_columns, *_FIELDS[1:]) if name in task_data
        }
        line = AnswerLine(place, {"_input_hash": task.input_hash} | fields, annotator, task.accept)
        if task.answer == "ignore" or (task.answer == "reject" and (task.accept is not None or task.label is None)):
            lines.append(line._replace(left_out="ignored" if task.answer == "ignore" else "rejected"))
        elif task.accept is None and task.label is not None:
            decisions[task.input_hash, annotator][as_text(task.label)], binary_lines[task.input_hash, annotator] = (
                task.answer,
                line,
            )
        else:
            lines.append(line)
    lines += [
        binary_lines[key]._replace(answer=_allowed_labels(by_label, labels)) for key, by_label in decisions.items()
    ]
    if not any(line.answer for line in lines):
        raise DimlyError(f"{file.path} has no answer from a choice or classification view. dimly reads only those.")
    return file.collect_lines(lines, "_input_hash").as_export(
        FORMAT, file.missing, "label" if binary_lines else "accept"
    )


def _allowed_labels(decisions: dict[str, str], labels: list[str]) -> list[str]:
    """Return the labels that an annotator accepted, or else those that the annotator did not reject.

    If the file has only one label, X, its rejection is the class "not X".
    """
    accepted = [label for label, decision in decisions.items() if decision == "accept"]
    return (
        accepted
        or [label for label in labels if label not in decisions]
        or ([f"not {labels[0]}"] if len(labels) == 1 else [])
    )
