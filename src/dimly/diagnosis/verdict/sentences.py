"""Write the verdict's sentences on class sizes, shares, accuracy, accepted labels and the next step."""

from math import ceil, floor
from typing import Any

import numpy as np
import pandas as pd

from dimly.diagnosis.accuracy.acceptance import Acceptance
from dimly.diagnosis.accuracy.measured import EXACT_ALONE, MAJORITY
from dimly.diagnosis.audit import Audit
from dimly.errors import format_count, format_list, short_repr
from dimly.supervision.roles import Forecastable
from dimly.supervision.target import OrdinalTarget, Target

# An interval that is wider than this is shown without its point estimate.
_WIDE_INTERVAL = 0.15
# The most groups, class shares and class sizes that fit on the first screen.
_MAX_GROUPS, _MAX_SHARES, _MAX_SIZES = 2, 3, 4
# The checks to advise for one round, and the number that always gives the accuracy to within five points.
_CHECKS_PER_ROUND, _ENOUGH_CHECKS = 100, 400
# Above this many skipped rows for each check, answering the skipped rows helps more than new checks would.
_MAX_SKIPPED_SHARE = 0.03
USE_IT = "Next: use the model on new rows."


def format_interval(lower: float, upper: float, digits: int = 0) -> str:
    """Format an interval of shares as "85% to 96%", rounded outward so that it contains the exact interval."""
    scale = 100 * 10**digits
    return f"{floor(scale * lower + 1e-9) / scale:.{digits}%} to {ceil(scale * upper - 1e-9) / scale:.{digits}%}"


def decimals_for_width(width: float) -> int:
    """Return how many decimals a percentage should have, given the width of its interval."""
    return 0 if width >= 0.1 else 1 if width >= 0.01 else 2


def format_accuracy(estimate: Any) -> tuple[str, str]:
    """Format an accuracy as a main figure and an interval, such as ("92%", "85% to 96%").

    `estimate` has the keys `accuracy`, `lower` and `upper`. If the interval is wide, or the accuracy would round to
    100%, the point estimate would mislead. The interval is then the main figure, and the second text is empty.
    """
    if estimate["lower"] > 1 - 1e-9:
        return "100%", ""
    interval = format_interval(estimate["lower"], estimate["upper"])
    is_wide = estimate["upper"] - estimate["lower"] > _WIDE_INTERVAL or estimate["accuracy"] >= 0.995
    return (interval, "") if is_wide else (f"{estimate['accuracy']:.0%}", interval)


def accuracy_phrase(estimate: Any) -> str:
    """Return a phrase for an accuracy, such as "about 92% right (85% to 96%)" or "70% to 95% right"."""
    leading, interval = format_accuracy(estimate)
    return f"about {leading} right ({interval})" if interval else f"{leading} right"


def describe_class_sizes(sizes: Any, n_rows: int) -> str:
    """Return a sentence on how many rows have each label. Of many classes, only the largest are named."""
    sizes = sizes.sort_values(ascending=False, kind="stable")
    named = sizes if len(sizes) <= _MAX_SIZES + 1 else sizes[:_MAX_SIZES]
    parts = [
        f"{count:,} {'are labelled ' * (i == 0)}{short_repr(label)}" for i, (label, count) in enumerate(named.items())
    ]
    if len(rest := sizes[len(named) :]):
        parts.append(f"{len(rest):,} other classes have {rest.min():,} to {rest.max():,} each")
    return f"Of {format_count(n_rows, 'row')}, {', '.join(parts[:-1])}{' and ' * (len(parts) > 1)}{parts[-1]}."


def describe_shares(table: Any, target: Target) -> list[str]:
    """Return a sentence on the class shares of each group in a table from `Diagnosis.shares`.

    Of two classes only the rarer is given, and of more only the largest few. With many groups, only the lowest and the
    highest are given: by the share of the first of those classes, or by the mean if the classes are ordered.
    """
    by_size = table.groupby("class", sort=False)["adjusted"].mean().sort_values(ascending=False, kind="stable").index
    classes = by_size[1:] if len(by_size) == 2 else by_size[:_MAX_SHARES]
    value_by_group, qualifier = table[table["class"] == classes[0]].set_index("group")["adjusted"], ""
    names = {group: f"In {short_repr(group)}" for group in value_by_group.index}
    if len(names) > _MAX_GROUPS:
        if isinstance(target, OrdinalTarget):
            values = pd.Series(target.values, target.classes)
            value_by_group = (table["adjusted"] * values[table["class"]].to_numpy()).groupby(table["group"]).sum()
            classes, qualifier = [values.idxmax()], " mean"
        extremes = {f"Lowest{qualifier}": value_by_group.idxmin(), f"Highest{qualifier}": value_by_group.idxmax()}
        names = {
            group: f"{end} of {len(value_by_group):,} groups, {short_repr(group)}" for end, group in extremes.items()
        }
        classes = classes[:1]
    cells = table.set_index(["group", "class"])
    return [
        f"{name if len(value_by_group) > 1 else 'Of all rows'}: "
        + "; ".join(f"{_format_share(cells.loc[(group, label)])} {short_repr(label)}" for label in classes)
        + "."
        for group, name in names.items()
    ]


