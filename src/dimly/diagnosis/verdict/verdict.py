"""Decide whether a result can be trusted, and assemble the `Verdict` that says so in plain words."""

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
from dimly.diagnosis.verdict.contradictions import balance_findings, duplicate_findings
from dimly.errors import format_list
from dimly.estimation import CONFIRMING_CHECKS, Estimate
from dimly.findings import UNDETERMINED, Finding

# The fewest held-out statements that can test a model.
_MIN_TEST_STATEMENTS = 8
# The caption for each colour of verdict.
_TAGS = {
    "green": "Confirmed by exact labels",
    "grey": "Not confirmed by exact labels",
    "amber": "Take care",
    "red": "Do not trust the labels",
}


@dataclass(frozen=True)
class Verdict:
    """Whether to trust a result, as the sentences that the terminal, the review page and the report show.

    They show `sizes`, `lead`, `confusion` and `advice` first, and then the `rest`.

    Attributes
    ----------
    status : "good", "caution" or "bad".
    headline : One sentence with the reason for the status.
    findings, assumptions : Remarks on the evidence and the fit; and what the result assumes.
    accuracy : The sentences on accuracy, the most important first.
    advice : What to do next.
    colour : "green" if exact labels confirm a good result, and otherwise "grey", "amber" or "red" by the status.
    figures : The technical finding, on the held-out log-likelihood. It is in `findings` too.
    result : What the job asked for beyond labels, such as class shares.
    news : Sentences on the last batch, fine-tuning, a comparison of voters or a lapsed guarantee.
    goal : The progress toward the user's goal.
    acceptance : Those sentences of `accuracy` that say which labels can go unchecked, if any can.
    sizes : How many rows have each class.
    confusion : The most common error.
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
        """The short caption for the verdict's colour."""
        return _TAGS[self.colour]

    @property
    def lead(self) -> list[str]:
        """The sentences to show first: the result, any warning, the main accuracy, the news and the goal."""
        warning = [] if self.status == "good" and self.accuracy else [self.headline]
        return [*self.result, *warning, *self.accuracy[:1], *self.news, *self.goal]

    @property
    def rest(self) -> list[str]:
        """The sentences on accuracy, and the headline, that are not in `lead`."""
        return [line for line in (*self.accuracy, self.headline) if line not in self.lead]

    @property
    def plain_findings(self) -> list[str]:
        """The findings without the technical one, `figures`."""
        return [line for line in self.findings if line != self.figures]

    def summary(self) -> dict[str, Any]:
        """Return the whole text and each of its parts, as plain values for JSON."""
        shown = {"tag": self.tag, "lead": self.lead, "rest": self.rest}
        return {"verdict": str(self), **asdict(self), **shown, "accuracy_in_words": self.accuracy}

    def as_html(self) -> str:
        """Return the whole text as an HTML block, for notebooks."""
        return f'<pre style="white-space: pre-wrap">{escape(str(self))}</pre>'

    def __str__(self) -> str:
        lines = [*self.result, self.headline, *self.accuracy, *self.confusion, *self.news, *self.goal]
        lines += [*(f"- {line}" for line in self.findings), *self.advice]
        if self.assumptions:
            lines += ["The result assumes that:", *(f"- {line}" for line in self.assumptions)]
        return "\n".join(lines)


