"""Erasing rows from everything that dimly has stored about them. Only their ids are kept, so that they stay out."""

import shutil
import warnings
from collections.abc import Iterator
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
from dimly.checking.rows import as_typed, has_ids, id_texts, key_of
from dimly.errors import DimlyError, for_shell, listed, shown, warn
from dimly.estimators.export import is_export
from dimly.estimators.persistence import load
from dimly.features.pictures import Picture
from dimly.features.vector_cache import erase_vectors, reader_name
from dimly.files import read_table, read_votes
from dimly.files.exports.stored import is_stored_votes
from dimly.files.layout import NoRows
from dimly.files.table import Table
from dimly.files.writing import as_inert, csv_bytes, from_inert, set_aside, write_durably
from dimly.jobs.dataset import BATCHES
from dimly.jobs.id_list import read_ids
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.new_batch import votes_by_id
from dimly.labelling.questions import Questions
from dimly.labelling.request_files import only_requests, request_paths
from dimly.project.names import CLASSES, EARLIER, ESTIMATES, PARQUET_PREDICTIONS, RESULTS, TO_VOTE, TRANSFORMER
from dimly.project.stored_rows import erase_rows, erase_votes, read_batch, rows_with_ids
from dimly.project.turn import Turn

# A row's cells by column.
Cells = dict[str, str | None]


def forget(turn: Turn, job: Job, given: Any) -> None:
    """Erase the rows with the given ids, and every result. Nothing is changed unless the job works without them.

    The record is rewritten last but for the copies, so an interrupted erasure finds the rows again when it is repeated.
    """
    if job.is_partitioned:
        _forget_parquet_rows(turn, job, given)
        return
    with warnings.catch_warnings(action="ignore"):
        inputs = turn.folder.read_inputs(job)
    id_columns = inputs.dataset.ids
    if not id_columns or inputs.dataset.people is not None:
        raise DimlyError(
            f"The rows of {turn.path} have no ids to forget them by. Give the table a column of ids, and first run: "
            f"dimly fit --job {for_shell(turn.folder.job_file)} --id COL --out {for_shell(turn.path)}"
        )
    ids = read_ids(given, id_columns)
    _check_ids(ids, inputs)
    with turn.folder.changing():
        with warnings.catch_warnings(action="ignore"):
            Inputs(job, turn.path, forgetting=Forgotten(id_columns, ids, []))
        for path in _files_of_answers(turn.path):
            AnswerFile(path, inputs.rows.columns)
        with turn.folder.appending(inputs) as checks:
            inputs.bring(checks)
        erasure, known = _erasure(inputs, checks, ids)
        erase_vectors(_vector_contents(inputs, ids, known), _vector_readers(turn.path))
        was_changed = sheet_was_changed(turn.path, checks.history)
        _remove_results(turn.path)
        _erase_from_batches(inputs, ids)
        _erase_from_requests(turn.path, erasure)
        _erase_from_rows_to_vote_on(turn.path, id_columns, ids)
        _erase_examples_of_classes(turn.path)
        if was_changed:
            set_aside(turn.path / SHEET)
        for path in (turn.path / SHEET, turn.path / ANSWERS):
            path.unlink(missing_ok=True)
        for path in _files_of_answers(turn.path):
            _erase_from_answers(AnswerFile(path, inputs.rows.columns), inputs, erasure.forgotten)
        events = [erasure.forgotten, *erasure.applied_to(checks.history)]
        inputs.record.rewrite(History(events).events)
    turn.listener.note(f"{turn.path} holds nothing more of {len(ids):,} id(s). Your own files are not changed.")


def _check_ids(ids: list[str], inputs: Inputs) -> None:
    """Refuse an id that a spreadsheet seems to have changed, since its row would stay. Warn of other unknown ones."""
    history = inputs.checks.history
    known = {
        *id_texts(inputs.dataset.table, inputs.dataset.ids),
        *("\n".join(row.ids) for row in history.rows.values()),
    }
    if not (unknown := [id for id in ids if id not in known and id not in history.forgotten_ids]):
        return
    alike = {as_typed(id): id for id in known - set(ids) if len(id) <= 10 or not id.isdigit()}
    if near := [id for id in unknown if as_typed(id) in alike]:
        raise DimlyError(
            f"No row has the id {shown(near[0])}. Is it meant for {shown(alike[as_typed(near[0])])}? Ids are text: "
            "case and leading zeros count. Correct the list."
        )
    warn(f"{len(unknown):,} id(s) are not in the table: {listed(unknown)}. They will stay out all the same.")


