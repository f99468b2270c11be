"""The slides' Laplacian-regularised label proportions, from two simulated bags."""

import numpy as np
import pandas as pd
from sklearn.datasets import make_moons

import dimly

X, truth = make_moons(300, noise=0.07, random_state=0)
bags = np.where(np.random.default_rng(0).random(300) < 0.25 + 0.5 * truth, "mostly lower", "mostly upper")
shares = pd.crosstab(bags, truth, normalize="index")
model = dimly.WeakClassifier("laplacian", "min_entropy").fit(X, dimly.proportions(bags, shares))
print(f"Accuracy from the shares of two bags: {model.score(X, truth):.2f}")
