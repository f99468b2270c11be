"""Implements `dimly cluster`: finds classes in an unlabelled table, names them, and publishes the result."""

import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dimly.checking.events import Copy, digest_of
from dimly.checking.record import RECORD, Record
from dimly.diagnosis.clusters.diagnosis import ClusterDiagnosis
from dimly.diagnosis.clusters.naming import make_names_unique
from dimly.diagnosis.diagnose import diagnose
from dimly.errors import DimlyError, format_count, format_list, recorded_warnings, shell_join, warn
from dimly.estimators.clustering import WeakClustering
from dimly.files.writing import csv_bytes, write_durably
from dimly.jobs.assembly import build_features, build_supervision
from dimly.jobs.dataset import Dataset, locating_errors
from dimly.jobs.job import Job
from dimly.jobs.result import Result
from dimly.jobs.stamps import file_fingerprint
from dimly.labelling.budget import Budget, LimitReached
from dimly.labelling.chat import ChatModel
from dimly.labelling.columns import main_text_column
from dimly.labelling.naming import ClusterNamer
from dimly.labelling.questions import Questions
from dimly.labelling.quote import Quote
from dimly.progress import logger
from dimly.project.command_context import CommandContext
from dimly.project.estimating import stage_outdated_estimates
from dimly.project.names import CLASSES, REPORT
from dimly.project.outputs import write_fit, write_summary
from dimly.project.status import input_fingerprints
from dimly.report.page import write_report

# The number of example texts for each class in classes.csv, and the maximum length of each.
_EXAMPLES, _EXAMPLE_CHARACTERS = 3, 300


class NamingOptions(NamedTuple):
    """The settings for naming clusters with a language model.

    In a dry run, `llm` may be only the model's name. `columns` are the text columns to send, from `--text`.
    """

    llm: ChatModel | str
    budget: Budget
    max_tokens: int
    columns: list[str]


