"""The review loop, answered from the truth, beside as many random answers: `python -m benchmarks.loop DATA`."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import partial
from itertools import islice, product
from multiprocessing import get_context

import numpy as np

import dimly
from benchmarks import rules
from benchmarks.common import credit, features, markdown, publish, read
from dimly.diagnosis import asking
from dimly.jobs.sheet import SHEET_ROWS
from dimly.kinds.labels import reviewed
from dimly.review.assessment import is_time_to_search
from dimly.supervision.evidence import resolve

SETS, SEEDS, ANSWERS, BETWEEN_REFITS = [*rules.SETS, "music"], range(3), 200, 10
HEADER = ["Set", "Labels right at first", "Gain from random answers", "From two sheets", "In the browser"]


def loaded(folder, name):
    if name in rules.SETS:
        one = rules.RuleSet(folder, name)
        return one.X, one.rules, one.truth
    table = read(folder, name)[:700]
    columns = {"item": "row", "annotator": "annotator", "label": "label"}
    return features(table), dimly.votes(read(folder, f"{name}.votes"), index=range(700), **columns), table["truth"]


class Loop:
    """A fit, and the answers so far."""

    def __init__(self, X, weak, truth, seed):
        self.X, self.weak, self.truth = X, weak, np.asarray(truth)
        self.order = np.random.default_rng(seed).permutation(len(truth))
        self.answered, self.marked = np.zeros((2, len(truth)), dtype=bool)
        self.model = dimly.WeakClassifier()
        self.refit()

    def refit(self, warm=False):
        self.y, is_random = self.weak, asking.drawn_so_far(self.order, self.answered, self.marked)
        for name, rows in (("picked", self.answered & ~is_random), ("random", is_random)):
            if rows.any():
                self.y += reviewed(np.where(rows, self.truth, None), name, name == "random")
        self.model.set_params(warm_start=warm).fit(self.X, self.y)

    def ask(self, count, random_share=asking.RANDOM_SHARE):
        state = self.model.state_
        evidence = resolve(self.y, len(self.truth))
        picked = asking.picks(state, state.posterior, evidence, state.encoder.for_training(self.X), count)
        for row, is_random in islice(asking.questions(picked, self.order, self.answered, random_share), count):
            self.answered[row], self.marked[row] = True, is_random

    @property
    def accuracy(self):
        return credit(self.model.posterior_, self.model.classes_, self.truth).mean()

    @property
    def is_in_its_interval(self):
        stated = dimly.diagnose(self.model, self.X, self.y).accuracy.loc["labels"]
        return stated["lower"] <= self.accuracy <= stated["upper"]


def at_random(loop):
    loop.ask(ANSWERS, random_share=1.0)
    loop.refit()
    return loop


def by_sheets(loop):
    for _ in range(ANSWERS // SHEET_ROWS):
        loop.ask(SHEET_ROWS)
        loop.refit()
    return loop


def in_the_browser(loop):
    """Warm refits, with a fresh search whenever the page would make one, and a full fit to finish."""
    searched_with = 0
    for answers in range(BETWEEN_REFITS, ANSWERS + 1, BETWEEN_REFITS):
        loop.ask(BETWEEN_REFITS)
        if searches := answers == ANSWERS or is_time_to_search(answers, searched_with):
            searched_with = answers
        loop.refit(warm=not searches)
    return loop


def measured(folder, name, seed):
    """The accuracy at first, its three gains, and how often the last two results lie in their intervals."""
    first = Loop(*loaded(folder, name), seed)
    ends = [way(deepcopy(first)) for way in (at_random, by_sheets, in_the_browser)]
    gains = [end.accuracy - first.accuracy for end in ends]
    found = [first.accuracy, *gains, np.mean([end.is_in_its_interval for end in ends[1:]])]
    print(name, seed, np.round(found, 3), flush=True)
    return found


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        runs = list(pool.map(partial(measured, sys.argv[1]), *zip(*product(SETS, SEEDS), strict=True)))
    by_set = np.reshape(runs, (len(SETS), len(SEEDS), -1)).mean(axis=1)
    _, random, sheets, browser, covered = mean = by_set.mean(axis=0)
    lines = [
        [name, *(f"{value:.3f}" for value in one[:-1])]
        for name, one in zip([*SETS, "Mean"], [*by_set, mean], strict=True)
    ]
    text = (
        f"{markdown(HEADER, lines)}\n\nThe mean gain is {sheets / random:.2f} times that of random answers from the "
        f"sheets, and {browser / random:.2f} times in the browser. The stated interval holds the labels' true "
        f"accuracy in {covered:.0%} of those {2 * len(runs)} runs."
    )
    print(text)
    publish("guide/review.md", "loop", text)
