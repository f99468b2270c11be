"""Time and memory, as ratios to a peer in the same run. Run it with `python -m benchmarks.speed [PART]...`.

The rows are simulated: correlated float32 columns, and classes drawn from a linear model.
"""

import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import dimly
from benchmarks.common import flipped, markdown, publish, tally
from dimly.files import read_table

ALPHA = 1.0


def simulated(n_rows, n_columns=50, n_classes=10, correlation=0.9):
    """Columns already span 0 to 1, so that both tools solve the very same problem."""
    rng = np.random.default_rng(0)
    mixing = np.linalg.cholesky(correlation ** np.abs(np.subtract.outer(*[np.arange(n_columns)] * 2))).T.astype(
        np.float32
    )
    X = rng.standard_normal((n_rows, n_columns), dtype=np.float32) @ mixing
    weights = 0.4 * rng.standard_normal((n_columns, n_classes), dtype=np.float32)
    truth = (X @ weights + rng.gumbel(size=(n_rows, n_classes))).argmax(axis=1)
    X -= X.min(axis=0)
    X /= X.max(axis=0)
    return X, truth


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def sources_for(truth, bag_size=50):
    rng, n_classes = np.random.default_rng(1), truth.max() + 1
    bags = rng.permutation(len(truth)) // bag_size
    return {
        "exact labels": dimly.labels(truth),
        "candidate sets": dimly.candidates(
            (rng.random((len(truth), n_classes)) < 0.3) | np.eye(n_classes, dtype=bool)[truth]
        ),
        f"counts in bags of {bag_size}": dimly.counts(bags, tally(bags, truth)),
    }


def linear(X, y):
    return dimly.WeakClassifier("linear", alpha=ALPHA).fit(X, y)


def million():
    """scikit-learn's iterations grow with the columns' correlation, and with their distance from zero."""
    lines = []
    for title, correlation, is_centred in (
        ("independent, centred", 0, True),
        ("correlated 0.5, centred", 0.5, True),
        ("correlated 0.9, from 0 to 1", 0.9, False),
    ):
        X, truth = simulated(1_000_000, correlation=correlation)
        X -= is_centred * X.mean(axis=0)
        peer_time, peer = timed(lambda X=X, truth=truth: LogisticRegression(C=1 / ALPHA, max_iter=1000).fit(X, truth))
        fits = [timed(lambda X=X, y=y: linear(X, y))[0] for y in sources_for(truth).values()]
        lines.append(
            [
                title,
                f"{peer_time:.1f} s, {peer.n_iter_[0]} iterations",
                *(f"{one:.1f} s ({peer_time / one:.1f}×)" for one in fits),
            ]
        )
        print(lines[-1], flush=True)
    return markdown(["Columns", "scikit-learn, exact labels", *sources_for(truth[:100])], lines)


def auto():
    lines = []
    for n_rows in (1000, 1_000_000):
        X, truth = simulated(n_rows)
        for name, y in sources_for(truth).items():
            seconds, model = timed(lambda X=X, y=y: dimly.WeakClassifier().fit(X, y))
            lines.append([f"{n_rows:,}", name, f"{seconds:.1f}", model.model_])
            print(lines[-1], flush=True)
    return markdown(["Rows", "Evidence", "Seconds", "Chosen"], lines)


def growth():
    def votes(n_rows):
        X, truth = simulated(n_rows)
        rng = np.random.default_rng(0)
        return X, dimly.votes(np.column_stack([flipped(truth, rate, rng) for rate in (0.1, 0.2, 0.3, 0.4, 0.5)]))

    def labels(n_rows, n_classes=10):
        return simulated(n_rows, n_classes=n_classes)

    def one_bag(n_rows):
        X, truth = simulated(n_rows)
        bag = np.zeros(n_rows)
        return X, dimly.counts(bag, tally(bag, truth)) + dimly.labels(
            np.where(np.arange(n_rows) % 100 == 0, truth, None)
        )

    lines = []
    cases = {
        "exact labels": labels,
        "five votes a row": votes,
        "200 classes": lambda n: labels(n, 200),
        "one bag, 1% labelled": one_bag,
    }
    for name, build in cases.items():
        sizes = (50_000, 500_000) if name in ("exact labels", "five votes a row") else (10_000, 100_000)
        cells = []
        for X, y in map(build, sizes):
            tracemalloc.start()
            seconds = timed(lambda X=X, y=y: linear(X, y))[0]
            cells.append(f"{len(X):,} rows: {seconds:.1f} s, {tracemalloc.get_traced_memory()[1] / 1e6:,.0f} MB")
            tracemalloc.stop()
        lines.append([name, *cells])
        print(lines[-1], flush=True)
    return markdown(["Linear model", "Smaller", "Ten times the rows"], lines)


def graph():
    code = """
import resource, numpy as np, dimly
from sklearn.datasets import make_blobs
X, truth = make_blobs(200_000, 15, centers=5, cluster_std=7, random_state=0)
model = dimly.WeakClassifier("graph").fit(X, np.where(np.arange(len(X)) % 100 == 0, truth, None))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, np.mean(model.probabilities_.argmax(axis=1) == truth))
"""
    seconds, done = timed(
        lambda: subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    )
    peak, accuracy = map(float, done.stdout.split())
    return (
        f"The graph model on 200,000 × 15 with 1% labelled takes {seconds:.0f} s, and the process peaks at "
        f"{peak:.2f} GB (accuracy {accuracy:.3f})."
    )


def reading():
    import pyarrow.csv

    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for n_rows in (100_000, 1_000_000):
            path = Path(folder) / "table.csv"
            pyarrow.csv.write_csv(pyarrow.Table.from_pandas(pd.DataFrame(simulated(n_rows)[0]).add_prefix("x")), path)
            ours = timed(lambda p=path: read_table(p).to_frame())[0]
            theirs = timed(lambda p=path: pd.read_csv(p))[0]
            lines.append([f"{n_rows:,} × 50", f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"])
    return markdown(["CSV", "dimly, seconds", "`pandas.read_csv`", "Ratio"], lines)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in (million, auto, growth, graph, reading):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            text = part()
            print(text, flush=True)
            publish(part.__name__, text)
