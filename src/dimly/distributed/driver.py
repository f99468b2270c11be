"""Fit, sample and predict on a folder of Parquet files."""

import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from sklearn.base import clone

from dimly import progress
from dimly.archive import atomic_write
from dimly.distributed import partition
from dimly.distributed.cluster import connect_client, run_all
from dimly.distributed.folder import Folder, partition_files, reader_for
from dimly.distributed.layout import GroupSource, Layout, Reader, with_path_in_errors
from dimly.distributed.problem import PartitionedProblem
from dimly.distributed.sampling import sample_files
from dimly.errors import DimlyError, format_list, warn
from dimly.estimators.base import settings_of, state_of
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.fit_steps import finish, prepare
from dimly.estimators.predictions import drift, predict_rows
from dimly.features.text_models import DEFAULT_TEXT_MODEL
from dimly.fitting import procedure
from dimly.fitting.problem import Problem
from dimly.monitoring.drift import Drift
from dimly.objective.compiled import LIKELIHOOD
from dimly.parallel import single_threaded_blas
from dimly.progress import logger
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence, classes_of, resolve_evidence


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
    """Fit a model on a folder of Parquet files that every worker can read, and return it.

    Parameters
    ----------
    model : A `WeakClassifier` that is "linear", "kernel" or "auto".
    folder : The folder of Parquet files.
    features : The columns to learn from.
    rows : A function that turns one file's data frame into supervision about its single rows.
    groups : A `GroupSource` for each source about groups, which may span files.
    balance : The population's shares, from `dimly.balance`.
    scheduler : A client, a cluster or an address. None starts a local cluster.
    checkpoint : A file from which an interrupted fit resumes. It is removed on success.
    read : A function that turns one file's path into a data frame.

    Examples
    --------
    >>> import dimly, pandas, tempfile
    >>> from dimly.distributed import fit, local_cluster, predict, sample
    >>> with tempfile.TemporaryDirectory() as parts, tempfile.TemporaryDirectory() as out, local_cluster(1) as cluster:
    ...     pandas.DataFrame({"x": [0, 1, 8, 9], "y": list("aabb")}).to_parquet(f"{parts}/0.parquet")
    ...     job = {"features": ["x"], "rows": lambda frame: dimly.labels(frame["y"]), "scheduler": cluster}
    ...     model = fit(dimly.WeakClassifier(), parts, **job)
    ...     X, y = sample(parts, **job)
    ...     print(predict(model, parts, out, scheduler=cluster), model.score(X, list("aabb")))
    4 1.0
    """
    settings, files = settings_of(model, [], None, 0), partition_files(folder)
    if settings.model not in ("auto", "linear", "kernel") or settings.criterion != LIKELIHOOD:
        raise DimlyError(
            f"model={settings.model!r} with principle={settings.criterion.principle!r} cannot be fitted on partitions. "
            "Use model='linear' or 'kernel', under log loss and the likelihood."
        )
    if model.order is not None or model.other is not None:
        raise DimlyError("A partitioned fit does not support `order` or `other`. Leave them out, or fit one file.")
    if model.tune:
        raise DimlyError("A partitioned fit does not support fine-tuning. Leave out `tune`, or fit one file.")
    if model.images:
        raise DimlyError("A partitioned fit does not support images. Fit one file, or add their embeddings as columns.")
    if not features or (rows is None and not groups):
        raise DimlyError("A partitioned fit needs features=, and evidence in rows= or groups=.")
    reader, run_id = Reader(reader_for(folder, read), list(features), rows), secrets.token_hex(8)
    with connect_client(scheduler) as client, progress.log_to_stderr(model.verbose), single_threaded_blas():
        # The input checks run here, on a sample of the rows.
        X, y = (None, Supervision((), None)) if rows is None else sample_files(client, files, reader, settings.seed)
        prepared = prepare(clone(model), X, classes_of(y), [Evidence(y.n_rows or 0, classes_of(y), y.sources)])
        # The clone ruled out a warm start, which partitions do not support.
        prepared = replace(prepared, model=model)
        reader = reader if X is None else replace(reader, features=list(prepared.table))
        logger.info(f"Scanning {len(files):,} files")
        embed = DEFAULT_TEXT_MODEL if model.embed is True else os.fspath(model.embed) if model.embed else None
        layout, sample_problem = Layout(client, files, reader, groups, balance, embed), None
        settings = replace(settings, model=settings.model.replace("auto", "linear"), unlabelled="ignore")
        if X is not None:
            evidence = resolve_evidence(y if balance is None else y + balance, len(X), layout.classes)
            sample_problem = Problem(layout.encoder, prepared.table, evidence, settings)
        try:
            problem = PartitionedProblem(client, run_id, files, reader, layout, settings, checkpoint, sample_problem)
            finish(problem.with_pilot_calibration(procedure.fit(problem)), prepared, sample_problem)
        finally:
            client.run(partition.clear_cache, run_id, on_error="ignore")
    if checkpoint is not None:
        Path(checkpoint).unlink(missing_ok=True)
    return model


