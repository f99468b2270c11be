"""The part of a regression that the checks determine. With many fixed effects, some levels hold too few of them."""

from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.special import expit

from dimly.arrays import Array
from dimly.estimation.regression import Model

# Below this, a share of a term's length is rounding error.
_ROUNDING = 1e-7
# A separated row gains about one in log-odds at each of Newton's steps, and no other row ends so far out.
_NEWTON_STEPS, _SEPARATED = 30, 20.0


class Estimable(NamedTuple):
    """The `model` has only the terms numbered `columns`, and is blank on the rows that the checks leave open.

    By term of the whole model: whether it `is_determined`, and whether it `is_separated`, and so is not.
    """

    model: Model
    columns: Array
    is_determined: Array
    is_separated: Array
    n_rows_left_out: int


def estimable_part(model: Model, truth: Array, checked: Array) -> Estimable:
    """Leave out the rows of levels that have no check, or in a logistic model only checks with one outcome."""
    lengths = np.sqrt(np.mean(model.terms**2, axis=(0, 1))).clip(1e-300)
    seen = model.terms[truth, checked] / lengths
    is_unseen = _open_directions(seen).any(axis=1)
    if model.is_logistic:
        seen = seen[~_is_separated(seen, model.outcome[truth, checked])]
    directions = _open_directions(seen)
    is_open = np.asarray(directions.any(axis=1))
    is_left_out = np.any(np.abs(model.terms @ (directions / lengths[:, None])) > np.sqrt(_ROUNDING), axis=2)
    rank = len(lengths) - directions.shape[1]
    columns = np.sort(linalg.qr(seen, mode="r", pivoting=True)[1][:rank]) if rank else np.zeros(0, dtype=int)
    if is_open.any():
        model = Model(model.terms[..., columns] * ~is_left_out[..., None], model.outcome, model.is_logistic)
    return Estimable(model, columns, ~is_open, is_open & ~is_unseen, int(is_left_out.all(axis=0).sum()))


def _open_directions(terms: Array) -> Array:
    """Return, as columns, the changes of the coefficients that would change none of these rows."""
    directions = linalg.null_space(terms.T @ terms, rcond=_ROUNDING**2)
    return np.asarray(np.where(np.abs(directions) > np.sqrt(_ROUNDING), directions, 0))


def _is_separated(terms: Array, outcome: Array) -> Array:
    """Return which rows a logistic fit can predict with certainty."""
    log_odds = np.zeros(len(outcome))
    for _ in range(_NEWTON_STEPS):
        chance = expit(log_odds)
        roots = np.sqrt(chance * expit(-log_odds)).clip(1e-150)
        step = terms @ np.linalg.lstsq(terms * roots[:, None], (outcome - chance) / roots, rcond=None)[0]
        log_odds += step
        if np.abs(step).max() < _ROUNDING:
            return np.zeros(len(outcome), dtype=bool)
    return np.abs(log_odds) > _SEPARATED
