"""Defines the `dimly` commands and their flags.

Each command imports the numerical libraries only when it runs, so that `--help` is fast. A command's docstring is its
help.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from dimly.cli import options
from dimly.cli.help import SectionedCommand, StagedGroup
from dimly.cli.options import PATH
from dimly.errors import DimlyError, shell_join
from dimly.version import __version__

# The flags that `--help` shows for `fit` and `inspect`. `--help-all` shows the rest.
_COMMON_FIT_FLAGS = "--out --id --ignore --label --keywords --vote --votes --describe --balance --embed --tune --job"


@click.group(cls=StagedGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="dimly")
def commands() -> None:
    """Learn a classifier from any mix of imperfect labels. To see it work, run: dimly demo"""


@commands.command()
@click.option(
    "--out", type=PATH, default="dimly-demo", show_default=True, metavar="DIR", help="Folder for the demo's files."
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="Random seed of the simulation. Default: 0."
)
def demo(out: Path, seed: int) -> None:
    """Run a whole project on simulated tickets. It needs no download."""
    from dimly.cli.demo.tour import demo

    demo(out, seed, lambda arguments: commands.main(arguments, "dimly", standalone_mode=False))


@commands.command(cls=SectionedCommand, usual=_COMMON_FIT_FLAGS)
@options.fit_options(needs_out=True)
def fit(out: Path, job: Path | None, scheduler: str | None, checkpoint: Path | None, **flags: Any) -> None:
    """Train a classifier on DATA from any mix of imperfect labels.

    DATA is a CSV, TSV, Parquet, Excel or JSON Lines table. Name each source of labels with a flag. Flags that name a
    column or a file may be repeated and combined. The --out folder gets a label for every row (predictions.csv), the
    model (model.dimly) and a report (report.html).

    \b
    Examples:
      dimly fit tickets.csv --keywords phrases.csv --label checked --out result
      dimly fit tickets.csv --votes model_a.jsonl --votes model_b.jsonl --embed --out result
    """
    from dimly.cli.terminal import terminal_for

    with terminal_for(out, flags.pop("verbose")) as terminal:
        terminal.finished(terminal.project.fit(job=job, scheduler=scheduler, checkpoint=checkpoint, **flags))


@commands.command(cls=SectionedCommand, usual=_COMMON_FIT_FLAGS)
@options.fit_options(needs_out=False)
def inspect(out: Path | None, job: Path | None, **flags: Any) -> None:
    """Show how dimly fit would read the files, without fitting.

    It takes the same arguments as dimly fit. It shows how each file, column and join is understood, warns of likely
    problems, and writes nothing.
    """
    from dimly.cli.printing import print_line
    from dimly.cli.results import show_frame
    from dimly.cli.terminal import terminal_for

    # These change how a fit runs, and not how its files are read.
    del flags["scheduler"], flags["checkpoint"], flags["verbose"]
    with TemporaryDirectory() as empty, terminal_for(out or Path(empty), verbose=True) as terminal:
        columns = terminal.project.inspect(job=job, **flags)
        print_line()
        show_frame(columns, 40, "")
    print_line("Nothing was fitted or written.", "dim")


@commands.command(
    cls=SectionedCommand,
    usual="--describe --llm --endpoint --out --id --text --embed --pilot --as --price --max-cost --dry-run",
)
@options.asking
@options.fit_options(needs_out=True)
def label(out: Path, job: Path | None, prompt: Path | None, **flags: Any) -> None:
    """Label texts with a language model, asking about as few as needed.

    Some rows of DATA are sent to the language model. A classifier trained on its answers labels the rest, once the
    two agree closely enough (--agreement). --describe FILE is required: one line per class, with the header
    class,description. The flags of dimly fit work here too.

    \b
    Example:
      dimly label tickets.csv --describe classes.csv --llm NAME --endpoint URL --embed --out result
    """
    from dimly.cli.results import print_quote
    from dimly.cli.terminal import terminal_for
    from dimly.files.readers import read_text
    from dimly.jobs.options import parse_target

    if (flags.pop("scheduler"), flags.pop("checkpoint")) != (None, None):
        raise DimlyError("dimly label runs on one file, in one process. Leave out --scheduler and --checkpoint.")
    flags["agreement"] = parse_target(flags["agreement"], "--agreement", may_be_all=True)
    model = _pop_chat_model(flags)
    with terminal_for(out, flags.pop("verbose")) as terminal:
        outcome = terminal.project.label(job=job, llm=model, prompt=read_text(prompt) if prompt else "", **flags)
    if flags["dry_run"] or flags["batch"]:
        print_quote(outcome, out)


@commands.command()
@click.argument("folder", type=PATH, metavar="DIR")
def status(folder: Path) -> None:
    """Show a project's state and the command to run next.

    DIR is the --out folder of an earlier command. It prints the last verdict and what has changed since, and fits
    nothing.
    """
    from dimly.cli.printing import print_line
    from dimly.project.project import Project

    print_line(str(Project(folder).status()))


@commands.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="Port for the review page. Default: any free port.",
)
@click.option(
    "--browser/--no-browser",
    default=None,
    help="Whether to open the page in a browser. Default: yes, when run from a terminal.",
)
def review(folder: Path, port: int, browser: bool | None) -> None:
    """Check rows in the browser to measure and improve accuracy.

    DIR is the --out folder of a finished fit. A local page asks for the true class of some rows, and updates the
    estimated accuracy as you answer.
    """
    from dimly.cli.terminal import terminal_for

    with terminal_for(folder) as terminal:
        if terminal.project.review(port, sys.stdout.isatty() if browser is None else browser) is None:
            terminal.note(f"\nStopped. The answers are kept. To use them, run: dimly update {shell_join(folder)}")


@commands.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.option(
    "--formula",
    metavar="F",
    help="Fit this regression, such as \"I(label == 'yes') ~ age\", where label is the true class.",
)
@click.option(
    "--family", type=click.Choice(["linear", "logistic"]), help="Type of regression for --formula. Default: linear."
)
@click.option(
    "--cluster",
    metavar="COL",
    help="Treat rows with the same value in this column as correlated (clustered standard errors).",
)
@click.option(
    "--width",
    type=float,
    metavar="X",
    help="With --formula, estimate how many more checks would narrow each interval to this width.",
)
@click.option("--by", metavar="COL", help="Estimate the class shares for each value of this column.")
@click.option("--between", metavar="A,B", help="With --by, also estimate the shares in group A minus those in group B.")
@click.option(
    "--scores",
    metavar="COL",
    help="Rank the systems named in this column by mean score. The classes must be numbers or ordered.",
)
@click.option(
    "--sides",
    metavar="COL_A,COL_B",
    help='Rank the systems named in these two columns by win rate. The classes must be ordered from "A '
    'wins" to "B wins".',
)
def estimate(folder: Path, **flags: Any) -> None:
    """Estimate a regression, class shares by group, or a leaderboard.

    DIR is the --out folder of a finished fit. Its checked rows correct the estimates for errors in the labels. Give
    exactly one of --formula, --by, --scores and --sides. The estimates and their confidence intervals are written to
    DIR/estimates.csv.
    """
    from dimly.cli.terminal import terminal_for

    with terminal_for(folder) as terminal:
        terminal.project.estimate(**flags)


@commands.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.argument("a", required=False)
@click.argument("b", required=False)
@click.option("--close", is_flag=True, help="End an open comparison, so that checks are drawn from all rows again.")
def compare(folder: Path, a: str | None, b: str | None, close: bool) -> None:
    """Test which of two voters, A or B, is more accurate.

    A voter is a column of votes, a file of votes, or a run of dimly label in the project folder DIR. Until the
    comparison is settled, dimly review and to_label.csv ask about rows where the two disagree. Without A and B, it
    lists the voters.
    """
    from dimly.cli.results import print_voters
    from dimly.cli.terminal import terminal_for

    with terminal_for(folder) as terminal:
        outcome = terminal.project.compare(a, b, close=close)
    if close:
        terminal.note("No comparison is open now.")
    elif a is None:
        print_voters(outcome, folder)


@commands.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--budget", required=True, metavar="X", help="Amount of money to spend, in the same unit as --cost.")
@click.option(
    "--cost",
    multiple=True,
    metavar="NAME=X",
    help="Price per row of a check (check=X) or of a voter's vote (VOTER=X). May be repeated.",
)
def plan(folder: Path, budget: str, cost: tuple[str, ...]) -> None:
    """Forecast the best way to spend a budget on checks or votes.

    DIR is the --out folder of a finished fit. A voter needs a pilot first: its votes on the checked rows and on some
    random rows. A language model whose --price was given to dimly label needs no --cost. Nothing is sent or bought.

    \b
    Example:
      dimly plan result --budget 100 --cost check=0.5 --cost crowd=0.05
    """
    from dimly.cli.terminal import terminal_for
    from dimly.jobs.options import parse_amount, parse_costs

    with terminal_for(folder) as terminal:
        terminal.project.plan(parse_amount(budget), parse_costs(cost))


@commands.command(cls=SectionedCommand, usual="--out -k --id --ignore --embed --balance --llm --endpoint")
@click.argument("data")
@options.section(
    "Common",
    click.option(
        "--out", type=PATH, required=True, metavar="DIR", help="Project folder, where the results are written."
    ),
    click.option(
        "-k",
        "--clusters",
        type=click.IntRange(2),
        metavar="N",
        help="Number of clusters. Default: chosen automatically.",
    ),
    click.option(
        "--balance",
        "shares",
        metavar="0.3,0.7",
        help="Cluster sizes: uniform, a share for each cluster, or bounds for all such as 0.1:0.5. Default: any sizes.",
    ),
    options.ids,
    options.embed,
    options.verbose,
)
@options.naming
@options.section("Features", options.features)
@options.section(
    "Model and fitting",
    options.pairs,
    click.option(
        "--model", metavar="M", help="Type of model: graph (the default), linear, kernel, laplacian or mixture."
    ),
    options.tuning,
)
@options.section("Reading files", options.reading)
def cluster(clusters: int | None, out: Path, shares: str | None, **flags: Any) -> None:
    """Find and name the classes in DATA, without any labels.

    The rows are clustered, and each cluster's name and description are written to classes.csv in the --out folder.
    For text, you can edit that file and pass it to dimly fit or dimly label as --describe.

    \b
    Example:
      dimly cluster tickets.csv --embed --out result
    """
    from dimly.cli.results import print_quote
    from dimly.cli.terminal import terminal_for
    from dimly.jobs.options import parse_balance

    llm = _pop_chat_model(flags)
    with terminal_for(out, flags.pop("verbose")) as terminal:
        outcome = terminal.project.cluster(
            n_clusters=clusters or "auto", balance=parse_balance(shares, clusters), llm=llm, **flags
        )
    if flags["dry_run"]:
        print_quote(outcome, out)


def _pop_chat_model(flags: dict[str, Any]) -> Any:
    """Remove the language model's connection flags from `flags`, and return a `ChatModel` built from them.

    Without `--endpoint` only the model's name is returned, and without `--llm` None. `--price` is parsed in place.
    """
    from dimly.jobs.options import parse_price
    from dimly.labelling.chat import ChatModel

    flags["price"] = flags["price"] and parse_price(flags["price"])
    client_settings = {name: flags.pop(name) for name in ("key_variable", "concurrency", "timeout") if name in flags}
    if (llm := flags.pop("llm")) is None or flags["endpoint"] is None:
        return llm
    return ChatModel(llm, flags.pop("endpoint"), max_tokens=flags["max_tokens"], **client_settings)


@commands.command()
@click.argument("model", type=PATH)
@click.argument("data", required=False)
@click.option(
    "--out",
    type=PATH,
    required=True,
    metavar="FILE",
    help="Output file (.csv, .tsv, .jsonl or .parquet), or - for standard output.",
)
@options.column_option("--id", "Column that identifies each row. Default: the same as in the fit.")
@click.option(
    "--min-confidence",
    type=click.FloatRange(0, 1),
    default=0,
    metavar="P",
    help="Leave a label blank if its confidence is below P.",
)
@click.option(
    "--accuracy",
    metavar="P",
    help="Keep only the labels that are guaranteed to reach this accuracy, and leave the rest blank. The "
    "fit must have had random checks.",
)
@options.flag_option(
    "--fail-on-drift",
    "Exit with status 3 if the rows have drifted from the training rows. The output is still written.",
)
@options.votes
@options.voters
@options.spelling
@options.skip_unmatched
@options.scheduler
@options.reading
def predict(
    model: Path, out: Path, min_confidence: float, fail_on_drift: bool, scheduler: str | None, **flags: Any
) -> None:
    """Predict the classes of the rows in DATA with a saved MODEL.

    MODEL is the model.dimly file of a fit. If you also give votes or rules for the rows, the labels follow the
    posterior, which combines them with the model's predictions.

    If DATA is -, CSV or JSON Lines is read from standard input. With --out -, the predictions go to standard output in
    the input's format, and all messages go to standard error.
    """
    from dimly.cli import predicting
    from dimly.jobs.options import job_from_options

    job = job_from_options(flags)
    if scheduler is not None or job.is_partitioned:
        drift = predicting.predict_folder(model, job, out, min_confidence, scheduler or None)
    else:
        drift = predicting.predict(model, job, out, min_confidence)
    if fail_on_drift and drift.shifted:
        sys.exit(3)


@commands.command()
@click.argument("model", type=PATH)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    metavar="N",
    help="Port to listen on, or 0 for any free port. Default: 8000.",
)
@click.option(
    "--host",
    default="127.0.0.1",
    help="Address to listen on. Default: 127.0.0.1. One that other machines can reach requires a token in "
    "the environment variable DIMLY_TOKEN.",
)
@click.option(
    "--accuracy",
    metavar="P",
    help="Return only the labels that are guaranteed to reach this accuracy, and null for the rest. The "
    "fit must have had random checks.",
)
def serve(model: Path, port: int, host: str, accuracy: str | None) -> None:
    """Serve predictions from a saved MODEL over HTTP.

    MODEL is the model.dimly file of a fit, and is reloaded whenever that file changes. POST rows as JSON to /predict.
    /openapi.json describes the API.
    """
    from dimly.cli import serving
    from dimly.jobs.options import parse_target

    serving.serve(model, host, port, None if accuracy is None else parse_target(accuracy))


@commands.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.argument("data", type=PATH, required=False)
@options.votes
@options.file_option("--answers", "A filled-in to_label.csv that was saved elsewhere, or as an Excel workbook.")
@click.option(
    "--forget",
    type=PATH,
    metavar="FILE",
    help="File of row ids to erase from everything that dimly has stored. This cannot be undone.",
)
@options.verbose
@options.reading
def update(folder: Path, **flags: Any) -> None:
    """Refit a project with new answers, changed files or new rows.

    DIR is the --out folder of an earlier fit. The answers in its to_label.csv and any changes to its input files are
    picked up automatically. DATA is an optional table of new rows to add.
    """
    from dimly.cli.terminal import terminal_for

    with terminal_for(folder, flags.pop("verbose")) as terminal:
        terminal.finished(terminal.project.update(**flags))


@commands.command()
@click.argument("model", type=PATH)
@click.argument("data", type=PATH)
@click.option(
    "--label", required=True, metavar="COL", help="Column of true labels. Rows where it is empty are skipped."
)
@click.option("--out", type=PATH, metavar="FILE", help="Also write the metrics to this JSON file.")
@options.column_option("--id", "Column that identifies each row. Default: the same as in the fit.")
@options.spelling
@options.reading
def evaluate(model: Path, data: Path, label: str, out: Path | None, **flags: Any) -> None:
    """Evaluate a saved MODEL against the true labels in DATA.

    MODEL is the model.dimly file of a fit. It prints the accuracy, log loss, precision and recall by class, calibration
    and confusion matrix.
    """
    from dimly.cli import evaluating
    from dimly.jobs.options import job_from_options

    missing = flags.pop("missing")
    evaluating.evaluate(model, data, label, out, job_from_options(flags), missing)
