"""`WeakLoss` beside `cross_entropy`, forward and back, on 512 rows by 10 classes: `python -m benchmarks.loss`."""

import time

import numpy as np
import torch

import dimly
from benchmarks.common import flipped, markdown, publish, tally
from dimly.torch import GroupSampler, WeakLoss

rng = np.random.default_rng(0)
truth, bags = rng.integers(10, size=51_200), np.arange(51_200)
SOURCES = {
    "exact labels": dimly.labels(truth),
    "five votes a row": dimly.votes(np.column_stack([flipped(truth, 0.3, rng) for _ in range(5)])),
    "candidate sets": dimly.candidates((rng.random((len(truth), 10)) < 0.3) | np.eye(10, dtype=bool)[truth]),
    "counts in bags of 32": dimly.counts(bags // 32, tally(bags // 32, truth)),
    "presence in bags of 8": dimly.presence(bags // 8, tally(bags // 8, truth)[0] > 0, positive=0, classes=range(10)),
    "presence of each class in bags of 16": dimly.presence(bags // 16, tally(bags // 16, truth) > 0),
}


def seconds(loss, argument):
    logits = torch.randn(512, 10, requires_grad=True)
    start = time.perf_counter()
    loss(logits, argument).backward()
    return time.perf_counter() - start


lines = []
for name, y in SOURCES.items():
    loss, batches = WeakLoss(y), [torch.tensor(rows) for rows in GroupSampler(y, 512)]
    both = (loss, batches), (torch.nn.functional.cross_entropy, [torch.tensor(truth)[rows] for rows in batches])
    # Epochs take turns, since the machine's pace drifts.
    epochs = [[[seconds(function, one) for one in arguments] for function, arguments in both] for _ in range(20)]
    ours, plain = np.median(epochs, axis=(0, 2))
    lines.append([name, f"{1e6 * ours:,.0f}", f"{ours / plain:.1f}"])
print(text := markdown(["Evidence, simulated", "Microseconds a step", "Times `cross_entropy`"], lines))
publish("loss", text)
