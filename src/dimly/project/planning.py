"""Implements `dimly plan`: forecasts what a budget would gain, and writes the rows worth another vote.

It sends nothing to any voter.
"""

import time
from collections.abc import Mapping
from typing import Any

import pandas as pd

from dimly.checking.events import Copy, Event, Planned, digest_of
from dimly.diagnosis.planning.plan import CHECK, Plan, check_options, check_prices
from dimly.errors import DimlyError, shell_join, short_repr
from dimly.files.writing import csv_bytes, move_to_backup, write_durably
from dimly.jobs.inputs import Inputs
from dimly.jobs.planning import cast_votes
from dimly.jobs.replies import costs_per_row, voter_names
from dimly.jobs.result import Result
from dimly.jobs.sheet import SHEET_ROWS, content_cells
from dimly.project import running
from dimly.project.command_context import CommandContext
from dimly.project.names import TO_VOTE


def plan(context: CommandContext, budget: float, costs: Mapping[str, float]) -> Any:
    """Record the budget and costs, refit with forecasts, write `to_vote.csv`, and return the table of forecasts."""
    job = context.require_job()
    if job.model.multi_label or not job.diagnose:
        problem = "several labels a row" if job.model.multi_label else "no diagnosis"
        raise DimlyError(f"{context.path} has {problem}. A plan needs one class a row, and a fit with --diagnose.")
    if any(path.resolve() == (context.path / TO_VOTE).resolve() for path in job.input_paths):
        raise DimlyError(f"The job reads {context.path / TO_VOTE}, which a plan replaces. Save it under another name.")

    def plan_events(inputs: Inputs) -> list[Event]:
        """Validate the costs, including recorded language model prices, and return the event that records the plan."""
        prices = costs_per_row(inputs.checks.history, inputs.dataset)
        prices = {name: cost for name, cost in prices.items() if cost > 0} | dict(costs)
        check_prices(budget, prices)
        check_options(cast_votes(inputs), prices)
        return [Planned(float(budget), {str(name): float(cost) for name, cost in prices.items()}, time.time())]

    result = running.run(context, job, plan_events, quiet=True)
    if result.plan is None or result.inputs is None:
        raise DimlyError(f"The fit in {context.path} could not be judged, so nothing can be forecast.")
    _write_rows_to_vote_on(context, result, result.plan, result.inputs)
    context.listener.planned(result.plan, _next_steps(result.plan, result.inputs))
    result.plan.table.attrs["recommendation"] = result.plan.recommendation
    return result.plan.table


def _write_rows_to_vote_on(context: CommandContext, result: Result, plan: Plan, inputs: Inputs) -> None:
    """Write `to_vote.csv` with the most useful rows that the budget buys from the best voter.

    Only voters that can be given chosen rows count. If there is none, as many rows as a sheet has are written. A file
    that the user has changed is first moved to `earlier/`.
    """
    ranked = [*(plan.best.rows if plan.best else ()), *plan.table.dropna(subset="gain").index]
    voter = next((name for name in ranked if name != CHECK and not plan.voters[name].is_asked_at_random), None)
    rows = result.diagnosis.next_votes(SHEET_ROWS if voter is None else plan.rows_for(voter, plan.budget), voter)
    columns = pd.concat(
        [inputs.dataset.id_frame().iloc[rows].reset_index(drop=True), pd.DataFrame(content_cells(inputs, rows))], axis=1
    )
    columns = columns.loc[:, ~columns.columns.duplicated()]
    data, path = csv_bytes([columns.columns, *columns.to_numpy().tolist()], with_mark=False), context.path / TO_VOTE
    with context.folder.appending(inputs) as checks:
        if path.exists() and digest_of(path.read_bytes()) not in [
            copy.digest for copy in checks.history.copies[TO_VOTE]
        ]:
            context.listener.note(f"{path} had been changed, and is now {move_to_backup(path)}.")
        write_durably(path, data)
        checks.history.add(Copy(TO_VOTE, digest_of(data), time.time()))


def _next_steps(plan: Plan, inputs: Inputs) -> list[str]:
    """Return instructions that carry out the plan's recommendation, or that get the checks a forecast needs."""
    history, folder = inputs.checks.history, shell_join(inputs.folder)
    models = {name: history.voters[id].name for id, name in voter_names(history, inputs.dataset).items()}
    steps = []
    for name, n_rows in (plan.best.rows if plan.best else {}).items():
        if name == CHECK:
            steps.append(f"For the checks, run: dimly review {folder}")
        elif name in models:
            # Pilot rows come in a fixed order, so a longer pilot starts with the rows that are already paid for.
            pilot = shell_join("--as", name, "--pilot", plan.voters[name].n_asked + n_rows, "--max-requests", n_rows)
            command = f"dimly label ... {shell_join('--llm', models[name])} {pilot} --out {folder}"
            steps.append(f"Run its pilot command again, as: {command}")
        else:
            command = f"dimly update {folder} --votes FILE"
            steps.append(f"Send {inputs.folder / TO_VOTE} to {short_repr(name)}. With its votes, run: {command}")
    return steps or [f"For the checks, run: dimly review {folder}"] * bool(plan.checks.needs)
