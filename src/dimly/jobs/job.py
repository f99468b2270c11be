"""The job file: everything that a run needs, as TOML."""

import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from dimly.errors import DimlyError, check_choice
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.multilabel import WeakMultiLabelClassifier
from dimly.files.cells import as_text
from dimly.files.delimited import as_utf8
from dimly.files.image_folder import image_table, is_image_folder
from dimly.files.options import ReadOptions
from dimly.files.readers import first_bytes, read_table
from dimly.files.table import KINDS, Table
from dimly.jobs.schema import SOURCES, JobKeys, LossKeys, ModelKeys, ReadKeys, Spec
from dimly.kinds.by_label import NO_LABEL, labels_in
from dimly.simplex.losses import CostWeighted, ProperLoss, Tsallis, as_loss

KEPT_KEYWORDS = "kept_keywords.csv"
_COLUMN_KEYS = ("column", "columns", "group", "size", "weight", "confidence", "total", "class_column", "value_column")


@dataclass
class Job:
    """Paths are relative to the working folder here, and to the job file's own folder in the file."""

    data: str | None = None
    margins: str | None = None
    id: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    by: list[str] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    seed: int = 0
    diagnose: bool = True
    skip_unmatched: bool = False
    rename: dict[str, str] = field(default_factory=dict)
    where: Spec = field(default_factory=dict)
    read: Spec = field(default_factory=dict)
    model: Spec = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    source: list[Spec] = field(default_factory=list)

    @property
    def inputs(self) -> list[Path]:
        files = (self.data, self.margins, *self.answers, *(spec.get("file") for spec in self.source))
        return [Path(name) for name in files if name]

    def add_kept_keywords(self, folder: Path) -> None:
        """Those that were kept in a review of this folder."""
        path = folder / KEPT_KEYWORDS
        if path.exists() and path.resolve() not in [one.resolve() for one in self.inputs]:
            self.source.append({"kind": "keywords", "file": str(path)})

    def classifier(self) -> WeakClassifier | WeakMultiLabelClassifier:
        parameters = {key: value for key, value in self.parameters.items() if key != "multi_label"}
        if self.is_multi_label:
            if unsuited := set(parameters) - set(WeakMultiLabelClassifier().get_params()):
                raise DimlyError(f"{min(unsuited)} does not go with --multi-label. Leave one of them out.")
            parameters["empty"] = self.empty
            return WeakMultiLabelClassifier(**parameters)
        if "empty" in parameters:
            raise DimlyError("--empty names the answer for no label at all, so it needs --multi-label.")
        parameters |= {"loss": loss_in(self.model.get("loss", "log")), "order": self.order}
        return WeakClassifier(**parameters)

    @property
    def is_multi_label(self) -> bool:
        return bool(self.model.get("multi_label"))

    @property
    def empty(self) -> str:
        return as_text(self.model.get("empty", NO_LABEL))

    @property
    def order(self) -> list[str] | None:
        return list(map(as_text, self.model["order"])) if "order" in self.model else None

    def as_one_set(self, answer: str) -> str:
        """Several labels in one spelling, so that "b|a" is "a|b"."""
        return "|".join(sorted(set(map(str, labels_in(answer, self.empty))) - {""})) or self.empty

    @property
    def parameters(self) -> Spec:
        return self.model | {"random_state": self.seed}

    @property
    def images(self) -> list[str]:
        images = self.model.get("images")
        return names_in(list(images) if isinstance(images, dict) else images)

    @property
    def is_partitioned(self) -> bool:
        return bool(self.data) and Path(str(self.data)).is_dir() and not is_image_folder(self.data)

    def settle_image_folder(self, is_labelled: bool) -> None:
        if is_image_folder(self.data):
            self.id, self.model = self.id or ["file"], {"images": ["image"]} | self.model
            if is_labelled and all(spec.get("column") != "folder" for spec in self.source):
                self.source.append({"kind": "labels", "column": "folder"})
            self.ignore += ["folder"] * (not is_labelled)

    def table(self, name: str, spec: Spec | None = None) -> Table:
        table = image_table(Path(name)) if is_image_folder(name) else read_table(name, self.options(spec))
        return table.spelt_as(self._columns_named(spec))

    def _columns_named(self, spec: Spec | None) -> list[str]:
        """Those that the job expects in a source's file, or in DATA."""
        names = [] if spec else [*self.id, *self.ignore, *self.by, *self.columns, *self.images]
        for one in [spec] if spec else self.source:
            for key in _COLUMN_KEYS if spec or "file" not in one else ("group",):
                value = list(one[key].values()) if isinstance(one.get(key), dict) else one.get(key)
                names += names_in(value) if isinstance(value, str | list) else []
        return names

    def options(self, spec: Spec | None = None) -> ReadOptions:
        """How to read the data, or a source's file. Only the conventions of writing carry over to those."""
        where = {name: as_text(value) for name, value in self.where.items()}
        if spec is None:
            return ReadOptions(**self.read, where=where)
        shared = {
            key: value
            for key, value in self.read.items()
            if key in ("encoding", "decimal", "dates") or not (self.data or self.margins)
        }
        return ReadOptions(**shared | spec.get("read", {}), where=where)

    def as_toml(self, folder: Path) -> str:
        content = {key: value for key, value in vars(self).items() if value not in (None, [], {})}
        return tomli_w.dumps(_with_paths(content, lambda name: Path(_relative(name, folder)).as_posix()))


