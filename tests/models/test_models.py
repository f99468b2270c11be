"""Every model against every kind of supervision, and each against an independent route."""

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.cluster import KMeans
from sklearn.datasets import make_moons
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import MinMaxScaler

import dimly
from dimly import DimlyError, WeakClassifier, WeakClustering
from dimly.estimators.classifier import read_inputs
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.effort import EFFORTS
from dimly.fitting.recipes import Learners, Recipe
from dimly.models import graph
from dimly.models.base import StoppingRule
from dimly.models.kernel import KernelLearner

from helpers import KINDS, all_losses, blobs, every_kind, objective_of, tally

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
X, TRUTH = blobs()
SOURCES = every_kind(TRUTH)
ALPHAS = {"linear": 0.02, "kernel": 0.05, "graph": 0.1, "laplacian": 0.5, "mixture": 1e-4, "trees": 1.0}
# Long boosting adds only time here.
ROUNDS = {"trees": {"max_iter": 20}}


@pytest.mark.grid(every=5)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", ALPHAS)
def test_every_model_learns_from_every_kind(model, kind):
    fitted = WeakClassifier(model, alpha=ALPHAS[model], **ROUNDS.get(model, {})).fit(X, SOURCES[kind])
    assert fitted.score(X, TRUTH) > 0.85
    np.testing.assert_allclose(fitted.predict_proba(X), fitted.probabilities_, atol=1e-6)
    np.testing.assert_allclose(fitted.posterior_.sum(axis=1), 1)


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "positives"])
def test_minimum_entropy_learns_from_every_kind(kind):
    assert WeakClassifier("linear", "min_entropy", alpha=0.1).fit(X, SOURCES[kind]).score(X, TRUTH) > 0.85


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("model", ALPHAS)
def test_every_model_takes_the_papers_principle(model):
    fitted = WeakClassifier(model, loss="brier", alpha=ALPHAS[model], **ROUNDS.get(model, {}))
    assert fitted.fit(X, SOURCES["candidates"]).score(X, TRUTH) > 0.9


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("loss", all_losses(3), ids=lambda loss: type(loss).__name__)
def test_a_fit_ends_at_eq_24_under_every_loss(loss):
    y = SOURCES["candidates"]
    model = WeakClassifier("linear", "min_entropy", loss, alpha=0.05).fit(X, y)
    penalty = 0.05 * (model.state_.predictor.members[0].coefficients ** 2).sum() / 2
    assert model.objective_ == pytest.approx(120 * dimly.information(model.predict_proba(X), y, loss) + penalty)
    assert model.score(X, TRUTH) > 0.9


def test_the_kernel_model_is_kernel_logistic_regression():
    rows, truth = blobs(40, 2, spread=2)
    rows = MinMaxScaler().fit_transform(rows)
    learner = KernelLearner(rows, 1.0, 1000, np.random.default_rng(0))
    gram = rbf_kernel(rows, gamma=1 / (2 * rows.var(axis=0).sum()))
    np.testing.assert_allclose(learner.X @ learner.X.T, gram, atol=1e-6)

    def objective(theta):
        scores = gram @ theta[1:] + theta[0]
        residual = expit(scores) - truth
        value = np.logaddexp(0, scores).sum() - scores @ truth + 0.25 * theta[1:] @ gram @ theta[1:]
        return value, np.append(residual.sum(), gram @ (residual + 0.5 * theta[1:]))

    best = minimize(objective, np.zeros(41), jac=True, tol=1e-10).x
    fitter = learner.start(objective_of(dimly.labels(truth)))
    fitter.fit(0.5, StoppingRule(500, 1e-12))
    log_odds = np.diff(fitter.predictor().scores(rows), axis=0)[0]
    np.testing.assert_allclose(log_odds, gram @ best[1:] + best[0], atol=1e-3)


def moons():
    rows, truth = make_moons(160, noise=0.06, random_state=0)
    adjacency = kneighbors_graph(rows, 7).toarray()
    return rows, truth, (adjacency + adjacency.T) / 2


