"""Write `docs/reference` from the docstrings and the flags' help. Run it with `make reference`."""

import inspect
import re
from pathlib import Path

import click

import dimly
import dimly.distributed
import dimly.files
import dimly.losses
import dimly.torch
from dimly.cli.main import commands

# The names of `dimly` itself, by the package that they come from.
SECTIONS = {
    "Estimators": ("estimators",),
    "Sources": ("kinds",),
    "What sources are made of": ("supervision", "simplex"),
    "Asking a language model": ("labelling",),
    "Judging a result": ("diagnosis", "report"),
    "Errors": ("errors",),
}
MODULES = (dimly.losses, dimly.files, dimly.torch, dimly.distributed)
# Of these, not every method is for users.
METHODS = {"Table": ("text", "numbers", "to_frame"), "Groups": (), "Supervision": ()}
NOTE = "`make reference` writes this page from the {}."


def table(header, lines):
    cells = [[cell.replace("|", "\\|") for cell in line] for line in (header, ["---"] * len(header), *lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def call(name, function):
    """A signature without its annotations."""
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    plain = inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", str(plain))


def docstring(thing):
    text, *sections = re.split(r"\n\n(\w+)\n-+\n", inspect.getdoc(thing))
    yield text
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            yield f"```pycon\n{body}\n```"
        else:
            entries = [line.split(" : ", 1) for line in re.sub(r"\n +", " ", body).splitlines()]
            yield table([title[:-1], "Meaning"], [(re.sub(r"\w+", r"`\g<0>`", names), said) for names, said in entries])


def methods(cls):
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        is_ours = method.__module__.startswith("dimly") and not name.startswith("_")
        if is_ours and method.__doc__ and name in METHODS.get(cls.__name__, [name]):
            yield f"- `{call(name, method)}`: {' '.join(method.__doc__.split())}"


def entry(name, thing):
    yield f"### {name}"
    if "\nParameters\n" in inspect.getdoc(thing):
        yield f"`{call(name, thing)}`"
    yield from docstring(thing)
    if inspect.isclass(thing) and (lines := list(methods(thing))) and thing.__base__ is not dimly.losses.ProperLoss:
        yield "\n".join(lines)


def python_page():
    yield from ("# Python", NOTE.format("docstrings"))
    for title, packages in SECTIONS.items():
        yield f"## {title}"
        for name in sorted(dimly.__all__, key=lambda name: (not name.startswith("Weak"), name)):
            if getattr(dimly, name).__module__.split(".")[1] in packages:
                yield from entry(name, getattr(dimly, name))
    for module in MODULES:
        yield from (f"## {module.__name__}", module.__doc__)
        for name in module.__all__:
            yield from entry(name, getattr(module, name))


def flags_page():
    yield from ("# Flags", NOTE.format("commands' help"))
    for name in commands.commands:
        command, sections = commands.commands[name], {}
        context = click.Context(command)
        yield from (f"## dimly {name}", f"`dimly {name} {' '.join(command.collect_usage_pieces(context))}`")
        yield inspect.cleandoc(command.help).split("\b")[0].strip()
        # Those that it shares with fit stand there.
        shared = {one.name for one in commands.commands["fit"].params} if name in ("label", "inspect") else set()
        for option in (one for one in command.params if one.name not in shared):
            if isinstance(option, click.Option):
                # No escape of a bar in a table's code suits both GitHub and the site.
                flag = option.get_help_record(context)[0].replace("|", " or ")
                sections.setdefault(getattr(option, "section", "Flag"), []).append((f"`{flag}`", option.help))
        yield from (table([title, "Meaning"], lines) for title, lines in sections.items())


PAGES = {"python.md": python_page, "flags.md": flags_page}


def text_of(name):
    return "\n\n".join(PAGES[name]()) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        (Path(__file__).parent.parent / "docs" / "reference" / page).write_text(text_of(page), "utf-8")
