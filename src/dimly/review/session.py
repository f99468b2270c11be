"""`ReviewSession`: all that the page may see and do, as plain values."""

import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np

from dimly.arrays import Array
from dimly.checking.checks import Checks
from dimly.checking.drawing import design_for, drawn_share, is_turn_to_draw
from dimly.checking.events import PAGE, PICKED, Answer, Keyword, Round
from dimly.errors import DimlyError, on_command_line, shown, suggestion
from dimly.features.image_models import Picture
from dimly.files.writing import set_aside, write_durably
from dimly.jobs.inputs import Inputs, finished_fit
from dimly.jobs.job_file import as_toml, is_as_written
from dimly.jobs.sheet import own_cells, what_was_said
from dimly.kinds.keywords import PhraseFinder
from dimly.review.classes import Change, Naming, changed
from dimly.review.keywords import is_a_rule, record_of, suggested
from dimly.review.refitter import Refitter
from dimly.supervision.core import Supervision

_EXAMPLES, _THUMBNAIL, _SUGGESTING = 5, 900, 2000
# Rows are drawn so many at a time.
_ROUND = 10
# Seconds for which a row is kept for the tab that shows it.
_HOLD = 300
# Seconds for which the server stays after a finish, for the page to fetch the result.
_FAREWELL = 5


class Clash(DimlyError):
    """The row's answer is no longer the one that the page showed."""


