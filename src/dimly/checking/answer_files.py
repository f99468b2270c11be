"""A file of answers, as a spreadsheet saves it: reading it, and taking it into the record."""

import codecs
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.checking.checks import Checks
from dimly.checking.events import COMPARED, PAGE, RANDOM, WHY_DRAWN, Answer, Round, Sheet
from dimly.checking.history import History
from dimly.checking.rows import as_typed, key_of
from dimly.errors import DimlyError, listed, shown, warn
from dimly.files.layout import NoRows
from dimly.files.options import ReadOptions
from dimly.files.readers import first_bytes, read_table
from dimly.files.table import Table
from dimly.files.writing import from_inert

# The class that a typed one means. It raises the reason where there is none.
Spelling = Callable[[str], str]


class Line(NamedTuple):
    number: int
    key: str
    label: str


class AnswerFile:
    """It is read once, and may be taken into several histories. Its answers are as old as its last saving."""

    def __init__(self, path: Path, id_columns: list[str], encoding: str | None = None) -> None:
        encoding = None if first_bytes(path).startswith(codecs.BOM_UTF8) else encoding
        self.path, self.time = path, min(path.stat().st_mtime, time.time())
        try:
            self.table = read_table(path, ReadOptions(encoding=encoding, totals_row=False), all_text=True)
        except NoRows:
            self.table = Table(path, {}, 0, str)
        self._named = {name.casefold(): name for name in self.table.names}
        if len(self.table) and "answer" not in self._named:
            raise DimlyError(
                f"{path} has no column 'answer'. Give the columns {listed([*id_columns, 'answer'])}, as in "
                "to_label.csv. For a labelling tool's export, use --votes FILE, and --answer to pick its question."
            )
        self.labels, self.keys, self.reviewers = map(self.column, ("answer", "key", "reviewer"))
        self.whys = [why.casefold() for why in self.column("why")]
        self.filled = np.flatnonzero(self.labels)

    def column(self, name: str) -> list[str]:
        if name.casefold() not in self._named:
            return [""] * len(self.table)
        return [from_inert(cell or "") for cell in self.table.keys([self._named[name.casefold()]])]

    def _refusal(self, number: int, name: str, problem: str) -> DimlyError:
        return self.table.refusal(number, self._named[name.casefold()], problem)

    def lines(self, checks: Checks, numbers: Array, keeps_strays: bool) -> list[Line]:
        """Return these lines, each row once, with their keys in the record. Labels are as typed; forgotten rows go."""
        numbers = numbers[~self.is_forgotten(checks.rows.columns, checks.history)[numbers]]
        found: dict[str, Line] = {}
        for number, key in zip(numbers.tolist(), self._keys(checks, numbers, keeps_strays), strict=True):
            line = found.setdefault(key, Line(number, key, self.labels[number]))
            if as_typed(line.label) != as_typed(self.labels[number]):
                raise self._refusal(number, "answer", f"contradicts {shown(line.label)} above. Keep one.")
        return list(found.values())

    def is_forgotten(self, id_columns: list[str], history: History) -> Array:
        """Return which lines are about a row that the history has forgotten."""
        keys, ids = history.forgotten_keys, history.forgotten_ids
        typed = map("\n".join, zip(*map(self.column, id_columns), strict=True))
        return np.array([key in keys or own in ids for key, own in zip(self.keys, typed, strict=True)], dtype=bool)

    def lost_rounds(self, checks: Checks) -> dict[str, Round]:
        """Rebuild the rounds of this file's drawn rows from their chances, where the record has lost them."""
        chances = pd.to_numeric(pd.Series(self.column("chance"), dtype=str).str.replace(",", "."), errors="coerce")
        drawn = np.flatnonzero(np.isin(self.whys, WHY_DRAWN) & chances.between(0, 1, inclusive="right"))
        lines = [line for line in self.lines(checks, drawn, keeps_strays=True) if line.key not in checks.history.given]
        return checks.restore_rounds([(key, float(chances[number]), self.whys[number]) for number, key, _ in lines])

    def spelt(self, line: Line, spelling: Spelling) -> Line:
        try:
            return line._replace(label=line.label and spelling(line.label))
        except DimlyError as error:
            raise self._refusal(line.number, "answer", error.message) from None

    def _keys(self, checks: Checks, numbers: Array, keeps_strays: bool) -> list[str]:
        rows = checks.rows
        has_ids = bool(rows.ids) and all(name.casefold() in self._named for name in rows.columns)
        ids = list(zip(*map(self.column, rows.columns), strict=True))
        places: dict[int, int | str] = {}
        earlier = self._keys_by_content(checks, ids)
        for number in numbers.tolist():
            if (key := self.keys[number] or earlier.get(number, "")) in checks.row_of:
                if has_ids and _names_another_row(checks, key, ids[number]):
                    raise self._refusal(
                        number, rows.columns[0], "has another row's key. Correct the id, or empty the key."
                    )
                places[number] = key
        unknown = np.array([number for number in numbers if number not in places], dtype=int)
        if len(unknown):
            found = self._by_ids(checks, unknown, ids, keeps_strays) if has_ids else self._by_position(checks, unknown)
            present = [(number, row) for number, row in zip(unknown.tolist(), found, strict=True) if row >= 0]
            keys = checks.keys(np.array([row for _, row in present], dtype=int))
            places |= {number: key for (number, _), key in zip(present, keys, strict=True)}
        return [str(places.get(number) or checks.key_of_stray(ids[number])) for number in numbers.tolist()]

    def _keys_by_content(self, checks: Checks, ids: list[tuple[str, ...]]) -> dict[int, str]:
        """For a sheet that has lost its keys: the lines that show a row as it was before it moved or left."""
        if all(self.keys) or not checks.rows.content:
            return {}
        name, known = checks.rows.content[0], checks.history.rows.values()
        away = (one for one in known if list(checks.ids_of(one.key)) != one.ids and one.content.get(name))
        keys = {tuple(map(as_typed, (*one.ids, one.content[name] or ""))): one.key for one in away}
        lines = (tuple(map(as_typed, (*own, cell))) for own, cell in zip(ids, self.column(name), strict=True))
        return {number: keys[line] for number, line in enumerate(lines) if line in keys}

    def _by_ids(self, checks: Checks, numbers: Array, ids: list[tuple[str, ...]], keeps_strays: bool) -> list[int]:
        rows, found, by_key = checks.rows, [], dict[str, int]()
        for number in numbers.tolist():
            key, row = self.keys[number], rows.with_ids(ids[number])
            if key and key != key_of(ids[number]):
                # A spreadsheet turns ids into numbers and dates, which the key outlasts.
                by_key = by_key or {key_of(rows.cells(one)): one for one in range(len(rows))}
                if row >= 0 and key in by_key and not _are_alike(ids[number], rows.cells(by_key[key])):
                    raise self._refusal(
                        number, rows.columns[0], "has another row's key. Correct the id, or empty the key."
                    )
                row = by_key.get(key, row)
            if row < 0 and not (keeps_strays or key == key_of(ids[number])):
                problem = f"matches no row of {rows.table.path}. Correct it, or pass --skip-unmatched."
                raise self._refusal(number, rows.columns[0], problem)
            found.append(row)
        return found

    def _by_position(self, checks: Checks, numbers: Array) -> list[int]:
        rows = checks.rows
        if "row" not in self._named:
            raise DimlyError(
                f"{self.path} has no column {listed(rows.columns)} to name its rows by. Add it, pass its own id "
                "column with --id, or choose another --out."
            )
        positions = self.table.take(numbers).numbers(self._named["row"])
        known = np.isin(positions, np.arange(len(rows)))
        found = np.where(known, positions, 0).astype(int)
        for number, is_known, key in zip(numbers.tolist(), known, rows.content_keys(found), strict=True):
            if not is_known or self.keys[number] not in ("", key):
                problem = (
                    f"is not the row that was answered: {rows.table.path} has changed, and has no ids to follow. "
                    "Restore it, or give it a column 'row' with the old positions and pass --id row."
                )
                raise self._refusal(number, "row", problem)
        return list(found.tolist())

    def sheet_of(self, checks: Checks, lines: list[Line]) -> Sheet | None:
        """The sheet that this file was made from: the latest of those that have most of its rows, asked alike."""
        asked = dict(zip(self.keys, self.whys, strict=True)) | {one.key: self.whys[one.number] for one in lines}
        asked = {key: why for key, why in asked.items() if key}

        def n_shared(sheet: Sheet) -> int:
            drawn = {key: checks.history.rounds[name].why for key, name in sheet.rounds.items()}
            marked = {key: why for key, why in asked.items() if why in (*WHY_DRAWN, COMPARED)}
            if 2 * sum(drawn.get(key) == why for key, why in marked.items()) < min(len(marked), len(drawn)):
                return 0
            return len(asked.keys() & sheet.suggestions.keys())

        best = max(reversed(checks.history.sheets), key=n_shared, default=None)
        return best if best and 2 * n_shared(best) >= max(min(len(asked), len(best.suggestions)), 1) else None

    def take_in(
        self,
        checks: Checks,
        lines: list[Line],
        sheet: Sheet | None = None,
        after: float = 0.0,
        restored: Mapping[str, Round] | None = None,
    ) -> None:
        """Add the lines' answers to the history, with the `restored` rounds that asked them.

        Against an answer on the page the newer counts, and against another file the one that is brought later.
        """
        history, changed, outdated = checks.history, list[str](), list[str]()
        n_open, name = len(checks.rows) - len(checks.labels), self.path.name
        asked_again = history.outdated if sheet else ()
        for number, key, label in lines:
            own = [one for one in history.given.get(key, ()) if sheet and one.sheet == sheet.id]
            # A list that a person made may only happen to share its rows with a sheet.
            if own and own[-1].label == label and (self.keys[number] or own[-1].origin == name):
                continue
            before, asked_in = history.label_of(key), sheet.rounds.get(key) if sheet else None
            if restored and key in restored:
                history.add(restored[key])
                asked_in = restored[key].id
            if not asked_in and self.whys[number].startswith(RANDOM) and before is None and checks.row_of[key] >= 0:
                asked_in = checks.adopt(key, n_open).id
            if before == label and not asked_in and key not in asked_again:
                continue
            # A skip is no answer, and gives way.
            beaten = [one for one in history.given.get(key, ()) if one.origin != PAGE or one.label == ""]
            when = max(self.time, after, *(one.time + 1e-6 for one in beaten))
            history.add(Answer(key, label, when, self.reviewers[number], name, asked_in, sheet.id if sheet else None))
            n_open -= before is None
            if before and before != label:
                (changed if history.label_of(key) == label else outdated).append(checks.ids_of(key)[0])
        if changed:
            warn(f"{self.path} changes the earlier answers of {listed(changed)}. The record keeps both.")
        if outdated:
            warn(f"{self.path} clashes with newer answers on the page for {listed(outdated)}. Those count.")


def _are_alike(typed: tuple[str, ...], ids: tuple[str, ...]) -> bool:
    return list(map(as_typed, typed)) == list(map(as_typed, ids))


def _names_another_row(checks: Checks, key: str, typed: tuple[str, ...]) -> bool:
    """A row that has moved or left may have had any ids when the file was written."""
    ids = checks.ids_of(key)
    has_stayed = checks.row_of[key] >= 0 and list(ids) == checks.history.rows[key].ids
    return has_stayed and not _are_alike(typed, ids) and checks.rows.with_ids(typed) >= 0
