"""Fitting and predicting over a folder of Parquet files."""

import hashlib
import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet

from dimly import limits
from dimly.archive import replacing
from dimly.distributed import partition
from dimly.distributed.cluster import connected, run_all
from dimly.distributed.layout import GroupSource, Layout, Reader, in_file
from dimly.distributed.learner import Checkpoint, PartitionedLearner
from dimly.distributed.objective import PartitionedObjective, Placement
from dimly.distributed.partition import Plan
from dimly.errors import DimlyError, shown, suggestion, warn
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.learnt import LearntSources
from dimly.features.encoder import FLOAT64_CELLS
from dimly.fitting.choice import choose
from dimly.fitting.procedure import smooth_start_if_better
from dimly.fitting.recipes import Learners, Recipe, Settings
from dimly.fitting.training import FINE, learn_channels, train
from dimly.models.base import Blend, Effort
from dimly.models.kernel import Nystrom, gamma_for, landmark_rows, n_landmarks
from dimly.models.linear import Moments
from dimly.objective.compiled import LIKELIHOOD
from dimly.objective.row_sources import RowSources
from dimly.parallel import single_threaded_blas
from dimly.progress import logger
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import fingerprint
from dimly.supervision.kinds import Presence

Folder = str | os.PathLike[str]


def partition_files(folder: Folder) -> list[Path]:
    """The folder's Parquet files that have rows, in order of name."""
    files = []
    for path in sorted(Path(folder).resolve().rglob("*.parquet")):
        try:
            files += [path] * (path.is_file() and pyarrow.parquet.read_metadata(path).num_rows > 0)
        except (OSError, ValueError) as error:
            raise DimlyError(f"{path} is damaged, or is not a Parquet file ({error}). Export it again.") from error
    if not files:
        raise DimlyError(f"{folder} holds no .parquet file with rows. Give a folder of them.")
    return files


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
    settings, files = model._settings([], None, 0), partition_files(folder)
    if settings.model not in ("auto", "linear", "kernel") or settings.reading != LIKELIHOOD:
        raise DimlyError(
            f"model={settings.model!r} with principle={settings.reading.principle!r} cannot be fitted on partitions. "
            "Use model='linear' or 'kernel', under log loss and the likelihood."
        )
    if not features or (rows is None and not groups):
        raise DimlyError("A partitioned fit needs features=, and evidence in rows= or groups=.")
    reader, run = Reader(read, list(features), rows), secrets.token_hex(8)
    with connected(scheduler) as client, single_threaded_blas():
        logger.info(f"Surveying {len(files):,} files")
        layout = Layout(client, files, reader, groups, balance)
        if any(isinstance(source, Presence) and source.dependence is None for source in layout.sources):
            raise DimlyError(
                "dependence='auto' cannot be chosen on partitions. Choose it on a sample, and give the number."
            )
        limits.check("Encoded columns of a partitioned fit", layout.width, limits.PARTITIONED_COLUMNS, "Drop columns.")
        placement = Placement(layout, [source.column for source in groups])
        dtype = np.float32 if layout.n_rows * layout.width > FLOAT64_CELLS else float
        plans = [
            Plan(f"{run}-{number}", path, reader, layout.encoder, dtype, layout.classes, LIKELIHOOD, whole, shares)
            for number, (path, whole, shares) in enumerate(zip(files, placement.whole, placement.shares, strict=True))
        ]
        try:
            _fit(model, client, plans, layout, placement, settings, None if checkpoint is None else Path(checkpoint))
        finally:
            client.run(partition.forget, run, on_error="ignore")
    return model


