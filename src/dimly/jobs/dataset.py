"""Load a job's rows, decide which columns are features, and join other files to the rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from dimly.arrays import Array, first_true
from dimly.checking.events import Forgotten
from dimly.checking.history import History
from dimly.checking.rows import has_ids
from dimly.errors import DimlyError, RowError, did_you_mean, format_list, short_repr
from dimly.files import Export, Table, read_tallies, read_votes
from dimly.files.exports.export_file import ITEM_NAMES
from dimly.files.exports.stored import is_stored_votes, read_stored_votes
from dimly.files.exports.tools import detect_tool, has_rejected_answers
from dimly.files.stacking import concat_tables
from dimly.jobs.batches import BATCHES, Batches
from dimly.jobs.job import Job
from dimly.jobs.spec import ExportSpec, FileSpec, GroupSpec, TallySpec
from dimly.supervision.groups import Groups, from_margins

# The role of a column of an export that is unique for each item, such as a URL or a file name.
UNIQUE_PER_ITEM = "ignored, since no two items share a value"


class Dataset:
    """A job's main table, with a record of how every file and column was interpreted.

    Without DATA, the rows are the items of an export, or the cells of a table of population counts (`margins`).
    """

    # Whether totals that report a single class imply a second class, "not X", for the remaining rows.
    adds_rest_class = True
    # For a folder of Parquet files: the groups, collected beforehand from all the files.
    known_groups: Groups | None = None

    def __init__(self, job: Job, table: Table | None = None, history: History | None = None) -> None:
        """Read the job's rows, unless `table` supplies them.

        `history` says which rows were forgotten, and which rows of the batches have since appeared in the main table.
        """
        self.job, self.ids, self._history = job, list(job.id), history or History()
        # Maps a column to the reason why it is not a feature. A source may still read (claim) an ignored column.
        # The role "category" is the exception: it marks a feature of that kind.
        self.roles: dict[str, str] = {}
        self.claimed: set[str] = set()
        self.files: list[Table] = []
        # The labels that have been read so far, to find a `--rename` that matches none.
        self.seen_labels: set[str] = set()
        # How many people each row stands for, with margins or pools. None means one each.
        self.people: Array | None = None
        # The classes that the sources have named so far.
        self.classes: list[str] = []
        # Id columns that hold an item's content, and are therefore features too.
        self.content_ids: set[str] = set()
        self._exports: dict[int, Export] = {}
        self.batches = Batches(job, self._history)
        if job.data and job.margins:
            raise DimlyError("Give DATA or --margins, not both: margins stand in for individual rows.")
        if table is not None:
            self.table = table
        elif job.data:
            self.table = self.batches.append_to(self._read(job.data))
        elif job.margins:
            self.table = self._cells_of_margins(job.margins)
        else:
            self.table = self._items_of_exports()
        # Other files may match rows by position, so they join `unfiltered`, which still has the forgotten rows.
        # `kept` has the positions of the remaining rows in it.
        self.unfiltered, self.kept = self.table, self._rows_not_forgotten()
        if len(self.kept) < len(self.table):
            self.table = self.table.take(self.kept)
            self.batches.count_only(self.kept)
        # A specimen in two pools is listed twice. `with_repeats` keeps both lines, and `row_of` maps them to one row.
        self.with_repeats, self.row_of = self.table, np.arange(len(self.table))
        self._resolve_ids()
        for name in job.ignore:
            self.exclude_column(name, "ignored")
        for name in set(job.where) & set(self.table.names):
            self.claim(name, "picks the rows")

    @classmethod
    def without_rows(cls, job: Job) -> "Dataset":
        """Return an empty dataset that can read a source's file and rename its classes, without loading the table."""
        return cls(job.with_keys(id=[], ignore=[], data=None), Table(Path(str(job.data)), {}, 0, str))

    def _rows_not_forgotten(self) -> Array:
        """Return the positions of the rows that the user has not asked to forget."""
        is_kept = np.ones(len(self.table), dtype=bool)
        for forgotten in self._history.of(Forgotten):
            columns = forgotten.id_columns if set(forgotten.id_columns) <= set(self.table.names) else self.ids
            if len(columns) != len(forgotten.id_columns):
                raise DimlyError(
                    f"{self.table.path} has no column {format_list(forgotten.id_columns)}, by which this folder keeps "
                    "its forgotten rows out. Add it, name the ids with --id, or choose another --out."
                )
            is_kept &= ~has_ids(self.table, columns, forgotten.ids)
        if not is_kept.all():
            self.table.notes.append(f"left out, since they are forgotten: {np.sum(~is_kept):,} row(s)")
        if len(is_kept) and not is_kept.any():
            raise DimlyError(f"Every row of {self.table.path} would be forgotten. Delete the whole folder instead.")
        return np.flatnonzero(is_kept)

    @property
    def batch(self) -> Array | None:
        """The batch number of each row, with 0 for the main table, or None if no rows were added."""
        sizes = self.batches.sizes
        if not any(sizes[1:]):
            return None
        first_lines = np.unique(self.row_of, return_index=True)[1]
        return np.repeat(np.arange(len(sizes)), sizes)[first_lines]

    @property
    def current_rows(self) -> Array:
        """A mask of the rows since the last drift, which new rows are expected to resemble."""
        batch = self.batch
        return (
            np.ones(len(self.table), dtype=bool) if batch is None else batch >= min(self.job.measured_from, batch.max())
        )

    def read_source_file(self, spec: FileSpec) -> Table:
        """Read a source's file as a table."""
        return self._read(str(spec.file), spec)

    def _read(self, name: str, spec: FileSpec | None = None) -> Table:
        """Read DATA, or the file of the source `spec`, and add the table to `files`."""
        table = self.job.load_table(name, spec)
        if spec is not None and not set(table.names) & set(self.table.names):
            table = table.with_case_of(self.table.names)
        self.files.append(table)
        return table

    @property
    def export_specs(self) -> list[ExportSpec]:
        """The job's sources that read an export file."""
        return [spec for spec in self.job.source if isinstance(spec, ExportSpec) and spec.file is not None]

    def export(self, spec: ExportSpec) -> Export:
        """Return a source's parsed export. The file is read only once."""
        if id(spec) not in self._exports:
            known_columns = self.ids or (self.table.names if self.job.data else [])
            path = Path(str(spec.file))
            self._exports[id(spec)] = (
                read_stored_votes(path)
                if is_stored_votes(path)
                else read_votes(path, self.job.read_options(spec), known_columns=known_columns, **spec.export_keywords)
            )
            self.files.append(self._exports[id(spec)].items)
        return self._exports[id(spec)]

    def _items_of_exports(self) -> Table:
        """Return a table of the items in all exports, for a job without DATA, and set the id columns."""
        exports = list(map(self.export, self.export_specs))
        if not exports:
            raise DimlyError("There are no rows. Give DATA; or --votes FILE alone, or --margins FILE with --counts.")
        table, self.ids = exports[0].items, list(exports[0].key)
        for export in exports[1:]:
            new_items = export.items.take(
                np.flatnonzero(~pd.Index(export.ids).isin(table.keys(self.ids) if self.ids else export.ids))
            )
            table = concat_tables(table, new_items, dict(zip(self.ids, export.key, strict=False)))
        if exports[0].traits.is_keyed_by_content:
            self.content_ids = {name for name in self.ids if name.lower() not in ITEM_NAMES}
        for name in table.names:
            # A category that is unique for each item, such as a URL or a file name, is useless as a feature.
            if (
                (name not in self.ids or name in self.content_ids)
                and name not in self.job.columns
                and table.kind(name) == "category"
                and len(set(table.text(name))) == len(table)
            ):
                self.roles[name] = UNIQUE_PER_ITEM
        return table

    def _cells_of_margins(self, name: str) -> Table:
        """Return a table with a row for each district and kind of person in the margins file `name`.

        The number of people in each row is stored in `people`.
        """
        people = self._read(name)
        spec = next((spec for spec in self.job.source if isinstance(spec, TallySpec)), None)
        if spec is None:
            raise DimlyError("--margins needs each district's outcomes too. Add --counts FILE or --proportions FILE.")
        outcomes = self.job.load_table(str(spec.file), spec)
        outcomes = outcomes if set(outcomes.names) & set(people.names) else outcomes.with_case_of(people.names)
        key = self.ids or join_columns(people, outcomes, spec)
        tallies = read_tallies(people, key, reserved=self.job.ignore)
        X, _ = from_margins(tallies.values)
        self.people = tallies.values.to_numpy().ravel()
        table = tallies.table.take(np.repeat(tallies.rows, tallies.values.shape[1]))
        columns = {column: table.column(column) for column in (*key, *self.job.ignore)}
        columns |= {"kind": pa.array(X["kind"].astype(str), pa.string())} | {c: pa.array(X[c]) for c in X.columns[1:]}
        self.ids, self.roles["kind"] = [*key, "kind"], "category"
        return replace(table, columns=columns)

    def _resolve_ids(self) -> None:
        """Choose the id columns, and raise DimlyError if an id is empty or repeated.

        Without `--id`, a column named "id" is used if its values are unique. If every source allows repeated ids, as
        pooled tests do, the lines that share an id are merged into one row.
        """
        table = self.table
        if not self.ids and self.job.data:
            candidates = [name for name in table.names if name.lower() == "id"]
            self.ids = [name for name in candidates if pd.Series(table.keys([name])).dropna().nunique() == len(table)][
                :1
            ]
        if table.names[:1] == ["column_1"] and self.job.read.header != 0 and self.job.data:
            self.roles["column_1"] = "ignored, since it has no name and is probably a row number"
        for name in set(self.ids) - self.content_ids:
            self.roles.setdefault(name, "id")
        if not self.ids:
            return
        keys = table.keys(self.ids)
        if pd.isna(keys).any():
            raise table.cell_error(first_true(pd.isna(keys)), self.ids[-1], "is an empty id. Give every row one.")
        repeated = pd.Series(keys).duplicated().to_numpy()
        allows_repeats = {spec.allows_repeated_ids for spec in self.job.source} == {True}
        if repeated.any() and not allows_repeats:
            raise table.cell_error(
                first_true(repeated), self.ids[-1], "is a repeated id. Give each row a unique id, or add another --id."
            )
        if repeated.any():
            self.table = table.take(np.flatnonzero(~repeated))
            self.row_of = pd.factorize(keys)[0]
            table.notes.append(f"{repeated.sum():,} row(s) repeat an id: one specimen in several pools")

    def exclude_column(self, name: str, role: str) -> None:
        """Exclude a column from the features, with `role` as the reason. Raise DimlyError if it does not exist."""
        self.table.column(name)
        self.roles.setdefault(name, role)

    def claim(self, name: str, role: str) -> str:
        """Mark a column as read by a source, which excludes it from the features, and return its name."""
        self.exclude_column(name, role)
        self.claimed.add(name)
        return name

    @property
    def unused_columns(self) -> set[str]:
        """The ignored columns that nothing reads. A project never stores their values."""
        named = [name for spec in self.job.source for name in spec.columns_named(in_own_file=False)]
        ignored = {name for name, role in self.roles.items() if role.startswith("ignored") and role != UNIQUE_PER_ITEM}
        return ignored - {*self.claimed, *self.ids, *self.job.by, *named}

    def matching_columns(self, patterns: list[str]) -> list[str]:
        """Return the columns that have the given names or match patterns such as `s_*`.

        Raise DimlyError if a name or pattern matches no column.
        """
        names: list[str] = []
        for pattern in patterns:
            matches = (
                [] if pattern in self.table.names else [name for name in self.table.names if fnmatchcase(name, pattern)]
            )
            self.table.column(matches[0] if matches else pattern)
            names += matches or [pattern]
        return list(dict.fromkeys(names))

    def feature_kinds(self) -> dict[str, str]:
        """Return each feature column's kind, such as "number" or "text": as declared in the job, or else inferred.

        Raise DimlyError if lines with the same id differ in a feature.
        """
        for name in (*self.job.columns, *self.job.images):
            self.table.column(name)
        self._exclude_tool_metadata()
        features = [name for name in self.table.names if self.roles.get(name, "category") == "category"]
        declared = self.job.columns | dict.fromkeys(self.job.images, "image")
        kinds = {name: declared.get(name) or self.roles.get(name) or self.table.kind(name) for name in features}
        for name in kinds if self.with_repeats is not self.table else ():
            differs = self.with_repeats.text(name) != self.table.text(name)[self.row_of]
            if differs.any():
                raise self.with_repeats.cell_error(
                    first_true(differs), name, "differs from the same id's earlier row. Correct it, or --ignore it."
                )
        return kinds

    def _exclude_tool_metadata(self) -> None:
        """Exclude a labelling tool's metadata columns from the features, if DATA is itself that tool's export.

        Raise DimlyError if such a column marks answers as invalid, because reading the file as DATA would count them.
        """
        if not self.job.data or (tool := detect_tool(self.table.names)) is None:
            return
        metadata_columns = [name for name in tool.bookkeeping(self.table.names) if name in self.table.names]
        for name in (name for name in metadata_columns if name not in self.job.columns):
            self.exclude_column(name, f"ignored, as {tool.FORMAT} bookkeeping")
        for name in metadata_columns if self.job.source else ():
            if has_rejected_answers(self.table, name):
                raise DimlyError(
                    f"{self.table.path} is an export from {tool.FORMAT}, and {short_repr(name)} marks answers that do "
                    "not count. Give it as --votes, and not as DATA."
                )

    def check_where(self) -> None:
        """Raise DimlyError if a `--where` filter names a column that none of the files has."""
        for name in self.job.where:
            if not any(name in table.filtered_by for table in self.files):
                known = (column for table in self.files for column in table.names)
                raise DimlyError(f"--where: no file has the column {short_repr(name)}. {did_you_mean(name, known)}")

    def groups(self, key: Sequence[str], several: bool = False) -> Groups:
        """Return the groups of rows that share a value in the `key` columns, or the `known_groups` if there are any.

        With `several`, a cell may list more than one group, as in "A|B". A row counts for as many `people` as it has.
        """
        if self.known_groups is not None:
            return self.known_groups
        ids = pd.Series(self.with_repeats.keys(key), dtype=object).dropna()
        if several:
            ids = ids.str.split("|").explode().str.strip()
        pairs = pd.DataFrame({"group": ids.to_numpy(), "row": self.row_of[ids.index]}).drop_duplicates()
        codes, names = pd.factorize(pairs["group"])
        rows = pairs["row"].to_numpy()
        people = np.ones(len(rows)) if self.people is None else self.people[rows]
        return Groups(sparse.csr_array((people, (codes, rows)), shape=(len(names), len(self.table))), names)

    def match_ids(self, ids: Any, known: Any, other: Table, what: str) -> Array:
        """Return a mask of the `ids` from the file `other` that are among the `known` ids.

        An unmatched id raises DimlyError, unless the job has `skip_unmatched` and some ids do match. The ids of
        forgotten rows are always skipped, as are unmatched ids in a batch's stored votes, whose rows have left the
        table. `what` is the plural noun for messages, such as "items".
        """
        ids, known = pd.Index(ids, dtype=object), pd.Index(known, dtype=object)
        is_matched, absent = ids.isin(known), known[~known.isin(ids)]
        forgotten = [_as_key(text) for text in self._history.forgotten_ids]
        is_stray = ~is_matched & ~ids.isin(forgotten) & (other.path.parent.parent.name != BATCHES)
        if is_stray.any():
            problem = (
                f"{is_stray.sum():,} of its {len(ids):,} {what} match no row of "
                f"{self.table.path}: {format_list(ids[is_stray])}"
            )
            if not (self.job.skip_unmatched and is_matched.any()):
                hint = _near_miss_hint(ids[is_stray], known)
                raise DimlyError(f"{other.path}: {problem}. {hint}Correct them, or pass --skip-unmatched.")
            other.notes.append(f"left out: {problem}")
        other.notes.append(
            f"joined {is_matched.sum():,} {what}"
            + (f"; it has no entry for {len(absent):,} more: {format_list(absent, 3)}" if len(absent) else "")
        )
        return np.asarray(is_matched)

    def id_frame(self) -> Any:
        """Return the id columns as a data frame, or the row numbers if there are no ids."""
        return id_frame(self.table, self.ids)


