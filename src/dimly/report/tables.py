"""Format a diagnosis's tables for display, in the report, the review page and the terminal."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.diagnosis.accuracy.measured import MAJORITY
from dimly.diagnosis.explanation.drivers import feature_display_names
from dimly.diagnosis.sources.advice import NEEDED, REMOVABLE, UNDECIDED
from dimly.diagnosis.sources.voter_accuracy import ALL_ROWS, CHECKS
from dimly.diagnosis.verdict.sentences import decimals_for_width, format_accuracy, format_interval
from dimly.errors import format_count, format_list, format_money
from dimly.supervision.voted import TIED


def percent(values: Any, digits: int = 0) -> list[str]:
    """Format shares as percentages. A positive share that would round to 0 becomes "under 1%" or the like."""
    step = 0.01 / 10**digits
    return [
        "" if pd.isna(value) else f"under {step:.{digits}%}" if 1e-9 < value <= step / 2 else f"{value:.{digits}%}"
        for value in values
    ]


def _format_intervals(lower: Any, upper: Any, digits: int = 0) -> list[str]:
    """Format each interval as "85% to 96%", or as "" if it is missing."""
    return ["" if pd.isna(low) else format_interval(low, high, digits) for low, high in zip(lower, upper, strict=True)]


def accuracy_lines(table: Any, has_features: bool) -> Any:
    """Return the accuracy table's measured lines, with display names, for the report's plot.

    Without features, the lines that depend on them are left out. If the only lines are the labels and the predictions,
    only the predictions are kept.
    """
    names = {"labels": "dimly's labels", "predictions": "dimly, from features alone"}
    if MAJORITY in table.index and table.loc[MAJORITY, "rows"] < table.loc["labels", "rows"]:
        names[MAJORITY] = "Majority, on voted rows"
    table = table if has_features else table.drop(["predictions", "exact labels alone"], errors="ignore")
    table = table.drop("labels") if len(table) == 2 and "predictions" in table.index else table
    return table.set_axis([names.get(name, f"The {name}") for name in table.index]).dropna(subset="accuracy")


def batch_lines(table: Any) -> Any:
    """Format each batch's size, checks and accuracy interval for display, newest first."""
    columns = {"Batch": table["batch"], "Rows": table["rows"], "Checks": table["n"]}
    return pd.DataFrame(
        columns
        | {"Accuracy": [interval or "unknown" for interval in _format_intervals(table["lower"], table["upper"])]}
    )[::-1]


def model_lines(table: Any) -> Any:
    """Return the accuracy of the new and the earlier model, with display names, for the report's plot."""
    return table.drop("gain").rename(index="The {} model".format)


def size_lines(sizes: Any) -> Any:
    """Format each class's number and share of rows for display, largest first."""
    sizes = sizes.sort_values(ascending=False, kind="stable")
    return pd.DataFrame({"Class": sizes.index, "Rows": sizes.map("{:,}".format), "Share": percent(sizes / sizes.sum())})


def class_lines(table: Any) -> Any:
    """Format the precision and recall of each class that occurs in the checks for display, worst first."""
    table = table[(table["n"] > 0) | (table["given"] > 0)]
    table = table.iloc[np.argsort(table[["precision", "recall"]].min(axis=1).to_numpy(), kind="stable")]
    return pd.DataFrame({"Class": table["class"]} | _precision_recall_columns(table) | {"Checked rows": table["n"]})


def _precision_recall_columns(table: Any) -> dict[str, list[str]]:
    """Return the display columns for precision and recall.

    They have intervals only, since a rare class's point estimate may rest on one or two rows.
    """
    return {
        name.capitalize(): _format_intervals(table[f"{name}_lower"], table[f"{name}_upper"])
        for name in ("precision", "recall")
    }


def acceptance_lines(table: Any) -> Any:
    """Format the accepted rows and the confidence threshold of each target accuracy for display."""
    return pd.DataFrame(
        {
            "Target accuracy": [f"{100 * target:g}%" for target in table["target"]],
            "Accepted": [
                f"{line.rows:,} rows ({line.share:.0%})" if line.rows else "none" for line in table.itertuples()
            ],
            "Min. confidence": ["" if pd.isna(value) else f"{value:g}" for value in table["min_confidence"]],
            "Right in checks": [
                f"{line.accuracy:.0%} of {line.n:,}" if line.rows else "" for line in table.itertuples()
            ],
        }
    )


def share_lines(table: Any) -> Any:
    """Format a table of class shares for display.

    Shares that the totals fix exactly get a single column. Otherwise any bounds come first, since they need no
    assumption.
    """
    columns = {"Group": table["group"], "Class": table["class"]}
    if "bound_lower" in table and (table["bound_upper"] - table["bound_lower"]).max() < 1e-9:
        return pd.DataFrame(columns | {"Counted share": percent(table["bound_lower"], 2)})
    digits = decimals_for_width((table["upper"] - table["lower"]).min())
    if "bound_lower" in table:
        columns["Certainly within"] = _format_intervals(table["bound_lower"], table["bound_upper"], digits)
    columns["95% range"] = _format_intervals(table["lower"], table["upper"], digits)
    return pd.DataFrame(columns | {"Estimate": percent(table["adjusted"], digits)})


