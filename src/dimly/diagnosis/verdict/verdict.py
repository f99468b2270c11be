"""The verdict, in plain words."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from html import escape
from typing import Any

import numpy as np

from dimly.diagnosis.accuracy.acceptance import Acceptance
from dimly.diagnosis.accuracy.held_out import HeldOutScore
from dimly.diagnosis.accuracy.measured import MAJORITY
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.verdict import sentences
from dimly.diagnosis.verdict.contradictions import repeated_rows, wrong_balance
from dimly.errors import listed
from dimly.estimation import CONFIRMING_CHECKS, Estimate
from dimly.findings import UNDETERMINED, Finding

# Fewer statements cannot check a model.
_LEAST_UNITS = 8
_TAGS = {
    "green": "Confirmed by exact labels",
    "grey": "Not confirmed by exact labels",
    "amber": "Take care",
    "red": "Do not trust the labels",
}


@dataclass(frozen=True)
class Verdict:
    """`status` is "good", "caution" or "bad". `colour` is "green" only where exact labels confirm a good result.

    Otherwise it is "grey", "amber" or "red". `figures` is the finding that is for experts. `result` is what the job
    asked for beyond labels, and `news` is about its last batch. `sizes` says how many rows have each class, and
    `confusion` what goes wrong most. The terminal, the page and the report show `sizes`, `lead`, `confusion` and
    `advice` first, and then the `rest`. Of that, `acceptance` says which labels can go unchecked, if any can.
    """

    status: str
    headline: str
    findings: list[str]
    assumptions: list[str]
    accuracy: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    colour: str = "grey"
    figures: str = ""
    result: list[str] = field(default_factory=list)
    news: list[str] = field(default_factory=list)
    goal: list[str] = field(default_factory=list)
    acceptance: list[str] = field(default_factory=list)
    sizes: list[str] = field(default_factory=list)
    confusion: list[str] = field(default_factory=list)

    @property
    def tag(self) -> str:
        return _TAGS[self.colour]

    @property
    def lead(self) -> list[str]:
        """The result, and how sure it is."""
        doubt = [] if self.status == "good" and self.accuracy else [self.headline]
        return [*self.result, *doubt, *self.accuracy[:1], *self.news, *self.goal]

    @property
    def rest(self) -> list[str]:
        return [line for line in (*self.accuracy, self.headline) if line not in self.lead]

    @property
    def plain_findings(self) -> list[str]:
        return [line for line in self.findings if line != self.figures]

    def summary(self) -> dict[str, Any]:
        shown = {"tag": self.tag, "lead": self.lead, "rest": self.rest}
        return {"verdict": str(self), **asdict(self), **shown, "accuracy_in_words": self.accuracy}

    def as_html(self) -> str:
        return f'<pre style="white-space: pre-wrap">{escape(str(self))}</pre>'

    def __str__(self) -> str:
        lines = [*self.result, self.headline, *self.accuracy, *self.confusion, *self.news, *self.goal]
        lines += [*(f"- {line}" for line in self.findings), *self.advice]
        if self.assumptions:
            lines += ["It assumes that:", *(f"- {line}" for line in self.assumptions)]
        return "\n".join(lines)


def verdict_on(
    audit: Audit, score: HeldOutScore | None, accuracy: Any, accepting: Acceptance, focus: int | None
) -> Verdict:
    state, findings, failures, doubts = audit.state, [], [], []
    has_features = state.encoder.n_columns > 0 or audit.settings.adjacency is not None
    weights = audit.sample.weights.rows[audit.sample.answered]
    guess = np.bincount(audit.checks.truth, weights, minlength=1).max() / (weights.sum() or 1)
    # One confident miss among few labels can sink the likelihood, so the accuracy that they measure counts too.
    is_measurably_better = bool(accuracy.loc["predictions", "lower"] > guess > 0)
    is_better = is_measurably_better or (score is not None and score.is_better)
    of_rows = all(source.groups is None for source in audit.evidence.observed)
    # Beside rules only the other statements test the model. A few of them may show a gain, but not its absence.
    n_tests = 0 if score is None else score.n_units
    n_counted = audit.held_out.n_units if is_better else n_tests
    enough = n_tests >= _LEAST_UNITS and n_counted >= 2 * len(audit.classes) * of_rows
    if not state.converged:
        failures.append("the fit has not converged")
        findings.append("The fit has not converged, so nothing below is final. Raise max_iter, or alpha.")
    # Against the baselines, the labels get no credit for the rows that were checked.
    labels = replace(accepting.measured, new_rows=True).accuracy()
    is_confirmed = labels.n >= CONFIRMING_CHECKS and labels.lower > guess
    if has_features and enough and not is_better and is_confirmed:
        doubts.append("the labels hold up, but for new rows the model is no better than the class shares")
    elif has_features and enough and not is_better:
        failures.append("the model is no better than the class shares")
        findings.append("The class shares and their intervals still hold, since they do not need the features.")
    if contradictions := wrong_balance(audit):
        doubts.append("the stated balance contradicts the other evidence")
    if undetermined := _undetermined(audit, is_better):
        doubts.append(f"{'the result' if failures else 'part of the result'} is {UNDETERMINED}")
    if labels.n >= CONFIRMING_CHECKS and labels.value <= guess < 1 and not (has_features or failures):
        doubts.append("the labels are right no more often than the commonest class is")
    if MAJORITY in accuracy.index and _where_voted(audit, accepting).upper < accuracy.loc[MAJORITY, "accuracy"]:
        doubts.append("the majority vote is more accurate")
    if not enough and (of_rows or has_features) and not (failures or doubts):
        doubts.append("there are too few statements to check the model. Label more rows")
    remarks = [one for one in audit.evidence.findings() if not (one.warns and audit.settings.criterion.is_min_entropy)]
    remarks += [one for one in state.findings if one.code in ("vanished", "exact_only", "outliers")]
    remarks += repeated_rows(audit)
    tuning = [one.text for one in state.findings if one.code == "tuning"]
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
    known = sentences.what_is_known(audit, accuracy, has_features, accepting, focus)
    return Verdict(
        status,
        headline,
        [*findings, figures] if figures else findings,
        assumptions,
        known,
        [sentences.next_step(audit, accuracy.loc["labels"], accepting, focus, status)],
        colour,
        figures,
        news=tuning,
        acceptance=sentences.acceptance_in_words(accepting) if audit.n_measuring and accepting.accepted.any() else [],
    )


def _where_voted(audit: Audit, accepting: Acceptance) -> Estimate:
    """Return the labels' accuracy on the rows that have a vote, with no credit for those that were checked."""
    return replace(accepting.measured, new_rows=True).accuracy(audit.given.n_votes()[: audit.sample.n_rows] > 0)


def _said(findings: Iterable[Finding], role: str) -> list[str]:
    return list(dict.fromkeys(finding.text for finding in findings if finding.role == role))


def _undetermined(audit: Audit, is_better: bool) -> list[str]:
    evidence, alike = audit.evidence, audit.evidence.indistinguishable_classes()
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
