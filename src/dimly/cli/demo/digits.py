"""Four simulated weak sources on scikit-learn's digits."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from dimly.jobs.keys import Toml

PARENTS = {"low": ["0", "1", "2", "3", "4"], "high": ["5", "6", "7", "8", "9"]}
N_TEST, N_COARSE, N_CANDIDATES, N_BAGS, BAG_SIZE = 600, 100, 30, 3, 120
SOURCES: dict[str, Toml] = {
    "1 exact label a class": {"kind": "labels", "column": "label"},
    f"{N_COARSE} coarse labels (low or high)": {"kind": "coarse", "column": "half", "parents": PARENTS},
    f"{N_CANDIDATES} sets of 5 candidates": {"kind": "candidates", "column": "maybe"},
    f"class counts of {N_BAGS} bags of {BAG_SIZE}": {"kind": "counts", "file": "counts.csv"},
}


def simulate(seed: int) -> tuple[Any, Any, Any, Any]:
    """The training rows with their weak labels, the bags' counts, the test rows, and the training rows' truth."""
    rng = np.random.default_rng(seed)
    pixels, digits = load_digits(return_X_y=True)
    order = rng.permutation(len(digits))
    images = pd.DataFrame(pixels[order].astype(int)).add_prefix("pixel_")
    images.insert(0, "id", [f"d{i:04}" for i in order])
    test = images[:N_TEST].assign(digit=digits[order][:N_TEST])
    train = images[N_TEST:]
    truth = digits[order][N_TEST:]
    label, half, maybe, bag = np.full((4, len(truth)), "", dtype=object)
    exact = np.unique(truth, return_index=True)[1]
    label[exact] = truth[exact]
    rest = rng.permutation(np.setdiff1d(np.arange(len(truth)), exact))
    coarse, ambiguous, others = np.split(rest, [N_COARSE, N_COARSE + N_CANDIDATES])
    half[coarse] = np.where(truth[coarse] < 5, "low", "high")
    for row in ambiguous:
        wrong = rng.choice(np.delete(np.arange(10), truth[row]), 4, replace=False)
        maybe[row] = "|".join(map(str, sorted([truth[row], *wrong])))
    bagged = others[: N_BAGS * BAG_SIZE]
    bag[bagged] = [f"bag{i // BAG_SIZE + 1}" for i in range(len(bagged))]
    counts = pd.crosstab(pd.Series(bag[bagged], name="bag"), truth[bagged]).rename(columns=str).reset_index()
    weak = pd.DataFrame({"id": train["id"], "label": label, "half": half, "maybe": maybe, "bag": bag})
    return weak.join(train.drop(columns="id")), counts, test, truth
