"""`Desk`: all that the page may see and do, as plain values."""

import json
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np

from dimly.arrays import Array
from dimly.diagnosis.asking import questions, random_share
from dimly.errors import DimlyError, on_command_line, shown, suggestion
from dimly.estimators.persistence import load
from dimly.features.image_models import Picture
from dimly.files.readers import read_table
from dimly.files.writing import write_durably
from dimly.jobs.answers import Answer
from dimly.jobs.assembly import supervision_of
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import KEPT_KEYWORDS, read_job
from dimly.jobs.sheet import own_cells, rows_done, what_was_said
from dimly.kinds.keywords import PhraseFinder
from dimly.review.refitter import Refitter
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence, resolve

_EXAMPLES, _THUMBNAIL = 5, 900
# Seconds for which the server stays after a finish, for the page to fetch the result.
_FAREWELL = 5


class Clash(DimlyError):
    """The row's answer is no longer the one that the page showed."""


class Desk:
    def __init__(self, folder: Path) -> None:
        if not (folder / "job.toml").is_file() or not (folder / "predictions.csv").is_file():
            raise DimlyError(f"{folder} holds no finished fit of a table. Run dimly fit with --out {folder} first.")
        self.folder, self.job = folder, read_job(folder / "job.toml")
        self.job.add_kept_keywords(folder)
        self.inputs = Inputs(self.job, folder)
        if self.inputs.dataset.people is not None:
            raise DimlyError(f"The rows of {folder} stand for many people each, so they have no label to check.")
        self.book, self.ids = self.inputs.book, self.inputs.ids
        self._lock = threading.RLock()
        self._finishing = threading.Event()
        self._delivered = threading.Event()
        self.evidence = self._own_evidence()
        self.outcome = cast(dict[str, Any], {})
        self._n_kept = 0
        self.choices = self.inputs.choices_with(self.book.read())
        model: Any = self.job.classifier()
        model.state_ = load(folder / "model.dimly").state_
        self.refitter = Refitter(model, self.inputs.X, lambda: (self.book.stamp, self._n_kept), self._supervision)
        texts = [name for name, kind in self.inputs.kinds.items() if kind == "text"]
        self.texts = self.inputs.X[texts] if texts else None
        self._finder = None if self.texts is None else PhraseFinder(self.texts)
        self.refitter.has_rows.wait()

    def _own_evidence(self) -> Evidence:
        return resolve(self.inputs.sources, len(self.ids.table), self.inputs.classes_with(self.book.read()))

    def _supervision(self) -> Supervision:
        return self.inputs.with_answers(self.book.read())

    def status(self) -> dict[str, Any]:
        answers = [one for one in self.book.read().values() if one.label]
        latest = self.refitter.latest
        if "lines" in self.outcome:
            self._delivered.set()
        return {
            "answered": len(answers),
            "random": sum(one.is_random for one in answers),
            "figures": latest.figures,
            "refitting": self.refitter.is_behind,
            "finishing": self._finishing.is_set(),
            "error": latest.error,
        } | self.outcome

    def next_question(self) -> dict[str, Any] | None:
        answers, hints = self.book.read(), self.refitter.latest.hints
        n_random = sum(one.is_random for one in answers.values()) + np.sum(self.evidence.exact_labels(True) >= 0)
        done = rows_done(self.evidence, answers)
        asked = questions(np.array(list(hints), dtype=int), self.ids.order, done, random_share(n_random), len(answers))
        return next((self.question(row, is_random) for row, is_random in asked), None)

    def question(self, row: int, is_random: bool) -> dict[str, Any]:
        """A random row has no votes and no suggestion, which could sway the measurement."""
        rows, kinds = np.array([row]), self.inputs.kinds
        own = own_cells(self.inputs, rows)
        fields = [{"name": name, "value": cells[0], "kind": kinds.get(name, "other")} for name, cells in own.items()]
        question = {"row": row, "id": " / ".join(self.ids.cells(row)), "fields": fields, "random": is_random}
        if is_random:
            return question
        likeliest, why = self.refitter.latest.hints.get(row, ("", ""))
        said = [[name, cells[0]] for name, cells in what_was_said(self.evidence, rows).items() if cells[0]]
        return question | {"suggestion": likeliest, "why": why, "said": said}

    def answer(self, row: int, label: str | None, before: str | None, is_random: bool) -> None:
        """`label` is empty for a skip, and None to take an answer back. `before` is what the page took it to be."""
        for part in self._parts(label or ""):
            if part not in self.choices:
                raise DimlyError(f"{shown(part)} is not a class. {suggestion(part, self.choices)}")
        if self.job.is_multi_label:
            label, before = (one and self.job.as_one_set(one) for one in (label, before))
        key = self.ids.key(row)
        with self._lock, self.book.changing() as answers:
            if self._finishing.is_set():
                raise DimlyError("The review is finishing. Start it again to go on.")
            earlier = answers.get(key)
            now = earlier and earlier.label
            if now and now not in (before, label):
                raise Clash(f"Another tab has answered {shown(now)} for that row. It is kept: change it under Answers.")
            answers.pop(key, None)
            if label is not None:
                answers[key] = Answer(row, self.ids.cells(row), label, earlier.is_random if earlier else is_random)

    def _parts(self, answer: str) -> list[str]:
        return [] if not answer else answer.split("|") if self.job.is_multi_label else [answer]

    def answers(self) -> list[dict[str, Any]]:
        """Newest first."""
        found = [one for one in reversed(self.book.read().values()) if one.row >= 0]
        summaries = self._summaries(np.array([one.row for one in found], dtype=int))
        return [
            {"row": one.row, "id": " / ".join(one.ids), "text": text, "answer": one.label, "random": one.is_random}
            for one, text in zip(found, summaries, strict=True)
        ]

    def _summaries(self, rows: Array) -> list[str]:
        own = own_cells(self.inputs, rows)
        names = list(self.texts) if self.texts is not None else list(own)[:6]
        return [" · ".join(own[name][i] for name in names if name in own)[:300] for i in range(len(rows))]

    def preview(self, label: str, phrase: str) -> dict[str, Any]:
        """What a keyword would cover, and how it fares on the exact labels."""
        if self._finder is None:
            raise DimlyError("These rows have no free text for a keyword to match.")
        rows = self._finder.rows_with(phrase)
        known = np.array([*self.evidence.classes, ""], dtype=object)[self.evidence.exact_labels()]
        for one in (one for one in self.book.read().values() if one.label and one.row >= 0):
            known[one.row] = one.label
        right = np.array([label in self._parts(answer) for answer in known[rows]], dtype=bool)
        shown_rows = rows[np.argsort(right | (known[rows] == ""), kind="stable")[:_EXAMPLES]]
        return {
            "rows": len(rows),
            "share": len(rows) / len(known),
            "new": int(np.sum(~self.evidence.covered()[rows])),
            "checked": int(np.sum(known[rows] != "")),
            "right": int(right.sum()),
            "examples": [list(pair) for pair in zip(self._summaries(shown_rows), known[shown_rows], strict=True)],
        }

    def keep(self, label: str, phrase: str) -> None:
        if label not in self.choices or not self.preview(label, phrase)["rows"]:
            raise DimlyError(f"Choose a class, and a phrase that some text holds. None holds {shown(phrase)}.")
        with self._lock, self.book.lock:
            path = self.folder / KEPT_KEYWORDS
            earlier = read_table(path, all_text=True) if path.exists() else None
            pairs = [] if earlier is None else zip(earlier.text("class"), earlier.text("phrase"), strict=True)
            write_durably(path, [("class", "phrase"), *dict.fromkeys([*pairs, (label, phrase.strip())])])
            self.job.add_kept_keywords(self.folder)
            self.inputs.sources = supervision_of(self.inputs.dataset)
            self.evidence, self._n_kept = self._own_evidence(), self._n_kept + 1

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
                summary = json.loads((self.folder / "summary.json").read_bytes())
                self.outcome = {"lines": summary.get("accuracy_in_words", []), "folder": str(self.folder)}
        self._delivered.wait(_FAREWELL)
        time.sleep(0.2)

    def close(self) -> None:
        self.refitter.close()
