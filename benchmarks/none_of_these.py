"""Traffic with rows that fit no class: `python -m benchmarks.none_of_these DATA`."""

import sys
import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import dimly
from benchmarks.common import markdown, publish, read
from dimly.features.vectors import TextVector

SETS = ["sofmattress", "clinc150", "banking77"]
NONE = "none"


def rows_of(folder, name, has_none=True):
    """Up to 20 examples of each real class, and then the traffic in random order."""
    table = read(folder, f"open_{name}")
    examples = table[(table["split"] == "train") & (table["truth"] != NONE)]
    examples = examples.sample(frac=1, random_state=0).groupby("truth").head(20)
    traffic = table[table["split"] == "test"].sample(frac=1, random_state=0).head(2000)
    return pd.concat([examples, traffic[has_none | (traffic["truth"] != NONE)]], ignore_index=True), len(examples)


def ours(table, n_examples, n_checks, other=NONE):
    truth, first = table["truth"], n_examples + n_checks
    y = dimly.labels(truth.where(table.index < n_examples), representative=False, name="examples")
    if n_checks:
        y += dimly.labels(truth.where(table.index.isin(range(n_examples, first))), name="checks")
    model = dimly.WeakClassifier(embed=True, other=other).fit(table[["text"]], y)
    return np.mean((model.classes_[model.posterior_.argmax(axis=1)] == truth)[first:])


def thresholded(table, n_examples, n_checks):
    """The threshold is the best one on the checks, or else the tenth percentile of held-out examples."""
    vectors = TextVector.fit(0, dimly.features.text_models.DEFAULT_TEXT_MODEL).transform(table["text"])
    truth, model = table["truth"].to_numpy(str), LogisticRegression(C=20, max_iter=500)
    probabilities = model.fit(vectors[:n_examples], truth[:n_examples]).predict_proba(vectors)

    def is_right(cut):
        return np.where(probabilities.max(axis=1) < cut, NONE, model.classes_[probabilities.argmax(axis=1)]) == truth

    if n_checks:
        cut = max(np.linspace(0, 1, 101), key=lambda one: is_right(one)[n_examples:][:n_checks].mean())
    else:
        held_out = cross_val_predict(model, vectors[:n_examples], truth[:n_examples], method="predict_proba")
        cut = np.quantile(held_out.max(axis=1), 0.1)
    return is_right(cut)[n_examples + n_checks :].mean()


def cost(table, n_examples, n_checks):
    return ours(table, n_examples, n_checks, None) - ours(table, n_examples, n_checks)


def line(folder, title, way, n_checks, has_none=True):
    values = [way(*rows_of(folder, name, has_none), n_checks) for name in SETS]
    print(found := [title, n_checks, *(f"{value:.3f}" for value in (*values, np.mean(values)))], flush=True)
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ways = {"dimly, with `other=`": ours, "Logistic regression with a threshold": thresholded}
    lines = [line(sys.argv[1], title, way, n_checks) for n_checks in (0, 50, 200) for title, way in ways.items()]
    lines += [line(sys.argv[1], "What `other=` costs where no row needs it", cost, n, False) for n in (0, 100)]
    publish("none_of_these", markdown(["Method", "Checks", *SETS, "Mean"], lines))
