"""The commands and their flags. The numerical libraries are imported only once a command runs."""

import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from dimly.errors import DimlyError, command_line_words
from dimly.version import __version__

Command = Callable[..., None]
_PATH = click.Path(path_type=Path)


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _columns(flag: str, help: str) -> Callable[[Command], Command]:
    return click.option(flag, multiple=True, metavar="COL", help=help)


def _files(flag: str, help: str) -> Callable[[Command], Command]:
    return click.option(flag, multiple=True, metavar="FILE", help=help)


_reading = _together(
    click.option("--encoding", help="The text encoding, where it is not UTF-8 or cp1252."),
    click.option("--separator", metavar="CHAR", help="DATA's separator, or 'tab'."),
    click.option("--decimal", metavar="[.|,]", help="The decimal mark, where 1,234 is ambiguous."),
    click.option("--dates", metavar="[dmy|mdy]", help="The order of dates, where 01/02/2024 is ambiguous."),
    click.option("--header", type=int, metavar="LINE", help="The line of DATA's header; 0 for none."),
    click.option("--sheet", help="DATA's sheet, in a workbook with several."),
    click.option("--totals-row/--no-totals-row", default=None, help="Whether DATA's last row is a total."),
)
_features = _together(
    _columns("--id", "A column that identifies the rows."),
    _columns("--ignore", "A column that is no feature."),
    _columns("--category", "A feature to read as categories."),
    _columns("--text", "A feature to read as free text."),
    click.option("--embed", is_flag=True, default=None, help="Also read text with a pretrained model (23 MB, once)."),
    click.option("--embed-model", metavar="NAME", help="Another pretrained model: its name on the hub, or a folder."),
    _columns("--image", "A column of images or their paths. DATA may also be a folder of images."),
)
_scheduler = click.option(
    "--scheduler",
    metavar="[ADDRESS]",
    is_flag=False,
    flag_value="",
    help="Dask's address, where DATA is a folder of Parquet files; by default a local cluster.",
)
_spelling = _together(
    click.option("--missing", metavar="VALUE", help="A label or vote that says nothing, such as -1."),
    click.option("--rename", multiple=True, metavar="OLD=NEW", help="Merge one spelling of a class into another."),
)
_answers = _together(
    _files("--votes", "Annotators' or language models' votes: long, wide, or a labelling tool's export."),
    _columns("--vote", "A voter's column in DATA, or a pattern such as 'llm_*'."),
    _columns("--confidence", "Each vote's own score: columns of DATA, or one of a long file of votes."),
    click.option("--unknown", type=click.Choice(["error", "abstain"]), help="What an answer outside --classes means."),
    click.option("--answer", metavar="COL", help="Which of an export's questions to read."),
    _files("--rules", "A column for each rule, empty where it did not fire."),
    _columns("--rule", "A rule's column in DATA, or a pattern such as 'rule_*'."),
)
_tuning = _together(
    click.option("--alpha", metavar="X", help="The penalty; by default, chosen for you."),
    click.option("--seed", type=click.IntRange(0), metavar="N", help="The random seed; by default 0."),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="dimly")
def commands() -> None:
    """Learn a classifier from any mix of imperfect labels. To see it work, run: dimly demo"""


@commands.command()
@click.option("--out", type=_PATH, default="dimly-demo", show_default=True, metavar="DIR", help="Where to write.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The seed of the simulation.")
def demo(out: Path, seed: int) -> None:
    """Learn digits from four simulated weak sources."""
    from dimly.cli.demo import demo

    demo(out, seed)


@commands.command()
@click.argument("data", required=False)
@click.option("--out", type=_PATH, required=True, metavar="DIR", help="Where to write the results.")
@click.option("--job", type=_PATH, metavar="FILE", help="A TOML job file, which reaches every kind and option.")
@_columns("--label", "Exact labels on random rows; an empty cell says nothing.")
@_columns("--picked-label", "Exact labels on rows that were picked, and so cannot measure accuracy.")
@_files("--answers", "A to_label.csv that has been filled in, in whole or in part.")
@_columns("--noisy-label", "Labels with errors, whose rate is learnt.")
@_columns("--candidates", "Sets such as cat|lynx: the class is one of these.")
@_columns("--excluded", "Sets: the class is none of these.")
@_columns("--positives", "Flags on a random sample of the positive rows.")
@_answers
@_files("--keywords", "Phrases to find in the text, under the header class,phrase.")
@_files("--describe", "A sentence for each class, under the header class,description. It needs --embed.")
@_files("--proportions", "Class shares by group.")
@_files("--counts", "Class counts by group.")
@_columns("--presence", "Whether the row's bag or pool holds a positive.")
@_columns("--group", "The bag or pool, for --presence.")
@click.option("--balance", multiple=True, metavar="a=0.3,b=0.7", help="The population's class shares.")
@click.option("--margins", metavar="FILE", help="People by district and kind, in place of DATA.")
@_features
@click.option("--model", metavar="M", help="auto (the default), linear, kernel, graph, laplacian, mixture or trees.")
@_tuning
@click.option("--classes", metavar="a,b,c", help="Every class; any other label is then an error.")
@_spelling
@click.option("--noise-sd", type=float, metavar="X", help="The deviation of noise that was added to counts.")
@click.option("--sample", is_flag=True, default=None, help="DATA's rows are only a sample of those counted.")
@click.option("--rest", metavar="CLASS", help="The class of those whom the counts leave out.")
@click.option("--size", metavar="COL", help="People in each pool, where DATA has a row for each pool.")
@click.option("--positive", metavar="VALUE", help="The positive result, where it is not yes, true or 1.")
@click.option("--sensitivity", type=float, metavar="X", help="The chance that a test finds a positive pool.")
@click.option("--specificity", type=float, metavar="X", help="The chance that a test clears a negative pool.")
@click.option("--dependence", metavar="X", help="0 for pooled tests, up to 1 for bags of near copies, or auto.")
@click.option("--prior", type=float, metavar="X", help="The share of rows that are positive, for --positives.")
@_columns("--by", "Also give class shares for each value of this column.")
@click.option("--diagnose/--no-diagnose", default=None, help="Whether to judge the result and write the report.")
@click.option("--skip-unmatched", is_flag=True, default=None, help="Go on without votes or groups that join no row.")
@_scheduler
@click.option("--checkpoint", type=_PATH, metavar="FILE", help="Lets an interrupted fit on a folder go on.")
@_reading
def fit(out: Path, job: Path | None, scheduler: str | None, checkpoint: Path | None, **flags: Any) -> None:
    """Learn from DATA and whatever is known of its labels.

    DATA is CSV, TSV, Parquet, Excel or JSON Lines. Flags that name a column or a file may be repeated and mixed.
    """
    from dimly.cli import runs
    from dimly.cli.flags import with_flags
    from dimly.jobs.job import Job, read_job

    wanted = with_flags(Job() if job is None else read_job(job), flags)
    wanted.settle_image_folder(is_labelled=True)
    if scheduler is not None or checkpoint is not None or wanted.is_partitioned:
        from dimly.cli import partitioned

        partitioned.fit(wanted, out, scheduler or None, checkpoint)
    else:
        runs.fit(wanted, out, job)


