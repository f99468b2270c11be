"""Validates a request's JSON body, and converts it to a table and a job that reads the table's votes."""

import base64
import binascii
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from dimly import limits
from dimly.errors import DimlyError, did_you_mean, short_repr
from dimly.files.cells import as_text
from dimly.files.exports.replies import find_class
from dimly.files.layout import trim_cells
from dimly.files.options import ReadOptions
from dimly.files.records import to_arrow_column
from dimly.files.table import Table
from dimly.fitting.state import State
from dimly.jobs.job import Job
from dimly.jobs.sources.voters import RulesSpec, VotesSpec
from dimly.jobs.spec import SourceSpec

# The name that error messages use in place of a file's path, and the field of a row that holds its votes.
_WHERE, _VOTES = Path("The request"), "votes"
Row = dict[str, Any]


class Request(NamedTuple):
    """A parsed request: its rows as a `table`, and the `job` whose sources read their votes.

    `ids` holds the id fields that each row gave, so that the response can repeat them.
    """

    table: Table
    job: Job
    ids: list[Row]


def feature_kinds_of(state: State) -> dict[str, str]:
    """Return the kind of each of the model's features, by name. Unnamed features are called x0, x1 and so on."""
    names = state.encoder.names or [f"x{j}" for j in range(state.encoder.n_columns)]
    return dict(zip(names, state.encoder.kinds, strict=True))


def parse_rows(body: bytes) -> list[Row]:
    """Parse a request's JSON body and return its rows. Raise DimlyError if it is malformed or has too many rows."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError):
        raise DimlyError('The body is not valid JSON. Send {"rows": [{"column": value, ...}]}.') from None
    rows = content.get("rows") if isinstance(content, dict) else None
    if not isinstance(rows, list):
        raise DimlyError('The body has no list "rows". Send {"rows": [{"column": value, ...}]}.')
    limits.check("The request's rows", len(rows), limits.REQUEST_ROWS, "Send them in parts.")
    for number, row in enumerate(rows):
        if not isinstance(row, dict):
            raise DimlyError(f'{_WHERE}, row {number} is not an object. Write it as {{"column": value, ...}}.')
    return rows


def build_request(rows: list[Row], state: State, job: Job) -> Request:
    """Convert a request's rows to a table, and add sources to the job for any votes and rules in them.

    Fields that the model does not use are ignored.
    """
    # Kinds and the decimal mark come from the model, so that no row can change how another is read.
    kinds, voters, decimal_mark = feature_kinds_of(state), state.voters, state.conventions.get("decimal", ".")
    kinds |= {name: "text" for name in state.keyword_columns or () if name not in kinds and _has_votes(rows, voters)}
    columns = {
        name: _to_arrow(name, kind, [_required_field(rows, i, name) for i in range(len(rows))], decimal_mark)
        for name, kind in kinds.items()
    }
    votes = [_votes_of(row, row_number, voters, kinds) for row_number, row in enumerate(rows)]
    _check_votes(votes, state)
    voter_names = list(dict.fromkeys(name for row_votes in votes for name in row_votes))
    columns |= {name: _to_arrow(name, _VOTES, [row_votes.get(name) for row_votes in votes]) for name in voter_names}
    sources: list[SourceSpec] = [
        spec(columns=names)
        for spec, is_rule in ((VotesSpec, False), (RulesSpec, True))
        if (names := [name for name in voter_names if voters.get(name, False) == is_rule])
    ]
    if not (state.encoder.n_columns or sources):
        raise DimlyError('This model has no features, so rows need votes. Give each {"votes": {"voter": "class"}}.')
    table = Table(
        _WHERE,
        columns,
        len(rows),
        "row {}".format,
        ReadOptions(decimal=decimal_mark),
        conventions=dict(state.conventions),
    )
    ids = [{name: row[name] for name in state.id_columns if type(row.get(name)) in (str, int)} for row in rows]
    return Request(table, job.with_keys(source=sources) if sources else job, ids)


def _has_votes(rows: list[Row], voters: dict[str, bool]) -> bool:
    """Return whether any row has a vote, in `votes` or in a field named after a known voter."""
    return any(row.get(name) for row in rows for name in (_VOTES, *voters))


def _field_error(number: int, name: str, problem: str) -> DimlyError:
    """Return an error that names the row and the field with a problem."""
    return DimlyError(f"{_WHERE}, row {number}, field {short_repr(name)} {problem}")


def _required_field(rows: list[Row], number: int, name: str) -> Any:
    """Return one field of one row. Raise DimlyError if the row lacks the field."""
    if name not in rows[number]:
        raise _field_error(number, name, "is missing. Give it, or null where it is not known.")
    return rows[number][name]


def _votes_of(row: Row, number: int, voters: dict[str, bool], features: dict[str, str]) -> Row:
    """Return a row's non-empty votes by voter, from its `votes` object and from fields named after known voters."""
    nested = None if _VOTES in features else row.get(_VOTES)
    if not isinstance(nested, dict | None) or any(name in features for name in nested or ()):
        raise _field_error(number, _VOTES, 'must map voters to classes, as in {"llm": "billing"}.')
    top_level = {name: value for name, value in row.items() if name in voters and name not in features}
    return {name: value for name, value in (top_level | (nested or {})).items() if value not in (None, "")}


