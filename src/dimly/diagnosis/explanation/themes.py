"""Cluster the rows that fit no class into themes (topics), so that a user can see which class is missing.

Those rows are clustered together with the other rows, at the resolution that best recovers the others' classes.
Clustered alone, a single missing class would be split into its subtopics.
"""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binom
from sklearn.metrics import pairwise_distances_argmin

from dimly.arrays import Array, indices_by_key
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.explanation.confusions import distinct_examples
from dimly.diagnosis.explanation.drivers import driver_table, feature_display_names
from dimly.models.communities import Communities

# At most this many of the rows of interest are clustered, and as many of the other rows.
_SAMPLE_ROWS = 1500
# A theme's fewest rows, its smallest size relative to the largest theme, and the most themes. The rows of any other
# cluster join the nearest theme.
_MIN_ROWS, _MIN_RELATIVE_SIZE, _MAX_THEMES = 8, 0.15, 12
# A cluster is a new theme if earlier rows fall in it at most this often relative to new rows, below this p-value.
_MAX_EARLIER_RATIO, _MAX_P_VALUE = 0.1, 1e-4


class _JointClustering:
    """A joint clustering of a sample of the rows of interest and a sample of the other rows.

    `rows` is the first sample, and `both` is that followed by the second. `classes` has each row's class index.
    """

    def __init__(self, audit: Audit, is_wanted: Array, classes: Array) -> None:
        rng, self.audit = np.random.default_rng(0), audit
        self.rows, others = (
            np.sort(rng.permutation(np.flatnonzero(side))[:_SAMPLE_ROWS]) for side in (is_wanted, ~is_wanted)
        )
        self.n_wanted, self.both = int(is_wanted.sum()), np.append(self.rows, others)
        self._graph = Communities(audit.state.encoder.for_distances(audit.encoded[self.both]))
        self._known_classes = np.append(np.full(len(self.rows), -1), classes[others])
        self.points = self._graph.points[: len(self.rows)]

    @cached_property
    def communities(self) -> Array:
        """The cluster of each row in `both`, at the resolution that best matches the other rows' classes."""
        return (
            self._graph.best_match(self._known_classes)
            if len(np.unique(self._known_classes)) > 2
            else self._graph.best()
        )

    def describe(self, themes: list[Array]) -> Any:
        """Return each theme's estimated number of rows, distinctive words and most central examples.

        A theme is given as an array of positions in `rows`.
        """
        audit, lines = self.audit, []
        members = np.column_stack([np.isin(np.arange(len(self.both)), places) for places in themes])
        drivers = driver_table(audit.state.encoder, audit.encoded[self.both], range(len(themes)), 1.0 * members)
        for number, places in enumerate(themes):
            distances = np.linalg.norm(self.points[places] - self.points[places].mean(axis=0), axis=1)
            examples = distinct_examples(audit, self.rows[places[np.argsort(distances, kind="stable")]])
            words = ", ".join(feature_display_names(drivers[drivers["class"] == number]))
            lines.append((round(len(places) / len(self.rows) * self.n_wanted), words, *examples))
        return _as_table(lines)


def _as_table(lines: list[tuple[Any, ...]]) -> Any:
    """Return the themes' lines as a table, largest first."""
    table = pd.DataFrame(lines, columns=["rows", "words", "examples", "texts"])
    return table.sort_values("rows", ascending=False, kind="stable", ignore_index=True)


def theme_table(audit: Audit, is_stray: Array, classes: Array) -> Any:
    """Cluster the rows in the mask `is_stray` into themes, and return a table of them, largest first.

    Each theme has its number of `rows`, distinctive `words`, typical `examples` and their `texts`. `classes` has each
    row's class index.
    """
    if not (is_stray.any() and audit.state.encoder.width):
        return _as_table([])
    clustering = _JointClustering(audit, is_stray, classes)
    if len(clustering.rows) < 2 * _MIN_ROWS:
        return clustering.describe([np.arange(len(clustering.rows))])
    groups = sorted(indices_by_key(clustering.communities[: len(clustering.rows)]), key=len, reverse=True)[:_MAX_THEMES]
    min_size = max(_MIN_ROWS, _MIN_RELATIVE_SIZE * len(groups[0]))
    groups = [groups[0], *(places for places in groups[1:] if len(places) >= min_size)]
    theme = pairwise_distances_argmin(clustering.points, [clustering.points[places].mean(axis=0) for places in groups])
    for number, places in enumerate(groups):
        theme[places] = number
    return clustering.describe(indices_by_key(theme))


def missing_class_table(audit: Audit, is_new: Array, classes: Array) -> Any:
    """Return the themes of the new rows that hardly any earlier row shares, and that have no class yet."""
    if is_new.sum() < _MIN_ROWS or is_new.all() or not audit.state.encoder.width:
        return _as_table([])
    clustering, themes = _JointClustering(audit, is_new, classes), []
    n_new, labels = len(clustering.rows), classes[clustering.both]
    share_of_old = 1 - n_new / len(clustering.both)
    for members in indices_by_key(clustering.communities):
        new, n_old = members[members < n_new], int(np.sum(members >= n_new))
        is_rare = n_old * n_new <= _MAX_EARLIER_RATIO * len(new) * (len(clustering.both) - n_new)
        if len(new) >= _MIN_ROWS and is_rare and binom.cdf(n_old, len(members), share_of_old) < _MAX_P_VALUE:
            commonest = np.bincount(labels[new]).argmax()
            has_its_class = np.mean(labels[new] == commonest) > 0.5 and np.mean(labels[n_new:] == commonest) < 0.01
            themes += [new] * bool(not has_its_class or commonest == audit.evidence.other)
    return clustering.describe(themes) if themes else _as_table([])
