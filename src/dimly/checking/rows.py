"""`Rows`: today's table, and where the rows that a record knows are in it now.

A row follows its ids, also past an edit. Where ids have been dealt out afresh, it follows its content instead.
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

_OWN_COLUMNS = ("suggestion", "why", "answer", "key", "chance")
# A frame hashes no more columns than this, which tell rows apart well enough.
_HASHED_COLUMNS = 6
# Once this share of the ids has other content, they hold only if that share of the rows is still most like itself.
_CHANGED, _RECOGNISED = 0.1, 0.75
# Where ids do not hold, an edit keeps this much of a row.
_ALIKE = 0.85
_CONCEALED = "sha256:"


def as_typed(text: str) -> str:
    """The same for all that a person or a spreadsheet might make of a cell: `007` and `7`, `true` and `TRUE`."""
    text = unicodedata.normalize("NFC", text.strip().removeprefix("'")).casefold()
    try:
        return f"{float(text):.5e}" if len(text) > 10 else repr(float(text))
    except ValueError:
        return text


def key_of(cells: Iterable[Any]) -> str:
    """It starts with a letter, so that a spreadsheet leaves it alone. It is part of the answers' format."""
    return "k" + hashlib.blake2b(json.dumps(list(cells)).encode(), digest_size=6).hexdigest()


class Comparison(NamedTuple):
    """An earlier frame beside the table. `now_at` has, for each of its rows, today's row of the same ids, or -1."""

    ids_hold: bool
    now_at: Array
    contents: Array
    contents_now: Array
    has_moved_in: Array
    was_there: Array

    @property
    def has_own_content(self) -> bool:
        """Whether content tells most rows apart."""
        return bool(len(pd.unique(self.contents[:5000])) > len(self.contents[:5000]) / 2)


