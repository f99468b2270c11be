"""The figures from checks in plain words: what is known, how surely, and the one next step."""

from math import ceil, floor
from typing import Any

import numpy as np
import pandas as pd

from dimly.diagnosis.accuracy.acceptance import Acceptance
from dimly.diagnosis.accuracy.measured import EXACT_ALONE, MAJORITY
from dimly.diagnosis.audit import Audit
from dimly.errors import counted, listed, shown
from dimly.supervision.roles import Forecastable
from dimly.supervision.target import Ordered, Target

# An interval that is wider than this leads its sentence, and the estimate is left out.
_WIDE = 0.15
# What fits on a first screen.
_MOST_GROUPS, _MOST_SHARES, _MOST_SIZES = 2, 3, 4
# A round of checks, and the number that gives the accuracy to within five points at worst.
_ROUND, _ENOUGH = 100, 400
# From this share of the checks, the open ones matter more than further ones would.
_MANY_OPEN = 0.03
USE_IT = "Next: use the model on new rows."


def span(lower: float, upper: float, digits: int = 0) -> str:
    """Rounded outward, so that the words hold wherever the figures do."""
    scale = 100 * 10**digits
    return f"{floor(scale * lower + 1e-9) / scale:.{digits}%} to {ceil(scale * upper - 1e-9) / scale:.{digits}%}"


def digits_for(width: float) -> int:
    """The decimals that percentages deserve, by the width of their interval."""
    return 0 if width >= 0.1 else 1 if width >= 0.01 else 2


def figure(one: Any) -> tuple[str, str]:
    """An accuracy and its interval. From a few checks the estimate would mislead, and the interval stands alone."""
    if one["lower"] > 1 - 1e-9:
        return "100%", ""
    interval = span(one["lower"], one["upper"])
    is_wide = one["upper"] - one["lower"] > _WIDE or one["accuracy"] >= 0.995
    return (interval, "") if is_wide else (f"{one['accuracy']:.0%}", interval)


def how_right(one: Any) -> str:
    leading, interval = figure(one)
    return f"about {leading} right ({interval})" if interval else f"{leading} right"


def sizes_in_words(sizes: Any, n_rows: int) -> str:
    """Say how many rows have each label, or each of the commonest."""
    sizes = sizes.sort_values(ascending=False, kind="stable")
    named = sizes if len(sizes) <= _MOST_SIZES + 1 else sizes[:_MOST_SIZES]
    parts = [f"{count:,} {'are labelled ' * (i == 0)}{shown(label)}" for i, (label, count) in enumerate(named.items())]
    if len(rest := sizes[len(named) :]):
        parts.append(f"{len(rest):,} other classes have {rest.min():,} to {rest.max():,} each")
    return f"Of {counted(n_rows, 'row')}, {', '.join(parts[:-1])}{' and ' * (len(parts) > 1)}{parts[-1]}."


def shares_in_words(table: Any, target: Target) -> list[str]:
    """Return a line for each group, or for the two extremes of many. Of two classes, the rarer says it all.

    Groups are ranked by that class's share, or with ordered classes by their mean.
    """
    by_size = table.groupby("class", sort=False)["adjusted"].mean().sort_values(ascending=False, kind="stable").index
    classes = by_size[1:] if len(by_size) == 2 else by_size[:_MOST_SHARES]
    leading, rank = table[table["class"] == classes[0]].set_index("group")["adjusted"], ""
    names = {group: f"In {shown(group)}" for group in leading.index}
    if len(names) > _MOST_GROUPS:
        if isinstance(target, Ordered):
            values = pd.Series(target.values, target.classes)
            leading = (table["adjusted"] * values[table["class"]].to_numpy()).groupby(table["group"]).sum()
            classes, rank = [values.idxmax()], " mean"
        extremes = {f"Lowest{rank}": leading.idxmin(), f"Highest{rank}": leading.idxmax()}
        names = {group: f"{end} of {len(leading):,} groups, {shown(group)}" for end, group in extremes.items()}
        classes = classes[:1]
    cells = table.set_index(["group", "class"])
    return [
        f"{name if len(leading) > 1 else 'Of all rows'}: "
        + "; ".join(f"{_share(cells.loc[(group, label)])} {shown(label)}" for label in classes)
        + "."
        for group, name in names.items()
    ]


def _share(one: Any) -> str:
    if "bound_lower" in one and one["bound_upper"] - one["bound_lower"] < 1e-9:
        return f"{one['bound_lower']:.2%}"
    digits = digits_for(width := one["upper"] - one["lower"])
    interval = span(one["lower"], one["upper"], digits)
    return interval if width > _WIDE else f"{one['adjusted']:.{digits}%} ({interval})"


def what_is_known(audit: Audit, table: Any, has_features: bool, accepting: Acceptance, focus: int | None) -> list[str]:
    if audit.has_people:
        return ["Totals cannot show how accurate a rate is. The bounds hold in any case, and the rest is assumed."]
    if not audit.n_measuring:
        what = "The accuracy of single rows" if audit.is_of_groups else "Accuracy"
        return [f"{what} is unknown, since no random rows have exact labels."]
    found = [] if focus is None else [_of_the_focus(accepting, focus)]
    first, *others = _accuracies(audit, table, has_features)
    return [*found, " ".join([first, *_unvouched(audit)]), *others, *acceptance_in_words(accepting)]


