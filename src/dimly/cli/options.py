"""Defines the flags that several commands share, grouped into the sections of their help."""

from collections.abc import Callable
from pathlib import Path

import click

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
PATH = click.Path(path_type=Path)


def combine_options(*options: Decorator) -> Decorator:
    """Combine option decorators into one decorator that keeps their order in the help."""

    def apply(command: Command) -> Command:
        """Add all the options to the command."""
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def section(title: str, *options: Decorator) -> Decorator:
    """Combine option decorators, and list their flags under the heading `title` in `--help-all`."""

    def apply(command: Command) -> Command:
        """Add the options to the command, and tag each with the section's title."""
        n_earlier = len(getattr(command, "__click_params__", ()))
        for parameter in combine_options(*options)(command).__click_params__[n_earlier:]:  # type: ignore[attr-defined]
            parameter.section = title
        return command

    return apply


def column_option(flag: str, help: str) -> Decorator:
    """Return an option that names a column and may be repeated."""
    return click.option(flag, multiple=True, metavar="COL", help=help)


def file_option(flag: str, help: str) -> Decorator:
    """Return an option that names a file and may be repeated."""
    return click.option(flag, multiple=True, metavar="FILE", help=help)


def flag_option(flag: str, help: str) -> Decorator:
    """Return a Boolean flag. It is None when absent, so that it does not override a job file."""
    return click.option(flag, is_flag=True, default=None, help=help)


def number_option(flag: str, help: str) -> Decorator:
    """Return an option that takes a float."""
    return click.option(flag, type=float, metavar="X", help=help)


ids = column_option("--id", "Column that identifies each row.")
verbose = click.option(
    "--verbose", is_flag=True, help="Also print how each file was read, the chosen model, and all findings."
)
embed = flag_option("--embed", "Add text embeddings from a pretrained model (a one-time 23 MB download).")
votes = file_option(
    "--votes", "File of votes from annotators or language models: a long or wide table, or a labelling tool's export."
)
skip_unmatched = flag_option("--skip-unmatched", "Skip votes or groups that match no row of DATA, instead of stopping.")
pairs = combine_options(
    file_option("--pairs", "File of must-link and cannot-link pairs of rows, with the header id_a,id_b,same."),
    number_option("--pair-error", "Share of the --pairs that are wrong. Default: 0."),
)
reading = combine_options(
    click.option(
        "--where",
        multiple=True,
        metavar="COL=VALUE",
        help="Keep only the rows where COL equals VALUE, in every file that has COL.",
    ),
    click.option("--encoding", help="Text encoding of the files, if it is not UTF-8 or cp1252."),
    click.option(
        "--separator", metavar="CHAR", help="Field separator of DATA, such as ';' or 'tab'. Default: detected."
    ),
    click.option("--decimal", metavar="[.|,]", help="Decimal mark, if numbers such as 1,234 are ambiguous."),
    click.option(
        "--dates", metavar="[dmy|mdy]", help="Order of day and month, if dates such as 01/02/2024 are ambiguous."
    ),
    click.option(
        "--header",
        type=int,
        metavar="LINE",
        help="Line number of DATA's header, or 0 if it has none. Default: detected.",
    ),
    click.option("--sheet", help="Worksheet to read, if DATA is an Excel workbook with several."),
    click.option(
        "--totals-row/--no-totals-row",
        default=None,
        help="Whether DATA's last row is a total, to be left out. Default: detected.",
    ),
)
features = combine_options(
    column_option("--ignore", "Column to leave out of the features."),
    column_option("--category", "Column to read as a categorical feature."),
    column_option("--text", "Column to read as free text. With --llm, exactly these columns are sent to the model."),
    column_option("--image", "Column of images or image paths. DATA may also be a folder of images."),
    click.option(
        "--embed-model",
        metavar="NAME",
        help="Like --embed, with another pretrained model: its Hugging Face name, or a folder.",
    ),
)
scheduler = click.option(
    "--scheduler",
    metavar="[ADDRESS]",
    is_flag=False,
    flag_value="",
    help="Address of the Dask scheduler, if DATA is a folder of Parquet files. Default: a local cluster.",
)
spelling = combine_options(
    click.option("--missing", metavar="VALUE", help="Value that marks a missing label or an abstention, such as -1."),
    click.option(
        "--rename",
        multiple=True,
        metavar="OLD=NEW",
        help="Read the class OLD as NEW, to rename a class or merge two spellings.",
    ),
)
voters = combine_options(
    column_option("--vote", "Column of DATA with one voter's votes, or a pattern such as 'llm_*'."),
    column_option(
        "--confidence",
        "Confidence scores of the votes: columns of DATA such as 'p_*', or one column of a long --votes file.",
    ),
    click.option(
        "--unknown",
        type=click.Choice(["error", "abstain"]),
        help="What to do with a vote that is not in --classes: stop with an error (the default), or treat it "
        "as an abstention.",
    ),
    click.option(
        "--answer", metavar="NAME", help="Which question of an export, or which field of a JSON reply, holds the vote."
    ),
    file_option(
        "--rules", "File of rule (labelling function) outputs: one column per rule, empty where it did not fire."
    ),
    column_option("--rule", "Column of DATA with one rule's outputs, or a pattern such as 'rule_*'."),
)
tuning = combine_options(
    click.option(
        "--effort",
        type=click.Choice(["quick", "normal", "thorough"]),
        help="How thoroughly to search for the best model. Default: normal.",
    ),
    click.option("--alpha", metavar="X", help="Regularisation strength. Default: chosen automatically."),
    click.option("--seed", type=click.IntRange(0), metavar="N", help="Random seed. Default: 0."),
)

