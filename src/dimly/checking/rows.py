"""Identifies the rows of the current table, and finds in it the rows that a record knows.

A row is followed by its ids, even after an edit. If the ids have been reassigned, it is followed by its content.
"""

import base64
import hashlib
import json
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from difflib import SequenceMatcher
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.checking.events import Frame, Row, digest_of
from dimly.files.table import Table

# The columns that dimly adds to its files. An id column with such a name gets the suffix "_id".
_RESERVED_COLUMNS = ("suggestion", "why", "answer", "key", "chance")
# A frame hashes at most this many content columns, which is enough to tell rows apart.
_HASHED_COLUMNS = 6
# If over _MAX_CHANGED of the rows have changed, ids that are running numbers are trusted only if _MIN_RECOGNISED of the
# changed rows still resemble their old content.
_MAX_CHANGED, _MIN_RECOGNISED = 0.1, 0.75
# Where the ids do not hold, a row counts as edited if it is at least this similar to its recorded content.
_MIN_SIMILARITY = 0.85
# Marks a recorded cell that is the digest of a private value.
_DIGEST_PREFIX = "sha256:"


def normalise_cell(text: str) -> str:
    """Normalise a cell so that the forms a person or spreadsheet may give it compare equal: `007` and `7`, say.

    Case is ignored too, so `true` equals `TRUE`.
    """
    text = unicodedata.normalize("NFC", text.strip().removeprefix("'")).casefold()
    try:
        return f"{float(text):.5e}" if len(text) > 10 else repr(float(text))
    except ValueError:
        return text


def key_of(cells: Iterable[Any]) -> str:
    """Return a short digest of some cells, to serve as a row's key.

    It starts with a letter, so that a spreadsheet leaves it alone. Answer files store it, so it must not change.
    """
    return "k" + hashlib.blake2b(json.dumps(list(cells)).encode(), digest_size=6).hexdigest()


class FrameMatch(NamedTuple):
    """How the rows of a recorded frame correspond to those of the current table.

    Attributes
    ----------
    ids_hold : Whether the ids still name the same rows.
    current_position : For each of the frame's rows, the position of the current row with the same ids, or -1.
    contents, contents_now : A hash of each row's content, in the frame and in the current table.
    has_moved_in : For each current row, whether its content had other ids in the frame.
    was_there : For each current row, whether it was in the frame.
    """

    ids_hold: bool
    current_position: Array
    contents: Array
    contents_now: Array
    has_moved_in: Array
    was_there: Array

    @property
    def has_distinct_content(self) -> bool:
        """Whether the frame's content is distinct enough to tell most of its rows apart."""
        return bool(len(pd.unique(self.contents[:5000])) > len(self.contents[:5000]) / 2)