def _as_key(ids: str) -> str:
    """Convert a row's ids from one per line to the joined form that `Table.keys` uses."""
    return " / ".join(part.replace("/", "//") for part in ids.split("\n")) if "\n" in ids else ids


def id_frame(table: Table, ids: Sequence[str]) -> Any:
    """Return a table's id columns as a data frame, or a column `row` of positions if `ids` is empty."""
    return pd.DataFrame({name: table.text(name) for name in ids} if ids else {"row": np.arange(len(table))})


def prepend_ids(ids: Any, table: Any) -> Any:
    """Return a data frame with the id columns in front. An id column whose name is taken gets the suffix `_id`."""
    return pd.concat([ids.rename(columns=lambda name: f"{name}_id" if name in table else name), table], axis=1)


def join_columns(table: Table, other: Table, spec: GroupSpec) -> list[str]:
    """Return the columns that join a file about groups to the main table.

    They are the source's `group` columns, or else the columns that both tables have. Raise DimlyError if there are
    none.
    """
    key = spec.group or [name for name in other.names if name in table.names and name not in other.options.where]
    if not key:
        raise DimlyError(
            f"{other.path} shares no column with {table.path}, so nothing joins them. "
            f"Give its group column ({short_repr(other.names[0])}?) the name that it has there."
        )
    return key


