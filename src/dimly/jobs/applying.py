"""From a saved model and a table to predictions, or to an evaluation. It prints nothing."""

import unicodedata
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.diagnosis.evaluation import evaluate
from dimly.errors import DimlyError, listed, shown
from dimly.estimators.clustering import WeakClustering
from dimly.estimators.multilabel import WeakMultiLabelClassifier
from dimly.estimators.predictions import prediction_table
from dimly.features.columns import Category
from dimly.files.table import Table
from dimly.fitting.state import State
from dimly.jobs.assembly import check_renaming, supervision_of
from dimly.jobs.dataset import Dataset, id_frame, placed_in
from dimly.jobs.job import Job
from dimly.jobs.outputs import beside
from dimly.kinds.labels import labels
from dimly.supervision.core import Supervision
from dimly.supervision.target import Ordered, SeveralLabels


@dataclass(frozen=True)
class Predictions:
    """`files` have notes on how they were read."""

    frame: Any
    files: list[Table]


def new_rows(state: State, job: Job, name: str) -> Table:
    """Where the file leaves a number or a date ambiguous, it is read as the model's own file was."""
    table = job.table(name).spelt_as([*(state.encoder.names or ()), *state.id_columns])
    if absent := [column for column in job.where if column not in table.names and not job.source]:
        table.column(absent[0])
    return replace(table, conventions=dict(state.conventions))


def check_thresholds(state: State, job: Job) -> None:
    if job.accuracy and isinstance(state.target, SeveralLabels):
        raise DimlyError("--accuracy needs one class a row. For several labels a row, use --min-confidence.")
    if job.accuracy and not state.thresholds:
        raise DimlyError(
            "This model has no thresholds for --accuracy, since dimly fit did not measure it on random checks. "
            "Check some rows with dimly review, which fits it again."
        )


def predicted(model: Any, job: Job, table: Table | None) -> Predictions:
    """The job's sources, if it has any, are evidence about these rows. Without a table, its export has the rows."""
    state, files = model.state_, [] if table is None else [table]
    job = job.with_keys(id=job.id or [name for name in state.id_columns if table is not None and name in table.names])
    if job.source:
        dataset = Dataset(_read_as_the_model(model, job), table)
        with placed_in(table := dataset.table):
            y = supervision_of(dataset)
        check_renaming(dataset)
        ids, others, files = dataset.id_frame(), list(dataset.roles), files + dataset.files
    elif table is None:
        raise DimlyError("There are no rows to predict. Give DATA after the model.")
    else:
        ids, others, y = id_frame(table, job.id), job.id, Supervision((), len(table))
    has_only_votes = y.sources and not state.encoder.n_columns
    X = np.zeros((len(table), 0)) if has_only_votes else _features(state, table, others)
    with placed_in(table):
        tables, unfamiliar = {"p": (p := state.probabilities_of(X))}, state.unfamiliar(X)
    if y.sources or state.keyword_columns is not None:
        names = state.keyword_columns or [name for name in state.encoder.names or () if name in table.names]
        texts = pd.DataFrame({name: table.text(name) for name in names}, dtype=object)
        with placed_in(table):
            tables["posterior"] = state.posterior_of(y, p, texts)
    # A model's own keywords add the posterior, but the label stays that of the features.
    decisive = tables["posterior" if y.sources else "p"]
    accepted = state.accepted(decisive, "labels" if y.sources else "predictions", job.accuracy)
    frame = prediction_table(state.target, decisive, tables, accepted & ~unfamiliar, unfamiliar)
    return Predictions(beside(ids, frame), files)


def _read_as_the_model(model: Any, job: Job) -> Job:
    if isinstance(model, WeakClustering):
        raise DimlyError("This model is a clustering, which votes cannot name. Leave them out.")
    job, target = job.model_copy(deep=True), model.state_.target
    for spec in job.source:
        spec.classes = list(map(str, target.order if isinstance(target, Ordered) else target.classes))
    if isinstance(target, SeveralLabels):
        job.model.multi_label, job.model.empty = True, target.none
    return job


def evaluated(model: Any, job: Job, table: Table, column: str, missing: str | None) -> Any:
    """What `dimly.evaluate` returns, for the true labels in a column."""
    if isinstance(model, WeakClustering):
        raise DimlyError("This model is a clustering, whose clusters have no names. Use dimly predict, and compare.")
    classes, table = model.classes_.tolist(), table.spelt_as([column])
    spelt = {unicodedata.normalize(form, str(label)): label for form in ("NFD", "NFC") for label in classes}
    truth = [job.rename.get(label, label) for label in table.labels(column, [*spelt, *job.rename])]
    truth = [label if label in classes else spelt.get(label, label) for label in truth]
    X = _features(model.state_, table, [column, *job.id, *model.state_.id_columns])
    with placed_in(table):
        if isinstance(model, WeakMultiLabelClassifier):
            return evaluate(model, X, [None if label == missing else label for label in truth])
        return evaluate(model, X, labels(truth, missing=missing, name=column, classes=classes))


def _features(state: State, table: Table, not_features: list[str]) -> Any:
    """Each column is read as it was in training."""
    encoder = state.encoder
    if encoder.n_columns == 0:
        raise DimlyError("This model has no features, so new rows need --votes. Its own are in predictions.csv.")
    names = encoder.names or [name for name in table.names if name not in not_features]
    if len(names) != encoder.n_columns:
        raise DimlyError(
            f"{table.path} has {len(names)} feature columns, but the model was fitted on {encoder.n_columns} without "
            "names. Give it those in the same order, and name any id column with --id."
        )
    if absent := [name for name in names if name not in table.names]:
        raise DimlyError(
            f"{table.path} has no column {listed(absent)}, which the model was fitted on. It has "
            f"{listed(table.names)}. Rename or add the columns."
        )
    X = table.features(dict(zip(names, encoder.kinds, strict=True)), settled=True)
    for reader in encoder.others:
        if isinstance(reader, Category):
            unseen = sorted(set(X[names[reader.position]].dropna()) - set(reader.levels))
            if unseen:
                table.notes.append(
                    f"column {shown(names[reader.position])}: {listed(unseen)} were unseen or rare "
                    "in training, and say nothing"
                )
    return X