def district_lines(table: Any) -> Any:
    """Format each district's estimated class shares and their bounds for display."""
    names = {
        "District": table["district"],
        "Group": table["group"],
        "Class": table["class"],
        "People": table["people"].round().astype(int),
    }
    return pd.DataFrame(
        names
        | {
            "Certainly within": _format_intervals(table["bound_lower"], table["bound_upper"]),
            "Estimate": percent(table["share"]),
        }
    )


def rule_lines(table: Any) -> Any:
    """Format each rule's coverage, overlap, conflicts and precision for display, highest coverage first."""
    table = table.sort_values("fires", ascending=False, kind="stable")
    shares = {name.capitalize(): percent(table[name]) for name in ("overlap", "conflicts")}
    return pd.DataFrame(
        {"Rule": table["rule"], "Says": table["answer"], "Coverage": percent(table["coverage"], 1)}
        | shares
        | {"Precision": _format_intervals(table["exact_lower"], table["exact_upper"])}
    )


def without_rules(voters: Any, rules: Any) -> Any:
    """Return the lines of the `voters` table that have at least one vote and are not rules."""
    return voters[(voters["count"] > 0) & ~voters["source"].isin(rules["source"])]


def voter_lines(table: Any) -> Any:
    """Format each voter's accuracy, and how it was measured, for display. Figures are rounded as in the verdict."""
    figures = [format_accuracy(voter) if voter["measured_by"] else ("unknown", "") for _, voter in table.iterrows()]
    bases = zip(table["measured_by"], table["checks"], strict=True)
    columns = {
        "Voter": table["annotator"],
        "Votes": table["count"],
        "Accuracy": [f"{leading} ({interval})" if interval else leading for leading, interval in figures],
        "Applies to": table["about"].where(table["about"].eq(ALL_ROWS).any() & (table["about"] != "")),
        "Measured by": [format_count(n_checks, "check") if basis == CHECKS else basis for basis, n_checks in bases],
    }
    return pd.DataFrame(columns | {"Family": table["family"], "Copy of": table["copy_of"]})


def removable_voters(table: Any) -> str:
    """Return a sentence that names the voters that can all be removed together, or "" if there are none."""
    removable = table[table["can_drop"] & (table["count"] > 0)].sort_values("count", ascending=False, kind="stable")
    names, share = format_list(removable["annotator"], 4), removable["share_of_votes"].sum()
    return f"Removing {names} would not lower the accuracy, and would save {share:.0%} of the votes." * bool(
        len(removable)
    )


def advice_on_voters(table: Any) -> str:
    """Return sentences on which voters are needed, which can be removed, and whether any are undecided."""
    table = table[table["count"] > 0]
    needed = table.loc[table["advice"] == NEEDED, "annotator"]
    sentences = [f"The labels need {format_list(needed)}." * bool(len(needed)), removable_voters(table)]
    if len(table) > 1 and any(table["advice"] == UNDECIDED):
        sentences.append(
            f"The checks cannot tell whether any {'other ' * any(sentences)}voter or rule could be removed."
        )
    return " ".join(filter(None, sentences))


def source_lines(table: Any) -> Any:
    """Format what each source adds to the accuracy, and its voters' agreement, for display."""
    added = [
        {NEEDED: f"{source.points_lower:.0f} to {source.points_upper:.0f} points", REMOVABLE: "nothing"}.get(
            source.advice, source.advice
        )
        for source in table.itertuples()
    ]
    columns = {"Source": table["source"], "Kind": table["kind"], "Rows": table["rows"], "Adds to accuracy": added}
    return pd.DataFrame(columns | {"Agreement": table["krippendorff_alpha"].round(2), "Note": table["flag"]})


def inseparable_lines(table: Any) -> Any:
    """Format the pairs of classes that cannot be told apart for display."""
    who = table["by"].map({"sources": "the sources", "checks": "the labels, as the checks show"})
    return pd.DataFrame({"Class": table["a"], "And": table["b"], "Confused by": who})


def duplicate_lines(table: Any, row_names: Any) -> Any:
    """Format the duplicate texts with conflicting labels for display, with up to six rows of each."""
    rows = [", ".join(str(row if row_names is None else row_names[row]) for row in rows[:6]) for rows in table["rows"]]
    labels = [", ".join(map(str, labels)) for labels in table["labels"]]
    return pd.DataFrame({"Text": table["text"], "Labels": labels, "From": table["by"], "Rows": rows})


def close_pair_lines(pairs: Any, classes: Any) -> Any:
    """Format the pairs of close clusters for display, under their names in the `classes` table."""
    names = classes.set_index("cluster")["class"]
    return pd.DataFrame(
        {"Class": pairs["a"].map(names), "And": pairs["b"].map(names), "Shared neighbours": percent(pairs["share"])}
    )


