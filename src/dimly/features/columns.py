"""Infer each column's type, and encode numeric, categorical and date columns."""

from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.archive import stored
from dimly.arrays import Array, Matrix, first_true
from dimly.errors import DimlyError, RowError, column_of_x, short_repr
from dimly.features.words import EMOJI, UNSPACED, Words

# How many of a category's levels are kept, commonest first.
_MAX_LEVELS = 10_000
# How many rows are processed at a time.
_CHUNK = 1 << 11
# An outlier lies more than this many interquartile ranges beyond the quartiles.
_OUTLIER_IQRS = 5.0
# Outliers are compressed only if they widen a column's range by more than this factor.
_MAX_RANGE_RATIO = 5.0
# The fewest rows in which outliers are sought, and the most that are sampled for it.
_MIN_ROWS, _SAMPLE_ROWS = 12, 20_000


@stored("numbers")
@dataclass(frozen=True)
class Numbers:
    """A scaler that centres numeric columns and divides them by their range, so that units do not matter.

    A missing value becomes the column's mean. The columns at `gappy` had missing values in training, and each also gets
    a 0-or-1 indicator column. Outliers do not count toward the range: `limits`, of shape (2, n_columns), has the
    minimum and maximum of the other values, and values beyond them are compressed. It is None if no column has
    outliers.
    """

    centre: Array
    scale: Array
    gappy: Array
    limits: Array | None = None

    @staticmethod
    def summary(values: Array) -> Array:
        """Return each column's minimum, maximum, sum and count of non-missing values, in shape (4, n_columns)."""
        total, count = np.zeros(values.shape[1]), np.zeros(values.shape[1])
        for start in range(0, len(values), _CHUNK):
            chunk = values[start : start + _CHUNK]
            sums, n_missing = chunk.sum(axis=0, dtype=float), 0
            if np.isnan(sums).any():
                sums, n_missing = np.nansum(chunk, axis=0, dtype=float), np.isnan(chunk).sum(axis=0)
            total, count = total + sums, count + len(chunk) - n_missing
        return np.array([np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0), total, count], dtype=float)

    @classmethod
    def of_summaries(cls, summaries: list[Array], n_rows: int) -> "Numbers":
        """Build the scaler from the `summary` of each part of a table of `n_rows` rows, with no outlier limits."""
        lows, highs, totals, counts = np.stack(summaries, axis=1)
        low = np.nan_to_num(np.fmin.reduce(lows))
        high = np.nan_to_num(np.fmax.reduce(highs))
        n_present = counts.sum(axis=0)
        # A range at the level of rounding is noise, which scaling would blow up.
        varies = high - low > 1e-13 * np.maximum(np.abs(low), np.abs(high))
        scale = np.divide(1, high - low, out=np.zeros_like(low), where=varies)
        return cls(
            totals.sum(axis=0) / np.maximum(n_present, 1), scale, np.flatnonzero((n_present < n_rows) & (n_present > 0))
        )

    @classmethod
    def fit(cls, values: Array) -> "Numbers":
        """Fit the scaler to an array of shape (n_rows, n_columns), limiting the effect of outliers."""
        summary = cls.summary(values)
        limits = _inlier_limits(values, summary[0], summary[1])
        numbers = cls.of_summaries([summary], len(values))
        if limits is None:
            return numbers
        with_outliers = np.flatnonzero(np.isfinite(limits[0]))
        numbers.centre[with_outliers] = np.nanmean(
            np.clip(values[:, with_outliers], *limits[:, with_outliers]), axis=0, dtype=float
        )
        numbers.scale[with_outliers] = 1 / (limits[1, with_outliers] - limits[0, with_outliers])
        return replace(numbers, limits=limits)

    @property
    def width(self) -> int:
        """The number of encoded columns, including the indicators of missing values."""
        return len(self.scale) + len(self.gappy)

    def transform(self, values: Array, dtype: Any) -> Array:
        """Return the scaled values, with outliers compressed, followed by the indicators of missing values."""
        result = np.empty((len(values), self.width), dtype=dtype)
        for start in range(0, len(values), _CHUNK):
            chunk = (values[start : start + _CHUNK] - self.centre) * self.scale
            if self.limits is not None:
                clipped = np.clip(chunk, *((self.limits - self.centre) * np.where(self.scale > 0, self.scale, 1)))
                log_excess = np.log1p(np.abs(chunk - clipped))
                # Outliers keep their order, and stay within half a range of the limits.
                chunk = clipped + np.sign(chunk - clipped) * log_excess / (1 + 2 * log_excess)
            is_missing, result_rows = np.isnan(chunk), result[start : start + _CHUNK]
            chunk[is_missing] = 0
            result_rows[:, : len(self.scale)], result_rows[:, len(self.scale) :] = chunk, is_missing[:, self.gappy]
        return result


