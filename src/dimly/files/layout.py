"""Turn a file's records into a table: find the header, and drop titles, empty rows, totals and stray spaces."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimly import limits
from dimly.errors import DimlyError, short_repr
from dimly.files import cells
from dimly.files.delimited import Record
from dimly.files.options import ReadOptions
from dimly.files.table import Table
from dimly.parallel import thread_map

# A cell that marks a row of totals, such as "Grand total:".
TOTAL = re.compile(r"((grand|sub|county|state)[ -]?)?(totals?|sum)( votes)?:?", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?")


class NoHeader(DimlyError):
    """The error for a file whose first line holds only numbers, and so seems to have no header."""


class NoRows(DimlyError):
    """The error for a file that has a header and no rows."""


def _count_filled(record: Record) -> int:
    """Count a record's non-empty cells."""
    return sum(bool(cell.strip()) for cell in record[1])


def find_header(sample: Sequence[Record], path: Path, options: ReadOptions) -> tuple[int, list[str]]:
    """Return the header's line number and the column names, from a sample of a file's first records.

    Unless `options.header` names the line, the header is the first record that has about as many non-empty cells as the
    others. With `options.header` 0, the line is 0 and the names are `column_1`, `column_2` and so on.
    """
    max_filled = max(map(_count_filled, sample), default=0)
    if not max_filled:
        raise DimlyError(f"{path} is empty. Give a table with a header and at least one row.")
    fix = "Use Python, with a sparse matrix."
    limits.check(f"{path}: columns", max(len(record[1]) for record in sample), limits.TABLE_COLUMNS, fix)
    if options.header == 0:
        return 0, [f"column_{j + 1}" for j in range(len(next(record for record in sample if _count_filled(record))[1]))]
    if options.header is not None:
        header = next((record for record in sample if record[0] == options.header and _count_filled(record)), None)
        if header is None:
            raise DimlyError(f"{path}, line {options.header} holds no header. Correct --header.")
        return header
    full_records = [
        record
        for record in sample
        if _count_filled(record) > max_filled / 2
        or (_count_filled(record) and not record[1][0].strip() and _count_filled(record) == max_filled - 1)
    ]
    # A title may also have a few cells, but only a header extends as far right as the rows below it.
    usual_last_column = np.median(
        [max(j for j, cell in enumerate(record[1]) if cell.strip()) for record in full_records]
    )
    line, names = next(
        record for record in full_records if any(cell.strip() for cell in record[1][int(usual_last_column) :])
    )
    skipped = [record for record in full_records if record[0] < line]
    # A record with numbers or empty cells is more likely the first row, below a shorter header.
    if skipped and any(_NUMBER.fullmatch(name.strip()) or not name.strip() for name in names):
        line, names = skipped[-1]
    if all(_NUMBER.fullmatch(name.strip()) for name in names if name.strip()):
        raise NoHeader(
            f"{path}, line {line} holds only numbers, so it does not look like a header. "
            f"Pass --header 0 if there is none, or --header {line} if these are the columns' names."
        )
    return line, names


def records_to_columns(
    body: Iterable[Record], names: Sequence[str], path: Path, notes: list[str], unit: str, keep_empty_rows: bool = False
) -> tuple[list[Any], list[int]]:
    """Transpose the records below the header into Arrow columns of text, and return them with each row's line.

    A record with the wrong number of cells raises DimlyError. Remarks below the table are left out and added to
    `notes`. `unit` is the word for a position in messages: "line" or "row". With `keep_empty_rows`, a blank line
    between the rows of a single column is a row, since that is how a spreadsheet saves an empty cell.
    """
    rows, lines, after_blank_or_total, remarks = [], [], False, []
    width, n_optional = len(names), _count_optional_cells(names)
    if keep_empty_rows and width == 1:
        body = list(body)
        last_line = max((line for line, row in body if row), default=0)
        body = [(line, row or [""]) for line, row in body if line <= last_line]
    for record in body:
        line, row = record
        if not _count_filled(record):
            after_blank_or_total = True
            if len(row) < width:
                continue
        elif (
            after_blank_or_total
            and _count_filled(record) == 1
            and width > 1
            and " " in row[0].strip()
            and (len(row) < width or width > 2)
        ):
            # A lone phrase after an empty line or a totals row is a footnote, provided that no rows follow it.
            remarks.append(record)
            continue
        else:
            if remarks:
                line, row = remarks[0]
                raise DimlyError(
                    f"{path}, {unit} {line}: {short_repr(row[0])} is a stray line between rows. Remove it."
                )
            after_blank_or_total = bool(TOTAL.fullmatch(row[0].strip()))
            row = row + [""] * (width - len(row)) if len(row) >= width - n_optional else row
            if any(cell.strip() for cell in row[width:]) or len(row) < width:
                raise DimlyError(
                    f"{path}, {unit} {line} has {len(row)} cells, but the header has {width}. Give every row a cell "
                    "for each column, put quotes round a cell that holds the separator, or pass --separator."
                )
        rows.append(row[:width])
        lines.append(line)
    notes += [f"{unit} {line} is a remark below the table: {short_repr(row[0])}" for line, row in remarks]
    return [pa.array(column, pa.string()) for column in (zip(*rows, strict=True) if rows else [[]] * width)], lines


