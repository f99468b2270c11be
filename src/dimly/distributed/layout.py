"""What a folder holds, found in one pass: its columns' ranges, its classes, and where each group lies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array, Label
from dimly.distributed.cluster import run_all
from dimly.errors import DimlyError, classes_option, listed, shown, suggestion
from dimly.features.columns import Category, Numbers, kind_of
from dimly.features.encoder import Encoder, numbers_in
from dimly.features.text import Text
from dimly.features.vectors import TextVector
from dimly.kinds.labels import as_supervision
from dimly.supervision.classes import read_flags, sorted_classes
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import classes_of
from dimly.supervision.groups import Groups, as_groups
from dimly.supervision.source import Source

# The words are counted on about this many texts, from all the files.
_VOCABULARY_TEXTS = 200_000


@dataclass(frozen=True)
class GroupSource:
    """A source about groups whose rows may lie in several files: `build(groups, table, **keywords)`.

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
    """How a worker turns a file into features and evidence. It is small, and travels with each partition."""

    read: Callable[[Path], Any]
    features: list[str]
    rows: Callable[[Any], Any] | None

    def frame(self, path: Path, columns: Sequence[str] = ()) -> Any:
        frame = self.read(path).reset_index(drop=True)
        for name in (*self.features, *columns):
            if name not in frame.columns:
                raise DimlyError(f"there is no column {shown(name)}. {suggestion(name, frame.columns)}")
        return frame

    def row_evidence(self, frame: Any) -> Supervision:
        y = Supervision((), len(frame)) if self.rows is None else as_supervision(self.rows(frame))
        for source in y.sources:
            if source.rows is None or source.implied(len(frame)):
                raise DimlyError(f"{source.where} concerns more than one row. Give it in groups= or balance=.")
        return y


def in_file(path: Path, work: Callable[[], Any]) -> Any:
    """Make a refusal name its file."""
    try:
        return work()
    except DimlyError as error:
        raise DimlyError(error.message if str(path) in str(error) else f"{path}: {error.message}") from None


@dataclass
class Survey:
    """One partition's summary.

    `members` counts its rows in each group, and `results` their positive and negative ones.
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
        return [kind == "number" for kind in self.kinds]


def survey(path: Path, reader: Reader, groups: Sequence[GroupSource], n_texts: int) -> Survey:
    def work() -> Survey:
        frame = reader.frame(
            path, [name for one in groups for name in (one.column, one.table) if isinstance(name, str)]
        )
        kinds = {
            name: "text" if name in frame.attrs.get("text", ()) else kind_of(frame[name]) for name in reader.features
        }
        if odd := [name for name, kind in kinds.items() if kind not in ("number", "category", "text")]:
            raise DimlyError(
                f"a partitioned fit takes numbers, categories and text, but not {listed(odd)}. Encode it first."
            )
        words = [name for name, kind in kinds.items() if kind != "number"]
        y, members, results = reader.row_evidence(frame), [], []
        for source in groups:
            found = as_groups(frame[source.column], source.column)[0]
            members.append(pd.Series(found.row_counts, found.ids))
            flags = np.zeros(len(frame))
            if isinstance(source.table, str):
                flags = read_flags(
                    frame[source.table],
                    source.table,
                    source.keywords.get("positive", True),
                    source.keywords.get("negative", False),
                )
            results.append(pd.DataFrame({value: found.membership @ (flags == value) for value in (1, 0)}, found.ids))
        return Survey(
            len(frame),
            list(kinds.values()),
            Numbers.summary(numbers_in(frame[[name for name in kinds if name not in words]])),
            [None if kinds[name] == "text" else Category.summary(frame[name]) for name in words],
            [
                frame[name].iloc[:: 1 + len(frame) // n_texts].astype(object) if kinds[name] == "text" else None
                for name in words
            ],
            classes_of(y),
            [(source.name, *source.voters) for source in y.named_sources()],
            members,
            results,
        )

    result: Survey = in_file(path, work)
    return result


class Layout:
    """`sources` are the group sources, in which one stand-in row has each group's whole membership."""

    def __init__(
        self,
        client: Any,
        files: list[Path],
        reader: Reader,
        groups: Sequence[GroupSource],
        balance: Supervision | None,
        embed: str | None,
    ) -> None:
        slim = [replace(one, table=one.table if isinstance(one.table, str) else None) for one in groups]
        surveys: list[Survey] = run_all(
            client, survey, ((path, reader, slim, 1 + _VOCABULARY_TEXTS // len(files)) for path in files)
        )
        for path, one in zip(files, surveys, strict=True):
            if (one.is_number, one.voters) != (surveys[0].is_number, surveys[0].voters):
                raise DimlyError(
                    f"{path} differs from {files[0]} in its columns' types or its voters. Write them alike."
                )
        self.sizes = np.array([one.n_rows for one in surveys])
        self.n_rows = int(self.sizes.sum())
        self.encoder = _encoder(surveys, reader.features, embed)
        self.width = self.encoder.width
        # A group source may build several sources, which share its column.
        sources, self.columns, self.members = [], [], []
        for j, given in enumerate(groups):
            members = [one.members[j] for one in surveys]
            for source in self._stand_in(given, members, [one.results[j] for one in surveys]).sources:
                sources.append(source)
                self.columns.append(given.column)
                self.members.append(members)
        sources += [] if balance is None else balance.sources
        labels = [label for one in surveys for label in one.classes] + [
            label for one in sources for label in one.classes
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
    def _stand_in(source: GroupSource, members: list[Any], results: list[Any]) -> Supervision:
        sizes, table = pd.concat(members).groupby(level=0).sum(), source.table
        if isinstance(table, str):
            seen = pd.concat(results).groupby(level=0).sum() > 0
            if seen.all(axis=1).any():
                raise DimlyError(
                    f"group {shown(seen.all(axis=1).idxmax())} repeats different results in "
                    f"{shown(table)}. Give it one."
                )
            table = seen[1][seen.any(axis=1)].rename_axis("group")
        return source.build(
            Groups(sparse.diags_array(sizes.to_numpy(dtype=float)), sizes.index), table, **source.keywords
        )


def _encoder(surveys: list[Survey], names: list[str], embed: str | None) -> Encoder:
    """A column is text if any file shows it to be."""
    is_number, others = np.array(surveys[0].is_number), list[Any]()
    for j, position in enumerate(np.flatnonzero(~is_number).tolist()):
        if any(one.texts[j] is not None for one in surveys):
            texts = [pd.Series(one.levels[j].index) if one.texts[j] is None else one.texts[j] for one in surveys]
            others.append(Text.fit(position, pd.concat(texts, ignore_index=True)))
        else:
            others.append(Category.of_summaries(position, [one.levels[j] for one in surveys]))
    positions = [one.position for one in others if isinstance(one, Text)]
    if embed and not positions:
        raise DimlyError("There is no column of free text for the pretrained model to read.")
    others += [TextVector.fit(position, embed) for position in positions if embed]
    numbers = Numbers.of_summaries([one.numbers for one in surveys], sum(one.n_rows for one in surveys))
    return Encoder(len(names), names, np.flatnonzero(is_number), numbers, others, bool(positions))