def sample(
    folder: Folder,
    *,
    features: Sequence[str],
    rows: Callable[[Any], Any] | None = None,
    scheduler: Any = None,
    read: Callable[[Path], Any] = pd.read_parquet,
    seed: int = 0,
) -> tuple[Any, Supervision]:
    """Return a sample `X, y` of a folder's rows, for `dimly.diagnose`.

    The sample has about 20,000 random rows, and up to as many more that have exact labels.

    Parameters
    ----------
    folder, features, rows, scheduler, read : As for `fit`, which has an example.
    seed : The sample's seed.
    """
    with connect_client(scheduler) as client:
        return sample_files(
            client, partition_files(folder), Reader(reader_for(folder, read), list(features), rows), seed
        )


def predict(
    model: WeakClassifier,
    folder: Folder,
    out: Folder,
    *,
    keep: Sequence[str] = (),
    rows: Callable[[Any], Any] | None = None,
    min_confidence: float = 0.0,
    accuracy: float | None = None,
    scheduler: Any = None,
    read: Callable[[Path], Any] = pd.read_parquet,
) -> int:
    """Write a Parquet file with `label` and `p_CLASS` for each file of a folder, and return the number of rows.

    A sample of the rows is tested for drift first. If they have drifted, it warns, and no label is accepted.

    Parameters
    ----------
    model : A fitted `WeakClassifier`.
    out : The folder to write.
    keep : Columns to copy, such as the ids.
    rows : As for `fit`. Adds `posterior_CLASS`, which also uses each row's evidence and then decides `label`.
    min_confidence : A label with a lower confidence is left empty.
    accuracy : A label is left empty unless the thresholds from `dimly fit` guarantee this accuracy for it.
    folder, scheduler, read : As for `fit`, which has an example.
    """
    with connect_client(scheduler) as client:
        output = OutputOptions(list(keep), min_confidence, accuracy, folder_drift(model, folder, client, read))
        if output.drift.shifted:
            warn(f"{output.drift.headline} No label is accepted.")
        return write_predictions(model, folder, out, output, rows, client, read)


class OutputOptions(NamedTuple):
    """The settings for writing predictions: the columns to copy, and when to accept a label.

    `drift` is the result of the drift test on the whole folder.
    """

    keep: list[str]
    min_confidence: float = 0.0
    accuracy: float | None = None
    drift: Drift = Drift(False, 0)


def folder_drift(model: WeakClassifier, folder: Folder, client: Any, read: Callable[[Path], Any]) -> Drift:
    """Test a sample of all the files' rows for drift."""
    features = state_of(model).encoder.names
    reader = Reader(reader_for(folder, read), features or [], None)
    return drift(model, sample_files(client, partition_files(folder), reader, 0)[0])


def write_predictions(
    model: WeakClassifier,
    folder: Folder,
    out: Folder,
    output: OutputOptions,
    rows: Callable[[Any], Any] | None,
    client: Any,
    read: Callable[[Path], Any],
) -> int:
    """Have the workers write a file of predictions for each input file, and return the number of rows."""
    source, target = Path(folder).resolve(), Path(out).resolve()
    if target.is_relative_to(source) or source.is_relative_to(target):
        raise DimlyError(f"{out} overlaps the input folder {folder}. Write the predictions elsewhere.")
    reader = Reader(reader_for(folder, read), output.keep, rows)
    outputs = {path: target / path.relative_to(source) for path in partition_files(folder)}
    if stale := sorted(set(target.rglob("*.parquet")) - set(outputs.values())):
        raise DimlyError(
            f"{stale[0]} belongs to no file of {folder}, and would be read with the predictions. Delete it, or write "
            "them elsewhere."
        )
    calls = ((model, path, destination, output, reader) for path, destination in outputs.items())
    return int(sum(run_all(client, _predict_file, calls)))


def _predict_file(model: WeakClassifier, path: Path, target: Path, output: OutputOptions, reader: Reader) -> int:
    """Write the predictions for one Parquet file to `target`, and return its number of rows."""

    def predictions() -> Any:
        """Return the file's copied columns together with its predictions."""
        frame = reader.frame(path)
        predicted = predict_rows(model, frame, None if reader.rows is None else reader.rows(frame))
        columns = predicted.decide(output.min_confidence, output.accuracy, output.drift).table()
        if taken := [name for name in output.keep if name in columns]:
            raise DimlyError(f"{format_list(taken)} cannot be kept, since the predictions use that name. Rename it.")
        return frame[output.keep].assign(**columns)

    table = with_path_in_errors(path, predictions)
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(target) as temporary:
        table.to_parquet(temporary, index=False)
    return len(table)
