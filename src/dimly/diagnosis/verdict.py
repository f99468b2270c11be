"""The verdict, in plain words."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy import stats

from dimly.arrays import Array, Label
from dimly.diagnosis.study import Study
from dimly.errors import listed, shown
from dimly.fitting.heldout import excess
from dimly.supervision.evidence import Evidence
from dimly.supervision.kinds import Allowed, Bounds, ClassSets, Counts, Positives, Presence, Votes
from dimly.supervision.source import Source

UNDETERMINED = "not determined by these labels"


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


def held_out_score(study: Study) -> HeldOutScore | None:
    if not study.can_hold_out:
        return None
    held_out = study.held_out
    ours, plain = (
        held_out.unit_losses(list(map(study.fair, scores))) for scores in (study.fold_scores, study.featureless_scores)
    )
    weight = study.row_sources.weights.sum() + sum(placed.weights.sum() for placed in study.objective.placed)
    error, gain_error = excess(ours, 0 * ours)[1], excess(ours, plain)[1]
    correction = np.sqrt(len(ours) / (len(ours) - 1)) / weight
    return HeldOutScore(
        float(-ours.sum() / weight),
        float(error * correction),
        float(-plain.sum() / weight),
        float(gain_error * correction),
        len(ours),
    )


def _by_class(source: Source) -> list[Array]:
    """Tables with a column for each class, that hold all that the source says."""
    identity = np.arange(len(source.classes))[None]
    match source:
        case ClassSets():
            return [source.masks[np.unique(source.answer[source.weights > 0])]]
        case Votes():
            return [
                identity
                if isinstance(source.noise, np.ndarray)
                else source.ballot_mask[np.unique(source.ballots.indices)]
            ]
        case Positives():
            return [np.array([[label == source.positive for label in source.classes]])]
        case Counts():
            return [source.counts.round(9)]
        case Presence():
            return [source.found]
        case Bounds() if source.rows is not None and np.any((source.lower == source.upper) & (source.lower > 0)):
            # Equal soft labels do say that two classes are equally likely.
            return [(identity + 1) * (source.lower > 0).any(axis=0), source.upper]
        case Bounds():
            return [source.lower, source.upper]
    return [identity] if isinstance(source, Allowed) else []


def twin_classes(evidence: Evidence) -> list[list[Label]]:
    """Classes of which every statement says the same, so that swapping them would fit exactly as well."""
    tables, twins = [table for source in evidence.sources for table in _by_class(source)], defaultdict(list)
    for k, label in enumerate(evidence.classes):
        columns = b"".join(np.nan_to_num(table[:, k].astype(float), nan=-1e300).tobytes() for table in tables)
        twins[hashlib.sha256(columns).digest()].append(label)
    return [labels for labels in twins.values() if len(labels) > 1]


def open_prevalence(evidence: Evidence) -> Label | None:
    """The class whose prevalence only positives without a prior speak of."""
    sources = [source for source in evidence.observed if len(source)]
    flags = [source for source in sources if isinstance(source, Positives) and source.prior is None]
    return flags[0].positive if flags and len(flags) == len(sources) and not evidence.has_balance else None


def _undetermined(study: Study, is_better: bool) -> list[str]:
    evidence, twins = study.evidence, twin_classes(study.evidence)
    found = [
        f"Which rows are {listed(labels)} is {UNDETERMINED}: no statement tells them apart. Label a few rows of each."
        for labels in twins
    ]
    if (label := open_prevalence(evidence)) is not None:
        found.append(f"The prevalence of {shown(label)} is {UNDETERMINED}. Give a prior, or label some rows at random.")
    tests = [source for source in evidence.observed if isinstance(source, Presence)]
    if tests and len(tests) == len(evidence.observed) and not any((source.found == 0).any() for source in tests):
        found.append(f"The prevalence is {UNDETERMINED}: every group is positive. Test smaller groups.")
    elif study.model.dependence_ > 0:
        found.append(f"The prevalence is {UNDETERMINED}: in bags of dependent rows, the outputs only rank the rows.")
    only_groups = all(source.groups is not None for source in evidence.observed)
    if only_groups and study.model.n_features_in_ and not (is_better or found):
        found.append(
            f"Which rows are {listed(evidence.classes)} is {UNDETERMINED}: the groups are too few or too alike. "
            "Add groups that differ in their make-up, or label some rows."
        )
    return found


def _assumption(source: Source) -> str | None:
    name = shown(source.name)
    match source:
        case ClassSets() if source.kind == "labels":
            return f"the labels in {name} are right."
        case ClassSets():
            return f"the sets in {name} never rule out the true class, and favour none of their members."
        case Votes() if source.noise is not None:
            return f"{name} errs at the rates given, whatever the features."
        case Votes():
            return f"each voter in {name} errs independently of the others and of the features, and most beat chance."
        case Positives():
            return f"the flags in {name} are a random sample of the positives" + (
                ", whose share is as given." if source.prior else "."
            )
        case Counts():
            return f"in {name}, rows with like features behave alike in every group. Totals cannot check this."
        case Presence():
            return f"the tests in {name} are as accurate as given" + (
                "." if source.dependence else ", and a group's rows are independent."
            )
        case Bounds() if source.is_balance:
            return f"the shares in {name} hold for these rows."
    return None


def judge(study: Study, score: HeldOutScore | None) -> Verdict:
    model, findings, problems = study.model, [], []
    has_features, is_better = (
        model.n_features_in_ > 0 or study.settings.adjacency is not None,
        score is not None and score.is_better,
    )
    enough = score is not None and score.n_units >= max(
        8, 2 * len(study.classes) * all(s.groups is None for s in study.evidence.observed)
    )
    if not model.converged_:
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
    undetermined = _undetermined(study, is_better)
    findings += undetermined + [
        f"{copy} repeats {original}, so the two are counted once." for _, copy, original in study.copies
    ]
    findings += [note for note in model.notes_ if "is assumed" in note]
    findings += [
        f"The groups of {shown(name)} vary more than independent people would, so each counts as "
        f"at most {1 / spread:,.0f} people."
        for name, spread in model._learnt.spreads.items()
    ]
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
    assumptions = [line for source in study.evidence.sources if len(source) and (line := _assumption(source))]
    if any(recipe.annealed or recipe.model in ("graph", "laplacian") for recipe in model._recipes):
        assumptions.append("classes meet where rows are sparse, so that unlabelled rows can place the boundaries.")
    if has_features and study.evidence.covered().mean() < 0.9:
        assumptions.append("rows with evidence are like those without.")
    return Verdict(status, headline, findings, assumptions)
