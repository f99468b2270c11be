"""The quick effort beside the normal one, on every row of the accuracy table: `python -m benchmarks.effort DATA`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.accuracy.rows import ROWS
from benchmarks.common import markdown, publish

FOLDS = 2


def measured(data, effort):
    """Each row's seconds and accuracy. An error counts as 1 less it."""
    with tempfile.TemporaryDirectory() as folder:
        kept = Path(folder) / "results.json"
        command = ["benchmarks.accuracy", data, "--methods", "^dimly$", "--repeats", str(FOLDS), "--resume", kept]
        subprocess.run([sys.executable, "-m", *command, "--effort", effort], check=True)
        results = json.loads(kept.read_text())
    lines = []
    for row in ROWS:
        cases = [results[f"{row.protocol.__name__} dimly {case}"] for case in row.cases]
        value = np.mean([case[row.measure] for case in cases])
        lines.append((sum(case["seconds"] for case in cases), 1 - value if row.measure == "error" else value))
    return np.array(lines).T


if __name__ == "__main__":
    runs, lines = {effort: measured(sys.argv[1], effort) for effort in ("normal", "quick")}, []
    for effort, (seconds, accuracy) in runs.items():
        speed = np.exp(np.log(runs["normal"][0] / seconds).mean())
        lines.append([f"`{effort}`", f"{seconds.sum():,.0f}", f"{speed:.1f}", f"{accuracy.mean():.3f}"])
    print(text := markdown(["Effort", "Seconds for all rows", "Times as fast", "Mean accuracy"], lines))
    publish("effort", text)
