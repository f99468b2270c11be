"""Implements `dimly compare`: tests which of two voters is more accurate, and draws the rows that would settle it."""

import time
from typing import Any

import pandas as pd

from dimly.checking.events import Compared
from dimly.diagnosis.comparison import Comparison, voter_titles
from dimly.errors import DimlyError
from dimly.files.writing import write_durably
from dimly.jobs.comparing import compare_voters
from dimly.jobs.inputs import Inputs
from dimly.jobs.planning import cast_votes
from dimly.jobs.replies import costs_per_row
from dimly.jobs.sheet import comparison_sheet, content_cells
from dimly.project.command_context import CommandContext
from dimly.project.names import COMPARISON
from dimly.project.outputs import comparison_json
from dimly.project.running import replace_sheet, sheet_has_unrecorded_work

# The number of kinds of disagreement to show, each with an example row.
_SHOWN_DISAGREEMENTS = 6


def check_names(a: str | None, b: str | None, close: bool) -> None:
    """Raise DimlyError unless two voters or none are named. `close` requires none."""
    if (a is None) != (b is None) or (close and a is not None):
        raise DimlyError("Name two voters to compare; or none, to list them or to close a comparison.")


def voter_list(inputs: Inputs) -> Any:
    """Return a table of the voters, with each one's source, number of votes, and cost per 1,000 rows if known."""
    votes, costs = cast_votes(inputs), costs_per_row(inputs.checks.history, inputs.dataset)
    columns = {"source": [voter.source for voter in votes.voters], "votes": votes.totals().astype(int)}
    table = pd.DataFrame(columns, pd.Index(voter_titles(votes), name="voter"))
    return table.assign(cost_of_1000=1000 * pd.Series(costs, dtype=float))


def compare(context: CommandContext, a: str, b: str) -> Comparison:
    """Compare two voters, record the comparison, write `comparison.json`, and return the comparison.

    While it is unsettled, the sheet is replaced by one of rows where the voters disagree.
    """
    inputs = context.folder.read_inputs(context.require_job())
    with context.folder.changing():
        with context.folder.appending(inputs) as checks:
            comparison, design = compare_voters(inputs, checks, inputs.source_evidence(checks.history), a, b)
            checks.history.add(Compared([str(a), str(b)], time.time()))
            is_needed = design is not None and not sheet_has_unrecorded_work(inputs, checks)
            sheet = comparison_sheet(inputs, checks, design) if design is not None and is_needed else None
        write_durably(context.path / COMPARISON, comparison_json(comparison))
        replace_sheet(context.folder, inputs, sheet)
    differences = comparison.by_class.head(_SHOWN_DISAGREEMENTS)
    cells = content_cells(inputs, rows := differences["example"].to_numpy(dtype=int))
    examples = next(iter(cells.values()), [f"row {' / '.join(inputs.rows.id_cells(row))}" for row in rows])
    costs = voter_list(inputs)["cost_of_1000"][[comparison.a, comparison.b]].dropna()
    context.listener.compared(comparison, differences.assign(example=examples), costs.to_dict())
    return comparison


def close_comparison(context: CommandContext) -> None:
    """Record the end of the open comparison, so that checks are drawn from all rows again."""
    with context.folder.appending(context.folder.read_inputs(context.require_job())) as checks:
        checks.history.add(Compared([], time.time()))