class TableRows:
    """The current table, with the means to identify its rows in a record.

    `ids` names the table's id columns, and `columns` has their names in dimly's files. `content` names the columns that
    describe a row, the most informative first. The record stores only digests of the `private` columns. `batch` has
    each row's batch number, which is 0 without batches.
    """

    def __init__(
        self,
        table: Table,
        ids: Sequence[str],
        content: Sequence[str],
        ids_are_stable: bool,
        private: Collection[str] = (),
        batch: Array | None = None,
    ) -> None:
        self.table, self.ids, self.content, self._ids_are_stable = table, list(ids), list(content), ids_are_stable
        self._private, self.batch = private, np.zeros(len(table), dtype=int) if batch is None else batch
        self.columns = [f"{name}_id" if name.lower() in _RESERVED_COLUMNS else name for name in ids] or ["row"]
        self._cells = self._id_cells(self.ids)
        self._comparisons: dict[str, FrameMatch] = {}

    def __len__(self) -> int:
        return len(self.table)

    def _id_cells(self, names: Sequence[str]) -> list[Array]:
        """Return the named id columns as text, or the row positions if there are no names."""
        return [self.table.keys([name]) for name in names] or [np.arange(len(self)).astype(str).astype(object)]

    def id_cells(self, row: int) -> tuple[str, ...]:
        """Return a row's ids as text. Without id columns, its position is its id."""
        return tuple(column[row] for column in self._cells)

    @cached_property
    def _id_index(self) -> Any:
        """An index of all rows by their joined ids."""
        return pd.Index(_join_columns(self._cells), dtype=object)

    def find_by_ids(self, cells: Sequence[str]) -> int:
        """Return the position of the row with these ids, or -1 if there is none."""
        return int(self._id_index.get_indexer(["\n".join(cells)])[0])

    def plain_keys(self, rows: Array) -> list[str]:
        """Return a key for each row: a digest of its ids or, without id columns, of its position and all its cells."""
        return [key_of(self.id_cells(row)) for row in rows] if self.ids else self.content_keys(rows)

    def content_keys(self, rows: Array) -> list[str]:
        """Return a digest of each row's position and all its cells."""
        part = self.table.take(rows)
        cells = [part.text(name) for name in sorted(part.names)] or [np.full(len(rows), self._file_digest)]
        return [key_of(line) for line in zip(rows.tolist(), *cells, strict=True)]

    @cached_property
    def _file_digest(self) -> str:
        """A digest of the table's file. It stands in for the content of a bare matrix of votes, which has none."""
        return digest_of(self.table.path.read_bytes())

    def contents_to_record(self, rows: Array) -> list[dict[str, str | None]]:
        """Return each row's content as the record stores it, with digests in place of the private cells."""
        return [
            {name: _conceal(cell) if name in self._private else cell for name, cell in content.items()}
            for content in self.contents(rows)
        ]

    def contents(self, rows: Array) -> list[dict[str, str | None]]:
        """Return each row's cells in the `content` columns, by column name."""
        part = self.table.take(rows)
        cells = {name: part.text(name) for name in self.content}
        if not (cells or self.ids):
            cells = {"": np.full(len(rows), self._file_digest, dtype=object)}
        return [{name: column[i] for name, column in cells.items()} for i in range(len(rows))]

    @cached_property
    def frame(self) -> Frame:
        """The snapshot of the whole current table, as a `Frame` event."""
        return self.frame_of_first(len(self))

    def frame_of_first(self, n_rows: int) -> Frame:
        """Return a `Frame` with the hashes of the ids and content of the first `n_rows` rows."""
        columns = self.content[:_HASHED_COLUMNS] or ([] if self.ids else [""])
        hashes = np.array([hashes_of(_join_columns(self._cells)), *map(self._hashes_of, columns)])
        return Frame(self.ids, columns, to_base64(hashes[:, :n_rows]))

    def _hashes_of(self, name: str) -> Array:
        """Return a hash of each cell in a column. An empty name stands for the file's digest."""
        return hashes_of(self.table.text(name) if name else np.full(len(self), self._file_digest, dtype=object))

    def match_frame(self, frame: Frame, known: Iterable[Row]) -> FrameMatch:
        """Return how a recorded frame's rows correspond to the current ones. The result is cached.

        `known` has the `Row` events that were recorded in that frame.
        """
        if frame.id not in self._comparisons:
            self._comparisons[frame.id] = self._compare(frame, list(known))
        return self._comparisons[frame.id]

    def _compare(self, frame: Frame, known: Sequence[Row]) -> FrameMatch:
        """Match a frame's rows to the current ones by id and by content, and decide whether the ids still hold.

        The ids do not hold if a row's content has moved while its ids remain in the table. Nor do they if they are
        running numbers and many rows have changed beyond recognition. Ids that are declared stable always hold.
        """
        ids, *columns = frame_hashes(frame)
        no_rows = np.zeros(len(self), dtype=bool)
        if frame.id == self.frame.id:
            return FrameMatch(True, np.arange(len(self)), ids, ids, no_rows, ~no_rows)
        cells = self._id_cells(frame.id_columns if set(frame.id_columns) <= set(self.table.names) else self.ids)
        now_at = _positions(ids, ids_now := hashes_of(_join_columns(cells)))
        pairs = [
            (old, new)
            for name, old in zip(frame.columns, columns, strict=True)
            if (new := self._current_hashes(name, old)) is not None
        ]
        if self._ids_are_stable or not pairs:
            ids_hold = self._ids_are_stable or not (frame.columns and _may_be_reused(cells))
            stand_ins = ids_now if ids_hold else np.zeros_like(ids_now)
            return FrameMatch(ids_hold, now_at, ids, stand_ins, no_rows, np.isin(stand_ins, ids))
        old_contents, new_contents = (
            reduce(lambda total, hashes: total * np.uint64(1_000_003) + hashes, side)
            for side in zip(*pairs, strict=True)
        )
        # Follow only content that is unique both in the frame and in the current table.
        new_position = np.where(
            pd.Series(old_contents).duplicated(keep=False), -1, _positions(old_contents, new_contents)
        )
        has_moved, is_changed = (
            (new_position >= 0) & (new_position != now_at),
            (new_contents[now_at] != old_contents) & (now_at >= 0),
        )
        ids_hold = not np.any(has_moved & (now_at >= 0))
        if ids_hold and is_changed.sum() > _MAX_CHANGED * np.sum(now_at >= 0) and _may_be_reused(cells):
            ids_hold = self._are_edited(
                [row for row in known if row.position >= 0 and is_changed[row.position]], now_at
            )
        has_moved_in = np.isin(np.arange(len(self)), new_position[has_moved])
        was_there = np.isin(ids_now, ids) | has_moved_in if ids_hold else np.isin(new_contents, old_contents)
        return FrameMatch(ids_hold, now_at, old_contents, new_contents, has_moved_in, was_there)

    def _current_hashes(self, name: str, old: Array) -> Array | None:
        """Return the current hashes of a frame's column, or None if it is gone.

        A column that was renamed is recognised by its values.
        """
        if name in self.table.names or not name:
            return self._hashes_of(name)
        others = map(self._hashes_of, self.content[:_HASHED_COLUMNS])
        return next((new for new in others if np.isin(new, old).mean() > 0.5), None)

    def _are_edited(self, known: Sequence[Row], now_at: Array) -> bool:
        """Return whether the changed rows were edited, not replaced.

        They were if most are more similar to their recorded content than to another row's.
        """
        old = [row.content for row in known[:60]]
        new = self.contents(now_at[[row.position for row in known[:60]]])
        to_itself, to_another = (
            [_similarity(*pair) for pair in zip(side, new, strict=True)] for side in (old, old[1:] + old[:1])
        )
        return len(old) > 4 and bool(np.mean(1 + np.sign(np.subtract(to_itself, to_another))) / 2 >= _MIN_RECOGNISED)

    def locate(self, known: Sequence[Row], comparison: FrameMatch) -> list[int]:
        """Return the current position of each row that was recorded in one frame, or -1 for a row that has left.

        A row is sought by its ids if they hold, then by identical content, and last as a lightly edited row that has
        kept its ids.
        """
        at_ids = [
            self.find_by_ids(recorded.ids)
            if recorded.position < 0
            else int(comparison.current_position[recorded.position])
            for recorded in known
        ]
        positions = [
            row if comparison.ids_hold or recorded.position < 0 else -1
            for recorded, row in zip(known, at_ids, strict=True)
        ]
        for i, recorded in enumerate(known):
            if positions[i] < 0 <= recorded.position:
                positions[i] = self._find_by_content(recorded, comparison, positions)
        for i, (recorded, row, content) in enumerate(
            zip(known, at_ids, self.contents(np.maximum(at_ids, 0)), strict=True)
        ):
            is_new = row >= 0 and not comparison.was_there[row] and row not in positions
            if positions[i] < 0 and is_new and _similarity(recorded.content, content) >= _MIN_SIMILARITY:
                positions[i] = row
        return positions

    def _find_by_content(self, recorded: Row, comparison: FrameMatch, taken: list[int]) -> int:
        """Return the current row with a recorded row's content that is not yet `taken`, or -1 if there is none.

        Of several duplicates the nearest is chosen, but only where the ids were reassigned and content tells most rows
        apart. Rows that share the same few categories cannot be followed.
        """
        rows = np.flatnonzero(comparison.contents_now == comparison.contents[recorded.position])
        is_unique = (
            len(rows) == 1 and np.count_nonzero(comparison.contents == comparison.contents[recorded.position]) == 1
        )
        if not (
            is_unique or (comparison.has_moved_in.any() and comparison.has_distinct_content and not comparison.ids_hold)
        ):
            return -1
        rows = np.setdiff1d(rows, taken)
        return int(rows[np.argmin(np.abs(rows - recorded.position))]) if len(rows) else -1


