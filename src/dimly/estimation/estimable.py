"""Finds the regression coefficients that the checks identify, since some fixed effects may have too few checks."""

from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.special import expit

from dimly.arrays import Array
from dimly.estimation.regression import RegressionDesign

# Values below this, relative to a term's scale, are rounding error.
_TOLERANCE = 1e-7
# A separated row's log-odds grow by about 1 with each Newton step, and no other row's become this large.
_NEWTON_STEPS, _SEPARATED_LOG_ODDS = 30, 20.0


class Estimable(NamedTuple):
    """A regression reduced to the terms and rows that the checks identify.

    `model` has only the terms indexed by `columns`, and they are zero on the rows whose fitted value the checks do not
    determine. `is_determined` and `is_separated` have one entry per term of the full model. A separated term is
    undetermined because it predicts the checks' outcomes perfectly. `n_rows_left_out` counts the rows that are zero
    under every class.
    """

    model: RegressionDesign
    columns: Array
    is_determined: Array
    is_separated: Array
    n_rows_left_out: int


def estimable_part(model: RegressionDesign, truth: Array, checked: Array) -> Estimable:
    """Reduce a regression to the terms and rows that the checks identify.

    It leaves out the rows of levels that have no check or, in a logistic model, whose checks all have one outcome.
    `truth` has the true class of each row in `checked`.
    """
    scales = np.sqrt(np.mean(model.terms**2, axis=(0, 1))).clip(1e-300)
    checked_terms = model.terms[truth, checked] / scales
    is_unseen = _null_directions(checked_terms).any(axis=1)
    if model.is_logistic:
        checked_terms = checked_terms[~_is_separated(checked_terms, model.outcome[truth, checked])]
    directions = _null_directions(checked_terms)
    is_undetermined = np.asarray(directions.any(axis=1))
    is_left_out = np.any(np.abs(model.terms @ (directions / scales[:, None])) > np.sqrt(_TOLERANCE), axis=2)
    rank = len(scales) - directions.shape[1]
    columns = np.sort(linalg.qr(checked_terms, mode="r", pivoting=True)[1][:rank]) if rank else np.zeros(0, dtype=int)
    if is_undetermined.any():
        model = RegressionDesign(model.terms[..., columns] * ~is_left_out[..., None], model.outcome, model.is_logistic)
    return Estimable(model, columns, ~is_undetermined, is_undetermined & ~is_unseen, int(is_left_out.all(axis=0).sum()))


def _null_directions(terms: Array) -> Array:
    """Return a basis of the design matrix's null space: the changes of coefficients that change no fitted value.

    Each column is one direction. Entries that are only rounding error are set to 0.
    """
    directions = linalg.null_space(terms.T @ terms, rcond=_TOLERANCE**2)
    return np.asarray(np.where(np.abs(directions) > np.sqrt(_TOLERANCE), directions, 0))


def _is_separated(terms: Array, outcome: Array) -> Array:
    """Return a mask of the rows that a logistic regression predicts with certainty (perfect separation)."""
    log_odds = np.zeros(len(outcome))
    for _ in range(_NEWTON_STEPS):
        probability = expit(log_odds)
        sqrt_weights = np.sqrt(probability * expit(-log_odds)).clip(1e-150)
        step = (
            terms
            @ np.linalg.lstsq(terms * sqrt_weights[:, None], (outcome - probability) / sqrt_weights, rcond=None)[0]
        )
        log_odds += step
        if np.abs(step).max() < _TOLERANCE:
            return np.zeros(len(outcome), dtype=bool)
    return np.abs(log_odds) > _SEPARATED_LOG_ODDS
