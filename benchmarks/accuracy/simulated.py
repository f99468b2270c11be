"""The protocols whose weak labels are simulated from true ones, on the training rows only."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import dimly
from benchmarks.accuracy import peers
from benchmarks.accuracy.measures import by_class, of_probabilities
from benchmarks.common import flipped, standardised, tally, train_and_test


def label_noise(method, folder, setting, repeats):
    name, rate, by_class_only = setting
    X, truth, test_X, test_truth = train_and_test(folder, name)
    noisy = flipped(truth, rate, np.random.default_rng(0), by_class_only)
    if method.startswith("cleanlab"):
        from cleanlab.classification import CleanLearning

        X, test_X = standardised(X, test_X)
        like = (
            HistGradientBoostingClassifier(random_state=0) if "trees" in method else LogisticRegression(max_iter=1000)
        )
        model = CleanLearning(like, seed=0, find_label_issues_kwargs={"n_jobs": 1}).fit(X, noisy)
    else:
        model = dimly.WeakClassifier().fit(X, dimly.labels(noisy, noise="estimate") if method == "dimly" else truth)
    return of_probabilities(model.predict_proba(test_X), test_truth)


def positives_only(method, folder, setting, repeats):
    """Three in ten of the positives are flagged. Of ten classes, the odd ones are positive."""
    name, knows_prior = setting
    X, truth, test_X, test_truth = train_and_test(folder, name)
    truth, test_truth = truth % 2, test_truth % 2
    flagged = (truth == 1) & (np.random.default_rng(0).random(len(truth)) < 0.3)
    prior = float(truth.mean()) if knows_prior else None
    if method == "Elkan–Noto":
        X, test_X = standardised(X, test_X)
        chance = peers.elkan_noto(X, flagged, test_X, prior)
        return of_probabilities(np.column_stack([1 - chance, chance]), test_truth)
    model = dimly.WeakClassifier().fit(X, dimly.positives(flagged, prior=prior) if method == "dimly" else truth)
    return of_probabilities(model.predict_proba(test_X), test_truth)


def mixed_sources(truth, rng):
    """Three exact labels a class; and on separate rows, 150 noisy labels and 20 bags of 32."""
    order, n_rows = rng.permutation(len(truth)), len(truth)
    exact = np.concatenate([order[truth[order] == k][:3] for k in np.unique(truth)])
    rest, bag = order[~np.isin(order, exact)], np.full(n_rows, None)
    bag[rest[150:790]] = np.arange(len(rest[150:790])) // 32
    noisy = np.where(np.isin(np.arange(n_rows), rest[:150]), flipped(truth, 0.3, rng), None)
    return {
        "exact labels alone": dimly.labels(np.where(np.isin(np.arange(n_rows), exact), truth, None)),
        "noisy labels alone": dimly.labels(noisy, noise=0.3),
        "counts alone": dimly.counts(bag, tally(bag, truth)),
    }


def mixed(method, folder, name, repeats):
    X, truth, test_X, test_truth = train_and_test(folder, name)
    sources = mixed_sources(truth, np.random.default_rng(0))
    y = {"dimly": sum(sources.values()), "ceiling": truth, **sources}[method]
    return of_probabilities(by_class(dimly.WeakClassifier().fit(X, y), test_X, np.unique(truth)), test_truth)
