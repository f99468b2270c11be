"""Labels and their confidence, with no exact label: `python -m benchmarks.confidence DATA [PATTERN]`."""

import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import pandas as pd

import dimly
from benchmarks import judges, rules
from benchmarks.common import credit, markdown, publish, read, votes_by_class
from benchmarks.sweep import votes_on

KINDS = {
    "Panels of language models": [f"judges_{name}" for name in judges.SETS],
    "Crowds": ["bluebirds", "rte", "dog", "web", "music"],
    "One language model, with the texts": [
        f"llm_{name}{more}" for name in ("requests", "warming") for more in ("", " scored")
    ],
    "Rules, with the features": [f"rules_{name}" for name in rules.SETS],
    "One simulated voter, 77 classes of 6": ["text_banking77 6"],
    "The same, of 20": ["text_banking77 20"],
}


def loaded(folder, name):
    """X, y, the votes as a wide table, and the truth."""
    name, _, option = name.partition(" ")
    table, X, scores = read(folder, name), None, None
    if name.startswith("rules_"):
        one = rules.RuleSet(folder, name.removeprefix("rules_"))
        return one.X, one.rules, one.fired, one.truth
    if name.startswith("text_"):
        table = table.sample(frac=1, random_state=0).groupby("truth").head(int(option)).reset_index(drop=True)
        numbers, classes = pd.factorize(table["truth"])
        table["s_voter"] = classes[votes_on(numbers, [0.76], np.random.default_rng(0))[:, 0]]
    votes = table.filter(regex="^s_")
    if not votes.shape[1]:
        cast = read(folder, f"{name}.votes").astype({"label": str}).drop_duplicates(["row", "annotator"])
        votes = cast.pivot(index="row", columns="annotator", values="label")
        table, votes = table.iloc[votes.index], votes.reset_index(drop=True)
    if name.startswith(("text_", "llm_")):
        X, scores = table[["text"]], table[["p_gpt4o"]].to_numpy() if option == "scored" else None
    return X, dimly.votes(votes, confidence=scores), votes, table["truth"].astype(str).to_numpy(str)


def measured(folder, name):
    X, y, votes, truth = loaded(folder, name)
    model = dimly.WeakClassifier().fit(X, y)
    posterior, classes = model.posterior_, model.classes_
    loss = -np.log((posterior * (classes == truth[:, None])).sum(axis=1).clip(1e-15)).mean()
    majority = credit(votes_by_class(votes, classes), classes, truth).mean()
    found = (
        majority,
        credit(posterior, classes, truth).mean(),
        posterior.max(axis=1).mean(),
        loss / np.log(len(classes)),
    )
    print(*(f"{value:.3f}" for value in found), name, flush=True)
    return found


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    kinds, lines = [kind for kind in KINDS if re.search("".join(sys.argv[2:]), kind)], []
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for kind, results in [(kind, pool.map(partial(measured, sys.argv[1]), KINDS[kind])) for kind in kinds]:
            majority, accuracy, confidence, loss = np.transpose(list(results))
            gaps = confidence - accuracy
            means = (f"{one.mean():.3f}" for one in (majority, accuracy, confidence))
            lines.append([kind, len(gaps), *means, f"{gaps.min():+.2f} to {gaps.max():+.2f}", np.sum(loss > 1)])
    header = [
        "Labels from",
        "Sets",
        "Majority, or as given",
        "dimly",
        "Its confidence",
        "Confidence less accuracy",
        "Log loss worse than a guess",
    ]
    print(text := markdown(header, lines))
    if len(kinds) == len(KINDS):
        publish("confidence", text)
