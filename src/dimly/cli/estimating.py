"""`dimly estimate`: coefficients, shares and differences, from a finished folder."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dimly.cli.printing import collected_warnings, say, say_warnings, working
from dimly.cli.results import show_frame
from dimly.diagnosis.diagnose import diagnose
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.regression import CHECK_MORE, variables_in
from dimly.errors import DimlyError, listed, shown, warn
from dimly.files.table import Table
from dimly.files.writing import staged_folder, write_table
from dimly.jobs.dataset import placed_in
from dimly.jobs.inputs import finished_fit
from dimly.jobs.outputs import ESTIMATES, write_methods
from dimly.report import plots, tables
from dimly.report.page import Part, estimates_page

_LINES = 60


class Wanted(NamedTuple):
    formula: str | None
    family: str | None
    cluster: str | None
    width: float | None
    by: str | None
    between: str | None


class Found(NamedTuple):
    """`sentence` is for the methods."""

    table: Any
    parts: list[Part]
    sentence: str


def estimate(folder: Path, wanted: Wanted) -> None:
    _check(wanted)
    with collected_warnings() as warnings, working("Estimating"):
        inputs, model = finished_fit(folder)
        table = inputs.dataset.table
        if inputs.job.model.multi_label:
            raise DimlyError(f"{folder} has several labels a row, and an estimate needs one class a row.")
        named = [*sorted(variables_in(wanted.formula or "1")), *filter(None, (wanted.by, wanted.cluster))]
        for name in (name for name in named if not any(one.startswith(f"{name}.") for one in table.names)):
            table.column(name)
        with placed_in(table):
            diagnosis = diagnose(model, inputs.X, inputs.y, **inputs.job.aims)
            found = (_shares if wanted.formula is None else _regression)(diagnosis, table, wanted)
        with staged_folder(folder, [*ESTIMATES, "methods.md", "checks.csv"]) as stage:
            write_table(found.table, stage / ESTIMATES[0])
            page = estimates_page(table.path.name, found.parts, diagnosis.methods_with(found.sentence))
            (stage / ESTIMATES[1]).write_text(page, "utf-8", "replace")
            write_methods(diagnosis, inputs.dataset, stage, found.sentence)
    for part in found.parts:
        say(part.title, "bold")
        show_frame(part.lines, _LINES, f"in {ESTIMATES[0]}")
        say(f"{part.note}\n")
    say_warnings(warnings)
    say(f"Wrote {', '.join(ESTIMATES)} and methods.md to {folder}", "bold")


def _check(wanted: Wanted) -> None:
    if (wanted.formula is None) == (wanted.by is None):
        raise DimlyError("Give either --formula F for a regression, or --by COL for the class shares in each group.")
    owner = dict.fromkeys(("family", "cluster", "width"), "formula") | {"between": "by"}
    for name, needed in owner.items():
        if getattr(wanted, name) is not None and getattr(wanted, needed) is None:
            raise DimlyError(f"--{name} goes with --{needed}. Leave it out.")


def _regression(diagnosis: Diagnosis, table: Table, wanted: Wanted) -> Found:
    formula, family, used = str(wanted.formula), wanted.family or "linear", variables_in(str(wanted.formula))
    names = [name for name in table.names if name in formula and name.split(".")[0] in used]
    data = pd.DataFrame(
        {name: table.numbers(name) if table.kind(name) == "number" else table.text(name) for name in names},
        pd.RangeIndex(len(table)),
    )
    cluster = None if wanted.cluster is None else table.keys([wanted.cluster])
    found = diagnosis.regression(formula, data, family=family, cluster=cluster, width=wanted.width)
    errors = "robust standard errors" + (f" clustered by {shown(wanted.cluster)}" if cluster is not None else "")
    note = (
        f"{'Log-odds' if family == 'logistic' else 'Coefficients'}, corrected by the checked rows, with {errors}. "
        "Worth is how many checks alone would be as precise."
    )
    slopes = found.drop("Intercept", errors="ignore") if len(found) > 1 else found
    plot = plots.effects(slopes[["estimate", "lower", "upper"]].reset_index(), "coefficient")
    for term, more in found.get("more_checks", {}).items():
        needs = (
            "more rows than there are" if np.isinf(more) else f"about {more:,.0f} more checks" if more else "no more"
        )
        note += f"\nFor a width of {wanted.width:g}, {term} needs {needs}."
    sentence = (
        f"We fitted the {family} regression `{formula}`, where `label` is the true class, by correcting its estimating "
        f"equation in that way, with {errors}."
    )
    return Found(found.reset_index(), [Part(formula, note, tables.coefficient_lines(found), plot)], sentence)


def _shares(diagnosis: Diagnosis, table: Table, wanted: Wanted) -> Found:
    groups, by = table.keys([str(wanted.by)]), shown(wanted.by)
    counts, found = diagnosis.checks_by(groups), diagnosis.shares(groups)
    pair = [] if wanted.between is None else _pair(wanted.between, set(found["group"]))
    if unchecked := counts.index[counts == 0].tolist():
        problem = f"No checked row has {by} = {listed(unchecked)}, so nothing measures the shares there. {CHECK_MORE}"
        if set(pair) & set(unchecked):
            raise DimlyError(problem)
        warn(problem)
    lines = tables.share_lines(found).rename(columns={"Group": wanted.by})
    if len(counts):
        lines["Checks in the group"] = counts[found["group"]].to_numpy()
    note = "Corrected by the checked rows." if len(counts) else "They rest on the sources' own assumptions."
    parts, sentence = (
        [Part(f"Shares by {wanted.by}", note, lines, plots.shares(found))],
        f"We estimated the class shares for each value of {by}.",
    )
    if pair:
        gaps, (one, other) = diagnosis.difference(groups, *pair), map(shown, pair)
        plot = plots.effects(gaps, "difference in share")
        parts.insert(
            0,
            Part(
                f"{one} less {other}",
                "Each class's share in the first, less that in the second.",
                tables.difference_lines(gaps),
                plot,
            ),
        )
        sentence += f" The interval for the difference between {one} and {other} combines the two groups' own."
        found = pd.concat(
            [found, gaps.rename(columns={"difference": "adjusted"}).assign(group=f"{pair[0]} less {pair[1]}")]
        )
    return Found(found.rename(columns={"adjusted": "estimate", "share": "uncorrected"}), parts, sentence)


def _pair(text: str, groups: set[str]) -> list[str]:
    """A group's own name may hold a comma."""
    pairs = [[text[:i].strip(), text[i + 1 :].strip()] for i, mark in enumerate(text) if mark == ","]
    if not pairs or pairs[0][0] == pairs[0][1]:
        raise DimlyError(f"--between {text} does not name two groups. Write it as A,B, from {listed(sorted(groups))}.")
    return next((pair for pair in pairs if set(pair) <= groups), pairs[0])
