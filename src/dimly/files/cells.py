"""Parse numbers and dates from text as people write it.

A `column` in this module is an Arrow array of text.
"""

import datetime
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dimly.arrays import Array

# Lower-case words that mean a missing value.
MISSING_WORDS = [
    "na",
    "n/a",
    "nan",
    "null",
    "none",
    "nil",
    "<na>",
    "#n/a",
    "nat",
    "missing",
    "?",
    "-",
    "--",
    "–",
    "—",
    ".",
]
# These mean a missing value in a column of numbers, but may be real values in a column of categories.
UNKNOWN_WORDS = ["unknown", "unk", "not known", "not available", "n.a."]
# Spaces and apostrophes, which may separate thousands.
_SPACES = r"[ \x{00a0}\x{202f}\x{2009}'’]"
_CURRENCY = rf"{_SPACES}*[$€£¥₹]{_SPACES}*"
# For each decimal mark, the numbers that are valid with that mark only: "1,5" is one, and "1,500" is not.
_UNAMBIGUOUS_NUMBER = {
    mark: (
        rf"^[^\d.,]*(0\{mark}\d+|\d+\{mark}(\d{{1,2}}|\d{{4,}})|\d{{4,}}\{mark}\d+|"
        rf"[\d\{other}]+\{other}\d{{3}}\{mark}\d+)[^\d.,]*$"
    )
    for mark, other in (".,", ",.")
}


def as_mask(values: Any) -> Array:
    """Convert an Arrow array of Booleans to a NumPy mask, with False for null."""
    return np.asarray(pc.fill_null(values, False).to_numpy(zero_copy_only=False), dtype=bool)


def as_floats(values: Any) -> Array:
    """Convert an Arrow array to NumPy floats, with NaN for null."""
    values = values if values.type == pa.float64() else pc.cast(values, pa.float64(), safe=False)
    return np.asarray(values.to_numpy(zero_copy_only=False), dtype=float)


def missing_mask(column: Any, words: Sequence[str] = MISSING_WORDS) -> Array:
    """Return a mask of the missing values: cells that are null or, in any case, one of `words`."""
    return as_mask(pc.or_kleene(pc.is_null(column), pc.is_in(pc.utf8_lower(column), pa.array(words))))


def requires_decimal_mark(column: Any, mark: str) -> bool:
    """Return whether some cell is a number only if `mark` ("." or ",") is the decimal mark."""
    return bool(as_mask(pc.match_substring_regex(column, _UNAMBIGUOUS_NUMBER[mark])).any())


def parse_plain_numbers(column: Any) -> Array | None:
    """Parse a column of plain numbers, such as -1.5e3, or return None if any cell is not one."""
    try:
        return as_floats(column)
    except pa.ArrowInvalid:
        return None


def parse_formatted_numbers(column: Any, decimal: str) -> Array:
    """Parse numbers that may have thousands marks, currency or percent signs, with NaN for any other cell.

    `decimal` is the decimal mark. "5%" is 0.05, and "(5)" is -5, as in accounts.
    """
    thousands = rf"(?:{_SPACES}|\{'.' if decimal == ',' else ','})"
    text = pc.replace_substring_regex(pc.replace_substring(column, "−", "-"), _CURRENCY, "")
    text = pc.replace_substring_regex(text, r"^\((.*)\)$", r"-\1")
    percent = as_mask(pc.ends_with(text, "%"))
    text = pc.replace_substring_regex(text, rf"{_SPACES}*%$", "")
    integer_part = rf"(\d+|[1-9]\d{{0,2}}({thousands}\d{{2,3}})*{thousands}\d{{3}})"
    valid = pc.match_substring_regex(
        text, rf"^[+-]?(({integer_part}(\{decimal}\d*)?|\{decimal}\d+)([eE][+-]?\d+)?|(?i:inf|infinity))$"
    )
    text = pc.replace_substring(pc.replace_substring_regex(text, rf"^\+|{thousands}", ""), decimal, ".")
    numbers = as_floats(pc.if_else(valid, text, None))
    return np.where(percent, numbers / 100, numbers)


