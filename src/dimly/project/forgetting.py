"""Erases rows from everything that dimly has stored about them.

Only their ids are kept, so that later fits leave the rows out.
"""

import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dimly.checking.answer_files import AnswerFile
from dimly.checking.checks import Checks
from dimly.checking.erasure import Erasure
from dimly.checking.events import Batches, Forgotten
from dimly.checking.history import History
from dimly.checking.record import ANSWERS, RECORD, SHEET, Record, sheet_was_changed
from dimly.checking.rows import has_ids, id_texts, key_of, normalise_cell
from dimly.errors import DimlyError, format_list, shell_join, short_repr, warn
from dimly.estimators.export import is_export
from dimly.estimators.persistence import load
from dimly.features.pictures import Picture
from dimly.features.vector_cache import embedder_id, erase_vectors
from dimly.files import read_table, read_votes
from dimly.files.exports.stored import is_stored_votes
from dimly.files.layout import NoRows
from dimly.files.table import Table
from dimly.files.writing import csv_bytes, escape_formula, move_to_backup, unescape_formula, write_durably
from dimly.jobs.batches import BATCHES
from dimly.jobs.id_list import read_ids
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.new_batch import votes_by_id
from dimly.labelling.questions import Questions
from dimly.labelling.request_files import filter_requests, request_paths
from dimly.project.command_context import CommandContext
from dimly.project.names import CLASSES, EARLIER, ESTIMATES, PARQUET_PREDICTIONS, RESULTS, TO_VOTE, TRANSFORMER
from dimly.project.stored_rows import erase_rows, erase_votes, read_batch, rows_with_ids

# A row's cells by column.
Cells = dict[str, str | None]


def forget(context: CommandContext, job: Job, id_source: Any) -> None:
    """Erase the rows with the given ids from a project folder, and remove all of its results.

    `id_source` is a file, data frame or list of ids. Nothing is changed unless the job works without those rows. They
    are erased from the embedding cache, the batches, the request files, the sheets and the record. The record is
    rewritten last, so an interrupted erasure finds the rows again when it is repeated. The next run rewrites the
    record's CSV copies.
    """
    if job.is_partitioned:
        _forget_parquet_rows(context, job, id_source)
        return
    with warnings.catch_warnings(action="ignore"):
        inputs = context.folder.read_inputs(job)
    id_columns = inputs.dataset.ids
    if not id_columns or inputs.dataset.people is not None:
        raise DimlyError(
            f"The rows of {context.path} have no ids to forget them by. Give the table a column of ids, and first run: "
            f"dimly fit --job {shell_join(context.folder.job_file)} --id COL --out {shell_join(context.path)}"
        )
    ids = read_ids(id_source, id_columns)
    _check_ids(ids, inputs)
    with context.folder.changing():
        # Before erasing anything, make sure that the job works without the rows and that every file can be read.
        with warnings.catch_warnings(action="ignore"):
            Inputs(job, context.path, forgetting=Forgotten(id_columns, ids, []))
        for path in _files_of_answers(context.path):
            AnswerFile(path, inputs.rows.columns)
        with context.folder.appending(inputs) as checks:
            inputs.import_into(checks)
        class_files, votes_to_buy = _class_files(context.path, checks.history), _files_of_rows_to_vote_on(context.path)
        erasure, known_cells = _plan_erasure(inputs, checks, ids)
        erase_vectors(_embedded_contents(inputs, ids, known_cells), _encoder_names(context.path))
        was_changed = sheet_was_changed(context.path, checks.history)
        _remove_results(context.path)
        _erase_from_batches(inputs, ids)
        _erase_from_requests(context.path, erasure)
        _erase_from_rows_to_vote_on(votes_to_buy, id_columns, ids)
        _erase_examples_of_classes(class_files)
        if was_changed:
            move_to_backup(context.path / SHEET)
        for path in (context.path / SHEET, context.path / ANSWERS):
            path.unlink(missing_ok=True)
        for path in _files_of_answers(context.path):
            _erase_from_answers(AnswerFile(path, inputs.rows.columns), inputs, erasure.forgotten)
        events = [erasure.forgotten, *erasure.applied_to(checks.history)]
        inputs.record.rewrite(History(events).events)
    context.listener.note(f"{context.path} holds nothing more of {len(ids):,} id(s). Your own files are not changed.")


def _check_ids(ids: list[str], inputs: Inputs) -> None:
    """Warn of ids that match no row, or raise DimlyError if one looks like a known id that a spreadsheet altered.

    An altered id is an error because the row that it was meant for would not be erased.
    """
    history = inputs.checks.history
    known = {
        *id_texts(inputs.dataset.table, inputs.dataset.ids),
        *("\n".join(row.ids) for row in history.rows.values()),
    }
    if not (unknown := [id for id in ids if id not in known and id not in history.forgotten_ids]):
        return
    by_typed_form = {normalise_cell(id): id for id in known - set(ids) if len(id) <= 10 or not id.isdigit()}
    if near_misses := [id for id in unknown if normalise_cell(id) in by_typed_form]:
        likely_id = by_typed_form[normalise_cell(near_misses[0])]
        raise DimlyError(
            f"No row has the id {short_repr(near_misses[0])}. Is it meant for {short_repr(likely_id)}? Ids are text: "
            "case and leading zeros count. Correct the list."
        )
    warn(f"{len(unknown):,} id(s) are not in the table: {format_list(unknown)}. They will stay out if they are added.")


