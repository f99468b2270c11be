"""From a job to X and y."""

from dataclasses import replace
from typing import Any

from dimly.errors import DimlyError, shown, suggestion
from dimly.files.exports.tools import recognised
from dimly.jobs.dataset import Dataset, placed_in
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import classes_of


def supervision_of(dataset: Dataset) -> Supervision:
    """All the job's sources. One that does not fit the others' classes is refused by its file."""
    if not dataset.job.source:
        if tool := recognised(dataset.table.names):
            raise DimlyError(
                f"{dataset.table.path} is an export from {tool.FORMAT}. Give it as --votes, and not as DATA."
            )
        raise DimlyError(
            "Nothing says what the labels are. Add --label COL, --votes FILE, --counts FILE or another source "
            "(see dimly fit --help-all); with no labels at all, use dimly cluster."
        )
    parts = sources_of(dataset)
    y = sum(parts[1:], parts[0])
    classes = classes_of(y)
    for spec, part in zip(dataset.job.source, parts, strict=True):
        with placed_in(dataset.table, spec.path):
            for source in part.sources if len(classes) > 1 else ():
                source.aligned(classes)
    return y


def check_renaming(dataset: Dataset) -> None:
    """Once all labels have been read."""
    for old, new in dataset.job.rename.items():
        if old not in dataset.renamed:
            raise DimlyError(f"--rename {old}={new} matches no label. {suggestion(old, dataset.classes)}")


def sources_of(dataset: Dataset) -> list[Supervision]:
    parts: dict[int, Supervision] = {}
    taken: set[str | None] = set()
    for spec in dataset.job.source:
        spec.claim(dataset)
    for number, spec in sorted(enumerate(dataset.job.source), key=lambda pair: pair[1].turn(dataset)):
        if dataset.job.source.count(spec) > 1:
            named = str(spec.path or "".join(spec.columns_named(in_own_file=False)[:1]))
            raise DimlyError(f"The {spec.kind} {shown(named)} are given twice. Give them once.")
        with placed_in(dataset.table, spec.path):
            part = spec.build(dataset)
        if spec.name is None and any(source.name in taken for source in part.sources if source.name):
            part = replace(part, sources=tuple(replace(one, name=f"{one.name}_{number + 1}") for one in part.sources))
        taken |= {source.name for source in part.sources}
        parts[number] = part
        dataset.classes += map(str, classes_of(part))
    return [parts[number] for number in sorted(parts)]


def features_of(dataset: Dataset) -> tuple[Any, dict[str, str]]:
    """X, which is None without features, and how each of its columns is read."""
    kinds = dataset.feature_kinds()
    dataset.check_where()
    return dataset.table.features(kinds) if kinds else None, kinds
