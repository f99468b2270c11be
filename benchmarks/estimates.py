"""What 500 checks are worth for a logistic coefficient: `python -m benchmarks.estimates DATA [TRIALS]`."""

import sys
import warnings

import numpy as np
import pandas as pd
from ppi_py import ppi_logistic_ci
from sklearn.linear_model import LogisticRegression

import dimly
from benchmarks.common import markdown, publish, read

SETS = {"llm_requests": ("polite", "hedge"), "llm_warming": ("agrees", "affirming")}
CHECKS = 500


def trial(table, outcome, covariate, seed):
    """Each method's interval for the covariate's coefficient."""
    is_checked = np.random.default_rng(seed).permutation(len(table)) < CHECKS
    y = dimly.votes(table[["s_gpt4o"]], confidence=table[["p_gpt4o"]].set_axis(["s_gpt4o"], axis=1))
    y += dimly.labels(table["truth"].where(is_checked))
    diagnosis = dimly.diagnose(dimly.WeakClassifier().fit(table[["text"]], y), table[["text"]], y)
    found = diagnosis.regression(f"I(label == '{outcome}') ~ {covariate}", table, family="logistic").loc[covariate]
    X = np.column_stack([np.ones(len(table)), table[covariate]])
    truth, said = ((table[name] == outcome).to_numpy(dtype=float) for name in ("truth", "s_gpt4o"))
    theirs = ppi_logistic_ci(
        X[is_checked], truth[is_checked], said[is_checked], X[~is_checked], said[~is_checked], alpha=0.05, coord=1
    )
    return [
        ("The checks alone", found["checks_lower"], found["checks_upper"]),
        ("ppi_py, on the language model's labels", theirs[0][1], theirs[1][1]),
        ("dimly", found["lower"], found["upper"]),
    ]


def lines_for(folder, name, n_trials):
    table, (outcome, covariate) = read(folder, name), SETS[name]
    true = LogisticRegression(C=np.inf).fit(table[[covariate]], table["truth"] == outcome).coef_[0, 0]
    runs = [line for seed in range(n_trials) for line in trial(table, outcome, covariate, seed)]
    runs = pd.DataFrame(runs, columns=["method", "lower", "upper"])
    runs = runs.assign(width=runs["upper"] - runs["lower"], held=(runs["lower"] <= true) & (true <= runs["upper"]))
    means = runs.groupby("method", sort=False).mean()
    worth = (means["width"].iloc[0] / means["width"]) ** 2
    lines = [
        [name, one.Index, f"{one.width:.3f}", f"{worth[one.Index]:.2f}", f"{one.held:.0%}"]
        for one in means.itertuples()
    ]
    print(*lines, sep="\n", flush=True)
    return lines


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    lines = [line for name in SETS for line in lines_for(sys.argv[1], name, int((sys.argv[2:] or [30])[0]))]
    publish("estimates", markdown(["Set", "Method", "Mean width", "A check is worth", "Covered"], lines))
