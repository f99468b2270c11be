"""Read votes from a table with a line for each vote, as crowd-kit uses."""

import pandas as pd

from dimly.errors import DimlyError, format_list
from dimly.files.exports.export import AnswerLines, Export
from dimly.files.exports.export_file import ITEM_NAMES, ExportFile, find_column
from dimly.files.table import QUESTION_NAMES, Table, several_values_error

# Usual names of the columns of annotators and of answers, in order of preference.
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


def read(file: ExportFile) -> Export:
    """Read a vote from each line, detecting the item, annotator and answer columns unless the user named them."""
    table, annotator = file.table, annotator_column(file)
    key, reserved = item_columns(file), (annotator, file.confidence, *file.options.where)
    others = [name for name in table.names if name not in (*key, *reserved)]
    label = file.label or file.choose_question(_likely_answer_columns(table, key, others))
    others = [name for name in others if name != label]
    if not key and len(others) != 1:
        raise DimlyError(
            f"{table.path}: which of {format_list(others)} names the item? Pass --id, or item= in a job file."
        )
    key = key or others
    _check_single_question(table, [*key, annotator], label, [name for name in others if name not in key])
    fields = {name: name for name in key}
    lines = AnswerLines(
        table,
        key,
        fields,
        table.keys([annotator]),
        table.keys([label]),
        file.rejections("was_cancelled"),
        confidence=file.confidences,
    )
    return lines.as_export("long", file.missing, label)


def _likely_answer_columns(table: Table, key: list[str], names: list[str]) -> list[str]:
    """Return the columns among `names` that may hold the answers, judged by their names and values.

    A column with a name such as "category" may instead describe the item. It would then never differ between an item's
    annotators, so columns that do differ are preferred.
    """
    named_like_labels = [name for choice in _LABEL_NAMES if (name := find_column(names, [choice]))]
    if not (named_like_labels and key) or named_like_labels[0].lower() == "label":
        return named_like_labels[:1] or names
    items = pd.Series(table.keys(key))
    cells = {name: pd.Series(table.keys([name])) for name in names}
    varied = [
        name
        for name, column in cells.items()
        if column.groupby(items).nunique().max() > 1 and column.nunique() <= len(column) / 2
    ]
    return [name for name in named_like_labels if name in varied] or named_like_labels + varied


def annotator_column(file: ExportFile) -> str:
    """Return the name of the column of annotators: the user's choice, or else one with a usual name."""
    return file.annotator or find_column(file.table.names, ANNOTATOR_NAMES) or "annotator"


def item_columns(file: ExportFile) -> list[str]:
    """Return the columns that identify an item, or [] if none is found.

    They are the user's choice, or those shared with the data table, or else one with a usual name.
    """
    names = [name for name in file.table.names if name != annotator_column(file) and name not in file.options.where]
    return (
        file.item
        or [name for name in names if name in file.known_columns]
        or list(filter(None, [find_column(names, ITEM_NAMES)]))
    )


def _check_single_question(table: Table, item_and_annotator: list[str], label: str, others: list[str]) -> None:
    """Raise DimlyError if one of the `others` columns shows that the file mixes several questions.

    Most pairs of item and annotator must repeat, and the column must tell the repeats apart. It must also be named like
    a question, or have different sets of answers for its values.
    """
    pairs = pd.Series(table.keys(item_and_annotator))
    if pairs.duplicated(keep=False).mean() <= 0.5:
        return
    for name in others:
        values = pd.Series(table.keys([name]))
        if 1 < values.nunique() <= len(table) / 2 and not pd.concat([pairs, values], axis=1).duplicated().any():
            answers = pd.Series(table.keys([label])).dropna().groupby(values).agg(frozenset)
            if name.lower() in QUESTION_NAMES or answers.nunique() > 1:
                raise several_values_error(table, name)
