"""The review loop, answered from the truth, beside as many random answers: `python -m benchmarks.loop DATA`."""

import sys
import warnings
from copy import deepcopy
from itertools import islice

import numpy as np

import dimly
from benchmarks import rules
from benchmarks.common import credit, features, markdown, publish, read
from dimly.diagnosis import asking
from dimly.kinds.labels import reviewed
from dimly.supervision.evidence import resolve

SETS, SEEDS, ROUNDS, ROUND = [*rules.SETS, "music"], range(2), 4, 50
HEADER = ["Set", "Labels right at first", "Gain from random answers", "Gain from the loop", "The interval covers"]


def loaded(folder, name):
    if name in rules.SETS:
        one = rules.RuleSet(folder, name)
        return one.X, one.rules, one.truth
    table = read(folder, name)[:700]
    columns = {"item": "row", "annotator": "annotator", "label": "label"}
    return features(table), dimly.votes(read(folder, f"{name}.votes"), index=range(700), **columns), table["truth"]


class Loop:
    """Each round asks what `to_label.csv` would, and fits afresh."""

    def __init__(self, X, weak, truth, seed):
        self.X, self.weak, self.truth = X, weak, np.asarray(truth)
        self.order = np.random.default_rng(seed).permutation(len(truth))
        self.answered, self.marked = np.zeros((2, len(truth)), dtype=bool)
        self.refit()

    def refit(self):
        self.y, is_random = self.weak, asking.drawn_so_far(self.order, self.answered, self.marked)
        for name, rows in (("picked", self.answered & ~is_random), ("random", is_random)):
            if rows.any():
                self.y += reviewed(np.where(rows, self.truth, None), name, name == "random")
        self.model = dimly.WeakClassifier().fit(self.X, self.y)

    def ask(self, count, random_share):
        state = self.model.state_
        evidence = resolve(self.y, len(self.truth))
        encoded = state.encoder.for_training(self.X)
        picked = asking.picks(state, state.posterior, evidence, encoded, count)
        for row, is_random in islice(asking.questions(picked, self.order, self.answered, random_share), count):
            self.answered[row], self.marked[row] = True, is_random
        self.refit()

    @property
    def accuracy(self):
        return credit(self.model.posterior_, self.model.classes_, self.truth).mean()


def measured(folder, name, seed):
    loop = Loop(*loaded(folder, name), seed)
    start, control = loop.accuracy, deepcopy(loop)
    for _ in range(ROUNDS):
        loop.ask(ROUND, asking.RANDOM_SHARE)
    control.ask(ROUNDS * ROUND, 1.0)
    stated = dimly.diagnose(loop.model, loop.X, loop.y).accuracy.loc["labels"]
    found = start, control.accuracy - start, loop.accuracy - start, stated["lower"] <= loop.accuracy <= stated["upper"]
    print(name, seed, np.round([*found, stated["lower"], stated["upper"]], 3), flush=True)
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    means = {name: np.mean([measured(sys.argv[1], name, seed) for seed in SEEDS], axis=0) for name in SETS}
    means["Mean"] = np.mean(list(means.values()), axis=0)
    lines = [[name, *(f"{value:.3f}" for value in one[:3]), f"{one[3]:.0%}"] for name, one in means.items()]
    ratios = [loop / random for _, random, loop, _ in means.values()]
    text = (
        f"{markdown(HEADER, lines)}\n\nThe loop's mean gain is {ratios[-1]:.2f} times that of random answers. "
        f"Set by set it is {np.mean(ratios[:-1]):.2f} times on average."
    )
    print(text)
    publish("guide/review.md", "loop", text)
