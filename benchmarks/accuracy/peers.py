"""Plain baselines that no maintained package offers."""

import numpy as np
from scipy import sparse
from scipy.optimize import minimize, nnls
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_predict


def mean_matching(X, bags, shares):
    """Logistic weights whose mean probability in each bag matches its share, by cross-entropy."""
    X = np.column_stack([X, np.ones(len(X))])
    sizes = np.bincount(bags)
    pooling = sparse.csr_array((1 / sizes[bags], (bags, np.arange(len(X)))))

    def loss(weights):
        p = expit(X @ weights)
        mean = np.clip(pooling @ p, 1e-9, 1 - 1e-9)
        slope = pooling.T @ (sizes * (mean - shares) / (mean * (1 - mean))) * p * (1 - p)
        value = -sizes @ (shares * np.log(mean) + (1 - shares) * np.log1p(-mean))
        return value + weights[:-1] @ weights[:-1] / 2, X.T @ slope + np.append(weights[:-1], 0)

    weights = minimize(loss, np.zeros(X.shape[1]), jac=True, method="L-BFGS-B").x
    return lambda new: expit(new @ weights[:-1] + weights[-1])


def miles(X, bags, positive, new_X, new_bags):
    """MILES: a bag is its greatest similarity to each training row, then a sparse linear model."""

    def embedded(rows, ids):
        similarity = rbf_kernel(rows, X, gamma=1 / X.shape[1])
        return np.array([similarity[ids == bag].max(axis=0) for bag in np.unique(ids)])

    labels = [positive[bags == bag][0] for bag in np.unique(bags)]
    model = LogisticRegression(l1_ratio=1, C=10, solver="liblinear", random_state=0).fit(embedded(X, bags), labels)
    return model.predict_proba(embedded(new_X, new_bags))[:, 1]


def elkan_noto(X, flagged, new_X, prior=None):
    """Elkan and Noto's method: the chance of a flag, divided by the chance that a positive is flagged."""
    model = LogisticRegression(max_iter=1000)
    if prior is None:
        rate = cross_val_predict(model, X, flagged, method="predict_proba")[flagged, 1].mean()
    else:
        rate = flagged.mean() / prior
    return np.minimum(model.fit(X, flagged).predict_proba(new_X)[:, 1] / rate, 1)


def goodman(people, outcomes):
    """Goodman's regression, then scaled to each district's margins. Rates by district, kind and class."""
    totals = people.sum(axis=1, keepdims=True)
    rates = np.column_stack([nnls(people / totals, share)[0] for share in (outcomes / totals).T]).clip(1e-3)
    cells = people[:, :, None] * rates
    for _ in range(500):
        cells *= (outcomes / np.maximum(cells.sum(axis=1), 1e-12))[:, None, :]
        cells *= (people / np.maximum(cells.sum(axis=2), 1e-12))[:, :, None]
    return cells / np.maximum(people, 1e-12)[:, :, None]


def goodman_projected(share, outcome):
    """Goodman's two rates, moved to the nearest point that each district's margins allow. The first rate."""
    design = np.column_stack([share, 1 - share])
    rates = np.linalg.lstsq(design, outcome, rcond=None)[0]
    first = rates[0] + share * (outcome - design @ rates) / (design**2).sum(axis=1)
    return np.clip(first, np.maximum(0, (outcome - 1 + share) / share), np.minimum(1, outcome / share))
