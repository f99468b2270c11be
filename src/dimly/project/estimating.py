"""Implements `dimly estimate`, and marks its estimates as out of date after a later fit."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dimly.checking.events import Estimated
from dimly.diagnosis.diagnose import diagnose
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.population.regression import CHECK_MORE, variables_in
from dimly.errors import DimlyError, format_count, format_list, short_repr, warn
from dimly.estimators.persistence import load
from dimly.files.table import Table
from dimly.files.writing import staged_folder, write_table
from dimly.jobs.dataset import locating_errors
from dimly.jobs.inputs import Inputs
from dimly.project.command_context import CommandContext
from dimly.project.names import CHECKS, ESTIMATES, METHODS, MODEL, OUTDATED_ESTIMATES
from dimly.project.outputs import write_methods
from dimly.report import plots, tables
from dimly.report.page import EstimateSection, estimates_page


class EstimateOptions(NamedTuple):
    """The options of `dimly estimate`, which say what to estimate.

    Exactly one of `formula` (a regression), `by` (class shares by group), `scores` and `sides` (leaderboards) is set.
    """

    formula: str | None
    family: str | None
    cluster: str | None
    width: float | None
    by: str | None
    between: str | None
    scores: str | None
    sides: str | None

    def check(self) -> None:
        """Raise DimlyError unless exactly one kind of estimate is requested and the other options suit it."""
        if sum(kind is not None for kind in (self.formula, self.by, self.scores, self.sides)) != 1:
            raise DimlyError(
                "Give either --formula F for a regression, --by COL for the class shares in each group, --scores COL "
                "for each system's mean, or --sides COL_A,COL_B for win rates."
            )
        needs = {
            "family": ["formula"],
            "width": ["formula"],
            "between": ["by"],
            "cluster": ["formula", "scores", "sides"],
        }
        for name, kinds in needs.items():
            if getattr(self, name) is not None and all(getattr(self, kind) is None for kind in kinds):
                raise DimlyError(f"--{name} goes with --{' or --'.join(kinds)}. Leave it out.")

    def system_columns(self, table: Table) -> list[str]:
        """Return the columns that name a leaderboard's systems: two for `sides`, one for `scores`, otherwise none."""
        return (
            _split_pair(self.sides, set(table.names), "--sides", "columns")
            if self.sides is not None
            else list(filter(None, [self.scores]))
        )


class EstimateResult(NamedTuple):
    """An estimate: its `table` for `estimates.csv`, `parts` for `estimates.html`, and `sentence` for `methods.md`."""

    table: Any
    parts: list[EstimateSection]
    sentence: str


def estimate(context: CommandContext, question: EstimateOptions) -> Any:
    """Compute the requested estimates from the folder's saved model, write their files, and return their table."""
    inputs = context.folder.read_inputs(context.require_job())
    table, model = inputs.dataset.table, inputs.job.make_classifier()
    if inputs.job.model.multi_label:
        raise DimlyError(f"{context.path} has several labels a row, and an estimate needs one class a row.")
    _check_columns(inputs, question)
    model.state_ = load(context.path / MODEL).state_
    with locating_errors(table):
        diagnosis = diagnose(model, inputs.X, inputs.y, **inputs.job.diagnosis_options)
        compute = (
            _estimate_regression
            if question.formula is not None
            else _estimate_shares
            if question.by is not None
            else _estimate_leaderboard
        )
        answer = compute(diagnosis, table, question)
    page = estimates_page(table.path.name, answer.parts, diagnosis.methods_with(answer.sentence))
    with context.folder.changing(), staged_folder(context.path, [*ESTIMATES, METHODS, CHECKS]) as stage:
        write_table(answer.table, stage / ESTIMATES[0])
        (stage / ESTIMATES[1]).write_text(page, "utf-8", "replace")
        write_methods(diagnosis, inputs.dataset, stage, answer.sentence)
        with inputs.record.appending() as history:
            history.add(Estimated(inputs.digest(inputs.checks.history), answer.sentence, time.time()))
    context.listener.estimated(answer.parts)
    return answer.table


