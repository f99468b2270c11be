"""Test whether clusters are better separated than clusters of uniform noise, and whether their number is right."""

import numpy as np
from sklearn.decomposition import PCA

from dimly.arrays import Array
from dimly.models.communities import Communities

# Clusters are real if they cut at most this fraction of the neighbour links that as many clusters of noise cut.
_MAX_CUT_RATIO = 0.6
# Another number of clusters is advised if its silhouette is higher by this share, and by this much at least.
_MIN_RELATIVE_GAIN, _MIN_GAIN = 0.15, 0.015
# The most principal axes along which the noise imitates the data.
_MAX_AXES = 50


def judge_clusters(communities: Communities, labels: Array) -> tuple[str, str, list[str]]:
    """Judge the clusters in `labels`, and return a status, a headline and the supporting findings.

    The status is "caution" if another number of clusters has a clearly higher silhouette, or if the clusters are hardly
    better separated than those of uniform noise. Otherwise it is "good".
    """
    noise, n_clusters = Communities(_noise_like(communities.points)), len(np.unique(labels))

    def cuts(partition: Array) -> tuple[float, float]:
        """Return the share of neighbour links that `partition` cuts, and that for as many clusters of noise."""
        return communities.cut_share(partition), noise.cut_share(noise.with_n_clusters(len(np.unique(partition))))

    (cut, cut_in_noise), silhouette, best = cuts(labels), communities.silhouette(labels), communities.best()
    figures = [
        f"{1 - cut:.1%} of the rows' nearest neighbours are in the same cluster, "
        f"against {1 - cut_in_noise:.1%} in random data.",
        f"The silhouette is {silhouette:.2f}, on a scale from -1 to 1.",
    ]
    is_better = communities.silhouette(best) > silhouette + max(_MIN_RELATIVE_GAIN * abs(silhouette), _MIN_GAIN)
    if is_better and (n_best := best.max() + 1) not in (1, n_clusters) and _beats_noise(*cuts(best)):
        problem = "too few: some should be split" if n_best > n_clusters else "too many: some should be merged"
        return "caution", f"Take care: the clusters are {problem}. Left to choose, dimly finds about {n_best}.", figures
    if not _beats_noise(cut, cut_in_noise):
        return (
            "caution",
            "Take care: the clusters are hardly more distinct than in random data, so their boundaries are arbitrary.",
            figures,
        )
    return "good", f"The clusters are compact: {figures[0]}", figures[1:]


def _beats_noise(cut: float, cut_in_noise: float) -> bool:
    """Return whether the clusters cut clearly fewer edges of the neighbour graph than clusters of noise do."""
    return cut <= _MAX_CUT_RATIO * cut_in_noise + 1e-9


def _noise_like(points: Array) -> Array:
    """Return uniform random points whose spread along each principal axis is proportional to that of `points`.

    This is the reference distribution of the gap statistic (Tibshirani, Walther and Hastie, 2001).
    """
    points = np.unique(points, axis=0)
    spread = np.sqrt(PCA(min(_MAX_AXES, *points.shape), random_state=0).fit(points).explained_variance_)
    return np.asarray(np.random.default_rng(0).random((len(points), len(spread))) * spread)
