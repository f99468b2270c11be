"""A result's folder: its record, and the two files that are copies of it for people to read and edit."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dimly.checking.answer_files import AnswerFile, Line, Spelling
from dimly.checking.checks import Checks
from dimly.checking.events import PAGE, Answer, Copy, Keyword, digest_of
from dimly.checking.history import History
from dimly.checking.record import RECORD, Record
from dimly.checking.rows import Rows
from dimly.errors import DimlyError, listed, warn
from dimly.files.by_class import read_by_class
from dimly.files.layout import NoRows
from dimly.files.readers import read_table
from dimly.files.writing import csv_bytes, write_durably

ANSWERS, KEPT_KEYWORDS = "answers.csv", "kept_keywords.csv"


class Folder:
    """`spelling` gives the reader of typed classes for a history, and is told whether it may meet new ones."""

    def __init__(self, path: Path, rows: Rows, spelling: Callable[[History, bool], Spelling]) -> None:
        self.path, self.rows, self._spelling = path, rows, spelling
        self.record = Record(path / RECORD)
        self._checks = Checks(History(), rows)

    def read(self) -> Checks:
        return self._checks.follow(self.record.read())

    def draft(self) -> Checks:
        """The record with the copies' edits taken in, in memory only."""
        checks = Checks(History(self.record.read().events), self.rows)
        self._take_in_edits(checks)
        return checks

    @contextmanager
    def changing(self) -> Iterator[Checks]:
        """What is added is on the disk when this ends, and the copies follow it."""
        with self.record.appending() as history:
            self._take_in_edits(checks := self._checks.follow(history))
            yield checks
        try:
            # Another writer or an editor may have come between the two steps.
            with self.record.appending() as history:
                self._take_in_edits(checks := self._checks.follow(history))
                self._write_copies(checks)
        except DimlyError as error:
            warn(f"{error.message} Nothing is lost: {self.record.path} has every answer.")

    def _write_copies(self, checks: Checks) -> None:
        history = checks.history
        answers = [
            (*checks.ids_of(key), label, history.why(key), key, history.chance(key))
            for key, label in history.labels.items()
        ]
        for name, header, lines in (
            (ANSWERS, (*self.rows.columns, "answer", "why", "key", "chance"), answers),
            (KEPT_KEYWORDS, ("class", "phrase"), history.keywords),
        ):
            path, data = self.path / name, csv_bytes([header, *lines])
            if not (lines or path.exists() or (name == ANSWERS and history.given)):
                continue
            if not path.exists() or path.read_bytes() != data:
                write_durably(path, data)
            if self._was_edited(history, name):
                history.add(Copy(name, digest_of(data), time.time()))

    def _was_edited(self, history: History, name: str) -> bool:
        path, copies = self.path / name, history.copies[name]
        return path.exists() and not (copies and copies[-1].digest == digest_of(path.read_bytes()))

    def _take_in_edits(self, checks: Checks) -> None:
        """A copy that the record has never written is one from before there was a record."""
        history = checks.history
        if self._was_edited(history, KEPT_KEYWORDS) or not (self.path / KEPT_KEYWORDS).exists():
            self._take_in_keywords(history)
        if self._was_edited(history, ANSWERS):
            data = (self.path / ANSWERS).read_bytes()
            self._take_in_answers(checks)
            history.add(Copy(ANSWERS, digest_of(data), time.time()))

    def _take_in_keywords(self, history: History) -> None:
        path, copies = self.path / KEPT_KEYWORDS, history.copies[KEPT_KEYWORDS]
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
        history.add(Copy(KEPT_KEYWORDS, digest_of(path.read_bytes()) if path.exists() else "", now))

    def _take_in_answers(self, checks: Checks) -> None:
        history, file = checks.history, AnswerFile(self.path / ANSWERS, self.rows.columns)
        copies = history.copies[ANSWERS]
        lines = file.lines(checks, np.arange(len(file.table)), keeps_strays=not copies)
        before = _edited_from(history, copies, {one.key for one in lines})
        spelling = self._spelling(history, not copies)
        edits = [file.spelt(one, spelling) for one in lines if one.label != before.label_of(one.key)]
        edits = [one for one in edits if one.label != before.label_of(one.key)]
        outdated = [one.key for one in edits if _was_corrected_on_the_page(history, one)]
        # An edit is newer than the answers that its author had before them, whatever the clocks say.
        seen = max((one.time for one in before.latest.values()), default=0.0) + 1e-6
        file.take_in(checks, [one for one in edits if one.key not in outdated], after=seen)
        deleted = [
            key
            for key in before.labels.keys() - {one.key for one in lines}
            if history.latest[key] == before.latest[key]
        ]
        history.add(*(Answer(key, None, max(file.time, seen), "", ANSWERS) for key in sorted(deleted)))
        if deleted:
            ids = sorted(checks.ids_of(key)[0] for key in deleted)
            warn(f"The answers of {listed(ids)} were deleted from {file.path}, and no longer count.")
        outdated += history.labels.keys() - before.labels.keys() - {one.key for one in lines}
        if outdated:
            ids = sorted(checks.ids_of(key)[0] for key in outdated)
            warn(f"{file.path} was behind the record for {listed(ids)}. Their newer answers are kept.")


def _was_corrected_on_the_page(history: History, line: Line) -> bool:
    given = history.given.get(line.key, [])
    return any(one.label == line.label for one in given) and history.latest[line.key].origin == PAGE


def _edited_from(history: History, copies: list[Copy], keys: set[str]) -> History:
    """The history behind the copy that was edited. An editor may have had it open while answers came in."""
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
