"""Fit and diagnose a job, for full runs and for the review page's warm refits."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.checking.checks import Checks
from dimly.checking.events import Labelled
from dimly.checking.rows import from_base64
from dimly.diagnosis.diagnose import diagnose
from dimly.diagnosis.planning.plan import Plan
from dimly.errors import cli_message, warn
from dimly.fitting.state import FixedLabels
from dimly.jobs.dataset import locating_errors
from dimly.jobs.goals import goal_of
from dimly.jobs.inputs import Inputs
from dimly.labelling.outcome import Labelling
from dimly.progress import logger
from dimly.supervision.core import Supervision
from dimly.supervision.roles import Exact


@dataclass(repr=False)
class Result:
    """The outcome of `Project.fit`, `label` or `update`. Printing it shows the verdict. `Project` has an example.

    Attributes
    ----------
    model : The fitted estimator.
    diagnosis : The model's `Diagnosis`, or None if none was asked for.
    summary : The content of `summary.json`.
    written : The names of the files that were written.
    labelling : The `Labelling` of a call to `label`, and otherwise None.
    """

    model: Any
    diagnosis: Any = None
    summary: dict[str, Any] = field(default_factory=dict)
    written: list[str] = field(default_factory=list)
    labelling: Labelling | None = None
    # What the model was fitted on. Both are None for a clustering and for a folder of Parquet files.
    inputs: Inputs | None = None
    y: Supervision | None = None
    # The run of `dimly label` whose labels are delivered, if any.
    labelled: Labelled | None = None
    # The forecasts for the folder's last budget.
    plan: Plan | None = None

    def __repr__(self) -> str:
        return "The model is fitted, and was not judged." if self.diagnosis is None else str(self.diagnosis.judgement)


def fit_and_diagnose(inputs: Inputs, checks: Checks, model: Any, is_fitted: bool = False, judge: bool = True) -> Result:
    """Fit a model to a job's rows and a record's answers, apply any fixed labels, and diagnose the result.

    Labels are fixed by a run of `dimly label` on exactly these inputs, or else by a goal that has been reached. `model`
    is fitted in place and keeps its fit for a warm start; the result holds a copy. `is_fitted` skips the fit, and
    `judge=False` the diagnosis.
    """
    y, table = inputs.y if checks is inputs.checks else inputs.supervision(checks), inputs.dataset.table
    logger.info("Fitting")
    with locating_errors(table):
        # A warm start also keeps the encoded rows, which the diagnosis would otherwise encode again.
        model = model if is_fitted else model.set_params(warm_start=True).fit(inputs.X, y)
    model = copy(model).set_params(warm_start=False)
    labelled = _current_label_run(inputs, checks)
    goal = None if labelled else goal_of(inputs, checks)
    fixed = (
        FixedLabels(from_base64(labelled.labels, "<i2"), labelled.classes) if labelled else goal and goal.fixed_labels
    )
    if fixed is not None:
        model.state_ = model.state_.with_fixed_labels(fixed, has_exact_label(y, len(inputs.rows)))
    result = Result(model, inputs=inputs, y=y, labelled=labelled)
    if judge:
        logger.info("Judging the result")
        with locating_errors(table), warn_on_failed_diagnosis():
            diagnosis = diagnose(model, inputs.X, y, **inputs.job.diagnosis_options)
            if labelled is not None:
                diagnosis.judgement = replace(diagnosis.judgement, result=labelled.sentences[:1])
            result.diagnosis = diagnosis
    return result


def _current_label_run(inputs: Inputs, checks: Checks) -> Labelled | None:
    """Return the last run of `dimly label`, or None if a file, the job or an answer has changed since."""
    runs = checks.history.of(Labelled)
    return runs[-1] if runs and runs[-1].inputs == inputs.digest(checks.history) else None


def has_exact_label(y: Supervision, n_rows: int) -> Array:
    """Return a mask of the first `n_rows` rows that is True where a row has an exact label."""
    rows = [np.asarray(source.rows) for source in y.sources if isinstance(source, Exact)]
    return np.isin(np.arange(n_rows), np.concatenate([[], *rows]))


@contextmanager
def warn_on_failed_diagnosis() -> Iterator[None]:
    """Turn an error in a diagnosis into a warning, so that a fit that took long is not lost."""
    try:
        yield
    except (ValueError, ArithmeticError, LookupError, MemoryError) as error:
        warn(f"The fit is saved, but it could not be judged: {cli_message(error)}")