def _near_miss_hint(unmatched: Any, known: Any) -> str:
    """Return a hint if an unmatched id equals a known one apart from case, spaces or leading zeros, or else ""."""

    def normalised(text: str) -> str:
        """Return an id without differences of case, spacing and leading zeros."""
        return " ".join(word.lstrip("0") for word in text.casefold().split())

    by_normalised = {normalised(known_id): known_id for known_id in known}
    for unmatched_id in unmatched[:100]:
        if normalised(unmatched_id) in by_normalised:
            return (
                f"Is {short_repr(unmatched_id)} meant for {short_repr(by_normalised[normalised(unmatched_id)])}? Ids "
                "are text: case and leading zeros count. "
            )
    return ""


@contextmanager
def locating_errors(table: Table, path: Path | None = None) -> Iterator[None]:
    """Add the file's name, and the line of the row at fault, to any DimlyError raised in the block.

    `path` is the file to blame for an error that is not about one row. It defaults to the table's.
    """
    try:
        yield
    except RowError as error:
        raise DimlyError(f"{table.path}: {error.message_at(table.locate(error.row))}") from error
    except DimlyError as error:
        if str(path or table.path) in str(error) or str(table.path) in str(error):
            raise
        raise DimlyError(f"{path or table.path}: {error.message}") from error
