"""Data, folds, plain baselines, and the tables in the docs."""

import argparse
import os
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import dimly

DOCS = Path(__file__).parent.parent / "docs"


def read(folder, name):
    path = Path(folder) / f"{name}.parquet"
    return pd.read_parquet(path) if path.exists() else pd.read_csv(path.with_suffix(".csv"))


def features(table):
    return table.filter(regex=r"^x\d+$").to_numpy(dtype=float)


def folds_of(n_units):
    return np.random.default_rng(0).permutation(n_units) % 5


def labelled(folder, name):
    """X and the true classes, as numbers."""
    if name in ("digits", "breast_cancer"):
        return (load_digits if name == "digits" else load_breast_cancer)(return_X_y=True)
    table = read(folder, name)
    X = table.drop(columns=["truth", "split"]) if name == "adult" else features(table)
    return X, pd.factorize(table["truth"], sort=True)[0]


def train_and_test(folder, name):
    """`adult` has its own split; of the others, the first fold is the test set."""
    X, truth = labelled(folder, name)
    test = (read(folder, name)["split"] != "train").to_numpy() if name == "adult" else folds_of(len(truth)) == 0
    return X[~test], truth[~test], X[test], truth[test]


def standardised(train, *others):
    """Numeric matrices for the peers, which take no categories."""
    scaler = StandardScaler()
    if isinstance(train, pd.DataFrame):
        scaler = make_column_transformer(
            (scaler, make_column_selector(dtype_include="number")),
            remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        )
    return [scaler.fit_transform(train), *(scaler.transform(other) for other in others)]


def logistic():
    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))


def flipped(truth, rate, rng, neighbour=False):
    """Simulated noise: a wrong class at random, or always the next one. With two classes, that hits only class 1."""
    n_classes = truth.max() + 1
    wrong = (truth + (1 if neighbour else rng.integers(1, n_classes, len(truth)))) % n_classes
    exposed = truth == 1 if neighbour and n_classes == 2 else True
    return np.where((rng.random(len(truth)) < rate) & exposed, wrong, truth)


def tally(groups, truth):
    return pd.crosstab(pd.Series(groups, name="group"), truth)


def markdown(header, lines):
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in [header, ["---"] * len(header), *lines])


def publish(name, text):
    """Put `text` between the `<!-- name -->` markers, on the page that has them."""
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.DOTALL)
    (path,) = (page for page in DOCS.glob("*.md") if pattern.search(page.read_text()))
    path.write_text(pattern.sub(lambda match: f"{match[1]}\n{text.strip()}\n\n{match[2]}", path.read_text()))


def run_parts(*parts):
    """Run the parts that the command line names after DATA, or else all, and publish each under its name."""
    warnings.simplefilter("ignore")
    folder, *wanted = sys.argv[1:]
    for part in parts:
        if part.__name__ in wanted or not wanted:
            print(text := part(folder), flush=True)
            publish(part.__name__, text)


def fifty_labels(truth, seed, count=50):
    chosen = np.random.default_rng(seed).choice(len(truth), count, replace=False)
    return dimly.labels(np.where(np.isin(np.arange(len(truth)), chosen), truth, None))


@cache
def crowd(folder, name):
    """Return a crowd's votes as a table of text, by row and annotator, and the true class of each of its rows."""
    cast = read(folder, f"{name}.votes").astype({"label": str}).drop_duplicates(["row", "annotator"])
    votes = cast.pivot(index="row", columns="annotator", values="label")
    return votes.reset_index(drop=True), read(folder, name)["truth"].astype(str).to_numpy(str)[votes.index]


def thinned(votes, count, rng):
    """Return the table with each row's first `count` votes, in a random order."""
    order = np.where(votes.notna(), rng.random(votes.shape), 2)
    return votes.where(order.argsort(axis=1).argsort(axis=1) < count)


def votes_by_class(table, classes):
    return np.column_stack([(table == label).fillna(False).sum(axis=1) for label in classes])


def credit(scores, classes, truth):
    """Whether each row's likeliest class is right. A tie gets its expected credit."""
    best = scores >= scores.max(axis=1, keepdims=True) - 1e-9
    return (best * (np.asarray(classes) == truth[:, None])).sum(axis=1) / best.sum(axis=1)


def run_table(name, cell, sets, methods):
    """A line for each method and a column for each set, from `cell(folder, set, method)`. A whole run is published."""
    parser = argparse.ArgumentParser()
    parser.add_argument("data", help="the folder of data sets")
    parser.add_argument("--only", default="", help="a pattern for the methods to run; leaves the docs alone")
    options, lines = parser.parse_args(), []
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        chosen = [method for method in methods if re.search(options.only, method)]
        for method, cells in [
            (method, [pool.submit(cell, options.data, one, method) for one in sets]) for method in chosen
        ]:
            values = [one.result() for one in cells]
            lines.append([method, *(f"{value:.3f}" for value in (*values, np.mean(values)))])
            print(*lines[-1][1:], method, flush=True)
    if not options.only:
        publish(name, markdown(["", *sets, "Mean"], lines))
