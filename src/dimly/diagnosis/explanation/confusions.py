"""Find the pairs of classes that are confused most, from the checks or else from the model's probabilities."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.accuracy.measured import HeldOutPredictions
from dimly.diagnosis.audit import Audit
from dimly.errors import format_count, short_repr

COLUMNS = ["true", "given", "errors", "examples", "texts"]
# The most pairs of classes to list, and the most example rows for each.
_MAX_PAIRS, _MAX_EXAMPLES = 5, 3


def confusion_table(audit: Audit, measured: HeldOutPredictions) -> Any:
    """Return the most confused pairs of a `true` and a `given` class, with `examples` and their `texts`.

    `errors` counts the checked rows of the `true` class whose held-out label is the `given` class. If the checks show
    no error it is 0, and the pairs and examples are those that the model is least sure of, with the runner-up class as
    `true`.
    """
    sample, given, n_classes = measured.sample, measured.label_indices, len(audit.classes)
    is_wrong = given[sample.checked] != measured.truth
    if is_wrong.any():
        rows, true = sample.checked[is_wrong], measured.truth[is_wrong]
        weights = sample.weights.rows[sample.answered][is_wrong]
    else:
        rows = np.flatnonzero(audit.evidence.exact_labels()[: sample.n_rows] < 0)
        other_probabilities = measured.probabilities[rows] * (np.arange(n_classes) != given[rows, None])
        true, weights = other_probabilities.argmax(axis=1), other_probabilities.max(axis=1)
    pair = true * n_classes + given[rows]
    totals, lines = np.bincount(pair, weights), []
    for number in np.argsort(-totals, kind="stable")[: min(_MAX_PAIRS, np.count_nonzero(totals))]:
        members = rows[pair == number][np.argsort(-weights[pair == number], kind="stable")]
        classes = (audit.classes[k] for k in divmod(int(number), n_classes))
        lines.append((*classes, len(members) * bool(is_wrong.any()), *distinct_examples(audit, members)))
    return pd.DataFrame(lines, columns=COLUMNS)


def distinct_examples(audit: Audit, rows: Array) -> tuple[list[int], list[str | None]]:
    """Return the first few of `rows` that have distinct texts, and those texts."""
    texts = pd.Series(audit.texts(rows[: 10 * _MAX_EXAMPLES]), rows[: 10 * _MAX_EXAMPLES], dtype=object)
    texts = texts[texts.isna() | ~texts.duplicated()].iloc[:_MAX_EXAMPLES]
    return texts.index.tolist(), texts.tolist()


def describe_top_confusion(table: Any, measured: HeldOutPredictions) -> list[str]:
    """Return a sentence on the first line of a `confusion_table`, or no sentence if there is nothing to say."""
    n_errors = np.sum(measured.label_indices[measured.sample.checked] != measured.truth)
    no_errors = "The checks have shown no error. " * bool(len(measured.truth))
    if not len(table):
        return [no_errors.strip()] * bool(no_errors)
    true, given, errors = table.iloc[0][COLUMNS[:3]]
    if not errors:
        return [f"{no_errors}The model finds it hardest to separate {short_repr(given)} from {short_repr(true)}."]
    if errors == 1 < n_errors:
        return [
            f"One of the {n_errors:,} errors in all {len(measured.truth):,} checks is to label {short_repr(true)} as "
            f"{short_repr(given)}."
        ]
    return [
        f"The commonest error is to label {short_repr(true)} as {short_repr(given)}: {errors:,} of the "
        f"{format_count(n_errors, 'error')} in all {format_count(len(measured.truth), 'check')}."
    ]
