"""Ecological inference: bound the class shares of each subpopulation, given exact class totals by district."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import TINY, Array
from dimly.kinds.counts import Counts

# Fewer districts than this cannot show how the totals vary with a district's composition.
_MIN_DISTRICTS = 10
# The number of bootstrap samples of the districts.
_N_BOOTSTRAP = 300


class Districts:
    """The exact class totals of disjoint districts, and the bounds that they put on each part of the population.

    A part is a subpopulation, such as home owners. `part` is each row's index among them.

    Attributes
    ----------
    inside : The number of people by district and part. `whole` is the number in each part overall.
    totals : The number of people by district and class, or NaN where it is unknown.
    least, most : The lowest and highest possible number of people, by district, class and part.
    """

    def __init__(self, source: Counts, part: Array, people: Array) -> None:
        self.source, self.part, self.membership = source, part, source.membership(len(part))
        self.inside = np.column_stack([self.membership @ (part == index) for index in range(part.max() + 1)])
        self.whole = np.maximum(np.bincount(part, people), TINY)
        unreported = np.isnan(source.counts)
        remainder = (source.sizes - np.nansum(source.counts, axis=1))[:, None]
        self.totals = np.where(unreported & (unreported.sum(axis=1, keepdims=True) == 1), remainder, source.counts)
        others = source.sizes[:, None] - self.inside
        self.least = np.maximum(np.nan_to_num(self.totals)[:, :, None] - others[:, None], 0)
        self.most = np.minimum(np.where(unreported, remainder, source.counts)[:, :, None], self.inside[:, None])

    @staticmethod
    def is_applicable(source: Counts, n_rows: int) -> bool:
        """Return whether the source has exact counts, of groups that do not overlap."""
        is_exact = len(source) and not source.noise_sd.any() and source.sample_size is None
        return bool(is_exact and np.bincount(source.membership(n_rows).indices).max() == 1)

    @property
    def cover_everyone(self) -> bool:
        """Whether the districts together contain the whole population."""
        return bool(np.allclose(self.inside.sum(axis=0), self.whole))

    def bounds(self) -> tuple[Array, Array]:
        """Return the lower and upper bounds of each class's share in each part, with shape (n_classes, n_parts).

        These are the bounds of Duncan and Davis (1953), which need no assumption.
        """
        lower = self.least.sum(axis=0) / self.whole
        upper = 1 - (self.inside[:, None] - self.most).sum(axis=0) / self.whole
        return lower.clip(0, 1), upper.clip(0, 1)

    def narrowed_bounds(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the `bounds`, narrowed by assuming that each part's rate is linear in a district's composition."""
        lower, upper = self.bounds()
        sizes = self.source.sizes
        for k, part in np.ndindex(lower.shape):
            x, t = self.inside[:, part] / sizes, self.totals[:, k] / sizes
            if len(np.unique(x.round(3))) >= _MIN_DISTRICTS and not np.isnan(t).any():
                low, high = _linear_context_range(x, t, self.inside[:, part], rng)
                if low < upper[k, part] and high > lower[k, part]:
                    lower[k, part], upper[k, part] = np.clip([low, high], lower[k, part], upper[k, part])
        return lower, upper

    def table(self, posterior: Array, names: Sequence[Any]) -> Any:
        """Return the estimated share and its bounds for each district, class and part that has people.

        `posterior` has shape (n_classes, n_rows), and `names` names the parts.
        """
        assert self.source.groups is not None
        expected = np.stack(
            [self.membership @ (posterior * (self.part == part)).T for part in range(len(names))], axis=2
        )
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
    """Return a 95% range for one part's overall rate of a class, under the linear contextual model.

    `x` is the part's share of each district, and `t` the district's rate. Let the rates of the part and of everyone
    else each be linear in x. Then t is quadratic in x, which fixes everything but the slope for everyone else. That
    slope is bounded, since both rates lie between 0 and 1 (Jiang, King, Schmaltz and Tanner, "Ecological regression
    with partial identification", 2020). A bootstrap over the districts adds the sampling error.
    """
    design = np.vander(x, 3, increasing=True)
    ends = np.clip([x.min(), x.max()], 1e-6, 1 - 1e-6)
    weights, ranges = people / people.sum(), []
    for draw in rng.exponential(size=(_N_BOOTSTRAP, len(x))):
        intercept, slope, curvature = np.linalg.lstsq((design.T * draw) @ design, (design.T * draw) @ t)[0]
        base_rate = intercept + slope + curvature * ends
        min_slope = max(np.max(-intercept / ends), np.max((base_rate - 1) / (1 - ends)))
        max_slope = min(np.min((1 - intercept) / ends), np.min(base_rate / (1 - ends)))
        if min_slope <= max_slope:
            ranges.append(
                weights @ (intercept + slope + curvature * x) - np.array([max_slope, min_slope]) * (weights @ (1 - x))
            )
    # If the totals contradict the model in most bootstrap samples, the bounds are not narrowed.
    if len(ranges) < _N_BOOTSTRAP / 2:
        return 0.0, 1.0
    return float(np.quantile(np.array(ranges)[:, 0], 0.025)), float(np.quantile(np.array(ranges)[:, 1], 0.975))
