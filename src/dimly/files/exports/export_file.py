"""Define what every tool's reader is given: the export file and the user's settings for it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, ValidationError

from dimly.arrays import Array, first_true
from dimly.errors import DimlyError, did_you_mean, format_list, short_repr
from dimly.files import cells
from dimly.files.cells import as_text
from dimly.files.delimited import as_utf8
from dimly.files.exports.export import AnswerLines, ExportTraits
from dimly.files.layout import NoHeader
from dimly.files.options import ReadOptions
from dimly.files.readers import is_json, is_parquet, read_parquet, read_table
from dimly.files.records import json_objects, table_of_objects
from dimly.files.table import Table

Record = TypeVar("Record", bound=BaseModel)
Scalar = str | int | float | bool
# Usual names of the column that identifies an item, in order of preference.
ITEM_NAMES = ("task", "task_id", "item", "item_id", "id", "row", "question", "example")
# The statuses of answers that count, and of those that do not.
_KEPT_STATUSES = {"approved", "accepted", "submitted"}
_DISCARDED_STATUSES = {"rejected", "skipped", "expired", "active"}


class RecordModel(BaseModel):
    """The base of the pydantic models that validate a tool's JSON records. Undeclared keys are kept."""

    model_config = ConfigDict(extra="allow", defer_build=True)


class AnswerLine(NamedTuple):
    """One annotator's answer on one item, or an item that has no answer.

    `place` is the position in the file, `fields` the item's data, and `left_out` the reason why the answer does not
    count.
    """

    place: str
    fields: dict[str, Any]
    annotator: Scalar | None
    answer: Any
    left_out: str | None = None
    confidence: float | None = None
    gold: str | None = None


@dataclass
class ExportFile:
    """An export file, parsed on first use, with the user's settings for reading it.

    The settings are the arguments of `read_votes`. `known_columns` has the columns of the data table that the votes
    will be joined to: its id columns, or all of them if it has no ids.
    """

    path: Path
    options: ReadOptions
    item: list[str]
    annotator: str | None
    label: str | None
    missing: Any
    known_columns: Sequence[str]
    confidence: str | None

    @cached_property
    def objects(self) -> list[tuple[str, dict[str, Any]]]:
        """The (position, record) pairs of a JSON or Parquet file. Other formats have none."""
        if is_parquet(self.path):
            return [(f"row {i + 1}", record) for i, record in enumerate(read_parquet(self.path).to_pylist())]
        return json_objects(self.path, as_utf8(self.path, self.options.encoding)[0]) if is_json(self.path) else []

    @cached_property
    def names(self) -> list[str]:
        """The table's column names, or the keys of the JSON records."""
        if is_json(self.path):
            return list(dict.fromkeys(name for _, record in self.objects for name in record))
        return self.whole_table.names

    @cached_property
    def whole_table(self) -> Table:
        """The file as a table, including rows of empty cells, which a matrix of votes matched by position needs.

        A first line of numbers is read as votes, unless it numbers the voters.
        """
        try:
            table = read_table(self.path, self.options, keep_empty_rows=True, all_text=True)
        except NoHeader:
            table = read_table(self.path, replace(self.options, header=0), keep_empty_rows=True, all_text=True)
            if _begins_with_numbered_voters(table):
                line = int(table.locate(0).split()[-1])
                self.options = replace(self.options, header=line)
                table = read_table(self.path, self.options, keep_empty_rows=True, all_text=True)
                table.notes.append(f"{table.locate(0).split()[0]} {line} numbers the annotators or rules")
            else:
                table.notes.append("no header: each column is an annotator or a rule")
        return self._match_user_case(table)

    @cached_property
    def table(self) -> Table:
        """The file as a table, without its empty rows."""
        filled = np.any([cells.as_mask(column.is_valid()) for column in self.whole_table.columns.values()], axis=0)
        return (
            self.whole_table
            if filled.all()
            else self._match_user_case(read_table(self.path, self.options, all_text=True))
        )

    def _match_user_case(self, table: Table) -> Table:
        """Return the table with the columns that the user named renamed to the user's upper and lower case."""
        user_names = [
            *self.item,
            self.annotator,
            self.label,
            self.confidence,
            *self.known_columns[: len(self.known_columns) == 1],
        ]
        return table.with_case_of(name for name in user_names if name)

    def match_case(self, spellings: Sequence[str]) -> None:
        """Rename the table's columns, in place, to the upper and lower case of a tool's `spellings`."""
        if not is_json(self.path):
            self.table = self.table.with_case_of(recase_names(self.table.names, spellings))
            self.names = self.table.names

    def records(self, model: type[Record], tool: str) -> Iterator[tuple[str, Record]]:
        """Yield each record's position and its validated `model`, or raise DimlyError for one that does not fit."""
        for place, record in self.objects:
            try:
                yield place, model.model_validate(record)
            except ValidationError as error:
                key_path = ".".join(map(str, error.errors()[0]["loc"][:4]))
                raise DimlyError(
                    f"{self.path}, {place} is not in {tool}'s format at {short_repr(key_path)}. Export the file again."
                ) from None

    def choose_question(self, names: Collection[str], prefix: str = "") -> str:
        """Return which of `names` holds the answers: the one that the user named, or else the only one.

        The user may leave out the tool's `prefix`. DimlyError is raised if the choice is ambiguous or matches nothing.
        """
        if self.label is None and len(names) != 1:
            choices = f"which of {format_list((name.removeprefix(prefix) for name in names), 12)} holds"
            raise DimlyError(f"{self.path}: {choices if names else 'what holds'} the answers? Name it with --answer.")
        for name in names if self.label is None else (self.label, prefix + self.label, f"{prefix}{self.label}.label"):
            if name in names:
                return name
        short_names = [name.removeprefix(prefix) for name in names]
        if len(matches := [name for name in names if name.lower() == f"{prefix}{self.label}".lower()]) == 1:
            return matches[0]
        raise DimlyError(
            f"{self.path} has no answers named {short_repr(self.label)}. {did_you_mean(self.label, short_names)}"
        )

    @property
    def confidences(self) -> Array | None:
        """Each line's confidence, or None if the user named no column of confidences."""
        return None if self.confidence is None else self.table.numbers(self.confidence)

    def rejections(self, column: str) -> Array | None:
        """Return each line's status if it excludes the answer, such as "rejected", and None if it does not.

        The result is None if the table has no such `column`. "true" means skipped, as in Label Studio's
        `was_cancelled`.
        """
        if column not in self.table.names:
            return None
        status = pd.Series(self.table.text(column), dtype=object).fillna("submitted").str.lower()
        status = status.replace({"true": "skipped", "false": "submitted"})
        if (unknown := ~status.isin(_KEPT_STATUSES | _DISCARDED_STATUSES).to_numpy()).any():
            fix = f"Use one of {format_list(sorted(_KEPT_STATUSES | _DISCARDED_STATUSES), 7)}."
            raise self.table.cell_error(first_true(unknown), column, f"is not a known status. {fix}")
        return np.where(status.isin(_KEPT_STATUSES), np.array(None), status)

    def collect_lines(
        self, lines: Sequence[AnswerLine], default_key: str, traits: ExportTraits | None = None
    ) -> AnswerLines:
        """Collect single answers into `AnswerLines`, keeping those that match `options.where`.

        Items are identified by the user's id columns, the fields shared with the data table, or else `default_key`.
        """
        if not lines:
            raise DimlyError(f"{self.path} has no records. Export the file again.")
        # An item's lines share one dictionary of fields, so each dictionary is converted only once.
        items = {id(line.fields): (line.place, line.fields) for line in lines}
        table = table_of_objects(self.path, items.values(), replace(self.options, totals_row=False, where={}), True)
        table = table.take(pd.factorize(np.array([id(line.fields) for line in lines]))[0])
        kept = table.rows_where(self.options.where)
        table, lines = table.take(kept), [lines[i] for i in kept]
        shared = [name for name in table.names if name in self.known_columns]
        scores = np.array([line.confidence for line in lines], dtype=float)
        return AnswerLines(
            table,
            self.item or shared or [default_key],
            {name: name for name in table.names},
            np.array([as_text(line.annotator) or None for line in lines], dtype=object),
            np.array(
                [as_text(line.answer).encode(errors="replace").decode().strip() or None for line in lines], dtype=object
            ),
            np.array([line.left_out for line in lines], dtype=object),
            np.array([line.gold for line in lines], dtype=object),
            confidence=scores if np.isfinite(scores).any() else None,
            traits=traits or ExportTraits(),
        )


