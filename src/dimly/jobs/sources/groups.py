"""Build a job's sources about groups of rows: counts, proportions, intervals, pooled tests and allowed sets."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import first_true
from dimly.errors import DimlyError, short_repr
from dimly.files import Table, read_tallies
from dimly.jobs.dataset import Dataset, join_columns
from dimly.jobs.keys import NumberOrColumn, Toml
from dimly.jobs.sources.cells import (
    ByClass,
    Lookup,
    OutcomeSpec,
    apply_renames,
    columns_by_class,
    common_arguments,
    numbers_by_class,
    parse_outcomes,
)
from dimly.jobs.spec import FileSpec, GroupSpec, TallySpec
from dimly.kinds.bounds import allowed, intervals
from dimly.kinds.counts import counts, proportions
from dimly.kinds.presence import presence
from dimly.simplex.sets import AllowedSet, Box, Points
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups

# The class of the people in the margins who appear in no reported count, such as non-voters.
NOT_COUNTED = "not counted"


def _claim_groups(dataset: Dataset, key: list[str], several: bool = False) -> Groups:
    """Exclude the `key` columns from the features, and return the groups that they define."""
    return dataset.groups([dataset.claim(name, "groups") for name in key], several)


def _group_lookup(table: Table, ids: Any, rows: Any = slice(None)) -> Lookup:
    """Return a function that reads a column of `table` as a series indexed by group id.

    `ids` has the group of each of the lines that `rows` selects. The first line of each group is used.
    """

    def column(name: str, numeric: bool) -> Any:
        """Return a column of the groups' file, indexed by group id."""
        values = pd.Series(
            (table.numbers(name) if numeric else table.text(name))[rows], pd.Index(ids, name="group", dtype=object)
        )
        return values[values.index.notna() & ~values.index.duplicated()]

    return column


def _by_group(value: Any, lookup: Lookup) -> Any:
    """Return a key's value if it is a number, or the values by group if it names a column."""
    return lookup(value, True) if isinstance(value, str) else value


def _feature_groups(dataset: Dataset, table: Table, key: list[str]) -> Groups:
    """Return one group for each value of each feature that a report lists. These groups overlap.

    `key` names the report's columns `feature` and `value`.
    """
    memberships, ids = [], []
    for feature in pd.unique(table.text(key[0])):
        if feature in dataset.table.columns:
            groups = dataset.groups([feature])
            memberships.append(groups.membership)
            ids += [f"{feature.replace('/', '//')} / {value.replace('/', '//')}" for value in groups.ids]
    return Groups(sparse.vstack(memberships) if memberships else np.zeros((0, len(dataset.table))), ids)


