"""`ReviewSession`: a project under review. It follows the folder as other commands change it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.checking.checks import Checks
from dimly.checking.rows import hashes_in
from dimly.diagnosis.comparison import Comparison
from dimly.errors import DimlyError, on_command_line, shown
from dimly.features.pictures import Picture
from dimly.jobs.comparing import StandingComparison, recorded_comparison
from dimly.jobs.goals import Goal, goal_of
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.result import Result
from dimly.jobs.sheet import own_cells
from dimly.kinds.keywords import PhraseFinder
from dimly.review.assessment import Assessment
from dimly.review.owner import Owner
from dimly.review.refitter import Refitter

_THUMBNAIL = 900
# Seconds for which the server stays after a finish, for the page to fetch the result.
_FAREWELL = 5


class ReviewSession:
    """Whoever reads the record holds `lock`. `evidence` is the job's own, without the answers.

    The page names rows by their position. `numbering` goes up whenever positions come to mean other rows.
    """

    def __init__(self, project: Owner) -> None:
        self.project, self.lock, self.numbering = project, threading.RLock(), 0
        self._finishing, self._delivered = threading.Event(), threading.Event()
        self._outcome: dict[str, Any] = {}
        self._goal: tuple[Any, Goal | None] = None, None
        self._compared: tuple[Any, StandingComparison | None] = None, None
        self._problem = ""
        self.inputs = project.inputs()
        if self.inputs.dataset.people is not None:
            raise DimlyError(
                f"The rows of {project.folder} stand for many people each, so they have no label to check."
            )
        self._adopt(self.inputs)
        self.refitter = Refitter(project, self._stamp)
        self.refitter.has_rows.wait()

    def refresh(self) -> None:
        """Take up any change of the job, the table or the batches. Inputs that cannot be read change nothing."""
        with self.lock:
            try:
                if not self._finishing.is_set() and (inputs := self.project.inputs()) is not self.inputs:
                    self._adopt(inputs)
                self._problem = ""
            except DimlyError as error:
                self._problem = on_command_line(error)

    def _adopt(self, inputs: Inputs) -> None:
        with self.project.appending(inputs) as checks:
            inputs.bring(checks)
        self.numbering += inputs is not self.inputs and not _only_grew(self.inputs, inputs)
        self.inputs, self.evidence, self._goal = inputs, inputs.own_evidence(checks.history), (None, None)
        self.choices = self.job.target.choices(inputs.classes(checks.history))
        self.texts = [name for name, kind in inputs.kinds.items() if kind == "text"]
        for name in ("summaries", "phrase_finder"):
            vars(self).pop(name, None)

    @property
    def job(self) -> Job:
        return self.inputs.job

    @property
    def latest(self) -> Assessment:
        """The last refit's findings, unless they are about other rows or classes than the present ones."""
        latest = self.refitter.latest
        return latest if latest.about in (None, self.inputs.digest_of_rows) else Assessment({}, error=latest.error)

    def checks(self) -> Checks:
        """Return the record as it is now."""
        return self.inputs.latest_checks()

    @contextmanager
    def appending(self) -> Iterator[Checks]:
        """Yield the record. What is added is on the disk when this ends."""
        with self.lock:
            self._check_it_is_open()
            with self.project.appending(self.inputs) as checks:
                yield checks
            self.evidence = self.inputs.own_evidence(checks.history)

    @contextmanager
    def editing_job(self) -> Iterator[None]:
        """Keep every other writer out, so that `job` is what the job file holds."""
        with self.lock, self.project.changing():
            self._check_it_is_open()
            self.refresh()
            yield

    def change_job(self, edit: Callable[[Job], Job], gone: str | None = None) -> None:
        """Have the project apply an edit to its job, which must then lack the class `gone`."""
        self.project.change_job(edit, gone)
        self.refresh()

    def _check_it_is_open(self) -> None:
        if self._finishing.is_set():
            raise DimlyError("The review is finishing. Start it again to go on.")

    @property
    def goal(self) -> Goal | None:
        with self.lock:
            checks = self.checks()
            if (state := (len(checks.history.events), self.job)) != self._goal[0]:
                self._goal = state, goal_of(self.inputs, checks)
            return self._goal[1]

    @property
    def compared(self) -> StandingComparison | None:
        """The folder's comparison of two voters, after the very last answer."""
        with self.lock:
            checks = self.checks()
            if (state := (len(checks.history.events), id(self.inputs))) != self._compared[0]:
                self._compared = state, recorded_comparison(self.inputs, checks, self.evidence)
            return self._compared[1]

    def _stamp(self) -> tuple[Any, ...]:
        """Return what a refit depends on."""
        with self.lock:
            self.refresh()
            is_settled = (goal := self.goal) is not None and goal.settled is not None
            return id(self.inputs), self.inputs.record.read().n_lessons, self.job.aims, is_settled

    def labels(self, checks: Checks) -> dict[int, str]:
        """Return the answers by row, under their present names."""
        labels = checks.labels
        return dict(zip(labels, self.inputs.renamed(labels.values()), strict=True))

    def known(self) -> Array:
        """Return each row's exact label, or an empty text."""
        with self.lock:
            known = np.array([*self.evidence.classes, ""], dtype=object)[self.evidence.exact_labels()]
            for row, answer in self.labels(self.checks()).items():
                known[row] = answer or known[row]
        return np.asarray(known)

    def present_labels(self) -> Array:
        """Return each row's exact label, or else the last refit's. Before any refit that is an empty text."""
        known, guessed = self.known(), self.latest.labels
        return known if guessed is None else np.where(known == "", guessed[: len(known)], known)

    def name_of(self, row: int) -> str:
        return " / ".join(self.inputs.rows.cells(row))

    @cached_property
    def summaries(self) -> Array:
        """Each row's texts, or else all its cells."""
        own = own_cells(self.inputs, rows := np.arange(len(self.inputs.rows)))
        columns = [own[name] for name in self.texts if name in own] or [
            [f"{name}: {cell}" for cell in cells] for name, cells in own.items()
        ]
        return np.array([" · ".join(one[row] for one in columns) for row in rows], dtype=object)

    @cached_property
    def phrase_finder(self) -> PhraseFinder:
        if not self.texts:
            raise DimlyError("These rows have no free text for a keyword to match.")
        return PhraseFinder(self.inputs.X[self.texts][: len(self.inputs.rows)])

    def image(self, row: int, column: str) -> bytes:
        """Return a row's image, drawn anew so that nothing but an image is ever served."""
        if self.inputs.kinds.get(column) != "image":
            raise DimlyError(f"{shown(column)} is no column of images.")
        return Picture(self.inputs.X[column].iloc[row], column, row).thumbnail(_THUMBNAIL)

    def status(self) -> dict[str, Any]:
        with self.lock:
            history, latest, goal = self.inputs.record.read(), self.latest, self._pursued_goal()
            progress = goal.progress(latest.standing) if goal and latest.standing else None
            status = {
                "answered": sum(map(bool, history.labels.values())),
                "naming": [self.choices, self.job.other, self.numbering],
                "aims": self.job.aims | self.job.goal.wanted,
                "figures": latest.figures,
                "goal": progress and progress._asdict() | {"is_reached": progress.is_reached},
                "comparison": (compared := self.compared) and _for_the_page(compared.comparison),
                "refitting": self.refitter.is_behind,
                "finishing": self._finishing.is_set(),
                "error": self._problem or latest.error,
            }
        if "verdict" in (outcome := self._outcome):
            self._delivered.set()
        return status | outcome

    def _pursued_goal(self) -> Goal | None:
        """Return the goal, and first freeze its labels in the record if the latest figures call for that."""
        goal, latest = self.goal, self.latest
        if goal and latest.standing and not self._finishing.is_set() and (frozen := goal.to_freeze(latest.standing)):
            with self.appending() as checks:
                checks.history.add(checks.rows.frame, frozen)
        return self.goal

    def finish(self) -> None:
        with self.lock:
            self._outcome = {}
            self._finishing.set()

    def wait_and_finish(self, when_fitted: Callable[[Result], None]) -> Result:
        """Wait until the user finishes, run the project, and return the result once the page has shown it."""
        while True:
            if not self._finishing.wait(0.2):
                continue
            try:
                result = self.project.run()
                break
            except DimlyError as error:
                self._outcome = {"error": on_command_line(error)}
                self._finishing.clear()
        shown_keys = ("colour", "tag", "sizes", "lead", "confusion", "advice", "rest", "warnings", "notes")
        verdict = {key: result.summary[key] for key in shown_keys if key in result.summary}
        self._outcome = {"verdict": verdict, "folder": str(self.project.folder)}
        when_fitted(result)
        self._delivered.wait(_FAREWELL)
        time.sleep(0.2)
        return result

    def close(self) -> None:
        self.refitter.close()


def _for_the_page(comparison: Comparison) -> dict[str, Any]:
    words = {name: getattr(comparison, name) for name in ("a", "b", "sentence", "advice", "is_open")}
    return comparison.summary() | words


def _only_grew(old: Inputs, new: Inputs) -> bool:
    """Return whether every old row still has its position."""
    return np.array_equal(hashes_in(old.rows.frame), hashes_in(new.rows.frame)[:, : len(old.rows)])
