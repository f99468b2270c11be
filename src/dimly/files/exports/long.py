"""A line for each vote, as crowd-kit has them."""

import pandas as pd

from dimly.errors import DimlyError, listed
from dimly.files.exports.export import Export, Lines
from dimly.files.exports.opened import ITEM_NAMES, Opened, named
from dimly.files.table import QUESTION_NAMES, Table, which_value

ANNOTATOR_NAMES = (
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
_LABEL_NAMES = ("label", "answer", "vote", "class", "choice", "response", "category")


def read(file: Opened) -> Export:
    table, annotator = file.table, annotator_of(file)
    key, spoken_for = key_of_items(file), (annotator, file.confidence, *file.options.where)
    others = [name for name in table.names if name not in (*key, *spoken_for)]
    label = file.label or file.question(_likely_answers(table, key, others))
    others = [name for name in others if name != label]
    if not key and len(others) != 1:
        raise DimlyError(f"{table.path}: which of {listed(others)} names the item? Pass --id, or item= in a job file.")
    key = key or others
    _refuse_several_questions(table, [*key, annotator], label, [name for name in others if name not in key])
    fields = {name: name for name in key}
    lines = Lines(
        table,
        key,
        fields,
        table.keys([annotator]),
        table.keys([label]),
        file.rejections("was_cancelled"),
        confidence=file.scores,
    )
    return lines.as_export("long", file.missing, label)


def _likely_answers(table: Table, key: list[str], names: list[str]) -> list[str]:
    """A name such as "category" may be the item's own, which no two annotators of an item differ in."""
    alike = [name for choice in _LABEL_NAMES if (name := named(names, [choice]))]
    if not (alike and key) or alike[0].lower() == "label":
        return alike[:1] or names
    items = pd.Series(table.keys(key))
    cells = {name: pd.Series(table.keys([name])) for name in names}
    varied = [
        name for name, own in cells.items() if own.groupby(items).nunique().max() > 1 and own.nunique() <= len(own) / 2
    ]
    return [name for name in alike if name in varied] or alike + varied


def annotator_of(file: Opened) -> str:
    return file.annotator or named(file.table.names, ANNOTATOR_NAMES) or "annotator"


def key_of_items(file: Opened) -> list[str]:
    names = [name for name in file.table.names if name != annotator_of(file) and name not in file.options.where]
    return file.item or [name for name in names if name in file.known] or list(filter(None, [named(names, ITEM_NAMES)]))


def _refuse_several_questions(table: Table, asked: list[str], label: str, others: list[str]) -> None:
    """A column names questions if most answers have a twin that differs in it, and its values have other answers."""
    pairs = pd.Series(table.keys(asked))
    if pairs.duplicated(keep=False).mean() <= 0.5:
        return
    for name in others:
        values = pd.Series(table.keys([name]))
        if 1 < values.nunique() <= len(table) / 2 and not pd.concat([pairs, values], axis=1).duplicated().any():
            answers = pd.Series(table.keys([label])).dropna().groupby(values).agg(frozenset)
            if name.lower() in QUESTION_NAMES or answers.nunique() > 1:
                raise which_value(table, name)
