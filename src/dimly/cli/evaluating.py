"""Runs `dimly evaluate`, which scores a saved model against true labels."""

import json
from pathlib import Path

import pandas as pd

from dimly.archive import replacing
from dimly.cli import results
from dimly.cli.applying import say_how_read
from dimly.cli.printing import collected_warnings, working
from dimly.diagnosis.accuracy.evaluation import evaluate as evaluate_model
from dimly.estimators.persistence import load
from dimly.files.writing import check_not_inputs, records
from dimly.jobs.applying import new_rows, rows_with_true_labels
from dimly.jobs.dataset import placed_in
from dimly.jobs.job import Job
from dimly.report.tables import label_lines


def evaluate(model_file: Path, data: Path, column: str, out: Path | None, job: Job, missing: str | None) -> None:
    """Score a saved model against the true labels in `column`, print the metrics, and write them to `out` as JSON.

    With `out=None` nothing is written. `missing` is a value that marks an unlabelled row.
    """
    check_not_inputs([] if out is None else [out], [model_file, data])
    model = load(model_file)
    with collected_warnings() as warnings, working("Predicting"):
        table = new_rows(model.state_, job, str(data))
        with placed_in(table):
            result = evaluate_model(model, *rows_with_true_labels(model, job, table, column, missing))
    say_how_read([table], warnings)
    # A multi-label model's result is a table with one row per label.
    if isinstance(result, pd.DataFrame):
        results.show_frame(label_lines(result), len(result), "")
        metrics = {"by_label": records(result.reset_index())}
    else:
        results.print_evaluation(result)
        tables = {name: records(getattr(result, name)) for name in ("calibration", "by_class", "acceptance")}
        metrics = vars(result) | tables | {"confusion": result.confusion.to_numpy().tolist()}
    if out is not None:
        with replacing(out) as temporary:
            temporary.write_text(json.dumps(metrics | {"classes": model.classes_.tolist()}, indent=2) + "\n", "utf-8")