def _plan_erasure(inputs: Inputs, checks: Checks, ids: list[str]) -> tuple[Erasure, list[Cells]]:
    """Return what to erase from the record, and every known version of the forgotten rows' cells.

    A language model's reply is erased only if no remaining row has the same text.
    """
    table, history, forgotten_ids = inputs.dataset.table, checks.history, set(ids)
    is_forgotten = has_ids(table, inputs.dataset.ids, forgotten_ids)
    keys = {
        key
        for key, row in history.rows.items()
        if (is_forgotten[checks.row_of[key]] if checks.row_of[key] >= 0 else "\n".join(row.ids) in forgotten_ids)
    }
    known_cells = [history.rows[key].content for key in keys]
    for stored in (table, *map(read_batch, _batch_files(inputs.folder))):
        rows = stored.take(np.flatnonzero(rows_with_ids(stored, _id_columns_of_batches(inputs), forgotten_ids)))
        known_cells += pd.DataFrame({name: rows.text(name) for name in rows.names}, dtype=object).to_dict("records")
    remaining = table.take(np.flatnonzero(~is_forgotten))
    forgotten_questions, kept_questions = set[str](), set[str]()
    text_columns = tuple(name for name, kind in inputs.kinds.items() if kind == "text")
    for columns in filter(None, {text_columns, *(tuple(voter.columns) for voter in history.voters.values())}):
        forgotten_questions |= {
            *Questions.of({name: [cells.get(name) for cells in known_cells] for name in columns}).ids
        }
        if set(columns) <= set(table.names):
            kept_questions |= {*Questions.of({name: remaining.text(name) for name in columns}).ids}
    by_column = {name: {cells.get(name) or "" for cells in known_cells} for name in table.names}
    # A line of an old sheet may have a key that the record never had.
    keys |= {key_of(id.split("\n")) for id in ids} - history.rows.keys()
    forgotten = Forgotten(inputs.dataset.ids, ids, sorted(keys))
    return Erasure(
        forgotten, by_column, frozenset(forgotten_questions - kept_questions), frozenset(kept_questions)
    ), known_cells


def _embedded_contents(inputs: Inputs, ids: list[str], known_cells: list[Cells]) -> set[bytes]:
    """Return the forgotten rows' texts and images as bytes, since their embeddings may be in the cache."""
    contents = {cell.encode(errors="replace") for cells in known_cells for cell in cells.values() if cell}
    rows = np.flatnonzero(has_ids(inputs.dataset.table, inputs.dataset.ids, ids))
    for name in (name for name, kind in inputs.kinds.items() if kind == "image"):
        folder = path if (path := inputs.dataset.table.path).is_dir() else path.parent
        paths = [folder / str(cells[name]) for cells in known_cells if cells.get(name)]
        for cell in (*inputs.X[name].iloc[rows], *paths):
            with suppress(DimlyError):
                contents.add(Picture(cell, name, 0).content())
    return contents


def _encoder_names(folder: Path) -> Iterator[str]:
    """Yield the `embedder_id` of each pretrained encoder in the folder's models, which an old cache may not list."""
    for path in (*folder.glob("model.dimly"), *folder.glob(f"{BATCHES}/*.dimly")):
        with suppress(DimlyError):
            yield from (
                embedder_id(reader) for reader in load(path).state_.encoder.others if hasattr(reader, "fingerprint")
            )


def _remove_results(folder: Path) -> None:
    """Delete all results, estimates and models, and any unfinished files that killed commands left."""
    if (folder / ESTIMATES[0]).exists():
        warn(f"{folder / ESTIMATES[0]} was based on the forgotten rows, and is removed. Run dimly estimate again.")
    earlier_models, unfinished = (
        folder.glob(f"{BATCHES}/*.dimly"),
        (*folder.glob(".*.part"), *folder.glob(f"{BATCHES}/**/.*.part")),
    )
    for path in (*(folder / name for name in (*RESULTS, *ESTIMATES)), *earlier_models, *unfinished):
        path.unlink(missing_ok=True)
    if is_export(folder / TRANSFORMER):
        shutil.rmtree(folder / TRANSFORMER)


def _batch_files(folder: Path) -> list[Path]:
    """Return the Parquet files of the folder's stored batches."""
    return sorted(folder.glob(f"{BATCHES}/*.parquet"))