def _begins_with_numbered_voters(table: Table) -> bool:
    """Return whether the first line of a matrix numbers its columns, as pandas writes it, and is not votes.

    DimlyError is raised if the line could be either.
    """
    first_line = [cell for name in table.names if (cell := table.text(name)[0]) is not None]
    if len(table) < 3 or len(set(first_line)) < max(len(first_line), 2) or not all(map(str.isdecimal, first_line)):
        return False
    columns = table.names[table.text(table.names[0])[0] is None :]
    unseen = set(first_line).difference(*(table.text(name)[1:] for name in columns))
    counts_up = np.all(np.diff(list(map(int, first_line))) == 1) and int(first_line[0]) <= 1
    if (counts_up and unseen) or len(unseen) == len(first_line):
        return True
    if counts_up or len(unseen) > 1:
        raise DimlyError(
            f"{table.path}, {table.locate(0)} may be a header that numbers the columns, or the first votes. "
            "Pass --header 1 if it is a header, or --header 0 if not."
        )
    return False


def merge_fields(tool_values: dict[str, Any], fields: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Merge a tool's values with the user's `fields`, adding `prefix` to any field whose name the tool uses."""
    return tool_values | {prefix + name if name in tool_values else name: value for name, value in fields.items()}


def find_column(names: Sequence[str], choices: Sequence[str]) -> str | None:
    """Return the first column whose name is one of `choices`, in their order and ignoring case, or None."""
    return next((name for choice in choices for name in names if name.lower().replace(" ", "_") == choice), None)


def recase_names(names: Sequence[str], spellings: Sequence[str]) -> list[str]:
    """Return the names in the upper and lower case of the `spellings` that they match.

    A spelling that ends in "." or ":" matches as a prefix.
    """

    def recase(name: str) -> str:
        """Return the name in the case of the expected spelling that it matches."""
        for spelling in spellings:
            if name.lower() == spelling.lower() or (spelling[-1] in ".:" and name.lower().startswith(spelling.lower())):
                return spelling + name[len(spelling) :]
        return name

    return list(map(recase, names))
