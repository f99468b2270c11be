"""Columns that become one block of numbers: the user's own vectors, and those of a pretrained model.

A block has about unit length, like the words of a text. Its coordinates are not scaled one by one.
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
from dimly.errors import DimlyError, RowError, column_of_x, shown
from dimly.features.hub import Backend, running
from dimly.features.image_models import OWN, SQUARE, ImageModel, side_for
from dimly.features.pictures import Picture
from dimly.features.text import documents
from dimly.features.text_models import text_model
from dimly.features.text_recipe import TextRecipe
from dimly.features.vector_cache import vectors_of


def is_gap(cell: Any) -> bool:
    return cell is None or (np.isscalar(cell) and (cell == "" or pd.isna(cell))) or cell is pd.NA


@dataclass(frozen=True)
class _Block:
    position: int
    width: int

    def feature_names(self, column: str) -> list[str]:
        """A coordinate means nothing to a reader."""
        return [""] * self.width


@stored("vector")
@dataclass(frozen=True)
class Vector(_Block):
    """A gap becomes the mean vector."""

    centre: Array
    scale: float

    @classmethod
    def fit(cls, position: int, column: Any) -> "Vector":
        values = stacked_cells(column)
        spread = float(np.sqrt(np.nanvar(values, axis=0).sum()))
        return cls(position, values.shape[1], np.nanmean(values, axis=0), 1 / spread if spread else 0.0)

    def transform(self, column: Any) -> Matrix:
        return np.nan_to_num((stacked_cells(column, self.width) - self.centre) * self.scale)


def stacked_cells(column: Any, width: int | None = None) -> Array:
    cells = [(row, cell) for row, cell in enumerate(column) if not is_gap(cell)]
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
class _Pretrained(_Block):
    """The model is kept by its name and revision, and loaded on first use. A gap becomes zeros."""

    model: str
    fingerprint: str
    revision: str | None = field(default=None, kw_only=True)

    def _checked(self, backend: Backend) -> Backend:
        if backend.fingerprint != self.fingerprint:
            raise DimlyError(
                f"The weights of {shown(self.model)} are not those that this model was fitted with. Restore them, or "
                "fit again."
            )
        return backend

    def _spread_out(self, n_rows: int, rows: Sequence[int], vectors: Callable[[], Array]) -> Array:
        result = np.zeros((n_rows, self.width), dtype=np.float32)
        result[list(rows)] = vectors() if len(rows) else 0
        return result


def _settled(model: str) -> str:
    """A folder by its whole path, so that the saved model finds it from anywhere."""
    return str(Path(model).resolve()) if Path(model).is_dir() else model


@stored("text_vector")
@dataclass(frozen=True)
class TextVector(_Pretrained):
    recipe: TextRecipe = field(default_factory=TextRecipe)

    @classmethod
    def fit(cls, position: int, model: str) -> "TextVector":
        backend = text_model(model := _settled(model))
        with running(model):
            width = backend(["a"]).shape[1]
        return cls(position, width, model, backend.fingerprint, backend.recipe, revision=backend.revision)

    def transform(self, column: Any) -> Matrix:
        texts = {row: text for row, text in enumerate(documents(column)) if text.strip()}
        contents = (text.encode(errors="replace") for text in texts.values())
        backend = self._checked(text_model(self.model, self.revision, self.recipe))
        return self._spread_out(
            len(column), list(texts), lambda: vectors_of(backend, list(texts.values()), contents, self.width, "texts")
        )


@stored("image")
@dataclass(frozen=True)
class Image(_Pretrained):
    side: int
    recipe: str = SQUARE

    @staticmethod
    def _pictures(column: Any) -> list[Picture]:
        return [Picture(cell, column.name, row) for row, cell in enumerate(column) if not is_gap(cell)]

    @classmethod
    def fit(cls, position: int, column: Any, model: str) -> "Image":
        if not (pictures := cls._pictures(column)):
            raise DimlyError(f"{column_of_x(column.name)} holds no image. Fill it in, or leave it out.")
        backend = ImageModel(model := _settled(model), side := side_for(pictures))
        with running(model):
            width = backend(pictures[:1]).shape[1]
        return cls(position, width, model, backend.fingerprint, side, OWN, revision=backend.revision)

    def transform(self, column: Any) -> Matrix:
        pictures = self._pictures(column)
        backend = self._checked(ImageModel(self.model, self.side, self.revision, self.recipe))
        contents = (picture.content() for picture in pictures)
        return self._spread_out(
            len(column),
            [one.row for one in pictures],
            lambda: vectors_of(backend, pictures, contents, self.width, "images"),
        )
