"""Features that totals by group cannot tell from others."""

from dataclasses import replace
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.features.columns import Numbers
from dimly.features.encoder import Encoder
from dimly.kinds.counts import Counts
from dimly.supervision.evidence import Evidence

_MAX_CELLS = 20_000_000


def without_confounded(encoder: Encoder, table: Any, evidence: Evidence) -> Encoder:
    """Return the encoder without columns that merely repeat a group's make-up, where totals are the only evidence.

    Totals cannot tell "people of this kind vote so" from "people in districts with many of this
    kind vote so". Left to the penalty, the effect would be split between the two. Ecological
    inference rests on assuming the first, so such a column counts only once single rows have evidence too.
    """
    sources = [source for source in evidence.observed if len(source)]
    if not sources or not all(isinstance(source, Counts) for source in sources) or encoder.is_sparse:
        return encoder
    if (
        not isinstance(encoder.numbers, Numbers)
        or not len(encoder.numbers.scale)
        or evidence.n_rows * encoder.width > _MAX_CELLS
    ):
        return encoder
    plain = replace(encoder, numbers=replace(encoder.numbers, limits=None))
    X, means, varies = plain.transform(table), [], np.zeros(encoder.width, dtype=bool)
    for source in sources:
        pooling = source.membership(evidence.n_rows) / source.sizes[:, None]
        means.append(pooling @ X)
        varies |= (pooling @ X**2 - means[-1] ** 2).max(axis=0) > 1e-10
    repeats = _explained(np.vstack(means), varies)[: len(encoder.numbers.scale)]
    return replace(encoder, numbers=replace(encoder.numbers, scale=np.where(repeats, 0, encoder.numbers.scale)))


def _explained(means: Array, varies: Array) -> Array:
    """Return the columns that are constant within groups, and linear in the group means of those that are not."""
    means, explained = means - means.mean(axis=0), np.zeros(len(varies), dtype=bool)
    if varies.any() and not varies.all():
        fitted, _, rank, _ = np.linalg.lstsq(means[:, varies], means[:, ~varies], rcond=1e-8)
        residual = means[:, ~varies] - means[:, varies] @ fitted
        explained[~varies] = (residual.var(axis=0) < 1e-3 * means[:, ~varies].var(axis=0)) & (len(means) > rank + 2)
    return explained
