"""The record's two copies, `answers.csv` and `kept_keywords.csv`: what they should hold, and people's edits of them."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dimly.checking.answer_files import AnswerFile, Line, Spelling
from dimly.checking.checks import Checks
from dimly.checking.events import PAGE, Answer, Copy, Keyword, Remark, digest_of
from dimly.checking.history import History
from dimly.checking.record import ANSWERS, KEPT_KEYWORDS
from dimly.errors import DimlyError, listed, warn
from dimly.files.by_class import read_by_class
from dimly.files.layout import NoRows
from dimly.files.readers import read_table
from dimly.files.table import Table
from dimly.files.writing import csv_bytes, from_inert

_ANSWER_COLUMNS, _KEYWORD_COLUMNS = ("answer", "why", "key", "chance"), ("class", "phrase")


class Copies:
    """The copies in one folder. It only reads them.

    `spelling` gives the reader of typed classes for a history, and is told whether it may meet new ones.
    """

    def __init__(self, folder: Path, spelling: Callable[[History, bool], Spelling]) -> None:
        self.folder, self._spelling = folder, spelling

    def contents(self, checks: Checks) -> Iterator[tuple[str, bytes]]:
        """Yield the name and the bytes of each copy that should exist."""
        history = checks.history
        if history.given or (self.folder / ANSWERS).exists():
            answers = {
                key: (*checks.ids_of(key), label, history.why(key), key, history.chance(key))
                for key, label in history.labels.items()
            }
            yield ANSWERS, _with_remarks((*checks.rows.columns, *_ANSWER_COLUMNS), answers, history.remarks[ANSWERS])
        if history.keywords or (self.folder / KEPT_KEYWORDS).exists():
            keywords = {"\n".join(pair): pair for pair in history.keywords}
            yield KEPT_KEYWORDS, _with_remarks(_KEYWORD_COLUMNS, keywords, history.remarks[KEPT_KEYWORDS])

    def was_edited(self, history: History, name: str) -> bool:
        """Return whether a copy differs from what the record last knew it to hold."""
        path, copies = self.folder / name, history.copies[name]
        return path.exists() and not (copies and copies[-1].digest == digest_of(path.read_bytes()))

    def take_in_edits(self, checks: Checks) -> list[str]:
        """Add the edits to the history, and return the edited files. A copy that is new to it is taken whole."""
        history = checks.history
        edited = [name for name in (KEPT_KEYWORDS, ANSWERS) if self.was_edited(history, name)]
        if KEPT_KEYWORDS in edited or not (self.folder / KEPT_KEYWORDS).exists():
            self._take_in_keywords(history)
        if ANSWERS in edited:
            data = (self.folder / ANSWERS).read_bytes()
            self._take_in_answers(checks)
            history.add(Copy(ANSWERS, digest_of(data), time.time()))
        return edited

    def _take_in_keywords(self, history: History) -> None:
        path, copies = self.folder / KEPT_KEYWORDS, history.copies[KEPT_KEYWORDS]
        if not (path.exists() or (copies and history.keywords)):
            return
        before, pairs = history.before(copies[-1]).keywords if copies else [], []
        try:
            table = read_table(path, all_text=True) if path.exists() and path.read_bytes().strip() else None
        except NoRows:
            table = None
        spelling = self._spelling(history, not copies)
        for number, (label, phrase) in enumerate([] if table is None else read_by_class(table, "phrase").to_numpy()):
            try:
                pairs.append((label if (label, phrase) in before else spelling(label), phrase))
            except DimlyError as error:
                raise DimlyError(f"{path}, {table and table.locate(number)}: {label!r} {error.message}") from None
        now = time.time()
        history.add(*(Keyword(*pair, True, now) for pair in pairs if pair not in (*before, *history.keywords)))
        if deleted := [pair for pair in before if pair not in pairs and pair in history.keywords]:
            history.add(*(Keyword(*pair, False, now) for pair in deleted))
            warn(f"{path} no longer has the keywords {listed(phrase for _, phrase in deleted)}, so they are not used.")
        if table is not None:
            keys = dict(enumerate(map("\n".join, pairs)))
            history.add(*_changed_remarks(table, keys, _KEYWORD_COLUMNS, history.remarks[KEPT_KEYWORDS]))
        history.add(Copy(KEPT_KEYWORDS, digest_of(path.read_bytes()) if path.exists() else "", now))

    def _take_in_answers(self, checks: Checks) -> None:
        """Compare the file with the copy that it was edited from, and record its corrections, deletions and remarks."""
        history, file = checks.history, AnswerFile(self.folder / ANSWERS, checks.rows.columns)
        copies = history.copies[ANSWERS]
        lines = file.lines(checks, np.arange(len(file.table)), keeps_strays=not copies)
        listed_keys = {line.key for line in lines}
        before = _edited_from(history, copies, listed_keys)
        spelling = self._spelling(history, not copies)
        edits = [file.spelt(line, spelling) for line in lines if line.label != before.label_of(line.key)]
        edits = [line for line in edits if line.label != before.label_of(line.key)]
        outdated = [line.key for line in edits if _was_corrected_on_the_page(history, line)]
        # An edit is newer than the answers that its author had before them, whatever the clocks say.
        seen = max((answer.time for answer in before.latest.values()), default=0.0) + 1e-6
        restored = None if copies else file.lost_rounds(checks)
        file.take_in(checks, [line for line in edits if line.key not in outdated], after=seen, restored=restored)
        deleted = [key for key in before.labels.keys() - listed_keys if history.latest[key] == before.latest[key]]
        history.add(*(Answer(key, None, max(file.time, seen), "", ANSWERS) for key in sorted(deleted)))
        keys, own_columns = {line.number: line.key for line in lines}, (*checks.rows.columns, "row", *_ANSWER_COLUMNS)
        history.add(*_changed_remarks(file.table, keys, own_columns, before.remarks[ANSWERS]))
        if deleted:
            ids = sorted(checks.ids_of(key)[0] for key in deleted)
            warn(f"The answers of {listed(ids)} were deleted from {file.path}, and no longer count.")
        outdated += history.labels.keys() - before.labels.keys() - listed_keys
        if outdated:
            ids = sorted(checks.ids_of(key)[0] for key in outdated)
            warn(f"{file.path} was behind the record for {listed(ids)}. Their newer answers are kept.")


def _with_remarks(header: Sequence[str], lines: dict[str, Any], remarks: dict[tuple[str, str], str]) -> bytes:
    """Return a copy's bytes, with people's own columns after dimly's. `lines` are by key."""
    columns = list(dict.fromkeys(column for (_, column), text in remarks.items() if text))
    body = ((*line, *(remarks.get((key, column), "") for column in columns)) for key, line in lines.items())
    return csv_bytes([(*header, *columns), *body])


