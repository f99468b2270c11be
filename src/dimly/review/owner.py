"""`Owner`: all that the review page may ask of a folder. `dimly.Project` is one, and the page writes nothing itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from dimly.checking.checks import Checks
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.result import Result


class Owner(Protocol):
    folder: Path

    @property
    def model(self) -> Any:
        """The saved model."""

    def inputs(self) -> Inputs:
        """Return the job's inputs: the same object, until a file or the job has changed."""

    def changing(self) -> AbstractContextManager[None]:
        """Hold the lock on the job, the record and the results."""

    def appending(self, inputs: Inputs) -> AbstractContextManager[Checks]:
        """Yield the record. What is added to it is on the disk at the end."""

    def change_job(self, edit: Callable[[Job], Job], gone: str | None = None) -> None:
        """Apply an edit to the job file as it is now. The new job must work, and lack the class `gone`."""

    def run(self, warm_start: bool = False) -> Result:
        """Fit and publish the results; or with `warm_start` refit quickly, and write nothing."""
