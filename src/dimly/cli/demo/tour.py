"""Write the demo's files, and take them through the five stages of a project."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from dimly.checking.record import SHEET
from dimly.cli.demo import tickets
from dimly.cli.printing import print_line
from dimly.cli.terminal import terminal_for
from dimly.errors import DimlyError, shell_join
from dimly.files.writing import staged_folder, write_table
from dimly.project.names import MODEL, REPORT
from dimly.project.project import Project

_MARK = "Written by `dimly demo`."
_README = f"{_MARK} The tickets and all their labels are simulated, and so are the answers in the demo's project.\n"
# The demo starts from bare texts, so it leaves out the columns that the manual's examples use.
_IGNORED = ["llm", "checked"]
_IGNORE_FLAGS = [word for column in _IGNORED for word in ("--ignore", column)]
# The simulated model answers partly at random, so a higher target would take nearly every row.
_AGREEMENT = 0.85


def demo(out: Path, seed: int, run_command: Callable[[list[str]], Any]) -> None:
    """Run the demo in the folder `out`. `run_command` runs dimly with the given arguments."""
    simulation = write_files(out, seed)
    print_line(
        f"Wrote {len(simulation.tickets):,} simulated support tickets to {out}. This project takes about a minute."
    )
    tour = _Tour(out, _new_project_folder(out), simulation, run_command)
    tour.find_classes()
    tour.label()
    tour.check()
    tour.improve()
    tour.ship()
    print_line(f"\nOpen the report:          {tour.project / REPORT}", "bold")
    print_line(f"Check rows in a browser:  dimly review {shell_join(tour.project)}", "bold")


def write_files(out: Path, seed: int) -> tickets.Simulation:
    """Write the simulated tables into `out`, and return the simulation. No file of the user's is overwritten."""
    simulation = tickets.simulate(seed)
    tables = {
        "tickets.csv": simulation.tickets,
        "keywords.csv": simulation.keywords,
        "topics.csv": simulation.descriptions,
        "new.csv": simulation.new_tickets,
    }
    names = (*tables, "README.txt")
    is_demo_folder = (out / "README.txt").is_file() and (out / "README.txt").read_bytes().startswith(_MARK.encode())
    if (clashes := [name for name in names if (out / name).exists()]) and not is_demo_folder:
        raise DimlyError(f"{out / clashes[0]} exists, and the demo did not write it. Choose another --out.")
    with staged_folder(out, names) as stage:
        for name, frame in tables.items():
            write_table(frame, stage / name)
        (stage / "README.txt").write_text(_README, "utf-8")
    return simulation


def _new_project_folder(out: Path) -> Path:
    """Return a folder that does not exist yet, since an earlier demo's project may hold the user's own answers."""
    folders = (out / ("tickets" if number == 1 else f"tickets-{number}") for number in count(1))
    return next(folder for folder in folders if not folder.exists())


@dataclass(frozen=True)
class _Tour:
    """The demo's stages. Each prints its command, runs it, and says what the simulation knows of the result."""

    out: Path
    project: Path
    simulation: tickets.Simulation
    run_command: Callable[[list[str]], Any]

    def find_classes(self) -> None:
        """Cluster the bare texts."""
        print_line("\n1. Find the classes", "bold")
        self._run("cluster", self.out / "tickets.csv", *_IGNORE_FLAGS, "--out", self.project)
        print_line(f"\nA support team would merge these complaints into four topics, as in {self.out / 'topics.csv'}.")

    def label(self) -> None:
        """Label the tickets with keywords and a simulated language model."""
        print_line("\n2. Label", "bold")
        print_line("No server is used: a simulated language model answers with the column 'llm', which is often wrong.")
        data, topics, keywords = (self.out / name for name in ("tickets.csv", "topics.csv", "keywords.csv"))
        flags = ["--describe", topics, "--keywords", keywords, "--agreement", _AGREEMENT, "--model", "linear"]
        self._show("label", data, *_IGNORE_FLAGS, *flags, "--llm", "NAME", "--endpoint", "URL", "--out", self.project)
        answer_of = dict(zip(self.simulation.tickets["text"], self.simulation.tickets["llm"], strict=True))

        def simulated_model(texts: list[str]) -> list[str]:
            """Answer as the simulated language model does."""
            return [answer_of[text] for text in texts]

        options: dict[str, Any] = {"describe": topics, "keywords": keywords, "ignore": _IGNORED, "model": "linear"}
        with terminal_for(self.project) as terminal:
            terminal.project.label(data, llm=simulated_model, agreement=_AGREEMENT, **options)

    def check(self) -> None:
        """Fill in the sheet with the true topics, and fit again."""
        print_line("\n3. Check", "bold")
        sheet = pd.read_csv(self.project / SHEET, dtype=str, keep_default_na=False)
        true_topics = self.simulation.true_topics
        write_table(sheet.assign(answer=sheet["id"].map(true_topics)), self.project / SHEET)
        print_line(f"A simulated reviewer fills in the {len(sheet)} rows of {self.project / SHEET}.")
        self._run("update", self.project)
        accuracy, llm_accuracy = (
            (labels.to_numpy() == true_topics.to_numpy()).mean()
            for labels in (Project(self.project).labels["label"], self.simulation.tickets["llm"])
        )
        print_line(
            f"\nThe simulation knows the truth: these labels are {accuracy:.0%} right, and the language model's "
            f"would be {llm_accuracy:.0%} right."
        )

    def improve(self) -> None:
        """Forecast what more checks would gain."""
        print_line("\n4. Improve", "bold")
        self._run("plan", self.project, "--budget", 100, "--cost", "check=0.5")

    def ship(self) -> None:
        """Label new tickets with the saved model alone."""
        print_line("\n5. Ship", "bold")
        labelled = self.project / "new_topics.csv"
        self._run("predict", self.project / MODEL, self.out / "new.csv", "--out", labelled)
        accuracy = (pd.read_csv(labelled)["label"].to_numpy() == self.simulation.new_tickets["topic"].to_numpy()).mean()
        print_line(f"\nThe simulation knows the truth: these labels are {accuracy:.0%} right, with no language model.")

    def _show(self, *arguments: object) -> None:
        """Print a dimly command as a user would type it."""
        print_line(f"$ dimly {shell_join(*map(str, arguments))}\n")

    def _run(self, *arguments: object) -> None:
        """Print a dimly command, and run it."""
        self._show(*arguments)
        self.run_command(list(map(str, arguments)))
