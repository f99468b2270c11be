"""`Table`: a file's cells, still as text, and the ways to read a column.

Inference on reading would merge the ids `007` and `7`, and lose classes named `NA` or `None`.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dimly.arrays import Array, first
from dimly.errors import DimlyError, for_shell, listed, shown, suggestion
from dimly.features.columns import kind_of
from dimly.files import cells
from dimly.files.options import ReadOptions
from dimly.parallel import thread_map

KINDS = ("number", "category", "date", "text", "vector", "image")
_SAMPLE = 2000
_LIST = r"^(\[[-+\d.eE\s]+(,[-+\d.eE\s]+)+\]|[-+\d.eE]+(\|[-+\d.eE]+)+)$"


@dataclass
class Table:
    """What `read_table` returns, which has an example.

    Attributes
    ----------
    columns : By name, Arrow arrays: text, or typed where the file stores types.
    notes : How the file was read.
    locate : Names a row's place in the file.
    """

    path: Path
    columns: dict[str, Any]
    n_rows: int
    locate: Callable[[int], str]
    options: ReadOptions = field(default_factory=ReadOptions)
    notes: list[str] = field(default_factory=list)
    # Where numbers were parsed at once for speed: the same table as text, read again if some column needs it.
    as_written: Callable[[], "Table"] | None = None
    # By column, the names that Hugging Face stores for its class numbers.
    class_names: dict[str, list[str]] = field(default_factory=dict)
    # The columns of a JSON file that held whole numbers, which are kept as text here.
    whole_numbers: frozenset[str] = frozenset()
    # The decimal mark and the order of dates: as a model remembers them, and then as this file shows them.
    conventions: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.n_rows

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    def column(self, name: str) -> Any:
        if name not in self.columns:
            raise DimlyError(f"{self.path} has no column {shown(name)}. {suggestion(name, self.columns)}")
        return self.columns[name]

    def refusal(self, row: int, name: str, problem: str) -> DimlyError:
        value = shown(self.column(name)[int(row)].as_py() or "")
        return DimlyError(f"{self.path}, {self.locate(row)}, column {shown(name)}: {value} {problem}")

    def take(self, rows: Array) -> "Table":
        columns = {name: column.take(pa.array(rows, pa.int64())) for name, column in self.columns.items()}
        again = self.as_written
        return replace(
            self,
            columns=columns,
            n_rows=len(rows),
            locate=lambda row: self.locate(int(rows[row])),
            as_written=again and cache(lambda: again().take(rows)),
        )

    def spelt_as(self, names: Iterable[str]) -> "Table":
        """The table with these names for the columns that differ from them only in case, where just one does."""
        names, alike = dict.fromkeys(names), defaultdict(list)
        for own in self.columns:
            alike[own.casefold()].append(own)
        new = {one[0]: name for name in names if len(one := alike[name.casefold()]) == 1 and one[0] not in names}
        if not new:
            return self
        self.notes += [f"the column {shown(own)} is read as {shown(name)}" for own, name in new.items()]
        again = self.as_written
        return replace(
            self,
            columns={new.get(own, own): column for own, column in self.columns.items()},
            class_names={new.get(own, own): labels for own, labels in self.class_names.items()},
            as_written=again and cache(lambda: again().spelt_as(names)),
        )

    def rows_where(self, where: Mapping[str, str]) -> Array:
        kept = np.ones(len(self), dtype=bool)
        for name in (name for name in where if name in self.columns):
            values = pd.Series(self.keys([name]), dtype=object).fillna("")
            matches = (
                values == where[name] if where[name] in set(values) else values.str.casefold() == where[name].casefold()
            )
            if not (kept & matches).any():
                fix = suggestion(where[name], values[kept].unique())
                raise DimlyError(f"{self.path} has no row where {shown(name)} is {shown(where[name])}. {fix}")
            kept &= matches.to_numpy()
            self.notes.append(f"kept the {kept.sum():,} row(s) where {shown(name)} is {shown(where[name])}")
        return np.flatnonzero(kept)

    def labels(self, name: str, known: Collection[str] = ()) -> Array:
        """A column of classes. Numbers with stored names become those, unless the `known` classes are the numbers."""
        values, names = self.keys([name]), self.class_names.get(name)
        if names is None or (set(known) & set(values) and not set(known) & set(names)):
            return values
        by_number = {"-1": None} | {str(k): label for k, label in enumerate(names)}
        codes, distinct = pd.factorize(values)
        sets = [[by_number.get(part, part) for part in value.split("|")] for value in distinct]
        return np.array([*("|".join(filter(None, own)) or None for own in sets), None], dtype=object).take(
            np.asarray(codes)
        )

    def text(self, name: str) -> Array:
        """The cells as strings, with None where they are empty."""
        column = self.column(name)
        if pa.types.is_string(column.type):
            return np.asarray(column.to_numpy(zero_copy_only=False), dtype=object)
        if is_vector_type(column.type):
            column = pc.binary_join(pc.cast(column, pa.list_(pa.string())), "|")
        elif is_image_type(column.type):
            column = pa.array([cell and cell.get("path") for cell in column.to_pylist()], pa.string())
        if pa.types.is_floating(column.type) and self.as_written is not None:
            column = self.as_written().columns.get(name, column)
        if pa.types.is_floating(column.type):
            whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**63))
            digits = pc.cast(pc.cast(column, pa.int64(), safe=False), pa.string())
            column = pc.if_else(whole, digits, pc.cast(column, pa.string()))
        return np.asarray(pc.cast(column, pa.string()).to_numpy(zero_copy_only=False), dtype=object)

    def keys(self, names: Sequence[str]) -> Array:
        """An id for each row from one or more columns, or None. `7.0` is `7`, as programs write ids with gaps."""
        parts = [
            pd.Series(self.text(name), dtype="str").str.replace(r"^(-?\d+)\.0(0*e\+00)?$", r"\1", regex=True)
            for name in names
        ]
        if len(parts) > 1:
            # Escaped, so that ("a / b", "c") and ("a", "b / c") stay apart.
            parts = [part.str.replace("/", "//") for part in parts]
        joined = parts[0].str.cat(parts[1:], sep=" / ") if len(parts) > 1 else parts[0]
        present = np.all([cells.as_flags(pc.is_valid(self.column(name))) for name in names], axis=0)
        return np.where(present, joined.to_numpy(dtype=object), np.array(None))

    @cached_property
    def _proven_marks(self) -> set[str]:
        samples = [column[:_SAMPLE] for column in self.columns.values() if pa.types.is_string(column.type)]
        sample = (
            pa.chunked_array(samples, pa.string()) if not samples else pa.concat_arrays([_whole(s) for s in samples])
        )
        return {mark for mark in ".," if cells.proves(sample, mark)}

    def _parsed(self, name: str, column: Any, strict: bool = True) -> Array:
        """The numbers, with NaN for whatever is not one."""
        decimal, marks = self.options.decimal, self._proven_marks
        decimal = decimal or (
            next(iter(marks)) if len(marks) == 1 else None if marks else self.conventions.get("decimal")
        )
        if decimal is not None:
            self.conventions["decimal"] = decimal
        elif not marks and self.options.separator in (",", None):
            decimal = "."
        if decimal == "." or (decimal is None and self.options.separator != ";" and "," not in marks):
            plain = cells.plain_numbers(column)
            if plain is not None:
                return plain
        if self.options.decimal is not None:
            return cells.written_numbers(column, self.options.decimal)
        readings = {mark: cells.written_numbers(column, mark) for mark in ".,"}
        unread = {mark: np.isnan(numbers).sum() for mark, numbers in readings.items()}
        if unread["."] != unread[","]:
            return readings[min(unread, key=unread.__getitem__)]
        differ = np.nan_to_num(readings["."]) != np.nan_to_num(readings[","])
        if decimal is None and differ.any() and strict:
            problem = "may have a decimal mark or a thousands mark. Settle it with --decimal . or --decimal ,"
            raise self.refusal(first(differ), name, problem)
        return readings[decimal or "."]

    def numbers(self, name: str, fix: str = "Correct it, or leave the cell empty.", skip: Array | None = None) -> Array:
        """The cells as numbers, with NaN for a gap and for the rows in `skip`."""
        column = self.column(name)
        if _is_numeric(column.type):
            return cells.as_floats(column)
        column = pc.cast(column, pa.string())
        if _is_boolean(column[:_SAMPLE]) and _is_boolean(column):
            return np.where(cells.is_gap(column), np.nan, cells.as_flags(pc.equal(pc.utf8_lower(column), "true")))
        numbers = self._parsed(name, column)
        unread = np.isnan(numbers) if skip is None else np.isnan(numbers) & ~skip
        if unread.sum() > column.null_count or skip is not None:
            unread &= ~cells.is_gap(column, cells.GAPS + cells.UNKNOWNS)
            if unread.any():
                raise self.refusal(first(unread), name, f"is not a number. {fix}")
        return numbers

    def dates(self, name: str) -> Any:
        column = self.column(name)
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            return pd.to_datetime(column.to_pandas(), utc=True)
        gaps = cells.is_gap(pc.cast(column, pa.string()))
        codes, distinct = pd.factorize(np.where(gaps, np.array(None), self.text(name)))
        values = [str(value) for value in distinct]
        day_first = self.options.dates == "dmy" if self.options.dates else cells.day_comes_first(values)
        if day_first is None and "dates" in self.conventions:
            day_first = self.conventions["dates"] == "dmy"
        if day_first is not None and cells.has_ordered_dates(values):
            self.conventions["dates"] = "dmy" if day_first else "mdy"
        if day_first is None:
            problem = "may begin with the day or with the month. Settle it with --dates dmy or --dates mdy."
            raise self.refusal(first(~gaps), name, problem)
        stamps = cells.written_dates(values, day_first).mask(~cells.looks_like_dates(pa.array(values, pa.string())))
        stamps = stamps.reindex(codes).reset_index(drop=True)
        unread = stamps.isna().to_numpy() & ~gaps
        if unread.any():
            raise self.refusal(first(unread), name, f"is not a date. Correct it, or pass --category {shown(name)}.")
        return stamps

    def kind(self, name: str) -> str:
        """How a column reads as a feature, judged by most of its cells. A stray cell is then an error."""
        column = self.column(name)
        if is_vector_type(column.type) or (pa.types.is_string(column.type) and _spells_lists(column[:_SAMPLE])):
            return "vector"
        if is_image_type(column.type):
            raise DimlyError(
                f"{self.path}: the column {shown(name)} holds images. Name it with --image, or --ignore it."
            )
        if not pa.types.is_string(column.type):
            dated = pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)
            return "number" if _is_numeric(column.type) else "date" if dated else "category"
        sample = pc.drop_null(column)
        sample = _whole(sample.take(pa.array(np.arange(0, len(sample), 1 + len(sample) // _SAMPLE))))
        sample = sample.filter(pa.array(~cells.is_gap(sample)))
        if len(sample) == 0 or _is_boolean(sample):
            return "number" if len(sample) or column.null_count == len(column) else "category"
        if cells.looks_like_dates(sample).mean() > 0.7:
            return "date"
        is_number = ~np.isnan(self._parsed(name, sample, strict=False))
        numbers, words = (pc.count_distinct(sample.filter(pa.array(own))).as_py() for own in (is_number, ~is_number))
        # Measurements differ from each other, however often one word stands in for them. Codes repeat.
        if is_number.mean() > 0.7 or (words <= 2 and numbers >= max(4, min(20, is_number.sum() / 2), 2 * words)):
            return "category" if cells.is_code(sample) else "number"
        return kind_of(pd.Series(self.text(name), dtype=object))

    def features(self, kinds: dict[str, str], settled: bool = False) -> Any:
        """A data frame that the encoder will read as `kinds` says, which a model may have `settled`."""

        def read(name: str) -> Any:
            if kinds[name] == "number":
                return self.numbers(
                    name, "Correct it." if settled else f"Correct it, or pass --category {shown(name)}."
                )
            if kinds[name] == "date":
                return self.dates(name)
            if kinds[name] in ("vector", "image"):
                return pd.Series(self._vectors(name) if kinds[name] == "vector" else self._images(name), dtype=object)
            text = pd.Series(self.text(name), dtype=object)
            return text.astype("category") if kinds[name] == "category" and not settled else text

        columns = dict(zip(kinds, thread_map(read, kinds, len(self) > 10_000), strict=True))
        frame = pd.DataFrame(columns, index=pd.RangeIndex(len(self)), copy=False)
        frame.attrs["text"] = [name for name, kind in kinds.items() if kind == "text"]
        return frame

    def _vectors(self, name: str) -> list[Any]:
        if is_vector_type(self.column(name).type):
            return list(self.column(name).to_numpy(zero_copy_only=False))
        return [
            cell and pd.to_numeric(re.split("[,|]", cell.strip("[] ")), errors="coerce") for cell in self.text(name)
        ]

    def _images(self, name: str) -> list[Any]:
        """A path is relative to the table's own folder, or else to the working one."""
        folder = self.path if self.path.is_dir() else self.path.parent

        def placed(cell: Any) -> Any:
            if isinstance(cell, dict) and not cell.get("bytes"):
                cell = cell.get("path")
            return str(folder / cell) if isinstance(cell, str) and os.path.exists(folder / cell) else cell

        return list(map(placed, self.column(name).to_pylist()))

    def to_frame(self, text: Sequence[str] = ()) -> Any:
        """Every column as the type that it seems to be. Those in `text`, such as ids and labels, stay text."""
        kinds = {name: "text" if name in text else self.kind(name) for name in [*self.columns, *text]}
        frame = self.features(kinds).assign(**{name: self.labels(name) for name in self.class_names})
        frame.attrs.clear()
        return frame