def _changed_remarks(
    table: Table, keys: dict[int, str], own_columns: Iterable[str], before: dict[tuple[str, str], str]
) -> list[Remark]:
    """Return an event for each cell in people's own columns that differs from `before`. `keys` are by line."""
    reserved, listed_keys = {name.casefold() for name in own_columns}, set(keys.values())
    now = {place: "" for place in before if place[0] in listed_keys}
    for column in (name for name in table.names if name.casefold() not in reserved):
        cells = table.text(column)
        now |= {(key, column): from_inert(cells[number] or "") for number, key in keys.items()}
    changed = {place: text for place, text in now.items() if text != before.get(place, "")}
    return [Remark(table.path.name, *place, text, time.time()) for place, text in changed.items()]


def _was_corrected_on_the_page(history: History, line: Line) -> bool:
    given = history.given.get(line.key, [])
    return any(one.label == line.label for one in given) and history.latest[line.key].origin == PAGE


def _edited_from(history: History, copies: list[Copy], keys: set[str]) -> History:
    """Return the history behind the copy that was edited. An editor may have had it open while answers came in."""
    if not copies:
        return History()
    last = history.before(copies[-1])
    first_given = {key: history.place_of[last.standing(key)[0].id] for key in last.labels}
    newest = max((place for key, place in first_given.items() if key in keys), default=-1)
    if newest < 0:
        return History()
    oldest = next(one for one in copies if history.place_of[one.id] > newest)
    lacks_later = any(place > history.place_of[oldest.id] for place in first_given.values())
    return history.before(oldest) if lacks_later else last
