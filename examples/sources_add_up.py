"""Four weak sources together come close to full supervision, on scikit-learn's digits.

The images are by E. Alpaydin and C. Kaynak (UCI). The weak labels are simulated from the true ones.
"""

import warnings

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import dimly

X, X_test, digits, test_digits = train_test_split(*load_digits(return_X_y=True), test_size=600, random_state=0)
rng, classes = np.random.default_rng(0), list(range(10))
exact_rows = np.unique(digits, return_index=True)[1]
other_rows = rng.permutation(np.setdiff1d(np.arange(len(X)), exact_rows))
coarse_rows, candidate_rows, bag_rows = np.split(other_rows[:490], [100, 130])

exact, halves, candidates, bags = np.full((4, len(X)), None)
exact[exact_rows] = digits[exact_rows]
halves[coarse_rows] = np.where(digits[coarse_rows] < 5, "low", "high")
for row in candidate_rows:
    candidates[row] = {digits[row], *rng.choice(np.delete(classes, digits[row]), 4, replace=False)}
bags[bag_rows] = np.repeat(["a", "b", "c"], 120)

sources = {
    "one exact label a class": dimly.labels(exact),
    "100 coarse labels (low or high)": dimly.coarse(halves, {"low": classes[:5], "high": classes[5:]}),
    "30 sets of five candidates": dimly.candidates(candidates),
    "class counts of three bags of 120": dimly.counts(bags, pd.crosstab(bags[bag_rows], digits[bag_rows])),
}
first, *others = sources.values()
# dimly warns that a source by itself leaves the classes undetermined, which is the point here.
warnings.simplefilter("ignore", dimly.DimlyWarning)
for name, y in (sources | {"all four together": sum(others, first), "every true label": digits}).items():
    model = dimly.WeakClassifier(effort="quick").fit(X, y)
    print(f"{name:35} {np.mean(model.predict(X_test) == test_digits):.3f}")