def _format_share(line: Any) -> str:
    """Format one class share: exactly if the totals fix it, and otherwise with or as its interval."""
    if "bound_lower" in line and line["bound_upper"] - line["bound_lower"] < 1e-9:
        return f"{line['bound_lower']:.2%}"
    digits = decimals_for_width(width := line["upper"] - line["lower"])
    interval = format_interval(line["lower"], line["upper"], digits)
    return interval if width > _WIDE_INTERVAL else f"{line['adjusted']:.{digits}%} ({interval})"


def describe_accuracy(
    audit: Audit, table: Any, has_features: bool, acceptance: Acceptance, focus: int | None
) -> list[str]:
    """Return the verdict's sentences on accuracy, the most important first.

    They cover the `focus` class, the labels, the baselines, the predictions and the accepted labels. `table` is the
    accuracy table. Without random checks, one sentence says that the accuracy is unknown.
    """
    if audit.has_people:
        return ["Totals cannot measure accuracy. The bounds always hold, but the estimates rest on assumptions."]
    if not audit.n_random_checks:
        subject = "The accuracy of single rows" if audit.has_only_group_evidence else "Accuracy"
        return [f"{subject} is unknown, since no random rows have exact labels."]
    on_focus = [] if focus is None else [_describe_focus_class(acceptance, focus)]
    first, *others = _describe_accuracies(audit, table, has_features)
    return [*on_focus, " ".join([first, *_describe_unmeasured_rows(audit)]), *others, *describe_acceptance(acceptance)]


def _describe_focus_class(acceptance: Acceptance, focus: int) -> str:
    """Return a sentence on the precision and recall of the class with index `focus`."""
    # As objects, so that a class that is a whole number does not become a float.
    line = acceptance.measured.by_class().astype(object).iloc[focus]
    precision, recall = (
        "unknown" if np.isnan(line[name]) else format_interval(line[f"{name}_lower"], line[f"{name}_upper"])
        for name in ("precision", "recall")
    )
    return f"For {short_repr(line['class'])}, precision is {precision}, and recall is {recall}."


def _describe_accuracies(audit: Audit, table: Any, has_features: bool) -> list[str]:
    """Return the sentences on the accuracy of the labels, the baselines and the predictions, main one first."""
    # Only the checks that a tuned model has not seen measure its predictions.
    n, n_unseen = audit.n_random_checks, int(table.loc["predictions", "n"])
    predictions = accuracy_phrase(table.loc["predictions"]) if n_unseen else "of unknown accuracy"
    n_picked = len(audit.sample.checked) - n
    checks = f"the {n:,} random ones of {n + n_picked:,} checks" if n_picked > 0 else format_count(n, "check")
    labels = f"Labels are {accuracy_phrase(table.loc['labels'])}, from {checks}."
    # Baselines are left out if some rows are unmeasured: a point estimate ignores those, and would look too good.
    shows_baselines, others, mae_text = not _describe_unmeasured_rows(audit), [], ""
    if MAJORITY in table.index and shows_baselines and (majority := table.loc[MAJORITY])["n"]:
        share = majority["rows"] / audit.sample.n_rows
        where = "The" if share == 1 else f"On the {format_count(majority['rows'], 'row')} with a vote, the"
        others.append(f"{where} majority vote is {accuracy_phrase(majority)}.")
    if "mae" in table:
        mae_text = f" The labels' mean absolute error is about {table.loc['labels', 'mae']:.2f}."
        is_known = MAJORITY in table.index and table.loc[MAJORITY, "n"]
        mae_text += f" The median vote's is about {table.loc[MAJORITY, 'mae']:.2f}." if is_known else ""
    if EXACT_ALONE not in table.index:
        return [f"Predictions are {predictions}, measured on {n_unseen:,} labels that were held out.{mae_text}"]
    if has_features:
        exact_only_text = (
            f" Trained on the exact labels alone, they would be {accuracy_phrase(table.loc[EXACT_ALONE])}."
            * shows_baselines
        )
        others.append(f"Predictions for new rows, from their features alone, are {predictions}.{exact_only_text}")
    return [labels + mae_text, *others]