class ReviewSession:
    def __init__(self, folder: Path) -> None:
        self._lock = threading.RLock()
        self._shown: dict[str, tuple[int, float]] = {}
        self._finishing = threading.Event()
        self._delivered = threading.Event()
        self.outcome = cast(dict[str, Any], {})
        inputs, model = finished_fit(folder)
        if inputs.dataset.people is not None:
            raise DimlyError(f"The rows of {folder} stand for many people each, so they have no label to check.")
        self._start(inputs, model)
        texts = [name for name, kind in inputs.kinds.items() if kind == "text"]
        self.texts = inputs.X[texts][: len(inputs.rows)] if texts else None
        self._finder = None if self.texts is None else PhraseFinder(self.texts)
        self.refitter.has_rows.wait()

    def _start(self, inputs: Inputs, model: Any) -> None:
        self.inputs, self.job, self.folder = inputs, inputs.job, inputs.folder
        with self.folder.changing() as checks:
            inputs.bring(checks)
        self.evidence = inputs.own_evidence(checks.history)
        self.choices = self.job.target.choices(inputs.classes(checks.history))
        self.refitter = Refitter(model, inputs.X, self.job.aims, self._n_lessons, self._supervision)

    def change_classes(self, change: Change) -> dict[str, Any]:
        """Returns what `restore` takes to undo it."""
        with self._lock:
            before, phrases = Naming.of(self.job), [one for one in change.phrases if self.preview("", one)["rows"]]
            self._rename(changed(self.job, self.choices, change), gone=change.old if change.old != change.new else None)
            kept = [(" ".join(str(change.new).split()), phrase) for phrase in phrases]
            for pair in kept:
                self.keep(*pair)
        return {"naming": before.model_dump(), "kept": kept}

    def restore(self, naming: Naming, kept: list[tuple[str, str]]) -> None:
        with self._lock:
            for pair in kept:
                self.keep(*pair, is_kept=False)
            self._rename(naming)

    def _rename(self, naming: Naming, gone: str | None = None) -> None:
        """The job file changes only once the new job is known to work."""
        if self._finishing.is_set():
            raise DimlyError("The review is finishing. Start it again to go on.")
        path, job = self.folder.path / "job.toml", naming.applied_to(self.job)
        inputs = Inputs(job, self.folder.path)
        if gone in inputs.classes(inputs.checks.history):
            raise DimlyError(f"{path} names {shown(gone)} itself. Change it there, and fit again.")
        if not is_as_written(path):
            set_aside(path)
        write_durably(path, as_toml(job, self.folder.path).encode())
        self.refitter.close()
        self._start(inputs, job.classifier())

    def _n_lessons(self) -> int:
        with self._lock:
            return self.folder.record.read().n_lessons

    def _supervision(self) -> Supervision:
        with self._lock:
            return self.inputs.supervision(self.folder.read())

    def _labels(self, checks: Checks) -> dict[int, str]:
        """By row, as the page shows them."""
        labels = checks.labels
        return dict(zip(labels, self.inputs.renamed(labels.values()), strict=True))

    def status(self) -> dict[str, Any]:
        with self._lock:
            history = self.folder.record.read()
            n_answered, kept = sum(map(bool, history.labels.values())), history.keywords
        latest = self.refitter.latest
        if "lines" in self.outcome:
            self._delivered.set()
        return {
            "answered": n_answered,
            "kept": kept,
            "naming": [self.choices, self.job.other],
            "figures": latest.figures,
            "refitting": self.refitter.is_behind,
            "finishing": self._finishing.is_set(),
            "error": latest.error,
        } | self.outcome

    def next_question(self, tab: str = "") -> dict[str, Any] | None:
        """A row that another tab shows is left to that one, for a while."""
        with self._lock:
            now, checks = time.monotonic(), self.folder.read()
            held = {row for other, (row, since) in self._shown.items() if other != tab and now - since < _HOLD}
            sample, draws = self.inputs.sample(checks, self.evidence), self._draws(checks)
            taken = {*sample.rows.tolist(), *draws, *held}
            row = next((row for row in self.refitter.latest.hints if row not in taken), None)
            is_drawn = row is None or is_turn_to_draw(len(checks.labels), drawn_share(sample))
            if is_drawn and not draws.keys() - held:
                with self.folder.changing() as checks:
                    design = design_for(self.inputs.sample(checks, self.evidence), _ROUND, self.refitter.latest.stakes)
                    draws |= checks.draw(design, _ROUND, PAGE, self.job.seed)
            row = min(draws, key=held.__contains__, default=None) if is_drawn else row
            if row is None:
                return None
            self._shown[tab] = row, now
            return self.question(row, is_drawn)

    def _draws(self, checks: Checks) -> dict[int, Round]:
        """The drawn rows that wait: those that were passed over, and the rest of the page's own last round."""
        labels, last = (
            checks.labels,
            next((one for one in reversed(checks.history.rounds.values()) if one.asker == PAGE), None),
        )
        if last is None or last.frame != checks.rows.frame.id:
            return checks.passed_over
        return checks.passed_over | {row: last for key in last.keys if (row := checks.row_of[key]) not in labels}

    def question(self, row: int, is_random: bool) -> dict[str, Any]:
        """A random row has no votes and no suggestion, which could sway the measurement."""
        rows, kinds = np.array([row]), self.inputs.kinds
        own = own_cells(self.inputs, rows)
        fields = [{"name": name, "value": cells[0], "kind": kinds.get(name, "other")} for name, cells in own.items()]
        question = {"row": row, "id": " / ".join(self.inputs.rows.cells(row)), "fields": fields, "random": is_random}
        if is_random:
            return question
        likeliest, why = self.refitter.latest.hints.get(row, ("", ""))
        said = [[name, cells[0]] for name, cells in what_was_said(self.evidence, rows).items() if cells[0]]
        return question | {"suggestion": likeliest, "why": why, "said": said}

    def answer(self, row: int, label: str | None, before: str | None, is_random: bool) -> None:
        """`label` is empty for a skip, and None to take an answer back. `before` is what the page took it to be."""
        target = self.job.target
        for part in target.parts(label or ""):
            if part not in self.choices:
                raise DimlyError(f"{shown(part)} is not a class. {suggestion(part, self.choices)}")
        label, before = (one and target.spelt(one) for one in (label, before))
        with self._lock, self.folder.changing() as checks:
            if self._finishing.is_set():
                raise DimlyError("The review is finishing. Start it again to go on.")
            if (now := self._labels(checks).get(row)) and now not in (before, label):
                raise Clash(f"Another tab has answered {shown(now)} for that row. It is kept: change it under Answers.")
            history, (key,) = checks.history, checks.keys(np.array([row]))
            own = (one for one in reversed(history.rounds.values()) if one.asker == PAGE and key in one.keys)
            asked_in = (checks.passed_over.get(row) or next(own, None)) if is_random else None
            # It is newer than what it corrects, whatever the clocks say.
            when = max(time.time(), history.latest[key].time + 1e-6 if key in history.latest else 0)
            reviewer = os.environ.get("USER") or os.environ.get("USERNAME", "")
            history.add(Answer(key, label, when, reviewer, PAGE, asked_in.id if asked_in else None))

    def answers(self) -> list[dict[str, Any]]:
        """Newest first."""
        with self._lock:
            labels = self._labels(checks := self.folder.read())
            rows = np.array(list(labels)[::-1], dtype=int)
            are_random = [checks.history.why(key) != PICKED for key in checks.keys(rows)]
        return [
            {
                "row": row,
                "id": " / ".join(checks.rows.cells(row)),
                "text": text,
                "answer": labels[row],
                "random": is_random,
            }
            for row, text, is_random in zip(rows.tolist(), self._summaries(rows), are_random, strict=True)
        ]

    def _summaries(self, rows: Array) -> list[str]:
        own = own_cells(self.inputs, rows)
        names = list(self.texts) if self.texts is not None else list(own)
        return [" · ".join(own[name][i] for name in names if name in own) for i in range(len(rows))]

    def _known(self) -> Array:
        """Each row's exact label, or an empty text."""
        known = np.array([*self.evidence.classes, ""], dtype=object)[self.evidence.exact_labels()]
        with self._lock:
            labels = self._labels(self.folder.read())
        for row, answer in labels.items():
            known[row] = answer or known[row]
        return np.asarray(known)

    def suggestions(self) -> list[tuple[str, str, int, int]]:
        known = self._known()
        rows = np.flatnonzero(np.isin(known, self.choices))[-_SUGGESTING:] if self._finder else np.zeros(0, dtype=int)
        return suggested(self._summaries(rows), known[rows].astype(str), self.evidence) if len(rows) else []

    def preview(self, label: str, phrase: str) -> dict[str, Any]:
        """What a keyword would cover, and how it fares on the exact labels."""
        if self._finder is None:
            raise DimlyError("These rows have no free text for a keyword to match.")
        rows = self._finder.rows_with(phrase)
        known = self._known()
        right = np.array([label in self.job.target.parts(answer) for answer in known[rows]], dtype=bool)
        shown_rows = rows[np.argsort(right | (known[rows] == ""), kind="stable")[:_EXAMPLES]]
        return {
            "rows": len(rows),
            "is_a_rule": is_a_rule(self.evidence, label, phrase),
            "share": len(rows) / len(known),
            "new": int(np.sum(~self.evidence.covered()[rows])),
            "examples": [list(pair) for pair in zip(self._summaries(shown_rows), known[shown_rows], strict=True)],
        } | record_of(right[known[rows] != ""])

    def keep(self, label: str, phrase: str, is_kept: bool = True) -> None:
        if is_kept and is_a_rule(self.evidence, label, phrase):
            raise DimlyError(f"{shown(phrase)} is already a rule for {shown(label)}.")
        if is_kept and (label not in self.choices or not self.preview(label, phrase)["rows"]):
            raise DimlyError(f"Choose a class, and a phrase that some text holds. None holds {shown(phrase)}.")
        with self._lock:
            with self.folder.changing() as checks:
                checks.history.add(Keyword(label, phrase.strip(), is_kept, time.time()))
            self.evidence = self.inputs.own_evidence(checks.history)

    def image(self, row: int, column: str) -> bytes:
        """Drawn anew, so that nothing but an image is ever served."""
        if self.inputs.kinds.get(column) != "image":
            raise DimlyError(f"{shown(column)} is no column of images.")
        return Picture(self.inputs.X[column].iloc[row], column, row).thumbnail(_THUMBNAIL)

    def finish(self) -> None:
        with self._lock:
            self.outcome = {}
            self._finishing.set()

    def wait_and_finish(self, full_fit: Callable[[], object]) -> None:
        """Returns once the user has finished, and the fit is written."""
        while "lines" not in self.outcome:
            if not self._finishing.wait(0.2):
                continue
            try:
                full_fit()
            except DimlyError as error:
                self.outcome = {"error": on_command_line(error)}
                self._finishing.clear()
            else:
                summary = json.loads((self.folder.path / "summary.json").read_bytes())
                self.outcome = _in_words(summary) | {"folder": str(self.folder.path)}
        self._delivered.wait(_FAREWELL)
        time.sleep(0.2)

    def close(self) -> None:
        self.refitter.close()


def _in_words(summary: dict[str, Any]) -> dict[str, Any]:
    """The verdict and the warnings, as the report has them."""
    known, headline = summary.get("accuracy_in_words", []), [summary["headline"]] if "headline" in summary else []
    lines = [*known, *headline] if summary.get("status") == "good" else [*headline, *known]
    lines += [f"Warning: {one}" for one in summary["warnings"]] + summary.get("advice", [])
    return {"lines": lines, "colour": summary.get("colour", "grey")}
