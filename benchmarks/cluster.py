"""A fit on simulated data that the workers cannot hold. Run it with `python -m benchmarks.cluster`."""

import pickle
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from distributed import Client

import dimly
from benchmarks.common import publish
from dimly.distributed import fit, local_cluster, objective

N_FILES, ROWS, COLUMNS, CLASSES, WORKER_BYTES = 100, 125_000, 50, 10, 600_000_000
FEATURES = [f"x{j}" for j in range(COLUMNS)]


def partition(number):
    rng = np.random.default_rng(number)
    weights = 0.2 * np.random.default_rng(10**6).normal(size=(COLUMNS, CLASSES))
    X = rng.standard_normal((ROWS, COLUMNS), dtype=np.float32)
    return pd.DataFrame(X, columns=FEATURES).assign(
        label=(X @ weights + rng.gumbel(size=(ROWS, CLASSES))).argmax(axis=1)
    )


def main():
    passes, run_all = [], objective.run_all

    def measured(client, function, calls):
        """The seconds of each pass, and the bytes of its arguments and results."""
        calls, start = list(calls), time.perf_counter()
        results = run_all(client, function, calls)
        if function.__name__ == "loss_and_gradient":
            payload = [call[1:] for call in calls] + results
            passes.append((time.perf_counter() - start, sum(len(pickle.dumps(part)) for part in payload)))
        return results

    objective.run_all = measured
    with tempfile.TemporaryDirectory() as folder:
        for number in range(N_FILES):
            partition(number).to_parquet(Path(folder) / f"{number:03}.parquet", compression=None, use_dictionary=False)
        with local_cluster(2, f"{WORKER_BYTES}B") as cluster, Client(cluster) as client:
            model, start = dimly.WeakClassifier("linear", alpha=1.0), time.perf_counter()
            fit(model, folder, features=FEATURES, rows=lambda frame: dimly.labels(frame["label"]), scheduler=client)
            seconds = time.perf_counter() - start
    test, n_rows, (each, sent) = partition(N_FILES), N_FILES * ROWS, np.median(passes, axis=0)
    data, billion = n_rows * COLUMNS * 4, 1e9 / n_rows
    text = (
        f"{n_rows:,} × {COLUMNS} float32 rows ({data / 1e9:.1f} GB in {N_FILES} files, "
        f"{CLASSES} classes) were fitted by two "
        f"workers limited to {WORKER_BYTES / 1e6:.0f} MB each: {data / 2 / WORKER_BYTES:.1f} "
        "times their memory. The fit took "
        f"{seconds:.0f} s and {len(passes)} passes of {each:.1f} s, and scores "
        f"{model.score(test, test['label']):.3f} on new rows. "
        f"A pass sends {sent / 1e3:,.0f} kB in all, or {sent / N_FILES / 1e3:.1f} kB for each file.\n\n"
        f"An estimate, not a measurement: a billion such rows in {N_FILES * billion:,.0f} files would send "
        f"{sent * billion / 1e6:.0f} MB a pass, and a pass would take about "
        f"{each * 2 * billion / 100:.0f} s on 100 such workers, "
        "if the storage and the scheduler keep up."
    )
    print(text)
    publish("cluster", text)


if __name__ == "__main__":
    main()
