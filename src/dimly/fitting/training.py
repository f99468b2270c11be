"""Fit one model to one objective, with annealing, EM on the channels, and a stage for the unlabelled rows."""

from dataclasses import replace

import numpy as np

from dimly.fitting.recipes import ROUGH_ITERATIONS, Recipe, Settings
from dimly.models.base import Fitter, Learner, StoppingRule
from dimly.objective.compiled import Objective
from dimly.objective.row_sources import largest_change
from dimly.supervision.evidence import Evidence

# The annealing schedules for the likelihood and for minimum entropy. Started cold, both lock in their first guess.
HOT_START = (2.0, 1.5, 1.2, 1.0)
COOLING = (1.0, 0.9, 0.8, 0.6, 0.3, 0.0)
# The relative tolerance of a fit that only serves as a start.
ROUGH_TOLERANCE = 3e-5
# The tolerance for entropy minimisation. Entropy is almost flat near zero weights, where a rough fit would stop.
ENTROPY_TOLERANCE = ROUGH_TOLERANCE / 100
# The balance's weight, relative to all unlabelled rows together. Without it, one class takes them all.
BALANCE_WEIGHT = 5.0
# The number of statements at which an unlabelled row's weight reaches 1. Few statements are easily outweighed.
_FULL_ENTROPY_STATEMENTS = 3600
# The most rounds of EM, and the change in every probability below which it has converged.
EM_ROUNDS, EM_TOLERANCE = 40, 2e-3
# The channel updates and the optimiser's iterations in one round. Fitting either in full would be wasted.
EM_STEPS, _EM_ITERATIONS = 3, 10


def temperatures(objective: Objective) -> tuple[float, ...]:
    """Return the annealing schedule for the objective. It is just T = 1 where annealing would change nothing."""
    if objective.criterion.is_min_entropy:
        return COOLING
    return HOT_START if objective.has_ambiguous_rows else (1.0,)


def _rough_effort(effort: StoppingRule, share: float = 1.0) -> StoppingRule:
    """Return a looser stopping rule, for a fit that only serves as a start.

    `share` is how much of the whole fit will be done after this stage.
    """
    return StoppingRule(min(effort.max_iter, ROUGH_ITERATIONS), max(effort.tolerance, ROUGH_TOLERANCE), share)


def anneal(fitter: Fitter, penalty: float, schedule: tuple[float, ...], effort: StoppingRule) -> Fitter:
    """Fit at each temperature of the schedule in turn, warm-started, and return the same fitter.

    Only the last stage gets the full effort.
    """
    for stage, temperature in enumerate(schedule, start=1):
        fitter.objective = fitter.objective.at_temperature(temperature)
        fitter.fit(penalty, effort if stage == len(schedule) else _rough_effort(effort, stage / len(schedule)))
    return fitter


def train(learner: Learner, objective: Objective, penalty: float, effort: StoppingRule) -> Fitter:
    """Fit the learner's model from scratch at this penalty, through the objective's annealing schedule."""
    schedule = temperatures(objective)
    return anneal(learner.start(objective.at_temperature(schedule[0])), penalty, schedule, effort)


def retry_along_penalty_path(learner: Learner, best: Fitter, penalty: float, effort: StoppingRule) -> Fitter:
    """Refit down the regularisation path from the strongest penalty, and return the better of that fit and `best`.

    The second start can escape a poor local minimum. The better fit is the one with the lower objective.
    """
    stronger = [value for value in learner.penalty_path() if value > 1.5 * penalty] or [penalty]
    refit = train(learner, best.objective, stronger[0], _rough_effort(effort))
    for value in stronger[1:]:
        refit.fit(value, _rough_effort(effort))
    refit.fit(penalty, effort)
    return refit if refit.value < best.value - 1e-6 * abs(best.value) else best


def learn_channels(fitter: Fitter, penalty: float, effort: StoppingRule) -> Fitter:
    """Alternate EM updates of the channels with refits of the model until either converges, and return the fitter.

    The fitter is updated in place, and the channels are in its `objective`.
    """
    if not fitter.objective.row_sources.has_learnt_channels:
        return fitter
    for round_number in range(min(EM_ROUNDS, effort.max_iter)):
        last_channels, last_value = fitter.objective.channels, fitter.value if round_number else np.inf
        fitter.objective = fitter.objective.with_channels(fitter.channels_after_em(EM_STEPS))
        fitter.fit(penalty, StoppingRule(min(effort.max_iter, _EM_ITERATIONS), ROUGH_TOLERANCE / 10))
        has_converged = largest_change(fitter.objective.channels, last_channels) < EM_TOLERANCE
        if has_converged or abs(last_value - fitter.value) < ROUGH_TOLERANCE * abs(fitter.value):
            break
    fitter.fit(penalty, effort)
    return fitter


def anneal_unlabelled_rows(
    learner: Learner, recipe: Recipe, settings: Settings, fitter: Fitter, effort: StoppingRule
) -> Fitter:
    """Continue a fit by annealing down the entropy of the unlabelled rows, and return the new fitter.

    If the recipe is not annealed, return `fitter` unchanged.
    """
    if not recipe.annealed:
        return fitter
    supervised = fitter.objective
    criterion = replace(supervised.criterion, entropy=True, upper_bound=settings.unlabelled == "entropy")
    objective = Objective(_with_entropy_weights(supervised.evidence), criterion, supervised.channels)
    return anneal(learner.start(objective, warm=fitter), recipe.penalty, COOLING[:-1], effort)


def _with_entropy_weights(evidence: Evidence) -> Evidence:
    """Return the evidence with the unlabelled rows as a source, and with default weights for them and the balance.

    The balance is made heavy enough to keep one class from taking all unlabelled rows. Given weights are kept.
    """
    weight = min(np.sqrt(max(sum(map(len, evidence.observed)), 1) / _FULL_ENTROPY_STATEMENTS), 1.0)
    sources = [
        source
        if source.is_observed or source.weight is not None
        else replace(source, weight=np.full(len(source), weight))
        for source in (*evidence.sources, evidence.unlabelled_source())
    ]
    unlabelled_weight = sum(source.weights.sum() for source in sources if not source.is_observed)
    return evidence.with_sources(
        replace(source, weight=np.array([BALANCE_WEIGHT * unlabelled_weight]))
        if source.is_balance and source.weight is None
        else source
        for source in sources
    )
