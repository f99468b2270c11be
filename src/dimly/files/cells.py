"""Numbers and dates, from text as people write it. Columns are Arrow arrays of text."""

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

GAPS = ["na", "n/a", "nan", "null", "none", "nil", "<na>", "#n/a", "nat", "missing", "?", "-", "--", "–", "—", "."]
# These are gaps among numbers, but may be values of their own among categories.
UNKNOWNS = ["unknown", "unk", "not known", "not available", "n.a."]
_SPACES = r"[ \x{00a0}\x{202f}\x{2009}'’]"
_CURRENCY = rf"{_SPACES}*[$€£¥₹]{_SPACES}*"
# Only one reading of the decimal mark fits these.
_PROOF = {
    mark: (
        rf"^[^\d.,]*(0\{mark}\d+|\d+\{mark}(\d{{1,2}}|\d{{4,}})|\d{{4,}}\{mark}\d+|"
        rf"[\d\{other}]+\{other}\d{{3}}\{mark}\d+)[^\d.,]*$"
    )
    for mark, other in (".,", ",.")
}


def as_flags(values: Any) -> Array:
    return np.asarray(pc.fill_null(values, False).to_numpy(zero_copy_only=False), dtype=bool)


def as_floats(values: Any) -> Array:
    values = values if values.type == pa.float64() else pc.cast(values, pa.float64(), safe=False)
    return np.asarray(values.to_numpy(zero_copy_only=False), dtype=float)


def is_gap(column: Any, words: Sequence[str] = GAPS) -> Array:
    return as_flags(pc.or_kleene(pc.is_null(column), pc.is_in(pc.utf8_lower(column), pa.array(words))))


def proves(column: Any, mark: str) -> bool:
    """Whether some cell makes sense only with this decimal mark."""
    return bool(as_flags(pc.match_substring_regex(column, _PROOF[mark])).any())


def plain_numbers(column: Any) -> Array | None:
    """The numbers, if every cell is one as programs write them."""
    try:
        return as_floats(column)
    except pa.ArrowInvalid:
        return None


def written_numbers(column: Any, decimal: str) -> Array:
    """Numbers with thousands marks, currency or percent signs; NaN for a cell that is not one."""
    thousands = rf"(?:{_SPACES}|\{'.' if decimal == ',' else ','})"
    text = pc.replace_substring_regex(pc.replace_substring(column, "−", "-"), _CURRENCY, "")
    text = pc.replace_substring_regex(text, r"^\((.*)\)$", r"-\1")
    percent = as_flags(pc.ends_with(text, "%"))
    text = pc.replace_substring_regex(text, rf"{_SPACES}*%$", "")
    whole = rf"(\d+|[1-9]\d{{0,2}}({thousands}\d{{2,3}})*{thousands}\d{{3}})"
    valid = pc.match_substring_regex(
        text, rf"^[+-]?(({whole}(\{decimal}\d*)?|\{decimal}\d+)([eE][+-]?\d+)?|(?i:inf|infinity))$"
    )
    text = pc.replace_substring(pc.replace_substring_regex(text, rf"^\+|{thousands}", ""), decimal, ".")
    numbers = as_floats(pc.if_else(valid, text, None))
    return np.where(percent, numbers / 100, numbers)


def is_code(column: Any) -> bool:
    """Whether a column of digits has leading zeros, as postcodes and ids do."""
    padded = as_flags(pc.match_substring_regex(column, r"^0\d+$")).any()
    return bool(padded and not as_flags(pc.match_substring_regex(column, r"\d[.,]\d")).any())


_TIME = r"([ T,]+\d{1,2}:\d{2}.*)?$"
_ISO, _NUMERIC = r"^\d{4}[-/.]\d{1,2}[-/.]\d{1,2}" + _TIME, r"^(\d{1,2})([-/.])(\d{1,2})[-/.](?:\d{4}|\d{2})"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NAMED = rf"^(\w+,? )?(\d{{1,2}}[ -]{_MONTH}[ ,-]+\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}})" + _TIME


def looks_like_dates(column: Any) -> Array:
    return as_flags(pc.match_substring_regex(column, f"{_ISO}|{_NUMERIC}{_TIME}|{_NAMED}"))


def day_comes_first(values: list[str]) -> bool | None:
    """Whether dates such as 01/02/2024 begin with the day; None if nothing tells."""
    parts = [found.groups() for value in values if (found := re.match(_NUMERIC, value))]
    if any(int(first) > 12 or mark == "." for first, mark, _ in parts):
        return True
    return False if not parts or any(int(second) > 12 for _, _, second in parts) else None


def has_ordered_dates(values: list[str]) -> bool:
    """Whether the order of day and month matters to any of them."""
    return any(re.match(_NUMERIC, value) for value in values)


def written_dates(values: list[str], day_first: bool) -> Any:
    """Time stamps in UTC; NaT for a value that is not a date in this order."""
    swapped = r"\3/\1/" if day_first else r"\1/\3/"
    text = pd.Series(values, dtype=object).str.replace(r"^(\d{1,2})([-/.])(\d{1,2})[-/.]", swapped, regex=True)
    # The parser would silently swap a month of 13 with its day.
    text = text.mask(text.str.match(r"(1[3-9]|[2-9]\d)/"))
    stamps = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    rest = stamps.isna() & text.notna()
    if rest.any():
        stamps[rest] = pd.to_datetime(text[rest], format="mixed", errors="coerce", utc=True).dt.as_unit("us")
    return stamps


def as_text(value: Any) -> str:
    """A typed cell as it would be written in a text file. A list becomes "a|b"."""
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


def typed(values: Sequence[Any], text: Any) -> Any:
    """A column of true numbers stays one, whatever the decimal mark of the file's text."""
    if any(type(value) is float for value in values) and all(
        type(value) in (int, float) or value in ("", None) for value in values
    ):
        return pa.array(
            [None if value in ("", None) else float(value) for value in values], pa.float64(), from_pandas=True
        )
    return text
