"""Runs `dimly predict` and prints its messages.

It imports neither the diagnosis nor the plots, so that the command starts quickly.
"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from dimly.archive import replacing
from dimly.cli.printing import collected_warnings, say, say_warnings, working
from dimly.errors import DimlyError, listed
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.persistence import load
from dimly.files.table import Table
from dimly.files.writing import check_not_inputs, check_table_name, write_lines, write_table
from dimly.fitting.state import State
from dimly.jobs.applying import PredictedTable, check_thresholds, lapse_in_words, new_rows, predict_table
from dimly.jobs.job import Job
from dimly.monitoring.drift import Drift

# The name that means standard input as DATA, and standard output as --out.
STREAM = "-"


def predict(model_file: Path, job: Job, out: Path, min_confidence: float = 0.0) -> Drift:
    """Predict one table with a saved model, write the predictions to `out`, and return the drift test's result.

    If the input or the output is a stream, the messages go to standard error.
    """
    check_not_inputs([] if str(out) == STREAM else [out], [model_file, *job.inputs])
    check_table_name(out)
    check_thresholds(state := (model := load(model_file)).state_, job)
    standard_output, data = sys.stdout, sys.stdin.buffer if job.data == STREAM else job.data
    with redirect_stdout(sys.stderr if STREAM in (job.data, str(out)) else sys.stdout):
        with collected_warnings() as warnings, working("Predicting"):
            predicted = predict_table(model, job, new_rows(state, job, data) if data else None)
            suffix = _stream_suffix(predicted.table) if str(out) == STREAM else out.suffix.lower()
            frame = predicted.with_ids(predicted.decide(min_confidence, job.accuracy), keep_numbers=suffix == ".jsonl")
        say_how_read(predicted.files, warnings)
        _print_caveats(predicted, frame, state, min_confidence, job.accuracy)
        if str(out) == STREAM:
            write_lines(frame, standard_output.buffer, suffix)
            standard_output.flush()
        else:
            with replacing(out) as temporary:
                write_table(frame, temporary, suffix)
        say(f"Wrote {len(frame):,} predictions to {'standard output' if str(out) == STREAM else out}", "bold")
    return predicted.rows.drift


def _stream_suffix(table: Table) -> str:
    """Return the file suffix for streaming output in the input table's format: .jsonl, .tsv, or else .csv."""
    return ".jsonl" if "JSON" in table.notes else ".tsv" if table.options.separator == "\t" else ".csv"


def _print_caveats(
    predicted: PredictedTable, frame: Any, state: State, min_confidence: float, accuracy: float | None
) -> None:
    """Print the drift, the number of unfamiliar (out-of-distribution) rows, and why any labels are left blank."""
    lapse, new_voters = lapse_in_words(state, predicted.rows.drift), predicted.rows.voters.new_voters
    say_drift(predicted.rows.drift, lapse)
    if state.thresholds and new_voters:
        say(
            f"The model was not measured with {listed(new_voters)}, so rows with those votes have no guarantee.",
            "yellow",
        )
    if n_unfamiliar := predicted.rows.unfamiliar.sum():
        say(f"  {n_unfamiliar:,} row(s) are unfamiliar (unlike the training rows), so they are never accepted")
    if min_confidence or accuracy:
        reasons = [f"have a confidence below {min_confidence:g}"] if min_confidence else []
        reasons += [f"cannot be guaranteed to be {100 * accuracy:g}% right"] if accuracy else []
        reasons += ["are unfamiliar"] if n_unfamiliar else []
        say(f"  {frame['label'].isna().sum():,} of {len(frame):,} labels {' or '.join(reasons)}, and are left blank")
    if accuracy and not (lapse or new_voters) and frame["label"].isna().all():
        say("  To accept some, check more rows with dimly review, or ask for a lower --accuracy.")


def predict_folder(model_file: Path, job: Job, out: Path, min_confidence: float, scheduler: str | None) -> Drift:
    """Predict a folder of Parquet files on Dask, write the predictions to `out`, and return the drift test's result."""
    from dimly.jobs.parquet_folder import Output, connected, folder_drift, reader_for_model, write_predictions

    if STREAM in (job.data, str(out)):
        raise DimlyError("Parquet folders cannot be streamed. Give a folder's name in place of -.")
    if job.source:
        raise DimlyError("Votes and rules cannot be joined to a folder. Predict one file at a time.")
    model, folder = load(model_file), str(job.data)
    if not isinstance(model, WeakClassifier) or not model.state_.encoder.names:
        raise DimlyError(f"{model_file} is not a classifier with named features. Predict one file at a time.")
    check_thresholds(state := model.state_, job)
    ids = job.id or list(state.id_columns)
    reader = reader_for_model(state.encoder, ids, folder)
    with working("Predicting"), connected(scheduler) as client:
        output = Output(ids, min_confidence, job.accuracy, folder_drift(model, folder, client, reader))
        count = write_predictions(model, folder, out, output, None, client, reader)
    say_drift(output.drift, lapse_in_words(state, output.drift))
    say(f"Wrote {count:,} predictions to {out}", "bold")
    return output.drift


def say_drift(drift: Drift, lapse: str = "") -> None:
    """Print whether and how new rows differ from the training rows, then any notice that the guarantee has lapsed."""
    say(drift.headline, "bold yellow" if drift.shifted else None)
    for line in drift.lines():
        say(f"  {line}")
    if lapse:
        say(lapse, "yellow")


def say_how_read(files: list[Table], warnings: list[str]) -> None:
    """Print the notes on how each file was read, then the warnings."""
    for table in files:
        say(f"Read {table.path}: {'; '.join(table.notes)}")
    say_warnings(warnings)
