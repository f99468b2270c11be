"""The flags that several commands share, in the sections of their help."""

from collections.abc import Callable
from pathlib import Path

import click

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
PATH = click.Path(path_type=Path)


def together(*options: Decorator) -> Decorator:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def section(title: str, *options: Decorator) -> Decorator:
    def apply(command: Command) -> Command:
        before = len(getattr(command, "__click_params__", ()))
        for parameter in together(*options)(command).__click_params__[before:]:  # type: ignore[attr-defined]
            parameter.section = title
        return command

    return apply


def columns(flag: str, help: str) -> Decorator:
    return click.option(flag, multiple=True, metavar="COL", help=help)


def files(flag: str, help: str) -> Decorator:
    return click.option(flag, multiple=True, metavar="FILE", help=help)


def switch(flag: str, help: str) -> Decorator:
    return click.option(flag, is_flag=True, default=None, help=help)


def number(flag: str, help: str) -> Decorator:
    return click.option(flag, type=float, metavar="X", help=help)


ids = columns("--id", "A column that identifies the rows.")
verbose = click.option("--verbose", is_flag=True, help="Also print how the files were read, and every finding.")
embed = switch("--embed", "Also read text with a pretrained model (23 MB, once).")
votes = files("--votes", "Annotators' or language models' votes: long, wide, or a tool's export.")
skip_unmatched = switch("--skip-unmatched", "Go on without votes or groups that join no row.")
pairs = together(
    files("--pairs", "Rows with the same class or different ones, under the header id_a,id_b,same."),
    number("--pair-error", "The share of the pairs that are wrong."),
)
reading = together(
    click.option(
        "--where", multiple=True, metavar="COL=VALUE", help="Keep only these rows, in each file that has COL."
    ),
    click.option("--encoding", help="The text encoding, where it is not UTF-8 or cp1252."),
    click.option("--separator", metavar="CHAR", help="DATA's separator, or 'tab'."),
    click.option("--decimal", metavar="[.|,]", help="The decimal mark, where 1,234 is ambiguous."),
    click.option("--dates", metavar="[dmy|mdy]", help="The order of dates, where 01/02/2024 is ambiguous."),
    click.option("--header", type=int, metavar="LINE", help="The line of DATA's header; 0 for none."),
    click.option("--sheet", help="DATA's sheet, in a workbook with several."),
    click.option("--totals-row/--no-totals-row", default=None, help="Whether DATA's last row is a total."),
)
features = together(
    columns("--ignore", "A column that is no feature."),
    columns("--category", "A feature to read as categories."),
    columns("--text", "A feature to read as free text. dimly label sends exactly these."),
    columns("--image", "A column of images or their paths. DATA may also be a folder of images."),
    click.option("--embed-model", metavar="NAME", help="Another pretrained model: its name on the hub, or a folder."),
)
scheduler = click.option(
    "--scheduler",
    metavar="[ADDRESS]",
    is_flag=False,
    flag_value="",
    help="Dask's address, where DATA is a folder of Parquet files; by default a local cluster.",
)
spelling = together(
    click.option("--missing", metavar="VALUE", help="A label or vote that says nothing, such as -1."),
    click.option("--rename", multiple=True, metavar="OLD=NEW", help="Merge one spelling of a class into another."),
)
voters = together(
    columns("--vote", "A voter's column in DATA, or a pattern such as 'llm_*'."),
    columns("--confidence", "Each vote's own score: columns of DATA, or one of a long file of votes."),
    click.option("--unknown", type=click.Choice(["error", "abstain"]), help="What an answer outside --classes means."),
    click.option("--answer", metavar="NAME", help="Which of an export's questions, or a JSON reply's fields, to read."),
    files("--rules", "A column for each rule, empty where it did not fire."),
    columns("--rule", "A rule's column in DATA, or a pattern such as 'rule_*'."),
)
tuning = together(
    click.option("--effort", type=click.Choice(["quick", "normal", "thorough"]), help="How much the fit tries."),
    click.option("--alpha", metavar="X", help="The penalty; by default, chosen for you."),
    click.option("--seed", type=click.IntRange(0), metavar="N", help="The random seed; by default 0."),
)


