"""How each kind of column becomes numbers."""

from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.archive import stored
from dimly.arrays import Array, Matrix, first
from dimly.errors import DimlyError, RowError, column_of_x, shown
from dimly.features.words import EMOJI, UNSPACED, Words

_MAX_LEVELS = 10_000
_CHUNK = 1 << 11
# An outlier lies this many interquartile ranges beyond the quartiles. It matters once it widens the range this much.
_FENCE, _SQUEEZE, _LEAST_ROWS, _SAMPLE = 5.0, 5.0, 12, 20_000


@stored("numbers")
@dataclass(frozen=True)
class Numbers:
    """Columns divided by their range, so that units do not matter.

    A gap becomes the column's mean. A column with gaps in training also gets a 0-or-1 column that marks them.
    Outliers do not count toward the range: `limits` has the other values' least and greatest, beyond which a value
    is drawn in.
    """

    centre: Array
    scale: Array
    gappy: Array
    limits: Array | None = None

    @staticmethod
    def summary(values: Array) -> Array:
        """Each column's least and greatest value, its sum, and how many values it has."""
        total, seen = np.zeros(values.shape[1]), np.zeros(values.shape[1])
        for start in range(0, len(values), _CHUNK):
            chunk = values[start : start + _CHUNK]
            sums, gaps = chunk.sum(axis=0, dtype=float), 0
            if np.isnan(sums).any():
                sums, gaps = np.nansum(chunk, axis=0, dtype=float), np.isnan(chunk).sum(axis=0)
            total, seen = total + sums, seen + len(chunk) - gaps
        return np.array([np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0), total, seen], dtype=float)

    @classmethod
    def of_summaries(cls, summaries: list[Array], n_rows: int) -> "Numbers":
        lows, highs, totals, counts = np.stack(summaries, axis=1)
        low = np.nan_to_num(np.fmin.reduce(lows))
        high = np.nan_to_num(np.fmax.reduce(highs))
        seen = counts.sum(axis=0)
        # A range at the level of rounding is noise, which scaling would blow up.
        varies = high - low > 1e-13 * np.maximum(np.abs(low), np.abs(high))
        scale = np.divide(1, high - low, out=np.zeros_like(low), where=varies)
        return cls(totals.sum(axis=0) / np.maximum(seen, 1), scale, np.flatnonzero((seen < n_rows) & (seen > 0)))

    @classmethod
    def fit(cls, values: Array) -> "Numbers":
        summary = cls.summary(values)
        limits = _inlier_limits(values, summary[0], summary[1])
        numbers = cls.of_summaries([summary], len(values))
        if limits is None:
            return numbers
        wild = np.flatnonzero(np.isfinite(limits[0]))
        numbers.centre[wild] = np.nanmean(np.clip(values[:, wild], *limits[:, wild]), axis=0, dtype=float)
        numbers.scale[wild] = 1 / (limits[1, wild] - limits[0, wild])
        return replace(numbers, limits=limits)

    @property
    def width(self) -> int:
        return len(self.scale) + len(self.gappy)

    def transform(self, values: Array, dtype: Any) -> Array:
        result = np.empty((len(values), self.width), dtype=dtype)
        for start in range(0, len(values), _CHUNK):
            chunk = (values[start : start + _CHUNK] - self.centre) * self.scale
            if self.limits is not None:
                inside = np.clip(chunk, *((self.limits - self.centre) * np.where(self.scale > 0, self.scale, 1)))
                beyond = np.log1p(np.abs(chunk - inside))
                # The order of the values is kept, within half a range.
                chunk = inside + np.sign(chunk - inside) * beyond / (1 + 2 * beyond)
            gaps, lines = np.isnan(chunk), result[start : start + _CHUNK]
            chunk[gaps] = 0
            lines[:, : len(self.scale)], lines[:, len(self.scale) :] = chunk, gaps[:, self.gappy]
        return result


