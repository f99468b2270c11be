"""`Rows`: today's table, and where the rows that a record knows are in it now.

A row follows its ids, also past an edit. Where ids have been dealt out afresh, it follows its content instead.
"""

import base64
import hashlib
import json
import unicodedata
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.checking.events import Frame, Row, digest_of
from dimly.files.table import Table

_OWN_COLUMNS = ("suggestion", "why", "answer", "key")
# A frame hashes no more columns than this, which tell rows apart well enough.
_HASHED_COLUMNS = 6
# Running numbers were dealt out afresh once this share of them has other content. An edit keeps this much of a row.
_REPLACED, _ALIKE = 0.1, 0.8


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


class _Comparison(NamedTuple):
    """An earlier frame beside the table. `now_at` has, for each of its rows, today's row of the same ids, or -1."""

    ids_hold: bool
    now_at: Array
    contents: Array
    contents_now: Array
    has_moved_in: Array
    was_there: Array


class Rows:
    """`content` names the columns that say what a row is, the most telling first. `columns` are the ids in a file."""

    def __init__(self, table: Table, ids: Sequence[str], content: Sequence[str]) -> None:
        self.table, self.ids, self.content = table, list(ids), list(content)
        self.columns = [f"{name}_id" if name.lower() in _OWN_COLUMNS else name for name in ids] or ["row"]
        self._cells = self._id_cells(self.ids)
        self._comparisons: dict[str, _Comparison] = {}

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

    def contents(self, rows: Array) -> list[dict[str, str | None]]:
        part = self.table.take(rows)
        cells = {name: part.text(name) for name in self.content}
        if not (cells or self.ids):
            cells = {"": np.full(len(rows), self._file_digest, dtype=object)}
        return [{name: column[i] for name, column in cells.items()} for i in range(len(rows))]

    @cached_property
    def frame(self) -> Frame:
        columns = self.content[:_HASHED_COLUMNS]
        hashes = np.array([_hashes(self._cells), self._content_hashes(columns)])
        return Frame(self.ids, columns, base64.b64encode(hashes.tobytes()).decode())

    def _content_hashes(self, columns: Sequence[str]) -> Array:
        rest = "" if self.ids or columns else self._file_digest
        return _hashes([self.table.text(name) for name in columns] or [np.full(len(self), rest, dtype=object)])

    def were_in(self, frame: Frame) -> Array:
        """Which of today's rows the frame had."""
        return self._compared(frame).was_there

    def _compared(self, frame: Frame) -> _Comparison:
        if frame.id not in self._comparisons:
            self._comparisons[frame.id] = self._compare(frame)
        return self._comparisons[frame.id]

    def _compare(self, frame: Frame) -> _Comparison:
        ids, contents = np.frombuffer(base64.b64decode(frame.hashes), "<u8").reshape(2, -1)
        nothing = np.zeros(len(self), dtype=bool)
        if frame.id == self.frame.id:
            return _Comparison(True, np.arange(len(self)), contents, contents, nothing, ~nothing)
        has_ids, has_content = (set(names) <= set(self.table.names) for names in (frame.id_columns, frame.columns))
        cells = self._id_cells(frame.id_columns if has_ids else self.ids)
        now_at = _positions(ids, ids_now := _hashes(cells))
        if not has_content:
            return _Comparison(True, now_at, contents, np.zeros(len(self), "<u8"), nothing, np.isin(ids_now, ids))
        now = self._content_hashes(frame.columns)
        # Content that only one row had, and that only one has.
        went_to = np.where(pd.Series(contents).duplicated(keep=False), -1, _positions(contents, now))
        has_moved = (went_to >= 0) & (went_to != now_at)
        changed = (now[now_at] != contents)[now_at >= 0]
        ids_hold = not np.any(has_moved & (now_at >= 0))
        ids_hold &= not (changed.sum() > _REPLACED * len(changed) and _are_running_numbers(cells))
        has_moved_in = np.isin(np.arange(len(self)), went_to[has_moved])
        was_there = np.isin(ids_now, ids) | has_moved_in if ids_hold else np.isin(now, contents)
        return _Comparison(ids_hold, now_at, contents, now, has_moved_in, was_there)

    def placed(self, known: Sequence[Row], frame: Frame) -> list[int]:
        """Today's row for each of some that were recorded in one frame; -1 for one that has left."""
        then = self._compared(frame)
        at_ids = [self.with_ids(one.ids) if one.position < 0 else int(then.now_at[one.position]) for one in known]
        found, contents = [-1] * len(known), self.contents(np.maximum(at_ids, 0))
        for i, (one, row) in enumerate(zip(known, at_ids, strict=True)):
            if row >= 0 and (then.ids_hold or _likeness(one.content, contents[i], exactly=True)):
                found[i] = row
        for i, (one, row) in enumerate(zip(known, at_ids, strict=True)):
            if found[i] < 0 and one.position >= 0:
                found[i] = self._with_content(one, then, found)
            if found[i] < 0 <= row and row not in found and not then.has_moved_in[row]:
                found[i] = row if _likeness(one.content, contents[i]) >= _ALIKE else -1
        return found

    def _with_content(self, known: Row, then: _Comparison, taken: list[int]) -> int:
        """Of several rows with that content, only a table that was numbered afresh offers the nearest."""
        rows = np.flatnonzero(then.contents_now == then.contents[known.position])
        if not then.has_moved_in.any() or (then.ids_hold and not then.has_moved_in[rows].any()):
            return -1
        rows = np.setdiff1d(rows, taken)
        rows = rows[np.argsort(np.abs(rows - known.position), kind="stable")[:20]]
        same = (row for row, now in zip(rows, self.contents(rows), strict=True) if _likeness(known.content, now, True))
        return int(next(same, -1))


def _joined(columns: Iterable[Array]) -> Array:
    return reduce(lambda one, other: one + "\n" + other, (np.where(pd.isna(one), "", one) for one in columns))


def _hashes(columns: Iterable[Array]) -> Array:
    return np.asarray(pd.util.hash_array(_joined(columns), categorize=False), dtype="<u8")


def _positions(wanted: Array, among: Array) -> Array:
    """Where each is; -1 where it is nowhere, or in several places."""
    once = pd.Series(among).drop_duplicates(keep=False)
    return np.asarray(np.append(once.index, -1)[pd.Index(once).get_indexer(wanted)])


def _are_running_numbers(cells: list[Array]) -> bool:
    """Such as 1 to N, or t0001 and on, which an export may give to other rows next time."""
    numbers = pd.to_numeric(pd.Series(cells[-1]).str.extract(r"^\D*(\d{1,15})$")[0])
    return bool(numbers.notna().all() and numbers.min() <= 1 and numbers.max() <= len(numbers))


def _likeness(one: dict[str, str | None], other: dict[str, str | None], exactly: bool = False) -> float:
    """From 0 to 1, over the columns that both have. Each counts by its length."""
    pairs = [(one[name] or "", other[name] or "") for name in one if name in other]
    if (is_same := all(old == new for old, new in pairs)) or exactly:
        return float(is_same)
    pairs = [(old[:2000].casefold(), new[:2000].casefold()) for old, new in pairs]
    alike = [old == new or (" " in old and SequenceMatcher(None, old, new, False).ratio()) for old, new in pairs]
    return float(np.average(alike, weights=[len(old) + len(new) for old, new in pairs]))
