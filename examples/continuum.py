"""The README's picture: the same rows at each degree of supervision. The weak labels are simulated."""

import sys

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment

import dimly

rng = np.random.default_rng(0)
COLOURS = np.array(["#2563a8", "#e08a1e", "#2e7d4f", "#9aa0a8"])


def spirals(n):
    truth, along = np.arange(n) % 3, rng.uniform(0.22, 1, n)
    angle = 2 * np.pi * truth / 3 + 3.6 * along
    return along[:, None] * np.column_stack([np.cos(angle), np.sin(angle)]) + rng.normal(0, 0.045, (n, 2)), truth


(X, truth), (test_X, test_truth) = spirals(450), spirals(3000)
rows, grey = np.arange(len(X)), np.full(len(X), 3)
bags = rng.permutation(len(X)) // 15
noisy = np.where(rng.random(len(X)) < 0.35, (truth + rng.integers(1, 3, len(X))) % 3, truth)
other = (truth + rng.integers(1, 3, len(X))) % 3
panels = {
    "No labels": (None, grey),
    "One label a class": (
        dimly.labels(np.where(rows < 3, truth, None)) + dimly.balance(dict.fromkeys(range(3), 1 / 3)),
        np.where(rows < 3, truth, 3),
    ),
    "Counts in random bags of 15": (dimly.counts(bags, pd.crosstab(pd.Series(bags, name="bag"), truth)), grey),
    "Two candidates a row": (dimly.candidates(list(zip(truth, other, strict=True))), np.where(rows % 2, truth, other)),
    "Labels, 35% of them wrong": (dimly.labels(noisy, noise=0.35), noisy),
    "Every label": (dimly.labels(truth), truth),
}
axis = np.linspace(-1.15, 1.15, 160)
grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
figure = Figure(figsize=(9, 6.6), layout="constrained")
for axes, (title, (y, shade)) in zip(figure.subplots(2, 3).flat, panels.items(), strict=True):
    model, names = dimly.WeakClustering(3).fit(X) if y is None else dimly.WeakClassifier().fit(X, y), np.arange(3)
    if y is None:
        # Clusters have no names, so each is scored as the class that it best matches.
        names = linear_sum_assignment(-pd.crosstab(model.labels_, truth))[1]
    regions = names[model.predict(grid)].reshape(len(axis), -1)
    axes.imshow(
        regions, extent=(-1.15, 1.15) * 2, origin="lower", cmap=ListedColormap(COLOURS[:3]), alpha=0.18, vmin=0, vmax=2
    )
    big = (shade < 3) & ((shade < 3).sum() < 10)
    axes.scatter(*X[::-1].T, c=COLOURS[shade][::-1], s=np.where(big, 130, 9)[::-1], linewidths=0)
    accuracy = np.mean(names[model.predict(test_X)] == test_truth)
    axes.set(title=f"{title}\naccuracy {accuracy:.1%}", xticks=[], yticks=[])
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "continuum.png", dpi=100)
