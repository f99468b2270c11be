"""Define the source of pairwise constraints: pairs of rows that have the same class, or different classes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components, shortest_path
from scipy.special import logit

from dimly.arrays import Array, first_true, safe_log, softmax_and_logsumexp
from dimly.errors import DimlyError, format_list, option, short_repr
from dimly.findings import Finding
from dimly.kinds.presence_terms import log_complement
from dimly.simplex.sets import Box, Points, SetBatch, stack_sets
from dimly.supervision.classes import Classes, Vocabulary
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups
from dimly.supervision.options import build_supervision, numbers_per_statement, source_description
from dimly.supervision.source import PRIOR_ERROR_LOG_ODDS, Beliefs, Source, Suspicion
from dimly.supervision.term import Members, Sums, Term, TermBuilder


class PairTerm(Term):
    """The loss `-log P(report)` for pairs of rows.

    `if_same` and `if_different` are each report's probability if the two rows' classes agree, and if they differ.
    """

    needs_local_members = True

    def __init__(self, if_same: Array, if_different: Array) -> None:
        self.logs = [safe_log(chance)[:, None] for chance in (if_same, if_different)]
        self.certain = (if_same == 0) | (if_different == 0)

    def _posterior_and_log_likelihood(self, members: Members) -> tuple[Array, Array]:
        """Return each member's posterior class probabilities, and the log-probability of its pair's report."""
        partner_logp = members.logp[:, :, ::-1]
        return softmax_and_logsumexp(
            members.logp + np.logaddexp(self.logs[0] + partner_logp, self.logs[1] + log_complement(partner_logp))
        )

    def solve(self, members: Members, temperature: float) -> tuple[Array, Sums]:
        """Return each pair's loss, with its members' posterior as the message."""
        posterior, logs = self._posterior_and_log_likelihood(members.gathered())
        return -logs[:, 0], (posterior.transpose(1, 0, 2),)

    @staticmethod
    def gradient(members: Members, *message: Array) -> Array:
        """Return the gradient in the members' log-probabilities, which is minus their posterior."""
        return -message[0].transpose(1, 0, 2)

    def posterior(self, members: Members) -> Array:
        """Return the rows' class probabilities, conditioned on their pairs."""
        return self._posterior_and_log_likelihood(members)[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Pairs(Source):
    """A source of pairwise constraints, in which each pair is a group of two rows.

    `same` marks the pairs that are said to share a class. `error` is the probability that each pair is wrong.
    """

    same: Array
    error: Array

    per_statement = ("same", "error")
    keeps_groups_whole = shows_shares = False

    @property
    def row_pairs(self) -> Array:
        """The row indices of the pairs, with shape (pairs, 2)."""
        assert self.groups is not None
        return np.asarray(self.groups.membership.indices.reshape(-1, 2))

    def allowed_sets(self) -> SetBatch:
        """Return the allowed means: one-hot for a `same` pair, and at most 0.5 in every class for the other pairs."""
        corners = Points(np.eye(len(self.classes)))
        halves = Box(np.zeros(len(self.classes)), 0.5)
        return stack_sets([corners if same else halves for same in self.same])

    def terms(self, row_counts: Array, unit: Array) -> Iterator[TermBuilder]:
        """Yield one `PairTerm` builder for all the pairs."""
        if_same = np.where(self.same, 1 - self.error, self.error)
        yield np.arange(len(self)), lambda i: PairTerm(if_same[i], 1 - if_same[i])

    def strata(self) -> Array:
        """Return whether each pair is a "same" pair, so that folds get both kinds."""
        return self.same

    def class_signatures(self) -> list[Array]:
        """Return no arrays, since pairs name no classes."""
        return []

    def findings(self, observed: Sequence[Source], has_balance: bool) -> list[Finding]:
        """Return the assumption that the pairs are right, or wrong at the stated rate."""
        correctness = "wrong at the stated error rate" if self.error.any() else "right"
        return [self.assumption_finding(f"the pairs in {short_repr(self.name)} are {correctness}.")]

    def assess_statements(self, beliefs: Beliefs) -> Suspicion:
        """Assess each pair by the out-of-fold probability that its two rows have the same class."""
        sums, squares = (beliefs.statement_sums(self, lambda logp, n=n: np.exp(n * logp)) for n in (1, 2))  # type: ignore[misc]
        # With p and q the two rows' probabilities, Σ p q = Σ ((p + q)² - p² - q²) / 2.
        agree = np.clip((sums**2 - squares).sum(axis=1) / 2, 1e-12, 1 - 1e-12)
        prior_odds = np.where(self.error > 0, logit(self.error.clip(1e-9)), PRIOR_ERROR_LOG_ODDS)
        odds = prior_odds + np.where(self.same, -1, 1) * logit(agree)
        given, likelier = (np.where(same, "same", "different").astype(object) for same in (self.same, agree > 0.5))
        reasons = [f"the two rows have the same class with probability {p:.1%}" for p in agree]
        return Suspicion(odds, given, likelier, reasons)


def pairs(
    same: Any = None,
    different: Any = None,
    *,
    n_rows: int,
    error: Any = 0,
    row_names: Any = None,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Create a source of must-link and cannot-link pairs: rows that have the same class, or different classes.

    Pairs can be used for clustering too.

    Parameters
    ----------
    same, different : Lists of pairs of row positions.
    n_rows : The number of rows in X.
    error : The share of the pairs that are wrong.
    row_names : Names that stand for the positions in messages.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.pairs(same=[(0, 1)], different=[(1, 2), (0, 3)], n_rows=4)
    Supervision(4 rows; pairs: 3 groups)
    """
    vocabulary = Vocabulary(source_description("pairs", name), classes)
    if not isinstance(n_rows, Integral) or n_rows < 2:
        raise DimlyError(f"{vocabulary.where}: n_rows={short_repr(n_rows)}. Give the number of rows in X.")
    parts = [
        _parse_pairs(given, n_rows, f"{vocabulary.where}: {key}")
        for key, given in (("same", same), ("different", different))
    ]
    ends = np.sort(np.vstack(parts), axis=1)
    if not len(ends):
        raise DimlyError(f"{vocabulary.where}: there is no pair. Give same= or different=, as in [(0, 1), (4, 7)].")
    names = (ends if row_names is None else np.asarray(row_names)[ends]).tolist()
    ids = pd.Series([f"{left} & {right}" for left, right in names])
    repeat_number = ids.groupby(ids).cumcount()
    groups = Groups(
        sparse.csr_array((np.ones(ends.size), ends.ravel(), 2 * np.arange(len(ends) + 1)), (len(ends), n_rows)),
        ids.where(repeat_number == 0, ids + " #" + (repeat_number + 1).astype(str)),
    )
    is_same = np.arange(len(ends)) < len(parts[0])
    source = Pairs(
        kind="pairs", name=name, classes=vocabulary.classes([]), groups=groups, same=is_same, error=np.zeros(len(ends))
    )
    if (twice := ends[:, 0] == ends[:, 1]).any():
        raise source.statement_error(first_true(twice), "the pair names one row twice. Remove it.")
    source = replace(source, error=numbers_per_statement(source, "error", error, None, most=0.5))
    check_pairs_consistent([source], np.full(n_rows, -1))
    return build_supervision(source, n_rows, None, weight, loss)


def _parse_pairs(given: Any, n_rows: int, where: str) -> Array:
    """Validate a list of pairs of row positions, and return it as an integer array of shape (pairs, 2)."""
    try:
        ends = np.asarray(
            [] if given is None else given if hasattr(given, "shape") else [list(pair) for pair in given], dtype=float
        )
    except (TypeError, ValueError):
        ends = np.zeros(1)
    if ends.size and (ends.ndim != 2 or ends.shape[1] != 2):
        raise DimlyError(f"{where} must list pairs of row positions, as in [(0, 1), (4, 7)].")
    ends = ends.reshape(-1, 2)
    if (wrong := ~((ends >= 0) & (ends < n_rows) & (ends % 1 == 0))).any():
        raise DimlyError(
            f"{where}, pair {first_true(wrong.any(axis=1))}: {ends[wrong][0]:g} is not a row. Give positions from 0 to "
            f"{n_rows - 1:,}."
        )
    return ends.astype(int)


def check_pairs_consistent(sources: Iterable[Source], known: Array) -> None:
    """Raise DimlyError if a chain of "same" pairs connects two rows that must have different classes.

    Two rows must differ if a "different" pair or their exact labels say so. Only pairs with no error rate count.
    `known` holds each row's class index, or -1.
    """
    certain = [
        source.select(np.flatnonzero((source.error == 0) & (source.weights > 0)))
        for source in sources
        if isinstance(source, Pairs)
    ]
    if not certain:
        return
    ends = np.vstack([source.row_pairs for source in certain])
    same = np.concatenate([source.same for source in certain])
    names = np.concatenate([source.groups.ids for source in certain if source.groups is not None])
    # Find the connected components of the "same" pairs, and any two rows within one that must differ.
    links = sparse.csr_array((np.ones(same.sum()), tuple(ends[same].T)), (len(known), len(known)))
    component = connected_components(links, directed=False)[1]
    labelled = np.flatnonzero(known >= 0)
    labelled = labelled[np.argsort(component[labelled], kind="stable")]
    label_conflicts = np.column_stack([labelled[:-1], labelled[1:]])[np.diff(known[labelled]) != 0]
    must_differ = np.vstack([ends[~same], label_conflicts])
    if not (broken := component[must_differ[:, 0]] == component[must_differ[:, 1]]).any():
        return
    # Trace the shortest chain between the first two such rows, for the message.
    start, row = must_differ[i := first_true(broken)]
    predecessor = shortest_path(links, directed=False, unweighted=True, indices=start, return_predecessors=True)[1]
    name_of = dict(zip(map(frozenset, ends[same].tolist()), names[same], strict=True))
    path = []
    while row != start:
        path.append(name_of[frozenset((row, row := predecessor[row]))])
    clash = (
        f"{short_repr(names[~same][i])} are different" if i < np.sum(~same) else "the exact labels at their ends differ"
    )
    raise DimlyError(
        f"The pairs contradict each other: {format_list(path[::-1], 8)} are the same, but {clash}. "
        f"Correct one, or allow for mistakes with {option('error', 0.05, 'pair-error')}."
    )
