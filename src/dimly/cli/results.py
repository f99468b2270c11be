"""Prints diagnoses, comparisons, evaluations and cost quotes."""

from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
import pandas as pd

from dimly.cli.printing import print_line, show_table
from dimly.diagnosis.accuracy.evaluation import Evaluation
from dimly.diagnosis.comparison import Comparison
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.multilabel import MultiLabelDiagnosis
from dimly.diagnosis.verdict.verdict import Verdict
from dimly.errors import format_count, format_money, shell_join, short_repr
from dimly.labelling.quote import Quote
from dimly.report.page import harmful_source_warnings
from dimly.report.tables import acceptance_lines, class_lines, label_lines, share_lines

# The Rich style for each colour of a verdict.
_STYLES = {"green": "bold green", "grey": "bold", "amber": "bold yellow", "red": "bold red"}
# The number of findings printed without --verbose, and the usual limit on a table's rows.
_MAX_FINDINGS, _MAX_LINES = 3, 12


def print_verdict(diagnosis: Diagnosis | MultiLabelDiagnosis | None, verbose: bool = False) -> None:
    """Print a diagnosis's verdict: class sizes, accuracy, commonest errors, findings and advice.

    This matches the first screen of the report. Nothing is printed without a diagnosis.
    """
    if diagnosis is None:
        return
    verdict = diagnosis.judgement
    print_line()
    for line in verdict.sizes:
        print_line(line)
    for line in verdict.lead:
        print_line(line, _STYLES[verdict.colour])
    findings = [
        *(harmful_source_warnings(diagnosis) if isinstance(diagnosis, Diagnosis) else []),
        *findings_to_print(verdict, verbose),
    ]
    details = verdict.rest if verbose else verdict.acceptance
    for line in (*verdict.confusion, *details, *(f"  {line}" for line in findings), *verdict.advice):
        print_line(line)


def findings_to_print(verdict: Verdict, verbose: bool) -> list[str]:
    """Return all findings if `verbose`. Otherwise return the first few, or none if the verdict is good."""
    return verdict.plain_findings[: None if verbose else _MAX_FINDINGS * (verdict.status != "good")]


def print_other_and_unfamiliar(summary: dict[str, Any]) -> None:
    """Print how many rows are in the "other" class and how many are unfamiliar, if there are any."""
    sentences = []
    if other := summary.get("other"):
        sentences.append(f"{other['rows']:,} row(s) are labelled {short_repr(other['class'])}.")
    if count := summary["unfamiliar"]:
        sentences.append(f"{count:,} row(s) are unfamiliar (unlike the training rows).")
    if sentences:
        print_line(" ".join(sentences) + (" report.html shows what they are." if summary.get("themes") else ""))


def print_tables(diagnosis: Diagnosis | MultiLabelDiagnosis | None, summary: dict[str, Any]) -> None:
    """Print the metrics by label of a multi-label fit, or else the estimated class shares where they are relevant."""
    if diagnosis is None:
        return
    if isinstance(diagnosis, MultiLabelDiagnosis):
        lines = label_lines(diagnosis.by_label)
        show_frame(lines.loc[:, (lines != "").any()], _MAX_LINES, "in summary.json")
        return
    # Print the shares requested with --by. Failing that, print the overall shares if all evidence is about groups.
    shows_overall = summary["shares"] and len(summary["shares"]) <= 4 and diagnosis.has_only_group_evidence
    for name, lines in (summary["shares_by"] or ({"Rows": summary["shares"]} if shows_overall else {})).items():
        print_line()
        show_frame(share_lines(pd.DataFrame(lines)).rename(columns={"Group": name}), 2 * _MAX_LINES, "in summary.json")


def show_frame(frame: Any, max_rows: int, where: str) -> None:
    """Print a data frame's first `max_rows` rows, then how many are left out and `where` to find them."""
    show_table(list(frame.columns), frame.head(max_rows).to_numpy())
    if len(frame) > max_rows:
        print_line(f"  and {len(frame) - max_rows:,} more{', ' * bool(where)}{where}")


def print_classes(classes: Any) -> None:
    """Print the name, size and description of each class that a clustering found."""
    print_line(f"\nFound {len(classes):,} classes:")
    descriptions = [shorten(text, 70) for text in classes["description"]]
    lines = pd.DataFrame({"Class": classes["class"], "Rows": classes["size"].map("{:,}".format), "About": descriptions})
    show_frame(lines, _MAX_LINES, "in the file of classes")


