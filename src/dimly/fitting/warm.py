"""A warm refit: in place of the search, the last fit's models, with the sources and the confidence learnt again."""

from dataclasses import replace
from typing import Any

import numpy as np

from dimly.arrays import safe_log
from dimly.fitting import policy
from dimly.fitting.blending import best_scale
from dimly.fitting.heldout import FoldScores
from dimly.fitting.learnt import recall
from dimly.fitting.problem import Problem
from dimly.fitting.recipes import Settings
from dimly.fitting.search import SearchResult
from dimly.fitting.state import FitState
from dimly.models.base import Blend
from dimly.objective.compiled import Objective
from dimly.supervision.evidence import Evidence


def can_resume(last: FitState, table: Any, evidence: Evidence, settings: Settings) -> bool:
    """Whether the columns, the classes and the parameters are still those of the last fit."""
    same_columns = table.shape[1] == last.encoder.n_columns and set(last.encoder.names or ()) <= set(
        getattr(table, "columns", ())
    )
    same_model = settings.model in ("auto", last.recipes[0].model) and settings.alpha in (None, last.alpha)
    return bool(
        same_columns
        and same_model
        and evidence.classes == last.classes
        and settings.criterion.principle == last.principle
    )


def resumed(problem: Problem, last: FitState) -> SearchResult:
    evidence, channels = recall(last.sources, problem.evidence)
    facts = {name: learnt.numbers for name, learnt in last.sources.items()}
    if problem.settings.adjacency is not None or last.recipes[0].model == "laplacian":
        # These models have no scores but those of their own rows.
        return SearchResult(last.recipes, channels, facts)
    assert isinstance(last.predictor, Blend)
    found = SearchResult(last.recipes, channels, facts, starts=last.predictor.members)
    if (folds := last.folds_for(problem.learners.X)) is None or not problem.settings.may_rescale:
        return found
    # The last folds never saw a row's own evidence, old or new, so they can still judge it.
    unseen = np.where(folds.pooled.any(axis=0), folds.pooled, safe_log(last.probabilities.T))
    objective = Objective(evidence.with_sources(evidence.observed), channels=channels)
    sources = objective.row_sources
    channels = sources.improved(channels, unseen[:, sources.rows], policy.SHARPENING_STEPS, policy.EM_SETTLED)
    objective = objective.with_channels(channels)
    scale = best_scale(lambda scale: objective(scale * unseen)[0])
    recipes = [replace(recipe, weight=recipe.weight * scale) for recipe in last.recipes]
    folds = FoldScores([], scale * unseen * evidence.covered(), [])
    return replace(found, recipes=recipes, channels=channels, calibrated=channels or None, folds=folds)
