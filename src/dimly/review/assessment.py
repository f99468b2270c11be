"""What a refit tells the page: the rows to ask about, and the figures."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.checking.drawing import drawn_share
from dimly.diagnosis.accuracy.standing import Standing
from dimly.diagnosis.active_learning import pick_rows, reasons_for_picking
from dimly.diagnosis.diagnosis import Diagnosis, stakes_of
from dimly.diagnosis.verdict.sentences import figure
from dimly.errors import DimlyError, counted
from dimly.estimation import Sample, Stakes, binomial
from dimly.estimators.base import training_table
from dimly.fitting.state import State
from dimly.jobs.inputs import Inputs
from dimly.jobs.result import Result
from dimly.report import tables
from dimly.review.owner import Owner
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import resolve

_QUEUE, _ROUND = 300, 100


class Assessment(NamedTuple):
    """The rows to ask about, with a suggestion and a reason for each; and every row's label.

    The rest follows once it is known: `figures` for the page, and each rule's by its source and name.
    `about` is the digest of the rows and classes that it was made for.
    """

    hints: dict[int, tuple[str, str]]
    labels: Array | None = None
    stakes: Stakes | None = None
    figures: dict[str, Any] | None = None
    rules: dict[tuple[str | None, Any], dict[str, str]] | None = None
    standing: Standing | None = None
    error: str = ""
    about: str | None = None


def assess(project: Owner, is_first: bool) -> Iterator[Assessment]:
    """Refit, and yield the assessment. The first time, the saved model's rows to ask about come before it."""
    if is_first:
        with suppress(DimlyError):
            model, inputs = project.model, project.inputs()
            yield _rows_to_ask(inputs, model.state_, model.predict_posterior(inputs.X, inputs.y), inputs.y)
    yield _with_figures(project.run(warm_start=True))


def _rows_to_ask(inputs: Inputs, state: State, posterior: Array, y: Supervision) -> Assessment:
    evidence, encoded = resolve(y, len(y), other=inputs.job.other), state.encoded
    if encoded is None:
        encoded = state.encoder.for_training(state.encoder.in_training_order(training_table(inputs.X, len(posterior))))
    rows, labels = pick_rows(state, posterior, evidence, encoded, _QUEUE), state.target.labels(posterior).astype(str)
    hints = zip(labels[rows].tolist(), reasons_for_picking(state, posterior, evidence, rows), strict=True)
    hints_by_row = dict(zip(rows.tolist(), hints, strict=True))
    return Assessment(hints_by_row, labels.astype(object), stakes_of(state, posterior), about=inputs.digest_of_rows)


def _with_figures(result: Result) -> Assessment:
    inputs, y, diagnosis, state = result.inputs, result.y, result.diagnosis, result.model.state_
    assert inputs is not None and y is not None
    assessment = _rows_to_ask(inputs, state, state.posterior, y)
    if diagnosis is None:
        return assessment._replace(error="The last refit could not be judged. Answers are still saved.")
    measured, wrong = diagnosis.accuracy.loc["labels"], 1 - state.target.confidence(state.posterior)
    sample = y.sample or resolve(y, len(y), other=inputs.job.other).sample
    figures = {
        "accuracy": dict(measured[["accuracy", "lower", "upper"]], words=figure(measured)) if measured["n"] else None,
        "verdict": {key: getattr(diagnosis.judgement, key) for key in ("colour", "tag", "lead", "advice", "rest")},
        "outlook": _outlook(measured, wrong, sample, list(assessment.hints)),
        "voters": _lines(tables.voter_lines(tables.without_rules(diagnosis.voters, diagnosis.rules))),
        "themes": json.loads(diagnosis.themes.to_json(orient="records")) if inputs.job.other is not None else [],
        "spare": tables.removable_voters(diagnosis.voters),
    }
    lines = tables.rule_lines(rules := diagnosis.rules).drop(columns="Rule").sort_index().fillna("").astype(str)
    return assessment._replace(
        stakes=stakes_of(state, state.posterior, diagnosis),
        figures=figures,
        rules=dict(zip(zip(rules["source"], rules["rule"], strict=True), lines.to_dict("records"), strict=True)),
        standing=diagnosis.standing if isinstance(diagnosis, Diagnosis) else None,
    )


def _lines(frame: Any) -> list[list[str]]:
    frame = frame.astype(object).where(frame.notna(), "").astype(str)
    frame = frame.loc[:, (frame != "").any()]
    return [list(frame.columns), *frame.to_numpy().tolist()] if len(frame) else []


def _outlook(measured: Any, wrong: Array, sample: Sample, picked: list[int]) -> str:
    """Say what another round should bring: the wrong labels that it meets, and a narrower interval."""
    n, unchecked = int(measured["n"]), np.delete(wrong[: sample.n_rows], sample.rows)
    count = min(_ROUND, len(unchecked))
    n_random = round(count * drawn_share(sample))
    corrected = wrong[picked[: count - n_random]].sum() + n_random * unchecked.sum() / max(len(unchecked), 1)
    # A few labels say little of the accuracy itself, so it is drawn toward a half.
    accuracy = (np.nan_to_num(measured["accuracy"]) * n + 2) / (n + 4)
    _, lower, upper, _ = binomial(accuracy, max(n + n_random, 1))
    return (
        f"Another {counted(count, 'answer')} should correct about {counted(corrected, 'label')}, besides what the "
        f"model learns, and give the accuracy to within {50 * (upper - lower):.0f} points."
        if count
        else ""
    )
