"""`Objective`: the one seam between supervision and models. Scores in; loss, gradient and curvature out.

Scores and gradients are arrays of classes by rows. The loss is the weighted sum over statements.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self, TypeVar

import numpy as np

from dimly.arrays import TINY, Array, safe_log, softmax, split_by
from dimly.errors import DimlyError, check_choice
from dimly.objective.block import Block
from dimly.objective.mean_set import MeanInSet
from dimly.objective.padded_groups import Bags, GroupBatch, batches
from dimly.objective.paper_reading import (
    by_loss,
    likelihood_families,
    paper_statements,
    set_families,
    set_term,
    with_fit_weights,
)
from dimly.objective.pseudo_labels import RowPseudoLabels, pseudo_labels
from dimly.objective.row_evidence import RowEvidence
from dimly.objective.row_sources import RowSources
from dimly.parallel import thread_map
from dimly.simplex.losses import Log, ProperLoss, as_loss
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import PseudoLabels, RowLikelihood
from dimly.supervision.source import Channels, Source
from dimly.supervision.splitting import linked_rows
from dimly.supervision.term import Family

Principle = Literal["likelihood", "min_entropy"]
Result = TypeVar("Result")
# From this many blocks, a fit to one in so many saves more steps than it costs.
_MANY_BLOCKS, _SAMPLED_BLOCKS = 24, 8


@dataclass(frozen=True)
class Criterion:
    """How statements turn into losses.

    Under the likelihood, `unlabelled` sources count only with `entropy`, as the paper reads them.
    With `upper_bound` they pay their own entropy, which bounds the paper's loss from above.
    """

    principle: Principle = "likelihood"
    loss: ProperLoss = Log()  # noqa: RUF009 (immutable)
    entropy: bool = False
    upper_bound: bool = False

    @property
    def is_min_entropy(self) -> bool:
        return self.principle == "min_entropy"


LIKELIHOOD = Criterion()


def criterion_for(principle: str, loss: str | ProperLoss, sources: Iterable[Source]) -> Criterion:
    """`"auto"` is the likelihood while every loss is log loss, the statements' own included."""
    check_choice("principle", principle, ("auto", "likelihood", "min_entropy"))
    default = as_loss(loss)
    losses = [default, *(one for source in sources for one, _ in by_loss(source, default))]
    other = next((one for one in losses if one != Log()), None)
    if other is not None and principle == "likelihood":
        raise DimlyError(
            f"principle='likelihood' is for log loss only, not {type(other).__name__}. Use principle='min_entropy'."
        )
    return Criterion("min_entropy" if other is not None or principle == "min_entropy" else "likelihood", default)


