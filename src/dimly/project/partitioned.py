"""Runs a job whose rows are a folder of Parquet files, on a Dask cluster."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from dimly.checking.events import Forgotten
from dimly.checking.record import RECORD, Record
from dimly.diagnosis.diagnose import diagnose
from dimly.errors import DimlyError, cli_message, recorded_warnings, warn
from dimly.estimators.classifier import WeakClassifier
from dimly.jobs.inputs import leaking_columns
from dimly.jobs.job import Job
from dimly.jobs.parquet_folder import OutputOptions, connect_client, distributed, fit_arguments, write_predictions
from dimly.jobs.result import Result, warn_on_failed_diagnosis
from dimly.jobs.stamps import file_fingerprint
from dimly.progress import logger
from dimly.project.command_context import CommandContext
from dimly.project.estimating import stage_outdated_estimates
from dimly.project.names import JOB, PARQUET_PREDICTIONS, REPORT
from dimly.project.outputs import write_model, write_summary
from dimly.project.status import input_fingerprints
from dimly.report.page import write_report


def run(context: CommandContext, job: Job, scheduler: str | None = None, checkpoint: Path | None = None) -> Result:
    """Fit a job on a Dask cluster, write each file's predictions, diagnose on a sample, and publish the results.

    If the predictions or the diagnosis fail, the fitted model is still published, with a warning.
    """
    context.check_not_overwritten(job)
    if job.accuracy or job.focus is not None:
        raise DimlyError("--accuracy and --focus need checks, and a folder of Parquet files has none. Leave them out.")
    if job.by:
        raise DimlyError("--by needs the rows in one file. Leave it out, and group the folder's predictions yourself.")
    data, history = str(job.data), Record(context.path / RECORD).read()
    file_stamps = {path: file_fingerprint(path) for path in job.input_paths}
    with recorded_warnings() as warnings_so_far, context.publishing() as (stage, take_lock):
        arguments = fit_arguments(job, history.of(Forgotten))
        result = Result(model := cast(WeakClassifier, job.make_classifier(may_tune=True)))
        context.listener.parquet_read(data, arguments["read"])
        with connect_client(scheduler) as client:
            X, y = _sample_without_leaks(job, arguments, client)
            logger.info("Fitting")
            distributed.fit(model, data, scheduler=client, checkpoint=checkpoint, **arguments)
            kinds = {name: arguments["read"].kinds[name] for name in arguments["features"]}
            result.summary = write_model(model, job.id, kinds, stage)
            logger.info("Writing each row's label")
            try:
                destination, rows, read = stage / PARQUET_PREDICTIONS, arguments["rows"], arguments["read"]
                result.summary["rows"] = write_predictions(
                    model, data, destination, OutputOptions(job.id), rows, client, read
                )
                result.written.append(f"{PARQUET_PREDICTIONS}/")
            except DimlyError as error:
                warn(f"The fit is saved, but not its rows' labels: {cli_message(error)}")
        if job.diagnose and X is not None:
            logger.info("Assessing the result on a sample")
            with warn_on_failed_diagnosis():
                diagnosis = diagnose(model, X, y if arguments["balance"] is None else y + arguments["balance"])
                write_report(diagnosis, stage / REPORT, title=f"a sample of {Path(data).name}")
                result.diagnosis, result.summary = (
                    diagnosis,
                    result.summary | diagnosis.summary() | {"sample_rows": len(X)},
                )
        stage_outdated_estimates(context.path, None, stage)
        made_from = input_fingerprints(context.path, context.job_file_content(job), file_stamps, history)
        result.summary |= {"warnings": warnings_so_far(), "inputs": made_from}
        result.written += [*write_summary(result.summary, stage), JOB]
        take_lock()
        context.stage_job(job, stage)
    return result


def _sample_without_leaks(job: Job, arguments: dict[str, Any], client: Any) -> tuple[Any, Any]:
    """Return X and y for a sample of the rows, without any columns that leak the label.

    Those columns are also removed from the fit's `arguments`, in place. Both values are None if no source labels single
    rows.
    """
    if arguments["rows"] is None:
        return None, None
    shared = {name: arguments[name] for name in ("features", "rows", "read")}
    X, y = distributed.sample(str(job.data), scheduler=client, seed=job.seed, **shared)
    X = X.drop(columns=leaking_columns(X, [y], job))
    arguments["features"], arguments["read"] = list(X), replace(arguments["read"], keep=job.keep)
    return X, y
