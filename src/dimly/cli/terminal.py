"""`Terminal`: what the commands on a folder print, while they run and at their end."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dimly.checking.record import ANSWERS, SHEET
from dimly.cli import results
from dimly.cli.applying import say_drift, say_how_read
from dimly.cli.printing import collected_warnings, for_terminal, say, say_warnings, working
from dimly.diagnosis.clusters.diagnosis import ClusterDiagnosis
from dimly.diagnosis.comparison import Comparison
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.planning.plan import Plan
from dimly.errors import counted, for_shell, listed, money
from dimly.files.table import Table
from dimly.jobs.dataset import Dataset
from dimly.jobs.result import Result
from dimly.monitoring.drift import Drift
from dimly.project.listener import Listener
from dimly.project.names import ESTIMATES, REPORT, TO_VOTE
from dimly.project.project import Project
from dimly.project.status import next_command
from dimly.report.page import Part
from dimly.report.tables import plan_lines, removable_voters
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import classes_of

if TYPE_CHECKING:
    from dimly.jobs.parquet_folder import FileReader

_ESTIMATE_LINES = 60


@contextmanager
def on_terminal(folder: Path, verbose: bool = False) -> Iterator["Terminal"]:
    """Yield a terminal whose `project` shows its progress there. Each warning is printed once."""
    with collected_warnings() as warnings, working("Reading") as stop_progress:
        yield (terminal := Terminal(folder, warnings, stop_progress, verbose))
    terminal.say_new_warnings()


class Terminal(Listener):
    """It prints what was read, the result, its accuracy and the next command; and if `verbose`, the details."""

    def __init__(self, folder: Path, warnings: list[str], stop_progress: Callable[[], None], verbose: bool) -> None:
        self.project, self._warnings, self._said = Project(folder, self), warnings, set[str]()
        self._stop_progress, self._verbose = stop_progress, verbose

    def say_new_warnings(self) -> None:
        say_warnings(warning for warning in self._warnings if warning not in self._said)
        self._said.update(self._warnings)

    def note(self, text: str) -> None:
        self.say_new_warnings()
        say(text, "bold")

    def table_read(self, dataset: Dataset, kinds: dict[str, str], y: Supervision | None) -> None:
        if self._verbose:
            self._say_all_that_was_read(dataset, kinds, y)
            return
        sources = [source.where for source in y.named_sources()] if y is not None else []
        named = f" Sources: {', '.join(sources[:6])}{' and more' * (len(sources) > 6)}." * bool(sources)
        rows = counted(len(dataset.table), "row")
        say(f"Read {rows} from {dataset.table.path}. Features: {listed(kinds) or 'none'}.{named}")
        # A file's first note only names its format. The others say what was left out, or read in a special way.
        for table in dataset.files:
            for note in table.notes[1:]:
                say(f"  {table.path.name}: {note}")

    def _say_all_that_was_read(self, dataset: Dataset, kinds: dict[str, str], y: Supervision | None) -> None:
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
                "  Text is read as words. --embed adds their meaning, from a 23 MB model. That helps with few labels.",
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

    def parquet_read(self, folder: str, reader: "FileReader") -> None:
        say(f"Read {folder}: {len(reader.by_path):,} Parquet files, of which the first shows the columns", "bold")
        for kind in dict.fromkeys(reader.kinds.values()):
            say(f"  features ({kind}): {listed((name for name, own in reader.kinds.items() if own == kind), 8)}")
        say(f"  ids and evidence: {listed(reader.text)}")

    def batch_read(self, batch: Table, n_earlier_rows: int, drift: Drift | None) -> None:
        say_how_read([batch], [])
        self.note(f"Adding {len(batch):,} rows to the {n_earlier_rows:,} of {self.project.folder}")
        if drift is not None:
            say_drift(drift)
            if drift.shifted:
                say("From now on, the model is measured on these rows and later ones.")

    def estimated(self, parts: list[Part]) -> None:
        for part in parts:
            say(part.title, "bold")
            results.show_frame(part.lines, _ESTIMATE_LINES, f"in {ESTIMATES[0]}")
            say(f"{part.note}\n")
        self.note(f"Wrote {', '.join(ESTIMATES)} and methods.md to {self.project.folder}")

    def compared(self, comparison: Comparison, differences: Any, costs: dict[str, float]) -> None:
        self._stop_progress()
        self.say_new_warnings()
        results.print_comparison(comparison, differences, costs)
        if comparison.is_open:
            place = for_shell(self.project.folder)
            say(
                f"Run dimly review {place}; or fill in {self.project.folder / SHEET}, and run this command again",
                "bold",
            )

    def planned(self, plan: Plan, steps: list[str]) -> None:
        self._stop_progress()
        self.say_new_warnings()
        say(f"With all of {money(plan.budget)} for one option. These are forecasts, and no guarantee:")
        results.show_frame(plan_lines(plan.table), _ESTIMATE_LINES, "")
        say(f"Wrote {TO_VOTE} to {self.project.folder}. {REPORT} there plots accuracy against money.\n")
        say(plan.recommendation, "bold")
        for step in steps:
            say(step)

    def page_opened(self, address: str) -> None:
        self._stop_progress()
        self.note(f"Review at {address}")
        say(f"Each answer is saved in {self.project.folder} at once. Finish on the page to refit, or stop with Ctrl+C.")

    def finished(self, result: Result) -> None:
        """Print a run's warnings, where its files are, its verdict and the next command."""
        self._stop_progress()
        summary, folder = result.summary, self.project.folder
        if result.diagnosis is not None:
            self._said.update(map(for_terminal, results.findings_to_print(result.diagnosis.judgement, self._verbose)))
        self.say_new_warnings()
        if self._verbose:
            self._say_details(result)
        else:
            details = f" {folder / REPORT} has the details." * (REPORT in result.written)
            say(f"Wrote the results to {folder}.{details}")
        if isinstance(result.diagnosis, ClusterDiagnosis):
            results.print_classes(result.diagnosis.classes)
        if result.inputs is not None:
            results.print_tables(result.diagnosis, summary)
        if "sample_rows" in summary:
            say(f"Judged on a sample of {summary['sample_rows']:,} rows.")
        for note in (note for note in summary.get("notes", ()) if note not in summary.get("lead", ())):
            say(note)
        results.print_ending(result.diagnosis, self._verbose)
        command = next_command(folder, summary, [])
        if command.startswith("dimly review") and result.inputs is not None:
            say(f"Run {command}; or fill in {folder / SHEET}, and run dimly update {for_shell(folder)}", "bold")
        else:
            say(f"Run {command}", "bold")
        if summary.get("next_command"):
            say("To have a language model label the rows, use dimly label there, with --llm NAME --endpoint URL.")

    def _say_details(self, result: Result) -> None:
        summary, model = result.summary, result.model
        if model.n_features_in_:
            others = dict.fromkeys(recipe.model for recipe in model.state_.recipes if recipe.model != model.model_)
            blended = f", averaged with {' and '.join(others)}" if others else ""
            say(f"Model: {model.model_} with alpha {model.alpha_:.3g}{blended}", "bold")
        if result.inputs is not None:
            results.print_strays(summary)
        if isinstance(result.diagnosis, Diagnosis) and (spare := removable_voters(result.diagnosis.annotators)):
            say(spare)
        say(f"Wrote {', '.join(result.written)} to {self.project.folder}", "bold")
        if ANSWERS in result.written:
            n_all, n_picked = summary["answers"]["all"], summary["answers"]["picked"]
            picked = f" The {n_picked:,} on picked rows teach, and the others measure too." * (0 < n_picked < n_all)
            say(f"Your {n_all:,} answers are kept in {ANSWERS}.{picked}")
