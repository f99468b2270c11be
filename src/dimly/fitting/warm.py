"""A warm refit: in place of the search, the last fit's models, with the sources and the confidence learnt again."""

from dataclasses import replace

import numpy as np

from dimly.arrays import safe_log
from dimly.fitting.heldout import FoldScores
from dimly.fitting.lone_voter import SHARPENING_STEPS
from dimly.fitting.problem import Problem
from dimly.fitting.search import SearchResult
from dimly.fitting.state import FitState
from dimly.fitting.training import EM_SETTLED
from dimly.label_model.calibration import Calibration, can_calibrate
from dimly.label_model.recall import learnt_from, recall
from dimly.label_model.stacking import stack
from dimly.models.base import Blend
from dimly.objective.compiled import Objective


def resumed(problem: Problem, last: FitState) -> SearchResult:
    """Return what a search would, from the last fit's choices."""
    # The voters have just been appraised afresh. What took held-out scores to measure is kept.
    fresh = learnt_from(problem.evidence, problem.likelihood.channels)
    facts = {
        name: last.sources[name].numbers | one.numbers if one.voters else last.sources[name].numbers
        for name, one in fresh.items()
        if name in last.sources
    }
    evidence, channels = recall(
        {name: replace(last.sources[name], numbers=own) for name, own in facts.items()}, problem.evidence
    )
    if problem.settings.adjacency is not None or last.recipes[0].model == "laplacian":
        # These models have no scores but those of their own rows, so they and their channels start afresh.
        return SearchResult(last.recipes, problem.likelihood.channels, facts, calibration=last.calibration)
    assert isinstance(last.predictor, Blend)
    found = SearchResult(
        last.recipes,
        channels,
        facts,
        calibration=last.calibration,
        baseline=last.baseline,
        starts=last.predictor.members,
    )
    if (folds := last.folds) is None or not problem.has_same_rows or not problem.settings.may_calibrate:
        return found
    # The last folds never saw a row's own evidence, old or new, so they can still judge it.
    scores = safe_log(last.probabilities.T) if last.gate is None else last.scores_of_encoded(problem.learners.X[:])
    unseen = folds.over(scores, np.ones(evidence.n_rows, dtype=bool))
    objective = Objective(evidence.for_testing(), channels=channels)
    sources = objective.row_sources
    channels = sources.improved(channels, unseen[:, sources.rows], SHARPENING_STEPS, EM_SETTLED)
    known, rows = evidence.exact_labels(), np.flatnonzero(evidence.covered())
    again = stack([unseen], evidence, channels)[1] if can_calibrate(known) else Calibration()
    return replace(
        found,
        channels=channels,
        posterior_channels=channels or None,
        folds=FoldScores(rows, again(unseen[:, rows])),
        calibration=last.calibration.then(again),
    )
