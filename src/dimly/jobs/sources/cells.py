"""Read class labels, yes-or-no outcomes, weights and losses from a table's cells, for all kinds of source."""

import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first_true
from dimly.errors import DimlyError, short_repr
from dimly.files import Table
from dimly.files.cells import as_text
from dimly.jobs.dataset import Dataset
from dimly.jobs.keys import Toml, Value, parse_loss
from dimly.jobs.spec import SourceSpec

# One column for each class: a list of columns that are named after their classes, or a mapping from class to column.
ByClass = list[Any] | Toml
# A function that reads a column by name, as numbers if its second argument is true and otherwise as text.
Lookup = Callable[[str, bool], Any]
# The recognised spellings of a positive and a negative outcome, in lower case.
YES_AND_NO = (
    *(("true", "false"), ("yes", "no"), ("y", "n"), ("1", "0"), ("positive", "negative"), ("pos", "neg")),
    *(("+", "-"), ("1", "-1"), ("t", "f"), ("detected", "not detected"), ("present", "absent")),
    ("same", "different"),
)


def labels_as_text(value: Any) -> Any:
    """Convert class names from a job file to the text that they have in a table, through any lists and dicts."""
    if isinstance(value, dict):
        return {key: labels_as_text(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [labels_as_text(inner) for inner in value]
    return None if value is None else unicodedata.normalize("NFC", as_text(value))


def common_arguments(dataset: Dataset, spec: SourceSpec, name: str | None, lookup: Lookup | None = None) -> Toml:
    """Return the keyword arguments that every source's constructor takes: `name`, `classes`, `weight` and `loss`.

    `name` is the default name. A weight may name a column, and so may a loss, as `{column = ...}`. `lookup` reads such
    a column, by default from DATA.
    """

    def from_data(column: str, numeric: bool) -> Any:
        """Return a column of weights or losses, and exclude it from the features."""
        dataset.claim(column, "weights" if numeric else "losses")
        return dataset.table.numbers(column) if numeric else dataset.table.text(column)

    lookup, classes = lookup or from_data, dataset.job.order
    if spec.classes is not None:
        classes = list(
            dict.fromkeys([*labels_as_text(spec.classes), *dataset.job.target.choices(labels_as_text(spec.classes))])
        )
    if isinstance(spec.loss, dict) and list(spec.loss) == ["column"]:
        loss = lookup(spec.loss["column"], False)
    else:
        loss = spec.loss and parse_loss(spec.loss)
    weight = lookup(spec.weight, True) if isinstance(spec.weight, str) else spec.weight
    return {"name": spec.name or name, "classes": classes, "weight": weight, "loss": loss}


def apply_renames(dataset: Dataset, values: Any) -> Array:
    """Return class names with Unicode normalised and the job's `[rename]` applied, and None for missing values.

    A value may be a set of classes, as in "a|b". The names are also added to `dataset.seen_labels`, if the job
    renames any.
    """
    codes, distinct = pd.factorize(np.asarray(values, dtype=object))
    names = [unicodedata.normalize("NFC", value) for value in distinct]
    if rename := {unicodedata.normalize("NFC", old): new for old, new in dataset.job.rename.items()}:
        unsplit_names = {*rename, *labels_as_text(dataset.job.classes or [])}

        def parts(name: str) -> list[str]:
            """Split a set such as "a|b" into its classes, unless it is itself a class name."""
            return [name] if name in unsplit_names else [part.strip() for part in name.split("|")]

        dataset.seen_labels |= {part for name in (*distinct, *names) for part in parts(name)}
        names = ["|".join(rename.get(part, part) for part in parts(name)) for name in names]
    names = list(map(dataset.job.target.canonical_answer, names))
    return np.array([*names, None], dtype=object).take(np.asarray(codes))


def read_label_column(dataset: Dataset, name: str, role: str) -> Array:
    """Claim the column `name` for a source, and return its values as renamed class labels."""
    known = [*dataset.job.rename, *(as_text(label) for spec in dataset.job.source for label in spec.named_classes)]
    return apply_renames(dataset, dataset.table.labels(dataset.claim(name, role), known))


def columns_by_class(columns: ByClass) -> dict[str, str]:
    """Return a mapping from each class to its column, given such a mapping or a list of column names."""
    pairs = columns.items() if isinstance(columns, dict) else zip(columns, columns, strict=True)
    return {str(label): str(name) for label, name in pairs}


def numbers_by_class(dataset: Dataset, table: Table, columns: Any, role: str) -> Any:
    """Read one numeric column for each class, and return them as a data frame with the classes as columns."""
    if isinstance(columns, dict) and not all(isinstance(name, str) for name in columns.values()):
        raise DimlyError(
            f"{role}: {short_repr(columns)} must map each class to a column. For overall class shares, use balance."
        )
    values = {
        label: table.numbers(dataset.claim(name, role) if table is dataset.table else name)
        for label, name in columns_by_class(columns).items()
    }
    return pd.DataFrame(values, index=pd.RangeIndex(len(table)))


def mask_missing(values: Array, missing: Value | None) -> Array:
    """Return the values with the missing-value marker `missing` replaced by None."""
    return values if missing is None else np.where(values == as_text(missing), np.array(None), values)


def parse_outcomes(
    table: Table, name: str, positive: Value | None = None, negative: Value | None = None, missing: Value | None = None
) -> tuple[Array, str, str]:
    """Parse a yes-or-no column, and return its values as 1, 0 or NaN, and the names of the two outcomes.

    The names are the positive and then the negative one, in the file's spelling. Unless `positive` occurs in the
    column, the pair in `YES_AND_NO` that matches the most cells is used. Raise DimlyError for any other value.
    """
    values = pd.Series(mask_missing(table.keys([name]), missing), dtype=object)
    spellings = {value.lower(): value for value in values.value_counts().index[::-1]}
    positive, negative = (None if outcome is None else as_text(outcome) for outcome in (positive, negative))
    if positive is not None and (yes := positive.lower()) in spellings:
        usual = dict(YES_AND_NO[::-1]).get(yes, f"not {yes}")
        other = usual if usual in spellings else next((value for value in reversed(spellings) if value != yes), usual)
        no = other if negative is None else negative.lower()
    else:
        yes, no = max(YES_AND_NO, key=lambda pair: values.str.lower().isin(pair).sum())
    flags = values.str.lower().map({yes: 1.0, no: 0.0}).to_numpy(dtype=float)
    is_unrecognised = np.isnan(flags) & values.notna().to_numpy()
    if is_unrecognised.any():
        fix = "Name the positive result with --positive, or a mark for no result with --missing."
        raise table.cell_error(
            first_true(is_unrecognised), name, f"is neither {short_repr(yes)} nor {short_repr(no)}. {fix}"
        )
    return flags, positive or spellings.get(yes, yes), negative or spellings.get(no, no)


class OutcomeSpec(SourceSpec):
    """A source that reads a yes-or-no column."""

    column: str = ""
    positive: Value | None = None
    negative: Value | None = None
    missing: Value | None = None

    def outcomes(self, table: Table) -> tuple[Array, str, str]:
        """Return the source's column as 1, 0 or NaN, and the names of its positive and negative outcome."""
        return parse_outcomes(table, self.column, self.positive, self.negative, self.missing)
