"""Turns the review page's changes of the classes and the goal into edits of the job that can be undone."""

import unicodedata
from typing import Any

from pydantic import BaseModel

from dimly.checking.history import History
from dimly.errors import DimlyError, did_you_mean, short_repr
from dimly.jobs.job import Job
from dimly.jobs.job_file import parse_job
from dimly.jobs.sources.voters import DescriptionsSpec

# The default name of the class for "none of these", and the most characters in a class name.
_DEFAULT_OTHER, _MAX_NAME_LENGTH = "none", 200


class JobChange(BaseModel, strict=True, extra="forbid"):
    """New values for the job keys that the page may set. A key that is not given stays as it is."""

    classes: list[Any] | None = None
    added_classes: list[str] = []
    other: str | int | bool | None = None
    rename: dict[str, str] = {}
    focus: str | int | bool | None = None
    goal: dict[str, float | str] = {}

    def applied_to(self, job: Job) -> Job:
        """Return a copy of the job with the given keys changed."""
        table, keys = job.as_table(), self.model_dump(exclude_unset=True)
        model = table.get("model", {}) | {"other": keys.pop("other", job.model.other)}
        return parse_job(table | {"model": model} | keys)

    def values_in(self, job: Job) -> dict[str, Any]:
        """Return the values that a job has for the keys that this change sets."""
        values = job.model_dump(include=set(type(self).model_fields)) | {
            "other": job.model.other,
            "goal": job.goal.as_table(),
        }
        return {key: values[key] for key in self.model_fields_set}


class ClassChange(BaseModel, strict=True):
    """The request to add, rename, merge or restore a class.

    With `old` and `new`, `old` is renamed, or merged into `new` if that is a class. With `new` alone, the class is
    added, with `phrases` as its keywords. With neither, a class for "none of these" is added. `restored` is a former
    name whose merge or renaming is to be undone.
    """

    old: str | None = None
    new: str | None = None
    phrases: list[str] = []
    restored: str | None = None

    @property
    def name(self) -> str:
        """The name `new`, with its whitespace and Unicode form normalised."""
        return unicodedata.normalize("NFC", " ".join((self.new or "").split()))


def can_change_classes(job: Job) -> bool:
    """Return whether the page may change the job's classes, which it may not if they are ordered or multi-label."""
    return not (job.order or job.model.multi_label)


def job_change_for(job: Job, classes: list[str], change: ClassChange, history: History) -> JobChange:
    """Return the change of job keys that carries out a change of classes. Raise DimlyError if it is not allowed."""
    if not can_change_classes(job):
        raise DimlyError("Ordered or multi-label classes cannot be changed here. Use the flags of dimly fit.")
    if change.restored is not None:
        return _restore_class(job, classes, change.restored, history)
    if change.new is None:
        return JobChange(other=job.other or _DEFAULT_OTHER, classes=job.classes)
    if not change.name or "|" in change.name or len(change.name) > _MAX_NAME_LENGTH:
        raise DimlyError(f"Give the class a name of up to {_MAX_NAME_LENGTH} characters, without a |.")
    return (
        _add_class(job, classes, change.name)
        if change.old is None
        else _rename_class(job, classes, change.old, change.name)
    )


def _add_class(job: Job, classes: list[str], new: str) -> JobChange:
    """Return the change of job keys that adds the class `new`.

    A job that lists no `classes` still lists none, so that its files can bring further classes.
    """
    if new.casefold() in map(str.casefold, (*classes, *job.rename)):
        raise DimlyError(f"{short_repr(new)} is a class already, or was one. Choose another name.")
    if any(isinstance(source, DescriptionsSpec) for source in job.source):
        raise DimlyError(
            f"Every class needs a description. Add one for {short_repr(new)} to their file, and fit again."
        )
    return JobChange(classes=job.classes and [*classes, new], added_classes=[*job.added_classes, new])


def _rename_class(job: Job, classes: list[str], old: str, new: str) -> JobChange:
    """Return the change of job keys that renames the class `old`, or merges it into `new` if that exists."""
    if old not in classes:
        raise DimlyError(f"{short_repr(old)} is not a class. {did_you_mean(old, classes)}")
    if job.rename.get(new, old) != old:
        raise DimlyError(
            f"{short_repr(new)} in the data is renamed to {short_repr(job.rename[new])}, so the two classes would mix. "
            "Choose another name."
        )
    if len({*classes, new} - {old}) < 2:
        raise DimlyError("That would leave only one class.")

    def renamed(name: Any) -> Any:
        """Return the new name in place of the old one, and any other name unchanged."""
        return new if name is not None and str(name) == old else name

    rename = {before: renamed(after) for before, after in (job.rename | {old: new}).items() if before != new}
    goal = {key: renamed(value) if key == "of" else value for key, value in job.goal.as_table().items()}
    declared = job.classes and list(dict.fromkeys(map(renamed, classes)))
    return JobChange(classes=declared, other=renamed(job.other), focus=renamed(job.focus), rename=rename, goal=goal)


def was_merged(job: Job, former: str, history: History) -> bool:
    """Return whether a former class was merged, not just renamed: it coexisted with one that now has the same name."""
    coexisting = {name for event in history.classes if former in event.names for name in event.names} - {former}
    return job.rename[former] in {job.rename.get(name, name) for name in coexisting}


def _restore_class(job: Job, classes: list[str], former: str, history: History) -> JobChange:
    """Return the change of job keys that undoes the renaming or merge of a former class."""
    if former not in job.rename:
        raise DimlyError(f"{short_repr(former)} has not been renamed or merged.")
    if not was_merged(job, former, history):
        return _rename_class(job, classes, job.rename[former], former)
    rename = {old: new for old, new in job.rename.items() if old != former}
    return JobChange(classes=job.classes and [*classes, former], rename=rename)
