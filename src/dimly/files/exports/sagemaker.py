"""Read votes from the output manifest of a SageMaker Ground Truth classification job.

The manifest has one consolidated answer for each item.
"""

import re
from collections.abc import Sequence

from pydantic import Field

from dimly.errors import DimlyError, short_repr
from dimly.files.exports.export import Export, ExportTraits
from dimly.files.exports.export_file import AnswerLine, ExportFile, RecordModel, Scalar, find_column

FORMAT = "sagemaker"
# The keys that hold an item's content, or its address.
_SOURCES = ("source", "source-ref")


class _Metadata(RecordModel):
    """A labelling job's result for one item: one class in `name`, or several in `names`."""

    type: str = "classification"
    name: Scalar | None = Field(None, alias="class-name")
    names: dict[str, Scalar] | None = Field(None, alias="class-map")
    confidence: float | None = None
    by_people: str = Field("yes", alias="human-annotated")


class _Item(RecordModel):
    """One line of the manifest, reduced to the chosen job's result."""

    metadata: _Metadata | None


def bookkeeping(names: Sequence[str]) -> list[str]:
    """Return the keys among `names` that are not the items' data, or [] if the file is not a SageMaker manifest."""
    jobs = [name for name in names if name.endswith("-metadata") and set(_SOURCES) & set(names)]
    return [*jobs, *(name.removesuffix("-metadata") for name in jobs)]


def read(file: ExportFile) -> Export:
    """Read one labelling job's answers as votes. Automated answers count as a separate voter from people's."""
    job = file.choose_question([name.removesuffix("-metadata") for name in file.names if name.endswith("-metadata")])
    job_keys = bookkeeping(file.names)
    items = [{name: value for name, value in record.items() if name not in job_keys} for _, record in file.objects]
    file.objects = [(place, {"metadata": record.get(f"{job}-metadata")}) for place, record in file.objects]
    lines = []
    for fields, (place, item) in zip(items, file.records(_Item, "SageMaker Ground Truth"), strict=True):
        metadata = item.metadata or _Metadata.model_validate({})
        answer = metadata.name if metadata.names is None else list(metadata.names.values())
        if answer is not None and not re.search("classification|verification|custom", metadata.type):
            raise DimlyError(
                f"{file.path}, {place} is from a job of the type {short_repr(metadata.type)}. "
                "dimly reads only classification."
            )
        voter = file.path.stem + (" (automated)" if metadata.by_people == "no" else "")
        lines.append(
            AnswerLine(place, fields, voter, answer, "a failed task" if answer is None else None, metadata.confidence)
        )
    traits = ExportTraits(is_one_voter=True, is_keyed_by_content=True)
    return file.collect_lines(lines, find_column(file.names, _SOURCES) or "source", traits).as_export(
        FORMAT, file.missing, job
    )