endpoint = click.option("--endpoint", metavar="URL", help="An OpenAI-compatible address. There is no default.")
spending = together(
    click.option(
        "--max-requests", type=click.IntRange(0), metavar="N", help="The most that this run sends; by default 5,000."
    ),
    number("--max-cost", "The most that this run spends. It needs --price."),
    click.option("--price", metavar="IN,OUT", help="That of a million tokens read, and of a million written."),
    switch("--dry-run", "Show a prompt and the most that it could cost, and send nothing."),
)
client = together(
    click.option(
        "--key-variable", metavar="NAME", help="The environment variable with the key; by default DIMLY_API_KEY."
    ),
    click.option(
        "--max-tokens",
        type=click.IntRange(1),
        default=300,
        metavar="N",
        help="The longest reply, reasoning included; by default 300.",
    ),
    click.option(
        "--timeout",
        type=click.FloatRange(0, min_open=True),
        default=120,
        metavar="SECONDS",
        help="For one request; by default 120.",
    ),
)
asking = section(
    "The language model",
    click.option("--llm", required=True, metavar="NAME", help="The model's name on its server."),
    endpoint,
    click.option(
        "--agreement",
        default="0.95",
        metavar="P",
        help="The share of all rows whose labels must equal its answers; by default 0.95.",
    ),
    click.option("--prompt", type=PATH, metavar="FILE", help="Your own instructions, to add to the prompt."),
    click.option("--as", "voter", metavar="NAME", help="What the results call this model and prompt."),
    click.option(
        "--pilot", type=click.IntRange(0), metavar="N", help="Ask only about the checked rows and N random rows."
    ),
    switch("--regardless", "Go on even if the checks show the model to be of no use."),
    spending,
    click.option(
        "--batch",
        type=click.Choice(["openai", "anthropic"]),
        help="Write request files for every row, and send nothing.",
    ),
    client,
    click.option(
        "--concurrency", type=click.IntRange(1, 256), default=8, metavar="N", help="Requests in flight; by default 8."
    ),
)
naming = section(
    "Names from a language model",
    click.option("--llm", metavar="NAME", help="A model that names each class from a few of its rows."),
    endpoint,
    spending,
    client,
)


def fit_options(needs_out: bool) -> Decorator:
    return together(
        click.argument("data", required=False),
        section(
            "Common",
            click.option("--out", type=PATH, required=needs_out, metavar="DIR", help="The folder of results."),
            ids,
            columns("--label", "Exact labels on random rows; an empty cell says nothing."),
            files("--keywords", "Phrases to find in the text, under the header class,phrase."),
            votes,
            files("--answers", "A to_label.csv that has been filled in, in whole or in part."),
            click.option("--balance", multiple=True, metavar="a=0.3,b=0.7", help="The population's class shares."),
            embed,
            switch("--tune", "Fine-tune the text model too, and export it. It takes minutes."),
            verbose,
            click.option(
                "--job", type=PATH, metavar="FILE", help="A TOML job file, which reaches every kind and option."
            ),
        ),
        section(
            "Checks",
            click.option("--accuracy", metavar="P", help="What the accepted labels must reach; by default 0.95."),
            click.option("--focus", metavar="CLASS", help="Spend the checks on this class, such as a rare one."),
            click.option("--chance", metavar="COL", help="Each row's chance of having been checked, for --label."),
        ),
        section(
            "Voters and rules",
            voters,
            files("--describe", "A sentence for each class, under the header class,description. fit needs --embed."),
        ),
        section(
            "Other labels",
            columns("--picked-label", "Exact labels on rows that were picked, and so cannot measure accuracy."),
            columns("--noisy-label", "Labels with errors, whose rate is learnt."),
            columns("--candidates", "Sets such as cat|lynx: the class is one of these."),
            columns("--excluded", "Sets: the class is none of these."),
            columns("--positives", "Flags on a random sample of the positive rows."),
            number("--prior", "The share of rows that are positive, for --positives."),
            pairs,
        ),
        section(
            "Classes",
            click.option("--classes", metavar="a,b,c", help="Every class; any other label is then an error."),
            click.option("--order", metavar="a,b,c", help="The classes are ordered, from lowest to highest."),
            click.option(
                "--other", metavar="NAME", help="The class of rows that fit none of the others. It needs no example."
            ),
            switch("--multi-label", "A row has any number of labels, and a|b means both."),
            click.option("--empty", metavar="VALUE", help="With --multi-label, the answer for no label at all."),
            spelling,
        ),
        section(
            "Totals by group",
            files("--counts", "Class counts by group."),
            files("--proportions", "Class shares by group."),
            click.option("--margins", metavar="FILE", help="People by district and kind, in place of DATA."),
            number("--noise-sd", "The deviation of noise that was added to counts."),
            switch("--sample", "DATA's rows are only a sample of those counted."),
            click.option("--rest", metavar="CLASS", help="The class of those whom the counts leave out."),
        ),
        section(
            "Bags and pooled tests",
            columns("--presence", "Whether the row's bag or pool holds a positive."),
            columns("--group", "The bag or pool, for --presence."),
            click.option("--size", metavar="COL", help="People in each pool, where DATA has a row for each pool."),
            click.option("--positive", metavar="VALUE", help="The positive result, where it is not yes, true or 1."),
            number("--sensitivity", "The chance that a test finds a positive pool."),
            number("--specificity", "The chance that a test clears a negative pool."),
            click.option(
                "--dependence", metavar="X", help="0 for pooled tests, up to 1 for bags of near copies, or auto."
            ),
        ),
        section("Features", features, columns("--keep", "A feature to keep, though it gives the label away.")),
        section(
            "The fit",
            click.option(
                "--model", metavar="M", help="auto (the default), linear, kernel, graph, laplacian, mixture or trees."
            ),
            tuning,
            columns("--by", "Also give class shares for each value of this column."),
            click.option(
                "--diagnose/--no-diagnose", default=None, help="Whether to judge the result and write the report."
            ),
            scheduler,
            click.option("--checkpoint", type=PATH, metavar="FILE", help="Lets an interrupted fit on a folder go on."),
        ),
        section(
            "Reading files",
            reading,
            skip_unmatched,
            switch("--stable-ids", "Answers follow the ids, however much their rows have changed."),
        ),
    )
