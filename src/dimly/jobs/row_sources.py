"""A job's sources about single rows, built from its files. Every class is text here."""

import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first
from dimly.errors import DimlyError, listed, shown
from dimly.files import Table
from dimly.files.cells import as_text
from dimly.jobs.dataset import Dataset
from dimly.jobs.job import loss_in
from dimly.jobs.schema import Spec
from dimly.kinds.bounds import balance, soft
from dimly.kinds.class_sets import candidates, coarse, excluded
from dimly.kinds.labels import labels, unlabelled
from dimly.kinds.pairs import pairs
from dimly.kinds.positives import positives
from dimly.supervision.core import Supervision

_YES_AND_NO = (
    *(("true", "false"), ("yes", "no"), ("y", "n"), ("1", "0"), ("positive", "negative"), ("pos", "neg")),
    *(("+", "-"), ("1", "-1"), ("t", "f"), ("detected", "not detected"), ("present", "absent")),
    ("same", "different"),
)


def in_text(value: Any) -> Any:
    """A job's class names, however nested, as the text that they have in a file."""
    if isinstance(value, dict):
        return {key: in_text(inner) for key, inner in value.items()}
    return (
        [in_text(inner) for inner in value] if isinstance(value, list) else unicodedata.normalize("NFC", as_text(value))
    )


def common(dataset: Dataset, spec: Spec, name: str | None, lookup: Callable[[str, bool], Any] | None = None) -> Spec:
    """The keywords that every constructor takes. A weight may name a column, and a loss `{column = ...}`."""

    def from_data(column: str, numeric: bool) -> Any:
        dataset.claim(column, "weights" if numeric else "losses")
        return dataset.table.numbers(column) if numeric else dataset.table.text(column)

    lookup, weight, loss = lookup or from_data, spec.get("weight"), spec.get("loss")
    if isinstance(loss, dict) and list(loss) == ["column"]:
        loss = lookup(loss["column"], False)
    elif loss is not None:
        loss = loss_in(loss)
    return {
        "name": spec.get("name", name),
        "classes": _declared(dataset, spec),
        "weight": lookup(weight, True) if isinstance(weight, str) else weight,
        "loss": loss,
    }


def _declared(dataset: Dataset, spec: Spec) -> list[str] | None:
    if "classes" not in spec:
        return dataset.job.order
    classes: list[str] = in_text(spec["classes"])
    return list(dict.fromkeys(classes + [dataset.job.empty] * dataset.job.is_multi_label))


def renamed(dataset: Dataset, values: Any) -> Array:
    """Class names, or "a|b" sets of them, in one Unicode form and under the job's `[rename]`."""
    codes, distinct = pd.factorize(np.asarray(values, dtype=object))
    names = [unicodedata.normalize("NFC", value) for value in distinct]
    if rename := {unicodedata.normalize("NFC", old): new for old, new in dataset.job.rename.items()}:
        dataset.renamed |= {part.strip() for value in (*distinct, *names) for part in value.split("|")}
        names = ["|".join(rename.get(part.strip(), part.strip()) for part in name.split("|")) for name in names]
    names = list(map(dataset.job.as_one_set, names)) if dataset.job.is_multi_label else names
    return np.array([*names, None], dtype=object).take(np.asarray(codes))


def cells_of(dataset: Dataset, name: str, role: str) -> Array:
    job = dataset.job
    known = [
        *job.rename,
        *(as_text(label) for spec in job.source for key in ("classes", "shares") for label in spec.get(key, ())),
    ]
    return renamed(dataset, dataset.table.labels(dataset.claim(name, role), known))


def columns_by_class(columns: Any) -> dict[str, str]:
    """A list names columns after their classes; a table maps each class to its column."""
    return {
        str(label): str(name)
        for label, name in (columns.items() if isinstance(columns, dict) else zip(columns, columns, strict=True))
    }


def without_marker(values: Array, spec: Spec) -> Array:
    return np.where(values == as_text(spec["missing"]), np.array(None), values) if "missing" in spec else values


def outcomes(table: Table, name: str, spec: Spec) -> tuple[Array, str, str]:
    """A yes-or-no column as 1, 0 and NaN, and its two classes as the file spells them."""
    values = pd.Series(without_marker(table.keys([name]), spec), dtype=object)
    spelt = {value.lower(): value for value in values.value_counts().index[::-1]}
    if "positive" in spec and as_text(spec["positive"]).lower() in spelt:
        yes = as_text(spec["positive"]).lower()
        usual = dict(_YES_AND_NO[::-1]).get(yes, f"not {yes}")
        other = usual if usual in spelt else next((one for one in reversed(spelt) if one != yes), usual)
        no = as_text(spec["negative"]).lower() if "negative" in spec else other
    else:
        yes, no = max(_YES_AND_NO, key=lambda pair: values.str.lower().isin(pair).sum())
    flags = values.str.lower().map({yes: 1.0, no: 0.0}).to_numpy(dtype=float)
    unread = np.isnan(flags) & values.notna().to_numpy()
    if unread.any():
        fix = "Name the positive result with --positive, or a mark for no result with --missing."
        raise table.refusal(first(unread), name, f"is neither {shown(yes)} nor {shown(no)}. {fix}")
    return (flags, as_text(spec.get("positive", spelt.get(yes, yes))), as_text(spec.get("negative", spelt.get(no, no))))


