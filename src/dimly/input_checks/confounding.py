"""Disable group-level features whose effect cannot be identified from class counts by group."""

from dataclasses import replace
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.features.columns import Numbers
from dimly.features.encoder import Encoder
from dimly.kinds.counts import Counts
from dimly.supervision.evidence import Evidence

# The check is skipped if the encoded matrix has more cells than this.
_MAX_CELLS = 20_000_000


def without_confounded(encoder: Encoder, table: Any, evidence: Evidence) -> Encoder:
    """Return the encoder with a scale of 0 for each numeric column that only restates a group's composition.

    This applies only when counts by group are the only evidence. Counts cannot tell "people of this kind vote so" from
    "people in districts with many of this kind vote so", and regularisation would split the effect between the two.
    Ecological inference assumes the first, so such a column is used only once single rows have evidence too.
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
    linear_encoder = replace(encoder, numbers=replace(encoder.numbers, limits=None))
    X, means, varies = linear_encoder.transform(table), [], np.zeros(encoder.width, dtype=bool)
    for source in sources:
        averaging = source.membership(evidence.n_rows) / source.sizes[:, None]
        means.append(averaging @ X)
        varies |= (averaging @ X**2 - means[-1] ** 2).max(axis=0) > 1e-10
    is_confounded = _explained_by_group_means(np.vstack(means), varies)[: len(encoder.numbers.scale)]
    return replace(encoder, numbers=replace(encoder.numbers, scale=np.where(is_confounded, 0, encoder.numbers.scale)))


def _explained_by_group_means(means: Array, varies: Array) -> Array:
    """Return a mask of the columns that are constant within groups, and linear in the other columns' group means.

    `means` has the shape (n_groups, n_columns), and `varies` marks the columns that vary within some group.
    """
    means, explained = means - means.mean(axis=0), np.zeros(len(varies), dtype=bool)
    if varies.any() and not varies.all():
        coefficients, _, rank, _ = np.linalg.lstsq(means[:, varies], means[:, ~varies], rcond=1e-8)
        residual = means[:, ~varies] - means[:, varies] @ coefficients
        explained[~varies] = (residual.var(axis=0) < 1e-3 * means[:, ~varies].var(axis=0)) & (len(means) > rank + 2)
    return explained
