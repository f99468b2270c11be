"""Finding classes, beside BERTopic's recipe and k-means: `python -m benchmarks.finding_classes DATA [PART]`."""

import time

import numpy as np
import pandas as pd
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.metrics import adjusted_rand_score, pairwise_distances_argmin, silhouette_score

import dimly
from benchmarks.common import markdown, read, run_parts
from benchmarks.script import real_texts
from dimly.features.text_models import DEFAULT_TEXT_MODEL
from dimly.features.vectors import TextVector

MOST_ROWS, MANY_ROWS = 2000, 100_000
# By title: the file, how many of its classes to take, and whether they are made uneven.
SETS = {
    "banking77": ("text_banking77", 20, False),
    "clinc150": ("open_clinc150", 30, False),
    "sofmattress": ("open_sofmattress", None, False),
    "banking": ("rules_banking", None, False),
    "agnews": ("rules_agnews", None, False),
    "banking77, uneven": ("text_banking77", 20, True),
    "clinc150, uneven": ("open_clinc150", 30, True),
}


def texts_of(folder, title, seed=0):
    (name, n_classes, is_uneven), rng = SETS[title], np.random.default_rng(seed)
    table = read(folder, name).query("truth != 'none'").sample(frac=1, random_state=seed)
    classes = rng.permutation(np.unique(table["truth"]))[:n_classes]
    most = {label: 200 / rank**0.8 if is_uneven else np.inf for rank, label in enumerate(classes, start=1)}
    table = table[table.groupby("truth").cumcount() + 1 <= table["truth"].map(most).astype(float)].head(MOST_ROWS)
    return table[["text"]].reset_index(drop=True), table["truth"].to_numpy(str)


def vectors_of(texts):
    return TextVector.fit(0, DEFAULT_TEXT_MODEL).transform(pd.Series(texts))


def umap_and_hdbscan(vectors):
    """Cluster with BERTopic's defaults, and give each stray to the nearest centre."""
    from umap import UMAP

    points = UMAP(n_neighbors=15, n_components=5, min_dist=0, metric="cosine", random_state=0).fit_transform(vectors)
    labels = HDBSCAN(min_cluster_size=10).fit_predict(points)
    centres = pd.DataFrame(vectors).groupby(labels).mean().drop(-1, errors="ignore")
    return np.where(labels >= 0, labels, pairwise_distances_argmin(vectors, centres))


def k_means(vectors, n_clusters):
    return KMeans(n_clusters, n_init=3, random_state=0).fit_predict(vectors)


def k_means_by_silhouette(vectors):
    tried = (k_means(vectors, count) for count in (2, 3, 4, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50))
    return max(tried, key=lambda labels: silhouette_score(vectors, labels))


def finding_classes(folder):
    columns = {}
    for title in SETS:
        X, truth = texts_of(folder, title)
        vectors, count = vectors_of(X["text"]), len(set(truth))
        found = {
            "UMAP and HDBSCAN": umap_and_hdbscan(vectors),
            "k-means, by the silhouette": k_means_by_silhouette(vectors),
            "**dimly**": dimly.WeakClustering("auto", embed=True).fit_predict(X),
            "k-means, told the number": k_means(vectors, count),
            "**dimly**, told the number": dimly.WeakClustering(count, embed=True).fit_predict(X),
        }
        columns[f"{title} ({count})"] = {name: adjusted_rand_score(truth, labels) for name, labels in found.items()}
    table = pd.DataFrame(columns)
    table["Mean"] = table.mean(axis=1)
    return markdown(["", *table], [[name, *map("{:.3f}".format, line)] for name, *line in table.itertuples()])


def finding_speed(folder):
    texts, truth = real_texts(MANY_ROWS, np.random.default_rng(0), folder)
    vectors, X, said = vectors_of(texts), pd.DataFrame({"text": texts}), []
    for title, find in {
        "dimly": lambda: dimly.WeakClustering("auto", embed=True).fit_predict(X),
        "UMAP and HDBSCAN": lambda: umap_and_hdbscan(vectors),
    }.items():
        start, labels = time.perf_counter(), find()
        said.append(
            f"{title} {time.perf_counter() - start:.0f} s, with an index of {adjusted_rand_score(truth, labels):.2f}"
        )
    return f"On {MANY_ROWS:,} short texts whose vectors are cached: {'; '.join(said)}."


if __name__ == "__main__":
    run_parts(finding_classes, finding_speed)
