"""Refusals, warnings, and the phrases that they share."""

import difflib
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

# Unicode's noncharacters hold a phrase's two wordings apart. `shown` escapes them, so users' text is never rewritten.
_WORDINGS = re.compile("\ufdd0([^\ufdd1]*)\ufdd1([^\ufdd2]*)\ufdd2")
_COMMAND, _TYPED_COMMAND = "\ufdd3", "\ufdd4"


def worded(in_python: str, on_command_line: str) -> str:
    """A phrase for an error or a warning, of which Python shows one wording and the command line the other."""
    return f"\ufdd0{in_python}\ufdd1{on_command_line}\ufdd2"


def option(keyword: str, value: object = "", flag: str = "") -> str:
    return worded(f"{keyword}={value}", f"--{flag or keyword.replace('_', '-')} {value}".strip())


def classes_option() -> str:
    return worded("classes=[...]", "--classes a,b,c")


def column_of_x(name: object) -> str:
    return f"{worded('X, column', 'column')} {shown(name)}"


class _Worded(Exception):
    """`message` has both wordings, for building another message from this one."""

    def __init__(self, message: str) -> None:
        super().__init__(_WORDINGS.sub(r"\1", message))
        self.message = message


def for_shell(*words: object) -> str:
    """Join the words of a command, quoted so that they can be pasted into this system's shell."""
    if sys.platform != "win32":
        return shlex.join(map(str, words))
    return " ".join(map(_for_windows, map(str, words)))


def _for_windows(word: str) -> str:
    """Quote a word for cmd.exe and PowerShell, which share double quotes only."""
    if re.fullmatch(r"[\w.:=+/\\-]+", word):
        return word
    # Backslashes before a quotation mark would escape it.
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'


def command_with(*flags: str) -> str:
    """The user's own command with further flags, as a shell takes it."""
    return worded("dimly fit ...", _COMMAND) + f" {for_shell(*flags)}"


def again_with(keyword: str) -> str:
    """Name the very command that was typed, with one more switch."""
    return worded(f"call it again with {keyword}=True.", f"run:\n  {_TYPED_COMMAND} --{keyword}")


def on_command_line(problem: object, command: str = "dimly fit ...", typed: str = "dimly ...") -> str:
    """An error or a warning, with flags in place of Python's keywords."""
    if not isinstance(problem, _Worded):
        return str(problem)
    return _WORDINGS.sub(r"\2", problem.message).replace(_COMMAND, command).replace(_TYPED_COMMAND, typed)


class DimlyError(_Worded, ValueError):
    """A refusal of input. It is a `ValueError`, whose message names the place and the fix.

    Examples
    --------
    >>> import dimly
    >>> try:
    ...     dimly.labels(["Cat"], classes=["cat", "dog"])
    ... except dimly.DimlyError as error:
    ...     print(error)
    labels, row 0: 'Cat' is not one of the declared classes. Did you mean 'cat'?
    """


class RowError(DimlyError):
    """A refusal that concerns one row, so that a caller who read a file can name the line instead."""

    def __init__(self, template: str, row: int) -> None:
        super().__init__(template.replace("{row}", f"row {int(row)}", 1))
        self.template, self.row = template, int(row)

    def at(self, place: str) -> str:
        return self.template.replace("{row}", place, 1)

    def __reduce__(self) -> tuple[type["RowError"], tuple[str, int]]:
        return type(self), (self.template, self.row)


class DimlyWarning(_Worded, UserWarning):
    """Input was accepted, but read in a way that the user should know about.

    Examples
    --------
    >>> import dimly
    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=dimly.DimlyWarning):
    ...     y = dimly.labels([0, 1, -1])
    """


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside this package."""
    import inspect

    package, level, frame = str(Path(__file__).parent), 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(DimlyWarning(message), stacklevel=level)


@contextmanager
def recorded_warnings() -> Iterator[Callable[[], list[str]]]:
    """Hold back the warnings of a block, and raise each once at its end.

    It yields a function that returns dimly's own so far, as the command line words them.
    """
    caught: list[warnings.WarningMessage] = []

    def so_far() -> list[str]:
        return list(dict.fromkeys(on_command_line(w.message) for w in caught if isinstance(w.message, DimlyWarning)))

    try:
        with warnings.catch_warnings(record=True, action="always", category=DimlyWarning) as caught:
            yield so_far
    finally:
        for warning in {str(warning.message): warning for warning in caught}.values():
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def shown(value: object) -> str:
    """A value as a message quotes it: no NumPy wrapper, and never very long."""
    text = repr(value.item() if hasattr(value, "item") and getattr(value, "ndim", 1) == 0 else value)
    return text if len(text) <= 60 else text[:57] + "..."


def listed(values: Iterable[object], most: int = 6) -> str:
    values = list(values)
    text = ", ".join(shown(value) for value in values[:most])
    return text if len(values) <= most else f"{text} and {len(values) - most:,} more"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (round(count) != 1)}"


def money(value: float) -> str:
    return f"{value:,.2f}" if value >= 1 else f"{value:.4f}"


def nearest(wrong: object, known: Iterable[object]) -> list[object]:
    """The known name that is most like a wrong one, if any is."""
    by_text = {str(name).casefold(): name for name in known}
    return [by_text[text] for text in difflib.get_close_matches(str(wrong).casefold(), by_text, n=1, cutoff=0.6)]


def suggestion(wrong: object, known: Iterable[object]) -> str:
    """A sentence with the nearest known name, or else all of them."""
    near = nearest(wrong, known := list(known))
    return f"Did you mean {shown(near[0])}?" if near else f"Choose from {listed(known, 12)}."


def needs_extra(what: str, extra: str) -> str:
    return f"{what} needs the extra '{extra}'. Install dimly again with it, as in: pip install '.[{extra}]'"


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise DimlyError(f"{name}={shown(value)} is unknown. {suggestion(value, choices)}")
