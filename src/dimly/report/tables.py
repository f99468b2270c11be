"""A diagnosis's tables in a reader's words, for the page and the terminal alike."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.diagnosis.accuracy.measured import MAJORITY
from dimly.diagnosis.explanation.drivers import in_words
from dimly.diagnosis.sources.advice import NEEDED, REMOVABLE, UNDECIDED
from dimly.diagnosis.sources.voter_accuracy import ALL_ROWS, CHECKS
from dimly.diagnosis.verdict.sentences import digits_for, figure, span
from dimly.errors import counted, listed, money
from dimly.supervision.voted import TIED


def percent(values: Any, digits: int = 0) -> list[str]:
    """Write shares as percentages. One that would round to 0 is said to be under the smallest step."""
    step = 0.01 / 10**digits
    return [
        "" if pd.isna(value) else f"under {step:.{digits}%}" if 1e-9 < value <= step / 2 else f"{value:.{digits}%}"
        for value in values
    ]


def _span(lower: Any, upper: Any, digits: int = 0) -> list[str]:
    return ["" if pd.isna(low) else span(low, high, digits) for low, high in zip(lower, upper, strict=True)]


def accuracy_lines(table: Any, has_features: bool) -> Any:
    names = {"labels": "dimly's labels", "predictions": "dimly, from features alone"}
    if MAJORITY in table.index and table.loc[MAJORITY, "rows"] < table.loc["labels", "rows"]:
        names[MAJORITY] = "Majority, where voted"
    table = table if has_features else table.drop(["predictions", "exact labels alone"], errors="ignore")
    table = table.drop("labels") if len(table) == 2 and "predictions" in table.index else table
    return table.set_axis([names.get(name, f"The {name}") for name in table.index]).dropna(subset="accuracy")


def batch_lines(table: Any) -> Any:
    columns = {"Batch": table["batch"], "Rows": table["rows"], "Checks": table["n"]}
    return pd.DataFrame(columns | {"Right": [one or "unknown" for one in _span(table["lower"], table["upper"])]})[::-1]


def model_lines(table: Any) -> Any:
    return table.drop("gain").rename(index="The {} model".format)


def size_lines(sizes: Any) -> Any:
    sizes = sizes.sort_values(ascending=False, kind="stable")
    return pd.DataFrame({"Class": sizes.index, "Rows": sizes.map("{:,}".format), "Share": percent(sizes / sizes.sum())})


def class_lines(table: Any) -> Any:
    table = table[(table["n"] > 0) | (table["given"] > 0)]
    table = table.iloc[np.argsort(table[["precision", "recall"]].min(axis=1).to_numpy(), kind="stable")]
    return pd.DataFrame({"Class": table["class"]} | _class_figures(table) | {"Checked rows": table["n"]})


def _class_figures(table: Any) -> dict[str, list[str]]:
    """Intervals alone, since a rare class's estimate may rest on a row or two."""
    return {
        name.capitalize(): _span(table[f"{name}_lower"], table[f"{name}_upper"]) for name in ("precision", "recall")
    }


def acceptance_lines(table: Any) -> Any:
    return pd.DataFrame(
        {
            "For accuracy": [f"{100 * one:g}%" for one in table["target"]],
            "Accept": [
                f"{one.rows:,} rows ({one.share:.0%})" if one.rows else "none can be vouched for"
                for one in table.itertuples()
            ],
            "From confidence": ["" if pd.isna(value) else f"{value:g}" for value in table["min_confidence"]],
            "Right, checked": [f"{one.accuracy:.0%} of {one.n:,}" if one.rows else "" for one in table.itertuples()],
        }
    )


def share_lines(table: Any) -> Any:
    """Bounds come first where they say something, since they need no assumption."""
    columns = {"Group": table["group"], "Class": table["class"]}
    if "bound_lower" in table and (table["bound_upper"] - table["bound_lower"]).max() < 1e-9:
        return pd.DataFrame(columns | {"Counted share": percent(table["bound_lower"], 2)})
    digits = digits_for((table["upper"] - table["lower"]).min())
    if "bound_lower" in table:
        columns["Certainly within"] = _span(table["bound_lower"], table["bound_upper"], digits)
    columns["95% range"] = _span(table["lower"], table["upper"], digits)
    return pd.DataFrame(columns | {"Estimate": percent(table["adjusted"], digits)})


