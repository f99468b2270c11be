"""How each file, column and source was understood."""

from collections import defaultdict
from numbers import Real
from typing import Any

import pandas as pd

from dimly.arrays import first
from dimly.cli.printing import say, show_table
from dimly.errors import listed, shown
from dimly.jobs.dataset import Dataset
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import classes_of

_COLUMNS = 40


def describe(dataset: Dataset, kinds: dict[str, str], y: Supervision | None) -> None:
    """Print how each file and column was understood."""
    for table in dataset.files:
        say(f"Read {table.path}", "bold")
        for note in table.notes:
            say(f"  {note}")
    say(f"{len(dataset.table):,} rows", "bold")
    columns = defaultdict(list)
    for name in dataset.table.names:
        columns[f"features ({kinds[name]})" if name in kinds else dataset.roles[name]].append(name)
    for role, names in columns.items():
        say(f"  {role}: {listed(names, 8)}")
    if not kinds:
        say("  no features")
    if "text" in kinds.values() and not dataset.job.model.embed:
        say(
            "  Text is read as words. --embed adds their meaning, from a 23 MB model: it helps most with few labels.",
            "dim",
        )
    if y is not None:
        job = dataset.job
        classes = job.target.choices(map(str, classes_of(y, job.other)))
        say(f"{len(classes):,} {'answers' if job.model.multi_label else 'classes'}: {listed(classes, 12)}", "bold")
        for source in y.named_sources():
            unit = "rows" if source.groups is None else "groups" if source.ties_rows else "pairs"
            size = f": {len(source):,} {unit}" if len(source) and not source.is_balance else ""
            voters = f", from {listed(source.voters, 4)}" if None not in source.voters else ""
            say(f"  {source.where}{size}{voters}")


def describe_columns(dataset: Dataset, kinds: dict[str, str], X: Any) -> None:
    """Each column's first cell, beside what was made of it."""
    table, lines = dataset.table, []
    for name in table.names[:_COLUMNS]:
        gaps = pd.isna(cells := table.text(name))
        read = X[name] if kinds.get(name) in ("number", "date") else None
        row = first(~gaps if read is None else read.notna())
        value = "" if read is None else _as_read(read[row])
        n_gaps = gaps.sum() if read is None else read.isna().sum()
        lines.append((name, kinds.get(name) or dataset.roles[name], f"{n_gaps:,}", shown(cells[row] or ""), value))
    say()
    show_table(["Column", "Read as", "Gaps", "For example", "Which is"], lines)
    if len(table.names) > _COLUMNS:
        say(f"  and {len(table.names) - _COLUMNS:,} more")


def _as_read(value: Any) -> str:
    return f"{value:g}" if isinstance(value, Real) else str(value).removesuffix("+00:00")
