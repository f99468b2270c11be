"""What a refit tells the page. It is worked out in a process of its own, so that the page never waits."""

import json
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from dimly.arrays import Array
from dimly.checking.drawing import drawn_share
from dimly.diagnosis.asking import picks, reasons, stakes_of
from dimly.diagnosis.diagnose import diagnose
from dimly.errors import DimlyError, on_command_line
from dimly.estimation import Sample, Stakes, binomial
from dimly.estimators.base import training_table
from dimly.parallel import single_threaded
from dimly.report import tables
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence, resolve
from dimly.supervision.roles import Exact

_QUEUE, _ROUND = 300, 100
_FIRST_SEARCH = 20


class Assessment(NamedTuple):
    """The rows to ask about, with a suggestion and a reason for each. `figures` follow once they are known."""

    hints: dict[int, tuple[str, str]]
    figures: dict[str, Any] | None = None
    error: str = ""
    stakes: Stakes | None = None


def is_time_to_search(n_exact: int, searched_with: int) -> bool:
    """The models are compared afresh once there are some exact labels, and then whenever those have doubled."""
    return n_exact >= max(2 * searched_with, _FIRST_SEARCH)


def work(pipe: Any, model: Any, X: Any, aims: dict[str, Any]) -> None:
    """For each y from the pipe, send its assessments, and then None."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(10)
    rounds = _Rounds(model, X, aims)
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


class _Rounds:
    def __init__(self, model: Any, X: Any, aims: dict[str, Any]) -> None:
        self.model = model.set_params(warm_start=True)
        self.X, self.aims = X, aims
        self.searched_with = 0
        self.is_first = True

    def after(self, y: Supervision) -> Iterator[Assessment]:
        evidence, was_first, self.is_first = (
            resolve(y, len(y), other=getattr(self.model, "other", None)),
            self.is_first,
            False,
        )
        n_exact = int(np.sum(evidence.exact_labels() >= 0))
        if was_first:
            self.searched_with = n_exact - sum(len(one) for one in evidence.of(Exact) if one.is_final)
            with suppress(DimlyError):
                yield self._hints(self.model.predict_posterior(self.X, y), evidence)
                if self.searched_with == n_exact:
                    yield self._with_figures(self.model.predict_posterior(self.X, y), evidence, y)
                    return
        if not was_first and is_time_to_search(n_exact, self.searched_with):
            self.model, self.searched_with = clone(self.model), n_exact
        yield self._with_figures(self.model.fit(self.X, y).posterior_, evidence, y)

    def _hints(self, posterior: Array, evidence: Evidence) -> Assessment:
        state = self.model.state_
        encoded = state.encoded
        encoded = state.encoder.for_training(training_table(self.X, len(posterior))) if encoded is None else encoded
        rows = picks(state, posterior, evidence, encoded, _QUEUE)
        likeliest = map(str, state.target.labels(posterior[rows]))
        hints = zip(likeliest, reasons(state, posterior, evidence, rows), strict=True)
        return Assessment(dict(zip(rows.tolist(), hints, strict=True)), stakes=stakes_of(state, posterior))

    def _with_figures(self, posterior: Array, evidence: Evidence, y: Supervision) -> Assessment:
        assessment = self._hints(posterior, evidence)
        diagnosis = diagnose(self.model, self.X, y, **self.aims)
        measured = diagnosis.accuracy.dropna(subset="accuracy")
        wrong = 1 - self.model.state_.target.confidence(posterior)
        figures = {
            "accuracy": json.loads(measured.to_json(orient="index")),
            "outlook": _outlook(
                diagnosis.accuracy.loc["labels"], wrong, y.sample or evidence.sample, list(assessment.hints)
            ),
            "sentences": [one for one in diagnosis.judgement.accuracy if not one.startswith(("Labels", "Predictions"))],
            "rules": _lines(tables.rule_lines(diagnosis.rules)),
            "voters": _lines(tables.voter_lines(tables.voters_of(diagnosis))),
            "themes": json.loads(diagnosis.themes.to_json(orient="records")) if evidence.other is not None else [],
            "spare": tables.spare_voters(diagnosis.annotators),
        }
        return assessment._replace(figures=figures, stakes=stakes_of(self.model.state_, posterior, diagnosis))


def _lines(frame: Any) -> list[list[str]]:
    frame = frame.astype(object).where(frame.notna(), "").astype(str)
    frame = frame.loc[:, (frame != "").any()]
    return [list(frame.columns), *frame.to_numpy().tolist()] if len(frame) else []


def _outlook(measured: Any, wrong: Array, sample: Sample, picked: list[int]) -> dict[str, float]:
    """What another round should bring: the wrong labels that it meets, and a narrower interval."""
    n, unchecked = int(measured["n"]), np.delete(wrong[: sample.n_rows], sample.rows)
    count = min(_ROUND, len(unchecked))
    n_random = round(count * drawn_share(sample))
    corrected = wrong[picked[: count - n_random]].sum() + n_random * unchecked.sum() / max(len(unchecked), 1)
    # A few labels say little of the accuracy itself, so it is drawn toward a half.
    accuracy = (np.nan_to_num(measured["accuracy"]) * n + 2) / (n + 4)
    _, lower, upper, _ = binomial(accuracy, max(n + n_random, 1))
    return {
        "answers": count,
        "corrected": round(float(corrected)),
        "gain": float(corrected / len(wrong)),
        "margin": float(upper - lower) / 2,
    }
