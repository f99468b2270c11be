"""Stack models: fit each model's share of a prediction from the features alone, and calibrate the blend."""

from collections.abc import Sequence

import numpy as np

from dimly.arrays import TINY, Array, softmax
from dimly.label_model.calibration import Calibration, calibration_rows, logistic_fit
from dimly.label_model.weights import FittedWeights, VoterWeights, fit_weights
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import Fallible
from dimly.supervision.source import Channels


def stack(models: Sequence[Array], evidence: Evidence, channels: Channels) -> tuple[Array, Calibration]:
    """Fit each model's share of a blend and the blend's calibration to the exact labels, and return both.

    `models` has each model's out-of-fold scores, of shape (n_classes, n_rows). The prior favours the first model.

    Checks go mostly to rows on which the votes and the model disagree, so they are not representative. The checks that
    have a vote are therefore replaced by all rows that have one, each labelled by its posterior.
    """
    exact_labels, identity, sources = evidence.exact_labels(), np.eye(len(models)), evidence.of(Fallible)
    has_vote, n_classes = evidence.covered(sources), len(evidence.classes)
    bayes_rule = FittedWeights(identity[0], np.zeros(n_classes), VoterWeights())
    fitted = fit_weights(evidence, channels, models, exact_labels) or bayes_rule
    rows = calibration_rows((exact_labels >= 0) & ~has_vote)
    targets = np.eye(n_classes)[exact_labels[rows]]
    if np.any(exact_labels[has_vote] >= 0):
        scores = np.tensordot(fitted.model_weights, models, axes=1) + fitted.bias[:, None]
        posterior = softmax(fitted.voter_weights.add_votes(scores, sources, channels)).T
        voted_rows = calibration_rows(has_vote)
        voted_targets = _weighted_targets(
            posterior, softmax(models[0]).T, np.where(has_vote, exact_labels, -1), voted_rows
        )
        rows, targets = np.append(rows, voted_rows), np.vstack([targets, voted_targets])
    design = np.column_stack([scores[:, rows].T.ravel() for scores in models])
    weights, bias = logistic_fit(design, targets, fitted.model_weights, identity, evidence)
    return weights / weights.sum() if weights.any() else identity[-1], Calibration(float(weights.sum()), bias)


def _weighted_targets(posterior: Array, predicted: Array, known: Array, rows: Array) -> Array:
    """Return soft targets for `rows`: the exact label or else the posterior, scaled by what a row is worth.

    As in prediction-powered inference, the rows together are worth the number of checks, times the factor by which the
    votes reduce the squared error on the checks. Adding one typical row, on which the votes do not help, keeps that
    factor finite. No row is worth more than one exact label.
    """
    checked = np.flatnonzero(known >= 0)
    truth = np.eye(posterior.shape[1])[known[checked]]
    typical_error = _squared_errors(posterior[rows], predicted[rows]).mean() + TINY
    error_without_votes, error_with_votes = (
        _squared_errors(truth, p[checked]).sum() + typical_error for p in (predicted, posterior)
    )
    targets = posterior.copy()
    targets[checked] = truth
    return np.asarray(min(len(checked) * max(error_without_votes / error_with_votes, 1) / len(rows), 1) * targets[rows])


def _squared_errors(truth: Array, probabilities: Array) -> Array:
    """Return each row's squared error, summed over the classes (the Brier score)."""
    return np.asarray(np.sum((truth - probabilities) ** 2, axis=1))