class _Totals:
    """A file of class totals by group, joined to the dataset's groups.

    `total` names the column of group sizes, if any. `reserved` may name other columns that are not classes.
    """

    def __init__(self, dataset: Dataset, spec: TallySpec, total: str | None, *reserved: Any) -> None:
        table = dataset.read_source_file(spec)
        key = [name for word in ("feature", "value") for name in table.names if name.lower() == word]
        if len(key) == 2 and not spec.group and key[0] not in dataset.table.names:
            groups = _feature_groups(dataset, table, key)
        else:
            key = join_columns(dataset.table, table, spec)
            groups = _claim_groups(dataset, key)
        layout = spec.model_dump(include={"columns", "class_column", "value_column"}, exclude_none=True)
        not_classes = [name for name in (spec.weight, *reserved) if isinstance(name, str)]
        tallies = read_tallies(table, key, reserved=not_classes, total=total, **layout)
        self.lookup = _group_lookup(tallies.table, tallies.values.index, tallies.rows)
        self.keywords = common_arguments(dataset, spec, table.path.stem, self.lookup)
        is_kept = dataset.match_ids(tallies.values.index, groups.ids, table, "groups")
        sizes = pd.Series(groups.sizes, groups.ids).reindex(tallies.values.index)
        is_empty = ((sizes == 0) & (tallies.values.fillna(0) == 0).all(axis=1)).to_numpy()
        if is_empty.any():
            table.notes.append(
                f"left out as empty: {is_empty.sum():,} group(s), the first "
                f"{short_repr(sizes.index[first_true(is_empty)])}"
            )
        tallies.values.columns = tallies.below.columns = apply_renames(dataset, tallies.values.columns)
        is_kept = is_kept & ~is_empty
        tallies.values, tallies.below, sizes = tallies.values[is_kept], tallies.below[is_kept], sizes[is_kept]
        tallies.total = None if tallies.total is None else tallies.total[is_kept]
        self.dataset, self.tallies, self.groups, self.sizes = dataset, tallies, groups, sizes
        # The name of the class that the file leaves out, where it gives only one.
        is_single = tallies.values.shape[1] == 1 and spec.classes is None and dataset.adds_rest_class
        self.rest = spec.rest or (f"not {tallies.values.columns[0]}" if is_single else None)

    def as_counts(self, noise_sd: Any = None, totals: Any = False) -> Supervision:
        """Return the totals as a source of counts, plus upper bounds for suppressed cells such as "<5".

        `noise_sd` is the standard deviation of any noise in the counts. Unless `totals` is False, the table's rows are
        only a sample of those that were counted. The number counted in each group is then `totals` if that is a number,
        and otherwise the file's total or the sum of the counts.
        """
        dataset, tallies, groups, sizes, keywords = self.dataset, self.tallies, self.groups, self.sizes, self.keywords
        table, notes, options = tallies.values, tallies.table.notes, {"noise_sd": _by_group(noise_sd or 0, self.lookup)}
        summed = table.sum(axis=1)
        if totals is not False:
            stated_totals = summed if tallies.total is None else tallies.total
            if totals is True and (
                stated_totals.isna().any() or (tallies.total is None and table.isna().any(axis=None))
            ):
                raise DimlyError(
                    f"{tallies.table.path}: a group's total is unknown, so it cannot be a sample. Add a total column."
                )
            sizes = options["totals"] = (
                stated_totals if isinstance(totals, bool | str) else pd.Series(totals, table.index)
            )
        # If exact counts fall clearly short of a group's size, the remainder may form a class of its own.
        rest, is_exact = self.rest, noise_sd is None
        falls_short = bool((summed < 0.98 * sizes - 0.5 * table.shape[1]).any()) and is_exact
        if rest is None and falls_short and dataset.people is not None:
            rest = NOT_COUNTED
        elif (
            rest is None
            and falls_short
            and tallies.total is not None
            and (table.notna().all(axis=1) & (summed < tallies.total - 0.5)).any()
        ):
            rest = "other"
        if rest is not None:
            notes.append(f"the remainder, in no reported class, forms the class {short_repr(rest)}")
            # In long-format election returns, a candidate with no row has no votes. Elsewhere, absent is not zero.
            if dataset.people is not None and tallies.absent is not None:
                table = table.mask(tallies.absent.loc[table.index].to_numpy(), 0)
            table = table.assign(**{rest: np.nan})
        if dataset.people is None and totals is False and is_exact and (sizes == 1).all() and (summed > 1.5).any():
            raise DimlyError(
                f"{tallies.table.path} counts many people in each row of {dataset.table.path}. "
                "If that file is people by district and kind, pass it as --margins and not as DATA."
            )
        y = counts(groups, table, **options, **keywords)
        suppressed = tallies.below.notna().any(axis=1)
        if suppressed.any():
            notes.append(f"{tallies.below.count().sum():,} suppressed cell(s), such as <5, are upper bounds")
            slack = 2 * np.max(options["noise_sd"])
            upper = (tallies.below + slack).div(sizes, axis=0).clip(upper=1)[suppressed]
            keywords |= {"name": f"{keywords['name']} suppressed", "weight": sizes[suppressed]}
            y += intervals(upper * np.nan, upper, groups=groups, **keywords)
        return y


class CountsSpec(TallySpec):
    """A file with the number of rows of each class in each group."""

    kind: str = "counts"
    noise_sd: NumberOrColumn | None = None
    totals: bool | NumberOrColumn = False

    def build(self, dataset: Dataset) -> Supervision:
        """Read the file, join it to the groups, and return a source of counts."""
        total = self.total or (self.totals if isinstance(self.totals, str) else None)
        return _Totals(dataset, self, total, self.noise_sd).as_counts(self.noise_sd, self.totals)


class ProportionsSpec(TallySpec):
    """A file with the share of each class in each group."""

    kind: str = "proportions"
    sample_size: NumberOrColumn | None = None

    def build(self, dataset: Dataset) -> Supervision:
        """Return the shares as proportions, or as counts if rows stand for many people and the file has totals."""
        totals = _Totals(dataset, self, self.total, self.sample_size)
        tallies = totals.tallies
        if dataset.people is None or tallies.total is None or self.sample_size is not None:
            shares = tallies.values.assign(**{totals.rest: np.nan}) if totals.rest else tallies.values
            sample_size = _by_group(self.sample_size, totals.lookup)
            return proportions(totals.groups, shares, sample_size=sample_size, **totals.keywords)
        # The shares may be percentages.
        scale = 100 if tallies.values.sum(axis=1).max() > 50 else 1
        tallies.values = tallies.values.mul(tallies.total / scale, axis=0)
        return totals.as_counts()


class IntervalsSpec(FileSpec, GroupSpec):
    """Lower and upper bounds on each class's share: for single rows from DATA, or for groups from a file."""

    kind: str = "intervals"
    lower: Toml = {}
    upper: Toml = {}

    required_keys = ("lower upper",)

    def build(self, dataset: Dataset) -> Supervision:
        """Return bounds on groups if the source has a file, and otherwise bounds on single rows."""
        table = dataset.read_source_file(self) if self.file is not None else dataset.table
        lower, upper = (numbers_by_class(dataset, table, side, "bounds") for side in (self.lower, self.upper))
        lower, upper = lower.align(upper)
        if self.file is None and not self.group:
            return intervals(lower, upper, **common_arguments(dataset, self, None))
        if self.file is None:
            raise DimlyError("intervals: bounds on groups need a file with a row for each group. Add file=.")
        key = join_columns(dataset.table, table, self)
        groups = _claim_groups(dataset, key)
        ids = pd.Index(table.keys(key), name="group", dtype=object)
        kept = dataset.match_ids(ids.fillna(""), groups.ids, table, "groups")
        keywords = common_arguments(dataset, self, table.path.stem, _group_lookup(table, ids))
        return intervals(lower.set_axis(ids)[kept], upper.set_axis(ids)[kept], groups=groups, **keywords)