def _check_votes(votes: list[Row], state: State) -> None:
    """Raise DimlyError if a plain vote names no class.

    A vote that looks like a language model's whole reply, with reasoning or JSON, is left for the vote reader to parse.
    """
    for number, name, vote in ((i, *pair) for i, row_votes in enumerate(votes) for pair in row_votes.items()):
        classes, text = state.target.choices(map(str, state.classes)), as_text(vote)
        if (
            not re.search(r"[\n{<:]", text)
            and text not in classes
            and not all(find_class(part, classes) for part in text.split("|"))
        ):
            raise _field_error(
                number, name, f"has {short_repr(text)}, which is not a class. {did_you_mean(text, classes)}"
            )


def _to_arrow(name: str, kind: str, values: list[Any], decimal_mark: str = ".") -> Any:
    """Validate one field's values across the rows, and return them as an Arrow array."""
    if kind == "image":
        images = [None if value is None else {"bytes": _decode_image(value, i, name)} for i, value in enumerate(values)]
        return pa.array(images, pa.struct([("bytes", pa.binary())]))
    if kind == "number" and all(type(value) in (int, float) and abs(value) < 1e300 for value in values):
        return pa.array(list(map(float, values)), pa.float64())
    for number, value in enumerate(values):
        parts = value if isinstance(value, list) and kind in ("vector", _VOTES) else [value]
        if any(isinstance(part, dict | list) or (isinstance(part, int) and abs(part) > 1e300) for part in parts):
            raise _field_error(number, name, f"is not a single {'class' if kind == _VOTES else kind}. Correct it.")
        if isinstance(value, str) and len(value) > limits.CELL_CHARACTERS:
            raise _field_error(number, name, f"is past the limit of {limits.CELL_CHARACTERS:,} characters. Shorten it.")
    if kind == "number":
        values = [repr(value).replace(".", decimal_mark) if type(value) is float else value for value in values]
    if all(isinstance(value, str) for value in values):
        return pa.array([value.strip().encode(errors="replace") or None for value in values], pa.string())
    return trim_cells(to_arrow_column(values), str(_WHERE))


def _decode_image(value: Any, number: int, name: str) -> bytes:
    """Decode an image from base64 or a data URL, or raise DimlyError.

    A path is never accepted, since it would let a caller read this machine's files.
    """
    try:
        if content := base64.b64decode(value.rpartition("base64,")[2] if isinstance(value, str) else "", validate=True):
            return content
    except (binascii.Error, ValueError):
        pass
    raise _field_error(number, name, "is not an image in base64. Send the file's content, not its path.")
