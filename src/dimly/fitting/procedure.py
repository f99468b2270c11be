"""Run a whole fit, in memory or on partitions."""

from dataclasses import replace
from itertools import zip_longest

import numpy as np

from dimly.errors import format_list
from dimly.findings import NOT_CONVERGED, Finding
from dimly.fitting.problem import Outcome, Problem
from dimly.fitting.recipes import Recipe
from dimly.fitting.search import SearchResult
from dimly.fitting.stand_ins import exact_evidence
from dimly.fitting.state import FitState
from dimly.fitting.training import (
    ENTROPY_TOLERANCE,
    anneal,
    anneal_unlabelled_rows,
    learn_channels,
    retry_along_penalty_path,
    temperatures,
    train,
)
from dimly.fitting.warm import resume_search
from dimly.models.base import Blend, Fitter, Predictor, StoppingRule
from dimly.objective.compiled import Objective
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.voted import Voted

# The optimiser's relative tolerance when the user gives `alpha`. It is tight enough that the start does not matter.
_EXACT_TOLERANCE = 1e-10


def fit(problem: Problem, last: FitState | None = None) -> FitState:
    """Fit the problem, and return everything that was learnt as a `FitState`.

    1. Choose the recipes by cross-validation. In a warm refit, take them from the previous state `last`.
    2. Fit each recipe on all rows.
    3. Blend the models, fit the label model, and compute the posterior.
    4. Collect the findings.
    """
    settings = problem.settings
    selection = problem.search() if last is None else resume_search(problem, last)
    objective = problem.objective(selection)
    fitters: list[Fitter] = []
    for recipe, start in zip_longest(selection.recipes, selection.starts):
        recipe_objective = objective
        if recipe.exact_only:
            recipe_objective = Objective(exact_evidence(problem.evidence, recipe.stand_ins), settings.criterion)
        # Only the leading model refines the channels, and only if the search has not. The other models reuse them.
        fitters.append(
            _final_fit(
                problem,
                recipe,
                recipe_objective,
                start,
                refines_channels=not fitters and selection.posterior_channels is None,
            )
        )
        objective = objective.with_channels(fitters[0].objective.channels or objective.channels)
    channels = selection.posterior_channels or objective.channels
    members = list(map(problem.predictor, selection.recipes, fitters))
    alpha = problem.learner(selection.recipes[0]).alpha_at(selection.recipes[0].penalty)
    objective_value = fitters[0].value
    n_iter = fitters[0].n_iter
    converged = all(fitter.converged for fitter in fitters)
    outcome = problem.compute_outcome(selection, fitters, channels)
    findings = (
        problem.encoder.findings()
        + problem.findings()
        + _missing_class_findings(problem.evidence, outcome, problem.has_features)
        + _exact_only_findings(selection)
    )
    if not converged:
        text = f"The fit has not converged in max_iter={settings.max_iter} iterations. Raise max_iter, or alpha."
        findings.append(Finding(NOT_CONVERGED, text, warns=True))
    return FitState(
        encoder=problem.encoder,
        predictor=Blend([recipe.weight for recipe in selection.recipes], members),
        calibration=outcome.calibration,
        recipes=selection.recipes,
        principle=settings.criterion.principle,
        alpha=alpha,
        classes=problem.classes,
        probabilities=outcome.probabilities,
        posterior=outcome.posterior,
        converged=all(finding.code != NOT_CONVERGED for finding in findings),
        n_iter=max(n_iter, 1),
        objective=objective_value,
        findings=findings,
        label_model=outcome.label_model,
        baseline=selection.baseline,
        seed=settings.seed,
        takes_rows_as_given=settings.pipeline_input is not None,
        order=problem.evidence.order,
        other=None if (k := problem.evidence.other) is None else problem.classes[k],
        gate=outcome.gate,
        folds=outcome.folds,
        digest=problem.digest(),
    )


