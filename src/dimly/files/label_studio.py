"""Label Studio's exports. Its JSON tasks are first laid out as its CSV is: a row for each annotation."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.errors import DimlyError, listed, shown, suggestion
from dimly.files.options import ReadOptions
from dimly.files.readers import table_of_objects
from dimly.files.table import Table

BOOKKEEPING = (
    "id",
    "annotator",
    "annotation_id",
    "created_at",
    "updated_at",
    "lead_time",
    "agreement",
    "was_cancelled",
    "ground_truth",
)


def table_of_tasks(
    path: Path, tasks: Sequence[tuple[str, dict[str, Any]]], options: ReadOptions, control: str | None
) -> Table:
    rows, found = [], {}
    for place, task in tasks:
        try:
            # A field of the user's may share a name with one of Label Studio's.
            fields = {
                f"data.{name}" if name in BOOKKEEPING else name: value for name, value in task.get("data", {}).items()
            }
            for annotation in task.get("annotations") or task.get("completions") or [{}]:
                who = annotation.get("completed_by", "unknown")
                row = fields | {
                    "id": task["id"],
                    "annotator": who.get("email") or who.get("id") if isinstance(who, dict) else who,
                    "annotation_id": annotation.get("id", ""),
                    "was_cancelled": bool(annotation.get("was_cancelled")),
                    "ground_truth": bool(annotation.get("ground_truth")),
                }
                for result in annotation.get("result") or []:
                    if {"choices", "taxonomy"} & set(result.get("value", {})):
                        name = result.get("from_name", "label")
                        found[name] = f"answer.{name}" if name in fields or name in BOOKKEEPING else name
                        row[found[name]] = result["value"]
                rows.append((place, row))
        except (KeyError, AttributeError, TypeError) as error:
            raise DimlyError(
                f"{path}, {place} is not a Label Studio task. Export the project again as JSON."
            ) from error
    if not found:
        raise DimlyError(f"{path} has no answer from a Choices or Taxonomy control. dimly reads only those.")
    if control is None and len(found) > 1:
        raise DimlyError(f"{path}: which of {listed(found)} holds the answers? Name it with --answer.")
    if control is not None and control not in found.values():
        raise DimlyError(f"{path} has no answers named {shown(control)}. {suggestion(control, found.values())}")
    unwanted = set(found.values()) - {control} if control else set()
    rows = [(place, {name: value for name, value in row.items() if name not in unwanted}) for place, row in rows]
    return table_of_objects(path, rows, options)


def is_task_field(table: Table, name: str, key: Sequence[str]) -> bool:
    """Whether a column is the same for all of a task's annotations."""
    return bool(pd.Series(table.text(name)).groupby(table.keys(key)).nunique(dropna=False).max() <= 1)


def controls(table: Table, names: Sequence[str], key: Sequence[str]) -> list[str]:
    """The columns that may hold the answers, by the surest sign that any of them shows."""
    marked = [name for name in names if any(_structure(value) is not None for value in pd.unique(table.text(name)))]
    varied = [name for name in names if not is_task_field(table, name, key)]
    return marked or varied or [name for name in names if len(pd.unique(table.text(name))) < 0.5 * len(table)]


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


def answers(table: Table, name: str) -> Array:
    """Each row's answer. Several choices are a set, and a short taxonomy path is the set of the leaves below it."""
    codes, distinct = pd.factorize(table.text(name))
    paths = [[(cell,)] if (found := _structure(cell)) is None else found for cell in distinct]
    every = {path for answer in paths for path in answer}
    parents = {path[:depth] for path in every for depth in range(1, len(path))}
    leaves = sorted(every - parents)
    endings = [leaf[-1] for leaf in leaves]
    names = {leaf: leaf[-1] if endings.count(leaf[-1]) == 1 else " > ".join(leaf) for leaf in leaves}
    sets = [[names[leaf] for leaf in leaves if any(leaf[: len(path)] == path for path in answer)] for answer in paths]
    return np.array([*("|".join(members) or None for members in sets), None], dtype=object).take(np.asarray(codes))
