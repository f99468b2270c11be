"""Delimited text: its encoding, its separator, and its records as text."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from dimly import limits
from dimly.errors import DimlyError, shown, warn

Record = tuple[int, list[str]]  # the line on which it starts, and its cells
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
SAMPLE_RECORDS = 200


def as_utf8(path: Path, encoding: str | None) -> tuple[bytes, str]:
    """The file's text, and its encoding: the one asked for, that of its mark, UTF-8, or else cp1252."""
    raw = path.read_bytes()
    marked = next((name for mark, name in _BOMS if raw.startswith(mark)), None)
    for name in [encoding or marked] if encoding or marked else ["utf-8", "cp1252"]:
        try:
            data = raw if name == "utf-8" and raw.isascii() else raw.decode(str(name)).removeprefix("\ufeff").encode()
        except LookupError as error:
            raise DimlyError(f"{path}: the encoding {shown(name)} is unknown. Try utf-8, utf-16 or latin-1.") from error
        except UnicodeError as error:
            line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
            continue
        if b"\0" in data:
            raise DimlyError(f"{path} is not text, or is in an encoding with no mark. Try --encoding utf-16-le.")
        if name == "cp1252" and not encoding:
            word = next(re.finditer(rb"[A-Za-z]{0,20}[\x80-\xff][\w\x80-\xff]*", data))[0].decode()
            warn(
                f"{path} is not UTF-8, and is read as cp1252, with words such as {shown(word)}. If that is wrong, pass "
                "--encoding."
            )
        return data, str(name)
    raise DimlyError(f"{path}, line {line}: this is not {name} text. Name the file's encoding with --encoding.")


def records(data: bytes, separator: str, where: object, strict: bool = True) -> Iterator[Record]:
    """Every record, empty ones too."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_CHARACTERS + 1))
    lines: Any = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="")
    padded = re.compile(rf'" +(?={re.escape(separator)}|[\r\n]|$)')
    if separator != " ":
        lines = (_unpadded(line, padded) if '" ' in line else line for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            problem = f"a cell is past the limit of {limits.CELL_CHARACTERS:,} characters. Is a quote left open?"
        else:
            problem = 'a quote is left open, or text follows it. Write a quote inside a quoted cell as "".'
        raise DimlyError(f"{where}, line {start}: {problem}") from error


def _unpadded(line: str, padded: re.Pattern[str]) -> str:
    """The line without spaces between a closing quote and the separator."""
    return padded.sub(lambda found: found[0] if line.count('"', 0, found.start() + 1) % 2 else '"', line)


def find_separator(data: bytes, where: object) -> str:
    """The separator under which most of the first records have the same width."""
    declared = re.match(rb'"?sep=(.)"?[\r\n]', data)
    if declared:
        return declared[1].decode()
    if all(
        re.fullmatch(rb" *(-?[\d.]+(e[+-]\d+)? +)+-?[\d.]+(e[+-]\d+)? *", line)
        for line in data[: 1 << 16].splitlines()[:2] or [b""]
    ):
        # A bare matrix, as NumPy saves one.
        return " "
    best, best_score = ",", (0.0, 0)
    for separator in ",\t;|":
        sample = [cells for _, cells in islice(records(data, separator, where, strict=False), SAMPLE_RECORDS) if cells]
        widths = Counter(len(cells) for cells in sample if len(cells) > 1)
        if not widths:
            continue
        width, count = widths.most_common(1)[0]
        # One column of "cat|lynx" has its bars in the cells, but not in its header.
        if separator == "|" and len(sample[0]) == 1 and (count < sum(widths.values()) or width < 3):
            continue
        # One column of texts has a separator here and there, and a table below a title has it on most of its lines.
        below = list(dropwhile(lambda cells: len(cells) == 1, sample))
        if len(sample[0]) == 1 and (count < 2 or 2 * count < len(below)):
            continue
        if (count / len(sample), width) > best_score:
            best, best_score = separator, (count / len(sample), width)
    return best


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
