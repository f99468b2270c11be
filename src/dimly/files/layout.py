"""From a sheet's records to a table: titles above the header, empty rows, a totals row, stray spaces."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimly import limits
from dimly.errors import DimlyError, shown
from dimly.files import cells
from dimly.files.delimited import Record
from dimly.files.options import ReadOptions
from dimly.files.table import Table
from dimly.parallel import thread_map

TOTAL = re.compile(r"((grand|sub|county|state)[ -]?)?(totals?|sum)( votes)?:?", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?")


class NoHeader(DimlyError):
    """The first line holds only numbers."""


class NoRows(DimlyError):
    """There is only a header."""


def _filled(record: Record) -> int:
    return sum(bool(cell.strip()) for cell in record[1])


def find_header(sample: Sequence[Record], path: Path, options: ReadOptions) -> tuple[int, list[str]]:
    """The header's line (0 for none) and its cells. It is the first record that is about as full as the others."""
    fullest = max(map(_filled, sample), default=0)
    if not fullest:
        raise DimlyError(f"{path} is empty. Give a table with a header and at least one row.")
    limits.check(f"{path}: columns", max(len(record[1]) for record in sample), limits.TABLE_COLUMNS, "Use Python.")
    if options.header == 0:
        return 0, [f"column_{j + 1}" for j in range(len(next(record for record in sample if _filled(record))[1]))]
    if options.header is not None:
        found = next((record for record in sample if record[0] == options.header and _filled(record)), None)
        if found is None:
            raise DimlyError(f"{path}, line {options.header} holds no header. Correct --header.")
        return found
    wide = [
        record
        for record in sample
        if _filled(record) > fullest / 2
        or (_filled(record) and not record[1][0].strip() and _filled(record) == fullest - 1)
    ]
    # A title may hold a separator or two, but a header reaches as far as the rows below it.
    reach = np.median([max(j for j, cell in enumerate(record[1]) if cell.strip()) for record in wide])
    line, names = next(record for record in wide if any(cell.strip() for cell in record[1][int(reach) :]))
    skipped = [record for record in wide if record[0] < line]
    if skipped and any(_NUMBER.fullmatch(name.strip()) or not name.strip() for name in names):
        line, names = skipped[-1]
    if all(_NUMBER.fullmatch(name.strip()) for name in names if name.strip()):
        raise NoHeader(
            f"{path}, line {line} holds only numbers, so it does not look like a header. "
            f"Pass --header 0 if there is none, or --header {line} if these are the columns' names."
        )
    return line, names


def columns_of(
    body: Iterable[Record], names: Sequence[str], path: Path, notes: list[str], unit: str
) -> tuple[list[Any], list[int]]:
    """The records' columns, and each row's line. A record of another width is refused."""
    rows, lines, after_gap, remarks = [], [], False, []
    width, n_optional = len(names), _n_optional(names)
    for record in body:
        line, row = record
        if not _filled(record):
            after_gap = True
            if len(row) < width:
                continue
        elif (
            after_gap
            and _filled(record) == 1
            and width > 1
            and " " in row[0].strip()
            and (len(row) < width or width > 2)
        ):
            remarks.append(record)
            continue
        else:
            if remarks:
                line, row = remarks[0]
                raise DimlyError(f"{path}, {unit} {line}: {shown(row[0])} stands alone among the rows. Remove it.")
            after_gap = bool(TOTAL.fullmatch(row[0].strip()))
            row = row + [""] * (width - len(row)) if len(row) >= width - n_optional else row
            if any(cell.strip() for cell in row[width:]) or len(row) < width:
                raise DimlyError(
                    f"{path}, {unit} {line} has {len(row)} cells, but the header has {width}. Give every row a cell "
                    "for each column, put quotes round a cell that holds the separator, or pass --separator."
                )
        rows.append(row[:width])
        lines.append(line)
    notes += [f"{unit} {line} is a remark below the table: {shown(row[0])}" for line, row in remarks]
    return [pa.array(column, pa.string()) for column in (zip(*rows, strict=True) if rows else [[]] * width)], lines


