"""`Examples`: a few rows of each class, and how far any row lies from them. They hold no text."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import normalize

from dimly.archive import stored
from dimly.arrays import Array, Matrix, split_by
from dimly.features.columns import Date
from dimly.features.encoder import Encoder
from dimly.features.similarity import Similarity
from dimly.features.vectors import Image, TextVector

# To keep the model's file small, a class has its share of so many vectors, within limits; and so many of its words.
_VECTORS, _VECTORS_EACH, _WORDS_EACH = 5000, (10, 100), 500
# A distance is the mean over so many nearest examples, since one alone may be an outlier.
_NEAREST = 3
# Rows are measured so many at a time, to bound the memory.
_CHUNK = 10_000


class Points(NamedTuple):
    """Encoded rows, as coordinates and as counts of words or categories. `is_blank` marks a missing text or image."""

    dense: Array
    counts: Matrix
    is_blank: Array

    @classmethod
    def of(cls, encoder: Encoder, encoded: Matrix) -> "Points":
        is_dense = encoder.dense_columns
        is_count = ~is_dense & ~encoder.columns_of(Date, Similarity)
        dense, counts = (encoded[:, np.flatnonzero(columns)] for columns in (is_dense, is_count))
        dense = np.asarray(dense.toarray() if sparse.issparse(dense) else dense, dtype=np.float32)
        pretrained = encoder.columns_of(TextVector, Image)[is_dense]
        return cls(dense, _unit_rows(counts), np.asarray(~dense[:, pretrained].any(axis=1) & pretrained.any()))

    def take(self, rows: Array) -> "Points":
        return Points(self.dense[rows], self.counts[rows], self.is_blank[rows])


def _unit_rows(matrix: Matrix) -> Matrix:
    return sparse.csr_array(normalize(matrix) if min(matrix.shape) else matrix)


def _reach(vectors: Array, classes: Array, n_classes: int) -> Array:
    """The jth nearest of n examples lies at about the quantile j / (n + 1) of the distances within a class."""
    levels = np.linspace(0, 1, 101)
    within = [
        np.quantile(np.sort(euclidean_distances(vectors[own]), axis=1)[:, 1:], levels, axis=1)
        for own in (split_by(classes) if vectors.size else ())
        if len(own) > _NEAREST
    ]
    if not within or not (usual := np.hstack(within).mean(axis=1))[0] > 0:
        return np.ones(n_classes)
    counts = np.bincount(classes, minlength=n_classes).clip(1)
    return np.array([np.interp(np.arange(1, min(n, _NEAREST) + 1) / (n + 1), levels, usual).mean() for n in counts])


@stored("examples")
@dataclass(frozen=True)
class Examples:
    """`centres` has each class's commonest words and categories, which is all that is kept of those.

    Few examples lie further from any row than many do. `reach` is by class the usual distance, with as many as it has.
    """

    vectors: Array
    classes: Array
    centres: Matrix
    reach: Array

    @classmethod
    def of(cls, points: Points, rows: Array, classes: Array, n_classes: int) -> "Examples":
        """Of each class the first of these `rows` are kept, whose `classes` they are."""
        most = int(np.clip(_VECTORS // n_classes, *_VECTORS_EACH))
        kept = np.concatenate([own[:most] for own in split_by(classes)] or [rows])
        members = sparse.csr_array((np.ones(len(rows)), (classes, rows)), (n_classes, len(points.dense)))
        centres = sparse.csr_array(members @ points.counts, dtype=np.float32)
        for own in np.split(centres.data, centres.indptr[1:-1]):
            own[np.argsort(-own, kind="stable")[_WORDS_EACH:]] = 0
        centres.eliminate_zeros()
        vectors = points.dense[rows[kept]]
        return cls(vectors, classes[kept], _unit_rows(centres), _reach(vectors, classes[kept], n_classes))

    def distances(self, points: Points, classes: Array) -> Array:
        """From each row to the nearest examples of its class, or to any where that class has none."""
        found = np.zeros(len(classes))
        for own in split_by(classes) if self.vectors.size else ():
            is_of_class = self.classes == classes[own[0]]
            vectors = self.vectors[is_of_class if is_of_class.any() else slice(None)]
            for part in np.array_split(own, 1 + len(own) // _CHUNK):
                # A blank has no direction, and would lie halfway to everything.
                squares = euclidean_distances(points.dense[part], vectors, squared=True) + points.is_blank[part, None]
                found[part] = np.sqrt(np.sort(squares, axis=1)[:, :_NEAREST]).mean(axis=1)
        return np.asarray(found / self.reach[classes])

    def overlaps(self, points: Points, classes: Array) -> Array:
        """The cosine of each row's words and categories with those of its class."""
        found = np.zeros(len(classes))
        for own in split_by(classes):
            found[own] = points.counts[own] @ self.centres[[classes[own[0]]]].toarray()[0]
        return found
