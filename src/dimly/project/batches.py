"""Adds batches of new rows to a finished fit, and measures the accuracy on each batch.

The folder stores every batch, and the model from before the latest batch for comparison.
"""

import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet

from dimly.archive import atomic_write
from dimly.diagnosis.accuracy.by_batch import BatchAccuracy
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.errors import DimlyError, shell_join, warn
from dimly.estimators.persistence import load
from dimly.estimators.predictions import drift
from dimly.files import read_votes
from dimly.files.exports.stored import serialise_votes
from dimly.files.table import Table
from dimly.files.writing import write_durably
from dimly.jobs.applying import read_features
from dimly.jobs.batches import BATCHES
from dimly.jobs.dataset import Dataset, locating_errors
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.new_batch import batch_content, unseen_rows, votes_by_id
from dimly.jobs.sources.cells import apply_renames
from dimly.jobs.sources.voters import VotesSpec
from dimly.monitoring.drift import Drift
from dimly.project.command_context import CommandContext
from dimly.project.names import MODEL


@contextmanager
def adding_batch(context: CommandContext, job: Job, data: Path, votes: Sequence[Path], reading: Job) -> Iterator[Job]:
    """Store a file's new rows and their votes as a batch, and yield the job with that batch added.

    If the block fails before it has published that job, the batch is removed again. `reading` holds the options for
    reading the new file, where they differ from the job's. If the new rows have drifted, accuracy is measured from this
    batch on.
    """
    if not job.data or job.is_partitioned:
        fix = f"Put the file into {job.data}, and run" if job.data else "Add a file of votes with --votes FILE to"
        raise DimlyError(
            f"The rows of {context.path} come from no single table. {fix}: dimly update {shell_join(context.path)}"
        )
    if data.resolve() == Path(job.data).resolve():
        raise DimlyError(
            f"{data} is the job's own table. To fit it as it is now, run: dimly update {shell_join(context.path)}"
        )
    # The run that follows reads the inputs again, and raises their warnings then.
    with warnings.catch_warnings(action="ignore"):
        inputs = context.folder.read_inputs(job)
    table, batch_drift = _read_batch(context, inputs, data, reading)
    context.listener.batch_read(table, len(inputs.rows), batch_drift)
    path = _new_batch_path(context.path / BATCHES, data)
    # Name the id columns explicitly, so that a column that was only detected as the id stays the id.
    job = job.with_keys(id=inputs.dataset.ids, batches=[*job.batches, str(path)])
    job = job.with_keys(measured_from=len(job.batches)) if batch_drift is not None and batch_drift.shifted else job
    try:
        with atomic_write(path) as temporary:
            pyarrow.parquet.write_table(batch_content(inputs, table), temporary)
        if (context.path / MODEL).exists():
            shutil.copyfile(context.path / MODEL, _earlier_model_path(path))
        yield job.with_keys(source=[*job.source, *_store_votes(job, inputs, votes, path.with_suffix(""))])
    except BaseException:
        if path.name.encode() not in context.folder.job_text():
            _remove_batch(path)
        raise
    for older in path.parent.glob("*.dimly"):
        if older != _earlier_model_path(path):
            older.unlink()


def _read_batch(context: CommandContext, inputs: Inputs, data: Path, reading: Job) -> tuple[Table, Drift | None]:
    """Return the file's rows that the job does not have yet, and their drift from the saved model's training rows.

    The drift is None if there is no saved model, or if its features are not all in the file.
    """
    job, model = inputs.job, load(context.path / MODEL) if (context.path / MODEL).exists() else None
    job = job.with_keys(read=job.read.model_copy(update=reading.read.as_table()), where=job.where | reading.where)
    table = job.load_table(str(data)).with_case_of(inputs.dataset.table.names)
    table = unseen_rows(inputs, replace(table, conventions=dict(inputs.dataset.table.conventions)))
    if model is None or not inputs.kinds or not set(model.state_.encoder.names or ["?"]) <= set(table.names):
        return table, None
    with locating_errors(table):
        return table, drift(model, read_features(model.state_, table, []))


def _new_batch_path(folder: Path, data: Path) -> Path:
    """Return the path for a new batch, with the next free number. The original table counts as number 1."""
    folder.mkdir(exist_ok=True)
    numbers = [int(digits[0]) for path in folder.iterdir() if (digits := re.match(r"\d+", path.name))]
    return folder / f"{max(numbers, default=1) + 1}-{data.stem[:80]}.parquet"


def _store_votes(job: Job, inputs: Inputs, files: Sequence[Path], folder: Path) -> list[VotesSpec]:
    """Store each file's votes in `folder`, keyed by the job's ids, and return the sources that read the copies."""
    specs, dataset = list[VotesSpec](), None
    for path in files:
        if not job.id or not {*read_votes(path, known_columns=job.id, missing="").key} - {"row"}:
            raise DimlyError(
                f"{path} must name its rows by the job's ids. Or put the votes in columns of the new rows."
            )
        dataset = dataset or Dataset(job, history=inputs.checks.history)
        export = votes_by_id(dataset, read_votes(path, job.read_options(VotesSpec()), known_columns=job.id))
        folder.mkdir(exist_ok=True)
        is_taken = (folder / f"{path.stem}.json").exists()
        write_durably(copy := folder / f"{path.stem}{f'-{len(specs) + 1}' * is_taken}.json", serialise_votes(export))
        specs.append(VotesSpec(file=str(copy), classes=job.classes))
    return specs


def _remove_batch(batch: Path) -> None:
    """Delete a batch's rows, votes and earlier model, and the folder of batches if it is then empty."""
    for path in (batch, _earlier_model_path(batch)):
        path.unlink(missing_ok=True)
    shutil.rmtree(batch.with_suffix(""), ignore_errors=True)
    with suppress(OSError):
        batch.parent.rmdir()


def _earlier_model_path(batch: Path) -> Path:
    """Return the path of the model that was saved before this batch was added."""
    return batch.with_suffix(".dimly")


def accuracy_by_batch(dataset: Dataset, diagnosis: Diagnosis) -> BatchAccuracy | None:
    """Return each batch's accuracy, or None if no batch has been added.

    The model is also compared with the model from before the latest batch, on that batch's checked rows.
    """
    if (batch := dataset.batch) is None:
        return None
    job, earlier_labels = dataset.job, None
    rows = np.intersect1d(diagnosis.snapshot.sample.checked, np.flatnonzero(batch == batch.max()))
    if len(rows) and (path := _earlier_model_path(Path(job.batches[batch.max() - 1]))).exists():
        try:
            state = load(path).state_
            X = read_features(state, replace(dataset.table.take(rows), notes=[]), [])
            labels = apply_renames(dataset, state.target.labels(state.probabilities_of(X)).astype(str))
            earlier_labels = dict(zip(rows.tolist(), labels, strict=True))
        except DimlyError as error:
            if dataset.feature_kinds():
                warn(f"The earlier model cannot be compared: {error.message}")
    names = [dataset.table.path.name, *(Path(name).stem for name in job.batches)]
    return diagnosis.batches(batch, names[: batch.max() + 1], earlier_labels)