def _final_fit(
    problem: Problem, recipe: Recipe, objective: Objective, start: Predictor | Fitter | None, refines_channels: bool
) -> Fitter:
    """Fit one recipe on all rows, and return its fitter.

    `start` is a fold's fitter, an earlier predictor, or None to start from scratch. With `refines_channels`, EM then
    updates the channels. An annealed recipe ends with a stage on the unlabelled rows.
    """
    logger.info(f"Fitting the {recipe.model} model")
    learner, settings = problem.learner(recipe), problem.settings
    # A user's penalty is solved precisely. A cross-validated one is approximate, so a looser tolerance will do.
    effort = StoppingRule(
        settings.max_iter, settings.effort.fine_tolerance if settings.alpha is None else _EXACT_TOLERANCE
    )
    fitter, last_stage = None, objective.at_temperature(temperatures(objective)[-1])
    if isinstance(start, Fitter):
        fitter = anneal(
            learner.start(objective, warm=start),
            recipe.penalty,
            temperatures(objective)[:-1],
            settings.rough_effort(recipe),
        )
        fitter.objective = last_stage
    elif start is not None:
        fitter = learner.resume(last_stage, getattr(start, "inner", start), problem.learners.rows_for(recipe))
        # A warm refit must be quick, so it always uses the looser tolerance.
        effort = replace(effort, tolerance=settings.effort.fine_tolerance)
    # With very many rows local minima are rare, and not worth the time.
    has_local_minima = problem.has_features and not objective.is_convex and objective.n_rows <= settings.effort.rows
    if fitter is not None:
        fitter.fit(recipe.penalty, effort)
    else:
        fitter = train(learner, objective, recipe.penalty, effort)
        if not recipe.traits.refits:
            return fitter
        fitter = retry_along_penalty_path(learner, fitter, recipe.penalty, effort) if has_local_minima else fitter
    if refines_channels and (
        problem.has_features or len(problem.evidence.sources) > 1 or objective.row_sources.has_second_opinions()
    ):
        learn_channels(fitter, recipe.penalty, effort)
    if recipe.annealed:
        logger.info("Fitting with the unlabelled rows")
        effort = replace(effort, tolerance=max(effort.tolerance, ENTROPY_TOLERANCE))
        fitter = anneal_unlabelled_rows(learner, recipe, settings, fitter, effort)
    return fitter


def _missing_class_findings(evidence: Evidence, outcome: Outcome, has_features: bool) -> list[Finding]:
    """Return a warning if a class that exact labels or majority votes name is never a row's label or prediction."""
    tallies = [source.tally() for source in evidence.of(Voted)]
    if not (tallies and len(outcome.posterior)):
        return []
    n_named = np.bincount(evidence.exact_labels() + 1, minlength=len(evidence.classes) + 1)[1:]
    n_named = n_named + sum((tally > 0.5 * tally.sum(axis=1, keepdims=True)).sum(axis=0) for tally in tallies)
    findings: list[Finding] = []
    for verb, table, min_named in (
        ("labelled", outcome.posterior, 1),
        ("predicted", outcome.probabilities, 0.02 * n_named.sum()),
    ):
        missing = np.setdiff1d(np.flatnonzero(n_named >= min_named), table.argmax(axis=1))
        if len(missing) and not findings and (has_features or verb == "labelled"):
            text = (
                f"No row is {verb} as {format_list(evidence.classes[k] for k in missing)}, although the evidence names "
                "it. Add exact labels of that class, or give the class balance."
            )
            findings.append(Finding("vanished", text, warns=True))
    return findings


def _exact_only_findings(selection: SearchResult) -> list[Finding]:
    """Return a finding if the leading model was fitted to the exact labels alone, without the weak sources."""
    text = "The weak sources do not help to predict the exact labels, so the model uses the exact labels alone."
    return [Finding("exact_only", text)] if selection.recipes[0].exact_only else []
