"""SageMaker Ground Truth's output manifest, from classification jobs. It has one consolidated answer for each item."""

import re
from collections.abc import Sequence

from pydantic import Field

from dimly.errors import DimlyError, shown
from dimly.files.exports.export import Export, ExportTraits
from dimly.files.exports.opened import Line, Opened, Part, Scalar, named

FORMAT = "sagemaker"
_SOURCES = ("source", "source-ref")


class _Metadata(Part):
    type: str = "classification"
    name: Scalar | None = Field(None, alias="class-name")
    names: dict[str, Scalar] | None = Field(None, alias="class-map")
    confidence: float | None = None
    by_people: str = Field("yes", alias="human-annotated")


class _Item(Part):
    metadata: _Metadata | None


def bookkeeping(names: Sequence[str]) -> list[str]:
    jobs = [name for name in names if name.endswith("-metadata") and set(_SOURCES) & set(names)]
    return [*jobs, *(name.removesuffix("-metadata") for name in jobs)]


def read(file: Opened) -> Export:
    job = file.question([name.removesuffix("-metadata") for name in file.names if name.endswith("-metadata")])
    own = bookkeeping(file.names)
    items = [{name: value for name, value in one.items() if name not in own} for _, one in file.objects]
    file.objects = [(place, {"metadata": one.get(f"{job}-metadata")}) for place, one in file.objects]
    lines = []
    for fields, (place, item) in zip(items, file.records(_Item, "SageMaker Ground Truth"), strict=True):
        found = item.metadata or _Metadata.model_validate({})
        answer = found.name if found.names is None else list(found.names.values())
        if answer is not None and not re.search("classification|verification|custom", found.type):
            raise DimlyError(
                f"{file.path}, {place} is from a job of the type {shown(found.type)}. dimly reads only classification."
            )
        voter = file.path.stem + (" (automated)" if found.by_people == "no" else "")
        lines.append(Line(place, fields, voter, answer, "a failed task" if answer is None else None, found.confidence))
    traits = ExportTraits(is_one_voter=True, is_keyed_by_content=True)
    return file.lines_of(lines, named(file.names, _SOURCES) or "source", traits).as_export(FORMAT, file.missing, job)
