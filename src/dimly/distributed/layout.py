"""Scan a folder's files once, to find the columns' ranges, the classes, and the files that hold each group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array, Label
from dimly.distributed.cluster import run_all
from dimly.errors import DimlyError, classes_option, did_you_mean, format_list, short_repr
from dimly.features.columns import Category, Numbers, infer_column_kind
from dimly.features.encoder import Encoder, to_float_array
from dimly.features.text import Text
from dimly.features.vectors import TextVector
from dimly.kinds.labels import as_supervision
from dimly.supervision.classes import read_flags, sorted_classes
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import classes_of
from dimly.supervision.groups import Groups, as_groups
from dimly.supervision.source import Source

# The vocabulary is built from about this many texts, taken from all the files.
_VOCABULARY_TEXTS = 200_000


@dataclass(frozen=True)
class GroupSource:
    """A source about groups whose rows may lie in several files, built as `build(groups, table, **keywords)`.

    Parameters
    ----------
    build : A source's function, such as `dimly.counts`.
    column : The column that names each row's group.
    table : What is known of the groups. For `dimly.presence` it may name a column that repeats each group's result.
    keywords : Further keywords for `build`.

    Examples
    --------
    >>> import dimly
    >>> pools = dimly.distributed.GroupSource(dimly.presence, "pool", "result", {"sensitivity": 0.95})
    """

    build: Callable[..., Supervision]
    column: str
    table: Any
    keywords: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reader:
    """The instructions by which a worker turns a file into features and evidence.

    It is small, and is sent along with each partition.
    """

    read: Callable[[Path], Any]
    features: list[str]
    rows: Callable[[Any], Any] | None

    def frame(self, path: Path, columns: Sequence[str] = ()) -> Any:
        """Read a file into a data frame, and raise DimlyError if a feature or one of `columns` is missing."""
        frame = self.read(path).reset_index(drop=True)
        for name in (*self.features, *columns):
            if name not in frame.columns:
                raise DimlyError(f"there is no column {short_repr(name)}. {did_you_mean(name, frame.columns)}")
        return frame

    def row_evidence(self, frame: Any) -> Supervision:
        """Return a data frame's supervision, and raise DimlyError if a source is not about single rows."""
        y = Supervision((), len(frame)) if self.rows is None else as_supervision(self.rows(frame))
        for source in y.sources:
            if source.rows is None or source.implied_sources(len(frame)):
                raise DimlyError(f"{source.where} concerns more than one row. Give it in groups= or balance=.")
        return y


def with_path_in_errors(path: Path, work: Callable[[], Any]) -> Any:
    """Return `work()`, adding the file's path to the message of any DimlyError that it raises."""
    try:
        return work()
    except DimlyError as error:
        raise DimlyError(error.message if str(path) in str(error) else f"{path}: {error.message}") from None


@dataclass
class FileSummary:
    """The summary of one file.

    `kinds` has each feature's type, and `numbers` summarises the numeric features. For each other feature, `levels`
    summarises its categories or `texts` has a sample of its texts. For each group source, `members` counts the file's
    rows in each group, and `results` counts their positive and negative results.
    """

    n_rows: int
    kinds: list[str]
    numbers: Array
    levels: list[Any]
    texts: list[Any]
    classes: tuple[Label, ...]
    voters: list[tuple[Any, ...]]
    members: list[Any]
    results: list[Any]

    @property
    def is_number(self) -> list[bool]:
        """Whether each feature is numeric."""
        return [kind == "number" for kind in self.kinds]