def district_lines(table: Any) -> Any:
    names = {
        "District": table["district"],
        "Group": table["group"],
        "Class": table["class"],
        "People": table["people"].round().astype(int),
    }
    return pd.DataFrame(
        names
        | {"Certainly within": _span(table["bound_lower"], table["bound_upper"]), "Estimate": percent(table["share"])}
    )


def rule_lines(table: Any) -> Any:
    table = table.sort_values("fires", ascending=False, kind="stable")
    shares = {name.capitalize(): percent(table[name]) for name in ("overlap", "conflicts")}
    return pd.DataFrame(
        {"Rule": table["rule"], "Says": table["answer"], "Covers": percent(table["coverage"], 1)}
        | shares
        | {"Right, checked": _span(table["exact_lower"], table["exact_upper"])}
    )


def without_rules(voters: Any, rules: Any) -> Any:
    """Return the lines of those who have voted, without the rules."""
    return voters[(voters["count"] > 0) & ~voters["source"].isin(rules["source"])]


def voter_lines(table: Any) -> Any:
    """Each voter's accuracy is worded as the verdict words the labels'."""
    figures = [figure(voter) if voter["measured_by"] else ("unknown", "") for _, voter in table.iterrows()]
    bases = zip(table["measured_by"], table["checks"], strict=True)
    columns = {
        "Voter": table["annotator"],
        "Votes": table["count"],
        "Right": [f"{leading} ({interval})" if interval else leading for leading, interval in figures],
        "On": table["about"].where(table["about"].eq(ALL_ROWS).any() & (table["about"] != "")),
        "From": [counted(n_checks, "check") if basis == CHECKS else basis for basis, n_checks in bases],
    }
    return pd.DataFrame(columns | {"Family": table["family"], "Copy of": table["copy_of"]})


def removable_voters(table: Any) -> str:
    """Name the voters that can all be removed. The text is empty where there are none."""
    spare = table[table["can_drop"] & (table["count"] > 0)].sort_values("count", ascending=False, kind="stable")
    names, share = listed(spare["annotator"], 4), spare["share_of_votes"].sum()
    return f"Removing {names} would not lower the accuracy, and would save {share:.0%} of the votes." * bool(len(spare))


def advice_on_voters(table: Any) -> str:
    """Say which voters the labels need, which can be removed, and that the checks cannot tell of any others."""
    table = table[table["count"] > 0]
    needed = table.loc[table["advice"] == NEEDED, "annotator"]
    said = [f"The labels need {listed(needed)}." * bool(len(needed)), removable_voters(table)]
    if len(table) > 1 and any(table["advice"] == UNDECIDED):
        said.append(f"The checks cannot tell whether any {'other ' * any(said)}voter or rule could be removed.")
    return " ".join(filter(None, said))


def source_lines(table: Any) -> Any:
    added = [
        {NEEDED: f"{source.points_lower:.0f} to {source.points_upper:.0f} points", REMOVABLE: "nothing"}.get(
            source.advice, source.advice
        )
        for source in table.itertuples()
    ]
    columns = {"Source": table["source"], "Kind": table["kind"], "Rows": table["rows"], "Adds to accuracy": added}
    return pd.DataFrame(columns | {"Agreement": table["krippendorff_alpha"].round(2), "Note": table["flag"]})


def inseparable_lines(table: Any) -> Any:
    who = table["by"].map({"sources": "the sources", "checks": "the labels, as the checks show"})
    return pd.DataFrame({"Class": table["a"], "And": table["b"], "Mixed by": who})


def duplicate_lines(table: Any, row_names: Any) -> Any:
    rows = [", ".join(str(row if row_names is None else row_names[row]) for row in rows[:6]) for rows in table["rows"]]
    labels = [", ".join(map(str, labels)) for labels in table["labels"]]
    return pd.DataFrame({"Text": table["text"], "Labels": labels, "From": table["by"], "Rows": rows})


def close_pair_lines(pairs: Any, classes: Any) -> Any:
    names = classes.set_index("cluster")["class"]
    return pd.DataFrame(
        {"Class": pairs["a"].map(names), "And": pairs["b"].map(names), "Shared neighbours": percent(pairs["share"])}
    )


def driver_lines(table: Any) -> Any:
    words = in_words(table).groupby(table["class"], sort=False).agg(", ".join)
    return words.rename_axis("Class").reset_index(name="Goes with")


