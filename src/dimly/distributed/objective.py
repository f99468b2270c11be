"""Evaluate the objective over partitions.

The workers compute the loss of the statements within each partition. The driver solves the groups that span partitions,
with the usual terms, from sums that the workers send.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.distributed import partition
from dimly.distributed.cluster import run_all
from dimly.distributed.layout import Layout
from dimly.distributed.partition import EvidenceSummary, SpanningPart, Step
from dimly.models.products import Linear
from dimly.objective.compiled import LIKELIHOOD, Objective
from dimly.objective.padded_groups import batch_by_size
from dimly.objective.paper_reading import likelihood_families
from dimly.objective.row_sources import RowSources
from dimly.supervision.source import Channels, Source, Statistics
from dimly.supervision.term import Members, Sums, Term


@dataclass(frozen=True)
class SpanningBatch:
    """A batch of groups that span several partitions, with their loss term, weights and sizes.

    `present` maps a partition's number to the groups that have members in that partition.
    """

    term: Term
    weights: Array
    sizes: Array
    present: dict[int, Array]


class Placement:
    """The assignment of each group statement to the partition that holds all its rows, or else to the driver.

    For each partition, `whole` has the statements that lie within it, and `shares` has its part in each batch of
    `spanning`. The driver solves those batches, which include any balance.
    """

    def __init__(self, layout: Layout) -> None:
        self.whole: list[list[tuple[str, Source]]] = [[] for _ in layout.sizes]
        self.shares: list[dict[int, SpanningPart]] = [{} for _ in layout.sizes]
        self.spanning: list[SpanningBatch] = []
        for column, source, members in zip(layout.columns, layout.sources, layout.members, strict=False):
            self._assign(column, source, members)
        # The remaining sources are balances, each of which is one group of all rows.
        for source in layout.sources[len(layout.columns) :]:
            for _, build in likelihood_families(source, np.ones(1), np.ones(1, dtype=bool)):
                term = build(np.zeros(1, dtype=int))
                n_rows = np.array([float(layout.n_rows)])
                for shares in self.shares:
                    shares[len(self.spanning)] = SpanningPart(None, None, np.ones(1), term.conditioned)
                present = dict.fromkeys(range(len(layout.sizes)), np.zeros(1, dtype=int))
                self.spanning.append(
                    SpanningBatch(term, n_rows if source.weight is None else source.weight, n_rows, present)
                )

    def _assign(self, column: str, source: Source, members: list[Any]) -> None:
        """Assign one source's statements. `members` has each partition's row counts by group id."""
        assert source.groups is not None
        ids = source.groups.ids
        counts_by_partition = [
            pd.Series(counts.to_numpy(), ids.get_indexer(counts.index)).drop(-1, errors="ignore") for counts in members
        ]
        row_counts = pd.concat(counts_by_partition).groupby(level=0).sum().to_numpy()
        spans = np.ones(len(ids), dtype=bool)
        for whole, counts in zip(self.whole, counts_by_partition, strict=True):
            contained = np.sort(counts.index[counts.to_numpy() == row_counts[counts.index]])
            spans[contained] = False
            whole.append((column, source.select(contained)))
        people_per_row = source.sizes / row_counts
        for statements, build in likelihood_families(source, row_counts, people_per_row == 1):
            chosen = statements[spans[statements] & (source.weights[statements] > 0)]
            for batch in batch_by_size(chosen, np.zeros(len(ids), dtype=int), row_counts, len(source.classes)):
                term, present, filled = build(batch), {}, np.zeros(len(batch), dtype=int)
                for number, counts in enumerate(counts_by_partition):
                    local_counts = counts.reindex(batch, fill_value=0).to_numpy()
                    if local_counts.any():
                        present[number] = groups = np.flatnonzero(local_counts)
                        slots = (
                            (filled[groups], int(row_counts[batch].max())) if term.needs_local_members else (None, None)
                        )
                        self.shares[number][len(self.spanning)] = SpanningPart(
                            column, ids[batch[groups]], people_per_row[batch[groups]], term.conditioned, *slots
                        )
                        filled += local_counts
                self.spanning.append(SpanningBatch(term, source.weights[batch], source.sizes[batch], present))


class _PartitionedMembers(Members):
    """The members of a batch of groups that span partitions, reached through tasks on the workers."""

    is_local = False

    def __init__(self, objective: "PartitionedObjective", step: Step, batch: int, groups: Array) -> None:
        self.objective, self.step, self.batch, self.groups = objective, step, batch, groups

    def subset(self, groups: Array) -> Members:
        """Return the members of some of the groups."""
        return _PartitionedMembers(self.objective, self.step, self.batch, self.groups[groups])

    def total(self, function: Callable[..., Sums], *by_group: Array) -> Sums:
        """Run `function` on each partition's members, and add up the results by group."""
        calls, places = [], []
        for number, present in self.objective.spanning[self.batch].present.items():
            _, in_batch, in_partition = np.intersect1d(self.groups, present, assume_unique=True, return_indices=True)
            if len(in_batch):
                group_arguments = (values[in_batch] for values in by_group)
                calls.append(
                    (self.objective.plans[number], self.step, self.batch, in_partition, function, *group_arguments)
                )
                places.append(in_batch)
        parts = run_all(self.objective.client, partition.member_sums, calls)
        totals = tuple(np.zeros((len(self.groups), *sums.shape[1:])) for sums in parts[0])
        for in_batch, part in zip(places, parts, strict=True):
            for total, sums in zip(totals, part, strict=True):
                total[in_batch] += sums
        return totals

    def gathered(self) -> Members:
        """Fetch the members' log-probabilities and memberships from the workers."""
        logp, weights = self.total(partition.padded_members)
        return Members(np.ascontiguousarray(logp.transpose(1, 0, 2)), weights)


