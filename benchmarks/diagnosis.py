"""Does the diagnosis tell the truth? Run it with `python -m benchmarks.diagnosis DATA [PART]...`.

Weak labels are simulated, except the votes of `music` and `labelme`.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import spearmanr
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_predict

import dimly
from benchmarks.common import features, flipped, labelled, logistic, markdown, publish, read, tally, train_and_test
from benchmarks.judges import CROWDS, SETS, panel

RUNS = 300


def simulated_run(kind, rng):
    """A new population each run: its rows, its evidence, and the mean of its true probabilities."""
    n_rows = 400 if kind == "votes" else 1000
    X = rng.normal(size=(n_rows, 2))
    chance = expit(X @ rng.normal(0, 0.8, 2) + rng.uniform(*((-3.5, -2) if kind == "pooled tests" else (-1.5, 1.5))))
    truth = (rng.random(n_rows) < chance).astype(int)
    groups = np.argsort(np.argsort(X[:, 0] + 2 * rng.normal(size=n_rows))) // (8 if kind == "pooled tests" else 25)
    counts = tally(groups, truth)
    if kind == "pooled tests":
        found = pd.Series(rng.random(len(counts)) < np.where(counts[1] > 0, 0.95, 0.01), counts.index)
        return X, dimly.presence(groups, found, sensitivity=0.95, specificity=0.99), chance.mean()
    if kind == "votes":
        rates = rng.uniform(0.1, 0.35, (3, 2))
        votes = np.column_stack([np.where(rng.random(n_rows) < rate[truth], 1 - truth, truth) for rate in rates])
        return X, dimly.votes(votes), chance.mean()
    noise = 3 if kind == "noisy counts" else 0
    return X, dimly.counts(groups, counts + rng.normal(0, noise, counts.shape), noise_sd=noise), chance.mean()


def coverage(folder):
    lines = []
    for kind in ("pooled tests", "counts", "noisy counts", "votes"):
        hits, widths = [], []
        for run in range(RUNS):
            X, y, share = simulated_run(kind, np.random.default_rng(run))
            line = dimly.diagnose(dimly.WeakClassifier("linear", alpha=0.1).fit(X, y), X, y).shares().iloc[1]
            hits.append(line["lower"] <= share <= line["upper"])
            widths.append(line["upper"] - line["lower"])
        lines.append([f"{kind}, simulated", f"{np.mean(hits):.1%} of {RUNS} runs", f"{np.mean(widths):.3f}"])
    return markdown(["Evidence", "Covered", "Mean width"], [*lines, real_votes(folder)])


def real_votes(folder):
    hits, widths = [], []
    for votes, truth in (panel(folder, name) for name in SETS + CROWDS):
        model = dimly.WeakClassifier().fit(None, y := dimly.votes(votes))
        shares, true = dimly.diagnose(model, None, y).shares(), np.mean(truth[:, None] == model.classes_, axis=0)
        hits += list((shares["lower"] <= true) & (true <= shares["upper"]))
        widths += list(shares["upper"] - shares["lower"])
    return ["seven panels and two crowds", f"{np.mean(hits):.1%} of {len(hits)} classes", f"{np.mean(widths):.3f}"]


def suspects(folder):
    from cleanlab.rank import get_label_quality_scores

    lines = []
    for name in ("digits", "pendigits", "music", "labelme"):
        if name in ("music", "labelme"):
            table, votes = read(folder, name), read(folder, f"{name}.votes")
            counts = pd.crosstab(votes["row"], votes["label"])
            X = features(table)[: len(counts)]
            truth = np.searchsorted(counts.columns, table["truth"][: len(counts)])
            given = counts.to_numpy().argmax(axis=1)
            y = dimly.votes(votes, item="row", annotator="annotator", label="label")
        else:
            X, truth = labelled(folder, name)
            given = flipped(truth, 0.2, np.random.default_rng(0))
            y = None
        wrong, cells = given != truth, []
        for evidence in (dimly.labels(given, noise="estimate"), y):
            if evidence is None:
                cells.append("–")
                continue
            ranking = dimly.diagnose(dimly.WeakClassifier().fit(X, evidence), X, evidence).suspects["row"]
            cells.append(f"{wrong[ranking[: wrong.sum()].to_numpy(dtype=int)].mean():.3f}")
        quality = get_label_quality_scores(given, cross_val_predict(logistic(), X, given, method="predict_proba"))
        title = f"{name}, {'20% noise' if y is None else 'majority vote'}"
        lines.append([title, wrong.sum(), *cells, f"{wrong[np.argsort(quality)[: wrong.sum()]].mean():.3f}"])
    return markdown(["Set", "Errors", "dimly, from the labels", "dimly, from the votes", "cleanlab"], lines)


def learning_curve(data, seed, choose, rounds):
    """Test accuracy after each batch of ten labels, from two labels a class."""
    X, truth, test_X, test_truth = data
    order = np.random.default_rng(seed).permutation(len(truth))
    known = np.isin(np.arange(len(truth)), [order[truth[order] == k][:2] for k in range(10)])
    curve = []
    for _ in range(rounds):
        y = dimly.labels(np.where(known, truth, None))
        model = dimly.WeakClassifier("linear", alpha=0.1, unlabelled="ignore").fit(X, y)
        curve.append(model.score(test_X, test_truth))
        wanted = dimly.diagnose(model, X, y, budget=10).next["row"] if choose else order[~known[order]][:10]
        known[np.asarray(wanted, dtype=int)] = True
    return curve


def labelling(folder):
    lines = []
    for name in ("digits", "pendigits"):
        data = train_and_test(folder, name)
        random, chosen = (
            np.mean([learning_curve(data, seed, c, 19) for seed in range(5)], axis=0) for c in (False, True)
        )
        for labels in (100, 200):
            goal = random[(labels - 20) // 10]
            needed = 20 + 10 * np.interp(goal, np.maximum.accumulate(chosen), np.arange(19), right=np.inf)
            lines.append([name, f"{goal:.3f}", labels, f"{needed:.0f}", f"{needed / labels:.0%}"])
    return markdown(["Set", "Accuracy", "Random labels", "Labels by `.next`", "Ratio"], lines)


def ranking(folder):
    X, truth, test_X, test_truth = train_and_test(folder, "digits")
    rng = np.random.default_rng(0)
    bags = rng.permutation(len(truth)) // 16
    sources = {
        "candidates": dimly.candidates((rng.random((len(truth), 10)) < 0.4) | np.eye(10, dtype=bool)[truth]),
        "counts": dimly.counts(bags, tally(bags, truth)),
        "votes": dimly.votes(np.column_stack([flipped(truth, rate, rng) for rate in (0.3, 0.4, 0.5)])),
    }
    lines = []
    for kind, y in sources.items():
        models = [
            dimly.WeakClassifier(m, alpha=a).fit(X, y) for m in ("linear", "graph") for a in (30, 10, 3, 1, 0.1, 0.01)
        ]
        held_out = [dimly.diagnose(model, X, y).score.model for model in models]
        true = [-log_loss(test_truth, model.predict_proba(test_X)) for model in models]
        lines.append(f"{spearmanr(held_out, true)[0]:.2f} with {kind}")
    return (
        f"On digits, the held-out score ranks {len(models)} settings as their true log loss does. Spearman's "
        f"correlation is {', '.join(lines)}."
    )


def cost(folder):
    X, truth, _, _ = train_and_test(folder, "adult")
    bags = np.random.default_rng(0).permutation(len(truth)) // 64
    y = dimly.counts(bags, tally(bags, truth))
    start = time.perf_counter()
    model = dimly.WeakClassifier().fit(X, y)
    middle = time.perf_counter()
    assert len(dimly.diagnose(model, X, y).suspects)
    return (
        "On `adult` in bags of 64, the verdict and the suspects cost "
        f"{(time.perf_counter() - middle) / (middle - start):.0%} of the fit."
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in (coverage, suspects, labelling, ranking, cost):
        if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            text = part(sys.argv[1])
            print(text, flush=True)
            publish(part.__name__, text)
