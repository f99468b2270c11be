"""Read delimited text: detect its encoding and separator, and split it into records."""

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
from dimly.errors import DimlyError, short_repr, warn

Record = tuple[int, list[str]]  # the line on which it starts, and its cells
# How many records are searched for the header.
SAMPLE_RECORDS = 200
# The separators that are tried, and how many bytes are sampled to choose one.
_SEPARATORS, _SAMPLE_BYTES = ",\t;|", 1 << 15
# In a file with a title, at least this share of the lines must have equally many separators.
_MIN_REGULAR_SHARE = 0.8
# Up to this many lines of the title do not count toward that share.
_TITLE_LINES = 5
# A control character, as the separator of a single column whose texts contain all the usual ones.
_NO_SEPARATOR = "\x1f"


def as_utf8(path: Path, encoding: str | None, raw: bytes | None = None) -> tuple[bytes, str]:
    """Return a file's text as UTF-8 bytes, and the name of its original encoding.

    The text is decoded with `encoding` if that is given, and otherwise by its byte-order mark, as UTF-8, or as cp1252.
    If `raw` is given, it is decoded instead of the file, and `path` is used only in messages.
    """
    raw = path.read_bytes() if raw is None else raw
    text, name = (_decode(path, raw, encoding), encoding) if encoding else _detect_and_decode(path, raw)
    if "\0" in text:
        raise DimlyError(f"{path} is not text, or is UTF-16 with no byte-order mark. Try --encoding utf-16-le.")
    return text.removeprefix("\ufeff").encode(), name


def _decode(path: Path, raw: bytes, encoding: str) -> str:
    """Decode bytes with the user's encoding, or raise DimlyError with the line that fails."""
    try:
        return raw.decode(encoding)
    except LookupError as error:
        raise DimlyError(
            f"{path}: the encoding {short_repr(encoding)} is unknown. Try utf-8, utf-16 or latin-1."
        ) from error
    except UnicodeError as error:
        line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise DimlyError(
            f"{path}, line {line}: this is not {encoding} text. Name its encoding with --encoding."
        ) from None


def _detect_and_decode(path: Path, raw: bytes) -> tuple[str, str]:
    """Detect the encoding, and return the text and the encoding's name. Warn if it is cp1252, which is a guess."""
    # Without the added newline, an empty file would count as undecodable.
    detection = UnicodeDammit(raw if len(raw) > 3 else raw + b"\n", user_encodings=["utf-8", "cp1252"])
    text, name = str(detection.unicode_markup), str(detection.original_encoding)
    if detection.contains_replacement_characters or name not in (
        detection.detector.sniffed_encoding,
        "utf-8",
        "cp1252",
    ):
        raise DimlyError(f"{path} is neither UTF-8 nor cp1252. Name its encoding with --encoding; it may be {name}.")
    if name == "cp1252":
        word = next(re.finditer(r"[A-Za-z]{0,20}[^\x00-\x7f][^\s,;|\"]*", text))[0]
        warn(
            f"{path} is not UTF-8, and is read as cp1252, with words such as {short_repr(word)}. If that is wrong, "
            "pass --encoding."
        )
    return text, name