def id_texts(table: Table, columns: Sequence[str]) -> Array:
    """Return each row's ids as one string, with the columns joined by newlines."""
    return _join_columns(table.keys([name]) for name in columns)


def has_ids(table: Table, columns: Sequence[str], ids: Collection[str]) -> Array:
    """Return a mask of the rows that have one of `ids`, which are written as by `id_texts`."""
    return np.asarray(pd.Index(id_texts(table, columns), dtype=object).isin(ids))


def to_base64(values: Array) -> str:
    """Encode an array's bytes in base64, which is how events store arrays."""
    return base64.b64encode(values.tobytes()).decode()


def from_base64(text: str, dtype: str) -> Array:
    """Decode base64 text from `to_base64` into a flat array of the given dtype."""
    return np.frombuffer(base64.b64decode(text), dtype)


def frame_hashes(frame: Frame) -> Array:
    """Return a frame's hashes, with the shape (1 + columns, rows). The first line has the hashes of the ids."""
    return from_base64(frame.hashes, "<u8").reshape(len(frame.columns) + 1, -1)


def _conceal(cell: str | None) -> str:
    """Return a marked digest of a private cell, to store in its place."""
    return _DIGEST_PREFIX + digest_of((cell or "").encode(errors="replace"))[:16]


def _join_columns(columns: Iterable[Array]) -> Array:
    """Join text columns row by row with newlines. A missing value becomes an empty string."""
    return reduce(lambda left, right: left + "\n" + right, (np.where(pd.isna(cells), "", cells) for cells in columns))


