"""Find duplicate and near-duplicate rows, which must be held out together so that no label leaks."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.preprocessing import normalize

from dimly.arrays import Array, Matrix
from dimly.models.neighbours import distinct_rows

# With fewer distinct rows, in number or as a share, equal rows are categories, which must not be held out whole.
_MIN_DISTINCT, _MIN_DISTINCT_SHARE = 30, 0.19
# A row whose duplicates make up more than this share of the table is a category too.
_MAX_GROUP_SHARE = 0.05
# The cosine similarity from which texts are near duplicates, which would inflate a held-out accuracy.
_NEAR_COSINE = 0.7
# To save time, candidates are found by their rarer words alone, which must contribute this much similarity.
_RARE_WORD_COSINE = 0.3
# To bound that search's time and memory: the most word products that it computes, and its number of batches.
_MAX_PRODUCTS, _N_BATCHES = 3e7, 8


def identical_rows(X: Matrix, are_items: bool, rng: np.random.Generator) -> Array | None:
    """Return for each row the position of the first identical row, or None if no rows need to be held out together.

    That is so where no row repeats, or where there are so few distinct rows that they act as categories. A row that
    repeats very often is also a category, and points to itself. `are_items` says that the rows are texts or images.
    """
    firsts, group_of_row = distinct_rows(getattr(X, "raw", X), rng)
    min_distinct = max(_MIN_DISTINCT, 0 if are_items else _MIN_DISTINCT_SHARE * len(group_of_row))
    return (
        first_row_of_group(_split_large_groups(group_of_row))
        if min_distinct <= len(firsts) < len(group_of_row)
        else None
    )


def near_duplicate_groups(words: Matrix, checked: Array) -> Array | None:
    """Return a group id for each row, which ties each `checked` row to its near-duplicate texts.

    `words` has the rows' word features. Candidate pairs are found by their rare words, and confirmed by cosine
    similarity on all words. Return None if there is no such pair.
    """
    words = sparse.csr_array(normalize(words))
    cost = np.prod(
        [np.bincount(matrix.indices, minlength=words.shape[1]) for matrix in (words, words[checked])], axis=0
    )
    order = np.argsort(cost, kind="stable")
    rare, pairs = words[:, order[np.cumsum(cost[order]) <= _MAX_PRODUCTS]], []
    for part in np.array_split(checked, _N_BATCHES):
        in_part, candidate = (rare[part] @ rare.T >= _RARE_WORD_COSINE).nonzero()
        is_near = (words[part[in_part]].multiply(words[candidate]).sum(axis=1) >= _NEAR_COSINE) & (
            part[in_part] != candidate
        )
        pairs.append([part[in_part[is_near]], candidate[is_near]])
    links = np.hstack(pairs)
    return _split_large_groups(_components(links, words.shape[0])) if links.size else None


def merge_groupings(first: Array | None, second: Array | None) -> Array | None:
    """Merge two groupings of the rows, and return for each row the position of the first row in its merged group.

    A grouping is a group id for each row, or None. Return None if both are None.
    """
    ties = [
        [np.arange(len(grouping)), first_row_of_group(grouping)] for grouping in (first, second) if grouping is not None
    ]
    return first_row_of_group(_components(np.hstack(ties), len(ties[0][0]))) if ties else None


def first_row_of_group(group_of_row: Array) -> Array:
    """Return for each row the position of the first row with the same group id."""
    _, firsts, inverse = np.unique(group_of_row, return_index=True, return_inverse=True)
    return np.asarray(firsts[inverse])


def _components(links: Array, n_rows: int) -> Array:
    """Return each row's connected component, given the edges `links` of shape (2, n_edges)."""
    graph = sparse.csr_array((np.ones(links.shape[1]), tuple(links)), (n_rows, n_rows))
    return np.asarray(connected_components(graph, directed=False)[1])


def _split_large_groups(group_of_row: Array) -> Array:
    """Return the group ids with every very large group split into single rows, since it acts as a category."""
    is_in_large_group = np.bincount(group_of_row)[group_of_row] > max(_MAX_GROUP_SHARE * len(group_of_row), 2)
    return np.where(is_in_large_group, len(group_of_row) + np.arange(len(group_of_row)), group_of_row)
