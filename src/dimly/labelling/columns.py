"""Choose which columns to send to a language model. The default is the main text column alone."""

import re
from collections.abc import Callable, Mapping, Sequence

import pandas as pd

from dimly.arrays import Array
from dimly.checking.events import Voter
from dimly.checking.history import History
from dimly.errors import DimlyError, format_list, python_or_cli

# The cells of each free-text column, by column name.
Texts = Mapping[str, Sequence[str | None] | Array]
# Column names that suggest personal data.
_PERSONAL_NAMES = re.compile(
    r"(?:^|[\W_])(?:phone|tel|mobile|address|street|account|iban|e?mail|name)(?:[\W_](?:no|nr|num|number|name))?$", re.I
)
# The most cells of a column that are inspected.
_SAMPLE_SIZE = 500
# Names and addresses average at most _FEW_WORDS words, of which over the share _MOSTLY are capitalised or numbers.
_FEW_WORDS, _MOSTLY = 10, 0.6


def choose_voter(
    prompts: Sequence[Callable[[list[str]], Voter]], texts: Texts, named: list[str], history: History, where: str
) -> Voter:
    """Return the voter to ask, reusing a recorded one where possible.

    It is sent the `named` columns, or else the columns that it was recorded with, or else the main text. Each of
    `prompts` builds a voter for a list of columns. The first uses the current class names, and the others earlier
    names. `where` names the data in errors.
    """
    recorded = [voter.columns for voter in reversed(history.voters.values()) if {*voter.columns} <= texts.keys()]
    for columns in [named] if named else recorded:
        for voter in (make(columns) for make in prompts):
            if voter.id in history.voters:
                return voter
    return prompts[0](named or [main_text_column(texts, where)])


def main_text_column(columns: Texts, where: str) -> str:
    """Return the only free-text column that does not look like personal data, such as names or addresses.

    Raise DimlyError unless there is exactly one.
    """
    fix = python_or_cli("List those to send in X.attrs['text'].", "Name each one to send with --text.")
    if not columns:
        raise DimlyError(f"{where} has no column of free text to send. {fix}")
    candidates = [name for name, cells in columns.items() if not _looks_personal(name, cells)]
    if len(candidates) != 1:
        problem = "could each be the main text" if candidates else "may hold names, numbers or addresses"
        raise DimlyError(f"In {where}, {format_list(candidates or columns)} {problem}, so nothing was sent. {fix}")
    return candidates[0]


def _looks_personal(name: str, cells: Sequence[str | None] | Array) -> bool:
    """Return whether a column of short texts seems to hold personal data, judged by its name and its cells."""
    filled = pd.Series(cells, dtype=object).dropna()
    words = filled.iloc[:: 1 + len(filled) // _SAMPLE_SIZE].astype(str).str.split()
    if not len(words) or words.map(len).mean() > _FEW_WORDS:
        return False
    initials = words.explode().dropna().astype(str).str[0]
    is_plain_word = initials.str.isalpha() & ~initials.str.isupper()
    # A headline is capitalised too, but seldom has a number or a list of parts.
    has_fields = words.map(lambda cell: any(word.strip("+(#")[:1].isdigit() or word[-1] in ",;" for word in cell))
    is_like_a_name = words.map(len).mean() <= 3
    is_like_a_record = 1 - is_plain_word.mean() > _MOSTLY and (is_like_a_name or has_fields.mean() > _MOSTLY)
    starts_with_a_number = words.map(lambda cell: bool(cell) and cell[0][0].isdigit()).mean() > 0.9
    return bool(_PERSONAL_NAMES.search(name) or is_like_a_record or starts_with_a_number)
