"""Estimate accuracy, precision and recall from the checks, using the intervals in `dimly.estimation`."""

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
from dimly.fitting.state import FixedLabels
from dimly.supervision.target import Target

# The baselines' names in the accuracy table.
MAJORITY, EXACT_ALONE = "majority vote", "exact labels alone"
CLASS_FIGURES = ["precision", "recall", "precision_lower", "precision_upper", "recall_lower", "recall_upper"]
# The variances of a recall, and of the accuracy on new rows, are multiplied by this, since the models that were
# fitted on folds differ from the final model.
_REFIT_VARIANCE_INFLATION = 1.25


@dataclass(frozen=True)
class HeldOutPredictions:
    """Held-out class probabilities for all rows, with the checks that measure their accuracy.

    Attributes
    ----------
    probabilities : Of shape (n_rows, n_classes). No row's own check was used for its probabilities.
    truth : The true class index of each row in `sample.checked`.
    new_rows : Whether estimates are for new rows. If not, they are for this table, with its checked rows corrected.
    are_alike : Whether unchecked rows were predicted in the same way as checked ones, and so can narrow the intervals.
    is_familiar : Which rows are not out of distribution.
    is_held_out : Whether the probabilities come from cross-validation, and not from the final model.
    settled : The labels that were frozen earlier, if any.
    """

    probabilities: Array
    truth: Array
    sample: Sample
    target: Target
    new_rows: bool
    are_alike: bool = True
    is_familiar: Array | bool = True
    is_held_out: bool = False
    settled: FixedLabels | None = None

    @classmethod
    def of(cls, audit: Audit, name: str, as_settled: bool = True) -> "HeldOutPredictions":
        """Collect an audit's held-out "labels" or "predictions", as `name` says.

        With `as_settled`, labels that were frozen earlier are kept. Turn it off for thresholds that will be applied to
        new rows, which have no frozen labels.
        """
        new_rows = name != "labels"
        are_alike = not new_rows or audit.near_copies is None or bool(audit.evidence.covered().all())
        tuned_sample = audit.tuned_sample if new_rows else None
        sample = tuned_sample or audit.sample
        return cls(
            audit.held_out_probabilities(name, as_settled),
            audit.checks.truth[np.isin(audit.checks.rows, sample.checked)],
            sample,
            audit.target,
            new_rows,
            are_alike and tuned_sample is None,
            ~audit.unfamiliar,
            True,
            audit.state.fixed_labels if as_settled and not new_rows else None,
        )

    @cached_property
    def confidence(self) -> Array:
        """The probability of each row's label."""
        return self.target.confidence(self.probabilities)

    @cached_property
    def label_indices(self) -> Array:
        """The class index of each row's label."""
        return np.asarray(self.target.predicted_mask(self.probabilities).argmax(axis=1))

    @cached_property
    def right(self) -> Array:
        """For each checked row, 1 if its held-out label is right and 0 if not. A tie gets partial credit."""
        return self.target.row_accuracy(self.probabilities[self.sample.checked], self.truth)

    def accuracy(self, among: Array | None = None) -> Estimate:
        """Estimate the accuracy with a 95% interval, over all rows or those in the mask `among`."""
        sample = self._inflated_sample if self.new_rows else self.sample
        return estimate_accuracy(self.right, sample, self.confidence if self.are_alike else None, self.new_rows, among)

    @cached_property
    def _inflated_sample(self) -> Sample:
        """The sample, with inflated variances if the probabilities come from cross-validation."""
        return replace(self.sample, inflation=_REFIT_VARIANCE_INFLATION) if self.is_held_out else self.sample

    def by_class(self) -> Any:
        """Return each class's precision and recall, with 95% intervals. The table is empty without checks.

        `n` counts the random checks that truly have the class, and `given` those that were labelled as it.
        """
        sample, lines = self.sample, []
        for k, is_labelled in enumerate(self.target.predicted_mask(self.probabilities).T if len(self.truth) else ()):
            is_predicted, is_true = is_labelled[sample.checked], self.truth == k
            precision = mean(
                is_true, sample, self.probabilities[:, k] * self.are_alike, among=is_labelled, new_rows=self.new_rows
            )
            recall = ratio(is_predicted & is_true, is_true, self._inflated_sample, new_rows=self.new_rows)
            if not self.new_rows:
                # The checks correct their own rows, which moves some rows out of the class and others into it.
                n_removed, n_added = np.sum(is_predicted & ~is_true), np.sum(~is_predicted & is_true)
                weights, final_size = (
                    sample.weights.rows[sample.answered],
                    max(is_labelled.sum() - n_removed + n_added, 1),
                )
                precision = _after_corrections(precision, is_labelled.sum() / final_size, n_added / final_size)
                hits, cases = weights @ (is_predicted & is_true), max(weights @ is_true, 1)
                recall = (
                    _after_corrections(recall, 1 + n_added / hits, 0)
                    if hits
                    else _after_corrections(recall, 1, n_added / cases)
                )
            limits = precision.lower, precision.upper, recall.lower, recall.upper
            lines.append((self.target.classes[k], precision.value, recall.value, recall.n, precision.n, *limits))
        return pd.DataFrame(lines, columns=["class", "precision", "recall", "n", "given", *CLASS_FIGURES[2:]])