def _relative(name: str, folder: Path) -> str:
    try:
        return os.path.relpath(Path(name).resolve(), folder.resolve())
    except ValueError:
        return str(Path(name).resolve())


def _with_paths(content: Spec, change: Any) -> Spec:
    content = content | {key: change(content[key]) for key in ("data", "margins") if key in content}
    sources = [spec | ({"file": change(spec["file"])} if "file" in spec else {}) for spec in content.get("source", [])]
    content |= {"answers": list(map(change, content["answers"]))} if "answers" in content else {}
    model = content.get("model", {})
    if isinstance(embed := model.get("embed"), str) and any(Path(one).is_dir() for one in (embed, change(embed))):
        content["model"] = model | {"embed": change(embed)}
    return content | {"source": sources}


def read_job(path: Path) -> Job:
    first_bytes(path)
    try:
        content = tomllib.loads(as_utf8(path, None)[0].decode())
    except tomllib.TOMLDecodeError as error:
        raise DimlyError(f"{path} is not valid TOML: {error}. Correct it there.") from error
    JobKeys.check(content, str(path))
    ReadKeys.check(content.get("read", {}), f"{path}, [read]")
    ModelKeys.check(content.get("model", {}), f"{path}, [model]")
    for name, kind in content.get("columns", {}).items():
        check_choice(f"{path}, [columns]: {name}", kind, KINDS)
    for number, spec in enumerate(content.get("source", []), start=1):
        where = f"{path}, source {number}"
        if not isinstance(spec, dict):
            raise DimlyError(f"{where} is not a table. Begin each source with [[source]].")
        check_choice(f"{where}: kind", spec.get("kind"), SOURCES)
        SOURCES[spec["kind"]].check(spec, where)
        ReadKeys.check(spec.get("read", {}), f"{where}, read")
    if images := [name for name, kind in content.get("columns", {}).items() if kind == "image"]:
        content["model"] = {"images": images} | content.get("model", {})
    content |= {key: names_in(content[key]) for key in ("id", "ignore", "by", "answers") if key in content}
    return Job(**_with_paths(content, lambda name: _relative(str(path.parent / name), Path.cwd())))


def names_in(value: Any) -> list[str]:
    return [] if value is None else [value] if isinstance(value, str) else [str(name) for name in value]


def loss_in(value: Any) -> ProperLoss:
    """A loss from its name, `{tsallis = q}`, or `{costs = {...}, base = ...}`."""
    if not isinstance(value, dict):
        return as_loss(value)
    LossKeys.check(value, "loss")
    if "costs" in value:
        return CostWeighted(value["costs"], loss_in(value.get("base", "log")))
    return Tsallis(value.get("tsallis", 1))