class Rows:
    """`content` names the columns that say what a row is, the most telling first. `columns` are the ids in a file.

    Of `private` columns the record gets only digests. `batch` is the number of each row's batch, where there are any.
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
        self.columns = [f"{name}_id" if name.lower() in _OWN_COLUMNS else name for name in ids] or ["row"]
        self._cells = self._id_cells(self.ids)
        self._comparisons: dict[str, Comparison] = {}

    def __len__(self) -> int:
        return len(self.table)

    def _id_cells(self, names: Sequence[str]) -> list[Array]:
        return [self.table.keys([name]) for name in names] or [np.arange(len(self)).astype(str).astype(object)]

    def cells(self, row: int) -> tuple[str, ...]:
        return tuple(column[row] for column in self._cells)

    @cached_property
    def _by_ids(self) -> Any:
        return pd.Index(_joined(self._cells), dtype=object)

    def with_ids(self, cells: Sequence[str]) -> int:
        """The row, or -1."""
        return int(self._by_ids.get_indexer(["\n".join(cells)])[0])

    def plain_keys(self, rows: Array) -> list[str]:
        """Digests of the rows' ids; or, where they have none, of their positions and all their cells."""
        return [key_of(self.cells(row)) for row in rows] if self.ids else self.content_keys(rows)

    def content_keys(self, rows: Array) -> list[str]:
        part = self.table.take(rows)
        cells = [part.text(name) for name in sorted(part.names)] or [np.full(len(rows), self._file_digest)]
        return [key_of(line) for line in zip(rows.tolist(), *cells, strict=True)]

    @cached_property
    def _file_digest(self) -> str:
        """A bare matrix of votes has no other content."""
        return digest_of(self.table.path.read_bytes())

    def contents_to_record(self, rows: Array) -> list[dict[str, str | None]]:
        """Return what the record keeps of these rows."""
        return [
            {name: _concealed(cell) if name in self._private else cell for name, cell in content.items()}
            for content in self.contents(rows)
        ]

    def contents(self, rows: Array) -> list[dict[str, str | None]]:
        part = self.table.take(rows)
        cells = {name: part.text(name) for name in self.content}
        if not (cells or self.ids):
            cells = {"": np.full(len(rows), self._file_digest, dtype=object)}
        return [{name: column[i] for name, column in cells.items()} for i in range(len(rows))]

    @cached_property
    def frame(self) -> Frame:
        return self.frame_of_first(len(self))

    def frame_of_first(self, n_rows: int) -> Frame:
        columns = self.content[:_HASHED_COLUMNS] or ([] if self.ids else [""])
        hashes = np.array([hashes_of(_joined(self._cells)), *map(self._hashes_of, columns)])
        return Frame(self.ids, columns, packed(hashes[:, :n_rows]))

    def _hashes_of(self, name: str) -> Array:
        return hashes_of(self.table.text(name) if name else np.full(len(self), self._file_digest, dtype=object))

    def compared(self, frame: Frame, known: Iterable[Row]) -> Comparison:
        """`known` are the rows that were recorded in that frame."""
        if frame.id not in self._comparisons:
            self._comparisons[frame.id] = self._compare(frame, list(known))
        return self._comparisons[frame.id]

    def _compare(self, frame: Frame, known: Sequence[Row]) -> Comparison:
        ids, *columns = hashes_in(frame)
        nothing = np.zeros(len(self), dtype=bool)
        if frame.id == self.frame.id:
            return Comparison(True, np.arange(len(self)), ids, ids, nothing, ~nothing)
        cells = self._id_cells(frame.id_columns if set(frame.id_columns) <= set(self.table.names) else self.ids)
        now_at = _positions(ids, ids_now := hashes_of(_joined(cells)))
        pairs = [
            (old, new)
            for name, old in zip(frame.columns, columns, strict=True)
            if (new := self._now(name, old)) is not None
        ]
        if self._ids_are_stable or not pairs:
            ids_hold = self._ids_are_stable or not (frame.columns and _may_be_reused(cells))
            stand_ins = ids_now if ids_hold else np.zeros_like(ids_now)
            return Comparison(ids_hold, now_at, ids, stand_ins, nothing, np.isin(stand_ins, ids))
        then, now = (
            reduce(lambda total, one: total * np.uint64(1_000_003) + one, side) for side in zip(*pairs, strict=True)
        )
        # Content that only one row had, and that only one has.
        went_to = np.where(pd.Series(then).duplicated(keep=False), -1, _positions(then, now))
        has_moved, changed = (went_to >= 0) & (went_to != now_at), (now[now_at] != then) & (now_at >= 0)
        ids_hold = not np.any(has_moved & (now_at >= 0))
        if ids_hold and changed.sum() > _CHANGED * np.sum(now_at >= 0) and _may_be_reused(cells):
            ids_hold = self._are_edited([one for one in known if one.position >= 0 and changed[one.position]], now_at)
        has_moved_in = np.isin(np.arange(len(self)), went_to[has_moved])
        was_there = np.isin(ids_now, ids) | has_moved_in if ids_hold else np.isin(now, then)
        return Comparison(ids_hold, now_at, then, now, has_moved_in, was_there)

    def _now(self, name: str, old: Array) -> Array | None:
        """The hashes of a frame's column today. One that was renamed is known by its values."""
        if name in self.table.names or not name:
            return self._hashes_of(name)
        others = map(self._hashes_of, self.content[:_HASHED_COLUMNS])
        return next((new for new in others if np.isin(new, old).mean() > 0.5), None)

    def _are_edited(self, known: Sequence[Row], now_at: Array) -> bool:
        """Whether changed rows are still more like what their ids had than like what another id had."""
        old = [one.content for one in known[:60]]
        new = self.contents(now_at[[one.position for one in known[:60]]])
        own, other = ([_likeness(*pair) for pair in zip(side, new, strict=True)] for side in (old, old[1:] + old[:1]))
        return len(old) > 4 and bool(np.mean(1 + np.sign(np.subtract(own, other))) / 2 >= _RECOGNISED)

    def placed(self, known: Sequence[Row], then: Comparison) -> list[int]:
        """Today's row for each of some that were recorded in one frame; -1 for one that has left."""
        at_ids = [self.with_ids(one.ids) if one.position < 0 else int(then.now_at[one.position]) for one in known]
        found = [row if then.ids_hold or one.position < 0 else -1 for one, row in zip(known, at_ids, strict=True)]
        for i, one in enumerate(known):
            if found[i] < 0 <= one.position:
                found[i] = self._with_content(one, then, found)
        for i, (one, row, now) in enumerate(zip(known, at_ids, self.contents(np.maximum(at_ids, 0)), strict=True)):
            is_new = row >= 0 and not then.was_there[row] and row not in found
            if found[i] < 0 and is_new and _likeness(one.content, now) >= _ALIKE:
                found[i] = row
        return found

    def _with_content(self, known: Row, then: Comparison, taken: list[int]) -> int:
        """Of several copies of a text the nearest will do. Rows with the same few categories cannot be followed."""
        rows = np.flatnonzero(then.contents_now == then.contents[known.position])
        is_alone = len(rows) == 1 and np.count_nonzero(then.contents == then.contents[known.position]) == 1
        if not (is_alone or (then.has_moved_in.any() and then.has_own_content and not then.ids_hold)):
            return -1
        rows = np.setdiff1d(rows, taken)
        return int(rows[np.argmin(np.abs(rows - known.position))]) if len(rows) else -1


