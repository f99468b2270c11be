"""Combine a job's files with the answers, replies and keywords in its folder's record, into X and y."""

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
from dimly.checking.answer_files import AnswerFile, LabelParser
from dimly.checking.checks import Checks
from dimly.checking.copies import EditableCopies
from dimly.checking.erasure import Erasure
from dimly.checking.events import Forgotten, Superseded, digest_of
from dimly.checking.history import History
from dimly.checking.record import ANSWERS, KEPT_KEYWORDS, RECORD, SHEET, Record, sheet_was_changed
from dimly.checking.rows import TableRows
from dimly.errors import DimlyError, format_list, warn
from dimly.estimation import Sample
from dimly.input_checks.leaks import find_leaks
from dimly.jobs.assembly import build_features, build_supervision, check_renaming
from dimly.jobs.class_changes import (
    check_for_renamed_classes,
    find_rows_still_other,
    outdated_answers_as_labels,
    record_class_changes,
)
from dimly.jobs.dataset import UNIQUE_PER_ITEM, Dataset
from dimly.jobs.job import GoalKeys, Job
from dimly.jobs.job_file import with_paths
from dimly.jobs.replies import recorded_votes
from dimly.jobs.sources.cells import apply_renames, labels_as_text
from dimly.jobs.sources.voters import KeywordsSpec
from dimly.jobs.spelling import parse_answer
from dimly.jobs.stamps import file_fingerprint
from dimly.kinds.by_label import all_labels, split_by_label
from dimly.kinds.labels import reviewed_labels, without_contradicted
from dimly.kinds.rules import Rules
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence, classes_of, resolve_evidence
from dimly.supervision.roles import Exact
from dimly.supervision.target import MultiLabelTarget
from dimly.supervision.voted import Voted

# The name of the source that holds the keywords added on the review page.
KEPT_KEYWORDS_SOURCE = "kept keywords"


