"""Tables of how accurate a result is. Every figure in them comes from `estimation`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import TINY, Array, softmax
from dimly.diagnosis.audit import Audit
from dimly.estimation import Estimate, Sample, mean, ratio
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.state import Settled
from dimly.supervision.target import Target

MAJORITY, EXACT_ALONE = "majority vote", "exact labels alone"
CLASS_FIGURES = ["precision", "recall", "precision_lower", "precision_upper", "recall_lower", "recall_upper"]
# The fits on folds are not the delivered one. That adds to the variance of a recall, and of the accuracy on new rows.
_REFITTING = 1.25


@dataclass(frozen=True)
class Measured:
    """Probabilities for all rows that no row's own answer has had a part in, and the checked rows' true classes.

    The figures are about new rows, or else about these rows as they are delivered: the checked ones put right.
    """

    probabilities: Array
    truth: Array
    sample: Sample
    target: Target
    new_rows: bool
    # Whether the other rows' probabilities were found as the checked rows' were, and so can narrow the intervals.
    are_alike: bool = True
    is_familiar: Array | bool = True
    is_held_out: bool = False
    settled: Settled | None = None

    @classmethod
    def of(cls, audit: Audit, name: str, as_settled: bool = True) -> "Measured":
        """New rows get no labels that are like settled ones, so what is kept for them leaves `as_settled` off."""
        new_rows = name != "labels"
        are_alike = not new_rows or audit.near_copies is None or bool(audit.evidence.covered().all())
        tuned_sample = audit.tuned_sample if new_rows else None
        sample = tuned_sample or audit.sample
        return cls(
            audit.unchecked(name, as_settled),
            audit.checks.truth[np.isin(audit.checks.rows, sample.checked)],
            sample,
            audit.target,
            new_rows,
            are_alike and tuned_sample is None,
            ~audit.unfamiliar,
            True,
            audit.state.settled if as_settled and not new_rows else None,
        )

    @cached_property
    def confidence(self) -> Array:
        return self.target.confidence(self.probabilities)

    @cached_property
    def given(self) -> Array:
        """The number of each row's class."""
        return np.asarray(self.target.decided(self.probabilities).argmax(axis=1))

    @cached_property
    def right(self) -> Array:
        return self.target.credit(self.probabilities[self.sample.checked], self.truth)

    def accuracy(self, among: Array | None = None) -> Estimate:
        sample = self._with_refitting if self.new_rows else self.sample
        return accuracy_of(self.right, sample, self.confidence if self.are_alike else None, self.new_rows, among)

    @cached_property
    def _with_refitting(self) -> Sample:
        return replace(self.sample, inflation=_REFITTING) if self.is_held_out else self.sample

    def by_class(self) -> Any:
        """`n` checked rows are of the class, and `given` get it."""
        sample, lines = self.sample, []
        for k, given in enumerate(self.target.decided(self.probabilities).T if len(self.truth) else ()):
            is_given, is_of = given[sample.checked], self.truth == k
            precision = mean(
                is_of, sample, self.probabilities[:, k] * self.are_alike, among=given, new_rows=self.new_rows
            )
            recall = ratio(is_given & is_of, is_of, self._with_refitting, new_rows=self.new_rows)
            if not self.new_rows:
                removed, added = np.sum(is_given & ~is_of), np.sum(~is_given & is_of)
                weights, now = sample.weights.rows[sample.answered], max(given.sum() - removed + added, 1)
                precision = _put_right(precision, given.sum() / now, added / now)
                hits, cases = weights @ (is_given & is_of), max(weights @ is_of, 1)
                recall = _put_right(recall, 1 + added / hits, 0) if hits else _put_right(recall, 1, added / cases)
            limits = precision.lower, precision.upper, recall.lower, recall.upper
            lines.append((self.target.classes[k], precision.value, recall.value, recall.n, precision.n, *limits))
        return pd.DataFrame(lines, columns=["class", "precision", "recall", "n", "given", *CLASS_FIGURES[2:]])


def accuracy_of(
    right: Array, sample: Sample, confidence: Array | None, new_rows: bool, among: Array | None = None
) -> Estimate:
    among = np.ones(sample.n_rows, dtype=bool) if among is None else among
    found = mean(right, sample, confidence, among=among, new_rows=new_rows)
    return found if new_rows else _put_right(found, 1, (1 - right) @ among[sample.checked] / max(among.sum(), 1))


def _put_right(estimate: Estimate, scale: float, gain: float) -> Estimate:
    """What a share becomes once the checked rows have their true labels."""
    value, lower, upper = np.minimum(scale * np.array(estimate[:3]) + gain, 1).tolist()
    return Estimate(value, lower, upper, estimate.n)


def accuracy_table(audit: Audit) -> Any:
    """Return the accuracy of the labels, the predictions and the baselines. The majority's is on rows with a vote."""
    checks, sample, target = audit.checks, audit.sample, audit.target
    estimates = {name: Measured.of(audit, name).accuracy() for name in ("labels", "predictions")}
    tables = {name: audit.unchecked(name)[checks.rows] for name in estimates}
    has_vote = audit.given.n_votes()[: sample.n_rows] > 0
    if has_vote.any():
        tables[MAJORITY] = audit.given.tally(checks.rows) + TINY
        found = mean(Target().credit(tables[MAJORITY], checks.truth), sample, among=has_vote)
        # Where rows got a vote because they were checked, the checks do not stand for the others that have one.
        estimates[MAJORITY] = Estimate() if sample.is_favoured(has_vote) else found
    if len(checks.rows) and audit.evidence.weak:
        recipes = audit.state.baseline or [replace(audit.leading_recipe, exact_only=True, annealed=False)]
        # A large table has two folds, each of which would lack half of its few exact labels.
        alone = audit.for_new_rows
        alone = (
            alone if alone.held_out.n_folds > 2 else CrossValidation(alone.learners, audit.evidence.only_exact(), {})
        )
        tables[EXACT_ALONE] = softmax(alone.held_out.pooled(alone.blended_scores(recipes))[:, checks.rows]).T
        estimates[EXACT_ALONE] = mean(target.credit(tables[EXACT_ALONE], checks.truth), sample, new_rows=True)
    table = estimates_table(estimates)
    table["rows"] = np.where(table.index == MAJORITY, has_vote.sum(), sample.n_rows)
    for name, probabilities in tables.items():
        weights = sample.weights.rows[sample.answered] * (has_vote[checks.rows] | (name != MAJORITY))
        if (errors := target.errors(probabilities, checks.truth)) is not None:
            table.loc[name, "mae"] = np.average(errors, weights=weights) if weights.any() else np.nan
    return table


def estimates_table(estimates: dict[Any, Estimate]) -> Any:
    return pd.DataFrame(estimates.values(), list(estimates)).rename(columns={"value": "accuracy"})


def of_both(audit: Audit, table_of: Callable[[Measured], Any]) -> Any:
    """A table for the labels and one for the predictions."""
    tables = {name: table_of(Measured.of(audit, name)) for name in ("labels", "predictions")}
    return pd.concat(tables, names=["of"]).reset_index("of").reset_index(drop=True)
