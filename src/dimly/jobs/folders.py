"""A job on a folder of Parquet files. Its sources are built as for one file: on each, or on a row for each group."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from dimly.errors import DimlyError, shown
from dimly.features.encoder import Encoder
from dimly.files.options import ReadOptions
from dimly.files.readers import read_table
from dimly.files.table import Table
from dimly.jobs.answer_sources import phrases_and_columns
from dimly.jobs.assembly import sources_of
from dimly.jobs.dataset import Dataset, shared_columns
from dimly.jobs.job import Job, names_in
from dimly.jobs.row_sources import outcomes
from dimly.jobs.schema import Spec, takes
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups

try:
    from dimly import distributed
    from dimly.distributed.cluster import connected as connected
    from dimly.distributed.folder import path_columns
except ImportError as error:
    raise DimlyError(str(error).replace("dimly.distributed", "A folder of Parquet files")) from error


@dataclass(frozen=True)
class FileReader:
    """Features as the kinds that the first file showed, and the columns in `text` as text."""

    kinds: dict[str, str]
    text: list[str]
    by_path: dict[Path, dict[str, Any]]

    def __call__(self, path: Path) -> Any:
        table = _table_of(path, self.by_path[path]).spelt_as([*self.kinds, *self.text])
        more = {
            name: pd.Series(table.labels(name), dtype=object) for name in self.text if self.kinds.get(name) != "text"
        }
        return table.features(self.kinds).assign(**more)


def _table_of(path: Path, from_folders: dict[str, Any]) -> Table:
    table = read_table(path, ReadOptions(totals_row=False), keep_empty_rows=True)
    more = {
        name: pa.repeat(pa.scalar(value, None if value is not None else pa.string()), len(table))
        for name, value in from_folders.items()
    }
    return replace(table, columns=table.columns | more)


def _dataset(job: Job, specs: list[Spec], columns: Mapping[str, Any], groups: Groups | None = None) -> Dataset:
    arrays = {name: pa.array(values, pa.string(), from_pandas=True) for name, values in columns.items()}
    table = Table(Path(str(job.data)), arrays, max(map(len, arrays.values()), default=0), "row {}".format)
    dataset = Dataset(replace(job, source=specs, id=[], ignore=[]), table)
    dataset.known_groups, dataset.names_the_rest = groups, len(job.source) == 1
    return dataset


def _evidence(job: Job, specs: list[Spec], names: list[str], frame: Any) -> Any:
    return sum(sources_of(_dataset(job, specs, {name: frame[name] for name in names})))


def _of_groups(job: Job, spec: Spec, groups: Groups, found: Any, **spelt: str) -> Supervision:
    columns = {spec["group"][0]: groups.ids}
    if found is not None:
        columns[spec["column"]] = found.map({True: spelt["positive"], False: spelt["negative"]}).reindex(groups.ids)
    return sources_of(_dataset(job, [spec | spelt], columns, groups))[0]


def _group_source(job: Job, spec: Spec, first: Table) -> distributed.GroupSource:
    key, spelt = names_in(spec.get("group")), {}
    if "file" in spec:
        key = shared_columns(first, read_table(spec["file"], job.options(spec)), spec)
    elif "column" in spec:
        _, spelt["positive"], spelt["negative"] = outcomes(first, spec["column"], spec)
    if len(key) != 1:
        raise DimlyError(
            f"{spec['kind']} on a folder needs exactly one group column, but has {shown(key)}. Name it with --group."
        )
    return distributed.GroupSource(
        partial(_of_groups, job, spec | {"group": key}), key[0], spec["column"] if spelt else None, spelt
    )


def fit_arguments(job: Job) -> Spec:
    """The keywords of `dimly.distributed.fit`. The first file shows what each column is."""
    if job.answers:
        raise DimlyError("Answers cannot be joined to a folder. Make them a column of the files, and pass --label.")
    if job.is_multi_label or any(takes(spec, "error") for spec in job.source):
        raise DimlyError("Pairs and --multi-label need the rows in one file, and not in a folder.")
    if job.where:
        raise DimlyError("--where cannot pick rows from a folder. Give the subfolder, or the files, that you want.")
    by_path = path_columns(str(job.data))
    first = _table_of(*next(iter(by_path.items())))
    job.id = job.id or [name for name in first.names if name.lower() == "id"]
    dataset = Dataset(replace(job, id=[], ignore=job.id + job.ignore), first)
    of_groups = [spec for spec in job.source if takes(spec, "group")]
    balances = [spec for spec in job.source if takes(spec, "shares")]
    of_rows = [spec for spec in job.source if spec not in of_groups + balances]
    searches = [spec for spec in of_rows if takes(spec, "phrases")]
    of_rows = [spec for spec in of_rows if not takes(spec, "phrases")]
    if apart := [spec["kind"] for spec in of_rows if "file" in spec or takes(spec, "sentences")]:
        raise DimlyError(f"The {apart[0]} cannot be joined to a folder. Make them columns of the files.")
    dataset.job, dataset.roles, ignored = replace(dataset.job, source=of_rows), {}, dataset.roles
    sources_of(dataset)
    names = list(dataset.roles)
    dataset.roles |= ignored
    # The workers may not see the file of keywords, so its phrases travel with them.
    for spec in searches:
        phrases, columns = phrases_and_columns(dataset, spec)
        phrases = phrases.groupby("class")["phrase"].agg(list).to_dict() if "file" in spec else phrases
        of_rows.append(
            {key: spec[key] for key in spec if key not in ("file", "read")} | {"phrases": phrases, "column": columns}
        )
        names += [name for name in columns if name not in names]
    groups = [_group_source(job, spec, first) for spec in of_groups]
    text = [dataset.claim(name, "groups") for one in groups for name in (one.column, one.table) if name is not None]
    kinds = dataset.feature_kinds()
    return {
        "features": list(kinds),
        "rows": partial(_evidence, job, of_rows, names) if of_rows else None,
        "groups": groups,
        "balance": _evidence(job, balances, [], None) if balances else None,
        "read": FileReader(kinds, list(dict.fromkeys(job.id + names + text)), by_path),
    }


def reader_for_model(encoder: Encoder, ids: list[str], folder: str) -> FileReader:
    return FileReader(dict(zip(encoder.names or (), encoder.kinds, strict=True)), ids, path_columns(folder))
