"""Delimited text: its encoding, its separator, and its records as text."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mode
from typing import Any

import pyarrow as pa
import pyarrow.csv
from bs4 import UnicodeDammit

from dimly import limits
from dimly.errors import DimlyError, shown, warn

Record = tuple[int, list[str]]  # the line on which it starts, and its cells
SAMPLE_RECORDS = 200
_SEPARATORS, _SAMPLE_BYTES, _MOST_LINES, _TITLE_LINES = ",\t;|", 1 << 15, 0.8, 5
_NONE = "\x1f"


def as_utf8(path: Path, encoding: str | None, raw: bytes | None = None) -> tuple[bytes, str]:
    """Return a file's text, or that of its `raw` bytes, as UTF-8, and the encoding that it had.

    That is the one asked for, that of its byte-order mark, UTF-8, or else cp1252.
    """
    raw = path.read_bytes() if raw is None else raw
    text, name = (_decoded(path, raw, encoding), encoding) if encoding else _detected(path, raw)
    if "\0" in text:
        raise DimlyError(f"{path} is not text, or is in an encoding with no mark. Try --encoding utf-16-le.")
    return text.removeprefix("\ufeff").encode(), name


def _decoded(path: Path, raw: bytes, encoding: str) -> str:
    try:
        return raw.decode(encoding)
    except LookupError as error:
        raise DimlyError(f"{path}: the encoding {shown(encoding)} is unknown. Try utf-8, utf-16 or latin-1.") from error
    except UnicodeError as error:
        line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise DimlyError(
            f"{path}, line {line}: this is not {encoding} text. Name its encoding with --encoding."
        ) from None


def _detected(path: Path, raw: bytes) -> tuple[str, str]:
    # The line end keeps an empty file from counting as undecodable.
    found = UnicodeDammit(raw if len(raw) > 3 else raw + b"\n", user_encodings=["utf-8", "cp1252"])
    text, name = str(found.unicode_markup), str(found.original_encoding)
    if found.contains_replacement_characters or name not in (found.detector.sniffed_encoding, "utf-8", "cp1252"):
        raise DimlyError(f"{path} is neither UTF-8 nor cp1252. Name its encoding with --encoding; it may be {name}.")
    if name == "cp1252":
        word = next(re.finditer(r"[A-Za-z]{0,20}[^\x00-\x7f][^\s,;|\"]*", text))[0]
        warn(
            f"{path} is not UTF-8, and is read as cp1252, with words such as {shown(word)}. If that is wrong, "
            "pass --encoding."
        )
    return text, name


def records(data: bytes, separator: str, where: object, strict: bool = True) -> Iterator[Record]:
    """Every record, empty ones too."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_CHARACTERS + 1))
    lines: Any = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="")
    padded = re.compile(rf'" +(?={re.escape(separator)}|[\r\n]|$)')
    n_quotes = 0

    def unpadded(line: str) -> str:
        """Without spaces between a closing quote and the separator. The record's earlier lines may have opened one."""
        nonlocal n_quotes
        before, n_quotes = n_quotes, n_quotes + line.count('"')
        if separator == " " or '" ' not in line:
            return line
        return padded.sub(lambda found: found[0] if (before + line.count('"', 0, found.start() + 1)) % 2 else '"', line)

    reader = csv.reader(map(unpadded, lines), delimiter=separator, skipinitialspace=True, strict=strict)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start, n_quotes = reader.line_num + 1, 0
    except csv.Error as error:
        if "field limit" in str(error):
            problem = f"a cell is past the limit of {limits.CELL_CHARACTERS:,} characters. Is a quote left open?"
        else:
            problem = 'a quote is left open, or text follows it. Write a quote inside a quoted cell as "".'
        raise DimlyError(f"{where}, line {start}: {problem}") from error


def find_separator(data: bytes) -> str:
    """One that the first line has, or that nearly every line below a title has as often."""
    if declared := re.match(rb'"?sep=(.)"?[\r\n]', data):
        return declared[1].decode()
    sample = data[:_SAMPLE_BYTES].decode(errors="ignore")
    all_lines = re.sub(r'"[^"]*"', '""', sample).lstrip("\r\n").splitlines()
    lines = [line for line in all_lines if line.strip()] or [""]
    if all(re.fullmatch(r" *(-?[\d.]+(e[+-]\d+)? +)+-?[\d.]+(e[+-]\d+)? *", line) for line in lines[:2]):
        # A bare matrix, as NumPy saves one.
        return " "

    regular = [one for one in _SEPARATORS if one in lines[0] and len({line.count(one) for line in lines[:50]}) == 1]
    candidates = regular or [one for one in _SEPARATORS if one in lines[0] or _splits_table_below_title(all_lines, one)]
    if not candidates:
        # One column: any separator that splits none of its texts.
        unquoted = re.sub(rb'(?m)^"[^"]*(?:""[^"]*)*"', b"", data)
        return next((one for one in _SEPARATORS if one.encode() not in unquoted), _NONE)
    if len(candidates) == 1:
        return candidates[0]
    # It takes a third of a second to import.
    import clevercsv

    dialect = clevercsv.Detector().detect(sample, delimiters=candidates)
    return (dialect and dialect.delimiter) or candidates[0]


def _splits_table_below_title(lines: list[str], separator: str) -> bool:
    """Tell a table below a title from one column of texts, some of which hold the separator.

    Nearly all of the table's lines must hold the separator equally often. Unless an empty line sets the title off,
    the table must also be the longer part, and its header must not use the separator as punctuation.
    """
    start = next((i for i, line in enumerate(lines) if separator in line.strip(separator + " ")), len(lines))
    n_title_lines = sum(bool(line.strip()) for line in lines[:start])
    counts = [line.count(separator) for line in lines[start:] if line.strip()]
    usual, n_lines = mode(counts or [0]), max(len(counts), len(counts) + n_title_lines - _TITLE_LINES)
    # One bar on each line is a column of sets, such as "cat|lynx".
    if usual <= (separator == "|") or counts.count(usual) < max(_MOST_LINES * n_lines, 2):
        return False
    is_set_off = not lines[start - 1].strip(separator + " ")
    return is_set_off or (len(counts) > n_title_lines and f"{separator} " not in lines[start])


def plainly_numeric(sample: Sequence[list[str]], width: int) -> list[bool]:
    """Which columns of a comma-separated sample hold only numbers as programs write them."""
    if any(len(cells) != width or any(re.fullmatch(r"[-\d.]+,\d+ ?%?", cell) for cell in cells) for cells in sample):
        return [False] * width
    plain = re.compile(r"(-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?)?")
    return [any(column) and all(map(plain.fullmatch, column)) for column in zip(*sample, strict=True)] or [
        False
    ] * width


def regular_columns(data: bytes, separator: str, first_line: int, numeric: Sequence[bool]) -> list[Any] | None:
    """The columns from `first_line` on, at Arrow's speed; None for a file that is not perfectly regular."""
    if b'"' in data and (
        data.count(b'"') % 2 or b'" ' + separator.encode() in data or separator.encode() + b' "' in data
    ):
        return None
    names = [str(j) for j in range(len(numeric))]
    types = {name: pa.float64() if number else pa.string() for name, number in zip(names, numeric, strict=True)}
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(skip_rows=first_line - 1, column_names=names, block_size=1 << 23),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=b'"' in data),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[""], check_utf8=False),
        )
    except (pa.ArrowException, ValueError):
        return None
    return list(table.columns)
