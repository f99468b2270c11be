"""Runs a job on one table: reads the inputs, fits, diagnoses, and publishes the results."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dimly.checking.checks import Checks
from dimly.checking.events import PICKED, Compared, Event
from dimly.checking.record import ANSWERS, SHEET, sheet_was_changed
from dimly.checking.reviewers import describe_agreement, reviewer_pairs
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.errors import DimlyError, format_list, recorded_warnings, shell_join, warn
from dimly.estimators.persistence import load
from dimly.files.writing import move_to_backup, write_durably
from dimly.jobs.comparing import recorded_comparison
from dimly.jobs.dataset import locating_errors
from dimly.jobs.goals import goal_of
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.planning import recorded_plan
from dimly.jobs.result import Result, fit_and_diagnose, has_exact_label, warn_on_failed_diagnosis
from dimly.jobs.sheet import NextSheet, describe_unsaved_work, has_rows_to_ask
from dimly.progress import logger
from dimly.project.batches import accuracy_by_batch
from dimly.project.borrowed_batches import copying_borrowed_batches
from dimly.project.command_context import CommandContext
from dimly.project.estimating import current_estimate_sentence, stage_outdated_estimates
from dimly.project.folder import Folder
from dimly.project.job_edits import sync_history_with_job
from dimly.project.names import COMPARISON, JOB, MODEL
from dimly.project.outputs import comparison_json, write_diagnosis, write_fit, write_summary
from dimly.project.status import input_fingerprints, read_summary

# Warm refits repeat the model search once there are this many exact labels, and whenever their number has doubled.
_MIN_LABELS_FOR_SEARCH = 20


def run(
    context: CommandContext,
    job: Job,
    new_events: Callable[[Inputs], Sequence[Event]] = lambda _: (),
    quiet: bool = False,
) -> Result:
    """Fit a job and publish its results. If anything fails before publishing, the folder is left as it was.

    The inputs are read, the model is fitted and diagnosed, and the result files are staged. Then, under the write lock,
    the record is updated and the staged files are published. The next sheet of rows to check is written last.

    `new_events` returns the events that the command adds to the record. With `quiet`, the listener is not told what was
    read.
    """
    context.check_not_overwritten(job)
    with recorded_warnings() as warnings_so_far:
        with copying_borrowed_batches(job, context.path) as job, context.publishing() as (stage, take_lock):
            logger.info("Reading")
            inputs = context.folder.read_inputs(job)
            inputs.checks.history.add(*(events := new_events(inputs)))
            if not quiet:
                context.listener.table_read(inputs.dataset, inputs.kinds, inputs.y)
            result = fit_and_diagnose(inputs, inputs.checks, job.make_classifier(may_tune=True), judge=job.diagnose)
            if unused := result.model.state_.encoder.unused_numeric_columns:
                context.listener.note(
                    "Features not used, since they are constant or only repeat the groups' make-up: "
                    f"{format_list(unused)}"
                )
            sheet = _stage_results(result, inputs, stage)
            stage_outdated_estimates(context.path, inputs, stage)
            resolved_job, history = inputs.resolved_job, inputs.checks.history
            file_stamps = {path: inputs.file_stamps[path] for path in resolved_job.input_paths}
            stamp = input_fingerprints(
                context.path, context.job_file_content(resolved_job), file_stamps, history, inputs.digest(history)
            )
            result.summary |= {"warnings": warnings_so_far(), "inputs": stamp}
            result.written = [*write_summary(result.summary, stage), JOB]
            take_lock()
            next_sheet = _record_the_run(context, inputs, events, sheet, stage)
        result.written += replace_sheet(context.folder, inputs, next_sheet)
    return result


def _stage_results(result: Result, inputs: Inputs, stage: Path) -> NextSheet | None:
    """Write every result file but the summary into `stage`, fill in `result.summary`, and return the next sheet.

    The return value is None if there are no rows to ask about. A failure in the diagnosis only warns, and leaves
    `result.diagnosis` as None.
    """
    dataset, history, labelled, sheet = inputs.dataset, inputs.checks.history, result.labelled, None
    notes = [*(labelled.sentences if labelled else ()), *_notes_on_reviewers(inputs)]
    diagnosis, result.diagnosis, diagnosis_summary = result.diagnosis, None, dict[str, Any]()
    if compared := history.of(Compared) and recorded_comparison(inputs, inputs.checks, inputs.source_evidence(history)):
        (stage / COMPARISON).write_bytes(comparison_json(compared.comparison))
    with locating_errors(dataset.table), warn_on_failed_diagnosis():
        if diagnosis is not None:
            if compared and not labelled:
                diagnosis.judgement = compared.added_to(diagnosis.judgement)
            if not labelled and (goal := goal_of(inputs, inputs.checks)):
                diagnosis.judgement = goal.progress(diagnosis.snapshot).added_to(diagnosis.judgement)
            batches = accuracy_by_batch(dataset, diagnosis) if isinstance(diagnosis, Diagnosis) else None
            result.plan = recorded_plan(inputs, diagnosis) if isinstance(diagnosis, Diagnosis) else None
            diagnosis_summary = write_diagnosis(
                diagnosis, dataset, stage, notes, batches, current_estimate_sentence(inputs), result.plan
            )
            result.diagnosis = diagnosis
        if has_rows_to_ask(inputs):
            sheet = NextSheet(inputs, result.model.state_, result.diagnosis)
    is_exact = has_exact_label(inputs.y, len(inputs.rows))
    result.summary = write_fit(result.model, dataset, inputs.X, inputs.kinds, stage, is_exact, result.diagnosis)
    reasons_asked = [history.why(key) for key, label in history.labels.items() if label]
    result.summary |= {"answers": {"all": len(reasons_asked), "picked": reasons_asked.count(PICKED)}, "notes": notes}
    result.summary |= ({"labelling": labelled.summary} if labelled else {}) | diagnosis_summary
    return sheet


def _notes_on_reviewers(inputs: Inputs) -> list[str]:
    """Return sentences on how well the reviewers agree, and warn of any unresolved disagreements."""
    pairs = reviewer_pairs(inputs.checks.history, inputs.renamed)
    if count := sum(pair.is_unsettled for pair in pairs):
        warn(f"Reviewers disagree on {count:,} row(s). The first answer counts, until you settle them in dimly review.")
    return describe_agreement(pairs)


def _record_the_run(
    context: CommandContext, inputs: Inputs, events: Sequence[Event], sheet: NextSheet | None, stage: Path
) -> bytes | None:
    """Stage the job file, add the run's new events to the record, and draw the next sheet's rows.

    The caller holds the write lock. Return the next sheet's content, which is empty if there is no next sheet, or None
    if the existing sheet must be left alone.
    """
    job = context.stage_job(inputs.resolved_job, stage)
    if inputs.dataset.people is not None:
        return None
    with context.folder.appending(inputs) as checks:
        inputs.import_into(checks)
        checks.history.add(*events)
        for job_version in (context.folder.job(), job):
            sync_history_with_job(checks.history, context.path, job_version)
        sheet_content = _next_sheet(inputs, checks, sheet)
    if checks.history.labels != inputs.checks.history.labels:
        warn(
            "Answers came in while this fit ran. They are kept. "
            f"To use them, run: dimly update {shell_join(context.path)}"
        )
    return sheet_content


def _next_sheet(inputs: Inputs, checks: Checks, sheet: NextSheet | None) -> bytes | None:
    """Return the next sheet's content: empty if there is no next sheet, or None if the existing sheet must stay."""
    if sheet_has_unrecorded_work(inputs, checks):
        return None
    return sheet.draw_and_render(checks) if sheet else b""


