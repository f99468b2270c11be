"""Run every row, and write the table in the docs."""

import argparse
import json
import os
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.accuracy.job import run
from benchmarks.accuracy.measures import averaged
from benchmarks.accuracy.rows import ROWS
from benchmarks.common import markdown, publish

HEADER = ["Setting", "Set", "Measure", "dimly", "Best peer", "Ceiling", "Log loss", "ECE"]


def job_of(row, method, case):
    """Rows that differ only in their weak labels share one ceiling."""
    if method == "ceiling" and row.protocol.__name__ in ("proportions", "label_noise", "positives_only"):
        alike = (other.cases[0] for other in ROWS if other.protocol is row.protocol)
        case = next(other for other in alike if isinstance(case, int) or other[0] == case[0])
    return row.protocol, method, case


def line_of(row, results):
    """The row's cells, and whether dimly is ahead of its best peer."""

    def measured(method):
        parts = [results.get(name_of(job_of(row, method, case))) for case in row.cases]
        return averaged(parts) if all(parts) else {}

    def cell(measures, name, digits=3):
        return f"{measures[name]:.{digits}f}" if name in measures else "–"

    ours, sign = measured("dimly"), -1 if row.measure == "error" else 1
    peers = {method: measures for method in row.peers if (measures := measured(method))}
    best = max(peers, key=lambda method: sign * peers[method][row.measure], default=None)
    theirs = peers.get(best, {})
    ahead = best is not None and sign * (ours[row.measure] - theirs[row.measure]) > 0
    return ahead, [
        row.setting,
        row.name,
        row.measure,
        f"**{cell(ours, row.measure)}**" if ahead else cell(ours, row.measure),
        f"{cell(theirs, row.measure)} {best or ''}",
        cell(measured("ceiling") if row.ceiling else {}, row.measure),
        f"{cell(ours, 'log loss', 2)} / {cell(theirs, 'log loss', 2)}",
        cell(ours, "calibration"),
    ]


def name_of(job):
    return f"{job[0].__name__} {job[1]} {job[2]}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument(
        "--quick", action="store_true", help="a few rows on two folds; prints, and leaves the docs alone"
    )
    parser.add_argument("--only", default="", help="a pattern for the setting and set; leaves the docs alone")
    parser.add_argument("--methods", default="", help="a pattern for the methods to run")
    parser.add_argument("--repeats", type=int, default=12, help="the most folds, splits or seeds")
    parser.add_argument("--effort", help="another effort for dimly; leaves the docs alone")
    parser.add_argument("--resume", type=Path, help="a file that keeps finished results, so that a run can go on")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    rows = [
        row for row in ROWS if (row.quick or not options.quick) and re.search(options.only, f"{row.setting} {row.name}")
    ]
    jobs = dict.fromkeys(
        job_of(row, method, case)
        for row in rows
        for method in ("dimly", *row.peers, *["ceiling"] * row.ceiling)
        for case in row.cases
        if re.search(options.methods, method)
    )
    results = json.loads(options.resume.read_text()) if options.resume and options.resume.exists() else {}
    # Each job has one core, so that the times compare.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(options.jobs, mp_context=get_context("spawn")) as pool:
        repeats = 2 if options.quick else options.repeats
        futures = {
            name_of(job): pool.submit(run, job, options.data, repeats, options.effort)
            for job in jobs
            if not results.get(name_of(job))
        }
        for name, future in futures.items():
            results[name] = future.result()
            if options.resume:
                options.resume.write_text(json.dumps(results))
    if not re.search(options.methods, "dimly"):
        return
    ahead, lines = zip(*(line_of(row, results) for row in rows), strict=True)
    text = f"{markdown(HEADER, lines)}\n\ndimly is ahead of the best peer on {sum(ahead)} of {len(rows)} rows."
    print(text)
    if not (options.quick or options.only or options.methods or options.effort or options.repeats < 12):
        publish("accuracy", text)


if __name__ == "__main__":
    main()