def _check_columns(inputs: Inputs, question: EstimateOptions) -> None:
    """Raise DimlyError if a column that the estimate uses is missing from the table or from the added batches."""
    table = inputs.dataset.table
    used_columns = [*sorted(variables_in(question.formula or "1")), *filter(None, (question.by, question.cluster))]
    used_columns += question.system_columns(table)
    for name in (name for name in used_columns if not any(column.startswith(f"{name}.") for column in table.names)):
        table.column(name)
        if name in inputs.dataset.batches.absent_columns:
            raise DimlyError(
                f"The rows that were added to {inputs.folder} have no column {short_repr(name)}, since only the "
                f"columns that the job uses are stored. Put all the rows into {inputs.job.data}, and estimate again."
            )


def current_estimate_sentence(inputs: Inputs) -> str:
    """Return the methods sentence for the folder's estimates if they were made from these inputs, and otherwise ""."""
    events, history = inputs.checks.history.of(Estimated), inputs.checks.history
    is_current = events and (inputs.folder / ESTIMATES[0]).exists() and events[-1].inputs == inputs.digest(history)
    return events[-1].sentence if is_current else ""


def stage_outdated_estimates(folder: Path, inputs: Inputs | None, stage: Path) -> None:
    """Stage copies of the estimate files that are marked as out of date, unless they were made from `inputs`.

    With `inputs=None` they are always marked. They cannot be recomputed here: a formula is code, so it is never read
    from a folder.
    """
    table, page = (folder / name for name in ESTIMATES)
    if not table.exists() or (inputs is not None and current_estimate_sentence(inputs)):
        return
    lines = pd.read_csv(table, dtype=str, keep_default_na=False, encoding_errors="replace")
    if OUTDATED_ESTIMATES not in lines:
        warn(f"{table} is now out of date, and is marked so. To renew it, run dimly estimate again.")
        lines.assign(**{OUTDATED_ESTIMATES: "True"}).to_csv(stage / table.name, index=False, lineterminator="\n")
        if page.exists():
            notice = b'</header><p class="advice">These estimates are out of date. Run dimly estimate again.</p>'
            (stage / page.name).write_bytes(page.read_bytes().replace(b"</header>", notice, 1))


def _estimate_regression(diagnosis: Diagnosis, table: Table, question: EstimateOptions) -> EstimateResult:
    """Fit the regression formula, in which `label` is the true class, with its coefficients corrected by the checks."""
    formula, family, variables = str(question.formula), question.family or "linear", variables_in(str(question.formula))
    names = [name for name in table.names if name in formula and name.split(".")[0] in variables]
    data = pd.DataFrame(
        {name: table.numbers(name) if table.kind(name) == "number" else table.text(name) for name in names},
        pd.RangeIndex(len(table)),
    )
    cluster = None if question.cluster is None else table.keys([question.cluster])
    coefficients = diagnosis.regression(formula, data, family=family, cluster=cluster, width=question.width)
    errors = "robust standard errors" + (f" clustered by {short_repr(question.cluster)}" if cluster is not None else "")
    note = (
        f"{'Log-odds' if family == 'logistic' else 'Coefficients'}, corrected by the checked rows, with {errors}. "
        "Worth is the number of checks that would be as precise on their own."
    )
    if n_rows := coefficients.attrs["rows_left_out"]:
        errors += f", leaving out {format_count(n_rows, 'row')} of levels that the checks do not determine"
        note += f" It leaves out {format_count(n_rows, 'row')} of levels that the checks do not determine."
    slopes = coefficients.dropna(subset="estimate")
    slopes = slopes.drop("Intercept", errors="ignore") if len(slopes) > 1 else slopes
    plot = plots.effects(slopes[["estimate", "lower", "upper"]].reset_index(), "coefficient")
    for term, n_more in coefficients.dropna(subset="estimate").get("more_checks", {}).items():
        needs = (
            "more rows than there are"
            if np.isinf(n_more)
            else f"about {n_more:,.0f} more checks"
            if n_more
            else "no more"
        )
        note += f"\nFor a width of {question.width:g}, {term} needs {needs}."
    sentence = (
        f"We fitted the {family} regression `{formula}`, where `label` is the true class, by correcting its estimating "
        f"equation in that way, with {errors}."
    )
    return EstimateResult(
        coefficients.reset_index(),
        [EstimateSection(formula, note, tables.coefficient_lines(coefficients), plot)],
        sentence,
    )