def block_size(n_rows: int, n_classes: int) -> int:
    """Threads wait less for each other on larger blocks, where the table still has many of them."""
    cells = np.clip(n_rows * n_classes // (2 * _MANY_BLOCKS), 100_000, 200_000)
    return int(np.clip(cells // n_classes, 512, 32_768))


class Objective:
    """Evidence compiled into blocks of rows. It is a value: `at` and `with_channels` give another.

    A group lies within one block. A balance spans them all, and so takes two passes: sums, then gradient.
    Pairs would chain all rows together, so they get blocks of their own, whose rows are guests from the others.
    """

    def __init__(
        self,
        evidence: Evidence,
        criterion: Criterion = LIKELIHOOD,
        channels: Channels | None = None,
        rows_per_block: int | None = None,
        targets: Array | None = None,
    ) -> None:
        self.evidence, self.criterion, self.temperature = evidence, criterion, 1.0
        self.n_rows, self.n_classes = evidence.n_rows, len(evidence.classes)
        paper = criterion.is_min_entropy
        sources = list(self._weighted_sources())
        self._size = rows_per_block or block_size(self.n_rows, self.n_classes)
        self._is_whole = rows_per_block == self.n_rows
        self._make_blocks(sources, self._size)
        self.balances: list[tuple[MeanInSet, float]] = []
        # The sources whose statements became terms on groups.
        self.grouped: list[Source] = []
        for source in sources:
            if source.is_balance:
                loss = next(by_loss(source, criterion.loss))[0]
                self.balances.append((set_term(source, loss, anneals=paper), float(source.weights[0])))
            elif self._has_closed_form(source):
                self._place_as_faces(source)
            elif paper or not isinstance(source, RowLikelihood | PseudoLabels):
                self.grouped.append(source)
                self._place(source, self.families(source))
        targets = pseudo_labels(evidence) if targets is None and not paper else targets
        for block in self.blocks:
            block.targets = None if targets is None or block.of_guests else RowPseudoLabels(targets[block.rows])
        self.row_sources = RowSources(evidence.with_sources([]) if paper else evidence)
        self._evidence_by_block = list(self._by_block(self.row_sources.rows))
        self.has_guests = any(block.of_guests for block in self.blocks)
        self._read_rows(self.row_sources.featureless_channels() if channels is None else channels)

    def _weighted_sources(self) -> Iterator[Source]:
        paper = self.criterion.is_min_entropy
        for source in paper_statements(self.evidence) if paper else self.evidence.sources:
            if paper or source.is_balance:
                source = with_fit_weights(source, self.n_rows)
            if source.weights.any() and (paper or self.criterion.entropy or source.is_observed):
                yield source

    def _make_blocks(self, sources: list[Source], size: int) -> None:
        rows = np.flatnonzero(self.evidence.covered(sources))
        linked = linked_rows(sources, self.n_rows)[rows]
        sizes = np.bincount(linked)
        even_size = -(-len(rows) // max(round(len(rows) / size), 1))
        self.blocks = [
            Block(rows[part]) for part in split_by(((np.cumsum(sizes) - sizes) // max(even_size, 1))[linked])
        ]
        self.rows = rows
        self._block_of, self._position = np.zeros(self.n_rows, np.int32), np.zeros(self.n_rows, np.int32)
        for number, block in enumerate(self.blocks):
            self._block_of[block.rows] = number
            self._position[block.rows] = np.arange(len(block.rows))

    def _by_block(self, rows: Array) -> Iterator[tuple[int, Array]]:
        """The number of each block that holds some of these rows, with their positions in `rows`."""
        for part in split_by(self._block_of[rows]):
            yield self._block_of[rows[part[0]]], part

    def _is_read_as_sets(self, source: Source) -> bool:
        return self.criterion.is_min_entropy or not source.is_observed

    def _has_closed_form(self, source: Source) -> bool:
        """Under log loss, a face of the simplex has one."""
        if not self._is_read_as_sets(source) or (self.criterion.upper_bound and not source.is_observed):
            return False
        is_log = all(loss == Log() for loss, _ in by_loss(source, self.criterion.loss))
        return is_log and source.rows is not None and source.class_masks() is not None

    def _place_as_faces(self, source: Source) -> None:
        masks, own = np.asarray(source.class_masks()), np.asarray(source.rows)
        for number, part in self._by_block(own):
            logs = None if masks[part].all() else safe_log(masks[part].T).astype(np.float32, order="C")
            block = self.blocks[number]
            block.entropies.append(
                RowEvidence(self._position[own[part]], source.weights[part], logs, "cold", len(block.rows))
            )

    def families(self, source: Source) -> Iterable[Family]:
        if self._is_read_as_sets(source):
            upper_bound = self.criterion.upper_bound and not source.is_observed
            return set_families(source, self.criterion.loss, anneals=True, upper_bound=upper_bound)
        membership = source.membership(self.n_rows)
        unit = np.minimum.reduceat(membership.data == 1, membership.indptr[:-1])
        return likelihood_families(source, np.diff(membership.indptr), unit)

    def _place(self, source: Source, families: Iterable[Family]) -> None:
        membership, weights = source.membership(self.n_rows), source.weights
        block_of = self._block_of[source.first_rows(self.n_rows)]
        has_guests = not (source.ties_rows or self._is_whole)
        block_of = 2 * np.arange(len(source), dtype=np.int32) // np.int32(self._size) if has_guests else block_of
        for statements, build in families:
            counted = statements[weights[statements] > 0]
            for batch in batches(counted, block_of, np.diff(membership.indptr), self.n_classes):
                members = membership[batch]
                if has_guests:
                    rows, members.indices = np.unique(members.indices, return_inverse=True)
                    self.blocks.append(Block(rows, of_guests=True))
                else:
                    members.indices = self._position[members.indices]
                groups = self.blocks[-1 if has_guests else block_of[batch[0]]].groups
                groups.append(GroupBatch(build(batch), Bags(members), weights[batch], str(source.name), batch))

    def _read_rows(self, channels: Channels) -> None:
        self.channels, self.blocks = channels, list(self.blocks)
        log_evidence, self.contradicted = self.row_sources.log_evidence(channels)
        for number, part in self._evidence_by_block:
            rows, weights = self._position[self.row_sources.rows[part]], self.row_sources.weights[part]
            term = RowEvidence(rows, weights, log_evidence.take(part, axis=1), "hot", len(self.blocks[number].rows))
            self.blocks[number] = replace(self.blocks[number], likelihood=term)
        for number, block in enumerate(self.blocks if self.has_guests else ()):
            if block.of_guests:
                # A guest's own evidence conditions its pairs here, and is paid for at home.
                _, own, part = np.intersect1d(block.rows, self.row_sources.rows, True, return_indices=True)
                term = RowEvidence(own, np.zeros(len(own)), log_evidence.take(part, axis=1), "hot", len(block.rows))
                self.blocks[number] = replace(block, likelihood=term if len(own) else None)

    def with_channels(self, channels: Channels) -> Self:
        if channels is self.channels:
            return self
        other = copy(self)
        other._read_rows(channels)
        return other

    def at(self, temperature: float) -> Self:
        other = copy(self)
        other.temperature = temperature
        return other

    def sampled(self) -> Self | None:
        """Some of the blocks, where there are many and no term spans them. It serves only to find a start."""
        if len(self.blocks) < _MANY_BLOCKS or self.balances or self.has_guests:
            return None
        other = copy(self)
        other.blocks = self.blocks[::_SAMPLED_BLOCKS]
        other.rows = np.concatenate([block.rows for block in other.blocks])
        vars(other).pop("masses", None)
        return other

    def evaluate(
        self, scores_of: Callable[[int], Array], use_gradient: Callable[[int, Array], Result]
    ) -> tuple[float, list[Result]]:
        """The loss, block by block: `scores_of` a block's number, then `use_gradient` while its rows are in cache."""
        numbers, value, mean_slope = range(len(self.blocks)), 0.0, None
        if self.balances:
            kept = thread_map(scores_of, numbers)
            scores_of = kept.__getitem__
            at_home = [scores for scores, block in zip(kept, self.blocks, strict=True) if not block.of_guests]
            sums = np.sum(thread_map(lambda scores: softmax(scores).sum(axis=1, dtype=float), at_home), axis=0)
            value, mean_slope = self.balance_loss(sums, self.n_rows)

        def one_block(number: int) -> tuple[float, Result]:
            loss, gradient = self.blocks[number].evaluate(scores_of(number), self.temperature, mean_slope)
            return loss, use_gradient(number, gradient)

        results = thread_map(one_block, numbers)
        return value + sum(loss for loss, _ in results), [result for _, result in results]

    def balance_loss(self, sums: Array, n_rows: float) -> tuple[float, Array]:
        """The balances' loss from the sum of probabilities over some rows, and its derivative in that sum."""
        value, slope = 0.0, np.zeros(self.n_classes)
        for term, weight in self.balances:
            losses, log_slope, _ = term.of_means(sums[None] / n_rows, self.temperature)
            value = value + weight * float(losses[0])
            slope = slope + weight * log_slope[0] / np.maximum(sums, TINY)
        return value, slope

    def __call__(self, scores: Array) -> tuple[float, Array]:
        """The loss and its gradient, from the scores of all rows."""
        gradient = np.zeros_like(scores)

        value, parts = self.evaluate(lambda number: scores.take(self.blocks[number].rows, axis=1), lambda _, part: part)
        for block, part in zip(self.blocks, parts, strict=True):
            gradient[:, block.selector] += part
        return value, gradient

    def curvature(self, scores: Array) -> Array:
        """A positive stand-in for the diagonal of the Hessian: that of exact labels of the same weight."""
        eta = softmax(scores)
        return np.asarray(self.masses[0] * np.maximum(eta * (1 - eta), 1e-6))

    @cached_property
    def masses(self) -> tuple[Array, Array]:
        """`Block.masses` for all rows."""
        mass, share = both = np.zeros((2, self.n_rows))
        for block in self.blocks:
            both[:, block.rows] += block.masses()
        return mass + sum(weight for _, weight in self.balances) / self.n_rows, share

    @property
    def total_masses(self) -> tuple[float, float]:
        return float(self.masses[0].sum()), float(self.masses[1].sum())

    @property
    def batches(self) -> list[GroupBatch]:
        return [batch for block in self.blocks for batch in block.groups]

    @property
    def is_convex(self) -> bool:
        """Whether every statement is an exact label, so that the start does not matter."""
        return not (self.has_ambiguous_rows or any(block.groups or block.entropies for block in self.blocks))

    @property
    def has_ambiguous_rows(self) -> bool:
        """Whether a hot start changes anything."""
        return any(block.likelihood is not None and not block.likelihood.is_exact for block in self.blocks)