def _id_columns_of_batches(inputs: Inputs) -> list[list[str]]:
    """Return the sets of id columns that a stored batch may use: the job's, then those recorded with batches."""
    return [inputs.dataset.ids, *(event.id_columns for event in inputs.checks.history.of(Batches))]


def _erase_from_batches(inputs: Inputs, ids: list[str]) -> None:
    """Erase the rows from all stored batches and their votes, including batches that the job no longer uses."""
    for path in sorted(inputs.folder.glob(f"{BATCHES}/*/*")):
        if is_stored_votes(path):
            erase_votes(path, ids)
        else:
            # Older versions of dimly stored a file of votes unchanged, in the labelling tool's format.
            erase_votes(path, ids, votes_by_id(inputs.dataset, read_votes(path, known_columns=inputs.dataset.ids)))
    for path in _batch_files(inputs.folder):
        erase_rows(path, _id_columns_of_batches(inputs), ids)


def _erase_from_requests(folder: Path, erasure: Erasure) -> None:
    """Rewrite the batch request files with only the requests about remaining rows, and delete any left empty.

    Requests carry no row id, so one for a row that has already left the table could not be found and erased directly.
    """
    for path in request_paths(folder):
        if content := filter_requests(path.read_bytes(), erasure.kept_questions or ()):
            write_durably(path, content)
        else:
            path.unlink()


def _files_of_answers(folder: Path) -> list[Path]:
    """Return the backups of sheets and answers in `earlier/`, and any renamed sheets beside `to_label.csv`."""
    earlier = (path for name in (SHEET, ANSWERS) for path in (folder / EARLIER).glob(f"{Path(name).stem}-*.csv"))
    return sorted([*earlier, *folder.glob(f"{Path(SHEET).stem}?*.csv")])


def _tables_with_rows(paths: Iterable[Path]) -> list[Table]:
    """Read the files, leaving out those that have no rows."""
    tables = []
    for path in paths:
        with suppress(NoRows):
            tables.append(read_table(path))
    return tables


def _class_files(folder: Path, history: History) -> list[Table]:
    """Read the files of classes that `dimly cluster` wrote. Others of a similar name are the user's own."""
    return _tables_with_rows(path for path in folder.glob(f"{Path(CLASSES).stem}*.csv") if history.copies[path.name])


def _files_of_rows_to_vote_on(folder: Path) -> list[Table]:
    """Read `to_vote.csv` and its backups."""
    return _tables_with_rows([*folder.glob(TO_VOTE), *(folder / EARLIER).glob(f"{Path(TO_VOTE).stem}-*.csv")])


def _erase_examples_of_classes(tables: list[Table]) -> None:
    """Drop the `examples` column from the class files, since it has no ids by which to find the forgotten rows."""
    for table in tables:
        if "examples" in table.names:
            _rewrite_csv(
                replace(table, columns={name: table.column(name) for name in table.names if name != "examples"})
            )


def _rewrite_csv(table: Table, with_mark: bool = True) -> None:
    """Write a table of texts back to its CSV file. `with_mark` adds a byte order mark."""
    columns = ([unescape_formula(cell or "") for cell in table.text(name)] for name in table.names)
    write_durably(table.path, csv_bytes([table.names, *zip(*columns, strict=True)], with_mark))


def _erase_from_rows_to_vote_on(tables: list[Table], id_columns: list[str], ids: list[str]) -> None:
    """Erase the rows from the files that list rows to vote on."""
    for table in tables:
        # A file without the id columns cannot show which rows are the forgotten ones, so all its rows are erased.
        is_kept = {*id_columns} <= {*table.names} and ~has_ids(table, id_columns, [*ids, *map(escape_formula, ids)])
        _rewrite_csv(table.take(np.flatnonzero(is_kept)), with_mark=False)


def _erase_from_answers(file: AnswerFile, inputs: Inputs, forgotten: Forgotten) -> None:
    """Erase the forgotten rows from a sheet or a file of answers."""
    if (is_forgotten := file.is_forgotten(inputs.rows.columns, History([forgotten]))).any():
        _rewrite_csv(file.table.take(np.flatnonzero(~is_forgotten)))


def _forget_parquet_rows(context: CommandContext, job: Job, id_source: Any) -> None:
    """Forget rows of a job on Parquet files: record their ids, and erase their embeddings and all results.

    For such a job, dimly stores nothing else about the rows.
    """
    if not job.id:
        raise DimlyError(f"The rows of {context.path} have no ids to forget them by. Fit them with --id COL first.")
    forgotten = Forgotten(job.id, read_ids(id_source, job.id), [])
    with context.folder.changing():
        if job.model.embed:
            from dimly.jobs.parquet_folder import texts_of_rows

            erase_vectors(texts_of_rows(job, forgotten), _encoder_names(context.path))
        with Record(context.path / RECORD).appending() as history:
            history.add(forgotten)
        _remove_results(context.path)
        shutil.rmtree(context.path / PARQUET_PREDICTIONS, ignore_errors=True)
