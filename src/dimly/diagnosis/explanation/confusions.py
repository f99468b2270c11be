"""Which classes are taken for each other: as the checks show, or else as the model itself expects."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.accuracy.measured import Measured
from dimly.diagnosis.audit import Audit
from dimly.errors import counted, shown

COLUMNS = ["true", "given", "errors", "examples", "texts"]
_PAIRS, _EXAMPLES = 5, 3


def confusion_table(audit: Audit, measured: Measured) -> Any:
    """Return the pairs of a `true` and a `given` class that are confused most, with `examples` and their `texts`.

    `errors` counts the checked rows whose label, found without their answer, is that pair's. Where no check has shown
    an error it is 0, and the pairs and examples are those that the model is least sure between.
    """
    sample, given, n_classes = measured.sample, measured.given, len(audit.classes)
    is_wrong = given[sample.checked] != measured.truth
    if is_wrong.any():
        rows, true = sample.checked[is_wrong], measured.truth[is_wrong]
        weights = sample.weights.rows[sample.answered][is_wrong]
    else:
        rows = np.flatnonzero(audit.evidence.exact_labels()[: sample.n_rows] < 0)
        others = measured.probabilities[rows] * (np.arange(n_classes) != given[rows, None])
        true, weights = others.argmax(axis=1), others.max(axis=1)
    pair = true * n_classes + given[rows]
    totals, lines = np.bincount(pair, weights), []
    for number in np.argsort(-totals, kind="stable")[: min(_PAIRS, np.count_nonzero(totals))]:
        members = rows[pair == number][np.argsort(-weights[pair == number], kind="stable")]
        classes = (audit.classes[k] for k in divmod(int(number), n_classes))
        lines.append((*classes, len(members) * bool(is_wrong.any()), *distinct_examples(audit, members)))
    return pd.DataFrame(lines, columns=COLUMNS)


def distinct_examples(audit: Audit, rows: Array) -> tuple[list[int], list[str | None]]:
    """Return the first few of these rows that differ in their texts, and those texts."""
    texts = pd.Series(audit.texts(rows[: 10 * _EXAMPLES]), rows[: 10 * _EXAMPLES], dtype=object)
    texts = texts[texts.isna() | ~texts.duplicated()].iloc[:_EXAMPLES]
    return texts.index.tolist(), texts.tolist()


def confusion_in_words(table: Any, measured: Measured) -> list[str]:
    """Return a sentence on what goes wrong most."""
    n_errors = np.sum(measured.given[measured.sample.checked] != measured.truth)
    seen = "The checks have shown no error. " * bool(len(measured.truth))
    if not len(table):
        return [seen.strip()] * bool(seen)
    true, given, errors = table.iloc[0][COLUMNS[:3]]
    if not errors:
        return [f"{seen}The model is least sure between {shown(given)} and {shown(true)}."]
    return [
        f"The commonest error is to label {shown(true)} as {shown(given)}: {errors:,} of the "
        f"{counted(n_errors, 'error')} in the checks."
    ]
