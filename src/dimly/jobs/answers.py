"""Files of answers: reading one as a spreadsheet saves it, and gathering them in a result's folder."""

import codecs
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from filelock import FileLock

from dimly.arrays import Array
from dimly.errors import DimlyError, listed, shown, suggestion
from dimly.files.layout import NoRows
from dimly.files.options import ReadOptions
from dimly.files.readers import first_bytes, read_table
from dimly.files.table import Table
from dimly.files.writing import from_inert, write_durably
from dimly.jobs.job import Job
from dimly.jobs.row_ids import RowIds, as_typed, key_of

ANSWERS, RANDOM, PICKED = "answers.csv", "random", "picked"


class Answer(NamedTuple):
    """`row` is -1 where DATA no longer has the ids. An empty `label` means that the row was skipped."""

    row: int
    ids: tuple[str, ...]
    label: str
    is_random: bool


# By each row's key, oldest first.
Answered = dict[str, Answer]


def read_answers(
    path: Path, ids: RowIds, job: Job, classes: Sequence[str] | None = None, is_gathered: bool = False
) -> Answered:
    """The lines that have an answer. A folder's own file also keeps its skipped rows, and those that DATA lacks."""
    encoding = None if is_gathered or first_bytes(path).startswith(codecs.BOM_UTF8) else job.read.get("encoding")
    try:
        table = read_table(path, ReadOptions(encoding=encoding, totals_row=False), all_text=True)
    except NoRows:
        return {}
    named = {name.casefold(): name for name in table.names}
    if "answer" not in named:
        raise DimlyError(
            f"{path} has no column 'answer'. Give the columns {listed([*ids.columns, 'answer'])}, as in to_label.csv. "
            "For a labelling tool's export, use --votes FILE, and --answer to pick its question."
        )
    if not is_gathered:
        table = table.take(np.flatnonzero(pd.notna(table.text(named["answer"]))))
    whys, keys = (table.text(named[name]) if name in named else np.full(len(table), None) for name in ("why", "key"))
    found: Answered = {}
    places = _places(table, named, keys, ids, is_gathered or job.skip_unmatched)
    for line, (label, (key, row, cells)) in enumerate(
        zip(_labels(table, named["answer"], job, classes), places, strict=True)
    ):
        if key in found and found[key].label != label:
            raise table.refusal(line, named["answer"], f"contradicts {shown(found[key].label)} above. Keep one.")
        found[key] = Answer(row, cells, label, str(whys[line]).casefold().startswith(RANDOM))
    return found


def _labels(table: Table, column: str, job: Job, classes: Sequence[str] | None) -> Iterator[str]:
    spellings = defaultdict(list)
    for label in classes or ():
        spellings[as_typed(label)].append(label)
    for line, cell in enumerate(table.keys([column])):
        label = "" if cell is None else job.rename.get(cell, from_inert(cell))
        found = []
        for part in label.split("|") if job.is_multi_label else [label]:
            alike = [part] if not (part and classes) or part in classes else spellings[as_typed(part)]
            if len(alike) != 1:
                fix = f"{suggestion(part, classes or ())} For a new class, list them all with --classes."
                raise table.refusal(line, column, f"is not a class. {fix}")
            found += alike
        yield job.as_one_set("|".join(found)) if job.is_multi_label and label else found[0]


def _places(
    table: Table, named: dict[str, str], keys: Array, ids: RowIds, keeps_strays: bool
) -> Iterator[tuple[str, int, tuple[str, ...]]]:
    """Each line's key, row and ids."""
    columns = [named.get(name.casefold(), "") for name in ids.columns]
    if not (ids.has_ids and all(columns)):
        yield from _by_position(table, named, keys, ids)
        return
    for line, written in enumerate(zip(*(table.keys([name]) for name in columns), strict=True)):
        cells, key = tuple(from_inert(cell or "") for cell in written), keys[line]
        row = ids.row_by_cells.get(cells, -1)
        if key is not None and key != key_of(cells) and key in ids.row_by_key:
            # A spreadsheet turns ids into numbers and dates, which the key outlasts.
            is_mangled = list(map(as_typed, cells)) == list(map(as_typed, ids.cells(ids.row_by_key[key])))
            if row >= 0 and not is_mangled:
                raise table.refusal(line, columns[0], "has another row's key. Correct the id, or empty the key.")
            row = ids.row_by_key[key]
        if row < 0 and not (keeps_strays or key == key_of(cells)):
            raise table.refusal(
                line, columns[0], f"matches no row of {ids.table.path}. Correct it, or pass --skip-unmatched."
            )
        cells = cells if row < 0 else ids.cells(row)
        yield key_of(cells), row, cells


def _by_position(
    table: Table, named: dict[str, str], keys: Array, ids: RowIds
) -> Iterator[tuple[str, int, tuple[str, ...]]]:
    if "row" not in named:
        raise DimlyError(
            f"{table.path} has no column {listed(ids.columns)} to name its rows by. Add it, pass its own id column "
            "with --id, or choose another --out."
        )
    numbers = table.numbers(named["row"])
    known = np.isin(numbers, np.arange(len(ids.table)))
    rows = np.where(known, numbers, 0).astype(int)
    for line, (row, key) in enumerate(zip(rows.tolist(), ids.content_keys(rows), strict=True)):
        if not known[line] or keys[line] not in (None, key):
            raise table.refusal(
                line,
                named["row"],
                f"is not the row that was answered: {ids.table.path} has changed, and has no ids to follow. Restore "
                "it, or give it a column 'row' with the old positions and pass --id row.",
            )
        yield ids.key(row) if ids.has_ids else key, row, ids.cells(row)


class Book:
    """A folder's `answers.csv`. Several programs may add to it at once."""

    def __init__(self, folder: Path, ids: RowIds, job: Job) -> None:
        self.path, self.ids, self.job = folder / ANSWERS, ids, job
        self.lock = FileLock(folder / ".answers.lock")
        self._known: tuple[Any, Answered] = (None, {})

    @property
    def stamp(self) -> Any:
        """It changes whenever the file does."""
        found = self.path.stat() if self.path.exists() else None
        return found and (found.st_mtime_ns, found.st_size, found.st_ino)

    def read(self) -> Answered:
        if (stamp := self.stamp) != self._known[0]:
            self._known = stamp, read_answers(self.path, self.ids, self.job, is_gathered=True) if stamp else {}
        return self._known[1]

    @contextmanager
    def changing(self) -> Iterator[Answered]:
        """The answers as they are on the disk. They are written back, and nobody else writes in between."""
        with self.lock:
            answers = dict(self.read())
            yield answers
            lines = [(*one.ids, one.label, RANDOM if one.is_random else PICKED, key) for key, one in answers.items()]
            write_durably(self.path, [(*self.ids.columns, "answer", "why", "key"), *lines])
            self._known = self.stamp, answers


def merged(earlier: Answered, later: Answered) -> Answered:
    """A later answer wins. A row that was once drawn at random stays so."""
    return earlier | {
        key: one._replace(is_random=one.is_random or (key in earlier and earlier[key].is_random))
        for key, one in later.items()
        if one.label or key not in earlier
    }
