"""Votes as labelling tools export them: Label Studio, Toloka, Mechanical Turk, crowd-kit and Snorkel."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dimly.arrays import Array, first
from dimly.errors import DimlyError, check_choice, listed, shown, suggestion
from dimly.files import label_studio
from dimly.files.delimited import as_utf8
from dimly.files.layout import NoHeader
from dimly.files.options import ReadOptions
from dimly.files.readers import first_bytes, is_json, json_objects, read_table
from dimly.files.table import Table
from dimly.kinds.ballots import votes
from dimly.kinds.labels import labels
from dimly.supervision.core import Supervision

FORMATS = ("label-studio", "toloka", "mturk", "long", "wide")
_ITEM = ("task", "task_id", "item", "item_id", "id", "row", "question", "example")
_ANNOTATOR = (
    "worker",
    "worker_id",
    "annotator",
    "annotator_id",
    "rater",
    "labeler",
    "labeller",
    "coder",
    "user",
    "rule",
)
_LABEL = ("label", "answer", "vote", "class", "choice", "response", "category")
_STATUS = {"toloka": "ASSIGNMENT:status", "mturk": "AssignmentStatus"}
_KEPT, _DISCARDED = {"approved", "accepted", "submitted"}, {"rejected", "skipped", "expired", "active"}


@dataclass
class Export:
    """Votes in long form (`item`, `annotator`, `label`), and a row for each item.

    `ids` are the items in order of first appearance, and `items` holds their own fields: `key`
    names those that identify them, and is empty where they match by position. `gold` has the known answers.
    """

    format: str
    votes: Any
    ids: Array
    items: Table
    key: list[str]
    gold: dict[str, str] = field(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        return self.items.notes

    def supervision(self) -> Supervision:
        """The votes, and any known answers as exact labels, with a row for each of `ids`."""
        y = votes(
            self.votes,
            item="item",
            annotator="annotator",
            label="label",
            index=self.ids,
            confidence=self.votes.get("confidence"),
        )
        return (
            y + labels([self.gold.get(item) for item in self.ids], name="gold", representative=False)
            if self.gold
            else y
        )


def read_votes(
    path: str | os.PathLike[str],
    options: ReadOptions | None = None,
    *,
    format: str | None = None,
    item: Sequence[str] | str | None = None,
    annotator: str | None = None,
    label: str | None = None,
    missing: Any = None,
    known_columns: Sequence[str] = (),
    confidence: str | None = None,
) -> Export:
    """An export's votes. Its layout is told by its columns, unless `format` or the columns are named.

    `missing` marks an abstention; a matrix of whole numbers must be given one, or "" for none.
    `known_columns` are the id columns of the table that the votes will be joined to.
    `confidence` names the column with each vote's score, in a file with a line for each vote.
    """
    path, options = Path(path), options or ReadOptions()
    if format is not None:
        check_choice("format", format, FORMATS)
    table = _table(path, options, label)
    format = format or _format_of(table, annotator)
    key = [item] if isinstance(item, str) else list(item or ())
    if format == "wide" and confidence is not None:
        raise DimlyError(
            f"{path} has a column for each voter. For confidences give it a line for each vote, or make the votes "
            "columns of DATA."
        )
    scores = {} if confidence is None else {"confidence": table.numbers(confidence)}
    table = replace(table, columns={name: cells for name, cells in table.columns.items() if name != confidence})
    if format == "wide":
        return _wide(
            table, key or [name for name in table.names if name in known_columns or name.lower() in _ITEM], missing
        )
    fields, gold_column, answers = _columns(table, format, key, annotator, label, known_columns)
    key, annotator, label = fields.key, fields.annotator, fields.label
    ids = table.keys(key)
    if pd.isna(ids).any():
        raise table.refusal(first(pd.isna(ids)), key[0], "names no item. Fill it in, or remove the row.")
    cast = pd.DataFrame({"item": ids, "annotator": table.keys([annotator]), "label": answers}, dtype=object).assign(
        **scores
    )
    kept = _accepted(table, format) & cast["label"].notna().to_numpy() & (answers != _marker(missing))
    if cast["annotator"][kept].isna().any():
        raise table.refusal(
            first(kept & cast["annotator"].isna().to_numpy()), annotator, "names no annotator. Fill it in."
        )
    gold = {}
    if gold_column is not None:
        known = (
            table.keys([gold_column])
            if format == "toloka"
            else np.where(table.text(gold_column) == "true", answers, np.array(None))
        )
        gold = {one: answer for one, answer in zip(ids, known, strict=True) if answer is not None and "|" not in answer}
        if format != "toloka":
            kept &= np.array([answer is None or "|" in answer for answer in known])
    cast = cast[kept]
    again = cast.duplicated(["item", "annotator"], keep="last")
    if again.any():
        table.notes.append(
            f"{again.sum():,} answer(s) were followed by another from the same annotator; the last counts"
        )
    table.notes.append(
        f"{format} layout: items in {listed(key)}, annotators in {shown(annotator)}, answers in {shown(label)}"
    )
    firsts = np.flatnonzero(~pd.Series(ids).duplicated())
    items = table.take(firsts)
    items = replace(items, columns={new: items.columns[old] for old, new in fields.inputs.items()})
    return Export(
        format, cast[~again].reset_index(drop=True), ids[firsts], items, [fields.inputs[name] for name in key], gold
    )


def _marker(missing: Any) -> str:
    return "" if missing is None else str(missing)


def _table(path: Path, options: ReadOptions, label: str | None) -> Table:
    first_bytes(path)
    if is_json(path):
        objects = json_objects(path, as_utf8(path, options.encoding)[0])
        if any("annotations" in task or "completions" in task for _, task in objects):
            return label_studio.table_of_tasks(path, objects, options, label)
    try:
        table = read_table(path, options, keep_empty_rows=True, all_text=True)
    except NoHeader:
        table = read_table(path, replace(options, header=0), keep_empty_rows=True, all_text=True)
        table.notes.append("no header: each column is an annotator or a rule")
    filled = np.any([column.is_valid().to_numpy(zero_copy_only=False) for column in table.columns.values()], axis=0)
    # Only a matrix that matches by position has a use for its empty rows.
    positional = _format_of(table, None) == "wide" and not any(name.lower() in _ITEM for name in table.names)
    return table if positional or filled.all() else read_table(path, options, all_text=True)


def _named(table: Table, choices: Sequence[str]) -> str | None:
    return next((name for choice in choices for name in table.names if name.lower().replace(" ", "_") == choice), None)


def _format_of(table: Table, annotator: str | None) -> str:
    if any(name.startswith("OUTPUT:") for name in table.names):
        return "toloka"
    if "HITId" in table.names and "WorkerId" in table.names:
        return "mturk"
    if "annotation_id" in table.names and "annotator" in table.names:
        return "label-studio"
    if annotator is None and not _named(table, _ANNOTATOR):
        return "wide"
    quoted = (value for name in table.names for value in table.text(name)[:200] if value and value.startswith("{"))
    return "label-studio" if any('"choices"' in value or '"taxonomy"' in value for value in quoted) else "long"


@dataclass(frozen=True)
class _Fields:
    """Which columns mean what. `inputs` maps each of the items' own columns to its plain name."""

    key: list[str]
    annotator: str
    label: str
    inputs: dict[str, str]


