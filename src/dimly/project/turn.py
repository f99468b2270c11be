"""`Turn`: one command's time on a folder, from the job that it finds to the results that it publishes."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dimly.checking.record import RECORD, Record
from dimly.errors import DimlyError, for_shell, warn
from dimly.estimators.export import check_free_for_export, is_export
from dimly.files.writing import check_not_inputs, set_aside, staged_folder
from dimly.jobs.job import Job
from dimly.jobs.job_file import as_toml, is_as_written, job_of, read_job
from dimly.jobs.options import job_from
from dimly.project.borrowed_batches import with_own_copies
from dimly.project.folder import Folder
from dimly.project.job_edits import merged, with_recorded_changes
from dimly.project.listener import Listener
from dimly.project.names import ESTIMATES, JOB, PARQUET_PREDICTIONS, PREDICTIONS, RESULTS, SUMMARY, TRANSFORMER
from dimly.project.status import read_summary


class Turn:
    """No other command runs meanwhile, but the review page or an editor may still change the job and the record.

    `job` is the folder's job as the command found it, or None.
    """

    def __init__(self, folder: Folder, listener: Listener) -> None:
        self.folder, self.path, self.listener = folder, folder.path, listener
        self._text = folder.job_text()
        self._has_comments = bool(self._text) and not is_as_written(folder.job_file)
        self.job = folder.job()

    def own_job(self) -> Job:
        """Return the folder's job, or refuse a folder that has none."""
        if self.job is None and "cluster_sizes" in read_summary(self.path):
            raise DimlyError(
                f"{self.path} holds only a clustering. Change the table, and cluster again: that replaces it all."
            )
        if self.job is None:
            raise DimlyError(
                f"{self.path} holds no finished fit. Run dimly fit with --out {for_shell(self.path)} first."
            )
        return self.job

    def requested_job(
        self, given: Job | str | os.PathLike[str] | None, options: dict[str, Any], is_fit: bool = True
    ) -> Job:
        """Return the job that a command asks for: a job file with options on top, and the folder's own changes."""
        if isinstance(given, str | os.PathLike):
            if self.job is not None and Path(given).resolve() == self.folder.job_file.resolve():
                return job_from(options, self.job, folders_are_classes=is_fit)
            given = read_job(Path(given))
        job = with_own_copies(job_from(options, given, folders_are_classes=is_fit), self.path)
        return with_recorded_changes(job, Record(self.path / RECORD).read(), self.path, self.job)

    def check_not_overwritten(self, job: Job) -> None:
        """Refuse a job whose inputs the results would replace."""
        check_not_inputs((self.path / name for name in (*RESULTS, *ESTIMATES, JOB)), job.inputs)
        if job.model.tune:
            check_free_for_export(self.path / TRANSFORMER)
        if isinstance(job.model.embed, str) and Path(job.model.embed).resolve() == (self.path / TRANSFORMER).resolve():
            raise DimlyError(f"{job.model.embed} is a result, which the next fit replaces. Copy it, and name the copy.")

    def text_of(self, job: Job) -> bytes:
        """Return the job file for a job. A file with the user's own comments is kept while it means the same."""
        if self._has_comments and (old := self.job) is not None and old.columns.items() <= job.columns.items():
            completed = old.with_keys(answers=[], record=job.record, columns=job.columns)
            if as_toml(completed, self.path) == as_toml(job, self.path):
                return self._text
        return as_toml(job, self.path).encode()

    @contextmanager
    def publishing(self) -> Iterator[tuple[Path, Callable[[], None]]]:
        """Yield a scratch folder whose files replace all results at the end, and a function that takes the lock.

        The lock is then held until the new results are in place.
        """
        was_parquet = (self.path / SUMMARY).exists() and not (self.path / PREDICTIONS).exists()
        replaced = [*RESULTS, *[PARQUET_PREDICTIONS] * was_parquet, *[TRANSFORMER] * is_export(self.path / TRANSFORMER)]
        with ExitStack() as until_published, staged_folder(self.path, replaced) as stage:
            yield stage, lambda: until_published.enter_context(self.folder.changing())
            replaced += [path.name for path in stage.iterdir() if path.name not in replaced]
            until_published.enter_context(self.folder.changing())

    def stage_job(self, job: Job, stage: Path) -> Job:
        """Under the lock, stage the fitted job with any change that its file has had meanwhile. Return that job."""
        text, now = self.text_of(job), self.folder.job_text()
        if now and now != self._text:
            try:
                tables = ((self.job or Job()).as_table(), job.as_table(), read_job(self.folder.job_file).as_table())
                job = job_of(merged(*tables), str(self.folder.job_file))
            except DimlyError as error:
                warn(f"{error.message} That edit, from while this fit ran, is now {set_aside(self.folder.job_file)}.")
                now = b""
            else:
                warn(
                    f"{self.folder.job_file} changed while this fit ran. To use that, run: "
                    f"dimly update {for_shell(self.path)}"
                )
                text = as_toml(job, self.path).encode()
        if now and now != text and not is_as_written(self.folder.job_file):
            earlier = set_aside(self.folder.job_file, keep=True)
            warn(f"{self.folder.job_file} is written anew. The one with your own comments is now {earlier}.")
        (stage / JOB).write_bytes(text)
        return job
