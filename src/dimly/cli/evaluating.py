"""Runs `dimly evaluate`, which scores a saved model against true labels."""

import json
from pathlib import Path

import pandas as pd

from dimly.archive import atomic_write
from dimly.cli import results
from dimly.cli.predicting import print_file_notes
from dimly.cli.printing import collected_warnings, progress_bar
from dimly.diagnosis.accuracy.evaluation import evaluate as evaluate_model
from dimly.estimators.persistence import load
from dimly.files.writing import check_not_inputs, to_json_records
from dimly.jobs.applying import read_evaluation_data, read_new_rows
from dimly.jobs.dataset import locating_errors
from dimly.jobs.job import Job
from dimly.report.tables import label_lines


def evaluate(model_file: Path, data: Path, column: str, out: Path | None, job: Job, missing: str | None) -> None:
    """Score a saved model against the true labels in `column`, print the metrics, and write them to `out` as JSON.

    With `out=None` nothing is written. `missing` is a value that marks an unlabelled row.
    """
    check_not_inputs([] if out is None else [out], [model_file, data])
    model = load(model_file)
    with collected_warnings() as warnings, progress_bar("Predicting"):
        table = read_new_rows(model.state_, job, str(data))
        with locating_errors(table):
            result = evaluate_model(model, *read_evaluation_data(model, job, table, column, missing))
    print_file_notes([table], warnings)
    # A multi-label model's result is a table with one row per label.
    if isinstance(result, pd.DataFrame):
        results.show_frame(label_lines(result), len(result), "")
        metrics = {"by_label": to_json_records(result.reset_index())}
    else:
        results.print_evaluation(result)
        tables = {name: to_json_records(getattr(result, name)) for name in ("calibration", "by_class", "acceptance")}
        metrics = vars(result) | tables | {"confusion": result.confusion.to_numpy().tolist()}
    if out is not None:
        with atomic_write(out) as temporary:
            temporary.write_text(json.dumps(metrics | {"classes": model.classes_.tolist()}, indent=2) + "\n", "utf-8")
