"""Sources about single rows, pairs of them, or everyone."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from dimly.arrays import Array, first
from dimly.errors import DimlyError, listed
from dimly.jobs.dataset import Dataset
from dimly.jobs.keys import Toml, Value
from dimly.jobs.sources.cells import (
    YES_AND_NO,
    ByClass,
    OutcomeSpec,
    cells_of,
    columns_by_class,
    common,
    in_text,
    numbers_by_class,
    outcomes,
    renamed,
    without_marker,
)
from dimly.jobs.spec import FileSpec, SourceSpec
from dimly.kinds.bounds import balance, soft
from dimly.kinds.class_sets import candidates, coarse, excluded
from dimly.kinds.labels import labels, unlabelled
from dimly.kinds.pairs import pairs
from dimly.kinds.positives import positives
from dimly.supervision.core import Supervision
from dimly.supervision.roles import Exact
from dimly.supervision.target import SeveralLabels


class LabelsSpec(SourceSpec):
    kind: str = "labels"
    column: str = ""
    noise: float | str | ByClass | None = None
    representative: bool = True
    chance: str | None = None
    missing: Value | None = None

    needs = ("column",)

    def build(self, dataset: Dataset) -> Supervision:
        values = cells_of(dataset, self.column, "noisy labels" if self.noise else "exact labels")
        is_set = pd.Series(values, dtype=object).str.contains("|", regex=False, na=False).to_numpy(dtype=bool)
        shared = common(dataset, self, self.column)
        if dataset.job.model.multi_label and (declared := shared["classes"]):
            shared["classes"] = declared + [one for one in set(values[is_set]) if set(one.split("|")) <= set(declared)]
        elif is_set.any() and self.classes is None and not dataset.job.model.multi_label:
            fix = "Pass --multi-label if the row has them all, or read the column with --candidates if it has one."
            raise dataset.table.refusal(first(is_set), self.column, f"names several classes. {fix}")
        if self.chance is not None:
            shared["chance"] = _chances(dataset, self.chance, pd.notna(values))
        y = labels(
            values, noise=self.noise, missing=in_text(self.missing), representative=self.representative, **shared
        )
        return replace(
            y, sources=tuple(replace(one, batch=dataset.batch) if isinstance(one, Exact) else one for one in y.sources)
        )


def _chances(dataset: Dataset, column: str, is_checked: Array) -> Array:
    """A batch that came with neither labels nor chances had no chance."""
    chances, batch = dataset.table.numbers(dataset.claim(column, "chances")), dataset.batch
    if batch is None:
        return chances
    is_blank = np.bincount(batch, is_checked | ~np.isnan(chances))[batch] == 0
    return np.where(is_blank, 0, chances)


class CandidatesSpec(SourceSpec):
    kind: str = "candidates"
    column: str | None = None
    columns: ByClass = []
    missing: Value | None = None

    needs = ("column columns",)
    constructor: ClassVar[Any] = staticmethod(candidates)

    def build(self, dataset: Dataset) -> Supervision:
        if self.column is not None:
            sets = without_marker(cells_of(dataset, self.column, self.kind), self.missing)
        else:
            columns = {label: dataset.claim(name, self.kind) for label, name in columns_by_class(self.columns).items()}
            sets = pd.DataFrame({label: outcomes(dataset.table, name)[0] == 1 for label, name in columns.items()})
        y: Supervision = self.constructor(sets, **common(dataset, self, self.column))
        return y


class ExcludedSpec(CandidatesSpec):
    kind: str = "excluded"

    constructor: ClassVar[Any] = staticmethod(excluded)


class CoarseSpec(SourceSpec):
    kind: str = "coarse"
    column: str = ""
    parents: Toml = {}

    needs = ("column", "parents")

    def build(self, dataset: Dataset) -> Supervision:
        values = cells_of(dataset, self.column, "coarse labels")
        return coarse(values, in_text(self.parents), **common(dataset, self, self.column))


class PositivesSpec(OutcomeSpec):
    kind: str = "positives"
    prior: float | None = None

    needs = ("column",)

    def build(self, dataset: Dataset) -> Supervision:
        dataset.claim(self.column, "flags on some positives")
        flags, yes, no = self.outcomes(dataset.table)
        if isinstance(target := dataset.job.target, SeveralLabels):
            # A column of yes and no is named after its label.
            yes, no = self.column if yes.lower() in dict(YES_AND_NO) else yes, target.none
        return positives(flags, positive=yes, negative=no, prior=self.prior, **common(dataset, self, self.column))


class SoftSpec(SourceSpec):
    kind: str = "soft"
    columns: ByClass = []

    needs = ("columns",)

    def build(self, dataset: Dataset) -> Supervision:
        table = numbers_by_class(dataset, dataset.table, self.columns, "soft labels")
        return soft(table, **common(dataset, self, None))


class UnlabelledSpec(SourceSpec):
    kind: str = "unlabelled"
    column: str | None = None

    def build(self, dataset: Dataset) -> Supervision:
        if self.column is None:
            return unlabelled(np.ones(len(dataset.table), dtype=bool), **common(dataset, self, None))
        flags = outcomes(dataset.table, dataset.claim(self.column, "marks unlabelled rows"))[0]
        return unlabelled(flags, **common(dataset, self, self.column))


class PairsSpec(FileSpec):
    kind: str = "pairs"
    error: float = 0

    needs = ("file",)

    def build(self, dataset: Dataset) -> Supervision:
        """A file with the header `id_a,id_b,same`. Where DATA has no ids, they are positions from 0."""
        table = dataset.file_of(self).spelt_as(("id_a", "id_b", "same"))
        if not {"id_a", "id_b", "same"} <= set(table.names):
            raise DimlyError(f"{table.path} has the columns {listed(table.names)}. Give it the header id_a,id_b,same.")
        ids = pd.Index(
            dataset.table.keys(dataset.ids) if dataset.ids else np.arange(len(dataset.table)).astype(str), dtype=object
        )
        same = outcomes(table, "same")[0]
        ends = [table.keys([name]) for name in ("id_a", "id_b")]
        for name, gaps in zip(("id_a", "id_b", "same"), map(pd.isna, (*ends, same)), strict=True):
            if gaps.any():
                raise table.refusal(first(gaps), name, "is empty. Fill it in, or remove the line.")
        dataset.matched(pd.unique(np.concatenate(ends)), ids, table, "ids")
        rows = np.column_stack([ids.get_indexer(end) for end in ends])
        together, apart = (rows[(rows >= 0).all(axis=1) & (same == flag)] for flag in (1, 0))
        return pairs(together, apart, n_rows=len(ids), error=self.error, row_names=ids, **common(dataset, self, None))


class BalanceSpec(SourceSpec):
    kind: str = "balance"
    shares: Toml = {}

    needs, allows_repeated_ids = ("shares",), True

    @property
    def named_classes(self) -> list[Any]:
        return [*super().named_classes, *self.shares]

    def build(self, dataset: Dataset) -> Supervision:
        """Merged classes add up their shares. A class that was added may take from any, so they become upper bounds."""
        shares: Toml = {}
        for name, share in zip(renamed(dataset, list(self.shares)), self.shares.values(), strict=True):
            shares[name] = np.broadcast_to(share, 2) + np.broadcast_to(shares[name], 2) if name in shares else share
        if {*renamed(dataset, dataset.job.added_classes)} - shares.keys():
            shares = {name: [0, np.max(share)] for name, share in shares.items()}
        return balance(shares, **common(dataset, self, None))


SPECS = (
    LabelsSpec,
    CandidatesSpec,
    ExcludedSpec,
    CoarseSpec,
    PositivesSpec,
    SoftSpec,
    UnlabelledSpec,
    PairsSpec,
    BalanceSpec,
)
