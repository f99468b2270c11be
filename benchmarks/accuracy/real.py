"""The protocols for sets whose weak labels are real, or fixed by their benchmark.

Each function takes a method's name and returns its measures. "ceiling" is dimly with every true label.
"""

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.semi_supervised import SelfTrainingClassifier

import dimly
from benchmarks.accuracy import peers
from benchmarks.accuracy.measures import averaged, by_class, matched_accuracy, of_probabilities
from benchmarks.common import features, folds_of, labelled, logistic, read, standardised, tally, train_and_test


def candidate_labels(method, folder, name, repeats):
    table = read(folder, name)
    X, folds, sets = features(table), folds_of(len(table)), table["candidates"].to_numpy()
    classes = np.unique([*table["truth"], *"|".join(sets).split("|")])
    truth = np.searchsorted(classes, table["truth"])

    def fold(test):
        if method == "naive logistic":
            members = pd.Series(sets[~test]).str.split("|").explode()
            weights = 1 / members.groupby(level=0).transform("size").to_numpy(dtype=float)
            model = logistic().fit(X[~test][members.index], members, logisticregression__sample_weight=weights)
        else:
            y = dimly.candidates(sets[~test]) if method == "dimly" else classes[truth[~test]]
            model = dimly.WeakClassifier().fit(X[~test], y)
        return of_probabilities(by_class(model, X[test], classes), truth[test])

    return averaged(fold(folds == k) for k in range(min(5, repeats)))


def bags(method, folder, name, repeats):
    """Out-of-fold scores, pooled: of rows where their truth is known, and otherwise of bags."""
    table = read(folder, name)
    X = features(table)
    bag = pd.factorize(table["bag"])[0]
    positive = (table["bag_label"] == "positive").to_numpy()
    folds, of_rows = folds_of(bag.max() + 1)[bag], "truth" in table
    truth = (table["truth"] == "positive").to_numpy() if of_rows else positive
    scores, answers = [], []
    for test in (folds == k for k in range(min(5, repeats))):
        if method == "MILES":
            train_X, test_X = standardised(X[~test], X[test])
            scores.append(peers.miles(train_X, bag[~test], positive[~test], test_X, bag[test]))
        elif method == "naive logistic":
            rows = logistic().fit(X[~test], positive[~test]).predict_proba(X[test])[:, 1]
            scores.append(rows if of_rows else pd.Series(rows).groupby(bag[test]).mean())
        else:
            y = dimly.presence(bag[~test], positive[~test], per_row=True, dependence="auto")
            model = dimly.WeakClassifier().fit(X[~test], y if method == "dimly" else truth[~test])
            by_bag = model.predict_presence(X[test], bag[test])[True].sort_index()
            scores.append(model.predict_proba(X[test])[:, 1] if of_rows else by_bag)
        answers.append(truth[test] if of_rows else pd.Series(truth[test]).groupby(bag[test]).first())
    scores, answers = np.concatenate(scores), np.concatenate(answers)
    measures = of_probabilities(np.column_stack([1 - scores, scores]), answers.astype(int))
    return measures | {"AUC": roc_auc_score(answers, scores)}


def votes(method, folder, name, repeats):
    """The accuracy of the aggregated labels and, where there are features, of the classifier on test rows."""
    table, cast = read(folder, name), read(folder, f"{name}.votes")
    X, classes = features(table), np.unique(cast["label"])
    n_voted, test_from = {"music": (700, 700), "labelme": (1000, 1500)}.get(name, (len(table), None))
    truth = np.searchsorted(classes, table["truth"])
    if method in ("dimly", "ceiling"):
        y = dimly.votes(cast, item="row", annotator="annotator", label="label", index=range(n_voted))
        y = y if method == "dimly" else classes[truth[:n_voted]]
        model = dimly.WeakClassifier().fit(X[:n_voted] if test_from else None, y)
        labels = model.posterior_
    else:
        from crowdkit import aggregation

        aggregator = getattr(aggregation, method.removeprefix("crowd-kit "))()
        chances = aggregator.fit_predict_proba(cast.set_axis(["task", "worker", "label"], axis=1))
        labels = chances.reindex(index=range(n_voted), columns=classes).fillna(0).to_numpy()
        model = logistic().fit(X[:n_voted], classes[labels.argmax(axis=1)]) if test_from else None
    measures = of_probabilities(labels, truth[:n_voted])
    measures["label accuracy"] = measures["accuracy"]
    if test_from:
        measures |= of_probabilities(by_class(model, X[test_from:], classes), truth[test_from:])
    return measures


def proportions(method, folder, size, repeats):
    X, truth, test_X, test_truth = train_and_test(folder, "adult")
    bag = np.random.default_rng(0).permutation(len(truth)) // size
    counts = tally(bag, truth)
    if method == "mean matching":
        X, test_X = standardised(X, test_X)
        chance = peers.mean_matching(X, bag, (counts[1] / counts.sum(axis=1)).to_numpy())(test_X)
        return of_probabilities(np.column_stack([1 - chance, chance]), test_truth)
    model = dimly.WeakClassifier(model="trees" if method == "dimly trees" else "auto")
    model.fit(X, truth if method == "ceiling" else dimly.counts(bag, counts))
    return of_probabilities(model.predict_proba(test_X), test_truth)


