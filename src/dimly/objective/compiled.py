"""Compile the evidence into `Objective`, the loss function that every model minimises.

Scores and gradients are arrays of classes by rows. The loss is the weighted sum over statements.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self, TypeVar

import numpy as np

from dimly.arrays import TINY, Array, indices_by_key, safe_log, softmax
from dimly.errors import DimlyError, check_choice
from dimly.objective.block import Block
from dimly.objective.mean_set import MeanInSet
from dimly.objective.padded_groups import GroupBatch, PaddedGroups, batch_by_size
from dimly.objective.paper_reading import (
    likelihood_families,
    min_entropy_sources,
    set_families,
    set_term,
    statements_by_loss,
    with_default_weights,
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
from dimly.supervision.term import TermBuilder

Principle = Literal["likelihood", "min_entropy"]
Result = TypeVar("Result")
# With at least `_MANY_BLOCKS` blocks, a first fit to one block in `_SAMPLED_BLOCKS` saves more time than it costs.
_MANY_BLOCKS, _SAMPLED_BLOCKS = 24, 8


@dataclass(frozen=True)
class Criterion:
    """The settings that turn statements into losses.

    Under the likelihood principle, unlabelled rows count only if `entropy` is set, and then have the paper's
    minimum-entropy loss. With `upper_bound`, their loss is instead the entropy of their predicted probabilities, which
    bounds the paper's loss from above.
    """

    principle: Principle = "likelihood"
    loss: ProperLoss = Log()  # noqa: RUF009 (immutable)
    entropy: bool = False
    upper_bound: bool = False

    @property
    def is_min_entropy(self) -> bool:
        """Whether the principle is the paper's minimum entropy, and not the likelihood."""
        return self.principle == "min_entropy"


LIKELIHOOD = Criterion()


def criterion_for(principle: str, loss: str | ProperLoss, sources: Iterable[Source]) -> Criterion:
    """Return the `Criterion` for the user's `principle` and `loss` parameters.

    "auto" means the likelihood if every loss, including those set on single statements, is log loss. Otherwise it means
    minimum entropy.
    """
    check_choice("principle", principle, ("auto", "likelihood", "min_entropy"))
    default = as_loss(loss)
    losses = [default, *(source_loss for source in sources for source_loss, _ in statements_by_loss(source, default))]
    other_loss = next((candidate for candidate in losses if candidate != Log()), None)
    if other_loss is not None and principle == "likelihood":
        raise DimlyError(
            f"principle='likelihood' is for log loss only, not {type(other_loss).__name__}. "
            "Use principle='min_entropy'."
        )
    return Criterion("min_entropy" if other_loss is not None or principle == "min_entropy" else "likelihood", default)


