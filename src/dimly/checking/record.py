"""`Record`: events in one SQLite file, which is only ever appended to. Several programs may write to it at once."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dimly.checking.events import KINDS
from dimly.checking.history import History
from dimly.errors import DimlyError

RECORD = "record.sqlite"
# Entry n takes a file from version n to the next. To change the format, add an entry, and keep a file of the old one.
_MIGRATIONS = (
    (
        """CREATE TABLE events (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL,
        data TEXT NOT NULL, recorded TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP)""",
        "CREATE TRIGGER never_changed BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'append only'); END",
        "CREATE TRIGGER never_deleted BEFORE DELETE ON events BEGIN SELECT RAISE(ABORT, 'append only'); END",
    ),
)
# Seconds to wait for another writer.
_PATIENCE = 120


class Record:
    """It keeps what it has read, so one thread uses it at a time."""

    def __init__(self, path: Path) -> None:
        self.path, self._history = path, History()

    def read(self) -> History:
        """A record that does not exist is empty, and reading does not make it."""
        if not self.path.exists():
            self._history = History()
            return self._history
        with self._connected() as connection:
            return self._caught_up(connection) if self._version(connection) else History()

    @contextmanager
    def appending(self) -> Iterator[History]:
        """The history, which nobody else can add to meanwhile. What is added is on the disk at the end, or none is."""
        with self._connected() as connection:
            connection.execute("BEGIN IMMEDIATE")
            for version in range(self._version(connection), len(_MIGRATIONS)):
                for statement in (*_MIGRATIONS[version], f"PRAGMA user_version = {version + 1}"):
                    connection.execute(statement)
            history = self._caught_up(connection)
            # Until the commit, what has been read must not be trusted again.
            n_before, self._history = len(history.events), History()
            yield history
            connection.executemany(
                "INSERT INTO events (id, kind, data) VALUES (?, ?, ?)",
                [(one.id, type(one).__name__.lower(), one.as_json()) for one in history.events[n_before:]],
            )
            connection.execute("COMMIT")
            self._history = history

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=_PATIENCE, isolation_level=None)) as connection:
                connection.execute("PRAGMA synchronous = EXTRA")
                yield connection
        except sqlite3.OperationalError as error:
            raise DimlyError(f"Cannot use {self.path}: {error}. Check the folder and its space.") from error
        except sqlite3.DatabaseError as error:
            raise DimlyError(
                f"{self.path} is damaged ({error}). Restore it; or move it away, and answers.csv is taken in again."
            ) from error

    def _version(self, connection: sqlite3.Connection) -> int:
        if (version := int(connection.execute("PRAGMA user_version").fetchone()[0])) > len(_MIGRATIONS):
            raise DimlyError(f"{self.path} has version {version}, which is newer than this dimly reads. Upgrade dimly.")
        return version

    def _caught_up(self, connection: sqlite3.Connection) -> History:
        known = self._history.events
        last = connection.execute("SELECT id FROM events WHERE number = ?", [len(known)]).fetchone()
        if known and last != (known[-1].id,):
            # Another file has taken its place.
            self._history = History()
        query = "SELECT kind, data FROM events WHERE number > ? ORDER BY number"
        lines = connection.execute(query, [len(self._history.events)]).fetchall()
        self._history.add(*(KINDS[kind](**json.loads(data)) for kind, data in lines))
        return self._history
