"""The commands and their flags. The numerical libraries are imported only once a command runs."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from dimly.cli import options
from dimly.cli.help import Sectioned, Staged
from dimly.cli.options import PATH
from dimly.errors import DimlyError, for_shell, on_command_line
from dimly.version import __version__

_USUAL_FOR_FIT = "--out --id --ignore --label --keywords --vote --votes --describe --balance --embed --tune --job"


@click.group(cls=Staged, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="dimly")
def commands() -> None:
    """Learn a classifier from any mix of imperfect labels. To see it work, run: dimly demo"""


@commands.command()
@click.option("--out", type=PATH, default="dimly-demo", show_default=True, metavar="DIR", help="Where to write.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The seed of the simulation.")
def demo(out: Path, seed: int) -> None:
    """See it work on simulated jobs, with no download."""
    from dimly.cli.demo.tour import demo

    demo(out, seed)


@commands.command(cls=Sectioned, usual=_USUAL_FOR_FIT)
@options.fit_options(needs_out=True)
def fit(out: Path, job: Path | None, scheduler: str | None, checkpoint: Path | None, **flags: Any) -> None:
    """Learn from DATA and whatever is known of its labels.

    DATA is CSV, TSV, Parquet, Excel or JSON Lines. Flags that name a column or a file may be repeated and mixed.

    \b
    Examples:
      dimly fit tickets.csv --keywords phrases.csv --label checked --out result
      dimly fit tickets.csv --votes model_a.jsonl --votes model_b.jsonl --embed --out result
    """
    from dimly.cli.terminal import on_terminal

    with on_terminal(out, flags.pop("verbose")) as terminal:
        terminal.finished(terminal.project.fit(job=job, scheduler=scheduler, checkpoint=checkpoint, **flags))


@commands.command(cls=Sectioned, usual=_USUAL_FOR_FIT)
@options.fit_options(needs_out=False)
def inspect(out: Path | None, job: Path | None, **flags: Any) -> None:
    """Show how fit would understand each file, column and join. It takes fit's arguments, and fits nothing."""
    from dimly.cli.printing import say
    from dimly.cli.results import show_frame
    from dimly.cli.terminal import on_terminal

    del flags["scheduler"], flags["checkpoint"], flags["verbose"]
    with TemporaryDirectory() as empty, on_terminal(out or Path(empty), verbose=True) as terminal:
        columns = terminal.project.inspect(job=job, **flags)
        say()
        show_frame(columns, 40, "")
    say("Nothing was fitted or written.", "dim")


@commands.command(
    cls=Sectioned,
    usual="--describe --llm --endpoint --out --id --text --embed --pilot --as --price --max-cost --dry-run",
)
@options.asking
@options.fit_options(needs_out=True)
def label(out: Path, job: Path | None, prompt: Path | None, **flags: Any) -> None:
    """Label the texts of DATA with a language model, and ask it about as few as will do.

    It takes the flags of fit too, and needs --describe FILE: a line for each class, under the header class,description.

    \b
    Example:
      dimly label tickets.csv --describe classes.csv --llm NAME --endpoint URL --embed --out result
    """
    from dimly.cli.results import print_quote
    from dimly.cli.terminal import on_terminal
    from dimly.files.readers import read_text
    from dimly.jobs.options import target_in

    del flags["scheduler"], flags["checkpoint"]
    flags["agreement"] = target_in(flags["agreement"], "--agreement", may_be_all=True)
    model = _chat_model(flags)
    with on_terminal(out, flags.pop("verbose")) as terminal:
        found = terminal.project.label(job=job, llm=model, prompt=read_text(prompt) if prompt else "", **flags)
    if flags["dry_run"] or flags["batch"]:
        print_quote(found, out)


@commands.command()
@click.argument("folder", type=PATH, metavar="DIR")
def status(folder: Path) -> None:
    """Say where a project stands, and which command to run next. It fits nothing."""
    from dimly.cli.printing import say
    from dimly.project.project import Project

    say(str(Project(folder).status()))


@commands.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="By default, any free port.")
@click.option("--browser/--no-browser", default=None, help="Whether to open the page; by default, from a terminal.")
def review(folder: Path, port: int, browser: bool | None) -> None:
    """Check the rows of a finished fit in the browser, and watch its accuracy."""
    from dimly.cli.terminal import on_terminal

    with on_terminal(folder) as terminal:
        if terminal.project.review(port, sys.stdout.isatty() if browser is None else browser) is None:
            terminal.note(f"\nStopped. The answers are kept. To use them, run: dimly update {for_shell(folder)}")


