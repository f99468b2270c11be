"""Voters on real rows, beside the votes as given: `python -m benchmarks.sweep DATA [PATTERN]`.

A cell fails where dimly's labels trail the majority, or where checks make them worse, by over two points and by over
their sampling error. All voters are simulated, but for the thinned crowds.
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
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

import dimly
from benchmarks.common import crowd, features, markdown, publish, read, standardised, thinned


class Cell(NamedTuple):
    rows: str
    n_classes: int
    each: int
    is_uneven: bool
    voters: str

    def __str__(self):
        if self.rows in CROWDS:
            return f"{self.rows}, {self.voters}"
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
# These cells are also fitted with checks. A crowd's row keeps a number of votes within the limits.
SPARSE = {"one to three votes a row": (1, 3), "two votes a row": (2, 2)}
ON_HARD_ROWS = {"a perfect voter, on the hard rows": [1.0], "two fair voters, on the hard rows": [0.8, 0.7]}
THINNED = {f"a real crowd, thinned to {count} a row": count for count in (1, 2, 3)}
CROWDS = ["bluebirds", "rte", "dog", "web", "music", "labelme"]
CHECKED_SHAPES = [("texts", 2, 200), ("texts", 20, 50), ("digits", 10, 100), ("adult", 2, 200), ("no features", 3, 200)]
CELLS += [
    Cell(*shape, is_uneven, voters)
    for shape, is_uneven, voters in product(CHECKED_SHAPES, (False, True), SPARSE | ON_HARD_ROWS)
    if shape[0] != "no features" or voters in SPARSE
]
CELLS += [Cell(name, 0, 0, False, voters) for voters, name in product(THINNED, CROWDS)]
N_CHECKS = 40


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


def hard_rows(X, answers, rng):
    """Return a random tenth of the rows, and the two fifths of which a model of that tenth's answers is least sure."""
    matrix = TfidfVectorizer().fit_transform(X["text"]) if "text" in X else standardised(X)[0]
    is_first = rng.random(len(answers)) < 0.1
    model = LogisticRegression(max_iter=500).fit(matrix[is_first], answers[is_first])
    confidence = model.predict_proba(matrix).max(axis=1)
    return is_first | (confidence <= np.quantile(confidence, 0.4))


def gap_and_error(is_right, is_baseline_right):
    """Return the mean difference, and twice its standard error."""
    differences = 1.0 * is_right - is_baseline_right
    return differences.mean(), 2 * differences.std() / np.sqrt(len(differences))


def posterior_of(X, truth, votes, checks=None):
    y = dimly.votes(votes, missing=-1, classes=list(range(truth.max() + 1)))
    return dimly.WeakClassifier().fit(X, y if checks is None else y + checks).posterior_


def compared(X, truth, votes, posterior=None):
    """Return the accuracy of dimly, the majority and Dawid and Skene; the first gap's error; and dimly's confidence.

    All are on the rows that have a vote.
    """
    has_vote, classes = (votes >= 0).any(axis=1), np.arange(truth.max() + 1)
    posterior = (posterior_of(X, truth, votes) if posterior is None else posterior)[has_vote]
    truth, votes = truth[has_vote], votes[has_vote]
    tally = (votes[:, :, None] == classes).sum(axis=1)
    best = tally == tally.max(axis=1, keepdims=True)
    ours, majority = posterior.argmax(axis=1) == truth, best[np.arange(len(truth)), truth] / best.sum(axis=1)
    plain = np.mean(dawid_and_skene(votes, len(classes)) == truth)
    return ours.mean(), majority.mean(), plain, gap_and_error(ours, majority)[1], posterior.max(axis=1).mean()


def gain_from_checks(X, truth, votes, posterior, rng):
    """Return the gain on the unchecked rows, and its error. The least sure fifth has ten times the chance."""
    is_doubtful = posterior.max(axis=1).argsort(kind="stable").argsort() < len(truth) / 5
    weights = np.where(is_doubtful, 10, 1)
    chance = np.minimum(N_CHECKS * weights / weights.sum(), 1)
    is_checked = rng.random(len(truth)) < chance
    after = posterior_of(X, truth, votes, dimly.labels(np.where(is_checked, truth, None), chance=chance))
    return gap_and_error(*((table.argmax(axis=1) == truth)[~is_checked] for table in (after, posterior)))


