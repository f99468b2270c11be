"""What exact totals by district allow for each part of the population."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import TINY, Array
from dimly.kinds.counts import Counts

# Fewer districts cannot show how the totals move with their make-up.
_LEAST_DISTRICTS, _DRAWS = 10, 300


class Districts:
    """Totals of separate groups. `least` and `most` are numbers of people, by district, class and part."""

    def __init__(self, source: Counts, part: Array, people: Array) -> None:
        self.source, self.part, self.membership = source, part, source.membership(len(part))
        self.inside = np.column_stack([self.membership @ (part == one) for one in range(part.max() + 1)])
        self.whole = np.maximum(np.bincount(part, people), TINY)
        unreported = np.isnan(source.counts)
        spare = (source.sizes - np.nansum(source.counts, axis=1))[:, None]
        self.totals = np.where(unreported & (unreported.sum(axis=1, keepdims=True) == 1), spare, source.counts)
        others = source.sizes[:, None] - self.inside
        self.least = np.maximum(np.nan_to_num(self.totals)[:, :, None] - others[:, None], 0)
        self.most = np.minimum(np.where(unreported, spare, source.counts)[:, :, None], self.inside[:, None])

    @staticmethod
    def suits(source: Counts, n_rows: int) -> bool:
        is_exact = len(source) and not source.noise_sd.any() and source.sample_size is None
        return bool(is_exact and np.bincount(source.membership(n_rows).indices).max() == 1)

    @property
    def cover_everyone(self) -> bool:
        return bool(np.allclose(self.inside.sum(axis=0), self.whole))

    def bounds(self) -> tuple[Array, Array]:
        """They need no assumption (Duncan and Davis, 1953). By class and part."""
        return (self.least.sum(axis=0) / self.whole).clip(0, 1), (
            1 - (self.inside[:, None] - self.most).sum(axis=0) / self.whole
        ).clip(0, 1)

    def ranges(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """The bounds, narrowed by assuming that rates move in straight lines with a district's make-up."""
        lower, upper = self.bounds()
        sizes = self.source.sizes
        for k, part in np.ndindex(lower.shape):
            x, t = self.inside[:, part] / sizes, self.totals[:, k] / sizes
            if len(np.unique(x.round(3))) >= _LEAST_DISTRICTS and not np.isnan(t).any():
                low, high = _linear_context_range(x, t, self.inside[:, part], rng)
                if low < upper[k, part] and high > lower[k, part]:
                    lower[k, part], upper[k, part] = np.clip([low, high], lower[k, part], upper[k, part])
        return lower, upper

    def table(self, posterior: Array, names: Sequence[Any]) -> Any:
        assert self.source.groups is not None
        expected = np.stack([self.membership @ (posterior * (self.part == one)).T for one in range(len(names))], axis=2)
        people = np.broadcast_to(self.inside[:, None], expected.shape)
        columns = {
            "share": np.clip(expected, self.least, self.most),
            "bound_lower": self.least,
            "bound_upper": self.most,
        }
        index = pd.MultiIndex.from_product(
            [self.source.groups.ids, self.source.classes, names], names=["district", "class", "group"]
        )
        table = pd.DataFrame(
            {name: (values / np.maximum(people, TINY)).ravel() for name, values in columns.items()}, index
        )
        return table.assign(people=people.ravel()).query("people > 0").reset_index()


def _linear_context_range(x: Array, t: Array, people: Array, rng: np.random.Generator) -> tuple[float, float]:
    """The part's overall rate, where x is its share of each district and t the district's rate.

    Let the part's rate and the others' each be linear in x. Then t is quadratic in x, which fixes all but the others'
    slope, and that is confined by both rates lying between 0 and 1 (Jiang, King, Schmaltz and Tanner, "Ecological
    regression with partial identification", 2020). Resampling the districts adds the 95% sampling error.
    """
    design = np.vander(x, 3, increasing=True)
    ends = np.clip([x.min(), x.max()], 1e-6, 1 - 1e-6)
    weights, found = people / people.sum(), []
    for draw in rng.exponential(size=(_DRAWS, len(x))):
        level, slope, bend = np.linalg.lstsq((design.T * draw) @ design, (design.T * draw) @ t)[0]
        own = level + slope + bend * ends
        least = max(np.max(-level / ends), np.max((own - 1) / (1 - ends)))
        most = min(np.min((1 - level) / ends), np.min(own / (1 - ends)))
        if least <= most:
            found.append(weights @ (level + slope + bend * x) - np.array([most, least]) * (weights @ (1 - x)))
    # Where the assumption mostly contradicts the totals, it narrows nothing.
    if len(found) < _DRAWS / 2:
        return 0.0, 1.0
    return float(np.quantile(np.array(found)[:, 0], 0.025)), float(np.quantile(np.array(found)[:, 1], 0.975))