class ClusterRun:
    """One run of `dimly cluster` on a project folder.

    The constructor finds the clusters, but sends and writes nothing. Then call `quote` for a dry run, or `publish`.
    """

    def __init__(
        self, context: CommandContext, job: Job, n_clusters: int | str, balance: Any, naming: NamingOptions | None
    ) -> None:
        context.check_not_overwritten(job)
        self.context, self.job, self.naming, self.record = context, job, naming, Record(context.path / RECORD)
        self._file_stamps = {path: file_fingerprint(path) for path in job.input_paths}
        with recorded_warnings() as warnings_so_far:
            self.dataset = dataset = Dataset(job, history=self.record.read())
            y = build_supervision(dataset) if job.source else None
            self.X, self.kinds = build_features(dataset)
            if self.X is None:
                raise DimlyError(f"{job.data} has no feature to cluster by. Ignore fewer columns.")
            context.listener.table_read(dataset, self.kinds, None)
            texts = {name: dataset.table.text(name) for name, kind in self.kinds.items() if kind == "text"}
            if naming and (unusable := [name for name in naming.columns if name not in texts]):
                raise DimlyError(
                    f"--text names {format_list(unusable)}, which is ignored or used otherwise. Leave one out."
                )
            self._texts_to_send = (
                {name: texts[name] for name in (naming.columns or [main_text_column(texts, str(job.data))])}
                if naming
                else {}
            )
            logger.info("Clustering")
            with locating_errors(dataset.table):
                self.model = WeakClustering(n_clusters, balance, **job.parameters).fit(self.X, y)
            self.diagnosis: ClusterDiagnosis = diagnose(self.model, self.X)
            self._warnings = warnings_so_far()

    def _namer(self, llm: ChatModel | str) -> ClusterNamer:
        """Return a `ClusterNamer` that shows the language model the typical texts of each cluster."""
        typical = self.diagnosis.typical.groupby("cluster")["row"].agg(list)
        examples = [
            Questions.of({name: cells[typical[cluster]] for name, cells in self._texts_to_send.items()}).texts
            for cluster in self.diagnosis.classes["cluster"]
        ]
        return ClusterNamer(llm if isinstance(llm, str) else llm.name, list(self._texts_to_send), examples, self.record)

    def quote(self, naming: NamingOptions) -> Quote:
        """Return a quote with the prompt and the maximum cost of naming the clusters."""
        where = "at the --endpoint" if isinstance(naming.llm, str) else f"at {naming.llm.host}"
        return self._namer(naming.llm).quote(naming.budget, naming.max_tokens, where)

    def publish(self) -> Result:
        """Name the classes, replace the folder's results with the clustering, and return the result.

        The folder's job and record are kept for the next fit. If the language model failed, its error is raised after
        the results are written.
        """
        context, diagnosis, naming_error = self.context, self.diagnosis, None
        if self.naming is not None and isinstance(llm := self.naming.llm, ChatModel):
            context.listener.note(self.quote(self.naming).columns_sentence)
            naming_error = self._apply_names(namer := self._namer(llm), namer.ask(llm, self.naming.budget))
        with context.publishing() as (stage, take_lock):
            take_lock()
            path = self._classes_path()
            if "text" in self.kinds.values():
                advice = f"Next: edit {path}. Rename, add or delete classes. To merge two, give them the same name."
                diagnosis.judgement = replace(diagnosis.judgement, advice=[advice])
            write_report(diagnosis, stage / REPORT, title=self.dataset.table.path.name)
            stage_outdated_estimates(context.path, None, stage)
            summary = write_fit(self.model, self.dataset, self.X, self.kinds, stage, np.zeros(len(self.X), dtype=bool))
            summary |= diagnosis.judgement.summary() | {
                "warnings": self._warnings,
                "cluster_sizes": diagnosis.clusters["rows"].tolist(),
                "next_command": self._next_command(path),
                "inputs": input_fingerprints(context.path, None, self._file_stamps, self.record.read()),
            }
            result = Result(self.model, diagnosis, summary, [*write_summary(summary, stage), path.name])
            self._write_classes(path)
        context.listener.finished(result)
        if naming_error is not None:
            raise naming_error
        return result

    def _apply_names(self, namer: ClusterNamer, replies: list[tuple[str, str] | None]) -> DimlyError | None:
        """Replace the phrase-based class names with the language model's, and return any error that stopped it.

        A class without a reply keeps its name. Reaching the user's own limit is only a warning.
        """
        classes = self.diagnosis.classes
        fallbacks = classes[["class", "description"]].itertuples(index=False)
        names, descriptions = zip(
            *(reply or fallback for reply, fallback in zip(replies, fallbacks, strict=True)), strict=True
        )
        self.diagnosis.classes = classes.assign(**{"class": make_names_unique(names), "description": descriptions})
        assert self.naming is not None
        self.context.listener.note(f"Naming the classes took {self.naming.budget}.")
        fallback_note = (
            f"{format_count(replies.count(None), 'class name')} came from phrases instead. No reply is lost."
        )
        if namer.stopped is not None and not isinstance(namer.stopped, LimitReached):
            return DimlyError(f"{namer.stopped.message} {fallback_note}")
        if None in replies:
            warn(f"{namer.stopped.message if namer.stopped else 'Some replies held no name.'} {fallback_note}")
        return None

    def _classes_path(self) -> Path:
        """Return the path of `classes.csv`, or a numbered alternative if that file was edited or is a job's input."""
        history, folder = self.record.read(), self.context.path
        in_use = [path.resolve() for path in (self.context.job.input_paths if self.context.job else ())]

        def is_free(path: Path) -> bool:
            """Return whether the file can be written without losing the user's edits."""
            written = [copy.digest for copy in history.copies[path.name]]
            return not path.exists() or (digest_of(path.read_bytes()) in written and path.resolve() not in in_use)

        numbered = (folder / f"{Path(CLASSES).stem}-{number}.csv" for number in count(2))
        if is_free(folder / CLASSES):
            return folder / CLASSES
        path = next(filter(is_free, numbered))
        warn(f"{folder / CLASSES} has been edited or is in use, so it is kept. The new classes are in {path}.")
        return path

    def _write_classes(self, path: Path) -> None:
        """Write the classes with a few examples each, and record the file's digest so that edits can be detected."""
        classes = self.diagnosis.classes
        examples = [
            " // ".join(" ".join(text.split())[:_EXAMPLE_CHARACTERS] for text in texts[:_EXAMPLES])
            for texts in classes["examples"]
        ]
        data = csv_bytes([classes.columns, *classes.assign(examples=examples).to_numpy().tolist()])
        with self.record.appending() as history:
            history.add(Copy(path.name, digest_of(data), time.time()))
        write_durably(path, data)

    def _next_command(self, classes: Path) -> str | None:
        """Return the `dimly fit --describe` command that trains on these classes with this run's column options.

        Return None if there is no text column, since descriptions only work on text.
        """
        job, flags = self.job, list[object]()
        for flag, values in {
            "--id": job.id,
            "--ignore": job.ignore,
            "--where": [f"{name}={value}" for name, value in job.where.items()],
        }.items():
            flags += [word for value in values for word in (flag, value)]
        flags += [
            word for name, kind in job.columns.items() if kind in ("text", "category") for word in (f"--{kind}", name)
        ]
        flags += [
            word
            for name, value in job.read.as_table().items()
            if not isinstance(value, bool)
            for word in (f"--{name}", value)
        ]
        flags += ["--embed-model", job.model.embed] if isinstance(job.model.embed, str) else ["--embed"]
        command = shell_join("dimly", "fit", job.data, "--describe", classes, *flags, "--out", self.context.path)
        return command if "text" in self.kinds.values() else None
