"""Define dimly's exceptions and warnings, and the helpers that format their messages."""

import difflib
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

# Unicode noncharacters delimit a fragment's two wordings. `short_repr` escapes them, so users' text is never rewritten.
_WORDINGS = re.compile("\ufdd0([^\ufdd1]*)\ufdd1([^\ufdd2]*)\ufdd2")
# Placeholders that `on_command_line` replaces with the user's command.
_COMMAND, _TYPED_COMMAND = "\ufdd3", "\ufdd4"


def python_or_cli(in_python: str, on_command_line: str) -> str:
    """Return a message fragment with one wording for Python and another for the command line.

    The fragment contains markers, so use it only in the message of a `DimlyError` or a `DimlyWarning`.
    """
    return f"\ufdd0{in_python}\ufdd1{on_command_line}\ufdd2"


def option(keyword: str, value: object = "", flag: str = "") -> str:
    """Return a message fragment that reads `keyword=value` in Python and `--flag value` on the command line."""
    return python_or_cli(f"{keyword}={value}", f"--{flag or keyword.replace('_', '-')} {value}".strip())


def classes_option() -> str:
    """Return a message fragment that names the option for declaring the classes."""
    return python_or_cli("classes=[...]", "--classes a,b,c")


def column_of_x(name: object) -> str:
    """Return a message fragment that names a feature column."""
    return f"{python_or_cli('X, column', 'column')} {short_repr(name)}"


class _TwoWordings(Exception):
    """An exception whose message has a Python wording and a command-line wording.

    `str()` gives the Python wording. `message` keeps both, for building another message from this one.
    """

    def __init__(self, message: str) -> None:
        super().__init__(_WORDINGS.sub(r"\1", message))
        self.message = message


def shell_join(*words: object) -> str:
    """Join the words of a command, quoted so that they can be pasted into this system's shell."""
    if sys.platform != "win32":
        return shlex.join(map(str, words))
    return " ".join(map(_quote_for_windows, map(str, words)))


def _quote_for_windows(word: str) -> str:
    """Quote a word for cmd.exe and PowerShell, which share double quotes only."""
    if re.fullmatch(r"[\w.:=+/\\-]+", word):
        return word
    # Backslashes before a quotation mark would escape it.
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'


def command_with(*flags: str) -> str:
    """Return a message fragment with the user's command plus further flags, quoted for the shell."""
    return python_or_cli("dimly fit ...", _COMMAND) + f" {shell_join(*flags)}"


def rerun_hint(keyword: str) -> str:
    """Return a message fragment that asks the user to repeat the same call or command with one more switch."""
    return python_or_cli(f"call it again with {keyword}=True.", f"run:\n  {_TYPED_COMMAND} --{keyword}")


def cli_message(problem: object, command: str = "dimly fit ...", typed: str = "dimly ...") -> str:
    """Return the text of an error or a warning in its command-line wording.

    `command` fills the placeholder from `command_with`, and `typed` fills the placeholder from `rerun_hint`.
    """
    if not isinstance(problem, _TwoWordings):
        return str(problem)
    return _WORDINGS.sub(r"\2", problem.message).replace(_COMMAND, command).replace(_TYPED_COMMAND, typed)


class DimlyError(_TwoWordings, ValueError):
    """The `ValueError` that dimly raises for invalid input. Its message names the place and the fix.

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
    """An error about one row, so that a caller who read a file can name the line instead.

    `template` is the message, with `{row}` where the row is named.
    """

    def __init__(self, template: str, row: int) -> None:
        super().__init__(template.replace("{row}", f"row {int(row)}", 1))
        self.template, self.row = template, int(row)

    def message_at(self, place: str) -> str:
        """Return the message with `place`, such as a line of a file, instead of the row number."""
        return self.template.replace("{row}", place, 1)

    def __reduce__(self) -> tuple[type["RowError"], tuple[str, int]]:
        return type(self), (self.template, self.row)


class DimlyWarning(_TwoWordings, UserWarning):
    """A warning that input was accepted, but interpreted in a way that the user should know about.

    Examples
    --------
    >>> import dimly
    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=dimly.DimlyWarning):
    ...     y = dimly.labels([0, 1, -1])
    """


def warn(message: str) -> None:
    """Issue a DimlyWarning, attributed to the first caller outside this package."""
    import inspect

    package, level, frame = str(Path(__file__).parent), 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(DimlyWarning(message), stacklevel=level)


@contextmanager
def recorded_warnings() -> Iterator[Callable[[], list[str]]]:
    """Collect the warnings of a `with` block, and issue each distinct warning once when the block ends.

    Yields a function that returns the DimlyWarnings so far, in their command-line wording.
    """
    caught: list[warnings.WarningMessage] = []

    def so_far() -> list[str]:
        """Return the distinct texts of dimly's warnings up to now."""
        return list(dict.fromkeys(cli_message(w.message) for w in caught if isinstance(w.message, DimlyWarning)))

    try:
        with warnings.catch_warnings(record=True, action="always", category=DimlyWarning) as caught:
            yield so_far
    finally:
        for warning in {str(warning.message): warning for warning in caught}.values():
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def short_repr(value: object) -> str:
    """Return a value's `repr` for a message, without a NumPy wrapper and cut to 60 characters."""
    text = repr(value.item() if hasattr(value, "item") and getattr(value, "ndim", 1) == 0 else value)
    return text if len(text) <= 60 else text[:57] + "..."


def format_list(values: Iterable[object], max_shown: int = 6) -> str:
    """Format values as a comma-separated list, ending in "and N more" if there are over `max_shown`."""
    values = list(values)
    text = ", ".join(short_repr(value) for value in values[:max_shown])
    return text if len(values) <= max_shown else f"{text} and {len(values) - max_shown:,} more"


def format_count(count: float, noun: str) -> str:
    """Format a count with its noun in the singular or plural, such as "1 row" or "2,000 rows"."""
    return f"{count:,.0f} {noun}{'s' * (round(count) != 1)}"


def format_money(value: float) -> str:
    """Format an amount of money with two decimals, or with four if it is below 1."""
    return f"{value:,.2f}" if value >= 1 else f"{value:.4f}"


def closest_name(wrong: object, known: Iterable[object]) -> list[object]:
    """Return a list with the known name that is closest to a misspelt name, or an empty list if none is close."""
    by_text = {str(name).casefold(): name for name in known}
    return [by_text[text] for text in difflib.get_close_matches(str(wrong).casefold(), by_text, n=1, cutoff=0.6)]


def did_you_mean(wrong: object, known: Iterable[object]) -> str:
    """Return a sentence that suggests the closest known name, or lists the known names if none is close."""
    matches = closest_name(wrong, known := list(known))
    return f"Did you mean {short_repr(matches[0])}?" if matches else f"Choose from {format_list(known, 12)}."


def needs_extra(what: str, extra: str) -> str:
    """Return the message that tells the user to install the optional dependencies `extra`."""
    return f"{what} needs the extra '{extra}'. Install dimly again with it, as in: pip install '.[{extra}]'"


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Raise DimlyError if the parameter `name` has a value that is not among `choices`."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise DimlyError(f"{name}={short_repr(value)} is unknown. {did_you_mean(value, choices)}")