class PresenceSpec(FileSpec, GroupSpec, OutcomeSpec):
    """Pooled test results, which say whether each group has at least one member of a class."""

    kind: str = "presence"
    columns: ByClass = []
    size: str | None = None
    sensitivity: NumberOrColumn = 1
    specificity: NumberOrColumn = 1
    dependence: NumberOrColumn = 0

    required_keys, allows_repeated_ids = ("column columns",), True

    def build(self, dataset: Dataset) -> Supervision:
        """Return one test result for each pool.

        The results may be on each person's row, on one row for each pool (with its `size`), or in a separate file.
        """
        key, table = self.group, dataset.with_repeats
        if self.file is not None:
            table = dataset.read_source_file(self)
            key = join_columns(dataset.table, table, self)
        else:
            result_columns = [*filter(None, [self.column]), *columns_by_class(self.columns).values()]
            for name in (
                *result_columns,
                *(option for option in (self.weight, self.sensitivity, self.specificity) if isinstance(option, str)),
            ):
                dataset.claim(name, "test results" if name in result_columns else "test options")
        if self.size is not None:
            dataset.people = dataset.table.numbers(dataset.claim(self.size, "people in each pool"))
            if not (dataset.people >= 1).all():
                raise dataset.table.cell_error(
                    first_true(~(dataset.people >= 1)), self.size, "is not a pool's size. Give 1 or more."
                )
        # Form the pools. Without a group column, each row is a pool.
        if key:
            groups, ids = _claim_groups(dataset, key, several=self.file is not None), table.keys(key)
        else:
            ids = table.keys(dataset.ids) if dataset.ids else np.arange(len(table)).astype(str).astype(object)
            people = np.ones(len(dataset.table)) if dataset.people is None else dataset.people
            groups = Groups(sparse.diags_array(people), pd.unique(ids))
        # Read the results, and reduce them to one for each pool.
        outcome_names: Toml = {}
        if self.column:
            flags, outcome_names["positive"], outcome_names["negative"] = self.outcomes(table)
            results = pd.DataFrame({self.column: flags})
        else:
            results = pd.DataFrame(
                {label: parse_outcomes(table, name)[0] for label, name in columns_by_class(self.columns).items()}
            )
        has_no_pool = pd.isna(ids) & results.notna().any(axis=1).to_numpy()
        if has_no_pool.any():
            raise table.cell_error(
                first_true(has_no_pool), key[0], "names no pool, but the row has a result. Fill it in."
            )
        by_pool = results.groupby(ids, sort=False)
        is_conflicting = (by_pool.transform("nunique") > 1).any(axis=1).to_numpy()
        if is_conflicting.any():
            raise table.cell_error(
                first_true(is_conflicting),
                (key or dataset.ids)[-1],
                "has two different results. Put a retest in a column of its own.",
            )
        pool_results = by_pool.first().rename_axis("group")
        if self.file is not None:
            pool_results = pool_results[dataset.match_ids(pool_results.index, groups.ids, table, "pools")]
        lookup = _group_lookup(table, ids)
        options = {
            "sensitivity": _by_group(self.sensitivity, lookup),
            "specificity": _by_group(self.specificity, lookup),
            "dependence": self.dependence,
        }
        keywords = common_arguments(dataset, self, self.column or None, lookup)
        return presence(
            groups, pool_results.iloc[:, 0] if outcome_names else pool_results, **outcome_names, **options, **keywords
        )


class AllowedSpec(GroupSpec):
    """For each group, the set of class shares that it may have: a box, a list of points, or their convex hull."""

    kind: str = "allowed"
    sets: Toml = {}

    required_keys = ("group", "sets", "classes")

    def build(self, dataset: Dataset) -> Supervision:
        """Parse each group's entry in `sets`, and return a source of allowed sets."""
        sets: dict[str, AllowedSet] = {}
        for group, shape in self.sets.items():
            keys = set(shape) if isinstance(shape, dict) else set()
            if keys != {"lower", "upper"} and keys - {"hull"} != {"points"}:
                raise DimlyError(
                    f"allowed, group {short_repr(group)}: give lower and upper, or points and optionally hull."
                )
            sets[group] = Points(**shape) if "points" in shape else Box(**shape)
        key = self.group
        lookup = _group_lookup(dataset.table, dataset.table.keys(key))
        keywords = common_arguments(
            dataset, self, None, lambda name, numeric: lookup(dataset.claim(name, "options"), numeric)
        )
        return allowed(_claim_groups(dataset, key), sets, **keywords)


SPECS = (CountsSpec, ProportionsSpec, IntervalsSpec, PresenceSpec, AllowedSpec)
