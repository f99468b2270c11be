"""Turn a language model's replies, in plain text or JSON, into votes."""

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
from dimly.errors import short_repr
from dimly.files.cells import as_text
from dimly.files.exports.export import Export, ExportTraits
from dimly.files.exports.export_file import AnswerLine, ExportFile, Scalar
from dimly.files.records import flattened

# Whitespace, quotes and Markdown emphasis that may surround an answer.
_WRAPPING = " \t\r\n\"'`*“”‘’"
# A Markdown code block.
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
# A model's reasoning: all up to the last closing tag, or the whole reply if the tag is never closed.
_REASONING = re.compile(r"\A(?:.*</(?:think|thinking|thought)>|\s*<(?:think|thinking|thought)>.*)", re.DOTALL)
# A phrase before the answer, such as "The final answer is" or "Label:".
_LEAD_IN = re.compile(r"\A\W*(?:the |my )?(?:final )?(?:answer|label|class|category)(?: is\b\W*?:?|[* ]*:)[* ]*", re.I)
# How many JSON objects are tried in one reply, to bound the time.
_MAX_OBJECTS = 100
# The reasons why a reply gives no vote. They are stored in the record, so their text must not change.
FAILED, CUT_OFF, REFUSED, REPLY_WITHOUT_ANSWER = (
    "a failed request",
    "a reply that was cut off",
    "a refusal",
    "a reply with no answer",
)
SEVERAL_ANSWERS = "a reply with several answers"
# The stop reasons of OpenAI, Anthropic and compatible servers, by the failure that they mean.
_STOP_REASONS = {
    None: "stop end_turn stop_sequence tool_calls function_call tool_use completed eos eos_token",
    CUT_OFF: "length max_tokens max_output_tokens model_length model_context_window_exceeded incomplete pause_turn "
    "max_messages steered reasoning_deadline_exceeded",
    REFUSED: "refusal content_filter safety recitation",
    FAILED: "error errored failed",
}
_FAILURE_OF = {ending: failure for failure, endings in _STOP_REASONS.items() for ending in endings.split()}


def failure_for_stop_reason(ending: str | None) -> str | None:
    """Return the failure that a reply's stop reason implies, or None for a normal or absent stop reason.

    An unknown stop reason counts as a failure.
    """
    return _FAILURE_OF.get(ending.lower(), f"a reply that ended as {short_repr(ending)}") if ending else None


class Reply(NamedTuple):
    """A language model's reply.

    `content` is text, or a tool call's arguments. `failure` is the reason why the reply gives no vote, if any. `tokens`
    has the bytes and the log-probability of each token of the text.
    """

    content: Any
    failure: str | None = None
    tokens: Sequence[tuple[bytes, float]] = ()

    @classmethod
    def of(
        cls, text: str, calls: Sequence[Any], failure: str | None, tokens: Sequence[tuple[bytes, float]] = ()
    ) -> "Reply":
        """Build a reply from a message's text and tool calls.

        A tool call is the answer, and the text and tokens beside it are dropped. Calls that differ are a failure.
        """
        if not calls:
            return cls(text, failure, tokens)
        return cls(calls[0], failure or (SEVERAL_ANSWERS if any(call != calls[0] for call in calls) else None))

    @property
    def without_reasoning(self) -> Any:
        """The content without the model's reasoning in tags such as `<think>`."""
        return _REASONING.sub("", self.content) if isinstance(self.content, str) else self.content


def strip_decoration(text: str) -> str:
    """Strip the surrounding whitespace, quotes and emphasis from a text, and any final "." or "!"."""
    return text.strip(_WRAPPING).rstrip(".!。").strip(_WRAPPING)


def normalise_answer(text: str) -> str:
    """Normalise a text for comparison, ignoring case, spacing, surrounding quotes or emphasis, and a final stop."""
    return " ".join(unicodedata.normalize("NFC", strip_decoration(text)).casefold().split())


def match_to_classes(answers: Any, classes: Iterable[str]) -> Array:
    """Replace each answer with the first class that it equals after normalisation by `normalise_answer`.

    An answer that matches no class is unchanged. Sets such as "a|b" are matched member by member.
    """
    classes = list(classes)
    by_normalised = {normalise_answer(label): label for label in reversed(classes)}
    codes, distinct = pd.factorize(np.asarray(answers, dtype=object))
    matched = [
        "|".join(by_normalised.get(normalise_answer(part), part) for part in answer.split("|")) for answer in distinct
    ]
    return np.array([*matched, None], dtype=object).take(np.asarray(codes))


def find_class(answer: str, classes: Sequence[str]) -> str | None:
    """Return the class that a whole answer names, or else its first or last line, or None if none or several do.

    An exact match comes first. Otherwise case, punctuation and a lead-in such as "Answer:" are ignored.
    """
    lines = answer.strip().splitlines() or [""]
    for parts in ([answer], [lines[0], lines[-1]]):
        texts = {normalise_answer(text) for part in parts for text in (part, _LEAD_IN.sub("", part))}
        if matches := [label for label in classes if label in parts] or [
            label for label in classes if normalise_answer(label) in texts
        ]:
            return matches[0] if len(matches) == 1 else None
    return None


