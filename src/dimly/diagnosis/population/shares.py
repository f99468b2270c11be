"""Class shares with 95% intervals, overall or by any column, and the difference between two groups."""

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
from dimly.diagnosis.population.uncertainty import Offsets
from dimly.errors import DimlyError, shown, suggestion
from dimly.estimation import LEAST_CHECKS, mean
from dimly.fitting.effort import Stream
from dimly.kinds.counts import Counts
from dimly.kinds.presence import Presence
from dimly.kinds.presence_terms import log_complement
from dimly.kinds.votes import Votes
from dimly.supervision.inputs import as_column, common_index, pandas_index
from dimly.supervision.roles import Exact
from dimly.supervision.source import Source

# With fewer positive or negative pools than this, their spread says too little.
_FEW_POOLS = 8
# A bias falls on few classes, so one may have this many times the errors that the confidence expects.
_BIASED = 2.0


class Shares:
    """Arrays are classes by parts of the population."""

    def __init__(self, audit: Audit, by: Any) -> None:
        audit.state.check_shares_have_meaning()
        self.audit, (part, self.names) = audit, parts_of(audit, by)
        self._counts = [source for source in audit.evidence.sources if isinstance(source, Counts)]
        what = "Groups times classes, for shares with intervals"
        limits.check(
            what, len(self.names) * (len(audit.classes) - 1), limits.SHARE_CELLS, "Use fewer groups, or predict_shares."
        )
        self.part, evidence = part, audit.evidence
        self.districts = [
            Districts(one, part, audit.people) for one in self._counts if Districts.suits(one, audit.n_rows)
        ]
        self.bounds = None
        if self.districts:
            lows, highs = zip(*(one.bounds() for one in self.districts), strict=True)
            self.bounds = np.max(lows, axis=0), np.min(highs, axis=0)
        self.share = self.adjusted = self._means(softmax(audit.scores))
        self.covariance = np.eye(self.share.size)
        self.lower, self.upper = np.zeros_like(self.share), np.ones_like(self.share)
        n_checked = audit.n_measuring
        census = self.districts[0] if self.districts and self.districts[0].cover_everyone else None
        self.rests_on_totals = (
            census is not None
            and by is not None
            and len(evidence.observed) == 1
            and self._part_of_each(census.source) is None
        )
        if census is not None and self.rests_on_totals:
            self.lower, self.upper = census.ranges(audit.settings.rng(Stream.SAMPLE))
        elif n_checked >= (LEAST_CHECKS if evidence.weak and not evidence.has_only_rules else 1):
            self._from_exact_labels()
        else:
            self._from_the_model()
        if census is not None and self.bounds is not None:
            # The posterior agrees with every district's totals.
            self.adjusted = np.clip(self._means(audit.posterior), *self.bounds)
        self.lower, self.upper = np.minimum(self.lower, self.adjusted), np.maximum(self.upper, self.adjusted)
        if self.bounds is not None and by is not None:
            least, most = self.bounds
            binding = most - least > 1e-9
            self.lower, self.upper = (
                np.where(binding, np.clip(side, least, most), side) for side in (self.lower, self.upper)
            )
        self._below, self._above = self.adjusted - self.lower, self.upper - self.adjusted
        # The model's own share is shrunk a little, and should not fall outside for that alone. Far off, it is
        # the model that is wrong, and the interval stands.
        near = (np.abs(self.share - self.adjusted) < self.upper - self.lower) & (self.bounds is None)
        near |= by is None and not n_checked
        self.lower = np.where(near, np.minimum(self.lower, self.share), self.lower)
        self.upper = np.where(near, np.maximum(self.upper, self.share), self.upper)

    def _means(self, values: Array) -> Array:
        sums = np.array([np.bincount(self.part, line * self.audit.people) for line in values])
        return np.asarray(sums / np.maximum(np.bincount(self.part, self.audit.people), TINY))

    def _from_exact_labels(self) -> None:
        """The mean posterior, corrected by its errors on the checks, so that no weak source need be right."""
        audit, beliefs = self.audit, self.audit.unchecked("labels")
        self.adjusted = self.adjusted.copy()
        for part in np.unique(self.part[audit.sample.rows[audit.sample.measures]]):
            among = self.part[: len(beliefs)] == part
            found = [
                mean(audit.checks.truth == k, audit.sample, belief, among=among, new_rows=True)
                for k, belief in enumerate(beliefs.T)
            ]
            shares, self.lower[:, part], self.upper[:, part], _ = np.transpose(found)
            self.adjusted[:, part] = shares / (shares.sum() or 1)

    def _from_the_model(self) -> None:
        evidence = self.audit.evidence
        telling = evidence.showing_shares
        if not telling:
            return
        self.offsets = Offsets(self.audit, evidence.with_sources(telling), self.part)
        self.adjusted = self.offsets.shares(self.offsets.scores(self.offsets.estimate))
        if self.audit.held_out.n_units:
            self._from_covariance()
            if all(self._part_of_each(source) is not None for source in telling):
                self._at_the_edges()
                self._exact_for_few_pools()
        if evidence.of(Votes) and {*telling} <= {*evidence.of(Votes), *evidence.of(Exact)}:
            self._widen_for_shared_bias()
        self._widen_where_undetermined()

    def _widen_for_shared_bias(self) -> None:
        """A bias that the voters share leaves no trace, so the labels' errors may all fall one way."""
        # Rows that have left the table come last, and are not delivered.
        delivered = self.audit.unchecked("labels").T
        posterior = np.hstack([delivered, self.audit.posterior[:, delivered.shape[1] :]])
        is_label = posterior.argmax(axis=0) == np.arange(len(posterior))[:, None]
        self.lower = np.maximum(self.lower - _BIASED * self._means(is_label * (1 - posterior)), 0)
        self.upper = np.minimum(self.upper + _BIASED * self._means(~is_label * posterior), 1)

    def _from_covariance(self) -> None:
        modelled, observed = self.offsets.covariances()
        quantile = stats.t.ppf(0.975, max(self.audit.held_out.n_units - len(self.offsets.estimate) + 1, 4))
        self.covariance = modelled + observed
        width = np.maximum(1.96 * np.sqrt(np.diag(modelled)), quantile * np.sqrt(np.diag(observed))).reshape(
            self.share.shape
        )
        centre = self.adjusted.clip(1e-9, 1 - 1e-9)
        self._logit_width = width / (centre * (1 - centre))
        self.lower, self.upper = expit(logit(centre) - self._logit_width), expit(logit(centre) + self._logit_width)

    def _part_of_each(self, source: Source) -> Array | None:
        """Each statement's part; None if one spans parts, whose shares can then trade off against each other."""
        membership = source.membership(self.audit.n_rows)
        parts = self.part[membership.indices]
        leading = parts[membership.indptr[:-1]]
        return leading if np.array_equal(parts, np.repeat(leading, np.diff(membership.indptr))) else None

    def _share_where(self, part: int, k: int, rising: Callable[[Array], float]) -> float:
        """The share at which a rising function of the scores crosses zero, as one class is raised in one part."""
        ends = [rising(self.offsets.shifted(part, k, amount)) for amount in (-30, 30)]
        if ends[0] >= 0 or ends[1] <= 0:
            return float(ends[1] <= 0)
        amount = optimize.brentq(lambda a: rising(self.offsets.shifted(part, k, a)), -30, 30, xtol=1e-4)
        return float(self.offsets.shares(self.offsets.shifted(part, k, amount))[k, part])

    def _at_the_edges(self) -> None:
        """Near a share of 0 or 1 curvature says nothing, so the likelihood itself is followed."""
        objective = self.offsets.objective
        lowest = objective(self.offsets.scores(self.offsets.estimate))[0]
        edge = (np.minimum(self.adjusted, 1 - self.adjusted) < 0.05) & (self._logit_width > 3)
        for k, part in np.argwhere(edge):
            rare, now = self.adjusted[k, part] < 0.5, self.adjusted[k, part]

            def rising(scores: Array, k: int = k, part: int = part, rare: bool = rare, now: float = now) -> float:
                outward = (self.offsets.shares(scores)[k, part] > now) == rare
                return (objective(scores)[0] - lowest - 3.0 if outward else -3.0) * (1 if rare else -1)

            limit = self._share_where(part, k, rising)
            self.lower[k, part], self.upper[k, part] = (0, limit) if rare else (limit, 1)

    def _exact_for_few_pools(self) -> None:
        """Clopper and Pearson's interval for the share of positive pools, carried over to that of rows."""
        sources = self.audit.evidence.observed
        if len(sources) != 1 or not isinstance(source := sources[0], Presence) or len(self.audit.classes) != 2:
            return
        membership = source.membership(self.audit.n_rows)
        k = int(np.argmin(np.isnan(source.found).sum(axis=0)))
        for part in range(len(self.names)):
            pools = np.flatnonzero((self._part_of_each(source) == part) & ~np.isnan(source.found[:, k]))
            hits = int(source.found[pools, k].sum())
            if not len(pools) or min(hits, len(pools) - hits) >= _FEW_POOLS:
                continue
            interval = stats.binomtest(hits, len(pools)).proportion_ci()
            for side, other, chance in (
                (self.lower, self.upper, interval.low),
                (self.upper, self.lower, interval.high),
            ):

                def rising(scores: Array, pools: Array = pools, chance: float = chance) -> float:
                    log_absent = membership @ log_complement(log_softmax(scores)).T
                    return float(source.chance_of_finding(log_absent)[pools, k].mean() - chance)

                side[k, part] = chance if chance in (0, 1) else self._share_where(part, k, rising)
                other[1 - k, part] = 1 - side[k, part]

    def _widen_where_undetermined(self) -> None:
        classes, evidence = self.audit.classes, self.audit.evidence
        for alike in () if self._counts else evidence.indistinguishable_classes():
            rows = [classes.index(label) for label in alike]
            self.lower[rows], self.upper[rows] = 0, np.minimum(self.upper[rows].sum(axis=0), 1)
        if any(finding.code == "no_prior" for finding in evidence.findings()):
            self.lower[:], self.upper[:] = 0, 1

    def table(self) -> Any:
        columns = {"share": self.share, "lower": self.lower, "upper": self.upper, "adjusted": self.adjusted}
        columns |= {} if self.bounds is None else dict(zip(("bound_lower", "bound_upper"), self.bounds, strict=True))
        index = pd.MultiIndex.from_product([self.names, self.audit.classes], names=["group", "class"])
        return pd.DataFrame({name: values.T.ravel() for name, values in columns.items()}, index).reset_index()

    def difference(self, one: Any, other: Any) -> Any:
        """Each class's share in `one` less that in `other`. The two intervals' own widths are combined."""
        for name in (one, other):
            if name not in self.names:
                raise DimlyError(f"There is no group {shown(name)}. {suggestion(name, self.names)}")
        a, b = self.names.index(one), self.names.index(other)
        cells = np.arange(self.share.size).reshape(self.share.shape)
        deviation = np.sqrt(np.diag(self.covariance)) + 1e-300
        correlation = self.covariance[cells[:, a], cells[:, b]] / deviation[cells[:, a]] / deviation[cells[:, b]]
        below, above = self._below, self._above
        down, up = (
            np.sqrt(np.maximum(x**2 + y**2 - 2 * correlation * x * y, 0))
            for x, y in ((below[:, a], above[:, b]), (above[:, a], below[:, b]))
        )
        gap = self.adjusted[:, a] - self.adjusted[:, b]
        lower, upper = (gap - down).clip(-1), (gap + up).clip(max=1)
        return pd.DataFrame({"class": self.audit.classes, "difference": gap, "lower": lower, "upper": upper})


def column_of_rows(audit: Audit, by: Any) -> Any:
    """Return a value for each row: those given, or those of a named column of X."""
    if isinstance(by, str):
        columns = list(getattr(audit.table, "columns", ()))
        if by not in columns:
            fix = suggestion(by, columns) if columns else "Give a value for each row instead."
            raise DimlyError(f"X has no column {shown(by)}. {fix}")
        by = audit.table[by].iloc[: audit.sample.n_rows]
    else:
        common_index(audit.index, pandas_index(by), "X and by")
    column = as_column(by, "by")
    if len(column) != audit.sample.n_rows:
        raise DimlyError(f"by has {len(column):,} values for {audit.sample.n_rows:,} rows. Give one for each row.")
    return column


def parts_of(audit: Audit, by: Any) -> tuple[Array, list[Any]]:
    """Return each row's group by number, and the groups' names."""
    if by is None:
        return np.zeros(audit.n_rows, dtype=int), ["all"]
    column = column_of_rows(audit, by)
    part, names = pd.factorize(column, sort=True)
    part = np.pad(part, (0, audit.n_rows - len(part)), mode="edge")
    return np.where(part < 0, len(names), part), [*names.tolist(), *(["(missing)"] if (part < 0).any() else [])]