def sheet_has_unrecorded_work(inputs: Inputs, checks: Checks) -> bool:
    """Return whether the sheet has answers or edits that are not in the record yet, and warn if so."""
    path = inputs.folder / SHEET
    if unrecorded := sheet_was_changed(inputs.folder, checks.history) and describe_unsaved_work(
        path, inputs, checks.history
    ):
        warn(f"{path} has {unrecorded}")
    return bool(unrecorded)


def replace_sheet(folder: Folder, inputs: Inputs, data: bytes | None) -> list[str]:
    """Replace the sheet with `data`, and return the names of the answer files (`answers.csv`, the sheet) to report.

    Empty `data` removes the sheet, and None leaves it alone. A sheet that the user has changed is first moved to
    `earlier/`.
    """
    history, path = inputs.record.read(), folder.path / SHEET
    try:
        if data is not None and sheet_was_changed(folder.path, history):
            move_to_backup(path)
        if data:
            write_durably(path, data)
        elif data is not None:
            path.unlink(missing_ok=True)
    except (OSError, DimlyError):
        warn(
            f"{path} cannot be replaced. Its answers are kept. Close it, and run: dimly update "
            f"{shell_join(folder.path)}"
        )
        data = None
    return [name for name, is_written in ((ANSWERS, history.answers_by_key), (SHEET, data)) if is_written]


class WarmRefitter:
    """Quick refits for the review page, which warm-start from the previous fit and write nothing."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._model: Any = None
        self._n_exact_at_search = 0

    def run(self) -> Result:
        """Refit on the current job and record, and return the result.

        The first call starts from the saved model, and skips the fit if that model is up to date. Later calls start
        from the previous call's model, or repeat the model search once the exact labels have doubled.
        """
        inputs = self._folder.inputs()
        checks, model, is_fitted = inputs.latest_checks(), inputs.job.make_classifier(), False
        n_exact = int(np.sum(inputs.source_evidence(checks.history).exact_labels() >= 0))
        n_answers = sum(map(bool, checks.labels.values()))
        if self._model is None:
            self._n_exact_at_search, saved = n_exact, self._saved_model(model)
            made_from = read_summary(self._folder.path).get("inputs", {}).get("digest")
            is_current = saved is not None and made_from == inputs.digest(checks.history)
            is_fitted = is_current and len(saved.posterior_) == len(inputs.y)
        elif n_exact + n_answers >= max(2 * self._n_exact_at_search, _MIN_LABELS_FOR_SEARCH):
            self._n_exact_at_search, saved = n_exact + n_answers, None
        else:
            saved = self._model
        if type(saved) is type(model) and hasattr(saved, "state_"):
            model.state_ = saved.state_
        self._model = model
        return fit_and_diagnose(inputs, checks, model, is_fitted)

    def _saved_model(self, model: Any) -> Any:
        """Return the folder's saved model, or None if there is none of the same type as `model`."""
        path = self._folder.path / MODEL
        return saved if path.exists() and type(saved := load(path)) is type(model) else None
