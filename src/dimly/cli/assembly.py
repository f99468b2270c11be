"""From a job to X and y."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from dimly.cli import group_sources, row_sources
from dimly.cli.dataset import Dataset, placed_in
from dimly.cli.job import Spec
from dimly.cli.printing import say
from dimly.errors import DimlyError, listed, shown, suggestion
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import classes_of

_BUILDERS: dict[str, Callable[[Dataset, Spec], Supervision]] = {
    "labels": row_sources.labels,
    "candidates": row_sources.class_sets,
    "excluded": row_sources.class_sets,
    "coarse": row_sources.coarse,
    "votes": row_sources.votes,
    "positives": row_sources.positives,
    "soft": row_sources.soft,
    "unlabelled": row_sources.unlabelled,
    "balance": row_sources.balance,
    "intervals": group_sources.intervals,
    "proportions": group_sources.tallies,
    "counts": group_sources.tallies,
    "presence": group_sources.presence,
    "allowed": group_sources.allowed,
}


def supervision_of(dataset: Dataset) -> Supervision:
    """All the job's sources. One that does not fit the others' classes is refused by its file."""
    if not dataset.job.source:
        raise DimlyError(
            "Nothing says what the labels are. Add --label COL, --votes FILE, --counts FILE or another source "
            "(see dimly fit --help); with no labels at all, use dimly cluster."
        )
    parts: list[Supervision] = []
    taken: set[str | None] = set()
    for spec in dataset.job.source:
        if dataset.job.source.count(spec) > 1:
            raise DimlyError(
                f"The {spec['kind']} {shown(spec.get('column', spec.get('file', '')))} are given twice. Give them once."
            )
        with placed_in(dataset.table, _file_of(spec)):
            part = _BUILDERS[spec["kind"]](dataset, spec)
        if "name" not in spec and any(source.name in taken for source in part.sources if source.name):
            part = replace(
                part, sources=tuple(replace(one, name=f"{one.name}_{len(parts) + 1}") for one in part.sources)
            )
        taken |= {source.name for source in part.sources}
        parts.append(part)
    y = sum(parts[1:], parts[0])
    classes = classes_of(y)
    for spec, part in zip(dataset.job.source, parts, strict=True):
        with placed_in(dataset.table, _file_of(spec)):
            for source in part.sources if len(classes) > 1 else ():
                source.aligned(classes)
    for old, new in dataset.job.rename.items():
        if old not in dataset.renamed:
            raise DimlyError(f"--rename {old}={new} matches no label. {suggestion(old, classes)}")
    return y


def _file_of(spec: Spec) -> Path | None:
    return Path(spec["file"]) if "file" in spec else None


def features_of(dataset: Dataset) -> tuple[Any, dict[str, str]]:
    """X, which is None without features, and how each of its columns is read."""
    kinds = dataset.feature_kinds()
    return dataset.table.features(kinds) if kinds else None, kinds


def describe(dataset: Dataset, kinds: dict[str, str], y: Supervision | None) -> None:
    """Print how each file and column was understood."""
    for table in dataset.files:
        say(f"Read {table.path}", "bold")
        for note in table.notes:
            say(f"  {note}")
    say(f"{len(dataset.table):,} rows", "bold")
    columns = defaultdict(list)
    for name in dataset.table.names:
        columns[f"features ({kinds[name]})" if name in kinds else dataset.roles[name]].append(name)
    for role, names in columns.items():
        say(f"  {role}: {listed(names, 8)}")
    if not kinds:
        say("  no features")
    if y is not None:
        say(f"{len(classes_of(y)):,} classes: {listed(classes_of(y), 12)}", "bold")
        for source in y.named_sources():
            size = "" if source.is_balance else f": {len(source):,} {'rows' if source.groups is None else 'groups'}"
            say(f"  {source.where}{size}")
