"""What `fit`, `cluster`, `predict` and `evaluate` do, once their arguments are read."""

import json
import unicodedata
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from dimly.archive import replacing
from dimly.arrays import Array, safe_log, softmax
from dimly.cli import judging
from dimly.cli.describing import describe, describe_columns
from dimly.cli.printing import collected_warnings, for_terminal, say, working
from dimly.diagnosis.diagnosis import diagnose
from dimly.diagnosis.evaluation import of_probabilities
from dimly.errors import DimlyError, listed, shown, warn
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.clustering import WeakClustering
from dimly.estimators.leaks import warn_of_leaks
from dimly.estimators.persistence import load
from dimly.features.columns import Category
from dimly.files import Table
from dimly.files.writing import check_not_inputs, check_table_name, staged_folder, write_table
from dimly.fitting.new_rows import posterior_of
from dimly.fitting.state import FitState
from dimly.jobs.assembly import features_of, supervision_of
from dimly.jobs.dataset import Dataset, id_frame, placed_in
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.outputs import OUTPUTS, predictions, records, repeating_job, write_diagnosis, write_fit, write_summary
from dimly.jobs.sheet import SHEET, close_round, sheet_of
from dimly.kinds.labels import labels
from dimly.report.page import write_report
from dimly.supervision.classes import odd_classes
from dimly.supervision.evidence import Evidence, classes_of, resolve


def fit(job: Job, out: Path, job_file: Path | None = None, quiet: bool = False) -> WeakClassifier:
    check_not_inputs((out / name for name in OUTPUTS), job.inputs)
    with collected_warnings() as warnings:
        with staged_folder(out, OUTPUTS) as stage:
            job.add_kept_keywords(out)
            with working("Reading"):
                inputs = Inputs(job, out)
                dataset, X, y = inputs.dataset, inputs.X, inputs.with_answers(inputs.answers)
            (stage / "job.toml").write_text(repeating_job(inputs, out, job_file), encoding="utf-8")
            if not quiet:
                describe(dataset, inputs.kinds, y)
            with working("Fitting"), placed_in(dataset.table):
                model = job.classifier().fit(X, y)
            if (unused := model.state_.encoder.unused) and not quiet:
                say(f"  not used, since they are constant or only repeat the groups' make-up: {listed(unused)}")
            summary, diagnosis = write_fit(model, dataset, inputs.kinds, stage) | {"warnings": warnings}, None
            with working("Judging the result"), placed_in(dataset.table):
                sheet = []
                try:
                    if job.diagnose:
                        judged = diagnose(model, X, y)
                        summary, diagnosis = summary | write_diagnosis(judged, dataset, stage), judged
                    sheet = sheet_of(inputs, model.state_, y, None if diagnosis is None else diagnosis.encoded)
                except (ValueError, ArithmeticError, LookupError, MemoryError) as error:
                    warn(f"The fit is saved, but it could not be judged: {error}")
            written = write_summary(summary, stage)
        written += close_round(out, inputs, sheet)
    if not quiet:
        said = [] if diagnosis is None else list(map(for_terminal, diagnosis.judgement.findings))
        conclude(model, [one for one in warnings if one not in said])
        if diagnosis is not None:
            judging.print_diagnosis(diagnosis, summary)
        say(f"Wrote {', '.join(written)} to {out}", "bold")
        if len(sheet) > 1 and SHEET in written:
            say(f"To check rows, run dimly review {out}; or fill in {SHEET}, and add --answers {out / SHEET}.")
    return model


def inspect(job: Job, out: Path | None) -> None:
    with collected_warnings() as warnings, TemporaryDirectory() as empty:
        job.add_kept_keywords(out or Path(empty))
        with working("Reading"):
            inputs = Inputs(job, out or Path(empty), may_lack_labels=True)
            y = inputs.with_answers(inputs.answers)
        describe(inputs.dataset, inputs.kinds, y if y.sources else None)
        describe_columns(inputs.dataset, inputs.kinds, inputs.X)
        for remark in odd_classes(classes_of(y)):
            warn(remark)
        if y.sources:
            with placed_in(inputs.dataset.table):
                warn_of_leaks(inputs.X, resolve(y, len(inputs.dataset.table)))
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")
    say("Nothing was fitted or written.", "dim")


def cluster(job: Job, n_clusters: int, balance: Any, out: Path) -> None:
    job.settle_image_folder(is_labelled=False)
    check_not_inputs((out / name for name in OUTPUTS), job.inputs)
    with collected_warnings() as warnings, staged_folder(out, OUTPUTS) as stage:
        with working("Reading"):
            dataset = Dataset(job)
            X, kinds = features_of(dataset)
        if X is None:
            raise DimlyError(f"{job.data} has no feature to cluster by. Ignore fewer columns.")
        describe(dataset, kinds, None)
        model = WeakClustering(n_clusters, balance, **job.parameters)
        with working("Clustering"), placed_in(dataset.table):
            model.fit(X)
        sizes = np.bincount(model.labels_, minlength=n_clusters).tolist()
        diagnosis = diagnose(model, X)
        write_report(diagnosis, stage / "report.html")
        summary = write_fit(model, dataset, kinds, stage) | {"warnings": warnings, "cluster_sizes": sizes}
        written = write_summary(summary | {"verdict": diagnosis.verdict}, stage)
    conclude(model, warnings)
    judging.print_verdict(diagnosis.judgement, [])
    say(f"Cluster sizes: {', '.join(f'{size:,}' for size in sizes)}")
    say(f"Wrote {', '.join(written)} to {out}", "bold")


