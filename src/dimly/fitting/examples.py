"""Keep a few encoded examples of each class, without their text, and measure how far any row is from them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import normalize

from dimly.archive import stored
from dimly.arrays import Array, Matrix, indices_by_key
from dimly.features.columns import Date
from dimly.features.encoder import Encoder
from dimly.features.similarity import Similarity
from dimly.features.vectors import Image, TextVector

# To keep the model's file small: the vectors shared among all classes, their limits per class, and the words per class.
_VECTORS, _VECTORS_PER_CLASS, _WORDS_PER_CLASS = 5000, (10, 100), 500
# The number of nearest examples that a distance is averaged over, since one alone may be an outlier.
_NEAREST = 3
# The number of rows measured at a time, to bound the memory.
_CHUNK = 10_000


class Points(NamedTuple):
    """Encoded rows, split into dense coordinates and normalised counts of words or categories.

    `is_blank` marks the rows whose text or image is missing, so that their embedding is all zeros.
    """

    dense: Array
    counts: Matrix
    is_blank: Array

    @classmethod
    def of(cls, encoder: Encoder, encoded: Matrix) -> "Points":
        """Split encoded rows into their dense columns and their count columns."""
        is_dense = encoder.dense_columns
        is_count = ~is_dense & ~encoder.column_mask(Date, Similarity)
        dense, counts = (encoded[:, np.flatnonzero(columns)] for columns in (is_dense, is_count))
        dense = np.asarray(dense.toarray() if sparse.issparse(dense) else dense, dtype=np.float32)
        pretrained = encoder.column_mask(TextVector, Image)[is_dense]
        return cls(dense, _unit_rows(counts), np.asarray(~dense[:, pretrained].any(axis=1) & pretrained.any()))

    def take(self, rows: Array) -> "Points":
        """Return the points at these row positions."""
        return Points(self.dense[rows], self.counts[rows], self.is_blank[rows])


def _unit_rows(matrix: Matrix) -> Matrix:
    """Return the matrix as a sparse array whose non-zero rows have unit length."""
    return sparse.csr_array(normalize(matrix) if min(matrix.shape) else matrix)


def _typical_distances(vectors: Array, classes: Array, n_classes: int) -> Array:
    """Return for each class the typical distance from one of its rows to the nearest examples.

    That depends on the class's number of examples: the jth nearest of n lies at about the quantile j / (n + 1) of the
    within-class distances. Return ones where there are too few distinct examples to tell.
    """
    levels = np.linspace(0, 1, 101)
    class_quantiles = [
        np.quantile(np.sort(euclidean_distances(vectors[class_rows]), axis=1)[:, 1:], levels, axis=1)
        for class_rows in (indices_by_key(classes) if vectors.size else ())
        if len(class_rows) > _NEAREST
    ]
    if not class_quantiles or not (mean_quantiles := np.hstack(class_quantiles).mean(axis=1))[0] > 0:
        return np.ones(n_classes)
    counts = np.bincount(classes, minlength=n_classes).clip(1)
    return np.array(
        [np.interp(np.arange(1, min(n, _NEAREST) + 1) / (n + 1), levels, mean_quantiles).mean() for n in counts]
    )


@stored("examples")
@dataclass(frozen=True)
class Examples:
    """A few examples of each class, against which out-of-distribution rows are measured.

    `vectors` are the examples' dense coordinates, and `classes` their class indices. `centres` has each class's
    commonest words and categories, which is all that is kept of the counts. `reach` is each class's typical distance to
    its nearest examples. Distances are divided by it, because any row lies further from few examples than from many.
    """

    vectors: Array
    classes: Array
    centres: Matrix
    reach: Array

    @classmethod
    def of(cls, points: Points, rows: Array, classes: Array, n_classes: int) -> "Examples":
        """Keep the first rows of each class as its examples, and sum all its rows' counts into its centre.

        `rows` are positions in `points`, in order of preference, and `classes` has the class index of each.
        """
        max_per_class = int(np.clip(_VECTORS // n_classes, *_VECTORS_PER_CLASS))
        kept = np.concatenate([positions[:max_per_class] for positions in indices_by_key(classes)] or [rows])
        members = sparse.csr_array((np.ones(len(rows)), (classes, rows)), (n_classes, len(points.dense)))
        centres = sparse.csr_array(members @ points.counts, dtype=np.float32)
        for class_counts in np.split(centres.data, centres.indptr[1:-1]):
            class_counts[np.argsort(-class_counts, kind="stable")[_WORDS_PER_CLASS:]] = 0
        centres.eliminate_zeros()
        vectors = points.dense[rows[kept]]
        return cls(vectors, classes[kept], _unit_rows(centres), _typical_distances(vectors, classes[kept], n_classes))

    def distances(self, points: Points, classes: Array) -> Array:
        """Return each row's mean distance to the nearest examples of its class in `classes`, relative to `reach`.

        Where a class has no examples, the examples of all classes are used.
        """
        mean_distances = np.zeros(len(classes))
        for class_rows in indices_by_key(classes) if self.vectors.size else ():
            is_of_class = self.classes == classes[class_rows[0]]
            vectors = self.vectors[is_of_class if is_of_class.any() else slice(None)]
            for part in np.array_split(class_rows, 1 + len(class_rows) // _CHUNK):
                # A blank row's zero vector would look fairly close to every example, so it is moved further away.
                squares = euclidean_distances(points.dense[part], vectors, squared=True) + points.is_blank[part, None]
                mean_distances[part] = np.sqrt(np.sort(squares, axis=1)[:, :_NEAREST]).mean(axis=1)
        return np.asarray(mean_distances / self.reach[classes])

    def word_similarities(self, points: Points, classes: Array) -> Array:
        """Return the cosine similarity of each row's words and categories to the centre of its class in `classes`."""
        cosines = np.zeros(len(classes))
        for class_rows in indices_by_key(classes):
            cosines[class_rows] = points.counts[class_rows] @ self.centres[[classes[class_rows[0]]]].toarray()[0]
        return cosines