def estimate_accuracy(
    right: Array, sample: Sample, confidence: Array | None, new_rows: bool, among: Array | None = None
) -> Estimate:
    """Estimate an accuracy with a 95% interval, from whether each checked row's held-out label is `right`.

    `confidence`, for all rows, narrows the interval. Unless the estimate is for `new_rows`, the errors that the checks
    have corrected count as right. `among` is an optional mask of the rows to measure.
    """
    among = np.ones(sample.n_rows, dtype=bool) if among is None else among
    estimate = mean(right, sample, confidence, among=among, new_rows=new_rows)
    return (
        estimate
        if new_rows
        else _after_corrections(estimate, 1, (1 - right) @ among[sample.checked] / max(among.sum(), 1))
    )


def _after_corrections(estimate: Estimate, scale: float, gain: float) -> Estimate:
    """Return `scale * estimate + gain`, at most 1: what a share becomes once the checked rows are corrected."""
    value, lower, upper = np.minimum(scale * np.array(estimate[:3]) + gain, 1).tolist()
    return Estimate(value, lower, upper, estimate.n)


def accuracy_table(audit: Audit) -> Any:
    """Return the accuracy of the labels, the predictions and the baselines, with 95% intervals.

    The baselines are the majority vote, on the rows that have a vote, and a model trained on the exact labels alone.
    Ordered classes add the mean absolute error, `mae`.
    """
    checks, sample, target = audit.checks, audit.sample, audit.target
    estimates = {name: HeldOutPredictions.of(audit, name).accuracy() for name in ("labels", "predictions")}
    checked_probabilities = {name: audit.held_out_probabilities(name)[checks.rows] for name in estimates}
    has_vote = audit.given.n_votes()[: sample.n_rows] > 0
    if has_vote.any():
        checked_probabilities[MAJORITY] = audit.given.tally(checks.rows) + TINY
        majority_accuracy = mean(
            Target().row_accuracy(checked_probabilities[MAJORITY], checks.truth), sample, among=has_vote
        )
        # If rows got a vote because they were checked, the checks do not represent the other rows with a vote.
        estimates[MAJORITY] = Estimate() if sample.is_oversampled(has_vote) else majority_accuracy
    if len(checks.rows) and audit.evidence.weak:
        recipes = audit.state.baseline or [replace(audit.leading_recipe, exact_only=True, annealed=False)]
        # A large table has only two folds. Each would lack half of the few exact labels, so those are split anew.
        validation = audit.new_row_validation
        validation = (
            validation
            if validation.held_out.n_folds > 2
            else CrossValidation(validation.learners, audit.evidence.without_weak_sources(), {})
        )
        checked_probabilities[EXACT_ALONE] = softmax(
            validation.held_out.pooled(validation.blended_scores(recipes))[:, checks.rows]
        ).T
        estimates[EXACT_ALONE] = mean(
            target.row_accuracy(checked_probabilities[EXACT_ALONE], checks.truth), sample, new_rows=True
        )
    table = estimates_table(estimates)
    table["rows"] = np.where(table.index == MAJORITY, has_vote.sum(), sample.n_rows)
    for name, probabilities in checked_probabilities.items():
        weights = sample.weights.rows[sample.answered] * (has_vote[checks.rows] | (name != MAJORITY))
        if (errors := target.absolute_errors(probabilities, checks.truth)) is not None:
            table.loc[name, "mae"] = np.average(errors, weights=weights) if weights.any() else np.nan
    return table


def estimates_table(estimates: dict[Any, Estimate]) -> Any:
    """Return a table with a line for each estimate, and the columns `accuracy`, `lower`, `upper` and `n`."""
    return pd.DataFrame(estimates.values(), list(estimates)).rename(columns={"value": "accuracy"})


def for_labels_and_predictions(audit: Audit, table_of: Callable[[HeldOutPredictions], Any]) -> Any:
    """Apply `table_of` to the labels and to the predictions, and stack the two tables with an `of` column."""
    tables = {name: table_of(HeldOutPredictions.of(audit, name)) for name in ("labels", "predictions")}
    return pd.concat(tables, names=["of"]).reset_index("of").reset_index(drop=True)
