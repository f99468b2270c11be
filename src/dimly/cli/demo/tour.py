"""What the demo writes, runs and says."""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dimly.cli.demo import digits, tickets
from dimly.cli.printing import say, show_table
from dimly.cli.terminal import on_terminal
from dimly.errors import DimlyError, for_shell
from dimly.files.readers import read_table
from dimly.files.writing import staged_folder, write_table
from dimly.jobs.job_file import as_toml, job_of, read_job
from dimly.project.project import Project

_TABLES = ("digits.csv", "counts.csv", "test.csv", "tickets.csv", "keywords.csv", "new.csv", "topics.csv")
_FILES = (*_TABLES, "job.toml", "README.txt")
_MARK = "Written by `dimly demo`."
_README = (
    f"{_MARK} The images are scikit-learn's digits (E. Alpaydin and C. Kaynak, UCI).\n"
    "Their weak labels are simulated from the true ones. The tickets, and all their labels, are simulated too.\n"
)


def demo(out: Path, seed: int) -> None:
    true_digits, true_topics = write_files(out, seed)
    say(f"Wrote three simulated jobs to {out}.")
    _show_digits(out, true_digits)
    _show_tickets(out, true_topics)
    _show_asking(out)
    say(f"\nOpen the report:          {out / 'tickets' / 'report.html'}", "bold")
    say(f"Check rows in a browser:  dimly review {for_shell(out / 'tickets')}", "bold")


def write_files(out: Path, seed: int) -> tuple[Any, Any]:
    """Returns the true digits and topics, which no file holds."""
    (*of_digits, true_digits), (*of_tickets, true_topics) = digits.simulate(seed), tickets.simulate(seed)
    is_ours = (out / "README.txt").is_file() and (out / "README.txt").read_bytes().startswith(_MARK.encode())
    if (clashes := [name for name in _FILES if (out / name).exists()]) and not is_ours:
        raise DimlyError(f"{out / clashes[0]} exists, and the demo did not write it. Choose another --out.")
    sources = [spec | ({"file": str(out / spec["file"])} if "file" in spec else {}) for spec in digits.SOURCES.values()]
    job = job_of({"data": str(out / "digits.csv"), "id": "id", "source": sources, "model": {"effort": "quick"}})
    with staged_folder(out, _FILES) as stage:
        for name, frame in zip(_TABLES, (*of_digits, *of_tickets), strict=True):
            write_table(frame, stage / name)
        (stage / "job.toml").write_text(as_toml(job, out), "utf-8")
        (stage / "README.txt").write_text(_README, "utf-8")
    return true_digits, true_topics


def _show_digits(out: Path, truth: Any) -> None:
    say(f"\n1. Sources add up: {len(truth):,} handwritten digits, with four weak sources", "bold")
    say(f"$ dimly fit --job {for_shell(out / 'job.toml')} --no-diagnose --out {for_shell(out / 'result')}\n")
    job = read_job(out / "job.toml")
    alone = job.with_keys(ignore=["label", "half", "maybe", "bag"], diagnose=False)
    with TemporaryDirectory() as name:
        scratch = Path(name)
        write_table(read_table(str(job.data)).to_frame(text=["id"]).assign(label=truth), scratch / "full.csv")
        jobs = {title: alone.with_keys(source=[spec]) for title, spec in zip(digits.SOURCES, job.source, strict=True)}
        jobs["all four together"] = together = job.with_keys(diagnose=False)
        jobs["every true label"] = alone.with_keys(data=str(scratch / "full.csv"), source=job.source[:1])
        with warnings.catch_warnings(action="ignore"):
            folders = ((out if job is together else scratch) / "result" for job in jobs.values())
            models = [Project(folder).fit(job=job).model for folder, job in zip(folders, jobs.values(), strict=True)]
    test = read_table(out / "test.csv").to_frame(text=["id", "digit"])
    scores = (f"{model.score(test, test['digit']):.3f}" for model in models)
    show_table(["Supervision", "Test accuracy"], zip(jobs, scores, strict=True))


def _show_tickets(out: Path, truth: Any) -> None:
    say(f"\n2. A measured result: {len(truth):,} tickets, with keywords, a model's labels and a few checked", "bold")
    data, keywords, result = out / "tickets.csv", out / "keywords.csv", out / "tickets"
    flags = for_shell(data, "--keywords", keywords, "--vote", "llm", "--label", "checked", "--out", result)
    say(f"$ dimly fit {flags}\n")
    with on_terminal(result) as terminal:
        terminal.finished(fitted := terminal.project.fit(data, keywords=keywords, vote="llm", label="checked"))
    model = fitted.model
    ours, theirs = model.state_.target.labels(model.posterior_), read_table(data).text("llm")
    say(
        f"\nThe simulation knows the truth: these labels are {(truth == ours).mean():.0%} right, and the language "
        f"model's were {(truth == theirs).mean():.0%}."
    )


def _show_asking(out: Path) -> None:
    say("\n3. Asking as little as possible: the same tickets, and a simulated language model", "bold")
    data, topics, result = out / "tickets.csv", out / "topics.csv", out / "asked"
    flags = f"--ignore llm --ignore checked --describe {for_shell(topics)} --agreement 0.85"
    say(f"$ dimly label {for_shell(data)} {flags} --llm NAME --endpoint URL --out {for_shell(result)}")
    say("No server is used here: the simulated model repeats the column 'llm', which is partly random.\n")
    table = read_table(data)
    answer_of = dict(zip(table.text("text"), table.text("llm"), strict=True))

    def simulated_model(texts: list[str]) -> list[str]:
        return [answer_of[text] for text in texts]

    with warnings.catch_warnings(action="ignore"):
        options: dict[str, Any] = {"describe": topics, "ignore": ["llm", "checked"], "model": "linear"}
        found = Project(result).label(data, llm=simulated_model, agreement=0.85, **options).labelling
    for sentence in found.sentences():
        say(sentence)
    say(f"The simulation knows all its answers: the labels agree on {(found.labels == table.text('llm')).mean():.1%}.")
