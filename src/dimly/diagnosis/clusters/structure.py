"""Whether clusters lie further apart than parts of noise would, and whether their number suits the rows."""

import numpy as np
from sklearn.decomposition import PCA

from dimly.arrays import Array
from dimly.models.communities import Communities

# Clusters are real if they part under this share of the neighbours that as many parts of noise do.
_REAL = 0.6
# Another number of clusters is advised if its silhouette is higher by this share, and by this much at least.
_BETTER_SHARE, _BETTER = 0.15, 0.015
_AXES = 50


def structure_in_words(communities: Communities, labels: Array) -> tuple[str, str, list[str]]:
    """Return a status, a headline and the figures behind it."""
    noise, n_clusters = Communities(_noise_like(communities.points)), len(np.unique(labels))

    def cuts(partition: Array) -> tuple[float, float]:
        return communities.cut(partition), noise.cut(noise.of_count(len(np.unique(partition))))

    (cut, cut_in_noise), silhouette, best = cuts(labels), communities.silhouette(labels), communities.best()
    figures = [
        f"{1 - cut:.1%} of the rows' nearest neighbours share their cluster; in noise {1 - cut_in_noise:.1%} would.",
        f"The silhouette is {silhouette:.2f}, on a scale from -1 to 1.",
    ]
    is_better = communities.silhouette(best) > silhouette + max(_BETTER_SHARE * abs(silhouette), _BETTER)
    if is_better and (n_best := best.max() + 1) not in (1, n_clusters) and _is_real(*cuts(best)):
        problem = "too few: some fall into parts" if n_best > n_clusters else "too many: some belong together"
        return "caution", f"Take care: the clusters are {problem}. Left to choose, dimly finds about {n_best}.", figures
    if not _is_real(cut, cut_in_noise):
        return (
            "caution",
            "Take care: the clusters lie hardly further apart than parts of noise, so their boundaries are arbitrary.",
            figures,
        )
    return "good", f"The clusters are compact: {figures[0]}", figures[1:]


def _is_real(cut: float, cut_in_noise: float) -> bool:
    return cut <= _REAL * cut_in_noise + 1e-9


def _noise_like(points: Array) -> Array:
    """Return uniform points with the same spread along the main axes (Tibshirani, Walther and Hastie, 2001)."""
    points = np.unique(points, axis=0)
    spread = np.sqrt(PCA(min(_AXES, *points.shape), random_state=0).fit(points).explained_variance_)
    return np.asarray(np.random.default_rng(0).random((len(points), len(spread))) * spread)
