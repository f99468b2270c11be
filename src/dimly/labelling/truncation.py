"""Detect prompts that a server silently truncated, from the token counts that it reports."""

from collections.abc import Sequence

import numpy as np

from dimly.arrays import Array
from dimly.errors import format_count, format_list

# The smallest plausible context window in tokens, and the most bytes per token that ordinary text has.
_MIN_CONTEXT, _MAX_BYTES_PER_TOKEN = 500, 6
# Complete prompts differ by less than these factors: in length, at the same token count, and in bytes per token.
_LENGTH_TOLERANCE, _DENSITY_TOLERANCE = 1.15, 1.5


def describe_truncation(names: Sequence[object]) -> str:
    """Return a warning that the prompts of the rows with these names were truncated, and what to do about it."""
    return (
        f"The server cut the prompts of {format_count(len(names), 'row')} to fit its context, so the model saw only "
        f"part of their text: {format_list(names, 8)}. Check them, or raise the context and ask under a changed prompt."
    )


def detect_truncation(lengths: Array, n_tokens: Array) -> Array:
    """Return a mask of the truncated prompts, from their lengths in bytes and the server's input token counts.

    The prompts with the highest token count were truncated if they clearly differ in length, or if one of them is far
    too long for that count.

    Examples
    --------
    >>> detect_truncation(np.array([900, 4000, 9000, 30_000]), np.array([220, 990, 2048, 2048])).tolist()
    [False, False, True, True]
    """
    if (max_count := n_tokens.max(initial=0)) < _MIN_CONTEXT:
        return np.zeros(len(lengths), dtype=bool)
    is_at_max = (n_tokens >= max_count - 1) & (lengths > max_count)
    is_below = (n_tokens < max_count - 1) & (n_tokens > 0)
    bytes_per_token = np.max(lengths[is_below] / n_tokens[is_below]) if is_below.any() else _MAX_BYTES_PER_TOKEN
    longest_complete = min(
        _LENGTH_TOLERANCE * lengths[is_at_max].min(initial=lengths.max()),
        _DENSITY_TOLERANCE * bytes_per_token * max_count,
    )
    return np.asarray(is_at_max & (lengths[is_at_max].max(initial=0) > longest_complete))
