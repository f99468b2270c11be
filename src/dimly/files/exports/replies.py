"""A language model's replies as votes: plain words, or a field of a JSON reply."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.files.cells import as_text
from dimly.files.exports.export import Export, ExportTraits
from dimly.files.exports.opened import Line, Opened, Scalar
from dimly.files.records import flattened

_WRAPPING = " \t\r\n\"'`*“”‘’"
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)


class Reply(NamedTuple):
    """`content` is text, or a tool call's arguments. `tokens` are the text's pieces, with their log-probabilities."""

    place: str
    custom_id: Scalar
    content: Any
    failure: str | None = None
    tokens: Sequence[tuple[str, float]] = ()


def bare(text: str) -> str:
    """Without quotes, emphasis or a final stop."""
    return text.strip(_WRAPPING).rstrip(".!。").strip(_WRAPPING)


def loosely(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", bare(text)).casefold().split())


def as_classes(answers: Any, classes: Iterable[str]) -> Array:
    """Each answer as the first of the classes that it matches loosely."""
    classes = list(classes)
    spelt = {loosely(label): label for label in reversed(classes)}
    codes, distinct = pd.factorize(np.asarray(answers, dtype=object))
    found = ["|".join(spelt.get(loosely(part), part) for part in one.split("|")) for one in distinct]
    return np.array([*found, None], dtype=object).take(np.asarray(codes))


def export_of(file: Opened, format: str, replies: Iterable[Reply]) -> Export:
    parsed = [(reply, _fields(reply.content)) for reply in replies]
    names = dict.fromkeys(name for _, fields in parsed for name in fields or ())
    score = file.confidence or "confidence"
    is_json = sum(fields is not None for _, fields in parsed) > sum(not reply.failure for reply, _ in parsed) / 2
    field = file.question([name for name in names if name != score]) if is_json else file.label or "label"
    lines = []
    for reply, fields in parsed:
        answer = bare(as_text(reply.content if fields is None else fields.get(field)))
        is_unread = not answer or (fields is None and (is_json or answer.startswith(("{", "["))))
        stated = (fields or {}).get(score)
        confidence = stated if isinstance(stated, float) or stated in range(101) else _probability(reply.tokens, answer)
        failure = reply.failure or ("a reply with no answer" if is_unread else None)
        lines.append(
            Line(
                reply.place,
                {"custom_id": reply.custom_id},
                file.path.stem,
                None if failure else answer,
                failure,
                confidence,
            )
        )
    found = file.lines_of(lines, "custom_id", ExportTraits(is_one_voter=True, has_replies=True))
    commonest = pd.Series(found.answers, dtype=object).value_counts().index
    return replace(found, answers=as_classes(found.answers, commonest)).as_export(
        format, file.missing, field if is_json else "the reply"
    )


def _fields(content: Any) -> dict[str, Any] | None:
    try:
        if isinstance(content, str):
            content = json.loads(fenced[1] if (fenced := _FENCED.search(content)) else content)
        return flattened(content) if isinstance(content, dict) else None
    except (ValueError, RecursionError):
        return None


def _probability(tokens: Sequence[tuple[str, float]], answer: str) -> float | None:
    """Of the tokens that spell the answer."""
    start = "".join(token for token, _ in tokens).rfind(answer)
    if start < 0 or not answer:
        return None
    ends = np.cumsum([len(token) for token, _ in tokens])
    own = (
        logp
        for (token, logp), end in zip(tokens, ends, strict=True)
        if end > start and end - len(token) < start + len(answer)
    )
    return math.exp(min(sum(own), 0))
