"""Locks a project folder, and writes to its job file and its record."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from dimly.checking.checks import Checks
from dimly.checking.events import Copy, digest_of
from dimly.checking.record import ANSWERS, RECORD
from dimly.errors import DimlyError, short_repr, warn
from dimly.files.writing import check_is_folder, move_to_backup, write_durably
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.job_file import as_toml, has_default_layout, read_job
from dimly.jobs.stamps import quick_fingerprint
from dimly.project.job_edits import edit_event, sync_history_with_job
from dimly.project.names import JOB, SUMMARY
from dimly.project.status import parse_job_toml

# Seconds between two attempts to acquire a lock.
_POLL_INTERVAL = 0.005


class Folder:
    """Locked access to a project folder's job file and record, with a cache of the job's inputs.

    There are two locks. The write lock (`changing`) guards the job, the record and the results. It is held only during
    a write, so the review page never waits for a fit. The command lock (`command_lock`) is held for a whole command, so
    that commands run one after the other.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.job_file = path, path / JOB
        self._write_lock, self._command_lock = (
            FileLock(path.absolute() / name) for name in (".dimly.lock", ".dimly-turn.lock")
        )
        # The inputs last read (or the error from reading them), with the job and the file stamps at that time.
        self._cached: Inputs | DimlyError | None = None
        self._cached_job, self._cached_stamps = Job(), list[str]()
        self._cached_text = b""

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the write lock on the job, the record and the results. The lock is reentrant within a thread."""
        with self._hold_lock(self._write_lock):
            yield

    @contextmanager
    def command_lock(self, when_busy: Callable[[str], None]) -> Iterator[None]:
        """Hold the command lock during the block, waiting for any other command on this folder to end.

        `when_busy` is called with a message if there is a wait. Staging folders left by killed commands are removed. If
        the block fails, the lock files and empty folders that it created are removed too.
        """
        check_is_folder(self.path)
        ancestors = self.path.absolute(), *self.path.absolute().parents
        new_folders = list(takewhile(lambda place: not place.exists(), ancestors))
        new_locks = [
            path for lock in (self._write_lock, self._command_lock) if not (path := Path(lock.lock_file)).exists()
        ]
        try:
            with self._hold_lock(
                self._command_lock, lambda: when_busy(f"Waiting for another command on {self.path} to end.")
            ):
                for leftover in self.path.glob(".dimly-" + "[0-9a-f]" * 8):
                    shutil.rmtree(leftover, ignore_errors=True)
                yield
        except BaseException:
            with suppress(OSError):
                for path in new_locks:
                    path.unlink(missing_ok=True)
                for path in new_folders:
                    path.rmdir()
            raise

    @contextmanager
    def _hold_lock(self, lock: BaseFileLock, when_busy: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Hold a file lock during the block. If it is taken, call `when_busy` and wait for it."""
        try:
            try:
                lock.acquire(timeout=0)
            except Timeout:
                when_busy()
                lock.acquire(poll_interval=_POLL_INTERVAL)
        except OSError as error:
            raise DimlyError(
                f"Cannot write to {self.path}: {error.strerror}. Check the folder and its space."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def job_text(self) -> bytes:
        """Return the job file's bytes, which are empty if there is no job file."""
        return self.job_file.read_bytes() if self.job_file.is_file() else b""

    def job(self) -> Job | None:
        """Read and return the folder's job, or None if there is no job file."""
        return read_job(self.job_file) if self.job_file.is_file() else None

    def read_inputs(self, job: Job, may_lack_labels: bool = False) -> Inputs:
        """Read a job's files and this folder's record, and return them as `Inputs`.

        If the folder's record has gone missing, warn; or raise DimlyError if it held the only labels.
        """
        record = self.path / RECORD
        if not record.exists() and parse_job_toml(self.job_text()).get("record") == RECORD:
            if not (job.source or may_lack_labels or (self.path / ANSWERS).exists()):
                raise DimlyError(f"{record} is missing, and it held all that was known of the labels. Restore it.")
            warn(
                f"{record} is missing. Answers, their sampling probabilities and kept keywords are restored from its "
                "CSV copies, but a language model's replies, forgotten rows and the proof of a goal are not. "
                "Restore it, if you can."
            )
        return Inputs(job, self.path, may_lack_labels)

    def inputs(self) -> Inputs:
        """Return the inputs of the folder's job, reading them again only if a file or the job has changed.

        A change of the goal alone needs no new read. A DimlyError from reading is cached too, and raised each time.
        """
        text = self.job_text()
        job = self._cached_job if text and text == self._cached_text else read_job(self.job_file)
        stamps = self._stamps(job)
        is_same_but_for_goal = self._cached_job.with_keys(goal=job.goal) == job and stamps == self._cached_stamps
        if is_same_but_for_goal and isinstance(self._cached, Inputs):
            self._cached.job = self._cached.job.with_keys(goal=job.goal)
        elif not (is_same_but_for_goal and text == self._cached_text):
            try:
                self._cached = self.read_inputs(job)
            except DimlyError as error:
                self._cached = error
        self._cached_job, self._cached_stamps, self._cached_text = job, stamps, text
        if not isinstance(self._cached, Inputs):
            raise DimlyError(str(self._cached and self._cached.message))
        return self._cached

    def _stamps(self, job: Job) -> list[str]:
        """Return the size and modification time of each input file and of `summary.json`."""
        # A new summary means that a command has ended, and it may have added replies or forgotten rows.
        return [quick_fingerprint(path) for path in (*job.input_paths, self.path / SUMMARY)]

    def change_job(self, edit: Callable[[Job], Job], gone: str | None = None) -> None:
        """Apply `edit` to the current job, add the change to the record, and rewrite the job file.

        Raise DimlyError, and change nothing, if the new job is invalid or still has the class `gone`. A job file with
        the user's comments is first copied to `earlier/`.
        """
        with self.changing():
            inputs, before = self.inputs(), self._cached_job
            job = edit(before)
            stamps = self._stamps(job)
            inputs = inputs if before.with_keys(goal=job.goal) == job else self.read_inputs(job)
            job.check_goal(classes := inputs.classes(inputs.checks.history))
            if gone in classes:
                raise DimlyError(f"{self.job_file} names {short_repr(gone)} itself. Change it there, and fit again.")
            with self.appending(inputs) as checks:
                sync_history_with_job(checks.history, self.path, before)
                checks.history.add(edit_event(before, job))
            if not has_default_layout(self.job_file):
                move_to_backup(self.job_file, keep=True)
            write_durably(self.job_file, as_toml(job, self.path).encode())
            self._cached, self._cached_job, self._cached_stamps, self._cached_text = inputs, job, stamps, b""

    @contextmanager
    def appending(self, inputs: Inputs) -> Iterator[Checks]:
        """Yield the record's `Checks` for these inputs under the write lock, and save the events added in the block.

        The record has editable copies, `answers.csv` and `kept_keywords.csv`. The user's edits to them are imported
        first, and the copies are rewritten afterwards. A failure to rewrite them is only a warning.
        """
        with self.changing():
            with inputs.record.appending() as history:
                if history.forgotten_ids - inputs.checks.history.forgotten_ids:
                    raise DimlyError(f"Rows of {self.path} have just been forgotten. Try again.")
                edited = inputs.copies.import_edits(checks := inputs.latest_checks(history))
                yield checks
            try:
                with inputs.record.appending() as history:
                    # An editor may have saved between the two transactions.
                    edited += inputs.copies.import_edits(checks := inputs.latest_checks(history))
                    self._write_copies(inputs, checks, edited)
            except (DimlyError, OSError) as error:
                warn(f"{getattr(error, 'message', error)} Nothing is lost: {inputs.record.path} has every answer.")

    def _write_copies(self, inputs: Inputs, checks: Checks, edited: list[str]) -> None:
        """Rewrite the record's CSV copies. Those that the user has `edited` are first backed up in `earlier/`."""
        for name, data in inputs.copies.contents(checks):
            path = self.path / name
            if not path.exists() or path.read_bytes() != data:
                if name in edited:
                    move_to_backup(path, keep=True)
                write_durably(path, data)
            if inputs.copies.was_edited(checks.history, name):
                checks.history.add(Copy(name, digest_of(data), time.time()))
