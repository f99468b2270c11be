"""Refits the model for the review page, and works out the rows to ask next and the figures to show."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.checking.drawing import drawn_share
from dimly.diagnosis.accuracy.snapshot import AccuracySnapshot
from dimly.diagnosis.active_learning import pick_rows, reasons_for_picking
from dimly.diagnosis.diagnosis import Diagnosis, sampling_priorities_of
from dimly.diagnosis.verdict.sentences import format_accuracy
from dimly.errors import DimlyError, format_count
from dimly.estimation import Sample, SamplingPriorities, wilson_interval
from dimly.estimators.base import training_table
from dimly.fitting.state import State
from dimly.jobs.inputs import Inputs
from dimly.jobs.result import Result
from dimly.report import tables
from dimly.review.owner import ReviewedProject
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import resolve_evidence

# The number of rows that a refit picks to ask, and the number of further answers that the forecast is for.
_N_PICKED, _OUTLOOK_ANSWERS = 300, 100


class Assessment(NamedTuple):
    """The result of a refit, as the review page uses it. A part that is not known yet is None.

    Attributes
    ----------
    hints : The rows picked by active learning, in order, each with its suggested label and the reason for picking it.
    labels : Every row's label.
    sampling_priorities : What decides the rows' weights in random draws.
    figures : The accuracy, verdict and tables that the page shows.
    rules : Each rule's figures, by its source and name.
    snapshot : The measured state of the labels, from which a goal's progress is computed.
    error : A message for the page if the refit failed.
    about : The digest of the rows and classes that the assessment was made for.
    """

    hints: dict[int, tuple[str, str]]
    labels: Array | None = None
    sampling_priorities: SamplingPriorities | None = None
    figures: dict[str, Any] | None = None
    rules: dict[tuple[str | None, Any], dict[str, str]] | None = None
    snapshot: AccuracySnapshot | None = None
    error: str = ""
    about: str | None = None


def assess(project: ReviewedProject, is_first: bool) -> Iterator[Assessment]:
    """Refit with a warm start, and yield the assessment.

    With `is_first`, first yield a quick assessment from the saved model, so that the page has rows to ask at once.
    """
    if is_first:
        with suppress(DimlyError):
            model, inputs = project.model, project.inputs()
            yield _rows_to_ask(inputs, model.state_, model.predict_posterior(inputs.X, inputs.y), inputs.y)
    yield _full_assessment(project.run(warm_start=True))


def _rows_to_ask(inputs: Inputs, state: State, posterior: Array, y: Supervision) -> Assessment:
    """Return an assessment without figures: the rows picked by active learning, and every row's label."""
    evidence, encoded = resolve_evidence(y, len(y), other=inputs.job.other), state.encoded
    if encoded is None:
        encoded = state.encoder.transform_for_training(
            state.encoder.align_columns(training_table(inputs.X, len(posterior)))
        )
    rows, labels = pick_rows(state, posterior, evidence, encoded, _N_PICKED), state.target.labels(posterior).astype(str)
    hints = zip(labels[rows].tolist(), reasons_for_picking(state, posterior, evidence, rows), strict=True)
    hints_by_row = dict(zip(rows.tolist(), hints, strict=True))
    return Assessment(
        hints_by_row, labels.astype(object), sampling_priorities_of(state, posterior), about=inputs.digest_of_rows
    )


def _full_assessment(result: Result) -> Assessment:
    """Return the full assessment of a refit, with the figures of its diagnosis."""
    inputs, y, diagnosis, state = result.inputs, result.y, result.diagnosis, result.model.state_
    assert inputs is not None and y is not None
    assessment = _rows_to_ask(inputs, state, state.posterior, y)
    if diagnosis is None:
        return assessment._replace(
            error="The last refit has no diagnosis, so the figures are not updated. Answers are still saved."
        )
    measured, wrong = diagnosis.accuracy.loc["labels"], 1 - state.target.confidence(state.posterior)
    sample = y.sample or resolve_evidence(y, len(y), other=inputs.job.other).sample
    figures = {
        "accuracy": dict(measured[["accuracy", "lower", "upper"]], words=format_accuracy(measured))
        if measured["n"]
        else None,
        "verdict": {key: getattr(diagnosis.judgement, key) for key in ("colour", "tag", "lead", "advice", "rest")},
        "outlook": _describe_outlook(measured, wrong, sample, list(assessment.hints)),
        "voters": _table_lines(tables.voter_lines(tables.without_rules(diagnosis.voters, diagnosis.rules))),
        "themes": json.loads(diagnosis.themes.to_json(orient="records")) if inputs.job.other is not None else [],
        "spare": tables.removable_voters(diagnosis.voters),
    }
    lines = tables.rule_lines(rules := diagnosis.rules).drop(columns="Rule").sort_index().fillna("").astype(str)
    return assessment._replace(
        sampling_priorities=sampling_priorities_of(state, state.posterior, diagnosis),
        figures=figures,
        rules=dict(zip(zip(rules["source"], rules["rule"], strict=True), lines.to_dict("records"), strict=True)),
        snapshot=diagnosis.snapshot if isinstance(diagnosis, Diagnosis) else None,
    )


def _table_lines(frame: Any) -> list[list[str]]:
    """Convert a data frame to lists of strings, header first and without empty columns. No rows give an empty list."""
    frame = frame.astype(object).where(frame.notna(), "").astype(str)
    frame = frame.loc[:, (frame != "").any()]
    return [list(frame.columns), *frame.to_numpy().tolist()] if len(frame) else []


def _describe_outlook(measured: Any, wrong: Array, sample: Sample, picked: list[int]) -> str:
    """Return a sentence that forecasts the labels corrected by another round of answers, and the interval's width.

    `wrong` has each row's probability of a wrong label. The sentence is empty if every row has been asked.
    """
    n, unchecked = int(measured["n"]), np.delete(wrong[: sample.n_rows], sample.rows)
    count = min(_OUTLOOK_ANSWERS, len(unchecked))
    n_random = round(count * drawn_share(sample))
    n_corrected = wrong[picked[: count - n_random]].sum() + n_random * unchecked.sum() / max(len(unchecked), 1)
    # A few checks say little about the accuracy, so it is shrunk toward one half (Agresti-Coull).
    accuracy = (np.nan_to_num(measured["accuracy"]) * n + 2) / (n + 4)
    _, lower, upper, _ = wilson_interval(accuracy, max(n + n_random, 1))
    return (
        f"Another {format_count(count, 'answer')} should correct about {format_count(n_corrected, 'label')}, not "
        f"counting what the model learns from them, and measure the accuracy to within {50 * (upper - lower):.0f} "
        "points."
        if count
        else ""
    )
