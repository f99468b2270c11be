"""Writes a run's result files into its staging folder."""

import json
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.accuracy.by_batch import BatchAccuracy
from dimly.diagnosis.comparison import Comparison
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.multilabel import MultiLabelDiagnosis
from dimly.diagnosis.planning.plan import Plan
from dimly.estimators.base import WeakEstimator
from dimly.estimators.export import export
from dimly.estimators.predictions import Predictions
from dimly.files.writing import to_json_records, write_table
from dimly.fitting.state import FitState
from dimly.jobs.dataset import Dataset, prepend_ids
from dimly.progress import logger
from dimly.project.names import CHECKS, METHODS, MODEL, PREDICTIONS, REPORT, RESULTS, SUMMARY, TRANSFORMER
from dimly.report.page import write_report
from dimly.version import __version__

# The maximum number of rows in review.csv and in uncovered.csv.
MAX_REVIEW_LINES = 100_000


def write_model(model: WeakEstimator[Any], ids: Sequence[str], kinds: dict[str, str], stage: Path) -> dict[str, Any]:
    """Write `model.dimly` with the names of the id columns, and return the model's entries for `summary.json`."""
    model.state_ = replace(model.state_, id_columns=tuple(ids))
    model.save(stage / MODEL)
    return {
        "version": __version__,
        "model": model.model_,
        "blend": [{"model": recipe.model, "weight": recipe.weight} for recipe in model.state_.recipes],
        "alpha": model.alpha_,
        "principle": model.principle_,
        "converged": bool(model.converged_),
        "classes": model.state_.classes,
        "features": kinds,
    }


def write_fit(
    model: WeakEstimator[Any],
    dataset: Dataset,
    X: Any,
    kinds: dict[str, str],
    stage: Path,
    accepted: Array,
    diagnosis: Any = None,
) -> dict[str, Any]:
    """Write the model, `predictions.csv` and any fine-tuned transformer, and return their entries for `summary.json`.

    `accepted` marks the rows whose labels need no check. A `Diagnosis` replaces it with its own mask, which may accept
    more rows, and adds its acceptance thresholds to the saved model.
    """
    model, n_rows = copy(model), len(dataset.table)
    # The fit may include answered rows that have since left the table. They come last, and are not written.
    table_rows_only = {name: getattr(model.state_, name)[:n_rows] for name in ("probabilities", "posterior")}
    if isinstance(diagnosis, Diagnosis):
        model.state_, accepted = diagnosis.with_thresholds(model.state_, dataset.current_rows), diagnosis.accepted
    model.state_ = state = replace(model.state_, conventions=dataset.table.conventions, **table_rows_only)
    tables = {"p": state.probabilities} | ({"posterior": state.posterior} if len(state.posterior) else {})
    if isinstance(diagnosis, Diagnosis):
        unfamiliar = diagnosis.unfamiliar
    else:
        unfamiliar = np.zeros(n_rows, dtype=bool) if X is None else state.unfamiliar(X[:n_rows])
    frame = Predictions(state.target, state.label_probabilities, tables, accepted[:n_rows], unfamiliar).table()
    write_table(prepend_ids(dataset.id_frame(), frame), stage / PREDICTIONS)
    files = {str(table.path): table.notes for table in dataset.files}
    counts: dict[str, Any] = {"rows": n_rows, "unfamiliar": int(unfamiliar.sum())}
    if model.get_params().get("other") is not None:
        counts["other"] = {"class": model.other, "rows": int(np.sum(frame["label"] == model.other))}
    if isinstance(state, FitState) and state.tuned is not None:
        export(state, stage / TRANSFORMER)
        export_accuracy = dict(zip(("accuracy", "lower", "upper", "n"), state.tuned.accuracy, strict=False))
        counts["tuning"] = {"delivered": state.tuned.is_delivered, "export": export_accuracy or None}
    return write_model(model, dataset.ids, kinds, stage) | counts | {"files": files}


def write_summary(summary: dict[str, Any], stage: Path) -> list[str]:
    """Write `summary.json`, and return the names of all the staged results."""
    (stage / SUMMARY).write_text(json.dumps(summary, indent=2, ensure_ascii=False, allow_nan=False) + "\n", "utf-8")
    return [name for name in (*RESULTS, TRANSFORMER) if (stage / name).exists()]


def comparison_json(comparison: Comparison) -> bytes:
    """Return the content of `comparison.json`."""
    return (json.dumps(comparison.summary(), indent=2, ensure_ascii=False) + "\n").encode(errors="replace")


