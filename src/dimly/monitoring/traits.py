"""Describes the traits that can drift, as phrases that follow a share of the rows: "40% have no 'price'", say."""

import numpy as np

from dimly.errors import short_repr
from dimly.features.columns import Category
from dimly.monitoring.profile import (
    CONFIDENCE,
    DISTANCE,
    LENGTH,
    NUMBER,
    RARITY,
    THIRDS,
    THRESHOLD_OFFSETS,
    USUALNESS,
    DriftReference,
    ScoredRows,
)
from dimly.monitoring.reading import EMPTY
from dimly.monitoring.tokens import FIRST, hashes_of, tokens_of


def column_name(reference: DriftReference, position: int) -> str:
    """Return the name of the input column at a position, or "column N" if the columns have no names."""
    return reference.encoder.names[position] if reference.encoder.names else f"column {position}"


def describe_token(reference: DriftReference, seen: ScoredRows, j: int, wanted: int) -> str:
    """Describe the trait of having, in column `j`, the word or value with the hash `wanted`.

    The token is looked up in the new rows and in the model's vocabulary. One that is in neither is left unnamed.
    """
    is_text, column = j in seen.rows.words, short_repr(column_name(reference, j))
    new_tokens = (
        {word for text in seen.rows.words[j] for word in tokens_of(text)} if is_text else set(seen.rows.names[j])
    )
    levels = [
        name
        for reader in reference.encoder.others
        if isinstance(reader, Category) and reader.position == j
        for name in reader.levels
    ]
    candidates = [*new_tokens, *reference.familiarity.words.get(j, ()), *levels]
    matches = [candidates[i] for i in np.flatnonzero(hashes_of(candidates) == wanted)[:1]]
    if "text" not in reference.encoder.kinds and is_text:
        return f"have a number in {f'column {matches[0]}' if matches else 'a certain column'}"
    if is_text and matches and matches[0].startswith(FIRST):
        return f"begin {column} with {short_repr(matches[0].removeprefix(FIRST))}"
    if is_text:
        return f"have {f'the word {short_repr(matches[0])}' if matches else 'a certain word'} in {column}"
    return (
        f"have no {column}"
        if matches == [EMPTY]
        else f"have {short_repr(matches[0]) if matches else 'a value'} as {column}"
    )


def describe_missing(column: str, _: int) -> str:
    """Describe the trait of having a missing value in a column."""
    return f"have no {short_repr(column)}"


def describe_measure(
    reference: DriftReference, measure: str, j: int, column: str, cut: float, level: int, is_text: bool
) -> str:
    """Describe the trait of having a measure above the threshold `cut`, whose quantile level has the index `level`.

    `measure` and `j` are an entry of `Profile.measure_names`.
    """
    if measure == NUMBER and j < reference.encoder.n_dense_numbers:
        digits = _format_threshold(reference, j, cut, level)
        return f"have {column} above {digits}" if THRESHOLD_OFFSETS[level] > 0 else f"have {column} of {digits} or more"
    if measure == RARITY:
        many = f"over {cut:.0%} " if cut > 0.005 else ""
        return f"have {many}rare or new words in {column}" if is_text else f"have a rare or new {column}"
    if measure == USUALNESS:
        what = "words" if is_text else "a value"
        return f"have {what} in {column} typically seen in {np.exp(cut):,.0f} or more training rows"
    if measure == LENGTH:
        return f"have {max(np.floor(cut), 1):.0f} or more different words in {column}"
    return {
        NUMBER: f"are above a threshold in one encoded feature of {column}",
        DISTANCE: "have vectors far from the average",
        CONFIDENCE: f"get a confidence above {cut:.2f}",
    }[measure]


def describe_common_trait(reference: DriftReference, seen: ScoredRows, trait: int) -> str:
    """Describe the trait with a given index in `Profile.common_traits`."""
    profile = reference.profile
    number, third = divmod(trait, 3)
    if number >= profile.n_numbers:
        tokens = [(j, token) for j, hashes in profile.common_tokens.items() for token in hashes]
        return describe_token(reference, seen, *tokens[trait - 3 * profile.n_numbers])
    cuts = profile.cuts[:, profile.number_measures][:, number]
    low, high = (_format_threshold(reference, number, cuts[level], level) for level in THIRDS)
    span = (f"under {low}", f"of {low}" if low == high else f"from {low} to {high}", f"above {high}")[third]
    return f"have {short_repr(column_name(reference, reference.encoder.dense_positions[number]))} {span}"


def _format_threshold(reference: DriftReference, number: int, cut: float, level: int) -> str:
    """Format a numeric feature's threshold in the column's original units, to four significant digits."""
    value = round(reference.encoder.unscale(number, cut - THRESHOLD_OFFSETS[level]), 9)
    return np.format_float_positional(value, 4, fractional=False, trim="-")