# The flags for using a language model, in `dimly label` (`asking`) and `dimly cluster` (`naming`).
endpoint = click.option("--endpoint", metavar="URL", help="URL of an OpenAI-compatible API. There is no default.")
spending = combine_options(
    click.option(
        "--max-requests",
        type=click.IntRange(0),
        metavar="N",
        help="Maximum number of requests to send in this run. Default: 5,000 (no limit with --batch).",
    ),
    number_option("--max-cost", "Maximum amount to spend in this run. Requires --price."),
    click.option(
        "--price",
        metavar="IN,OUT",
        help="Price per million input tokens and per million output tokens, such as 0.15,0.6.",
    ),
    flag_option("--dry-run", "Show an example prompt and the maximum cost of the run, and send nothing."),
)
client = combine_options(
    click.option(
        "--key-variable", metavar="NAME", help="Environment variable that holds the API key. Default: DIMLY_API_KEY."
    ),
    click.option(
        "--max-tokens",
        type=click.IntRange(1),
        default=300,
        metavar="N",
        help="Maximum tokens in a reply, including any reasoning. Default: 300.",
    ),
    click.option(
        "--timeout",
        type=click.FloatRange(0, min_open=True),
        default=120,
        metavar="SECONDS",
        help="Time limit for each request. Default: 120.",
    ),
)
asking = section(
    "The language model",
    click.option("--llm", required=True, metavar="NAME", help="Name of the language model, as the endpoint knows it."),
    endpoint,
    click.option(
        "--agreement",
        default="0.95",
        metavar="P",
        help="Share of all rows whose label must match what the language model would answer. With 1, every row "
        "is sent. Default: 0.95.",
    ),
    click.option("--prompt", type=PATH, metavar="FILE", help="Text file with instructions to add to the prompt."),
    click.option(
        "--as",
        "voter",
        metavar="NAME",
        help="Voter name for this model and prompt in the results, as used by dimly compare.",
    ),
    click.option(
        "--pilot",
        type=click.IntRange(0),
        metavar="N",
        help="Try the model first: send only the rows already checked and N random rows.",
    ),
    flag_option("--regardless", "Continue even if the checked rows show that the language model is not useful."),
    spending,
    click.option(
        "--batch",
        type=click.Choice(["openai", "anthropic"]),
        help="Write a request for every row into files for this provider's batch API, and send nothing.",
    ),
    client,
    click.option(
        "--concurrency",
        type=click.IntRange(1, 256),
        default=8,
        metavar="N",
        help="Maximum number of simultaneous requests. Default: 8.",
    ),
)
naming = section(
    "Names from a language model",
    click.option("--llm", metavar="NAME", help="Language model that names each class, from a few of the class's rows."),
    endpoint,
    spending,
    client,
)


