"""What some rows are about, so that a reader sees which class is missing.

Those rows are clustered together with the others, at the scale at which the others fall into their classes. Clustered
alone, one class would fall into its own parts.
"""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binom
from sklearn.metrics import pairwise_distances_argmin

from dimly.arrays import Array, split_by
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.explanation.confusions import distinct_examples
from dimly.diagnosis.explanation.drivers import driver_table, in_words
from dimly.models.communities import Communities

# So many rows of each side are looked at.
_SAMPLE = 1500
# A theme has at least so many rows, and this share of the largest one's. Smaller ones join the nearest.
_LEAST_ROWS, _LEAST_SHARE, _MOST_THEMES = 8, 0.15, 12
# New rows are a class of their own if earlier rows are under this share as common among them, beyond chance.
_HARDLY_ANY, _BY_CHANCE = 0.1, 1e-4


class _Mixed:
    """A sample of the `rows` in question, followed by one of the others, and their `communities`."""

    def __init__(self, audit: Audit, is_wanted: Array, classes: Array) -> None:
        rng, self.audit = np.random.default_rng(0), audit
        self.rows, others = (
            np.sort(rng.permutation(np.flatnonzero(side))[:_SAMPLE]) for side in (is_wanted, ~is_wanted)
        )
        self.n_wanted, self.both = int(is_wanted.sum()), np.append(self.rows, others)
        self._found = Communities(audit.state.encoder.for_distances(audit.encoded[self.both]))
        self._known = np.append(np.full(len(self.rows), -1), classes[others])
        self.points = self._found.points[: len(self.rows)]

    @cached_property
    def communities(self) -> Array:
        return self._found.like(self._known) if len(np.unique(self._known)) > 2 else self._found.best()

    def described(self, themes: list[Array]) -> Any:
        """Return the table of these themes, each given by its places among `rows`."""
        audit, lines = self.audit, []
        members = np.column_stack([np.isin(np.arange(len(self.both)), places) for places in themes])
        drivers = driver_table(audit.state.encoder, audit.encoded[self.both], range(len(themes)), 1.0 * members)
        for number, places in enumerate(themes):
            distances = np.linalg.norm(self.points[places] - self.points[places].mean(axis=0), axis=1)
            examples = distinct_examples(audit, self.rows[places[np.argsort(distances, kind="stable")]])
            words = ", ".join(in_words(drivers[drivers["class"] == number]))
            lines.append((round(len(places) / len(self.rows) * self.n_wanted), words, *examples))
        return _as_table(lines)


def _as_table(lines: list[tuple[Any, ...]]) -> Any:
    table = pd.DataFrame(lines, columns=["rows", "words", "examples", "texts"])
    return table.sort_values("rows", ascending=False, kind="stable", ignore_index=True)


def theme_table(audit: Audit, is_stray: Array, classes: Array) -> Any:
    """Return the stray rows' themes, largest first: their `rows`, `words`, typical `examples` and `texts`."""
    if not (is_stray.any() and audit.state.encoder.width):
        return _as_table([])
    mixed = _Mixed(audit, is_stray, classes)
    if len(mixed.rows) < 2 * _LEAST_ROWS:
        return mixed.described([np.arange(len(mixed.rows))])
    groups = sorted(split_by(mixed.communities[: len(mixed.rows)]), key=len, reverse=True)[:_MOST_THEMES]
    least = max(_LEAST_ROWS, _LEAST_SHARE * len(groups[0]))
    groups = [groups[0], *(places for places in groups[1:] if len(places) >= least)]
    theme = pairwise_distances_argmin(mixed.points, [mixed.points[places].mean(axis=0) for places in groups])
    for number, places in enumerate(groups):
        theme[places] = number
    return mixed.described(split_by(theme))


def missing_class_table(audit: Audit, is_new: Array, classes: Array) -> Any:
    """Return the themes of the new rows that hardly any earlier row shares, and that have no class of their own yet."""
    if is_new.sum() < _LEAST_ROWS or is_new.all() or not audit.state.encoder.width:
        return _as_table([])
    mixed, themes = _Mixed(audit, is_new, classes), []
    n_new, labels = len(mixed.rows), classes[mixed.both]
    share_of_old = 1 - n_new / len(mixed.both)
    for members in split_by(mixed.communities):
        new, n_old = members[members < n_new], int(np.sum(members >= n_new))
        is_rare = n_old * n_new <= _HARDLY_ANY * len(new) * (len(mixed.both) - n_new)
        if len(new) >= _LEAST_ROWS and is_rare and binom.cdf(n_old, len(members), share_of_old) < _BY_CHANCE:
            commonest = np.bincount(labels[new]).argmax()
            is_its_own = np.mean(labels[new] == commonest) > 0.5 and np.mean(labels[n_new:] == commonest) < 0.01
            themes += [new] * bool(not is_its_own or commonest == audit.evidence.other)
    return mixed.described(themes) if themes else _as_table([])