def driver_lines(table: Any) -> Any:
    """Format each class's most correlated features for display, with one line for each class."""
    words = feature_display_names(table).groupby(table["class"], sort=False).agg(", ".join)
    return words.rename_axis("Class").reset_index(name="Correlated features")


def suspect_lines(table: Any) -> Any:
    """Format the statements that are likely to be wrong for display.

    Tied votes show no doubt: they are ranked as a coin toss, which is not a real probability.
    """
    is_tied = table["reason"] == TIED
    columns = {
        "Row": table["row"],
        "Group": table["group"],
        "Text": table.get("text"),
        "Label": table.get("label"),
        "Given": [
            f"a tie: {given.replace('|', ', ')}" if tied else given
            for given, tied in zip(table["given"], is_tied, strict=True)
        ],
    }
    return pd.DataFrame(
        columns
        | {
            "Suggestion": table["suggestion"].where(table["suggestion"] != table["given"]),
            "Doubt": percent(table["doubt"].mask(is_tied)),
            "Source": table["source"] if table["source"].nunique() > 1 else None,
        }
    )


def next_lines(table: Any) -> Any:
    """Format the rows to label next, and the pools to retest, for display."""
    columns = {
        "Row": table["row"],
        "Pool to retest": table["group"],
        "Text": table.get("text"),
        "Best guess": table["likeliest"],
    }
    return pd.DataFrame(columns | {"Tests": table["cost"].where(table["group"].notna()).astype("Int64")})


def label_lines(table: Any) -> Any:
    """Format each label's share, accuracy, precision and recall for display, for a multi-label model."""
    columns = {"Label": table.index, "Share of rows": percent(table["share"]) if "share" in table else None}
    columns |= {"Accuracy": percent(table["accuracy"]), "95% range": _format_intervals(table["lower"], table["upper"])}
    return pd.DataFrame(columns | _precision_recall_columns(table)).dropna(axis=1)


def _format_numbers(values: Any) -> list[str]:
    """Format numbers to three significant digits, or as "" if they are missing."""
    return ["" if pd.isna(value) else f"{value:#.3g}".rstrip(".") for value in values]


def coefficient_lines(table: Any) -> Any:
    """Format a regression table for display. A term that could not be estimated shows its note instead."""
    alone = _format_numbers(table["checks_alone"]), _format_numbers((table["checks_upper"] - table["checks_lower"]) / 2)
    columns = {
        "Term": table.index,
        "Estimate": _format_numbers(table["estimate"]),
        "95% interval": list(map("{} to {}".format, _format_numbers(table["lower"]), _format_numbers(table["upper"]))),
        "Checks alone": list(map("{} ± {}".format, *alone)),
        "Weak labels alone": _format_numbers(table["weak_alone"]),
        "Worth": [f"{value:,.0f}" for value in table["worth"]],
    }
    lines, is_marked = pd.DataFrame(columns), (table["note"] != "").to_numpy()
    lines.iloc[is_marked, 1:] = ""
    lines.loc[is_marked, "95% interval"] = table["note"].to_numpy()[is_marked]
    return lines


def leaderboard_lines(table: Any, is_share: bool) -> Any:
    """Format a leaderboard for display, in percentages if `is_share`."""

    def formatted(values: Any) -> list[str]:
        """Format win rates as percentages, and scores with two decimals."""
        return percent(values, 1) if is_share else ["" if pd.isna(value) else f"{value:.2f}" for value in values]

    ranks = zip(table["best_rank"], table["worst_rank"], strict=True)
    columns = {
        "System": table.index,
        "Estimate": formatted(table["estimate"]),
        "95% interval": list(map("{} to {}".format, formatted(table["lower"]), formatted(table["upper"]))),
        "Rank": [str(best) if best == worst else f"{best} to {worst}" for best, worst in ranks],
    }
    return pd.DataFrame(columns | {"Checks": table["checks"].to_numpy(), "Rows": table["rows"].to_numpy()})


def plan_lines(table: Any) -> Any:
    """Format a plan's forecasts for display. The columns that only checks have are left out if they are empty."""
    gains = [
        f"needs {line.needs}"
        if line.needs
        else f"{100 * line.gain:+.1f} ({100 * line.lower:+.1f} to {100 * line.upper:+.1f})"
        for line in table.itertuples()
    ]
    columns = {"Option": table.index, "Rows": table["rows"].map("{:,}".format), "Cost": table["cost"].map(format_money)}
    lines = pd.DataFrame(columns | {"Forecast gain, in points": gains})
    if table["width"].notna().any():
        lines["Interval width"] = ["" if pd.isna(width) else f"{100 * width:.0f} points" for width in table["width"]]
        lines["Checked or accepted"] = percent(table["accepted"])
    return lines


def difference_lines(table: Any) -> Any:
    """Format the differences in class shares between two groups for display, in percentage points."""
    value, lower, upper = (
        [f"{100 * share:+.1f}" for share in table[name]] for name in ("difference", "lower", "upper")
    )
    spans = [f"{low} to {high}" for low, high in zip(lower, upper, strict=True)]
    return pd.DataFrame({"Class": table["class"], "Difference, in points": value, "95% interval": spans})
