"""The bound on the rows that were never asked, against simulated runs that stop as soon as it passes."""

import numpy as np
import pytest

from dimly.estimation.agreement import most_differing


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("sizes", [np.ones(600), np.where(np.arange(600) % 20, 1, 15)])
def test_it_is_seldom_too_low_at_any_look(sizes):
    rng, differs, too_low = np.random.default_rng(0), np.arange(600) % 7 == 0, []
    for _ in range(150):
        # The first are chosen for being wrong, which must not count as evidence.
        chosen = np.flatnonzero(differs)[:20]
        drawn = np.argsort(rng.exponential(size=600) / sizes)
        order = np.append(chosen, drawn[~np.isin(drawn, chosen)])
        looks = [
            most_differing(differs[order[:n]], sizes[order[:n]], np.arange(n) >= 20, sizes.sum())
            < differs[order[n:]] @ sizes[order[n:]]
            for n in range(20, 600, 60)
        ]
        too_low.append(any(looks))
    # The chance is at most 0.05, and this allows for the simulation's own error.
    assert np.mean(too_low) <= 0.08


def test_without_draws_every_other_row_may_differ_and_with_them_few():
    nothing = np.zeros(200, dtype=bool)
    assert most_differing(nothing, np.ones(200), nothing, 1000) == 800
    # The exact limit for one look is 13.
    assert 13 <= most_differing(nothing, np.ones(200), ~nothing, 1000) <= 22