def _columns(
    table: Table, format: str, key: list[str], annotator: str | None, label: str | None, known: Sequence[str]
) -> tuple[_Fields, str | None, Array]:
    """The fields, the column that marks known answers, and each row's answer."""
    if format in ("toloka", "mturk"):
        asked, answered = ("INPUT:", "OUTPUT:") if format == "toloka" else ("Input.", "Answer.")
        inputs = {name: name.removeprefix(asked) for name in table.names if name.startswith(asked)}
        options = [name for name in table.names if name.startswith(answered) and name.endswith(".on")]
        if label is None and len(options) > 1:
            label = "Answer.*.on"
            table.columns[label] = _ticked(table, options)
        label = _one_of(table, [name for name in table.names if name.startswith(answered)], label, answered)
        task = "ASSIGNMENT:task_id" if format == "toloka" else "HITId"
        key = [name if name in table.names else asked + name for name in key]
        key = (
            key
            or [name for name, plain in inputs.items() if plain in known]
            or ([task] if task in table.names else list(inputs))
        )
        annotator = annotator or ("ASSIGNMENT:worker_id" if format == "toloka" else "WorkerId")
        gold: str | None = "GOLDEN:" + label.removeprefix(answered)
        inputs = {name: name.removeprefix("ASSIGNMENT:") for name in key} | inputs
        return (_Fields(key, annotator, label, inputs), gold if gold in table.names else None, table.keys([label]))
    annotator = annotator or _named(table, _ANNOTATOR) or "annotator"
    if not key and "id" in known and "data.id" in table.names:
        # The user's own id, and not Label Studio's number for the task.
        key = ["data.id"]
    key = key or [name for name in table.names if name in known and name != annotator] or [_named(table, _ITEM) or ""]
    others = [name for name in table.names if name not in (*key, annotator)]
    if format == "long":
        label = label or _named(table, _LABEL) or _one_of(table, others, None, "")
        others = [name for name in others if name != label]
        if key == [""] and len(others) != 1:
            raise DimlyError(
                f"{table.path}: which of {listed(others)} names the item? Pass --id, or item= in a job file."
            )
        key = others if key == [""] else key
        return _Fields(key, annotator, label, {name: name for name in key}), None, table.keys([label])
    others = [name for name in others if name not in label_studio.BOOKKEEPING]
    label = _one_of(table, others if label else label_studio.controls(table, others, key), label, "")
    steady = [name for name in others if name != label and label_studio.is_task_field(table, name, key)]
    answers = label_studio.answers(table, label)
    gold = "ground_truth" if "ground_truth" in table.names else None
    return _Fields(key, annotator, label, {name: name for name in (*key, *steady)}), gold, answers


