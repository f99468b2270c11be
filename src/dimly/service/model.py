"""Holds the served model, reloads it when its file changes, and tests recent requests for drift."""

import hashlib
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dimly import archive
from dimly.errors import DimlyError, cli_message
from dimly.estimators.persistence import load
from dimly.features.vector_cache import vectors_in_memory
from dimly.jobs.applying import check_thresholds, describe_lapse, predict_table
from dimly.jobs.job import Job
from dimly.monitoring.drift import MIN_ROWS, Drift, detect_drift
from dimly.monitoring.profile import ScoredRows
from dimly.service.rows import Row, build_request, feature_kinds_of

# Drift is tested on a sliding window of this many rows, and tested again after this many new rows.
_WINDOW, _STEP = 1000, 125


class ServedModel:
    """One loaded version of the model, with the recent rows on which drift is tested.

    A request uses the version that it began with, even if the file is replaced meanwhile. `version` is a hash of the
    file.
    """

    def __init__(self, path: Path, accuracy: float | None) -> None:
        with archive.translate_read_errors(path), path.open("rb") as file:
            self.version = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        self.model = load(path)
        self.state, self._job = self.model.state_, Job(accuracy=accuracy)
        check_thresholds(self.state, self._job)
        self._recent, self._lock = deque[ScoredRows](), threading.Lock()
        self._n_recent = self._n_untested = 0
        self._drift = Drift.untested(self.state.reference, 0)
        if self.state.encoder.n_columns:
            blank = {name: 0 if kind == "number" else None for name, kind in feature_kinds_of(self.state).items()}
            # Predict a blank row, so that a broken model or missing pretrained weights fail now, not in a request.
            predict_table(self.model, self._job, build_request([blank], self.state, self._job).table).decide()

    def predict(self, rows: list[Row]) -> dict[str, Any]:
        """Return the body of a `/predict` response: a prediction per row, the drift status and the model's version."""
        records, drift = [], self._drift
        if rows:
            table, job, ids = build_request(rows, self.state, self._job)
            with vectors_in_memory():
                predicted = predict_table(self.model, job, table)
            sample = predicted.rows.drift_sample
            drift = self._update_drift(sample.take(slice(-_WINDOW, None)) if len(rows) > _WINDOW else sample)
            decided = predicted.decide(0, job.accuracy, drift).records()
            records = [row_ids | record for row_ids, record in zip(ids, decided, strict=True)]
        return {
            "predictions": records,
            "drift": {"shifted": drift.shifted, "message": self._drift_message(drift)},
            "model": self.version,
        }

    def _drift_message(self, drift: Drift) -> str:
        """Return the drift test's headline, followed by any notice that the accuracy guarantee has lapsed."""
        return f"{drift.headline} {describe_lapse(self.state, drift)}".rstrip()

    def _update_drift(self, sample: ScoredRows) -> Drift:
        """Add a request's rows to the sliding window, rerun the drift test if due, and return the latest result."""
        with self._lock:
            self._recent.append(sample)
            self._n_recent, self._n_untested = self._n_recent + len(sample.rows), self._n_untested + len(sample.rows)
            while self._n_recent - len(self._recent[0].rows) >= _WINDOW:
                self._n_recent -= len(self._recent.popleft().rows)
            # Test as soon as there are enough rows, and after every large request. Small requests wait for `_STEP`.
            can_wait = self._drift.n_rows >= MIN_ROWS > len(sample.rows)
            if self._n_untested >= (_STEP if can_wait else MIN_ROWS):
                self._test_drift()
            return self._drift

    def _test_drift(self) -> None:
        """Run the drift test on the window of recent rows. The caller holds the lock."""
        self._drift = detect_drift(
            self.state.reference, ScoredRows.concatenate(self._recent).take(slice(-_WINDOW, None))
        )
        self._n_untested = 0

    def drift(self) -> dict[str, Any]:
        """Return the body of a `/drift` response, after testing any rows that arrived since the last test."""
        with self._lock:
            if self._n_untested:
                self._test_drift()
            return self._drift.summary() | {"message": self._drift_message(self._drift)}

    def metadata(self) -> dict[str, Any]:
        """Return the body of a `/model` response: version, classes, features, ids, voters and guaranteed accuracy."""
        state = self.state
        return {
            "model": self.version,
            "classes": list(state.classes),
            "features": feature_kinds_of(state),
            "ids": list(state.id_columns),
            "voters": list(state.voters),
            "accuracy": (self._job.accuracy or state.accuracy) if state.thresholds and not state.has_lapsed else None,
        }


class ModelFile:
    """A model file that is reloaded when it changes.

    `served` is the last version that loaded successfully. `problem` says why a newer file was not loaded, and is
    otherwise empty. `report` is called with a message whenever the version changes or a reload fails.
    """

    def __init__(self, path: Path, accuracy: float | None, report: Callable[[str], None]) -> None:
        self.path, self._accuracy, self._report = path, accuracy, report
        self._stamp, self.problem = self._read_stamp(), ""
        self.served = ServedModel(path, accuracy)

    def _read_stamp(self) -> Any:
        """Return the file's inode, size and modification times, or None if they cannot be read."""
        try:
            return (stat := self.path.stat()).st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        except OSError:
            return None

    def reload_if_changed(self) -> None:
        """Reload the model if its file has changed. If loading fails, keep the current version and set `problem`."""
        if (stamp := self._read_stamp()) == self._stamp:
            return
        self._stamp = stamp
        try:
            reloaded = ServedModel(self.path, self._accuracy)
        except Exception as error:
            reason = cli_message(error) if isinstance(error, DimlyError) else f"It fails with {type(error).__name__}."
            self.problem = f"The model {self.served.version} stays in service. {reason}"
            self._report(self.problem)
            return
        self.problem = ""
        if reloaded.version != self.served.version:
            self.served = reloaded
            self._report(f"Loaded the model {reloaded.version}.")
