"""Tokenise texts into words, in any script."""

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

# Scripts that have no spaces between words. Each character counts as a word, and bigrams capture longer words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
EMOJI = "\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff"
# A combining mark, such as an accent or a vowel sign. Python's patterns lack the class, so `word_finder` writes it out.
MARK = r"\p{M}"
# Zero-width joiners and non-joiners, which occur inside words in Persian and Sinhala.
_JOINER = rf"[\u200c\u200d](?=[^\W{UNSPACED}])"
LETTERS = rf"[^\W{UNSPACED}]+(?:(?:{MARK}|{_JOINER})[^\W{UNSPACED}]*)*|[{UNSPACED}]{MARK}*"
# A word is a run of letters or digits, an emoji, or an emoticon such as ":-)".
WORD = rf"{LETTERS}|[{EMOJI}]|[:;]-?[()]"


def word_finder(word: str, text: str) -> Callable[[str], list[str]]:
    """Return a function that lists the words in a string, by the regular expression `word`.

    The function knows only the combining marks of the scripts in `text`, so use it on `text` or its parts.
    """
    characters = () if text.isascii() else set(text)
    # A mark's whole block is looked up, so that texts of one script share a compiled pattern.
    blocks = frozenset(ord(letter) // 256 for letter in characters if unicodedata.category(letter)[0] == "M")
    return _compile_pattern(word, blocks).findall


@lru_cache(maxsize=64)
def _compile_pattern(word: str, blocks: frozenset[int]) -> re.Pattern[str]:
    """Compile the pattern `word`, with `MARK` replaced by the combining marks in these blocks of 256 code points."""
    characters = (chr(256 * block + place) for block in blocks for place in range(256))
    marks = "".join(letter for letter in characters if unicodedata.category(letter)[0] == "M")
    # The grave accent keeps the class from being empty.
    return re.compile(word.replace(MARK, f"[\u0300{marks}]"))


class Words(NamedTuple):
    """The lower-case words of many texts, in one flat array.

    Attributes
    ----------
    numbers : The index in `distinct` of every word, text after text.
    ends : The boundaries of the texts: text i has the words `numbers[ends[i] : ends[i + 1]]`.
    distinct : The vocabulary.
    """

    numbers: Array
    ends: Array
    distinct: list[str]

    @classmethod
    def of(cls, texts: Iterable[str], word: str = WORD) -> "Words":
        """Tokenise texts by the regular expression `word`.

        The expression is slow, so the texts are first split at whitespace, and each distinct piece is tokenised only
        once.
        """
        # Lone surrogates are replaced, because Arrow rejects them. They are not letters anyway.
        lists = pc.ascii_split_whitespace(
            pa.array([text.encode(errors="replace") for text in texts], pa.large_string())
        )
        pieces, number = lists.flatten().dictionary_encode(), defaultdict[str, int](count().__next__)
        lowered = list(map(str.lower, pieces.dictionary.to_pylist()))
        if MARK in word:
            # An accent may be typed as part of its letter, or after it.
            lowered = [unicodedata.normalize("NFC", piece) for piece in lowered]
        piece_words = list(map(word_finder(word, "".join(lowered)), lowered))
        numbers = np.fromiter(map(number.__getitem__, chain.from_iterable(piece_words)), np.int64)
        # Expand the words of the distinct pieces to every occurrence of those pieces.
        starts, piece_index = np.cumsum([0, *map(len, piece_words)]), pieces.indices.to_numpy()
        ends = np.append(0, np.cumsum(sizes := np.diff(starts)[piece_index]))
        positions = np.arange(ends[-1]) + np.repeat(starts[piece_index] - ends[:-1], sizes)
        return cls(numbers[positions], ends[lists.offsets.to_numpy()], list(number))

    @property
    def rows(self) -> Array:
        """The index of the text that each word is in."""
        return np.repeat(np.arange(len(self.ends) - 1), np.diff(self.ends))

    def by_text(self) -> Array:
        """Return an object array with each text's list of words."""
        words = np.array(self.distinct, dtype=object)[self.numbers].tolist()
        return np.fromiter((words[start:end] for start, end in pairwise(self.ends.tolist())), object)