def predict(model_file: Path, job: Job, out: Path, min_confidence: float = 0.0) -> None:
    check_not_inputs([out], [model_file, *job.inputs])
    check_table_name(out)
    model = load(model_file)
    state, table = model.state_, _new_rows(model.state_, job, job.data) if job.data else None
    job.id = job.id or [name for name in state.id_columns if table is not None and name in table.names]
    if job.source:
        frame = _with_evidence(model, Dataset(job, table))
    elif table is None:
        raise DimlyError("There are no rows to predict. Give DATA after the model.")
    else:
        frame = predictions(id_frame(table, job.id), state.classes, p=(p := probabilities_for(model, table, job.id)))
        if any("phrases" in learnt.numbers for learnt in state.sources.values()):
            given = posterior_of(state, Evidence(len(table), state.classes, ()), safe_log(p.T), texts_for(state, table))
            frame = predictions(id_frame(table, job.id), state.classes, p=p, posterior=given).assign(
                label=frame["label"]
            )
    if min_confidence:
        sure = (
            frame[[f"{'posterior' if job.source else 'p'}_{label}" for label in state.classes]].max(axis=1)
            >= min_confidence
        )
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


def _with_evidence(model: Any, dataset: Dataset) -> Any:
    state, table = model.state_, dataset.table
    if not isinstance(model, WeakClassifier):
        raise DimlyError("This model is a clustering, which votes cannot name. Leave them out.")
    # In files, classes are text.
    classes = list(map(str, state.classes))
    dataset.job.source = [spec | {"classes": classes} for spec in dataset.job.source]
    with collected_warnings() as warnings, placed_in(table):
        evidence = resolve(supervision_of(dataset), len(table), classes)
        if state.encoder.n_columns:
            p = probabilities_for(model, table, list(dataset.roles))
        else:
            p = model.predict_proba(np.zeros((len(table), 0)))
        given = posterior_of(state, evidence, safe_log(p.T), texts_for(state, table))
    for line in [f"{one.path}: {note}" for one in dataset.files for note in one.notes] + warnings:
        say(f"  {line}")
    return predictions(dataset.id_frame(), state.classes, p=p, posterior=given)


def evaluate(model_file: Path, data: Path, column: str, out: Path | None, job: Job, missing: str | None) -> None:
    check_not_inputs([] if out is None else [out], [model_file, data])
    model = load(model_file)
    table, ids = _new_rows(model.state_, job, str(data)).spelt_as([column]), job.id
    if not isinstance(model, WeakClassifier):
        raise DimlyError(f"{model_file} is a clustering, whose clusters have no names. Use dimly predict, and compare.")
    classes = model.classes_.tolist()
    spelt = {unicodedata.normalize(form, str(label)): label for form in ("NFD", "NFC") for label in classes}
    truth = [job.rename.get(label, label) for label in table.labels(column, [*spelt, *job.rename])]
    truth = [label if label in classes else spelt.get(label, label) for label in truth]
    probabilities = probabilities_for(model, table, [column, *ids, *model.state_.id_columns])
    with placed_in(table):
        result = of_probabilities(probabilities, classes, labels(truth, missing=missing, name=column, classes=classes))
    judging.print_evaluation(result)
    if out is not None:
        tables = {name: records(getattr(result, name)) for name in ("calibration", "by_class", "acceptance")}
        tables["confusion"] = result.confusion.to_numpy().tolist()
        with replacing(out) as temporary:
            temporary.write_text(json.dumps(vars(result) | tables | {"classes": classes}, indent=2) + "\n", "utf-8")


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
        return softmax(model.state_.scores(X)).T


def conclude(model: Any, warnings: list[str]) -> None:
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")
    others = list(dict.fromkeys(recipe.model for recipe in model.state_.recipes if recipe.model != model.model_))
    blended = f", averaged with {' and '.join(others)}" if others else ""
    if model.n_features_in_:
        say(f"Model: {model.model_} with alpha {model.alpha_:.3g}{blended}", "bold")


def texts_for(state: FitState, table: Table) -> Any:
    """The columns in which the model's keywords are matched."""
    names = [name for learnt in state.sources.values() for name in learnt.numbers.get("columns", ())]
    return pd.DataFrame(
        {name: table.text(name) for name in names or state.encoder.names or () if names or name in table.names},
        dtype=object,
    )
