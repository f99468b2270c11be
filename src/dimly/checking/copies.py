"""Builds the record's editable copies, `answers.csv` and `kept_keywords.csv`, and imports people's edits of them."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dimly.checking.answer_files import AnswerFile, AnswerFileLine, LabelParser
from dimly.checking.checks import Checks
from dimly.checking.events import PAGE, Answer, Copy, Keyword, Remark, digest_of
from dimly.checking.history import History
from dimly.checking.record import ANSWERS, KEPT_KEYWORDS
from dimly.errors import DimlyError, format_list, warn
from dimly.files.by_class import read_by_class
from dimly.files.layout import NoRows
from dimly.files.readers import read_table
from dimly.files.table import Table
from dimly.files.writing import csv_bytes, unescape_formula

_ANSWER_COLUMNS, _KEYWORD_COLUMNS = ("answer", "why", "key", "chance"), ("class", "phrase")


class EditableCopies:
    """The editable CSV copies of the record in one folder. This class reads the files, and never writes them.

    `parser_for` returns the parser of typed class names for a history. Its second argument says whether new classes are
    allowed.
    """

    def __init__(self, folder: Path, parser_for: Callable[[History, bool], LabelParser]) -> None:
        self.folder, self._parser_for = folder, parser_for

    def contents(self, checks: Checks) -> Iterator[tuple[str, bytes]]:
        """Yield the file name and the up-to-date bytes of each copy that should exist."""
        history = checks.history
        if history.answers_by_key or (self.folder / ANSWERS).exists():
            answers = {
                key: (*checks.ids_of(key), label, history.why(key), key, history.chance_text(key))
                for key, label in history.labels.items()
            }
            yield (
                ANSWERS,
                _csv_with_remarks((*checks.rows.columns, *_ANSWER_COLUMNS), answers, history.remarks[ANSWERS]),
            )
        if history.keywords or (self.folder / KEPT_KEYWORDS).exists():
            keywords = {"\n".join(pair): pair for pair in history.keywords}
            yield KEPT_KEYWORDS, _csv_with_remarks(_KEYWORD_COLUMNS, keywords, history.remarks[KEPT_KEYWORDS])

    def was_edited(self, history: History, name: str) -> bool:
        """Return whether the copy `name` exists and differs from the version that the record last saw."""
        path, copies = self.folder / name, history.copies[name]
        return path.exists() and not (copies and copies[-1].digest == digest_of(path.read_bytes()))

    def import_edits(self, checks: Checks) -> list[str]:
        """Add people's edits of the copies to the history, and return the names of the edited files.

        A copy that the history has never seen is imported whole.
        """
        history = checks.history
        edited = [name for name in (KEPT_KEYWORDS, ANSWERS) if self.was_edited(history, name)]
        if KEPT_KEYWORDS in edited or not (self.folder / KEPT_KEYWORDS).exists():
            self._import_keywords(history)
        if ANSWERS in edited:
            data = (self.folder / ANSWERS).read_bytes()
            self._import_answers(checks)
            history.add(Copy(ANSWERS, digest_of(data), time.time()))
        return edited

    def _import_keywords(self, history: History) -> None:
        """Record the keywords and remarks that were added to or deleted from `kept_keywords.csv`."""
        path, copies = self.folder / KEPT_KEYWORDS, history.copies[KEPT_KEYWORDS]
        if not (path.exists() or (copies and history.keywords)):
            return
        before, pairs = history.before(copies[-1]).keywords if copies else [], []
        try:
            table = read_table(path, all_text=True) if path.exists() and path.read_bytes().strip() else None
        except NoRows:
            table = None
        parse_label = self._parser_for(history, not copies)
        for number, (label, phrase) in enumerate([] if table is None else read_by_class(table, "phrase").to_numpy()):
            try:
                pairs.append((label if (label, phrase) in before else parse_label(label), phrase))
            except DimlyError as error:
                raise DimlyError(f"{path}, {table and table.locate(number)}: {label!r} {error.message}") from None
        now = time.time()
        history.add(*(Keyword(*pair, True, now) for pair in pairs if pair not in (*before, *history.keywords)))
        if deleted := [pair for pair in before if pair not in pairs and pair in history.keywords]:
            history.add(*(Keyword(*pair, False, now) for pair in deleted))
            warn(
                f"{path} no longer has the keywords {format_list(phrase for _, phrase in deleted)}, so they are not "
                "used."
            )
        if table is not None:
            keys = dict(enumerate(map("\n".join, pairs)))
            history.add(*_changed_remarks(table, keys, _KEYWORD_COLUMNS, history.remarks[KEPT_KEYWORDS]))
        history.add(Copy(KEPT_KEYWORDS, digest_of(path.read_bytes()) if path.exists() else "", now))

    def _import_answers(self, checks: Checks) -> None:
        """Record the corrections, deletions and remarks that were made in `answers.csv`.

        The file is compared with the version that it was edited from, so a stale file does not undo newer answers.
        """
        history, file = checks.history, AnswerFile(self.folder / ANSWERS, checks.rows.columns)
        copies = history.copies[ANSWERS]
        lines = file.lines(checks, np.arange(len(file.table)), keeps_strays=not copies)
        listed_keys = {line.key for line in lines}
        before = _history_before_edit(history, copies, listed_keys)
        parse_label = self._parser_for(history, not copies)
        edits = [file.with_parsed_label(line, parse_label) for line in lines if line.label != before.label_of(line.key)]
        edits = [line for line in edits if line.label != before.label_of(line.key)]
        outdated = [line.key for line in edits if _was_corrected_on_the_page(history, line)]
        # Date an edit after the answers that its author saw, even if the clocks disagree.
        earliest_time = max((answer.time for answer in before.latest.values()), default=0.0) + 1e-6
        restored = None if copies else file.rebuild_lost_rounds(checks)
        file.import_answers(
            checks, [line for line in edits if line.key not in outdated], after=earliest_time, restored=restored
        )
        deleted = [key for key in before.labels.keys() - listed_keys if history.latest[key] == before.latest[key]]
        history.add(*(Answer(key, None, max(file.time, earliest_time), "", ANSWERS) for key in sorted(deleted)))
        keys, dimly_columns = {line.number: line.key for line in lines}, (*checks.rows.columns, "row", *_ANSWER_COLUMNS)
        history.add(*_changed_remarks(file.table, keys, dimly_columns, before.remarks[ANSWERS]))
        if deleted:
            ids = sorted(checks.ids_of(key)[0] for key in deleted)
            warn(f"The answers of {format_list(ids)} were deleted from {file.path}, and no longer count.")
        outdated += history.labels.keys() - before.labels.keys() - listed_keys
        if outdated:
            ids = sorted(checks.ids_of(key)[0] for key in outdated)
            warn(
                f"{file.path} was out of date for {format_list(ids)}. The newer answers in the record are kept. "
                "To withdraw one, empty its cell and keep its line."
            )


def _csv_with_remarks(header: Sequence[str], lines: dict[str, Any], remarks: dict[tuple[str, str], str]) -> bytes:
    """Return a copy as CSV bytes, with the columns that people added after dimly's. `lines` has the cells by key."""
    columns = list(dict.fromkeys(column for (_, column), text in remarks.items() if text))
    body = ((*line, *(remarks.get((key, column), "") for column in columns)) for key, line in lines.items())
    return csv_bytes([(*header, *columns), *body])


