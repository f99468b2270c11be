"""Prints lines, tables, progress bars and warnings to the terminal."""

import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from dimly import progress
from dimly.errors import DimlyWarning, cli_message

# The width in characters of a table that is printed to a file or a pipe.
_PIPE_WIDTH = 200
# The active progress bars. A line must be printed through the bar's console to appear above the bar.
_bars: list[Progress] = []


def _console() -> Console:
    """Return the console of the active progress bar, or a new console if there is no bar."""
    return _bars[-1].console if _bars else Console(highlight=False)


def replace_control_characters(message: object) -> str:
    """Return a message with "?" in place of each control character, which text from the user's data may contain."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", str(message))


def print_line(message: str = "", style: str | None = None) -> None:
    """Print a message in an optional Rich style, without interpreting markup or control characters."""
    _console().print(Text(replace_control_characters(message), style or ""), soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows as an aligned table under a bold header."""
    table = Table(box=None, padding=(0, 0, 0, 2), header_style="bold")
    for name in header:
        table.add_column(Text(replace_control_characters(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(replace_control_characters(cell)) for cell in row))
    console = _console()
    # A file or a pipe has no width of its own, so use a wide one that does not wrap the numbers.
    (console if console.is_terminal else Console(highlight=False, width=_PIPE_WIDTH)).print(table)


class _ProgressHandler(logging.Handler):
    """A logging handler that shows progress messages.

    On a terminal, it updates a progress bar from each record's `done` and `total`. Elsewhere it prints plain lines: the
    first after three seconds, and another each time the elapsed time has doubled.
    """

    def __init__(self, bar: Progress, title: str) -> None:
        super().__init__()
        self.bar, self.task, self.quiet_until = bar, bar.add_task(title, total=None), 3.0

    def emit(self, record: logging.LogRecord) -> None:
        """Update the progress bar, or print the message if there is no terminal and enough time has passed."""
        task, done = self.bar.tasks[0], getattr(record, "done", 0)
        task.total = getattr(record, "total", None)
        self.bar.update(self.task, description=replace_control_characters(record.getMessage()), completed=done)
        if self.bar.disable and (elapsed := task.elapsed or 0) > self.quiet_until:
            self.quiet_until = 2 * elapsed
            print_line(f"  [{elapsed:.0f} s] {record.getMessage()}")


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[], None]]:
    """Show a progress bar during the block, and yield a function that removes the bar early."""
    columns = (BarColumn(20), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
    console = Console(highlight=False)
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with ExitStack() as stack:
        if not bar.disable:
            _bars.append(stack.enter_context(bar))
            stack.callback(_bars.remove, bar)
        stack.enter_context(progress.log_to(_ProgressHandler(bar, title)))
        yield stack.close


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the text of each distinct `DimlyWarning` raised in the block.

    No warning of any kind is displayed meanwhile.
    """
    messages: list[str] = []

    def keep(message: Any, category: type, *details: Any) -> None:
        """Collect a warning's text, if it is dimly's and new."""
        if (
            issubclass(category, DimlyWarning)
            and (text := replace_control_characters(cli_message(message))) not in messages
        ):
            messages.append(text)

    with warnings.catch_warnings():
        warnings.simplefilter("always", DimlyWarning)
        warnings.showwarning = keep  # type: ignore[assignment]
        yield messages


def print_warnings(messages: Iterable[str]) -> None:
    """Print each message as a warning."""
    for warning in messages:
        print_line(f"Warning: {warning}", "yellow")
