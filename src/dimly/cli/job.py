"""The job file: everything that a run needs, as TOML."""

import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from dimly.errors import DimlyError, check_choice, shown, suggestion
from dimly.files.delimited import as_utf8
from dimly.files.options import ReadOptions
from dimly.files.readers import first_bytes
from dimly.files.table import KINDS
from dimly.simplex.losses import CostWeighted, ProperLoss, Tsallis, as_loss

Spec = dict[str, Any]
Keys = dict[str, tuple[type, ...]]
_TEXT, _NAMES, _TABLE, _FLAG = (str,), (str, list), (dict,), (bool,)
_NUMBER, _VALUE = (int, float), (str, int, bool)
_NUMBER_OR_COLUMN, _BY_CLASS = (int, float, str), (list, dict)
_TYPE_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}

_JOB: Keys = {
    **{
        "data": _TEXT,
        "margins": _TEXT,
        "id": _NAMES,
        "ignore": _NAMES,
        "seed": (int,),
        "diagnose": _FLAG,
        "by": _NAMES,
    },
    **{
        "skip_unmatched": _FLAG,
        "rename": _TABLE,
        "read": _TABLE,
        "model": _TABLE,
        "columns": _TABLE,
        "source": (list,),
    },
}
_READ: Keys = dict.fromkeys(("encoding", "separator", "decimal", "dates", "sheet"), _TEXT)
_READ |= {"header": (int,), "totals_row": _FLAG}
_MODEL: Keys = dict.fromkeys(("model", "principle", "unlabelled", "covariance"), _TEXT)
_MODEL |= {"loss": (str, dict), "alpha": _NUMBER_OR_COLUMN, "max_iter": (int,)}
_COMMON: Keys = {"kind": _TEXT, "name": _TEXT, "classes": (list,), "weight": _NUMBER_OR_COLUMN, "loss": (str, dict)}
_FILE: Keys = {"file": _TEXT, "read": _TABLE}
_TALLIES: Keys = _FILE | {
    "group": _NAMES,
    "columns": (list,),
    "total": _TEXT,
    "class_column": _TEXT,
    "value_column": _TEXT,
}
_OUTCOME: Keys = {"column": _TEXT, "positive": _VALUE, "negative": _VALUE, "missing": _VALUE}
SOURCES: dict[str, Keys] = {
    "labels": {"column": _TEXT, "noise": (int, float, str, list, dict), "missing": _VALUE},
    "candidates": {"column": _TEXT, "columns": _BY_CLASS, "missing": _VALUE},
    "excluded": {"column": _TEXT, "columns": _BY_CLASS, "missing": _VALUE},
    "coarse": {"column": _TEXT, "parents": _TABLE},
    "votes": _FILE
    | {"format": _TEXT, "item": _NAMES, "annotator": _TEXT, "label": _TEXT, "missing": _VALUE, "columns": (list,)},
    "positives": _OUTCOME | {"prior": _NUMBER},
    "soft": {"columns": _BY_CLASS},
    "intervals": _FILE | {"lower": _TABLE, "upper": _TABLE, "group": _NAMES},
    "proportions": _TALLIES | {"sample_size": _NUMBER_OR_COLUMN, "rest": _TEXT},
    "counts": _TALLIES | {"noise_sd": _NUMBER_OR_COLUMN, "totals": (bool, int, float, str), "rest": _TEXT},
    "presence": _FILE
    | _OUTCOME
    | {"group": _NAMES, "size": _TEXT, "columns": _BY_CLASS}
    | dict.fromkeys(("sensitivity", "specificity", "dependence"), _NUMBER_OR_COLUMN),
    "balance": {"shares": _TABLE},
    "unlabelled": {"column": _TEXT},
    "allowed": {"group": _NAMES, "sets": _TABLE},
}
# Each source needs one key from each of these groups.
_REQUIRED: dict[str, list[tuple[str, ...]]] = {
    **{kind: [("column",)] for kind in ("labels", "positives")},
    **{kind: [("column", "columns")] for kind in ("candidates", "excluded", "presence")},
    **{kind: [("file",)] for kind in ("proportions", "counts")},
    "coarse": [("column",), ("parents",)],
    "votes": [("file", "columns")],
    "soft": [("columns",)],
    "intervals": [("lower", "upper")],
    "balance": [("shares",)],
    "allowed": [("group",), ("sets",), ("classes",)],
}


