"""Pairs of rows that have the same class, or different ones."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components, shortest_path
from scipy.special import logit

from dimly.arrays import Array, first, normalise_logs, safe_log
from dimly.errors import DimlyError, listed, option, shown
from dimly.findings import Finding
from dimly.kinds.presence_terms import log_complement
from dimly.simplex.sets import Box, Points, SetBatch, stack
from dimly.supervision.classes import Classes, Vocabulary
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups
from dimly.supervision.options import finish, numbers_for, place
from dimly.supervision.source import BLUNDER_ODDS, Beliefs, Source, Suspicion
from dimly.supervision.term import Family, Members, Sums, Term


class PairTerm(Term):
    """`-log P(report)`, from its chances if the two rows' classes agree, and if they differ."""

    gathers = True

    def __init__(self, if_same: Array, if_different: Array) -> None:
        self.logs = [safe_log(chance)[:, None] for chance in (if_same, if_different)]
        self.certain = (if_same == 0) | (if_different == 0)

    def _joint(self, members: Members) -> tuple[Array, Array]:
        """Each member's posterior, and the report's log-probability."""
        other = members.logp[:, :, ::-1]
        return normalise_logs(members.logp + np.logaddexp(self.logs[0] + other, self.logs[1] + log_complement(other)))

    def solve(self, members: Members, temperature: float) -> tuple[Array, Sums]:
        posterior, logs = self._joint(members.gathered())
        return -logs[:, 0], (posterior.transpose(1, 0, 2),)

    @staticmethod
    def gradient(members: Members, *message: Array) -> Array:
        return -message[0].transpose(1, 0, 2)

    def posterior(self, members: Members) -> Array:
        return self._joint(members)[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Pairs(Source):
    """`error` is the chance that a pair is wrong."""

    same: Array
    error: Array

    per_statement = ("same", "error")
    ties_rows = shows_shares = False

    @property
    def ends(self) -> Array:
        assert self.groups is not None
        return np.asarray(self.groups.membership.indices.reshape(-1, 2))

    def allowed_sets(self) -> SetBatch:
        """The pair's mean is one class; or no class has more than half of it."""
        corners = Points(np.eye(len(self.classes)))
        halves = Box(np.zeros(len(self.classes)), 0.5)
        return stack([corners if same else halves for same in self.same])

    def terms(self, row_counts: Array, unit: Array) -> Iterator[Family]:
        if_same = np.where(self.same, 1 - self.error, self.error)
        yield np.arange(len(self)), lambda i: PairTerm(if_same[i], 1 - if_same[i])

    def strata(self) -> Array:
        return self.same

    def by_class(self) -> list[Array]:
        return []

    def findings(self, observed: Sequence[Source], has_balance: bool) -> list[Finding]:
        right = "wrong as often as given" if self.error.any() else "right"
        return [self.assumes(f"the pairs in {shown(self.name)} are {right}.")]

    def suspicion(self, beliefs: Beliefs) -> Suspicion:
        sums, squares = (beliefs.sums(self, lambda logp, n=n: np.exp(n * logp)) for n in (1, 2))  # type: ignore[misc]
        agree = np.clip((sums**2 - squares).sum(axis=1) / 2, 1e-12, 1 - 1e-12)
        odds = np.where(self.error > 0, logit(self.error.clip(1e-9)), BLUNDER_ODDS) + np.where(
            self.same, -1, 1
        ) * logit(agree)
        given, likelier = (np.where(same, "same", "different").astype(object) for same in (self.same, agree > 0.5))
        return Suspicion(odds, given, likelier, [f"their rows have one class with a chance of {p:.1%}" for p in agree])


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
    """Pairs of rows that have the same class, or different ones. They serve clustering too.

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
    vocabulary = Vocabulary(place("pairs", name), classes)
    if not isinstance(n_rows, Integral) or n_rows < 2:
        raise DimlyError(f"{vocabulary.where}: n_rows={shown(n_rows)}. Give the number of rows in X.")
    parts = [
        _positions(given, n_rows, f"{vocabulary.where}: {key}")
        for key, given in (("same", same), ("different", different))
    ]
    ends = np.sort(np.vstack(parts), axis=1)
    if not len(ends):
        raise DimlyError(f"{vocabulary.where}: there is no pair. Give same= or different=, as in [(0, 1), (4, 7)].")
    names = (ends if row_names is None else np.asarray(row_names)[ends]).tolist()
    ids = pd.Series([f"{one} & {other}" for one, other in names])
    again = ids.groupby(ids).cumcount()
    groups = Groups(
        sparse.csr_array((np.ones(ends.size), ends.ravel(), 2 * np.arange(len(ends) + 1)), (len(ends), n_rows)),
        ids.where(again == 0, ids + " #" + (again + 1).astype(str)),
    )
    flags = np.arange(len(ends)) < len(parts[0])
    source = Pairs(
        kind="pairs", name=name, classes=vocabulary.classes([]), groups=groups, same=flags, error=np.zeros(len(ends))
    )
    if (twice := ends[:, 0] == ends[:, 1]).any():
        raise source.refusal(first(twice), "the pair names one row twice. Remove it.")
    source = replace(source, error=numbers_for(source, "error", error, None, most=0.5))
    refuse_broken_chains([source], np.full(n_rows, -1))
    return finish(source, n_rows, None, weight, loss)


def _positions(given: Any, n_rows: int, where: str) -> Array:
    try:
        ends = np.asarray(
            [] if given is None else given if hasattr(given, "shape") else [list(one) for one in given], dtype=float
        )
    except (TypeError, ValueError):
        ends = np.zeros(1)
    if ends.size and (ends.ndim != 2 or ends.shape[1] != 2):
        raise DimlyError(f"{where} must list pairs of row positions, as in [(0, 1), (4, 7)].")
    ends = ends.reshape(-1, 2)
    if (wrong := ~((ends >= 0) & (ends < n_rows) & (ends % 1 == 0))).any():
        raise DimlyError(
            f"{where}, pair {first(wrong.any(axis=1))}: {ends[wrong][0]:g} is no row. Give positions from 0 to "
            f"{n_rows - 1:,}."
        )
    return ends.astype(int)


def refuse_broken_chains(sources: Iterable[Source], known: Array) -> None:
    """Raise where certain pairs tie together two rows that a pair, or their `known` classes, set apart."""
    certain = [
        one.select(np.flatnonzero((one.error == 0) & (one.weights > 0))) for one in sources if isinstance(one, Pairs)
    ]
    if not certain:
        return
    ends = np.vstack([one.ends for one in certain])
    same = np.concatenate([one.same for one in certain])
    names = np.concatenate([one.groups.ids for one in certain if one.groups is not None])
    links = sparse.csr_array((np.ones(same.sum()), tuple(ends[same].T)), (len(known), len(known)))
    chain = connected_components(links, directed=False)[1]
    labelled = np.flatnonzero(known >= 0)
    labelled = labelled[np.argsort(chain[labelled], kind="stable")]
    unlike = np.column_stack([labelled[:-1], labelled[1:]])[np.diff(known[labelled]) != 0]
    apart = np.vstack([ends[~same], unlike])
    if not (broken := chain[apart[:, 0]] == chain[apart[:, 1]]).any():
        return
    start, row = apart[i := first(broken)]
    before = shortest_path(links, directed=False, unweighted=True, indices=start, return_predecessors=True)[1]
    name_of = dict(zip(map(frozenset, ends[same].tolist()), names[same], strict=True))
    path = []
    while row != start:
        path.append(name_of[frozenset((row, row := before[row]))])
    clash = f"{shown(names[~same][i])} are different" if i < np.sum(~same) else "the exact labels at their ends differ"
    raise DimlyError(
        f"The pairs contradict each other: {listed(path[::-1], 8)} are the same, but {clash}. "
        f"Correct one, or allow for mistakes with {option('error', 0.05, 'pair-error')}."
    )
