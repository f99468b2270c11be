"""Build a job's sources about single rows, pairs of rows, or the whole population."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from dimly.arrays import Array, first_true
from dimly.errors import DimlyError, format_list
from dimly.jobs.dataset import Dataset
from dimly.jobs.keys import Toml, Value
from dimly.jobs.sources.cells import (
    YES_AND_NO,
    ByClass,
    OutcomeSpec,
    apply_renames,
    columns_by_class,
    common_arguments,
    labels_as_text,
    mask_missing,
    numbers_by_class,
    parse_outcomes,
    read_label_column,
)
from dimly.jobs.spec import FileSpec, SourceSpec
from dimly.kinds.bounds import balance, soft
from dimly.kinds.class_sets import candidates, coarse, excluded
from dimly.kinds.labels import labels, unlabelled
from dimly.kinds.pairs import pairs
from dimly.kinds.positives import positives
from dimly.supervision.core import Supervision
from dimly.supervision.roles import Exact
from dimly.supervision.target import MultiLabelTarget


class LabelsSpec(SourceSpec):
    """A column of labels, which are exact unless `noise` is set."""

    kind: str = "labels"
    column: str = ""
    noise: float | str | ByClass | None = None
    representative: bool = True
    chance: str | None = None
    missing: Value | None = None

    required_keys = ("column",)

    def build(self, dataset: Dataset) -> Supervision:
        """Return the column as exact or noisy labels.

        A cell such as "a|b" raises DimlyError, unless the job is multi-label or the classes are declared.
        """
        values = read_label_column(dataset, self.column, "noisy labels" if self.noise else "exact labels")
        is_set = pd.Series(values, dtype=object).str.contains("|", regex=False, na=False).to_numpy(dtype=bool)
        arguments = common_arguments(dataset, self, self.column)
        if dataset.job.model.multi_label and (declared := arguments["classes"]):
            arguments["classes"] = declared + [
                label_set for label_set in set(values[is_set]) if set(label_set.split("|")) <= set(declared)
            ]
        elif is_set.any() and self.classes is None and not dataset.job.model.multi_label:
            fix = "Pass --multi-label if the row has them all, or read the column with --candidates if it has one."
            raise dataset.table.cell_error(first_true(is_set), self.column, f"names several classes. {fix}")
        if self.chance is not None:
            arguments["chance"] = _sampling_probabilities(dataset, self.chance, pd.notna(values))
        y = labels(
            values,
            noise=self.noise,
            missing=labels_as_text(self.missing),
            representative=self.representative,
            **arguments,
        )
        return replace(
            y,
            sources=tuple(
                replace(source, batch=dataset.batch) if isinstance(source, Exact) else source for source in y.sources
            ),
        )


def _sampling_probabilities(dataset: Dataset, column: str, is_checked: Array) -> Array:
    """Return each row's probability of being sampled for checking, from a column.

    The probability is 0 throughout a batch that has neither labels nor probabilities.
    """
    chances, batch = dataset.table.numbers(dataset.claim(column, "chances")), dataset.batch
    if batch is None:
        return chances
    is_blank = np.bincount(batch, is_checked | ~np.isnan(chances))[batch] == 0
    return np.where(is_blank, 0, chances)


class CandidatesSpec(SourceSpec):
    """Sets of classes that contain each row's true class: "a|b" in one column, or a yes-or-no column per class."""

    kind: str = "candidates"
    column: str | None = None
    columns: ByClass = []
    missing: Value | None = None

    required_keys = ("column columns",)
    constructor: ClassVar[Any] = staticmethod(candidates)

    def build(self, dataset: Dataset) -> Supervision:
        """Return each row's set of classes as a source, built by the class's `constructor`."""
        if self.column is not None:
            sets = mask_missing(read_label_column(dataset, self.column, self.kind), self.missing)
        else:
            columns = {label: dataset.claim(name, self.kind) for label, name in columns_by_class(self.columns).items()}
            sets = pd.DataFrame({label: parse_outcomes(dataset.table, name)[0] == 1 for label, name in columns.items()})
        y: Supervision = self.constructor(sets, **common_arguments(dataset, self, self.column))
        return y


class ExcludedSpec(CandidatesSpec):
    """Sets of classes that each row is known not to be in, written as for `CandidatesSpec`."""

    kind: str = "excluded"

    constructor: ClassVar[Any] = staticmethod(excluded)


class CoarseSpec(SourceSpec):
    """A column of coarse labels, each of which stands for several classes as defined by `parents`."""

    kind: str = "coarse"
    column: str = ""
    parents: Toml = {}

    required_keys = ("column", "parents")

    def build(self, dataset: Dataset) -> Supervision:
        """Return the column as a source of coarse labels."""
        values = read_label_column(dataset, self.column, "coarse labels")
        return coarse(values, labels_as_text(self.parents), **common_arguments(dataset, self, self.column))