def _describe_unmeasured_rows(audit: Audit) -> list[str]:
    """Return a sentence on the skipped rows and those that could not be drawn, or no sentence if there are none."""
    counts = {
        "row(s) that had no chance of being drawn": audit.sample.is_unreached.sum(),
        "row(s) that were skipped, or still await an answer": np.sum(~audit.sample.answered),
    }
    parts = [f"{count:,} {what}" for what, count in counts.items() if count]
    return [f"The interval allows for the worst on {' and '.join(parts)}."] if parts else []


def describe_acceptance(acceptance: Acceptance) -> list[str]:
    """Return the sentences on how many unchecked labels are accepted. There are none if every row is checked."""
    measured, level, n_open = acceptance.measured, f"{100 * acceptance.target:g}%", acceptance.open_rows.sum()
    if len(measured.sample.checked) == measured.sample.n_rows or not n_open:
        return []
    n_later = np.sum(acceptance.contradicting_rows & acceptance.open_rows)
    later = [f"Checks contradict that guarantee for {n_later:,} newer rows, so none of those is accepted."]
    if not (count := acceptance.accepted.sum()):
        return [f"No unchecked label can yet be accepted as {level} right."]
    unaccepted_classes = format_list(
        measured.target.classes[k] for classes, _ in acceptance.classes_without_threshold for k in classes
    )
    exception = f"; none is labelled {unaccepted_classes}" if unaccepted_classes else ""
    by_class = f", for each class{exception}" if acceptance.is_by_class else ""
    return [
        f"{count:,} of the {n_open:,} unchecked labels are accepted: "
        f"at least {level} right, at 95% confidence{by_class}.",
        *later * bool(n_later),
    ]


def next_step(audit: Audit, labels: Any, acceptance: Acceptance, focus: int | None, status: str) -> str:
    """Return the one sentence, starting with "Next:", that tells the user what to do now.

    The first case that applies wins. `labels` is the accuracy table's line for the labels, and `status` the verdict's.
    """
    if audit.has_people:
        return "Next: to narrow the ranges, add a survey of individuals, or districts where one group dominates."
    if any(source.groups is not None for source in audit.evidence.of(Forecastable)):
        return "Next: to find the positive rows, test the members of positive groups, least certain first."
    n_unchecked, n_checked = int(np.count_nonzero(audit.evidence.exact_labels() < 0)), audit.n_random_checks
    if not n_unchecked:
        return USE_IT if status == "good" else "Next: add rows, or columns that tell the classes apart."
    batch, sample, level = min(_CHECKS_PER_ROUND, n_unchecked), audit.sample, f"{100 * acceptance.target:g}%"
    if not n_checked:
        return f"Next: check {batch:,} rows, to measure the accuracy."
    if sample.is_unreached.any():
        return f"Next: check {batch:,} more rows, to measure the rows that earlier rounds could not draw."
    # Each unanswered row widens the interval, however many others are answered.
    n_open = int(np.sum(~sample.answered))
    answer_them = f"Next: give your best answer for the {n_open:,} unanswered row(s), which count as wrong until then."
    if n_open > _MAX_SKIPPED_SHARE * n_checked:
        return answer_them
    if focus is not None:
        return f"Next: check {batch:,} more rows, to narrow the intervals for {short_repr(audit.classes[focus])}."
    # No number is given: checks that are too few to accept a row are also too few to forecast how many are needed.
    if any(needed.more for _, needed in acceptance.classes_without_threshold):
        return f"Next: check more rows. The surest labels may then be accepted as {level} right."
    if acceptance.accepted.any():
        others = ", and check the others or leave them out" if acceptance.accepted.sum() < n_unchecked else ""
        return f"Next: use the accepted labels{others}."
    if n_checked < _ENOUGH_CHECKS / 2 and labels["upper"] - labels["lower"] > 0.1:
        return f"Next: check {batch:,} more rows, to narrow the interval and improve the labels."
    if n_open:
        return answer_them
    return f"Next: improve the sources, or lower the target accuracy. More checks alone are unlikely to show {level}."


def describe_lapse(target: float) -> str:
    """Return the sentence that says that the guarantee of the `target` accuracy no longer holds."""
    return (
        f"The guarantee of {100 * target:g}% accuracy on new rows has lapsed: checks of the newest rows contradict it."
    )
