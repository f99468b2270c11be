"""Resolves the job that a command should run, and stages the command's results for publishing."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dimly.checking.record import RECORD, Record
from dimly.errors import DimlyError, shell_join, warn
from dimly.estimators.export import check_free_for_export, is_export
from dimly.files.writing import check_not_inputs, move_to_backup, staged_folder
from dimly.jobs.job import Job
from dimly.jobs.job_file import as_toml, has_default_layout, parse_job, read_job
from dimly.jobs.options import job_from_options
from dimly.project.borrowed_batches import with_local_copies
from dimly.project.folder import Folder
from dimly.project.job_edits import three_way_merge, with_recorded_changes
from dimly.project.listener import Listener
from dimly.project.names import ESTIMATES, JOB, PARQUET_PREDICTIONS, PREDICTIONS, RESULTS, SUMMARY, TRANSFORMER
from dimly.project.status import read_summary


class CommandContext:
    """The context of one command on a project folder, from reading its job to publishing its results.

    A command that writes holds the command lock, so no other command runs meanwhile. The review page or an editor may
    still change the job and the record. `job` is the folder's job when the command began, or None.
    """

    def __init__(self, folder: Folder, listener: Listener) -> None:
        self.folder, self.path, self.listener = folder, folder.path, listener
        self._text = folder.job_text()
        self._has_comments = bool(self._text) and not has_default_layout(folder.job_file)
        self.job = folder.job()

    def require_job(self) -> Job:
        """Return the folder's job, or raise DimlyError if it has none."""
        if self.job is None and "cluster_sizes" in read_summary(self.path):
            raise DimlyError(
                f"{self.path} holds only a clustering. To update it, change the table and run dimly cluster again."
            )
        if self.job is None:
            raise DimlyError(
                f"{self.path} holds no finished fit. Run dimly fit with --out {shell_join(self.path)} first."
            )
        return self.job

    def requested_job(
        self, base: Job | str | os.PathLike[str] | None, options: dict[str, Any], is_fit: bool = True
    ) -> Job:
        """Return the job that a command should run: a job or job file, with the command's options applied.

        Unless the job file is the folder's own, the changes recorded in the folder (review page edits and added
        batches) are applied too. With `is_fit`, the subfolder names of an image folder are read as labels.
        """
        if isinstance(base, str | os.PathLike):
            if self.job is not None and Path(base).resolve() == self.folder.job_file.resolve():
                return job_from_options(options, self.job, folders_are_classes=is_fit)
            base = read_job(Path(base))
        job = with_local_copies(job_from_options(options, base, folders_are_classes=is_fit), self.path)
        return with_recorded_changes(job, Record(self.path / RECORD).read(), self.path, self.job)

    def check_not_overwritten(self, job: Job) -> None:
        """Raise DimlyError if publishing the results would overwrite one of the job's inputs."""
        check_not_inputs((self.path / name for name in (*RESULTS, *ESTIMATES, JOB)), job.input_paths)
        if job.model.tune:
            check_free_for_export(self.path / TRANSFORMER)
        if isinstance(job.model.embed, str) and Path(job.model.embed).resolve() == (self.path / TRANSFORMER).resolve():
            raise DimlyError(f"{job.model.embed} is a result, which the next fit replaces. Copy it, and name the copy.")

    def job_file_content(self, job: Job) -> bytes:
        """Return the content of the job file to write for `job`.

        An existing file with the user's comments is kept as it is if it describes the same job.
        """
        if self._has_comments and (old := self.job) is not None and old.columns.items() <= job.columns.items():
            completed = old.with_keys(answers=[], record=job.record, columns=job.columns)
            if as_toml(completed, self.path) == as_toml(job, self.path):
                return self._text
        return as_toml(job, self.path).encode()

    @contextmanager
    def publishing(self) -> Iterator[tuple[Path, Callable[[], None]]]:
        """Yield a staging folder and a function that takes the write lock, then publish the staged files.

        When the block ends without error, the staged files replace all previous results together. The lock is taken
        then at the latest, and is held until the new results are in place.
        """
        was_parquet = (self.path / SUMMARY).exists() and not (self.path / PREDICTIONS).exists()
        replaced = [*RESULTS, *[PARQUET_PREDICTIONS] * was_parquet, *[TRANSFORMER] * is_export(self.path / TRANSFORMER)]
        with ExitStack() as until_published, staged_folder(self.path, replaced) as stage:
            yield stage, lambda: until_published.enter_context(self.folder.changing())
            replaced += [path.name for path in stage.iterdir() if path.name not in replaced]
            until_published.enter_context(self.folder.changing())

    def stage_job(self, job: Job, stage: Path) -> Job:
        """Write the job file into `stage`, merged with any edits made during the fit, and return the merged job.

        The caller holds the write lock. An invalid edit is moved to `earlier/`, and a file whose comments would be lost
        is copied there.
        """
        text, current_text = self.job_file_content(job), self.folder.job_text()
        if current_text and current_text != self._text:
            try:
                tables = ((self.job or Job()).as_table(), job.as_table(), read_job(self.folder.job_file).as_table())
                job = parse_job(three_way_merge(*tables), str(self.folder.job_file))
            except DimlyError as error:
                backup = move_to_backup(self.folder.job_file)
                warn(f"{error.message} That edit was made while this fit ran, and is now {backup}.")
                current_text = b""
            else:
                warn(
                    f"{self.folder.job_file} changed while this fit ran. To use the change, run: "
                    f"dimly update {shell_join(self.path)}"
                )
                text = as_toml(job, self.path).encode()
        if current_text and current_text != text and not has_default_layout(self.folder.job_file):
            backup = move_to_backup(self.folder.job_file, keep=True)
            warn(f"{self.folder.job_file} was rewritten. The version with your comments is now {backup}.")
        (stage / JOB).write_bytes(text)
        return job
