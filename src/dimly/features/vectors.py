"""Encode columns as dense vectors: the user's vectors, and a pretrained model's embeddings of texts or images.

A vector has about unit length, like a text's TF-IDF. Its coordinates are not scaled separately.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dimly.archive import stored
from dimly.arrays import Array, Matrix
from dimly.errors import DimlyError, RowError, column_of_x, short_repr
from dimly.features.hub import Backend, reporting_model_errors
from dimly.features.image_models import NATIVE, SQUARE, ImageModel, choose_image_size
from dimly.features.pictures import Picture
from dimly.features.text import cells_as_text
from dimly.features.text_models import load_text_model
from dimly.features.text_recipe import TextRecipe
from dimly.features.vector_cache import cached_embeddings


def is_missing_cell(cell: Any) -> bool:
    """Return whether a cell is a missing value: None, NaN, NA or ""."""
    return cell is None or (np.isscalar(cell) and (cell == "" or pd.isna(cell))) or cell is pd.NA


@dataclass(frozen=True)
class _VectorEncoder:
    """The base of the encoders that turn the column at `position` into a vector of `width` numbers."""

    position: int
    width: int

    def feature_names(self, column: str) -> list[str]:
        """Return an empty name for each coordinate, since a single coordinate has no meaning."""
        return [""] * self.width


@stored("vector")
@dataclass(frozen=True)
class Vector(_VectorEncoder):
    """An encoder that centres a column of vectors, and scales it to a total variance of 1.

    A missing value becomes the mean vector.
    """

    centre: Array
    scale: float

    @classmethod
    def fit(cls, position: int, column: Any) -> "Vector":
        """Learn the mean vector of a column, and one scale for all its coordinates."""
        values = stack_vectors(column)
        spread = float(np.sqrt(np.nanvar(values, axis=0).sum()))
        return cls(position, values.shape[1], np.nanmean(values, axis=0), 1 / spread if spread else 0.0)

    def transform(self, column: Any) -> Matrix:
        """Return the centred and scaled vectors, in shape (n_rows, `width`)."""
        return np.nan_to_num((stack_vectors(column, self.width) - self.centre) * self.scale)


def stack_vectors(column: Any, width: int | None = None) -> Array:
    """Stack a column of vectors into an array of shape (n_rows, `width`), with NaN in rows whose cell is missing.

    `width` defaults to the first vector's length. A cell that is not that many finite numbers raises RowError.
    """
    cells = [(row, cell) for row, cell in enumerate(column) if not is_missing_cell(cell)]
    width = np.size(cells[0][1]) if width is None else width
    values = np.full((len(column), width), np.nan)
    for row, cell in cells:
        with suppress(TypeError, ValueError):
            values[row] = cell if np.shape(cell) == (width,) else np.nan
        if not np.isfinite(values[row]).all():
            raise RowError(
                f"{column_of_x(column.name)}, {{row}}: give a list of {width} finite numbers, or leave the cell empty.",
                row,
            )
    return values


@dataclass(frozen=True)
class _PretrainedEncoder(_VectorEncoder):
    """The base of the encoders that embed a column with a pretrained model. A missing value becomes zeros.

    Only the model's name, revision and fingerprint are stored, and the model is loaded on first use.
    """

    model: str
    fingerprint: str
    revision: str | None = field(default=None, kw_only=True)

    def _check_weights(self, backend: Backend) -> Backend:
        """Return the backend, or raise DimlyError if its weights are not those that were used in the fit."""
        if backend.fingerprint != self.fingerprint:
            raise DimlyError(
                f"The weights of {short_repr(self.model)} are not those that this model was fitted with. Restore them, "
                "or fit again."
            )
        return backend

    def _scatter_rows(self, n_rows: int, rows: Sequence[int], vectors: Callable[[], Array]) -> Array:
        """Return an array of `n_rows` rows, with `vectors()` at `rows` and zeros elsewhere."""
        result = np.zeros((n_rows, self.width), dtype=np.float32)
        result[list(rows)] = vectors() if len(rows) else 0
        return result


def _resolve_model_name(model: str) -> str:
    """Return a model's name, or its absolute path if it is a folder, so that a saved model finds it from anywhere."""
    return str(Path(model).resolve()) if Path(model).is_dir() else model


@stored("text_vector")
@dataclass(frozen=True)
class TextVector(_PretrainedEncoder):
    """An encoder that embeds a text column with a pretrained model."""

    recipe: TextRecipe = field(default_factory=TextRecipe)

    @classmethod
    def fit(cls, position: int, model: str) -> "TextVector":
        """Load a pretrained text model, and record its embedding width, fingerprint and recipe."""
        backend = load_text_model(model := _resolve_model_name(model))
        with reporting_model_errors(model):
            width = backend(["a"]).shape[1]
        return cls(position, width, model, backend.fingerprint, backend.recipe, revision=backend.revision)

    def transform(self, column: Any) -> Matrix:
        """Return each text's normalised embedding, or zeros for an empty text."""
        texts = {row: text for row, text in enumerate(cells_as_text(column)) if text.strip()}
        contents = (text.encode(errors="replace") for text in texts.values())
        backend = self._check_weights(load_text_model(self.model, self.revision, self.recipe))
        return self._scatter_rows(
            len(column),
            list(texts),
            lambda: cached_embeddings(backend, list(texts.values()), contents, self.width, "texts"),
        )


@stored("image")
@dataclass(frozen=True)
class Image(_PretrainedEncoder):
    """An encoder that embeds a column of images with a pretrained model, at `side` pixels a side."""

    side: int
    recipe: str = SQUARE

    @staticmethod
    def _pictures(column: Any) -> list[Picture]:
        """Return a `Picture` for each cell that is not missing."""
        return [Picture(cell, column.name, row) for row, cell in enumerate(column) if not is_missing_cell(cell)]

    @classmethod
    def fit(cls, position: int, column: Any, model: str) -> "Image":
        """Load a pretrained image model at an input size that suits the column, and record its embedding width."""
        if not (pictures := cls._pictures(column)):
            raise DimlyError(f"{column_of_x(column.name)} holds no image. Fill it in, or leave it out.")
        backend = ImageModel(model := _resolve_model_name(model), side := choose_image_size(pictures))
        with reporting_model_errors(model):
            width = backend(pictures[:1]).shape[1]
        return cls(position, width, model, backend.fingerprint, side, NATIVE, revision=backend.revision)

    def transform(self, column: Any) -> Matrix:
        """Return each image's normalised embedding, or zeros for an empty cell."""
        pictures = self._pictures(column)
        backend = self._check_weights(ImageModel(self.model, self.side, self.revision, self.recipe))
        contents = (picture.content() for picture in pictures)
        return self._scatter_rows(
            len(column),
            [picture.row for picture in pictures],
            lambda: cached_embeddings(backend, pictures, contents, self.width, "images"),
        )
