"""Your own model, pairs, ordered classes and several labels, beside peers: `python -m benchmarks.targets DATA`."""

import sys
import warnings

import numpy as np
import pandas as pd
from sklearn.cluster import kmeans_plusplus
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import f1_score, pairwise_distances

import dimly
from benchmarks.accuracy.measures import matched_accuracy
from benchmarks.common import features, folds_of, labelled, markdown, publish, read


def own_model(folder):
    table, found = read(folder, "lost"), []
    X = features(table)
    sets = table["candidates"].to_numpy()
    truth = table["truth"].to_numpy(str)
    for test in (folds_of(len(table)) == k for k in range(5)):
        members = pd.Series(sets[~test]).str.split("|").explode()
        weights = 1 / members.groupby(level=0).transform("size").to_numpy(dtype=float)
        plain = ExtraTreesClassifier(random_state=0).fit(X[~test][members.index], members, weights)
        ours = dimly.WeakClassifier(ExtraTreesClassifier()).fit(X[~test], dimly.candidates(sets[~test]))
        found.append([np.mean(model.predict(X[test]) == truth[test]) for model in (ours, plain)])
    ours, plain = np.mean(found, axis=0)
    yield (
        "Extra trees on candidate sets",
        "lost",
        "accuracy",
        ours,
        f"{plain:.3f} the same trees, candidates weighed evenly",
    )


def cop_kmeans(X, ends, same, seed, n_clusters=10):
    """Wagstaff and others (2001), in this project's own code: the best of ten starts."""
    results = []
    for rng in np.random.default_rng(seed).spawn(10):
        centres = kmeans_plusplus(X, n_clusters, random_state=rng.integers(2**31))[0]
        before = None
        for _ in range(30):
            distances = pairwise_distances(X, centres) ** 2
            labels, placed = distances.argmin(axis=1), np.zeros(len(X), dtype=bool)
            for row in np.unique(ends):
                cost = distances[row].copy()
                for other, agrees in zip(ends[(ends == row)[:, ::-1]], same[(ends == row).any(axis=1)], strict=True):
                    cost += 1e12 * placed[other] * ((np.arange(n_clusters) == labels[other]) != agrees)
                labels[row], placed[row] = cost.argmin(), True
            if np.array_equal(labels, before):
                break
            centres = np.array(
                [X[labels == k].mean(axis=0) if np.any(labels == k) else centres[k] for k in range(n_clusters)]
            )
            before = labels
        results.append((distances[np.arange(len(X)), labels].sum(), labels))
    return min(results, key=lambda result: result[0])[1]


def with_pairs(folder):
    for name in ("digits", "pendigits"):
        (X, truth), found = labelled(folder, name), []
        for seed in range(3):
            rng = np.random.default_rng(seed)
            ends = np.array([rng.choice(len(X), 2, replace=False) for _ in range(300)])
            same = truth[ends[:, 0]] == truth[ends[:, 1]]
            model = dimly.WeakClustering(10, "uniform", random_state=seed)
            clusters = model.fit_predict(X, dimly.pairs(ends[same], ends[~same], n_rows=len(X))), model.fit_predict(X)
            found.append(
                [matched_accuracy(one, truth)["accuracy"] for one in (*clusters, cop_kmeans(X, ends, same, seed))]
            )
        ours, alone, peer = np.mean(found, axis=0)
        yield (
            "Clustering with 300 simulated pairs",
            name,
            "accuracy",
            ours,
            f"{alone:.3f} without them; {peer:.3f} COP-k-means",
        )


def ordered(folder):
    for name in ("ordinal_movies", "judges_stars", "judges_relevance"):
        table = read(folder, name)
        votes = table.filter(regex="^s_").dropna(how="all").astype(float)
        truth = table["truth"].astype(int)[votes.index]
        order = np.unique(table["truth"].astype(int))
        model = dimly.WeakClassifier(order=order).fit(None, dimly.votes(votes))
        ours, median = (
            np.abs(one - truth).mean()
            for one in (model.state_.target.labels(model.posterior_), np.floor(votes.median(axis=1) + 0.5))
        )
        yield "Ordered classes, votes alone", name, "mean absolute error", ours, f"{median:.3f} median vote"


def several_labels(folder):
    for name in ("multi_affect", "multi_medical"):
        table = read(folder, name)
        votes = table.filter(regex="^s_")
        model = dimly.WeakMultiLabelClassifier(empty="none").fit(None, dimly.votes(votes))
        found = []
        for label, chance in zip(model.classes_, model.posterior_.T, strict=True):

            def names_it(cell, label=label):
                return float(label in cell.split("|"))

            if name == "multi_affect":
                truth = table["truth"].map(names_it)
            elif (column := f"truth_{label.lower()}") in table:
                truth = table[column].dropna().astype(str).str.lower().isin(["1", "1.0", "true", "yes"])
            else:
                continue
            majority = votes.map(names_it, na_action="ignore").astype(float).mean(axis=1)
            found.append([f1_score(truth, np.asarray(one)[truth.index] > 0.5) for one in (chance, majority)])
        ours, peer = np.mean(found, axis=0)
        yield "Several labels, votes alone", name, "mean F1", ours, f"{peer:.3f} majority vote"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    lines = []
    for part in (own_model, with_pairs, ordered, several_labels):
        for *names, ours, peer in part(sys.argv[1]) if part.__name__ in (sys.argv[2:] or [part.__name__]) else ():
            lines.append([*names, f"{ours:.3f}", peer])
            print(*lines[-1], flush=True)
    if not sys.argv[2:]:
        publish("targets", markdown(["Work", "Set", "Measure", "dimly", "Peers"], lines))
