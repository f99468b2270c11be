"""Read votes from Label Studio's exports.

JSON tasks are first converted to the layout of the CSV export, which has a line for each annotation.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from dimly.arrays import Array
from dimly.errors import DimlyError, format_list
from dimly.files.exports.export import AnswerLines, Export
from dimly.files.exports.export_file import ExportFile, RecordModel, Scalar, find_column
from dimly.files.exports.long import annotator_column, item_columns
from dimly.files.records import table_of_objects
from dimly.files.table import Table

FORMAT = "label-studio"
# The column of annotators.
WORKER = "annotator"
# The columns that Label Studio adds to a task's data.
_BOOKKEEPING = ["id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement", "history"]
_BOOKKEEPING += ["was_cancelled", "ground_truth"]
SPELLINGS = _BOOKKEEPING
# A result with one of these keys labels a span, a box or a polygon, and not the whole task.
_REGION_KEYS = {"start", "x", "points", "rle", "sequence", "ranges"}
# With this many tasks that have several annotations, a column that is constant within tasks is their data.
_MIN_REPEATED_TASKS = 10


class _Result(RecordModel):
    """The value that an annotation gives to one control, such as Choices."""

    from_name: str = "label"
    value: dict[str, Any] = Field(default_factory=dict)


class _Annotation(RecordModel):
    """One annotator's work on a task."""

    completed_by: Scalar | dict[str, Any] | None = "unknown"
    was_cancelled: bool | None = False
    ground_truth: bool | None = False
    created_at: Scalar | None = None
    updated_at: Scalar | None = None
    result: list[_Result] | None = None


class _Task(RecordModel):
    """An item and its annotations, which older versions call completions."""

    id: Scalar
    data: dict[str, Any] = Field(default_factory=dict)
    annotations: list[_Annotation] | None = None
    completions: list[_Annotation] | None = None


def bookkeeping(names: Sequence[str]) -> list[str]:
    """Return the columns among `names` that are not the items' data, or [] if the file is not Label Studio's."""
    if _has_tasks(names):
        return [name for name in names if name != "id"]
    return [name for name in names if name in _BOOKKEEPING[1:]] if {"annotation_id", "annotator"} <= set(names) else []


def _has_tasks(names: Sequence[str]) -> bool:
    """Return whether the keys are those of the nested JSON export, which has a record for each task."""
    return "id" in names and bool({"annotations", "completions"} & set(names)) and "annotation_id" not in names


def has_choices(table: Table) -> bool:
    """Return whether a cell in the first rows holds the JSON of a Choices or Taxonomy control."""
    json_cells = (cell for name in table.names for cell in table.text(name)[:200] if cell and cell.startswith("{"))
    return any('"choices"' in cell or '"taxonomy"' in cell for cell in json_cells)


def read(file: ExportFile) -> Export:
    """Read the answers to one Choices or Taxonomy control as votes.

    Cancelled annotations are left out. A ground-truth annotation of one class becomes a gold label instead of a vote.
    """
    if is_nested := _has_tasks(file.names):
        file.table, label, fields = _table_of_tasks(file)
    # Label Studio's column names come first, since a task's fields may have any name, such as "item" or "user".
    table = file.table
    annotator = file.annotator or (WORKER if WORKER in table.names else annotator_column(file))
    shared = [
        name for name in table.names if name in file.known_columns and name not in (annotator, *file.options.where)
    ]
    # Prefer the user's id to Label Studio's task number as the key.
    key = ["data.id"] if "id" in file.known_columns and "data.id" in table.names else shared
    key = file.item or key or (["id"] if "id" in table.names else item_columns(file) or ["id"])
    if not is_nested:
        label, fields = _find_answer_and_data_columns(file, key, annotator)
    answers, left_out = _parse_answers(table, label), file.rejections("was_cancelled")
    gold = np.full(len(table), None)
    if "ground_truth" in table.names:
        is_gold = (
            np.isin(table.text("ground_truth"), ["true", "True", "TRUE"])
            & pd.isna(left_out)
            & ["|" not in (answer or "|") for answer in answers]
        )
        gold, answers = np.where(is_gold, answers, gold), np.where(is_gold, gold, answers)
    times = table.text(time) if (time := find_column(table.names, ("updated_at", "created_at"))) else None
    item_fields = {name: name for name in (*key, *fields)}
    lines = AnswerLines(
        table, key, item_fields, table.keys([annotator]), answers, left_out, gold, file.confidences, times
    )
    return lines.as_export(FORMAT, file.missing, label)


