"""The search: everything that held-out evidence settles before the final fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from dimly.arrays import Array
from dimly.fitting import policy
from dimly.fitting.blending import blend
from dimly.fitting.candidates import (
    default_recipe,
    has_enough_statements,
    has_open_choices,
    search_sample,
    wants_unlabelled,
)
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.heldout import FoldScores, Trial, best_of, excess
from dimly.fitting.judge import can_judge, judging_rows, stacked
from dimly.fitting.policy import Stream
from dimly.fitting.recipes import Learners, Recipe
from dimly.fitting.reliability import posterior_channels, with_channels_learnt, with_facts_settled
from dimly.models.base import Predictor
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels, Facts


@dataclass(frozen=True)
class SearchResult:
    """`channels` are those to fit with. `calibrated` are those for the posterior, or None to learn them in the fit.

    `starts` are the last fit's models, in a warm refit.
    """

    recipes: list[Recipe]
    channels: Channels
    facts: dict[str, Facts] = field(default_factory=dict)
    calibrated: Channels | None = None
    folds: FoldScores | None = None
    bias: Array | None = None
    starts: Sequence[Predictor] = ()


def search(learners: Learners, evidence: Evidence, channels: Channels) -> SearchResult:
    if not (has_enough_statements(evidence) and has_open_choices(learners, evidence)):
        return SearchResult([default_recipe(learners, evidence)], channels)
    settings, rows = learners.settings, search_sample(evidence, learners.settings)
    validation = CrossValidation(learners.on_rows(rows), evidence if rows is None else evidence.take(rows), channels)
    # The sources come first, since every model is judged by their likelihood.
    validation, facts = with_facts_settled(validation)
    validation = with_channels_learnt(validation)
    finalists = _with_unlabelled_rows_tried(validation)
    if settings.may_rescale:
        recipes, record = blend(validation.held_out, finalists, settings.rng(Stream.BLEND))
    else:
        record = best_of(finalists)
        recipes = [record.recipe]
    calibrated, scale = posterior_channels(validation, record.scores)
    recipes = [replace(recipe, weight=recipe.weight * scale) for recipe in recipes]
    recipes, scores, bias = _beside_the_exact_labels(validation, recipes, [scale * part for part in record.scores])
    return SearchResult(
        recipes, validation.channels, facts, calibrated, FoldScores.of(validation.held_out, scores, rows), bias
    )


def _beside_the_exact_labels(
    validation: CrossValidation, recipes: list[Recipe], scores: list[Array]
) -> tuple[list[Recipe], list[Array], Array | None]:
    """The exact labels' own model joins the blend, and they choose how much of each to keep, and a bias."""
    evidence, settings, known = validation.evidence, validation.settings, validation.evidence.exact_labels()
    if not (settings.may_judge and can_judge(known)) or all(source.is_exact for source in evidence.observed):
        return recipes, scores, None
    logger.info("Trying the exact labels alone")
    # Without a balance, annealing seldom wins, and would be most of the work.
    learners = validation.learners if evidence.has_balance else validation.learners.under(unlabelled="ignore")
    alone = [replace(recipe, exact_only=True) for recipe in search(learners, evidence.only_exact(), {}).recipes]
    rivals, rows = [scores, validation.blended_scores(alone)], judging_rows(known)
    weights, bias = stacked([validation.held_out.pooled(one)[:, rows] for one in rivals], known[rows])
    weights *= weights >= min(policy.LEAST_JUDGED_WEIGHT, weights.max())
    kept = [
        replace(one, weight=float(one.weight * weight))
        for weight, own in zip(weights, (recipes, alone), strict=True)
        if weight
        for one in own
    ]
    scores = [weights[0] * one + weights[1] * other + bias[:, None] for one, other in zip(*rivals, strict=True)]
    return kept or [replace(recipes[0], weight=0.0)], scores, bias


def _with_unlabelled_rows_tried(validation: CrossValidation) -> list[Trial]:
    """The leaders and the graph are annealed: where held-out evidence favours it, or with a balance does not object."""
    finalists, forced = validation.finalists(), validation.settings.unlabelled != "auto"
    if not wants_unlabelled(validation.learners, validation.evidence):
        return finalists
    leaders = [trial.recipe for trial in sorted(finalists, key=lambda trial: trial.total)[:2]]
    margin = policy.CLEAR_ERRORS * (1 if validation.evidence.has_balance else -1)

    def tried(plain: Trial) -> Trial:
        recipe = replace(plain.recipe, annealed=True)
        if not (recipe.traits.refits and (plain.recipe in leaders or recipe.traits.uses_graph)):
            return plain
        logger.info(f"Trying the unlabelled rows with the {recipe.model} model")
        annealed = validation.judged(recipe, validation.scores(recipe))
        gap, error = excess(annealed.losses, plain.losses)
        return annealed if forced or gap < margin * error else plain

    return [tried(trial) for trial in finalists if trial.recipe in leaders or not forced]
