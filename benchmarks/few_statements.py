"""Fits that have few statements to choose by: `python -m benchmarks.few_statements DATA`.

The weak labels are simulated from true ones. Each figure is a mean over several draws.
"""

import numpy as np
from sklearn.metrics import roc_auc_score

import dimly
from benchmarks.common import labelled, run_table, tally


def drawn(folder, name, rng, most):
    X, truth = labelled(folder, name)
    rows = rng.permutation(len(truth))[:most]
    return X.iloc[rows] if hasattr(X, "iloc") else X[rows], truth[rows]


def mix(model, folder, name, rng):
    """A label a class, 300 in three parents, 60 candidate sets and six bags of 64. The accuracy on the other rows."""
    X, truth = drawn(folder, name, rng, 2000)
    n_classes, row = truth.max() + 1, np.arange(len(truth))
    is_exact = np.isin(row, np.unique(truth, return_index=True)[1])
    parents = {f"parent {p}": [k for k in range(n_classes) if k % 3 == p] for p in range(3)}
    coarse = [f"parent {k % 3}" if 100 <= i < 400 else None for i, k in enumerate(truth)]
    sets = [{k, *rng.integers(n_classes, size=2)} if 400 <= i < 460 else None for i, k in enumerate(truth)]
    bag = np.where((row >= 460) & (row < 844), (row - 460) // 64, None)
    y = dimly.labels(np.where(is_exact, truth, None)) + dimly.coarse(coarse, parents) + dimly.candidates(sets)
    labels = model.fit(X, y + dimly.counts(bag, tally(bag, truth))).predict(X)
    return np.mean(labels[844:] == truth[844:])


def bags(model, folder, name, rng):
    """100 bags of 12, of which half have one to three rows of the first class. The AUC of the rows that are left."""
    X, truth = drawn(folder, name, rng, 4000)
    is_positive = truth == (1 if truth.max() == 1 else np.bincount(truth).argmax())
    counts = np.append(rng.integers(1, 4, 50), np.zeros(50, dtype=int))
    is_member = (np.arange(12) < counts[:, None]).ravel()
    rows = np.zeros(1200, dtype=int)
    rows[is_member] = np.flatnonzero(is_positive)[: is_member.sum()]
    rows[~is_member] = np.flatnonzero(~is_positive)[: (~is_member).sum()]
    take = X.take if hasattr(X, "iloc") else X.__getitem__
    model.fit(take(rows), dimly.presence(np.arange(1200) // 12, dict(enumerate(counts > 0)), dependence="auto"))
    rest = np.setdiff1d(np.arange(len(truth)), rows)
    return roc_auc_score(is_positive[rest], model.predict_proba(take(rest))[:, 1])


def positives(model, folder, name, rng):
    """Of 450 rows, three in ten of the positives are flagged, and there is no prior. The accuracy on other rows."""
    X, truth = drawn(folder, name, rng, 2000)
    model.fit(X[:450], dimly.positives((truth[:450] % 2 == 1) & (rng.random(450) < 0.3)))
    return np.mean(model.predict(X[450:]) == truth[450:] % 2)


CASES = {
    **{f"mix, {name}": (mix, name, 4) for name in ("digits", "pendigits", "ssl_COIL")},
    **{f"bags, {name}": (bags, name, 3) for name in ("rules_spambase", "adult", "msrcv2", "birdsong")},
    **{f"positives, {name}": (positives, name, 10) for name in ("breast_cancer", "rules_spambase", "pendigits")},
}


def cell(folder, case, _):
    protocol, name, n_draws = CASES[case]
    draws = map(np.random.default_rng, range(n_draws))
    return np.mean([protocol(dimly.WeakClassifier(), folder, name, rng) for rng in draws])


if __name__ == "__main__":
    run_table("few_statements", cell, list(CASES), ["dimly"])
