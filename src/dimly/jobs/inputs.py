"""`Inputs`: the X and y of a job, with the answers and the keywords that its record has."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dimly import limits
from dimly.arrays import Array
from dimly.checking.answer_files import AnswerFile, Spelling
from dimly.checking.checks import Checks
from dimly.checking.events import Copy
from dimly.checking.folder import ANSWERS, KEPT_KEYWORDS, Folder
from dimly.checking.history import History
from dimly.checking.record import RECORD
from dimly.checking.rows import Rows
from dimly.errors import DimlyError, listed, warn
from dimly.estimation import Sample
from dimly.estimators.leaks import leaks_in
from dimly.estimators.persistence import load
from dimly.jobs.assembly import check_renaming, features_of, supervision_of
from dimly.jobs.dataset import UNSHARED, Dataset
from dimly.jobs.job import Job
from dimly.jobs.job_file import read_job
from dimly.jobs.later_classes import earlier_answers, note_classes, still_other
from dimly.jobs.replies import recorded_votes
from dimly.jobs.sources.cells import in_text, renamed
from dimly.jobs.sources.voters import KeywordsSpec
from dimly.jobs.spelling import class_meant
from dimly.kinds.labels import overruled, reviewed
from dimly.kinds.rules import Rules
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence, classes_of, resolve
from dimly.supervision.roles import Exact


class Inputs:
    """It writes nothing: `checks` is a draft of the record of `out`, with all that the job brings taken in.

    X has the table's rows, and after them the answered rows that have left it, which still teach. `given` are the
    job's own sources, and `sources` has a language model's recorded replies too.
    """

    def __init__(self, job: Job, out: Path, may_lack_labels: bool = False) -> None:
        own = [(out / name).resolve() for name in (RECORD, ANSWERS, KEPT_KEYWORDS)]
        job = job.with_keys(source=[one for one in job.source if not (one.path and one.path.resolve() in own)])
        named = [Path(name) for name in (job.record, *job.answers) if name and Path(name).resolve() not in own]
        self.job, self.dataset = job, Dataset(job)
        is_bare = not job.source and (may_lack_labels or bool(named) or any(path.exists() for path in own))
        self.sources = Supervision((), len(self.dataset.table)) if is_bare else supervision_of(self.dataset)
        X, self.kinds = features_of(self.dataset)
        self._check_groups()
        self.rows = Rows(self.dataset.table, self.dataset.ids, self._content(), job.stable_ids)
        self.folder = self._folder(out)
        self._others = [self._folder(path.parent) for path in named if _is_of_a_folder(path)]
        encoding = job.read.encoding
        self.files = [AnswerFile(path, self.rows.columns, encoding) for path in named if not _is_of_a_folder(path)]
        self.checks = self.folder.draft()
        self.bring_records(self.checks)
        self.given = self.sources
        self.sources += recorded_votes(self.checks.history, self.dataset)
        self._own: tuple[Any, Supervision] = None, self.sources
        self._bring_files(self.checks)
        self._departed, self.X = self._with_departed(X)
        self._earlier_others = list[int]()
        self.y = self.supervision(self.checks)
        self._leave_out_leaks()
        if earlier := still_other(self.checks, self.dataset, self.X, self.y):
            self._earlier_others = earlier
            self.y = self.supervision(self.checks)
        job.check_aims(self.classes(self.checks.history))
        check_renaming(self.dataset)
        if removed := [rule for _, rule in self.checks.history.removed]:
            self.dataset.table.notes.append(f"rules that were removed in review are not used: {listed(removed)}")
        for file in (one for one in self.files if not len(one.filled)):
            warn(f"{file.path} has no answer filled in. Type them into the column 'answer', and save it.")

    def _check_groups(self) -> None:
        if self.job.by and self.job.model.multi_label:
            raise DimlyError(
                "--by gives shares of one class a row, so it does not go with --multi-label. Leave it out."
            )
        for name in self.job.by if self.job.diagnose else ():
            cells = pd.Series(self.dataset.table.keys([name])).nunique(dropna=False) * (
                len(classes_of(self.sources)) - 1
            )
            limits.check(
                f"--by {name}: groups times classes", cells, limits.SHARE_CELLS, "Use a column with fewer values."
            )

    @property
    def is_exact(self) -> Array:
        """Which rows have an exact label."""
        rows = [np.asarray(one.rows) for one in self.y.sources if isinstance(one, Exact)]
        return np.isin(np.arange(len(self.rows)), np.concatenate([[], *rows]))

    def _leave_out_leaks(self) -> None:
        for name in self.job.keep:
            self.dataset.table.column(name)
        for name, reason in leaks_in(self.X, self.y.sources).items():
            if name not in self.job.keep:
                self.dataset.roles[name] = "left out"
                del self.kinds[name], self.X[name]
                warn(f"The column {name!r} {reason}, so it is left out. If new rows have it too, pass --keep {name}.")
        self.X = self.X if self.kinds else None
        if self.X is not None:
            self.X.attrs["keep"] = [name for name in self.job.keep if name in self.kinds]

    def _content(self) -> list[str]:
        """The features, texts first. An address or a file name is none, but it is how a person finds the item."""
        dataset, rank = self.dataset, {"text": 0, "image": 1, "vector": 3}
        kinds = self.kinds | {name: "address" for name, role in dataset.roles.items() if role == UNSHARED}
        names = sorted(kinds, key=lambda name: rank.get(kinds[name], 2))
        return names or self.job.ignore or ([] if dataset.ids else dataset.table.names)

    def _folder(self, path: Path) -> Folder:
        return Folder(path, self.rows, partial(self.spelling, folder=path))

    def spelling(self, history: History, is_first: bool = False, folder: Path | None = None) -> Spelling:
        """A folder's first answers may have classes that only they, and so its last fit, know."""
        known = self.classes(history)
        if is_first and folder is not None and (folder / "summary.json").exists():
            known += map(str, json.loads((folder / "summary.json").read_bytes())["classes"])
        return partial(class_meant, self.job, known, is_first or not known)

    def bring(self, checks: Checks) -> None:
        """Take in the other folders' records and the files of answers that the job names."""
        self.bring_records(checks)
        self._bring_files(checks)

    def bring_records(self, checks: Checks) -> None:
        for other in self._others:
            if not (other.record.path.exists() or (other.path / "model.dimly").exists()):
                warn(f"The job names {other.record.path}, which is not there. No answers come from it.")
            checks.history.add(*(one for one in other.draft().history.events if not isinstance(one, Copy)))
            checks.follow(checks.history)

    def _bring_files(self, checks: Checks) -> None:
        for file in self.files:
            spelling = self.spelling(checks.history, not (self.job.source or self.job.classes))
            lines = [file.spelt(one, spelling) for one in file.lines(checks, file.filled, self.job.skip_unmatched)]
            file.take_in(checks, lines, file.sheet_of(checks, lines))
        note_classes(checks.history, self.classes(checks.history), self.dataset)

    def _with_departed(self, X: Any) -> tuple[list[str], Any]:
        table, checks = self.dataset.table, self.checks
        if moved := checks.moved:
            table.notes.append(
                f"{len(moved):,} answered row(s) have other ids now. Their answers go with their content"
            )
        if replaced := [
            key for key in checks.departed if self.rows.with_ids(checks.history.rows[key].ids) >= 0 and not moved
        ]:
            warn(
                f"The ids of {len(replaced):,} answer(s) now have other content in {table.path}, so the answers stay "
                "with what was asked. If those are the same rows after all, pass --stable-ids."
            )
        content = {key: checks.history.rows[key].content for key in checks.departed}
        teaching = [key for key, cells in content.items() if X is not None and self._can_teach(cells)]
        if teaching:
            columns = {name: pa.array([content[key][name] for key in teaching], pa.string()) for name in self.kinds}
            left = replace(
                table, columns=columns, n_rows=len(teaching), as_written=None, locate=lambda _: "a row that left"
            )
            categories = {name: "category" for name, kind in self.kinds.items() if kind == "category"}
            X = pd.concat([X, left.features(self.kinds)], ignore_index=True).astype(categories)
            table.notes.append(
                f"{len(teaching):,} answer(s) match no row any more. They still teach, and measure nothing"
            )
        if idle := [checks.ids_of(key)[0] for key in content if key not in set(teaching)]:
            warn(f"{len(idle):,} answer(s) match no row of {table.path}: {listed(idle)}. They are kept, but not used.")
        return teaching, X

    def _can_teach(self, cells: dict[str, str | None]) -> bool:
        """The record keeps an image's path, and not the image."""
        folder = self.dataset.table.path if self.dataset.table.path.is_dir() else self.dataset.table.path.parent
        images = [cells.get(name) for name, kind in self.kinds.items() if kind == "image"]
        return self.kinds.keys() <= cells.keys() and all(name and (folder / name).is_file() for name in images)

    def renamed(self, labels: Iterable[str]) -> list[str]:
        """The record has answers as they were given."""
        return list(renamed(self.dataset, list(labels)))

    def classes(self, history: History) -> list[str]:
        given = self.renamed({*filter(None, history.labels.values()), *(label for label, _ in history.keywords)})
        return sorted({*given, *map(str, classes_of(self.sources, self.job.other)), *in_text(self.job.classes or [])})

    def removed(self, history: History) -> list[tuple[str | None, str]]:
        return [(label and self.renamed([label])[0], rule) for label, rule in history.removed]

    def own_sources(self, history: History) -> Supervision:
        """The job's sources without the rules that were removed, and the keywords that were kept."""
        if (changes := (history.keywords, history.removed)) != self._own[0]:
            phrases, removed = defaultdict(list), set(self.removed(history))
            for label, phrase in history.keywords:
                phrases[self.renamed([label])[0]].append(phrase)
            sources = (one.without(removed) if isinstance(one, Rules) else one for one in self.sources.sources)
            y = replace(self.sources, sources=tuple(sources))
            kept = KeywordsSpec(name="kept keywords", phrases=dict(phrases))
            self._own = changes, y + kept.build(self.dataset) if phrases else y
        return self._own[1]

    def own_evidence(self, history: History) -> Evidence:
        classes = self.classes(history)
        if len(classes) < 2:
            return Evidence(len(self.rows), tuple(classes), ())
        return resolve(self.own_sources(history), len(self.rows), classes, self.job.other)

    def sample(self, checks: Checks, own: Evidence) -> Sample:
        return own.sample.then(checks.sample)

    def supervision(self, checks: Checks) -> Supervision:
        """The sources, and the answers as exact labels: those on random rows apart from the rest."""
        history, n_rows = checks.history, len(self.rows) + len(self._departed)
        labels = checks.labels | {
            len(self.rows) + i: history.label_of(key) or "" for i, key in enumerate(self._departed)
        }
        labels = {row: label for row, label in labels.items() if label}
        if not history.labels:
            return self.own_sources(history)
        own = self.own_evidence(history)
        sample, given = self.sample(checks, own), np.full(n_rows, None, dtype=object)
        given[list(labels)] = self.renamed(labels.values())
        numbers = pd.Index(own.classes).get_indexer(given)
        sources = (
            one if self.job.model.multi_label and not isinstance(one, Exact) else overruled(one, numbers, own.classes)
            for one in self.own_sources(history).sources
        )
        y = Supervision(tuple(one.among(n_rows) for one in sources), n_rows, sample=sample)
        is_drawn = np.isin(np.arange(n_rows), sample.rows[sample.chance > 0])
        for name, rows in (("picked checks", ~is_drawn), ("drawn checks", is_drawn)):
            if np.any(rows & (numbers >= 0)):
                y += reviewed(
                    np.where(rows, given, np.array(None)),
                    name,
                    rows is is_drawn,
                    own.classes if self.job.classes else None,
                )
        if earlier := [row for row in self._earlier_others if row not in labels]:
            y += earlier_answers(earlier, n_rows, str(self.job.other), own.classes)
        return y


def _is_of_a_folder(path: Path) -> bool:
    return path.name == RECORD or (
        path.name == ANSWERS and any((path.parent / one).exists() for one in (RECORD, "model.dimly"))
    )


def finished_fit(folder: Path) -> tuple[Inputs, Any]:
    """A folder's inputs as they are today, and its model."""
    if not (folder / "job.toml").is_file() or not (folder / "predictions.csv").is_file():
        raise DimlyError(f"{folder} holds no finished fit of a table. Run dimly fit with --out {folder} first.")
    inputs = Inputs(read_job(folder / "job.toml"), folder)
    model: Any = inputs.job.classifier()
    model.state_ = load(folder / "model.dimly").state_
    return inputs, model