def _whole(column: Any) -> Any:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def is_vector_type(kind: Any) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return bool(is_list and pa.types.is_floating(kind.value_type))


def is_image_type(kind: Any) -> bool:
    """Hugging Face's `{bytes, path}`."""
    return bool(pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def _spells_lists(column: Any) -> bool:
    """Equally many numbers in each cell, as "[0.1, -2]" or "0.1|-2". A few whole ones are a set of classes."""
    cells = pc.drop_null(column)
    if not len(cells) or pc.mean(pc.match_substring_regex(cells, _LIST)).as_py() < 0.7:
        return False
    lengths = pc.count_substring_regex(cells, "[,|]").to_numpy()
    return bool(
        np.mean(lengths == lengths[0]) > 0.9 and (lengths[0] >= 7 or pc.any(pc.match_substring(cells, ".")).as_py())
    )


def _is_numeric(kind: Any) -> bool:
    return any(
        test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    )


def _is_boolean(column: Any) -> bool:
    words = cells.as_flags(pc.is_in(pc.utf8_lower(column), pa.array(["true", "false"])))
    return bool(words.any() and (words | cells.is_gap(column)).all())


QUESTION_NAMES = ("office", "race", "contest", "election", "question")


def which_value(table: Table, name: str) -> DimlyError:
    """The refusal of a file that holds several races or questions."""
    values = pd.Series(table.keys([name])).dropna().unique()
    return DimlyError(
        f"{table.path}: which {shown(name)} is it, of {listed(values, 12)}? "
        f"Pick one, as in --where {for_shell(f'{name}={values[0]}')}."
    )