def print_comparison(comparison: Comparison, differences: Any, costs: dict[str, float]) -> None:
    """Print where two voters disagree, what each costs, and what is known about which is more accurate."""
    a, b = comparison.a, comparison.b
    if len(differences):
        common = format_count(comparison.n_common, "row")
        print_line(f"They differ on {comparison.n_differing:,} of the {common} that both were asked about:")
        lines = [
            (
                line.a,
                line.b,
                line.rows,
                line.checks,
                f"{line.a_right:g}",
                f"{line.b_right:g}",
                shorten(line.example, 60),
            )
            for line in differences.itertuples()
        ]
        show_table([f"{a} says", f"{b} says", "Rows", "Checked", f"{a} right", f"{b} right", "For example"], lines)
    if costs:
        print_line(
            "1,000 rows cost "
            f"{' and '.join(f'{format_money(cost)} with {short_repr(name)}' for name, cost in costs.items())}."
        )
    print_line(comparison.sentence, "bold")
    print_line(comparison.advice)


def print_voters(voters: Any, folder: Path) -> None:
    """Print a project's voters with their numbers of votes and costs, and the command that compares two of them."""
    costs = ["" if pd.isna(cost) else format_money(cost) for cost in voters["cost_of_1000"]]
    lines = pd.DataFrame({"Voter": voters.index, "Votes": voters["votes"].to_numpy(), "Cost of 1,000 rows": costs})
    if len(lines):
        show_frame(lines if any(costs) else lines.iloc[:, :2], 100, "in annotators.csv")
    if len(lines) < 2:
        print_line(
            "A comparison needs two voters. Add one with --vote or --votes, or with dimly label --pilot N --as NAME."
        )
    else:
        print_line(f"To compare two, run: {shell_join('dimly', 'compare', folder, *voters.index[:2])}", "bold")


def print_evaluation(result: Evaluation) -> None:
    """Print an evaluation: overall metrics, metrics by class, acceptance thresholds, calibration and confusion."""
    print_line(
        f"{result.n_rows:,} labelled rows"
        + (f", of which {result.n_unfamiliar:,} are unfamiliar" if result.n_unfamiliar else ""),
        "bold",
    )
    print_line(
        f"  accuracy           {result.accuracy:.3f}  (95% interval {result.interval[0]:.3f} to "
        f"{result.interval[1]:.3f})"
    )
    if result.mean_absolute_error is not None:
        print_line(f"  mean abs. error    {result.mean_absolute_error:.3f}")
    print_line(f"  log loss           {result.log_loss:.3f}")
    print_line(f"  calibration error  {result.calibration_error:.3f}\n")
    print_line("By class, weakest first, with 95% intervals", "bold")
    show_frame(class_lines(result.by_class), _MAX_LINES, "which --out FILE writes")
    print_line(
        "\nWhat can go unchecked: pass one of these confidence thresholds to dimly predict as --min-confidence", "bold"
    )
    show_frame(acceptance_lines(result.acceptance), _MAX_LINES, "")
    print_line("\nCalibration", "bold")
    bins = [(f"{line.predicted:.2f}", f"{line.observed:.2f}", line[3]) for line in result.calibration.itertuples()]
    show_table(["Confidence", "Accuracy", "Rows"], bins)
    confusion = result.confusion
    if len(confusion) <= 12:
        print_line("\nConfusion matrix: true classes down, predicted across", "bold")
        show_table(["", *map(str, confusion.columns)], confusion.itertuples())
    else:
        print_line("\nConfusion: the commonest errors", "bold")
        errors = confusion.mask(np.eye(len(confusion), dtype=bool), 0).stack().nlargest(12)
        show_table(["True", "Predicted", "Rows"], [(*pair, count) for pair, count in errors.items() if count])


def print_quote(quote: Quote, folder: Path) -> None:
    """Print a dry run's prompt and maximum cost, or the batch request files written and the command to run next."""
    if not quote.files:
        print_line(f"\n{quote}")
        print_line("Nothing was sent or written.", "dim")
        return
    print_line("\n".join(quote.sentences()))
    print_line(
        f"Wrote {', '.join(quote.files)} to {folder}. Nothing was sent. "
        "Once you have the results, pass each file as --votes:",
        "bold",
    )
    flags = (
        "--job",
        str(folder / "batch.toml"),
        "--votes",
        "results.jsonl",
        "--unknown",
        "abstain",
        "--out",
        str(folder),
    )
    print_line(f"  dimly fit {shell_join(*flags)}")
