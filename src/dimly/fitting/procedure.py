"""The whole fit, local or partitioned."""

from dataclasses import replace
from itertools import zip_longest

import numpy as np

from dimly.errors import listed
from dimly.findings import NOT_CONVERGED, Finding
from dimly.fitting.problem import Outcome, Problem
from dimly.fitting.recipes import Recipe
from dimly.fitting.search import SearchResult
from dimly.fitting.stand_ins import exact_evidence
from dimly.fitting.state import FitState
from dimly.fitting.training import (
    ENTROPY_TOLERANCE,
    anneal,
    from_smooth_start,
    learn_channels,
    temperatures,
    train,
    with_unlabelled_rows,
)
from dimly.fitting.warm import resumed
from dimly.models.base import Blend, Effort, Fitter, Predictor
from dimly.objective.compiled import Objective
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.voted import Voted

# This relative gain gives the same result from any start, as a penalty of the user's own promises.
_FINE = 1e-10


def fit(problem: Problem, last: FitState | None = None) -> FitState:
    settings = problem.settings
    found = problem.search() if last is None else resumed(problem, last)
    objective = problem.objective(found)
    fitters: list[Fitter] = []
    for recipe, start in zip_longest(found.recipes, found.starts):
        own = objective
        if recipe.exact_only:
            own = Objective(exact_evidence(problem.evidence, recipe.stand_ins), settings.criterion)
        # The leading model refines the channels, unless held-out evidence has. The others take them from it.
        fitters.append(
            _final_fit(problem, recipe, own, start, refines_channels=not fitters and found.posterior_channels is None)
        )
        objective = objective.with_channels(fitters[0].objective.channels or objective.channels)
    channels = found.posterior_channels or objective.channels
    members = list(map(problem.predictor, found.recipes, fitters))
    alpha = problem.learner(found.recipes[0]).alpha_at(found.recipes[0].penalty)
    value = fitters[0].value
    n_iter = fitters[0].n_iter
    converged = all(fitter.converged for fitter in fitters)
    outcome = problem.outcome(found, fitters, channels)
    findings = (
        problem.encoder.findings()
        + problem.findings()
        + _vanished(problem.evidence, outcome, problem.has_features)
        + _overruled(found)
    )
    if not converged:
        text = f"The fit has not converged in max_iter={settings.max_iter} iterations. Raise max_iter, or alpha."
        findings.append(Finding(NOT_CONVERGED, text, warns=True))
    return FitState(
        encoder=problem.encoder,
        predictor=Blend([recipe.weight for recipe in found.recipes], members),
        calibration=outcome.calibration,
        recipes=found.recipes,
        principle=settings.criterion.principle,
        alpha=alpha,
        classes=problem.classes,
        probabilities=outcome.probabilities,
        posterior=outcome.posterior,
        converged=all(finding.code != NOT_CONVERGED for finding in findings),
        n_iter=max(n_iter, 1),
        objective=value,
        findings=findings,
        label_model=outcome.label_model,
        baseline=found.baseline,
        seed=settings.seed,
        takes_rows_as_given=settings.given is not None,
        order=problem.evidence.order,
        other=None if (k := problem.evidence.other) is None else problem.classes[k],
        gate=outcome.gate,
        folds=outcome.folds,
        digest=problem.digest(),
    )


def _final_fit(
    problem: Problem, recipe: Recipe, objective: Objective, start: Predictor | Fitter | None, refines_channels: bool
) -> Fitter:
    logger.info(f"Fitting the {recipe.model} model")
    learner, settings = problem.learner(recipe), problem.settings
    # A penalty that the user gives asks for its exact minimum. One that was only chosen deserves no such precision.
    effort = Effort(settings.max_iter, settings.effort.fine if settings.alpha is None else _FINE)
    fitter, last_stage = None, objective.at(temperatures(objective)[-1])
    if isinstance(start, Fitter):
        fitter = anneal(
            learner.start(objective, warm=start), recipe.penalty, temperatures(objective)[:-1], settings.rough(recipe)
        )
        fitter.objective = last_stage
    elif start is not None:
        fitter = learner.resume(last_stage, getattr(start, "inner", start), problem.learners.rows_for(recipe))
        # A warm refit is there to be quick.
        effort = replace(effort, tolerance=settings.effort.fine)
    # With very many rows local minima are rare, and not worth the time.
    has_local_minima = problem.has_features and not objective.is_convex and objective.n_rows <= settings.effort.rows
    if fitter is not None:
        fitter.fit(recipe.penalty, effort)
    else:
        fitter = train(learner, objective, recipe.penalty, effort)
        if not recipe.traits.refits:
            return fitter
        fitter = from_smooth_start(learner, fitter, recipe.penalty, effort) if has_local_minima else fitter
    if refines_channels and (
        problem.has_features or len(problem.evidence.sources) > 1 or objective.row_sources.has_second_opinions()
    ):
        learn_channels(fitter, recipe.penalty, effort)
    if recipe.annealed:
        logger.info("Bringing in the unlabelled rows")
        effort = replace(effort, tolerance=max(effort.tolerance, ENTROPY_TOLERANCE))
        fitter = with_unlabelled_rows(learner, recipe, settings, fitter, effort)
    return fitter


def _vanished(evidence: Evidence, outcome: Outcome, has_features: bool) -> list[Finding]:
    """The classes that some row's votes or label name, and that the result never gives."""
    tallies = [source.tally() for source in evidence.of(Voted)]
    if not (tallies and len(outcome.posterior)):
        return []
    named = np.bincount(evidence.exact_labels() + 1, minlength=len(evidence.classes) + 1)[1:]
    named = named + sum((tally > 0.5 * tally.sum(axis=1, keepdims=True)).sum(axis=0) for tally in tallies)
    findings: list[Finding] = []
    for what, table, least in (
        ("labelled", outcome.posterior, 1),
        ("predicted", outcome.probabilities, 0.02 * named.sum()),
    ):
        gone = np.setdiff1d(np.flatnonzero(named >= least), table.argmax(axis=1))
        if len(gone) and not findings and (has_features or what == "labelled"):
            text = (
                f"No row is {what} as {listed(evidence.classes[k] for k in gone)}, although the evidence names it. "
                "Add exact labels of it, or give the balance."
            )
            findings.append(Finding("vanished", text, warns=True))
    return findings


def _overruled(found: SearchResult) -> list[Finding]:
    text = "The weak sources do not help to predict the exact labels, so the model rests on the exact labels alone."
    return [Finding("exact_only", text)] if found.recipes[0].exact_only else []
