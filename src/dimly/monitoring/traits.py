"""The traits of rows that can drift, in words that follow a share of the rows."""

import numpy as np

from dimly.errors import shown
from dimly.features.columns import Category
from dimly.monitoring.profile import (
    ASIDE,
    CONFIDENCE,
    DISTANCE,
    LENGTH,
    NUMBER,
    RARITY,
    THIRDS,
    USUALNESS,
    Reference,
    Seen,
)
from dimly.monitoring.reading import EMPTY
from dimly.monitoring.tokens import FIRST, hashes_of, tokens_of


def column_name(reference: Reference, position: int) -> str:
    return reference.encoder.names[position] if reference.encoder.names else f"column {position}"


def token_in_words(reference: Reference, seen: Seen, j: int, wanted: int) -> str:
    """Describe a word or value from its hash, by seeking it in the new rows and in the model's vocabulary."""
    is_text, column = j in seen.rows.words, shown(column_name(reference, j))
    own = {word for text in seen.rows.words[j] for word in tokens_of(text)} if is_text else set(seen.rows.names[j])
    levels = [
        name
        for one in reference.encoder.others
        if isinstance(one, Category) and one.position == j
        for name in one.levels
    ]
    known = [*own, *reference.familiarity.words.get(j, ()), *levels]
    found = [known[i] for i in np.flatnonzero(hashes_of(known) == wanted)[:1]]
    if "text" not in reference.encoder.kinds and is_text:
        return f"have a number in {f'column {found[0]}' if found else 'a certain column'}"
    if is_text and found and found[0].startswith(FIRST):
        return f"begin {column} with {shown(found[0].removeprefix(FIRST))}"
    if is_text:
        return f"have {f'the word {shown(found[0])}' if found else 'a certain word'} in {column}"
    return f"have no {column}" if found == [EMPTY] else f"have {shown(found[0]) if found else 'a value'} as {column}"


def gap_in_words(column: str, _: int) -> str:
    return f"have no {shown(column)}"


def measure_in_words(
    reference: Reference, measure: str, j: int, column: str, cut: float, level: int, is_text: bool
) -> str:
    if measure == NUMBER and j < reference.encoder.n_dense_numbers:
        digits = _cut_in_digits(reference, j, cut, level)
        return f"have {column} above {digits}" if ASIDE[level] > 0 else f"have {column} of {digits} or more"
    if measure == RARITY:
        many = f"over {cut:.0%} " if cut > 0.005 else ""
        return f"have {many}rare or new words in {column}" if is_text else f"have a rare or new {column}"
    if measure == USUALNESS:
        what = "words" if is_text else "a value"
        return f"have {what} in {column} that typically {np.exp(cut):,.0f} or more of the model's rows had"
    if measure == LENGTH:
        return f"have {max(np.floor(cut), 1):.0f} or more different words in {column}"
    return {
        NUMBER: f"lie on one side of the usual {column}",
        DISTANCE: "have vectors far from the average",
        CONFIDENCE: f"get a confidence above {cut:.2f}",
    }[measure]


def common_trait_in_words(reference: Reference, seen: Seen, trait: int) -> str:
    """Describe one of `Profile.common_traits`, by its number."""
    profile = reference.profile
    number, third = divmod(trait, 3)
    if number >= profile.n_numbers:
        tokens = [(j, token) for j, hashes in profile.common_tokens.items() for token in hashes]
        return token_in_words(reference, seen, *tokens[trait - 3 * profile.n_numbers])
    cuts = profile.cuts[:, profile.number_measures][:, number]
    low, high = (_cut_in_digits(reference, number, cuts[level], level) for level in THIRDS)
    span = (f"under {low}", f"of {low}" if low == high else f"from {low} to {high}", f"above {high}")[third]
    return f"have {shown(column_name(reference, reference.encoder.dense_positions[number]))} {span}"


def _cut_in_digits(reference: Reference, number: int, cut: float, level: int) -> str:
    value = round(reference.encoder.value_of(number, cut - ASIDE[level]), 9)
    return np.format_float_positional(value, 4, fractional=False, trim="-")
