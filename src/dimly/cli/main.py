"""The program's entry point, which runs a command and turns its errors into messages and exit statuses."""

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

import click

from dimly.cli.commands import commands
from dimly.errors import DimlyError, cli_message, shell_join


@contextmanager
def _exit_cleanly_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit` during the block, so that unfinished files are cleaned up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _equivalent_fit_command(arguments: list[str] | None) -> str:
    """Return the command line to which an error message can append flags of `dimly fit`.

    This is usually the command as typed. The commands that take a folder have no such flags, and `label` would send
    requests again, so for these it is a `dimly fit` of the folder's job file.
    """
    name, *rest = sys.argv[1:] if arguments is None else arguments
    words = [
        part for argument in rest for part in (argument.split("=", 1) if argument.startswith("--") else [argument])
    ]
    folder = next((word for word in words if os.path.isfile(Path(word, "job.toml"))), None)
    if name in ("review", "label", "estimate", "update", "compare", "plan") and folder:
        answer_flags = [word for pair in pairwise(words) if pair[0] == "--answers" for word in pair]
        name, rest = "fit", ["--job", str(Path(folder, "job.toml")), *answer_flags, "--out", folder]
    return shell_join("dimly", name, *rest)


def main(arguments: list[str] | None = None) -> None:
    """Run the command line with `arguments`, or with `sys.argv` if they are None.

    Bad input prints one message on standard error and exits with status 2. An interrupt exits with status 130.
    """
    if arguments is None:
        # Imports and tokenising create millions of long-lived objects, which the garbage collector would keep scanning.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A character that the terminal cannot encode must not crash the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _exit_cleanly_on_sigterm():
            commands.main(arguments, "dimly", standalone_mode=False)
    except DimlyError as error:
        from dimly.cli.printing import replace_control_characters

        typed = shell_join("dimly", *(sys.argv[1:] if arguments is None else arguments))
        click.echo(
            f"dimly: {replace_control_characters(cli_message(error, _equivalent_fit_command(arguments), typed))}",
            err=True,
        )
        sys.exit(2)
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except click.Abort:
        click.echo("dimly: interrupted; no result was written.", err=True)
        sys.exit(130)
