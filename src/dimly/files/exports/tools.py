"""Detect which tool wrote an export, and read its votes with that tool's reader."""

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
from dimly.files.exports.export_file import ExportFile, find_column, recase_names
from dimly.files.options import ReadOptions
from dimly.files.readers import first_bytes
from dimly.files.table import Table


class Tool(Protocol):
    """The interface of a module that reads one tool's exports."""

    FORMAT: str

    def bookkeeping(self, names: Sequence[str]) -> list[str]:
        """Return the columns among `names` that the tool adds to the items' data, such as answers and statuses.

        The list is empty unless this tool wrote the file, so it also serves to detect the format.
        """

    def read(self, file: ExportFile) -> Export:
        """Read the file's votes and items."""


_TOOLS: tuple[Tool, ...] = (toloka, mturk, label_studio, openai, anthropic, argilla, prodigy, sagemaker, wrench)
# These layouts have no distinctive columns, so they are tried last.
_GENERIC_READERS = {"long": long.read, "doccano": doccano.read, "wide": wide.read}
_READERS = {tool.FORMAT: tool.read for tool in _TOOLS} | _GENERIC_READERS
FORMATS = tuple(_READERS)


def detect_tool(names: Sequence[str]) -> Tool | None:
    """Return the tool whose export has these columns, or None."""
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
    r"""Read a file of votes into an `Export`, detecting its layout from its columns.

    Parameters
    ----------
    path : The export of a labelling tool or a language model, or a long or wide table of votes.
    options : `ReadOptions`, for a file that is ambiguous.
    format : The layout's name. By default it is detected.
    item, annotator : The columns that name each vote's item and voter.
    label : The column or question that holds the answers, or the field of a language model's JSON reply.
    missing : The value that means an abstention. A matrix of whole numbers needs one, or "" for none.
    known_columns : The id columns of the table that the votes will be joined to.
    confidence : The column with each vote's confidence, in a file with a line for each vote.

    Examples
    --------
    >>> import dimly.files, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := pathlib.Path(folder, "rows.csv")).write_text("task,worker,label\n1,w1,cat\n2,w1,dog\n")
    ...     print(dimly.files.read_votes(path).supervision())
    Supervision(2 rows; votes: 2 rows)
    """
    if format is not None:
        check_choice("format", format, FORMATS)
    first_bytes(Path(path))
    key = [item] if isinstance(item, str) else list(item or ())
    file = ExportFile(
        Path(path), options or ReadOptions(), key, annotator, label, missing, list(known_columns), confidence
    )
    with _garbage_collection_paused():
        return _READERS[format or _detect_format(file)](file)


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Disable the garbage collector during a block.

    Parsed records hold no reference cycles, and repeatedly searching them for cycles would double the reading time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _detect_format(file: ExportFile) -> str:
    """Detect a file's layout, and return its name.

    A known tool comes first. Otherwise a file with a column of annotators is long, and one without is doccano's or
    wide.
    """
    if tool := _detect_tool_ignoring_case(file) or detect_tool(file.names):
        return tool.FORMAT
    # With doccano's "Comments" column, a column such as "user" is the items' data and not the annotator.
    is_doccano = "Comments" in file.names and doccano.matches_columns(file.names)
    if file.annotator is None and (is_doccano or not find_column(file.names, long.ANNOTATOR_NAMES)):
        if not doccano.matches_columns(recase_names(file.names, doccano.SPELLINGS)):
            return "wide"
        file.match_case(doccano.SPELLINGS)
        return "doccano"
    return label_studio.FORMAT if label_studio.has_choices(file.table) else "long"


def _detect_tool_ignoring_case(file: ExportFile) -> Tool | None:
    """Return the tool that wrote a table whose header may have been retyped in another case, or None.

    The file's columns are renamed to the tool's case.
    """
    for tool in (toloka, mturk, label_studio):
        names = recase_names(file.names, tool.SPELLINGS)
        if tool.WORKER in names and tool.bookkeeping(names):
            file.match_case(tool.SPELLINGS)
            return tool
    return None


def has_rejected_answers(table: Table, column: str) -> bool:
    """Return whether a tool's status column marks any answer as rejected or ignored."""
    is_status = column in ("answer", "AssignmentStatus", "ASSIGNMENT:status")
    return is_status and any(
        str(value).lower() in ("reject", "rejected", "ignore") for value in set(table.text(column))
    )
