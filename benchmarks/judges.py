"""Panels of language models, beside the majority vote and crowd-kit. Run it with `python -m benchmarks.judges DATA`."""

from functools import cache

import numpy as np

import dimly
from benchmarks.common import credit, fifty_labels, read, run_table, votes_by_class

SETS = ["emotion", "stance", "politeness", "stars", "framing", "relevance", "pairs"]
CROWDS = ["rte", "music"]
SEEDS = range(3)


@cache
def panel(folder, name):
    """The votes as a wide table of text, and the truth."""
    if name not in CROWDS:
        table = read(folder, f"judges_{name}")
        return table.filter(regex="^s_"), table["truth"].to_numpy(str)
    table, cast = read(folder, name), read(folder, f"{name}.votes")
    item, voter, label = cast.columns[:3]
    wide = cast.astype({label: str}).drop_duplicates([item, voter]).pivot(index=item, columns=voter, values=label)
    table = table.set_index(item) if item in table else table
    return wide.reset_index(drop=True), table.loc[wide.index, "truth"].astype(str).to_numpy(str)


def majority(votes, truth):
    return credit(votes_by_class(votes, np.unique(truth)), np.unique(truth), truth).mean()


def crowd_kit(votes, truth):
    from crowdkit.aggregation import DawidSkene

    cast = votes.stack().dropna().rename_axis(["task", "worker"]).reset_index(name="label")
    return np.mean(DawidSkene().fit_predict(cast).reindex(votes.index).to_numpy(str) == truth)


@cache
def ours(folder, name, labelled):
    """Accuracy and mean confidence, on the rows without an exact label."""
    (votes, truth), results = panel(folder, name), []
    for seed in SEEDS if labelled else [0]:
        y, rest = dimly.votes(votes), np.ones(len(truth), dtype=bool)
        if labelled:
            y += (exact := fifty_labels(truth, seed))
            rest[exact.sources[0].rows] = False
        model = dimly.WeakClassifier().fit(None, y)
        results.append(
            [credit(model.posterior_, model.classes_, truth)[rest].mean(), model.posterior_.max(axis=1)[rest].mean()]
        )
    return np.mean(results, axis=0)


METHODS = {
    "majority vote": lambda *where: majority(*panel(*where)),
    "the best voter, with hindsight": lambda *where: (
        panel(*where)[0].eq(panel(*where)[1], axis=0).fillna(False).mean().max()
    ),
    "crowd-kit's Dawid and Skene": lambda *where: crowd_kit(*panel(*where)),
    "**dimly**": lambda *where: ours(*where, False)[0],
    "its confidence": lambda *where: ours(*where, False)[1],
    "**dimly**, with 50 exact labels": lambda *where: ours(*where, True)[0],
    "its confidence, with them": lambda *where: ours(*where, True)[1],
}


def cell(folder, name, method):
    return METHODS[method](folder, name)


if __name__ == "__main__":
    run_table("judges", cell, SETS, METHODS)
    run_table("crowds", cell, CROWDS, [method for method in METHODS if "hindsight" not in method])
