"""Encode any table as a numeric matrix, with an encoder that is stored with the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.archive import stored
from dimly.arrays import Array, Matrix, first_true
from dimly.errors import DimlyError, RowError, column_of_x, did_you_mean, format_list, python_or_cli, short_repr, warn
from dimly.features.columns import Category, Date, Numbers, ScaledView, SparseNumbers, infer_column_kind
from dimly.features.similarity import Similarity
from dimly.features.text import Text
from dimly.features.vectors import Image, TextVector, Vector
from dimly.findings import Finding

# Matrices with more cells than this are held in float32, which halves their memory and doubles their speed.
FLOAT64_CELLS = 1_000_000
# The encoders that give a dense vector for each row.
_VECTOR_ENCODERS = (Vector, TextVector, Image)
# How many text columns get pairwise similarity features, whose number grows quadratically.
_MAX_COMPARED_TEXTS = 5


class CellTypeError(DimlyError, TypeError):
    """The error for a cell that is neither a number nor text. scikit-learn expects a `TypeError` for it."""


def as_table(X: Any, n_columns: int | None = None) -> Any:
    """Validate X, and return it as a data frame, a two-dimensional array of numbers, or a CSR matrix.

    A flat list becomes one column if it holds texts, or if the expected `n_columns` is 1.
    """
    if isinstance(X, pd.Series):
        X = X.to_frame()
    elif hasattr(X, "to_pandas"):
        X = X.to_pandas()
    if sparse.issparse(X):
        X = sparse.csr_array(X)
    elif not isinstance(X, pd.DataFrame):
        X = _as_array(X)
    if X.ndim == 1 and not sparse.issparse(X) and (n_columns == 1 or any(isinstance(cell, str) for cell in X[:100])):
        X = pd.DataFrame(X[:, None]).infer_objects()
    if X.ndim != 2:
        raise DimlyError(f"X has shape {X.shape}. Reshape your data to rows by columns, as with X.reshape(-1, 1).")
    if not isinstance(X, pd.DataFrame) and X.dtype.kind == "c":
        raise DimlyError("Complex data not supported. Give X the real and imaginary parts as columns.")
    if X.shape[0] == 0:
        raise DimlyError(f"X has no rows (shape={X.shape}). Give it at least one.")
    if isinstance(X, pd.DataFrame) and not X.columns.is_unique:
        raise DimlyError(
            f"X has two columns named {short_repr(X.columns[first_true(X.columns.duplicated())])}. Rename one."
        )
    return X


def _as_array(X: Any) -> Any:
    """Convert an array-like to a NumPy array, or to a data frame if it is a table that contains text."""
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise DimlyError("The rows of X differ in length. Give every row a value, or NaN, in each column.") from error
    if array.dtype.kind in "biufc" or array.ndim != 2:
        return array
    try:
        return array.astype(float)
    except ValueError:
        return pd.DataFrame(np.asarray(X, dtype=object)).infer_objects()
    except TypeError as error:
        raise CellTypeError(
            f"X has a cell of an unsupported type ({error}). Give each cell a number or text."
        ) from error


@stored("encoder")
@dataclass(frozen=True)
class Encoder:
    """A fitted transformer from a table's columns to a numeric matrix.

    The matrix has the columns from `numbers` first, and then those from each of `others`.

    Attributes
    ----------
    n_columns, names : The number of input columns, and their names if all are strings.
    numeric : The positions of the numeric columns, or None if the input was an array or a sparse matrix.
    numbers : The scaler of the numeric columns.
    others : The encoders of the other columns. A text may have several: TF-IDF, an embedding and similarities.
    is_sparse : Whether the encoded matrix is sparse.
    """

    n_columns: int
    names: list[str] | None
    numeric: Array | None
    numbers: Numbers | SparseNumbers
    others: list[Category | Date | Text | Vector | TextVector | Image | Similarity]
    is_sparse: bool

    @classmethod
    def fit(cls, X: Any, embed: str | None = None, images: Mapping[Any, str] | None = None) -> "Encoder":
        """Infer each column's type and fit an encoder for it, warning of columns that look like ids.

        `embed` names the pretrained model that embeds text columns, if any. `images` maps each column of images to its
        pretrained model.
        """
        images = images or {}
        if absent := [name for name in images if name not in getattr(X, "columns", ())]:
            raise DimlyError(
                f"X has no column {short_repr(absent[0])} of images. "
                f"{did_you_mean(absent[0], getattr(X, 'columns', ['a data frame']))}"
            )
        kinds = [
            "image"
            if name in images
            else "text"
            if name in X.attrs.get("text", ())
            else infer_column_kind(X.iloc[:, j])
            for j, name in enumerate(getattr(X, "columns", ()))
        ]
        if embed and "text" not in kinds:
            fix = python_or_cli("Give X a column of texts, or list it in X.attrs['text'].", "Name one with --text.")
            raise DimlyError(f"There is no column of free text for the pretrained model to read. {fix}")
        if sparse.issparse(X):
            return cls(X.shape[1], None, None, SparseNumbers.fit(_check_finite_sparse(X)), [], True)
        if not isinstance(X, pd.DataFrame):
            return cls(X.shape[1], None, None, Numbers.fit(_check_no_infinity(X, None)), [], False)
        numeric = np.flatnonzero([kind == "number" for kind in kinds])
        readers: dict[str, Any] = {"category": Category, "date": Date, "text": Text, "vector": Vector}
        others = [readers[kind].fit(j, X.iloc[:, j]) for j, kind in enumerate(kinds) if kind in readers]
        n_levels = sum(other.width for other in others if isinstance(other, Category))
        others += [Image.fit(X.columns.get_loc(name), X[name], model) for name, model in images.items()]
        others += [TextVector.fit(j, embed) for j, kind in enumerate(kinds) if embed and kind == "text"]
        embedder = next((reader for reader in others if isinstance(reader, TextVector)), None)
        texts = [reader for reader in others if isinstance(reader, Text)][:_MAX_COMPARED_TEXTS]
        others += [Similarity.of(*pair, embedder) for pair in combinations(texts, 2)]
        for j, kind in enumerate(kinds):
            if len(X) >= 30 and X.iloc[:, j].is_unique if kind == "category" else looks_like_row_numbers(X.iloc[:, j]):
                warn(
                    f"{column_of_x(X.columns[j])} looks like an id: no two rows share a value. Leave it "
                    f"out{python_or_cli('', ' with --id or --ignore')}."
                )
        is_sparse = "text" in kinds or n_levels > 1000 or n_levels * len(X) > 100_000_000
        names = list(X.columns) if all(isinstance(name, str) for name in X.columns) else None
        return cls(X.shape[1], names, numeric, Numbers.fit(to_float_array(X.iloc[:, numeric])), others, is_sparse)

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return self.numbers.width + sum(other.width for other in self.others)

    @property
    def kinds(self) -> list[str]:
        """The feature type of each input column: "number", "category", "date", "text", "vector" or "image"."""
        others = {other.position: type(other).__name__.lower() for other in self.others[::-1]}
        return [others.get(position, "number") for position in range(self.n_columns)]

    @property
    def has_unique_content(self) -> bool:
        """Whether the rows hold text, images or vectors, so that two rows are never equal by chance."""
        return bool({"text", "image", "vector"} & set(self.kinds))

    def column_mask(self, *readers: type) -> Array:
        """Return a mask of the encoded columns that come from the given classes of encoder among `others`."""
        chosen = [False, *(isinstance(other, readers) for other in self.others)]
        return np.repeat(chosen, [self.numbers.width, *(other.width for other in self.others)])

    @property
    def n_dense_numbers(self) -> int:
        """The number of numeric input columns, or 0 if the input is a sparse matrix."""
        return len(self.numbers.scale) if isinstance(self.numbers, Numbers) else 0

    @property
    def dense_columns(self) -> Array:
        """A mask of the encoded columns that are numbers or embedding coordinates, where distances are meaningful."""
        is_dense = self.column_mask(*_VECTOR_ENCODERS)
        is_dense[: self.n_dense_numbers] = True
        return is_dense

    @cached_property
    def dense_positions(self) -> list[int]:
        """The position of the input column behind each of the `dense_columns`, or [0] if there are none."""
        numbers = range(self.n_dense_numbers) if self.numeric is None else self.numeric.tolist()
        vectors = [
            reader.position
            for reader in self.others
            if isinstance(reader, _VECTOR_ENCODERS)
            for _ in range(reader.width)
        ]
        return [*numbers, *vectors] or [0]

    def unscale(self, number: int, encoded: float) -> float:
        """Convert an encoded value of the numeric column at index `number` back to its original unit."""
        assert isinstance(self.numbers, Numbers)
        return float(self.numbers.centre[number] + encoded / (self.numbers.scale[number] or 1))

    def transform_dense(self, X: Any) -> Array:
        """Encode only the `dense_columns` of X, without compressing outliers."""
        encoder, is_dense = self._dense_only
        return np.asarray(encoder.transform(X)[:, is_dense]) if is_dense.any() else np.zeros((X.shape[0], 0))

    @cached_property
    def _dense_only(self) -> tuple["Encoder", Array]:
        """A reduced encoder for `transform_dense`, and the mask of its dense columns."""
        numbers = replace(self.numbers, limits=None) if isinstance(self.numbers, Numbers) else self.numbers
        encoder = replace(
            self,
            numbers=numbers,
            others=[reader for reader in self.others if isinstance(reader, _VECTOR_ENCODERS)],
            is_sparse=False,
        )
        return encoder, encoder.dense_columns

    @property
    def views(self) -> dict[str, Array]:
        """The subsets of the encoded columns to choose between when text has both TF-IDF and an embedding.

        "vectors" has the indices of all columns except the TF-IDF, and "words" all except the embeddings. The
        dictionary is empty if there is no such choice.
        """
        words, vectors = self.column_mask(Text), self.column_mask(TextVector)
        return (
            {"vectors": np.flatnonzero(~words), "words": np.flatnonzero(~vectors)}
            if vectors.any() and words.any()
            else {}
        )

    def for_distances(self, encoded: Matrix) -> Matrix:
        """Return encoded rows without their TF-IDF columns if the text has embeddings, which give better distances."""
        return encoded[:, views["vectors"]].toarray() if (views := self.views) else encoded

    @property
    def unused_numeric_columns(self) -> list[str]:
        """The names of the numeric columns that have no effect: a scale of 0, and no indicator of missing values."""
        if self.names is None or self.numeric is None or not isinstance(self.numbers, Numbers):
            return []
        return [
            self.names[j]
            for j in np.delete(self.numeric, np.union1d(np.flatnonzero(self.numbers.scale), self.numbers.gappy))
        ]

    @property
    def feature_names(self) -> list[str]:
        """A readable name for each encoded column, or "" for a coordinate of an embedding."""
        names = self.names or [f"column {j}" for j in range(self.n_columns)]
        numeric = names if self.numeric is None else [names[j] for j in self.numeric]
        if isinstance(self.numbers, SparseNumbers):
            return [numeric[j] for j in self.numbers.columns]
        number_names = [*numeric, *(f"{numeric[j]} is empty" for j in self.numbers.gappy)]
        return number_names + [
            name for other in self.others for name in other.feature_names(*(names[j] for j in _input_positions(other)))
        ]

    def findings(self) -> list[Finding]:
        """Return a warning about the numeric columns whose outliers are compressed, if there are any."""
        limits = getattr(self.numbers, "limits", None)
        if limits is None or not len(columns := np.flatnonzero(np.isfinite(limits[0]) & (self.numbers.scale > 0))):
            return []
        # `format_list` shows six names, and only counts the rest.
        names = [self.feature_names[j] for j in columns[:6]] + [""] * (len(columns) - 6)
        span = f" ({limits[0, columns[0]]:g} to {limits[1, columns[0]]:g})" if len(columns) == 1 else ""
        text = (
            f"A few values of {format_list(names)} lie very far from the rest{span}, so they are compressed. If they "
            "stand for missing values, leave those cells empty."
        )
        return [Finding("outliers", text, warns=True)]

    def transform_for_training(self, X: Any) -> Matrix:
        """Encode X for fitting: in float32 if it is large, and as a `ScaledView` if that avoids a huge copy."""
        cells = X.shape[0] * self.width
        if cells > 10 * FLOAT64_CELLS and isinstance(self.numbers, Numbers) and ScaledView.can_wrap(X, self.numbers):
            return ScaledView(X, self.numbers)
        return self.transform(X, np.float32 if cells > FLOAT64_CELLS else float)

    def transform(self, X: Any, dtype: Any = float) -> Matrix:
        """Encode X as a matrix of shape (n_rows, `width`), which is sparse if `is_sparse`."""
        X = self.align_columns(X)
        if sparse.issparse(X) and isinstance(self.numbers, Numbers):
            X = X.toarray()
        if self.others and not isinstance(X, pd.DataFrame):
            X = pd.DataFrame(X)
        if isinstance(X, pd.DataFrame):
            values = to_float_array(X if self.numeric is None else X.take(self.numeric, axis=1))
        else:
            values = X if sparse.issparse(X) else _check_no_infinity(X, None)
        if isinstance(self.numbers, SparseNumbers):
            values = _check_finite_sparse(sparse.csr_array(values))
        parts: list[Matrix] = [self.numbers.transform(values, dtype)]
        parts += [
            other.transform(*(X.iloc[:, j] for j in _input_positions(other))).astype(dtype) for other in self.others
        ]
        if len(parts) == 1:
            return parts[0]
        if self.is_sparse:
            return sparse.hstack([sparse.csr_array(part) for part in parts], format="csr")
        return np.hstack([part.toarray() if sparse.issparse(part) else part for part in parts])

    def align_columns(self, X: Any, owner: str = "the model") -> Any:
        """Return the columns of X that the encoder was fitted on, in that order, or raise DimlyError if they differ.

        Columns are matched by name if both sides have names, and otherwise by position. `owner` names the model in the
        error.
        """
        if self.n_columns == 0:
            return np.zeros((X.shape[0], 0))
        is_single_unnamed = X.shape[1] == self.n_columns == 1 and list(getattr(X, "columns", ())) == [0]
        if self.names is not None and isinstance(X, pd.DataFrame) and not is_single_unnamed:
            if X.columns.tolist() == self.names:
                return X
            if absent := [name for name in self.names if name not in X.columns]:
                raise DimlyError(f"X lacks the columns {format_list(absent)}, which the model was fitted on. Add them.")
            return X[self.names]
        if X.shape[1] != self.n_columns:
            raise DimlyError(
                f"X has {X.shape[1]} features, but {owner} is expecting {self.n_columns} features as input. "
                "Give it the columns that it was fitted on."
            )
        return X


def _input_positions(reader: Any) -> list[int]:
    """Return the positions of the columns that one of an encoder's `others` reads."""
    return [reader.position, reader.other_position] if isinstance(reader, Similarity) else [reader.position]


