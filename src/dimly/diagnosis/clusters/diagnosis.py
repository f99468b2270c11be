"""`ClusterDiagnosis`, which holds the verdict on a clustering and the tables that describe its clusters."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from dimly.arrays import Array, indices_by_key
from dimly.diagnosis.clusters.naming import distinctive_phrases, make_names_unique, name_from_phrases
from dimly.diagnosis.clusters.structure import judge_clusters
from dimly.diagnosis.explanation.drivers import driver_table, feature_display_names
from dimly.diagnosis.verdict.verdict import Verdict
from dimly.estimators.base import training_table
from dimly.estimators.clustering import WeakClustering
from dimly.models.communities import SAMPLE_ROWS, Communities

# The most rows on the map, typical rows for each cluster, and pairs of close clusters.
_MAP_ROWS, _TYPICAL_ROWS, _CLOSE_PAIRS = 1000, 5, 5
# Two clusters lie close if this share of the smaller one's neighbours is in the other.
_CLOSE_SHARE = 0.05
# The map uses PCA for up to this many clusters, which two axes can separate, and t-SNE for more.
_MAX_PCA_CLUSTERS = 3


class ClusterDiagnosis:
    """The verdict on a clustering and the tables that describe its clusters, as returned by `diagnose`.

    Attributes
    ----------
    verdict : Whether the clusters are real, and whether they are too few or too many, in plain words.
    clusters : Each cluster's size and mean confidence.
    classes : Each cluster as a `class`, with a name and a `description` from its distinctive phrases, and `examples`.
    drivers, typical : The words and columns most correlated with each cluster; and the rows nearest to its centre.
    close_pairs : The clusters `a` and `b` that lie close, with the `share` of the smaller's neighbours in the other.
    map : A sample of the rows, projected to two dimensions.
    """

    def __init__(self, model: WeakClustering, X: Any) -> None:
        table, self._encoder = training_table(X, len(model.labels_)), model.state_.encoder
        probabilities = model.probabilities_ if X is None else model.predict_membership(table)
        is_training_table = probabilities.shape == model.probabilities_.shape and np.allclose(
            probabilities, model.probabilities_, atol=1e-3
        )
        labels, n_clusters = model.labels_ if is_training_table else probabilities.argmax(axis=1), model.n_clusters_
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
        self.judgement = self._make_verdict(model)
        self.verdict = str(self.judgement)

    def _make_verdict(self, model: WeakClustering) -> Verdict:
        """Return the verdict on whether the fit converged, the clusters are real, and their number suits the rows."""
        status, headline, findings = (
            "caution",
            "Take care: without features, or with only one cluster, the clustering cannot be assessed.",
            list[str](),
        )
        if 1 < len(set(self._labels)) < len(np.unique(self._communities.points, axis=0)):
            status, headline, findings = judge_clusters(self._communities, self._labels)
        if not model.converged_:
            status, headline = "bad", "Do not trust this result: the fit has not converged."
        has_free_sizes = model.balance is None or (isinstance(model.balance, str) and model.balance == "auto")
        sizes = "." if has_free_sizes else ", of about the sizes asked for."
        return Verdict(
            status,
            headline,
            findings,
            [f"there are {model.n_clusters_} clusters{sizes}"]
            * (not (isinstance(model.n_clusters, str) and has_free_sizes)),
            advice=["Next: read each cluster's typical rows, and decide which are the classes that you want."],
            colour={"good": "grey", "caution": "amber", "bad": "red"}[status],
        )

    def _row_texts(self, kinds: tuple[str, ...]) -> list[str]:
        """Return each sampled row's values in the columns of these `kinds`, as one text. An image gives its path."""
        if not (columns := [j for j, kind in enumerate(self._encoder.kinds) if kind in kinds]):
            return [""] * len(self._rows)
        cells = pd.DataFrame(self._encoder.align_columns(self._sample)).iloc[:, columns].to_numpy(dtype=object)
        names = ([cell.get("path") if isinstance(cell, dict) else cell for cell in line] for line in cells)
        return [" | ".join(str(name) for name in line if isinstance(name, str | Path)) for line in names]

    @cached_property
    def typical(self) -> Any:
        """The few rows with distinct texts that are nearest to each cluster's centre."""
        points, texts, lines = self._communities.points, self._row_texts(("text", "image")), []
        for members in indices_by_key(self._labels) if points.shape[1] else ():
            distances = np.linalg.norm(points[members] - points[members].mean(axis=0), axis=1)
            distinct = {texts[i] or i: i for i in members[np.argsort(-distances, kind="stable")]}
            nearest = sorted(distinct.values(), key=lambda i: distances[np.searchsorted(members, i)])[:_TYPICAL_ROWS]
            lines += [(self._labels[i], self._rows[i], texts[i]) for i in nearest]
        return pd.DataFrame(lines, columns=["cluster", "row", "text"])

    @cached_property
    def classes(self) -> Any:
        """Each cluster as a suggested class, with a name, a description and examples, largest first."""
        phrases = distinctive_phrases(self._row_texts(("text",)), self._labels, len(self.clusters))
        columns = feature_display_names(self.drivers).groupby(self.drivers["class"]).agg(", ".join)
        names = make_names_unique(map(name_from_phrases, phrases))
        descriptions = [
            ", ".join(cluster_phrases) or columns.get(k) or names[k] for k, cluster_phrases in enumerate(phrases)
        ]
        examples = self.typical.assign(
            text=self.typical["text"].mask(self.typical["text"] == "", "row " + self.typical["row"].astype(str))
        )
        table = pd.DataFrame({"class": names, "description": descriptions, "size": self.clusters["rows"]})
        table = table.assign(examples=examples.groupby("cluster")["text"].agg(list), cluster=self.clusters["cluster"])
        return table[table["size"] > 0].dropna().sort_values("size", ascending=False, kind="stable", ignore_index=True)

    @cached_property
    def close_pairs(self) -> Any:
        """The pairs of clusters that share the most nearest neighbours, and so may be one class."""
        edges = self._communities.edge_shares(self._labels)
        shares = np.triu(edges / np.maximum(np.minimum.outer(edges.sum(axis=1), edges.sum(axis=1)), 1e-300), 1)
        a, b = np.nonzero(shares >= _CLOSE_SHARE)
        return (
            pd.DataFrame({"a": a, "b": b, "share": shares[a, b]}).nlargest(_CLOSE_PAIRS, "share").reset_index(drop=True)
        )

    @cached_property
    def map(self) -> Any:
        """A sample of the rows, with each one's cluster and its coordinates in two dimensions."""
        shown = np.sort(np.random.default_rng(0).permutation(len(self._rows))[:_MAP_ROWS])
        x, y = _project_to_2d(self._communities.points[shown], len(self.clusters)).T
        return pd.DataFrame({"row": self._rows[shown], "cluster": self._labels[shown], "x": x, "y": y})

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        """Return the verdict and the clusters as HTML, for notebooks."""
        return self.judgement.as_html() + str(self.clusters.to_html(index=False))


def _project_to_2d(points: Array, n_clusters: int) -> Array:
    """Project points to two dimensions, by PCA if there are few clusters and otherwise by t-SNE."""
    if points.shape[1] <= 2 or len(points) <= 2 or not np.ptp(points, axis=0).any():
        return np.pad(points, ((0, 0), (0, 2)))[:, :2]
    if n_clusters <= _MAX_PCA_CLUSTERS:
        return np.asarray(PCA(2, random_state=0).fit_transform(points))
    return np.asarray(
        TSNE(perplexity=min(30, (len(points) - 1) / 3), max_iter=400, random_state=0).fit_transform(points)
    )
