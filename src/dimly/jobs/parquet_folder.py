"""A job on a folder of Parquet files. Its sources are built as for one file: on each, or on a row for each group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dimly.checking.events import Forgotten
from dimly.checking.rows import has_ids
from dimly.errors import DimlyError, shown
from dimly.features.encoder import Encoder
from dimly.files.options import ReadOptions
from dimly.files.readers import read_table
from dimly.files.table import Table
from dimly.jobs.assembly import sources_of
from dimly.jobs.dataset import Dataset, shared_columns
from dimly.jobs.job import Job
from dimly.jobs.sources.groups import PresenceSpec
from dimly.jobs.sources.rows import BalanceSpec, PairsSpec
from dimly.jobs.sources.voters import DescriptionsSpec, KeywordsSpec
from dimly.jobs.spec import FileSpec, GroupSpec, SourceSpec
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups

try:
    from dimly import distributed as distributed
    from dimly.distributed.cluster import connected as connected
    from dimly.distributed.driver import (
        Output as Output,
        folder_drift as folder_drift,
        write_predictions as write_predictions,
    )
    from dimly.distributed.folder import path_columns
except ImportError as error:
    raise DimlyError(str(error).replace("dimly.distributed", "A folder of Parquet files")) from error


@dataclass(frozen=True)
class FileReader:
    """Features as the kinds that the first file showed, and the columns in `text` as text."""

    kinds: dict[str, str]
    text: list[str]
    by_path: dict[Path, dict[str, Any]]
    forgotten: Sequence[Forgotten] = ()
    # The features that stay, though they give the label away.
    keep: Sequence[str] = ()

    def __call__(self, path: Path) -> Any:
        table = _table_of(path, self.by_path[path]).spelt_as([*self.kinds, *self.text])
        for event in self.forgotten:
            is_forgotten = has_ids(table, event.id_columns, event.ids)
            table = table.take(np.flatnonzero(~is_forgotten))
        more = {
            name: pd.Series(table.labels(name), dtype=object) for name in self.text if self.kinds.get(name) != "text"
        }
        frame = table.features(self.kinds).assign(**more)
        frame.attrs["keep"] = [name for name in self.keep if name in self.kinds]
        return frame


def _table_of(path: Path, from_folders: dict[str, Any]) -> Table:
    table = read_table(path, ReadOptions(totals_row=False), keep_empty_rows=True)
    more = {
        name: pa.repeat(pa.scalar(value, None if value is not None else pa.string()), len(table))
        for name, value in from_folders.items()
    }
    return replace(table, columns=table.columns | more)


def _dataset(
    job: Job, specs: Sequence[SourceSpec], columns: Mapping[str, Any], groups: Groups | None = None
) -> Dataset:
    arrays = {name: pa.array(values, pa.string(), from_pandas=True) for name, values in columns.items()}
    table = Table(Path(str(job.data)), arrays, max(map(len, arrays.values()), default=0), "row {}".format)
    dataset = Dataset(job.with_keys(source=list(specs), id=[], ignore=[]), table)
    dataset.known_groups, dataset.names_the_rest = groups, len(job.source) == 1
    return dataset


def _evidence(job: Job, specs: Sequence[SourceSpec], names: list[str], frame: Any) -> Any:
    return sum(sources_of(_dataset(job, specs, {name: frame[name] for name in names})))


def _of_groups(job: Job, spec: GroupSpec, groups: Groups, found: Any, **spelt: str) -> Supervision:
    columns = {spec.group[0]: groups.ids}
    if found is not None and isinstance(spec, PresenceSpec):
        columns[spec.column] = found.map({True: spelt["positive"], False: spelt["negative"]}).reindex(groups.ids)
    return sources_of(_dataset(job, [spec.model_copy(update=spelt)], columns, groups))[0]


def _group_source(job: Job, spec: GroupSpec, first: Table) -> distributed.GroupSource:
    key, results, spelt = spec.group, None, {}
    if isinstance(spec, FileSpec) and spec.file is not None:
        key = shared_columns(first, read_table(spec.file, job.options(spec)), spec)
    elif isinstance(spec, PresenceSpec) and spec.column:
        results, (_, spelt["positive"], spelt["negative"]) = spec.column, spec.outcomes(first)
    if len(key) != 1:
        raise DimlyError(
            f"{spec.kind} on a folder needs exactly one group column, but has {shown(key)}. Name it with --group."
        )
    return distributed.GroupSource(
        partial(_of_groups, job, spec.model_copy(update={"group": key})), key[0], results, spelt
    )


def fit_arguments(job: Job, forgotten: Sequence[Forgotten] = ()) -> dict[str, Any]:
    """Return the keywords of `dimly.distributed.fit`. The first file shows what each column is."""
    if job.batches:
        raise DimlyError("Batches cannot be joined to a folder. Put their files into it.")
    if job.answers:
        raise DimlyError("Answers cannot be joined to a folder. Make them a column of the files, and pass --label.")
    if job.model.multi_label or any(isinstance(spec, PairsSpec) for spec in job.source):
        raise DimlyError("Pairs and --multi-label need the rows in one file, and not in a folder.")
    if job.where:
        raise DimlyError("--where cannot pick rows from a folder. Give the subfolder, or the files, that you want.")
    by_path = path_columns(str(job.data))
    first = _table_of(*next(iter(by_path.items())))
    job.id = job.id or [name for name in first.names if name.lower() == "id"]
    dataset = Dataset(job.with_keys(id=[], ignore=job.id + job.ignore), first)
    of_groups = [spec for spec in job.source if isinstance(spec, GroupSpec)]
    balances = [spec for spec in job.source if isinstance(spec, BalanceSpec)]
    of_rows = [spec for spec in job.source if not isinstance(spec, GroupSpec | BalanceSpec | KeywordsSpec)]
    if apart := [spec.kind for spec in of_rows if spec.path or isinstance(spec, DescriptionsSpec)]:
        raise DimlyError(f"The {apart[0]} cannot be joined to a folder. Make them columns of the files.")
    dataset.job, dataset.roles, ignored = dataset.job.with_keys(source=of_rows), {}, dataset.roles
    sources_of(dataset)
    names = list(dataset.roles)
    dataset.roles |= ignored
    # The workers may not see the file of keywords, so its phrases travel with them.
    for search in [spec.inline(dataset) for spec in job.source if isinstance(spec, KeywordsSpec)]:
        of_rows.append(search)
        names += [name for name in search.column if name not in names]
    groups = [_group_source(job, spec, first) for spec in of_groups]
    text = [dataset.claim(name, "groups") for one in groups for name in (one.column, one.table) if name is not None]
    kinds = dataset.feature_kinds()
    return {
        "features": list(kinds),
        "rows": partial(_evidence, job, of_rows, names) if of_rows else None,
        "groups": groups,
        "balance": _evidence(job, balances, [], None) if balances else None,
        "read": FileReader(kinds, list(dict.fromkeys(job.id + names + text)), by_path, forgotten),
    }


def reader_for_model(encoder: Encoder, ids: list[str], folder: str) -> FileReader:
    return FileReader(dict(zip(encoder.names or (), encoder.kinds, strict=True)), ids, path_columns(folder))


def texts_of_rows(job: Job, rows: Forgotten) -> set[bytes]:
    """Return every cell that the folder's files have for the rows with these ids."""
    found: set[bytes] = set()
    for path, from_folders in path_columns(str(job.data)).items():
        table = _table_of(path, from_folders)
        table = table.take(np.flatnonzero(has_ids(table, rows.id_columns, rows.ids)))
        found |= {cell.encode(errors="replace") for name in table.names for cell in table.text(name) if cell}
    return found
