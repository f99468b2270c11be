"""Sources about groups of rows."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import first
from dimly.errors import DimlyError, shown
from dimly.files import Table, read_tallies
from dimly.jobs.dataset import Dataset, shared_columns
from dimly.jobs.keys import NumberOrColumn, Toml
from dimly.jobs.sources.cells import (
    ByClass,
    Lookup,
    OutcomeSpec,
    columns_by_class,
    common,
    numbers_by_class,
    outcomes,
    renamed,
)
from dimly.jobs.spec import FileSpec, GroupSpec, TallySpec
from dimly.kinds.bounds import allowed, intervals
from dimly.kinds.counts import counts, proportions
from dimly.kinds.presence import presence
from dimly.simplex.sets import AllowedSet, Box, Points
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups

NOT_COUNTED = "not counted"


def _claimed_groups(dataset: Dataset, key: list[str], several: bool = False) -> Groups:
    return dataset.groups([dataset.claim(name, "groups") for name in key], several)


def _lookup(table: Table, ids: Any, rows: Any = slice(None)) -> Lookup:
    """Reads a column of a file with a line for each group."""

    def column(name: str, numeric: bool) -> Any:
        values = pd.Series(
            (table.numbers(name) if numeric else table.text(name))[rows], pd.Index(ids, name="group", dtype=object)
        )
        return values[values.index.notna() & ~values.index.duplicated()]

    return column


def _by_group(value: Any, lookup: Lookup) -> Any:
    """A key is a number, or names a column that has one for each group."""
    return lookup(value, True) if isinstance(value, str) else value


def _feature_groups(dataset: Dataset, table: Table, key: list[str]) -> Groups:
    """For a report with the columns `feature` and `value`: the rows that have each value. These groups overlap."""
    memberships, ids = [], []
    for feature in pd.unique(table.text(key[0])):
        if feature in dataset.table.columns:
            groups = dataset.groups([feature])
            memberships.append(groups.membership)
            ids += [f"{feature.replace('/', '//')} / {value.replace('/', '//')}" for value in groups.ids]
    return Groups(sparse.vstack(memberships) if memberships else np.zeros((0, len(dataset.table))), ids)


class _Totals:
    """A file of totals, joined to the groups. `reserved` may name columns of it that are no class."""

    def __init__(self, dataset: Dataset, spec: TallySpec, total: str | None, *reserved: Any) -> None:
        table = dataset.file_of(spec)
        key = [name for word in ("feature", "value") for name in table.names if name.lower() == word]
        if len(key) == 2 and not spec.group and key[0] not in dataset.table.names:
            groups = _feature_groups(dataset, table, key)
        else:
            key = shared_columns(dataset.table, table, spec)
            groups = _claimed_groups(dataset, key)
        layout = spec.model_dump(include={"columns", "class_column", "value_column"}, exclude_none=True)
        others = [name for name in (spec.weight, *reserved) if isinstance(name, str)]
        found = read_tallies(table, key, reserved=others, total=total, **layout)
        self.lookup = _lookup(found.table, found.values.index, found.rows)
        self.keywords = common(dataset, spec, table.path.stem, self.lookup)
        kept = dataset.matched(found.values.index, groups.ids, table, "groups")
        sizes = pd.Series(groups.sizes, groups.ids).reindex(found.values.index)
        nobody = ((sizes == 0) & (found.values.fillna(0) == 0).all(axis=1)).to_numpy()
        if nobody.any():
            table.notes.append(
                f"left out as empty: {nobody.sum():,} group(s), the first {shown(sizes.index[first(nobody)])}"
            )
        found.values.columns = found.below.columns = renamed(dataset, found.values.columns)
        kept = kept & ~nobody
        found.values, found.below, sizes = found.values[kept], found.below[kept], sizes[kept]
        found.total = None if found.total is None else found.total[kept]
        self.dataset, self.found, self.groups, self.sizes = dataset, found, groups, sizes
        # The name of the class that the file leaves out, where it gives only one.
        is_single = found.values.shape[1] == 1 and spec.classes is None and dataset.names_the_rest
        self.rest = spec.rest or (f"not {found.values.columns[0]}" if is_single else None)

    def as_counts(self, noise_sd: Any = None, totals: Any = False) -> Supervision:
        dataset, found, groups, sizes, keywords = self.dataset, self.found, self.groups, self.sizes, self.keywords
        table, notes, options = found.values, found.table.notes, {"noise_sd": _by_group(noise_sd or 0, self.lookup)}
        summed = table.sum(axis=1)
        if totals is not False:
            given = summed if found.total is None else found.total
            if totals is True and (given.isna().any() or (found.total is None and table.isna().any(axis=None))):
                raise DimlyError(
                    f"{found.table.path}: a group's total is unknown, so it cannot be a sample. Add a total column."
                )
            sizes = options["totals"] = given if isinstance(totals, bool | str) else pd.Series(totals, table.index)
        rest, exact = self.rest, noise_sd is None
        short = bool((summed < 0.98 * sizes - 0.5 * table.shape[1]).any()) and exact
        if rest is None and short and dataset.people is not None:
            rest = NOT_COUNTED
        elif (
            rest is None
            and short
            and found.total is not None
            and (table.notna().all(axis=1) & (summed < found.total - 0.5)).any()
        ):
            rest = "other"
        if rest is not None:
            notes.append(f"those in no reported class are the class {shown(rest)}")
            # In long election returns a candidate with no row has no votes. Elsewhere, absent is not zero.
            if dataset.people is not None and found.absent is not None:
                table = table.mask(found.absent.loc[table.index].to_numpy(), 0)
            table = table.assign(**{rest: np.nan})
        if dataset.people is None and totals is False and exact and (sizes == 1).all() and (summed > 1.5).any():
            raise DimlyError(
                f"{found.table.path} counts many people in each row of {dataset.table.path}. "
                "If that file is people by district and kind, pass it as --margins and not as DATA."
            )
        y = counts(groups, table, **options, **keywords)
        suppressed = found.below.notna().any(axis=1)
        if suppressed.any():
            notes.append(f"{found.below.count().sum():,} suppressed cell(s), such as <5, are upper bounds")
            slack = 2 * np.max(options["noise_sd"])
            upper = (found.below + slack).div(sizes, axis=0).clip(upper=1)[suppressed]
            keywords |= {"name": f"{keywords['name']} suppressed", "weight": sizes[suppressed]}
            y += intervals(upper * np.nan, upper, groups=groups, **keywords)
        return y


class CountsSpec(TallySpec):
    kind: str = "counts"
    noise_sd: NumberOrColumn | None = None
    totals: bool | NumberOrColumn = False

    def build(self, dataset: Dataset) -> Supervision:
        total = self.total or (self.totals if isinstance(self.totals, str) else None)
        return _Totals(dataset, self, total, self.noise_sd).as_counts(self.noise_sd, self.totals)


class ProportionsSpec(TallySpec):
    kind: str = "proportions"
    sample_size: NumberOrColumn | None = None

    def build(self, dataset: Dataset) -> Supervision:
        totals = _Totals(dataset, self, self.total, self.sample_size)
        found = totals.found
        if dataset.people is None or found.total is None or self.sample_size is not None:
            shares = found.values.assign(**{totals.rest: np.nan}) if totals.rest else found.values
            asked = _by_group(self.sample_size, totals.lookup)
            return proportions(totals.groups, shares, sample_size=asked, **totals.keywords)
        whole = 100 if found.values.sum(axis=1).max() > 50 else 1
        found.values = found.values.mul(found.total / whole, axis=0)
        return totals.as_counts()


class IntervalsSpec(FileSpec, GroupSpec):
    kind: str = "intervals"
    lower: Toml = {}
    upper: Toml = {}

    needs = ("lower upper",)

    def build(self, dataset: Dataset) -> Supervision:
        table = dataset.file_of(self) if self.file is not None else dataset.table
        lower, upper = (numbers_by_class(dataset, table, side, "bounds") for side in (self.lower, self.upper))
        lower, upper = lower.align(upper)
        if self.file is None and not self.group:
            return intervals(lower, upper, **common(dataset, self, None))
        if self.file is None:
            raise DimlyError("intervals: bounds on groups need a file with a row for each group. Add file=.")
        key = shared_columns(dataset.table, table, self)
        groups = _claimed_groups(dataset, key)
        ids = pd.Index(table.keys(key), name="group", dtype=object)
        kept = dataset.matched(ids.fillna(""), groups.ids, table, "groups")
        keywords = common(dataset, self, table.path.stem, _lookup(table, ids))
        return intervals(lower.set_axis(ids)[kept], upper.set_axis(ids)[kept], groups=groups, **keywords)


class PresenceSpec(FileSpec, GroupSpec, OutcomeSpec):
    kind: str = "presence"
    columns: ByClass = []
    size: str | None = None
    sensitivity: NumberOrColumn = 1
    specificity: NumberOrColumn = 1
    dependence: NumberOrColumn = 0

    needs, allows_repeated_ids = ("column columns",), True

    def build(self, dataset: Dataset) -> Supervision:
        """Results on each person's row, on each pool's row (with its `size`), or in a file of their own."""
        key, table = self.group, dataset.listed
        if self.file is not None:
            table = dataset.file_of(self)
            key = shared_columns(dataset.table, table, self)
        else:
            named = [*filter(None, [self.column]), *columns_by_class(self.columns).values()]
            for name in (
                *named,
                *(one for one in (self.weight, self.sensitivity, self.specificity) if isinstance(one, str)),
            ):
                dataset.claim(name, "test results" if name in named else "test options")
        if self.size is not None:
            dataset.people = dataset.table.numbers(dataset.claim(self.size, "people in each pool"))
            if not (dataset.people >= 1).all():
                raise dataset.table.refusal(
                    first(~(dataset.people >= 1)), self.size, "is not a pool's size. Give 1 or more."
                )
        if key:
            groups, ids = _claimed_groups(dataset, key, several=self.file is not None), table.keys(key)
        else:
            ids = table.keys(dataset.ids) if dataset.ids else np.arange(len(table)).astype(str).astype(object)
            people = np.ones(len(dataset.table)) if dataset.people is None else dataset.people
            groups = Groups(sparse.diags_array(people), pd.unique(ids))
        names: Toml = {}
        if self.column:
            flags, names["positive"], names["negative"] = self.outcomes(table)
            results = pd.DataFrame({self.column: flags})
        else:
            results = pd.DataFrame(
                {label: outcomes(table, name)[0] for label, name in columns_by_class(self.columns).items()}
            )
        orphan = pd.isna(ids) & results.notna().any(axis=1).to_numpy()
        if orphan.any():
            raise table.refusal(first(orphan), key[0], "names no pool, but the row has a result. Fill it in.")
        by_pool = results.groupby(ids, sort=False)
        clash = (by_pool.transform("nunique") > 1).any(axis=1).to_numpy()
        if clash.any():
            raise table.refusal(
                first(clash),
                (key or dataset.ids)[-1],
                "has two different results. Put a retest in a column of its own.",
            )
        found = by_pool.first().rename_axis("group")
        if self.file is not None:
            found = found[dataset.matched(found.index, groups.ids, table, "pools")]
        lookup = _lookup(table, ids)
        options = {
            "sensitivity": _by_group(self.sensitivity, lookup),
            "specificity": _by_group(self.specificity, lookup),
            "dependence": self.dependence,
        }
        keywords = common(dataset, self, self.column or None, lookup)
        return presence(groups, found.iloc[:, 0] if names else found, **names, **options, **keywords)


class AllowedSpec(GroupSpec):
    kind: str = "allowed"
    sets: Toml = {}

    needs = ("group", "sets", "classes")

    def build(self, dataset: Dataset) -> Supervision:
        sets: dict[str, AllowedSet] = {}
        for group, shape in self.sets.items():
            keys = set(shape) if isinstance(shape, dict) else set()
            if keys != {"lower", "upper"} and keys - {"hull"} != {"points"}:
                raise DimlyError(f"allowed, group {shown(group)}: give lower and upper, or points and perhaps hull.")
            sets[group] = Points(**shape) if "points" in shape else Box(**shape)
        key = self.group
        lookup = _lookup(dataset.table, dataset.table.keys(key))
        keywords = common(dataset, self, None, lambda name, numeric: lookup(dataset.claim(name, "options"), numeric))
        return allowed(_claimed_groups(dataset, key), sets, **keywords)


SPECS = (CountsSpec, ProportionsSpec, IntervalsSpec, PresenceSpec, AllowedSpec)
