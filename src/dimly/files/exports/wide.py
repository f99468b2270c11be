"""Read votes from a table with a column for each voter or rule, as Snorkel uses."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import first_true
from dimly.errors import DimlyError, format_list, short_repr
from dimly.files.exports.export import Export, abstention_mark, check_not_nested
from dimly.files.exports.export_file import ITEM_NAMES, ExportFile, find_column
from dimly.files.table import Table


def read(file: ExportFile) -> Export:
    """Read each column that is not an id as one voter's votes. Without an id column, items are matched by position.

    DimlyError is raised for repeated ids, whole numbers without an abstention mark, a header that looks like votes, and
    columns that do not.
    """
    if file.confidence is not None:
        raise DimlyError(
            f"{file.path} has a column for each voter. For confidences give it a line for each vote, or make the votes "
            "columns of DATA."
        )
    names = [name for name in file.whole_table.names if name not in file.options.where]
    key = file.item or [name for name in names if name in file.known_columns or find_column([name], ITEM_NAMES)]
    table, missing = file.table if key else file.whole_table, file.missing
    voters = [name for name in names if name not in key]
    for name in voters:
        check_not_nested(table, table.text(name), name)
    if voters[:1] == ["column_1"] and table.options.header != 0:
        table.notes.append("left out: the first column, which has no name and is probably a row number")
        voters = voters[1:]
    if not voters:
        raise DimlyError(f"{table.path} has no column of votes. Give it one for each annotator.")
    ids = table.keys(key) if key else np.arange(len(table)).astype(str).astype(object)
    repeated = pd.Series(ids).duplicated().to_numpy() | pd.isna(ids)
    if repeated.any():
        raise table.cell_error(
            first_true(repeated),
            key[0],
            "is empty or repeated. With a row for each vote, name the annotators' column 'worker' or 'annotator'.",
        )
    votes = pd.DataFrame({name: table.keys([name]) for name in voters}, index=pd.Index(ids, name="item"), dtype=object)
    distinct_answers = set(pd.unique(votes.to_numpy().ravel()))
    if (
        missing is None
        and distinct_answers & {"-1", "0"}
        and all(isinstance(value, str) and value.lstrip("-").isdigit() for value in distinct_answers)
    ):
        raise DimlyError(
            f"{table.path} is a matrix of whole numbers, in which -1 (Snorkel) or 0 (older tools) may mean no vote. "
            "Say which with --missing -1 or --missing 0, or pass --missing '' if every value is a class."
        )
    if len(voters) > 1 and set(voters) <= distinct_answers and table.options.header is None:
        raise DimlyError(
            f"{table.path}: its header, {format_list(voters)}, looks like votes. Pass --header 0 if there is none, or "
            "--header 1 if these are the voters' names."
        )
    _check_columns_are_votes(table, votes)
    votes = votes.stack().dropna().rename_axis(["item", "annotator"]).reset_index(name="label")
    table.notes.append(
        f"wide layout: {len(voters):,} annotators, items {'in ' + format_list(key) if key else 'by position'}"
    )
    items = replace(table, columns={name: table.columns[name] for name in key})
    return Export("wide", votes[votes["label"] != abstention_mark(missing)].reset_index(drop=True), ids, items, key)


def _check_columns_are_votes(table: Table, votes: Any) -> None:
    """Raise DimlyError if a column shares few of its values with the others, and so probably holds no votes."""
    answers = {name: set(votes[name].dropna()) for name in votes}
    n_columns_with = Counter(answer for values in answers.values() for answer in values)
    for name, values in answers.items() if len(answers) > 1 else ():
        shared = {answer for answer in values if n_columns_with[answer] > 1}
        # Count cells as well as distinct values, since a language model gives many one-off replies.
        is_mostly_unshared = votes[name].dropna().isin(shared).mean() < 0.5
        if (
            is_mostly_unshared
            and len(values) > 1
            and len(shared) < 0.25 * len(values)
            and not any("|" in value for value in values)
        ):
            raise DimlyError(
                f"{table.path}: each column is read as an annotator, but {short_repr(name)} holds "
                "other values than the rest "
                f"({format_list(sorted(values), 3)}). Remove what is not a vote, or name the annotators' column "
                "'worker'."
            )
