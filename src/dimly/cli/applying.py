"""`dimly predict`. It imports neither the diagnosis nor the plots, and so starts sooner."""

from pathlib import Path

from dimly.archive import replacing
from dimly.cli.printing import collected_warnings, say, say_warnings, working
from dimly.diagnosis.drift import Drift, drift_in
from dimly.estimators.persistence import load
from dimly.files.table import Table
from dimly.files.writing import check_not_inputs, check_table_name, write_table
from dimly.jobs.applying import LAPSED, check_thresholds, new_rows, predicted
from dimly.jobs.job import Job


def predict(model_file: Path, job: Job, out: Path, min_confidence: float = 0.0) -> Drift:
    check_not_inputs([out], [model_file, *job.inputs])
    check_table_name(out)
    check_thresholds(state := (model := load(model_file)).state_, job)
    with collected_warnings() as warnings, working("Predicting"):
        found = predicted(model, job, new_rows(state, job, job.data) if job.data else None)
        drift = drift_in(state, found.seen)
    say_how_read(found.files, warnings)
    say_drift(drift, bool(state.thresholds))
    predictions = found.predictions.lapsed() if drift.shifted else found.predictions
    frame = found.frame(predictions.demanding(min_confidence, job.accuracy))
    if count := predictions.unfamiliar.sum():
        say(f"  {count:,} row(s) are unfamiliar: unlike all that the model learnt from, and so never accepted")
    if min_confidence or job.accuracy:
        why = [f"are less sure than {min_confidence:g}"] if min_confidence else []
        why += [f"cannot be vouched for as {100 * job.accuracy:g}% right"] if job.accuracy else []
        why += ["are unfamiliar"] if count else []
        say(f"  {frame['label'].isna().sum():,} of {len(frame):,} labels {' or '.join(why)}, and are left blank")
    if job.accuracy and not drift.shifted and frame["label"].isna().all():
        say("  To vouch for some, check more rows with dimly review, or ask for a lower --accuracy.")
    with replacing(out) as temporary:
        write_table(frame, temporary, out.suffix)
    say(f"Wrote {len(frame):,} predictions to {out}", "bold")
    return drift


def say_drift(drift: Drift, has_guarantee: bool) -> None:
    say(drift.headline, "bold yellow" if drift.shifted else None)
    for line in drift.lines():
        say(f"  {line}")
    if drift.shifted and has_guarantee:
        say(LAPSED, "yellow")


def say_how_read(files: list[Table], warnings: list[str]) -> None:
    for table in files:
        say(f"Read {table.path}: {'; '.join(table.notes)}")
    say_warnings(warnings)
