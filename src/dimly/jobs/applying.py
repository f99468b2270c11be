"""From a saved model and a table to predictions. It prints nothing."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dimly.errors import DimlyError, listed, shown
from dimly.estimators.clustering import WeakClustering
from dimly.estimators.predictions import Predictions
from dimly.features.columns import Category
from dimly.files.table import Table
from dimly.fitting.profile import SAMPLE_ROWS, Seen
from dimly.fitting.state import State
from dimly.jobs.assembly import check_renaming, supervision_of
from dimly.jobs.dataset import Dataset, beside, id_frame, placed_in
from dimly.jobs.job import Job
from dimly.supervision.core import Supervision
from dimly.supervision.target import Ordered, SeveralLabels

LAPSED = (
    "The guarantee has lapsed, so no label is accepted. To renew it, add such rows to the model's folder with "
    "dimly update DIR DATA, and check some of them with dimly review DIR."
)


class Predicted(NamedTuple):
    """`seen` is what a test of drift takes of the rows. `files` have notes on how they were read."""

    predictions: Predictions
    seen: Seen
    table: Table
    ids: list[str]
    files: list[Table]

    def frame(self, predictions: Predictions) -> Any:
        return beside(id_frame(self.table, self.ids), predictions.table())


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


def predicted(model: Any, job: Job, table: Table | None, with_keywords: bool = True) -> Predicted:
    """The job's sources, if it has any, are evidence about these rows. Without a table, its export has the rows.

    `with_keywords`, the model's own give a posterior even where it decides nothing.
    """
    state, files = model.state_, [] if table is None else [table]
    ids = job.id or [name for name in state.id_columns if table is not None and name in table.names]
    if job.source:
        dataset = Dataset(_read_as_the_model(model, job.with_keys(id=ids)), table)
        with placed_in(table := dataset.table):
            y = supervision_of(dataset)
        check_renaming(dataset)
        ids, others, files = dataset.ids, list(dataset.roles), files + dataset.files
    elif table is None:
        raise DimlyError("There are no rows to predict. Give DATA after the model.")
    else:
        others, y = ids, Supervision((), len(table))
    has_only_votes = y.sources and not state.encoder.n_columns
    X = np.zeros((len(table), 0)) if has_only_votes else features_for(state, table, others)
    with placed_in(table):
        tables = {"p": (p := state.probabilities_of(X))}
        seen = state.seen(X, p) if len(p) <= SAMPLE_ROWS else state.sample_of(X, p)
        unfamiliar = seen.unfamiliar if len(p) <= SAMPLE_ROWS else state.unfamiliar(X)
    if y.sources or (with_keywords and state.keyword_columns is not None):
        names = state.keyword_columns or [name for name in state.encoder.names or () if name in table.names]
        texts = pd.DataFrame({name: table.text(name) for name in names}, dtype=object)
        with placed_in(table):
            tables["posterior"] = state.posterior_of(y, p, texts)
    predictions = Predictions.of_new_rows(state, tables, bool(y.sources), unfamiliar, job.accuracy)
    return Predicted(predictions, seen, table, ids, files)


def _read_as_the_model(model: Any, job: Job) -> Job:
    if isinstance(model, WeakClustering):
        raise DimlyError("This model is a clustering, which votes cannot name. Leave them out.")
    job, target = job.model_copy(deep=True), model.state_.target
    for spec in job.source:
        spec.classes = list(map(str, target.order if isinstance(target, Ordered) else target.classes))
    if isinstance(target, SeveralLabels):
        job.model.multi_label, job.model.empty = True, target.none
    return job


def features_for(state: State, table: Table, not_features: list[str]) -> Any:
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
    for reader in (one for one in encoder.others if isinstance(one, Category)):
        if unseen := sorted({*table.text(name := names[reader.position])} - {None} - reader.number_of.keys()):
            table.notes.append(
                f"column {shown(name)}: {listed(unseen)} were unseen or rare in training, and say nothing"
            )
    return X