def write_diagnosis(
    diagnosis: Diagnosis | MultiLabelDiagnosis,
    dataset: Dataset,
    stage: Path,
    notes: Sequence[str] = (),
    batches: BatchAccuracy | None = None,
    estimated: str = "",
    plan: Plan | None = None,
) -> dict[str, Any]:
    """Write the diagnosis's tables, `methods.md` and `report.html`, and return their entries for `summary.json`.

    The diagnosis's verdict is updated in place with the class shares and with news of the latest batch. `estimated` is
    the methods sentence for the folder's current estimates.
    """
    summary = {"rules": to_json_records(diagnosis.rules), "annotators": to_json_records(diagnosis.annotators)}
    tables = {"annotators.csv": diagnosis.annotators, "rules.csv": diagnosis.rules}
    report_options = dict[str, Any]()
    suspects = diagnosis.suspects.head(MAX_REVIEW_LINES)
    if isinstance(diagnosis, Diagnosis):
        logger.info("Finding class shares and their intervals")
        by = dataset.job.by or (["kind"] if dataset.job.margins else [])
        shares = {
            name: diagnosis.shares(dataset.table.keys([name])) for name in by if diagnosis.has_shares or dataset.job.by
        }
        diagnosis.judgement = diagnosis.verdict_with_shares(shares.values())
        districts = diagnosis.districts(dataset.table.keys(["kind"])) if dataset.job.margins else pd.DataFrame()
        suspects, uncovered = map(diagnosis.with_text, (suspects, diagnosis.uncovered.head(MAX_REVIEW_LINES)))
        if len(diagnosis.rules):
            write_table(_with_ids(uncovered, dataset), stage / "uncovered.csv")
        tables["districts.csv"] = districts
        write_methods(diagnosis, dataset, stage, estimated)
        if batches is not None:
            is_new = np.asarray(dataset.batch) == np.max(np.asarray(dataset.batch))
            batch_news = [
                batches.last_batch_sentence,
                *batches.comparison_sentences,
                *_describe_missing_class(diagnosis.missing_classes(is_new)),
            ]
            diagnosis.judgement = replace(diagnosis.judgement, news=[*batch_news, *diagnosis.judgement.news])
            summary |= {
                "batches": to_json_records(batches.table),
                "against_earlier": json.loads(batches.models.to_json(orient="index")),
            }
        report_options = {
            "batches": batches,
            "plan": plan,
            "in_folder": True,
            "districts": districts,
            "shares": {f"Shares by {name}": table for name, table in shares.items()},
        }
        summary |= {
            name: to_json_records(getattr(diagnosis, name)) for name in ("by_class", "acceptance", "sources", "themes")
        } | {
            "shares": to_json_records(diagnosis.shares()) if diagnosis.has_shares else None,
            "shares_by": {name: to_json_records(table) for name, table in shares.items()},
            "next": to_json_records(_with_ids(diagnosis.next, dataset)),
        }
    write_table(_with_ids(suspects, dataset), stage / "review.csv")
    for name in (name for name in tables if len(tables[name])):
        write_table(tables[name], stage / name)
    logger.info("Writing the report")
    row_names = dataset.table.keys(dataset.ids) if dataset.ids else None
    write_report(
        diagnosis, stage / REPORT, title=dataset.table.path.name, row_names=row_names, notes=notes, **report_options
    )
    return diagnosis.summary() | summary


def _describe_missing_class(themes: Any) -> list[str]:
    """Return a sentence on the largest theme of new rows that no class seems to cover, in a list that may be empty."""
    return [
        f"{theme.rows:,} of the newest rows may be a class that the model lacks: "
        f"{', '.join(theme.words.split(', ')[:4])}. If so, add it under Classes in dimly review."
        for theme in themes.head(1).itertuples()
    ]


def write_methods(diagnosis: Diagnosis, dataset: Dataset, stage: Path, estimated: str = "") -> None:
    """Write `methods.md` and `checks.csv`, for a paper. `estimated` is a sentence that describes any estimate made."""
    (stage / METHODS).write_text(diagnosis.methods_with(estimated), "utf-8", "replace")
    if len(diagnosis.checks):
        write_table(_with_ids(diagnosis.checks, dataset), stage / CHECKS)


def _with_ids(table: Any, dataset: Dataset) -> Any:
    """Return `table` with the dataset's id columns in front, looked up by the table's `row` column."""
    if not dataset.ids:
        return table
    return prepend_ids(
        dataset.id_frame().reindex(table["row"].fillna(-1).to_numpy(dtype=int)).set_axis(table.index), table
    )
