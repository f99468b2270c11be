"""Reads a file of answers, as a spreadsheet saves it, and imports the answers into the record."""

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
from dimly.checking.rows import key_of, normalise_cell
from dimly.errors import DimlyError, format_list, short_repr, warn
from dimly.files.layout import NoRows
from dimly.files.options import ReadOptions
from dimly.files.readers import first_bytes, read_table
from dimly.files.table import Table
from dimly.files.writing import unescape_formula

# A function from a typed answer to the class that it means. It raises DimlyError if there is none.
LabelParser = Callable[[str], str]


class AnswerFileLine(NamedTuple):
    """One line of an answer file: its index in the file, its row's key in the record, and the answer."""

    number: int
    key: str
    label: str


class AnswerFile:
    """A file of answers, which is read once and may be imported into several histories.

    The time of its answers is the file's modification time. `filled` has the indices of the lines with an answer.
    """

    def __init__(self, path: Path, id_columns: list[str], encoding: str | None = None) -> None:
        encoding = None if first_bytes(path).startswith(codecs.BOM_UTF8) else encoding
        self.path, self.time = path, min(path.stat().st_mtime, time.time())
        try:
            self.table = read_table(path, ReadOptions(encoding=encoding, totals_row=False), all_text=True)
        except NoRows:
            self.table = Table(path, {}, 0, str)
        self._column_names = {name.casefold(): name for name in self.table.names}
        if len(self.table) and "answer" not in self._column_names:
            raise DimlyError(
                f"{path} has no column 'answer'. Give the columns {format_list([*id_columns, 'answer'])}, as in "
                "to_label.csv. For a labelling tool's export, use --votes FILE, and --answer to pick its question."
            )
        self.labels, self.keys, self.reviewers = map(self.column, ("answer", "key", "reviewer"))
        self.whys = [why.casefold() for why in self.column("why")]
        self.filled = np.flatnonzero(self.labels)

    def column(self, name: str) -> list[str]:
        """Return a column's cells as text, matching its name in any case. A missing column gives empty strings."""
        if name.casefold() not in self._column_names:
            return [""] * len(self.table)
        return [unescape_formula(cell or "") for cell in self.table.keys([self._column_names[name.casefold()]])]

    def _cell_error(self, number: int, name: str, problem: str) -> DimlyError:
        """Return a DimlyError about the cell in the line `number` and the column `name`."""
        return self.table.cell_error(number, self._column_names[name.casefold()], problem)

    def lines(self, checks: Checks, numbers: Array, keeps_strays: bool) -> list[AnswerFileLine]:
        """Return the lines with the indices `numbers`, one per row, each with its row's key in the record.

        Labels are as typed, and forgotten rows are dropped. Raises DimlyError if two lines give one row different
        answers. With `keeps_strays`, ids that match no row of the table are kept instead of refused.
        """
        numbers = numbers[~self.is_forgotten(checks.rows.columns, checks.history)[numbers]]
        line_by_key: dict[str, AnswerFileLine] = {}
        for number, key in zip(numbers.tolist(), self._match_keys(checks, numbers, keeps_strays), strict=True):
            line = line_by_key.setdefault(key, AnswerFileLine(number, key, self.labels[number]))
            if normalise_cell(line.label) != normalise_cell(self.labels[number]):
                raise self._cell_error(
                    number, "answer", f"contradicts the answer {short_repr(line.label)} for that row above. Keep one."
                )
        return list(line_by_key.values())

    def is_forgotten(self, id_columns: list[str], history: History) -> Array:
        """Return a mask of the lines whose row has been erased from the history."""
        keys, ids = history.forgotten_keys, history.forgotten_ids
        typed_ids = map("\n".join, zip(*map(self.column, id_columns), strict=True))
        return np.array(
            [key in keys or line_ids in ids for key, line_ids in zip(self.keys, typed_ids, strict=True)], dtype=bool
        )

    def rebuild_lost_rounds(self, checks: Checks) -> dict[str, Round]:
        """Rebuild the rounds that the record has lost from this file's column `chance`, and return them by row key."""
        chances = pd.to_numeric(pd.Series(self.column("chance"), dtype=str).str.replace(",", "."), errors="coerce")
        drawn = np.flatnonzero(np.isin(self.whys, WHY_DRAWN) & chances.between(0, 1, inclusive="right"))
        lines = [
            line
            for line in self.lines(checks, drawn, keeps_strays=True)
            if line.key not in checks.history.answers_by_key
        ]
        return checks.restore_rounds([(key, float(chances[number]), self.whys[number]) for number, key, _ in lines])

    def with_parsed_label(self, line: AnswerFileLine, parse_label: LabelParser) -> AnswerFileLine:
        """Return the line with its typed answer converted to a class name. Raise DimlyError if it names no class."""
        try:
            return line._replace(label=line.label and parse_label(line.label))
        except DimlyError as error:
            raise self._cell_error(line.number, "answer", error.message) from None

    def _match_keys(self, checks: Checks, numbers: Array, keeps_strays: bool) -> list[str]:
        """Return the record's key for the row of each given line, adding new rows to the history.

        A line is matched by its key, or else by its row's earlier ids and content, or else by its ids, or by its
        position if the file has no ids.
        """
        rows = checks.rows
        has_ids = bool(rows.ids) and all(name.casefold() in self._column_names for name in rows.columns)
        ids = list(zip(*map(self.column, rows.columns), strict=True))
        key_by_line: dict[int, int | str] = {}
        earlier_keys = self._keys_by_content(checks, ids)
        for number in numbers.tolist():
            if (key := self.keys[number] or earlier_keys.get(number, "")) in checks.row_of:
                if has_ids and _names_another_row(checks, key, ids[number]):
                    raise self._cell_error(
                        number, rows.columns[0], "has another row's key. Correct the id, or empty the key."
                    )
                key_by_line[number] = key
        unmatched = np.array([number for number in numbers if number not in key_by_line], dtype=int)
        if len(unmatched):
            matched_rows = (
                self._rows_by_ids(checks, unmatched, ids, keeps_strays)
                if has_ids
                else self._rows_by_position(checks, unmatched)
            )
            present = [(number, row) for number, row in zip(unmatched.tolist(), matched_rows, strict=True) if row >= 0]
            keys = checks.keys(np.array([row for _, row in present], dtype=int))
            key_by_line |= {number: key for (number, _), key in zip(present, keys, strict=True)}
        return [str(key_by_line.get(number) or checks.key_of_unmatched(ids[number])) for number in numbers.tolist()]

    def _keys_by_content(self, checks: Checks, ids: list[tuple[str, ...]]) -> dict[int, str]:
        """Return keys, by line index, for lines that show a row's ids and content from before it moved or left.

        This is for a sheet that has lost its column `key`.
        """
        if all(self.keys) or not checks.rows.content:
            return {}
        name, recorded_rows = checks.rows.content[0], checks.history.rows.values()
        moved_rows = (row for row in recorded_rows if list(checks.ids_of(row.key)) != row.ids and row.content.get(name))
        keys = {tuple(map(normalise_cell, (*row.ids, row.content[name] or ""))): row.key for row in moved_rows}
        lines = (
            tuple(map(normalise_cell, (*line_ids, cell))) for line_ids, cell in zip(ids, self.column(name), strict=True)
        )
        return {number: keys[line] for number, line in enumerate(lines) if line in keys}

    def _rows_by_ids(self, checks: Checks, numbers: Array, ids: list[tuple[str, ...]], keeps_strays: bool) -> list[int]:
        """Return the table row that each given line names by its ids or its key, or -1 if there is none.

        Raises DimlyError if the two name different rows. An unmatched line is refused too, unless `keeps_strays` is set
        or its key confirms its ids.
        """
        rows, matched_rows, row_by_key = checks.rows, [], dict[str, int]()
        for number in numbers.tolist():
            key, row = self.keys[number], rows.find_by_ids(ids[number])
            if key and key != key_of(ids[number]):
                # A spreadsheet may turn ids into numbers or dates, but it leaves the key intact.
                row_by_key = row_by_key or {key_of(rows.id_cells(position)): position for position in range(len(rows))}
                if row >= 0 and key in row_by_key and not _ids_match(ids[number], rows.id_cells(row_by_key[key])):
                    raise self._cell_error(
                        number, rows.columns[0], "has another row's key. Correct the id, or empty the key."
                    )
                row = row_by_key.get(key, row)
            if row < 0 and not (keeps_strays or key == key_of(ids[number])):
                problem = f"matches no row of {rows.table.path}. Correct it, or pass --skip-unmatched."
                raise self._cell_error(number, rows.columns[0], problem)
            matched_rows.append(row)
        return matched_rows

    def _rows_by_position(self, checks: Checks, numbers: Array) -> list[int]:
        """Return the table row that each given line names in its column `row`. Raise DimlyError if that row changed."""
        rows = checks.rows
        if "row" not in self._column_names:
            raise DimlyError(
                f"{self.path} has no column {format_list(rows.columns)} to identify its rows. Add it, name the file's "
                "id column with --id, or choose another --out."
            )
        positions = self.table.take(numbers).numbers(self._column_names["row"])
        is_in_table = np.isin(positions, np.arange(len(rows)))
        matched_rows = np.where(is_in_table, positions, 0).astype(int)
        for number, is_known, key in zip(numbers.tolist(), is_in_table, rows.content_keys(matched_rows), strict=True):
            if not is_known or self.keys[number] not in ("", key):
                problem = (
                    f"is not the row that was answered: {rows.table.path} has changed, and has no id column. "
                    "Restore it, or give it a column 'row' with the old positions and pass --id row."
                )
                raise self._cell_error(number, "row", problem)
        return list(matched_rows.tolist())

    def matching_sheet(self, checks: Checks, lines: list[AnswerFileLine]) -> Sheet | None:
        """Return the recorded sheet that this file was made from, or None if no sheet shares enough of its rows.

        It is the sheet that shares the most rows, and the latest on a tie.
        """
        why_by_key = dict(zip(self.keys, self.whys, strict=True)) | {line.key: self.whys[line.number] for line in lines}
        why_by_key = {key: why for key, why in why_by_key.items() if key}

        def n_shared(sheet: Sheet) -> int:
            """Count the rows shared with a sheet, or return 0 if most drawn rows have a different `why` there."""
            drawn = {key: checks.history.rounds[name].why for key, name in sheet.rounds.items()}
            marked = {key: why for key, why in why_by_key.items() if why in (*WHY_DRAWN, COMPARED)}
            if 2 * sum(drawn.get(key) == why for key, why in marked.items()) < min(len(marked), len(drawn)):
                return 0
            return len(why_by_key.keys() & sheet.suggestions.keys())

        best = max(reversed(checks.history.sheets), key=n_shared, default=None)
        return best if best and 2 * n_shared(best) >= max(min(len(why_by_key), len(best.suggestions)), 1) else None

    def import_answers(
        self,
        checks: Checks,
        lines: list[AnswerFileLine],
        sheet: Sheet | None = None,
        after: float = 0.0,
        restored: Mapping[str, Round] | None = None,
    ) -> None:
        """Add the lines' answers to the history, with the `restored` rounds that drew their rows.

        Against an answer given on the review page, the newer answer wins. Against another file, the file that is
        imported later wins. Both kinds of conflict give a warning. No answer is dated earlier than `after`.
        """
        history, changed, outdated = checks.history, list[str](), list[str]()
        n_open, name = len(checks.rows) - len(checks.labels), self.path.name
        asked_again = history.outdated if sheet else ()
        for number, key, label in lines:
            from_sheet = [
                answer for answer in history.answers_by_key.get(key, ()) if sheet and answer.sheet == sheet.id
            ]
            # Skip answers already imported. A hand-made list without keys may share a sheet's rows by coincidence.
            if from_sheet and from_sheet[-1].label == label and (self.keys[number] or from_sheet[-1].origin == name):
                continue
            old_label, asked_in = history.label_of(key), sheet.rounds.get(key) if sheet else None
            if restored and key in restored:
                history.add(restored[key])
                asked_in = restored[key].id
            if not asked_in and self.whys[number].startswith(RANDOM) and old_label is None and checks.row_of[key] >= 0:
                asked_in = checks.record_external_draw(key, n_open).id
            if old_label == label and not asked_in and key not in asked_again:
                continue
            # This answer is dated after earlier files' answers and after skips, so that it overrides them.
            overridden = [
                answer for answer in history.answers_by_key.get(key, ()) if answer.origin != PAGE or answer.label == ""
            ]
            answer_time = max(self.time, after, *(answer.time + 1e-6 for answer in overridden))
            history.add(
                Answer(key, label, answer_time, self.reviewers[number], name, asked_in, sheet.id if sheet else None)
            )
            n_open -= old_label is None
            if old_label and old_label != label:
                (changed if history.label_of(key) == label else outdated).append(checks.ids_of(key)[0])
        if changed:
            warn(f"{self.path} changes the earlier answers of {format_list(changed)}. The record keeps both.")
        if outdated:
            warn(
                f"{self.path} clashes with newer answers on the page for {format_list(outdated)}. The newer ones count."
            )


def _ids_match(typed: tuple[str, ...], ids: tuple[str, ...]) -> bool:
    """Return whether two tuples of ids are equal, apart from what a spreadsheet may do to them."""
    return list(map(normalise_cell, typed)) == list(map(normalise_cell, ids))


def _names_another_row(checks: Checks, key: str, typed: tuple[str, ...]) -> bool:
    """Return whether a line's typed ids belong to a different row than its key does.

    It is False for a row that has moved or left, which may have had any ids when the file was written.
    """
    ids = checks.ids_of(key)
    has_stayed = checks.row_of[key] >= 0 and list(ids) == checks.history.rows[key].ids
    return has_stayed and not _ids_match(typed, ids) and checks.rows.find_by_ids(typed) >= 0
