"""Simulated voters on real rows, beside the votes as given: `python -m benchmarks.sweep DATA [PATTERN]`.

A cell fails where dimly's labels trail the majority, or the one voter, by over two points and their sampling error.
"""

import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np
import pandas as pd

import dimly
from benchmarks.common import features, markdown, publish, read


class Cell(NamedTuple):
    rows: str
    n_classes: int
    each: int
    is_uneven: bool
    voters: str

    def __str__(self):
        return f"{self.rows}, {self.n_classes} {'uneven ' * self.is_uneven}classes of {self.each}, {self.voters}"


# Each voter is right with a chance, and otherwise names any class. "neighbour" names the next one instead.
PANELS = {
    "one good voter": [0.95],
    "one fair voter": [0.72],
    "one voter who names the neighbour": ["neighbour"],
    "three voters": [0.8, 0.65, 0.5],
    "five, two of them copies": [0.8, 0.7, 0.5, "copy", "copy"],
    "five, one of them adversarial": [0.8, 0.7, 0.7, 0.6, "adversary"],
    "a crowd of 40": [0.5, 0.6, 0.7, 0.9] * 10,
    "a crowd of 40, 14 of them constant": [0.7, 0.85] * 13 + ["constant"] * 14,
}
SHAPES = [("texts", k, n) for k, n in ((2, 5), (2, 200), (5, 20), (20, 5), (20, 50), (77, 6), (200, 5))]
SHAPES += [("digits", 3, 10), ("digits", 10, 100), ("adult", 2, 200), ("no features", 2, 50), ("no features", 50, 5)]
CELLS = [
    Cell(*shape, is_uneven, voters)
    for shape, is_uneven, voters in product(SHAPES, (False, True), PANELS)
    if shape[0] != "no features" or len(PANELS[voters]) > 1
]


@cache
def pool_of(folder, rows):
    if rows == "digits":
        return pd.DataFrame(features(table := read(folder, "pendigits"))), table["truth"]
    if rows == "adult":
        return (table := read(folder, "adult")).drop(columns=["truth", "split"]), table["truth"]
    table = pd.concat([read(folder, "text_banking77"), read(folder, "open_clinc150").query("truth != 'none'")])
    return table[["text"]].reset_index(drop=True), table["truth"].reset_index(drop=True)


def votes_on(truth, panel, rng):
    """By row and voter, with -1 for no vote. In a crowd, five voters see each row."""
    n_classes, columns = truth.max() + 1, []
    for voter in panel:
        is_right = rng.random(len(truth)) < (voter if isinstance(voter, float) else 0.75)
        kinds = {
            "neighbour": np.where(is_right, truth, (truth + 1) % n_classes),
            "adversary": (truth + 1) % n_classes,
            "constant": 0 * truth,
            "copy": columns[-1] if columns else None,
        }
        columns.append(kinds.get(voter, np.where(is_right, truth, rng.integers(n_classes, size=len(truth)))))
    seen = rng.random((len(truth), len(panel))).argsort(axis=1) < 5
    return np.where(seen, np.transpose(columns), -1)


def dawid_and_skene(votes, n_classes):
    """The plain EM, from the majority."""
    row, voter = np.nonzero(votes >= 0)
    given, belief = votes[row, voter], (votes[:, :, None] == np.arange(n_classes)).sum(axis=1) * 1.0
    for _ in range(30):
        belief /= belief.sum(axis=1, keepdims=True)
        tables = np.full((votes.shape[1], n_classes, n_classes), 1e-3)
        np.add.at(tables, (voter, given), belief[row])
        logs = np.tile(np.log(belief.mean(axis=0) + 1e-9), (len(votes), 1))
        np.add.at(logs, row, np.log(tables / tables.sum(axis=1, keepdims=True))[voter, given])
        belief = np.exp(logs - logs.max(axis=1, keepdims=True))
    return belief.argmax(axis=1)


def compared(X, truth, votes):
    """The accuracy of dimly, the majority and Dawid and Skene; the first gap's error; and dimly's confidence."""
    classes = list(range(truth.max() + 1))
    posterior = dimly.WeakClassifier().fit(X, dimly.votes(votes, missing=-1, classes=classes)).posterior_
    tally = (votes[:, :, None] == classes).sum(axis=1)
    best = tally == tally.max(axis=1, keepdims=True)
    ours, majority = posterior.argmax(axis=1) == truth, best[np.arange(len(truth)), truth] / best.sum(axis=1)
    plain = np.mean(dawid_and_skene(votes, len(classes)) == truth)
    error = 2 * np.std(ours - majority) / np.sqrt(len(truth))
    return ours.mean(), majority.mean(), plain, error, posterior.max(axis=1).mean()


def measured(folder, cell):
    rng = np.random.default_rng(CELLS.index(cell))
    X, names = pool_of(folder, cell.rows)
    shares = np.geomspace(1, 0.1 if cell.is_uneven else 1, cell.n_classes)
    sizes = np.maximum(np.round(cell.each * shares / shares.mean()), 2).astype(int)
    chosen = rng.choice(np.sort(names.unique()), cell.n_classes, replace=False)
    parts = [rng.permutation(np.flatnonzero(names == name))[:size] for name, size in zip(chosen, sizes, strict=True)]
    truth = np.repeat(np.arange(cell.n_classes), list(map(len, parts)))
    X = None if cell.rows == "no features" else X.iloc[np.concatenate(parts)].reset_index(drop=True)
    found = compared(X, truth, votes_on(truth, PANELS[cell.voters], rng))
    print(
        *(f"{value:.3f}" for value in found), "FAILS" * int(found[1] - found[0] > max(0.02, found[3])), cell, flush=True
    )
    return found


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    cells = [cell for cell in CELLS if re.search("".join(sys.argv[2:]), str(cell))]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        results = list(pool.map(partial(measured, sys.argv[1]), cells))
    table = pd.DataFrame(results, columns=["dimly", "majority", "plain", "error", "confidence"])
    margin = table["error"].clip(0.02)
    table = table.assign(
        fails=table["majority"] - table["dimly"] > margin, trails=table["plain"] - table["dimly"] > margin
    )
    lines = [
        [
            name,
            len(own),
            *(f"{own[one].mean():.3f}" for one in ("dimly", "confidence", "majority", "plain")),
            *own[["fails", "trails"]].sum(),
        ]
        for name, own in table.groupby(np.array([cell.voters for cell in cells]), sort=False)
    ]
    header = [
        "Voters",
        "Cells",
        "dimly",
        "Its confidence",
        "Majority, or as given",
        "Dawid and Skene",
        "Cells below the majority",
        "Below Dawid and Skene",
    ]
    behind = [
        f"- {cell}: {one.dimly:.3f}, against {one.majority:.3f} (majority) and {one.plain:.3f} (Dawid and Skene)"
        for cell, one in zip(cells, table.itertuples(), strict=True)
        if one.fails or one.trails
    ]
    print(text := "\n".join([markdown(header, lines), "", *behind]))
    if cells == CELLS:
        publish("sweep", text)
