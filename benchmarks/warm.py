"""A warm refit beside a cold one. Run it with `python -m benchmarks.warm DATA`."""

import sys
import time

import numpy as np

import dimly
from benchmarks.common import flipped, publish, read

table, rng = read(sys.argv[1], "rules_agnews"), np.random.default_rng(0)
X, truth = table[["text"]], np.unique(table["truth"], return_inverse=True)[1]
votes = dimly.votes(np.column_stack([flipped(truth, rate, rng) for rate in (0.2, 0.35, 0.5)]))
more = votes + dimly.labels(np.where(rng.permutation(len(X)) < 20, truth, None))


def timed(model, y):
    start = time.perf_counter()
    model.fit(X, y)
    return time.perf_counter() - start, np.mean(model.posterior_.argmax(axis=1) == truth)


model = dimly.WeakClassifier(warm_start=True)
(first, _), (warm, warm_accuracy), (_, cold_accuracy) = (
    timed(model, votes),
    timed(model, more),
    timed(dimly.WeakClassifier(), more),
)
text = (
    f"On {len(X):,} news texts with three simulated voters, the first fit takes {first:.1f} s. After 20 exact labels, "
    f"a warm refit takes {warm:.2f} s, or {warm / first:.0%} of that. Its labels are {warm_accuracy:.3f} right, and a "
    f"cold fit's {cold_accuracy:.3f}."
)
print(text)
publish("warm", text)
