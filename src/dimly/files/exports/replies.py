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
_THOUGHTS = re.compile(r"\A(?:.*</think>|\s*<think>.*)", re.DOTALL)
_LEAD_IN = re.compile(r"\A\W*(?:the |my )?(?:final )?(?:answer|label|class|category)(?: is\b\W*?:?|[* ]*:)[* ]*", re.I)
FAILED, CUT_OFF, REFUSED, NO_ANSWER = (
    "a failed request",
    "a reply that was cut off",
    "a refusal",
    "a reply with no answer",
)


class Reply(NamedTuple):
    """`content` is text, or a tool call's arguments. `tokens` are the text's pieces, with their log-probabilities."""

    content: Any
    failure: str | None = None
    tokens: Sequence[tuple[bytes, float]] = ()

    @property
    def said(self) -> Any:
        """What follows the model's thoughts."""
        return _THOUGHTS.sub("", self.content) if isinstance(self.content, str) else self.content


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


def class_in(answer: str, classes: Sequence[str]) -> str | None:
    """The one class that an answer is, or that its first or last line is."""
    lines = answer.strip().splitlines() or [""]
    for parts in ([answer], [lines[0], lines[-1]]):
        texts = {loosely(text) for part in parts for text in (part, _LEAD_IN.sub("", part))}
        if found := [one for one in classes if one in parts] or [one for one in classes if loosely(one) in texts]:
            return found[0] if len(found) == 1 else None
    return None


def read_reply(reply: Reply, field: str | None, score: str = "confidence") -> tuple[str, float | None, str | None]:
    """The answer, how sure the model was, and why there is none. With a `field`, the reply must be JSON."""
    fields = fields_of(reply)
    answer = as_text(reply.said if fields is None else fields.get(field or "label")).strip()
    if fields is None and len(lines := answer.splitlines()) > 1 and _LEAD_IN.match(lines[-1]):
        answer = lines[-1]
    answer = answer if fields is not None else _LEAD_IN.sub("", answer) or answer
    is_unread = not bare(answer) or (fields is None and (field is not None or bare(answer).startswith(("{", "["))))
    stated = (fields or {}).get(score)
    if not (isinstance(stated, float) or stated in range(101)):
        stated = _probability(reply.tokens, bare(answer), field if fields else None)
    return answer, stated, reply.failure or (NO_ANSWER if is_unread else None)


def export_of(file: Opened, format: str, replies: Iterable[tuple[str, Scalar, Reply]]) -> Export:
    """Each reply comes with its place in the file, and its `custom_id`."""
    replies, score, lines = list(replies), file.confidence or "confidence", []
    parsed = [fields_of(reply) for _, _, reply in replies if not reply.failure]
    names = dict.fromkeys(name for fields in parsed for name in fields or () if name != score)
    field = file.question(names) if 2 * sum(fields is not None for fields in parsed) > len(parsed) else None
    for place, custom_id, reply in replies:
        answer, confidence, failure = read_reply(reply, field or (file.label if fields_of(reply) else None), score)
        vote = None if failure else bare(answer)
        lines.append(Line(place, {"custom_id": custom_id}, file.path.stem, vote, failure, confidence))
    found = file.lines_of(lines, "custom_id", ExportTraits(is_one_voter=True, has_replies=True))
    commonest = pd.Series(found.answers, dtype=object).value_counts().index
    return replace(found, answers=as_classes(found.answers, commonest)).as_export(
        format, file.missing, field or "the reply"
    )


def fields_of(reply: Reply) -> dict[str, Any] | None:
    try:
        if isinstance(content := reply.said, str):
            content = json.loads(fenced[1] if (fenced := _FENCED.search(content)) else content)
        return flattened(content) if isinstance(content, dict) else None
    except (ValueError, RecursionError):
        return None


def _probability(tokens: Sequence[tuple[bytes, float]], answer: str, field: str | None) -> float | None:
    """Of the tokens that spell the answer: in its own field, or else where it last stands."""
    text, spelt = b"".join(token for token, _ in tokens), answer.encode(errors="replace")
    key = f'"{field}"'.encode(errors="replace")
    keys = list(re.finditer(re.escape(key) + rb"\s*:", text)) if field else []
    start = text.find(spelt, keys[-1].end()) if keys else text.rfind(spelt)
    if start < 0 or not answer:
        return None
    ends = np.cumsum([len(token) for token, _ in tokens])
    own = (
        logp
        for (token, logp), end in zip(tokens, ends, strict=True)
        if end > start and end - len(token) < start + len(spelt)
    )
    return math.exp(min(sum(own), 0))