def _erasure(inputs: Inputs, checks: Checks, ids: list[str]) -> tuple[Erasure, list[Cells]]:
    """Return what to erase from the record, and every version of these rows' cells that is still known."""
    table, history, wanted = inputs.dataset.table, checks.history, set(ids)
    is_wanted = has_ids(table, inputs.dataset.ids, wanted)
    keys = {
        key
        for key, row in history.rows.items()
        if (is_wanted[checks.row_of[key]] if checks.row_of[key] >= 0 else "\n".join(row.ids) in wanted)
    }
    known = [history.rows[key].content for key in keys]
    for stored in (table, *map(read_batch, _batch_files(inputs.folder))):
        rows = stored.take(np.flatnonzero(rows_with_ids(stored, _id_columns_of_batches(inputs), wanted)))
        known += pd.DataFrame({name: rows.text(name) for name in rows.names}, dtype=object).to_dict("records")
    others = table.take(np.flatnonzero(~is_wanted))
    theirs, kept = set[str](), set[str]()
    text_columns = tuple(name for name, kind in inputs.kinds.items() if kind == "text")
    for columns in filter(None, {text_columns, *(tuple(voter.columns) for voter in history.voters.values())}):
        theirs |= {*Questions.of({name: [cells.get(name) for cells in known] for name in columns}).ids}
        if set(columns) <= set(table.names):
            kept |= {*Questions.of({name: others.text(name) for name in columns}).ids}
    by_column = {name: {cells.get(name) or "" for cells in known} for name in table.names}
    # A line of an old sheet may have a key that the record never had.
    keys |= {key_of(id.split("\n")) for id in ids} - history.rows.keys()
    forgotten = Forgotten(inputs.dataset.ids, ids, sorted(keys))
    return Erasure(forgotten, by_column, frozenset(theirs - kept), frozenset(kept)), known


def _vector_contents(inputs: Inputs, ids: list[str], known: list[Cells]) -> set[bytes]:
    """Return the texts and images whose vectors a pretrained model may have cached."""
    contents = {cell.encode(errors="replace") for cells in known for cell in cells.values() if cell}
    rows = np.flatnonzero(has_ids(inputs.dataset.table, inputs.dataset.ids, ids))
    for name in (name for name, kind in inputs.kinds.items() if kind == "image"):
        folder = path if (path := inputs.dataset.table.path).is_dir() else path.parent
        paths = [folder / str(cells[name]) for cells in known if cells.get(name)]
        for cell in (*inputs.X[name].iloc[rows], *paths):
            with suppress(DimlyError):
                contents.add(Picture(cell, name, 0).content())
    return contents


def _vector_readers(folder: Path) -> Iterator[str]:
    """Yield the pretrained readers of the folder's models. An older cache does not list its own."""
    for path in (*folder.glob("model.dimly"), *folder.glob(f"{BATCHES}/*.dimly")):
        with suppress(DimlyError):
            yield from (
                reader_name(reader) for reader in load(path).state_.encoder.others if hasattr(reader, "fingerprint")
            )


def _remove_results(folder: Path) -> None:
    """Remove all that was computed from the rows, and the unfinished files of commands that were killed."""
    if (folder / ESTIMATES[0]).exists():
        warn(f"{folder / ESTIMATES[0]} rested on the forgotten rows, and is removed. Run dimly estimate again.")
    earlier_models, unfinished = (
        folder.glob(f"{BATCHES}/*.dimly"),
        (*folder.glob(".*.part"), *folder.glob(f"{BATCHES}/**/.*.part")),
    )
    for path in (*(folder / name for name in (*RESULTS, *ESTIMATES)), *earlier_models, *unfinished):
        path.unlink(missing_ok=True)
    if is_export(folder / TRANSFORMER):
        shutil.rmtree(folder / TRANSFORMER)