@commands.command()
@click.argument("folder", type=_PATH, metavar="DIR")
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="By default, any free port.")
@click.option("--browser/--no-browser", default=None, help="Whether to open the page; by default, from a terminal.")
def review(folder: Path, port: int, browser: bool | None) -> None:
    """Check the rows of a finished fit in the browser, and watch its accuracy."""
    from dimly.cli import reviewing

    reviewing.review(folder, port, sys.stdout.isatty() if browser is None else browser)


@commands.command()
@click.argument("data")
@click.option("-k", "--clusters", type=click.IntRange(2), required=True, metavar="N", help="How many clusters.")
@click.option("--out", type=_PATH, required=True, metavar="DIR", help="Where to write the results.")
@click.option("--balance", "shares", metavar="0.3,0.7", help="Each cluster's share, or bounds such as 0.1:0.5 for all.")
@_features
@click.option("--model", metavar="M", help="graph (the default), linear, kernel, laplacian or mixture.")
@_tuning
@_reading
def cluster(clusters: int, out: Path, shares: str | None, **flags: Any) -> None:
    """Group the rows of DATA, with no labels at all."""
    from dimly.cli import runs
    from dimly.cli.flags import share_in, with_flags
    from dimly.jobs.job import Job

    balance = [] if shares in (None, "uniform") else [share_in(part) for part in str(shares).split(",")]
    runs.cluster(
        with_flags(Job(), flags), clusters, (balance * clusters if len(balance) == 1 else balance) or "uniform", out
    )


@commands.command()
@click.argument("model", type=_PATH)
@click.argument("data", required=False)
@click.option("--out", type=_PATH, required=True, metavar="FILE", help="Where to write: .csv, .tsv or .parquet.")
@_columns("--id", "A column that identifies the rows; by default, as in the fit.")
@click.option(
    "--min-confidence", type=click.FloatRange(0, 1), default=0, metavar="P", help="Leave less sure labels blank."
)
@_answers
@_spelling
@click.option("--skip-unmatched", is_flag=True, default=None, help="Go on without votes that join no row.")
@_scheduler
@_reading
def predict(model: Path, out: Path, min_confidence: float, scheduler: str | None, **flags: Any) -> None:
    """Predict the rows of DATA with a saved MODEL. With votes or rules on them, also find their posterior."""
    from dimly.cli import runs
    from dimly.cli.flags import with_flags
    from dimly.jobs.job import Job

    job = with_flags(Job(), flags)
    if scheduler is not None or job.is_partitioned:
        from dimly.cli import partitioned

        partitioned.predict(model, job, out, min_confidence, scheduler or None)
    else:
        runs.predict(model, job, out, min_confidence)


@commands.command()
@click.argument("model", type=_PATH)
@click.argument("data", type=_PATH)
@click.option("--label", required=True, metavar="COL", help="The true labels; rows with an empty cell are skipped.")
@click.option("--out", type=_PATH, metavar="FILE", help="Also write the figures, as JSON.")
@_columns("--id", "A column that identifies the rows; by default, as in the fit.")
@_spelling
@_reading
def evaluate(model: Path, data: Path, label: str, out: Path | None, **flags: Any) -> None:
    """Measure a saved MODEL against true labels in DATA."""
    from dimly.cli import runs
    from dimly.cli.flags import with_flags
    from dimly.jobs.job import Job

    missing = flags.pop("missing")
    runs.evaluate(model, data, label, out, with_flags(Job(), flags), missing)


def main(arguments: list[str] | None = None) -> None:
    """Bad input ends with one message on standard error, and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that lacks a character of the user's text must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with command_line_words():
            commands.main(arguments, "dimly", standalone_mode=False)
    except DimlyError as error:
        from dimly.cli.printing import for_terminal

        click.echo(f"dimly: {for_terminal(error)}", err=True)
        sys.exit(2)
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except click.Abort:
        click.echo("dimly: interrupted; no result was written.", err=True)
        sys.exit(130)