def _of_the_focus(accepting: Acceptance, focus: int) -> str:
    one = accepting.measured.by_class().iloc[focus]
    precision, recall = (
        "unknown" if np.isnan(one[name]) else span(one[f"{name}_lower"], one[f"{name}_upper"])
        for name in ("precision", "recall")
    )
    return (
        f"For {shown(one['class'])}, precision (its labels that are right) is {precision}, and recall (its rows that "
        f"are found) is {recall}."
    )


def _accuracies(audit: Audit, table: Any, has_features: bool) -> list[str]:
    # Only the checks that a tuned model has not seen measure its predictions.
    n, n_unseen = audit.n_measuring, int(table.loc["predictions", "n"])
    predictions = how_right(table.loc["predictions"]) if n_unseen else "of unknown accuracy"
    labels = f"Labels are {how_right(table.loc['labels'])}, from {n:,} check{'s' * (n > 1)}."
    # A baseline's one figure makes no allowance for the worst, and would look better for it.
    compares, others, errors = not _unvouched(audit), [], ""
    if MAJORITY in table.index and compares and (majority := table.loc[MAJORITY])["n"]:
        share = majority["rows"] / audit.sample.n_rows
        where = "The" if share == 1 else f"On the {counted(majority['rows'], 'row')} with a vote, the"
        others.append(f"{where} majority vote is {how_right(majority)}.")
    if "mae" in table:
        errors = f" The labels' mean absolute error is about {table.loc['labels', 'mae']:.2f}."
        is_known = MAJORITY in table.index and table.loc[MAJORITY, "n"]
        errors += f" The median vote's is about {table.loc[MAJORITY, 'mae']:.2f}." if is_known else ""
    if EXACT_ALONE not in table.index:
        return [f"Predictions are {predictions}, measured on {n_unseen:,} labels that were held out.{errors}"]
    if has_features:
        alone = f" Learnt from the exact labels alone, they would be {how_right(table.loc[EXACT_ALONE])}." * compares
        others.append(f"Predictions for new rows, which have only their features to go by, are {predictions}.{alone}")
    return [labels + errors, *others]


def _unvouched(audit: Audit) -> list[str]:
    counts = {
        "row(s) that had no chance to be checked": audit.sample.is_unreached.sum(),
        "row(s) that were skipped, or still await an answer": np.sum(~audit.sample.answered),
    }
    parts = [f"{count:,} {what}" for what, count in counts.items() if count]
    return [f"The interval allows for the worst on {' and '.join(parts)}."] if parts else []


def acceptance_in_words(accepting: Acceptance) -> list[str]:
    measured, level, n_open = accepting.measured, f"{100 * accepting.target:g}%", accepting.open_rows.sum()
    if len(measured.sample.checked) == measured.sample.n_rows or not n_open:
        return []
    n_later = np.sum(accepting.contradicting & accepting.open_rows)
    later = [f"The checks of {n_later:,} later rows contradict that guarantee, so none of those is accepted."]
    if not (count := accepting.accepted.sum()):
        return [f"No unchecked label can yet be accepted as {level} right."]
    lacking = listed(measured.target.classes[k] for own, _ in accepting.lacking for k in own)
    each = f", class by class{f'; none of {lacking}' * bool(lacking)}" if accepting.is_by_class else ""
    return [
        f"{count:,} of the {n_open:,} unchecked labels are accepted: at least {level} right, at 95% confidence{each}.",
        *later * bool(n_later),
    ]


def next_step(audit: Audit, labels: Any, accepting: Acceptance, focus: int | None, status: str) -> str:
    if audit.has_people:
        return "Next: to narrow the ranges, add a survey of individuals, or districts that are mostly of one kind."
    if any(source.groups is not None for source in audit.evidence.of(Forecastable)):
        return "Next: to find the positive rows, test the members of positive groups, least certain first."
    unchecked, checked = int(np.count_nonzero(audit.evidence.exact_labels() < 0)), audit.n_measuring
    if not unchecked:
        return USE_IT if status == "good" else "Next: add rows, or columns that tell the classes apart."
    batch, sample, level = min(_ROUND, unchecked), audit.sample, f"{100 * accepting.target:g}%"
    if not checked:
        return f"Next: check {batch:,} rows, to measure the accuracy."
    if sample.is_unreached.any():
        return f"Next: check {batch:,} more rows, so that those which had no chance are measured too."
    # Each check that stays open widens the interval, however many others are answered.
    n_open = int(np.sum(~sample.answered))
    answer_them = f"Next: give your best answer for the {n_open:,} open row(s), which count as wrong until then."
    if n_open > _MANY_OPEN * checked:
        return answer_them
    if focus is not None:
        return f"Next: check {batch:,} more rows, to narrow the figures for {shown(audit.classes[focus])}."
    # Too few checks to accept any row are also too few to foretell how many would do.
    if any(needed.more for _, needed in accepting.lacking):
        return f"Next: check more rows. The surest labels look good enough to be accepted as {level} right."
    if accepting.accepted.any():
        others = ", and check the others or leave them out" if accepting.accepted.sum() < unchecked else ""
        return f"Next: use the accepted labels{others}."
    if checked < _ENOUGH / 2 and labels["upper"] - labels["lower"] > 0.1:
        return f"Next: check {batch:,} more rows, to narrow the interval and improve the labels."
    if n_open:
        return answer_them
    return (
        f"Next: improve the sources, or ask for less than {level}: no labels look sure enough for checks alone to do."
    )