def id_texts(table: Table, columns: Sequence[str]) -> Array:
    """Return each row's ids as one text, with a line for each column."""
    return _joined(table.keys([name]) for name in columns)


def has_ids(table: Table, columns: Sequence[str], ids: Collection[str]) -> Array:
    """Return which rows have one of these ids, as `id_texts` writes them."""
    return np.asarray(pd.Index(id_texts(table, columns), dtype=object).isin(ids))


def packed(values: Array) -> str:
    """Return an array's bytes in base64, as events hold them."""
    return base64.b64encode(values.tobytes()).decode()


def unpacked(text: str, dtype: str) -> Array:
    return np.frombuffer(base64.b64decode(text), dtype)


def hashes_in(frame: Frame) -> Array:
    """Return a frame's hashes by column and row. The ids' come first."""
    return unpacked(frame.hashes, "<u8").reshape(len(frame.columns) + 1, -1)


def _concealed(cell: str | None) -> str:
    return _CONCEALED + digest_of((cell or "").encode(errors="replace"))[:16]


def _joined(columns: Iterable[Array]) -> Array:
    return reduce(lambda one, other: one + "\n" + other, (np.where(pd.isna(one), "", one) for one in columns))


def hashes_of(cells: Array) -> Array:
    return np.asarray(pd.util.hash_array(_joined([cells]), categorize=False), dtype="<u8")


def _positions(wanted: Array, among: Array) -> Array:
    """Where each is; -1 where it is nowhere, or in several places."""
    once = pd.Series(among).drop_duplicates(keep=False)
    return np.asarray(np.append(once.index, -1)[pd.Index(once).get_indexer(wanted)])


def _may_be_reused(cells: list[Array]) -> bool:
    """Running numbers, such as 1 to N or t5000 and on, which an export may give to other rows next time."""
    numbers = pd.to_numeric(pd.Series(cells[-1]).str.extract(r"^\D*(\d{1,15})$")[0])
    return bool(numbers.notna().all() and numbers.max() - numbers.min() < 2 * len(numbers))


def _likeness(recorded: dict[str, str | None], now: dict[str, str | None]) -> float:
    """Return the similarity of two rows from 0 to 1, over the columns that both have. Each counts by its length."""
    lengths, similarities = [], []
    for name in (name for name in recorded if name in now):
        old, new = ((row[name] or "")[:500].casefold() for row in (recorded, now))
        lengths.append(len(old) + len(new))
        if old.startswith(_CONCEALED):
            similarities.append(float(old == _concealed(now[name])))
        else:
            similarities.append(old == new or SequenceMatcher(None, old, new, autojunk=False).ratio())
    return float(np.average(similarities, weights=lengths)) if any(lengths) else 0.0
