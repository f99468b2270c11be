"""Classes that are added or renamed after rows were answered, which may make those answers wrong."""

import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.checking.checks import Checks
from dimly.checking.events import Classes
from dimly.checking.history import History
from dimly.errors import DimlyError, command_with, shown, warn
from dimly.jobs.dataset import Dataset, placed_in
from dimly.jobs.sources.cells import in_text, renamed
from dimly.kinds.labels import ANSWERED, labels
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence, classes_of, resolve
from dimly.supervision.roles import Exact, PseudoLabels
from dimly.supervision.voted import Voted

# The share of the outdated answers that are presumed to be wrong, although no newer class claims their rows.
_NOISE = 0.05


def note_classes(history: History, classes: list[str], dataset: Dataset) -> None:
    """Record a change of the classes. A new class counts as there since an answer first named it."""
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


def check_for_renamed_classes(earlier: list[str], dataset: Dataset, sources: Supervision, y: Supervision) -> None:
    """Refuse a class that is new in the job's `sources`, where it seems to be an old class under another name.

    Otherwise the old answers and the new name would count as two classes. `earlier` are the last run's classes, and `y`
    has the answers too.
    """
    if not earlier:
        return
    old = {*renamed(dataset, earlier)} - {dataset.job.other}
    declared, named = (
        {*in_text(dataset.job.classes or []), *renamed(dataset, dataset.job.added_classes)},
        set(map(str, classes_of(sources))),
    )
    if not (new := sorted(named - old - declared - {dataset.job.other})) or dataset.job.model.multi_label:
        return
    evidence = resolve(y, len(y), other=dataset.job.other)
    classes, known = np.array(list(map(str, evidence.classes)), dtype=object), evidence.exact_labels()
    orphans = sorted(old & set(classes) - named - declared)
    for name in new:
        suspects = [*_replaced_by(name, old, evidence, classes, known), *orphans]
        if suspects:
            keep_both = command_with("--classes", ",".join(classes))
            raise DimlyError(
                f"The class {shown(name)} is new in the sources, where {shown(suspects[0])} was before. Earlier "
                f"answers or other sources still say {shown(suspects[0])}, so they would count as two classes.\n"
                f"If it is a new name:\n  {command_with('--rename', f'{suspects[0]}={name}')}\n"
                f"If both are classes:\n  {keep_both}"
            )


def _replaced_by(name: str, old: set[str], evidence: Evidence, classes: Array, known: Array) -> Iterator[str]:
    """Yield the old class that most checked rows have where a voter says `name`, if that voter no longer gives it."""
    for source in evidence.of(Voted):
        says_it = source.ballot_mask[:, list(classes).index(name)]
        rows = np.asarray(source.rows)[source.ballots @ says_it > 0]
        is_theirs = np.isin(source.ballot_annotator, source.ballot_annotator[says_it]) | isinstance(
            source, PseudoLabels
        )
        given, answers = set(classes[source.ballot_mask[is_theirs].any(axis=0)]), known[rows][known[rows] >= 0]
        if not (len(answers) and given & old) or name in classes[answers]:
            continue
        commonest = np.bincount(answers).argmax()
        if classes[commonest] in old - given and np.mean(answers == commonest) > 0.5:
            yield classes[commonest]


def still_other(checks: Checks, dataset: Dataset, X: Any, y: Supervision) -> list[int]:
    """Return the rows with an outdated answer that no newer class claims, by a quick fit without those answers."""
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
    """Return the outdated answers "none of these" as noisy labels."""
    values = np.where(np.isin(np.arange(n_rows), rows), other, "")
    (source,) = labels(values, noise=_NOISE, name="earlier answers", classes=classes).sources
    return Supervision((replace(source, kind=ANSWERED),), n_rows)