def fit_options(needs_out: bool) -> Decorator:
    """Return a decorator that adds DATA and all flags of `dimly fit`. `needs_out` makes `--out` required."""
    return combine_options(
        click.argument("data", required=False),
        section(
            "Common",
            click.option(
                "--out",
                type=PATH,
                required=needs_out,
                metavar="DIR",
                help="Project folder, where the results are written.",
            ),
            ids,
            column_option(
                "--label", "Column of true labels for a random sample of the rows. Empty cells are unlabelled."
            ),
            file_option("--keywords", "File of keyword rules to match in the text, with the header class,phrase."),
            votes,
            file_option("--answers", "A to_label.csv sheet that you have filled in, fully or partly."),
            click.option(
                "--balance",
                multiple=True,
                metavar="a=0.3,b=0.7",
                help="Known class shares in the population (the class prior).",
            ),
            embed,
            flag_option(
                "--tune",
                "Fine-tune the pretrained text model and export it for Hugging Face. Implies --embed, and takes "
                "minutes.",
            ),
            verbose,
            click.option(
                "--job",
                type=PATH,
                metavar="FILE",
                help="TOML job file. It can set every option, and kinds of source that have no flag.",
            ),
        ),
        section(
            "Checks (rows whose true class a person looked up)",
            click.option(
                "--accuracy",
                metavar="P",
                help="Target accuracy of the labels that are accepted without a check. Default: 0.95.",
            ),
            click.option(
                "--focus",
                metavar="CLASS",
                help="Concentrate the checks on this class, such as a rare one, to measure it more precisely.",
            ),
            click.option(
                "--chance",
                metavar="COL",
                help="Column with each row's probability of being sampled for --label, as in a stratified sample.",
            ),
        ),
        section(
            "Voters (annotators or language models) and rules",
            voters,
            file_option(
                "--describe",
                "File that describes each class in a sentence, with the header class,description. In dimly fit, "
                "it requires --embed.",
            ),
        ),
        section(
            "Other labels",
            column_option(
                "--picked-label",
                "Column of true labels for rows that were not sampled at random. They train the model, but cannot "
                "measure its accuracy.",
            ),
            column_option("--noisy-label", "Column of labels that contain errors. The noise rate is estimated."),
            column_option("--candidates", "Column of partial labels such as cat|lynx: the true class is one of these."),
            column_option(
                "--excluded", "Column of complementary labels such as cat|lynx: the true class is none of these."
            ),
            column_option(
                "--positives", "Column that flags a random sample of the positive rows (positive-unlabelled learning)."
            ),
            number_option("--prior", "Share of all rows that are positive, for --positives."),
            pairs,
        ),
        section(
            "Classes",
            click.option(
                "--classes", metavar="a,b,c", help="The full list of classes. Any other label is then an error."
            ),
            click.option(
                "--order", metavar="a,b,c", help="Treat the classes as ordinal, in this order from lowest to highest."
            ),
            click.option(
                "--other",
                metavar="NAME",
                help='Name of a "none of these" class, for rows that fit no other class. It needs no labelled example.',
            ),
            flag_option("--multi-label", "Allow any number of labels per row. The value a|b then means both labels."),
            click.option(
                "--empty", metavar="VALUE", help="With --multi-label, the value that means that no label applies."
            ),
            spelling,
        ),
        section(
            "Totals by group",
            file_option("--counts", "File with the count of each class in each group."),
            file_option(
                "--proportions", "File with the share of each class in each group (learning from label proportions)."
            ),
            click.option(
                "--margins",
                metavar="FILE",
                help="File with the number of people of each kind in each district, in place of DATA (ecological "
                "inference).",
            ),
            number_option("--noise-sd", "Standard deviation of any Gaussian noise that was added to the counts."),
            flag_option("--sample", "Treat DATA's rows as only a sample of the rows that were counted."),
            click.option("--rest", metavar="CLASS", help="Class of the rows that the counts leave out."),
        ),
        section(
            "Bags and pooled tests",
            column_option(
                "--presence",
                "Column that says whether the row's bag or pool contains a positive (multiple-instance learning, "
                "pooled tests).",
            ),
            column_option(
                "--group",
                "Column with each row's bag or pool for --presence, or its group for --counts and --proportions.",
            ),
            click.option(
                "--size",
                metavar="COL",
                help="Column with the number of people in each pool, if DATA has one row per pool.",
            ),
            click.option(
                "--positive", metavar="VALUE", help="Value that marks a positive, if it is not yes, true or 1."
            ),
            number_option("--sensitivity", "Probability that a positive pool tests positive. Default: 1."),
            number_option("--specificity", "Probability that a negative pool tests negative. Default: 1."),
            click.option(
                "--dependence",
                metavar="X",
                help="How alike the rows of a bag are: from 0 (independent, as in pooled tests; the default) to 1 "
                "(near duplicates), or auto.",
            ),
        ),
        section(
            "Features",
            features,
            column_option("--keep", "Column to keep as a feature even though it seems to leak the label."),
        ),
        section(
            "Model and fitting",
            click.option(
                "--model",
                metavar="M",
                help="Type of model: auto (the default), linear, kernel, graph, laplacian, mixture or trees.",
            ),
            tuning,
            column_option("--by", "Also estimate the class shares for each value of this column."),
            click.option(
                "--diagnose/--no-diagnose",
                default=None,
                help="Whether to assess the result and write report.html. Default: yes.",
            ),
            scheduler,
            click.option(
                "--checkpoint",
                type=PATH,
                metavar="FILE",
                help="File that saves the progress of a fit on Parquet files, so that it can resume if interrupted.",
            ),
        ),
        section(
            "Reading files",
            reading,
            skip_unmatched,
            flag_option(
                "--stable-ids", "Match earlier answers to rows by id, however much the rows' content has changed."
            ),
        ),
    )