@commands.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--formula", metavar="F", help="Such as \"I(label == 'yes') ~ age\", where label is the true class.")
@click.option("--family", type=click.Choice(["linear", "logistic"]), help="By default, linear.")
@click.option("--cluster", metavar="COL", help="Rows that share a value here may be alike.")
@click.option("--width", type=float, metavar="X", help="Say how many more checks make each interval so narrow.")
@click.option("--by", metavar="COL", help="Give the class shares for each value of this column.")
@click.option("--between", metavar="A,B", help="With --by, also the shares in A less those in B.")
@click.option("--scores", metavar="COL", help="Rank the systems in this column by their mean class.")
@click.option("--sides", metavar="COL_A,COL_B", help="Rank the systems in these two columns by their rate of wins.")
def estimate(folder: Path, **flags: Any) -> None:
    """Estimate a regression, shares by group or a leaderboard, from a finished fit and its checked rows."""
    from dimly.cli.terminal import on_terminal

    with on_terminal(folder) as terminal:
        terminal.project.estimate(**flags)


@commands.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.argument("a", required=False)
@click.argument("b", required=False)
@click.option("--close", is_flag=True, help="Give up an open comparison, so that checks are about all rows again.")
def compare(folder: Path, a: str | None, b: str | None, close: bool) -> None:
    """Say whether the voter A or B is more accurate, and ask about the rows that would settle it.

    A voter is a column, a file of votes, or a run of dimly label. Without names, it lists them.
    """
    from dimly.cli.results import print_voters
    from dimly.cli.terminal import on_terminal

    with on_terminal(folder) as terminal:
        found = terminal.project.compare(a, b, close=close)
    if close:
        terminal.note("No comparison is open now.")
    elif a is None:
        print_voters(found, folder)


@commands.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--budget", required=True, metavar="X", help="The money to spend.")
@click.option("--cost", multiple=True, metavar="NAME=X", help="The price of one row: of a check, or from a voter.")
def plan(folder: Path, budget: str, cost: tuple[str, ...]) -> None:
    """Forecast what more checks or a voter would gain, and say what to buy. It sends nothing.

    A voter needs a pilot first. A language model whose --price was given needs no --cost.

    \b
    Example:
      dimly plan result --budget 100 --cost check=0.5 --cost crowd=0.05
    """
    from dimly.cli.terminal import on_terminal
    from dimly.jobs.options import amount_in, costs_in

    with on_terminal(folder) as terminal:
        terminal.project.plan(amount_in(budget), costs_in(cost))


@commands.command(cls=Sectioned, usual="--out -k --id --ignore --embed --balance --llm --endpoint")
@click.argument("data")
@options.section(
    "Common",
    click.option("--out", type=PATH, required=True, metavar="DIR", help="Where to write the results."),
    click.option(
        "-k", "--clusters", type=click.IntRange(2), metavar="N", help="How many; by default, dimly finds out."
    ),
    click.option(
        "--balance",
        "shares",
        metavar="0.3,0.7",
        help="uniform, each cluster's share, or bounds such as 0.1:0.5 for all.",
    ),
    options.ids,
    options.embed,
    options.verbose,
)
@options.naming
@options.section("Features", options.features)
@options.section(
    "The fit",
    options.pairs,
    click.option("--model", metavar="M", help="graph (the default), linear, kernel, laplacian or mixture."),
    options.tuning,
)
@options.section("Reading files", options.reading)
def cluster(clusters: int | None, out: Path, shares: str | None, **flags: Any) -> None:
    """Find the classes in DATA with no labels at all, name them, and write them to classes.csv.

    \b
    Example:
      dimly cluster tickets.csv --embed --out result
    """
    from dimly.cli.results import print_quote
    from dimly.cli.terminal import on_terminal
    from dimly.jobs.options import balance_in

    llm = _chat_model(flags)
    with on_terminal(out, flags.pop("verbose")) as terminal:
        found = terminal.project.cluster(
            n_clusters=clusters or "auto", balance=balance_in(shares, clusters), llm=llm, **flags
        )
    if flags["dry_run"]:
        print_quote(found, out)


def _chat_model(flags: dict[str, Any]) -> Any:
    """Take a language model's own flags out, and return it; or only its name, where it has no endpoint."""
    from dimly.jobs.options import price_in
    from dimly.labelling.chat import ChatModel

    flags["price"] = flags["price"] and price_in(flags["price"])
    client = {name: flags.pop(name) for name in ("key_variable", "concurrency", "timeout") if name in flags}
    if (llm := flags.pop("llm")) is None or flags["endpoint"] is None:
        return llm
    return ChatModel(llm, flags.pop("endpoint"), max_tokens=flags["max_tokens"], **client)