def parse_records(data: bytes, separator: str, where: object, strict: bool = True) -> Iterator[Record]:
    """Yield the line number and the cells of each record in UTF-8 text, including empty records.

    `where` names the file in errors. With `strict`, badly placed quotes raise DimlyError.
    """
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_CHARACTERS + 1))
    lines: Any = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="")
    padded = re.compile(rf'" +(?={re.escape(separator)}|[\r\n]|$)')
    n_quotes = 0

    def strip_padding(line: str) -> str:
        """Remove the spaces between a closing quote and the separator.

        Quotes are counted across the record's lines, since a quoted cell may span several.
        """
        nonlocal n_quotes
        before, n_quotes = n_quotes, n_quotes + line.count('"')
        if separator == " " or '" ' not in line:
            return line
        return padded.sub(lambda match: match[0] if (before + line.count('"', 0, match.start() + 1)) % 2 else '"', line)

    reader = csv.reader(map(strip_padding, lines), delimiter=separator, skipinitialspace=True, strict=strict)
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
    """Detect the separator of UTF-8 text.

    Excel's `sep=` line decides, if there is one. Otherwise a candidate must be in the first line, or occur equally
    often in nearly every line below a title. CleverCSV chooses among several candidates.
    """
    if declared := re.match(rb'"?sep=(.)"?[\r\n]', data):
        return declared[1].decode()
    sample = data[:_SAMPLE_BYTES].decode(errors="ignore")
    all_lines = re.sub(r'"[^"]*"', '""', sample).lstrip("\r\n").splitlines()
    lines = [line for line in all_lines if line.strip()] or [""]
    if all(re.fullmatch(r" *(-?[\d.]+(e[+-]\d+)? +)+-?[\d.]+(e[+-]\d+)? *", line) for line in lines[:2]):
        # Numbers separated by spaces, as from `numpy.savetxt`.
        return " "

    regular = [
        separator
        for separator in _SEPARATORS
        if separator in lines[0] and len({line.count(separator) for line in lines[:50]}) == 1
    ]
    candidates = regular or [
        separator
        for separator in _SEPARATORS
        if separator in lines[0] or _splits_table_below_title(all_lines, separator)
    ]
    if not candidates:
        # The file has one column, so choose a separator that splits none of its texts.
        unquoted = re.sub(rb'(?m)^"[^"]*(?:""[^"]*)*"', b"", data)
        return next((separator for separator in _SEPARATORS if separator.encode() not in unquoted), _NO_SEPARATOR)
    if len(candidates) == 1:
        return candidates[0]
    # Imported late, because the import takes a third of a second.
    import clevercsv

    dialect = clevercsv.Detector().detect(sample, delimiters=candidates)
    return (dialect and dialect.delimiter) or candidates[0]


def _splits_table_below_title(lines: list[str], separator: str) -> bool:
    """Return whether the lines are a table below a title, and not one column of texts that contain `separator`.

    Nearly all of the table's lines must hold the separator equally often. Unless an empty line sets the title off,
    the table must also be the longer part, and its header must not use the separator as punctuation.
    """
    start = next((i for i, line in enumerate(lines) if separator in line.strip(separator + " ")), len(lines))
    n_title_lines = sum(bool(line.strip()) for line in lines[:start])
    counts = [line.count(separator) for line in lines[start:] if line.strip()]
    usual_count, n_lines = mode(counts or [0]), max(len(counts), len(counts) + n_title_lines - _TITLE_LINES)
    # One bar on each line is a column of sets, such as "cat|lynx".
    if usual_count <= (separator == "|") or counts.count(usual_count) < max(_MIN_REGULAR_SHARE * n_lines, 2):
        return False
    is_set_off = not lines[start - 1].strip(separator + " ")
    return is_set_off or (len(counts) > n_title_lines and f"{separator} " not in lines[start])


def guess_numeric_columns(sample: Sequence[list[str]], width: int) -> list[bool]:
    """Return, for each column of a comma-separated sample, whether it holds only plain numbers, such as -1.5e3.

    All are False if a row has the wrong width, or if a cell seems to use a decimal comma.
    """
    if any(len(cells) != width or any(re.fullmatch(r"[-\d.]+,\d+ ?%?", cell) for cell in cells) for cells in sample):
        return [False] * width
    plain = re.compile(r"(-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?)?")
    return [any(column) and all(map(plain.fullmatch, column)) for column in zip(*sample, strict=True)] or [
        False
    ] * width


def parse_with_arrow(data: bytes, separator: str, first_line: int, numeric: Sequence[bool]) -> list[Any] | None:
    """Parse the columns from `first_line` on with Arrow's fast reader, or return None if the file is irregular.

    Columns for which `numeric` is true are parsed as floats, and the others as text.
    """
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