def _table_of_tasks(file: ExportFile) -> tuple[Table, str, list[str]]:
    """Flatten JSON tasks, and return the table of annotations, its column of answers and the tasks' data columns.

    Only one question is read, from a Choices or Taxonomy control on the whole task. Raise DimlyError if there is none.
    """
    rows, controls, fields, n_regions = [], dict[str, None](), dict[str, Any](), 0
    for place, task in file.records(_Task, "Label Studio"):
        # A field of the user's may share a name with one of Label Studio's.
        data = {f"data.{name}" if name in _BOOKKEEPING else name: value for name, value in task.data.items()}
        fields |= data
        for annotation in task.annotations or task.completions or [_Annotation()]:
            annotator: Any = annotation.completed_by
            if isinstance(annotator, dict):
                annotator = annotator.get("email") or annotator.get("id")
            choices = [part for part in annotation.result or () if {"choices", "taxonomy"} & set(part.value)]
            task_answers = {part.from_name: part.value for part in choices if not _REGION_KEYS & set(part.value)}
            controls = controls | dict.fromkeys(task_answers)
            n_regions = n_regions + len(choices) - len(task_answers)
            metadata = {
                "id": task.id,
                "annotator": annotator,
                "was_cancelled": bool(annotation.was_cancelled),
                "ground_truth": bool(annotation.ground_truth),
                "updated_at": annotation.updated_at or annotation.created_at,
            }
            rows.append((place, data | metadata, task_answers))
    if not controls:
        raise DimlyError(
            f"{file.path} has no answer from a Choices or Taxonomy control on a whole task. dimly reads only those."
        )
    columns = {f"answer.{name}" if name in fields or name in _BOOKKEEPING else name: name for name in controls}
    label = file.choose_question(columns, "answer.")
    objects = [(place, row | {label: task_answers.get(columns[label])}) for place, row, task_answers in rows]
    table = table_of_objects(file.path, objects, file.options)
    table.notes += [f"left out: {n_regions:,} choice(s) on a region, and not on the whole task"] if n_regions else []
    return table, label, [name for name in fields if name in table.names]


def _find_answer_and_data_columns(file: ExportFile, key: list[str], annotator: str) -> tuple[str, list[str]]:
    """Return the column of answers in a flat export, and the columns that are safe to use as features.

    A flat export does not say which columns are answers. A column that differs between a task's annotations, or holds a
    control's JSON, is an answer or a comment. If too few tasks have several annotations to show that, any column with
    few values or with empty cells might be an answer too, and is not used as a feature.
    """
    table, task = file.table, pd.Series(file.table.keys(key))
    names = [
        name
        for name in table.names
        if name not in (*key, annotator, file.confidence, *_BOOKKEEPING, *file.options.where)
    ]
    n_repeated_tasks = task[task.duplicated()].nunique()
    # Whether a column that is constant within each task can be trusted to be the task's data.
    constant_means_data = n_repeated_tasks >= min(_MIN_REPEATED_TASKS, task.nunique() / 2)
    answer_columns, comment_columns, few_valued, partly_empty = (list[str]() for _ in range(4))
    for name in names:
        cells = pd.Series(table.text(name), dtype=object)
        task_cells = cells[~task.duplicated()]
        if (
            cells.groupby(task).nunique(dropna=False).max() > 1
            or cells.str.match(r'\[?\{"(choices|taxonomy|rating|start|x|text)"').any()
        ):
            # Comments also differ between annotators, but are mostly empty or mostly unique.
            is_comment = cells.isna().mean() > 0.5 or cells.nunique() > max(cells.count() / 2, 4)
            if is_comment and not cells.str.contains('"choices"|"taxonomy"').any():
                comment_columns.append(name)
            else:
                answer_columns.append(name)
        elif task_cells.isna().any() or task_cells.nunique() <= len(task_cells) / 2:
            (few_valued if task_cells.nunique() <= len(task_cells) / 2 else partly_empty).append(name)
    constant_means_data = constant_means_data and bool(answer_columns or not comment_columns)
    likely = (
        answer_columns
        if answer_columns and constant_means_data
        else answer_columns + few_valued + comment_columns * (not answer_columns)
    )
    label = file.choose_question(names if file.label else likely or names)
    doubtful = [name for name in few_valued + partly_empty if name != label and not constant_means_data]
    if doubtful:
        table.notes.append(
            f"not used as features, since they may be answers: {format_list(doubtful)}. Export as JSON to tell them "
            "apart"
        )
    return label, [name for name in names if name not in (label, *answer_columns, *comment_columns, *doubtful)]


def _parse_paths(cell: Any) -> list[tuple[str, ...]] | None:
    """Parse a cell such as `{"choices": [...]}` or `[{"taxonomy": [[...]]}]` into taxonomy paths.

    A choice is a path of length one. Any other cell gives None.
    """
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


def _parse_answers(table: Table, name: str) -> Array:
    """Return each row's answer in a column as text, with several classes joined by "|".

    A taxonomy path that stops above the leaves stands for the set of all leaves below it. A leaf whose name is not
    unique is named by its whole path.
    """
    codes, distinct = pd.factorize(table.text(name))
    paths = [[(cell,)] if (parsed := _parse_paths(cell)) is None else parsed for cell in distinct]
    # Drop a parent that is ticked together with its child.
    paths = [
        [path for path in answer if not any(other[: len(path)] == path != other for other in answer)]
        for answer in paths
    ]
    all_paths = {path for answer in paths for path in answer}
    parents = {path[:depth] for path in all_paths for depth in range(1, len(path))}
    leaves = sorted(all_paths - parents)
    leaf_names = [leaf[-1] for leaf in leaves]
    names = {leaf: leaf[-1] if leaf_names.count(leaf[-1]) == 1 else " > ".join(leaf) for leaf in leaves}
    sets = [[names[leaf] for leaf in leaves if any(leaf[: len(path)] == path for path in answer)] for answer in paths]
    return np.array([*("|".join(members) or None for members in sets), None], dtype=object).take(np.asarray(codes))
