"""The verdict, in plain words."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import stats

from dimly.arrays import Label
from dimly.diagnosis.audit import Audit
from dimly.errors import listed
from dimly.findings import UNDETERMINED, Finding
from dimly.fitting.heldout import excess
from dimly.objective.inference import statement_losses
from dimly.supervision.evidence import Evidence


@dataclass(frozen=True)
class HeldOutScore:
    """Mean log-likelihoods of held-out statements, and standard errors. Higher is better."""

    model: float
    error: float
    without_features: float
    gain_error: float
    n_units: int

    @property
    def gain(self) -> float:
        return self.model - self.without_features

    @property
    def is_better(self) -> bool:
        return bool(self.gain > stats.t.ppf(0.975, self.n_units - 1) * self.gain_error and self.gain > 1e-4)


@dataclass(frozen=True)
class Verdict:
    """`status` is "good", "caution" or "bad"."""

    status: str
    headline: str
    findings: list[str]
    assumptions: list[str]

    def __str__(self) -> str:
        lines = [self.headline, *(f"- {line}" for line in self.findings)]
        return "\n".join(
            lines + (["It assumes that:", *(f"- {line}" for line in self.assumptions)] if self.assumptions else [])
        )


def held_out_score(audit: Audit) -> HeldOutScore | None:
    if not audit.can_hold_out:
        return None
    held_out = audit.held_out
    ours, plain = (
        held_out.unit_losses(list(map(audit.fair, scores))) for scores in (audit.fold_scores, audit.featureless_scores)
    )
    weight = statement_losses(audit.objective, audit.scores).weight or 1.0
    error, gain_error = excess(ours, 0 * ours)[1], excess(ours, plain)[1]
    correction = np.sqrt(len(ours) / (len(ours) - 1)) / weight
    return HeldOutScore(
        float(-ours.sum() / weight),
        float(error * correction),
        float(-plain.sum() / weight),
        float(gain_error * correction),
        len(ours),
    )


def twin_classes(evidence: Evidence) -> list[list[Label]]:
    """Classes of which every statement says the same, so that swapping them would fit exactly as well."""
    tables, twins = [table for source in evidence.sources for table in source.by_class()], defaultdict(list)
    for k, label in enumerate(evidence.classes):
        columns = b"".join(np.nan_to_num(table[:, k].astype(float), nan=-1e300).tobytes() for table in tables)
        twins[hashlib.sha256(columns).digest()].append(label)
    return [labels for labels in twins.values() if len(labels) > 1]


def _said(findings: Iterable[Finding], role: str) -> list[str]:
    return list(dict.fromkeys(finding.text for finding in findings if finding.role == role))


def _undetermined(audit: Audit, is_better: bool) -> list[str]:
    evidence, twins = audit.evidence, twin_classes(audit.evidence)
    found = [
        f"Which rows are {listed(labels)} is {UNDETERMINED}: no statement tells them apart. Label a few rows of each."
        for labels in twins
    ]
    found += _said(evidence.findings(), "undetermined")
    only_groups = all(source.groups is not None for source in evidence.observed)
    if only_groups and audit.state.encoder.n_columns and not (is_better or found):
        found.append(
            f"Which rows are {listed(evidence.classes)} is {UNDETERMINED}: the groups are too few or too alike. "
            "Add groups that differ in their make-up, or label some rows."
        )
    return found


def judge(audit: Audit, score: HeldOutScore | None) -> Verdict:
    state, findings, problems = audit.state, [], []
    has_features, is_better = (
        state.encoder.n_columns > 0 or audit.settings.adjacency is not None,
        score is not None and score.is_better,
    )
    enough = score is not None and score.n_units >= max(
        8, 2 * len(audit.classes) * all(s.groups is None for s in audit.evidence.observed)
    )
    if not state.converged:
        problems.append("the fit has not converged")
        findings.append("The fit has not converged, so nothing below is final. Raise max_iter, or alpha.")
    if score is not None and has_features:
        findings.append(
            f"Held-out evidence has log-likelihood {score.model:.3f} ± {score.error:.3f} a statement, against "
            f"{score.without_features:.3f} without features: a gain of {score.gain:.3f} ± {score.gain_error:.3f}."
        )
    elif score is not None:
        findings.append(f"Held-out evidence has log-likelihood {score.model:.3f} ± {score.error:.3f} a statement.")
    if has_features and enough and not is_better:
        problems.append("the model is no better than the class shares")
        findings.append("That concerns single rows. The class shares and their intervals do not need the features.")
    undetermined = _undetermined(audit, is_better)
    remarks = [one for one in audit.evidence.findings() if not (one.warns and audit.settings.criterion.is_paper)]
    remarks += [one for one in state.findings if one.code in ("vanished", "exact_only")]
    findings += undetermined + _said([copy.finding for copy in audit.copies] + remarks, "remark")
    status = "bad" if problems else "caution" if undetermined or (has_features and not is_better) else "good"
    problems += [f"{'the result' if problems else 'part of the result'} is {UNDETERMINED}"] * bool(undetermined)
    if status == "caution" and is_better:
        headline = f"Take care: the model has learnt from the features, but {problems[0]}."
    elif problems:
        headline = f"{'Do not trust these predictions' if status == 'bad' else 'Take care'}: {', and '.join(problems)}."
    elif not has_features:
        headline = "There are no features: each row's label rests on its own evidence and on the class shares."
    elif is_better:
        headline = (
            "The model has learnt from the features: it predicts held-out evidence better than the class shares do."
        )
    else:
        headline = "Take care: there are too few statements to check the model. Label more rows."
    assumptions = _said(remarks, "assumption")
    if any(recipe.annealed or recipe.traits.uses_graph for recipe in state.recipes):
        assumptions.append("classes meet where rows are sparse, so that unlabelled rows can place the boundaries.")
    if has_features and audit.evidence.covered().mean() < 0.9:
        assumptions.append("rows with evidence are like those without.")
    return Verdict(status, headline, findings, assumptions)
