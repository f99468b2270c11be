"""Fitting one model to one objective: temperatures, channel updates, restarts and unlabelled rows."""

from dataclasses import replace

import numpy as np

from dimly.arrays import Array
from dimly.models.base import Effort, Fitter, Learner
from dimly.objective.compiled import Objective
from dimly.supervision.evidence import Evidence
from dimly.supervision.kinds import Unlabelled

# From a cold start, both objectives lock in their first guess.
HOT_START = (2.0, 1.5, 1.2, 1.0)
COOLING = (1.0, 0.9, 0.8, 0.6, 0.3, 0.0)
# The balance's weight, relative to all unlabelled rows together. Without it, one class takes them all.
BALANCE_WEIGHT = 5.0
ROUGH, FINE = 3e-5, 1e-10
_MAX_EM_ROUNDS = 40


def temperatures(objective: Objective) -> tuple[float, ...]:
    if objective.reading.principle == "min_entropy":
        return COOLING
    return HOT_START if objective.has_ambiguous_rows else (1.0,)


def anneal(fitter: Fitter, strength: float, schedule: tuple[float, ...], effort: Effort) -> Fitter:
    """Fit at each temperature in turn, warm-started. Only the last stage needs the full effort."""
    for stage, temperature in enumerate(schedule, start=1):
        fitter.objective.temperature = temperature
        early = Effort(min(effort.max_iter, 200), max(effort.tolerance, ROUGH), stage / len(schedule))
        fitter.fit(strength, effort if stage == len(schedule) else early)
    return fitter


def train(
    learner: Learner, objective: Objective, strength: float, effort: Effort, noise: Array | None = None
) -> Fitter:
    schedule = temperatures(objective)
    objective.temperature = schedule[0]
    return anneal(learner.start(objective, noise=noise), strength, schedule, effort)


def relaxed(learner: Learner, objective: Objective, strength: float, effort: Effort) -> Fitter:
    """A fit that starts very smooth, where there are few local minima, and follows the path down to `strength`."""
    stronger = [value for value in learner.path() if value > 1.5 * strength]
    rough = Effort(min(effort.max_iter, 200), ROUGH)
    fitter = train(learner, objective, stronger[0] if stronger else strength, rough)
    for value in stronger[1:]:
        fitter.fit(value, rough)
    fitter.fit(strength, effort)
    return fitter


def learn_channels(fitter: Fitter, strength: float, effort: Effort) -> None:
    """Alternate between the channels and the model, until the objective stops falling."""
    objective, best = fitter.objective, np.inf
    if not objective.learns_channels:
        return
    for _ in range(min(_MAX_EM_ROUNDS, effort.max_iter)):
        change = fitter.update_channels()
        fitter.fit(strength, Effort(min(effort.max_iter, 10), ROUGH / 10))
        if change < 2e-3 or abs(best - fitter.value) < ROUGH * abs(fitter.value):
            break
        best = fitter.value
    fitter.fit(strength, effort)


def best_of_restarts(
    learner: Learner, objective: Objective, strength: float, effort: Effort, restarts: int, rng: np.random.Generator
) -> Fitter:
    """The plain start and some random ones; the one with the lowest objective wins."""
    best = train(learner, objective, strength, effort)
    for _ in range(restarts if learner.refits else 0):
        other = train(learner, objective, strength, effort, rng.normal(size=(objective.n_classes, objective.n_rows)))
        if other.value < best.value - 1e-4 * abs(best.value):
            best = other
    return best


def unlabelled_rows(evidence: Evidence) -> Array:
    """Rows in no statement, and rows that an `unlabelled` source names."""
    named = evidence.covered(source for source in evidence.sources if isinstance(source, Unlabelled))
    return np.asarray(named | ~evidence.covered())


def with_unlabelled(evidence: Evidence) -> Evidence:
    """The evidence with a weight for each unlabelled row's entropy, and a balance heavy enough to hold them."""
    weight = float(np.clip(np.sqrt(sum(len(source) for source in evidence.observed)) / 60, 0.05, 1.0))
    silent = np.flatnonzero(~evidence.covered(source for source in evidence.sources if not source.is_balance))
    sources = [*evidence.sources, Unlabelled(kind="unlabelled", name="", classes=evidence.classes, rows=silent)]
    sources = [
        replace(one, weight=np.full(len(one), weight)) if isinstance(one, Unlabelled) and one.weight is None else one
        for one in sources
    ]
    total = sum(one.weights.sum() for one in sources if isinstance(one, Unlabelled))
    return evidence.with_sources(
        replace(one, weight=np.array([BALANCE_WEIGHT * total])) if one.is_balance and one.weight is None else one
        for one in sources
    )


def bring_in_unlabelled(learner: Learner, fitter: Fitter, strength: float, effort: Effort, upper_bound: bool) -> Fitter:
    """Go on from a fit to the evidence alone, lowering the entropy of the unlabelled rows by annealing."""
    before = fitter.objective
    reading = replace(before.reading, entropy=True, upper_bound=upper_bound)
    objective = Objective(with_unlabelled(before.evidence), reading, before.channels)
    return anneal(learner.start(objective, warm=fitter), strength, COOLING[:-1], effort)
