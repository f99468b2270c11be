"""Texts cut into words."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain, count, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimly.arrays import Array

# Scripts without spaces mark no words, so each of their characters is one, and pairs make up for the rest.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
EMOJI = "\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff"
# A combining mark, such as an accent or a vowel sign. Python's patterns lack the class, so `splitter` writes it out.
MARK = r"\p{M}"
# These join or part letters inside a word, as in Persian and Sinhala.
_JOINER = rf"[\u200c\u200d](?=[^\W{UNSPACED}])"
LETTERS = rf"[^\W{UNSPACED}]+(?:(?:{MARK}|{_JOINER})[^\W{UNSPACED}]*)*|[{UNSPACED}]{MARK}*"
WORD = rf"{LETTERS}|[{EMOJI}]|[:;]-?[()]"


def splitter(word: str, text: str) -> Callable[[str], list[str]]:
    """Return a function that finds the words of the pattern `word`, in any part of `text`."""
    characters = () if text.isascii() else set(text)
    # A mark's whole block is looked up, so that texts of one script share a compiled pattern.
    blocks = frozenset(ord(letter) // 256 for letter in characters if unicodedata.category(letter)[0] == "M")
    return _compiled(word, blocks).findall


@lru_cache(maxsize=64)
def _compiled(word: str, blocks: frozenset[int]) -> re.Pattern[str]:
    characters = (chr(256 * block + place) for block in blocks for place in range(256))
    marks = "".join(letter for letter in characters if unicodedata.category(letter)[0] == "M")
    # The grave accent keeps the class from being empty.
    return re.compile(word.replace(MARK, f"[\u0300{marks}]"))


class Words(NamedTuple):
    """All the texts' words in order, in lower case, as places in `distinct`. `ends` are those of the texts."""

    numbers: Array
    ends: Array
    distinct: list[str]

    @classmethod
    def of(cls, texts: Iterable[str], word: str = WORD) -> "Words":
        """Split texts by the pattern `word`. It is slow, so it sees each distinct piece between spaces only once."""
        # Arrow takes no half of a surrogate pair, which is no letter in any case.
        lists = pc.ascii_split_whitespace(
            pa.array([text.encode(errors="replace") for text in texts], pa.large_string())
        )
        pieces, number = lists.flatten().dictionary_encode(), defaultdict[str, int](count().__next__)
        lowered = list(map(str.lower, pieces.dictionary.to_pylist()))
        if MARK in word:
            # An accent may be typed as part of its letter, or after it.
            lowered = [unicodedata.normalize("NFC", piece) for piece in lowered]
        inner = list(map(splitter(word, "".join(lowered)), lowered))
        numbers = np.fromiter(map(number.__getitem__, chain.from_iterable(inner)), np.int64)
        starts, which = np.cumsum([0, *map(len, inner)]), pieces.indices.to_numpy()
        ends = np.append(0, np.cumsum(sizes := np.diff(starts)[which]))
        places = np.arange(ends[-1]) + np.repeat(starts[which] - ends[:-1], sizes)
        return cls(numbers[places], ends[lists.offsets.to_numpy()], list(number))

    @property
    def rows(self) -> Array:
        return np.repeat(np.arange(len(self.ends) - 1), np.diff(self.ends))

    def by_text(self) -> Array:
        """A list for each text."""
        words = np.array(self.distinct, dtype=object)[self.numbers].tolist()
        return np.fromiter((words[start:end] for start, end in pairwise(self.ends.tolist())), object)
