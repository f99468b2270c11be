"""`dimly fit` and `dimly predict` on a folder of Parquet files."""

from pathlib import Path
from typing import cast

import dimly
from dimly.cli.printing import collected_warnings, say, working
from dimly.cli.runs import conclude
from dimly.errors import DimlyError, listed
from dimly.estimators.classifier import WeakClassifier
from dimly.files.writing import check_not_inputs, staged_folder
from dimly.jobs.folders import FileReader, fit_arguments, reader_for_model
from dimly.jobs.job import Job
from dimly.jobs.outputs import OUTPUTS, write_model, write_summary


def fit(job: Job, out: Path, scheduler: str | None, checkpoint: Path | None) -> None:
    check_not_inputs((out / name for name in OUTPUTS), job.inputs)
    with collected_warnings() as warnings, staged_folder(out, OUTPUTS) as stage:
        arguments, model = fit_arguments(job), cast(WeakClassifier, job.classifier())
        _describe(job, arguments["read"])
        with working("Fitting"):
            dimly.distributed.fit(model, str(job.data), scheduler=scheduler, checkpoint=checkpoint, **arguments)
        (stage / "job.toml").write_text(job.as_toml(out), "utf-8")
        written = write_summary(
            write_model(model, job.id, arguments["read"].kinds, stage) | {"warnings": warnings}, stage
        )
    conclude(model, warnings)
    say(f"Wrote {', '.join(written)} to {out}. For predictions, run dimly predict on the folder.")


def inspect(job: Job) -> None:
    _describe(job, fit_arguments(job)["read"])
    say("Nothing was fitted or written.", "dim")


def _describe(job: Job, reader: FileReader) -> None:
    say(f"Read {job.data}: {len(reader.by_path):,} Parquet files, of which the first shows the columns", "bold")
    for kind in dict.fromkeys(reader.kinds.values()):
        say(f"  features ({kind}): {listed((name for name, own in reader.kinds.items() if own == kind), 8)}")
    say(f"  evidence: {listed(reader.text)}")


def predict(model_file: Path, job: Job, out: Path, min_confidence: float, scheduler: str | None) -> None:
    if job.source:
        raise DimlyError("Votes and rules cannot be joined to a folder. Predict one file at a time.")
    model = dimly.load(model_file)
    if not isinstance(model, dimly.WeakClassifier) or not model.state_.encoder.names:
        raise DimlyError(f"{model_file} is not a classifier with named features. Predict one file at a time.")
    ids = job.id or list(model.state_.id_columns)
    reader = reader_for_model(model.state_.encoder, ids, str(job.data))
    with working("Predicting"):
        count = dimly.distributed.predict(
            model, str(job.data), out, keep=ids, min_confidence=min_confidence, scheduler=scheduler, read=reader
        )
    say(f"Wrote {count:,} predictions to {out}", "bold")
