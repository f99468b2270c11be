"""One battery for every proper loss."""

import numpy as np
import pytest
from scipy import stats

import dimly
from dimly.simplex.losses import Brier, CostWeighted, Log, ProperLoss, Spherical, Tsallis

from helpers import Exponential, all_losses

P, Q = np.random.default_rng(0).dirichlet(np.ones(4), size=(2, 50))
every_loss = pytest.mark.parametrize("loss", all_losses(4), ids=lambda loss: type(loss).__name__)


@every_loss
def test_is_proper(loss):
    assert np.all(loss.divergence(P, Q) > 0)
    np.testing.assert_allclose(loss.divergence(P, P), 0, atol=1e-9)


@every_loss
def test_divergence_is_the_bregman_divergence_of_phi(loss):
    along = (loss.phi(Q + 1e-7 * (P - Q)) - loss.phi(Q - 1e-7 * (P - Q))) / 2e-7
    np.testing.assert_allclose(loss.divergence(P, Q), loss.phi(P) - loss.phi(Q) - along, atol=1e-5)


@every_loss
def test_cross_entropy_is_the_expected_loss(loss):
    expected = sum(P[:, k] * loss.divergence(vertex, Q) for k, vertex in enumerate(np.eye(4)))
    np.testing.assert_allclose(loss.cross_entropy(P, Q), expected, atol=1e-9)


@every_loss
def test_entropy_is_concave_and_zero_at_vertices(loss):
    np.testing.assert_allclose(loss.entropy(np.eye(4)), 0, atol=1e-12)
    assert np.all(loss.entropy((P + Q) / 2) > (loss.entropy(P) + loss.entropy(Q)) / 2)


@every_loss
def test_uncertainty_condition_holds_exactly_when_entropy_peaks_at_the_centre(loss):
    centre = np.full(4, 0.25)
    peaks = np.all(loss.entropy(0.99 * centre + 0.01 * P) <= loss.entropy(centre))
    assert loss.is_uncertainty(4) == peaks == (not isinstance(loss, CostWeighted))


def test_known_forms():
    first = np.eye(4)[0]
    np.testing.assert_allclose(Log().entropy(P), stats.entropy(P, axis=1))
    np.testing.assert_allclose(Log().divergence(P, Q), stats.entropy(P, Q, axis=1))
    np.testing.assert_allclose(Brier().divergence(P, Q), ((P - Q) ** 2).sum(axis=1))
    np.testing.assert_allclose(Spherical().cross_entropy(first, Q), 1 - Q[:, 0] / np.linalg.norm(Q, axis=1))
    np.testing.assert_allclose(Tsallis(2).cross_entropy(P, Q), Brier().cross_entropy(P, Q))
    np.testing.assert_allclose(Tsallis(1).cross_entropy(P, Q), Log().cross_entropy(P, Q))
    np.testing.assert_allclose(CostWeighted([1] * 4).cross_entropy(P, Q), Log().cross_entropy(P, Q))
    assert Log().cross_entropy([1, 0], [1, 0]) == 0
    assert Log().cross_entropy([1, 0], [0, 1]) == np.inf


def test_numerical_derivatives_serve_a_steep_user_loss():
    class Shannon(ProperLoss):
        phi = Log.phi

    np.testing.assert_allclose(Shannon().cross_entropy(P, Q), Log().cross_entropy(P, Q), atol=1e-9)
    np.testing.assert_allclose(Shannon().log_slope(P, Q), Q - P, atol=1e-4)
    np.testing.assert_allclose(Exponential().gradient(Q), 2 * np.exp(2 * Q), atol=1e-8)


def test_costs_are_matched_to_classes_by_name():
    loss = CostWeighted({"b": 5, "a": 1}).for_classes(["a", "b"])
    np.testing.assert_allclose(loss.cross_entropy(np.eye(2), [0.5, 0.5]), [np.log(6), 5 * np.log(1.2)])
    with pytest.raises(dimly.DimlyError, match="one cost for each"):
        loss.for_classes(["a", "c"])


@pytest.mark.parametrize("build", [lambda: Tsallis(0), lambda: CostWeighted([1, -1])])
def test_bad_parameters_are_refused(build):
    with pytest.raises(dimly.DimlyError):
        build()