def _fit(
    model: WeakClassifier,
    client: Any,
    plans: list[Plan],
    layout: Layout,
    placement: Placement,
    settings: Settings,
    path: Path | None,
) -> None:
    settings = replace(settings, model="kernel" if settings.model == "kernel" else "linear", unlabelled="ignore")
    # As tasks' results, plans stay on the workers, and are made again if one dies.
    placed = [client.submit(replace, plan, pure=False) for plan in plans]
    moments, feature_map = _moments(client, placed, layout.n_rows), None
    recipe = Recipe(settings.model, strength=settings.alpha or 0.0)
    if settings.alpha is None:
        logger.info("Choosing alpha on the largest file")
        (recipe,) = run_all(client, _choose, [(placed[int(layout.sizes.argmax())], settings)])
    if settings.model == "kernel":
        chosen = landmark_rows(layout.n_rows, n_landmarks(min(layout.n_rows, 1_000_000)), settings.rng(1))
        parts = np.split(chosen, np.searchsorted(chosen, np.cumsum(layout.sizes)[:-1]))
        calls = zip(
            placed,
            (part - start for part, start in zip(parts, np.cumsum(layout.sizes) - layout.sizes, strict=True)),
            strict=True,
        )
        landmarks = np.vstack(run_all(client, partition.encoded_rows, calls))
        feature_map = Nystrom.on(landmarks, gamma_for(moments.total_variance, recipe.size))
        client.run(partition.forget, plans[0].key.split("-")[0], on_error="ignore")
        placed = [client.submit(replace, plan, feature_map=feature_map, pure=False) for plan in placed]
        moments = _moments(client, placed, layout.n_rows)
    objective = PartitionedObjective(client, placed, layout, placement.spanning, len(moments.mean))
    stamps = [(str(plan.path), plan.path.stat().st_size, plan.path.stat().st_mtime_ns) for plan in plans]
    facts = (
        stamps,
        layout.encoder.names,
        layout.classes,
        recipe,
        settings.seed,
        objective.total_masses,
        list(map(fingerprint, layout.sources)),
    )
    learner = PartitionedLearner(
        moments, plans[0].dtype, feature_map, Checkpoint(path, hashlib.sha256(repr(facts).encode()).hexdigest())
    )
    effort = Effort(settings.max_iter, FINE)
    fitter = smooth_start_if_better(
        train(learner, objective, recipe.strength, effort), learner, recipe.strength, effort
    )
    learn_channels(fitter, recipe.strength, effort)
    model._keep(layout.encoder, Blend([1.0], [fitter.predictor()]), [recipe], settings)
    model.classes_, model.posterior_ = np.array(layout.classes), np.zeros((0, len(layout.classes)))
    model.probabilities_, model.converged_, model.n_iter_, model.objective_ = (
        model.posterior_,
        fitter.converged,
        fitter.n_iter,
        fitter.value,
    )
    described = objective.evidence.with_sources([*objective.evidence.sources, *layout.sources])
    model._learnt, model._folds = LearntSources.of(described, objective.channels, every_annotator=True), None
    model.notes_ = (
        [] if fitter.converged else [f"The fit has not converged in max_iter={settings.max_iter} iterations. Raise it."]
    )
    for note in model.notes_:
        warn(note)
    if path is not None:
        path.unlink(missing_ok=True)


def _moments(client: Any, plans: list[Any], n_rows: int) -> Moments:
    sums, products = (
        np.sum(parts, axis=0) / n_rows
        for parts in zip(*run_all(client, partition.moments, ((plan,) for plan in plans)), strict=True)
    )
    return Moments.of_covariance(sums, products - np.outer(sums, sums))


def _choose(plan: Plan, settings: Settings) -> Recipe:
    """The recipe that the statements within one partition favour."""
    one = partition.loaded(plan)
    learners = Learners(one.X, len(plan.classes), settings)
    return choose(learners, one.evidence, RowSources(one.evidence).featureless_channels()).recipes[0]


def predict(
    model: WeakClassifier,
    folder: Folder,
    out: Folder,
    *,
    keep: Sequence[str] = (),
    scheduler: Any = None,
    read: Callable[[Path], Any] = pd.read_parquet,
) -> int:
    """Write a Parquet file in `out` for each in `folder`: the columns in `keep`, `label` and `p_CLASS`.

    Returns the rows.
    """
    model._check_fitted()
    files, source, target = partition_files(folder), Path(folder).resolve(), Path(out).resolve()
    if target.is_relative_to(source) or source.is_relative_to(target):
        raise DimlyError(f"{out} overlaps the input folder {folder}. Write the predictions elsewhere.")
    with connected(scheduler) as client:
        calls = ((model, path, target / path.relative_to(source), list(keep), read) for path in files)
        return int(sum(run_all(client, _predict_file, calls)))


def _predict_file(model: WeakClassifier, path: Path, target: Path, keep: list[str], read: Callable[[Path], Any]) -> int:
    frame = read(path).reset_index(drop=True)
    for name in keep:
        if name not in frame.columns:
            raise DimlyError(f"{path} has no column {shown(name)}. {suggestion(name, frame.columns)}")
    probabilities = in_file(path, lambda: model.predict_proba(frame))
    result = frame[keep].assign(label=model.classes_[probabilities.argmax(axis=1)])
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as temporary:
        result.join(pd.DataFrame(probabilities, columns=model.classes_).add_prefix("p_")).to_parquet(
            temporary, index=False
        )
    return len(frame)
