"""Implements `dimly update`: refits a project with new rows, votes or answers, or without forgotten rows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from dimly.errors import DimlyError, did_you_mean, short_repr
from dimly.jobs.job import Job
from dimly.jobs.keys import ReadKeys
from dimly.jobs.options import job_from_options
from dimly.jobs.result import Result
from dimly.project import forgetting, running
from dimly.project.batches import adding_batch
from dimly.project.command_context import CommandContext


def run_job(
    context: CommandContext, job: Job, scheduler: str | None = None, checkpoint: Any = None, quiet: bool = False
) -> Result:
    """Run a job in this process, or on Dask if its rows are a Parquet folder or a scheduler or checkpoint is given."""
    if scheduler is None and checkpoint is None and not job.is_partitioned:
        return running.run(context, job, quiet=quiet)
    from dimly.project import partitioned

    return partitioned.run(context, job, scheduler or None, checkpoint)


def update(
    context: CommandContext, data: Any, votes: Any, answers: Any, forget: Any, reading: dict[str, Any]
) -> Result:
    """Erase the rows in `forget` or add the new rows in `data`, then refit and return the result.

    `reading` holds the options for reading `data`. `votes` are stored with the batch if there is `data`, and otherwise
    become sources of the job.
    """
    _check_reading(reading, data)
    job = job_from_options({"answers": answers, "votes": votes if data is None else ()}, context.require_job())
    if forget is not None:
        if data is not None:
            raise DimlyError("One update cannot both forget and add rows. Do it in two updates, one after the other.")
        forgetting.forget(context, job, forget)
    if data is None:
        return run_job(context, job)
    files = [Path(name) for name in ([votes] if isinstance(votes, str | os.PathLike) else votes)]
    with _as_file(data) as path, adding_batch(context, job, path, files, job_from_options(reading)) as job:
        return running.run(context, job)


def _check_reading(reading: dict[str, Any], data: Any) -> None:
    """Raise DimlyError if an option is not one for reading files, or is given without `data`."""
    known = ["where", *ReadKeys.model_fields]
    for name in (name for name, value in reading.items() if value not in (None, ())):
        if name not in known:
            raise DimlyError(
                f"update has no option {short_repr(name)}. {did_you_mean(name, known)} For others, use fit."
            )
        if data is None:
            raise DimlyError(f"--{name.replace('_', '-')} says how to read DATA, and there is none. Leave it out.")


@contextmanager
def _as_file(data: Any) -> Iterator[Path]:
    """Yield `data` as a path. A data frame is written to a temporary Parquet file first."""
    if not isinstance(data, pd.DataFrame):
        yield Path(data)
        return
    with TemporaryDirectory() as folder:
        data.rename(columns=str).to_parquet(path := Path(folder, "rows.parquet"), index=False)
        yield path
