"""Parse a server's responses, and decide what to do with each by the first matching entry in `RULES`."""

import re
import time
from collections.abc import Container, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any, NamedTuple

from pydantic import ValidationError

from dimly.files.exports.openai import Completion, reply_from_completion
from dimly.files.exports.replies import FAILED, REFUSED, Reply

# Reasons why a row got no answer.
TOO_LONG, REJECTED = "a text past the model's context", "a rejected request"
# These statuses stand for no response, for a server that was never reached, and for an error without a code.
NO_RESPONSE, UNREACHABLE, _BAD_GATEWAY = 0, 1, 502
# The request options that a server may reject, in the order they are dropped, with a regex for an error about each.
OPTIONAL = {
    "logprobs": "logprob",
    "temperature": "temperature",
    "response_format": "response.?format|schema|grammar",
    "max_tokens": "max_completion_tokens",
}


class Action(Enum):
    """What to do with a response.

    `USE` takes the reply. `WAIT` tries again after a rate limit, and `RETRY` after a fault. `SIMPLIFY` tries again with
    fewer options. `SKIP_ROW` gives up on this row, and `STOP` on the whole run.
    """

    USE = auto()
    WAIT = auto()
    RETRY = auto()
    SIMPLIFY = auto()
    SKIP_ROW = auto()
    STOP = auto()


class Response(NamedTuple):
    """A server's HTTP response, with the model's `reply`, which is None for an error.

    `usage` has the input and output token counts, each None if the server did not report it.
    """

    status: int
    body: str
    retry_after: float | None = None
    reply: Reply | None = None
    usage: tuple[int | None, int | None] = (None, None)


class Rule(NamedTuple):
    """A pattern of response, and the action to take for it.

    A response matches if its status is in `statuses`, its body matches the regex `words`, and it has a Retry-After
    header if `needs_retry_after`. `outcome` is the reason why a row is skipped, or the error message that stops the
    run.
    """

    statuses: Container[int]
    action: Action
    words: str = ""
    outcome: str = ""
    needs_retry_after: bool = False


_CLIENT_ERRORS, _ERRORS = range(400, 500), range(400, 600)
# Error messages, whose placeholders `ChatModel` fills in.
_QUOTA_MESSAGE = (
    "The quota or a spending limit at {host} is spent. Add credit, or raise the limit there. It says: {body}"
)
_KEY_MESSAGE = "{host} {key_problem}. Put a valid one in the environment variable {variable}. It says: {body}"

# Each rule names its source. "Reported" means that users have quoted the response, and no provider's docs confirm it.
RULES = (
    Rule([200], Action.USE),
    Rule([UNREACHABLE], Action.STOP, outcome="{host} cannot be reached. Check the address, and that the server runs."),
    Rule(range(300, 400), Action.STOP, outcome="{host} redirects, which is never followed. Give the final address."),
    # HTTP's own meaning of the header. That OpenRouter sends it with a 402 that will pass is only reported.
    Rule([402, 429], Action.WAIT, needs_retry_after=True),
    # OpenRouter's docs give 403 for a text that is flagged. Azure's content filter answers 400 (reported).
    Rule([400, 403], Action.SKIP_ROW, "flagged|moderation|guardrail|content.?(filter|policy|management)", REFUSED),
    # OpenRouter's docs.
    Rule([402], Action.STOP, outcome=_QUOTA_MESSAGE),
    # Reported: OpenAI's 429 for a quota, Anthropic's 400 for credit or a usage limit, OpenRouter's 403 for a key limit.
    Rule(
        _CLIENT_ERRORS,
        Action.STOP,
        "insufficient.?(quota|credit|balance|funds)|credit.?balance|(usage|key|spend|spending|budget|hard).?limit",
        _QUOTA_MESSAGE,
    ),
    # The openai package retries this status.
    Rule([429], Action.WAIT),
    Rule([401], Action.STOP, outcome=_KEY_MESSAGE),
    # OpenRouter's docs, and llama.cpp's server when it is tried. The other wordings are reported.
    Rule([413], Action.SKIP_ROW, outcome=TOO_LONG),
    Rule(
        _ERRORS, Action.SKIP_ROW, "context.?(length|size|window)|too.long|too many tokens|input token count", TOO_LONG
    ),
    # Reported: OpenAI's 403 and Gemini's 400 for log-probabilities, and the 400 of reasoning models for a temperature.
    Rule(_ERRORS, Action.SIMPLIFY, "|".join(OPTIONAL.values())),
    Rule(
        [404, 405],
        Action.STOP,
        outcome="{host} has no model {model}, or no chat API at this path, which often ends in /v1. It says: {body}",
    ),
    # The openai package retries these too.
    Rule([NO_RESPONSE, 408, 409, *range(500, 600)], Action.RETRY, outcome=FAILED),
)
# Until a request has succeeded, any other 4xx may be caused by an option or the key. After that, the row is blamed.
_UNTIL_IT_WORKS = (Rule([403], Action.STOP, outcome=_KEY_MESSAGE),)
_OTHERWISE = Rule(range(1000), Action.SKIP_ROW, outcome=REJECTED)


