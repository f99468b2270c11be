"""Choose the models, their penalties and the sources' parameters by cross-validation, before the final fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dimly.arrays import Array
from dimly.fitting.blending import blend, drop_small_shares, stack_out_of_fold
from dimly.fitting.candidates import (
    candidate_recipes,
    default_recipe,
    has_enough_statements,
    may_use_unlabelled_rows,
    needs_search,
    search_sample,
)
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.heldout import SIGNIFICANT_STANDARD_ERRORS, FoldScores, Trial, best_of, paired_difference
from dimly.fitting.recipes import Learners, Recipe
from dimly.fitting.reliability import estimate_channels, estimate_source_facts, posterior_channels
from dimly.fitting.stand_ins import stand_in_labels
from dimly.label_model.calibration import Calibration, can_calibrate
from dimly.label_model.stacking import stack
from dimly.models.base import Fitter, Predictor
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels, SourceParameters


@dataclass(frozen=True)
class SearchResult:
    """The choices that the search hands to the final fit.

    - `recipes` are the models to fit and blend, and `calibration` applies to the blend.
    - `channels` are those to fit with. `posterior_channels` are for the posterior, or None to learn them in the fit.
    - `facts` has the parameters that were chosen or estimated for each source.
    - `folds` has the out-of-fold scores, if there was any cross-validation.
    - `baseline` has the recipes of the model on the exact labels alone.
    - `starts` has a warm start for each recipe: a fold's fit, or in a warm refit the previous predictor.
    """

    recipes: list[Recipe]
    channels: Channels
    facts: dict[str, SourceParameters] = field(default_factory=dict)
    posterior_channels: Channels | None = None
    folds: FoldScores | None = None
    calibration: Calibration = field(default_factory=Calibration)
    baseline: list[Recipe] = field(default_factory=list)
    starts: Sequence[Predictor | Fitter | None] = ()


def search(learners: Learners, evidence: Evidence, channels: Channels) -> SearchResult:
    """Choose the models, their penalties and the sources' parameters by held-out likelihood.

    With too little evidence or nothing to choose, return the default recipe. Otherwise, on a sample if there are
    many rows:

    1. Estimate the sources' parameters and channels.
    2. Cross-validate the candidate models, with and without the unlabelled rows.
    3. Blend the finalists, or take the best.
    4. Cross-validate that choice on all rows, if a lone voter or exact labels are to be weighed against it.
    5. Stack it with a model of the exact labels alone, if there are enough of them beside weak sources.
    """
    if not (has_enough_statements(evidence) and needs_search(learners, evidence)):
        return SearchResult([default_recipe(learners, evidence)], channels)
    settings, (sample_learners, rows) = learners.settings, _sample_to_search(learners, evidence)
    validation = CrossValidation(sample_learners, evidence if rows is None else evidence.take(rows), channels)
    # The sources come first, since every model is judged by their likelihood.
    validation, facts = estimate_source_facts(validation)
    validation = estimate_channels(validation)
    finalists = _try_unlabelled_rows(validation)
    if settings.may_rescale:
        recipes, best = blend(validation.held_out, finalists)
    else:
        best = best_of(finalists)
        recipes = [best.recipe]
    sample_validation, scores, is_sampled = validation, best.scores, rows is not None
    has_lone_voter = settings.may_calibrate and bool(channels) and evidence.has_mostly_single_votes
    if is_sampled and (has_lone_voter or _calibrates_on_checks(validation)):
        # A model of all rows is far better than the sample's. Given the sample's weight, it would lose to poor votes.
        logger.info("Fitting on folds of all rows")
        # A graph of all rows, just for the few exact labels, would dominate the time to fit and to predict.
        validation = CrossValidation(
            learners.with_settings(may_use_graph=False), evidence.with_parameters(facts), validation.channels
        )
        scores, rows = validation.blended_scores(recipes), None
    final_channels, rescaling = posterior_channels(validation, scores)
    recipes, calibration = _normalise_weights(recipes)
    scores = list(map(rescaling, scores))
    folds = FoldScores.of(validation.held_out, scores, rows)
    result = SearchResult(recipes, validation.channels, facts, final_channels, folds, calibration.then(rescaling))
    if _calibrates_on_checks(validation):
        result = _stack_with_exact_model(validation, result, scores)
    # A sample has its own feature maps, so only its predictor, not its fitter, can warm-start the final fit.
    starts = [sample_validation.warm_start_for(recipe) for recipe in result.recipes]
    return replace(result, starts=[start.predictor() if is_sampled and start else start for start in starts])


def _calibrates_on_checks(validation: CrossValidation) -> bool:
    """Return whether calibration is allowed, and there are weak sources and enough exact labels to calibrate on."""
    evidence = validation.evidence
    return bool(validation.settings.may_calibrate and evidence.weak and can_calibrate(evidence.exact_labels()))


def _sample_to_search(learners: Learners, evidence: Evidence) -> tuple[Learners, Array | None]:
    """Return the learners for a sample of a large table and the sample's rows, or the given learners and None.

    With only one candidate model, only its penalty is chosen. That hardly depends on the number of rows, so a large
    sample is halved.
    """
    settings = learners.settings
    if (rows := search_sample(evidence, settings)) is None:
        return learners, None
    if len(rows) >= settings.effort.two_fold_rows and len(candidate_recipes(learners, evidence)) == 1:
        rows = search_sample(evidence, settings, len(rows) // 2)
        learners = learners.with_settings(
            effort=settings.effort._replace(two_fold_rows=settings.effort.two_fold_rows // 2)
        )
    return learners.on_rows(rows), rows


def _normalise_weights(recipes: list[Recipe]) -> tuple[list[Recipe], Calibration]:
    """Normalise the recipes' weights to sum to 1, and return them with a calibration that restores their total."""
    total = sum(recipe.weight for recipe in recipes)
    return [replace(recipe, weight=recipe.weight / total) for recipe in recipes], Calibration(total)


