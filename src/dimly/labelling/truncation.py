"""Prompts that a server has cut without saying so, which shows only in the tokens that it counts."""

from collections.abc import Sequence

import numpy as np

from dimly.arrays import Array
from dimly.errors import counted, listed

# No context is shorter than this, and hardly any text has more bytes to a token than the second number.
_LEAST_CONTEXT, _MOST_BYTES_A_TOKEN = 500, 6
# Whole prompts with the same count differ less in length than this, and in bytes a token less than the second number.
_SAME_LENGTH, _SAME_DENSITY = 1.15, 1.5


def cut_in_words(names: Sequence[object]) -> str:
    """Say that the rows with these names were cut, and what to do."""
    return (
        f"The server cut the prompts of {counted(len(names), 'row')} to fit its context, so their answers rest on a "
        f"part: {listed(names, 8)}. Check them, or raise the context and ask under a changed prompt."
    )


def cut_prompts(lengths: Array, n_tokens: Array) -> Array:
    """Return which prompts were cut, from their bytes and the tokens that the server read.

    Those are the ones at the highest count, if prompts of clearly different lengths share it, or one is far too long.

    Examples
    --------
    >>> cut_prompts(np.array([900, 4000, 9000, 30_000]), np.array([220, 990, 2048, 2048])).tolist()
    [False, False, True, True]
    """
    if (most := n_tokens.max(initial=0)) < _LEAST_CONTEXT:
        return np.zeros(len(lengths), dtype=bool)
    is_at_most = (n_tokens >= most - 1) & (lengths > most)
    is_below = (n_tokens < most - 1) & (n_tokens > 0)
    density = np.max(lengths[is_below] / n_tokens[is_below]) if is_below.any() else _MOST_BYTES_A_TOKEN
    longest_whole = min(_SAME_LENGTH * lengths[is_at_most].min(initial=lengths.max()), _SAME_DENSITY * density * most)
    return np.asarray(is_at_most & (lengths[is_at_most].max(initial=0) > longest_whole))
