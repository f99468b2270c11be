"""From a saved model and a table with true labels to an evaluation."""

import unicodedata
from typing import Any

from dimly.diagnosis.evaluation import evaluate
from dimly.errors import DimlyError
from dimly.estimators.clustering import WeakClustering
from dimly.estimators.multilabel import WeakMultiLabelClassifier
from dimly.files.table import Table
from dimly.jobs.applying import features_for
from dimly.jobs.dataset import placed_in
from dimly.jobs.job import Job
from dimly.kinds.labels import labels


def evaluated(model: Any, job: Job, table: Table, column: str, missing: str | None) -> Any:
    """What `dimly.evaluate` returns, for the true labels in a column."""
    if isinstance(model, WeakClustering):
        raise DimlyError("This model is a clustering, whose clusters have no names. Use dimly predict, and compare.")
    classes, table = model.classes_.tolist(), table.spelt_as([column])
    spelt = {unicodedata.normalize(form, str(label)): label for form in ("NFD", "NFC") for label in classes}
    truth = [job.rename.get(label, label) for label in table.labels(column, [*spelt, *job.rename])]
    truth = [label if label in classes else spelt.get(label, label) for label in truth]
    X = features_for(model.state_, table, [column, *job.id, *model.state_.id_columns])
    with placed_in(table):
        if isinstance(model, WeakMultiLabelClassifier):
            return evaluate(model, X, [None if label == missing else label for label in truth])
        return evaluate(model, X, labels(truth, missing=missing, name=column, classes=classes))