def eq_25(eta, adjacency):
    return (adjacency * ((eta[:, None] - eta[None]) ** 2).sum(axis=2)).sum()


def test_classification_spectral_clustering_is_the_slides_formula():
    _, truth, adjacency = moons()
    model = WeakClustering(2, model="laplacian", principle="min_entropy", alpha=0.5, n_init=3).fit(
        None, adjacency=adjacency
    )
    eta = model.probabilities_
    balance = 5 * 160 * -np.log(eta.mean(axis=0)).mean()
    assert model.objective_ == pytest.approx(-np.log(eta.max(axis=1)).sum() + balance + 0.5 * eq_25(eta, adjacency))
    assert adjusted_rand_score(truth, model.labels_) == 1


def test_laplacian_regularised_proportions_are_the_slides_formula():
    _, truth, adjacency = moons()
    bags = np.where(np.random.default_rng(0).random(160) < 0.8, truth, 1 - truth)
    shares = tally(bags, truth).pipe(lambda table: table.div(table.sum(axis=1), axis=0))
    model = WeakClassifier("laplacian", "min_entropy", alpha=0.01)
    eta = model.fit(None, dimly.proportions(bags, shares, weight=1), adjacency=adjacency).probabilities_
    information = sum(-shares.loc[bag] @ np.log(eta[bags == bag].mean(axis=0)) for bag in (0, 1))
    assert model.objective_ == pytest.approx(information + 0.01 * eq_25(eta, adjacency))
    assert np.mean(eta.argmax(axis=1) == truth) > 0.95


def test_graph_features_span_the_laplacians_lowest_eigenvectors():
    rows = np.random.default_rng(0).normal(size=(900, 3)) + 50 * (np.arange(900) < 300)[:, None]
    adjacency = graph.NeighbourIndex(rows).adjacency()
    features = graph.spectral_features(adjacency, 2, 20, np.random.default_rng(0))
    root = np.sqrt(adjacency.sum(axis=1))
    values = np.linalg.eigvalsh(np.eye(900) - adjacency.toarray() / np.outer(root, root))[:22]
    lengths = np.linalg.norm(features * root[:, None], axis=0)
    np.testing.assert_allclose(lengths, values[3] / (values + values[3]), atol=1e-4)


