"""Which columns a language model is sent. By default that is the main text alone."""

import re
from collections.abc import Callable, Mapping, Sequence

import pandas as pd

from dimly.arrays import Array
from dimly.checking.events import Voter
from dimly.checking.history import History
from dimly.errors import DimlyError, listed, worded

# By name, the cells of each column of free text.
Texts = Mapping[str, Sequence[str | None] | Array]
_PERSONAL = re.compile(
    r"(?:^|[\W_])(?:phone|tel|mobile|address|street|account|iban|e?mail|name)(?:[\W_](?:no|nr|num|number|name))?$", re.I
)
# A few cells show what a column holds.
_SAMPLE = 500
# A name or an address has at most about so many words, and they are mostly capitalised or numbers.
_FEW_WORDS, _MOSTLY = 10, 0.6


def chosen_voter(
    prompts: Sequence[Callable[[list[str]], Voter]], texts: Texts, named: list[str], history: History, where: str
) -> Voter:
    """Return the voter to ask: with the `named` columns, or those that it was recorded with, or else the main text.

    Each of `prompts` makes the voter for some columns. The first has today's class names, and the others earlier ones.
    """
    recorded = [voter.columns for voter in reversed(history.voters.values()) if {*voter.columns} <= texts.keys()]
    for columns in [named] if named else recorded:
        for voter in (make(columns) for make in prompts):
            if voter.id in history.voters:
                return voter
    return prompts[0](named or [main_text(texts, where)])


def main_text(columns: Texts, where: str) -> str:
    """Return the one column of free text that is no name, number or address. Where that is unclear, refuse."""
    fix = worded("List those to send in X.attrs['text'].", "Name each one to send with --text.")
    if not columns:
        raise DimlyError(f"{where} has no column of free text to send. {fix}")
    candidates = [name for name, cells in columns.items() if not _looks_personal(name, cells)]
    if len(candidates) != 1:
        problem = "could each be the main text" if candidates else "may hold names, numbers or addresses"
        raise DimlyError(f"In {where}, {listed(candidates or columns)} {problem}, so nothing was sent. {fix}")
    return candidates[0]


def _looks_personal(name: str, cells: Sequence[str | None] | Array) -> bool:
    filled = pd.Series(cells, dtype=object).dropna()
    words = filled.iloc[:: 1 + len(filled) // _SAMPLE].astype(str).str.split()
    if not len(words) or words.map(len).mean() > _FEW_WORDS:
        return False
    initials = words.explode().dropna().astype(str).str[0]
    is_plain_word = initials.str.isalpha() & ~initials.str.isupper()
    # A headline is capitalised too, but seldom has a number or a list of parts.
    has_fields = words.map(lambda cell: any(word.strip("+(#")[:1].isdigit() or word[-1] in ",;" for word in cell))
    is_like_a_name = words.map(len).mean() <= 3
    is_like_a_record = 1 - is_plain_word.mean() > _MOSTLY and (is_like_a_name or has_fields.mean() > _MOSTLY)
    starts_with_a_number = words.map(lambda own: bool(own) and own[0][0].isdigit()).mean() > 0.9
    return bool(_PERSONAL.search(name) or is_like_a_record or starts_with_a_number)
