"""The server's state for a project under review, which follows the folder as other commands change it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.checking.checks import Checks
from dimly.checking.rows import frame_hashes
from dimly.diagnosis.comparison import Comparison
from dimly.errors import DimlyError, cli_message, short_repr
from dimly.features.pictures import Picture
from dimly.jobs.comparing import CurrentComparison, recorded_comparison
from dimly.jobs.goals import Goal, goal_of
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.result import Result
from dimly.jobs.sheet import content_cells
from dimly.kinds.keywords import PhraseFinder
from dimly.review.assessment import Assessment
from dimly.review.owner import ReviewedProject
from dimly.review.refitter import Refitter

# The longest side of an image on the page.
_THUMBNAIL_PIXELS = 900
# How long the server waits after the final fit for the page to fetch the result.
_FINISH_GRACE_SECONDS = 5


class ReviewSession:
    """A project under review: its current inputs and record, and the background refits.

    Hold `lock` while reading the record. `evidence` is the job's evidence without the answers, `choices` has the
    classes to choose from, and `text_columns` names the text columns.

    The page refers to rows by position. `numbering` goes up whenever the positions come to mean different rows.
    """

    def __init__(self, project: ReviewedProject) -> None:
        self.project, self.lock, self.numbering = project, threading.RLock(), 0
        self._finishing, self._delivered = threading.Event(), threading.Event()
        self._outcome: dict[str, Any] = {}
        self._goal: tuple[Any, Goal | None] = None, None
        self._compared: tuple[Any, CurrentComparison | None] = None, None
        self._problem = ""
        self.inputs = project.inputs()
        if self.inputs.dataset.people is not None:
            raise DimlyError(
                f"The rows of {project.folder} each stand for many people, so no row has a single label to check."
            )
        self._switch_inputs(self.inputs)
        self.refitter = Refitter(project, self._stamp)
        self.refitter.has_rows.wait()

    def refresh(self) -> None:
        """Reload the inputs if the job, the table or the batches have changed.

        If they cannot be read, the old inputs are kept and the status reports the error.
        """
        with self.lock:
            try:
                if not self._finishing.is_set() and (inputs := self.project.inputs()) is not self.inputs:
                    self._switch_inputs(inputs)
                self._problem = ""
            except DimlyError as error:
                self._problem = cli_message(error)

    def _switch_inputs(self, inputs: Inputs) -> None:
        """Switch to new inputs: import their answers into the record, and reset all that is derived from them."""
        with self.project.appending(inputs) as checks:
            inputs.import_into(checks)
        self.numbering += inputs is not self.inputs and not _only_grew(self.inputs, inputs)
        self.inputs, self.evidence, self._goal = inputs, inputs.source_evidence(checks.history), (None, None)
        self.choices = self.job.target.choices(inputs.classes(checks.history))
        self.text_columns = [name for name, kind in inputs.kinds.items() if kind == "text"]
        for name in ("summaries", "phrase_finder"):
            vars(self).pop(name, None)

    @property
    def job(self) -> Job:
        """The current job."""
        return self.inputs.job

    @property
    def latest(self) -> Assessment:
        """The last refit's assessment, or an empty one if that was made for different rows or classes."""
        latest = self.refitter.latest
        return latest if latest.about in (None, self.inputs.digest_of_rows) else Assessment({}, error=latest.error)

    def checks(self) -> Checks:
        """Return the record's current state, matched to the table."""
        return self.inputs.latest_checks()

    @contextmanager
    def appending(self) -> Iterator[Checks]:
        """Yield the record's `Checks` for writing. The events added to them are saved on exit."""
        with self.lock:
            self._require_open()
            with self.project.appending(self.inputs) as checks:
                yield checks
            self.evidence = self.inputs.source_evidence(checks.history)

    @contextmanager
    def editing_job(self) -> Iterator[None]:
        """Lock out every other writer and reload the inputs, so that `job` matches the job file inside the block."""
        with self.lock, self.project.changing():
            self._require_open()
            self.refresh()
            yield

    def change_job(self, edit: Callable[[Job], Job], gone: str | None = None) -> None:
        """Apply an edit to the project's job, and reload the inputs. The edited job must not have the class `gone`."""
        self.project.change_job(edit, gone)
        self.refresh()

    def _require_open(self) -> None:
        """Raise DimlyError if the review is finishing."""
        if self._finishing.is_set():
            raise DimlyError("The review is finishing. Start it again to go on.")

    @property
    def goal(self) -> Goal | None:
        """The job's goal, or None if it has none. It is cached until the record or the job changes."""
        with self.lock:
            checks = self.checks()
            if (state := (len(checks.history.events), self.job)) != self._goal[0]:
                self._goal = state, goal_of(self.inputs, checks)
            return self._goal[1]

    @property
    def voter_comparison(self) -> CurrentComparison | None:
        """The recorded comparison of two voters, up to date with the last answer, or None if there is none."""
        with self.lock:
            checks = self.checks()
            if (state := (len(checks.history.events), id(self.inputs))) != self._compared[0]:
                self._compared = state, recorded_comparison(self.inputs, checks, self.evidence)
            return self._compared[1]

    def _stamp(self) -> tuple[Any, ...]:
        """Return a value that changes whenever a refit is needed."""
        with self.lock:
            self.refresh()
            is_settled = (goal := self.goal) is not None and goal.fixed_labels is not None
            return id(self.inputs), self.inputs.record.read().n_training_events, self.job.diagnosis_options, is_settled

    def labels(self, checks: Checks) -> dict[int, str]:
        """Return the answers by row position, under the classes' current names."""
        labels = checks.labels
        return dict(zip(labels, self.inputs.renamed(labels.values()), strict=True))

    def known_labels(self) -> Array:
        """Return each row's answer or other exact label, or an empty string where it has none."""
        with self.lock:
            known = np.array([*self.evidence.classes, ""], dtype=object)[self.evidence.exact_labels()]
            for row, answer in self.labels(self.checks()).items():
                known[row] = answer or known[row]
        return np.asarray(known)

    def current_labels(self) -> Array:
        """Return each row's exact label, or else its label from the last refit (empty before the first refit)."""
        known, guessed = self.known_labels(), self.latest.labels
        return known if guessed is None else np.where(known == "", guessed[: len(known)], known)

    def name_of(self, row: int) -> str:
        """Return a row's ids as one string for display."""
        return " / ".join(self.inputs.rows.id_cells(row))

    @cached_property
    def summaries(self) -> Array:
        """One string per row for display and search: its text columns, or all its cells if there are none."""
        cells_by_column = content_cells(self.inputs, rows := np.arange(len(self.inputs.rows)))
        columns = [cells_by_column[name] for name in self.text_columns if name in cells_by_column] or [
            [f"{name}: {cell}" for cell in cells] for name, cells in cells_by_column.items()
        ]
        return np.array([" · ".join(column[row] for column in columns) for row in rows], dtype=object)

    @cached_property
    def phrase_finder(self) -> PhraseFinder:
        """An index for finding the rows that contain a phrase. It raises DimlyError without a text column."""
        if not self.text_columns:
            raise DimlyError("These rows have no free text for a keyword to match.")
        return PhraseFinder(self.inputs.X[self.text_columns][: len(self.inputs.rows)])

    def image(self, row: int, column: str) -> bytes:
        """Return a row's image as a JPEG thumbnail. It is re-encoded, so that nothing but an image is ever served."""
        if self.inputs.kinds.get(column) != "image":
            raise DimlyError(f"{short_repr(column)} is not a column of images.")
        return Picture(self.inputs.X[column].iloc[row], column, row).thumbnail(_THUMBNAIL_PIXELS)

    def status(self) -> dict[str, Any]:
        """Return the state that the page polls: answers, figures, goal, comparison, errors and any final verdict."""
        with self.lock:
            history, latest, goal = self.inputs.record.read(), self.latest, self._pursued_goal()
            progress = goal.progress(latest.snapshot) if goal and latest.snapshot else None
            status = {
                "answered": sum(map(bool, history.labels.values())),
                "naming": [self.choices, self.job.other, self.numbering],
                "aims": self.job.diagnosis_options | self.job.goal.chosen_goals,
                "figures": latest.figures,
                "goal": progress and progress._asdict() | {"is_reached": progress.is_reached},
                "comparison": (compared := self.voter_comparison) and _comparison_for_page(compared.comparison),
                "refitting": self.refitter.is_behind,
                "finishing": self._finishing.is_set(),
                "error": self._problem or latest.error,
            }
        if "verdict" in (outcome := self._outcome):
            self._delivered.set()
        return status | outcome

    def _pursued_goal(self) -> Goal | None:
        """Return the goal, after freezing its labels in the record if the latest figures call for that."""
        goal, latest = self.goal, self.latest
        if (
            goal
            and latest.snapshot
            and not self._finishing.is_set()
            and (frozen := goal.labels_to_freeze(latest.snapshot))
        ):
            with self.appending() as checks:
                checks.history.add(checks.rows.frame, frozen)
        return self.goal

    def finish(self) -> None:
        """Stop accepting changes, and signal `wait_and_finish` to run the final fit."""
        with self.lock:
            self._outcome = {}
            self._finishing.set()

    def wait_and_finish(self, when_fitted: Callable[[Result], None]) -> Result:
        """Wait until the user presses Finish, run the final fit, and return its result.

        `when_fitted` is called with the result, and the page then gets a few seconds to fetch it. If the fit raises
        DimlyError, the page shows the error and the review goes on.
        """
        while True:
            if not self._finishing.wait(0.2):
                continue
            try:
                result = self.project.run()
                break
            except DimlyError as error:
                self._outcome = {"error": cli_message(error)}
                self._finishing.clear()
        shown_keys = ("colour", "tag", "sizes", "lead", "confusion", "advice", "rest", "warnings", "notes")
        verdict = {key: result.summary[key] for key in shown_keys if key in result.summary}
        self._outcome = {"verdict": verdict, "folder": str(self.project.folder)}
        when_fitted(result)
        self._delivered.wait(_FINISH_GRACE_SECONDS)
        time.sleep(0.2)
        return result

    def close(self) -> None:
        """Stop the background refits."""
        self.refitter.close()


def _comparison_for_page(comparison: Comparison) -> dict[str, Any]:
    """Return a comparison of two voters as the dict that the page shows."""
    words = {name: getattr(comparison, name) for name in ("a", "b", "sentence", "advice", "is_open")}
    return comparison.summary() | words


def _only_grew(old: Inputs, new: Inputs) -> bool:
    """Return whether the new table starts with the old table's rows, unchanged and in the same positions."""
    return np.array_equal(frame_hashes(old.rows.frame), frame_hashes(new.rows.frame)[:, : len(old.rows)])
