"""Each effort beside an earlier release, on every row of the accuracy table.

Run it with `python -m benchmarks.effort DATA CHECKOUT`, where CHECKOUT holds that release.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.accuracy.rows import ROWS
from benchmarks.common import markdown, publish

FOLDS = 2


def measured(data, source, *flags):
    """Each row's seconds and accuracy, with the package in the folder `source`. An error counts as 1 less it."""
    with tempfile.TemporaryDirectory() as folder:
        kept = Path(folder) / "results.json"
        command = ["benchmarks.accuracy", data, "--methods", "^dimly$", "--repeats", str(FOLDS), "--resume", kept]
        subprocess.run([sys.executable, "-m", *command, *flags], env=os.environ | {"PYTHONPATH": source}, check=True)
        results = json.loads(kept.read_text())
    lines = []
    for row in ROWS:
        cases = [results[f"{row.protocol.__name__} dimly {case}"] for case in row.cases]
        value = np.mean([case[row.measure] for case in cases])
        lines.append((sum(case["seconds"] for case in cases), 1 - value if row.measure == "error" else value))
    return np.array(lines).T


if __name__ == "__main__":
    data, checkout, own = *sys.argv[1:], str(Path(__file__).parent.parent / "src")
    runs = {"The first release": measured(data, f"{checkout}/src")}
    runs |= {f'`effort="{name}"`': measured(data, own, "--effort", name) for name in ("normal", "quick")}
    lines = []
    for name, (seconds, accuracy) in runs.items():
        speed = np.exp(np.log(runs["The first release"][0] / seconds).mean())
        lines.append([name, f"{seconds.sum():,.0f}", f"{speed:.1f}", f"{accuracy.mean():.3f}"])
    print(text := markdown(["", "Seconds for all rows", "Times as fast", "Mean accuracy"], lines))
    publish("speed.md", "effort", text)
