"""The interface through which the review page reads and changes a project's folder."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from dimly.checking.checks import Checks
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.result import Result


class ReviewedProject(Protocol):
    """The operations that the review page needs from a project. `dimly.Project` implements them.

    The page writes no file itself.
    """

    folder: Path

    @property
    def model(self) -> Any:
        """The saved model."""

    def inputs(self) -> Inputs:
        """Return the job's inputs. The same object is returned until a file or the job has changed."""

    def changing(self) -> AbstractContextManager[None]:
        """Return a context manager that holds the lock on the job, the record and the results."""

    def appending(self, inputs: Inputs) -> AbstractContextManager[Checks]:
        """Return a context manager that yields the record's `Checks`, and saves the events added to them on exit."""

    def change_job(self, edit: Callable[[Job], Job], gone: str | None = None) -> None:
        """Apply an edit to the current job file. The edited job must be valid, and must not have the class `gone`."""

    def run(self, warm_start: bool = False) -> Result:
        """Fit and publish the results or, with `warm_start`, refit quickly and write nothing."""