def read_labels(dataset: Dataset, spec: Spec) -> Supervision:
    column, missing = spec["column"], in_text(spec["missing"]) if "missing" in spec else None
    values = cells_of(dataset, column, "noisy labels" if spec.get("noise") else "exact labels")
    is_set = pd.Series(values, dtype=object).str.contains("|", regex=False, na=False).to_numpy(dtype=bool)
    options = {key: spec[key] for key in ("noise", "representative") if key in spec} | common(dataset, spec, column)
    if dataset.job.is_multi_label and (declared := options["classes"]):
        options["classes"] = declared + [one for one in set(values[is_set]) if set(one.split("|")) <= set(declared)]
    elif is_set.any() and "classes" not in spec and not dataset.job.is_multi_label:
        fix = "Pass --multi-label if the row has them all, or read the column with --candidates if it has one of them."
        raise dataset.table.refusal(first(is_set), column, f"names several classes. {fix}")
    return labels(values, missing=missing, **options)


def read_class_sets(dataset: Dataset, spec: Spec) -> Supervision:
    kind = spec["kind"]
    build = {"candidates": candidates, "excluded": excluded}[kind]
    if "column" in spec:
        return build(
            without_marker(cells_of(dataset, spec["column"], kind), spec), **common(dataset, spec, spec["column"])
        )
    columns = columns_by_class(spec["columns"]).items()
    table = pd.DataFrame(
        {label: outcomes(dataset.table, dataset.claim(name, kind), {})[0] == 1 for label, name in columns}
    )
    return build(table, **common(dataset, spec, None))


def read_coarse(dataset: Dataset, spec: Spec) -> Supervision:
    values = cells_of(dataset, spec["column"], "coarse labels")
    return coarse(values, in_text(spec["parents"]), **common(dataset, spec, spec["column"]))


def read_positives(dataset: Dataset, spec: Spec) -> Supervision:
    column = dataset.claim(spec["column"], "flags on some positives")
    flags, yes, no = outcomes(dataset.table, column, spec)
    if dataset.job.is_multi_label:
        # A column of yes and no is named after its label.
        yes, no = column if yes.lower() in dict(_YES_AND_NO) else yes, dataset.job.empty
    return positives(flags, positive=yes, negative=no, prior=spec.get("prior"), **common(dataset, spec, column))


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


def read_soft(dataset: Dataset, spec: Spec) -> Supervision:
    table = numbers_by_class(dataset, dataset.table, spec["columns"], "soft labels")
    return soft(table, **common(dataset, spec, None))


def read_unlabelled(dataset: Dataset, spec: Spec) -> Supervision:
    if "column" not in spec:
        return unlabelled(np.ones(len(dataset.table), dtype=bool), **common(dataset, spec, None))
    flags = outcomes(dataset.table, dataset.claim(spec["column"], "marks unlabelled rows"), {})[0]
    return unlabelled(flags, **common(dataset, spec, spec["column"]))


def read_pairs(dataset: Dataset, spec: Spec) -> Supervision:
    """A file with the header `id_a,id_b,same`. Where DATA has no ids, they are positions from 0."""
    table = dataset.read(spec["file"], spec).spelt_as(("id_a", "id_b", "same"))
    if not {"id_a", "id_b", "same"} <= set(table.names):
        raise DimlyError(f"{table.path} has the columns {listed(table.names)}. Give it the header id_a,id_b,same.")
    ids = pd.Index(
        dataset.table.keys(dataset.ids) if dataset.ids else np.arange(len(dataset.table)).astype(str), dtype=object
    )
    same = outcomes(table, "same", {})[0]
    ends = [table.keys([name]) for name in ("id_a", "id_b")]
    for name, gaps in zip(("id_a", "id_b", "same"), map(pd.isna, (*ends, same)), strict=True):
        if gaps.any():
            raise table.refusal(first(gaps), name, "is empty. Fill it in, or remove the line.")
    dataset.matched(pd.unique(np.concatenate(ends)), ids, table, "ids")
    rows = np.column_stack([ids.get_indexer(end) for end in ends])
    together, apart = (rows[(rows >= 0).all(axis=1) & (same == flag)] for flag in (1, 0))
    return pairs(
        together, apart, n_rows=len(ids), error=spec.get("error", 0), row_names=ids, **common(dataset, spec, None)
    )


def read_balance(dataset: Dataset, spec: Spec) -> Supervision:
    return balance(spec["shares"], **common(dataset, spec, None))