def suspect_lines(table: Any) -> Any:
    """A tie is ranked as a toss of a coin, which is no chance that a reader should see."""
    is_tied = table["reason"] == TIED
    columns = {
        "Row": table["row"],
        "Group": table["group"],
        "Text": table.get("text"),
        "Label": table.get("label"),
        "Given": [
            f"a tie: {one.replace('|', ', ')}" if tied else one
            for one, tied in zip(table["given"], is_tied, strict=True)
        ],
    }
    return pd.DataFrame(
        columns
        | {
            "Otherwise": table["suggestion"].where(table["suggestion"] != table["given"]),
            "Doubt": percent(table["doubt"].mask(is_tied)),
            "Source": table["source"] if table["source"].nunique() > 1 else None,
        }
    )


def next_lines(table: Any) -> Any:
    columns = {
        "Row": table["row"],
        "Pool to retest": table["group"],
        "Text": table.get("text"),
        "Best guess": table["likeliest"],
    }
    return pd.DataFrame(columns | {"Tests": table["cost"].where(table["group"].notna()).astype("Int64")})


def label_lines(table: Any) -> Any:
    columns = {"Label": table.index, "On rows": percent(table["share"]) if "share" in table else None}
    columns |= {"Right": percent(table["accuracy"]), "95% range": _span(table["lower"], table["upper"])}
    return pd.DataFrame(columns | _class_figures(table)).dropna(axis=1)


def _figures(values: Any) -> list[str]:
    return ["" if pd.isna(value) else f"{value:#.3g}".rstrip(".") for value in values]


def coefficient_lines(table: Any) -> Any:
    alone = _figures(table["checks_alone"]), _figures((table["checks_upper"] - table["checks_lower"]) / 2)
    columns = {
        "Term": table.index,
        "Estimate": _figures(table["estimate"]),
        "95% interval": list(map("{} to {}".format, _figures(table["lower"]), _figures(table["upper"]))),
        "Checks alone": list(map("{} ± {}".format, *alone)),
        "Weak alone": _figures(table["weak_alone"]),
        "Worth": [f"{value:,.0f}" for value in table["worth"]],
    }
    lines, is_marked = pd.DataFrame(columns), (table["note"] != "").to_numpy()
    lines.iloc[is_marked, 1:] = ""
    lines.loc[is_marked, "95% interval"] = table["note"].to_numpy()[is_marked]
    return lines


def leaderboard_lines(table: Any, is_share: bool) -> Any:
    def written(values: Any) -> list[str]:
        return percent(values, 1) if is_share else ["" if pd.isna(value) else f"{value:.2f}" for value in values]

    ranks = zip(table["best_rank"], table["worst_rank"], strict=True)
    columns = {
        "System": table.index,
        "Estimate": written(table["estimate"]),
        "95% interval": list(map("{} to {}".format, written(table["lower"]), written(table["upper"]))),
        "Rank": [str(best) if best == worst else f"{best} to {worst}" for best, worst in ranks],
    }
    return pd.DataFrame(columns | {"Checks": table["checks"].to_numpy(), "Rows": table["rows"].to_numpy()})


def plan_lines(table: Any) -> Any:
    """The columns that only checks have are left out where those are no option."""
    gains = [
        f"needs {line.needs}"
        if line.needs
        else f"{100 * line.gain:+.1f} ({100 * line.lower:+.1f} to {100 * line.upper:+.1f})"
        for line in table.itertuples()
    ]
    columns = {"Option": table.index, "Rows": table["rows"].map("{:,}".format), "Cost": table["cost"].map(money)}
    lines = pd.DataFrame(columns | {"Forecast gain, in points": gains})
    if table["width"].notna().any():
        lines["Interval's width"] = ["" if pd.isna(width) else f"{100 * width:.0f} points" for width in table["width"]]
        lines["Checked or accepted"] = percent(table["accepted"])
    return lines


def difference_lines(table: Any) -> Any:
    value, lower, upper = ([f"{100 * one:+.1f}" for one in table[name]] for name in ("difference", "lower", "upper"))
    spans = [f"{low} to {high}" for low, high in zip(lower, upper, strict=True)]
    return pd.DataFrame({"Class": table["class"], "Difference, in points": value, "95% interval": spans})
