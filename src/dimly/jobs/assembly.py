"""From a job to X and y."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from dimly.errors import DimlyError, shown, suggestion
from dimly.files.exports.tools import recognised
from dimly.jobs import answer_sources, group_sources, row_sources
from dimly.jobs.dataset import Dataset, placed_in
from dimly.jobs.schema import Spec, takes
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import classes_of

_BUILDERS: dict[str, Callable[[Dataset, Spec], Supervision]] = {
    "labels": row_sources.read_labels,
    "candidates": row_sources.read_class_sets,
    "excluded": row_sources.read_class_sets,
    "coarse": row_sources.read_coarse,
    "votes": answer_sources.read_votes_or_rules,
    "rules": answer_sources.read_votes_or_rules,
    "keywords": answer_sources.read_keywords,
    "descriptions": answer_sources.read_descriptions,
    "positives": row_sources.read_positives,
    "soft": row_sources.read_soft,
    "unlabelled": row_sources.read_unlabelled,
    "pairs": row_sources.read_pairs,
    "balance": row_sources.read_balance,
    "intervals": group_sources.read_intervals,
    "proportions": group_sources.read_totals,
    "counts": group_sources.read_totals,
    "presence": group_sources.read_presence,
    "allowed": group_sources.read_allowed,
}


def supervision_of(dataset: Dataset) -> Supervision:
    """All the job's sources. One that does not fit the others' classes is refused by its file."""
    if not dataset.job.source:
        if tool := recognised(dataset.table.names):
            raise DimlyError(
                f"{dataset.table.path} is an export from {tool.FORMAT}. Give it as --votes, and not as DATA."
            )
        raise DimlyError(
            "Nothing says what the labels are. Add --label COL, --votes FILE, --counts FILE or another source "
            "(see dimly fit --help); with no labels at all, use dimly cluster."
        )
    parts = sources_of(dataset)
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


def sources_of(dataset: Dataset) -> list[Supervision]:
    parts: dict[int, Supervision] = {}
    taken: set[str | None] = set()
    for number, spec in sorted(enumerate(dataset.job.source), key=lambda pair: _turn(dataset, pair[1])):
        if dataset.job.source.count(spec) > 1:
            raise DimlyError(
                f"The {spec['kind']} {shown(spec.get('column', spec.get('file', '')))} are given twice. Give them once."
            )
        with placed_in(dataset.table, _file_of(spec)):
            part = _BUILDERS[spec["kind"]](dataset, spec)
        if "name" not in spec and any(source.name in taken for source in part.sources if source.name):
            part = replace(part, sources=tuple(replace(one, name=f"{one.name}_{number + 1}") for one in part.sources))
        taken |= {source.name for source in part.sources}
        parts[number] = part
        dataset.classes += map(str, classes_of(part))
    return [parts[number] for number in sorted(parts)]


def _turn(dataset: Dataset, spec: Spec) -> int:
    """Keywords read the text that no other source has claimed. Replies take their spelling from all the others."""
    is_export = takes(spec, "annotator") and "file" in spec
    return 2 if is_export and dataset.export(spec).traits.has_replies else takes(spec, "phrases")


def _file_of(spec: Spec) -> Path | None:
    return Path(spec["file"]) if "file" in spec else None


def features_of(dataset: Dataset) -> tuple[Any, dict[str, str]]:
    """X, which is None without features, and how each of its columns is read."""
    kinds = dataset.feature_kinds()
    dataset.check_where()
    return dataset.table.features(kinds) if kinds else None, kinds
