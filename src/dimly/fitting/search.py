"""The search: everything that held-out evidence settles before the final fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dimly.arrays import Array
from dimly.fitting.blending import blend, stacked_without_peeking, without_slivers
from dimly.fitting.candidates import (
    candidate_recipes,
    default_recipe,
    has_enough_statements,
    has_open_choices,
    search_sample,
    wants_unlabelled,
)
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.heldout import CLEAR_ERRORS, FoldScores, Trial, best_of, excess
from dimly.fitting.recipes import Learners, Recipe
from dimly.fitting.reliability import posterior_channels, with_channels_learnt, with_facts_settled
from dimly.fitting.stand_ins import stand_ins
from dimly.label_model.calibration import Calibration, can_calibrate
from dimly.label_model.stacking import stack
from dimly.models.base import Fitter, Predictor
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels, Facts


@dataclass(frozen=True)
class SearchResult:
    """`channels` are those to fit with. `posterior_channels` are for the posterior, or None to learn them in the fit.

    `baseline` is the exact labels' own model. `starts` are a fold's fitters, or in a warm refit the last models.
    """

    recipes: list[Recipe]
    channels: Channels
    facts: dict[str, Facts] = field(default_factory=dict)
    posterior_channels: Channels | None = None
    folds: FoldScores | None = None
    calibration: Calibration = field(default_factory=Calibration)
    baseline: list[Recipe] = field(default_factory=list)
    starts: Sequence[Predictor | Fitter | None] = ()


def search(learners: Learners, evidence: Evidence, channels: Channels) -> SearchResult:
    if not (has_enough_statements(evidence) and has_open_choices(learners, evidence)):
        return SearchResult([default_recipe(learners, evidence)], channels)
    settings, (sampled, rows) = learners.settings, _sample_to_search(learners, evidence)
    validation = CrossValidation(sampled, evidence if rows is None else evidence.take(rows), channels)
    # The sources come first, since every model is judged by their likelihood.
    validation, facts = with_facts_settled(validation)
    validation = with_channels_learnt(validation)
    finalists = _with_unlabelled_rows_tried(validation)
    if settings.may_rescale:
        recipes, record = blend(validation.held_out, finalists)
    else:
        record = best_of(finalists)
        recipes = [record.recipe]
    searched, scores, is_sampled = validation, record.scores, rows is not None
    has_lone_voter = settings.may_calibrate and bool(channels) and evidence.has_lone_votes
    if is_sampled and (has_lone_voter or _calibrates_on_checks(validation)):
        # A model of all rows is far better than the sample's. Weighed as that one was, it would lose to poor votes.
        logger.info("Fitting on folds of all rows")
        # A graph of them for the few exact labels would be most of the fit, and of each prediction.
        validation = CrossValidation(learners.under(may_use_graph=False), evidence.having(facts), validation.channels)
        scores, rows = validation.blended_scores(recipes), None
    channels_after, sharpening = posterior_channels(validation, scores)
    recipes, calibration = _as_shares(recipes)
    scores = list(map(sharpening, scores))
    folds = FoldScores.of(validation.held_out, scores, rows)
    found = SearchResult(recipes, validation.channels, facts, channels_after, folds, calibration.then(sharpening))
    if _calibrates_on_checks(validation):
        found = _beside_the_exact_labels(validation, found, scores)
    # A sample has its own feature maps, so there only the fold's model carries over.
    starts = [searched.start_for(recipe) for recipe in found.recipes]
    return replace(found, starts=[start.predictor() if is_sampled and start else start for start in starts])


def _calibrates_on_checks(validation: CrossValidation) -> bool:
    evidence = validation.evidence
    return bool(validation.settings.may_calibrate and evidence.weak and can_calibrate(evidence.exact_labels()))


def _sample_to_search(learners: Learners, evidence: Evidence) -> tuple[Learners, Array | None]:
    """Return the learners on a large table's sample, and its rows; or all rows' learners, and None.

    With only one model in the running, all that is open is its penalty. That hardly depends on the number of rows, so
    half the sample will do.
    """
    settings = learners.settings
    if (rows := search_sample(evidence, settings)) is None:
        return learners, None
    if len(rows) >= settings.effort.two_fold_rows and len(candidate_recipes(learners, evidence)) == 1:
        rows = search_sample(evidence, settings, len(rows) // 2)
        learners = learners.under(effort=settings.effort._replace(two_fold_rows=settings.effort.two_fold_rows // 2))
    return learners.on_rows(rows), rows


def _as_shares(recipes: list[Recipe]) -> tuple[list[Recipe], Calibration]:
    total = sum(one.weight for one in recipes)
    return [replace(one, weight=one.weight / total) for one in recipes], Calibration(total)


def _beside_the_exact_labels(validation: CrossValidation, found: SearchResult, scores: list[Array]) -> SearchResult:
    """Add the exact labels' own model to the blend, and let them choose how much of each to keep, and a bias."""
    evidence, held_out = validation.evidence, validation.held_out
    logger.info("Trying the exact labels alone")
    # Without a balance, annealing seldom wins, and would be most of the work.
    learners = validation.learners if evidence.has_balance else validation.learners.under(unlabelled="ignore")
    own = search(learners, evidence.only_exact(), {})
    alone = [replace(one, exact_only=True, weight=one.weight * own.calibration.scale) for one in own.recipes]
    rival = [replace(one, stand_ins=len(stand_ins(evidence)) > 0) for one in alone]
    rivals = [scores, validation.blended_scores(rival)]
    shares, calibration = stack([held_out.pooled(one) for one in rivals], evidence, validation.channels)
    shares = without_slivers(shares)
    blend = [replace(one, weight=float(one.weight * found.calibration.scale * shares[0])) for one in found.recipes]
    blend += [replace(one, weight=float(one.weight * shares[1])) for one in rival]
    recipes, total = _as_shares([one for one in blend if one.weight])
    stacked = [calibration(np.tensordot(shares, parts, axes=1)) for parts in zip(*rivals, strict=True)]
    folds = replace(FoldScores.of(held_out, stacked, None), scores=stacked_without_peeking(held_out, rivals))
    return replace(found, recipes=recipes, folds=folds, calibration=total.then(calibration), baseline=alone)


def _with_unlabelled_rows_tried(validation: CrossValidation) -> list[Trial]:
    """The leaders and the graph are annealed: where held-out evidence favours it, or with a balance does not object."""
    finalists, forced = validation.finalists(), validation.settings.unlabelled != "auto"
    if not wants_unlabelled(validation.learners, validation.evidence):
        return finalists
    leaders = [trial.recipe for trial in sorted(finalists, key=lambda trial: trial.total)[:2]]
    margin = CLEAR_ERRORS * (1 if validation.evidence.has_balance else -1)

    def tried(plain: Trial) -> Trial:
        recipe = replace(plain.recipe, annealed=True)
        if not (recipe.traits.refits and (plain.recipe in leaders or recipe.traits.uses_graph)):
            return plain
        logger.info(f"Trying the unlabelled rows with the {recipe.model} model")
        annealed = validation.trial(recipe, validation.scores(recipe))
        gap, error = excess(annealed.losses, plain.losses)
        return annealed if forced or gap < margin * error else plain

    return [tried(trial) for trial in finalists if trial.recipe in leaders or not forced]
