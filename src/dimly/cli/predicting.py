"""Runs `dimly predict` and prints its messages.

It imports neither the diagnosis nor the plots, so that the command starts quickly.
"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from dimly.archive import atomic_write
from dimly.cli.printing import collected_warnings, print_line, print_warnings, progress_bar
from dimly.errors import DimlyError, format_list
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.persistence import load
from dimly.files.table import Table
from dimly.files.writing import check_not_inputs, check_table_name, write_lines, write_table
from dimly.fitting.state import State
from dimly.jobs.applying import PredictedTable, check_thresholds, describe_lapse, predict_table, read_new_rows
from dimly.jobs.job import Job
from dimly.monitoring.drift import Drift

# The name that means standard input as DATA, and standard output as --out.
STREAM = "-"


def predict(model_file: Path, job: Job, out: Path, min_confidence: float = 0.0) -> Drift:
    """Predict one table with a saved model, write the predictions to `out`, and return the drift test's result.

    If the input or the output is a stream, the messages go to standard error.
    """
    check_not_inputs([] if str(out) == STREAM else [out], [model_file, *job.input_paths])
    check_table_name(out)
    check_thresholds(state := (model := load(model_file)).state_, job)
    standard_output, data = sys.stdout, sys.stdin.buffer if job.data == STREAM else job.data
    with redirect_stdout(sys.stderr if STREAM in (job.data, str(out)) else sys.stdout):
        with collected_warnings() as warnings, progress_bar("Predicting"):
            predicted = predict_table(model, job, read_new_rows(state, job, data) if data else None)
            suffix = _stream_suffix(predicted.table) if str(out) == STREAM else out.suffix.lower()
            frame = predicted.with_ids(predicted.decide(min_confidence, job.accuracy), keep_numbers=suffix == ".jsonl")
        print_file_notes(predicted.files, warnings)
        _print_caveats(predicted, frame, state, min_confidence, job.accuracy)
        if str(out) == STREAM:
            write_lines(frame, standard_output.buffer, suffix)
            standard_output.flush()
        else:
            with atomic_write(out) as temporary:
                write_table(frame, temporary, suffix)
        print_line(f"Wrote {len(frame):,} predictions to {'standard output' if str(out) == STREAM else out}", "bold")
    return predicted.rows.drift


def _stream_suffix(table: Table) -> str:
    """Return the file suffix for streaming output in the input table's format: .jsonl, .tsv, or else .csv."""
    return ".jsonl" if "JSON" in table.notes else ".tsv" if table.options.separator == "\t" else ".csv"


def _print_caveats(
    predicted: PredictedTable, frame: Any, state: State, min_confidence: float, accuracy: float | None
) -> None:
    """Print the drift, the number of unfamiliar (out-of-distribution) rows, and why any labels are left blank."""
    lapse, new_voters = describe_lapse(state, predicted.rows.drift), predicted.rows.voters.new_voters
    print_drift(predicted.rows.drift, lapse)
    if state.thresholds and new_voters:
        print_line(
            f"The model was not measured with {format_list(new_voters)}, so rows with those votes have no guarantee.",
            "yellow",
        )
    if n_unfamiliar := predicted.rows.unfamiliar.sum():
        print_line(f"  {n_unfamiliar:,} row(s) are unfamiliar (unlike the training rows), so they are never accepted")
    if min_confidence or accuracy:
        reasons = [f"have a confidence below {min_confidence:g}"] if min_confidence else []
        reasons += [f"cannot be guaranteed to be {100 * accuracy:g}% right"] if accuracy else []
        reasons += ["are unfamiliar"] if n_unfamiliar else []
        print_line(
            f"  {frame['label'].isna().sum():,} of {len(frame):,} labels {' or '.join(reasons)}, and are left blank"
        )
    if accuracy and not (lapse or new_voters) and frame["label"].isna().all():
        print_line("  To accept some, check more rows with dimly review, or ask for a lower --accuracy.")


def predict_folder(model_file: Path, job: Job, out: Path, min_confidence: float, scheduler: str | None) -> Drift:
    """Predict a folder of Parquet files on Dask, write the predictions to `out`, and return the drift test's result."""
    from dimly.jobs.parquet_folder import (
        OutputOptions,
        check_no_filter,
        connect_client,
        folder_drift,
        reader_for_model,
        write_predictions,
    )

    if STREAM in (job.data, str(out)):
        raise DimlyError("Parquet folders cannot be streamed. Give a folder's name in place of -.")
    if job.source:
        raise DimlyError("Votes and rules cannot be joined to a folder. Predict one file at a time.")
    check_no_filter(job)
    model, folder = load(model_file), str(job.data)
    if not isinstance(model, WeakClassifier) or not model.state_.encoder.names:
        raise DimlyError(f"{model_file} is not a classifier with named features. Predict one file at a time.")
    check_thresholds(state := model.state_, job)
    ids = job.id or list(state.id_columns)
    reader = reader_for_model(state.encoder, ids, folder)
    with progress_bar("Predicting"), connect_client(scheduler) as client:
        output = OutputOptions(ids, min_confidence, job.accuracy, folder_drift(model, folder, client, reader))
        count = write_predictions(model, folder, out, output, None, client, reader)
    print_drift(output.drift, describe_lapse(state, output.drift))
    print_line(f"Wrote {count:,} predictions to {out}", "bold")
    return output.drift


def print_drift(drift: Drift, lapse: str = "") -> None:
    """Print whether and how new rows differ from the training rows, then any notice that the guarantee has lapsed."""
    print_line(drift.headline, "bold yellow" if drift.shifted else None)
    for line in drift.lines():
        print_line(f"  {line}")
    if lapse:
        print_line(lapse, "yellow")


def print_file_notes(files: list[Table], warnings: list[str]) -> None:
    """Print the notes on how each file was read, then the warnings."""
    for table in files:
        print_line(f"Read {table.path}: {'; '.join(table.notes)}")
    print_warnings(warnings)
