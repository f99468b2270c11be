"""Rows that are added to a finished fit. Its folder keeps each batch, and the model from before the last."""

import re
import shutil
from collections.abc import Iterator, Sequence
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
from dimly.jobs.folder_keys import BATCHES
from dimly.jobs.inputs import Inputs
from dimly.jobs.sources.cells import renamed

_TELLING = ("text", "category")


def unseen_rows(inputs: Inputs, table: Table) -> Table:
    """Those of the table that the job lacks. An export of all rows so far may repeat the others."""
    dataset, own = inputs.dataset, inputs.dataset.table
    if absent := [name for name in (*dataset.ids, *inputs.kinds) if name not in table.names]:
        raise DimlyError(f"{table.path} has no column {listed(absent)}, which the earlier rows have. Add or rename it.")
    if extra := [name for name in table.names if name not in own.names]:
        table.notes.append(f"left out, since the earlier rows lack them: {listed(extra)}")
    if lacking := [name for name in own.names if name not in table.names and dataset.roles.get(name) != "ignored"]:
        warn(f"{table.path} has no column {listed(lacking)}, so its rows have a gap there.")
    # The whole file shows its decimal mark and its order of dates better than a part.
    X = table.features(inputs.kinds, settled=True)
    at = _places_by_id(inputs, table) if dataset.ids else _places_by_content(inputs, X)
    if np.all(at >= 0):
        raise DimlyError(f"{table.path} has no row that the job lacks. Nothing was added.")
    if np.any(at >= 0):
        table.notes.append(f"left out, since the job has them already: {np.sum(at >= 0):,} row(s)")
    said = [name for name in own.names if name in table.names and inputs.kinds.get(name, "text") in _TELLING]
    if changed := [name for name in said if np.any((at >= 0) & (table.keys([name]) != own.keys([name])[at]))]:
        folder = inputs.folder.path
        warn(
            f"Rows that the job has already differ in {listed(changed)}, and stay as they were. To replace them, run: "
            f"dimly fit {table.path} --job {folder / 'job.toml'} --out {folder}"
        )
    return table.take(np.flatnonzero(at < 0))


def _places_by_id(inputs: Inputs, table: Table) -> Array:
    ids, own = inputs.dataset.ids, inputs.dataset.table
    keys = pd.Index(table.keys(ids), dtype=object)
    is_wrong = keys.isna() | (keys.duplicated() & (inputs.dataset.listed is own))
    if is_wrong.any():
        raise table.refusal(first(is_wrong), ids[-1], "is an empty or repeated id. Give each row its own.")
    at = pd.Index(own.keys(ids), dtype=object).get_indexer(keys)
    for name in (name for name, kind in inputs.kinds.items() if kind in _TELLING):
        if (differs := (at >= 0) & (table.text(name) != own.text(name)[at])).sum() > np.sum(at >= 0) / 4:
            problem = f"is the id of an earlier row with another {shown(name)}. Give the new rows ids of their own."
            raise table.refusal(first(differs), ids[-1], problem)
    return np.asarray(at)


def _places_by_content(inputs: Inputs, X: Any) -> Array:
    """A batch is there again if most of its rows are. Rows of a few categories recur by chance, unless in order."""
    at, sizes = np.full(len(X), -1), inputs.dataset.batch_sizes
    if inputs.X is None:
        return at
    own, new = (
        pd.util.hash_pandas_object(one.astype(object).map(str, na_action="ignore"), index=False)
        for one in (inputs.X, X)
    )
    for batch in (own[end - size : end] for end, size in zip(np.cumsum(sizes), sizes, strict=True) if size):
        free = new[at < 0]
        # The second copy of a row meets the second.
        copies = [pd.MultiIndex.from_arrays([one, one.groupby(one).cumcount()]) for one in (batch, free)]
        found = copies[0].get_indexer(copies[1])
        is_distinct = batch.nunique() > len(batch) / 2
        if (is_distinct and np.sum(found >= 0) > len(batch) / 2) or np.array_equal(batch, free[: len(batch)]):
            at[free.index[found >= 0]] = batch.index[found[found >= 0]]
    return at


def _has_decimals(table: Table, name: str) -> bool:
    return any(re.search(r"\d[.,]\d", cell or "") for cell in set(table.text(name)))


def _as_the_job_writes(dataset: Dataset, kinds: dict[str, str], table: Table, name: str) -> Any:
    """Whatever the new file's own decimal mark and order of dates, and wherever its images lie."""
    own, kind = dataset.table.column(name).type, kinds.get(name)
    is_plain = kind is None and name not in dataset.ids and not is_image_type(own) and name not in table.class_names
    if is_plain and dataset.table.kind(name) == table.kind(name) == "number" and _has_decimals(table, name):
        kind = "number"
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
def adding(inputs: Inputs, table: Table, votes: Sequence[Path]) -> Iterator[list[Path]]:
    """The copies of the batch and of its votes. Unless the fit with them succeeds, the folder is left as it was."""
    folder, dataset = inputs.folder.path / BATCHES, inputs.dataset
    names = [name for name in dataset.table.names if name in table.names]
    content = pa.table({name: _as_the_job_writes(dataset, inputs.kinds, table, name) for name in names})
    folder.mkdir(exist_ok=True)
    numbers = [int(found[0]) for one in folder.iterdir() if (found := re.match(r"\d+", one.name))]
    path = folder / f"{max(numbers, default=1) + 1}-{table.path.stem[:80]}.parquet"
    try:
        with replacing(path) as temporary:
            pyarrow.parquet.write_table(content, temporary)
        shutil.copyfile(inputs.folder.path / "model.dimly", _earlier_model(path))
        copies = [path.with_suffix("") / one.name for one in votes]
        for one, copy in zip(votes, copies, strict=True):
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(one, copy)
        yield [path, *copies]
    except BaseException:
        if path.name not in (inputs.folder.path / "job.toml").read_text("utf-8"):
            for one in (path, _earlier_model(path)):
                one.unlink(missing_ok=True)
            shutil.rmtree(path.with_suffix(""), ignore_errors=True)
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
