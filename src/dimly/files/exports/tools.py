"""The tools whose exports are read, and `read_votes`."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from dimly.errors import check_choice
from dimly.files.exports import (
    anthropic,
    argilla,
    doccano,
    label_studio,
    long,
    mturk,
    openai,
    prodigy,
    sagemaker,
    toloka,
    wide,
    wrench,
)
from dimly.files.exports.export import Export
from dimly.files.exports.opened import Opened, named, respelt
from dimly.files.options import ReadOptions
from dimly.files.readers import first_bytes
from dimly.files.table import Table


class Tool(Protocol):
    """A module of this package."""

    FORMAT: str

    def bookkeeping(self, names: Sequence[str]) -> list[str]:
        """The tool's own columns among these. There are none unless the file is this tool's."""

    def read(self, file: Opened) -> Export: ...


_TOOLS: tuple[Tool, ...] = (toloka, mturk, label_studio, openai, anthropic, argilla, prodigy, sagemaker, wrench)
# These layouts have no mark of their own, so they are tried last.
_PLAIN = {"long": long.read, "doccano": doccano.read, "wide": wide.read}
_READERS = {tool.FORMAT: tool.read for tool in _TOOLS} | _PLAIN
FORMATS = tuple(_READERS)


def recognised(names: Sequence[str]) -> Tool | None:
    return next((tool for tool in _TOOLS if tool.bookkeeping(names)), None)


def read_votes(
    path: str | os.PathLike[str],
    options: ReadOptions | None = None,
    *,
    format: str | None = None,
    item: Sequence[str] | str | None = None,
    annotator: str | None = None,
    label: str | None = None,
    missing: Any = None,
    known_columns: Sequence[str] = (),
    confidence: str | None = None,
) -> Export:
    """An `Export` with a file's votes. Its layout is told by its columns.

    Parameters
    ----------
    path : The file.
    options : `ReadOptions`, where the file is ambiguous.
    format : The layout's name, to skip the guess.
    item, annotator : The columns that name each vote's item and voter.
    label : The question, or the field of a language model's JSON reply.
    missing : The mark of an abstention. A matrix of whole numbers must be given one, or "" for none.
    known_columns : The id columns of the table that the votes will be joined to.
    confidence : The column with each vote's score, in a file with a line for each vote.

    Examples
    --------
    >>> import dimly.files, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := pathlib.Path(folder, "rows.csv")).write_text("task,worker,label\\n1,w1,cat\\n2,w1,dog\\n")
    ...     print(dimly.files.read_votes(path).supervision())
    Supervision(2 rows; votes: 2 rows)
    """
    if format is not None:
        check_choice("format", format, FORMATS)
    first_bytes(Path(path))
    key = [item] if isinstance(item, str) else list(item or ())
    file = Opened(Path(path), options or ReadOptions(), key, annotator, label, missing, list(known_columns), confidence)
    with _collector_paused():
        return _READERS[format or _format_of(file)](file)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Parsed records hold no cycles, and searching them for some again and again would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _format_of(file: Opened) -> str:
    if tool := _recognised_in_any_case(file) or recognised(file.names):
        return tool.FORMAT
    # Beside doccano's own comments, a column such as "user" is the items' own.
    is_doccano = "Comments" in file.names and doccano.suits(file.names)
    if file.annotator is None and (is_doccano or not named(file.names, long.ANNOTATOR_NAMES)):
        if not doccano.suits(respelt(file.names, doccano.SPELLINGS)):
            return "wide"
        file.spell_as(doccano.SPELLINGS)
        return "doccano"
    return label_studio.FORMAT if label_studio.has_choices(file.table) else "long"


def _recognised_in_any_case(file: Opened) -> Tool | None:
    """These tools write tables, whose headers people retype."""
    for tool in (toloka, mturk, label_studio):
        names = respelt(file.names, tool.SPELLINGS)
        if tool.WORKER in names and tool.bookkeeping(names):
            file.spell_as(tool.SPELLINGS)
            return tool
    return None


def is_void(table: Table, column: str) -> bool:
    """Whether a column of a tool's bookkeeping marks some answers as rejected."""
    is_status = column in ("answer", "AssignmentStatus", "ASSIGNMENT:status")
    return is_status and any(
        str(value).lower() in ("reject", "rejected", "ignore") for value in set(table.text(column))
    )
