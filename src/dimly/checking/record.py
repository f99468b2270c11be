"""Stores a record's events in one SQLite file. Several programs may append to it, and only erasing rows rewrites it."""

import json
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from dimly.checking.events import KINDS, Event, digest_of
from dimly.checking.history import History
from dimly.errors import DimlyError

RECORD = "record.sqlite"
# The files beside it that people edit: its two copies, and the sheet of rows to answer next.
ANSWERS, KEPT_KEYWORDS, SHEET = "answers.csv", "kept_keywords.csv", "to_label.csv"
_APPEND_ONLY_TRIGGERS = (
    "CREATE TRIGGER never_changed BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'append only'); END",
    "CREATE TRIGGER never_deleted BEFORE DELETE ON events BEGIN SELECT RAISE(ABORT, 'append only'); END",
)
# Entry n takes a file from version n to the next. To change the format, add an entry, and keep a file of the old one.
_MIGRATIONS = (
    (
        """CREATE TABLE events (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL,
        data TEXT NOT NULL, recorded TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP)""",
        *_APPEND_ONLY_TRIGGERS,
    ),
    # From version 2 on, an unknown kind of event asks for an upgrade, so a new kind needs no new version.
    ("CREATE INDEX by_kind ON events (kind)",),
)
# Seconds to wait for another writer.
_LOCK_TIMEOUT = 120


class Record:
    """An append-only log of events in a SQLite file.

    It caches what it has read, so only one thread may use it at a time.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._history = path, History()

    def read(self) -> History:
        """Return the whole history. A missing file gives an empty history, and is not created."""
        if not self.path.exists():
            self._history = History()
            return self._history
        with self._connected() as connection:
            return self._read_new_events(connection) if self._version(connection) else History()

    def read_kinds(self, *kinds: type[Event]) -> History:
        """Return a history with only the given kinds of event. The time this takes does not grow with the table."""
        names = [name for name, kind in KINDS.items() if kind in kinds]
        query = f"SELECT id, kind, data FROM events WHERE kind IN ({', '.join('?' * len(names))}) ORDER BY number"
        return History(self._parse_event(*line) for line in self._select(query, names))

    def count(self) -> dict[type[Event], int]:
        """Count the events of each kind, without reading them."""
        return {self._kind(name): n for name, n in self._select("SELECT kind, COUNT(*) FROM events GROUP BY kind")}

    def _select(self, query: str, values: Collection[str] = ()) -> list[Any]:
        """Run a query and return all its rows, or none if the record is missing or empty."""
        if not self.path.exists():
            return []
        with self._connected() as connection:
            return connection.execute(query, list(values)).fetchall() if self._version(connection) else []

    def rewrite(self, events: Sequence[Event]) -> None:
        """Replace all events, and leave no trace of the old ones in the file's free pages."""
        with self._connected() as connection:
            connection.execute("PRAGMA secure_delete = ON")
            self._begin(connection)
            times = dict(connection.execute("SELECT id, recorded FROM events").fetchall())
            for statement in (
                "DROP TRIGGER never_changed",
                "DROP TRIGGER never_deleted",
                "DELETE FROM events",
                *_APPEND_ONLY_TRIGGERS,
            ):
                connection.execute(statement)
            connection.executemany(
                "INSERT INTO events (id, kind, data, recorded) VALUES (?, ?, ?, COALESCE(?, CURRENT_TIMESTAMP))",
                [(*_sql_row(event), times.get(event.id)) for event in events],
            )
            connection.execute("COMMIT")
            connection.execute("VACUUM")
        self._history = History()

    @contextmanager
    def appending(self) -> Iterator[History]:
        """Yield the history inside a transaction. On exit, the events added to it are saved, all or none."""
        with self._connected() as connection:
            self._begin(connection)
            history = self._read_new_events(connection)
            # Drop the cache until the commit: after a failure it would hold events that were never saved.
            n_before, self._history = len(history.events), History()
            yield history
            lines = map(_sql_row, history.events[n_before:])
            connection.executemany("INSERT INTO events (id, kind, data) VALUES (?, ?, ?)", lines)
            connection.execute("COMMIT")
            self._history = history

    def _begin(self, connection: sqlite3.Connection) -> None:
        """Start a transaction, and migrate the file to the newest version."""
        connection.execute("BEGIN IMMEDIATE")
        for version in range(self._version(connection), len(_MIGRATIONS)):
            for statement in (*_MIGRATIONS[version], f"PRAGMA user_version = {version + 1}"):
                connection.execute(statement)

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection to the file, and turn SQLite's errors into DimlyError."""
        try:
            with closing(sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT, isolation_level=None)) as connection:
                connection.execute("PRAGMA synchronous = EXTRA")
                yield connection
        except sqlite3.OperationalError as error:
            raise DimlyError(f"Cannot use {self.path}: {error}. Check the folder and the disk space.") from error
        except sqlite3.DatabaseError as error:
            raise DimlyError(
                f"{self.path} is damaged ({error}). Restore it, or move it away to import answers.csv again."
            ) from error

    def _version(self, connection: sqlite3.Connection) -> int:
        """Return the file's format version, or 0 for a new file. Raise DimlyError if it is too new to read."""
        if (version := int(connection.execute("PRAGMA user_version").fetchone()[0])) > len(_MIGRATIONS):
            raise DimlyError(f"{self.path} has version {version}, which is newer than this dimly reads. Upgrade dimly.")
        return version

    def _read_new_events(self, connection: sqlite3.Connection) -> History:
        """Read the events that were appended since the last read, and return the updated history."""
        cached, query = self._history.events, "SELECT id FROM events WHERE number = ?"
        # If the first or last cached event differs from the file's, the record was rewritten: read it all again.
        if any(connection.execute(query, [n]).fetchone() != (cached[n - 1].id,) for n in (1, len(cached)) if cached):
            self._history = History()
        query = "SELECT id, kind, data FROM events WHERE number > ? ORDER BY number"
        lines = connection.execute(query, [len(self._history.events)]).fetchall()
        self._history.add(*(self._parse_event(*line) for line in lines))
        return self._history

    def _parse_event(self, id: str, kind: str, data: str) -> Event:
        """Build an event from a row of the SQLite table."""
        return self._kind(kind)(**json.loads(data)).with_id(id)

    def _kind(self, name: str) -> type[Event]:
        """Return the event class stored under `name`. Raise DimlyError if there is none."""
        if name not in KINDS:
            raise DimlyError(f"{self.path} has events of the kind {name!r}, unknown to this version. Upgrade dimly.")
        return KINDS[name]


def _sql_row(event: Event) -> tuple[str, str, str]:
    """Return an event's id, kind and JSON data, as a row of the SQLite table."""
    return event.id, type(event).__name__.lower(), event.as_json()


def sheet_was_changed(folder: Path, history: History) -> bool:
    """Return whether the folder has a sheet that differs from every sheet that dimly wrote."""
    path = folder / SHEET
    return path.is_file() and digest_of(path.read_bytes()) not in {sheet.digest for sheet in history.sheets}