def _ticked(table: Table, options: list[str]) -> Any:
    """Mechanical Turk's radio buttons, a true-or-false column each, as one column of answers."""
    names = np.array([name.removeprefix("Answer.").removesuffix(".on") for name in options])
    ticks = np.column_stack([table.numbers(name) == 1 for name in options])
    return pa.array(["|".join(names[line]) or None for line in ticks], pa.string())


def _one_of(table: Table, names: list[str], wanted: str | None, prefix: str) -> str:
    if wanted is not None:
        chosen = wanted if wanted in names else prefix + wanted
        if chosen not in names:
            raise DimlyError(f"{table.path} has no answers named {shown(wanted)}. {suggestion(chosen, names)}")
        return chosen
    if len(names) != 1:
        raise DimlyError(
            f"{table.path}: which of {listed(names or table.names)} holds the answers? Name it with --answer."
        )
    return names[0]


def _accepted(table: Table, format: str) -> Array:
    name = _STATUS.get(format, "was_cancelled")
    if name not in table.names:
        return np.ones(len(table), dtype=bool)
    status = pd.Series(table.text(name), dtype=object).fillna("submitted").str.lower()
    status = status.replace({"true": "skipped", "false": "submitted"})
    unknown = ~status.isin(_KEPT | _DISCARDED).to_numpy()
    if unknown.any():
        raise table.refusal(
            first(unknown), name, f"is not a known status. Use one of {listed(sorted(_KEPT | _DISCARDED), 7)}."
        )
    for word, count in status[status.isin(_DISCARDED)].value_counts().items():
        table.notes.append(f"left out as {word}: {count:,} answer(s)")
    return np.asarray(status.isin(_KEPT))


def _wide(table: Table, key: list[str], missing: Any) -> Export:
    voters = [name for name in table.names if name not in key]
    if voters[:1] == ["column_1"] and table.options.header != 0:
        table.notes.append("left out: the first column, which has no name and is probably a row number")
        voters = voters[1:]
    if not voters:
        raise DimlyError(f"{table.path} has no column of votes. Give it one for each annotator.")
    ids = table.keys(key) if key else np.arange(len(table)).astype(str).astype(object)
    repeated = pd.Series(ids).duplicated().to_numpy() | pd.isna(ids)
    if repeated.any():
        raise table.refusal(
            first(repeated),
            key[0],
            "is empty or repeated. With a row for each vote, name the annotators' column 'worker' or 'annotator'.",
        )
    cast = pd.DataFrame({name: table.keys([name]) for name in voters}, index=pd.Index(ids, name="item"), dtype=object)
    seen = set(pd.unique(cast.to_numpy().ravel()))
    if (
        missing is None
        and seen & {"-1", "0"}
        and all(isinstance(value, str) and value.lstrip("-").isdigit() for value in seen)
    ):
        raise DimlyError(
            f"{table.path} is a matrix of whole numbers, in which -1 (Snorkel) or 0 (older tools) may mean no vote. "
            "Say which with --missing -1 or --missing 0, or pass --missing '' if every value is a class."
        )
    answers = {name: set(cast[name].dropna()) for name in voters}
    givers = Counter(answer for own in answers.values() for answer in own)
    for name, own in answers.items() if len(voters) > 1 else ():
        others = {answer for answer in own if givers[answer] > 1}
        # A language model's many one-off replies do not hide that most of its answers are the others' too.
        is_odd = cast[name].dropna().isin(others).mean() < 0.5
        if is_odd and len(own) > 1 and len(others) < 0.25 * len(own) and not any("|" in value for value in own):
            raise DimlyError(
                f"{table.path}: each column is read as an annotator, but {shown(name)} holds "
                "other values than the rest "
                f"({listed(sorted(own), 3)}). Remove what is not a vote, or name the annotators' column 'worker'."
            )
    cast = cast.stack().dropna().rename_axis(["item", "annotator"]).reset_index(name="label")
    table.notes.append(
        f"wide layout: {len(voters):,} annotators, items {'in ' + listed(key) if key else 'by position'}"
    )
    items = replace(table, columns={name: table.columns[name] for name in key})
    return Export("wide", cast[cast["label"] != _marker(missing)].reset_index(drop=True), ids, items, key)