def looks_like_row_numbers(column: Any) -> bool:
    """Return whether a column looks like row numbers: at least 30 unique integers that are nearly consecutive."""
    if len(column) < 30 or column.dtype.kind not in "iuf" or not (column.iloc[:30] % 1 == 0).all():
        return False
    return bool(column.max() - column.min() < 2 * len(column) and column.is_unique)


def to_float_array(frame: Any) -> Array:
    """Convert a data frame to an array of floats, with NaN for missing values and seconds for durations.

    A cell that is infinite or not a number raises RowError.
    """
    non_numeric = [name for name, dtype in frame.dtypes.items() if dtype.kind not in "biuf"]
    if non_numeric:
        frame = frame.copy(deep=False)
    for name in non_numeric:
        cells = frame[name].dt.total_seconds() if frame[name].dtype.kind == "m" else frame[name].astype(object)
        frame[name] = pd.to_numeric(cells, errors="coerce")
        is_invalid = (frame[name].isna() & cells.notna() & (cells != "")).to_numpy()
        if is_invalid.any():
            problem = (
                f"{short_repr(cells.iloc[first_true(is_invalid)])} is not a number, but the model needs one. Correct "
                "it."
            )
            raise RowError(f"{column_of_x(name)}, {{row}}: {problem}", first_true(is_invalid))
    is_float32 = len(frame.columns) > 0 and all(dtype == np.float32 for dtype in frame.dtypes)
    return _check_no_infinity(frame.to_numpy(dtype=np.float32 if is_float32 else float, na_value=np.nan), frame.columns)