def match_rule(response: Response, text: str, optional: list[str], has_worked: bool) -> tuple[Rule, list[str]]:
    """Return the first rule that matches a response, and the request options to drop if its action is `SIMPLIFY`.

    `text` is the row's text, and `optional` lists the options that the request still has. `has_worked` says whether any
    request has succeeded.
    """
    # An error may quote the row's text, which must not match a rule's words.
    body = response.body.replace(text, "") if len(text) > len("logprobs") else response.body
    mentioned = [name for name in optional if re.search(OPTIONAL[name], body, re.I)]
    fallbacks = () if has_worked else (*[Rule(_CLIENT_ERRORS, Action.SIMPLIFY)] * bool(optional), *_UNTIL_IT_WORKS)
    for rule in (*RULES, *fallbacks):
        fits = response.status in rule.statuses and re.search(rule.words, body, re.I)
        lacks_header = rule.needs_retry_after and response.retry_after is None
        if fits and not lacks_header and not (rule.action is Action.SIMPLIFY and rule.words and not mentioned):
            return rule, mentioned or optional[:1]
    return _OTHERWISE, []


def read_response(status: int, body: str, headers: Mapping[str, str]) -> Response:
    """Parse an HTTP response into a `Response`.

    A 200 that carries an error instead of a reply gets that error's status, or 502 if there is no such status or the
    body is invalid.
    """
    response = Response(status, body, _parse_retry_after(headers.get("retry-after", "")))
    if status != 200:
        return response
    try:
        completion = Completion.model_validate_json(body)
    except ValidationError:
        return response._replace(status=_BAD_GATEWAY)
    reply, response = (
        reply_from_completion(completion),
        response._replace(usage=_parse_usage(getattr(completion, "usage", None))),
    )
    errors = [
        error for part in (completion, *(completion.choices or ())[:1]) if (error := getattr(part, "error", None))
    ]
    if completion.choices and reply.failure != FAILED and (reply.content or not errors):
        return response._replace(reply=reply)
    codes = (error.get("code", 0) for error in errors if isinstance(error, dict))
    return response._replace(status=next((code for code in codes if code in _ERRORS), _BAD_GATEWAY))


def _parse_usage(usage: Any) -> tuple[int | None, int | None]:
    """Return the input and output token counts in a response's `usage`, each None if it is not reported.

    Reasoning counts as output, although some servers report it only in the total or only in the details.
    """

    def count(table: Any, name: str) -> int | None:
        """Return a count of tokens from the response, if it is a valid number."""
        value = table.get(name) if isinstance(table, dict) else None
        return int(value) if isinstance(value, int | float) and 0 <= value < 1e12 else None

    n_input, n_output, total = (count(usage, f"{name}_tokens") for name in ("prompt", "completion", "total"))
    reasoning = count(usage.get("completion_tokens_details"), "reasoning_tokens") if isinstance(usage, dict) else None
    if n_output is not None and reasoning is not None and reasoning > n_output:
        n_output += reasoning
    n_output = n_output if total is None else max(n_output or 0, total - (n_input or 0))
    # No prompt is empty, so 0 input tokens means that the server does not count them.
    return (n_input, n_output) if n_input != 0 else (None, n_output or None)


def _parse_retry_after(retry_after: str) -> float | None:
    """Parse a Retry-After header, which is a number or a date, into seconds from now. Return None if invalid."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None