def _changed_remarks(
    table: Table, keys: dict[int, str], dimly_columns: Iterable[str], before: dict[tuple[str, str], str]
) -> list[Remark]:
    """Return a `Remark` for each cell that differs from `before`, in the columns that people added.

    `keys` maps each line's index to its key.
    """
    reserved, listed_keys = {name.casefold() for name in dimly_columns}, set(keys.values())
    current = {cell: "" for cell in before if cell[0] in listed_keys}
    for column in (name for name in table.names if name.casefold() not in reserved):
        cells = table.text(column)
        current |= {(key, column): unescape_formula(cells[number] or "") for number, key in keys.items()}
    changed = {cell: text for cell, text in current.items() if text != before.get(cell, "")}
    return [Remark(table.path.name, *cell, text, time.time()) for cell, text in changed.items()]


def _was_corrected_on_the_page(history: History, line: AnswerFileLine) -> bool:
    """Return whether a line repeats a recorded answer for a row that was last answered on the review page."""
    answers = history.answers_by_key.get(line.key, [])
    return any(answer.label == line.label for answer in answers) and history.latest[line.key].origin == PAGE


def _history_before_edit(history: History, copies: list[Copy], keys: set[str]) -> History:
    """Return the history as it was when the edited version of `answers.csv` was written.

    An editor may have had the file open while more answers came in, so the version is inferred from the row `keys` that
    the file lists. So deleting only the newest answers can look like an older version, and then withdraws nothing. The
    history is empty if no version matches.
    """
    if not copies:
        return History()
    last = history.before(copies[-1])
    first_answer_at = {key: history.index_of[last.standing_answers(key)[0].id] for key in last.labels}
    newest = max((place for key, place in first_answer_at.items() if key in keys), default=-1)
    if newest < 0:
        return History()
    oldest = next(copy for copy in copies if history.index_of[copy.id] > newest)
    misses_later_answers = any(place > history.index_of[oldest.id] for place in first_answer_at.values())
    return history.before(oldest) if misses_later_answers else last
