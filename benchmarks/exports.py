"""Time and memory of reading each tool's export, as it grows tenfold. Run it with `python -m benchmarks.exports`."""

import json
import runpy
import tempfile
import timeit
import tracemalloc
from pathlib import Path

from benchmarks.common import publish
from dimly.files import read_votes

# By its path, since a peer installs a package named `tests`.
RECORDS = runpy.run_path(str(Path(__file__).parent.parent / "tests/files/samples.py"))["RECORDS"]
SIZES = (6000, 60_000)
# What tells one of the samples' items from another.
KEYS = ("id", "custom_id", "_input_hash", "source", "HITId", "INPUT:text", "task")


def grown(records, size):
    for number in range(size):
        record = records[number % len(records)]
        key = next(key for key in KEYS if key in record and not (key == "id" and "custom_id" in record))
        yield record | {key: number if isinstance(record[key], int) else f"{record[key]} {number}"}


def measured(path):
    seconds = min(timeit.repeat(lambda: read_votes(path), "gc.enable()", number=1, repeat=3))
    tracemalloc.start()
    read_votes(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


if __name__ == "__main__":
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for tool, records in RECORDS.items():
            costs, path = [], Path(folder) / "export.jsonl"
            for size in SIZES:
                path.write_text("".join(json.dumps(record) + "\n" for record in grown(records, size)))
                costs.append(measured(path))
            (seconds, peak), (more_seconds, more_peak) = costs
            lines.append([more_seconds, more_seconds / seconds, more_peak / peak])
            print(tool, *lines[-1], flush=True)
    seconds, longer, larger = (f"{min(one):.1f} to {max(one):.1f}" for one in zip(*lines, strict=True))
    publish(
        "exports",
        f"In {len(lines)} layouts of exports, {SIZES[1]:,} items take {seconds} s. That is {longer} times as long as a "
        f"tenth of them, in {larger} times the memory.",
    )
