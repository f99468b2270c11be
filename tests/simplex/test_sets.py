"""Allowed sets and eq. 24, against general-purpose solvers."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog, minimize

import dimly
from dimly.simplex.losses import Brier, Log

from helpers import all_losses

every_loss = pytest.mark.parametrize("loss", all_losses(4), ids=lambda loss: type(loss).__name__)


def random_box(rng):
    inside = rng.dirichlet(np.ones(4))
    return dimly.Box(inside * rng.random(4) * (rng.random(4) < 0.6), np.minimum(inside + 0.5 * rng.random(4), 1))


def random_set(rng):
    kind = rng.integers(3)
    return random_box(rng) if kind == 0 else dimly.Points(rng.dirichlet(np.ones(4), rng.integers(1, 5)), kind == 1)


def as_polytope(allowed):
    """Corners, and bounds on their mixture weights."""
    if isinstance(allowed, dimly.Box):
        return np.eye(4), list(zip(allowed.lower, allowed.upper, strict=True))
    return allowed.points, [(0, 1)] * len(allowed.points)


@every_loss
@pytest.mark.parametrize("seed", range(3))
def test_information_matches_a_linear_program(loss, seed):
    rng = np.random.default_rng(seed)
    eta, groups, weights = rng.dirichlet(np.ones(4), 30), np.arange(30) % 10, rng.uniform(0.1, 3, 10)
    sets = {group: random_set(rng) for group in range(10)}
    minima = []
    for group, allowed in sets.items():
        corners, bounds = as_polytope(allowed)
        costs = corners @ [loss.divergence(vertex, eta[groups == group].mean(axis=0)) for vertex in np.eye(4)]
        minima.append(linprog(costs, A_eq=np.ones((1, len(costs))), b_eq=[1], bounds=bounds).fun)
    plain = dimly.allowed(groups, sets, classes=range(4))
    weighted = dimly.allowed(groups, sets, classes=range(4), weight=weights, loss=loss)
    assert dimly.information(eta, plain, loss) == pytest.approx(np.mean(minima), abs=1e-8)
    assert dimly.information(eta, weighted) == pytest.approx(np.average(minima, weights=weights), abs=1e-8)


@every_loss
@pytest.mark.parametrize("T", [0.3, 1.0])
def test_annealed_argmin_matches_a_general_solver(loss, T):
    rng = np.random.default_rng(1)
    for allowed in [random_box(rng), random_box(rng), dimly.Points(rng.dirichlet(np.ones(4), 3), hull=True)]:
        m, (corners, bounds) = rng.dirichlet(np.ones(4)), as_polytope(allowed)

        def value(p, m=m):
            return float(loss.cross_entropy(p, m) - T * loss.entropy(p))

        found = minimize(
            lambda mixture, corners=corners: value(np.maximum(mixture @ corners, 0)),
            np.full(len(corners), 1 / len(corners)),
            bounds=bounds,
            constraints={"type": "eq", "fun": lambda mixture: mixture.sum() - 1},
            tol=1e-12,
        )
        p = allowed.argmin(m, loss, T)
        assert p.sum() == pytest.approx(1)
        assert value(p) == pytest.approx(found.fun, abs=1e-6)


def test_a_set_and_its_hull_differ_only_above_zero_temperature():
    m, ends = np.array([0.5, 0.3, 0.2]), np.eye(3)[:2]
    for hull in (False, True):
        np.testing.assert_allclose(dimly.Points(ends, hull).argmin(m, Log(), 0), [1, 0, 0])
    np.testing.assert_allclose(dimly.Points(ends).argmin(m, Log(), 1), [1, 0, 0])
    np.testing.assert_allclose(dimly.Points(ends, hull=True).argmin(m, Log(), 1), [0.625, 0.375, 0], atol=1e-6)


ETA = np.array([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.25, 0.25, 0.5]])
ABC = {"classes": list("abc")}
GROUP = ["g"] * 3
MEAN = ETA.mean(axis=0)


@pytest.mark.parametrize(
    ("y", "likeliest"),
    [
        (dimly.unlabelled([True] * 3, **ABC), [0.7, 0.6, 0.5]),
        (dimly.labels(["b", None, "a"], **ABC), [0.2, 0.6, 0.25]),
        (dimly.candidates(["b|c", "a|c", "a"]), [0.2, 0.3, 0.25]),
        (dimly.excluded(["a", "b", "b|c"]), [0.2, 0.3, 0.25]),
        (dimly.votes([["b", "c"], ["a", "a"], [None, "c"]]), [0.2, 0.1, 0.5]),
        (dimly.labels(list("bbb"), noise=0.25, **ABC), [0.2**0.75 * 0.7**0.25, 0.6, 0.25**0.75 * 0.5**0.25]),
        (dimly.presence(GROUP, {"g": True}, positive="c", **ABC), [MEAN[2] ** (1 / 3) * MEAN[0] ** (2 / 3)]),
        (dimly.proportions(GROUP, {"g": {"a": 1 / 3, "c": 2 / 3}}, **ABC), [MEAN[0] ** (1 / 3) * MEAN[2] ** (2 / 3)]),
        (dimly.balance({"a": 0.5, "b": 0, "c": 0.5}), [0.7, 0.6, 0.5, (MEAN[0] * MEAN[2]) ** 0.5]),
    ],
)
def test_information_of_each_kind_by_hand(y, likeliest):
    assert dimly.information(ETA, y) == pytest.approx(-np.log(likeliest).mean(), abs=1e-12)
    shuffled = pd.DataFrame(ETA, columns=list("abc"))[list("cab")]
    assert dimly.information(shuffled, y) == pytest.approx(-np.log(likeliest).mean(), abs=1e-12)


def test_a_loss_for_each_statement():
    y = dimly.labels(list("abc"), loss=["log", Brier(), "log"])
    assert dimly.information(ETA, y) == pytest.approx((-np.log(0.7 * 0.5) + 0.01 + 0.16 + 0.09) / 3)


def test_a_set_of_the_users_own_kind_sees_its_own_class_order():
    class FirstClass(dimly.AllowedSet):
        def argmin(self, m, loss, T):
            return np.eye(len(m))[0]

    y = dimly.allowed(GROUP, {"g": FirstClass()}, classes=list("cab"))
    assert dimly.information(ETA, y) == pytest.approx(-np.log(MEAN[2]))


@pytest.mark.parametrize(
    "build",
    [lambda: dimly.Box([0.6, 0.6], [1, 1]), lambda: dimly.Box([0.5, 0], [0.4, 1]), lambda: dimly.Points([[0.5, 0.6]])],
)
def test_empty_sets_are_refused(build):
    with pytest.raises(dimly.DimlyError):
        build()