class Inputs:
    """Everything that a fit depends on: the user's files, the job, and a folder's record. It writes nothing.

    Attributes
    ----------
    checks : An in-memory draft of the record. It includes edits to the record's CSV copies, the filled sheet, and the
        job's files of answers.
    X : The features of the table's rows, followed by answered rows that have left the table and still serve for
        training.
    kinds : The kind of each feature column.
    job_sources : The job's sources.
    sources : The job's sources, and the language models' recorded replies.
    y : All the sources, and the answers.
    file_stamps : A fingerprint of each of the user's files, by path, taken before the file was read.
    """

    def __init__(
        self, job: Job, folder: Path, may_lack_labels: bool = False, forgetting: Forgotten | None = None
    ) -> None:
        """Read the job's files and the record in `folder`, and build X and y.

        `may_lack_labels` allows a job without any source. `forgetting` leaves out further rows, to test whether the job
        still works without them.
        """
        # The folder's record and its copies are read as the record, even if the job also names them.
        record_files = [(folder / name).resolve() for name in (RECORD, ANSWERS, KEPT_KEYWORDS)]
        job = job.with_keys(
            source=[spec for spec in job.source if not (spec.path and spec.path.resolve() in record_files)]
        )
        answer_paths = [
            Path(name) for name in (job.record, *job.answers) if name and Path(name).resolve() not in record_files
        ]
        self.job, self.folder, self.record = job, folder, Record(folder / RECORD)
        self._other_records = [Record(path.parent / RECORD) for path in answer_paths if _is_project_record(path)]

        # Read the rows, the sources and the features.
        self.file_stamps = {path: file_fingerprint(path) for path in job.with_keys(answers=[]).input_paths}
        self._read_rows(
            may_lack_labels or bool(answer_paths) or any(path.exists() for path in record_files), forgetting
        )
        X, self.kinds = build_features(self.dataset)
        self._check_columns()

        # Draft the record, adding other folders' events and the files of answers.
        self.rows, self.copies = self._rows(), self._copies_in(folder)
        self._latest_checks = Checks(History(), self.rows)
        self.checks = self._draft_of(self.record)
        self._files = self._answer_files([path for path in answer_paths if not _is_project_record(path)])
        self.import_other_records(self.checks)
        self.job_sources = self.sources
        self.sources += recorded_votes(self.checks.history, self.dataset)
        self._edited_cache: tuple[Any, Supervision] = None, self.sources
        self._import_answer_files(self.checks)
        earlier_classes = [name for event in self.checks.history.classes[-1:] for name in event.names]
        record_class_changes(self.checks.history, self.classes(self.checks.history), self.dataset)

        # Build X and y, and validate them.
        self._departed, self.X = self._with_departed(X)
        self._outdated_other_rows = list[int]()
        self.y = self.supervision(self.checks)
        check_for_renamed_classes(earlier_classes, self.dataset, self.job_sources, self.y)
        self._leave_out_leaks()
        if earlier := find_rows_still_other(self.checks, self.dataset, self.X, self.y):
            self._outdated_other_rows = earlier
            self.y = self.supervision(self.checks)
        job.check_goal(self.classes(self.checks.history))
        check_renaming(self.dataset)
        if removed := [rule for _, rule in self.checks.history.removed_rules]:
            self.dataset.table.notes.append(f"rules that were removed in review are not used: {format_list(removed)}")

    def _read_rows(self, may_lack_labels: bool, forgetting: Forgotten | None) -> None:
        """Read the table, without the forgotten and superseded rows, and build the job's sources on it."""
        histories = [record.read() for record in (self.record, *self._other_records)]
        exclusions = History(event for past in histories for kind in (Forgotten, Superseded) for event in past.of(kind))
        exclusions.add(*filter(None, [forgetting]))
        self.dataset = Dataset(self.job, history=exclusions)
        has_no_sources = may_lack_labels and not self.job.source
        self.sources = Supervision((), len(self.dataset.table)) if has_no_sources else build_supervision(self.dataset)

    def _check_columns(self) -> None:
        """Warn if the batches lack a feature, and raise DimlyError if a `--by` column cannot be used."""
        if absent := sorted(self.dataset.batches.absent_columns & self.kinds.keys()):
            warn(f"The batches were stored without the feature {format_list(absent)}, so it is missing in their rows.")
        if self.job.by and self.job.model.multi_label:
            raise DimlyError(
                "--by gives shares of one class a row, so it does not go with --multi-label. Leave it out."
            )
        for name in self.job.by if self.job.diagnose else ():
            n_cells = pd.Series(self.dataset.table.keys([name])).nunique(dropna=False) * (
                len(classes_of(self.sources)) - 1
            )
            limits.check(
                f"--by {name}: groups times classes", n_cells, limits.SHARE_CELLS, "Use a column with fewer values."
            )

    @property
    def resolved_job(self) -> Job:
        """The job to save in the folder: with each feature's kind, and without answer files or replaced batches."""
        job, replaced = self.job, self.dataset.batches.replaced
        return job.with_keys(
            answers=[],
            record=str(self.folder / RECORD) if self.dataset.people is None else None,
            columns=self.kinds,
            batches=[name for name in job.batches if name not in replaced],
            measured_from=job.measured_from
            - sum(name in replaced for name in job.batches[: max(job.measured_from - 1, 0)]),
        )

    def digest(self, history: History) -> str:
        """Return a hash of everything that a fit depends on. Moving the folder does not change the hash."""
        return self._digest_of(self.resolved_job, history.counts())

    @cached_property
    def digest_of_rows(self) -> str:
        """A hash that changes with the rows, the sources or the classes, but not with the answers or the goal."""
        return self._digest_of(self.resolved_job.with_keys(goal=GoalKeys()), len(self.rows))

    def _digest_of(self, job: Job, extra: Any) -> str:
        """Return a hash of the job, the fingerprints of its files, and the JSON value `extra`."""
        table = with_paths(job, lambda name: Path(name).name).as_table()
        content = [table, [self.file_stamps[path] for path in job.input_paths], extra]
        return digest_of(json.dumps(content, sort_keys=True, default=str).encode())[:32]

    def _leave_out_leaks(self) -> None:
        """Drop the feature columns that leak the label, except for those that the job lists under `keep`."""
        for name in self.job.keep:
            self.dataset.table.column(name)
        parts, target = [self.y], self.job.target
        if isinstance(target, MultiLabelTarget):
            parts = split_by_label(self.y, replace(target, classes=all_labels(self.y, target)))
        for name in leaking_columns(self.X, parts, self.job):
            self.dataset.roles[name] = "left out"
            del self.kinds[name], self.X[name]
        self.X = self.X if self.kinds else None
        if self.X is not None:
            self.X.attrs["keep"] = [name for name in self.job.keep if name in self.kinds]

    def _rows(self) -> TableRows:
        """Return the `TableRows` that identify each row by its ids and its content.

        The content is the features, with texts first. Without features it is the ignored columns, or else, if there are
        no ids, all columns.
        """
        dataset, rank = self.dataset, {"text": 0, "image": 1, "vector": 3}
        # A URL or a file name is not a feature, but a person needs it to find the item.
        kinds = self.kinds | {name: "address" for name, role in dataset.roles.items() if role == UNIQUE_PER_ITEM}
        content = sorted(kinds, key=lambda name: rank.get(kinds[name], 2))
        content = content or self.job.ignore or ([] if dataset.ids else dataset.table.names)
        return TableRows(
            dataset.table, dataset.ids, content, self.job.stable_ids, dataset.unused_columns, dataset.batch
        )

    def _copies_in(self, folder: Path) -> EditableCopies:
        """Return a folder's editable copies of the answers and keywords."""
        return EditableCopies(folder, partial(self.answer_parser, folder=folder))

    def _draft_of(self, record: Record) -> Checks:
        """Return an in-memory draft of a record that includes the user's edits to its CSV copies."""
        checks = Checks(History(record.read().events), self.rows)
        self._copies_in(record.path.parent).import_edits(checks)
        return checks

    def _answer_files(self, paths: list[Path]) -> list[AnswerFile]:
        """Read the files of answers: the folder's sheet if someone has changed it, then those at `paths`."""
        sheet, read = (
            self.folder / SHEET,
            partial(AnswerFile, id_columns=self.rows.columns, encoding=self.job.read.encoding),
        )
        sheet_is_listed = sheet.resolve() in [path.resolve() for path in paths]
        files = [read(path) for path in paths]
        for file in (file for file in files if not len(file.filled)):
            warn(f"{file.path} has no answer filled in. Type them into the column 'answer', and save it.")
        return (
            [read(sheet), *files]
            if not sheet_is_listed and sheet_was_changed(self.folder, self.checks.history)
            else files
        )

    def latest_checks(self, history: History | None = None) -> Checks:
        """Return the checks that are on disk now, matched to the table's rows.

        Pass `history` to use the state of an open transaction instead.
        """
        return self._latest_checks.update_history(history or self.record.read())

    def answer_parser(self, history: History, is_first: bool = False, folder: Path | None = None) -> LabelParser:
        """Return a function that maps a typed answer to the class that it names.

        With `is_first` the answers are the folder's first. They may then name new classes, and the classes of the last
        fit in `folder` count as known.
        """
        known = self.classes(history)
        if is_first and folder is not None and (folder / "summary.json").exists():
            known += map(str, json.loads((folder / "summary.json").read_bytes())["classes"])
        return partial(parse_answer, self.job, known, is_first or not known)

    def import_into(self, checks: Checks) -> None:
        """Add the job's new events to a record: other folders' events, answers, classes and superseded rows."""
        self.import_other_records(checks)
        self._import_answer_files(checks)
        record_class_changes(checks.history, self.classes(checks.history), self.dataset)
        checks.history.add(*self.dataset.batches.superseded)

    def import_other_records(self, checks: Checks) -> None:
        """Import the events of the other folders that the job names, except for rows that this folder has forgotten."""
        for record in self._other_records:
            if not (record.path.exists() or (record.path.parent / "model.dimly").exists()):
                warn(f"The job names {record.path}, which is not there. No answers come from it.")
            history = self._draft_of(record).history
            for forgotten in checks.history.of(Forgotten):
                keys = [key for key, row in history.rows.items() if "\n".join(row.ids) in forgotten.ids]
                history = History(Erasure(replace(forgotten, keys=[*forgotten.keys, *keys])).applied_to(history))
            checks.history.add(*(event for event in history.events if not event.is_local))
            checks.update_history(checks.history)

    def _import_answer_files(self, checks: Checks) -> None:
        """Import the answers from the sheet and from the job's files of answers into `checks`."""
        for file in self._files:
            spelling = self.answer_parser(checks.history, not (self.job.source or self.job.classes))
            lines = [
                file.with_parsed_label(line, spelling)
                for line in file.lines(checks, file.filled, self.job.skip_unmatched)
            ]
            sheet = file.matching_sheet(checks, lines)
            is_unrecorded = sheet is None and file.path.resolve() == (self.folder / SHEET).resolve()
            file.import_answers(
                checks, lines, sheet, restored=file.rebuild_lost_rounds(checks) if is_unrecorded else None
            )

    def _with_departed(self, X: Any) -> tuple[list[str], Any]:
        """Append to X the answered rows that have left the table but can still be used for training.

        Return their keys and the extended X. Also tell the user about answers whose rows have changed ids or content,
        or cannot be used.
        """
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
            key for key in checks.departed if self.rows.find_by_ids(checks.history.rows[key].ids) >= 0 and not moved
        ]:
            warn(
                f"The ids of {len(replaced):,} answer(s) now have other content in {table.path}, so the answers stay "
                "with what was asked. If those are the same rows after all, pass --stable-ids."
            )
        content = {key: checks.history.rows[key].content for key in checks.departed}
        usable = [key for key, cells in content.items() if X is not None and self._can_train_on(cells)]
        if usable:
            columns = {name: pa.array([content[key][name] for key in usable], pa.string()) for name in self.kinds}
            departed = replace(
                table, columns=columns, n_rows=len(usable), reread_as_text=None, locate=lambda _: "a row that left"
            )
            categories = {name: "category" for name, kind in self.kinds.items() if kind == "category"}
            X = pd.concat([X, departed.features(self.kinds)], ignore_index=True).astype(categories)
            table.notes.append(
                f"{len(usable):,} answer(s) match no row any more. "
                "They are used for training, but not to measure accuracy"
            )
        if unused := [checks.ids_of(key)[0] for key in content if key not in set(usable)]:
            warn(
                f"{len(unused):,} answer(s) match no row of {table.path}: {format_list(unused)}. "
                "They are kept, but not used."
            )
        return usable, X

    def _can_train_on(self, cells: dict[str, str | None]) -> bool:
        """Return whether a departed row's recorded cells include every feature, and its image files still exist.

        The record keeps an image's path, and not the image.
        """
        folder = self.dataset.table.path if self.dataset.table.path.is_dir() else self.dataset.table.path.parent
        images = [cells.get(name) for name, kind in self.kinds.items() if kind == "image"]
        return self.kinds.keys() <= cells.keys() and all(name and (folder / name).is_file() for name in images)

    def renamed(self, labels: Iterable[str]) -> list[str]:
        """Return the labels under their current names. The record keeps the names that were originally given."""
        return list(apply_renames(self.dataset, list(labels)))

    def classes(self, history: History) -> list[str]:
        """Return all classes, sorted: those in the answers, the kept keywords, the sources and the job's own list."""
        recorded = self.renamed({*filter(None, history.labels.values()), *(label for label, _ in history.keywords)})
        return sorted({*recorded, *map(str, classes_of(self.sources, self.job.other)), *self._declared_classes})

    @property
    def _declared_classes(self) -> list[str]:
        """The classes that the job lists, and those that were added on the review page."""
        return [*labels_as_text(self.job.classes or []), *self.renamed(self.job.added_classes)]

    def removed_rules(self, history: History) -> list[tuple[str | None, str]]:
        """Return the rules that were removed in review, as pairs of a class (None except for keywords) and a rule."""
        return [(label and self.renamed([label])[0], rule) for label, rule in history.removed_rules]

    def edited_sources(self, history: History) -> Supervision:
        """Return the sources as edited in review, without the answers.

        Removed rules are dropped, kept keywords become a further source, and added classes are declared. The result is
        cached until those edits change.
        """
        added = tuple(self.renamed([*history.added_classes, *self.job.added_classes]))
        if (changes := (history.keywords, history.removed_rules, added)) != self._edited_cache[0]:
            phrases, removed = defaultdict(list), set(self.removed_rules(history))
            for label, phrase in history.keywords:
                phrases[self.renamed([label])[0]].append(phrase)
            sources = (
                source.without_rules(removed) if isinstance(source, Rules) else source
                for source in self.sources.sources
            )
            y = replace(self.sources, sources=tuple(sources))
            kept_keywords = KeywordsSpec(name=KEPT_KEYWORDS_SOURCE, phrases=dict(phrases))
            y = y + kept_keywords.build(self.dataset) if phrases else y
            with_added = (
                replace(source, added_classes=added) if isinstance(source, Voted) else source for source in y.sources
            )
            self._edited_cache = (
                changes,
                _declare_classes(replace(y, sources=tuple(with_added)), self.renamed(self.job.added_classes)),
            )
        return self._edited_cache[1]

    def source_evidence(self, history: History) -> Evidence:
        """Return the edited sources, without the answers, as `Evidence`. It is empty with fewer than two classes."""
        classes = self.classes(history)
        if len(classes) < 2:
            return Evidence(len(self.rows), tuple(classes), ())
        return resolve_evidence(self.edited_sources(history), len(self.rows), classes, self.job.other)

    def sample(self, checks: Checks, evidence: Evidence) -> Sample:
        """Return the sample of all checked rows: the exact labels in `evidence`, followed by the record's checks."""
        return evidence.sample.followed_by(checks.sample)

    def supervision(self, checks: Checks) -> Supervision:
        """Return y for a fit: the sources, and the record's answers as exact labels.

        Answers on randomly drawn rows and on picked rows form two separate sources. A source's hard constraint is
        dropped where an answer contradicts it.
        """
        history, n_rows = checks.history, len(self.rows) + len(self._departed)
        labels = checks.labels | {
            len(self.rows) + i: history.label_of(key) or "" for i, key in enumerate(self._departed)
        }
        labels = {row: label for row, label in labels.items() if label}
        if not history.labels:
            return self.edited_sources(history)
        evidence = self.source_evidence(history)
        sample, answers = self.sample(checks, evidence), np.full(n_rows, None, dtype=object)
        answers[list(labels)] = self.renamed(labels.values())
        answer_codes = pd.Index(evidence.classes).get_indexer(answers)
        sources = (
            source
            if self.job.model.multi_label and not isinstance(source, Exact)
            else without_contradicted(source, answer_codes, evidence.classes)
            for source in self.edited_sources(history).sources
        )
        padded = tuple(source.with_n_rows(n_rows) for source in sources)
        y = Supervision(padded, n_rows, sample=sample, unanswered=self.sources.unanswered)
        is_drawn = np.isin(np.arange(n_rows), sample.rows[sample.unrestricted.chance > 0])
        for name, rows in (("picked checks", ~is_drawn), ("drawn checks", is_drawn)):
            if np.any(rows & (answer_codes >= 0)):
                y += reviewed_labels(
                    np.where(rows, answers, np.array(None)),
                    name,
                    rows is is_drawn,
                    evidence.classes if self._declared_classes else None,
                )
        if earlier := [row for row in self._outdated_other_rows if row not in labels]:
            y += outdated_answers_as_labels(earlier, n_rows, str(self.job.other), evidence.classes)
        return y


def _declare_classes(y: Supervision, added: list[str]) -> Supervision:
    """Return the sources with the `added` classes declared, even if no source mentions them yet."""
    if not (y.sources and {*added} - {*classes_of(y)}):
        return y
    first, *others = y.sources
    return replace(y, sources=(first.aligned(tuple(sorted({*map(str, classes_of(y)), *added}))), *others))


def _is_project_record(path: Path) -> bool:
    """Return whether a path is a project folder's record, or that record's copy `answers.csv`."""
    return path.name == RECORD or (
        path.name == ANSWERS and any((path.parent / name).exists() for name in (RECORD, "model.dimly"))
    )


def leaking_columns(X: Any, parts: list[Supervision], job: Job) -> list[str]:
    """Return the columns that leak the label and are not listed under `keep`, and warn about each.

    `parts` has one `Supervision` for each label of a multi-label job, and otherwise just one.
    """
    leaks = {name: why for name, why in find_leaks(X, [y.sources for y in parts]).items() if name not in job.keep}
    for name, reason in leaks.items():
        warn(f"The column {name!r} {reason}, so it is left out. If new rows have it too, pass --keep {name}.")
    return list(leaks)
