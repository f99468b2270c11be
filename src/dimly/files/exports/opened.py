"""What every tool's reader is given: the file, and what the user has said of it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, ValidationError

from dimly.arrays import Array, first
from dimly.errors import DimlyError, listed, shown, suggestion
from dimly.files import cells
from dimly.files.cells import as_text
from dimly.files.delimited import as_utf8
from dimly.files.exports.export import ExportTraits, Lines
from dimly.files.layout import NoHeader
from dimly.files.options import ReadOptions
from dimly.files.readers import is_json, is_parquet, read_parquet, read_table
from dimly.files.records import json_objects, table_of_objects
from dimly.files.table import Table

Record = TypeVar("Record", bound=BaseModel)
Scalar = str | int | float | bool
ITEM_NAMES = ("task", "task_id", "item", "item_id", "id", "row", "question", "example")
_KEPT = {"approved", "accepted", "submitted"}
_DISCARDED = {"rejected", "skipped", "expired", "active"}


class Part(BaseModel):
    """A part of a tool's record. Keys that it does not name are kept."""

    model_config = ConfigDict(extra="allow", defer_build=True)


class Line(NamedTuple):
    """One answer, or an item that has none. `left_out` is the reason why it does not count."""

    place: str
    fields: dict[str, Any]
    annotator: Scalar | None
    answer: Any
    left_out: str | None = None
    confidence: float | None = None
    gold: str | None = None


@dataclass
class Opened:
    """`known` are the columns of the table that the votes will be joined to: its ids, or all where it has none."""

    path: Path
    options: ReadOptions
    item: list[str]
    annotator: str | None
    label: str | None
    missing: Any
    known: Sequence[str]
    confidence: str | None

    @cached_property
    def objects(self) -> list[tuple[str, dict[str, Any]]]:
        """The records of a JSON or Parquet file, each with its place."""
        if is_parquet(self.path):
            return [(f"row {i + 1}", one) for i, one in enumerate(read_parquet(self.path).to_pylist())]
        return json_objects(self.path, as_utf8(self.path, self.options.encoding)[0]) if is_json(self.path) else []

    @cached_property
    def names(self) -> list[str]:
        """The columns, or the records' keys."""
        if is_json(self.path):
            return list(dict.fromkeys(name for _, one in self.objects for name in one))
        return self.whole_table.names

    @cached_property
    def whole_table(self) -> Table:
        """With its empty rows, which only a matrix that matches by position has a use for."""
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
        return self._spelt(table)

    @cached_property
    def table(self) -> Table:
        filled = np.any([cells.as_flags(column.is_valid()) for column in self.whole_table.columns.values()], axis=0)
        return self.whole_table if filled.all() else self._spelt(read_table(self.path, self.options, all_text=True))

    def _spelt(self, table: Table) -> Table:
        named = [*self.item, self.annotator, self.label, self.confidence, *self.known[: len(self.known) == 1]]
        return table.spelt_as(name for name in named if name)

    def spell_as(self, spellings: Sequence[str]) -> None:
        if not is_json(self.path):
            self.table = self.table.spelt_as(respelt(self.table.names, spellings))
            self.names = self.table.names

    def records(self, model: type[Record], tool: str) -> Iterator[tuple[str, Record]]:
        for place, one in self.objects:
            try:
                yield place, model.model_validate(one)
            except ValidationError as error:
                part = ".".join(map(str, error.errors()[0]["loc"][:4]))
                raise DimlyError(
                    f"{self.path}, {place} is not as {tool} writes it: see {shown(part)}. Export the file again."
                ) from None

    def question(self, names: Collection[str], prefix: str = "") -> str:
        """The one that the user has named, or the only one."""
        if self.label is None and len(names) != 1:
            choices = f"which of {listed((name.removeprefix(prefix) for name in names), 12)} holds"
            raise DimlyError(f"{self.path}: {choices if names else 'what holds'} the answers? Name it with --answer.")
        for name in names if self.label is None else (self.label, prefix + self.label, f"{prefix}{self.label}.label"):
            if name in names:
                return name
        plain = [name.removeprefix(prefix) for name in names]
        if len(alike := [name for name in names if name.lower() == f"{prefix}{self.label}".lower()]) == 1:
            return alike[0]
        raise DimlyError(f"{self.path} has no answers named {shown(self.label)}. {suggestion(self.label, plain)}")

    @property
    def scores(self) -> Array | None:
        return None if self.confidence is None else self.table.numbers(self.confidence)

    def rejections(self, column: str) -> Array | None:
        """For each line, the status that rules it out."""
        if column not in self.table.names:
            return None
        status = pd.Series(self.table.text(column), dtype=object).fillna("submitted").str.lower()
        status = status.replace({"true": "skipped", "false": "submitted"})
        if (unknown := ~status.isin(_KEPT | _DISCARDED).to_numpy()).any():
            fix = f"Use one of {listed(sorted(_KEPT | _DISCARDED), 7)}."
            raise self.table.refusal(first(unknown), column, f"is not a known status. {fix}")
        return np.where(status.isin(_KEPT), np.array(None), status)

    def lines_of(self, found: Sequence[Line], own_key: str, traits: ExportTraits | None = None) -> Lines:
        """Items are told apart by the fields that the user's table has too, or else by `own_key`."""
        if not found:
            raise DimlyError(f"{self.path} has no records. Export the file again.")
        # An item's lines share its fields, which are read once.
        items = {id(line.fields): (line.place, line.fields) for line in found}
        table = table_of_objects(self.path, items.values(), replace(self.options, totals_row=False, where={}), True)
        table = table.take(pd.factorize(np.array([id(line.fields) for line in found]))[0])
        kept = table.rows_where(self.options.where)
        table, found = table.take(kept), [found[i] for i in kept]
        shared = [name for name in table.names if name in self.known]
        scores = np.array([line.confidence for line in found], dtype=float)
        return Lines(
            table,
            self.item or shared or [own_key],
            {name: name for name in table.names},
            np.array([as_text(line.annotator) or None for line in found], dtype=object),
            np.array(
                [as_text(line.answer).encode(errors="replace").decode().strip() or None for line in found], dtype=object
            ),
            np.array([line.left_out for line in found], dtype=object),
            np.array([line.gold for line in found], dtype=object),
            confidence=scores if np.isfinite(scores).any() else None,
            traits=traits or ExportTraits(),
        )


def _begins_with_numbered_voters(table: Table) -> bool:
    """As pandas writes a matrix. A first line that could be either that or votes is refused."""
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
            "Settle it with --header 1, or --header 0."
        )
    return False


def with_own(own: dict[str, Any], fields: dict[str, Any], prefix: str) -> dict[str, Any]:
    """A tool's values beside the user's fields, which get a prefix where they share a name."""
    return own | {prefix + name if name in own else name: value for name, value in fields.items()}


def named(names: Sequence[str], choices: Sequence[str]) -> str | None:
    """The first of the choices that a column is called, in any case."""
    return next((name for choice in choices for name in names if name.lower().replace(" ", "_") == choice), None)


def respelt(names: Sequence[str], spellings: Sequence[str]) -> list[str]:
    """The names in a tool's own case. A spelling that ends in "." or ":" is a prefix."""

    def own(name: str) -> str:
        for one in spellings:
            if name.lower() == one.lower() or (one[-1] in ".:" and name.lower().startswith(one.lower())):
                return one + name[len(one) :]
        return name

    return list(map(own, names))