def _inlier_limits(values: Array, lows: Array, highs: Array) -> Array | None:
    """For each column that a few far values would squeeze, the least and greatest of the others. Else infinite."""
    sample = values[:: 1 + len(values) // _SAMPLE].astype(float)
    limits = np.repeat([[-np.inf], [np.inf]], values.shape[1], axis=1)
    if len(values) < _LEAST_ROWS or not values.shape[1]:
        return None
    ordered, last = np.sort(sample, axis=0), np.maximum((~np.isnan(sample)).sum(axis=0) - 1, 0)
    quartiles, tails = (
        np.take_along_axis(ordered, np.array([trim, last - trim]), axis=0)
        for trim in (last // 4, np.minimum(1 + last // 100, last // 2))
    )
    # In a column that is mostly one value, the quartiles say nothing.
    low, high = np.where(quartiles[1] > quartiles[0], quartiles, tails)
    for j in np.flatnonzero((high > low) & (highs - lows > _SQUEEZE * (high - low))):
        reach = _FENCE * (high[j] - low[j])
        inliers = sample[:, j][(low[j] - reach <= sample[:, j]) & (sample[:, j] <= high[j] + reach)]
        if highs[j] - lows[j] > _SQUEEZE * np.ptp(inliers):
            limits[:, j] = inliers.min(), inliers.max()
    return limits if np.isfinite(limits).any() else None


class ScaledView:
    """A large float32 matrix, encoded only as its rows are read, so that a fit needs no second copy of it."""

    dtype = np.dtype(np.float32)

    def __init__(self, raw: Array, numbers: Numbers) -> None:
        self.raw, self.numbers, self.shape = raw, numbers, raw.shape

    @classmethod
    def suits(cls, raw: Any, numbers: Numbers) -> bool:
        """Products with the raw columns must not lose float32's digits to a large offset or scale."""
        plain = isinstance(raw, np.ndarray) and raw.dtype == np.float32 and raw.flags.c_contiguous
        tame = np.all(np.abs(numbers.centre) * numbers.scale < 10) and np.all(
            (numbers.scale > 1e-15) & (numbers.scale < 1e15)
        )
        return bool(plain and tame and not len(numbers.gappy) and numbers.limits is None)

    def __getitem__(self, rows: Any) -> Array:
        return self.numbers.transform(self.raw[rows], np.float32)


@stored("sparse_numbers")
@dataclass(frozen=True)
class SparseNumbers:
    """The columns of a sparse matrix that vary, divided by their range. They are not centred, so they stay sparse."""

    columns: Array
    scale: Array

    @classmethod
    def fit(cls, matrix: Matrix) -> "SparseNumbers":
        used = np.unique(matrix.indices)
        by_column = matrix[:, used].tocsc().astype(float)
        span = (by_column.max(axis=0) - by_column.min(axis=0)).toarray().ravel() if len(used) else np.zeros(0)
        return cls(used[span > 0], 1 / span[span > 0])

    @property
    def width(self) -> int:
        return len(self.columns)

    def transform(self, matrix: Matrix, dtype: Any) -> Matrix:
        result = sparse.csr_array(matrix)[:, self.columns].astype(float)
        result.data *= self.scale[result.indices]
        return result.astype(dtype)


def as_names(column: Any) -> tuple[Array, list[str]]:
    """A code for each cell, and each code's text. A gap is the empty text, and 3.0 is "3"."""
    try:
        codes, values = pd.factorize(column.to_numpy() if column.dtype == object else column)
    except TypeError as error:
        raise DimlyError(f"{column_of_x(column.name)}: a cell holds a collection. Give each cell one value.") from error
    whole = (int(value) if isinstance(value, float) and value.is_integer() else value for value in values.tolist())
    return np.where(codes < 0, len(values), codes), [*map(str, whole), ""]


@stored("category")
@dataclass(frozen=True)
class Category:
    """A 0-or-1 column for each level. A gap is a level of its own; an unseen or very rare level is all zeros."""

    position: int
    levels: list[str]

    @staticmethod
    def summary(column: Any) -> Any:
        codes, names = as_names(column)
        return pd.Series(np.bincount(codes, minlength=len(names)), index=names)

    @classmethod
    def fit(cls, position: int, column: Any) -> "Category":
        return cls.of_summaries(position, [cls.summary(column)])

    @classmethod
    def of_summaries(cls, position: int, summaries: list[Any]) -> "Category":
        counts = pd.concat(summaries).groupby(level=0).sum()
        common = counts[counts >= (1 if len(counts) <= 50 else 2)].nlargest(_MAX_LEVELS)
        return cls(position, sorted(common.index))

    @property
    def width(self) -> int:
        return len(self.levels)

    def feature_names(self, column: str) -> list[str]:
        return [f"{column} is {level or 'empty'}" for level in self.levels]

    @cached_property
    def number_of(self) -> dict[str, int]:
        return {level: number for number, level in enumerate(self.levels)}

    def transform(self, column: Any) -> Matrix:
        codes, names = as_names(column)
        level = np.array([self.number_of.get(name, -1) for name in names], dtype=np.int32)[codes]
        known, ends = level[level >= 0], np.append(0, np.cumsum(level >= 0))
        return sparse.csr_array((np.ones(len(known)), known, ends), shape=(len(codes), self.width))


@stored("date")
@dataclass(frozen=True)
class Date:
    """Time itself, and the position in the year, the week and the day as points on circles."""

    position: int
    numbers: Numbers

    @staticmethod
    def _parts(column: Any) -> Array:
        stamps = pd.to_datetime(column, errors="coerce", utc=True, format="ISO8601")
        unread = (stamps.isna() & column.notna() & (column.astype(object) != "")).to_numpy()
        if unread.any():
            problem = f"{shown(column.iloc[first(unread)])} is not a date. Write it as 2024-01-31."
            raise RowError(f"{column_of_x(column.name)}, {{row}}: {problem}", first(unread))
        # Nanoseconds would overflow on a date such as 9999-12-31.
        days = (stamps.dt.tz_localize(None).to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(
            1, "D"
        )
        angles = 2 * np.pi * (days[:, None] / [365.2425, 7, 1] % 1)
        return np.column_stack([days, np.sin(angles), np.cos(angles)])

    @classmethod
    def fit(cls, position: int, column: Any) -> "Date":
        numbers = Numbers.fit(cls._parts(column))
        scale = np.append(numbers.scale[0], np.minimum(numbers.scale[1:], 0.5))
        return cls(position, replace(numbers, scale=scale, gappy=numbers.gappy[:1]))

    @property
    def width(self) -> int:
        return self.numbers.width

    def feature_names(self, column: str) -> list[str]:
        cycles = [f"{column}, in the {cycle}" for cycle in ("year", "week", "day")]
        return [column, *cycles, *cycles, f"{column} is empty"][: self.width]

    def transform(self, column: Any) -> Matrix:
        return self.numbers.transform(self._parts(column), float)


def kind_of(column: Any) -> str:
    """How a data frame's column is read: "number", "date", "vector", "text" or "category"."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    if column.dtype.kind == "c":
        raise DimlyError(f"{column_of_x(column.name)}: Complex data not supported. Split it into two columns.")
    inferred = pd.api.types.infer_dtype(column)
    if column.dtype.kind in "biufm" or inferred in ("integer", "floating", "mixed-integer-float", "decimal", "boolean"):
        return "number"
    if inferred in ("datetime64", "datetime", "date"):
        return "date"
    sample = column.iloc[:: 1 + len(column) // 5000].dropna()
    if holds_lists(column):
        return "vector"
    return "text" if len(sample) and _is_free_text(sample.astype(str).astype(object)) else "category"


def _is_free_text(cells: Any) -> bool:
    """Whether the values are too many to learn one by one, and are sentences or else share their words."""
    times = cells.value_counts()
    if len(times) <= min(0.3 * len(cells), 200) and (len(times) < 30 or times[times <= 10].sum() < len(cells) / 2):
        return False
    has_words = cells.str.contains(f"[ {EMOJI}]") | (cells.str.count(f"[{UNSPACED}]") >= 6)
    if len(Words.of(cells).numbers) >= 2.5 * len(cells) and has_words.mean() > 0.5:
        return True
    words = np.bincount(Words.of(times.index).numbers)
    return bool(has_words.mean() > 0.25 and words[words >= 3].sum() > words.sum() / 2)


def holds_lists(column: Any) -> bool:
    """Whether the cells are lists of numbers, judging by the first."""
    if column.dtype.kind != "O":
        return False
    cell = next(
        (cell for cell in column if cell is not None and cell is not pd.NA and not isinstance(cell, float)), None
    )
    return isinstance(cell, list | tuple | np.ndarray) and len(cell) > 0 and isinstance(cell[0], Real)
