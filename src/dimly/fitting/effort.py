"""Define the search budget of each effort level, and the independent random streams.

Budgets count work and not seconds, so that a seed gives reproducible results.
"""

from enum import IntEnum
from typing import NamedTuple


class Stream(IntEnum):
    """The id of each purpose's random stream, so that drawing for one purpose does not change another's draws."""

    KERNEL, GRAPH, FOLDS, SAMPLE, CLUSTERING, WORTH, QUERIES, RANDOMNESS = 1, 2, 3, 4, 6, 8, 9, 10


class Budget(NamedTuple):
    """The limits on the work that a search and a fit may do. The defaults are the normal effort."""

    # The most rows that the search uses. More would hardly change the models' ranking.
    rows: int = 40_000
    # Five folds are used up to this many rows with evidence (in proportion more, beyond 15 classes).
    # On more rows `fewer_folds` are as stable. Evidence on groups then gets three.
    five_fold_rows: int = 500
    fewer_folds: int = 3
    # Two folds are used from this many rows: half of them fit nearly the same model as two thirds, in half the time.
    two_fold_rows: int = 40_000
    # Models are screened on one fold if it holds this many held-out units, and otherwise on two.
    screening_units: int = 1000
    # The optimiser's relative tolerances: `rough_tolerance` while models are ranked, and `fine_tolerance` for the final
    # fit.
    rough_tolerance: float = 1e-4
    fine_tolerance: float = 3e-6
    # The relative kernel widths to try, in order.
    kernel_widths: tuple[float, ...] = (1.0, 0.5)
    # The number of a kernel's landmarks, and of their principal components that the search uses.
    landmarks: int = 1000
    sketch: int = 250
    # Boosting takes `step_factor` times fewer and larger steps, up to the equivalent of `rounds` small ones.
    step_factor: float = 1.6
    rounds: int = 550
    # A model is dropped once it is this many standard errors behind the best.
    drop_at_standard_errors: float = 2.5
    # The most points in the graph model's nearest-neighbour graph.
    graph_points: int = 12_000
    # The penalty falls by 4 to this power at each step.
    stride: int = 1
    # The most rounds of estimating a lone voter's confusion matrix and refitting the folds.
    lone_rounds: int = 4
    # The most restarts of a clustering.
    starts: int = 10**6


EFFORTS = {
    "quick": Budget(
        rows=5000,
        five_fold_rows=0,
        fewer_folds=2,
        screening_units=200,
        rough_tolerance=2e-3,
        fine_tolerance=2e-4,
        kernel_widths=(0.7,),
        landmarks=300,
        sketch=100,
        step_factor=4.0,
        rounds=120,
        drop_at_standard_errors=0.0,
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
        screening_units=10**9,
        rough_tolerance=3e-5,
        fine_tolerance=1e-8,
        kernel_widths=(1.0, 0.5, 0.3),
        sketch=1000,
        step_factor=1.0,
        graph_points=30_000,
    ),
}