def real_crowd(folder, cell, rng):
    """Return the features, if the set has any, the truth and the thinned votes."""
    votes, names = crowd(folder, cell.rows)
    classes, X = pd.Index(np.unique(names)), features(read(folder, cell.rows))[: len(votes)]
    numbers = [classes.get_indexer(column) for _, column in thinned(votes, THINNED[cell.voters], rng).items()]
    return X if X.size else None, classes.get_indexer(names), np.column_stack(numbers)


def simulated(folder, cell, rng):
    """Return the features, the truth and the votes."""
    X, names = pool_of(folder, cell.rows)
    shares = np.geomspace(1, 0.1 if cell.is_uneven else 1, cell.n_classes)
    sizes = np.maximum(np.round(cell.each * shares / shares.mean()), 2).astype(int)
    chosen = rng.choice(np.sort(names.unique()), cell.n_classes, replace=False)
    parts = [rng.permutation(np.flatnonzero(names == name))[:size] for name, size in zip(chosen, sizes, strict=True)]
    truth = np.repeat(np.arange(cell.n_classes), list(map(len, parts)))
    X = None if cell.rows == "no features" else X.iloc[np.concatenate(parts)].reset_index(drop=True)
    if cell.voters in SPARSE:
        votes = pd.DataFrame(votes_on(truth, [0.5, 0.7, 0.9] * 4, rng))
        counts = rng.integers(*SPARSE[cell.voters], size=(len(truth), 1), endpoint=True)
        return X, truth, thinned(votes.mask(votes < 0), counts, rng).fillna(-1).to_numpy(int)
    votes = votes_on(truth, (PANELS | ON_HARD_ROWS)[cell.voters], rng)
    return X, truth, votes if cell.voters in PANELS else np.where(hard_rows(X, votes[:, 0], rng)[:, None], votes, -1)


def measured(folder, cell):
    """Return the figures of `compared`, and then those of `gain_from_checks`."""
    rng = np.random.default_rng(CELLS.index(cell))
    X, truth, votes = (real_crowd if cell.rows in CROWDS else simulated)(folder, cell, rng)
    found = compared(X, truth, votes, posterior := posterior_of(X, truth, votes))
    gain, error = (np.nan, np.nan) if cell.voters in PANELS else gain_from_checks(X, truth, votes, posterior, rng)
    fails = found[1] - found[0] > max(0.02, found[3]) or -gain > max(0.02, error)
    print(*(f"{value:.3f}" for value in (*found, gain)), "FAILS" * int(fails), cell, flush=True)
    return *found, gain, error


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    cells = [cell for cell in CELLS if re.search("".join(sys.argv[2:]), str(cell))]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        results = list(pool.map(partial(measured, sys.argv[1]), cells))
    table = pd.DataFrame(results, columns=["dimly", "majority", "plain", "error", "confidence", "gain", "gain error"])
    margin = table["error"].clip(0.02)
    table = table.assign(
        fails=table["majority"] - table["dimly"] > margin,
        trails=table["plain"] - table["dimly"] > margin,
        harmed=-table["gain"] > table["gain error"].clip(0.02),
    )
    lines = [
        [
            name,
            len(own),
            *(f"{own[one].mean():.3f}" for one in ("dimly", "confidence", "majority", "plain")),
            *own[["fails", "trails"]].sum(),
            *(("–", "–") if name in PANELS else (f"{own['gain'].mean():+.3f}", own["harmed"].sum())),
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
        "Gain from checks",
        "Cells that checks harm",
    ]
    behind = [
        f"- {cell}: {one.dimly:.3f}, against {one.majority:.3f} (majority) and {one.plain:.3f} (Dawid and Skene)"
        + f"; with checks {one.gain:+.3f}" * one.harmed
        for cell, one in zip(cells, table.itertuples(), strict=True)
        if one.fails or one.trails or one.harmed
    ]
    print(text := "\n".join([markdown(header, lines), "", *behind]))
    if cells == CELLS:
        publish("sweep", text)
