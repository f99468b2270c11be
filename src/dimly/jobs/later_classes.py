"""A class that is added after rows were answered "none of these". Those answers may now be wrong."""

import time
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from dimly.checking.checks import Checks
from dimly.checking.events import Classes
from dimly.checking.history import History
from dimly.errors import shown, warn
from dimly.jobs.dataset import Dataset, placed_in
from dimly.jobs.sources.cells import renamed
from dimly.kinds.labels import ANSWERED, labels
from dimly.supervision.core import Supervision
from dimly.supervision.roles import Exact

# The share of the outdated answers that are presumed to be wrong, although no newer class claims their rows.
_NOISE = 0.05


def note_classes(history: History, classes: list[str], dataset: Dataset) -> None:
    """A class was there to choose from the first time that an answer named it."""
    job, last = dataset.job, history.classes[-1:]
    # A class that once was is a label that `--rename` may name.
    renamed(dataset, [name for one in history.classes for name in one.names])
    if last and last[0].names == classes:
        return
    added = sorted({*classes} - {*renamed(dataset, last[0].names), job.other}) if last else []
    answers = [one for one in history.latest.values() if one.label and renamed(dataset, [one.label])[0] in added]
    others = [job.other, *(old for old, new in job.rename.items() if new == job.other)]
    since = min((one.time for one in answers), default=time.time())
    history.add(Classes(classes, added, list(filter(None, others)), since))


def still_other(checks: Checks, dataset: Dataset, X: Any, y: Supervision) -> list[int]:
    """The rows with an outdated answer that no newer class claims, by a quick fit without those answers."""
    rows, job = checks.outdated, dataset.job
    if not rows or job.other is None:
        return []
    warn(
        f"{len(rows):,} answer(s) {shown(job.other)} are older than a class that they may belong to. They teach "
        "where it does not claim them, and measure once they have been answered again."
    )
    # Without those answers, the rest would seem to show that no row is `other`.
    examples = (
        replace(one, is_final=False, is_random_sample=False) if isinstance(one, Exact) else one for one in y.sources
    )
    with warnings.catch_warnings(action="ignore"), placed_in(dataset.table):
        state = job.classifier().set_params(effort="quick").fit(X, replace(y, sources=tuple(examples))).state_
    newer = renamed(dataset, [name for one in checks.history.classes for name in one.added])
    return list(np.array(rows)[~np.isin(state.target.labels(state.posterior[rows]), newer)].tolist())


def earlier_answers(rows: list[int], n_rows: int, other: str, classes: Any) -> Supervision:
    values = np.where(np.isin(np.arange(n_rows), rows), other, "")
    (source,) = labels(values, noise=_NOISE, name="earlier answers", classes=classes).sources
    return Supervision((replace(source, kind=ANSWERED),), n_rows)
