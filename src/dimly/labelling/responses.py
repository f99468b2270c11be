"""What to do with each response of a server. `RULES` is the one table of that, and the first rule that fits counts."""

import re
import time
from collections.abc import Container, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any, NamedTuple

from pydantic import ValidationError

from dimly.files.exports.openai import Completion, reply_in
from dimly.files.exports.replies import FAILED, REFUSED, Reply

TOO_LONG, REJECTED = "a text past the model's context", "a rejected request"
# These statuses stand for no response, for a server that was never reached, and for an error without a code.
NO_RESPONSE, UNREACHABLE, _BAD_GATEWAY = 0, 1, 502
# What a server may refuse, with the words for it in a refusal, in the order of giving it up.
OPTIONAL = {
    "logprobs": "logprob",
    "temperature": "temperature",
    "response_format": "response.?format|schema|grammar",
    "max_tokens": "max_completion_tokens",
}


class Action(Enum):
    USE = auto()
    WAIT = auto()
    RETRY = auto()
    SIMPLIFY = auto()
    SET_ASIDE = auto()
    STOP = auto()


class Response(NamedTuple):
    """`usage` has the tokens read and written, or None for each that is not stated. `reply` is None for an error."""

    status: int
    body: str
    retry_after: float | None = None
    reply: Reply | None = None
    usage: tuple[int | None, int | None] = (None, None)


class Rule(NamedTuple):
    """It fits a response with one of the `statuses` whose body has the `words`, and with any header that it needs.

    `outcome` is why a row is set aside, or the message with which a run stops.
    """

    statuses: Container[int]
    action: Action
    words: str = ""
    outcome: str = ""
    needs_retry_after: bool = False


_REFUSALS, _ERRORS = range(400, 500), range(400, 600)
_SPENT = "The quota or a spending limit at {host} is spent. Add credit, or raise the limit there. It says: {body}"
_KEY = "{host} {key_problem}. Put a valid one in the environment variable {variable}. It says: {body}"

# Each rule names its source. "Reported" means that users have quoted the response, and no provider's docs confirm it.
RULES = (
    Rule([200], Action.USE),
    Rule([UNREACHABLE], Action.STOP, outcome="{host} cannot be reached. Check the address, and that the server runs."),
    Rule(range(300, 400), Action.STOP, outcome="{host} redirects, which is never followed. Give the final address."),
    # HTTP's own meaning of the header. That OpenRouter sends it with a 402 that will pass is only reported.
    Rule([402, 429], Action.WAIT, needs_retry_after=True),
    # OpenRouter's docs give 403 for a text that is flagged. Azure's content filter answers 400 (reported).
    Rule([400, 403], Action.SET_ASIDE, "flagged|moderation|guardrail|content.?(filter|policy|management)", REFUSED),
    # OpenRouter's docs.
    Rule([402], Action.STOP, outcome=_SPENT),
    # Reported: OpenAI's 429 for a quota, Anthropic's 400 for credit or a usage limit, OpenRouter's 403 for a key limit.
    Rule(
        _REFUSALS,
        Action.STOP,
        "insufficient.?(quota|credit|balance|funds)|credit.?balance|(usage|key|spend|spending|budget|hard).?limit",
        _SPENT,
    ),
    # The openai package retries this status.
    Rule([429], Action.WAIT),
    Rule([401], Action.STOP, outcome=_KEY),
    # OpenRouter's docs, and llama.cpp's server when it is tried. The other wordings are reported.
    Rule([413], Action.SET_ASIDE, outcome=TOO_LONG),
    Rule(
        _ERRORS, Action.SET_ASIDE, "context.?(length|size|window)|too.long|too many tokens|input token count", TOO_LONG
    ),
    # Reported: OpenAI's 403 and Gemini's 400 for log-probabilities, and the 400 of reasoning models for a temperature.
    Rule(_ERRORS, Action.SIMPLIFY, "|".join(OPTIONAL.values())),
    Rule(
        [404, 405],
        Action.STOP,
        outcome="{host} has no model {model}, or no chat at this path, which often ends in /v1. It says: {body}",
    ),
    # The openai package retries these too.
    Rule([NO_RESPONSE, 408, 409, *range(500, 600)], Action.RETRY, outcome=FAILED),
)
# Until a request has worked, any other refusal may be of any option, or of the key. Afterwards it is of the row.
_UNTIL_IT_WORKS = (Rule([403], Action.STOP, outcome=_KEY),)
_OTHERWISE = Rule(range(1000), Action.SET_ASIDE, outcome=REJECTED)


def rule_for(response: Response, text: str, optional: list[str], has_worked: bool) -> tuple[Rule, list[str]]:
    """Return the rule for a response to a row's `text`, and which of the request's `optional` parts to give up."""
    # An error may quote the row, whose words say nothing of the error.
    body = response.body.replace(text, "") if len(text) > len("logprobs") else response.body
    named = [name for name in optional if re.search(OPTIONAL[name], body, re.I)]
    guesses = () if has_worked else (*[Rule(_REFUSALS, Action.SIMPLIFY)] * bool(optional), *_UNTIL_IT_WORKS)
    for rule in (*RULES, *guesses):
        fits = response.status in rule.statuses and re.search(rule.words, body, re.I)
        lacks_header = rule.needs_retry_after and response.retry_after is None
        if fits and not lacks_header and not (rule.action is Action.SIMPLIFY and rule.words and not named):
            return rule, named or optional[:1]
    return _OTHERWISE, []


def read_response(status: int, body: str, headers: Mapping[str, str]) -> Response:
    """Read a response. One with the status 200 and an error in place of a reply gets that error's own status."""
    response = Response(status, body, _seconds_in(headers.get("retry-after", "")))
    if status != 200:
        return response
    try:
        completion = Completion.model_validate_json(body)
    except ValidationError:
        return response._replace(status=_BAD_GATEWAY)
    reply, response = reply_in(completion), response._replace(usage=_tokens_in(getattr(completion, "usage", None)))
    errors = [
        error for part in (completion, *(completion.choices or ())[:1]) if (error := getattr(part, "error", None))
    ]
    if completion.choices and reply.failure != FAILED and (reply.content or not errors):
        return response._replace(reply=reply)
    codes = (error.get("code", 0) for error in errors if isinstance(error, dict))
    return response._replace(status=next((code for code in codes if code in _ERRORS), _BAD_GATEWAY))


def _tokens_in(usage: Any) -> tuple[int | None, int | None]:
    """Return the tokens read and written. Some servers count reasoning only in the total, or only in the details."""

    def count(table: Any, name: str) -> int | None:
        value = table.get(name) if isinstance(table, dict) else None
        return int(value) if isinstance(value, int | float) and 0 <= value < 1e12 else None

    read, written, total = (count(usage, f"{name}_tokens") for name in ("prompt", "completion", "total"))
    reasoning = count(usage.get("completion_tokens_details"), "reasoning_tokens") if isinstance(usage, dict) else None
    if written is not None and reasoning is not None and reasoning > written:
        written += reasoning
    written = written if total is None else max(written or 0, total - (read or 0))
    # No prompt is empty, so a server that gives 0 does not count.
    return (read, written) if read != 0 else (None, written or None)


def _seconds_in(retry_after: str) -> float | None:
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None