class _PartitionedRowSources(RowSources):
    """EM for the noise models, from statistics that are summed over the partitions.

    A linear model is passed in place of the rows' log-probabilities, which the workers compute from it.
    """

    def __init__(self, objective: "PartitionedObjective", width: int) -> None:
        super().__init__(objective.evidence)
        self.objective, self.width, self.has_learnt_channels = objective, width, bool(self._learnt)

    def has_second_opinions(self) -> bool:
        """Return whether the single-row sources have more than one voter in all."""
        return sum(len(source.voters) for source in self.sources) > 1

    @cached_property
    def majority_statistics(self) -> Statistics:
        """The majority vote's sufficient statistics, summed over the partitions."""
        return _sum_statistics(summary.statistics for summary in self.objective.summaries)

    @cached_property
    def vote_counts(self) -> Array:
        """The number of all votes, and of votes on rows with several, summed over the partitions."""
        return np.asarray(np.sum([summary.vote_counts for summary in self.objective.summaries], axis=0))

    def e_step(self, channels: Channels, logp: Array | Linear) -> tuple[Statistics, Array]:
        """Run the E step on every partition, and sum the results. `logp` is a linear model or the log class prior."""
        model = logp if isinstance(logp, Linear) else Linear(np.zeros((len(logp), self.width)), logp[:, 0])
        parts = self.objective.map_partitions(partition.e_step, channels, model)
        return _sum_statistics(statistics for statistics, _ in parts), np.sum([totals for _, totals in parts], axis=0)


class PartitionedObjective(Objective):
    """An objective whose blocks are on the workers.

    It implements only the parts of `Objective` that the training schedule and the linear model use.
    """

    def __init__(
        self, client: Any, plans: list[Any], layout: Layout, spanning: list[SpanningBatch], width: int
    ) -> None:
        self.client, self.plans, self.spanning = client, plans, spanning
        self.n_rows, self.n_classes = layout.n_rows, len(layout.classes)
        self.criterion, self.temperature = LIKELIHOOD, 1.0
        self.summaries: list[EvidenceSummary] = self.map_partitions(partition.summarise_evidence)
        self.evidence = self.summaries[0].evidence
        self.row_sources = _PartitionedRowSources(self, width)
        self.channels = self.row_sources.channels_from_agreement()

    def map_partitions(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Run `function(plan, *arguments)` for every partition, and return the results in order."""
        return run_all(self.client, function, ((plan, *arguments) for plan in self.plans))

    def _set_channels(self, channels: Channels) -> None:
        """Store the noise models. The workers receive them with each step."""
        self.channels = channels

    def subsample(self) -> None:
        """Return None, since a partitioned objective is never subsampled."""
        return None

    @property
    def has_ambiguous_rows(self) -> bool:
        """Whether any partition has a row with a weak label, such as a vote or a set of candidates."""
        return any(summary.has_ambiguous_rows for summary in self.summaries)

    @property
    def is_convex(self) -> bool:
        """Whether every partition's objective is convex, and no statement spans partitions."""
        return all(summary.is_convex for summary in self.summaries) and not self.spanning

    @property
    def total_masses(self) -> tuple[float, float]:
        """The curvature weight and the statements' weight, summed over the partitions and the spanning groups."""
        mass, information = np.sum([summary.masses for summary in self.summaries], axis=0)
        mass += sum(
            batch.weights @ (batch.sizes if batch.term.counts_members else np.ones(len(batch.sizes)))
            for batch in self.spanning
        )
        return float(mass), float(
            information + sum(batch.weights.sum() for batch in self.spanning if len(batch.sizes) > 1)
        )

    def loss_and_gradient(self, model: Linear) -> tuple[float, Array, Array]:
        """Return a linear model's loss, and its gradients with respect to the coefficients and the intercept.

        The driver first solves the groups that span partitions. It sends their messages to the workers, which return
        their local losses and their parts of the gradient.
        """
        step, loss = Step(model, self.temperature, self.channels), 0.0
        messages: list[dict[int, Any]] = [{} for _ in self.plans]
        for batch, spanning in enumerate(self.spanning):
            losses, message = spanning.term.solve(
                _PartitionedMembers(self, step, batch, np.arange(len(spanning.weights))), self.temperature
            )
            loss += float(losses @ spanning.weights)
            for number, groups in spanning.present.items():
                local_message = tuple(part[groups] for part in message)
                messages[number][batch] = type(spanning.term).gradient, spanning.weights[groups], local_message
        calls = (
            (plan, step, partition_messages) for plan, partition_messages in zip(self.plans, messages, strict=True)
        )
        parts = run_all(self.client, partition.loss_and_gradient, calls)
        local_loss, coefficient_gradient, intercept_gradient = (
            np.sum(sums, axis=0) for sums in zip(*parts, strict=True)
        )
        return loss + float(local_loss), coefficient_gradient, intercept_gradient


def _sum_statistics(parts: Iterator[Statistics]) -> Statistics:
    """Sum the partitions' sufficient statistics, source by source."""
    statistics = list(parts)
    return {name: np.sum([part[name] for part in statistics], axis=0) for name in statistics[0]}