def hashes_of(cells: Array) -> Array:
    """Return a 64-bit hash of each text cell. A missing value hashes as an empty string."""
    return np.asarray(pd.util.hash_array(_join_columns([cells]), categorize=False), dtype="<u8")


def _positions(wanted: Array, among: Array) -> Array:
    """Return the position in `among` of each wanted value, or -1 if it is absent or occurs more than once."""
    unique_values = pd.Series(among).drop_duplicates(keep=False)
    return np.asarray(np.append(unique_values.index, -1)[pd.Index(unique_values).get_indexer(wanted)])


def _may_be_reused(cells: list[Array]) -> bool:
    """Return whether the ids are running numbers (1 to N, or t5000 on), which a new export may give to other rows."""
    numbers = pd.to_numeric(pd.Series(cells[-1]).str.extract(r"^\D*(\d{1,15})$")[0])
    return bool(numbers.notna().all() and numbers.max() - numbers.min() < 2 * len(numbers))


def _similarity(recorded: dict[str, str | None], now: dict[str, str | None]) -> float:
    """Return the similarity of two rows from 0 to 1, averaged over their shared columns and weighted by text length."""
    lengths, similarities = [], []
    for name in (name for name in recorded if name in now):
        old, new = ((row[name] or "")[:500].casefold() for row in (recorded, now))
        lengths.append(len(old) + len(new))
        if old.startswith(_DIGEST_PREFIX):
            similarities.append(float(old == _conceal(now[name])))
        else:
            similarities.append(old == new or SequenceMatcher(None, old, new, autojunk=False).ratio())
    return float(np.average(similarities, weights=lengths)) if any(lengths) else 0.0
