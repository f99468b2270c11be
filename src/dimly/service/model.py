"""The model in service: its file, which may be replaced, and the rows that it has lately seen."""

import hashlib
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dimly import archive
from dimly.errors import DimlyError, on_command_line
from dimly.estimators.persistence import load
from dimly.features.vector_cache import vectors_in_memory
from dimly.jobs.applying import check_thresholds, lapse_in_words, predict_table
from dimly.jobs.job import Job
from dimly.monitoring.drift import LEAST_ROWS, Drift, detect_drift
from dimly.monitoring.profile import Seen
from dimly.service.rows import Row, features_of, request_of

# Drift is judged on the last so many rows, and anew once so many more have come.
_WINDOW, _STEP = 1000, 125


class Served:
    """One version of the model. A request keeps the one that it began with."""

    def __init__(self, path: Path, accuracy: float | None) -> None:
        with archive.opening(path), path.open("rb") as file:
            self.version = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        self.model = load(path)
        self.state, self._job = self.model.state_, Job(accuracy=accuracy)
        check_thresholds(self.state, self._job)
        self._recent, self._lock = deque[Seen](), threading.Lock()
        self._n_recent = self._n_unjudged = 0
        self._drift = Drift.unjudged(self.state.reference, 0)
        if self.state.encoder.n_columns:
            blank = {name: 0 if kind == "number" else None for name, kind in features_of(self.state).items()}
            # A model that cannot predict, or lacks its pretrained weights, fails here and not in a request.
            predict_table(self.model, self._job, request_of([blank], self.state, self._job).table).decide()

    def predict(self, rows: list[Row]) -> dict[str, Any]:
        records, drift = [], self._drift
        if rows:
            table, job, ids = request_of(rows, self.state, self._job)
            with vectors_in_memory():
                predicted = predict_table(self.model, job, table)
            seen = predicted.rows.drift_sample
            drift = self._having_seen(seen.take(slice(-_WINDOW, None)) if len(rows) > _WINDOW else seen)
            decided = predicted.decide(0, job.accuracy, drift).records()
            records = [row_ids | record for row_ids, record in zip(ids, decided, strict=True)]
        return {
            "predictions": records,
            "drift": {"shifted": drift.shifted, "message": self._said(drift)},
            "model": self.version,
        }

    def _said(self, drift: Drift) -> str:
        return f"{drift.headline} {lapse_in_words(self.state, drift)}".rstrip()

    def _having_seen(self, seen: Seen) -> Drift:
        with self._lock:
            self._recent.append(seen)
            self._n_recent, self._n_unjudged = self._n_recent + len(seen.rows), self._n_unjudged + len(seen.rows)
            while self._n_recent - len(self._recent[0].rows) >= _WINDOW:
                self._n_recent -= len(self._recent.popleft().rows)
            if self._n_unjudged >= (_STEP if self._drift.n_rows >= LEAST_ROWS > len(seen.rows) else LEAST_ROWS):
                self._judge()
            return self._drift

    def _judge(self) -> None:
        self._drift, self._n_unjudged = (
            detect_drift(self.state.reference, Seen.joined(self._recent).take(slice(-_WINDOW, None))),
            0,
        )

    def drift(self) -> dict[str, Any]:
        with self._lock:
            if self._n_unjudged:
                self._judge()
            return self._drift.summary() | {"message": self._said(self._drift)}

    def about(self) -> dict[str, Any]:
        state = self.state
        return {
            "model": self.version,
            "classes": list(state.classes),
            "features": features_of(state),
            "ids": list(state.id_columns),
            "voters": list(state.voters),
            "accuracy": (self._job.accuracy or state.accuracy) if state.thresholds and not state.has_lapsed else None,
        }


class ModelFile:
    """`served` is the last version that worked. `problem` says why a later one is not."""

    def __init__(self, path: Path, accuracy: float | None, tell: Callable[[str], None]) -> None:
        self.path, self._accuracy, self._tell = path, accuracy, tell
        self._stamp, self.problem = self._stamp_now(), ""
        self.served = Served(path, accuracy)

    def _stamp_now(self) -> Any:
        try:
            return (now := self.path.stat()).st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns
        except OSError:
            return None

    def take_up_a_change(self) -> None:
        if (stamp := self._stamp_now()) == self._stamp:
            return
        self._stamp = stamp
        try:
            new = Served(self.path, self._accuracy)
        except Exception as error:
            reason = (
                on_command_line(error) if isinstance(error, DimlyError) else f"It fails with {type(error).__name__}."
            )
            self.problem = f"The model {self.served.version} stays in service. {reason}"
            self._tell(self.problem)
            return
        self.problem = ""
        if new.version != self.served.version:
            self.served = new
            self._tell(f"Took up the model {new.version}.")
