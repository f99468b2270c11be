"""`Inputs`: the X and y of a job, with the answers that were given in review."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from dimly import limits
from dimly.arrays import Array
from dimly.diagnosis.asking import drawn_so_far
from dimly.errors import DimlyError, listed, warn
from dimly.jobs.answers import ANSWERS, Answered, Book, merged, read_answers
from dimly.jobs.assembly import features_of, supervision_of
from dimly.jobs.dataset import Dataset
from dimly.jobs.job import Job
from dimly.jobs.row_ids import RowIds
from dimly.kinds.by_label import labels_in
from dimly.kinds.labels import reviewed
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import classes_of, resolve
from dimly.supervision.source import Source


class Inputs:
    """`sources` are the job's own. `answers` are those of the result's folder and of the job's files together."""

    def __init__(self, job: Job, folder: Path, may_lack_labels: bool = False) -> None:
        self.job, self.dataset = job, Dataset(job)
        has_answers = bool(job.answers) or (folder / ANSWERS).exists()
        n_rows = len(self.dataset.table)
        is_bare = not job.source and (has_answers or may_lack_labels)
        self.sources = Supervision((), n_rows) if is_bare else supervision_of(self.dataset)
        self.X, self.kinds = features_of(self.dataset)
        if job.by and job.is_multi_label:
            raise DimlyError(
                "--by gives shares of one class a row, so it does not go with --multi-label. Leave it out."
            )
        for name in job.by:
            parts = pd.Series(self.dataset.table.keys([name])).nunique(dropna=False)
            cells = parts * (len(classes_of(self.sources)) - 1) * job.diagnose
            limits.check(
                f"--by {name}: groups times classes", cells, limits.SHARE_CELLS, "Use a column with fewer values."
            )
        self.ids = RowIds(self.dataset)
        self.book, self.brought = Book(folder, self.ids, job), cast(Answered, {})
        for path in map(Path, job.answers):
            if path.resolve() != self.book.path.resolve():
                self._bring(path)
        self.answers = merged(self.book.read(), self.brought)
        self._warn_of_strays()

    def _bring(self, path: Path) -> None:
        is_gathered = path.name == ANSWERS and (path.parent / "model.dimly").exists()
        classes = self.choices_with(self.book.read()) if self.job.source and not is_gathered else None
        found = read_answers(path, self.ids, self.job, classes, is_gathered)
        if not found and not is_gathered:
            warn(f"{path} has no answer filled in. Was it saved?")
        before = merged(self.book.read(), self.brought)
        changed = [one.ids[0] for key, one in found.items() if before.get(key, one).label not in ("", one.label)]
        if changed:
            warn(f"{path} changes the earlier answers of {listed(changed)}.")
        self.brought = merged(self.brought, found)

    def _warn_of_strays(self) -> None:
        if strays := [one.ids[0] for one in self.answers.values() if one.row < 0 and one.label]:
            warn(
                f"{len(strays):,} answer(s) match no row of {self.dataset.table.path}: {listed(strays)}. "
                f"They are not used, and stay in {self.book.path}."
            )

    def classes_with(self, answers: Answered) -> list[str]:
        given = {one.label for one in answers.values() if one.label and one.row >= 0}
        return sorted(given.union(map(str, classes_of(self.sources))))

    def choices_with(self, answers: Answered) -> list[str]:
        """What an answer may be; or, of several labels a row, be made of."""
        classes = self.classes_with(answers)
        if not self.job.is_multi_label:
            return self.job.order or classes
        return [*sorted({str(label) for name in classes for label in labels_in(name, self.job.empty)}), self.job.empty]

    def with_answers(self, answers: Answered) -> Supervision:
        """The job's sources, and the answers as exact labels: those on random rows apart from the rest."""
        n_rows, classes = len(self.dataset.table), self.classes_with(answers)
        given, (seen, marked) = np.full(n_rows, -1), np.zeros((2, n_rows), dtype=bool)
        for one in (one for one in answers.values() if one.row >= 0):
            given[one.row] = classes.index(one.label) if one.label else -1
            seen[one.row], marked[one.row] = True, one.is_random
        if not np.any(given >= 0):
            return self.sources
        own = resolve(self.sources, n_rows, classes)
        known = np.where(given < 0, own.exact_labels(), given)
        was_random = own.exact_labels(random_only=True) >= 0
        is_random = drawn_so_far(self.ids.order, seen | (known >= 0), marked) & ~was_random | (was_random & seen)
        kept = (
            one if self.job.is_multi_label and not one.is_exact else _overruled(one, given, classes)
            for one in self.sources.sources
        )
        y = replace(self.sources, sources=tuple(kept))
        names = np.array([*classes, None], dtype=object)
        for name, labels in (
            ("answers", np.where(is_random, -1, given)),
            ("random answers", np.where(is_random, known, -1)),
        ):
            if np.any(labels >= 0):
                y += reviewed(names[labels], name, representative=name != "answers")
        return y


def _overruled(source: Source, given: Array, classes: list[str]) -> Source:
    """The source without the certain statements that an answer contradicts."""
    masks = source.aligned(classes).class_masks()
    if source.rows is None or masks is None or source.gives_pseudo_labels or not source.can_contradict:
        return source
    wrong = (given[source.rows] >= 0) & ~masks[np.arange(len(source)), given[source.rows]]
    if wrong.any():
        warn(f"{wrong.sum():,} answer(s) contradict {source.where}, and overrule it.")
    return source.select(np.flatnonzero(~wrong)) if wrong.any() else source
