"""Time and memory as the votes cast grow, with simulated rules. Run it with `python -m benchmarks.many_rules`."""

import time
import tracemalloc
import warnings

import numpy as np
from scipy import sparse

import dimly
from benchmarks.common import fifty_labels, markdown, publish

N_RULES, N_CLASSES = 1000, 5


def measured(n_rows, votes_a_row):
    """Each rule gives one class, and four of its votes in five are right."""
    rng = np.random.default_rng(0)
    truth = rng.integers(N_CLASSES, size=n_rows)
    rows = rng.integers(n_rows, size=n_rows * votes_a_row)
    said = np.where(rng.random(len(rows)) < 0.75, truth[rows], rng.integers(N_CLASSES, size=len(rows)))
    rule = said + N_CLASSES * rng.integers(N_RULES // N_CLASSES, size=len(rows))
    rows, rule = np.divmod(np.unique(rows * N_RULES + rule), N_RULES)
    table = sparse.coo_array((rule % N_CLASSES, (rows, rule)))
    X = np.eye(N_CLASSES, 20)[truth] + rng.normal(size=(n_rows, 20))

    def fit():
        return dimly.WeakClassifier().fit(X, dimly.rules(table) + fifty_labels(truth, 0))

    start = time.perf_counter()
    fit()
    seconds = time.perf_counter() - start
    tracemalloc.start()
    fit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [f"{n_rows:,}", f"{len(rows):,}", f"{seconds:.1f}", f"{peak / 1e6:.0f}"]


warnings.simplefilter("ignore")
lines = [measured(*size) for size in ((10_000, 5), (100_000, 5), (100_000, 50))]
print(text := markdown(["Rows", "Votes cast", "Seconds", "Peak MB"], lines))
publish("many_rules", text)