def _check_no_infinity(values: Array, names: Any) -> Array:
    """Return the array unchanged, or raise RowError if a value is infinite. NaN is allowed."""
    if values.dtype.kind == "f" and values.size:
        extremes = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
        if np.isinf(extremes).any():
            row, column = np.argwhere(np.isinf(values))[0]
            place = f"{column_of_x(column if names is None else names[column])}, {{row}}"
            raise RowError(f"{place}: the value is infinite. Use a finite number, or NaN for a missing value.", row)
    return values


def _check_finite_sparse(matrix: Matrix) -> Matrix:
    """Return the CSR matrix unchanged, or raise RowError if a value is NaN or infinite."""
    is_invalid = ~np.isfinite(matrix.data)
    if is_invalid.any():
        row = np.searchsorted(matrix.indptr, first_true(is_invalid), side="right") - 1
        place = f"{column_of_x(matrix.indices[first_true(is_invalid)])}, {{row}}"
        raise RowError(f"{place}: the value is NaN or infinite. A sparse matrix must hold finite numbers.", int(row))
    return matrix


def table_for_pipeline(X: Any) -> Any:
    """Return a table that stands in for the input of a user's pipeline, which may be a list of anything.

    A table is unchanged, and texts become one column. Other objects are replaced by their row numbers.
    """
    if len(getattr(X, "shape", ())) == 2 or (
        np.ndim(next(iter(X), "")) == 1 and len({np.shape(row) for row in X}) == 1
    ):
        return X
    are_texts = all(isinstance(row, str) for row in X)
    index = X.index if isinstance(X, pd.Series) else None
    return pd.DataFrame({"x": list(X) if are_texts else np.arange(len(X), dtype=float)}, index)