def margins_of(folder, name):
    """People by district and kind, outcomes by district and class, and the true rates where people live."""
    table = read(folder, name).rename_axis("district")
    if name == "eco_senc":
        people, outcomes = table[["white", "black", "natam"]], table[["dem", "non", "rep"]]
        cells = table[[kind + party for kind in ("wh", "bl", "natam") for party in outcomes]].to_numpy()
        return people, outcomes, cells.reshape(-1, 3, 3) / np.maximum(people.to_numpy(), 1)[:, :, None]
    people = pd.DataFrame({"first": table["X"], "second": 1 - table["X"]}).mul(table["N"], axis=0)
    outcomes = pd.DataFrame({"no": 1 - table["Y"], "yes": table["Y"]}).mul(table["N"], axis=0)
    rates = table[["W1", "W2"]].to_numpy()
    return people, outcomes, np.stack([1 - rates, rates], axis=2)


def two_margins(method, folder, name, repeats):
    """The mean error of each district's first rate; for three kinds, of every rate, weighted by people."""
    people, outcomes, truth = margins_of(folder, name)
    if method == "dimly":
        X, groups = dimly.from_margins(people)
        rates = dimly.WeakClassifier().fit(X, dimly.counts(groups, outcomes)).posterior_.reshape(truth.shape)
    elif name == "eco_senc":
        rates = peers.goodman(people.to_numpy(dtype=float), outcomes.to_numpy(dtype=float))
    else:
        totals = people.sum(axis=1)
        first = peers.goodman_projected((people["first"] / totals).to_numpy(), (outcomes["yes"] / totals).to_numpy())
        rates = np.broadcast_to(first[:, None, None], truth.shape)
    errors = np.abs(rates - truth)
    if name == "eco_senc":
        return {"error": float(np.average(errors.mean(axis=2), weights=people.to_numpy()))}
    return {"error": float(errors[:, 0, 1].mean())}


def few_labels(method, folder, name_and_count, repeats):
    name, count = name_and_count
    X, truth = labelled(folder, name)
    if name == "digits":
        draws = [np.random.default_rng(draw).permutation(len(truth)) for draw in range(10)]
        splits = [order[np.unique(truth[order], return_index=True)[1]] for order in draws]
    else:
        listed = read(folder, f"{name}.splits").query(f"n_labels == {count}")
        splits = [rows.to_numpy() for _, rows in listed.groupby("split")["row"]]
    shares = np.bincount(truth) / len(truth)
    if method == "ceiling":
        return of_probabilities(dimly.cross_val_predict(dimly.WeakClassifier(), X, truth), truth)
    if method.startswith("graphlearning"):
        import graphlearning

        graph = graphlearning.weightmatrix.knn(
            X, 10, knn_data=graphlearning.weightmatrix.knnsearch(X, 11, method="kdtree")
        )

    def split(rows):
        known = np.isin(np.arange(len(truth)), rows)
        if method == "dimly":
            y = dimly.labels(np.where(known, truth, None)) + dimly.balance(dict(enumerate(shares)))
            return of_probabilities(dimly.WeakClassifier().fit(X, y).posterior_[~known], truth[~known])
        if method.startswith("graphlearning"):
            solver = graphlearning.ssl.poisson_mbo if "MBO" in method else graphlearning.ssl.laplace
            return {
                "error": np.mean((solver(graph, class_priors=shares).fit_predict(rows, truth[rows]) != truth)[~known])
            }
        (scaled,) = standardised(X)
        model = LogisticRegression(max_iter=1000)
        if method == "self-training":
            model = SelfTrainingClassifier(model).fit(scaled, np.where(known, truth, -1))
        else:
            model.fit(scaled[known], truth[known])
        return of_probabilities(by_class(model, scaled[~known], np.unique(truth)), truth[~known])

    return averaged(split(rows) for rows in splits[:repeats])


def clustering(method, folder, name, repeats):
    X, truth = labelled(folder, name)
    methods = {
        "dimly": lambda seed: dimly.WeakClustering(10, "uniform", random_state=seed),
        "spectral": lambda seed: SpectralClustering(10, affinity="nearest_neighbors", random_state=seed),
        "k-means": lambda seed: KMeans(10, n_init=10, random_state=seed),
    }
    if method == "ceiling":
        X, truth, test_X, test_truth = train_and_test(folder, name)
        return {"accuracy": dimly.WeakClassifier().fit(X, truth).score(test_X, test_truth)}
    return averaged(matched_accuracy(methods[method](seed).fit_predict(X), truth) for seed in range(min(5, repeats)))