def _batch_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{BATCHES}/*.parquet"))


def _id_columns_of_batches(inputs: Inputs) -> list[list[str]]:
    """Return the job's id columns, and then those of each table that has had batches in this folder."""
    return [inputs.dataset.ids, *(event.id_columns for event in inputs.checks.history.of(Batches))]


def _erase_from_batches(inputs: Inputs, ids: list[str]) -> None:
    """Rewrite the stored rows and votes, those that the job no longer uses included."""
    for path in sorted(inputs.folder.glob(f"{BATCHES}/*/*")):
        if is_stored_votes(path):
            erase_votes(path, ids)
        else:
            # An older dimly copied a file of votes whole, in its tool's own layout.
            erase_votes(path, ids, votes_by_id(inputs.dataset, read_votes(path, known_columns=inputs.dataset.ids)))
    for path in _batch_files(inputs.folder):
        erase_rows(path, _id_columns_of_batches(inputs), ids)


def _erase_from_requests(folder: Path, erasure: Erasure) -> None:
    """Keep only the requests about rows that remain. One for a row that has left the table names no id."""
    for path in request_paths(folder):
        if content := only_requests(path.read_bytes(), erasure.kept_questions or ()):
            write_durably(path, content)
        else:
            path.unlink()


def _files_of_answers(folder: Path) -> list[Path]:
    """Return the sheets and the copies of the answers that have been set aside, and sheets saved beside the first."""
    earlier = (path for name in (SHEET, ANSWERS) for path in (folder / EARLIER).glob(f"{Path(name).stem}-*.csv"))
    return sorted([*earlier, *folder.glob(f"{Path(SHEET).stem}?*.csv")])


def _erase_examples_of_classes(folder: Path) -> None:
    """Drop the column of typical rows from the files of classes, which name no ids."""
    for table in map(read_table, folder.glob(f"{Path(CLASSES).stem}*.csv")):
        if "examples" in table.names:
            _rewrite(replace(table, columns={name: table.column(name) for name in table.names if name != "examples"}))


def _rewrite(table: Table, with_mark: bool = True) -> None:
    """Write a table of texts back into its CSV file."""
    columns = ([from_inert(cell or "") for cell in table.text(name)] for name in table.names)
    write_durably(table.path, csv_bytes([table.names, *zip(*columns, strict=True)], with_mark))


def _erase_from_rows_to_vote_on(folder: Path, id_columns: list[str], ids: list[str]) -> None:
    for path in (*folder.glob(TO_VOTE), *(folder / EARLIER).glob(f"{Path(TO_VOTE).stem}-*.csv")):
        with suppress(NoRows):
            table = read_table(path)
            # A file from before the job had these ids cannot tell its rows apart, and keeps none.
            is_kept = {*id_columns} <= {*table.names} and ~has_ids(table, id_columns, [*ids, *map(as_inert, ids)])
            _rewrite(table.take(np.flatnonzero(is_kept)), with_mark=False)


def _erase_from_answers(file: AnswerFile, inputs: Inputs, forgotten: Forgotten) -> None:
    if (is_forgotten := file.is_forgotten(inputs.rows.columns, History([forgotten]))).any():
        _rewrite(file.table.take(np.flatnonzero(~is_forgotten)))


def _forget_parquet_rows(turn: Turn, job: Job, given: Any) -> None:
    """For a folder of Parquet files, dimly has stored only results."""
    if not job.id:
        raise DimlyError(f"The rows of {turn.path} have no ids to forget them by. Fit them with --id COL first.")
    forgotten = Forgotten(job.id, read_ids(given, job.id), [])
    with turn.folder.changing():
        if job.model.embed:
            from dimly.jobs.parquet_folder import texts_of_rows

            erase_vectors(texts_of_rows(job, forgotten), _vector_readers(turn.path))
        with Record(turn.path / RECORD).appending() as history:
            history.add(forgotten)
        _remove_results(turn.path)
        shutil.rmtree(turn.path / PARQUET_PREDICTIONS, ignore_errors=True)
