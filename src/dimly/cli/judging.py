"""The diagnosis of a run, and `dimly evaluate`: what they write and print."""

from typing import Any

import numpy as np

from dimly.cli.printing import say, show_table
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.evaluation import Evaluation
from dimly.diagnosis.verdict import Verdict
from dimly.report.page import source_flags

_COLOURS = {"good": "bold green", "caution": "bold yellow", "bad": "bold red"}


def print_verdict(verdict: Verdict, more: list[str]) -> None:
    say()
    say(verdict.headline, _COLOURS[verdict.status])
    for line in verdict.findings + more:
        say(f"  {line}")
    for line in verdict.assumptions:
        say(f"  It assumes that {line}", "dim")


def print_diagnosis(diagnosis: Diagnosis, summary: dict[str, Any]) -> None:
    print_verdict(diagnosis.judgement, source_flags(diagnosis))
    if len(rules := diagnosis.rules):
        say(f"\nNo rule covers {len(diagnosis.uncovered):,} rows. The busiest rules, of {len(rules):,} in rules.csv:")
        lines = [
            (
                one.rule,
                f"{one.coverage:.1%}",
                f"{one.conflicts:.0%}",
                f"{one.exact_precision:.0%} of {one.exact_rows}" if one.exact_rows else "",
            )
            for one in rules[rules["fires"] > 0].nlargest(8, "fires").itertuples()
        ]
        show_table(["Rule", "Coverage", "Conflicts", "Right on exact labels" * bool(rules["exact_rows"].any())], lines)
    for one in diagnosis.sources.dropna(subset="krippendorff_alpha").itertuples():
        say(f"  The voters of {one.source!r} agree with a Krippendorff's alpha of {one.krippendorff_alpha:.2f}.")
    worths = diagnosis.sources.dropna(subset="worth")
    if len(worths):
        say()
        show_table(
            ["Source", "Worth to the others"],
            [(one.source, f"{one.worth:+.3f} ± {one.error:.3f}") for one in worths.itertuples()],
        )
    tables = summary["shares_by"] or (
        {"Rows": summary["shares"]} if summary["shares"] and len(summary["shares"]) <= 4 else {}
    )
    for name, lines in tables.items():
        say()
        cells = [
            (one["group"], one["class"], f"{one['adjusted']:.2%}", f"{one['lower']:.2%} to {one['upper']:.2%}")
            for one in lines
        ]
        show_table([name, "Class", "Share", "95% interval"], cells[:24])
        if len(cells) > 24:
            say(f"  and {len(cells) - 24:,} more, in summary.json")
    say()


def print_evaluation(result: Evaluation) -> None:
    say(f"{result.n_rows:,} labelled rows", "bold")
    say(
        f"  accuracy           {result.accuracy:.3f}  (95% interval {result.interval[0]:.3f} "
        f"to {result.interval[1]:.3f})"
    )
    say(f"  log loss           {result.log_loss:.3f}")
    say(f"  calibration error  {result.calibration_error:.3f}\n")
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
