"""How accurate a result is, from probabilities for rows whose true class is known."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from dimly.arrays import TINY, Array, Label, first, softmax
from dimly.diagnosis.audit import Audit
from dimly.fitting.crossvalidation import CrossValidation
from dimly.supervision.order import Scale

TARGETS = (0.9, 0.95, 0.99)
MAJORITY, EXACT_ALONE = "majority vote", "exact labels alone"


def wilson(right: Any, n: Any) -> tuple[Any, Any]:
    """Wilson's 95% interval for a share. The counts need not be whole."""
    z, n = stats.norm.ppf(0.975), np.where(np.asarray(n) > 0, n, np.nan)
    centre = (right + z**2 / 2) / (n + z**2)
    spread = z * np.sqrt(np.maximum(right * (n - right) / n, 0) + z**2 / 4) / (n + z**2)
    return np.clip(centre - spread, 0, 1), np.clip(centre + spread, 0, 1)


def credit(scores: Array, truth: Array) -> Array:
    """Whether each row's likeliest class is right. A tie gets its expected credit."""
    best = scores >= scores.max(axis=1, keepdims=True) - 1e-12
    return np.asarray(best[np.arange(len(truth)), truth] / best.sum(axis=1))


def accuracy_table(audit: Audit) -> Any:
    checks, evidence = audit.checks, audit.evidence
    results = {"labels": checks.labels, "predictions": checks.predictions}
    tallies = [(source, tally) for source in audit.given.sources if (tally := source.tally()) is not None]
    if tallies:
        results[MAJORITY] = np.sum(
            [one.membership(audit.n_rows).T.tocsr()[checks.rows] @ tally for one, tally in tallies], axis=0
        )
    if len(checks.rows) and not all(source.is_exact for source in evidence.observed):
        recipes = audit.state.baseline or [replace(audit.leading_recipe, exact_only=True, annealed=False)]
        scores = CrossValidation(audit.learners, evidence, audit.channels).blended_scores(recipes)
        results[EXACT_ALONE] = audit.held_out.pooled(scores)[:, checks.rows].T
    errors = {}
    if evidence.order:
        scale = Scale(evidence.classes, evidence.order)
        results = {name: softmax(one, axis=1) if name == EXACT_ALONE else one for name, one in results.items()}
        errors = {"mae": [scale.error(one + TINY, checks.truth) for one in results.values()]}
        medians = {
            name: np.eye(len(scale.ranks))[scale.median(one)] for name, one in results.items() if name != MAJORITY
        }
        results |= medians
    right = np.array([credit(one, checks.truth).sum() for one in results.values()])
    n = len(checks.rows)
    # The other rows' own accuracy varies by chance too, which matters where they are few.
    others = np.count_nonzero(evidence.exact_labels() < 0)
    worth = others / (n + others) if others > 2 * n else 1.0
    lower, upper = wilson(right * worth, n * worth)
    table = pd.DataFrame({"accuracy": right / (n or np.nan), "lower": lower, "upper": upper}, list(results))
    table.loc["labels"] = (table.loc["labels"] + _share_corrected(audit)).clip(upper=1)
    return table.assign(n=n, **errors)


def _share_corrected(audit: Audit) -> float:
    """The share of all rows that only a picked label has put right. The random rows show what would be without."""
    picked = np.setdiff1d(np.flatnonzero(audit.evidence.exact_labels() >= 0), audit.checks.rows)
    if not (len(picked) and len(audit.checks.rows)):
        return 0.0
    checks = audit.withheld(picked)
    return float(np.sum(1 - credit(checks.labels, checks.truth)) / audit.n_rows)


def class_table(probabilities: Array, truth: Array, classes: Sequence[Label]) -> Any:
    """`n` rows are of the class, and `given` get it."""
    given = probabilities.argmax(axis=1)
    n, chosen, hits = (np.bincount(one, minlength=len(classes)) for one in (truth, given, truth[given == truth]))
    precision, recall = (hits / np.where(total > 0, total, np.nan) for total in (chosen, n))
    table = pd.DataFrame({"class": classes, "precision": precision, "recall": recall, "n": n, "given": chosen})
    return table[: len(table) * bool(len(truth))]


def acceptance_table(probabilities: Array, truth: Array, confidence: Array) -> Any:
    """For each target accuracy, how many of the rows with this `confidence` can be accepted unchecked.

    They are the surest rows. Both their mean confidence and the checked rows among them must reach the target.
    `lower` is the 95% limit of the accuracy that those `n` checked rows show.
    """
    sure, right, lines = probabilities.max(axis=1), credit(probabilities, truth), []
    thresholds, ordered = np.unique(np.floor(confidence * 1000) / 1000), np.sort(confidence)
    rows, order = len(ordered) - np.searchsorted(ordered, thresholds), np.argsort(-sure)
    mean = np.cumsum(ordered[::-1])[rows.clip(1) - 1] / rows.clip(1)
    n = np.searchsorted(-sure[order], -thresholds, side="right")
    hits = np.append(0, np.cumsum(right[order]))[n]
    for target in TARGETS if len(truth) else ():
        # Fewer checked rows would not show even one error at the target's rate.
        reached = (mean >= target) & (hits >= target * n) & (n >= round(1 / (1 - target)))
        i = first(reached)
        found = (
            thresholds[i],
            rows[i],
            rows[i] / len(ordered),
            hits[i] / max(n[i], 1),
            float(wilson(hits[i], n[i])[0]),
            n[i],
        )
        lines.append((target, *(found if reached.any() else (np.nan, 0, 0.0, np.nan, np.nan, 0))))
    return pd.DataFrame(lines, columns=["target", "min_confidence", "rows", "share", "accuracy", "lower", "n"])


def of_both(audit: Audit, table_of: Callable[[Array, Array], Any]) -> Any:
    """A table for the labels and one for the predictions, from their checked and all their probabilities."""
    both = {
        "labels": (audit.checks.labels, audit.posterior),
        "predictions": (audit.checks.predictions, softmax(audit.out_of_fold)),
    }
    unchecked = audit.evidence.exact_labels() < 0
    tables = {
        name: table_of(checked, every.max(axis=0)[unchecked] if unchecked.any() else checked.max(axis=1, initial=0))
        for name, (checked, every) in both.items()
    }
    return pd.concat(tables, names=["of"]).reset_index("of").reset_index(drop=True)