def read_reply(reply: Reply, field: str | None, score: str = "confidence") -> tuple[str, float | None, str | None]:
    """Return a reply's answer, its confidence, and the reason why it gives no vote. The last two may be None.

    With a `field`, the reply must be JSON. Without one, the answer of a JSON reply is its only field, or else its
    "label". The confidence is the JSON field named `score`, or else the probability of the answer's tokens.
    """
    fields = json_fields(reply, field)
    if fields and field is None:
        field = names[0] if len(names := [name for name in fields if name != score]) == 1 else "label"
    answer = as_text(reply.without_reasoning if fields is None else fields.get(str(field))).strip()
    if fields is None and len(lines := answer.splitlines()) > 1 and _LEAD_IN.match(lines[-1]):
        answer = lines[-1]
    answer = answer if fields is not None else _LEAD_IN.sub("", answer) or answer
    has_no_answer = not strip_decoration(answer) or (
        fields is None and (field is not None or strip_decoration(answer).startswith(("{", "[")))
    )
    confidence = (fields or {}).get(score)
    if not (isinstance(confidence, float) or confidence in range(101)):
        # In an answer of several lines, it is not known which tokens spell the class.
        confidence = (
            None
            if "\n" in answer
            else _answer_probability(reply.tokens, strip_decoration(answer), field if fields else None)
        )
    return answer, confidence, reply.failure or (REPLY_WITHOUT_ANSWER if has_no_answer else None)


def export_from_replies(file: ExportFile, format: str, replies: Iterable[tuple[str, Scalar, Reply]]) -> Export:
    """Build an `Export` of one voter's votes from (position in the file, `custom_id`, reply) triples.

    If most replies are JSON, one of their fields holds the answers. Answers that differ only in case or punctuation get
    their commonest spelling.
    """
    replies, score, lines = list(replies), file.confidence or "confidence", []
    parsed = [json_fields(reply, file.label) for _, _, reply in replies if not reply.failure]
    names = dict.fromkeys(name for fields in parsed for name in fields or () if name != score)
    field = file.choose_question(names) if 2 * sum(fields is not None for fields in parsed) > len(parsed) else None
    for place, custom_id, reply in replies:
        answer, confidence, failure = read_reply(
            reply, field or (file.label if json_fields(reply, file.label) else None), score
        )
        vote = None if failure else strip_decoration(answer)
        lines.append(AnswerLine(place, {"custom_id": custom_id}, file.path.stem, vote, failure, confidence))
    answer_lines = file.collect_lines(lines, "custom_id", ExportTraits(is_one_voter=True, has_replies=True))
    commonest = pd.Series(answer_lines.answers, dtype=object).value_counts().index
    return replace(answer_lines, answers=match_to_classes(answer_lines.answers, commonest)).as_export(
        format, file.missing, field or "the reply"
    )


def json_fields(reply: Reply, field: str | None = None) -> dict[str, Any] | None:
    """Return the flattened fields of a JSON reply, or None if the reply is not a JSON object.

    JSON among other text is accepted if it gives `field`, by default "label", exactly one value.
    """
    try:
        if isinstance(content := reply.without_reasoning, str):
            content = json.loads(fenced[1] if (fenced := _FENCED.search(content)) else content)
        return flattened(content) if isinstance(content, dict) else None
    except ValueError:
        candidates = [fields for fields in _objects_in(reply.without_reasoning) if (field or "label") in fields]
        return candidates[0] if len({as_text(fields[field or "label"]) for fields in candidates}) == 1 else None
    except RecursionError:
        return None


def _objects_in(text: str) -> Iterator[dict[str, Any]]:
    """Yield each outermost JSON object within a text, flattened."""
    end = 0
    for start in islice(re.finditer(r'\{\s*"', text), _MAX_OBJECTS):
        if start.start() >= end:
            with suppress(ValueError, RecursionError):
                content, end = json.JSONDecoder().raw_decode(text, start.start())
                yield flattened(content)


def _answer_probability(tokens: Sequence[tuple[bytes, float]], answer: str, field: str | None) -> float | None:
    """Return the joint probability of the tokens that spell the answer, or None if they are not found.

    The answer is sought after the JSON key of `field`, or else at its last occurrence in the text.
    """
    text, answer_bytes = b"".join(token for token, _ in tokens), answer.encode(errors="replace")
    key = f'"{str(field).rpartition(".")[2]}"'.encode(errors="replace")
    keys = list(re.finditer(re.escape(key) + rb"\s*:", text)) if field else []
    start = text.find(answer_bytes, keys[-1].end()) if keys else text.rfind(answer_bytes)
    if start < 0 or not answer:
        return None
    ends = np.cumsum([len(token) for token, _ in tokens])
    answer_logprobs = (
        logp
        for (token, logp), end in zip(tokens, ends, strict=True)
        if end > start and end - len(token) < start + len(answer_bytes)
    )
    return math.exp(min(sum(answer_logprobs), 0))
