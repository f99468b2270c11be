"""Define `Job`, the settings of a run. Each field is a key of the job file, and most have a flag of the same name."""

import unicodedata
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from dimly.errors import DimlyError, did_you_mean
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.multilabel import WeakMultiLabelClassifier
from dimly.estimators.tuning import check_tuning_installed
from dimly.files.cells import as_text
from dimly.files.image_folder import image_table, is_image_folder
from dimly.files.options import ReadOptions
from dimly.files.readers import read_table
from dimly.files.table import Table
from dimly.jobs.keys import Keys, Names, ReadKeys, Toml, Value, parse_loss
from dimly.jobs.spec import FileSpec, SourceSpec
from dimly.supervision.target import NO_LABEL, MultiLabelTarget, Target, single_label_target


class ModelKeys(Keys):
    """The job's `[model]` table, which holds the estimator's parameters. None keeps a parameter's default."""

    model: str | None = None
    principle: str | None = None
    unlabelled: str | None = None
    covariance: str | None = None
    loss: str | Toml | None = None
    alpha: float | str | None = None
    max_iter: int | None = None
    embed: bool | str | None = None
    effort: str | None = None
    images: Names | Toml | None = None
    order: list[Any] | None = None
    other: Value | None = None
    multi_label: bool = False
    empty: Value | None = None
    tune: bool | None = None

    @model_validator(mode="after")
    def _tuning_implies_embedding(self) -> Self:
        """Turn `embed` on if `tune` is set."""
        if self.tune and not self.embed:
            self.embed = True
        return self


class GoalKeys(Keys):
    """The job's `[goal]` table, which sets one of three goals.

    `certify` is an accuracy to certify. `accept` is a share of the rows to accept `at` an accuracy. `within` is the
    margin of error for the precision and recall `of` a class.
    """

    certify: float | None = None
    accept: float | None = None
    at: float | None = None
    within: float | None = None
    of: Value | None = None

    @property
    def chosen_goals(self) -> Toml:
        """The goal keys that are set, out of `certify`, `accept` and `within`, with their values."""
        return self.model_dump(exclude_none=True, exclude={"at", "of"})


