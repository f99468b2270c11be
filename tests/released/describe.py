"""What the user docs show, as data. Run this file at a release, to keep that release's interface beside it."""

import dataclasses
import inspect
import json
import re
import sys
from pathlib import Path

import dimly
from dimly.cli.commands import commands

MODULES = ("dimly", "dimly.losses", "dimly.files", "dimly.torch", "dimly.distributed")
REFERENCE = (Path(__file__).parents[2] / "docs" / "reference" / "python.md").read_text("utf-8")


def parameters(function):
    """Each parameter's name, whether it may be given by position, and its default."""
    return [
        [
            name,
            parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD),
            None if parameter.default is parameter.empty else repr(parameter.default).split(" at 0x")[0],
        ]
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]


def members(cls):
    """The public members that dimly's own classes define."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("dimly")]
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return sorted({name for base in own for name in vars(base) if not name.startswith(("_", "set_"))} - set(fields))


def names():
    found = {}
    for path in MODULES:
        module = dimly if path == "dimly" else getattr(dimly, path.removeprefix("dimly."))
        for name in module.__all__:
            value = getattr(module, name)
            is_error = inspect.isclass(value) and issubclass(value, BaseException)
            found[f"{path}.{name}"] = parameters(value) if f"{name}(" in REFERENCE and not is_error else []
            for member in members(value) if inspect.isclass(value) else ():
                method = getattr(value, member)
                found[f"{path}.{name}.{member}"] = parameters(method) if inspect.isfunction(method) else []
    return found


def documented(found):
    """The names that the reference shows as code or as a heading, and not merely as a word."""
    shown = set(re.findall(r"(?:[`.]|### )(\w+)", REFERENCE))
    return {name: signature for name, signature in found.items() if name.rpartition(".")[2] in shown}


def flags():
    return {
        name: sorted(flag for one in command.params for flag in (*one.opts, *one.secondary_opts))
        for name, command in commands.commands.items()
    }


def lines(content):
    return "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()) + "\n}\n"


if __name__ == "__main__":
    folder = Path(__file__).parent / sys.argv[1]
    (folder / "names.json").write_text(lines(documented(names())))
    (folder / "flags.json").write_text(lines(flags()))
