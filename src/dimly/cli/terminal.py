"""Prints the progress and the results of the commands that work on a project folder."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dimly.checking.record import ANSWERS, SHEET
from dimly.cli import results
from dimly.cli.predicting import print_drift, print_file_notes
from dimly.cli.printing import collected_warnings, print_line, print_warnings, progress_bar, replace_control_characters
from dimly.diagnosis.clusters.diagnosis import ClusterDiagnosis
from dimly.diagnosis.comparison import Comparison
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.planning.plan import Plan
from dimly.errors import format_count, format_list, format_money, shell_join
from dimly.files.table import Table
from dimly.jobs.dataset import Dataset
from dimly.jobs.result import Result
from dimly.monitoring.drift import Drift
from dimly.project.listener import Listener
from dimly.project.names import ESTIMATES, REPORT, TO_VOTE
from dimly.project.project import Project
from dimly.project.status import next_command
from dimly.report.page import EstimateSection
from dimly.report.tables import plan_lines, removable_voters
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import classes_of

if TYPE_CHECKING:
    from dimly.jobs.parquet_folder import FileReader

# The maximum number of rows printed from a table of estimates or a plan.
_ESTIMATE_LINES = 60


@contextmanager
def terminal_for(folder: Path, verbose: bool = False) -> Iterator["Terminal"]:
    """Yield a `Terminal` for the project in `folder`, with a progress bar showing.

    Warnings are collected, and each is printed once.
    """
    with collected_warnings() as warnings, progress_bar("Reading") as stop_progress:
        yield (terminal := Terminal(folder, warnings, stop_progress, verbose))
    terminal.print_new_warnings()


class Terminal(Listener):
    """A `Listener` that prints what a command read, its result and accuracy, and the command to run next.

    Its `project` attribute is the `Project` that reports to it. With `verbose` it also prints the details.
    """

    def __init__(self, folder: Path, warnings: list[str], stop_progress: Callable[[], None], verbose: bool) -> None:
        self.project, self._warnings, self._printed = Project(folder, self), warnings, set[str]()
        self._stop_progress, self._verbose = stop_progress, verbose

    def print_new_warnings(self) -> None:
        """Print the collected warnings that have not been printed yet."""
        print_warnings(warning for warning in self._warnings if warning not in self._printed)
        self._printed.update(self._warnings)

    def note(self, text: str) -> None:
        """Print any new warnings, then the text in bold."""
        self.print_new_warnings()
        print_line(text, "bold")

    def table_read(self, dataset: Dataset, kinds: dict[str, str], y: Supervision | None) -> None:
        """Print a summary of the rows, features and sources that were read, or all details if verbose."""
        if self._verbose:
            self._print_input_details(dataset, kinds, y)
            return
        sources = [source.where for source in y.named_sources()] if y is not None else []
        source_list = f" Sources: {', '.join(sources[:6])}{' and more' * (len(sources) > 6)}." * bool(sources)
        rows = format_count(len(dataset.table), "row")
        print_line(f"Read {rows} from {dataset.table.path}. Features: {format_list(kinds) or 'none'}.{source_list}")
        # A file's first note only names its format. The others say what was left out, or read in a special way.
        for table in dataset.files:
            for note in table.notes[1:]:
                print_line(f"  {table.path.name}: {note}")

    def _print_input_details(self, dataset: Dataset, kinds: dict[str, str], y: Supervision | None) -> None:
        """Print each file's notes, the role of each column, the classes, and the size of each source."""
        for table in dataset.files:
            print_line(f"Read {table.path}", "bold")
            for note in table.notes:
                print_line(f"  {note}")
        print_line(f"{len(dataset.table):,} rows", "bold")
        columns = defaultdict(list)
        for name in dataset.table.names:
            columns[f"features ({kinds[name]})" if name in kinds else dataset.roles[name]].append(name)
        for role, names in columns.items():
            print_line(f"  {role}: {format_list(names, 8)}")
        if not kinds:
            print_line("  no features")
        if "text" in kinds.values() and not dataset.job.model.embed:
            print_line(
                "  Text is read as words. --embed adds embeddings from a 23 MB model, which helps with few labels.",
                "dim",
            )
        if y is not None:
            job = dataset.job
            classes = job.target.choices(map(str, classes_of(y, job.other)))
            print_line(
                f"{len(classes):,} {'answers' if job.model.multi_label else 'classes'}: {format_list(classes, 12)}",
                "bold",
            )
            for source in y.named_sources():
                unit = "rows" if source.groups is None else "groups" if source.keeps_groups_whole else "pairs"
                size = f": {len(source):,} {unit}" if len(source) and not source.is_balance else ""
                voters = f", from {format_list(source.voters, 4)}" if None not in source.voters else ""
                print_line(f"  {source.where}{size}{voters}")

    def parquet_read(self, folder: str, reader: "FileReader") -> None:
        """Print the number of Parquet files and how their columns are read."""
        print_line(
            f"Read {folder}: {len(reader.by_path):,} Parquet files, with the columns taken from the first", "bold"
        )
        for kind in dict.fromkeys(reader.kinds.values()):
            names = (name for name, column_kind in reader.kinds.items() if column_kind == kind)
            print_line(f"  features ({kind}): {format_list(names, 8)}")
        print_line(f"  ids and evidence: {format_list(reader.text)}")

    def batch_read(self, batch: Table, n_earlier_rows: int, drift: Drift | None) -> None:
        """Print how many rows are being added, and whether they have drifted."""
        print_file_notes([batch], [])
        self.note(f"Adding {len(batch):,} rows to the {n_earlier_rows:,} of {self.project.folder}")
        if drift is not None:
            print_drift(drift)
            if drift.shifted:
                print_line("From now on, the model is measured on these rows and later ones.")

    def estimated(self, parts: list[EstimateSection]) -> None:
        """Print each table of estimates with its note, and the files that were written."""
        for part in parts:
            print_line(part.title, "bold")
            results.show_frame(part.lines, _ESTIMATE_LINES, f"in {ESTIMATES[0]}")
            print_line(f"{part.note}\n")
        self.note(f"Wrote {', '.join(ESTIMATES)} and methods.md to {self.project.folder}")

    def compared(self, comparison: Comparison, differences: Any, costs: dict[str, float]) -> None:
        """Print a comparison of two voters, and how to continue if it is not settled."""
        self._stop_progress()
        self.print_new_warnings()
        results.print_comparison(comparison, differences, costs)
        if comparison.is_open:
            place = shell_join(self.project.folder)
            print_line(
                f"Run dimly review {place}; or fill in {self.project.folder / SHEET}, and run this command again",
                "bold",
            )

    def planned(self, plan: Plan, steps: list[str]) -> None:
        """Print a plan's forecasts, its recommendation, and the steps to follow."""
        self._stop_progress()
        self.print_new_warnings()
        print_line(f"Forecast gains (not guaranteed) from spending all of {format_money(plan.budget)} on one option:")
        results.show_frame(plan_lines(plan.table), _ESTIMATE_LINES, "")
        print_line(f"{self.project.folder / REPORT} plots accuracy against spending.")
        print_line(f"If you use a crowd, {TO_VOTE} there has the rows where another vote would help most.\n")
        print_line(plan.recommendation, "bold")
        for step in steps:
            print_line(step)

    def page_opened(self, address: str) -> None:
        """Print the review page's address and how to finish."""
        self._stop_progress()
        self.note(f"Review at {address}")
        print_line(
            f"Each answer is saved in {self.project.folder} at once. Finish on the page to refit, or stop with Ctrl+C."
        )

    def finished(self, result: Result) -> None:
        """Print a run's warnings, where its files are, its verdict, and the command to run next."""
        self._stop_progress()
        summary, folder = result.summary, self.project.folder
        if result.diagnosis is not None:
            # A finding that the verdict will show is not also printed as a warning.
            self._printed.update(
                map(replace_control_characters, results.findings_to_print(result.diagnosis.judgement, self._verbose))
            )
        self.print_new_warnings()
        if self._verbose:
            self._print_result_details(result)
        else:
            details = f" {folder / REPORT} has the details." * (REPORT in result.written)
            print_line(f"Wrote the results to {folder}.{details}")
        if isinstance(result.diagnosis, ClusterDiagnosis):
            results.print_classes(result.diagnosis.classes)
        if result.inputs is not None:
            results.print_tables(result.diagnosis, summary)
        if "sample_rows" in summary:
            print_line(f"Assessed on a sample of {summary['sample_rows']:,} rows.")
        for note in (note for note in summary.get("notes", ()) if note not in summary.get("lead", ())):
            print_line(note)
        results.print_verdict(result.diagnosis, self._verbose)
        command = next_command(folder, summary, [])
        if command.startswith("dimly review") and result.inputs is not None:
            print_line(f"Run {command}; or fill in {folder / SHEET}, and run dimly update {shell_join(folder)}", "bold")
        else:
            print_line(f"Run {command}", "bold")
        if summary.get("next_command"):
            print_line(
                "To have a language model label the rows, use dimly label instead, with --llm NAME --endpoint URL."
            )

    def _print_result_details(self, result: Result) -> None:
        """Print the verbose details of a run: the chosen model, unusual rows, removable voters and written files."""
        summary, model = result.summary, result.model
        if model.n_features_in_:
            other_models = dict.fromkeys(
                recipe.model for recipe in model.state_.recipes if recipe.model != model.model_
            )
            blended = f", averaged with {' and '.join(other_models)}" if other_models else ""
            print_line(f"Model: {model.model_} with alpha {model.alpha_:.3g}{blended}", "bold")
        if result.inputs is not None:
            results.print_other_and_unfamiliar(summary)
        if isinstance(result.diagnosis, Diagnosis) and (removable := removable_voters(result.diagnosis.annotators)):
            print_line(removable)
        print_line(f"Wrote {', '.join(result.written)} to {self.project.folder}", "bold")
        if ANSWERS in result.written:
            n_all, n_picked = summary["answers"]["all"], summary["answers"]["picked"]
            picked = f" The {n_picked:,} on picked rows only train the model. The others also measure its accuracy."
            picked = picked if 0 < n_picked < n_all else ""
            print_line(f"Your {n_all:,} answers are kept in {ANSWERS}.{picked}")
