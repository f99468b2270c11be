"""WRENCH's splits: each item's rule outputs, with -1 where a rule did not fire. `label.json` names the classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dimly.files.cells import as_text
from dimly.files.delimited import as_utf8
from dimly.files.exports.export import Export, ExportTraits
from dimly.files.exports.opened import Line, Opened, Part, Scalar, with_own
from dimly.files.records import json_objects

FORMAT = "wrench"


class _Item(Part):
    id: Scalar
    data: dict[str, Any]
    weak_labels: list[int]
    label: int | None = None


def bookkeeping(names: Sequence[str]) -> list[str]:
    return ["weak_labels", "label", "data"] if {"weak_labels", "data"} <= set(names) else []


def read(file: Opened) -> Export:
    """The true labels are there to score a result, so they are used only when asked for."""
    wants_truth = file.label is not None and file.question(["label"])
    names = _class_names(file.path)
    lines = []
    for place, item in file.records(_Item, "WRENCH"):
        fired = {f"rule_{j}": names.get(str(k), k) for j, k in enumerate(item.weak_labels) if k != -1}
        truth = as_text(names.get(str(item.label), item.label)) if wants_truth and item.label != -1 else None
        fields = with_own({"id": item.id}, item.data, "data.")
        lines += [Line(place, fields, rule, answer, gold=truth) for rule, answer in fired.items()]
        lines += [] if fired else [Line(place, fields, None, None, gold=truth)]
    found = file.lines_of(lines, "id", ExportTraits(has_rules=True))
    found.table.notes += (
        [] if wants_truth else ["the true labels are not used; --answer label takes them as exact labels"]
    )
    return found.as_export(FORMAT, file.missing, "weak_labels")


def _class_names(path: Path) -> dict[str, Any]:
    beside = path.with_name("label.json")
    return (
        {str(k): name for _, one in json_objects(beside, as_utf8(beside, None)[0]) for k, name in one.items()}
        if beside.is_file()
        else {}
    )
