"""Rows that would give each other's answer away, and so are held out together."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.preprocessing import normalize

from dimly.arrays import Array, Matrix
from dimly.models.neighbours import distinct_rows

# With fewer distinct rows, in number or as a share, equal rows are kinds, which no fold may lose whole.
_LEAST_DISTINCT, _LEAST_DISTINCT_SHARE = 30, 0.19
# So is one row that makes up more than this share of the table.
_MOST_REPEATS_SHARE = 0.05
# Texts with this cosine are near copies, which would flatter a held-out figure.
_NEAR = 0.7
# To save time they are sought by their rarer words, which must give this cosine.
_NEAR_BY_RARE_WORDS = 0.3
# To bound its time and memory, that search multiplies about so many pairs of words, in so many parts.
_PAIRS, _PARTS = 3e7, 8


def identical_rows(X: Matrix, are_items: bool, rng: np.random.Generator) -> Array | None:
    """For each row the first that is identical. None where no row repeats."""
    firsts, number = distinct_rows(getattr(X, "raw", X), rng)
    least = max(_LEAST_DISTINCT, 0 if are_items else _LEAST_DISTINCT_SHARE * len(number))
    return firsts_of(_without_kinds(number)) if least <= len(firsts) < len(number) else None


def near_copies(words: Matrix, checked: Array) -> Array | None:
    """A number that each of the `checked` rows shares with the texts that nearly repeat it."""
    words = sparse.csr_array(normalize(words))
    cost = np.prod([np.bincount(one.indices, minlength=words.shape[1]) for one in (words, words[checked])], axis=0)
    order = np.argsort(cost, kind="stable")
    rare, pairs = words[:, order[np.cumsum(cost[order]) <= _PAIRS]], []
    for part in np.array_split(checked, _PARTS):
        own, other = (rare[part] @ rare.T >= _NEAR_BY_RARE_WORDS).nonzero()
        is_near = (words[part[own]].multiply(words[other]).sum(axis=1) >= _NEAR) & (part[own] != other)
        pairs.append([part[own[is_near]], other[is_near]])
    links = np.hstack(pairs)
    return _without_kinds(_components(links, words.shape[0])) if links.size else None


def joined(one: Array | None, other: Array | None) -> Array | None:
    """For each row the first that either numbering ties it to."""
    ties = [[np.arange(len(each)), firsts_of(each)] for each in (one, other) if each is not None]
    return firsts_of(_components(np.hstack(ties), len(ties[0][0]))) if ties else None


def firsts_of(number: Array) -> Array:
    _, firsts, inverse = np.unique(number, return_index=True, return_inverse=True)
    return np.asarray(firsts[inverse])


def _components(links: Array, n_rows: int) -> Array:
    graph = sparse.csr_array((np.ones(links.shape[1]), tuple(links)), (n_rows, n_rows))
    return np.asarray(connected_components(graph, directed=False)[1])


def _without_kinds(number: Array) -> Array:
    is_a_kind = np.bincount(number)[number] > max(_MOST_REPEATS_SHARE * len(number), 2)
    return np.where(is_a_kind, len(number) + np.arange(len(number)), number)
