"""Texts cut into words."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, count, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimly.arrays import Array

# Scripts without spaces mark no words, so each of their characters is one, and pairs make up for the rest.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
EMOJI = "\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff"
WORD = rf"[^\W{UNSPACED}]+|[{UNSPACED}{EMOJI}]|[:;]-?[()]"


class Words(NamedTuple):
    """All the texts' words in order, in lower case, as places in `distinct`. `ends` are those of the texts."""

    numbers: Array
    ends: Array
    distinct: list[str]

    @classmethod
    def of(cls, texts: Iterable[str], word: str = WORD) -> "Words":
        """No word holds a space, so the slow pattern need see each piece between spaces only once."""
        # Arrow takes no half of a surrogate pair, which is no letter in any case.
        lists = pc.ascii_split_whitespace(
            pa.array([text.encode(errors="replace") for text in texts], pa.large_string())
        )
        pieces, number = lists.flatten().dictionary_encode(), defaultdict[str, int](count().__next__)
        inner = list(map(re.compile(word).findall, map(str.lower, pieces.dictionary.to_pylist())))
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
