"""Estimate class shares (prevalences) with 95% intervals, overall or by group, and differences between groups."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, stats
from scipy.special import expit, logit

from dimly import limits
from dimly.arrays import TINY, Array, log_softmax, softmax
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.population.districts import Districts
from dimly.diagnosis.population.uncertainty import ShareRecalibration
from dimly.errors import DimlyError, did_you_mean, short_repr
from dimly.estimation import MIN_CHECKS, Z_95, mean
from dimly.fitting.effort import Stream
from dimly.kinds.counts import Counts
from dimly.kinds.presence import Presence
from dimly.kinds.presence_terms import log_complement
from dimly.kinds.votes import Votes
from dimly.supervision.inputs import as_column, common_index, pandas_index
from dimly.supervision.roles import Exact
from dimly.supervision.source import Source

# With fewer positive or negative pools than this, an exact interval replaces the normal approximation.
_FEW_POOLS = 8
# A shared bias concentrates on few classes, so a class may have this many times the errors that the posterior expects.
_SHARED_BIAS_FACTOR = 2.0


class Shares:
    """Class shares with 95% intervals, for each part of the population: each value of `by`, or all rows.

    The intervals come from the first of these that applies:

    1. Exact totals of districts that cut across the parts, if they are the only evidence (`Districts`).
    2. The checks, if there are enough of them.
    3. The likelihood of the weak evidence (`ShareRecalibration`).

    `share` is the mean of the model's probabilities. `adjusted` is the corrected estimate, with the interval `lower` to
    `upper`. These have shape (n_classes, n_parts). `bounds` has the limits that exact totals impose, or is None.
    """

    def __init__(self, audit: Audit, by: Any) -> None:
        audit.state.check_estimates_shares()
        self.audit, (part, self.names) = audit, group_rows_by(audit, by)
        self._counts = [source for source in audit.evidence.sources if isinstance(source, Counts)]
        what = "Groups times classes, for shares with intervals"
        limits.check(
            what, len(self.names) * (len(audit.classes) - 1), limits.SHARE_CELLS, "Use fewer groups, or predict_shares."
        )
        self.part, evidence = part, audit.evidence
        self.districts = [
            Districts(source, part, audit.people)
            for source in self._counts
            if Districts.is_applicable(source, audit.n_rows)
        ]
        self.bounds = None
        if self.districts:
            lows, highs = zip(*(districts.bounds() for districts in self.districts), strict=True)
            self.bounds = np.max(lows, axis=0), np.min(highs, axis=0)
        self.share = self.adjusted = self._mean_by_part(softmax(audit.scores))
        self.covariance = np.eye(self.share.size)
        self.lower, self.upper = np.zeros_like(self.share), np.ones_like(self.share)
        n_checked = audit.n_random_checks
        census = self.districts[0] if self.districts and self.districts[0].cover_everyone else None
        self.rests_on_totals = (
            census is not None
            and by is not None
            and len(evidence.observed) == 1
            and self._part_of_each_statement(census.source) is None
        )
        if census is not None and self.rests_on_totals:
            self.lower, self.upper = census.narrowed_bounds(audit.settings.rng(Stream.SAMPLE))
        elif n_checked >= (MIN_CHECKS if evidence.weak and not evidence.has_only_pseudo_labels else 1):
            self._estimate_from_checks()
        else:
            self._estimate_from_likelihood()
        if census is not None and self.bounds is not None:
            # The posterior agrees with every district's totals.
            self.adjusted = np.clip(self._mean_by_part(audit.posterior), *self.bounds)
        self.lower, self.upper = np.minimum(self.lower, self.adjusted), np.maximum(self.upper, self.adjusted)
        if self.bounds is not None and by is not None:
            lower_bound, upper_bound = self.bounds
            binding = upper_bound - lower_bound > 1e-9
            self.lower, self.upper = (
                np.where(binding, np.clip(side, lower_bound, upper_bound), side) for side in (self.lower, self.upper)
            )
        self._below, self._above = self.adjusted - self.lower, self.upper - self.adjusted
        # Regularisation shrinks the model's share a little, so the interval is stretched to include it if it is near.
        # If it is far off, the model is wrong, and the interval is left alone.
        is_near = (np.abs(self.share - self.adjusted) < self.upper - self.lower) & (self.bounds is None)
        is_near |= by is None and not n_checked
        self.lower = np.where(is_near, np.minimum(self.lower, self.share), self.lower)
        self.upper = np.where(is_near, np.maximum(self.upper, self.share), self.upper)

    def _mean_by_part(self, values: Array) -> Array:
        """Average `values` of shape (n_classes, n_rows) within each part, weighting each row by its people."""
        sums = np.array([np.bincount(self.part, line * self.audit.people) for line in values])
        return np.asarray(sums / np.maximum(np.bincount(self.part, self.audit.people), TINY))

    def _estimate_from_checks(self) -> None:
        """Set the estimates and intervals from the mean posterior, corrected by its errors on the checks.

        This is prediction-powered inference, so the intervals hold even if every weak source is wrong.
        """
        audit, probabilities = self.audit, self.audit.held_out_probabilities("labels")
        self.adjusted = self.adjusted.copy()
        for part in np.unique(self.part[audit.sample.rows[audit.sample.is_random_check]]):
            among = self.part[: len(probabilities)] == part
            estimates = [
                mean(audit.checks.truth == k, audit.sample, predicted, among=among, new_rows=True)
                for k, predicted in enumerate(probabilities.T)
            ]
            shares, self.lower[:, part], self.upper[:, part], _ = np.transpose(estimates)
            self.adjusted[:, part] = shares / (shares.sum() or 1)

    def _estimate_from_likelihood(self) -> None:
        """Set the estimates and intervals from the likelihood of the sources that can show class shares.

        Without such a source, the intervals stay at 0 to 1.
        """
        evidence = self.audit.evidence
        share_sources = evidence.class_share_sources
        if not share_sources:
            return
        self.offsets = ShareRecalibration(self.audit, evidence.with_sources(share_sources), self.part)
        self.adjusted = self.offsets.shares(self.offsets.scores(self.offsets.estimate))
        if self.audit.held_out.n_units:
            self._set_wald_intervals()
            if all(self._part_of_each_statement(source) is not None for source in share_sources):
                self._refine_extreme_shares()
                self._refine_for_few_pools()
        if evidence.of(Votes) and {*share_sources} <= {*evidence.of(Votes), *evidence.of(Exact)}:
            self._widen_for_shared_bias()
        self._widen_where_undetermined()

    def _widen_for_shared_bias(self) -> None:
        """Widen the intervals in case the labels' expected errors all go in one direction.

        A bias that all the voters share cannot be seen in their votes.
        """
        # Rows that have left the table come last. They have no final label, so the audit's posterior fills in.
        delivered = self.audit.held_out_probabilities("labels").T
        posterior = np.hstack([delivered, self.audit.posterior[:, delivered.shape[1] :]])
        is_label = posterior.argmax(axis=0) == np.arange(len(posterior))[:, None]
        self.lower = np.maximum(self.lower - _SHARED_BIAS_FACTOR * self._mean_by_part(is_label * (1 - posterior)), 0)
        self.upper = np.minimum(self.upper + _SHARED_BIAS_FACTOR * self._mean_by_part(~is_label * posterior), 1)

    def _set_wald_intervals(self) -> None:
        """Set Wald intervals on the logit scale, from the wider of the model-based and sandwich standard errors."""
        model_based, sandwich = self.offsets.covariances()
        quantile = stats.t.ppf(0.975, max(self.audit.held_out.n_units - len(self.offsets.estimate) + 1, 4))
        self.covariance = model_based + sandwich
        width = np.maximum(Z_95 * np.sqrt(np.diag(model_based)), quantile * np.sqrt(np.diag(sandwich))).reshape(
            self.share.shape
        )
        centre = self.adjusted.clip(1e-9, 1 - 1e-9)
        self._logit_width = width / (centre * (1 - centre))
        self.lower, self.upper = expit(logit(centre) - self._logit_width), expit(logit(centre) + self._logit_width)

    def _part_of_each_statement(self, source: Source) -> Array | None:
        """Return the part that each statement of `source` lies in, or None if some statement spans several.

        In that case the parts' shares can trade off against each other.
        """
        membership = source.membership(self.audit.n_rows)
        parts = self.part[membership.indices]
        leading = parts[membership.indptr[:-1]]
        return leading if np.array_equal(parts, np.repeat(leading, np.diff(membership.indptr))) else None

    def _solve_for_share(self, part: int, k: int, rising: Callable[[Array], float]) -> float:
        """Return the share of class `k` in `part` at which `rising(scores)` crosses zero as that class is shifted.

        `rising` must increase with the shift. If it never crosses zero, the result is 0 or 1.
        """
        ends = [rising(self.offsets.shifted(part, k, amount)) for amount in (-30, 30)]
        if ends[0] >= 0 or ends[1] <= 0:
            return float(ends[1] <= 0)
        amount = optimize.brentq(lambda a: rising(self.offsets.shifted(part, k, a)), -30, 30, xtol=1e-4)
        return float(self.offsets.shares(self.offsets.shifted(part, k, amount))[k, part])

    def _refine_extreme_shares(self) -> None:
        """Use likelihood-ratio intervals for shares near 0 or 1, where Wald intervals are uninformative."""
        objective = self.offsets.objective
        min_loss = objective(self.offsets.scores(self.offsets.estimate))[0]
        is_extreme = (np.minimum(self.adjusted, 1 - self.adjusted) < 0.05) & (self._logit_width > 3)
        for k, part in np.argwhere(is_extreme):
            rare, estimate = self.adjusted[k, part] < 0.5, self.adjusted[k, part]

            def rising(
                scores: Array, k: int = k, part: int = part, rare: bool = rare, estimate: float = estimate
            ) -> float:
                """Return an increasing function of the share that is zero where the log-likelihood has fallen by 3."""
                outward = (self.offsets.shares(scores)[k, part] > estimate) == rare
                return (objective(scores)[0] - min_loss - 3.0 if outward else -3.0) * (1 if rare else -1)

            limit = self._solve_for_share(part, k, rising)
            self.lower[k, part], self.upper[k, part] = (0, limit) if rare else (limit, 1)

    def _refine_for_few_pools(self) -> None:
        """Use an exact interval for pooled tests of two classes, where few pools are positive or few negative.

        The Clopper-Pearson interval for the share of positive pools is converted to one for the share of rows.
        """
        sources = self.audit.evidence.observed
        if len(sources) != 1 or not isinstance(source := sources[0], Presence) or len(self.audit.classes) != 2:
            return
        membership = source.membership(self.audit.n_rows)
        k = int(np.argmin(np.isnan(source.found).sum(axis=0)))
        for part in range(len(self.names)):
            pools = np.flatnonzero((self._part_of_each_statement(source) == part) & ~np.isnan(source.found[:, k]))
            n_positive = int(source.found[pools, k].sum())
            if not len(pools) or min(n_positive, len(pools) - n_positive) >= _FEW_POOLS:
                continue
            interval = stats.binomtest(n_positive, len(pools)).proportion_ci()
            for side, other, positive_rate in (
                (self.lower, self.upper, interval.low),
                (self.upper, self.lower, interval.high),
            ):

                def rising(scores: Array, pools: Array = pools, positive_rate: float = positive_rate) -> float:
                    log_absent = membership @ log_complement(log_softmax(scores)).T
                    return float(source.positive_test_probability(log_absent)[pools, k].mean() - positive_rate)

                side[k, part] = positive_rate if positive_rate in (0, 1) else self._solve_for_share(part, k, rising)
                other[1 - k, part] = 1 - side[k, part]

    def _widen_where_undetermined(self) -> None:
        """Widen the intervals of the classes whose shares the evidence cannot identify."""
        classes, evidence = self.audit.classes, self.audit.evidence
        for indistinguishable in () if self._counts else evidence.indistinguishable_classes():
            indices = [classes.index(label) for label in indistinguishable]
            self.lower[indices], self.upper[indices] = 0, np.minimum(self.upper[indices].sum(axis=0), 1)
        if any(finding.code == "no_prior" for finding in evidence.findings()):
            self.lower[:], self.upper[:] = 0, 1

    def table(self) -> Any:
        """Return a line for each group and class, with the columns that `Diagnosis.shares` describes."""
        columns = {"share": self.share, "lower": self.lower, "upper": self.upper, "adjusted": self.adjusted}
        columns |= {} if self.bounds is None else dict(zip(("bound_lower", "bound_upper"), self.bounds, strict=True))
        index = pd.MultiIndex.from_product([self.names, self.audit.classes], names=["group", "class"])
        return pd.DataFrame({name: values.T.ravel() for name, values in columns.items()}, index).reset_index()

    def difference(self, first: Any, second: Any) -> Any:
        """Return each class's share in the group `first` minus that in `second`, with a 95% interval.

        The interval combines the widths of the two groups' intervals, allowing for their correlation.
        """
        for name in (first, second):
            if name not in self.names:
                raise DimlyError(f"There is no group {short_repr(name)}. {did_you_mean(name, self.names)}")
        a, b = self.names.index(first), self.names.index(second)
        cells = np.arange(self.share.size).reshape(self.share.shape)
        deviation = np.sqrt(np.diag(self.covariance)) + 1e-300
        correlation = self.covariance[cells[:, a], cells[:, b]] / deviation[cells[:, a]] / deviation[cells[:, b]]
        below, above = self._below, self._above
        down, up = (
            np.sqrt(np.maximum(x**2 + y**2 - 2 * correlation * x * y, 0))
            for x, y in ((below[:, a], above[:, b]), (above[:, a], below[:, b]))
        )
        estimate = self.adjusted[:, a] - self.adjusted[:, b]
        lower, upper = (estimate - down).clip(-1), (estimate + up).clip(max=1)
        return pd.DataFrame({"class": self.audit.classes, "difference": estimate, "lower": lower, "upper": upper})


def resolve_column(audit: Audit, by: Any) -> Any:
    """Return `by` as a Series with a value for each row. It is the name of a column of X, or the values."""
    if isinstance(by, str):
        columns = list(getattr(audit.table, "columns", ()))
        if by not in columns:
            fix = did_you_mean(by, columns) if columns else "Give a value for each row instead."
            raise DimlyError(f"X has no column {short_repr(by)}. {fix}")
        by = audit.table[by].iloc[: audit.sample.n_rows]
    else:
        common_index(audit.index, pandas_index(by), "X and by")
    column = as_column(by, "by")
    if len(column) != audit.sample.n_rows:
        raise DimlyError(f"by has {len(column):,} values for {audit.sample.n_rows:,} rows. Give one for each row.")
    return column


def group_rows_by(audit: Audit, by: Any) -> tuple[Array, list[Any]]:
    """Return each row's group index under `by`, and the groups' names.

    Missing values form the group "(missing)". If `by` is None, all rows are in the group "all".
    """
    if by is None:
        return np.zeros(audit.n_rows, dtype=int), ["all"]
    column = resolve_column(audit, by)
    part, names = pd.factorize(column, sort=True)
    part = np.pad(part, (0, audit.n_rows - len(part)), mode="edge")
    return np.where(part < 0, len(names), part), [*names.tolist(), *(["(missing)"] if (part < 0).any() else [])]
