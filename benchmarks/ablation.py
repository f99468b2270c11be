"""What a heuristic is worth: run the accuracy benchmarks with a constant at another value.

    python -m benchmarks.ablation DATA --save before.json
    python -m benchmarks.ablation DATA --against before.json fitting.blending._LEAST_SHARE=0

A value such as 0 or 1e9 switches most heuristics off. To try a change of code, run the second command without one.
It prints each table's mean and worst change. An error counts as one minus it.
"""

import argparse
import ast
import importlib
import json
import logging
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pandas as pd

from benchmarks import confidence, few_statements, judges, more_evidence, none_of_these, rules, sweep, targets
from benchmarks.accuracy.rows import ROWS
from benchmarks.common import markdown

# A change must not cost a table more than the first in its mean, or the second in any row.
MEAN_LOSS, ROW_LOSS = 0.003, 0.015


def accuracy_row(row, repeats, folder):
    values = [row.protocol("dimly", folder, case, repeats)[row.measure] for case in row.cases]
    mean = sum(values) / len(values)
    return 1 - mean if row.measure == "error" else mean


def other_class(name, n_checks, folder):
    return none_of_these.ours(*none_of_these.rows_of(folder, name), n_checks)


def first_of(measure, argument, folder):
    return measure(folder, argument)[0]


def label_accuracy(name, folder):
    return confidence.measured(folder, name)[1]


def other_targets(part, folder):
    return [1 - line[3] if "error" in line[2] else line[3] for line in part(folder)]


def of_table(cell, name, method, folder):
    return cell(folder, name, method)


def benchmarks(repeats):
    """Yield each figure's table, row and column, and the function from the data's folder to it."""
    for row in ROWS:
        yield "accuracy", f"{row.setting}, {row.name}, {row.measure}", "", partial(accuracy_row, row, repeats)
    tables = {
        "few_statements": (few_statements.cell, few_statements.CASES, ["dimly"]),
        "rules": (rules.cell, rules.SETS, [one for one in rules.METHODS if not re.search("majority|Snorkel", one)]),
        "judges": (judges.cell, judges.SETS, [one for one in judges.METHODS if "dimly" in one]),
        "crowds": (judges.cell, judges.CROWDS, [one for one in judges.METHODS if "dimly" in one]),
        "thinned_crowds": (more_evidence.thinned_crowd, more_evidence.CROWDS, more_evidence.VOTES_A_ROW),
        "rules_as_votes": (more_evidence.rules_as_votes, rules.SETS, more_evidence.RULES_AS_VOTES),
    }
    for table, (cell, names, methods) in tables.items():
        yield from (
            (table, method, name, partial(of_table, cell, name, method)) for method in methods for name in names
        )
    for kind, names in confidence.KINDS.items():
        yield from (("confidence", kind, name, partial(label_accuracy, name)) for name in names)
    for cell in sweep.CELLS:
        yield "sweep", cell.voters, str(cell), partial(first_of, sweep.measured, cell)
    for n_checks in (0, 50, 200):
        for name in none_of_these.SETS:
            yield "none_of_these", f"{n_checks} checks", name, partial(other_class, name, n_checks)
    for part in (targets.own_model, targets.with_pairs, targets.ordered, targets.several_labels):
        yield "targets", part.__name__, "", partial(other_targets, part)


def switch(settings):
    """Give each constant its new value, in its module and in those that import it."""
    logging.disable(logging.WARNING)
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115 (for the life of the worker)
    for setting in settings:
        path, _, value = setting.partition("=")
        module, _, name = path.rpartition(".")
        old = getattr(importlib.import_module(f"dimly.{module}"), name)
        for loaded in [one for key, one in sys.modules.items() if key.startswith("dimly.")]:
            if vars(loaded).get(name) is old:
                setattr(loaded, name, ast.literal_eval(value))


def timed(measure, folder):
    start = time.process_time()
    return float(pd.Series(measure(folder)).mean()), time.process_time() - start


def changes(results, before):
    """Return a table of each benchmark's mean and worst change, over the figures that both runs have."""
    both = {key: (*results[key], *before[key]) for key in results if key in before}
    index = pd.MultiIndex.from_tuples([tuple(key.split(" | ")) for key in both])
    frame = pd.DataFrame(list(both.values()), index, ["now", "seconds", "before", "seconds before"])
    lines = []
    for table, own in frame.groupby(level=0, sort=False):
        by_row = (own["now"] - own["before"]).groupby(level=1).mean()
        floor = "kept" if by_row.mean() >= -MEAN_LOSS and by_row.min() >= -ROW_LOSS else "broken"
        time_ratio = own["seconds"].sum() / own["seconds before"].sum()
        lines.append(
            [table, f"{by_row.mean():+.4f}", f"{by_row.min():+.4f}", by_row.idxmin(), f"{time_ratio:.2f}", floor]
        )
    return markdown(["Table", "Mean change", "Worst change", "In the row", "Time ratio", "Floor"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the folder of data sets")
    parser.add_argument("settings", nargs="*", metavar="MODULE.CONSTANT=VALUE")
    parser.add_argument("--only", default="", help="a pattern for 'table | row | column'")
    parser.add_argument("--repeats", type=int, default=12, help="the most folds, splits or seeds in the first table")
    parser.add_argument("--save", type=Path, help="a file for the results; a second run adds what it lacks")
    parser.add_argument("--against", type=Path, help="the saved results to compare with")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_intermixed_args()
    results = json.loads(options.save.read_text()) if options.save and options.save.exists() else {}
    wanted = {" | ".join(names): measure for *names, measure in benchmarks(options.repeats)}
    wanted = {key: measure for key, measure in wanted.items() if re.search(options.only, key)}
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    with ProcessPoolExecutor(options.jobs, get_context("spawn"), switch, (options.settings,)) as pool:
        futures = {key: pool.submit(timed, one, options.data) for key, one in wanted.items() if key not in results}
        for key, future in futures.items():
            results[key] = future.result()
            print(f"{results[key][0]:.4f} {results[key][1]:4.0f} s  {key}", flush=True)
            if options.save:
                options.save.write_text(json.dumps(results, indent=0))
    if options.against:
        print(changes({key: results[key] for key in wanted}, json.loads(options.against.read_text())))


if __name__ == "__main__":
    main()