def _n_optional(names: Sequence[str]) -> int:
    """Mechanical Turk leaves out a row's last cells: the two that are for the requester, and empty answers."""
    if [name.strip() for name in names if name.strip()][-2:] != ["Approve", "Reject"]:
        return 0
    return sum(name.strip() in ("Approve", "Reject", "") or name.strip().startswith("Answer.") for name in names)


def trimmed(column: Any, where: str) -> Any:
    """Text without spaces round it, and null where nothing is left."""
    if not pa.types.is_string(column.type):
        return column
    column = pc.utf8_trim_whitespace(column)
    sizes = pc.binary_length(column)
    extremes = pc.min_max(sizes).as_py()
    if (extremes["max"] or 0) > limits.CELL_CHARACTERS:
        longest = pc.max(pc.utf8_length(column)).as_py()
        limits.check(f"{where}: a cell's characters", longest, limits.CELL_CHARACTERS, "Shorten it.")
    return pc.if_else(pc.equal(sizes, 0), None, column) if extremes["min"] == 0 else column


def tidy(
    path: Path,
    names: Sequence[str],
    columns: Sequence[Any],
    locate: Callable[[int], str],
    options: ReadOptions,
    notes: list[str],
    keep_empty_rows: bool,
) -> Table:
    """The table without its empty columns, empty rows, repeated headers and totals row, each of them noted."""
    n_rows, named = len(columns[0]) if columns else 0, {}
    limits.check(f"{path}: rows", n_rows, limits.TABLE_ROWS, "Fit on a sample.")
    limits.check(f"{path}: columns", len(names), limits.TABLE_COLUMNS, "Use Python, with a sparse matrix.")
    pairs = zip(names, columns, strict=True)
    columns = thread_map(lambda pair: trimmed(pair[1], f"{path}, column {shown(pair[0])}"), pairs, n_rows > 10_000)
    for j, (name, column) in enumerate(zip(names, columns, strict=True)):
        name = " ".join(name.split())
        if name in named:
            raise DimlyError(f"{path} has two columns named {shown(name)}. Rename one.")
        if name or column.null_count < n_rows:
            named[name or f"column_{j + 1}"] = column
    table = Table(path, named, n_rows, locate, options, notes)
    empty, header_again = np.ones(n_rows, dtype=bool), np.full(n_rows, len(named) > 1)
    for name, column in named.items():
        if empty.any():
            empty &= cells.as_flags(pc.is_null(column))
        if header_again.any():
            header_again &= pa.types.is_string(column.type) and cells.as_flags(pc.equal(column, name))
    # With one column, an empty cell is a row like any other, and to drop it would shift all that follow.
    empty &= not keep_empty_rows and len(names) != 1
    for rows, what in ((empty, "empty"), (header_again, "the header again")):
        if rows.any():
            notes.append(f"left out as {what}: {rows.sum():,} row(s), the first on {locate(int(rows.argmax()))}")
    if (empty | header_again).any():
        table = table.take(np.flatnonzero(~(empty | header_again)))
    if not len(table):
        raise NoRows(f"{path} has no rows below its header. Check the file, or --header.")
    table = _without_totals(table.spelt_as(options.where))
    return table.take(table.rows_where(options.where)) if options.where else table


def _without_totals(table: Table) -> Table:
    last = len(table) - 1
    values = {name: column[last].as_py() for name, column in table.columns.items() if column[last].is_valid}
    name = next((name for name, value in values.items() if isinstance(value, str) and TOTAL.fullmatch(value)), None)
    if not last or table.options.totals_row is False or (name is None and not table.options.totals_row):
        return table
    body = table.take(np.arange(last))
    if name is not None and table.options.totals_row is None:
        has_numbers = any(body.column(one).null_count < last and body.kind(one) == "number" for one in body.names)
        if values[name] in body.text(name) or not has_numbers:
            return table
        numeric = [other for other in values if other != name and body.kind(other) == "number"]
        sums = [table.numbers(other) for other in numeric]
        adds_up = any(np.isclose(np.nansum(column[:-1]), column[-1], rtol=0.01) for column in sums)
        if not adds_up and len(values) > 1:
            problem = "may be a totals row, but does not add up. Settle it with --totals-row or --no-totals-row."
            raise table.refusal(last, name, problem)
    table.notes.append(f"left out as a totals row: {table.locate(last)}")
    return body