@dataclass
class Job:
    """Paths are relative to the working folder here, and to the job file's own folder in the file."""

    data: str | None = None
    margins: str | None = None
    id: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    by: list[str] = field(default_factory=list)
    seed: int = 0
    diagnose: bool = True
    skip_unmatched: bool = False
    rename: dict[str, str] = field(default_factory=dict)
    read: Spec = field(default_factory=dict)
    model: Spec = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    source: list[Spec] = field(default_factory=list)

    @property
    def inputs(self) -> list[Path]:
        return [Path(name) for name in (self.data, self.margins, *(spec.get("file") for spec in self.source)) if name]

    def options(self, spec: Spec | None = None) -> ReadOptions:
        """How to read the data, or a source's file. Only the conventions of writing carry over to those."""
        if spec is None:
            return ReadOptions(**self.read)
        shared = {
            key: value
            for key, value in self.read.items()
            if key in ("encoding", "decimal", "dates") or not (self.data or self.margins)
        }
        return ReadOptions(**shared | spec.get("read", {}))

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
    return content | {"source": sources}


def read_job(path: Path) -> Job:
    first_bytes(path)
    try:
        content = tomllib.loads(as_utf8(path, None)[0].decode())
    except tomllib.TOMLDecodeError as error:
        raise DimlyError(f"{path} is not valid TOML: {error}. Correct it there.") from error
    _check(content, _JOB, str(path))
    _check(content.get("read", {}), _READ, f"{path}, [read]")
    _check(content.get("model", {}), _MODEL, f"{path}, [model]")
    _check(content.get("rename", {}), dict.fromkeys(content.get("rename", {}), _TEXT), f"{path}, [rename]")
    for name, kind in content.get("columns", {}).items():
        check_choice(f"{path}, [columns]: {name}", kind, KINDS)
    for number, spec in enumerate(content.get("source", []), start=1):
        where = f"{path}, source {number}"
        if not isinstance(spec, dict):
            raise DimlyError(f"{where} is not a table. Begin each source with [[source]].")
        check_choice(f"{where}: kind", spec.get("kind"), SOURCES)
        _check(spec, _COMMON | SOURCES[spec["kind"]], where)
        _check(spec.get("read", {}), _READ, f"{where}, read")
        for keys in _REQUIRED.get(spec["kind"], []):
            if not any(spec.get(key) for key in keys):
                raise DimlyError(f"{where}: {spec['kind']} needs the key {' or '.join(map(shown, keys))}. Add it.")
    content |= {key: names_in(content[key]) for key in ("id", "ignore", "by") if key in content}
    return Job(**_with_paths(content, lambda name: _relative(str(path.parent / name), Path.cwd())))


def _check(table: Spec, keys: Keys, where: str) -> None:
    for key, value in table.items():
        if key not in keys and key in _JOB:
            raise DimlyError(f"{where}: the key {shown(key)} belongs at the top. Move it above the first table.")
        if key not in keys:
            raise DimlyError(f"{where}: the key {shown(key)} is unknown. {suggestion(key, keys)}")
        if type(value) not in keys[key]:
            kinds = " or ".join(_TYPE_NAMES[kind] for kind in keys[key] if kind is not int or float not in keys[key])
            raise DimlyError(f"{where}: {key} = {shown(value)}. Give {kinds}.")


def names_in(value: Any) -> list[str]:
    return [] if value is None else [value] if isinstance(value, str) else [str(name) for name in value]


def loss_in(value: Any) -> ProperLoss:
    """A loss from its name, `{tsallis = q}`, or `{costs = {...}, base = ...}`."""
    if not isinstance(value, dict):
        return as_loss(value)
    _check(value, {"tsallis": _NUMBER, "costs": _TABLE, "base": (str, dict)}, "loss")
    if "costs" in value:
        _check(value["costs"], dict.fromkeys(value["costs"], _NUMBER), "costs")
        return CostWeighted(value["costs"], loss_in(value.get("base", "log")))
    return Tsallis(value.get("tsallis", 1))
