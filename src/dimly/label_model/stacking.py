"""Stacking: how much each model counts in a prediction from the features alone, and the calibration of their sum."""

from collections.abc import Sequence

import numpy as np

from dimly.arrays import TINY, Array, softmax
from dimly.label_model.calibration import Calibration, calibration_rows, logistic_fit
from dimly.label_model.weights import fit_weights
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import Fallible
from dimly.supervision.source import Channels


def stack(models: Sequence[Array], evidence: Evidence, channels: Channels) -> tuple[Array, Calibration]:
    """Return each model's share of a blend and the blend's calibration, from held-out scores and the exact labels.

    Checks go mostly to rows on which the votes and the model differ, so they are unlike the rows that a prediction is
    for. The checks that have a vote are therefore replaced by all rows that have one, each labelled by its posterior.
    As in prediction-powered inference, those rows are together worth the checks' number, times the factor by which the
    votes shrink the squared error on the checks. One more typical check, on which they are no help, keeps that finite.

    The first model is presumed to be the right one.
    """
    known, identity, sources = evidence.exact_labels(), np.eye(len(models)), evidence.of(Fallible)
    one_hot, mean = np.eye(len(evidence.classes)), identity[0]
    rows = calibration_rows(known >= 0)
    targets = one_hot[known[rows]]
    if (fitted := fit_weights(evidence, channels, models, known)) is not None:
        mean, has_vote = fitted.of_models, evidence.covered(sources)
        scores = np.tensordot(mean, models, axes=1) + fitted.bias[:, None]
        posterior, predicted = softmax(fitted.of_voters.added_to(scores, sources, channels)).T, softmax(models[0]).T
        checked, voted, stays = rows[has_vote[rows]], calibration_rows(has_vote), ~has_vote[rows]
        typical_error = _squared_errors(posterior[voted], predicted[voted]).mean() + TINY
        errors = (_squared_errors(one_hot[known[checked]], guess[checked]).sum() for guess in (predicted, posterior))
        without_votes, with_votes = (error + typical_error for error in errors)
        worth = min(len(checked) * max(without_votes / with_votes, 1) / len(voted), 1)
        posterior[checked] = one_hot[known[checked]]
        rows, targets = np.append(rows[stays], voted), np.vstack([targets[stays], worth * posterior[voted]])
    design = np.column_stack([scores[:, rows].T.ravel() for scores in models])
    weights, bias = logistic_fit(design, targets, mean, identity, evidence)
    return weights / weights.sum() if weights.any() else identity[-1], Calibration(float(weights.sum()), bias)


def _squared_errors(truth: Array, probabilities: Array) -> Array:
    return np.asarray(np.sum((truth - probabilities) ** 2, axis=1))
