"""`dimly predict`. It imports neither the diagnosis nor the plots, and so starts sooner."""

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

# As DATA it is standard input, and as --out standard output.
STREAM = "-"


def predict(model_file: Path, job: Job, out: Path, min_confidence: float = 0.0) -> Drift:
    """Write the predictions for one table, and return its drift."""
    check_not_inputs([] if str(out) == STREAM else [out], [model_file, *job.inputs])
    check_table_name(out)
    check_thresholds(state := (model := load(model_file)).state_, job)
    standard_output, data = sys.stdout, sys.stdin.buffer if job.data == STREAM else job.data
    with redirect_stdout(sys.stderr if STREAM in (job.data, str(out)) else sys.stdout):
        with collected_warnings() as warnings, working("Predicting"):
            predicted = predict_table(model, job, new_rows(state, job, data) if data else None)
            suffix = _format_like(predicted.table) if str(out) == STREAM else out.suffix.lower()
            frame = predicted.with_ids(predicted.decide(min_confidence, job.accuracy), keep_numbers=suffix == ".jsonl")
        say_how_read(predicted.files, warnings)
        _say_what_is_unsure(predicted, frame, state, min_confidence, job.accuracy)
        if str(out) == STREAM:
            write_lines(frame, standard_output.buffer, suffix)
            standard_output.flush()
        else:
            with replacing(out) as temporary:
                write_table(frame, temporary, suffix)
        say(f"Wrote {len(frame):,} predictions to {'standard output' if str(out) == STREAM else out}", "bold")
    return predicted.rows.drift


def _format_like(table: Table) -> str:
    """Return the file ending of the format that a table was read in, or of CSV where no stream can have that."""
    return ".jsonl" if "JSON" in table.notes else ".tsv" if table.options.separator == "\t" else ".csv"


def _say_what_is_unsure(
    predicted: PredictedTable, frame: Any, state: State, min_confidence: float, accuracy: float | None
) -> None:
    """Print the drift, the unfamiliar rows, and why labels are left blank."""
    lapse, new_voters = lapse_in_words(state, predicted.rows.drift), predicted.rows.voters.new_voters
    say_drift(predicted.rows.drift, lapse)
    if state.thresholds and new_voters:
        say(
            f"The model was not measured with {listed(new_voters)}, so rows with those votes have no guarantee.",
            "yellow",
        )
    if n_unfamiliar := predicted.rows.unfamiliar.sum():
        say(f"  {n_unfamiliar:,} row(s) are unfamiliar: unlike all that the model learnt from, and so never accepted")
    if min_confidence or accuracy:
        why = [f"are less sure than {min_confidence:g}"] if min_confidence else []
        why += [f"cannot be vouched for as {100 * accuracy:g}% right"] if accuracy else []
        why += ["are unfamiliar"] if n_unfamiliar else []
        say(f"  {frame['label'].isna().sum():,} of {len(frame):,} labels {' or '.join(why)}, and are left blank")
    if accuracy and not (lapse or new_voters) and frame["label"].isna().all():
        say("  To vouch for some, check more rows with dimly review, or ask for a lower --accuracy.")


def predict_folder(model_file: Path, job: Job, out: Path, min_confidence: float, scheduler: str | None) -> Drift:
    """Write the predictions for a folder of Parquet files, and return its drift."""
    from dimly.jobs.parquet_folder import Output, connected, folder_drift, reader_for_model, write_predictions

    if STREAM in (job.data, str(out)):
        raise DimlyError("A folder of Parquet files is predicted into a folder. Give its name in place of -.")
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
    """Print how the rows differ from the model's own, and any sentence on the end of its guarantee."""
    say(drift.headline, "bold yellow" if drift.shifted else None)
    for line in drift.lines():
        say(f"  {line}")
    if lapse:
        say(lapse, "yellow")


def say_how_read(files: list[Table], warnings: list[str]) -> None:
    for table in files:
        say(f"Read {table.path}: {'; '.join(table.notes)}")
    say_warnings(warnings)
