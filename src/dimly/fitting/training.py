"""Fitting one model to one objective: temperatures, channel updates and unlabelled rows."""

from dataclasses import replace

import numpy as np

from dimly.fitting.recipes import ROUGH_ITERATIONS, Recipe, Settings
from dimly.models.base import Effort, Fitter, Learner
from dimly.objective.compiled import Objective
from dimly.objective.row_sources import largest_change
from dimly.supervision.evidence import Evidence

# Temperatures. From a cold start, both principles lock in their first guess.
HOT_START = (2.0, 1.5, 1.2, 1.0)
COOLING = (1.0, 0.9, 0.8, 0.6, 0.3, 0.0)
# To save time, a fit that only gives a start stops at this relative gain.
ROUGH = 3e-5
# Entropy is almost flat near zero weights, and a rough fit would stop there.
ENTROPY_TOLERANCE = ROUGH / 100
# The balance's weight, relative to all unlabelled rows together. Without it, one class takes them all.
BALANCE_WEIGHT = 5.0
# Unlabelled rows weigh more as the statements grow, up to 1 at this many, since few statements are easily drowned.
_FULL_ENTROPY_STATEMENTS = 3600
# EM takes at most so many rounds, and ends once no probability moves this much, since it can creep on for ever.
EM_ROUNDS, EM_SETTLED = 40, 2e-3
# A round has a few steps of the channels and of the model. Fitting either in full would be wasted.
EM_STEPS, _EM_ITERATIONS = 3, 10


def temperatures(objective: Objective) -> tuple[float, ...]:
    if objective.criterion.is_min_entropy:
        return COOLING
    return HOT_START if objective.has_ambiguous_rows else (1.0,)


def _rough(effort: Effort, share: float = 1.0) -> Effort:
    return Effort(min(effort.max_iter, ROUGH_ITERATIONS), max(effort.tolerance, ROUGH), share)


def anneal(fitter: Fitter, penalty: float, schedule: tuple[float, ...], effort: Effort) -> Fitter:
    """Fit at each temperature in turn, warm-started. Only the last stage needs the full effort."""
    for stage, temperature in enumerate(schedule, start=1):
        fitter.objective = fitter.objective.at(temperature)
        fitter.fit(penalty, effort if stage == len(schedule) else _rough(effort, stage / len(schedule)))
    return fitter


def train(learner: Learner, objective: Objective, penalty: float, effort: Effort) -> Fitter:
    schedule = temperatures(objective)
    return anneal(learner.start(objective.at(schedule[0])), penalty, schedule, effort)


def from_smooth_start(learner: Learner, best: Fitter, penalty: float, effort: Effort) -> Fitter:
    """The lower of this minimum, and that which a very smooth start finds by following the path down."""
    stronger = [value for value in learner.path() if value > 1.5 * penalty] or [penalty]
    other = train(learner, best.objective, stronger[0], _rough(effort))
    for value in stronger[1:]:
        other.fit(value, _rough(effort))
    other.fit(penalty, effort)
    return other if other.value < best.value - 1e-6 * abs(best.value) else best


def learn_channels(fitter: Fitter, penalty: float, effort: Effort) -> Fitter:
    """Alternate between the channels and the model, until the objective stops falling."""
    if not fitter.objective.row_sources.has_learnt_channels:
        return fitter
    for turn in range(min(EM_ROUNDS, effort.max_iter)):
        before, value = fitter.objective.channels, fitter.value if turn else np.inf
        fitter.objective = fitter.objective.with_channels(fitter.improved_channels(EM_STEPS))
        fitter.fit(penalty, Effort(min(effort.max_iter, _EM_ITERATIONS), ROUGH / 10))
        settled = largest_change(fitter.objective.channels, before) < EM_SETTLED
        if settled or abs(value - fitter.value) < ROUGH * abs(fitter.value):
            break
    fitter.fit(penalty, effort)
    return fitter


def with_unlabelled_rows(
    learner: Learner, recipe: Recipe, settings: Settings, fitter: Fitter, effort: Effort
) -> Fitter:
    """For an annealed recipe, go on from a fit to the evidence alone by lowering the unlabelled rows' entropy."""
    if not recipe.annealed:
        return fitter
    before = fitter.objective
    criterion = replace(before.criterion, entropy=True, upper_bound=settings.unlabelled == "entropy")
    objective = Objective(_with_entropy_weights(before.evidence), criterion, before.channels)
    return anneal(learner.start(objective, warm=fitter), recipe.penalty, COOLING[:-1], effort)


def _with_entropy_weights(evidence: Evidence) -> Evidence:
    """A weight for each unlabelled row, and a balance heavy enough to hold them."""
    weight = min(np.sqrt(max(sum(map(len, evidence.observed)), 1) / _FULL_ENTROPY_STATEMENTS), 1.0)
    sources = [
        one if one.is_observed or one.weight is not None else replace(one, weight=np.full(len(one), weight))
        for one in (*evidence.sources, evidence.silent_rows())
    ]
    total = sum(one.weights.sum() for one in sources if not one.is_observed)
    return evidence.with_sources(
        replace(one, weight=np.array([BALANCE_WEIGHT * total])) if one.is_balance and one.weight is None else one
        for one in sources
    )
