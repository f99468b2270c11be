"""Class counts and shares by group. Tables are indexed by group id; an omitted class or empty cell is unreported."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import gammaln, xlogy

from dimly.arrays import Array, Label, first, split_by
from dimly.errors import listed, option, shown, warn, worded
from dimly.findings import Finding
from dimly.kinds.bounds import check_shares, feasible_box, within_simplex
from dimly.kinds.exact_counts import ExactCounts, is_small, lattice_shapes
from dimly.kinds.saddle_counts import LEAST_VARIANCE, SaddleCounts
from dimly.objective.mean_set import Survey
from dimly.simplex.sets import Box
from dimly.supervision.classes import Classes, Vocabulary, widen
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups, as_groups
from dimly.supervision.inputs import as_fractions, by_group, class_columns, numbers_of
from dimly.supervision.options import finish, numbers_for, place
from dimly.supervision.roles import Tunable
from dimly.supervision.source import BLUNDER_ODDS, Beliefs, Facts, Learnt, Source, Suspicion
from dimly.supervision.term import Family

# Fewer groups, or smaller ones, cannot show how much real groups vary.
_FEW = 8
# Counts that stray less than this, in median Pearson statistic, pass for independent people's.
_OVERDISPERSED = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class Counts(Tunable):
    """Each group's class counts, with NaN for an unreported class. Shares are held as counts too."""

    counts: Array
    noise_sd: Array
    sample_size: Array | None = None
    # The correlation between members that a fit has found, beyond what their features explain.
    spread: float = 0.0

    per_statement = ("counts", "noise_sd", "sample_size")

    def aligned(self, classes: Sequence[Label]) -> Self:
        counts, sizes = widen(self.counts, self.classes, classes, np.nan), self.sizes
        if self.kind == "proportions":
            shares = counts / sizes[:, None]
            lower, _ = within_simplex(self, np.nan_to_num(shares, nan=0.0), np.nan_to_num(shares, nan=1.0))
            counts = np.where(np.isnan(counts), np.nan, lower * sizes[:, None])
            if self.sample_size is None:
                counts = _whole_where_rounded(counts, sizes)
        else:
            counts = self._matched_to_sizes(counts)
        return replace(self, classes=tuple(classes), counts=counts)

    def _matched_to_sizes(self, counts: Array) -> Array:
        sizes = self.sizes
        totals = np.nansum(counts, axis=1)
        complete = ~np.isnan(counts).any(axis=1)
        # Whole counts of whole people have no rounding to forgive.
        whole = (np.nan_to_num(counts) % 1 == 0).all(axis=1) & (np.abs(sizes - np.round(sizes)) < 1e-6)
        slack = np.where(whole, 1e-6, np.minimum(0.5 * counts.shape[1], 0.02 * sizes))
        slack = slack + 8 * self.noise_sd * np.sqrt(counts.shape[1])
        wrong = (totals > sizes + slack) | (complete & (totals < sizes - slack))
        if wrong.any():
            i, reported = first(wrong), self.classes
            raise self.refusal(
                i,
                f"the counts of {listed(reported)} sum to {totals[i]:.10g}, but the group has "
                f"{sizes[i]:.10g} rows or people. "
                f"Pass {option('totals', flag='sample')} if the rows are only a sample of those counted, "
                f"{option('noise_sd')} if the counts are noisy, or {worded('add', 'name with --rest')} "
                "the class that is left out (such as those who did not vote).",
            )
        rounded = (self.noise_sd == 0) & (complete | (totals > sizes))
        scale = np.divide(sizes, totals, out=np.ones(len(self)), where=rounded)
        if np.any(np.abs(scale - 1) > 1e-4):
            warn(f"{self.where}: counts that miss their group's size by rounding are scaled to match it.")
        return np.asarray(counts * scale[:, None])

    @property
    def people(self) -> Array:
        """How many were asked in each group."""
        return self.sizes if self.sample_size is None else self.sample_size

    def allowed_sets(self) -> Box:
        """The reported shares, give or take two standard deviations of any noise."""
        shares, slack = self.counts / self.sizes[:, None], (2 * self.noise_sd / self.sizes)[:, None]
        lower = np.nan_to_num(shares - slack, nan=0.0)
        upper = np.nan_to_num(shares + slack, nan=1.0)
        return feasible_box(np.clip(lower, 0, 1), np.clip(upper, 0, 1))

    def terms(self, row_counts: Array, unit: Array) -> Iterator[Family]:
        counts, sizes, asked = self.counts, self.sizes, self.sample_size
        if asked is not None:
            shares = np.nan_to_num(counts / sizes[:, None])
            shares = np.column_stack([shares, np.maximum(1 - shares.sum(axis=1), 0)])
            drawn = shares * asked[:, None]
            offset = (gammaln(drawn + 1) - xlogy(drawn, shares)).sum(axis=1) - gammaln(asked + 1)
            yield np.arange(len(self)), lambda i: Survey(self.select(i).allowed_sets(), asked[i], offset[i])
            return
        exact = unit & (self.noise_sd == 0) & is_small(counts, sizes)
        yield (np.flatnonzero(~exact), lambda i: SaddleCounts(counts[i], self.noise_sd[i], sizes[i], self.spread > 0))
        small = np.flatnonzero(exact)
        if len(small):
            for alike in split_by(
                np.unique(lattice_shapes(counts[small], sizes[small]), axis=0, return_inverse=True)[1]
            ):
                yield small[alike], lambda i: ExactCounts(counts[i], sizes[i])

    def on_sample(self, sample: Groups) -> Self:
        if self.sample_size is not None:
            return super().on_sample(sample)
        # Scaling the counts down instead keeps their information in step with the rows that carry it.
        share = sample.sizes / self.sizes
        return replace(self, groups=sample, counts=self.counts * share[:, None], noise_sd=self.noise_sd * share**0.5)

    def measured(self, probabilities: Callable[[], Array]) -> Facts:
        """The spread, where the counts clearly vary more than those of independent people would."""
        if len(self) < _FEW or self.sizes.max() <= _FEW:
            return {}
        eta = probabilities()
        membership = self.membership(eta.shape[1])
        expected, variance = membership @ eta.T, membership @ (eta * (1 - eta)).T + LEAST_VARIANCE
        if self.sample_size is not None:
            mean = expected / self.sizes[:, None]
            variance = (mean * (1 - mean) + 1e-3) * (self.sizes**2 / self.people)[:, None]
        total = variance + self.noise_sd[:, None] ** 2
        pearson = np.nanmean((self.counts - expected) ** 2 / total, axis=1)
        if np.median(pearson) < _OVERDISPERSED:
            return {}
        trials = np.geomspace(1e-7, 1, 141)
        inflation = 1 + trials[:, None] * np.maximum((self.people - 1) * (variance / total).mean(axis=1), 0)
        return {"spread": float(trials[np.argmin((pearson / inflation + np.log(inflation)).sum(axis=1))])}

    def having(self, numbers: Facts) -> Self:
        """Each group is weighed by the number of independent people that it is worth."""
        if not (spread := numbers.get("spread")):
            return self
        return replace(self, spread=spread, weight=self.weights / (1 + spread * np.maximum(self.people - 1, 0)))

    def learnt(self, channel: None) -> Learnt:
        return Learnt({"spread": self.spread})

    def labels_each(self) -> int:
        return len(self.classes) - 1

    def by_class(self) -> list[Array]:
        return [self.counts.round(9)]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        name = shown(self.name)
        if self.spread:
            text = f"The groups of {name} vary more than independent people would, so each counts as"
            yield Finding("spread", f"{text} at most {1 / self.spread:,.0f} people.", self.name)
        yield self.assumes(f"in {name}, rows with like features behave alike in every group. Totals cannot check this.")

    def suspicion(self, beliefs: Beliefs) -> Suspicion:
        mean = beliefs.sums(self, np.exp)
        if self.sample_size is None:
            variance = beliefs.sums(self, lambda logp: np.exp(logp) * (1 - np.exp(logp)))
        else:
            variance = mean * (self.sizes[:, None] - mean) / self.people[:, None]
        variance = variance * (1 + self.spread * (self.people - 1))[:, None] + self.noise_sd[:, None] ** 2
        squares = np.nan_to_num((self.counts - mean) ** 2 / (variance + LEAST_VARIANCE), nan=-1.0)
        worst = np.arange(len(self)), np.where(self.counts >= mean, squares + 1e-6, squares).argmax(axis=1)
        odds = BLUNDER_ODDS + squares[worst] / 2 - np.log(np.maximum((squares >= 0).sum(axis=1) - 1, 1) * 2)
        scale, form = (self.sizes, ".3f") if self.kind == "proportions" else (1, ".1f")
        given, expected = (
            [f"{self.classes[k]}: {value:{form}}" for k, value in zip(worst[1], table[worst] / scale, strict=True)]
            for table in (self.counts, mean)
        )
        reasons = [f"{np.sqrt(z):.1f} standard deviations from what its rows suggest" for z in squares[worst]]
        # Where rows stand for many people, a total far from the model shows a district unlike the others, and no error.
        if self.groups is not None and np.any(self.groups.membership.data != 1) and self.sample_size is None:
            odds = BLUNDER_ODDS - 1 / (1 + squares[worst])
        return Suspicion(odds, given, expected, reasons)