def _inlier_limits(values: Array, lows: Array, highs: Array) -> Array | None:
    """Return each column's minimum and maximum without its outliers, in shape (2, n_columns).

    `lows` and `highs` are the extremes of all values. The limits are infinite for a column whose outliers barely widen
    its range. If that holds for all columns, or there are few rows, the result is None.
    """
    sample = values[:: 1 + len(values) // _SAMPLE_ROWS].astype(float)
    limits = np.repeat([[-np.inf], [np.inf]], values.shape[1], axis=1)
    if len(values) < _MIN_ROWS or not values.shape[1]:
        return None
    ordered, last = np.sort(sample, axis=0), np.maximum((~np.isnan(sample)).sum(axis=0) - 1, 0)
    quartiles, tails = (
        np.take_along_axis(ordered, np.array([trim, last - trim]), axis=0)
        for trim in (last // 4, np.minimum(1 + last // 100, last // 2))
    )
    # In a column that is mostly one value the quartiles coincide, so use the 1st and 99th percentiles.
    low, high = np.where(quartiles[1] > quartiles[0], quartiles, tails)
    for j in np.flatnonzero((high > low) & (highs - lows > _MAX_RANGE_RATIO * (high - low))):
        margin = _OUTLIER_IQRS * (high[j] - low[j])
        inliers = sample[:, j][(low[j] - margin <= sample[:, j]) & (sample[:, j] <= high[j] + margin)]
        if highs[j] - lows[j] > _MAX_RANGE_RATIO * np.ptp(inliers):
            limits[:, j] = inliers.min(), inliers.max()
    return limits if np.isfinite(limits).any() else None


class ScaledView:
    """A view of a large float32 matrix that scales rows as they are read, so that a fit needs no second copy."""

    dtype = np.dtype(np.float32)

    def __init__(self, raw: Array, numbers: Numbers) -> None:
        self.raw, self.numbers, self.shape = raw, numbers, raw.shape

    @classmethod
    def can_wrap(cls, raw: Any, numbers: Numbers) -> bool:
        """Return whether `raw` can be used through a view, without being copied.

        It must be a contiguous float32 array without missing values or outliers. Its offsets and scales must be
        moderate, or products with the raw columns would lose float32's precision.
        """
        is_float32_array = isinstance(raw, np.ndarray) and raw.dtype == np.float32 and raw.flags.c_contiguous
        is_well_scaled = np.all(np.abs(numbers.centre) * numbers.scale < 10) and np.all(
            (numbers.scale > 1e-15) & (numbers.scale < 1e15)
        )
        return bool(is_float32_array and is_well_scaled and not len(numbers.gappy) and numbers.limits is None)

    def __getitem__(self, rows: Any) -> Array:
        return self.numbers.transform(self.raw[rows], np.float32)


@stored("sparse_numbers")
@dataclass(frozen=True)
class SparseNumbers:
    """A scaler that drops a sparse matrix's constant columns, and divides the others by their range.

    The columns are not centred, so they stay sparse.
    """

    columns: Array
    scale: Array

    @classmethod
    def fit(cls, matrix: Matrix) -> "SparseNumbers":
        """Find the columns of a CSR matrix that vary, and their ranges."""
        used = np.unique(matrix.indices)
        by_column = matrix[:, used].tocsc().astype(float)
        span = (by_column.max(axis=0) - by_column.min(axis=0)).toarray().ravel() if len(used) else np.zeros(0)
        return cls(used[span > 0], 1 / span[span > 0])

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return len(self.columns)

    def transform(self, matrix: Matrix, dtype: Any) -> Matrix:
        """Return the kept columns, scaled, as a CSR matrix."""
        result = sparse.csr_array(matrix)[:, self.columns].astype(float)
        result.data *= self.scale[result.indices]
        return result.astype(dtype)


def factorise_as_text(column: Any) -> tuple[Array, list[str]]:
    """Factorise a column into an integer code for each cell, and a list of each code's text.

    A missing value has the text "", and 3.0 has the text "3".
    """
    try:
        codes, values = pd.factorize(column.to_numpy() if column.dtype == object else column)
    except TypeError as error:
        raise DimlyError(f"{column_of_x(column.name)}: a cell holds a collection. Give each cell one value.") from error
    normalised = (int(value) if isinstance(value, float) and value.is_integer() else value for value in values.tolist())
    return np.where(codes < 0, len(values), codes), [*map(str, normalised), ""]


@stored("category")
@dataclass(frozen=True)
class Category:
    """A one-hot encoder for the categorical column at `position`.

    A missing value is a level of its own. An unseen or very rare level is encoded as all zeros.
    """

    position: int
    levels: list[str]

    @staticmethod
    def summary(column: Any) -> Any:
        """Return the count of each level in a column, as a series."""
        codes, names = factorise_as_text(column)
        return pd.Series(np.bincount(codes, minlength=len(names)), index=names)

    @classmethod
    def fit(cls, position: int, column: Any) -> "Category":
        """Learn the levels of a column."""
        return cls.of_summaries(position, [cls.summary(column)])

    @classmethod
    def of_summaries(cls, position: int, summaries: list[Any]) -> "Category":
        """Learn the levels from the `summary` of each part of a column.

        If there are more than 50 levels, those that occur only once are dropped.
        """
        counts = pd.concat(summaries).groupby(level=0).sum()
        common = counts[counts >= (1 if len(counts) <= 50 else 2)].nlargest(_MAX_LEVELS)
        return cls(position, sorted(common.index))

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return len(self.levels)

    def feature_names(self, column: str) -> list[str]:
        """Return a name for each encoded column, such as "colour is red"."""
        return [f"{column} is {level or 'empty'}" for level in self.levels]

    @cached_property
    def level_index(self) -> dict[str, int]:
        """The index of each level's encoded column."""
        return {level: number for number, level in enumerate(self.levels)}

    def transform(self, column: Any) -> Matrix:
        """Return a column's one-hot encoding, as a CSR matrix."""
        codes, names = factorise_as_text(column)
        level = np.array([self.level_index.get(name, -1) for name in names], dtype=np.int32)[codes]
        known, ends = level[level >= 0], np.append(0, np.cumsum(level >= 0))
        return sparse.csr_array((np.ones(len(known)), known, ends), shape=(len(codes), self.width))


@stored("date")
@dataclass(frozen=True)
class Date:
    """An encoder for a date column: a linear trend, and the sine and cosine of the yearly, weekly and daily cycles."""

    position: int
    numbers: Numbers

    @staticmethod
    def _date_features(column: Any) -> Array:
        """Return the days since 1970, three sines and three cosines of each date, in shape (n_rows, 7)."""
        stamps = pd.to_datetime(column, errors="coerce", utc=True, format="ISO8601")
        is_invalid = (stamps.isna() & column.notna() & (column.astype(object) != "")).to_numpy()
        if is_invalid.any():
            problem = f"{short_repr(column.iloc[first_true(is_invalid)])} is not a date. Write it as 2024-01-31."
            raise RowError(f"{column_of_x(column.name)}, {{row}}: {problem}", first_true(is_invalid))
        # Nanoseconds would overflow on a date such as 9999-12-31.
        days = (stamps.dt.tz_localize(None).to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(
            1, "D"
        )
        angles = 2 * np.pi * (days[:, None] / [365.2425, 7, 1] % 1)
        return np.column_stack([days, np.sin(angles), np.cos(angles)])

    @classmethod
    def fit(cls, position: int, column: Any) -> "Date":
        """Fit the scaling of a date column's seven features, with at most one indicator of missing values."""
        numbers = Numbers.fit(cls._date_features(column))
        # Sines and cosines are scaled by at most their full range of 2, so that a short arc is not magnified.
        scale = np.append(numbers.scale[0], np.minimum(numbers.scale[1:], 0.5))
        return cls(position, replace(numbers, scale=scale, gappy=numbers.gappy[:1]))

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return self.numbers.width

    def feature_names(self, column: str) -> list[str]:
        """Return a name for each encoded column. A cycle's sine and cosine share one name."""
        cycles = [f"{column}, in the {cycle}" for cycle in ("year", "week", "day")]
        return [column, *cycles, *cycles, f"{column} is empty"][: self.width]

    def transform(self, column: Any) -> Matrix:
        """Return the scaled features of each date."""
        return self.numbers.transform(self._date_features(column), float)


def infer_column_kind(column: Any) -> str:
    """Infer the feature type of a data frame's column: "number", "date", "vector", "text" or "category"."""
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
    """Return whether a sample of strings is free text, and not categories.

    Free text has too many distinct values to learn one by one, and these are sentences or else share their words.
    """
    counts = cells.value_counts()
    if len(counts) <= min(0.3 * len(cells), 200) and (len(counts) < 30 or counts[counts <= 10].sum() < len(cells) / 2):
        return False
    has_words = cells.str.contains(f"[ {EMOJI}]") | (cells.str.count(f"[{UNSPACED}]") >= 6)
    if len(Words.of(cells).numbers) >= 2.5 * len(cells) and has_words.mean() > 0.5:
        return True
    word_counts = np.bincount(Words.of(counts.index).numbers)
    return bool(has_words.mean() > 0.25 and word_counts[word_counts >= 3].sum() > word_counts.sum() / 2)


def holds_lists(column: Any) -> bool:
    """Return whether a column's cells are lists of numbers, judging by the first that is not missing."""
    if column.dtype.kind != "O":
        return False
    cell = next(
        (cell for cell in column if cell is not None and cell is not pd.NA and not isinstance(cell, float)), None
    )
    return isinstance(cell, list | tuple | np.ndarray) and len(cell) > 0 and isinstance(cell[0], Real)
