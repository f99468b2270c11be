"""How much each effort tries, and the random streams. Budgets count work and not seconds, so that a seed repeats."""

from enum import IntEnum
from typing import NamedTuple


class Stream(IntEnum):
    """A random stream for each purpose, so that one choice does not disturb another's draws."""

    KERNEL, GRAPH, FOLDS, SAMPLE, CLUSTERING, WORTH, QUERIES, RANDOMNESS = 1, 2, 3, 4, 6, 8, 9, 10


class Budget(NamedTuple):
    """How much the search tries. The defaults are the normal effort."""

    # It sees at most this many rows: more would hardly change the ranking.
    rows: int = 40_000
    # Up to this many rows with evidence for each 15 classes there are five folds. Beyond it fewer are as steady.
    # Groups get three.
    five_fold_rows: int = 500
    fewer_folds: int = 3
    # From this many on, half of them fit nearly the same model as two thirds, in half the time.
    two_fold_rows: int = 40_000
    # Models are compared on as few folds as hold this many units, but on no more than two.
    racing_units: int = 1000
    # The relative gains at which a fit stops: while models are ranked, and at the end.
    rough: float = 1e-4
    fine: float = 3e-6
    kernel_widths: tuple[float, ...] = (1.0, 0.5)
    # A kernel's landmarks, and the principal components of them that the search uses.
    landmarks: int = 1000
    sketch: int = 250
    # Boosting takes this many times fewer and larger steps, and goes as far as this many rounds of small ones.
    step_factor: float = 1.6
    rounds: int = 550
    # A model is dropped once it is this many standard errors behind the best.
    outclassed: float = 2.5
    graph_points: int = 12_000
    # The penalty falls by 4 to this power at each step.
    stride: int = 1
    # How often the folds are fitted again under a lone source's channel.
    lone_rounds: int = 4
    # A clustering makes no more starts than this.
    starts: int = 10**6


EFFORTS = {
    "quick": Budget(
        rows=5000,
        five_fold_rows=0,
        fewer_folds=2,
        racing_units=200,
        rough=2e-3,
        fine=2e-4,
        kernel_widths=(0.7,),
        landmarks=300,
        sketch=100,
        step_factor=4.0,
        rounds=120,
        outclassed=0.0,
        graph_points=2000,
        stride=2,
        lone_rounds=2,
        starts=3,
    ),
    "normal": Budget(),
    "thorough": Budget(
        rows=100_000,
        five_fold_rows=5000,
        two_fold_rows=10**9,
        racing_units=10**9,
        rough=3e-5,
        fine=1e-8,
        kernel_widths=(1.0, 0.5, 0.3),
        sketch=1000,
        step_factor=1.0,
        graph_points=30_000,
    ),
}
