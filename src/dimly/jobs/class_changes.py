"""Handle classes that were added or renamed after rows were answered, which can make those answers wrong."""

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
from dimly.errors import DimlyError, command_with, short_repr, warn
from dimly.jobs.dataset import Dataset, locating_errors
from dimly.jobs.sources.cells import apply_renames, labels_as_text
from dimly.kinds.labels import REVIEW_KIND, labels
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence, classes_of, resolve_evidence
from dimly.supervision.roles import Exact, PseudoLabels
from dimly.supervision.voted import Voted

# The noise rate assumed for outdated answers whose rows are not predicted to be in a newer class.
_OUTDATED_NOISE_RATE = 0.05


def record_class_changes(history: History, classes: list[str], dataset: Dataset) -> None:
    """Add a `Classes` event to the history if the list of classes has changed.

    A new class is dated from the first answer that named it, or from now if none has.
    """
    job, last = dataset.job, history.classes[-1:]
    # Mark the former classes as seen, so that `--rename` may name them.
    apply_renames(dataset, [name for event in history.classes for name in event.names])
    if last and last[0].names == classes:
        return
    added = sorted({*classes} - {*apply_renames(dataset, last[0].names), job.other}) if last else []
    answers = [
        answer
        for answer in history.latest.values()
        if answer.label and apply_renames(dataset, [answer.label])[0] in added
    ]
    other_names = [job.other, *(old for old, new in job.rename.items() if new == job.other)]
    since = min((answer.time for answer in answers), default=time.time())
    history.add(Classes(classes, added, list(filter(None, other_names)), since))


def check_for_renamed_classes(earlier: list[str], dataset: Dataset, sources: Supervision, y: Supervision) -> None:
    """Raise DimlyError if a class that is new in the job's `sources` looks like an old class under another name.

    Otherwise the old answers and the new name would count as two classes. `earlier` lists the last run's classes, and
    `y` is `sources` plus the answers.
    """
    if not earlier:
        return
    old = {*apply_renames(dataset, earlier)} - {dataset.job.other}
    declared, in_sources = (
        {*labels_as_text(dataset.job.classes or []), *apply_renames(dataset, dataset.job.added_classes)},
        set(map(str, classes_of(sources))),
    )
    if not (new := sorted(in_sources - old - declared - {dataset.job.other})) or dataset.job.model.multi_label:
        return
    evidence = resolve_evidence(y, len(y), other=dataset.job.other)
    classes, exact_labels = np.array(list(map(str, evidence.classes)), dtype=object), evidence.exact_labels()
    orphans = sorted(old & set(classes) - in_sources - declared)
    for name in new:
        former_names = [*_find_replaced_classes(name, old, evidence, classes, exact_labels), *orphans]
        if former_names:
            keep_both = command_with("--classes", ",".join(classes))
            raise DimlyError(
                f"The class {short_repr(name)} is new in the sources, where {short_repr(former_names[0])} was before. "
                f"Earlier answers or other sources still say {short_repr(former_names[0])}, so they would count as two "
                "classes.\n"
                f"If it is a new name:\n  {command_with('--rename', f'{former_names[0]}={name}')}\n"
                f"If both are classes:\n  {keep_both}"
            )


def _find_replaced_classes(
    name: str, old: set[str], evidence: Evidence, classes: Array, exact_labels: Array
) -> Iterator[str]:
    """Yield each old class that the new class `name` appears to have replaced.

    Such a class is the true class of most checked rows on which voters say `name`, and those voters no longer use it.
    """
    for source in evidence.of(Voted):
        says_name = source.ballot_mask[:, list(classes).index(name)]
        rows = np.asarray(source.rows)[source.ballots @ says_name > 0]
        is_from_same_voters = np.isin(source.ballot_annotator, source.ballot_annotator[says_name]) | isinstance(
            source, PseudoLabels
        )
        classes_in_use, answers = (
            set(classes[source.ballot_mask[is_from_same_voters].any(axis=0)]),
            exact_labels[rows][exact_labels[rows] >= 0],
        )
        if not (len(answers) and classes_in_use & old) or name in classes[answers]:
            continue
        commonest = np.bincount(answers).argmax()
        if classes[commonest] in old - classes_in_use and np.mean(answers == commonest) > 0.5:
            yield classes[commonest]


def find_rows_still_other(checks: Checks, dataset: Dataset, X: Any, y: Supervision) -> list[int]:
    """Return the rows whose outdated answer "other" still looks right.

    An answer is outdated if a class was added after it was given. A quick fit without those answers predicts their
    rows, and the rows that are predicted to be in an added class are dropped.
    """
    rows, job = checks.outdated, dataset.job
    if not rows or job.other is None:
        return []
    warn(
        f"{len(rows):,} answer(s) {short_repr(job.other)} are older than a class that they may belong to. They are "
        "used for training unless that class is predicted, and for measuring accuracy only once they are answered "
        "again."
    )
    # Treat the other checks as mere examples: as a random sample, they would suggest that no row is `other`.
    examples = (
        replace(source, is_final=False, is_random_sample=False) if isinstance(source, Exact) else source
        for source in y.sources
    )
    with warnings.catch_warnings(action="ignore"), locating_errors(dataset.table):
        state = job.make_classifier().set_params(effort="quick").fit(X, replace(y, sources=tuple(examples))).state_
    newer = apply_renames(dataset, [name for event in checks.history.classes for name in event.added])
    return list(np.array(rows)[~np.isin(state.target.labels(state.posterior[rows]), newer)].tolist())


def outdated_answers_as_labels(rows: list[int], n_rows: int, other: str, classes: Any) -> Supervision:
    """Return a source of noisy labels that puts `rows` in the class `other`, as their outdated answers did."""
    values = np.where(np.isin(np.arange(n_rows), rows), other, "")
    (source,) = labels(values, noise=_OUTDATED_NOISE_RATE, name="earlier answers", classes=classes).sources
    return Supervision((replace(source, kind=REVIEW_KIND),), n_rows)
