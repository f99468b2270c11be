"""Convert between a `Job` and its TOML file."""

import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli_w

from dimly.checking.record import KEPT_KEYWORDS, RECORD
from dimly.errors import DimlyError, check_choice, short_repr
from dimly.estimators.base import CHOICES
from dimly.files.exports.tools import FORMATS
from dimly.files.readers import read_text
from dimly.files.table import KINDS
from dimly.jobs.job import GoalKeys, Job, ModelKeys
from dimly.jobs.keys import Keys, ReadKeys, Toml
from dimly.jobs.sources import SOURCES
from dimly.jobs.spec import ExportSpec, FileSpec, SourceSpec


def read_job(path: Path) -> Job:
    """Read a job file, and make its paths relative to the working directory."""
    try:
        content = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise DimlyError(f"{path} is not valid TOML: {error}. Correct it there.") from error
    job = parse_job(content, str(path))
    if job.record is None and path.name == "job.toml" and (path.parent / "model.dimly").exists():
        # An old folder without a record. Its kept keywords are imported with its answers, and not as a source.
        job.record, job.source = RECORD, [spec for spec in job.source if spec.path != Path(KEPT_KEYWORDS)]
    return with_paths(job, lambda name: relative_path(path.parent / name, Path.cwd()))


def as_toml(job: Job, folder: Path) -> str:
    """Return the job as TOML text, with its paths relative to `folder`."""
    return tomli_w.dumps(with_paths(job, lambda name: Path(relative_path(Path(name), folder)).as_posix()).as_table())


def parse_job(content: Toml, where: str = "the job") -> Job:
    """Validate a parsed TOML table and return it as a `Job`. `where` names its origin in error messages."""
    tables: Toml = {}
    for key, keys in (("read", ReadKeys), ("model", ModelKeys), ("goal", GoalKeys)):
        if key in content:
            tables[key] = _parse_table(keys, content[key], f"{where}, [{key}]")
    if isinstance(sources := content.get("source"), list):
        tables["source"] = [
            _parse_source(table, f"{where}, source {number}") for number, table in enumerate(sources, start=1)
        ]
    job = Job.parsed(content | tables, where)
    for name, kind in job.columns.items():
        check_choice(f"{where}, [columns]: {name}", kind, KINDS)
    for name, choices in CHOICES.items():
        if (value := getattr(job.model, name)) is not None:
            check_choice(f"{where}: {name}", value, choices)
    job.model.images = job.model.images or [name for name, kind in job.columns.items() if kind == "image"] or None
    return job


def _parse_table(keys: type[Keys], table: Any, where: str) -> Any:
    """Validate a nested TOML table, and return it as an instance of `keys`."""
    if not isinstance(table, dict):
        raise DimlyError(f"{where} is {short_repr(table)}. Give a table.")
    # In TOML, a key that is written below a table's heading belongs to that table.
    if stray := [key for key in table if key in Job.model_fields and key not in keys.model_fields]:
        raise DimlyError(f"{where}: the key {short_repr(stray[0])} belongs at the top. Move it above the first table.")
    return keys.parsed(table, where)


def _parse_source(table: Any, where: str) -> SourceSpec:
    """Validate one `[[source]]` table, and return the `SourceSpec` of its kind."""
    if not isinstance(table, dict):
        raise DimlyError(f"{where} is not a table. Begin each source with [[source]].")
    check_choice(f"{where}: kind", table.get("kind"), SOURCES)
    read = {"read": _parse_table(ReadKeys, table["read"], f"{where}, read")} if "read" in table else {}
    spec: SourceSpec = _parse_table(SOURCES[table["kind"]], table | read, where)
    if isinstance(spec, ExportSpec) and spec.format is not None:
        check_choice(f"{where}: format", spec.format, FORMATS)
    for keys in map(str.split, spec.required_keys):
        if not any(map(table.get, keys)):
            raise DimlyError(f"{where}: {spec.kind} needs the key {' or '.join(map(short_repr, keys))}. Add it.")
    return spec


def relative_path(path: Path, folder: Path) -> str:
    """Return `path` relative to `folder`, or as an absolute path if the two are on different drives."""
    try:
        return os.path.relpath(path.resolve(), folder.resolve())
    except ValueError:
        return str(path.resolve())


def with_paths(job: Job, change: Callable[[str], str]) -> Job:
    """Return a copy of the job with `change` applied to every path."""
    job = job.model_copy(deep=True)
    job.data, job.margins, job.record = (name and change(name) for name in (job.data, job.margins, job.record))
    job.answers, job.batches = list(map(change, job.answers)), list(map(change, job.batches))
    for spec in job.source:
        if isinstance(spec, FileSpec):
            spec.file = spec.file and change(spec.file)
    if isinstance(embed := job.model.embed, str) and any(Path(name).is_dir() for name in (embed, change(embed))):
        job.model.embed = change(embed)
    return job


def has_default_layout(path: Path) -> bool:
    """Return whether a job file is exactly as dimly writes it, so that rewriting it loses no comments or layout."""
    text = path.read_text("utf-8", "replace")
    try:
        return tomli_w.dumps(tomllib.loads(text)) == text
    except tomllib.TOMLDecodeError:
        return False
