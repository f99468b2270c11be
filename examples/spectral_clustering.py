"""The slides' Classification Spectral Clustering: each row's entropy, a balance, and eq. 25."""

from sklearn.datasets import make_moons
from sklearn.metrics import adjusted_rand_score

import dimly

X, truth = make_moons(300, noise=0.07, random_state=0)
model = dimly.WeakClustering(2, model="laplacian", principle="min_entropy").fit(X)
print(f"Agreement with the two moons: {adjusted_rand_score(truth, model.labels_):.2f}")
