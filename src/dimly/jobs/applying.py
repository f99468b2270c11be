"""Apply a saved model to a table of new rows. Nothing here prints."""

import unicodedata
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd

from dimly.errors import DimlyError, format_list, short_repr
from dimly.estimators.clustering import WeakClustering
from dimly.estimators.predictions import NewRows, Predictions, predict_rows
from dimly.features.columns import Category
from dimly.files.readers import read_stream
from dimly.files.table import Table
from dimly.fitting.state import State
from dimly.jobs.assembly import build_supervision, check_renaming
from dimly.jobs.dataset import Dataset, id_frame, locating_errors, prepend_ids
from dimly.jobs.job import Job
from dimly.kinds.labels import labels
from dimly.monitoring.drift import Drift
from dimly.supervision.core import Supervision
from dimly.supervision.target import MultiLabelTarget, OrdinalTarget


class PredictedTable(NamedTuple):
    """A model's predicted probabilities for a table, together with that table and the names of its id columns.

    `files` are all the tables that were read, each with notes on how it was parsed.
    """

    rows: NewRows
    table: Table
    ids: list[str]
    files: list[Table]

    def decide(
        self, min_confidence: float = 0, accuracy: float | None = None, drift: Drift | None = None
    ) -> Predictions:
        """Choose each row's label, and whether to accept that label.

        Pass `drift` when the table is part of a larger data set whose drift was tested as a whole. The extra posterior
        columns from the model's stored keyword rules are then left out.
        """
        with locating_errors(self.table):
            return self.rows.decide(min_confidence, accuracy, drift, with_keywords=drift is None)

    def with_ids(self, predictions: Predictions, keep_numbers: bool = False) -> Any:
        """Return the predictions as a data frame, with the id columns first.

        Ids are text. With `keep_numbers`, ids that were integers in the input stay integers.
        """
        ids = id_frame(self.table, self.ids)
        for name in self.ids if keep_numbers else ():
            if name in self.table.whole_numbers:
                ids[name] = pd.Series(map(int, ids[name]), dtype=object)
        return prepend_ids(ids, predictions.table())


def read_new_rows(state: State, job: Job, data: str | BinaryIO) -> Table:
    """Read the rows to predict from a file or a stream.

    An ambiguous number or date is parsed as it was in the model's training file.
    """
    table = (
        job.load_table(data) if isinstance(data, str) else job.match_column_case(read_stream(data, job.read_options()))
    )
    table = table.with_case_of([*(state.encoder.names or ()), *state.id_columns])
    if absent := [column for column in job.where if column not in table.names and not job.source]:
        # The lookup raises the usual error for a missing column.
        table.column(absent[0])
    return replace(table, conventions=dict(state.conventions))


def check_thresholds(state: State, job: Job) -> None:
    """Raise DimlyError if the job asks for a target accuracy and the model has no confidence thresholds."""
    if job.accuracy and isinstance(state.target, MultiLabelTarget):
        raise DimlyError("--accuracy needs one class a row. For several labels a row, use --min-confidence.")
    if job.accuracy and not state.thresholds:
        raise DimlyError(
            "This model has no thresholds for --accuracy, since dimly fit did not measure it on random checks. "
            "Check some rows with dimly review, which fits it again."
        )


def describe_lapse(state: State, drift: Drift) -> str:
    """Return a message that says the model's accuracy guarantee has lapsed, and how to renew it.

    The message is empty while the guarantee holds.
    """
    if drift.shifted and state.thresholds:
        return (
            "The guarantee has lapsed, so no label is accepted. To renew it, add such rows to the model's folder with "
            "dimly update DIR DATA, and check some of them with dimly review DIR."
        )
    if state.has_lapsed:
        return (
            f"The guarantee of {100 * state.accuracy:g}% has lapsed: the checks of the newest rows contradict it. To "
            "renew it, add and check more such rows, with dimly update DIR DATA and dimly review DIR."
        )
    return ""


