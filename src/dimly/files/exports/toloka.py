"""Toloka's results: a line for each answer, with the prefixes INPUT:, OUTPUT:, GOLDEN: and ASSIGNMENT:."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dimly.files.exports.export import Export
from dimly.files.exports.marketplace import task_lines
from dimly.files.exports.opened import Opened, named

FORMAT = "toloka"
WORKER = "ASSIGNMENT:worker_id"
SPELLINGS = ("ASSIGNMENT:task_id", WORKER, "ASSIGNMENT:status", "ASSIGNMENT:", "INPUT:", "OUTPUT:", "GOLDEN:")


def bookkeeping(names: Sequence[str]) -> list[str]:
    is_toloka = any(name.startswith("OUTPUT:") for name in names)
    return [name for name in names if is_toloka and name.startswith(("OUTPUT:", "GOLDEN:", "HINT:", "ASSIGNMENT:"))]


def read(file: Opened) -> Export:
    table = file.table
    label = file.question([name for name in table.names if name.startswith("OUTPUT:")], "OUTPUT:")
    lines = task_lines(file, "INPUT:", "ASSIGNMENT:task_id", WORKER, "ASSIGNMENT:status", table.keys([label]))
    if (golden := label.replace("OUTPUT:", "GOLDEN:", 1)) in table.names:
        lines = replace(lines, gold=np.array([None if "|" in (one or "") else one for one in table.keys([golden])]))
    if time := named(table.names, ("assignment:submitted", "assignment:started")):
        lines = replace(lines, times=table.text(time))
    return lines.as_export(FORMAT, file.missing, label)