def block_size(n_rows: int, n_classes: int) -> int:
    """Return the target number of rows in a block.

    Large tables get larger blocks: threads then wait less for each other, and there are still many blocks.
    """
    cells = np.clip(n_rows * n_classes // (2 * _MANY_BLOCKS), 100_000, 200_000)
    return int(np.clip(cells // n_classes, 512, 32_768))


class Objective:
    """The total loss of the evidence, as a function of the rows' class scores.

    The evidence is compiled into blocks of rows. Treat an objective as immutable: `at_temperature` and `with_channels`
    return modified copies.

    A group lies within one block. A balance spans all blocks, and so takes two passes: sums, then gradient. Pairs would
    chain all rows into one block, so they get extra blocks, whose rows ("guests") also belong to ordinary blocks.
    """

    def __init__(
        self,
        evidence: Evidence,
        criterion: Criterion = LIKELIHOOD,
        channels: Channels | None = None,
        rows_per_block: int | None = None,
        targets: Array | None = None,
    ) -> None:
        """Split the rows into blocks, and add each source's loss terms to the blocks.

        `channels` are the sources' noise models, by default estimated from their agreement alone. `targets` are
        weighted pseudo-labels of shape (n_rows, n_classes), by default computed from the evidence.
        """
        self.evidence, self.criterion, self.temperature = evidence, criterion, 1.0
        self.n_rows, self.n_classes = evidence.n_rows, len(evidence.classes)
        is_min_entropy = criterion.is_min_entropy
        sources = list(self._weighted_sources())
        self._rows_per_block = rows_per_block or block_size(self.n_rows, self.n_classes)
        self._is_single_block = rows_per_block == self.n_rows
        self._make_blocks(sources, self._rows_per_block)
        self.balances: list[tuple[MeanInSet, float]] = []
        # The sources whose statements became terms on groups.
        self.grouped: list[Source] = []
        for source in sources:
            if source.is_balance:
                loss = next(statements_by_loss(source, criterion.loss))[0]
                self.balances.append((set_term(source, loss, anneals=is_min_entropy), float(source.weights[0])))
            elif self._has_closed_form(source):
                self._add_closed_form_terms(source)
            elif is_min_entropy or not isinstance(source, RowLikelihood | PseudoLabels):
                self.grouped.append(source)
                self._add_group_terms(source, self.term_families(source))
        targets = pseudo_labels(evidence) if targets is None and not is_min_entropy else targets
        for block in self.blocks:
            block.targets = None if targets is None or block.is_pair_block else RowPseudoLabels(targets[block.rows])
        self.row_sources = RowSources(evidence.with_sources([]) if is_min_entropy else evidence)
        self._evidence_by_block = list(self._by_block(self.row_sources.rows))
        self.has_pair_blocks = any(block.is_pair_block for block in self.blocks)
        self._set_channels(self.row_sources.channels_from_agreement() if channels is None else channels)

    def _weighted_sources(self) -> Iterator[Source]:
        """Yield the sources that count under the criterion, with their default weights filled in."""
        is_min_entropy = self.criterion.is_min_entropy
        for source in min_entropy_sources(self.evidence) if is_min_entropy else self.evidence.sources:
            if is_min_entropy or source.is_balance:
                source = with_default_weights(source, self.n_rows)
            if source.weights.any() and (is_min_entropy or self.criterion.entropy or source.is_observed):
                yield source

    def _make_blocks(self, sources: list[Source], size: int) -> None:
        """Split the rows that the sources cover into blocks of about `size` rows, keeping linked rows together."""
        rows = np.flatnonzero(self.evidence.covered(sources))
        linked = linked_rows(sources, self.n_rows)[rows]
        sizes = np.bincount(linked)
        even_size = -(-len(rows) // max(round(len(rows) / size), 1))
        self.blocks = [
            Block(rows[part]) for part in indices_by_key(((np.cumsum(sizes) - sizes) // max(even_size, 1))[linked])
        ]
        self.rows = rows
        self._block_of, self._position = np.zeros(self.n_rows, np.int32), np.zeros(self.n_rows, np.int32)
        for number, block in enumerate(self.blocks):
            self._block_of[block.rows] = number
            self._position[block.rows] = np.arange(len(block.rows))

    def _by_block(self, rows: Array) -> Iterator[tuple[int, Array]]:
        """Yield the number of each block that holds some of `rows`, with those rows' positions in `rows`."""
        for part in indices_by_key(self._block_of[rows]):
            yield self._block_of[rows[part[0]]], part

    def _is_read_as_sets(self, source: Source) -> bool:
        """Return whether a source's loss comes from its sets of allowed distributions, not from a likelihood."""
        return self.criterion.is_min_entropy or not source.is_observed

    def _has_closed_form(self, source: Source) -> bool:
        """Return whether a source's set-based loss has a closed form.

        This is so under log loss, where each statement allows a subset of the classes for a single row.
        """
        if not self._is_read_as_sets(source) or (self.criterion.upper_bound and not source.is_observed):
            return False
        is_log = all(loss == Log() for loss, _ in statements_by_loss(source, self.criterion.loss))
        return is_log and source.rows is not None and source.class_masks() is not None

    def _add_closed_form_terms(self, source: Source) -> None:
        """Add to the blocks the closed-form terms of a source that allows each row a subset of the classes."""
        masks, rows = np.asarray(source.class_masks()), np.asarray(source.rows)
        for number, part in self._by_block(rows):
            log_masks = None if masks[part].all() else safe_log(masks[part].T).astype(np.float32, order="C")
            block = self.blocks[number]
            block.entropies.append(
                RowEvidence(self._position[rows[part]], source.weights[part], log_masks, "cold", len(block.rows))
            )

    def term_families(self, source: Source) -> Iterable[TermBuilder]:
        """Return a source's statements grouped by kind of loss term, each group with a function that builds it."""
        if self._is_read_as_sets(source):
            upper_bound = self.criterion.upper_bound and not source.is_observed
            return set_families(source, self.criterion.loss, anneals=True, upper_bound=upper_bound)
        membership = source.membership(self.n_rows)
        has_unit_memberships = np.minimum.reduceat(membership.data == 1, membership.indptr[:-1])
        return likelihood_families(source, np.diff(membership.indptr), has_unit_memberships)

    def _add_group_terms(self, source: Source, families: Iterable[TermBuilder]) -> None:
        """Add a source's group terms to the blocks, in padded batches. Pairs get new blocks."""
        membership, weights = source.membership(self.n_rows), source.weights
        block_of = self._block_of[source.first_rows(self.n_rows)]
        has_guests = not (source.keeps_groups_whole or self._is_single_block)
        block_of = (
            2 * np.arange(len(source), dtype=np.int32) // np.int32(self._rows_per_block) if has_guests else block_of
        )
        for statements, build in families:
            weighted = statements[weights[statements] > 0]
            for batch in batch_by_size(weighted, block_of, np.diff(membership.indptr), self.n_classes):
                members = membership[batch]
                if has_guests:
                    rows, members.indices = np.unique(members.indices, return_inverse=True)
                    self.blocks.append(Block(rows, is_pair_block=True))
                else:
                    members.indices = self._position[members.indices]
                groups = self.blocks[-1 if has_guests else block_of[batch[0]]].groups
                groups.append(GroupBatch(build(batch), PaddedGroups(members), weights[batch], str(source.name), batch))

    def _set_channels(self, channels: Channels) -> None:
        """Set the noise models, and rebuild each block's single-row likelihood term from them."""
        self.channels, self.blocks = channels, list(self.blocks)
        log_evidence, self.contradicted = self.row_sources.log_evidence(channels)
        for number, part in self._evidence_by_block:
            rows, weights = self._position[self.row_sources.rows[part]], self.row_sources.weights[part]
            term = RowEvidence(rows, weights, log_evidence.take(part, axis=1), "hot", len(self.blocks[number].rows))
            self.blocks[number] = replace(self.blocks[number], likelihood=term)
        for number, block in enumerate(self.blocks if self.has_pair_blocks else ()):
            if block.is_pair_block:
                # Single-row evidence conditions the pairs here, at weight 0: ordinary blocks count its loss.
                _, positions, part = np.intersect1d(block.rows, self.row_sources.rows, True, return_indices=True)
                term = RowEvidence(
                    positions, np.zeros(len(positions)), log_evidence.take(part, axis=1), "hot", len(block.rows)
                )
                self.blocks[number] = replace(block, likelihood=term if len(positions) else None)

    def with_channels(self, channels: Channels) -> Self:
        """Return the objective with other noise models for its sources."""
        if channels is self.channels:
            return self
        other = copy(self)
        other._set_channels(channels)
        return other

    def at_temperature(self, temperature: float) -> Self:
        """Return a copy of the objective at another annealing temperature."""
        other = copy(self)
        other.temperature = temperature
        return other

    def subsample(self) -> Self | None:
        """Return the objective on a subset of its blocks, for finding a starting point cheaply.

        Returns None if there are few blocks, or if a balance or pairs span them.
        """
        if len(self.blocks) < _MANY_BLOCKS or self.balances or self.has_pair_blocks:
            return None
        other = copy(self)
        other.blocks = self.blocks[::_SAMPLED_BLOCKS]
        other.rows = np.concatenate([block.rows for block in other.blocks])
        vars(other).pop("masses", None)
        return other

    def evaluate(
        self, scores_of: Callable[[int], Array], use_gradient: Callable[[int, Array], Result]
    ) -> tuple[float, list[Result]]:
        """Return the total loss and each block's result of `use_gradient`, computing the blocks in parallel.

        `scores_of(number)` must return the scores of a block. `use_gradient(number, gradient)` is called with that
        block's gradient while its rows are still in the cache.
        """
        numbers, value, mean_slope = range(len(self.blocks)), 0.0, None
        if self.balances:
            block_scores = thread_map(scores_of, numbers)
            scores_of = block_scores.__getitem__
            ordinary_scores = [
                scores for scores, block in zip(block_scores, self.blocks, strict=True) if not block.is_pair_block
            ]
            sums = np.sum(thread_map(lambda scores: softmax(scores).sum(axis=1, dtype=float), ordinary_scores), axis=0)
            value, mean_slope = self.balance_loss(sums, self.n_rows)

        def evaluate_block(number: int) -> tuple[float, Result]:
            """Return one block's loss, and the result of passing its gradient to `use_gradient`."""
            loss, gradient = self.blocks[number].evaluate(scores_of(number), self.temperature, mean_slope)
            return loss, use_gradient(number, gradient)

        results = thread_map(evaluate_block, numbers)
        return value + sum(loss for loss, _ in results), [result for _, result in results]

    def balance_loss(self, sums: Array, n_rows: float) -> tuple[float, Array]:
        """Return the balances' loss and its derivative in `sums`, the class probabilities summed over `n_rows` rows."""
        value, slope = 0.0, np.zeros(self.n_classes)
        for term, weight in self.balances:
            losses, log_slope, _ = term.loss_at_means(sums[None] / n_rows, self.temperature)
            value = value + weight * float(losses[0])
            slope = slope + weight * log_slope[0] / np.maximum(sums, TINY)
        return value, slope

    def __call__(self, scores: Array) -> tuple[float, Array]:
        """Return the loss and its gradient for scores of shape (n_classes, n_rows)."""
        gradient = np.zeros_like(scores)

        value, parts = self.evaluate(lambda number: scores.take(self.blocks[number].rows, axis=1), lambda _, part: part)
        for block, part in zip(self.blocks, parts, strict=True):
            gradient[:, block.selector] += part
        return value, gradient

    def curvature(self, scores: Array) -> Array:
        """Return a positive approximation to the Hessian's diagonal: that of exact labels of the same weight."""
        eta = softmax(scores)
        return np.asarray(self.masses[0] * np.maximum(eta * (1 - eta), 1e-6))

    @cached_property
    def masses(self) -> tuple[Array, Array]:
        """Each row's curvature weight, including the balances, and its share of the statements' weight."""
        mass, share = both = np.zeros((2, self.n_rows))
        for block in self.blocks:
            both[:, block.rows] += block.masses()
        return mass + sum(weight for _, weight in self.balances) / self.n_rows, share

    @property
    def total_masses(self) -> tuple[float, float]:
        """The curvature weight and the statements' weight, each summed over all rows."""
        return float(self.masses[0].sum()), float(self.masses[1].sum())

    @property
    def batches(self) -> list[GroupBatch]:
        """The group batches of all blocks."""
        return [batch for block in self.blocks for batch in block.groups]

    @property
    def is_convex(self) -> bool:
        """Whether the blocks hold only exact labels and pseudo-labels, so that the starting point does not matter."""
        return not (self.has_ambiguous_rows or any(block.groups or block.entropies for block in self.blocks))

    @property
    def has_ambiguous_rows(self) -> bool:
        """Whether any row's likelihood is not an exact label, so that a temperature above 1 changes the loss."""
        return any(block.likelihood is not None and not block.likelihood.is_exact for block in self.blocks)
