"""What a diagnosis and an evaluation print."""

from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
import pandas as pd

from dimly.cli.printing import say, show_table
from dimly.diagnosis.accuracy.evaluation import Evaluation
from dimly.diagnosis.comparison import Comparison
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.multilabel import MultiLabelDiagnosis
from dimly.diagnosis.verdict.verdict import Verdict
from dimly.errors import counted, for_shell, money, shown
from dimly.labelling.quote import Quote
from dimly.report.page import source_flags
from dimly.report.tables import acceptance_lines, class_lines, label_lines, share_lines

_STYLES = {"green": "bold green", "grey": "bold", "amber": "bold yellow", "red": "bold red"}
_FINDINGS, _LINES = 3, 12


def print_ending(diagnosis: Diagnosis | MultiLabelDiagnosis | None, verbose: bool = False) -> None:
    """Print the result, its accuracy, what goes wrong most and the advice, as the report's first screen has them."""
    if diagnosis is None:
        return
    verdict = diagnosis.judgement
    say()
    for line in verdict.sizes:
        say(line)
    for line in verdict.lead:
        say(line, _STYLES[verdict.colour])
    findings = [
        *(source_flags(diagnosis) if isinstance(diagnosis, Diagnosis) else []),
        *findings_to_print(verdict, verbose),
    ]
    rest = verdict.rest if verbose else verdict.acceptance
    for line in (*verdict.confusion, *rest, *(f"  {line}" for line in findings), *verdict.advice):
        say(line)


def findings_to_print(verdict: Verdict, verbose: bool) -> list[str]:
    """Return all findings if `verbose`, and otherwise only the first few of a result that needs care."""
    return verdict.plain_findings[: None if verbose else _FINDINGS * (verdict.status != "good")]


def print_strays(summary: dict[str, Any]) -> None:
    """How many rows fit no class."""
    found = []
    if other := summary.get("other"):
        found.append(f"{other['rows']:,} row(s) are labelled {shown(other['class'])}.")
    if count := summary["unfamiliar"]:
        found.append(f"{count:,} row(s) are unfamiliar: unlike all that the model learnt from.")
    if found:
        say(" ".join(found) + (" report.html shows what they are." if summary.get("themes") else ""))


def print_tables(diagnosis: Diagnosis | MultiLabelDiagnosis | None, summary: dict[str, Any]) -> None:
    """Print the figures by label, and any class shares that were asked for."""
    if diagnosis is None:
        return
    if isinstance(diagnosis, MultiLabelDiagnosis):
        lines = label_lines(diagnosis.by_label)
        show_frame(lines.loc[:, (lines != "").any()], _LINES, "in summary.json")
        return
    # Shares are the answer where they were asked for, or where the evidence is about groups.
    is_wanted = summary["shares"] and len(summary["shares"]) <= 4 and diagnosis.is_of_groups
    for name, lines in (summary["shares_by"] or ({"Rows": summary["shares"]} if is_wanted else {})).items():
        say()
        show_frame(share_lines(pd.DataFrame(lines)).rename(columns={"Group": name}), 2 * _LINES, "in summary.json")


def show_frame(frame: Any, most: int, where: str) -> None:
    show_table(list(frame.columns), frame.head(most).to_numpy())
    if len(frame) > most:
        say(f"  and {len(frame) - most:,} more{', ' * bool(where)}{where}")


def print_classes(classes: Any) -> None:
    """Print the classes that a clustering has found."""
    say(f"\nFound {len(classes):,} classes:")
    descriptions = [shorten(text, 70) for text in classes["description"]]
    lines = pd.DataFrame({"Class": classes["class"], "Rows": classes["size"].map("{:,}".format), "About": descriptions})
    show_frame(lines, _LINES, "in the file of classes")


def print_comparison(comparison: Comparison, differences: Any, costs: dict[str, float]) -> None:
    """Print where two voters differ, what they cost, and what is known of the difference in their accuracy."""
    a, b = comparison.a, comparison.b
    if len(differences):
        common = counted(comparison.n_common, "row")
        say(f"They differ on {comparison.n_differing:,} of the {common} that both were asked about:")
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
        say(f"1,000 rows cost {' and '.join(f'{money(cost)} with {shown(name)}' for name, cost in costs.items())}.")
    say(comparison.sentence, "bold")
    say(comparison.advice)


def print_voters(voters: Any, folder: Path) -> None:
    """Print a folder's voters, and the command that compares two."""
    costs = ["" if pd.isna(cost) else money(cost) for cost in voters["cost_of_1000"]]
    lines = pd.DataFrame({"Voter": voters.index, "Votes": voters["votes"].to_numpy(), "Cost of 1,000 rows": costs})
    if len(lines):
        show_frame(lines if any(costs) else lines.iloc[:, :2], 100, "in annotators.csv")
    if len(lines) < 2:
        say("A comparison needs two voters. Add one with --vote or --votes, or with dimly label --pilot N --as NAME.")
    else:
        say(f"To compare two, run: {for_shell('dimly', 'compare', folder, *voters.index[:2])}", "bold")


def print_evaluation(result: Evaluation) -> None:
    say(
        f"{result.n_rows:,} labelled rows"
        + (f", of which {result.n_unfamiliar:,} are unfamiliar" if result.n_unfamiliar else ""),
        "bold",
    )
    say(
        f"  accuracy           {result.accuracy:.3f}  (95% interval {result.interval[0]:.3f} to "
        f"{result.interval[1]:.3f})"
    )
    if result.mean_absolute_error is not None:
        say(f"  mean abs. error    {result.mean_absolute_error:.3f}")
    say(f"  log loss           {result.log_loss:.3f}")
    say(f"  calibration error  {result.calibration_error:.3f}\n")
    say("By class, weakest first, with 95% intervals", "bold")
    show_frame(class_lines(result.by_class), _LINES, "which --out FILE writes")
    say("\nWhat can go unchecked: give dimly predict the confidence as --min-confidence", "bold")
    show_frame(acceptance_lines(result.acceptance), _LINES, "")
    say("\nCalibration", "bold")
    bins = [(f"{line.predicted:.2f}", f"{line.observed:.2f}", line[3]) for line in result.calibration.itertuples()]
    show_table(["Confidence", "Accuracy", "Rows"], bins)
    confusion = result.confusion
    if len(confusion) <= 12:
        say("\nConfusion: true classes down, predicted across", "bold")
        show_table(["", *map(str, confusion.columns)], confusion.itertuples())
    else:
        say("\nConfusion: the commonest errors", "bold")
        errors = confusion.mask(np.eye(len(confusion), dtype=bool), 0).stack().nlargest(12)
        show_table(["True", "Predicted", "Rows"], [(*pair, count) for pair, count in errors.items() if count])


def print_quote(quote: Quote, folder: Path) -> None:
    """Print what a language model would be sent, or how to go on with the files of requests."""
    if not quote.files:
        say(f"\n{quote}")
        say("Nothing was sent or written.", "dim")
        return
    say("\n".join(quote.sentences()))
    say(
        f"Wrote {', '.join(quote.files)} to {folder}. Nothing was sent. With each file of results as a --votes, run:",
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
    say(f"  dimly fit {for_shell(*flags)}")
