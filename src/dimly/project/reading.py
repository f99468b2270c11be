"""Reading a folder's results, and a job's inputs, without changing anything."""

from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd

from dimly.arrays import first
from dimly.errors import DimlyError, for_shell, shown, warn
from dimly.files.writing import from_inert
from dimly.input_checks.leaks import warn_of_leaks
from dimly.jobs.dataset import placed_in
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.kinds.descriptions import check_described
from dimly.project.names import JOB, MODEL, PARQUET_PREDICTIONS, PREDICTIONS
from dimly.project.status import read_summary
from dimly.project.turn import Turn
from dimly.supervision.classes import odd_classes
from dimly.supervision.evidence import classes_of, resolve

_SHOWN_COLUMNS = 40


def check_has_results(folder: Path) -> None:
    if not (folder / MODEL).is_file():
        raise DimlyError(f"{folder} holds no finished fit. Run dimly fit with --out {for_shell(folder)} first.")


def check_has_table(folder: Path) -> None:
    """Refuse a folder whose results are not those of a classifier on one table."""
    if not ((folder / JOB).is_file() and (folder / PREDICTIONS).is_file()) or "cluster_sizes" in read_summary(folder):
        raise DimlyError(
            f"{folder} holds no finished fit of a table. Run dimly fit with --out {for_shell(folder)} first."
        )


def read_predictions(folder: Path) -> Any:
    """Return the predictions. Labels are text, and so are ids, unless they are plain whole numbers."""
    check_has_results(folder)
    if not (folder / PREDICTIONS).is_file():
        return pd.read_parquet(folder / PARQUET_PREDICTIONS, partitioning=None)
    header = pd.read_csv(folder / PREDICTIONS, nrows=0).columns.tolist()
    *ids, label = header[: header.index("label") + 1]
    texts = ids if "cluster_sizes" in read_summary(folder) else [*ids, label]
    frame = pd.read_csv(folder / PREDICTIONS, dtype=dict.fromkeys(texts, str), keep_default_na=False, na_values=[""])
    for name in texts:
        is_whole = name in ids and frame[name].str.fullmatch(r"0|-?[1-9]\d{0,17}").all()
        frame[name] = frame[name].astype("int64") if is_whole else frame[name].map(from_inert, na_action="ignore")
    return frame.rename(columns=from_inert)


def inspect(turn: Turn, job: Job) -> Any:
    """Read a job's inputs, warn of what looks wrong, and return a table of how each column is understood."""
    if job.is_partitioned:
        from dimly.jobs.parquet_folder import fit_arguments

        turn.listener.parquet_read(str(job.data), reader := fit_arguments(job)["read"])
        return pd.DataFrame({"Column": list(reader.kinds), "Read as": list(reader.kinds.values())})
    inputs = turn.folder.read_inputs(job, may_lack_labels=True)
    y = inputs.y
    turn.listener.table_read(inputs.dataset, inputs.kinds, y if y.sources else None)
    for remark in odd_classes([label for label in classes_of(y) if label != job.other]):
        warn(remark)
    if y.sources:
        with placed_in(inputs.dataset.table):
            check_described(evidence := resolve(y, len(y), other=job.other))
            warn_of_leaks(inputs.X, evidence.classes)
    lines = [_column_line(inputs, name) for name in inputs.dataset.table.names[:_SHOWN_COLUMNS]]
    lines += [
        (name, inputs.kinds.get(name) or inputs.dataset.roles[name], "", "", "")
        for name in inputs.dataset.table.names[_SHOWN_COLUMNS:]
    ]
    return pd.DataFrame(lines, columns=["Column", "Read as", "Gaps", "For example", "Which is"])


def _column_line(inputs: Inputs, name: str) -> tuple[str, ...]:
    """Return a column's role, its number of gaps, and its first cell beside what was made of it."""
    cells, kind = inputs.dataset.table.text(name), inputs.kinds.get(name)
    read = inputs.X[name][: len(cells)] if kind in ("number", "date") else None
    gaps = pd.isna(cells if read is None else read.to_numpy())
    row = first(~gaps)
    value = "" if read is None else f"{read[row]:g}" if isinstance(read[row], Real) else str(read[row])
    return (
        name,
        kind or inputs.dataset.roles[name],
        f"{gaps.sum():,}",
        shown(cells[row] or ""),
        value.removesuffix("+00:00"),
    )
