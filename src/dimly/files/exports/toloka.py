"""Read votes from Toloka's results: a line for each answer, with INPUT:, OUTPUT:, GOLDEN: and ASSIGNMENT: columns."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dimly.files.exports.export import Export
from dimly.files.exports.export_file import ExportFile, find_column
from dimly.files.exports.marketplace import task_lines

FORMAT = "toloka"
# The column of annotators.
WORKER = "ASSIGNMENT:worker_id"
# The column names and prefixes in Toloka's upper and lower case.
SPELLINGS = ("ASSIGNMENT:task_id", WORKER, "ASSIGNMENT:status", "ASSIGNMENT:", "INPUT:", "OUTPUT:", "GOLDEN:")


def bookkeeping(names: Sequence[str]) -> list[str]:
    """Return the columns among `names` that are not the items' data, or [] if the file is not Toloka's."""
    is_toloka = any(name.startswith("OUTPUT:") for name in names)
    return [name for name in names if is_toloka and name.startswith(("OUTPUT:", "GOLDEN:", "HINT:", "ASSIGNMENT:"))]


def read(file: ExportFile) -> Export:
    """Read one OUTPUT: column as votes, and the single classes in its GOLDEN: column as gold labels."""
    table = file.table
    label = file.choose_question([name for name in table.names if name.startswith("OUTPUT:")], "OUTPUT:")
    lines = task_lines(file, "INPUT:", "ASSIGNMENT:task_id", WORKER, "ASSIGNMENT:status", table.keys([label]))
    if (golden := label.replace("OUTPUT:", "GOLDEN:", 1)) in table.names:
        lines = replace(
            lines, gold=np.array([None if "|" in (answer or "") else answer for answer in table.keys([golden])])
        )
    if time := find_column(table.names, ("assignment:submitted", "assignment:started")):
        lines = replace(lines, times=table.text(time))
    return lines.as_export(FORMAT, file.missing, label)
