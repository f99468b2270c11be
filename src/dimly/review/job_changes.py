"""What the page changes in the job: its classes, and its goal. Each change can be put back."""

import unicodedata
from typing import Any

from pydantic import BaseModel

from dimly.checking.history import History
from dimly.errors import DimlyError, shown, suggestion
from dimly.jobs.job import Job
from dimly.jobs.job_file import job_of
from dimly.jobs.sources.voters import DescriptionsSpec

_NONE, _LONGEST = "none", 200


class JobChange(BaseModel, strict=True, extra="forbid"):
    """The keys that the page may set. One that is not given stays as it is."""

    classes: list[Any] | None = None
    added_classes: list[str] = []
    other: str | int | bool | None = None
    rename: dict[str, str] = {}
    focus: str | int | bool | None = None
    goal: dict[str, float | str] = {}

    def applied_to(self, job: Job) -> Job:
        table, keys = job.as_table(), self.model_dump(exclude_unset=True)
        model = table.get("model", {}) | {"other": keys.pop("other", job.model.other)}
        return job_of(table | {"model": model} | keys)

    def in_job(self, job: Job) -> dict[str, Any]:
        """The same keys, as the job has them."""
        now = job.model_dump(include=set(type(self).model_fields)) | {
            "other": job.model.other,
            "goal": job.goal.as_table(),
        }
        return {key: now[key] for key in self.model_fields_set}


class ClassChange(BaseModel, strict=True):
    """`old` becomes `new`, and joins it if that is a class. Without `old` it is added; without either, `other` is.

    `restored` is a former name, whose merge or renaming is undone.
    """

    old: str | None = None
    new: str | None = None
    phrases: list[str] = []
    restored: str | None = None

    @property
    def name(self) -> str:
        return unicodedata.normalize("NFC", " ".join((self.new or "").split()))


def can_change(job: Job) -> bool:
    return not (job.order or job.model.multi_label)


def with_classes(job: Job, classes: list[str], change: ClassChange, history: History) -> JobChange:
    """Return the job keys that make a change of classes."""
    if not can_change(job):
        raise DimlyError("Ordered classes, and several labels a row, are changed with the flags of dimly fit.")
    if change.restored is not None:
        return _restoring(job, classes, change.restored, history)
    if change.new is None:
        return JobChange(other=job.other or _NONE, classes=job.classes)
    if not change.name or "|" in change.name or len(change.name) > _LONGEST:
        raise DimlyError(f"Give the class a name of up to {_LONGEST} characters, without a |.")
    return (
        _adding(job, classes, change.name) if change.old is None else _renaming(job, classes, change.old, change.name)
    )


def _adding(job: Job, classes: list[str], new: str) -> JobChange:
    """A job that lists no `classes` stays open to further ones from its files."""
    if new.casefold() in map(str.casefold, (*classes, *job.rename)):
        raise DimlyError(f"{shown(new)} is a class already, or was one. Choose another name.")
    if any(isinstance(source, DescriptionsSpec) for source in job.source):
        raise DimlyError(f"Every class needs a description. Add one for {shown(new)} to their file, and fit again.")
    return JobChange(classes=job.classes and [*classes, new], added_classes=[*job.added_classes, new])


def _renaming(job: Job, classes: list[str], old: str, new: str) -> JobChange:
    if old not in classes:
        raise DimlyError(f"{shown(old)} is not a class. {suggestion(old, classes)}")
    if job.rename.get(new, old) != old:
        raise DimlyError(
            f"The data's {shown(new)} is now {shown(job.rename[new])}, and the two would mix. Choose another name."
        )
    if len({*classes, new} - {old}) < 2:
        raise DimlyError("That would leave only one class.")

    def renamed(name: Any) -> Any:
        return new if name is not None and str(name) == old else name

    rename = {before: renamed(after) for before, after in (job.rename | {old: new}).items() if before != new}
    goal = {key: renamed(value) if key == "of" else value for key, value in job.goal.as_table().items()}
    declared = job.classes and list(dict.fromkeys(map(renamed, classes)))
    return JobChange(classes=declared, other=renamed(job.other), focus=renamed(job.focus), rename=rename, goal=goal)


def was_merged(job: Job, former: str, history: History) -> bool:
    """Return whether a former class once stood beside another that has the same name today."""
    beside = {name for event in history.classes if former in event.names for name in event.names} - {former}
    return job.rename[former] in {job.rename.get(name, name) for name in beside}


def _restoring(job: Job, classes: list[str], former: str, history: History) -> JobChange:
    if former not in job.rename:
        raise DimlyError(f"{shown(former)} has not been renamed or merged.")
    if not was_merged(job, former, history):
        return _renaming(job, classes, job.rename[former], former)
    rename = {old: new for old, new in job.rename.items() if old != former}
    return JobChange(classes=job.classes and [*classes, former], rename=rename)
