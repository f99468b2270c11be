"""Certifying that fixed labels reach an accuracy, by uniform draws that may be looked at after each."""

from typing import NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.estimation.agreement import most_differing, share_to_draw
from dimly.estimation.sequential import RISK

# The first attempt takes this share of the risk, and each later one that share of the rest. So they add up to it.
_FIRST_ATTEMPT = 0.7
# In a plan, the errors that were expected count as so many draws.
_PLANNING_PRIOR = 40


class Certification(NamedTuple):
    """At least `lower` of all rows are right. About `more` further draws should take that to the target."""

    lower: float
    n_drawn: int
    more: int
    is_promising: bool


def certification(
    wrong: Array, is_drawn: Array, answered: Array, n_rows: int, target: float, errors: float, attempt: int = 0
) -> Certification:
    """Bound the accuracy of all rows from below. Over all attempts, that is ever wrong with a chance of at most 5%.

    The arrays are for the asked rows, in their order. An answered row is put right, and any other counts as wrong.

    Parameters
    ----------
    is_drawn : Whether a row was drawn uniformly from those left, after the labels were fixed.
    errors : The share of the unasked rows that was expected to be wrong. It only serves the plan.

    Examples
    --------
    >>> every = np.ones(100, dtype=bool)
    >>> certification(np.arange(100) % 50 == 49, every, every, 5000, target=0.9, errors=0.02).lower
    0.9328
    """
    risk, wrong = RISK * _FIRST_ATTEMPT * (1 - _FIRST_ATTEMPT) ** attempt, wrong | ~answered
    n_skipped, n_drawn, n_left = int(np.sum(~answered)), int(is_drawn.sum()), n_rows - len(wrong)
    most = most_differing(wrong, np.ones(len(wrong)), is_drawn, n_rows, risk)
    allowed = int((1 - target) * n_rows + 1e-9) - n_skipped
    rate = (wrong[is_drawn].sum() + _PLANNING_PRIOR * errors) / (n_drawn + _PLANNING_PRIOR)
    needed = share_to_draw(np.array([rate * (n_left + n_drawn)]), allowed)[0] * (n_left + n_drawn) - n_drawn
    more = 0 if most <= allowed else int(min(max(np.ceil(needed / 10), 1) * 10, n_left))
    return Certification(1 - (most + n_skipped) / n_rows, n_drawn, more, bool(rate * n_left <= allowed))