class Job(Keys):
    """All the settings of a run: the data, the sources, the model and the goal.

    In memory, paths are relative to the working directory. In a job file, they are relative to that file's folder.
    """

    data: str | None = None
    batches: Names = []
    measured_from: int = 0
    margins: str | None = None
    id: Names = []
    stable_ids: bool = False
    ignore: Names = []
    keep: Names = []
    by: Names = []
    accuracy: float | None = None
    focus: Value | None = None
    classes: list[Any] | None = None
    added_classes: Names = []
    answers: Names = []
    record: str | None = None
    seed: int = 0
    diagnose: bool = True
    skip_unmatched: bool = False
    rename: dict[str, str] = {}
    where: dict[str, Value] = {}
    read: ReadKeys = ReadKeys()
    model: ModelKeys = ModelKeys()
    goal: GoalKeys = GoalKeys()
    columns: Toml = {}
    source: list[SourceSpec] = []

    def model_post_init(self, context: Any) -> None:
        """Add the `other` class to the declared classes, and pass those on to sources that declare none."""
        self.classes = self._with_other(self.classes)
        for spec in self.source:
            spec.classes = self._with_other(spec.classes or self.classes)

    def _with_other(self, classes: list[Any] | None) -> list[Any] | None:
        """Return a non-empty list of classes with the `other` class added, if the job has one."""
        return [*classes, self.other] if classes and self.other not in (None, *map(as_text, classes)) else classes

    def with_keys(self, **keys: Any) -> "Job":
        """Return a shallow copy of the job with the given keys replaced. The values are not validated."""
        return self.model_copy(update=keys)

    def as_table(self) -> Toml:
        """Return the job as a dictionary for TOML, without default values or the classes that sources inherit."""
        sources = [
            {key: value for key, value in spec.as_table().items() if (key, value) != ("classes", self.classes)}
            for spec in self.source
        ]
        return self.model_dump(exclude_defaults=True, exclude={"source"}) | {"source": sources}

    @property
    def input_paths(self) -> list[Path]:
        """The paths of the files that the job reads: data, batches, margins, answers and sources."""
        return [
            Path(name)
            for name in (self.data, *self.batches, self.margins, *self.answers, *(spec.path for spec in self.source))
            if name
        ]

    @property
    def order(self) -> list[str] | None:
        """The classes in their order, as text, or None if the classes are not ordered."""
        return None if self.model.order is None else list(map(as_text, self.model.order))

    @property
    def other(self) -> str | None:
        """The name of the catch-all class for rows that fit no other class, or None."""
        return None if self.model.other is None else unicodedata.normalize("NFC", as_text(self.model.other).strip())

    @property
    def target(self) -> Target:
        """The kind of prediction: one class, one of several ordered classes, or several labels for each row."""
        if self.model.multi_label:
            return MultiLabelTarget(empty=NO_LABEL if self.model.empty is None else as_text(self.model.empty))
        return single_label_target((), self.order or ())

    @property
    def parameters(self) -> Toml:
        """The estimator parameters that the job sets, with the seed as `random_state`."""
        return self.model.model_dump(exclude_none=True, exclude={"multi_label"}) | {"random_state": self.seed}

    @property
    def diagnosis_options(self) -> Toml:
        """The keyword arguments for `diagnose`: the target `accuracy` and the `focus` class, where they are set."""
        focus = self.focus if self.goal.of is None else self.goal.of
        aims = {"accuracy": self.goal.at or self.accuracy, "focus": None if focus is None else as_text(focus)}
        return {name: value for name, value in aims.items() if value is not None}

    def check_goal(self, classes: list[str]) -> None:
        """Raise DimlyError if the target accuracy, the focus class or the goal is invalid or conflicts with a flag."""
        goal = self.goal.chosen_goals
        if (self.diagnosis_options or goal) and (self.model.multi_label or not self.diagnose):
            aim = f"--{min(self.diagnosis_options)}" if self.diagnosis_options else "[goal]"
            conflicting = "--multi-label" if self.model.multi_label else "--no-diagnose"
            raise DimlyError(f"{aim} does not go with {conflicting}. Leave one of them out.")
        for name, share in (goal | {"accuracy": self.accuracy, "at": self.goal.at}).items():
            if share is not None and not 0 < share < 1:
                raise DimlyError(f"{name} = {share:g} must be above 0 and below 1. Write it as 0.95.")
        if (focus := self.diagnosis_options.get("focus")) not in (None, *classes):
            raise DimlyError(f"--focus {focus} is not a class. {did_you_mean(focus, classes)}")
        if len(goal) > 1 or ("within" in goal and focus is None):
            raise DimlyError(
                "[goal] takes one of certify, accept and within, and the last needs its class as 'of'. Correct it."
            )

    def make_classifier(self, may_tune: bool = False) -> WeakClassifier | WeakMultiLabelClassifier:
        """Return an unfitted estimator with the job's parameters.

        Fine-tuning is slow, so it stays off unless `may_tune` is set, which is only for a fit whose model is delivered.
        """
        if self.model.tune:
            check_tuning_installed()
        if isinstance(target := self.target, MultiLabelTarget):
            if unsuited := set(self.parameters) - set(WeakMultiLabelClassifier().get_params()):
                raise DimlyError(f"{min(unsuited)} does not go with --multi-label. Leave one of them out.")
            return WeakMultiLabelClassifier(**self.parameters | {"empty": target.empty})
        if self.model.empty is not None:
            raise DimlyError("--empty names the answer for no label at all, so it needs --multi-label.")
        parameters: Toml = self.parameters | {
            "loss": parse_loss(self.model.loss or "log"),
            "order": self.order,
            "other": self.other,
            "tune": bool(self.model.tune and may_tune),
        }
        return WeakClassifier(**parameters)

    @property
    def images(self) -> list[str]:
        """The names of the image columns."""
        return list(self.model.images or ())

    @property
    def is_partitioned(self) -> bool:
        """Whether DATA is a folder of Parquet files, and not a single file or a folder of images."""
        return bool(self.data) and Path(str(self.data)).is_dir() and not is_image_folder(self.data)

    def load_table(self, name: str, spec: FileSpec | None = None) -> Table:
        """Read DATA, or the file of the source `spec`, matching column names to the job's regardless of case."""
        table = image_table(Path(name)) if is_image_folder(name) else read_table(name, self.read_options(spec))
        if spec is not None:
            return table.with_case_of(spec.columns_named(in_own_file=True))
        return self.match_column_case(table)

    def match_column_case(self, table: Table) -> Table:
        """Return DATA with its columns renamed to the job's spelling, where they differ only in case."""
        named = [name for source in self.source for name in source.columns_named(in_own_file=False)]
        return table.with_case_of([*self.id, *self.ignore, *self.keep, *self.by, *self.columns, *self.images, *named])

    def read_options(self, spec: FileSpec | None = None) -> ReadOptions:
        """Return the options for reading DATA, or the file of the source `spec`.

        If the job has DATA or margins, a source's file inherits only the encoding, the decimal mark and the date order.
        """
        keys = self.read.as_table()
        if spec is not None and (self.data or self.margins):
            keys = {key: value for key, value in keys.items() if key in ("encoding", "decimal", "dates")}
        where = {name: as_text(value) for name, value in self.where.items()}
        return ReadOptions(**keys | ({} if spec is None else spec.read.as_table()), where=where)
