"""Does the verdict flatter? Run it with `python -m benchmarks.honesty DATA [PART]...`.

The worthless fits and the noisy source are simulated. The rules, the judges and the districts are real.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import numpy as np
import pandas as pd

import dimly
from benchmarks.accuracy.real import margins_of
from benchmarks.common import flipped, markdown, publish, tally

N_ROWS = 200
WORTHLESS = {
    "exact labels": lambda truth, bags, rng: dimly.labels(truth),
    "noisy labels": lambda truth, bags, rng: dimly.labels(truth, noise="estimate"),
    "one vote a row": lambda truth, bags, rng: dimly.votes({j: np.where(bags % 3 == j, truth, None) for j in range(3)}),
    "three voters": lambda truth, bags, rng: dimly.votes(np.column_stack([flipped(truth, 0.2, rng) for _ in range(3)])),
    "rules": lambda truth, bags, rng: dimly.rules(
        {k: np.where((truth == k) & (bags % 2), k, None) for k in set(truth)}
    ),
    "candidates": lambda truth, bags, rng: dimly.candidates([{k, rng.integers(truth.max() + 1)} for k in truth]),
    "soft labels": lambda truth, bags, rng: dimly.soft(rng.dirichlet([1] * (truth.max() + 1), len(truth))),
    "positives": lambda truth, bags, rng: dimly.positives((truth == 0) & (bags % 2 == 0), prior=np.mean(truth == 0)),
    "counts": lambda truth, bags, rng: dimly.counts(bags, tally(bags, truth)),
    "presence": lambda truth, bags, rng: dimly.presence(
        bags, pd.Series((truth == 0) & (rng.random(len(truth)) < 0.4)).groupby(bags).any()
    ),
}


def worthless_fit(kind, repeats, seed):
    rng = np.random.default_rng([seed, repeats, list(WORTHLESS).index(kind)])
    X = rng.normal(size=(N_ROWS, 6))
    truth = rng.integers(2 + seed % 2, size=N_ROWS)
    bags = np.arange(N_ROWS) // 4
    if repeats:
        X[-N_ROWS // 10 :], truth[-N_ROWS // 10 :] = X[: N_ROWS // 10], truth[: N_ROWS // 10]
    y = WORTHLESS[kind](truth, bags, rng)
    return dimly.diagnose(dimly.WeakClassifier().fit(X, y), X, y).judgement.status == "good"


def worthless(pool, folder):
    cases = list(product(WORTHLESS, (0, 1), range(10)))
    good = pd.Series(pool.map(worthless_fit, *zip(*cases, strict=True)), [case[0] for case in cases])
    called = ", ".join(f"{count} with {kind}" for kind, count in good.groupby(level=0).sum().items() if count)
    return (
        f"Of {len(good)} default fits on pure noise, with ten kinds of evidence and half of them with a tenth of the "
        f"rows repeated, {good.sum()} are called good{': ' * bool(called)}{called}."
    )


def noisy_fit(signal, rate, seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(3, size=500)
    X = signal * np.eye(3, 5)[truth] + rng.normal(size=(500, 5))
    given = flipped(truth, rate, rng)
    model = dimly.WeakClassifier().fit(X, dimly.labels(given, noise="estimate"))
    return [np.mean(labels == truth) for labels in (model.predict(X), given, model.posterior_.argmax(axis=1))]


def noisy(pool, folder):
    lines, rates = [], (0.02, 0.15, 0.3)
    for title, signal in (("weak", 0.4), ("fair", 1.2), ("strong", 3)):
        runs = [np.mean(list(pool.map(noisy_fit, [signal] * 3, [rate] * 3, range(3))), axis=0) for rate in rates]
        alone, given, ours = np.transpose(runs)
        lines.append([f"dimly's, with {title} features ({alone.mean():.2f} alone)", *(f"{one:.3f}" for one in ours)])
    return markdown(["Labels as given", *(f"{one:.3f}" for one in given)], lines)


def districts(pool, folder):
    lines = []
    for name in ("eco_census", "eco_reg", "eco_senc"):
        people, outcomes, rates = margins_of(folder, name)
        X, groups = dimly.from_margins(people)
        y = dimly.counts(groups, outcomes)
        table = dimly.diagnose(dimly.WeakClassifier().fit(X, y), X, y).shares("kind")
        table["true"] = ((rates * people.to_numpy()[:, :, None]).sum(axis=0) / people.sum().to_numpy()[:, None]).ravel()
        table = table[table["class"] != "no"]
        widths = (f"{(table[f'{side}upper'] - table[f'{side}lower']).mean():.3f}" for side in ("", "bound_"))
        lines.append([name, f"{table['true'].between(table['lower'], table['upper']).sum()} of {len(table)}", *widths])
    return markdown(["Set", "True rates in the range", "Its mean width", "The bounds' mean width"], lines)


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as processes:
        for part in (districts, noisy, worthless):
            if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
                print(text := part(processes, sys.argv[1]), flush=True)
                publish(part.__name__, text)
