"""Adding, renaming and merging classes from the page. Each is a change of the job, which can be put back."""

import unicodedata
from typing import Any

from pydantic import BaseModel

from dimly.errors import DimlyError, shown, suggestion
from dimly.jobs.job import Job
from dimly.jobs.job_file import job_of
from dimly.jobs.sources.voters import DescriptionsSpec

_NONE, _LONGEST = "none", 200


class Naming(BaseModel, strict=True):
    """The keys of a job that name classes."""

    classes: list[Any] | None
    other: Any
    focus: Any
    rename: dict[str, str]

    @classmethod
    def of(cls, job: Job) -> "Naming":
        return cls(classes=job.classes, other=job.model.other, focus=job.focus, rename=job.rename)

    def applied_to(self, job: Job) -> Job:
        table, own = job.as_table(), self.model_dump()
        return job_of(table | {"model": table.get("model", {}) | {"other": own.pop("other")}} | own)


class Change(BaseModel, strict=True):
    """`old` becomes `new`, and joins it if that is a class. Without `old` it is added; without either, `other` is."""

    old: str | None = None
    new: str | None = None
    phrases: list[str] = []


def can_change(job: Job) -> bool:
    return not (job.order or job.model.multi_label)


def changed(job: Job, classes: list[str], change: Change) -> Naming:
    if not can_change(job):
        raise DimlyError("Ordered classes, and several labels a row, are changed with the flags of dimly fit.")
    now = Naming.of(job)
    if change.new is None:
        return now.model_copy(update={"other": job.other or _NONE})
    old, new = change.old, unicodedata.normalize("NFC", " ".join(change.new.split()))
    if not new or "|" in new or len(new) > _LONGEST:
        raise DimlyError(f"Give the class a name of up to {_LONGEST} characters, without a |.")
    if old is None:
        if new.casefold() in map(str.casefold, (*classes, *job.rename)):
            raise DimlyError(f"{shown(new)} is a class already, or was one. Choose another name.")
        if any(isinstance(one, DescriptionsSpec) for one in job.source):
            raise DimlyError(f"Every class needs a description. Add one for {shown(new)} to their file, and fit again.")
        return now.model_copy(update={"classes": [*classes, new]})
    if old not in classes:
        raise DimlyError(f"{shown(old)} is not a class. {suggestion(old, classes)}")
    if len({*classes, new} - {old}) < 2:
        raise DimlyError("That would leave only one class.")

    def renamed(name: Any) -> Any:
        return new if name is not None and str(name) == old else name

    rename = {before: renamed(after) for before, after in (job.rename | {old: new}).items() if before != new}
    declared = now.classes and list(dict.fromkeys(map(renamed, classes)))
    return Naming(classes=declared, other=renamed(job.other), focus=renamed(job.focus), rename=rename)
