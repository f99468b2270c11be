"""The verdict, in plain words."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dimly.diagnosis.accuracy import EXACT_ALONE, MAJORITY, Measured
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.contradictions import repeated_rows, wrong_balance
from dimly.diagnosis.indistinguishable import indistinguishable_classes
from dimly.diagnosis.score import HeldOutScore
from dimly.errors import listed
from dimly.findings import UNDETERMINED, Finding
from dimly.supervision.roles import Forecastable


def _said(findings: Iterable[Finding], role: str) -> list[str]:
    return list(dict.fromkeys(finding.text for finding in findings if finding.role == role))


def _undetermined(audit: Audit, is_better: bool) -> list[str]:
    evidence, alike = audit.evidence, indistinguishable_classes(audit.evidence)
    found = [
        f"Which rows are {listed(labels)} is {UNDETERMINED}: no statement tells them apart. Label a few rows of each."
        for labels in alike
    ]
    found += _said(evidence.findings(), "undetermined")
    only_groups = all(source.groups is not None for source in evidence.observed)
    if only_groups and audit.state.encoder.n_columns and not (is_better or found):
        found.append(
            f"Which rows are {listed(evidence.classes)} is {UNDETERMINED}: the groups are too few or too alike. "
            "Add groups that differ in their make-up, or label some rows."
        )
    return found


# Fewer statements cannot check a model, and fewer random labels cannot confirm a result.
_LEAST_UNITS, _LEAST_CHECKED = 8, 30


@dataclass(frozen=True)
class Verdict:
    """`status` is "good", "caution" or "bad". `colour` is "green" only where exact labels confirm a good result.

    Otherwise it is "grey", "amber" or "red". `figures` is the finding that is for experts.
    """

    status: str
    headline: str
    findings: list[str]
    assumptions: list[str]
    accuracy: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    colour: str = "grey"
    figures: str = ""

    @property
    def plain_findings(self) -> list[str]:
        return [line for line in self.findings if line != self.figures]

    def __str__(self) -> str:
        lines = [self.headline, *self.accuracy, *(f"- {line}" for line in self.findings), *self.advice]
        if self.assumptions:
            lines += ["It assumes that:", *(f"- {line}" for line in self.assumptions)]
        return "\n".join(lines)


def verdict_on(audit: Audit, score: HeldOutScore | None, accuracy: Any) -> Verdict:
    state, findings, failures, doubts = audit.state, [], [], []
    has_features = state.encoder.n_columns > 0 or audit.settings.adjacency is not None
    weights = audit.sample.weights.rows[audit.sample.answered]
    guess = np.bincount(audit.checks.truth, weights, minlength=1).max() / (weights.sum() or 1)
    # One confident miss among few labels can sink the likelihood, so the accuracy that they measure counts too.
    is_measurably_better = bool(accuracy.loc["predictions", "lower"] > guess > 0)
    is_better = is_measurably_better or (score is not None and score.is_better)
    of_rows = all(source.groups is None for source in audit.evidence.observed)
    enough = score is not None and score.n_units >= max(_LEAST_UNITS, 2 * len(audit.classes) * of_rows)
    if not state.converged:
        failures.append("the fit has not converged")
        findings.append("The fit has not converged, so nothing below is final. Raise max_iter, or alpha.")
    # Against the baselines, the labels get no credit for the rows that were checked.
    labels = replace(Measured.of(audit, "labels"), new_rows=True).accuracy()
    is_confirmed = labels.n >= _LEAST_CHECKED and labels.lower > guess
    if has_features and enough and not is_better and is_confirmed:
        doubts.append("the labels hold up, but for new rows the model is no better than the class shares")
    elif has_features and enough and not is_better:
        failures.append("the model is no better than the class shares")
        findings.append("That concerns single rows. The class shares and their intervals do not need the features.")
    if contradictions := wrong_balance(audit):
        doubts.append("the stated balance contradicts the other evidence")
    if undetermined := _undetermined(audit, is_better):
        doubts.append(f"{'the result' if failures else 'part of the result'} is {UNDETERMINED}")
    if labels.n >= _LEAST_CHECKED and labels.value <= guess < 1 and not (has_features or failures):
        doubts.append("the labels are right no more often than the commonest class is")
    if MAJORITY in accuracy.index and labels.upper < accuracy.loc[MAJORITY, "accuracy"]:
        doubts.append("the majority vote is more accurate")
    if not enough and (of_rows or has_features) and not (failures or doubts):
        doubts.append("there are too few statements to check the model. Label more rows")
    remarks = [one for one in audit.evidence.findings() if not (one.warns and audit.settings.criterion.is_min_entropy)]
    remarks += [one for one in state.findings if one.code in ("vanished", "exact_only", "outliers")] + repeated_rows(
        audit
    )
    figures = _figures(score, has_features)
    findings += (
        _said(contradictions, "remark")
        + undetermined
        + _said([copy.finding for copy in audit.copies] + remarks, "remark")
    )
    status = "bad" if failures else "caution" if doubts else "good"
    colour = {"bad": "red", "caution": "amber", "good": "green" if is_confirmed else "grey"}[status]
    headline = _headline(failures, doubts, has_features, is_better and enough)
    assumptions = _assumptions(audit, remarks, has_features)
    sentences = _accuracy_sentences(audit, accuracy, has_features) + _error_sentences(accuracy) + _unvouched(audit)
    return Verdict(
        status,
        headline,
        [*findings, figures] if figures else findings,
        assumptions,
        sentences,
        _advice(audit, accuracy.loc["labels"]),
        colour,
        figures,
    )


def _headline(failures: list[str], doubts: list[str], has_features: bool, has_learnt: bool) -> str:
    if failures:
        return f"Do not trust these predictions: {', and '.join(failures + doubts)}."
    if doubts:
        return f"Take care: {'the model has learnt from the features, but ' * has_learnt}{', and '.join(doubts)}."
    if not has_features:
        return "There are no features: each row's label rests on its own evidence and on the class shares."
    return "The model has learnt from the features: it predicts held-out evidence better than the class shares do."


def _figures(score: HeldOutScore | None, has_features: bool) -> str:
    if score is None:
        return ""
    gain = (
        f", against {score.without_features:.3f} without features: a gain of {score.gain:.3f} ± {score.gain_error:.3f}"
    )
    return (
        f"Held-out evidence has log-likelihood {score.model:.3f} ± {score.error:.3f} a statement{gain * has_features}."
    )


def _assumptions(audit: Audit, remarks: list[Finding], has_features: bool) -> list[str]:
    assumptions = _said(remarks, "assumption")
    if any(recipe.annealed or recipe.traits.uses_graph for recipe in audit.state.recipes):
        assumptions.append("classes meet where rows are sparse, so that unlabelled rows can place the boundaries.")
    if has_features and audit.evidence.covered().mean() < 0.9:
        assumptions.append("rows with evidence are like those without.")
    return assumptions


def _accuracy_sentences(audit: Audit, table: Any, has_features: bool) -> list[str]:
    if audit.has_people:
        return ["Totals cannot show how accurate a rate is. The bounds hold in any case, and the rest is assumed."]
    if not table.loc["labels", "n"]:
        return ["Accuracy is unknown, since no random rows have exact labels."]
    about = {
        name: f"about {one.accuracy:.0%} right ({one.lower:.0%} to {one.upper:.0%})" for name, one in table.iterrows()
    }
    if len(table) == 2:
        return [
            f"Predictions are {about['predictions']}, measured on {table['n'].iloc[0]:,} labels that were held out."
        ]
    sentences = [f"Labels are {about['labels']}."]
    if MAJORITY in table.index:
        sentences[0] += f" The majority vote gets {table.loc[MAJORITY, 'accuracy']:.0%}."
    alone = (
        f" From the exact labels alone they would get {table.loc[EXACT_ALONE, 'accuracy']:.0%}."
        if EXACT_ALONE in table.index
        else ""
    )
    return [*sentences, f"Predictions for new rows are {about['predictions']}.{alone}"] if has_features else sentences


def _unvouched(audit: Audit) -> list[str]:
    sample = audit.sample
    counts = {
        "row(s) that came after the last draw": sample.is_unreached.sum(),
        "row(s) that were skipped or left blank": np.sum(~sample.answered),
    }
    parts = [f"{count:,} {what}" for what, count in counts.items() if count and audit.n_measuring]
    return [f"The interval allows for the worst on {' and '.join(parts)}."] if parts else []


def _error_sentences(table: Any) -> list[str]:
    if "mae" not in table or not table.loc["labels", "n"]:
        return []
    median = f" The median vote's is {table.loc[MAJORITY, 'mae']:.2f}." if MAJORITY in table.index else ""
    return [f"The labels' mean absolute error is about {table.loc['labels', 'mae']:.2f}.{median}"]


def _advice(audit: Audit, labels: Any) -> list[str]:
    """A random sample measures accuracy to within 1 / sqrt(n), at worst."""
    checked = audit.n_measuring
    unchecked = np.count_nonzero(audit.evidence.exact_labels() < 0)
    if audit.has_people:
        return ["Next: to narrow the ranges, add a survey of individuals, or districts that are mostly of one kind."]
    if any(source.groups is not None for source in audit.evidence.of(Forecastable)):
        return ["Next: to find the positive rows, test the members of positive groups, least certain first."]
    margin = max(labels["accuracy"] - labels["lower"], labels["upper"] - labels["accuracy"]) if checked else 1.0
    steps = [
        (wanted - checked, 100 / np.sqrt(wanted))
        for wanted in (100, 400)
        if 0.2 * wanted < wanted - checked <= unchecked / 2 and 1 / np.sqrt(wanted) < margin
    ]
    if not steps and not checked and unchecked >= 60:
        steps = [(30, 100 / np.sqrt(30))]
    if not steps:
        return []
    parts = [
        f"{count:,} {'more ' * bool(checked)}rows at random to know the accuracy within {points:.0f} points"
        for count, points in steps[:1]
    ]
    return [f"Next: label {', or '.join(parts + [f'{count:,} for {points:.0f}' for count, points in steps[1:]])}."]