@commands.command()
@click.argument("model", type=PATH)
@click.argument("data", required=False)
@click.option(
    "--out", type=PATH, required=True, metavar="FILE", help="Where to write: .csv, .tsv, .jsonl, .parquet, or -."
)
@options.columns("--id", "A column that identifies the rows; by default, as in the fit.")
@click.option(
    "--min-confidence", type=click.FloatRange(0, 1), default=0, metavar="P", help="Leave less sure labels blank."
)
@click.option("--accuracy", metavar="P", help="Leave blank the labels that are not guaranteed to be so accurate.")
@options.switch("--fail-on-drift", "End with status 3 if the rows differ from the model's. The file is still written.")
@options.votes
@options.voters
@options.spelling
@options.skip_unmatched
@options.scheduler
@options.reading
def predict(
    model: Path, out: Path, min_confidence: float, fail_on_drift: bool, scheduler: str | None, **flags: Any
) -> None:
    """Predict the rows of DATA with a saved MODEL. With votes or rules on them, also find their posterior.

    As DATA, - reads CSV or JSON Lines from standard input. With --out - the predictions go to standard output in the
    input's format, and all messages to standard error.
    """
    from dimly.cli import applying
    from dimly.jobs.options import job_from

    job = job_from(flags)
    if scheduler is not None or job.is_partitioned:
        drift = applying.predict_folder(model, job, out, min_confidence, scheduler or None)
    else:
        drift = applying.predict(model, job, out, min_confidence)
    if fail_on_drift and drift.shifted:
        sys.exit(3)


@commands.command()
@click.argument("model", type=PATH)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, metavar="N", help="By default 8000; 0 is any free one."
)
@click.option("--host", default="127.0.0.1", help="By default 127.0.0.1. Any other needs a token in DIMLY_TOKEN.")
@click.option("--accuracy", metavar="P", help="Give null for the labels that are not guaranteed to be so accurate.")
def serve(model: Path, port: int, host: str, accuracy: str | None) -> None:
    """Answer HTTP requests for predictions with a saved MODEL."""
    from dimly.cli import serving
    from dimly.jobs.options import target_in

    serving.serve(model, host, port, None if accuracy is None else target_in(accuracy))


@commands.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.argument("data", type=PATH, required=False)
@options.votes
@options.files("--answers", "A filled sheet that was saved elsewhere, or as a workbook.")
@click.option("--forget", type=PATH, metavar="FILE", help="Erase the rows with these ids from all that dimly stored.")
@options.verbose
@options.reading
def update(folder: Path, **flags: Any) -> None:
    """Take in the filled sheet, any changed input and any new rows in DATA, and fit again."""
    from dimly.cli.terminal import on_terminal

    with on_terminal(folder, flags.pop("verbose")) as terminal:
        terminal.finished(terminal.project.update(**flags))


@commands.command()
@click.argument("model", type=PATH)
@click.argument("data", type=PATH)
@click.option("--label", required=True, metavar="COL", help="The true labels; rows with an empty cell are skipped.")
@click.option("--out", type=PATH, metavar="FILE", help="Also write the figures, as JSON.")
@options.columns("--id", "A column that identifies the rows; by default, as in the fit.")
@options.spelling
@options.reading
def evaluate(model: Path, data: Path, label: str, out: Path | None, **flags: Any) -> None:
    """Measure a saved MODEL against true labels in DATA."""
    from dimly.cli import evaluating
    from dimly.jobs.options import job_from

    missing = flags.pop("missing")
    evaluating.evaluate(model, data, label, out, job_from(flags), missing)


@contextmanager
def _tidy_when_terminated() -> Iterator[None]:
    """SIGTERM ends the program as an error does, so that unfinished files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _fit_command(arguments: list[str] | None) -> str:
    """Return what was typed; or for a command that takes no flags of fit or would ask a model, its folder's fit."""
    name, *rest = sys.argv[1:] if arguments is None else arguments
    words = [part for one in rest for part in (one.split("=", 1) if one.startswith("--") else [one])]
    folder = next((one for one in words if os.path.isfile(Path(one, "job.toml"))), None)
    if name in ("review", "label", "estimate", "update") and folder:
        sheets = [word for pair in pairwise(words) if pair[0] == "--answers" for word in pair]
        name, rest = "fit", ["--job", str(Path(folder, "job.toml")), *sheets, "--out", folder]
    return for_shell("dimly", name, *rest)


def main(arguments: list[str] | None = None) -> None:
    """Bad input ends with one message on standard error, and status 2."""
    if arguments is None:
        # Imports and tokenising make millions of objects that live on, which the collector would search time and again.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that lacks a character of the user's text must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _tidy_when_terminated():
            commands.main(arguments, "dimly", standalone_mode=False)
    except DimlyError as error:
        from dimly.cli.printing import for_terminal

        typed = for_shell("dimly", *(sys.argv[1:] if arguments is None else arguments))
        click.echo(f"dimly: {for_terminal(on_command_line(error, _fit_command(arguments), typed))}", err=True)
        sys.exit(2)
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except click.Abort:
        click.echo("dimly: interrupted; no result was written.", err=True)
        sys.exit(130)
