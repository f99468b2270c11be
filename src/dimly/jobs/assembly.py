"""Build the features X and the supervision y from a job's dataset."""

from dataclasses import replace
from typing import Any

from dimly.errors import DimlyError, did_you_mean, short_repr
from dimly.files.exports.tools import detect_tool
from dimly.jobs.dataset import Dataset, locating_errors
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import classes_of


def build_supervision(dataset: Dataset) -> Supervision:
    """Build all of the job's sources and combine them into y.

    Raise DimlyError if there is no source, or if a source does not fit the classes of the others. The error names that
    source's file.
    """
    if not dataset.job.source:
        if tool := detect_tool(dataset.table.names):
            raise DimlyError(
                f"{dataset.table.path} is an export from {tool.FORMAT}. Give it as --votes, and not as DATA."
            )
        raise DimlyError(
            "Nothing says what the labels are. Add --label COL, --votes FILE, --counts FILE or another source "
            "(see dimly fit --help-all); with no labels at all, use dimly cluster."
        )
    parts = build_sources(dataset)
    y = sum(parts[1:], parts[0])
    classes = classes_of(y)
    for spec, part in zip(dataset.job.source, parts, strict=True):
        with locating_errors(dataset.table, spec.path):
            for source in part.sources if len(classes) > 1 else ():
                source.aligned(classes)
    return y


def check_renaming(dataset: Dataset) -> None:
    """Raise DimlyError if a `--rename` matched no label. Call this only after all labels have been read."""
    for old, new in dataset.job.rename.items():
        if old not in dataset.seen_labels:
            raise DimlyError(f"--rename {old}={new} matches no label. {did_you_mean(old, dataset.classes)}")


def build_sources(dataset: Dataset) -> list[Supervision]:
    """Build each `[[source]]` of the job, and return the results in the job's order.

    Sources are built in order of their `build_order`, so that later ones can use the classes that earlier ones found. A
    default name that is already taken gets the source's number as a suffix.
    """
    parts: dict[int, Supervision] = {}
    taken_names: set[str | None] = set()
    for spec in dataset.job.source:
        spec.claim_columns(dataset)
    for number, spec in sorted(enumerate(dataset.job.source), key=lambda pair: pair[1].build_order(dataset)):
        if dataset.job.source.count(spec) > 1:
            origin = str(spec.path or "".join(spec.columns_named(in_own_file=False)[:1]))
            raise DimlyError(f"The {spec.kind} {short_repr(origin)} are given twice. Give them once.")
        with locating_errors(dataset.table, spec.path):
            part = spec.build(dataset)
        if spec.name is None and any(source.name in taken_names for source in part.sources if source.name):
            part = replace(
                part, sources=tuple(replace(source, name=f"{source.name}_{number + 1}") for source in part.sources)
            )
        taken_names |= {source.name for source in part.sources}
        parts[number] = part
        dataset.classes += map(str, classes_of(part))
    return [parts[number] for number in sorted(parts)]


def build_features(dataset: Dataset) -> tuple[Any, dict[str, str]]:
    """Return X, or None if there are no features, and the kind of each feature column."""
    kinds = dataset.feature_kinds()
    dataset.check_where()
    return dataset.table.features(kinds) if kinds else None, kinds