def _count_optional_cells(names: Sequence[str]) -> int:
    """Return how many trailing cells a row may lack, which is 0 except in a Mechanical Turk file.

    Mechanical Turk omits the requester's "Approve" and "Reject" cells, and any empty answers before them.
    """
    if [name.strip() for name in names if name.strip()][-2:] != ["Approve", "Reject"]:
        return 0
    return sum(name.strip() in ("Approve", "Reject", "") or name.strip().startswith("Answer.") for name in names)


def trim_cells(column: Any, where: str) -> Any:
    """Strip the whitespace from a text column's cells, and turn empty cells into null.

    A cell that is too long raises DimlyError, which names the column as `where`. Other types of column are unchanged.
    """
    if not pa.types.is_string(column.type):
        return column
    column = pc.utf8_trim_whitespace(column)
    sizes = pc.binary_length(column)
    extremes = pc.min_max(sizes).as_py()
    if (extremes["max"] or 0) > limits.CELL_CHARACTERS:
        longest = pc.max(pc.utf8_length(column)).as_py()
        limits.check(f"{where}: a cell's characters", longest, limits.CELL_CHARACTERS, "Shorten it.")
    return pc.if_else(pc.equal(sizes, 0), None, column) if extremes["min"] == 0 else column


def build_table(
    path: Path,
    names: Sequence[str],
    columns: Sequence[Any],
    locate: Callable[[int], str],
    options: ReadOptions,
    notes: list[str],
    keep_empty_rows: bool,
) -> Table:
    """Build a `Table` from raw columns, without the rows and columns that hold no data.

    Cells are trimmed, and empty columns without a name are dropped. Empty rows, repeated headers and a totals row are
    dropped, each with a note in `notes`. Finally, only the rows that match `options.where` are kept.
    """
    n_rows, by_name = len(columns[0]) if columns else 0, {}
    limits.check(f"{path}: rows", n_rows, limits.TABLE_ROWS, "Fit on a sample.")
    limits.check(f"{path}: columns", len(names), limits.TABLE_COLUMNS, "Use Python, with a sparse matrix.")
    pairs = zip(names, columns, strict=True)
    columns = thread_map(
        lambda pair: trim_cells(pair[1], f"{path}, column {short_repr(pair[0])}"), pairs, n_rows > 10_000
    )
    for j, (name, column) in enumerate(zip(names, columns, strict=True)):
        name = " ".join(name.split())
        if name in by_name:
            raise DimlyError(f"{path} has two columns named {short_repr(name)}. Rename one.")
        if name or column.null_count < n_rows:
            by_name[name or f"column_{j + 1}"] = column
    table = Table(path, by_name, n_rows, locate, options, notes)
    empty, repeats_header = np.ones(n_rows, dtype=bool), np.full(n_rows, len(by_name) > 1)
    for name, column in by_name.items():
        if empty.any():
            empty &= cells.as_mask(pc.is_null(column))
        if repeats_header.any():
            repeats_header &= pa.types.is_string(column.type) and cells.as_mask(pc.equal(column, name))
    # With one column, an empty cell is a missing value, and dropping its row would shift all later rows.
    empty &= not keep_empty_rows and len(names) != 1
    for rows, reason in ((empty, "empty"), (repeats_header, "a repeated header")):
        if rows.any():
            notes.append(f"left out as {reason}: {rows.sum():,} row(s), the first on {locate(int(rows.argmax()))}")
    if (empty | repeats_header).any():
        table = table.take(np.flatnonzero(~(empty | repeats_header)))
    if not len(table):
        raise NoRows(f"{path} has no rows below its header. Check the file, or --header.")
    table = _drop_totals_row(table.with_case_of(options.where))
    return table.take(table.rows_where(options.where)) if options.where else table


def _drop_totals_row(table: Table) -> Table:
    """Return the table without its last row, if that is a totals row.

    Unless `options.totals_row` decides, a totals row has a cell such as "Total" that no other row has, in a table with
    numbers. If it has other cells too and none is its column's sum, DimlyError asks the user to decide.
    """
    last = len(table) - 1
    last_cells = {name: column[last].as_py() for name, column in table.columns.items() if column[last].is_valid}
    name = next((name for name, value in last_cells.items() if isinstance(value, str) and TOTAL.fullmatch(value)), None)
    if not last or table.options.totals_row is False or (name is None and not table.options.totals_row):
        return table
    body = table.take(np.arange(last))
    if name is not None and table.options.totals_row is None:
        has_numbers = any(body.column(other).null_count < last and body.kind(other) == "number" for other in body.names)
        if last_cells[name] in body.text(name) or not has_numbers:
            return table
        numeric = [other for other in last_cells if other != name and body.kind(other) == "number"]
        numeric_columns = [table.numbers(other) for other in numeric]
        # In a column of zeros, every row is the sum of the others.
        adds_up = any(
            column[-1] and np.isclose(np.nansum(column[:-1]), column[-1], rtol=0.01) for column in numeric_columns
        )
        if not adds_up and len(last_cells) > 1:
            problem = "may be a totals row, but does not add up. Pass --totals-row or --no-totals-row."
            raise table.cell_error(last, name, problem)
    table.notes.append(f"left out as a totals row: {table.locate(last)}")
    return body
