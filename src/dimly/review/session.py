"""`ReviewSession`: a folder under review, with its job, its record and its refits."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.checking.checks import Checks
from dimly.checking.events import Settings
from dimly.errors import DimlyError, on_command_line, shown
from dimly.features.pictures import Picture
from dimly.files.writing import set_aside, write_durably
from dimly.jobs.folder_keys import changed_keys
from dimly.jobs.goals import Goal, goal_of
from dimly.jobs.inputs import Inputs, finished_fit
from dimly.jobs.job import Job
from dimly.jobs.job_file import as_toml, is_as_written
from dimly.jobs.sheet import own_cells
from dimly.review.assessment import Task
from dimly.review.refitter import Refitter

_THUMBNAIL = 900
# Seconds for which the server stays after a finish, for the page to fetch the result.
_FAREWELL = 5


class ReviewSession:
    """Whoever reads the record holds `lock`. `evidence` is the job's own, without the answers."""

    def __init__(self, folder: Path) -> None:
        self.lock = threading.RLock()
        self._finishing, self._delivered = threading.Event(), threading.Event()
        self._outcome: dict[str, Any] = {}
        self._goal: tuple[Any, Goal | None] = None, None
        inputs, model = finished_fit(folder)
        if inputs.dataset.people is not None:
            raise DimlyError(f"The rows of {folder} stand for many people each, so they have no label to check.")
        self._start(inputs, model)
        self.texts = [name for name, kind in inputs.kinds.items() if kind == "text"]
        self.refitter.has_rows.wait()

    def _start(self, inputs: Inputs, model: Any) -> None:
        self.inputs, self.folder = inputs, inputs.folder
        with self.changing() as checks:
            inputs.bring(checks)
        self.choices = self.job.target.choices(inputs.classes(checks.history))
        self.refitter = Refitter(model, inputs.X, self._stamp, self._task)

    @property
    def job(self) -> Job:
        return self.inputs.job

    @contextmanager
    def changing(self) -> Iterator[Checks]:
        """What is added is in the record when this ends."""
        with self.lock:
            self._check_it_is_open()
            with self.folder.changing() as checks:
                yield checks
            self.evidence = self.inputs.own_evidence(checks.history)

    def _check_it_is_open(self) -> None:
        if self._finishing.is_set():
            raise DimlyError("The review is finishing. Start it again to go on.")

    def change_job(self, job: Job, gone: str | None = None) -> None:
        """The job file changes only once the new job is known to work. It must no longer have the class `gone`."""
        with self.lock:
            self._check_it_is_open()
            path, is_only_the_goal = (
                self.folder.path / "job.toml",
                self.job.with_keys(goal=job.goal).as_table() == job.as_table(),
            )
            inputs = self.inputs if is_only_the_goal else Inputs(job, path.parent)
            job.check_aims(classes := inputs.classes(inputs.checks.history))
            if gone in classes:
                raise DimlyError(f"{path} names {shown(gone)} itself. Change it there, and fit again.")
            if not is_as_written(path):
                set_aside(path)
            with self.changing() as checks:
                checks.history.add(Settings(changed_keys(self.job, job), time.time()))
            write_durably(path, as_toml(job, path.parent).encode())
            if inputs is self.inputs:
                inputs.job = job
            else:
                self.refitter.close()
                self._start(inputs, job.classifier())

    @property
    def goal(self) -> Goal | None:
        with self.lock:
            checks = self.folder.read()
            if (state := (len(checks.history.events), self.job)) != self._goal[0]:
                self._goal = state, goal_of(self.inputs, checks)
            return self._goal[1]

    def _stamp(self) -> tuple[Any, ...]:
        """What a refit depends on."""
        with self.lock:
            is_settled = (goal := self.goal) is not None and goal.settled is not None
            return self.folder.record.read().n_lessons, self.job.aims, is_settled

    def _task(self) -> Task:
        with self.lock:
            goal = self.goal
            return Task(self.inputs.supervision(self.folder.read()), self.job.aims, goal.settled if goal else None)

    def labels(self, checks: Checks) -> dict[int, str]:
        """The answers by row, under their present names."""
        labels = checks.labels
        return dict(zip(labels, self.inputs.renamed(labels.values()), strict=True))

    def known(self) -> Array:
        """Each row's exact label, or an empty text."""
        with self.lock:
            known = np.array([*self.evidence.classes, ""], dtype=object)[self.evidence.exact_labels()]
            for row, answer in self.labels(self.folder.read()).items():
                known[row] = answer or known[row]
        return np.asarray(known)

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

    def image(self, row: int, column: str) -> bytes:
        """Drawn anew, so that nothing but an image is ever served."""
        if self.inputs.kinds.get(column) != "image":
            raise DimlyError(f"{shown(column)} is no column of images.")
        return Picture(self.inputs.X[column].iloc[row], column, row).thumbnail(_THUMBNAIL)

    def status(self) -> dict[str, Any]:
        with self.lock:
            history, latest, goal = self.folder.record.read(), self.refitter.latest, self._pursued_goal()
            progress = goal.progress(latest.standing) if goal and latest.standing else None
            status = {
                "answered": sum(map(bool, history.labels.values())),
                "naming": [self.choices, self.job.other],
                "aims": self.job.aims | self.job.goal.wanted,
                "figures": latest.figures,
                "goal": progress and progress._asdict() | {"is_reached": progress.is_reached},
                "refitting": self.refitter.is_behind,
                "finishing": self._finishing.is_set(),
                "error": latest.error,
            }
        if "verdict" in (outcome := self._outcome):
            self._delivered.set()
        return status | outcome

    def _pursued_goal(self) -> Goal | None:
        """Its labels are frozen here, once the latest figures call for that. So the record has them before the page."""
        goal, latest = self.goal, self.refitter.latest
        if goal and latest.standing and not self._finishing.is_set() and (frozen := goal.to_freeze(latest.standing)):
            with self.changing() as checks:
                checks.history.add(checks.rows.frame, frozen)
        return self.goal

    def finish(self) -> None:
        with self.lock:
            self._outcome = {}
            self._finishing.set()

    def wait_and_finish(self, full_fit: Callable[[], object]) -> None:
        """Returns once the user has finished, and the fit is written."""
        while "verdict" not in self._outcome:
            if not self._finishing.wait(0.2):
                continue
            try:
                full_fit()
            except DimlyError as error:
                self._outcome = {"error": on_command_line(error)}
                self._finishing.clear()
            else:
                summary = json.loads((self.folder.path / "summary.json").read_bytes())
                shown_keys = ("colour", "tag", "lead", "advice", "rest", "warnings", "notes")
                verdict = {key: summary[key] for key in shown_keys if key in summary}
                self._outcome = {"verdict": verdict, "folder": str(self.folder.path)}
        self._delivered.wait(_FAREWELL)
        time.sleep(0.2)

    def close(self) -> None:
        self.refitter.close()
