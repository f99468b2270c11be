"""The diagnosis of a clustering."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from dimly.arrays import Array, split_by
from dimly.diagnosis.clusters.naming import distinctive_phrases, made_unique, name_from
from dimly.diagnosis.clusters.structure import structure_in_words
from dimly.diagnosis.explanation.drivers import driver_table, in_words
from dimly.diagnosis.verdict.verdict import Verdict
from dimly.estimators.base import training_table
from dimly.estimators.clustering import WeakClustering
from dimly.models.communities import SAMPLE_ROWS, Communities

_MAP_ROWS, _TYPICAL, _CLOSE_PAIRS = 1000, 5, 5
# Two clusters lie close if this share of the smaller one's neighbours is in the other.
_CLOSE = 0.05
# Two principal axes can show this many clusters apart.
_FLAT_CLUSTERS = 3


class ClusterDiagnosis:
    """What `diagnose` returns for a clustering.

    Attributes
    ----------
    verdict : In plain words: whether the clusters are real, and too few or too many.
    clusters : Each one's size and mean confidence.
    classes : Each one as a `class`, with a name and a `description` from its distinctive phrases, and its `examples`.
    drivers, typical : The words and columns that go with each cluster; and the rows nearest to its centre.
    close_pairs : The clusters `a` and `b` that lie close, with the `share` of the smaller's neighbours in the other.
    map : A sample of the rows in two dimensions.
    """

    def __init__(self, model: WeakClustering, X: Any) -> None:
        table, self._encoder = training_table(X, len(model.labels_)), model.state_.encoder
        probabilities = model.probabilities_ if X is None else model.predict_membership(table)
        is_own = probabilities.shape == model.probabilities_.shape and np.allclose(
            probabilities, model.probabilities_, atol=1e-3
        )
        labels, n_clusters = model.labels_ if is_own else probabilities.argmax(axis=1), model.n_clusters_
        sizes = np.bincount(labels, minlength=n_clusters)
        confidence = np.bincount(labels, probabilities.max(axis=1), minlength=n_clusters) / np.maximum(sizes, 1)
        self.clusters = pd.DataFrame(
            {"cluster": range(n_clusters), "rows": sizes, "share": sizes / len(labels), "confidence": confidence}
        )
        self._rows = rows = np.sort(np.random.default_rng(0).permutation(len(labels))[:SAMPLE_ROWS])
        self._sample, self._labels = table.iloc[rows] if isinstance(table, pd.DataFrame) else table[rows], labels[rows]
        points = self._encoder.transform(self._sample)
        self.drivers = driver_table(self._encoder, points, range(n_clusters), probabilities[rows])
        self._communities = Communities(self._encoder.for_distances(points))
        self.judgement = self._judged(model)
        self.verdict = str(self.judgement)

    def _judged(self, model: WeakClustering) -> Verdict:
        status, headline, findings = (
            "caution",
            "Take care: without features, or with one cluster, nothing can be checked.",
            list[str](),
        )
        if 1 < len(set(self._labels)) < len(np.unique(self._communities.points, axis=0)):
            status, headline, findings = structure_in_words(self._communities, self._labels)
        if not model.converged_:
            status, headline = "bad", "Do not trust this result: the fit has not converged."
        is_free = model.balance is None or (isinstance(model.balance, str) and model.balance == "auto")
        sizes = "." if is_free else ", of about the sizes asked for."
        return Verdict(
            status,
            headline,
            findings,
            [f"there are {model.n_clusters_} clusters{sizes}"] * (not (isinstance(model.n_clusters, str) and is_free)),
            advice=["Next: read each cluster's typical rows, and decide which are the classes that you want."],
            colour={"good": "grey", "caution": "amber", "bad": "red"}[status],
        )

    def _contents(self, kinds: tuple[str, ...]) -> list[str]:
        """Return the sample's cells in these kinds of column, with an image's path for the image."""
        if not (columns := [j for j, kind in enumerate(self._encoder.kinds) if kind in kinds]):
            return [""] * len(self._rows)
        cells = pd.DataFrame(self._encoder.in_training_order(self._sample)).iloc[:, columns].to_numpy(dtype=object)
        names = ([cell.get("path") if isinstance(cell, dict) else cell for cell in line] for line in cells)
        return [" | ".join(str(name) for name in line if isinstance(name, str | Path)) for line in names]

    @cached_property
    def typical(self) -> Any:
        points, texts, lines = self._communities.points, self._contents(("text", "image")), []
        for members in split_by(self._labels) if points.shape[1] else ():
            distances = np.linalg.norm(points[members] - points[members].mean(axis=0), axis=1)
            distinct = {texts[i] or i: i for i in members[np.argsort(-distances, kind="stable")]}
            nearest = sorted(distinct.values(), key=lambda i: distances[np.searchsorted(members, i)])[:_TYPICAL]
            lines += [(self._labels[i], self._rows[i], texts[i]) for i in nearest]
        return pd.DataFrame(lines, columns=["cluster", "row", "text"])

    @cached_property
    def classes(self) -> Any:
        phrases = distinctive_phrases(self._contents(("text",)), self._labels, len(self.clusters))
        columns = in_words(self.drivers).groupby(self.drivers["class"]).agg(", ".join)
        names = made_unique(map(name_from, phrases))
        descriptions = [", ".join(found) or columns.get(k) or names[k] for k, found in enumerate(phrases)]
        examples = self.typical.assign(
            text=self.typical["text"].mask(self.typical["text"] == "", "row " + self.typical["row"].astype(str))
        )
        table = pd.DataFrame({"class": names, "description": descriptions, "size": self.clusters["rows"]})
        table = table.assign(examples=examples.groupby("cluster")["text"].agg(list), cluster=self.clusters["cluster"])
        return table[table["size"] > 0].dropna().sort_values("size", ascending=False, kind="stable", ignore_index=True)

    @cached_property
    def close_pairs(self) -> Any:
        edges = self._communities.edges(self._labels)
        shares = np.triu(edges / np.maximum(np.minimum.outer(edges.sum(axis=1), edges.sum(axis=1)), 1e-300), 1)
        a, b = np.nonzero(shares >= _CLOSE)
        return (
            pd.DataFrame({"a": a, "b": b, "share": shares[a, b]}).nlargest(_CLOSE_PAIRS, "share").reset_index(drop=True)
        )

    @cached_property
    def map(self) -> Any:
        shown = np.sort(np.random.default_rng(0).permutation(len(self._rows))[:_MAP_ROWS])
        x, y = _in_two_dimensions(self._communities.points[shown], len(self.clusters)).T
        return pd.DataFrame({"row": self._rows[shown], "cluster": self._labels[shown], "x": x, "y": y})

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        return self.judgement.as_html() + str(self.clusters.to_html(index=False))


def _in_two_dimensions(points: Array, n_clusters: int) -> Array:
    """Return points on their two principal axes; or where those cannot show so many clusters, by t-SNE."""
    if points.shape[1] <= 2 or len(points) <= 2 or not np.ptp(points, axis=0).any():
        return np.pad(points, ((0, 0), (0, 2)))[:, :2]
    if n_clusters <= _FLAT_CLUSTERS:
        return np.asarray(PCA(2, random_state=0).fit_transform(points))
    return np.asarray(
        TSNE(perplexity=min(30, (len(points) - 1) / 3), max_iter=400, random_state=0).fit_transform(points)
    )
