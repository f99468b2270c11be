"""How the help is laid out: commands by stage, and the usual flags before the rest."""

from collections import defaultdict
from typing import Any

import click

_STAGES = {
    "Start": ("demo", "inspect", "status"),
    "Find the classes": ("cluster",),
    "Label": ("label", "fit"),
    "Check": ("review", "update"),
    "Improve": ("compare", "plan"),
    "Ship": ("predict", "serve", "evaluate", "estimate"),
}
_SHOWS_ALL = "dimly.shows_all_flags"


class Staged(click.Group):
    """A group whose help lists the commands in the order of a project."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for stage, names in _STAGES.items():
            with formatter.section(stage):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names])


class Sectioned(click.Command):
    """A command with many flags. `--help` shows the `usual` ones, and `--help-all` all of them under headings."""

    def __init__(self, *arguments: Any, usual: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._usual = [*usual.split(), "--help-all"]
        about = "Show every flag, and exit."
        eagerly: dict[str, Any] = {"is_flag": True, "is_eager": True, "expose_value": False}
        self.params.append(click.Option(["--help-all"], callback=_show_all, help=about, **eagerly))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = {option.opts[0]: option for option in self.get_params(ctx) if isinstance(option, click.Option)}
        shows_all, sections = ctx.meta.get(_SHOWS_ALL), defaultdict(list)
        for flag in options if shows_all else self._usual:
            if record := options[flag].get_help_record(ctx):
                sections[getattr(options[flag], "section", "Help") if shows_all else "The usual flags"].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=26)


def _show_all(ctx: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked:
        ctx.meta[_SHOWS_ALL] = True
        click.echo(ctx.get_help())
        ctx.exit()
