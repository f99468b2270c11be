"""Label Studio's exports. Its JSON tasks are first laid out as its CSV is: a line for each annotation."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from dimly.arrays import Array
from dimly.errors import DimlyError, listed
from dimly.files.exports.export import Export, Lines
from dimly.files.exports.long import annotator_of, key_of_items
from dimly.files.exports.opened import Opened, Part, Scalar, named
from dimly.files.records import table_of_objects
from dimly.files.table import Table

FORMAT = "label-studio"
WORKER = "annotator"
_BOOKKEEPING = ["id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement", "history"]
_BOOKKEEPING += ["was_cancelled", "ground_truth"]
SPELLINGS = _BOOKKEEPING
# A result with one of these concerns a span, a box or a polygon, and not the whole task.
_REGION = {"start", "x", "points", "rle", "sequence", "ranges"}
# So many tasks with several annotations show which columns are the task's own.
_ENOUGH_SHARED = 10


class _Result(Part):
    from_name: str = "label"
    value: dict[str, Any] = Field(default_factory=dict)


class _Annotation(Part):
    completed_by: Scalar | dict[str, Any] | None = "unknown"
    was_cancelled: bool | None = False
    ground_truth: bool | None = False
    created_at: Scalar | None = None
    updated_at: Scalar | None = None
    result: list[_Result] | None = None


class _Task(Part):
    id: Scalar
    data: dict[str, Any] = Field(default_factory=dict)
    annotations: list[_Annotation] | None = None
    completions: list[_Annotation] | None = None


def bookkeeping(names: Sequence[str]) -> list[str]:
    if _has_tasks(names):
        return [name for name in names if name != "id"]
    return [name for name in names if name in _BOOKKEEPING[1:]] if {"annotation_id", "annotator"} <= set(names) else []


def _has_tasks(names: Sequence[str]) -> bool:
    return "id" in names and bool({"annotations", "completions"} & set(names)) and "annotation_id" not in names


def has_choices(table: Table) -> bool:
    quoted = (cell for name in table.names for cell in table.text(name)[:200] if cell and cell.startswith("{"))
    return any('"choices"' in cell or '"taxonomy"' in cell for cell in quoted)


def read(file: Opened) -> Export:
    if is_nested := _has_tasks(file.names):
        file.table, label, fields = _table_of_tasks(file)
    # A task's fields may be named anything, such as "item" or "user". Only Label Studio's own names say what is what.
    table = file.table
    annotator = file.annotator or (WORKER if WORKER in table.names else annotator_of(file))
    shared = [name for name in table.names if name in file.known and name not in (annotator, *file.options.where)]
    # The user's own id joins before Label Studio's number for the task.
    key = ["data.id"] if "id" in file.known and "data.id" in table.names else shared
    key = file.item or key or (["id"] if "id" in table.names else key_of_items(file) or ["id"])
    if not is_nested:
        label, fields = _question_and_fields(file, key, annotator)
    answers, left_out = _answers(table, label), file.rejections("was_cancelled")
    gold = np.full(len(table), None)
    if "ground_truth" in table.names:
        is_gold = (
            (table.text("ground_truth") == "true") & pd.isna(left_out) & ["|" not in (one or "|") for one in answers]
        )
        gold, answers = np.where(is_gold, answers, gold), np.where(is_gold, gold, answers)
    times = table.text(time) if (time := named(table.names, ("updated_at", "created_at"))) else None
    own = {name: name for name in (*key, *fields)}
    lines = Lines(table, key, own, table.keys([annotator]), answers, left_out, gold, file.scores, times)
    return lines.as_export(FORMAT, file.missing, label)


def _table_of_tasks(file: Opened) -> tuple[Table, str, list[str]]:
    """The table, its column of answers, and the tasks' own fields."""
    rows, controls, fields, n_regions = [], dict[str, None](), dict[str, Any](), 0
    for place, task in file.records(_Task, "Label Studio"):
        # A field of the user's may share a name with one of Label Studio's.
        data = {f"data.{name}" if name in _BOOKKEEPING else name: value for name, value in task.data.items()}
        fields |= data
        for one in task.annotations or task.completions or [_Annotation()]:
            who = one.completed_by
            choices = [part for part in one.result or () if {"choices", "taxonomy"} & set(part.value)]
            whole = {part.from_name: part.value for part in choices if not _REGION & set(part.value)}
            controls = controls | dict.fromkeys(whole)
            n_regions = n_regions + len(choices) - len(whole)
            own = {
                "id": task.id,
                "annotator": who.get("email") or who.get("id") if isinstance(who, dict) else who,
                "was_cancelled": bool(one.was_cancelled),
                "ground_truth": bool(one.ground_truth),
                "updated_at": one.updated_at or one.created_at,
            }
            rows.append((place, data | own, whole))
    if not controls:
        raise DimlyError(
            f"{file.path} has no answer from a Choices or Taxonomy control on a whole task. dimly reads only those."
        )
    columns = {f"answer.{name}" if name in fields or name in _BOOKKEEPING else name: name for name in controls}
    label = file.question(columns, "answer.")
    objects = [(place, row | {label: whole.get(columns[label])}) for place, row, whole in rows]
    table = table_of_objects(file.path, objects, file.options)
    table.notes += [f"left out: {n_regions:,} choice(s) on a region, and not on the whole task"] if n_regions else []
    return table, label, [name for name in fields if name in table.names]


