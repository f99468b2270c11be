"""A job's sources about groups, built from its files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import first
from dimly.errors import DimlyError, shown
from dimly.files import Table, Tallies, read_tallies
from dimly.jobs.dataset import Dataset, shared_columns
from dimly.jobs.job import names_in
from dimly.jobs.row_sources import columns_by_class, common, numbers_by_class, outcomes, renamed
from dimly.jobs.schema import Spec, takes
from dimly.kinds.bounds import allowed, intervals
from dimly.kinds.counts import counts, proportions
from dimly.kinds.presence import presence
from dimly.simplex.sets import AllowedSet, Box, Points
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups

NOT_COUNTED = "not counted"
_BY_GROUP = ("weight", "noise_sd", "totals", "sample_size", "sensitivity", "specificity")


def _claimed_groups(dataset: Dataset, key: list[str], several: bool = False) -> Groups:
    return dataset.groups([dataset.claim(name, "groups") for name in key], several)


def _lookup(table: Table, ids: Any, rows: Any = slice(None)) -> Callable[[str, bool], Any]:
    """Reads a column of a file with a line for each group."""

    def column(name: str, numeric: bool) -> Any:
        values = pd.Series(
            (table.numbers(name) if numeric else table.text(name))[rows], pd.Index(ids, name="group", dtype=object)
        )
        return values[values.index.notna() & ~values.index.duplicated()]

    return column


def _options(spec: Spec, keys: tuple[str, ...], lookup: Callable[[str, bool], Any]) -> Spec:
    return {key: lookup(spec[key], True) if isinstance(spec[key], str) else spec[key] for key in keys if key in spec}


def _feature_groups(dataset: Dataset, table: Table, key: list[str]) -> Groups:
    """For a report with the columns `feature` and `value`: the rows that have each value. These groups overlap."""
    memberships, ids = [], []
    for feature in pd.unique(table.text(key[0])):
        if feature in dataset.table.columns:
            groups = dataset.groups([feature])
            memberships.append(groups.membership)
            ids += [f"{feature.replace('/', '//')} / {value.replace('/', '//')}" for value in groups.ids]
    return Groups(sparse.vstack(memberships) if memberships else np.zeros((0, len(dataset.table))), ids)


def read_totals(dataset: Dataset, spec: Spec) -> Supervision:
    table = dataset.read(spec["file"], spec)
    key = [name for word in ("feature", "value") for name in table.names if name.lower() == word]
    if len(key) == 2 and "group" not in spec and key[0] not in dataset.table.names:
        groups = _feature_groups(dataset, table, key)
    else:
        key = shared_columns(dataset.table, table, spec)
        groups = _claimed_groups(dataset, key)
    reserved = [spec[option] for option in _BY_GROUP if isinstance(spec.get(option), str) and option != "totals"]
    layout = {option: spec[option] for option in ("columns", "total", "class_column", "value_column") if option in spec}
    if isinstance(spec.get("totals"), str):
        layout.setdefault("total", spec["totals"])
    found = read_tallies(table, key, reserved=reserved, **layout)
    lookup = _lookup(found.table, found.values.index, found.rows)
    keywords = common(dataset, spec, Path(spec["file"]).stem, lookup)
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
    are_shares = takes(spec, "sample_size")
    if are_shares and (dataset.people is None or found.total is None or "sample_size" in spec):
        shares = found.values
        if rest := _rest(dataset, spec, found):
            shares = shares.assign(**{rest: np.nan})
        return proportions(groups, shares, **_options(spec, ("sample_size",), lookup), **keywords)
    if are_shares:
        whole = 100 if found.values.sum(axis=1).max() > 50 else 1
        found.values = found.values.mul(found.total / whole, axis=0)
    return _counts(dataset, spec, found, groups, sizes, lookup, keywords)


def _rest(dataset: Dataset, spec: Spec, found: Tallies) -> str | None:
    """The name of the class that the file leaves out, where it gives only one."""
    single = found.values.shape[1] == 1 and "classes" not in spec and dataset.names_the_rest
    return str(spec["rest"]) if "rest" in spec else f"not {found.values.columns[0]}" if single else None


def _counts(
    dataset: Dataset,
    spec: Spec,
    found: Tallies,
    groups: Groups,
    sizes: Any,
    lookup: Callable[[str, bool], Any],
    keywords: Spec,
) -> Supervision:
    table = found.values
    options = _options(spec, ("noise_sd",), lookup)
    notes = found.table.notes
    summed, totals = table.sum(axis=1), spec.get("totals", False)
    if totals is not False:
        given = summed if found.total is None else found.total
        if totals is True and (given.isna().any() or (found.total is None and table.isna().any(axis=None))):
            raise DimlyError(
                f"{spec['file']}: a group's total is unknown, so it cannot be a sample. Add a total column."
            )
        sizes = options["totals"] = given if isinstance(totals, bool | str) else pd.Series(totals, table.index)
    rest, exact = _rest(dataset, spec, found), "noise_sd" not in spec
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
            f"{spec['file']} counts many people in each row of {dataset.table.path}. "
            "If that file is people by district and kind, pass it as --margins and not as DATA."
        )
    y = counts(groups, table, **options, **keywords)
    suppressed = found.below.notna().any(axis=1)
    if suppressed.any():
        notes.append(f"{found.below.count().sum():,} suppressed cell(s), such as <5, are upper bounds")
        slack = 2 * np.max(options.get("noise_sd", 0))
        upper = (found.below + slack).div(sizes, axis=0).clip(upper=1)[suppressed]
        keywords |= {"name": f"{keywords['name']} suppressed", "weight": sizes[suppressed]}
        y += intervals(upper * np.nan, upper, groups=groups, **keywords)
    return y


def read_intervals(dataset: Dataset, spec: Spec) -> Supervision:
    table = dataset.read(spec["file"], spec) if "file" in spec else dataset.table
    lower, upper = (numbers_by_class(dataset, table, spec.get(side, {}), "bounds") for side in ("lower", "upper"))
    lower, upper = lower.align(upper)
    if "file" not in spec and "group" not in spec:
        return intervals(lower, upper, **common(dataset, spec, None))
    if "file" not in spec:
        raise DimlyError("intervals: bounds on groups need a file with a row for each group. Add file=.")
    key = shared_columns(dataset.table, table, spec)
    groups = _claimed_groups(dataset, key)
    ids = pd.Index(table.keys(key), name="group", dtype=object)
    kept = dataset.matched(ids.fillna(""), groups.ids, table, "groups")
    keywords = common(dataset, spec, table.path.stem, _lookup(table, ids))
    return intervals(lower.set_axis(ids)[kept], upper.set_axis(ids)[kept], groups=groups, **keywords)


def read_presence(dataset: Dataset, spec: Spec) -> Supervision:
    """Results on each person's row, on each pool's row (with its `size`), or in a file of their own."""
    key, table = names_in(spec.get("group")), dataset.listed
    if "file" in spec:
        table = dataset.read(spec["file"], spec)
        key = shared_columns(dataset.table, table, spec)
    else:
        named = [*names_in(spec.get("column")), *columns_by_class(spec.get("columns", [])).values()]
        for name in (*named, *(spec[option] for option in _BY_GROUP if isinstance(spec.get(option), str))):
            dataset.claim(name, "test results" if name in named else "test options")
    if "size" in spec:
        dataset.people = dataset.table.numbers(dataset.claim(spec["size"], "people in each pool"))
        if not (dataset.people >= 1).all():
            raise dataset.table.refusal(
                first(~(dataset.people >= 1)), spec["size"], "is not a pool's size. Give 1 or more."
            )
    if key:
        groups, ids = _claimed_groups(dataset, key, several="file" in spec), table.keys(key)
    else:
        ids = table.keys(dataset.ids) if dataset.ids else np.arange(len(table)).astype(str).astype(object)
        people = np.ones(len(dataset.table)) if dataset.people is None else dataset.people
        groups = Groups(sparse.diags_array(people), pd.unique(ids))
    names: Spec = {}
    if "column" in spec:
        flags, names["positive"], names["negative"] = outcomes(table, spec["column"], spec)
        results = pd.DataFrame({spec["column"]: flags})
    else:
        results = pd.DataFrame(
            {label: outcomes(table, name, {})[0] for label, name in columns_by_class(spec["columns"]).items()}
        )
    orphan = pd.isna(ids) & results.notna().any(axis=1).to_numpy()
    if orphan.any():
        raise table.refusal(first(orphan), key[0], "names no pool, but the row has a result. Fill it in.")
    by_pool = results.groupby(ids, sort=False)
    clash = (by_pool.transform("nunique") > 1).any(axis=1).to_numpy()
    if clash.any():
        raise table.refusal(
            first(clash), (key or dataset.ids)[-1], "has two different results. Put a retest in a column of its own."
        )
    found = by_pool.first().rename_axis("group")
    if "file" in spec:
        found = found[dataset.matched(found.index, groups.ids, table, "pools")]
    lookup = _lookup(table, ids)
    options = _options(spec, ("sensitivity", "specificity"), lookup) | {"dependence": spec.get("dependence", 0)}
    keywords = common(dataset, spec, spec.get("column"), lookup)
    return presence(groups, found.iloc[:, 0] if names else found, **names, **options, **keywords)


def read_allowed(dataset: Dataset, spec: Spec) -> Supervision:
    sets: dict[str, AllowedSet] = {}
    for group, shape in spec["sets"].items():
        keys = set(shape) if isinstance(shape, dict) else set()
        if keys != {"lower", "upper"} and keys - {"hull"} != {"points"}:
            raise DimlyError(f"allowed, group {shown(group)}: give lower and upper, or points and perhaps hull.")
        sets[group] = Points(**shape) if "points" in shape else Box(**shape)
    key = names_in(spec["group"])
    lookup = _lookup(dataset.table, dataset.table.keys(key))
    keywords = common(dataset, spec, None, lambda name, numeric: lookup(dataset.claim(name, "options"), numeric))
    return allowed(_claimed_groups(dataset, key), sets, **keywords)
