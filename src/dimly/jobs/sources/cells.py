"""What the sources share: classes, outcomes, weights and losses, from a table's cells."""

import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first
from dimly.errors import DimlyError, shown
from dimly.files import Table
from dimly.files.cells import as_text
from dimly.jobs.dataset import Dataset
from dimly.jobs.keys import Toml, Value, loss_in
from dimly.jobs.spec import SourceSpec

# A list names columns after their classes; a table maps each class to its column.
ByClass = list[Any] | Toml
# Reads a column, as numbers or not.
Lookup = Callable[[str, bool], Any]
YES_AND_NO = (
    *(("true", "false"), ("yes", "no"), ("y", "n"), ("1", "0"), ("positive", "negative"), ("pos", "neg")),
    *(("+", "-"), ("1", "-1"), ("t", "f"), ("detected", "not detected"), ("present", "absent")),
    ("same", "different"),
)


def in_text(value: Any) -> Any:
    """A job's class names, however nested, as the text that they have in a file."""
    if isinstance(value, dict):
        return {key: in_text(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [in_text(inner) for inner in value]
    return None if value is None else unicodedata.normalize("NFC", as_text(value))


def common(dataset: Dataset, spec: SourceSpec, name: str | None, lookup: Lookup | None = None) -> Toml:
    """The keywords that every constructor takes. A weight may name a column, and a loss `{column = ...}`."""

    def from_data(column: str, numeric: bool) -> Any:
        dataset.claim(column, "weights" if numeric else "losses")
        return dataset.table.numbers(column) if numeric else dataset.table.text(column)

    lookup, classes = lookup or from_data, dataset.job.order
    if spec.classes is not None:
        classes = list(dict.fromkeys([*in_text(spec.classes), *dataset.job.target.choices(in_text(spec.classes))]))
    if isinstance(spec.loss, dict) and list(spec.loss) == ["column"]:
        loss = lookup(spec.loss["column"], False)
    else:
        loss = spec.loss and loss_in(spec.loss)
    weight = lookup(spec.weight, True) if isinstance(spec.weight, str) else spec.weight
    return {"name": spec.name or name, "classes": classes, "weight": weight, "loss": loss}


def renamed(dataset: Dataset, values: Any) -> Array:
    """Class names, or "a|b" sets of them, in one Unicode form and under the job's `[rename]`."""
    codes, distinct = pd.factorize(np.asarray(values, dtype=object))
    names = [unicodedata.normalize("NFC", value) for value in distinct]
    if rename := {unicodedata.normalize("NFC", old): new for old, new in dataset.job.rename.items()}:
        whole = {*rename, *in_text(dataset.job.classes or [])}

        def parts(name: str) -> list[str]:
            return [name] if name in whole else [part.strip() for part in name.split("|")]

        dataset.renamed |= {part for name in (*distinct, *names) for part in parts(name)}
        names = ["|".join(rename.get(part, part) for part in parts(name)) for name in names]
    names = list(map(dataset.job.target.spelt, names))
    return np.array([*names, None], dtype=object).take(np.asarray(codes))


def cells_of(dataset: Dataset, name: str, role: str) -> Array:
    known = [*dataset.job.rename, *(as_text(label) for spec in dataset.job.source for label in spec.named_classes)]
    return renamed(dataset, dataset.table.labels(dataset.claim(name, role), known))


def columns_by_class(columns: ByClass) -> dict[str, str]:
    pairs = columns.items() if isinstance(columns, dict) else zip(columns, columns, strict=True)
    return {str(label): str(name) for label, name in pairs}


def numbers_by_class(dataset: Dataset, table: Table, columns: Any, role: str) -> Any:
    if isinstance(columns, dict) and not all(isinstance(name, str) for name in columns.values()):
        raise DimlyError(
            f"{role}: {shown(columns)} must map each class to a column. For everyone's shares, use balance."
        )
    values = {
        label: table.numbers(dataset.claim(name, role) if table is dataset.table else name)
        for label, name in columns_by_class(columns).items()
    }
    return pd.DataFrame(values, index=pd.RangeIndex(len(table)))


def without_marker(values: Array, missing: Value | None) -> Array:
    return values if missing is None else np.where(values == as_text(missing), np.array(None), values)


def outcomes(
    table: Table, name: str, positive: Value | None = None, negative: Value | None = None, missing: Value | None = None
) -> tuple[Array, str, str]:
    """A yes-or-no column as 1, 0 and NaN, and its two classes as the file spells them."""
    values = pd.Series(without_marker(table.keys([name]), missing), dtype=object)
    spelt = {value.lower(): value for value in values.value_counts().index[::-1]}
    positive, negative = (None if one is None else as_text(one) for one in (positive, negative))
    if positive is not None and (yes := positive.lower()) in spelt:
        usual = dict(YES_AND_NO[::-1]).get(yes, f"not {yes}")
        other = usual if usual in spelt else next((one for one in reversed(spelt) if one != yes), usual)
        no = other if negative is None else negative.lower()
    else:
        yes, no = max(YES_AND_NO, key=lambda pair: values.str.lower().isin(pair).sum())
    flags = values.str.lower().map({yes: 1.0, no: 0.0}).to_numpy(dtype=float)
    unread = np.isnan(flags) & values.notna().to_numpy()
    if unread.any():
        fix = "Name the positive result with --positive, or a mark for no result with --missing."
        raise table.refusal(first(unread), name, f"is neither {shown(yes)} nor {shown(no)}. {fix}")
    return flags, positive or spelt.get(yes, yes), negative or spelt.get(no, no)


class OutcomeSpec(SourceSpec):
    """A source with a column of yes and no."""

    column: str = ""
    positive: Value | None = None
    negative: Value | None = None
    missing: Value | None = None

    def outcomes(self, table: Table) -> tuple[Array, str, str]:
        return outcomes(table, self.column, self.positive, self.negative, self.missing)
