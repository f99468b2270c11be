"""The diagnosis of a clustering."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.metrics import euclidean_distances, silhouette_score
from sklearn.neighbors import NearestNeighbors

from dimly.arrays import Array, Matrix, split_by
from dimly.diagnosis.explanation.drivers import driver_table
from dimly.diagnosis.verdict.verdict import Verdict
from dimly.estimators.base import training_table
from dimly.estimators.clustering import WeakClustering
from dimly.features.encoder import Encoder

_SAMPLE = 1500


class ClusterDiagnosis:
    """`verdict`; `clusters`, with each one's size and mean confidence; and `map`, a sample on two principal axes.

    `drivers` are the words and columns that go with each cluster, and `typical` the rows nearest to its centre.
    """

    def __init__(self, model: WeakClustering, X: Any) -> None:
        table = training_table(X, len(model.labels_))
        probabilities = model.probabilities_ if X is None else model.predict_membership(table)
        is_own = probabilities.shape == model.probabilities_.shape and np.allclose(
            probabilities, model.probabilities_, atol=1e-3
        )
        labels = model.labels_ if is_own else probabilities.argmax(axis=1)
        n_clusters = probabilities.shape[1]
        sizes = np.bincount(labels, minlength=n_clusters)
        confidence = np.bincount(labels, probabilities.max(axis=1), minlength=n_clusters) / np.maximum(sizes, 1)
        self.clusters = pd.DataFrame(
            {"cluster": range(n_clusters), "rows": sizes, "share": sizes / len(labels), "confidence": confidence}
        )
        rows = np.sort(np.random.default_rng(0).permutation(len(labels))[:_SAMPLE])
        encoder = model.state_.encoder
        points = encoder.transform(table.iloc[rows] if isinstance(table, pd.DataFrame) else table[rows])
        self.map = pd.DataFrame({"row": rows, "cluster": labels[rows], "x": 0.0, "y": 0.0})
        self.drivers = driver_table(encoder, points, range(n_clusters), probabilities[rows])
        if "vectors" in encoder.views:
            points = points[:, encoder.views["vectors"]].toarray()
        self.typical = _typical(encoder, table, points, rows, labels[rows])
        findings, status = [], "good"
        if min(points.shape) > 2:
            self.map[["x", "y"]] = PCA(2, svd_solver="arpack", random_state=0).fit_transform(points)
        elif points.shape[1]:
            self.map[["x", "y"][: points.shape[1]]] = points.toarray() if hasattr(points, "toarray") else points
        if points.shape[1] and 1 < len(set(labels[rows])) < len(rows):
            neighbours = (
                NearestNeighbors(n_neighbors=min(5, sizes[sizes > 0].min(), len(rows) - 1)).fit(points).kneighbors()[1]
            )
            mixed = float(np.mean(labels[rows][neighbours] != labels[rows][:, None]))
            findings.append(f"The silhouette is {silhouette_score(points, labels[rows]):.2f}, on a scale from -1 to 1.")
            together = f"{1 - mixed:.1%} of rows' nearest neighbours share their cluster."
            headline = f"The clusters are compact: {together}"
            if mixed > 0.1:
                status = "caution"
                headline = "Take care: the clusters overlap, so their boundaries are somewhat arbitrary."
                findings.append(together)
        else:
            status, headline = "caution", "Take care: without features, or with one cluster, nothing can be checked."
        if not model.converged_:
            status, headline = "bad", "Do not trust this result: the fit has not converged."
        advice = ["Next: read each cluster's typical rows to see what it means, and label a few of each."]
        assumptions = [
            f"there are {n_clusters} clusters" + ("." if model.balance is None else ", of about the sizes asked for.")
        ]
        self.judgement = Verdict(
            status,
            headline,
            findings,
            assumptions,
            advice=advice,
            colour={"good": "grey", "caution": "amber", "bad": "red"}[status],
        )
        self.verdict = str(self.judgement)

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        return self.judgement.as_html() + str(self.clusters.to_html(index=False))


def _typical(encoder: Encoder, table: Any, points: Matrix, rows: Array, labels: Array) -> Any:
    lines = []
    columns = [j for j, kind in enumerate(encoder.kinds) if kind in ("text", "image")]
    for members in split_by(labels) if points.shape[1] else ():
        centre = np.asarray(points[members].mean(axis=0)).reshape(1, -1)
        for i in members[np.argsort(euclidean_distances(points[members], centre)[:, 0], kind="stable")[:3]]:
            cells = pd.DataFrame(encoder.in_training_order(table)).iloc[rows[i], columns] if columns else ()
            names = (cell.get("path") if isinstance(cell, dict) else cell for cell in cells)
            lines.append((labels[i], rows[i], " | ".join(str(name) for name in names if isinstance(name, str | Path))))
    return pd.DataFrame(lines, columns=["cluster", "row", "text"])
