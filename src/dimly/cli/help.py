"""Lays out the help: commands by stage of a project, and a command's common flags apart from the rest."""

from collections import defaultdict
from typing import Any

import click

# The headings of `dimly --help`, each with its commands.
_STAGES = {
    "Start": ("demo", "inspect", "status"),
    "Find the classes": ("cluster",),
    "Label": ("label", "fit"),
    "Check": ("review", "update"),
    "Improve": ("compare", "plan"),
    "Ship": ("predict", "serve", "evaluate", "estimate"),
}
# The key in click's `ctx.meta` that `--help-all` sets.
_SHOWS_ALL = "dimly.shows_all_flags"


class StagedGroup(click.Group):
    """A click group whose help lists the commands under the stages of a project."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write one help section per stage, with a line for each of its commands."""
        width = max(map(len, self.commands))
        for stage, names in _STAGES.items():
            with formatter.section(stage):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names])


class SectionedCommand(click.Command):
    """A click command whose `--help` shows only the `usual` flags, and whose `--help-all` shows all by section."""

    def __init__(self, *arguments: Any, usual: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._usual = [*usual.split(), "--help-all"]
        help_text = "Show all flags and exit."
        eager_flag: dict[str, Any] = {"is_flag": True, "is_eager": True, "expose_value": False}
        self.params.append(click.Option(["--help-all"], callback=_show_all, help=help_text, **eager_flag))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the common flags, or under `--help-all` every flag under its section's heading."""
        options = {option.opts[0]: option for option in self.get_params(ctx) if isinstance(option, click.Option)}
        shows_all, sections = ctx.meta.get(_SHOWS_ALL), defaultdict(list)
        for flag in options if shows_all else self._usual:
            if record := options[flag].get_help_record(ctx):
                sections[getattr(options[flag], "section", "Help") if shows_all else "Common flags"].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=26)


def _show_all(ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
    """Print the help with every flag and exit, if `--help-all` was given."""
    if is_given:
        ctx.meta[_SHOWS_ALL] = True
        click.echo(ctx.get_help())
        ctx.exit()