def predict_table(model: Any, job: Job, table: Table | None) -> PredictedTable:
    """Predict the rows of a table, using any sources in the job as extra evidence.

    If `table` is None, the rows are the items of the job's export of votes.
    """
    state, files = model.state_, [] if table is None else [table]
    ids = job.id or [name for name in state.id_columns if table is not None and name in table.names]
    if job.source:
        dataset = Dataset(_with_model_classes(model, job.with_keys(id=ids)), table)
        with locating_errors(table := dataset.table):
            y = build_supervision(dataset)
        check_renaming(dataset)
        ids, not_features, files = dataset.ids, list(dataset.roles), files + dataset.files
    elif table is None:
        raise DimlyError("There are no rows to predict. Give DATA after the model.")
    else:
        not_features, y = ids, Supervision((), len(table))
    has_only_votes = y.sources and not state.encoder.n_columns
    X = np.zeros((len(table), 0)) if has_only_votes else read_features(state, table, not_features)
    texts = None
    if y.sources or state.keyword_columns is not None:
        names = state.keyword_columns or state.encoder.names or ()
        texts = pd.DataFrame({name: table.text(name) for name in names if name in table.names}, dtype=object)
    with locating_errors(table):
        rows = predict_rows(model, X, y, texts)
        # These lazy properties read the images again. Compute them here, so that an error names its file and line.
        _ = rows.drift_sample, rows.unfamiliar
    return PredictedTable(rows, table, ids, files)


def _with_model_classes(model: Any, job: Job) -> Job:
    """Return a copy of the job in which every source declares the model's classes."""
    if isinstance(model, WeakClustering):
        raise DimlyError("This model is a clustering, and cannot use votes. Leave them out.")
    job, target = job.model_copy(deep=True), model.state_.target
    for spec in job.source:
        spec.classes = list(map(str, target.order if isinstance(target, OrdinalTarget) else target.classes))
    if isinstance(target, MultiLabelTarget):
        job.model.multi_label, job.model.empty = True, target.no_label_text
    return job


def read_features(state: State, table: Table, not_features: list[str]) -> Any:
    """Return a table's features, with each column parsed as it was in training.

    A model that was fitted without column names takes all columns except `not_features`, in order.
    """
    encoder = state.encoder
    if encoder.n_columns == 0:
        raise DimlyError(
            "This model has no features, so new rows need --votes. Its training rows' labels are in predictions.csv."
        )
    names = encoder.names or [name for name in table.names if name not in not_features]
    if len(names) != encoder.n_columns:
        raise DimlyError(
            f"{table.path} has {len(names)} feature columns, but the model was fitted on {encoder.n_columns} without "
            "names. Give it those in the same order, and name any id column with --id."
        )
    if absent := [name for name in names if name not in table.names]:
        raise DimlyError(
            f"{table.path} has no column {format_list(absent)}, which the model was fitted on. It has "
            f"{format_list(table.names)}. Rename or add the columns."
        )
    X = table.features(dict(zip(names, encoder.kinds, strict=True)), settled=True)
    for reader in (reader for reader in encoder.others if isinstance(reader, Category)):
        if unseen := sorted({*table.text(name := names[reader.position])} - {None} - reader.level_index.keys()):
            table.notes.append(
                f"column {short_repr(name)}: {format_list(unseen)} were unseen or rare in training, and are ignored"
            )
    return X


def read_evaluation_data(model: Any, job: Job, table: Table, column: str, missing: str | None) -> tuple[Any, Any]:
    """Return the X and y that `dimly.evaluate` takes, for the true labels in a column."""
    if isinstance(model, WeakClustering):
        raise DimlyError("This model is a clustering, whose clusters have no names. Use dimly predict, and compare.")
    classes, table = model.classes_.tolist(), table.with_case_of([column])
    class_by_text = {unicodedata.normalize(form, str(label)): label for form in ("NFD", "NFC") for label in classes}
    truth = [job.rename.get(label, label) for label in table.labels(column, [*class_by_text, *job.rename])]
    truth = [label if label in classes else class_by_text.get(label, label) for label in truth]
    X = read_features(model.state_, table, [column, *job.id, *model.state_.id_columns])
    if isinstance(model.state_.target, MultiLabelTarget):
        return X, [None if label == missing else label for label in truth]
    return X, labels(truth, missing=missing, name=column, classes=classes)
