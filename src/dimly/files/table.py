"""Define `Table`, which keeps a file's cells as text and parses each column on request.

Inferring types while reading would merge the ids `007` and `7`, and lose classes named `NA` or `None`.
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

from dimly.arrays import Array, first_true
from dimly.errors import DimlyError, did_you_mean, format_list, shell_join, short_repr
from dimly.features.columns import infer_column_kind
from dimly.files import cells
from dimly.files.options import ReadOptions
from dimly.parallel import thread_map

# The feature types that a column can be read as.
KINDS = ("number", "category", "date", "text", "vector", "image")
# How many cells are sampled to infer a column's type or decimal mark.
_SAMPLE_CELLS = 2000
# A list of numbers, written as "[0.1, -2]" or "0.1|-2".
_NUMBER_LIST = r"^(\[[-+\d.eE\s]+(,[-+\d.eE\s]+)+\]|[-+\d.eE]+(\|[-+\d.eE]+)+)$"


@dataclass
class Table:
    """A file's columns, with methods to parse them. `read_table` returns one, and has an example.

    Attributes
    ----------
    columns : An Arrow array for each column name: text, or typed where the file stores types.
    notes : Remarks on how the file was read.
    locate : A function that returns a row's position in the file, such as "line 12".
    """

    path: Path
    columns: dict[str, Any]
    n_rows: int
    locate: Callable[[int], str]
    options: ReadOptions = field(default_factory=ReadOptions)
    notes: list[str] = field(default_factory=list)
    # If numbers were parsed while reading, for speed: a function that reads the same table again as text.
    reread_as_text: Callable[[], "Table"] | None = None
    # By column, the names that Hugging Face stores for its class numbers.
    class_names: dict[str, list[str]] = field(default_factory=dict)
    # The columns of a JSON file that held whole numbers, which are kept as text here.
    whole_numbers: frozenset[str] = frozenset()
    # The "decimal" mark and the order of "dates": first as a saved model has them, then as parsing finds them.
    conventions: dict[str, str] = field(default_factory=dict)
    # The columns by which `rows_where` has picked rows.
    filtered_by: set[str] = field(default_factory=set)

    def __len__(self) -> int:
        return self.n_rows

    @property
    def names(self) -> list[str]:
        """The column names."""
        return list(self.columns)

    def column(self, name: str) -> Any:
        """Return a column's Arrow array, or raise DimlyError if there is no such column."""
        if name not in self.columns:
            raise DimlyError(f"{self.path} has no column {short_repr(name)}. {did_you_mean(name, self.columns)}")
        return self.columns[name]

    def cell_error(self, row: int, name: str, problem: str) -> DimlyError:
        """Return a DimlyError that names a cell's file, line, column and value, followed by `problem`."""
        cell = self.column(name)[int(row)].as_py()
        value = short_repr("" if cell is None else cell)
        return DimlyError(f"{self.path}, {self.locate(row)}, column {short_repr(name)}: {value} {problem}")

    def take(self, rows: Array) -> "Table":
        """Return a table of the rows at these positions."""
        columns = {name: column.take(pa.array(rows, pa.int64())) for name, column in self.columns.items()}
        read_as_text = self.reread_as_text
        return replace(
            self,
            columns=columns,
            n_rows=len(rows),
            locate=lambda row: self.locate(int(rows[row])),
            reread_as_text=read_as_text and cache(lambda: read_as_text().take(rows)),
        )

    def with_case_of(self, names: Iterable[str]) -> "Table":
        """Return the table with each column that matches one of `names`, ignoring case, renamed to that name.

        A name that matches several columns renames none.
        """
        names, by_casefold = dict.fromkeys(names), defaultdict(list)
        for old in self.columns:
            by_casefold[old.casefold()].append(old)
        renames = {
            matches[0]: name
            for name in names
            if len(matches := by_casefold[name.casefold()]) == 1 and matches[0] not in names
        }
        if not renames:
            return self
        self.notes += [f"the column {short_repr(old)} is read as {short_repr(name)}" for old, name in renames.items()]
        read_as_text = self.reread_as_text
        return replace(
            self,
            columns={renames.get(old, old): column for old, column in self.columns.items()},
            class_names={renames.get(old, old): labels for old, labels in self.class_names.items()},
            reread_as_text=read_as_text and cache(lambda: read_as_text().with_case_of(names)),
        )

    def rows_where(self, where: Mapping[str, str]) -> Array:
        """Return the positions of the rows that have the given value in each column of `where`.

        Case is ignored if no cell matches exactly. Columns that the table lacks are skipped. If no row is left,
        DimlyError is raised.
        """
        kept = np.ones(len(self), dtype=bool)
        for name in (name for name in where if name in self.columns):
            values = pd.Series(self.keys([name]), dtype=object).fillna("")
            matches = (
                values == where[name] if where[name] in set(values) else values.str.casefold() == where[name].casefold()
            )
            if not (kept & matches).any():
                fix = did_you_mean(where[name], values[kept].unique())
                raise DimlyError(f"{self.path} has no row where {short_repr(name)} is {short_repr(where[name])}. {fix}")
            kept &= matches.to_numpy()
            self.filtered_by.add(name)
            self.notes.append(f"kept the {kept.sum():,} row(s) where {short_repr(name)} is {short_repr(where[name])}")
        return np.flatnonzero(kept)

    def labels(self, name: str, known: Collection[str] = ()) -> Array:
        """Return a column of class labels as strings, with None for an unlabelled row.

        Hugging Face's class numbers are replaced by their stored names, unless the `known` classes are the numbers.
        """
        values, names = self.keys([name]), self.class_names.get(name)
        if names is None or (set(known) & set(values) and not set(known) & set(names)):
            return values
        by_number = {"-1": None} | {str(k): label for k, label in enumerate(names)}
        codes, distinct = pd.factorize(values)
        sets = [[by_number.get(part, part) for part in value.split("|")] for value in distinct]
        return np.array([*("|".join(filter(None, members)) or None for members in sets), None], dtype=object).take(
            np.asarray(codes)
        )

    def text(self, name: str) -> Array:
        """Return a column's cells as strings, with None where they are empty."""
        column = self.column(name)
        if pa.types.is_string(column.type):
            return np.asarray(column.to_numpy(zero_copy_only=False), dtype=object)
        if is_vector_type(column.type):
            column = pc.binary_join(pc.cast(column, pa.list_(pa.string())), "|")
        elif is_image_type(column.type):
            column = pa.array([cell and cell.get("path") for cell in column.to_pylist()], pa.string())
        if pa.types.is_floating(column.type) and self.reread_as_text is not None:
            column = self.reread_as_text().columns.get(name, column)
        if pa.types.is_floating(column.type):
            is_integer = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**63))
            digits = pc.cast(pc.cast(column, pa.int64(), safe=False), pa.string())
            column = pc.if_else(is_integer, digits, pc.cast(column, pa.string()))
        return np.asarray(pc.cast(column, pa.string()).to_numpy(zero_copy_only=False), dtype=object)

    def keys(self, names: Sequence[str]) -> Array:
        """Return a string id for each row, joined from the named columns, or None where one of them is empty.

        `7.0` becomes `7`, because programs write integer ids as floats when some are missing.
        """
        parts = [
            pd.Series(self.text(name), dtype="str").str.replace(r"^(-?\d+)\.0(0*e\+00)?$", r"\1", regex=True)
            for name in names
        ]
        if len(parts) > 1:
            # Escaped, so that ("a / b", "c") and ("a", "b / c") stay apart.
            parts = [part.str.replace("/", "//") for part in parts]
        joined = parts[0].str.cat(parts[1:], sep=" / ") if len(parts) > 1 else parts[0]
        present = np.all([cells.as_mask(pc.is_valid(self.column(name))) for name in names], axis=0)
        return np.where(present, joined.to_numpy(dtype=object), np.array(None))

    @cached_property
    def _decimal_marks_in_use(self) -> set[str]:
        """The decimal marks that some unambiguous number in the first rows uses."""
        samples = [column[:_SAMPLE_CELLS] for column in self.columns.values() if pa.types.is_string(column.type)]
        sample = (
            pa.chunked_array(samples, pa.string())
            if not samples
            else pa.concat_arrays([_contiguous(s) for s in samples])
        )
        return {mark for mark in ".," if cells.requires_decimal_mark(sample, mark)}

    @property
    def decimal_mark(self) -> str | None:
        """The mark in `options`, else the one that the unambiguous numbers use, else the one in `conventions`."""
        marks = self._decimal_marks_in_use
        if self.options.decimal or len(marks) > 1:
            return self.options.decimal
        return next(iter(marks), self.conventions.get("decimal"))

    def _parse_numbers(self, name: str, column: Any, strict: bool = True) -> Array:
        """Parse a text column as numbers, with NaN for any cell that is not one.

        The decimal mark is the one in `options`, or else the one that parses more cells. In a tie, it is the one that
        the file's unambiguous numbers use, or that `conventions` remembers. If it is still unknown and matters,
        `strict` raises DimlyError.
        """
        decimal, marks = self.decimal_mark, self._decimal_marks_in_use
        if decimal is not None:
            self.conventions["decimal"] = decimal
        elif not marks and self.options.separator in (",", None):
            decimal = "."
        if decimal == "." or (decimal is None and self.options.separator != ";" and "," not in marks):
            plain = cells.parse_plain_numbers(column)
            if plain is not None:
                return plain
        if self.options.decimal is not None:
            return cells.parse_formatted_numbers(column, self.options.decimal)
        readings = {mark: cells.parse_formatted_numbers(column, mark) for mark in ".,"}
        n_unparsed = {mark: np.isnan(numbers).sum() for mark, numbers in readings.items()}
        if n_unparsed["."] != n_unparsed[","]:
            return readings[min(n_unparsed, key=n_unparsed.__getitem__)]
        differ = np.nan_to_num(readings["."]) != np.nan_to_num(readings[","])
        if decimal is None and differ.any() and strict:
            problem = "may have a decimal mark or a thousands mark. Pass --decimal . or --decimal ,"
            raise self.cell_error(first_true(differ), name, problem)
        return readings[decimal or "."]

    def numbers(self, name: str, fix: str = "Correct it, or leave the cell empty.", skip: Array | None = None) -> Array:
        """Return a column's cells as floats, with NaN for missing values.

        A cell that is not a number raises DimlyError, with `fix` as the advice. Rows in the mask `skip` get NaN
        instead.
        """
        column = self.column(name)
        if _is_numeric(column.type):
            return cells.as_floats(column)
        column = pc.cast(column, pa.string())
        if _is_boolean(column[:_SAMPLE_CELLS]) and _is_boolean(column):
            return np.where(cells.missing_mask(column), np.nan, cells.as_mask(pc.equal(pc.utf8_lower(column), "true")))
        numbers = self._parse_numbers(name, column)
        is_invalid = np.isnan(numbers) if skip is None else np.isnan(numbers) & ~skip
        if is_invalid.sum() > column.null_count or skip is not None:
            is_invalid &= ~cells.missing_mask(column, cells.MISSING_WORDS + cells.UNKNOWN_WORDS)
            if is_invalid.any():
                raise self.cell_error(first_true(is_invalid), name, f"is not a number. {fix}")
        return numbers

    def dates(self, name: str) -> Any:
        """Return a column's cells as UTC time stamps, with NaT for missing values.

        The order of day and month comes from `options`, the values themselves, or `conventions`. If none of them
        decides, or a cell is not a date, DimlyError is raised.
        """
        column = self.column(name)
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            return pd.to_datetime(column.to_pandas(), utc=True)
        is_empty = cells.missing_mask(pc.cast(column, pa.string()))
        codes, distinct = pd.factorize(np.where(is_empty, np.array(None), self.text(name)))
        values = [str(value) for value in distinct]
        day_first = self.options.dates == "dmy" if self.options.dates else cells.day_comes_first(values)
        if day_first is None and "dates" in self.conventions:
            day_first = self.conventions["dates"] == "dmy"
        if day_first is not None and cells.has_day_month_dates(values):
            self.conventions["dates"] = "dmy" if day_first else "mdy"
        if day_first is None:
            problem = "may begin with the day or with the month. Pass --dates dmy or --dates mdy."
            raise self.cell_error(first_true(~is_empty), name, problem)
        stamps = cells.parse_dates(values, day_first).mask(~cells.looks_like_dates(pa.array(values, pa.string())))
        stamps = stamps.reindex(codes).reset_index(drop=True)
        is_invalid = stamps.isna().to_numpy() & ~is_empty
        if is_invalid.any():
            raise self.cell_error(
                first_true(is_invalid), name, f"is not a date. Correct it, or pass --category {short_repr(name)}."
            )
        return stamps

    def kind(self, name: str) -> str:
        """Infer a column's feature type: "number", "category", "date", "text" or "vector".

        A clear majority of a sample of cells decides, so a stray cell raises an error when the column is parsed. A
        column of embedded images raises DimlyError, since the user must name it.
        """
        column = self.column(name)
        if is_vector_type(column.type) or (
            pa.types.is_string(column.type) and _holds_vectors_as_text(column[:_SAMPLE_CELLS])
        ):
            return "vector"
        if is_image_type(column.type):
            raise DimlyError(
                f"{self.path}: the column {short_repr(name)} holds images. Name it with --image, or --ignore it."
            )
        if not pa.types.is_string(column.type):
            is_date = pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)
            return "number" if _is_numeric(column.type) else "date" if is_date else "category"
        sample = pc.drop_null(column)
        sample = _contiguous(sample.take(pa.array(np.arange(0, len(sample), 1 + len(sample) // _SAMPLE_CELLS))))
        sample = sample.filter(pa.array(~cells.missing_mask(sample)))
        if len(sample) == 0 or _is_boolean(sample):
            return "number" if len(sample) or column.null_count == len(column) else "category"
        if cells.looks_like_dates(sample).mean() > 0.7:
            return "date"
        is_number = ~np.isnan(self._parse_numbers(name, sample, strict=False))
        n_numbers, n_words = (
            pc.count_distinct(sample.filter(pa.array(mask))).as_py() for mask in (is_number, ~is_number)
        )
        # Many distinct numbers beside one or two words, such as "pending", are measurements. Codes would repeat.
        if is_number.mean() > 0.7 or (n_words <= 2 and n_numbers >= max(4, min(20, is_number.sum() / 2), 2 * n_words)):
            return "category" if cells.is_zero_padded(sample) else "number"
        return infer_column_kind(pd.Series(self.text(name), dtype=object))

    def features(self, kinds: dict[str, str], settled: bool = False) -> Any:
        """Return a data frame of the columns in `kinds`, each parsed as the feature type given there.

        The encoder will read each column as that type. `settled` means that a fitted model has fixed the types:
        categories then stay strings, and a cell that is not a number gets no advice to change the type.
        """

        def read(name: str) -> Any:
            """Parse one column as its feature type."""
            if kinds[name] == "number":
                return self.numbers(
                    name, "Correct it." if settled else f"Correct it, or pass --category {short_repr(name)}."
                )
            if kinds[name] == "date":
                return self.dates(name)
            if kinds[name] in ("vector", "image"):
                return pd.Series(
                    self._parse_vectors(name) if kinds[name] == "vector" else self._resolve_images(name), dtype=object
                )
            text = pd.Series(self.text(name), dtype=object)
            return text.astype("category") if kinds[name] == "category" and not settled else text

        self._note_order_of_dates([name for name, kind in kinds.items() if kind == "date"])
        columns = dict(zip(kinds, thread_map(read, kinds, len(self) > 10_000), strict=True))
        frame = pd.DataFrame(columns, index=pd.RangeIndex(len(self)), copy=False)
        frame.attrs["text"] = [name for name, kind in kinds.items() if kind == "text"]
        return frame

    def _note_order_of_dates(self, names: Sequence[str]) -> None:
        """Store in `conventions` the order of day and month that these columns show, for those that show none."""
        texts = [self.column(name) for name in names if pa.types.is_string(self.column(name).type)]
        distinct = [pc.unique(pc.drop_null(column)).to_pylist() for column in texts if len(texts) > 1]
        shown = {cells.day_comes_first(values) for values in distinct if cells.has_day_month_dates(values)} - {None}
        if len(shown) == 1:
            self.conventions["dates"] = "dmy" if shown.pop() else "mdy"

    def _parse_vectors(self, name: str) -> list[Any]:
        """Return a column's cells as arrays of numbers, parsing text such as "[0.1, -2]" or "0.1|-2"."""
        if is_vector_type(self.column(name).type):
            return list(self.column(name).to_numpy(zero_copy_only=False))
        return [
            cell and pd.to_numeric(re.split("[,|]", cell.strip("[] ")), errors="coerce") for cell in self.text(name)
        ]

    def _resolve_images(self, name: str) -> list[Any]:
        """Return a column's image cells, with paths resolved in the table's folder, or else left as they are."""
        folder = self.path if self.path.is_dir() else self.path.parent

        def resolve(cell: Any) -> Any:
            """Return a cell with any image path resolved in the table's folder."""
            if isinstance(cell, dict) and not cell.get("bytes"):
                cell = cell.get("path")
            return str(folder / cell) if isinstance(cell, str) and os.path.exists(folder / cell) else cell

        return list(map(resolve, self.column(name).to_pylist()))

    def to_frame(self, text: Sequence[str] = ()) -> Any:
        """Return a data frame with inferred column types. Columns in `text`, such as ids and labels, stay text."""
        kinds = {name: "text" if name in text else self.kind(name) for name in [*self.columns, *text]}
        frame = self.features(kinds).assign(**{name: self.labels(name) for name in self.class_names})
        frame.attrs.clear()
        return frame


def _contiguous(column: Any) -> Any:
    """Return an Arrow column as one contiguous array."""
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def is_vector_type(arrow_type: Any) -> bool:
    """Return whether an Arrow type is a list of floats, such as an embedding."""
    is_list = (
        pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type)
    )
    return bool(is_list and pa.types.is_floating(arrow_type.value_type))


def is_image_type(arrow_type: Any) -> bool:
    """Return whether an Arrow type is Hugging Face's image struct, `{bytes, path}`."""
    return bool(pa.types.is_struct(arrow_type) and arrow_type.get_field_index("bytes") >= 0)


def _holds_vectors_as_text(column: Any) -> bool:
    """Return whether a text column holds vectors of equal length, written as "[0.1, -2]" or "0.1|-2".

    Lists of fewer than eight whole numbers are taken for sets of classes instead.
    """
    cells = pc.drop_null(column)
    if not len(cells) or pc.mean(pc.match_substring_regex(cells, _NUMBER_LIST)).as_py() < 0.7:
        return False
    lengths = pc.count_substring_regex(cells, "[,|]").to_numpy()
    return bool(
        np.mean(lengths == lengths[0]) > 0.9 and (lengths[0] >= 7 or pc.any(pc.match_substring(cells, ".")).as_py())
    )


def _is_numeric(arrow_type: Any) -> bool:
    """Return whether an Arrow type holds numbers or Booleans."""
    return any(
        test(arrow_type)
        for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    )


def _is_boolean(column: Any) -> bool:
    """Return whether a text column holds "true" or "false", and otherwise only missing values."""
    words = cells.as_mask(pc.is_in(pc.utf8_lower(column), pa.array(["true", "false"])))
    return bool(words.any() and (words | cells.missing_mask(column)).all())


# Names of a column that says which race or question a row belongs to.
QUESTION_NAMES = ("office", "race", "contest", "election", "question")


def several_values_error(table: Table, name: str) -> DimlyError:
    """Return a DimlyError that asks the user to pick one value of a column of races or questions, with --where."""
    values = pd.Series(table.keys([name])).dropna().unique()
    return DimlyError(
        f"{table.path}: which {short_repr(name)} should be read, of {format_list(values, 12)}? "
        f"Pick one, as in --where {shell_join(f'{name}={values[0]}')}."
    )