def is_zero_padded(column: Any) -> bool:
    """Return whether a column has leading zeros and no decimals, as postcodes and ids do."""
    padded = as_mask(pc.match_substring_regex(column, r"^0\d+$")).any()
    return bool(padded and not as_mask(pc.match_substring_regex(column, r"\d[.,]\d")).any())


# Patterns of dates, each with an optional time: 2024-02-01, 01/02/2024, and with the month's name.
_TIME = r"([ T,]+\d{1,2}:\d{2}.*)?$"
_ISO_DATE, _NUMERIC_DATE = r"^\d{4}[-/.]\d{1,2}[-/.]\d{1,2}" + _TIME, r"^(\d{1,2})([-/.])(\d{1,2})[-/.](?:\d{4}|\d{2})"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_MONTH_NAME_DATE = rf"^(\w+,? )?(\d{{1,2}}[ -]{_MONTH}[ ,-]+\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}})" + _TIME


def looks_like_dates(column: Any) -> Array:
    """Return a mask of the cells that are shaped like dates: "2024-02-01", "1/2/24" or "1 Feb 2024"."""
    return as_mask(pc.match_substring_regex(column, f"{_ISO_DATE}|{_NUMERIC_DATE}{_TIME}|{_MONTH_NAME_DATE}"))


def day_comes_first(values: list[str]) -> bool | None:
    """Return whether dates such as 01/02/2024 begin with the day, or None if that is ambiguous.

    Dates with dots begin with the day. The result is False if no value has this form.
    """
    parts = [match.groups() for value in values if (match := re.match(_NUMERIC_DATE, value))]
    if any(int(first) > 12 or mark == "." for first, mark, _ in parts):
        return True
    return False if not parts or any(int(second) > 12 for _, _, second in parts) else None


def has_day_month_dates(values: list[str]) -> bool:
    """Return whether any value has a form such as 01/02/2024, in which the order of day and month matters."""
    return any(re.match(_NUMERIC_DATE, value) for value in values)


def parse_dates(values: list[str], day_first: bool) -> Any:
    """Parse dates into a series of UTC time stamps, with NaT for a value that is not a date in the given order."""
    month_first = r"\3/\1/" if day_first else r"\1/\3/"
    text = pd.Series(values, dtype=object).str.replace(r"^(\d{1,2})([-/.])(\d{1,2})[-/.]", month_first, regex=True)
    # The parser would silently swap a month of 13 with its day.
    text = text.mask(text.str.match(r"(1[3-9]|[2-9]\d)/"))
    stamps = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    is_unparsed = stamps.isna() & text.notna()
    if is_unparsed.any():
        stamps[is_unparsed] = pd.to_datetime(text[is_unparsed], format="mixed", errors="coerce", utc=True).dt.as_unit(
            "us"
        )
    return stamps


def as_text(value: Any) -> str:
    """Return a value of any type as it would be written in a text file.

    None and NaN become "", 3.0 becomes "3", a list becomes "a|b", and a duration becomes its seconds.
    """
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return str(int(value))
    if isinstance(value, list):
        return "|".join(map(as_text, value))
    if isinstance(value, datetime.timedelta):
        return as_text(value.total_seconds())
    if isinstance(value, datetime.date):
        return value.isoformat()
    return json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value)


def floats_or_text(values: Sequence[Any], text: Any) -> Any:
    """Return `values` as an Arrow array of floats if they are numbers, and otherwise return the column `text`.

    At least one value must be a float, and the others numbers or empty. Such a column is never parsed from text, so the
    decimal mark of the file's other columns cannot change it. Integers too long for a float, such as ids, stay text.
    """
    if any(type(value) is float for value in values) and all(
        type(value) is float or (type(value) is int and abs(value) <= 2**53) or value in ("", None) for value in values
    ):
        return pa.array(
            [None if value in ("", None) else float(value) for value in values], pa.float64(), from_pandas=True
        )
    return text