def _stack_with_exact_model(validation: CrossValidation, result: SearchResult, scores: list[Array]) -> SearchResult:
    """Return the search result with a model of the exact labels alone stacked into its blend.

    `scores` are the current blend's held-out scores by fold. The exact labels choose the two models' shares and a class
    bias.
    """
    evidence, held_out = validation.evidence, validation.held_out
    logger.info("Trying the exact labels alone")
    # Without a balance, annealing seldom wins, and would be most of the work.
    learners = validation.learners if evidence.has_balance else validation.learners.with_settings(unlabelled="ignore")
    exact_search = search(learners, evidence.without_weak_sources(), {})
    baseline = [
        replace(recipe, exact_only=True, weight=recipe.weight * exact_search.calibration.scale)
        for recipe in exact_search.recipes
    ]
    exact_recipes = [replace(recipe, stand_ins=len(stand_in_labels(evidence)) > 0) for recipe in baseline]
    model_scores = [scores, validation.blended_scores(exact_recipes)]
    shares, calibration = stack(
        [held_out.pooled(fold_scores) for fold_scores in model_scores], evidence, validation.channels
    )
    shares = drop_small_shares(shares)
    weighted = [
        replace(recipe, weight=float(recipe.weight * result.calibration.scale * shares[0])) for recipe in result.recipes
    ]
    weighted += [replace(recipe, weight=float(recipe.weight * shares[1])) for recipe in exact_recipes]
    recipes, scaling = _normalise_weights([recipe for recipe in weighted if recipe.weight])
    stacked = [calibration(np.tensordot(shares, parts, axes=1)) for parts in zip(*model_scores, strict=True)]
    folds = replace(FoldScores.of(held_out, stacked, None), scores=stack_out_of_fold(held_out, model_scores))
    return replace(result, recipes=recipes, folds=folds, calibration=scaling.then(calibration), baseline=baseline)


def _try_unlabelled_rows(validation: CrossValidation) -> list[Trial]:
    """Return the finalists, each replaced by its semi-supervised (annealed) version where that is preferred.

    Only the two leaders and graph models are annealed. The annealed version must be significantly better, or with a
    stated balance merely not significantly worse. If the user asks for annealing, only the leaders are kept, and no
    test is made.
    """
    finalists, forced = validation.finalists(), validation.settings.unlabelled != "auto"
    if not may_use_unlabelled_rows(validation.learners, validation.evidence):
        return finalists
    leaders = [trial.recipe for trial in sorted(finalists, key=lambda trial: trial.total)[:2]]
    margin = SIGNIFICANT_STANDARD_ERRORS * (1 if validation.evidence.has_balance else -1)

    def annealed_if_better(plain: Trial) -> Trial:
        """Return the annealed version of the trial if it qualifies, and otherwise the trial itself."""
        recipe = replace(plain.recipe, annealed=True)
        if not (recipe.traits.refits and (plain.recipe in leaders or recipe.traits.uses_graph)):
            return plain
        logger.info(f"Trying the unlabelled rows with the {recipe.model} model")
        annealed = validation.trial(recipe, validation.scores(recipe))
        gap, error = paired_difference(annealed.losses, plain.losses)
        return annealed if forced or gap < margin * error else plain

    return [annealed_if_better(trial) for trial in finalists if trial.recipe in leaders or not forced]
