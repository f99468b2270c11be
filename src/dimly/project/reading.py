"""Reads a project's results and inspects a job's inputs, without changing anything."""

from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd

from dimly.arrays import first_true
from dimly.errors import DimlyError, shell_join, short_repr, warn
from dimly.files.writing import unescape_formula
from dimly.input_checks.leaks import warn_of_leaks
from dimly.jobs.dataset import locating_errors
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.kinds.descriptions import check_described
from dimly.project.command_context import CommandContext
from dimly.project.names import JOB, MODEL, PARQUET_PREDICTIONS, PREDICTIONS
from dimly.project.status import read_summary
from dimly.supervision.classes import suspicious_class_warnings
from dimly.supervision.evidence import classes_of, resolve_evidence

# `inspect` gives missing values and an example for only this many columns.
_SHOWN_COLUMNS = 40


def check_has_results(folder: Path) -> None:
    """Raise DimlyError if the folder has no saved model."""
    if not (folder / MODEL).is_file():
        raise DimlyError(f"{folder} holds no finished fit. Run dimly fit with --out {shell_join(folder)} first.")


def check_has_table(folder: Path) -> None:
    """Raise DimlyError unless the folder holds a classifier's fit on one table (not clusters or Parquet files)."""
    if not ((folder / JOB).is_file() and (folder / PREDICTIONS).is_file()) or "cluster_sizes" in read_summary(folder):
        raise DimlyError(
            f"{folder} holds no finished fit of a table. Run dimly fit with --out {shell_join(folder)} first."
        )


def read_predictions(folder: Path) -> Any:
    """Return the folder's predictions as a data frame.

    From `predictions.csv`, class labels are read as text. So are ids, unless they are all plain integers.
    """
    check_has_results(folder)
    if not (folder / PREDICTIONS).is_file():
        return pd.read_parquet(folder / PARQUET_PREDICTIONS, partitioning=None)
    header = pd.read_csv(folder / PREDICTIONS, nrows=0).columns.tolist()
    *ids, label = header[: header.index("label") + 1]
    text_columns = ids if "cluster_sizes" in read_summary(folder) else [*ids, label]
    frame = pd.read_csv(
        folder / PREDICTIONS, dtype=dict.fromkeys(text_columns, str), keep_default_na=False, na_values=[""]
    )
    for name in text_columns:
        is_whole = name in ids and frame[name].str.fullmatch(r"0|-?[1-9]\d{0,17}").all()
        frame[name] = frame[name].astype("int64") if is_whole else frame[name].map(unescape_formula, na_action="ignore")
    return frame.rename(columns=unescape_formula)


def inspect(context: CommandContext, job: Job) -> Any:
    """Read a job's inputs, warn of likely problems, and return a table of how each column is read."""
    if job.is_partitioned:
        from dimly.jobs.parquet_folder import fit_arguments

        context.listener.parquet_read(str(job.data), reader := fit_arguments(job)["read"])
        return pd.DataFrame({"Column": list(reader.kinds), "Read as": list(reader.kinds.values())})
    inputs = context.folder.read_inputs(job, may_lack_labels=True)
    y = inputs.y
    context.listener.table_read(inputs.dataset, inputs.kinds, y if y.sources else None)
    for remark in suspicious_class_warnings([label for label in classes_of(y) if label != job.other]):
        warn(remark)
    if y.sources:
        with locating_errors(inputs.dataset.table):
            check_described(evidence := resolve_evidence(y, len(y), other=job.other))
            warn_of_leaks(inputs.X, evidence.classes)
    lines = [_describe_column(inputs, name) for name in inputs.dataset.table.names[:_SHOWN_COLUMNS]]
    lines += [
        (name, inputs.kinds.get(name) or inputs.dataset.roles[name], "", "", "")
        for name in inputs.dataset.table.names[_SHOWN_COLUMNS:]
    ]
    return pd.DataFrame(lines, columns=["Column", "Read as", "Missing", "For example", "Parsed as"])


def _describe_column(inputs: Inputs, name: str) -> tuple[str, ...]:
    """Return a column's name, kind or role, count of missing values, and first value as written and as parsed."""
    cells, kind = inputs.dataset.table.text(name), inputs.kinds.get(name)
    parsed = inputs.X[name][: len(cells)] if kind in ("number", "date") else None
    is_missing = pd.isna(cells if parsed is None else parsed.to_numpy())
    row = first_true(~is_missing)
    value = "" if parsed is None else f"{parsed[row]:g}" if isinstance(parsed[row], Real) else str(parsed[row])
    return (
        name,
        kind or inputs.dataset.roles[name],
        f"{is_missing.sum():,}",
        short_repr(cells[row] or ""),
        value.removesuffix("+00:00"),
    )
