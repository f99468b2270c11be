"""`dimly fit` and `dimly predict` on a folder of Parquet files."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import dimly
from dimly.cli.applying import say_drift
from dimly.cli.printing import collected_warnings, if_it_can_be_judged, say, working
from dimly.cli.results import print_verdict
from dimly.cli.runs import conclude
from dimly.diagnosis.drift import Drift
from dimly.errors import DimlyError, listed, on_command_line, warn
from dimly.estimators.classifier import WeakClassifier
from dimly.files.writing import check_not_inputs, staged_folder
from dimly.jobs.applying import check_thresholds
from dimly.jobs.folders import FileReader, connected, fit_arguments, reader_for_model
from dimly.jobs.job import Job
from dimly.jobs.job_file import as_toml
from dimly.jobs.outputs import OUTPUTS, write_model, write_summary
from dimly.report.page import source_flags

_PREDICTIONS = "predictions"


def fit(job: Job, out: Path, scheduler: str | None, checkpoint: Path | None) -> None:
    check_not_inputs((out / name for name in OUTPUTS), job.inputs)
    if job.accuracy or job.focus is not None:
        raise DimlyError("--accuracy and --focus need checks, which a folder of files has none of. Leave them out.")
    folder, diagnosis = str(job.data), None
    with collected_warnings() as warnings, staged_folder(out, (*OUTPUTS, _PREDICTIONS)) as stage:
        arguments, model = fit_arguments(job), cast(WeakClassifier, job.classifier())
        _describe(job, arguments["read"])
        with connected(scheduler) as client:
            with working("Fitting"):
                dimly.distributed.fit(model, folder, scheduler=client, checkpoint=checkpoint, **arguments)
            (stage / "job.toml").write_text(as_toml(job, out), "utf-8")
            summary = write_model(model, job.id, arguments["read"].kinds, stage) | {"warnings": warnings}
            shared = {"rows": arguments["rows"], "read": arguments["read"], "scheduler": client}
            try:
                with working("Writing each row's label"):
                    summary["rows"] = dimly.distributed.predict(
                        model, folder, stage / _PREDICTIONS, keep=job.id, **shared
                    )
            except DimlyError as error:
                warn(f"The fit is saved, but not its rows' labels: {on_command_line(error)}")
            if job.diagnose and arguments["rows"] is not None:
                with working("Judging the result on a sample"):
                    X, y = dimly.distributed.sample(folder, features=arguments["features"], seed=job.seed, **shared)
                    y = y if arguments["balance"] is None else y + arguments["balance"]
                    with if_it_can_be_judged():
                        found = dimly.diagnose(model, X, y)
                        dimly.write_report(found, stage / "report.html", title=f"a sample of {Path(folder).name}")
                        diagnosis = found
                summary |= {} if diagnosis is None else diagnosis.summary() | {"sample_rows": len(X)}
        written = [f"{_PREDICTIONS}/"] if (stage / _PREDICTIONS).exists() else []
        written += write_summary(summary, stage)
    conclude(model, warnings)
    say(f"Wrote {', '.join(written)} to {out}", "bold")
    if diagnosis is not None:
        say(f"Judged on a sample of {summary['sample_rows']:,} rows.")
        print_verdict(diagnosis.judgement, source_flags(diagnosis))


def inspect(job: Job) -> None:
    _describe(job, fit_arguments(job)["read"])
    say("Nothing was fitted or written.", "dim")


def _describe(job: Job, reader: FileReader) -> None:
    say(f"Read {job.data}: {len(reader.by_path):,} Parquet files, of which the first shows the columns", "bold")
    for kind in dict.fromkeys(reader.kinds.values()):
        say(f"  features ({kind}): {listed((name for name, own in reader.kinds.items() if own == kind), 8)}")
    say(f"  ids and evidence: {listed(reader.text)}")


def predict(model_file: Path, job: Job, out: Path, min_confidence: float, scheduler: str | None) -> Drift:
    if job.source:
        raise DimlyError("Votes and rules cannot be joined to a folder. Predict one file at a time.")
    model = dimly.load(model_file)
    if not isinstance(model, dimly.WeakClassifier) or not model.state_.encoder.names:
        raise DimlyError(f"{model_file} is not a classifier with named features. Predict one file at a time.")
    check_thresholds(model.state_, job)
    ids = job.id or list(model.state_.id_columns)
    reader = reader_for_model(model.state_.encoder, ids, str(job.data))
    with working("Predicting"), connected(scheduler) as client:
        state = model.state_
        X, _ = dimly.distributed.sample(str(job.data), features=list(reader.kinds), scheduler=client, read=reader)
        if (drift := dimly.drift(model, X)).shifted:
            model.state_ = replace(state, thresholds={})
        count = dimly.distributed.predict(
            model,
            str(job.data),
            out,
            keep=ids,
            min_confidence=min_confidence,
            accuracy=job.accuracy,
            scheduler=client,
            read=reader,
        )
    say_drift(drift, bool(state.thresholds))
    say(f"Wrote {count:,} predictions to {out}", "bold")
    return drift