def summarise_file(path: Path, reader: Reader, groups: Sequence[GroupSource], n_texts: int) -> FileSummary:
    """Read one file and return its summary, with a sample of up to `n_texts` values of each text column."""

    def work() -> FileSummary:
        """Summarise the file's features, classes, voters and groups."""
        frame = reader.frame(
            path, [name for source in groups for name in (source.column, source.table) if isinstance(name, str)]
        )
        kinds = {
            name: "text" if name in frame.attrs.get("text", ()) else infer_column_kind(frame[name])
            for name in reader.features
        }
        if unsupported := [name for name, kind in kinds.items() if kind not in ("number", "category", "text")]:
            raise DimlyError(
                f"a partitioned fit takes numbers, categories and text, but not {format_list(unsupported)}. Encode it "
                "first."
            )
        non_numeric = [name for name, kind in kinds.items() if kind != "number"]
        y, members, results = reader.row_evidence(frame), [], []
        for source in groups:
            file_groups = as_groups(frame[source.column], source.column)[0]
            members.append(pd.Series(file_groups.row_counts, file_groups.ids))
            flags = np.zeros(len(frame))
            if isinstance(source.table, str):
                flags = read_flags(
                    frame[source.table],
                    source.table,
                    source.keywords.get("positive", True),
                    source.keywords.get("negative", False),
                )
            results.append(
                pd.DataFrame({value: file_groups.membership @ (flags == value) for value in (1, 0)}, file_groups.ids)
            )
        return FileSummary(
            len(frame),
            list(kinds.values()),
            Numbers.summary(to_float_array(frame[[name for name in kinds if name not in non_numeric]])),
            [None if kinds[name] == "text" else Category.summary(frame[name]) for name in non_numeric],
            [
                frame[name].iloc[:: 1 + len(frame) // n_texts].astype(object) if kinds[name] == "text" else None
                for name in non_numeric
            ],
            classes_of(y),
            [(source.name, *source.voters) for source in y.named_sources()],
            members,
            results,
        )

    result: FileSummary = with_path_in_errors(path, work)
    return result


class Layout:
    """The merged summaries of all files: their sizes, the fitted encoder, the classes and the group sources.

    `sources` are the group sources and then any balance. In a group source, one placeholder row carries each group's
    whole membership. For each group source, `columns` names the column of group ids, and `members` has each file's row
    counts by group.
    """

    def __init__(
        self,
        client: Any,
        files: list[Path],
        reader: Reader,
        groups: Sequence[GroupSource],
        balance: Supervision | None,
        embed: str | None,
    ) -> None:
        without_tables = [
            replace(source, table=source.table if isinstance(source.table, str) else None) for source in groups
        ]
        summaries: list[FileSummary] = run_all(
            client,
            summarise_file,
            ((path, reader, without_tables, 1 + _VOCABULARY_TEXTS // len(files)) for path in files),
        )
        for path, summary in zip(files, summaries, strict=True):
            if (summary.is_number, summary.voters) != (summaries[0].is_number, summaries[0].voters):
                raise DimlyError(
                    f"{path} differs from {files[0]} in its columns' types or its voters. Make them match."
                )
        self.sizes = np.array([summary.n_rows for summary in summaries])
        self.n_rows = int(self.sizes.sum())
        self.encoder = _fit_encoder(summaries, reader.features, embed)
        self.width = self.encoder.width
        # A group source may build several sources, which share its column.
        sources, self.columns, self.members = [], [], []
        for j, group_source in enumerate(groups):
            members = [summary.members[j] for summary in summaries]
            for source in self._build_on_placeholder_rows(
                group_source, members, [summary.results[j] for summary in summaries]
            ).sources:
                sources.append(source)
                self.columns.append(group_source.column)
                self.members.append(members)
        sources += [] if balance is None else balance.sources
        labels = [label for summary in summaries for label in summary.classes] + [
            label for source in sources for label in source.classes
        ]
        self.classes = sorted_classes(labels, "the files")
        if len(self.classes) < 2:
            raise DimlyError(
                f"The files name fewer than two classes. Check the label columns, or declare {classes_option()}."
            )
        self.sources: list[Source] = [
            replace(source, name=source.name or f"{source.kind} {j + 1}").aligned(self.classes)
            for j, source in enumerate(sources)
        ]

    @staticmethod
    def _build_on_placeholder_rows(source: GroupSource, members: list[Any], results: list[Any]) -> Supervision:
        """Build a group source in which one placeholder row, weighted by the group's size, represents each group."""
        sizes, table = pd.concat(members).groupby(level=0).sum(), source.table
        if isinstance(table, str):
            has_result = pd.concat(results).groupby(level=0).sum() > 0
            if has_result.all(axis=1).any():
                raise DimlyError(
                    f"group {short_repr(has_result.all(axis=1).idxmax())} has conflicting results in "
                    f"{short_repr(table)}. Give all its rows the same result."
                )
            table = has_result[1][has_result.any(axis=1)].rename_axis("group")
        return source.build(
            Groups(sparse.diags_array(sizes.to_numpy(dtype=float)), sizes.index), table, **source.keywords
        )


def _fit_encoder(summaries: list[FileSummary], names: list[str], embed: str | None) -> Encoder:
    """Fit the feature encoder from the files' summaries. A column is text if it is text in any file."""
    is_number, column_encoders = np.array(summaries[0].is_number), list[Any]()
    for j, position in enumerate(np.flatnonzero(~is_number).tolist()):
        if any(summary.texts[j] is not None for summary in summaries):
            texts = [
                pd.Series(summary.levels[j].index) if summary.texts[j] is None else summary.texts[j]
                for summary in summaries
            ]
            column_encoders.append(Text.fit(position, pd.concat(texts, ignore_index=True)))
        else:
            column_encoders.append(Category.of_summaries(position, [summary.levels[j] for summary in summaries]))
    positions = [encoder.position for encoder in column_encoders if isinstance(encoder, Text)]
    if embed and not positions:
        raise DimlyError("There is no column of free text for the pretrained model to read.")
    column_encoders += [TextVector.fit(position, embed) for position in positions if embed]
    numbers = Numbers.of_summaries(
        [summary.numbers for summary in summaries], sum(summary.n_rows for summary in summaries)
    )
    return Encoder(len(names), names, np.flatnonzero(is_number), numbers, column_encoders, bool(positions))
