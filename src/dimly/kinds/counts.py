"""Define the sources of class counts and class proportions by group.

Their tables are indexed by group id. An omitted class or an empty cell is unreported, not zero.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import gammaln, xlogy

from dimly.arrays import Array, Label, first_true, indices_by_key
from dimly.errors import format_list, option, python_or_cli, short_repr, warn
from dimly.findings import Finding
from dimly.kinds.bounds import check_shares, feasible_box, rescale_bounds_to_simplex
from dimly.kinds.exact_counts import ExactCounts, can_enumerate, lattice_shapes
from dimly.kinds.saddle_counts import MIN_COUNT_VARIANCE, SaddleCounts
from dimly.objective.mean_set import Survey
from dimly.simplex.sets import Box
from dimly.supervision.classes import Classes, Vocabulary, expand_class_columns
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups, as_groups
from dimly.supervision.inputs import as_float_array, as_fractions, as_group_table, class_columns
from dimly.supervision.options import build_supervision, numbers_per_statement, source_description
from dimly.supervision.roles import Tunable
from dimly.supervision.source import PRIOR_ERROR_LOG_ODDS, Beliefs, FittedSource, Source, SourceParameters, Suspicion
from dimly.supervision.term import TermBuilder

# Overdispersion is estimated only with at least this many groups, of which one has more than this many people.
_MIN_FOR_DISPERSION = 8
# The median Pearson statistic from which counts are treated as overdispersed.
_OVERDISPERSED = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class Counts(Tunable):
    """A source of class counts for each group. Proportions are converted to counts too.

    `counts` has shape (groups, classes), with NaN for an unreported class. `noise_sd` is the standard deviation of any
    Gaussian noise in them. `sample_size` is the number of people asked, if they come from a survey.
    """

    counts: Array
    noise_sd: Array
    sample_size: Array | None = None
    # The estimated correlation between a group's members, beyond what their features explain.
    spread: float = 0.0

    per_statement = ("counts", "noise_sd", "sample_size")

    def aligned(self, classes: Sequence[Label]) -> Self:
        """Return the source laid out for `classes`, with its totals validated and corrected for rounding."""
        counts, sizes = expand_class_columns(self.counts, self.classes, classes, np.nan), self.sizes
        if self.kind == "proportions":
            shares = counts / sizes[:, None]
            lower, _ = rescale_bounds_to_simplex(self, np.nan_to_num(shares, nan=0.0), np.nan_to_num(shares, nan=1.0))
            counts = np.where(np.isnan(counts), np.nan, lower * sizes[:, None])
            if self.sample_size is None:
                counts = _restore_whole_counts(counts, sizes)
        else:
            counts = self._rescale_to_sizes(counts)
        return replace(self, classes=tuple(classes), counts=counts)

    def _rescale_to_sizes(self, counts: Array) -> Array:
        """Return the counts, rescaled where their total misses the group's size because of rounding.

        Raise DimlyError if a total is further off than rounding and noise can explain.
        """
        sizes = self.sizes
        totals = np.nansum(counts, axis=1)
        complete = ~np.isnan(counts).any(axis=1)
        # Integer counts in a group of integer size cannot have been rounded, so they must match exactly.
        whole = (np.nan_to_num(counts) % 1 == 0).all(axis=1) & (np.abs(sizes - np.round(sizes)) < 1e-6)
        slack = np.where(whole, 1e-6, np.minimum(0.5 * counts.shape[1], 0.02 * sizes))
        slack = slack + 8 * self.noise_sd * np.sqrt(counts.shape[1])
        wrong = (totals > sizes + slack) | (complete & (totals < sizes - slack))
        if wrong.any():
            i, reported = first_true(wrong), self.classes
            raise self.statement_error(
                i,
                f"the counts of {format_list(reported)} sum to {totals[i]:.10g}, but the group has "
                f"{sizes[i]:.10g} rows or people. "
                f"Pass {option('totals', flag='sample')} if the rows are only a sample of those counted, "
                f"{option('noise_sd')} if the counts are noisy, or {python_or_cli('add', 'name with --rest')} "
                "the class that is left out (such as those who did not vote).",
            )
        rounded = (self.noise_sd == 0) & (complete | (totals > sizes))
        scale = np.divide(sizes, totals, out=np.ones(len(self)), where=rounded)
        if np.any(np.abs(scale - 1) > 1e-4):
            warn(f"{self.where}: counts that miss their group's size by rounding are scaled to match it.")
        return np.asarray(counts * scale[:, None])

    @property
    def n_observed(self) -> Array:
        """The number of people observed in each group: the survey's sample size, or else the group's size."""
        return self.sizes if self.sample_size is None else self.sample_size

    def allowed_sets(self) -> Box:
        """Return the reported shares, plus or minus two standard deviations of any noise."""
        shares, slack = self.counts / self.sizes[:, None], (2 * self.noise_sd / self.sizes)[:, None]
        lower = np.nan_to_num(shares - slack, nan=0.0)
        upper = np.nan_to_num(shares + slack, nan=1.0)
        return feasible_box(np.clip(lower, 0, 1), np.clip(upper, 0, 1))

    def terms(self, row_counts: Array, unit: Array) -> Iterator[TermBuilder]:
        """Yield the likelihood terms: multinomial for a survey, exact for small groups, and otherwise saddle-point."""
        counts, sizes, sample_size = self.counts, self.sizes, self.sample_size
        if sample_size is not None:
            shares = np.nan_to_num(counts / sizes[:, None])
            shares = np.column_stack([shares, np.maximum(1 - shares.sum(axis=1), 0)])
            sample_counts = shares * sample_size[:, None]
            # The part of the multinomial's negative log-likelihood that does not depend on the model.
            offset = (gammaln(sample_counts + 1) - xlogy(sample_counts, shares)).sum(axis=1) - gammaln(sample_size + 1)
            yield np.arange(len(self)), lambda i: Survey(self.select(i).allowed_sets(), sample_size[i], offset[i])
            return
        exact = unit & (self.noise_sd == 0) & can_enumerate(counts, sizes)
        yield (np.flatnonzero(~exact), lambda i: SaddleCounts(counts[i], self.noise_sd[i], sizes[i], self.spread > 0))
        small = np.flatnonzero(exact)
        if len(small):
            for same_shape in indices_by_key(
                np.unique(lattice_shapes(counts[small], sizes[small]), axis=0, return_inverse=True)[1]
            ):
                yield small[same_shape], lambda i: ExactCounts(counts[i], sizes[i])

    def subsampled(self, sample: Groups) -> Self:
        """Return the source restricted to a subsample of each group's rows, with the counts scaled down to match."""
        if self.sample_size is not None:
            return super().subsampled(sample)
        # Scale the counts down, and not the rows up, so that their information is in proportion to the sampled rows.
        share = sample.sizes / self.sizes
        return replace(self, groups=sample, counts=self.counts * share[:, None], noise_sd=self.noise_sd * share**0.5)

    def estimate_parameters(self, probabilities: Callable[[], Array]) -> SourceParameters:
        """Estimate the correlation between a group's members, `spread`, if the counts are clearly overdispersed.

        The counts are compared with their out-of-fold expectations by Pearson's statistic, and the correlation is
        chosen on a grid by Gaussian likelihood. The result is empty if there are too few groups or no clear
        overdispersion.
        """
        if len(self) < _MIN_FOR_DISPERSION or self.sizes.max() <= _MIN_FOR_DISPERSION:
            return {}
        eta = probabilities()
        membership = self.membership(eta.shape[1])
        expected, variance = membership @ eta.T, membership @ (eta * (1 - eta)).T + MIN_COUNT_VARIANCE
        if self.sample_size is not None:
            mean = expected / self.sizes[:, None]
            variance = (mean * (1 - mean) + 1e-3) * (self.sizes**2 / self.n_observed)[:, None]
        total_variance = variance + self.noise_sd[:, None] ** 2
        pearson = np.nanmean((self.counts - expected) ** 2 / total_variance, axis=1)
        if np.median(pearson) < _OVERDISPERSED:
            return {}
        correlations = np.geomspace(1e-7, 1, 141)
        inflation = 1 + correlations[:, None] * np.maximum(
            (self.n_observed - 1) * (variance / total_variance).mean(axis=1), 0
        )
        return {"spread": float(correlations[np.argmin((pearson / inflation + np.log(inflation)).sum(axis=1))])}

    def with_parameters(self, numbers: SourceParameters) -> Self:
        """Return the source with each group's weight divided by its design effect, `1 + spread * (people - 1)`."""
        if not (spread := numbers.get("spread")):
            return self
        return replace(self, spread=spread, weight=self.weights / (1 + spread * np.maximum(self.n_observed - 1, 0)))

    def fitted_state(self, channel: None) -> FittedSource:
        """Return the estimated correlation between members, `spread`, for the model to store."""
        return FittedSource({"spread": self.spread})

    def labels_per_statement(self) -> int:
        """Return the number of free counts in a statement, which is one less than the number of classes."""
        return len(self.classes) - 1

    def class_signatures(self) -> list[Array]:
        """Return the counts, which show the classes that the source distinguishes."""
        return [self.counts.round(9)]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        """Yield a remark on any overdispersion, and the assumption that groups differ only through their features."""
        name = short_repr(self.name)
        if self.spread:
            text = f"The groups of {name} vary more than independent people would, so each counts as"
            yield Finding("spread", f"{text} at most {1 / self.spread:,.0f} people.", self.name)
        yield self.assumption_finding(
            f"in {name}, rows with similar features behave alike in every group. Totals cannot check this."
        )

    def assess_statements(self, beliefs: Beliefs) -> Suspicion:
        """Assess each group by the class whose count is the most standard deviations from its out-of-fold mean."""
        mean = beliefs.statement_sums(self, np.exp)
        if self.sample_size is None:
            variance = beliefs.statement_sums(self, lambda logp: np.exp(logp) * (1 - np.exp(logp)))
        else:
            variance = mean * (self.sizes[:, None] - mean) / self.n_observed[:, None]
        variance = variance * (1 + self.spread * (self.n_observed - 1))[:, None] + self.noise_sd[:, None] ** 2
        squares = np.nan_to_num((self.counts - mean) ** 2 / (variance + MIN_COUNT_VARIANCE), nan=-1.0)
        worst = np.arange(len(self)), np.where(self.counts >= mean, squares + 1e-6, squares).argmax(axis=1)
        odds = PRIOR_ERROR_LOG_ODDS + squares[worst] / 2 - np.log(np.maximum((squares >= 0).sum(axis=1) - 1, 1) * 2)
        scale, number_format = (self.sizes, ".3f") if self.kind == "proportions" else (1, ".1f")
        given, expected = (
            [
                f"{self.classes[k]}: {value:{number_format}}"
                for k, value in zip(worst[1], table[worst] / scale, strict=True)
            ]
            for table in (self.counts, mean)
        )
        reasons = [f"{np.sqrt(z):.1f} standard deviations from what its rows suggest" for z in squares[worst]]
        # Where rows stand for many people, a surprising total suggests an unusual district and not an error. So the
        # log-odds only rank the groups, and stay below the prior.
        if self.groups is not None and np.any(self.groups.membership.data != 1) and self.sample_size is None:
            odds = PRIOR_ERROR_LOG_ODDS - 1 / (1 + squares[worst])
        return Suspicion(odds, given, expected, reasons)


