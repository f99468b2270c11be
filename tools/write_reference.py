"""Write `docs/reference` from the docstrings, the flags' help and the job's keys. Run it with `make reference`."""

import inspect
import json
import re
from pathlib import Path
from typing import Annotated, get_args, get_origin

import click

import dimly
import dimly.distributed
import dimly.files
import dimly.losses
import dimly.torch
from dimly.cli.commands import commands
from dimly.estimators.base import CHOICES
from dimly.files.exports.tools import FORMATS
from dimly.jobs.job import Job
from dimly.jobs.keys import Keys
from dimly.jobs.sources import SOURCES
from dimly.jobs.spec import SourceSpec

# The names of `dimly` itself, by the package that they come from.
SECTIONS = {
    "Projects": ("project", "jobs"),
    "Estimators": ("estimators",),
    "Sources": ("kinds",),
    "What sources are made of": ("supervision", "simplex"),
    "Asking a language model": ("labelling",),
    "Judging a result": ("diagnosis", "monitoring", "report"),
    "Errors": ("errors",),
}
MODULES = (dimly.losses, dimly.files, dimly.torch, dimly.distributed)
# Of these, not every method is for users.
METHODS = dict.fromkeys(("ChatModel", "Drift", "Groups", "Labelling", "Supervision"), ()) | {
    "Diagnosis": (
        "confusion",
        "compare",
        "difference",
        "districts",
        "next_votes",
        "plan",
        "regression",
        "scores",
        "shares",
        "summary",
        "win_rates",
        "with_text",
    ),
    "Project": (
        "cluster",
        "compare",
        "estimate",
        "fit",
        "inspect",
        "label",
        "plan",
        "review",
        "run",
        "status",
        "update",
    ),
    "WeakLoss": ("anneal", "end_epoch", "forward"),
    "Table": ("text", "numbers", "to_frame"),
}
TOML_TYPES = {str: "text", int: "whole number", float: "number", bool: "true or false", list: "list", dict: "table"}
# Job keys whose meaning is not that of the flag or parameter of the same name.
SPECIAL_KEYS = [
    ("`record`", "A folder's `record.sqlite`, whose answers are taken in"),
    ("`[columns]`", "A feature's kind: `number`, `category`, `date`, `text`, `vector` or `image`"),
    ("`[rename]`, `[where]`", 'As in `Cat = "cat"` and `office = "Mayor"`'),
    ("`weight`, `sample_size`, `noise_sd`, `totals`", "A number or a column. `totals = true` takes the file's total"),
    ("`loss`", 'A name, `{tsallis = 1.5}`, `{costs = {a = 1, b = 5}}` or `{column = "rule"}`'),
    (
        "`columns`",
        "A list of columns named after classes, or a table from class to column, as `lower` and `upper` are. "
        "Of votes and rules, names or patterns",
    ),
    (
        "`phrases`, `sentences`",
        'In place of a `file`, as in `{spam = ["free", "win"]}`. Keywords read every column of free text, or '
        "else `column`",
    ),
    (
        "`item`, `annotator`, `label`",
        "The columns of a file of votes, where they are not found by themselves. For an export, `label` is `--answer`",
    ),
    ("`sets`", "For each group, `{lower, upper}` or `{points, hull}`"),
]
NOTE = "`make reference` writes this page from the {}."


def table(header, lines):
    cells = [[cell.replace("|", "\\|") for cell in line] for line in (header, ["---"] * len(header), *lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def call(name, function):
    """A signature without its annotations."""
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    plain = inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", str(plain)).replace("<factory>", "...")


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
    of_fit = [(one.opts, one.help) for one in commands.commands["fit"].params if isinstance(one, click.Option)]
    for name in commands.commands:
        command, sections = commands.commands[name], {}
        context = click.Context(command)
        yield from (f"## dimly {name}", f"`dimly {name} {' '.join(command.collect_usage_pieces(context))}`")
        yield inspect.cleandoc(command.help).split("\b")[0].strip()
        options = [one for one in command.params if isinstance(one, click.Option)]
        shared = [one for one in options if name != "fit" and (one.opts, one.help) in of_fit]
        for option in (one for one in options if one not in shared):
            # No escape of a bar in a table's code suits both GitHub and the site.
            flag = option.get_help_record(context)[0].replace("|", " or ")
            sections.setdefault(getattr(option, "section", "Flag"), []).append((f"`{flag}`", option.help))
        yield from (table([title, "Meaning"], lines) for title, lines in sections.items())
        if 0 < len(shared) < len(of_fit):
            yield f"As for `dimly fit`: {', '.join(f'`{one.opts[0]}`' for one in shared)}."


def toml_types(annotation):
    origin, members = get_origin(annotation) or annotation, get_args(annotation)
    if origin in TOML_TYPES or (inspect.isclass(origin) and issubclass(origin, Keys)):
        return [TOML_TYPES.get(origin, "table")]
    return [name for one in (members[:1] if origin is Annotated else members) for name in toml_types(one)]


def keys_table(keys, without=()):
    lines = [
        (f"`{name}`", values_of(name, field), as_default(field.default))
        for name, field in keys.model_fields.items()
        if name not in without
    ]
    return table(["Key", "Value", "Default"], lines)


def values_of(name, field):
    if words := (CHOICES | {"format": FORMATS}).get(name):
        return ", ".join(f"`{word}`" for word in words)
    return " or ".join(dict.fromkeys(toml_types(field.annotation)))


def as_default(value):
    return f"`{json.dumps(value)}`" if isinstance(value, str | int | float) and value != "" else ""


def job_page():
    yield from ("# Job keys", NOTE.format("job's own definitions"))
    yield (
        "[The command line](../command-line.md#the-job-file) has an example. Most keys mean what the flag, or the "
        "[source's](../supervision.md) parameter, of that name does. These differ:"
    )
    yield table(["Key", "Value"], SPECIAL_KEYS)
    tables = {name: field.default for name, field in Job.model_fields.items() if isinstance(field.default, Keys)}
    yield from ("## At the top", keys_table(Job, tables))
    for name, keys in tables.items():
        yield from (f"## `[{name}]`", keys_table(type(keys)))
    yield from ("## Every `[[source]]`", keys_table(SourceSpec))
    for kind, spec in SOURCES.items():
        needs = ", and ".join(" or ".join(f"`{key}`" for key in keys.split()) for keys in spec.required_keys)
        yield from filter(None, (f"### {kind}", needs and f"It needs {needs}."))
        yield keys_table(spec, SourceSpec.model_fields)


PAGES = {"python.md": python_page, "flags.md": flags_page, "job.md": job_page}


def text_of(name):
    return "\n\n".join(PAGES[name]()) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        (Path(__file__).parent.parent / "docs" / "reference" / page).write_text(text_of(page), "utf-8")