def _whole_where_rounded(counts: Array, sizes: Array) -> Array:
    """Counts from rounded shares, made whole again: 33% of three rows is one row."""
    whole = np.round(counts)
    near = ~(np.abs(counts - whole) > np.minimum(0.006 * sizes, 0.25)[:, None]).any(axis=1)
    spare = sizes - np.nansum(whole, axis=1)
    fits = np.where(np.isnan(counts).any(axis=1), spare >= 0, spare == 0)
    return np.where((near & fits)[:, None], whole, counts)


def proportions(
    groups: Any,
    table: Any,
    *,
    sample_size: Any = None,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Each group's class shares.

    Parameters
    ----------
    groups : A group id for each row, or `Groups`.
    table : Indexed by group id, with a column for each class. An empty cell is unreported.
    sample_size : How many people were asked, where the shares come from a survey.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.proportions(["n", "n", "s"], {"n": {"yes": 0.5, "no": 0.5}, "s": {"yes": 1, "no": 0}})
    Supervision(3 rows; proportions: 2 groups)
    """
    source, n_rows, index, entries = _tallies("proportions", groups, table, name, classes)
    shares = as_fractions(source.counts, source.where)
    check_shares(source, shares, shares)
    source = replace(source, counts=np.clip(shares, 0, 1) * source.sizes[:, None])
    if sample_size is not None:
        source = replace(source, sample_size=_positive(source, "sample_size", sample_size, entries))
    return finish(source, n_rows, index, weight, loss, entries)


def counts(
    groups: Any,
    table: Any,
    *,
    noise_sd: Any = 0,
    totals: Any = None,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Each group's class counts.

    Parameters
    ----------
    groups : A group id for each row, or `Groups`.
    table : Indexed by group id, with a column for each class. An empty cell is unreported.
    noise_sd : The deviation of Gaussian noise that was added to the counts.
    totals : How many were counted in each group, where the rows are only a sample of them. True takes each group's
        sum.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.counts(["n", "n", "s"], {"n": {"yes": 1, "no": 1}, "s": {"yes": 1, "no": 0}})
    Supervision(3 rows; counts: 2 groups)
    """
    source, n_rows, index, entries = _tallies("counts", groups, table, name, classes)
    source = replace(source, noise_sd=numbers_for(source, "noise_sd", noise_sd, n_rows, entries))
    negative = (source.counts < 0).any(axis=1) & (source.noise_sd == 0)
    if negative.any():
        raise source.refusal(
            first(negative), f"a count is negative. Correct it, or pass {option('noise_sd')} if noise was added."
        )
    if totals is True:
        totals = source.counts.sum(axis=1)
    if totals is not None and totals is not False and source.groups is not None:
        scale = _positive(source, "totals", totals, entries) / source.sizes
        source = replace(source, groups=Groups(source.groups.membership.multiply(scale[:, None]), source.groups.ids))
    return finish(source, n_rows, index, weight, loss, entries)


def _tallies(kind: str, groups: Any, table: Any, name: str | None, classes: Classes) -> tuple[Counts, int, Any, Any]:
    vocabulary = Vocabulary(place(kind, name), classes)
    every, index = as_groups(groups, vocabulary.where)
    own, frame = class_columns(by_group(table, vocabulary.where), vocabulary)
    cells = numbers_of(frame, vocabulary.where)
    said = ~np.isnan(cells).all(axis=1)
    named = every.named(frame.index[said], vocabulary.where)
    source = Counts(kind=kind, name=name, classes=own, groups=named, counts=cells[said], noise_sd=np.zeros(len(named)))
    return source, every.n_rows, index, frame.index


def _positive(source: Counts, option: str, value: Any, entries: Any) -> Array:
    numbers = numbers_for(source, option, value, None, entries)
    if not numbers.all():
        raise source.refusal(first(numbers == 0), f"{option} is 0. Remove a group in which nobody was counted.")
    return numbers
