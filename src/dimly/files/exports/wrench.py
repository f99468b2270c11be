"""Read votes from a WRENCH split, which has each item's rule outputs, with -1 where a rule did not fire."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dimly.files.cells import as_text
from dimly.files.delimited import as_utf8
from dimly.files.exports.export import Export, ExportTraits
from dimly.files.exports.export_file import AnswerLine, ExportFile, RecordModel, Scalar, merge_fields
from dimly.files.records import json_objects

FORMAT = "wrench"


class _Item(RecordModel):
    """An item, with its rules' outputs and its true label."""

    id: Scalar
    data: dict[str, Any]
    weak_labels: list[int]
    label: int | None = None


def bookkeeping(names: Sequence[str]) -> list[str]:
    """Return the keys among `names` that are not the items' data, or [] if the file is not WRENCH's."""
    return ["weak_labels", "label", "data"] if {"weak_labels", "data"} <= set(names) else []


def read(file: ExportFile) -> Export:
    """Read each rule that fired as a vote.

    The true labels are meant for evaluation, so they become gold labels only if the user asks for them.
    """
    wants_truth = file.label is not None and file.choose_question(["label"])
    names = _class_names(file.path)
    lines = []
    for place, item in file.records(_Item, "WRENCH"):
        fired = {f"rule_{j}": names.get(str(k), k) for j, k in enumerate(item.weak_labels) if k != -1}
        truth = as_text(names.get(str(item.label), item.label)) if wants_truth and item.label != -1 else None
        fields = merge_fields({"id": item.id}, item.data, "data.")
        lines += [AnswerLine(place, fields, rule, answer, gold=truth) for rule, answer in fired.items()]
        lines += [] if fired else [AnswerLine(place, fields, None, None, gold=truth)]
    answer_lines = file.collect_lines(lines, "id", ExportTraits(has_rules=True))
    answer_lines.table.notes += (
        [] if wants_truth else ["the true labels are not used; --answer label takes them as exact labels"]
    )
    return answer_lines.as_export(FORMAT, file.missing, "weak_labels")


def _class_names(path: Path) -> dict[str, Any]:
    """Return the class names by number from the `label.json` beside a split, or {} if there is none."""
    names_file = path.with_name("label.json")
    return (
        {
            str(k): name
            for _, mapping in json_objects(names_file, as_utf8(names_file, None)[0])
            for k, name in mapping.items()
        }
        if names_file.is_file()
        else {}
    )