def _estimate_shares(diagnosis: Diagnosis, table: Table, question: EstimateOptions) -> EstimateResult:
    """Estimate the class shares in each group, and the difference between two groups if `between` names them."""
    groups, by = table.keys([str(question.by)]), short_repr(question.by)
    n_checks, shares = diagnosis.count_checks_by(groups), diagnosis.shares(groups)
    pair = (
        [] if question.between is None else _split_pair(question.between, set(shares["group"]), "--between", "groups")
    )
    if unchecked := n_checks.index[n_checks == 0].tolist():
        problem = (
            f"No checked row has {by} = {format_list(unchecked)}, so nothing measures the shares there. {CHECK_MORE}"
        )
        if set(pair) & set(unchecked):
            raise DimlyError(problem)
        warn(problem)
    lines = tables.share_lines(shares).rename(columns={"Group": question.by})
    if len(n_checks):
        lines["Checks in the group"] = n_checks[shares["group"]].to_numpy()
    note = "Corrected by the checked rows." if len(n_checks) else "They rely on the sources' assumptions alone."
    parts, sentence = (
        [EstimateSection(f"Shares by {question.by}", note, lines, plots.shares(shares))],
        f"We estimated the class shares for each value of {by}.",
    )
    if pair:
        differences, (first, second) = diagnosis.difference(groups, *pair), map(short_repr, pair)
        plot = plots.effects(differences, "difference in share")
        parts.insert(
            0,
            EstimateSection(
                f"{first} less {second}",
                "Each class's share in the first group minus its share in the second.",
                tables.difference_lines(differences),
                plot,
            ),
        )
        sentence += f" The interval for the difference between {first} and {second} combines the two groups' intervals."
        shares = pd.concat(
            [shares, differences.rename(columns={"difference": "adjusted"}).assign(group=f"{pair[0]} less {pair[1]}")]
        )
    return EstimateResult(shares.rename(columns={"adjusted": "estimate", "share": "uncorrected"}), parts, sentence)


def _estimate_leaderboard(diagnosis: Diagnosis, table: Table, question: EstimateOptions) -> EstimateResult:
    """Estimate each system's mean score or win rate, and its range of ranks."""
    sides = [table.keys([name]) for name in question.system_columns(table)]
    cluster = None if question.cluster is None else table.keys([question.cluster])
    is_contest = question.sides is not None
    leaderboard = (
        diagnosis.win_rates(sides[0], sides[1], cluster) if is_contest else diagnosis.scores(sides[0], cluster)
    )
    if unchecked := leaderboard.index[leaderboard["checks"] == 0].tolist():
        warn(f"No checked row is of {format_list(unchecked)}, so those systems cannot be measured. {CHECK_MORE}")
    metric = "win rate" if is_contest else "mean score"
    paired = "" if cluster is None else f" Differences between systems are paired by {short_repr(question.cluster)}."
    note = f"The judges' votes, corrected by the checked rows. Intervals and ranks are at 95% confidence.{paired}"
    note += " A win rate is against the opponents that the system met, and a tie counts as half." * is_contest
    part = EstimateSection(
        f"Each system's {metric}",
        note,
        tables.leaderboard_lines(leaderboard, is_contest),
        plots.leaderboard(leaderboard, metric, is_contest),
    )
    sentence = (
        f"We estimated each system's {metric} in that way, with its residual variance shrunk toward the pooled one, "
        f"and its range of ranks from Bonferroni-corrected pairwise tests.{paired}"
    )
    return EstimateResult(leaderboard.reset_index(), [part], sentence)


def _split_pair(text: str, known: set[str], flag: str, noun: str) -> list[str]:
    """Split `A,B` into two names. If a name contains a comma, choose the split that gives two `known` names."""
    pairs = [[text[:i].strip(), text[i + 1 :].strip()] for i, character in enumerate(text) if character == ","]
    if not pairs or pairs[0][0] == pairs[0][1]:
        raise DimlyError(f"{flag} {text} does not name two {noun}. Write it as A,B, from {format_list(sorted(known))}.")
    return next((pair for pair in pairs if set(pair) <= known), pairs[0])
