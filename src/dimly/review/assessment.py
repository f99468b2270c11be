"""What a refit tells the page. It is worked out in a process of its own, so that the page never waits."""

import json
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from dimly.arrays import Array
from dimly.checking.drawing import drawn_share
from dimly.diagnosis.asking import picks, reasons, stakes_of
from dimly.diagnosis.diagnose import diagnose
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.sentences import figure
from dimly.diagnosis.standing import Standing
from dimly.errors import DimlyError, counted, on_command_line
from dimly.estimation import Sample, Stakes, binomial
from dimly.estimators.base import training_table
from dimly.fitting.state import Settled
from dimly.parallel import single_threaded
from dimly.report import tables
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence, resolve
from dimly.supervision.roles import Exact

_QUEUE, _ROUND = 300, 100
_FIRST_SEARCH = 20


class Task(NamedTuple):
    y: Supervision
    aims: dict[str, Any]
    settled: Settled | None


class Assessment(NamedTuple):
    """The rows to ask about, with a suggestion and a reason for each; and every row's label.

    The rest follows once it is known: `figures` for the page, and each rule's by its source and name.
    """

    hints: dict[int, tuple[str, str]]
    labels: Array | None = None
    stakes: Stakes | None = None
    figures: dict[str, Any] | None = None
    rules: dict[tuple[str | None, Any], dict[str, str]] | None = None
    standing: Standing | None = None
    error: str = ""


def is_time_to_search(n_exact: int, searched_with: int) -> bool:
    """The models are compared afresh once there are some exact labels, and then whenever those have doubled."""
    return n_exact >= max(2 * searched_with, _FIRST_SEARCH)


def work(pipe: Any, model: Any, X: Any) -> None:
    """For each task from the pipe, send its assessments, and then None."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(10)
    rounds = Refits(model, X)
    with single_threaded(), suppress(EOFError, BrokenPipeError):
        while True:
            try:
                for assessment in rounds.after(pipe.recv()):
                    pipe.send(assessment)
            except DimlyError as error:
                pipe.send(Assessment({}, error=on_command_line(error)))
            pipe.send(None)


def _end_with_the_server() -> None:
    if (server := multiprocessing.parent_process()) is not None:
        server.join()
        os._exit(0)


class Refits:
    def __init__(self, model: Any, X: Any) -> None:
        self.model, self.X = model.set_params(warm_start=True), X
        self.searched_with, self.is_first = 0, True

    def after(self, task: Task) -> Iterator[Assessment]:
        evidence = resolve(y := task.y, len(y), other=getattr(self.model, "other", None))
        was_first, self.is_first = self.is_first, False
        n_exact = int(np.sum(evidence.exact_labels() >= 0))
        if was_first:
            self.searched_with = n_exact - sum(len(one) for one in evidence.of(Exact) if one.is_final)
            with suppress(DimlyError):
                yield self._hints(posterior := self.model.predict_posterior(self.X, y), evidence)
                if self.searched_with == n_exact and task.settled is None:
                    yield self._with_figures(self.model, posterior, evidence, task)
                    return
        if not was_first and is_time_to_search(n_exact, self.searched_with):
            self.model, self.searched_with = clone(self.model), n_exact
        model = copy(self.model.fit(self.X, y))
        if task.settled is not None:
            model.state_ = model.state_.held_to(task.settled, evidence.exact_labels() >= 0)
        yield self._with_figures(model, model.posterior_, evidence, task)

    def _hints(self, posterior: Array, evidence: Evidence) -> Assessment:
        state = self.model.state_
        encoded = state.encoded
        encoded = state.encoder.for_training(training_table(self.X, len(posterior))) if encoded is None else encoded
        rows, labels = picks(state, posterior, evidence, encoded, _QUEUE), state.target.labels(posterior).astype(str)
        hints = zip(labels[rows].tolist(), reasons(state, posterior, evidence, rows), strict=True)
        hints_by_row = dict(zip(rows.tolist(), hints, strict=True))
        return Assessment(hints_by_row, labels.astype(object), stakes_of(state, posterior))

    def _with_figures(self, model: Any, posterior: Array, evidence: Evidence, task: Task) -> Assessment:
        assessment, diagnosis = self._hints(posterior, evidence), diagnose(model, self.X, task.y, **task.aims)
        measured, wrong = diagnosis.accuracy.loc["labels"], 1 - model.state_.target.confidence(posterior)
        figures = {
            "accuracy": dict(measured[["accuracy", "lower", "upper"]], words=figure(measured))
            if measured["n"]
            else None,
            "verdict": {key: getattr(diagnosis.judgement, key) for key in ("colour", "tag", "lead", "advice", "rest")},
            "outlook": _outlook(measured, wrong, task.y.sample or evidence.sample, list(assessment.hints)),
            "voters": _lines(tables.voter_lines(tables.voters_of(diagnosis))),
            "themes": json.loads(diagnosis.themes.to_json(orient="records")) if evidence.other is not None else [],
            "spare": tables.spare_voters(diagnosis.annotators),
        }
        lines = tables.rule_lines(rules := diagnosis.rules).drop(columns="Rule").sort_index().fillna("").astype(str)
        return assessment._replace(
            stakes=stakes_of(model.state_, posterior, diagnosis),
            figures=figures,
            rules=dict(zip(zip(rules["source"], rules["rule"], strict=True), lines.to_dict("records"), strict=True)),
            standing=diagnosis.standing if isinstance(diagnosis, Diagnosis) else None,
        )


def _lines(frame: Any) -> list[list[str]]:
    frame = frame.astype(object).where(frame.notna(), "").astype(str)
    frame = frame.loc[:, (frame != "").any()]
    return [list(frame.columns), *frame.to_numpy().tolist()] if len(frame) else []


def _outlook(measured: Any, wrong: Array, sample: Sample, picked: list[int]) -> str:
    """What another round should bring: the wrong labels that it meets, and a narrower interval."""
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
