"""What `fit`, `inspect` and `cluster` do, once their arguments are read."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from dimly.checking.events import PICKED
from dimly.checking.folder import ANSWERS
from dimly.checking.reviewers import agreement_in_words, pairs_of
from dimly.cli import results
from dimly.cli.describing import describe, describe_columns
from dimly.cli.printing import collected_warnings, for_terminal, if_it_can_be_judged, say, say_warnings, working
from dimly.diagnosis.diagnose import diagnose
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.errors import DimlyError, listed, warn
from dimly.estimators.clustering import WeakClustering
from dimly.estimators.leaks import warn_of_leaks
from dimly.files.writing import check_not_inputs, set_aside, staged_folder
from dimly.fitting.state import Settled
from dimly.jobs.assembly import features_of, supervision_of
from dimly.jobs.batches import batches_of
from dimly.jobs.dataset import Dataset, placed_in
from dimly.jobs.goals import Goal, goal_of
from dimly.jobs.inputs import Inputs
from dimly.jobs.job import Job
from dimly.jobs.job_file import is_as_written
from dimly.jobs.outputs import OUTPUTS, job_text, write_diagnosis, write_fit, write_summary
from dimly.jobs.sheet import SHEET, NextSheet, close_round, has_rows_to_ask
from dimly.kinds.descriptions import check_described
from dimly.labelling.outcome import Labelling
from dimly.report.page import write_report
from dimly.supervision.classes import odd_classes
from dimly.supervision.evidence import classes_of, resolve


def fit(
    job: Job, out: Path, job_file: Path | None = None, quiet: bool = False, labelling: Labelling | None = None
) -> Any:
    """After `dimly label`, the labels are those that its agreement was shown for."""
    check_not_inputs((out / name for name in OUTPUTS), job.inputs)
    with collected_warnings() as warnings:
        with staged_folder(out, OUTPUTS) as stage:
            with working("Reading"):
                inputs = Inputs(job, out)
                dataset, X, y = inputs.dataset, inputs.X, inputs.y
            (stage / "job.toml").write_bytes(text := job_text(inputs, out, job_file))
            if not (quiet or labelling):
                describe(dataset, inputs.kinds, y)
            with working("Fitting"), placed_in(dataset.table):
                # A warm start keeps the encoded rows, which the diagnosis would otherwise make again.
                model: Any = job.classifier().set_params(warm_start=True).fit(X, y).set_params(warm_start=False)
            goal = None if labelling else goal_of(inputs, inputs.checks)
            if labelling is not None:
                model.state_ = model.state_.held_to(Settled(*pd.factorize(labelling.labels)), inputs.is_exact)
                given = model.state_.target.labels(model.posterior_)[: len(inputs.rows)].astype(object)
                labelling = labelling.overruled_by(np.where(inputs.is_exact, given, np.array(None)))
            elif goal is not None and goal.settled is not None:
                model.state_ = model.state_.held_to(goal.settled, inputs.is_exact)
            notes = ([] if labelling is None else labelling.sentences()) + _of_the_reviewers(inputs)
            if (unused := model.state_.encoder.unused) and not quiet:
                say(f"  not used, since they are constant or only repeat the groups' make-up: {listed(unused)}")
            summary, diagnosis, sheet = dict[str, Any](), None, None
            with working("Judging the result"), placed_in(dataset.table), if_it_can_be_judged():
                if job.diagnose:
                    found = _diagnosed(model, inputs, goal, labelling)
                    batches = batches_of(dataset, found) if isinstance(found, Diagnosis) else None
                    summary, diagnosis = write_diagnosis(found, dataset, stage, notes, batches), found
                if has_rows_to_ask(inputs):
                    sheet = NextSheet(inputs, model.state_, diagnosis)
            fitted = write_fit(model, dataset, X, inputs.kinds, stage, inputs.is_exact, diagnosis)
            fitted |= {} if labelling is None else {"labelling": labelling.summary()}
            written = write_summary(summary := fitted | {"warnings": warnings, "notes": notes} | summary, stage)
            if (old := out / "job.toml").exists() and old.read_bytes() != text and not is_as_written(old):
                warn(f"{old} is written anew. The one with your own comments is now {set_aside(old)}.")
        written += close_round(inputs, sheet)
    if not quiet:
        said = [] if diagnosis is None else list(map(for_terminal, diagnosis.judgement.findings))
        conclude(model, [one for one in warnings if one not in said])
        _say_the_result(inputs, diagnosis, summary, written)
    return model


def _diagnosed(model: Any, inputs: Inputs, goal: Goal | None, labelling: Labelling | None) -> Any:
    found = diagnose(model, inputs.X, inputs.y, **inputs.job.aims)
    if goal is not None:
        found.judgement = goal.progress(found.standing).told_in(found.judgement)
    if labelling is not None:
        found.judgement = replace(found.judgement, result=[labelling.agreement_in_words])
    return found


def _say_the_result(inputs: Inputs, diagnosis: Any, summary: dict[str, Any], written: list[str]) -> None:
    out, history = inputs.folder.path, inputs.checks.history
    results.print_strays(summary)
    if diagnosis is not None:
        results.print_tables(diagnosis, summary)
    say(f"Wrote {', '.join(written)} to {out}", "bold")
    if ANSWERS in written:
        keys = [key for key, label in history.labels.items() if label]
        n_picked = sum(history.why(key) == PICKED for key in keys)
        picked = (
            f" The {n_picked:,} on picked rows teach, and the others measure too." if 0 < n_picked < len(keys) else ""
        )
        say(f"Your {len(keys):,} answers are kept in {ANSWERS}.{picked}")
    for note in (one for one in summary["notes"] if one not in summary.get("lead", ())):
        say(note, "bold")
    how = f"To check rows, run dimly review {out}; or fill in {SHEET}, and add --answers {out / SHEET}."
    results.print_ending(diagnosis, [how] if SHEET in written and history.sheets[-1].suggestions else [])


def _of_the_reviewers(inputs: Inputs) -> list[str]:
    pairs = pairs_of(inputs.checks.history, inputs.renamed)
    if count := sum(one.is_open for one in pairs):
        warn(f"Reviewers disagree on {count:,} row(s). The first answer counts, until you settle them in dimly review.")
    return agreement_in_words(pairs)


def inspect(job: Job, out: Path | None) -> None:
    with collected_warnings() as warnings, TemporaryDirectory() as empty:
        with working("Reading"):
            inputs = Inputs(job, out or Path(empty), may_lack_labels=True)
            y = inputs.y
        describe(inputs.dataset, inputs.kinds, y if y.sources else None)
        describe_columns(inputs.dataset, inputs.kinds, inputs.X)
        for remark in odd_classes([one for one in classes_of(y) if one != job.other]):
            warn(remark)
        if y.sources:
            with placed_in(inputs.dataset.table):
                check_described(evidence := resolve(y, len(y), other=job.other))
                warn_of_leaks(inputs.X, evidence.classes)
    say_warnings(warnings)
    say("Nothing was fitted or written.", "dim")


def cluster(job: Job, n_clusters: int, balance: Any, out: Path) -> None:
    check_not_inputs((out / name for name in OUTPUTS), job.inputs)
    with collected_warnings() as warnings, staged_folder(out, OUTPUTS) as stage:
        with working("Reading"):
            dataset = Dataset(job)
            y = supervision_of(dataset) if job.source else None
            X, kinds = features_of(dataset)
        if X is None:
            raise DimlyError(f"{job.data} has no feature to cluster by. Ignore fewer columns.")
        describe(dataset, kinds, None)
        model = WeakClustering(n_clusters, balance, **job.parameters)
        with working("Clustering"), placed_in(dataset.table):
            model.fit(X, y)
        sizes = np.bincount(model.labels_, minlength=n_clusters).tolist()
        diagnosis = diagnose(model, X)
        write_report(diagnosis, stage / "report.html", title=dataset.table.path.name)
        summary = write_fit(model, dataset, X, kinds, stage, np.zeros(len(X), dtype=bool)) | {
            "warnings": warnings,
            "cluster_sizes": sizes,
        }
        written = write_summary(summary | diagnosis.judgement.summary(), stage)
    conclude(model, warnings)
    say(f"Cluster sizes: {', '.join(f'{size:,}' for size in sizes)}")
    say(f"Wrote {', '.join(written)} to {out}", "bold")
    results.print_verdict(diagnosis.judgement, [])


def conclude(model: Any, warnings: list[str]) -> None:
    say_warnings(warnings)
    others = list(dict.fromkeys(recipe.model for recipe in model.state_.recipes if recipe.model != model.model_))
    blended = f", averaged with {' and '.join(others)}" if others else ""
    if model.n_features_in_:
        say(f"Model: {model.model_} with alpha {model.alpha_:.3g}{blended}", "bold")
