"""Skip the search in a warm refit: keep the previous fit's models, and re-estimate channels and calibration."""

from dataclasses import replace

import numpy as np

from dimly.arrays import safe_log
from dimly.fitting.heldout import FoldScores
from dimly.fitting.lone_voter import EM_STEPS_PER_SCALE
from dimly.fitting.problem import Problem
from dimly.fitting.search import SearchResult
from dimly.fitting.state import FitState
from dimly.fitting.training import EM_TOLERANCE
from dimly.label_model.calibration import Calibration, can_calibrate
from dimly.label_model.recall import apply_learnt, learnt_by_source
from dimly.label_model.stacking import stack
from dimly.models.base import Blend
from dimly.objective.compiled import Objective


def resume_search(problem: Problem, last: FitState) -> SearchResult:
    """Return a `SearchResult` that reuses the previous fit's recipes and warm-starts from its predictors.

    If the rows are unchanged and calibration is allowed, the previous out-of-fold scores also update the channels and
    the calibration for the new evidence.
    """
    # The voters' parameters have just been re-estimated. Those that need held-out scores are kept from the last fit.
    fresh = learnt_by_source(problem.evidence, problem.likelihood.channels)
    facts = {
        name: last.sources[name].numbers | learnt.numbers if learnt.voters else last.sources[name].numbers
        for name, learnt in fresh.items()
        if name in last.sources
    }
    evidence, channels = apply_learnt(
        {name: replace(last.sources[name], numbers=numbers) for name, numbers in facts.items()}, problem.evidence
    )
    if problem.settings.adjacency is not None or last.recipes[0].model == "laplacian":
        # These models can score only their own training rows, so they and their channels start afresh.
        return SearchResult(last.recipes, problem.likelihood.channels, facts, calibration=last.calibration)
    assert isinstance(last.predictor, Blend)
    result = SearchResult(
        last.recipes,
        channels,
        facts,
        calibration=last.calibration,
        baseline=last.baseline,
        starts=last.predictor.members,
    )
    if (folds := last.folds) is None or not problem.has_same_rows or not problem.settings.may_calibrate:
        return result
    # The previous out-of-fold scores never saw a row's own evidence, old or new, so they are still held out.
    scores = safe_log(last.probabilities.T) if last.gate is None else last.scores_of_encoded(problem.learners.X[:])
    out_of_fold = folds.substitute_into(scores, np.ones(evidence.n_rows, dtype=bool))
    objective = Objective(evidence.for_testing(), channels=channels)
    sources = objective.row_sources
    channels = sources.run_em(channels, out_of_fold[:, sources.rows], EM_STEPS_PER_SCALE, EM_TOLERANCE)
    exact_labels, rows = evidence.exact_labels(), np.flatnonzero(evidence.covered())
    recalibration = stack([out_of_fold], evidence, channels)[1] if can_calibrate(exact_labels) else Calibration()
    return replace(
        result,
        channels=channels,
        posterior_channels=channels or None,
        folds=FoldScores(rows, recalibration(out_of_fold[:, rows])),
        calibration=last.calibration.then(recalibration),
    )
