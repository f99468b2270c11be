"""What `predict` and `evaluate` do with a saved model."""

import json
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dimly.archive import replacing
from dimly.arrays import Array, safe_log
from dimly.cli import results
from dimly.cli.printing import collected_warnings, say, working
from dimly.diagnosis.evaluation import of_labels, of_probabilities
from dimly.errors import DimlyError, listed, shown
from dimly.estimators.base import state_of
from dimly.estimators.clustering import WeakClustering
from dimly.estimators.multilabel import WeakMultiLabelClassifier
from dimly.estimators.persistence import load
from dimly.features.columns import Category
from dimly.files.table import Table
from dimly.files.writing import check_not_inputs, check_table_name, write_table
from dimly.fitting.multilabel import MultiLabelState
from dimly.fitting.new_rows import posterior_of
from dimly.fitting.state import FitState
from dimly.jobs.assembly import supervision_of
from dimly.jobs.dataset import Dataset, id_frame, placed_in
from dimly.jobs.job import Job
from dimly.jobs.outputs import predictions, records
from dimly.kinds.by_label import NO_LABEL
from dimly.kinds.labels import labels
from dimly.report.tables import label_lines
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import resolve


def predict(model_file: Path, job: Job, out: Path, min_confidence: float = 0.0) -> None:
    check_not_inputs([out], [model_file, *job.inputs])
    check_table_name(out)
    model = load(model_file)
    state, table = model.state_, _new_rows(model.state_, job, job.data) if job.data else None
    job.id = job.id or [name for name in state.id_columns if table is not None and name in table.names]
    if job.source:
        ids, tables = _with_evidence(model, job, table)
    elif table is None:
        raise DimlyError("There are no rows to predict. Give DATA after the model.")
    else:
        ids, tables = id_frame(table, job.id), {"p": probabilities_for(model, table, job.id)}
        if _keyword_columns(state) is not None:
            tables["posterior"] = _posterior(state, Supervision((), len(table)), tables["p"], table)
    # A model's own keywords add the posterior, but the label stays that of the features.
    frame = predictions(ids, state, **tables)
    decisive = tables["posterior" if job.source else "p"]
    frame["label"] = state.labels_of(decisive)
    if min_confidence:
        sure = state.confidence_in(decisive) >= min_confidence
        frame["label"] = frame["label"].convert_dtypes().where(sure)
        say(f"  {(~sure).sum():,} of {len(sure):,} labels are less sure than {min_confidence:g}, and are left blank")
    with replacing(out) as temporary:
        write_table(frame, temporary, out.suffix)
    say(f"Wrote {len(frame):,} predictions to {out}", "bold")


def _new_rows(state: FitState, job: Job, name: str) -> Table:
    """Where the file leaves a number or a date ambiguous, it is read as the model's own file was."""
    with collected_warnings() as warnings:
        table = job.table(name).spelt_as([*(state.encoder.names or ()), *state.id_columns])
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")
    if absent := [column for column in job.where if column not in table.names and not job.source]:
        table.column(absent[0])
    return replace(table, conventions=dict(state.conventions))


def _with_evidence(model: Any, job: Job, table: Table | None) -> tuple[Any, dict[str, Array]]:
    """The rows' ids, and their probabilities without and with the job's votes."""
    if isinstance(model, WeakClustering):
        raise DimlyError("This model is a clustering, which votes cannot name. Leave them out.")
    state = model.state_
    # In files, classes are text.
    job.source = [spec | {"classes": list(map(str, state.order or state.classes))} for spec in job.source]
    job.model |= _reading_of(state)
    dataset = Dataset(job, table)
    with collected_warnings() as warnings, placed_in(table := dataset.table):
        y = supervision_of(dataset)
        if state.encoder.n_columns:
            p = probabilities_for(model, table, list(dataset.roles))
        else:
            p = model.predict_proba(np.zeros((len(table), 0)))
        given = _posterior(state, y, p, table)
    for line in [f"{one.path}: {note}" for one in dataset.files for note in one.notes] + warnings:
        say(f"  {line}")
    return dataset.id_frame(), {"p": p, "posterior": given}


def _reading_of(state: FitState) -> dict[str, Any]:
    return {"multi_label": True, "empty": state.empty or NO_LABEL} if isinstance(state, MultiLabelState) else {}


def _posterior(state: FitState, y: Supervision, p: Array, table: Table) -> Array:
    names = _keyword_columns(state) or [name for name in state.encoder.names or () if name in table.names]
    texts = pd.DataFrame({name: table.text(name) for name in names}, dtype=object)
    if isinstance(state, MultiLabelState):
        return state.posterior_of(y, p, texts)
    return posterior_of(state, resolve(y, len(table), list(map(str, state.classes))), safe_log(p.T), texts)


def _keyword_columns(state: FitState) -> list[str] | None:
    """Where the model's keywords are matched; None where it has none."""
    parts = state.parts if isinstance(state, MultiLabelState) else [state]
    found = [one.numbers["columns"] for part in parts for one in part.sources.values() if "phrases" in one.numbers]
    return [name for names in found for name in names] if found else None


def evaluate(model_file: Path, data: Path, column: str, out: Path | None, job: Job, missing: str | None) -> None:
    check_not_inputs([] if out is None else [out], [model_file, data])
    model = load(model_file)
    table, ids = _new_rows(model.state_, job, str(data)).spelt_as([column]), job.id
    if isinstance(model, WeakClustering):
        raise DimlyError(f"{model_file} is a clustering, whose clusters have no names. Use dimly predict, and compare.")
    classes = model.classes_.tolist()
    spelt = {unicodedata.normalize(form, str(label)): label for form in ("NFD", "NFC") for label in classes}
    truth = [job.rename.get(label, label) for label in table.labels(column, [*spelt, *job.rename])]
    truth = [label if label in classes else spelt.get(label, label) for label in truth]
    probabilities = probabilities_for(model, table, [column, *ids, *model.state_.id_columns])
    if isinstance(model, WeakMultiLabelClassifier):
        with placed_in(table):
            by_label = of_labels(model, probabilities, [None if label == missing else label for label in truth])
        results.show_frame(label_lines(by_label), len(by_label), "")
        figures = {"by_label": records(by_label.reset_index())}
    else:
        with placed_in(table):
            y = labels(truth, missing=missing, name=column, classes=classes)
            result = of_probabilities(probabilities, classes, y, model.state_.order)
        results.print_evaluation(result)
        figures = vars(result) | {
            name: records(getattr(result, name)) for name in ("calibration", "by_class", "acceptance")
        }
        figures |= {"confusion": result.confusion.to_numpy().tolist()}
    if out is not None:
        with replacing(out) as temporary:
            temporary.write_text(json.dumps(figures | {"classes": classes}, indent=2) + "\n", "utf-8")


def probabilities_for(model: Any, table: Table, not_features: list[str]) -> Array:
    """The model's probabilities for a file's rows, with each column read as it was in training."""
    encoder = model.state_.encoder
    say(f"Read {table.path}: {'; '.join(table.notes)}")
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
                say(
                    f"  column {shown(names[reader.position])}: {listed(unseen)} were unseen or rare "
                    "in training, and say nothing"
                )
    with working("Predicting"), placed_in(table):
        return state_of(model).probabilities_of(X)
