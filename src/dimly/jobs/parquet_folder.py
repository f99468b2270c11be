"""Prepare a distributed fit for a job whose data is a folder of Parquet files.

Sources are built by the same code as for a single file: on each file in turn, or on a table with one row for each
group.
"""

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
from dimly.errors import DimlyError, short_repr
from dimly.features.encoder import Encoder
from dimly.files.options import ReadOptions
from dimly.files.readers import read_table
from dimly.files.table import Table
from dimly.jobs.assembly import build_sources
from dimly.jobs.dataset import Dataset, join_columns
from dimly.jobs.job import Job
from dimly.jobs.sources.groups import PresenceSpec
from dimly.jobs.sources.rows import BalanceSpec, PairsSpec
from dimly.jobs.sources.voters import DescriptionsSpec, KeywordsSpec
from dimly.jobs.spec import FileSpec, GroupSpec, SourceSpec
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups

try:
    from dimly import distributed as distributed
    from dimly.distributed.cluster import connect_client as connect_client
    from dimly.distributed.driver import (
        OutputOptions as OutputOptions,
        folder_drift as folder_drift,
        write_predictions as write_predictions,
    )
    from dimly.distributed.folder import path_columns
except ImportError as error:
    raise DimlyError(str(error).replace("dimly.distributed", "A folder of Parquet files")) from error


@dataclass(frozen=True)
class FileReader:
    """A callable that reads one Parquet file into a data frame, without its forgotten rows.

    Features are parsed as the `kinds` that were inferred from the first file, and the columns in `text` as text.
    `by_path` has each file's partition columns, whose values come from its folders' names.
    """

    kinds: dict[str, str]
    text: list[str]
    by_path: dict[Path, dict[str, Any]]
    forgotten: Sequence[Forgotten] = ()
    # The features to keep even if they leak the label.
    keep: Sequence[str] = ()

    def __call__(self, path: Path) -> Any:
        table = _read_partition(path, self.by_path[path]).with_case_of([*self.kinds, *self.text])
        for event in self.forgotten:
            is_forgotten = has_ids(table, event.id_columns, event.ids)
            table = table.take(np.flatnonzero(~is_forgotten))
        text_columns = {
            name: pd.Series(table.labels(name), dtype=object) for name in self.text if self.kinds.get(name) != "text"
        }
        frame = table.features(self.kinds).assign(**text_columns)
        frame.attrs["keep"] = [name for name in self.keep if name in self.kinds]
        return frame


def _read_partition(path: Path, from_folders: dict[str, Any]) -> Table:
    """Read one Parquet file, and add a constant column for each partition value in `from_folders`."""
    table = read_table(path, ReadOptions(totals_row=False), keep_empty_rows=True)
    partition_columns = {
        name: pa.repeat(pa.scalar(value, None if value is not None else pa.string()), len(table))
        for name, value in from_folders.items()
    }
    return replace(table, columns=table.columns | partition_columns)


def _make_dataset(
    job: Job, specs: Sequence[SourceSpec], columns: Mapping[str, Any], groups: Groups | None = None
) -> Dataset:
    """Wrap in-memory text columns as a `Dataset` whose job has only the sources in `specs`."""
    arrays = {name: pa.array(values, pa.string(), from_pandas=True) for name, values in columns.items()}
    table = Table(Path(str(job.data)), arrays, max(map(len, arrays.values()), default=0), "row {}".format)
    dataset = Dataset(job.with_keys(source=list(specs), id=[], ignore=[]), table)
    dataset.known_groups, dataset.adds_rest_class = groups, len(job.source) == 1
    return dataset


def _build_row_evidence(job: Job, specs: Sequence[SourceSpec], names: list[str], frame: Any) -> Any:
    """Build the sources in `specs` from the columns `names` of one file's data frame."""
    return sum(build_sources(_make_dataset(job, specs, {name: frame[name] for name in names})))


def _build_group_evidence(job: Job, spec: GroupSpec, groups: Groups, results: Any, **outcome_names: str) -> Supervision:
    """Build a source about groups, on a table with one row for each group.

    For pooled tests, `results` has each group's result, and `outcome_names` the names of the positive and negative
    class.
    """
    columns = {spec.group[0]: groups.ids}
    if results is not None and isinstance(spec, PresenceSpec):
        columns[spec.column] = results.map({True: outcome_names["positive"], False: outcome_names["negative"]}).reindex(
            groups.ids
        )
    return build_sources(_make_dataset(job, [spec.model_copy(update=outcome_names)], columns, groups))[0]