def make_verdict(
    audit: Audit, score: HeldOutScore | None, accuracy: Any, acceptance: Acceptance, focus: int | None
) -> Verdict:
    """Judge a fitted classifier, and return its `Verdict`.

    1. Test whether the model beats the class prior on held-out evidence.
    2. Collect the failures, which make the status "bad", and the doubts, which make it "caution".
    3. Collect the findings and the assumptions.
    4. Write the sentences on accuracy and the next step.

    `accuracy` is the accuracy table, and `focus` the index of a class whose precision and recall come first.
    """
    state, findings, failures, doubts = audit.state, [], [], []
    has_features = state.encoder.n_columns > 0 or audit.settings.adjacency is not None
    weights = audit.sample.weights.rows[audit.sample.answered]
    largest_class_share = np.bincount(audit.checks.truth, weights, minlength=1).max() / (weights.sum() or 1)
    # With few labels, one confident error can ruin the likelihood, so a measurably better accuracy counts too.
    is_measurably_better = bool(accuracy.loc["predictions", "lower"] > largest_class_share > 0)
    is_better = is_measurably_better or (score is not None and score.is_better)
    is_row_level = all(source.groups is None for source in audit.evidence.observed)
    # Rules do not test the model if there are other statements. A few of those can show a gain, but not rule one out.
    n_tests = 0 if score is None else score.n_units
    n_counted = audit.held_out.n_units if is_better else n_tests
    can_test = n_tests >= _MIN_TEST_STATEMENTS and n_counted >= 2 * len(audit.classes) * is_row_level
    if not state.converged:
        failures.append("the fit has not converged")
        findings.append("The fit has not converged, so nothing below is final. Increase max_iter or alpha.")
    # For a fair comparison with the baselines, the labels get no credit for the rows that checks corrected.
    labels = replace(acceptance.measured, new_rows=True).accuracy()
    is_confirmed = labels.n >= CONFIRMING_CHECKS and labels.lower > largest_class_share
    if has_features and can_test and not is_better and is_confirmed:
        doubts.append("the labels hold up, but for new rows the model is no better than the class shares")
    elif has_features and can_test and not is_better:
        failures.append("the model is no better than the class shares")
        findings.append("The estimated class shares and their intervals still hold: they do not need the features.")
    if contradictions := balance_findings(audit):
        doubts.append("the stated class balance contradicts the other evidence")
    if undetermined := _describe_undetermined(audit, is_better):
        doubts.append(f"{'the result' if failures else 'part of the result'} is {UNDETERMINED}")
    if labels.n >= CONFIRMING_CHECKS and labels.value <= largest_class_share < 1 and not (has_features or failures):
        doubts.append("the labels are no more accurate than always guessing the commonest class")
    if (
        MAJORITY in accuracy.index
        and _accuracy_on_voted_rows(audit, acceptance).upper < accuracy.loc[MAJORITY, "accuracy"]
    ):
        doubts.append("the majority vote is more accurate")
    if not can_test and (is_row_level or has_features) and not (failures or doubts):
        doubts.append("there are too few statements to test the model. Label more rows")
    remarks = [
        finding
        for finding in audit.evidence.findings()
        if not (finding.warns and audit.settings.criterion.is_min_entropy)
    ]
    remarks += [finding for finding in state.findings if finding.code in ("vanished", "exact_only", "outliers")]
    remarks += duplicate_findings(audit)
    tuning = [finding.text for finding in state.findings if finding.code == "tuning"]
    figures = _describe_held_out_score(score, has_features)
    findings += (
        _texts_with_role(contradictions, "remark")
        + undetermined
        + _texts_with_role([copy.finding for copy in audit.copies] + remarks, "remark")
    )
    status = "bad" if failures else "caution" if doubts else "good"
    colour = {"bad": "red", "caution": "amber", "good": "green" if is_confirmed else "grey"}[status]
    headline = _headline(failures, doubts, has_features, is_better and can_test)
    assumptions = _assumptions(audit, remarks, has_features)
    accuracy_sentences = sentences.describe_accuracy(audit, accuracy, has_features, acceptance, focus)
    return Verdict(
        status,
        headline,
        [*findings, figures] if figures else findings,
        assumptions,
        accuracy_sentences,
        [sentences.next_step(audit, accuracy.loc["labels"], acceptance, focus, status)],
        colour,
        figures,
        news=tuning,
        acceptance=sentences.describe_acceptance(acceptance)
        if audit.n_random_checks and acceptance.accepted.any()
        else [],
    )


def _accuracy_on_voted_rows(audit: Audit, acceptance: Acceptance) -> Estimate:
    """Return the labels' accuracy on the rows that have a vote, without the corrections made by checks."""
    return replace(acceptance.measured, new_rows=True).accuracy(audit.given.n_votes()[: audit.sample.n_rows] > 0)


def _texts_with_role(findings: Iterable[Finding], role: str) -> list[str]:
    """Return the distinct texts of the findings that have this role, in order."""
    return list(dict.fromkeys(finding.text for finding in findings if finding.role == role))


def _describe_undetermined(audit: Audit, is_better: bool) -> list[str]:
    """Return a sentence for each part of the result that the evidence cannot identify."""
    evidence, indistinguishable = audit.evidence, audit.evidence.indistinguishable_classes()
    texts = [
        f"Which rows are {format_list(labels)} is {UNDETERMINED}: no statement tells them apart. Label a few rows of "
        "each."
        for labels in indistinguishable
    ]
    texts += _texts_with_role(evidence.findings(), "undetermined")
    only_groups = all(source.groups is not None for source in evidence.observed)
    if only_groups and audit.state.encoder.n_columns and not (is_better or texts):
        texts.append(
            f"Which rows are {format_list(evidence.classes)} is {UNDETERMINED}: the groups are too few or too alike. "
            "Add groups that differ in their composition, or label some rows."
        )
    return texts


def _headline(failures: list[str], doubts: list[str], has_features: bool, has_learnt: bool) -> str:
    """Return the verdict's main sentence, which names any failures and doubts."""
    if failures:
        return f"Do not trust these predictions: {', and '.join(failures + doubts)}."
    if doubts:
        return f"Take care: {'the model has learnt from the features, but ' * has_learnt}{', and '.join(doubts)}."
    if not has_features:
        return "There are no features: each row's label rests on its own evidence and on the class shares."
    return "The model has learnt from the features: it predicts held-out evidence better than the class shares do."


def _describe_held_out_score(score: HeldOutScore | None, has_features: bool) -> str:
    """Return a sentence on the held-out log-likelihood and its gain from the features, or "" without a score."""
    if score is None:
        return ""
    gain = (
        f", against {score.without_features:.3f} without features: a gain of {score.gain:.3f} ± {score.gain_error:.3f}"
    )
    return f"The held-out log-likelihood per statement is {score.model:.3f} ± {score.error:.3f}{gain * has_features}."


def _assumptions(audit: Audit, remarks: list[Finding], has_features: bool) -> list[str]:
    """Return what the sources and the chosen models assume, as clauses to follow "assumes that"."""
    assumptions = _texts_with_role(remarks, "assumption")
    if any(recipe.annealed or recipe.traits.uses_graph for recipe in audit.state.recipes):
        assumptions.append("class boundaries lie where rows are sparse, so unlabelled rows help to place them.")
    if has_features and audit.evidence.covered().mean() < 0.9:
        assumptions.append("rows with evidence are representative of the rows without any.")
    return assumptions
