"""Fitting and predicting over a folder of Parquet files."""

import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dimly.archive import replacing
from dimly.distributed import partition
from dimly.distributed.cluster import connected, run_all
from dimly.distributed.folder import Folder, partition_files, reader_for
from dimly.distributed.layout import GroupSource, Layout, Reader, in_file
from dimly.distributed.problem import PartitionedProblem
from dimly.errors import DimlyError, shown, suggestion, warn
from dimly.estimators.base import settings_of, state_of
from dimly.estimators.classifier import WeakClassifier
from dimly.fitting import procedure
from dimly.objective.compiled import LIKELIHOOD
from dimly.parallel import single_threaded_blas
from dimly.progress import logger
from dimly.supervision.core import Supervision


def fit(
    model: WeakClassifier,
    folder: Folder,
    *,
    features: Sequence[str],
    rows: Callable[[Any], Any] | None = None,
    groups: Sequence[GroupSource] = (),
    balance: Supervision | None = None,
    scheduler: Any = None,
    checkpoint: Folder | None = None,
    read: Callable[[Path], Any] = pd.read_parquet,
) -> WeakClassifier:
    """Fit a linear or kernel `model` on files that every worker can read, and return it.

    `rows` turns one file's data frame into supervision about its single rows. Groups may span
    files. `scheduler` is a client, a cluster or an address; None starts a local cluster. With
    `checkpoint`, a fit that was interrupted goes on from that file, which is removed on success.
    """
    settings, files = settings_of(model, [], None, 0), partition_files(folder)
    if settings.model not in ("auto", "linear", "kernel") or settings.criterion != LIKELIHOOD:
        raise DimlyError(
            f"model={settings.model!r} with principle={settings.criterion.principle!r} cannot be fitted on partitions. "
            "Use model='linear' or 'kernel', under log loss and the likelihood."
        )
    if model.order is not None:
        raise DimlyError("A partitioned fit takes no order of classes. Leave it out, or fit one file.")
    if model.embed or model.images:
        raise DimlyError("A partitioned fit takes no pretrained model. Fit one file, or add the vectors as columns.")
    if not features or (rows is None and not groups):
        raise DimlyError("A partitioned fit needs features=, and evidence in rows= or groups=.")
    reader, run = Reader(reader_for(folder, read), list(features), rows), secrets.token_hex(8)
    with connected(scheduler) as client, single_threaded_blas():
        logger.info(f"Surveying {len(files):,} files")
        layout = Layout(client, files, reader, groups, balance)
        try:
            problem = PartitionedProblem(client, run, files, reader, layout, settings, checkpoint)
            model.state_ = procedure.fit(problem)
        finally:
            client.run(partition.forget, run, on_error="ignore")
    for note in model.notes_:
        warn(note)
    if checkpoint is not None:
        Path(checkpoint).unlink(missing_ok=True)
    return model


def predict(
    model: WeakClassifier,
    folder: Folder,
    out: Folder,
    *,
    keep: Sequence[str] = (),
    min_confidence: float = 0.0,
    scheduler: Any = None,
    read: Callable[[Path], Any] = pd.read_parquet,
) -> int:
    """Write a Parquet file in `out` for each in `folder`: the columns in `keep`, `label` and `p_CLASS`.

    A label that is less sure than `min_confidence` is left empty. Returns the rows.
    """
    state_of(model)
    files, source, target = partition_files(folder), Path(folder).resolve(), Path(out).resolve()
    if target.is_relative_to(source) or source.is_relative_to(target):
        raise DimlyError(f"{out} overlaps the input folder {folder}. Write the predictions elsewhere.")
    read = reader_for(folder, read)
    with connected(scheduler) as client:
        calls = ((model, path, target / path.relative_to(source), list(keep), min_confidence, read) for path in files)
        return int(sum(run_all(client, _predict_file, calls)))


def _predict_file(
    model: WeakClassifier, path: Path, target: Path, keep: list[str], least: float, read: Callable[[Path], Any]
) -> int:
    frame = read(path).reset_index(drop=True)
    for name in keep:
        if name not in frame.columns:
            raise DimlyError(f"{path} has no column {shown(name)}. {suggestion(name, frame.columns)}")
    probabilities = in_file(path, lambda: model.predict_proba(frame))
    result = frame[keep].assign(label=model.state_.labels_of(probabilities))
    result["label"] = (
        result["label"].convert_dtypes().where(probabilities.max(axis=1) >= least) if least else result["label"]
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as temporary:
        result.join(pd.DataFrame(probabilities, columns=model.classes_).add_prefix("p_")).to_parquet(
            temporary, index=False
        )
    return len(frame)