def _question_and_fields(file: Opened, key: list[str], annotator: str) -> tuple[str, list[str]]:
    """A flat export does not say which columns are answers, so any that might be is no feature."""
    table, task = file.table, pd.Series(file.table.keys(key))
    names = [
        name
        for name in table.names
        if name not in (*key, annotator, file.confidence, *_BOOKKEEPING, *file.options.where)
    ]
    n_shared = task[task.duplicated()].nunique()
    steadiness_tells = n_shared >= min(_ENOUGH_SHARED, task.nunique() / 2)
    sure, remarks, choices, unsure = (list[str]() for _ in range(4))
    for name in names:
        cells = pd.Series(table.text(name), dtype=object)
        own = cells[~task.duplicated()]
        if (
            cells.groupby(task).nunique(dropna=False).max() > 1
            or cells.str.match(r'\[?\{"(choices|taxonomy|rating|start|x|text)"').any()
        ):
            # A comment differs between annotators too, but is seldom there, or never the same.
            is_remark = cells.isna().mean() > 0.5 or cells.nunique() > max(cells.count() / 2, 4)
            (remarks if is_remark and not cells.str.contains('"choices"|"taxonomy"').any() else sure).append(name)
        elif own.isna().any() or own.nunique() <= len(own) / 2:
            (choices if own.nunique() <= len(own) / 2 else unsure).append(name)
    steadiness_tells = steadiness_tells and bool(sure or not remarks)
    likely = sure if sure and steadiness_tells else sure + choices + remarks * (not sure)
    label = file.question(names if file.label else likely or names)
    doubtful = [name for name in choices + unsure if name != label and not steadiness_tells]
    if doubtful:
        table.notes.append(
            f"no features, since they may be answers too: {listed(doubtful)}. A JSON export tells them apart"
        )
    return label, [name for name in names if name not in (label, *sure, *remarks, *doubtful)]


def _structure(cell: Any) -> list[tuple[str, ...]] | None:
    """The paths in a cell such as `{"choices": [...]}` or `[{"taxonomy": [[...]]}]`; a choice is a path of one."""
    if not isinstance(cell, str) or not cell.startswith(("{", "[")):
        return None
    try:
        value = json.loads(cell)
        parts = value if isinstance(value, list) else [value]
        paths: list[tuple[str, ...]] = [(str(choice),) for part in parts for choice in part.get("choices", [])]
        paths += [tuple(map(str, path)) for part in parts for path in part.get("taxonomy", []) if path]
        return paths if any("choices" in part or "taxonomy" in part for part in parts) else None
    except (ValueError, AttributeError, TypeError, RecursionError):
        return None


def _answers(table: Table, name: str) -> Array:
    """Each row's answer. Several choices are a set, and a short taxonomy path is the set of the leaves below it."""
    codes, distinct = pd.factorize(table.text(name))
    paths = [[(cell,)] if (found := _structure(cell)) is None else found for cell in distinct]
    # A parent that is ticked with its child says no more than the child.
    paths = [[one for one in own if not any(other[: len(one)] == one != other for other in own)] for own in paths]
    every = {path for answer in paths for path in answer}
    parents = {path[:depth] for path in every for depth in range(1, len(path))}
    leaves = sorted(every - parents)
    endings = [leaf[-1] for leaf in leaves]
    names = {leaf: leaf[-1] if endings.count(leaf[-1]) == 1 else " > ".join(leaf) for leaf in leaves}
    sets = [[names[leaf] for leaf in leaves if any(leaf[: len(path)] == path for path in answer)] for answer in paths]
    return np.array([*("|".join(members) or None for members in sets), None], dtype=object).take(np.asarray(codes))
