"""Rows that are added to a finished fit. Its folder keeps each batch, and the model from before the last."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from dimly.archive import replacing
from dimly.arrays import Array, first
from dimly.diagnosis.batches import Batches
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.errors import DimlyError, listed, shown, warn
from dimly.estimators.persistence import load
from dimly.files.cells import as_text
from dimly.files.table import Table, is_image_type, is_vector_type
from dimly.jobs.applying import features_for
from dimly.jobs.dataset import Dataset
from dimly.jobs.inputs import Inputs
from dimly.jobs.sources.cells import renamed

_FOLDER = "batches"


def unseen_rows(dataset: Dataset, kinds: dict[str, str], table: Table) -> Table:
    """Those of the table that the job lacks. An export of all rows so far may repeat the others."""
    own = dataset.table
    if absent := [name for name in (*dataset.ids, *kinds) if name not in table.names]:
        raise DimlyError(f"{table.path} has no column {listed(absent)}, which the earlier rows have. Add or rename it.")
    if extra := [name for name in table.names if name not in own.names]:
        table.notes.append(f"left out, since the earlier rows lack them: {listed(extra)}")
    # The whole file shows its decimal mark and its order of dates better than a part.
    table.features(kinds, settled=True)
    telling = [name for name, kind in kinds.items() if kind in ("text", "category")]
    if dataset.ids:
        at = pd.Index(own.keys(dataset.ids), dtype=object).get_indexer(pd.Index(table.keys(dataset.ids), dtype=object))
        for name in telling:
            if (differs := (at >= 0) & (table.text(name) != own.text(name)[at])).any():
                problem = f"is the id of an earlier row with another {shown(name)}. Give the new rows ids of their own."
                raise table.refusal(first(differs), dataset.ids[-1], problem)
        is_known = at >= 0
    else:
        is_known = _repeats_in_order(dataset, table, telling or list(kinds))
    if is_known.all():
        raise DimlyError(f"{table.path} has no row that the job lacks. Nothing was added.")
    if is_known.any():
        table.notes.append(f"left out, since the job has them already: {is_known.sum():,} row(s)")
    return table.take(np.flatnonzero(~is_known))


def _repeats_in_order(dataset: Dataset, table: Table, names: list[str]) -> Array:
    """Without ids, a file is known only where it begins with the whole of a batch, and then maybe the next ones."""
    own, new = (np.column_stack([one.text(name) for name in names]) for one in (dataset.table, table))
    count = 0
    for batch in np.split(own, np.cumsum(dataset.batch_sizes)[:-1]):
        count += len(batch) * np.array_equal(batch, new[count : count + len(batch)])
    return np.arange(len(new)) < count


def _as_the_job_writes(dataset: Dataset, kinds: dict[str, str], table: Table, name: str) -> Any:
    """Whatever the new file's own decimal mark and order of dates, and wherever its images lie."""
    own, kind = dataset.table.column(name).type, kinds.get(name)
    if kind == "image":
        cells = table.features({name: kind})[name]
        if is_image_type(own):
            contents = (one and (one["bytes"] if isinstance(one, dict) else Path(one).read_bytes()) for one in cells)
            return pa.array([one and {"bytes": one} for one in contents], own)
        if not all(isinstance(one, str | None) for one in cells):
            raise DimlyError(f"{table.path} holds its images, where the earlier rows name files. Give their paths.")
        return pa.array([one and str(Path(one).resolve()) for one in cells], pa.string())
    if kind == "vector" and is_vector_type(own):
        return pa.array(table.features({name: kind})[name].tolist(), own)
    if kind == "number":
        mark = dataset.table.conventions.get("decimal", ".")
        return pa.array([as_text(one).replace(".", mark) or None for one in table.numbers(name).tolist()], pa.string())
    if kind == "date":
        return pa.array([None if pd.isna(one) else one.isoformat() for one in table.dates(name)], pa.string())
    is_numbered = name in dataset.table.class_names
    return pa.array(
        table.text(name) if is_numbered or name not in table.class_names else table.labels(name), pa.string()
    )


@contextmanager
def adding(inputs: Inputs, table: Table) -> Iterator[Path]:
    """The batch's file in the folder. Unless the fit with it succeeds, the folder is left as it was."""
    folder, dataset = inputs.folder.path / _FOLDER, inputs.dataset
    names = [name for name in dataset.table.names if name in table.names]
    content = pa.table({name: _as_the_job_writes(dataset, inputs.kinds, table, name) for name in names})
    folder.mkdir(exist_ok=True)
    numbers = [int(found[0]) for one in folder.iterdir() if (found := re.match(r"\d+", one.name))]
    path = folder / f"{max(numbers, default=1) + 1}-{table.path.stem[:80]}.parquet"
    try:
        with replacing(path) as temporary:
            pyarrow.parquet.write_table(content, temporary)
        shutil.copyfile(inputs.folder.path / "model.dimly", _earlier_model(path))
        yield path
    except BaseException:
        if path.name not in (inputs.folder.path / "job.toml").read_text("utf-8"):
            for one in (path, _earlier_model(path)):
                one.unlink(missing_ok=True)
            if not any(folder.iterdir()):
                folder.rmdir()
        raise
    for older in map(Path, inputs.job.batches):
        if older.resolve().parent == folder.resolve():
            _earlier_model(older).unlink(missing_ok=True)


def _earlier_model(batch: Path) -> Path:
    return batch.with_suffix(".dimly")


def batches_of(dataset: Dataset, diagnosis: Diagnosis) -> Batches | None:
    if (batch := dataset.batch) is None:
        return None
    job, earlier = dataset.job, None
    rows = np.intersect1d(diagnosis.standing.sample.checked, np.flatnonzero(batch == batch.max()))
    if len(rows) and (path := _earlier_model(Path(job.batches[-1]))).exists():
        try:
            state = load(path).state_
            X = features_for(state, replace(dataset.table.take(rows), notes=[]), [])
            earlier = dict(
                zip(
                    rows.tolist(),
                    renamed(dataset, state.target.labels(state.probabilities_of(X)).astype(str)),
                    strict=True,
                )
            )
        except DimlyError as error:
            if dataset.feature_kinds():
                warn(f"The earlier model cannot be compared: {error.message}")
    return diagnosis.batches(batch, [dataset.table.path.name, *(Path(one).stem for one in job.batches)], earlier)
