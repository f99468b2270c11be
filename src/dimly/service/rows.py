"""From a request's body to a table, and to the job that reads its votes."""

import base64
import binascii
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from dimly import limits
from dimly.errors import DimlyError, shown, suggestion
from dimly.files.cells import as_text
from dimly.files.exports.replies import class_in
from dimly.files.layout import trimmed
from dimly.files.options import ReadOptions
from dimly.files.records import column_of
from dimly.files.table import Table
from dimly.fitting.state import State
from dimly.jobs.job import Job
from dimly.jobs.sources.voters import RulesSpec, VotesSpec
from dimly.jobs.spec import SourceSpec

_WHERE, _VOTES = Path("The request"), "votes"
Row = dict[str, Any]


class Request(NamedTuple):
    """`ids` has the id columns that each row gave, to give them back."""

    table: Table
    job: Job
    ids: list[Row]


def features_of(state: State) -> dict[str, str]:
    """Each field's kind. Columns without a name are x0, x1 and so on."""
    names = state.encoder.names or [f"x{j}" for j in range(state.encoder.n_columns)]
    return dict(zip(names, state.encoder.kinds, strict=True))


def rows_in(body: bytes) -> list[Row]:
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


def request_of(rows: list[Row], state: State, job: Job) -> Request:
    """Only the fields that the model reads are looked at."""
    # No row may change how another one is read.
    kinds, voters, mark = features_of(state), state.voters, state.conventions.get("decimal", ".")
    kinds |= {name: "text" for name in state.keyword_columns or () if name not in kinds and _has_votes(rows, voters)}
    columns = {
        name: _column(name, kind, [_cell(rows, i, name) for i in range(len(rows))], mark)
        for name, kind in kinds.items()
    }
    votes = [_votes_of(row, number, voters, kinds) for number, row in enumerate(rows)]
    _check_votes(votes, state)
    cast = list(dict.fromkeys(name for own in votes for name in own))
    columns |= {name: _column(name, _VOTES, [own.get(name) for own in votes]) for name in cast}
    sources: list[SourceSpec] = [
        spec(columns=names)
        for spec, is_rule in ((VotesSpec, False), (RulesSpec, True))
        if (names := [name for name in cast if voters.get(name, False) == is_rule])
    ]
    if not (state.encoder.n_columns or sources):
        raise DimlyError('This model has no features, so rows need votes. Give each {"votes": {"voter": "class"}}.')
    table = Table(
        _WHERE, columns, len(rows), "row {}".format, ReadOptions(decimal=mark), conventions=dict(state.conventions)
    )
    ids = [{name: row[name] for name in state.id_columns if type(row.get(name)) in (str, int)} for row in rows]
    return Request(table, job.with_keys(source=sources) if sources else job, ids)


def _has_votes(rows: list[Row], voters: dict[str, bool]) -> bool:
    return any(row.get(name) for row in rows for name in (_VOTES, *voters))


def _refusal(number: int, name: str, problem: str) -> DimlyError:
    return DimlyError(f"{_WHERE}, row {number}, field {shown(name)} {problem}")


def _cell(rows: list[Row], number: int, name: str) -> Any:
    if name not in rows[number]:
        raise _refusal(number, name, "is missing. Give it, or null where it is not known.")
    return rows[number][name]


def _votes_of(row: Row, number: int, voters: dict[str, bool], features: dict[str, str]) -> Row:
    """A voter that the model knows may be a field of the row itself."""
    nested = None if _VOTES in features else row.get(_VOTES)
    if not isinstance(nested, dict | None) or any(name in features for name in nested or ()):
        raise _refusal(number, _VOTES, 'must map voters to classes, as in {"llm": "billing"}.')
    own = {name: value for name, value in row.items() if name in voters and name not in features}
    return {name: value for name, value in (own | (nested or {})).items() if value not in (None, "")}


def _check_votes(votes: list[Row], state: State) -> None:
    """A whole reply, with its thoughts or its JSON, is left to the reader of votes."""
    for number, name, vote in ((i, *pair) for i, own in enumerate(votes) for pair in own.items()):
        classes, text = state.target.choices(map(str, state.classes)), as_text(vote)
        if (
            not re.search(r"[\n{<:]", text)
            and text not in classes
            and not all(class_in(part, classes) for part in text.split("|"))
        ):
            raise _refusal(number, name, f"has {shown(text)}, which is no class. {suggestion(text, classes)}")


def _column(name: str, kind: str, values: list[Any], mark: str = ".") -> Any:
    if kind == "image":
        images = [None if value is None else {"bytes": _image(value, i, name)} for i, value in enumerate(values)]
        return pa.array(images, pa.struct([("bytes", pa.binary())]))
    if kind == "number" and all(type(one) in (int, float) and abs(one) < 1e300 for one in values):
        return pa.array(list(map(float, values)), pa.float64())
    for number, value in enumerate(values):
        parts = value if isinstance(value, list) and kind in ("vector", _VOTES) else [value]
        if any(isinstance(one, dict | list) or (isinstance(one, int) and abs(one) > 1e300) for one in parts):
            raise _refusal(number, name, f"holds no single {'class' if kind == _VOTES else kind}. Correct it.")
        if isinstance(value, str) and len(value) > limits.CELL_CHARACTERS:
            raise _refusal(number, name, f"is past the limit of {limits.CELL_CHARACTERS:,} characters. Shorten it.")
    if kind == "number":
        values = [repr(one).replace(".", mark) if type(one) is float else one for one in values]
    if all(isinstance(one, str) for one in values):
        return pa.array([one.strip().encode(errors="replace") or None for one in values], pa.string())
    return trimmed(column_of(values), str(_WHERE))


def _image(value: Any, number: int, name: str) -> bytes:
    """Never a path, which would let a caller read this machine's files."""
    try:
        if content := base64.b64decode(value.rpartition("base64,")[2] if isinstance(value, str) else "", validate=True):
            return content
    except (binascii.Error, ValueError):
        pass
    raise _refusal(number, name, "is no image in base64. Send the file's content, and not its path.")