def _restore_whole_counts(counts: Array, sizes: Array) -> Array:
    """Round counts to whole numbers where they come from rounded shares: 33% of three rows is one row.

    A group is rounded only if all its counts are nearly whole and the result is consistent with its size.
    """
    whole = np.round(counts)
    near = ~(np.abs(counts - whole) > np.minimum(0.006 * sizes, 0.25)[:, None]).any(axis=1)
    remainder = sizes - np.nansum(whole, axis=1)
    fits = np.where(np.isnan(counts).any(axis=1), remainder >= 0, remainder == 0)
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
    """Create a source of label proportions: the share of each class in each group.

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
    source, n_rows, index, entries = _read_group_table("proportions", groups, table, name, classes)
    shares = as_fractions(source.counts, source.where)
    check_shares(source, shares, shares)
    source = replace(source, counts=np.clip(shares, 0, 1) * source.sizes[:, None])
    if sample_size is not None:
        source = replace(source, sample_size=_positive_numbers(source, "sample_size", sample_size, entries))
    return build_supervision(source, n_rows, index, weight, loss, entries)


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
    """Create a source that gives the number of rows of each class in each group.

    Parameters
    ----------
    groups : A group id for each row, or `Groups`.
    table : Indexed by group id, with a column for each class. An empty cell is unreported.
    noise_sd : The standard deviation of Gaussian noise that was added to the counts.
    totals : How many were counted in each group, where the rows are only a sample of them. True takes each group's
        sum.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.counts(["n", "n", "s"], {"n": {"yes": 1, "no": 1}, "s": {"yes": 1, "no": 0}})
    Supervision(3 rows; counts: 2 groups)
    """
    source, n_rows, index, entries = _read_group_table("counts", groups, table, name, classes)
    source = replace(source, noise_sd=numbers_per_statement(source, "noise_sd", noise_sd, n_rows, entries))
    negative = (source.counts < 0).any(axis=1) & (source.noise_sd == 0)
    if negative.any():
        raise source.statement_error(
            first_true(negative), f"a count is negative. Correct it, or pass {option('noise_sd')} if noise was added."
        )
    if totals is True:
        totals = source.counts.sum(axis=1)
    if totals is not None and totals is not False and source.groups is not None:
        scale = _positive_numbers(source, "totals", totals, entries) / source.sizes
        source = replace(source, groups=Groups(source.groups.membership.multiply(scale[:, None]), source.groups.ids))
    return build_supervision(source, n_rows, index, weight, loss, entries)


def _read_group_table(
    kind: str, groups: Any, table: Any, name: str | None, classes: Classes
) -> tuple[Counts, int, Any, Any]:
    """Read a table by group, and return a `Counts` source, the number of rows, their index and the table's ids."""
    vocabulary = Vocabulary(source_description(kind, name), classes)
    all_groups, index = as_groups(groups, vocabulary.where)
    source_classes, frame = class_columns(as_group_table(table, vocabulary.where), vocabulary)
    cells = as_float_array(frame, vocabulary.where)
    is_reported = ~np.isnan(cells).all(axis=1)
    reported_groups = all_groups.select_by_id(frame.index[is_reported], vocabulary.where)
    source = Counts(
        kind=kind,
        name=name,
        classes=source_classes,
        groups=reported_groups,
        counts=cells[is_reported],
        noise_sd=np.zeros(len(reported_groups)),
    )
    return source, all_groups.n_rows, index, frame.index


def _positive_numbers(source: Counts, option: str, value: Any, entries: Any) -> Array:
    """Expand the `value` of an option to one number for each group. Raise DimlyError unless all are positive."""
    numbers = numbers_per_statement(source, option, value, None, entries)
    if not numbers.all():
        raise source.statement_error(
            first_true(numbers == 0), f"{option} is 0. Remove a group in which nobody was counted."
        )
    return numbers
