"""A language model's replies as votes: plain words, or a field of a JSON reply."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.errors import shown
from dimly.files.cells import as_text
from dimly.files.exports.export import Export, ExportTraits
from dimly.files.exports.opened import Line, Opened, Scalar
from dimly.files.records import flattened

_WRAPPING = " \t\r\n\"'`*“”‘’"
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_THOUGHTS = re.compile(r"\A(?:.*</(?:think|thinking|thought)>|\s*<(?:think|thinking|thought)>.*)", re.DOTALL)
_LEAD_IN = re.compile(r"\A\W*(?:the |my )?(?:final )?(?:answer|label|class|category)(?: is\b\W*?:?|[* ]*:)[* ]*", re.I)
# Looking for more JSON objects in one reply could take very long.
_MOST_OBJECTS = 100
FAILED, CUT_OFF, REFUSED, UNREAD = (
    "a failed request",
    "a reply that was cut off",
    "a refusal",
    "a reply with no answer",
)
SEVERAL = "a reply with several answers"
# The reasons for stopping of OpenAI's and Anthropic's own types, and of the servers that imitate them.
_ENDINGS = {
    None: "stop end_turn stop_sequence tool_calls function_call tool_use completed eos eos_token",
    CUT_OFF: "length max_tokens max_output_tokens model_length model_context_window_exceeded incomplete pause_turn "
    "max_messages steered reasoning_deadline_exceeded",
    REFUSED: "refusal content_filter safety recitation",
    FAILED: "error errored failed",
}
_FAILURE_OF = {ending: failure for failure, endings in _ENDINGS.items() for ending in endings.split()}


def failure_of(ending: str | None) -> str | None:
    """Only an ending that is known to be ordinary gives a vote."""
    return _FAILURE_OF.get(ending.lower(), f"a reply that ended as {shown(ending)}") if ending else None


class Reply(NamedTuple):
    """`content` is text, or a tool call's arguments. `tokens` are the text's pieces, with their log-probabilities."""

    content: Any
    failure: str | None = None
    tokens: Sequence[tuple[bytes, float]] = ()

    @classmethod
    def of(
        cls, text: str, calls: Sequence[Any], failure: str | None, tokens: Sequence[tuple[bytes, float]] = ()
    ) -> "Reply":
        """A tool call is the answer, and the text beside it, with its tokens, is only a remark."""
        if not calls:
            return cls(text, failure, tokens)
        return cls(calls[0], failure or (SEVERAL if any(one != calls[0] for one in calls) else None))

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
    """The answer, how sure the model was, and why there is none. With a `field`, the reply must be JSON.

    Without, a JSON reply's answer is its only field, or else its "label".
    """
    fields = fields_of(reply, field)
    if fields and field is None:
        field = names[0] if len(names := [name for name in fields if name != score]) == 1 else "label"
    answer = as_text(reply.said if fields is None else fields.get(str(field))).strip()
    if fields is None and len(lines := answer.splitlines()) > 1 and _LEAD_IN.match(lines[-1]):
        answer = lines[-1]
    answer = answer if fields is not None else _LEAD_IN.sub("", answer) or answer
    is_unread = not bare(answer) or (fields is None and (field is not None or bare(answer).startswith(("{", "["))))
    stated = (fields or {}).get(score)
    if not (isinstance(stated, float) or stated in range(101)):
        # Of several lines, it is not known which tokens are the class.
        stated = None if "\n" in answer else _probability(reply.tokens, bare(answer), field if fields else None)
    return answer, stated, reply.failure or (UNREAD if is_unread else None)


def export_of(file: Opened, format: str, replies: Iterable[tuple[str, Scalar, Reply]]) -> Export:
    """Each reply comes with its place in the file, and its `custom_id`."""
    replies, score, lines = list(replies), file.confidence or "confidence", []
    parsed = [fields_of(reply, file.label) for _, _, reply in replies if not reply.failure]
    names = dict.fromkeys(name for fields in parsed for name in fields or () if name != score)
    field = file.question(names) if 2 * sum(fields is not None for fields in parsed) > len(parsed) else None
    for place, custom_id, reply in replies:
        answer, confidence, failure = read_reply(
            reply, field or (file.label if fields_of(reply, file.label) else None), score
        )
        vote = None if failure else bare(answer)
        lines.append(Line(place, {"custom_id": custom_id}, file.path.stem, vote, failure, confidence))
    found = file.lines_of(lines, "custom_id", ExportTraits(is_one_voter=True, has_replies=True))
    commonest = pd.Series(found.answers, dtype=object).value_counts().index
    return replace(found, answers=as_classes(found.answers, commonest)).as_export(
        format, file.missing, field or "the reply"
    )


def fields_of(reply: Reply, field: str | None = None) -> dict[str, Any] | None:
    """Return the fields of a JSON reply, or of JSON among other words where that gives the `field` one value."""
    try:
        if isinstance(content := reply.said, str):
            content = json.loads(fenced[1] if (fenced := _FENCED.search(content)) else content)
        return flattened(content) if isinstance(content, dict) else None
    except ValueError:
        found = [fields for fields in _objects_in(reply.said) if (field or "label") in fields]
        return found[0] if len({as_text(fields[field or "label"]) for fields in found}) == 1 else None
    except RecursionError:
        return None


def _objects_in(text: str) -> Iterator[dict[str, Any]]:
    end = 0
    for start in islice(re.finditer(r'\{\s*"', text), _MOST_OBJECTS):
        if start.start() >= end:
            with suppress(ValueError, RecursionError):
                content, end = json.JSONDecoder().raw_decode(text, start.start())
                yield flattened(content)


def _probability(tokens: Sequence[tuple[bytes, float]], answer: str, field: str | None) -> float | None:
    """Of the tokens that spell the answer: in its own field, or else where it last stands."""
    text, spelt = b"".join(token for token, _ in tokens), answer.encode(errors="replace")
    key = f'"{str(field).rpartition(".")[2]}"'.encode(errors="replace")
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
