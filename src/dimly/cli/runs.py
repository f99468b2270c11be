"""What `fit`, `cluster`, `predict` and `evaluate` do, once their arguments are read."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dimly.archive import replacing
from dimly.arrays import Array, softmax
from dimly.cli import judging
from dimly.cli.assembly import describe, features_of, supervision_of
from dimly.cli.dataset import Dataset, id_frame, placed_in
from dimly.cli.job import Job, loss_in, read_job
from dimly.cli.printing import collected_warnings, for_terminal, say, working
from dimly.diagnosis.diagnosis import diagnose
from dimly.diagnosis.evaluation import of_probabilities
from dimly.errors import DimlyError, listed, shown
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.clustering import WeakClustering
from dimly.estimators.persistence import load
from dimly.features.columns import Category
from dimly.files import ReadOptions, Table, read_table
from dimly.files.writing import check_not_inputs, staged_folder, write_table
from dimly.kinds.labels import labels
from dimly.report.page import write_report
from dimly.version import __version__

OUTPUTS = ("predictions.csv", "model.dimly", "job.toml", "summary.json", "report.html", "review.csv")


def fit(job: Job, out: Path, job_file: Path | None = None, quiet: bool = False) -> WeakClassifier:
    check_not_inputs((out / name for name in OUTPUTS), job.inputs)
    with collected_warnings() as warnings, staged_folder(out, OUTPUTS) as stage:
        with working("Reading"):
            dataset = Dataset(job)
            y = supervision_of(dataset)
            X, kinds = features_of(dataset)
            for name in job.by:
                dataset.table.column(name)
        repeat = replace(job, columns=kinds).as_toml(out)
        if job_file is not None and job_file.resolve() == (out / "job.toml").resolve():
            repeat = _unchanged_job(job_file, job, out)
        if not quiet:
            describe(dataset, kinds, y)
        parameters: dict[str, Any] = job.model | {"loss": loss_in(job.model.get("loss", "log"))}
        model = WeakClassifier(random_state=job.seed, **parameters)
        with working("Fitting"), placed_in(dataset.table):
            model.fit(X, y)
        unused = model.state_.encoder.unused
        if unused and not quiet:
            say(f"  not used, since they are constant or only repeat the groups' make-up: {listed(unused)}")
        model.state_ = replace(model.state_, id_columns=tuple(dataset.ids))
        classes = model.classes_
        frames = [by_class("p", classes, model.probabilities_), by_class("posterior", classes, model.posterior_)]
        write_table(
            with_ids(dataset.id_frame(), "label", classes[model.posterior_.argmax(axis=1)], frames),
            stage / "predictions.csv",
        )
        model.save(stage / "model.dimly")
        (stage / "job.toml").write_text(repeat, encoding="utf-8")
        summary = _summary(model, dataset, kinds, warnings) | {"classes": classes.tolist()}
        if job.diagnose:
            with working("Judging the result"), placed_in(dataset.table):
                diagnosis = diagnose(model, X, y)
                summary |= judging.write_diagnosis(diagnosis, dataset, stage)
        _write_summary(summary, stage)
        written = [name for name in OUTPUTS if (stage / name).exists()]
    if not quiet:
        _conclude(model, [one for one in warnings if not job.diagnose or one not in map(for_terminal, model.notes_)])
        if job.diagnose:
            judging.print_diagnosis(diagnosis, summary)
        say(f"Wrote {', '.join(written)} to {out}", "bold")
    return model


def _unchanged_job(job_file: Path, job: Job, out: Path) -> str:
    """The job file is both an input and an output here, so it may only stay as it is."""
    if read_job(job_file).as_toml(out) != job.as_toml(out):
        raise DimlyError(f"{job_file} is an input, and these flags would overwrite it. Choose another --out.")
    return job_file.read_bytes().decode()


def cluster(job: Job, n_clusters: int, balance: Any, out: Path) -> None:
    check_not_inputs((out / name for name in OUTPUTS), job.inputs)
    with collected_warnings() as warnings, staged_folder(out, OUTPUTS) as stage:
        with working("Reading"):
            dataset = Dataset(job)
            X, kinds = features_of(dataset)
        if X is None:
            raise DimlyError(f"{job.data} has no feature to cluster by. Ignore fewer columns.")
        describe(dataset, kinds, None)
        model = WeakClustering(n_clusters, balance, random_state=job.seed, **job.model)
        with working("Clustering"), placed_in(dataset.table):
            model.fit(X)
        model.state_ = replace(model.state_, id_columns=tuple(dataset.ids))
        frames = [by_class("p", np.arange(n_clusters), model.probabilities_)]
        write_table(with_ids(dataset.id_frame(), "label", model.labels_, frames), stage / "predictions.csv")
        model.save(stage / "model.dimly")
        sizes = np.bincount(model.labels_, minlength=n_clusters).tolist()
        diagnosis = diagnose(model, X)
        write_report(diagnosis, stage / "report.html")
        summary = _summary(model, dataset, kinds, warnings)
        _write_summary(summary | {"cluster_sizes": sizes, "verdict": diagnosis.verdict}, stage)
        written = [name for name in OUTPUTS if (stage / name).exists()]
    _conclude(model, warnings)
    judging.print_verdict(diagnosis.judgement, [])
    say(f"Cluster sizes: {', '.join(f'{size:,}' for size in sizes)}")
    say(f"Wrote {', '.join(written)} to {out}", "bold")


def predict(model_file: Path, data: Path, out: Path, ids: list[str], options: ReadOptions) -> None:
    check_not_inputs([out], [model_file, data])
    model, table = load(model_file), read_table(data, options)
    ids = ids or [name for name in model.state_.id_columns if name in table.names]
    probabilities = probabilities_for(model, table, ids)
    classes = getattr(model, "classes_", np.arange(probabilities.shape[1]))
    frame = with_ids(
        id_frame(table, ids), "label", classes[probabilities.argmax(axis=1)], [by_class("p", classes, probabilities)]
    )
    with replacing(out) as temporary:
        write_table(frame, temporary, out.suffix)
    say(f"Wrote {len(frame):,} predictions to {out}", "bold")


def evaluate(model_file: Path, data: Path, column: str, out: Path | None, job: Job, missing: str | None) -> None:
    check_not_inputs([] if out is None else [out], [model_file, data])
    model, table, ids = load(model_file), read_table(data, job.options()), job.id
    if not isinstance(model, WeakClassifier):
        raise DimlyError(f"{model_file} is a clustering, whose clusters have no names. Use dimly predict, and compare.")
    truth, classes = [job.rename.get(label, label) for label in table.keys([column])], model.classes_.tolist()
    probabilities = probabilities_for(model, table, [column, *ids, *model.state_.id_columns])
    with placed_in(table):
        result = of_probabilities(probabilities, classes, labels(truth, missing=missing, name=column, classes=classes))
    judging.print_evaluation(result)
    if out is not None:
        tables = {"calibration": judging.records(result.calibration), "confusion": result.confusion.to_numpy().tolist()}
        with replacing(out) as temporary:
            temporary.write_text(json.dumps(vars(result) | tables | {"classes": classes}, indent=2) + "\n", "utf-8")


def probabilities_for(model: Any, table: Table, not_features: list[str]) -> Array:
    """The model's probabilities for a file's rows, with each column read as it was in training."""
    encoder = model.state_.encoder
    say(f"Read {table.path}: {'; '.join(table.notes)}")
    if encoder.n_columns == 0:
        raise DimlyError("This model has no features, so it cannot predict new rows. Its own are in predictions.csv.")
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


def by_class(prefix: str, classes: Array, values: Array) -> Any:
    return pd.DataFrame(values, columns=[f"{prefix}_{label}" for label in classes])


def with_ids(ids: Any, name: str, values: Array, frames: list[Any]) -> Any:
    results = pd.concat([pd.DataFrame({name: values}), *frames], axis=1)
    return pd.concat([ids.rename(columns=lambda one: f"{one}_id" if one in results.columns else one), results], axis=1)


def _summary(model: Any, dataset: Dataset, kinds: dict[str, str], warnings: list[str]) -> dict[str, Any]:
    return {
        "version": __version__,
        "rows": len(dataset.table),
        "model": model.model_,
        "blend": [{"model": recipe.model, "weight": recipe.weight} for recipe in model.state_.recipes],
        "alpha": model.alpha_,
        "principle": model.principle_,
        "converged": bool(model.converged_),
        "features": kinds,
        "files": {str(table.path): table.notes for table in dataset.files},
        "warnings": warnings,
    }


def _write_summary(summary: dict[str, Any], stage: Path) -> None:
    (stage / "summary.json").write_text(
        json.dumps(summary, indent=2, ensure_ascii=False, allow_nan=False) + "\n", "utf-8"
    )


def _conclude(model: Any, warnings: list[str]) -> None:
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")
    others = list(dict.fromkeys(recipe.model for recipe in model.state_.recipes if recipe.model != model.model_))
    blended = f", averaged with {' and '.join(others)}" if others else ""
    if model.n_features_in_:
        say(f"Model: {model.model_} with alpha {model.alpha_:.3g}{blended}", "bold")
