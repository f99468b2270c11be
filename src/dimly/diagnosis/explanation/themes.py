"""What the rows that fit no class are about, so that a reader sees which class is missing."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances, silhouette_score
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from dimly.arrays import Array, split_by
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.explanation.confusions import distinct_examples
from dimly.diagnosis.explanation.drivers import driver_table, in_words

_SAMPLE, _AXES, _ROWS_A_THEME = 1500, 30, 8
# The numbers of themes that are tried. With a lower silhouette than this, the rows are one theme.
_COUNTS, _LEAST_SILHOUETTE = (2, 3, 4, 6, 8, 12), 0.05


def theme_table(audit: Audit, is_stray: Array) -> Any:
    """Largest first: each theme's number of `rows`, its `words`, and the `examples` and `texts` nearest its centre."""
    rng, encoder, lines = np.random.default_rng(0), audit.state.encoder, []
    rows, rest = (np.sort(rng.permutation(np.flatnonzero(own))[:_SAMPLE]) for own in (is_stray, ~is_stray))
    if len(rows) and encoder.width:
        points = _points(audit, rows)
        themes = split_by(_themes(points))
        members = np.column_stack([np.isin(np.arange(len(rows) + len(rest)), own) for own in themes])
        drivers = driver_table(encoder, audit.encoded[np.append(rows, rest)], range(len(themes)), 1.0 * members)
        for number, own in enumerate(themes):
            nearest = rows[
                own[np.argsort(np.linalg.norm(points[own] - points[own].mean(axis=0), axis=1), kind="stable")]
            ]
            words = ", ".join(in_words(drivers[drivers["class"] == number]))
            lines.append((round(len(own) / len(rows) * is_stray.sum()), words, *distinct_examples(audit, nearest)))
    table = pd.DataFrame(lines, columns=["rows", "words", "examples", "texts"])
    return table.sort_values("rows", ascending=False, kind="stable", ignore_index=True)


def _points(audit: Audit, rows: Array) -> Array:
    """On their main axes, since short texts share too few words to be compared by those."""
    encoder, points = audit.state.encoder, audit.encoded[rows]
    points = points[:, encoder.views["vectors"]] if encoder.views else points
    if min(points.shape) > _AXES:
        points = points @ randomized_svd(points, _AXES, random_state=0)[2].T
    points = points.toarray() if sparse.issparse(points) else points
    return np.asarray(normalize(points) if encoder.reads_items else points)


def _themes(points: Array) -> Array:
    most, distances = (
        min(len(points) // _ROWS_A_THEME, len(np.unique(points.round(4), axis=0))),
        pairwise_distances(points),
    )
    found = [(_LEAST_SILHOUETTE, np.zeros(len(points), dtype=int))]
    for count in (one for one in _COUNTS if one <= most):
        themes = KMeans(count, n_init=3, random_state=0).fit_predict(points)
        found.append((silhouette_score(distances, themes, metric="precomputed"), themes))
    return max(found, key=lambda pair: pair[0])[1]