class PositivesSpec(OutcomeSpec):
    """A column that flags some of the positive rows, for positive-unlabelled learning."""

    kind: str = "positives"
    prior: float | None = None

    required_keys = ("column",)

    def build(self, dataset: Dataset) -> Supervision:
        """Return the flags as a source. In a multi-label job, the flagged rows have one particular label."""
        dataset.claim(self.column, "flags on some positives")
        flags, yes, no = self.outcomes(dataset.table)
        if isinstance(target := dataset.job.target, MultiLabelTarget):
            # If the cells only say "yes" or the like, the column's name is the label.
            yes, no = self.column if yes.lower() in dict(YES_AND_NO) else yes, target.no_label_text
        return positives(
            flags, positive=yes, negative=no, prior=self.prior, **common_arguments(dataset, self, self.column)
        )


class SoftSpec(SourceSpec):
    """Soft labels: one column of probabilities for each class."""

    kind: str = "soft"
    columns: ByClass = []

    required_keys = ("columns",)

    def build(self, dataset: Dataset) -> Supervision:
        """Return the columns as a source of soft labels."""
        table = numbers_by_class(dataset, dataset.table, self.columns, "soft labels")
        return soft(table, **common_arguments(dataset, self, None))


class UnlabelledSpec(SourceSpec):
    """Rows to use as unlabelled data: those that `column` flags, or else all rows."""

    kind: str = "unlabelled"
    column: str | None = None

    def build(self, dataset: Dataset) -> Supervision:
        """Return a source that marks the flagged rows, or all rows, as unlabelled."""
        if self.column is None:
            return unlabelled(np.ones(len(dataset.table), dtype=bool), **common_arguments(dataset, self, None))
        flags = parse_outcomes(dataset.table, dataset.claim(self.column, "marks unlabelled rows"))[0]
        return unlabelled(flags, **common_arguments(dataset, self, self.column))


class PairsSpec(FileSpec):
    """A file of pairs of rows that are in the same class (must-link) or in different classes (cannot-link)."""

    kind: str = "pairs"
    error: float = 0

    required_keys = ("file",)

    def build(self, dataset: Dataset) -> Supervision:
        """Read the pairs from a file with the header `id_a,id_b,same`.

        If DATA has no ids, the file gives row positions, counted from 0.
        """
        table = dataset.read_source_file(self).with_case_of(("id_a", "id_b", "same"))
        if not {"id_a", "id_b", "same"} <= set(table.names):
            raise DimlyError(
                f"{table.path} has the columns {format_list(table.names)}. Give it the header id_a,id_b,same."
            )
        ids = pd.Index(
            dataset.table.keys(dataset.ids) if dataset.ids else np.arange(len(dataset.table)).astype(str), dtype=object
        )
        same = parse_outcomes(table, "same")[0]
        ends = [table.keys([name]) for name in ("id_a", "id_b")]
        for name, is_missing in zip(("id_a", "id_b", "same"), map(pd.isna, (*ends, same)), strict=True):
            if is_missing.any():
                raise table.cell_error(first_true(is_missing), name, "is empty. Fill it in, or remove the line.")
        dataset.match_ids(pd.unique(np.concatenate(ends)), ids, table, "ids")
        rows = np.column_stack([ids.get_indexer(end) for end in ends])
        together, apart = (rows[(rows >= 0).all(axis=1) & (same == flag)] for flag in (1, 0))
        return pairs(
            together, apart, n_rows=len(ids), error=self.error, row_names=ids, **common_arguments(dataset, self, None)
        )


class BalanceSpec(SourceSpec):
    """The class balance: each class's share of the whole population, or bounds on that share."""

    kind: str = "balance"
    shares: Toml = {}

    required_keys, allows_repeated_ids = ("shares",), True

    @property
    def named_classes(self) -> list[Any]:
        """The declared classes, and the classes that have a share."""
        return [*super().named_classes, *self.shares]

    def build(self, dataset: Dataset) -> Supervision:
        """Return the class balance under the current class names.

        The shares of merged classes are added up. If an added class has no share, it may take rows from any other
        class, so the given shares become upper bounds.
        """
        shares: Toml = {}
        for name, share in zip(apply_renames(dataset, list(self.shares)), self.shares.values(), strict=True):
            shares[name] = np.broadcast_to(share, 2) + np.broadcast_to(shares[name], 2) if name in shares else share
        if {*apply_renames(dataset, dataset.job.added_classes)} - shares.keys():
            shares = {name: [0, np.max(share)] for name, share in shares.items()}
        return balance(shares, **common_arguments(dataset, self, None))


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
