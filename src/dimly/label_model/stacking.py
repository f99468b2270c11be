"""Stacking: how much each model counts in a prediction from the features alone, and the calibration of their sum."""

from collections.abc import Sequence

import numpy as np

from dimly.arrays import TINY, Array, softmax
from dimly.label_model.calibration import Calibration, calibration_rows, logistic_fit
from dimly.label_model.weights import FittedWeights, VoterWeights, fit_weights
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import Fallible
from dimly.supervision.source import Channels


def stack(models: Sequence[Array], evidence: Evidence, channels: Channels) -> tuple[Array, Calibration]:
    """Return each model's share of a blend and the blend's calibration, from held-out scores and the exact labels.

    Checks go mostly to rows on which the votes and the model differ, so they are unlike the rows that a prediction is
    for. The checks that have a vote are therefore replaced by all rows that have one, each labelled by its posterior.
    The first model is presumed to be the right one.
    """
    known, identity, sources = evidence.exact_labels(), np.eye(len(models)), evidence.of(Fallible)
    has_vote, n_classes = evidence.covered(sources), len(evidence.classes)
    bayes_rule = FittedWeights(identity[0], np.zeros(n_classes), VoterWeights())
    fitted = fit_weights(evidence, channels, models, known) or bayes_rule
    rows = calibration_rows((known >= 0) & ~has_vote)
    targets = np.eye(n_classes)[known[rows]]
    if np.any(known[has_vote] >= 0):
        scores = np.tensordot(fitted.of_models, models, axes=1) + fitted.bias[:, None]
        posterior = softmax(fitted.of_voters.added_to(scores, sources, channels)).T
        voted = calibration_rows(has_vote)
        of_votes = _weighted_targets(posterior, softmax(models[0]).T, np.where(has_vote, known, -1), voted)
        rows, targets = np.append(rows, voted), np.vstack([targets, of_votes])
    design = np.column_stack([scores[:, rows].T.ravel() for scores in models])
    weights, bias = logistic_fit(design, targets, fitted.of_models, identity, evidence)
    return weights / weights.sum() if weights.any() else identity[-1], Calibration(float(weights.sum()), bias)


def _weighted_targets(posterior: Array, predicted: Array, known: Array, rows: Array) -> Array:
    """Return these rows' exact labels or else their posteriors, times the number of exact labels that each is worth.

    As in prediction-powered inference, they are together worth the checks' number, times the factor by which the votes
    shrink the squared error on the checks. One more typical check, on which the votes are no help, keeps that finite.
    """
    checked = np.flatnonzero(known >= 0)
    truth = np.eye(posterior.shape[1])[known[checked]]
    typical = _squared_errors(posterior[rows], predicted[rows]).mean() + TINY
    without_votes, with_votes = (_squared_errors(truth, p[checked]).sum() + typical for p in (predicted, posterior))
    targets = posterior.copy()
    targets[checked] = truth
    return np.asarray(min(len(checked) * max(without_votes / with_votes, 1) / len(rows), 1) * targets[rows])


def _squared_errors(truth: Array, probabilities: Array) -> Array:
    return np.asarray(np.sum((truth - probabilities) ** 2, axis=1))