@pytest.mark.parametrize("model", ["graph", "laplacian"])
@pytest.mark.parametrize(
    ("rows", "truth"),
    [
        (np.array([[0.0], [1]]), np.arange(2)),
        (np.repeat([[0.0], [1], [5], [6]], 40, axis=0), np.repeat([0, 1], 80)),
        ((np.arange(1800) // 12 * 100 + np.arange(1800) % 12 / 12)[:, None], np.arange(1800) // 12 % 2),
    ],
    ids=["tiny", "duplicates", "many components"],
)
def test_graphs_survive_odd_data(model, rows, truth):
    known = (np.arange(len(rows)) % 12 == 0) | (len(rows) == 2)
    assert WeakClassifier(model, alpha=0.05).fit(rows, np.where(known, truth, None)).score(rows, truth) == 1


def test_a_graph_of_a_sample_reaches_every_row(monkeypatch):
    monkeypatch.setitem(EFFORTS, "normal", EFFORTS["normal"]._replace(graph_points=300))
    rows, truth = make_moons(2000, noise=0.05, random_state=0)
    model = WeakClassifier("graph").fit(rows, np.where(np.arange(2000) < 12, truth, None))
    assert model.score(rows, truth) > 0.98
    np.testing.assert_allclose(model.predict_proba(rows), model.probabilities_, atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("full", "full"), ("tied", "tied"), ("diagonal", "diag"), ("spherical",) * 2]
)
def test_ml_agrees_with_gaussian_mixture_from_the_same_start(ours, theirs):
    rows = MinMaxScaler().fit_transform(blobs(300, spread=1.1)[0])
    start = KMeans(3, n_init=1, random_state=0).fit_predict(rows)
    other = GaussianMixture(3, covariance_type=theirs, reg_covar=1e-6, tol=1e-12, max_iter=5000, random_state=0).fit(
        rows
    )
    model = WeakClustering(3, None, "mixture", covariance=ours, alpha=1e-6, init=start).fit(rows)
    np.testing.assert_allclose(model.probabilities_, other.predict_proba(rows), atol=5e-3)
    assert model.objective_ == pytest.approx(-300 * other.score(rows), abs=1e-3)


def test_tied_spherical_cml_is_k_means():
    rows = MinMaxScaler().fit_transform(blobs(300, spread=2)[0])
    start = np.arange(300) % 4
    centres = np.array([rows[start == k].mean(axis=0) for k in range(4)])
    model = WeakClustering(
        4, None, "mixture", principle="min_entropy", covariance="tied_spherical", alpha=0, init=start
    )
    np.testing.assert_array_equal(model.fit(rows).labels_, KMeans(4, init=centres, tol=0).fit_predict(rows))


def test_a_component_cannot_collapse_onto_duplicates():
    rows = np.vstack([np.zeros((20, 2)), X])
    assert np.isfinite(WeakClustering(4, None, "mixture", alpha=0).fit(rows).objective_)


@pytest.mark.parametrize("model", ["graph", "linear", "kernel", "laplacian", "mixture"])
def test_clustering_finds_blobs_and_a_row_alone_gets_the_same_cluster(model):
    fitted = WeakClustering(3, model=model, n_init=4).fit(X)
    assert adjusted_rand_score(TRUTH, fitted.labels_) > 0.95
    assert (
        [fitted.predict(row[None])[0] for row in X[:20]]
        == fitted.predict(X)[:20].tolist()
        == fitted.labels_[:20].tolist()
    )


@pytest.mark.parametrize("balance", [[0.8, 0.2], {0: (0.6, 0.9)}, dimly.Box([0.6, 0.1], [0.9, 0.4])])
def test_clusters_follow_a_given_or_bounded_balance(balance):
    rows, truth = blobs(200, 2)
    keep = (truth == 0) | (np.arange(200) < 50)
    np.testing.assert_array_equal(WeakClustering(2, balance).fit(rows[keep]).labels_, truth[keep])


@pytest.mark.parametrize("rule", ["anneal", "entropy"])
def test_unlabelled_rows_move_the_boundary_into_the_gap(rule):
    rows = np.concatenate([np.linspace(0, 7, 70), np.linspace(9, 10, 70)])[:, None]
    y = dimly.labels([0] + [None] * 138 + [1]) + dimly.unlabelled(np.arange(140) % 139 > 0, weight=1)
    plain, annealed = (WeakClassifier("linear", alpha=0.01, unlabelled=one).fit(rows, y) for one in ("ignore", rule))
    assert annealed.score(rows, np.arange(140) // 70) == 1 > plain.score(rows, np.arange(140) // 70)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: WeakClassifier("mixture").fit(sparse.csr_array(X), TRUTH), "mixture.*sparse"),
        (lambda: WeakClassifier("trees").fit(None, TRUTH), "trees.*features"),
        (lambda: WeakClassifier("kernel").fit(X, TRUTH, adjacency=np.eye(120)), "kernel.*adjacency"),
        (lambda: WeakClassifier("graph").fit(X, TRUTH, adjacency=np.eye(5)), "shape"),
        (lambda: WeakClustering(3, model="trees").fit(X), "trees.*clustering"),
        (lambda: WeakClustering(3, None).fit(X), "graph.*balance=None"),
        (lambda: WeakClustering(500).fit(X), "n_clusters=500"),
    ],
)
def test_pairs_that_cannot_work_are_refused_by_name(attempt, message):
    with pytest.raises(DimlyError, match=message):
        attempt()


def test_held_out_trees_get_all_their_rounds():
    X, truth = blobs(60, spread=2)
    _, evidence, settings = read_inputs(dimly.WeakClassifier("trees"), X, truth, None)
    validation = CrossValidation(Learners(X, 3, settings), evidence, {})
    fewer, more = (validation.scores(Recipe("trees", penalty=1 / rounds))[0] for rounds in (200, 330))
    assert np.abs(more - fewer).max() > 0.01
