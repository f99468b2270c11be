"""What the commands print: lines, tables, progress and warnings."""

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
from dimly.errors import DimlyWarning, on_command_line

_PIPE_WIDTH = 200
# The progress bars that are showing. Lines must go through a bar's own console to appear above it.
_bars: list[Progress] = []


def _console() -> Console:
    return _bars[-1].console if _bars else Console(highlight=False)


def for_terminal(message: object) -> str:
    """Return a message without control characters, which users' text could carry."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", str(message))


def say(message: str = "", style: str | None = None) -> None:
    _console().print(Text(for_terminal(message), style or ""), soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, padding=(0, 0, 0, 2), header_style="bold")
    for name in header:
        table.add_column(Text(for_terminal(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(for_terminal(cell)) for cell in row))
    console = _console()
    # A file or a pipe has no width, and a figure must not be folded there.
    (console if console.is_terminal else Console(highlight=False, width=_PIPE_WIDTH)).print(table)


class _Steps(logging.Handler):
    """A bar on a terminal, filled by records with `done` and `total`. Elsewhere plain lines, once the work is long."""

    def __init__(self, bar: Progress, title: str) -> None:
        super().__init__()
        self.bar, self.task, self.quiet_until = bar, bar.add_task(title, total=None), 3.0

    def emit(self, record: logging.LogRecord) -> None:
        task, done = self.bar.tasks[0], getattr(record, "done", 0)
        task.total = getattr(record, "total", None)
        self.bar.update(self.task, description=for_terminal(record.getMessage()), completed=done)
        if self.bar.disable and (elapsed := task.elapsed or 0) > self.quiet_until:
            self.quiet_until = 2 * elapsed
            say(f"  [{elapsed:.0f} s] {record.getMessage()}")


@contextmanager
def working(title: str) -> Iterator[Callable[[], None]]:
    """Show the progress of a block. It yields a function that takes the bar away early."""
    columns = (BarColumn(20), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
    console = Console(highlight=False)
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with ExitStack() as showing:
        if not bar.disable:
            _bars.append(showing.enter_context(bar))
            showing.callback(_bars.remove, bar)
        showing.enter_context(progress.sent_to(_Steps(bar, title)))
        yield showing.close


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the library's warnings, each once, as they are raised."""
    found: list[str] = []

    def keep(message: Any, category: type, *details: Any) -> None:
        if issubclass(category, DimlyWarning) and (text := for_terminal(on_command_line(message))) not in found:
            found.append(text)

    with warnings.catch_warnings():
        warnings.simplefilter("always", DimlyWarning)
        warnings.showwarning = keep  # type: ignore[assignment]
        yield found


def say_warnings(found: Iterable[str]) -> None:
    for warning in found:
        say(f"Warning: {warning}", "yellow")
