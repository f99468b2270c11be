"""An anytime-valid lower bound on the accuracy of fixed labels, from rows that are drawn uniformly and checked."""

from typing import NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.estimation.agreement import most_differing, share_to_draw
from dimly.estimation.sequential import RISK

# Each attempt spends this share of the risk that is left, so that all attempts together stay within `RISK`.
_RISK_SHARE = 0.7
# When planning, the expected error rate is a prior that is worth this many draws.
_PLANNING_PRIOR = 40


class Certification(NamedTuple):
    """A lower confidence bound on the accuracy of all rows, and a plan for raising it to the target.

    `lower` is the bound after `n_drawn` random draws, and about `n_more_draws` further draws should take it to the
    target. `is_promising` says whether the error rate seen so far is low enough for the target.
    """

    lower: float
    n_drawn: int
    n_more_draws: int
    is_promising: bool


def certify_accuracy(
    wrong: Array, is_drawn: Array, answered: Array, n_rows: int, target: float, errors: float, attempt: int = 0
) -> Certification:
    """Return a lower confidence bound on the accuracy of all rows, and the draws still needed to reach `target`.

    Over all looks and all attempts, the probability that the bound is ever too high is at most 5%.

    The arrays have one entry per asked row, in the order asked. An answered row gets its label corrected, and a skipped
    row counts as wrong.

    Parameters
    ----------
    is_drawn : Whether a row was drawn uniformly from those left, after the labels were fixed.
    errors : The share of the unasked rows that was expected to be wrong. It is used only for planning.
    attempt : The number of earlier attempts. Each later one gets a smaller share of the risk.

    Examples
    --------
    >>> all_true = np.ones(100, dtype=bool)
    >>> certify_accuracy(np.arange(100) % 50 == 49, all_true, all_true, 5000, target=0.9, errors=0.02).lower
    0.9328
    """
    risk, wrong = RISK * _RISK_SHARE * (1 - _RISK_SHARE) ** attempt, wrong | ~answered
    n_skipped, n_drawn, n_left = int(np.sum(~answered)), int(is_drawn.sum()), n_rows - len(wrong)
    max_wrong = most_differing(wrong, np.ones(len(wrong)), is_drawn, n_rows, risk)
    n_wrong_allowed = int((1 - target) * n_rows + 1e-9) - n_skipped
    error_rate = (wrong[is_drawn].sum() + _PLANNING_PRIOR * errors) / (n_drawn + _PLANNING_PRIOR)
    n_needed = (
        share_to_draw(np.array([error_rate * (n_left + n_drawn)]), n_wrong_allowed)[0] * (n_left + n_drawn) - n_drawn
    )
    more = 0 if max_wrong <= n_wrong_allowed else int(min(max(np.ceil(n_needed / 10), 1) * 10, n_left))
    return Certification(
        1 - (max_wrong + n_skipped) / n_rows, n_drawn, more, bool(error_rate * n_left <= n_wrong_allowed)
    )
