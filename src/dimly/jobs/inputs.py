"""`Inputs`: the X and y of a job, with the answers and the keywords that its record has."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dimly import limits
from dimly.checking.answer_files import AnswerFile, Spelling
from dimly.checking.checks import Checks
from dimly.checking.copies import Copies
from dimly.checking.erasure import Erasure
from dimly.checking.events import Forgotten, Superseded, digest_of
from dimly.checking.history import History
from dimly.checking.record import ANSWERS, KEPT_KEYWORDS, RECORD, SHEET, Record, sheet_was_changed
from dimly.checking.rows import Rows
from dimly.errors import DimlyError, listed, warn
from dimly.estimation import Sample
from dimly.input_checks.leaks import find_leaks
from dimly.jobs.assembly import check_renaming, features_of, supervision_of
from dimly.jobs.class_changes import check_for_renamed_classes, earlier_answers, note_classes, still_other
from dimly.jobs.dataset import UNSHARED, Dataset
from dimly.jobs.job import GoalKeys, Job
from dimly.jobs.job_file import with_paths
from dimly.jobs.replies import recorded_votes
from dimly.jobs.sources.cells import in_text, renamed
from dimly.jobs.sources.voters import KeywordsSpec
from dimly.jobs.spelling import class_meant
from dimly.jobs.stamps import stamp
from dimly.kinds.by_label import all_labels, by_label
from dimly.kinds.labels import overruled, reviewed
from dimly.kinds.rules import Rules
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence, classes_of, resolve
from dimly.supervision.roles import Exact
from dimly.supervision.target import SeveralLabels
from dimly.supervision.voted import Voted


class Inputs:
    """Everything that a fit depends on: the user's files, the job, and the record of a folder. It writes nothing.

    Attributes
    ----------
    checks : A draft of the record, with edited copies, the filled sheet and the job's files of answers taken in.
    X : The table's rows, and after them the answered rows that have left it, which still teach.
    given, sources : The job's own sources; and those with a language model's recorded replies.
    y : The sources with the answers.
    file_stamps : By path, a stamp of each of the user's files from before it was read.
    """

    def __init__(
        self, job: Job, folder: Path, may_lack_labels: bool = False, forgetting: Forgotten | None = None
    ) -> None:
        """`forgetting` leaves further rows out, to try whether the job still works without them."""
        own = [(folder / name).resolve() for name in (RECORD, ANSWERS, KEPT_KEYWORDS)]
        job = job.with_keys(source=[spec for spec in job.source if not (spec.path and spec.path.resolve() in own)])
        named = [Path(name) for name in (job.record, *job.answers) if name and Path(name).resolve() not in own]
        self.job, self.folder, self.record = job, folder, Record(folder / RECORD)
        self._other_records = [Record(path.parent / RECORD) for path in named if _is_of_a_folder(path)]
        self.file_stamps = {path: stamp(path) for path in job.with_keys(answers=[]).inputs}
        self._read_rows(may_lack_labels or bool(named) or any(path.exists() for path in own), forgetting)
        X, self.kinds = features_of(self.dataset)
        self._check_columns()
        self.rows, self.copies = self._rows(), self._copies_in(folder)
        self._latest_checks = Checks(History(), self.rows)
        self.checks = self._draft_of(self.record)
        self._files = self._answer_files([path for path in named if not _is_of_a_folder(path)])
        self.bring_records(self.checks)
        self.given = self.sources
        self.sources += recorded_votes(self.checks.history, self.dataset)
        self._own: tuple[Any, Supervision] = None, self.sources
        self._bring_files(self.checks)
        earlier_classes = [name for event in self.checks.history.classes[-1:] for name in event.names]
        note_classes(self.checks.history, self.classes(self.checks.history), self.dataset)
        self._departed, self.X = self._with_departed(X)
        self._earlier_others = list[int]()
        self.y = self.supervision(self.checks)
        check_for_renamed_classes(earlier_classes, self.dataset, self.given, self.y)
        self._leave_out_leaks()
        if earlier := still_other(self.checks, self.dataset, self.X, self.y):
            self._earlier_others = earlier
            self.y = self.supervision(self.checks)
        job.check_aims(self.classes(self.checks.history))
        check_renaming(self.dataset)
        if removed := [rule for _, rule in self.checks.history.removed]:
            self.dataset.table.notes.append(f"rules that were removed in review are not used: {listed(removed)}")

    def _read_rows(self, may_lack_labels: bool, forgetting: Forgotten | None) -> None:
        """Read the table without the rows that the records leave out, and build the job's sources on it."""
        histories = [record.read() for record in (self.record, *self._other_records)]
        leaving_out = History(
            event for past in histories for kind in (Forgotten, Superseded) for event in past.of(kind)
        )
        leaving_out.add(*filter(None, [forgetting]))
        self.dataset = Dataset(self.job, history=leaving_out)
        is_bare = may_lack_labels and not self.job.source
        self.sources = Supervision((), len(self.dataset.table)) if is_bare else supervision_of(self.dataset)

    def _check_columns(self) -> None:
        if gappy := sorted(self.dataset.absent_from_batches & self.kinds.keys()):
            warn(f"The batches were stored without the feature {listed(gappy)}, so their rows have a gap there.")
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
    def resolved_job(self) -> Job:
        """The job as its folder keeps it: with each feature's kind, and without the files that answers came in."""
        job, replaced = self.job, self.dataset.replaced_batches
        return job.with_keys(
            answers=[],
            record=str(self.folder / RECORD) if self.dataset.people is None else None,
            columns=self.kinds,
            batches=[name for name in job.batches if name not in replaced],
            measured_from=job.measured_from
            - sum(name in replaced for name in job.batches[: max(job.measured_from - 1, 0)]),
        )

    def digest(self, history: History) -> str:
        """Return a digest that changes with all that a fit depends on, and not with the folder's place."""
        return self._digest_of(self.resolved_job, history.counts())

    @cached_property
    def digest_of_rows(self) -> str:
        """A digest that changes with the rows, the sources or the classes, and not with an answer or the goal."""
        return self._digest_of(self.resolved_job.with_keys(goal=GoalKeys()), len(self.rows))

    def _digest_of(self, job: Job, more: Any) -> str:
        table = with_paths(job, lambda name: Path(name).name).as_table()
        content = [table, [self.file_stamps[path] for path in job.inputs], more]
        return digest_of(json.dumps(content, sort_keys=True, default=str).encode())[:32]

    def _leave_out_leaks(self) -> None:
        for name in self.job.keep:
            self.dataset.table.column(name)
        parts, target = [self.y], self.job.target
        if isinstance(target, SeveralLabels):
            parts = by_label(self.y, replace(target, classes=all_labels(self.y, target)))
        for name in leaking_columns(self.X, parts, self.job):
            self.dataset.roles[name] = "left out"
            del self.kinds[name], self.X[name]
        self.X = self.X if self.kinds else None
        if self.X is not None:
            self.X.attrs["keep"] = [name for name in self.job.keep if name in self.kinds]

    def _rows(self) -> Rows:
        """Return the rows, known by their features with texts first, or else by whatever tells them apart."""
        dataset, rank = self.dataset, {"text": 0, "image": 1, "vector": 3}
        # An address or a file name is no feature, but it is how a person finds the item.
        kinds = self.kinds | {name: "address" for name, role in dataset.roles.items() if role == UNSHARED}
        content = sorted(kinds, key=lambda name: rank.get(kinds[name], 2))
        content = content or self.job.ignore or ([] if dataset.ids else dataset.table.names)
        return Rows(dataset.table, dataset.ids, content, self.job.stable_ids, dataset.unused_columns, dataset.batch)

    def _copies_in(self, folder: Path) -> Copies:
        return Copies(folder, partial(self.spelling, folder=folder))

    def _draft_of(self, record: Record) -> Checks:
        """Return a record with the edits of its copies taken in, in memory only."""
        checks = Checks(History(record.read().events), self.rows)
        self._copies_in(record.path.parent).take_in_edits(checks)
        return checks

    def _answer_files(self, named: list[Path]) -> list[AnswerFile]:
        """Read the folder's sheet if somebody has changed it, and then the files that the job names."""
        sheet, read = (
            self.folder / SHEET,
            partial(AnswerFile, id_columns=self.rows.columns, encoding=self.job.read.encoding),
        )
        is_named = sheet.resolve() in [path.resolve() for path in named]
        files = [read(path) for path in named]
        for file in (file for file in files if not len(file.filled)):
            warn(f"{file.path} has no answer filled in. Type them into the column 'answer', and save it.")
        return [read(sheet), *files] if not is_named and sheet_was_changed(self.folder, self.checks.history) else files

    def latest_checks(self, history: History | None = None) -> Checks:
        """Return the record as it is on the disk now, or as in an open transaction, laid over these rows."""
        return self._latest_checks.follow(history or self.record.read())

    def spelling(self, history: History, is_first: bool = False, folder: Path | None = None) -> Spelling:
        """Return the reader of typed classes. A folder's first answers may have classes that only its last fit knew."""
        known = self.classes(history)
        if is_first and folder is not None and (folder / "summary.json").exists():
            known += map(str, json.loads((folder / "summary.json").read_bytes())["classes"])
        return partial(class_meant, self.job, known, is_first or not known)

    def bring(self, checks: Checks) -> None:
        """Add all that this job brings to a record: other folders' events, files of answers, and today's classes."""
        self.bring_records(checks)
        self._bring_files(checks)
        note_classes(checks.history, self.classes(checks.history), self.dataset)
        checks.history.add(*self.dataset.superseded)

    def bring_records(self, checks: Checks) -> None:
        """Add the events of the other folders that the job names, without the rows that this folder has forgotten."""
        for record in self._other_records:
            if not (record.path.exists() or (record.path.parent / "model.dimly").exists()):
                warn(f"The job names {record.path}, which is not there. No answers come from it.")
            history = self._draft_of(record).history
            for forgotten in checks.history.of(Forgotten):
                keys = [key for key, row in history.rows.items() if "\n".join(row.ids) in forgotten.ids]
                history = History(Erasure(replace(forgotten, keys=[*forgotten.keys, *keys])).applied_to(history))
            checks.history.add(*(event for event in history.events if not event.is_local))
            checks.follow(checks.history)

    def _bring_files(self, checks: Checks) -> None:
        for file in self._files:
            spelling = self.spelling(checks.history, not (self.job.source or self.job.classes))
            lines = [file.spelt(line, spelling) for line in file.lines(checks, file.filled, self.job.skip_unmatched)]
            sheet = file.sheet_of(checks, lines)
            is_unrecorded = sheet is None and file.path.resolve() == (self.folder / SHEET).resolve()
            file.take_in(checks, lines, sheet, restored=file.lost_rounds(checks) if is_unrecorded else None)

    def _with_departed(self, X: Any) -> tuple[list[str], Any]:
        """Return the keys of the answered rows that have left the table and can teach, and X with them below."""
        table, checks = self.dataset.table, self.checks
        if moved := checks.moved:
            table.notes.append(
                f"{len(moved):,} answered row(s) have other ids now. Their answers go with their content"
            )
        if moved and (n_forgotten := len(self.dataset.unfiltered) - len(self.dataset.kept)):
            warn(
                f"Ids have moved in {table.path}, and {n_forgotten:,} row(s) are left out because they have a "
                "forgotten id. If those are other rows now, give them ids that were never used."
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
        """Return classes under their present names. The record has them as they were given."""
        return list(renamed(self.dataset, list(labels)))

    def classes(self, history: History) -> list[str]:
        given = self.renamed({*filter(None, history.labels.values()), *(label for label, _ in history.keywords)})
        return sorted({*given, *map(str, classes_of(self.sources, self.job.other)), *self._declared_classes})

    @property
    def _declared_classes(self) -> list[str]:
        return [*in_text(self.job.classes or []), *self.renamed(self.job.added_classes)]

    def removed(self, history: History) -> list[tuple[str | None, str]]:
        return [(label and self.renamed([label])[0], rule) for label, rule in history.removed]

    def own_sources(self, history: History) -> Supervision:
        """Return the job's sources without the rules that were removed, and the keywords that were kept."""
        added = tuple(self.renamed([*history.added_classes, *self.job.added_classes]))
        if (changes := (history.keywords, history.removed, added)) != self._own[0]:
            phrases, removed = defaultdict(list), set(self.removed(history))
            for label, phrase in history.keywords:
                phrases[self.renamed([label])[0]].append(phrase)
            sources = (one.without(removed) if isinstance(one, Rules) else one for one in self.sources.sources)
            y = replace(self.sources, sources=tuple(sources))
            kept = KeywordsSpec(name="kept keywords", phrases=dict(phrases))
            y = y + kept.build(self.dataset) if phrases else y
            told = (replace(one, added_classes=added) if isinstance(one, Voted) else one for one in y.sources)
            self._own = changes, _naming_too(replace(y, sources=tuple(told)), self.renamed(self.job.added_classes))
        return self._own[1]

    def own_evidence(self, history: History) -> Evidence:
        classes = self.classes(history)
        if len(classes) < 2:
            return Evidence(len(self.rows), tuple(classes), ())
        return resolve(self.own_sources(history), len(self.rows), classes, self.job.other)

    def sample(self, checks: Checks, own: Evidence) -> Sample:
        return own.sample.then(checks.sample)

    def supervision(self, checks: Checks) -> Supervision:
        """Return the sources, and the answers as exact labels: those on random rows apart from the rest."""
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
        spread = tuple(source.among(n_rows) for source in sources)
        y = Supervision(spread, n_rows, sample=sample, unanswered=self.sources.unanswered)
        is_drawn = np.isin(np.arange(n_rows), sample.rows[sample.unrestricted.chance > 0])
        for name, rows in (("picked checks", ~is_drawn), ("drawn checks", is_drawn)):
            if np.any(rows & (numbers >= 0)):
                y += reviewed(
                    np.where(rows, given, np.array(None)),
                    name,
                    rows is is_drawn,
                    own.classes if self._declared_classes else None,
                )
        if earlier := [row for row in self._earlier_others if row not in labels]:
            y += earlier_answers(earlier, n_rows, str(self.job.other), own.classes)
        return y


def _naming_too(y: Supervision, added: list[str]) -> Supervision:
    """Return the sources with classes that none of them may name yet."""
    if not (y.sources and {*added} - {*classes_of(y)}):
        return y
    first, *others = y.sources
    return replace(y, sources=(first.aligned(tuple(sorted({*map(str, classes_of(y)), *added}))), *others))


def _is_of_a_folder(path: Path) -> bool:
    return path.name == RECORD or (
        path.name == ANSWERS and any((path.parent / one).exists() for one in (RECORD, "model.dimly"))
    )


def leaking_columns(X: Any, parts: list[Supervision], job: Job) -> list[str]:
    """Return the columns that give the label away and that the job does not keep, with a warning for each."""
    leaks = {name: why for name, why in find_leaks(X, [y.sources for y in parts]).items() if name not in job.keep}
    for name, reason in leaks.items():
        warn(f"The column {name!r} {reason}, so it is left out. If new rows have it too, pass --keep {name}.")
    return list(leaks)