def _group_source(job: Job, spec: GroupSpec, first: Table) -> distributed.GroupSource:
    """Convert a job's source about groups to a `GroupSource`. `first` is the folder's first file."""
    key, results, outcome_names = spec.group, None, {}
    if isinstance(spec, FileSpec) and spec.file is not None:
        key = join_columns(first, read_table(spec.file, job.read_options(spec)), spec)
    elif isinstance(spec, PresenceSpec) and spec.column:
        results, (_, outcome_names["positive"], outcome_names["negative"]) = spec.column, spec.outcomes(first)
    if len(key) != 1:
        raise DimlyError(
            f"{spec.kind} on a folder needs exactly one group column, but has {short_repr(key)}. Name it with --group."
        )
    return distributed.GroupSource(
        partial(_build_group_evidence, job, spec.model_copy(update={"group": key})), key[0], results, outcome_names
    )


def check_no_filter(job: Job) -> None:
    """Raise DimlyError if the job has a `--where` filter, which a folder does not support."""
    if job.where:
        raise DimlyError("--where cannot pick rows from a folder. Give the subfolder, or the files, that you want.")


def fit_arguments(job: Job, forgotten: Sequence[Forgotten] = ()) -> dict[str, Any]:
    """Return the keyword arguments for `dimly.distributed.fit`, inferring the columns' roles from the first file.

    Raise DimlyError for options that need the rows in one file. If the job has no `id`, it is set to any column named
    "id".
    """
    if job.batches:
        raise DimlyError("Batches cannot be joined to a folder. Put their files into it.")
    if job.answers:
        raise DimlyError("Answers cannot be joined to a folder. Make them a column of the files, and pass --label.")
    if job.model.multi_label or any(isinstance(spec, PairsSpec) for spec in job.source):
        raise DimlyError("Pairs and --multi-label need the rows in one file, and not in a folder.")
    check_no_filter(job)
    by_path = path_columns(str(job.data))
    first = _read_partition(*next(iter(by_path.items())))
    job.id = job.id or [name for name in first.names if name.lower() == "id"]
    dataset = Dataset(job.with_keys(id=[], ignore=job.id + job.ignore), first)
    group_specs = [spec for spec in job.source if isinstance(spec, GroupSpec)]
    balances = [spec for spec in job.source if isinstance(spec, BalanceSpec)]
    row_specs = [spec for spec in job.source if not isinstance(spec, GroupSpec | BalanceSpec | KeywordsSpec)]
    if unjoinable := [spec.kind for spec in row_specs if spec.path or isinstance(spec, DescriptionsSpec)]:
        raise DimlyError(f"The {unjoinable[0]} cannot be joined to a folder. Make them columns of the files.")
    # Build the sources about rows on the first file, only to learn which columns they read.
    dataset.job, dataset.roles, ignored = dataset.job.with_keys(source=row_specs), {}, dataset.roles
    build_sources(dataset)
    names = list(dataset.roles)
    dataset.roles |= ignored
    # The workers may not see the file of keywords, so its phrases travel with them.
    for keyword_spec in [spec.inline(dataset) for spec in job.source if isinstance(spec, KeywordsSpec)]:
        row_specs.append(keyword_spec)
        names += [name for name in keyword_spec.column if name not in names]
    groups = [_group_source(job, spec, first) for spec in group_specs]
    text = [
        dataset.claim(name, "groups") for source in groups for name in (source.column, source.table) if name is not None
    ]
    kinds = dataset.feature_kinds()
    return {
        "features": list(kinds),
        "rows": partial(_build_row_evidence, job, row_specs, names) if row_specs else None,
        "groups": groups,
        "balance": _build_row_evidence(job, balances, [], None) if balances else None,
        "read": FileReader(kinds, list(dict.fromkeys(job.id + names + text)), by_path, forgotten),
    }


def reader_for_model(encoder: Encoder, ids: list[str], folder: str) -> FileReader:
    """Return a reader that parses a folder's files as a fitted model's encoder expects."""
    return FileReader(dict(zip(encoder.names or (), encoder.kinds, strict=True)), ids, path_columns(folder))


def texts_of_rows(job: Job, rows: Forgotten) -> set[bytes]:
    """Return the distinct cell values, as bytes, of the given rows in all of the folder's files."""
    cells: set[bytes] = set()
    for path, from_folders in path_columns(str(job.data)).items():
        table = _read_partition(path, from_folders)
        table = table.take(np.flatnonzero(has_ids(table, rows.id_columns, rows.ids)))
        cells |= {cell.encode(errors="replace") for name in table.names for cell in table.text(name) if cell}
    return cells
