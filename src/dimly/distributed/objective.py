"""The objective over partitions. Groups that span them are solved here, by the usual terms, from sums."""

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
from dimly.distributed.partition import Outline, Share, Step
from dimly.models.products import Linear
from dimly.objective.compiled import LIKELIHOOD, Objective
from dimly.objective.padded_groups import batches
from dimly.objective.paper_reading import likelihood_families
from dimly.objective.row_sources import RowSources
from dimly.supervision.source import Channels, Source, Statistics
from dimly.supervision.term import Members, Sums, Term


@dataclass(frozen=True)
class Spanning:
    """A batch of groups that span partitions. `present` lists, by partition, those that have members there."""

    term: Term
    weights: Array
    sizes: Array
    present: dict[int, Array]


class Placement:
    """Each group's statement goes to the one partition that holds it whole, or else stays with the driver."""

    def __init__(self, layout: Layout) -> None:
        self.whole: list[list[tuple[str, Source]]] = [[] for _ in layout.sizes]
        self.shares: list[dict[int, Share]] = [{} for _ in layout.sizes]
        self.spanning: list[Spanning] = []
        for column, source, members in zip(layout.columns, layout.sources, layout.members, strict=False):
            self._place(column, source, members)
        for source in layout.sources[len(layout.columns) :]:
            for _, build in likelihood_families(source, np.ones(1), np.ones(1, dtype=bool)):
                term = build(np.zeros(1, dtype=int))
                everyone = np.array([float(layout.n_rows)])
                for shares in self.shares:
                    shares[len(self.spanning)] = Share(None, None, np.ones(1), term.conditioned)
                present = dict.fromkeys(range(len(layout.sizes)), np.zeros(1, dtype=int))
                self.spanning.append(
                    Spanning(term, everyone if source.weight is None else source.weight, everyone, present)
                )

    def _place(self, column: str, source: Source, members: list[Any]) -> None:
        assert source.groups is not None
        ids = source.groups.ids
        found = [
            pd.Series(counts.to_numpy(), ids.get_indexer(counts.index)).drop(-1, errors="ignore") for counts in members
        ]
        row_counts = pd.concat(found).groupby(level=0).sum().to_numpy()
        spans = np.ones(len(ids), dtype=bool)
        for whole, counts in zip(self.whole, found, strict=True):
            own = np.sort(counts.index[counts.to_numpy() == row_counts[counts.index]])
            spans[own] = False
            whole.append((column, source.select(own)))
        people = source.sizes / row_counts
        for statements, build in likelihood_families(source, row_counts, people == 1):
            chosen = statements[spans[statements] & (source.weights[statements] > 0)]
            for batch in batches(chosen, np.zeros(len(ids), dtype=int), row_counts, len(source.classes)):
                term, present, filled = build(batch), {}, np.zeros(len(batch), dtype=int)
                for number, counts in enumerate(found):
                    here = counts.reindex(batch, fill_value=0).to_numpy()
                    if here.any():
                        present[number] = groups = np.flatnonzero(here)
                        slots = (filled[groups], int(row_counts[batch].max())) if term.gathers else (None, None)
                        self.shares[number][len(self.spanning)] = Share(
                            column, ids[batch[groups]], people[batch[groups]], term.conditioned, *slots
                        )
                        filled += here
                self.spanning.append(Spanning(term, source.weights[batch], source.sizes[batch], present))


class _SpreadMembers(Members):
    """Members that lie in several partitions."""

    is_local = False

    def __init__(self, objective: "PartitionedObjective", step: Step, batch: int, groups: Array) -> None:
        self.objective, self.step, self.batch, self.groups = objective, step, batch, groups

    def subset(self, groups: Array) -> Members:
        return _SpreadMembers(self.objective, self.step, self.batch, self.groups[groups])

    def total(self, function: Callable[..., Sums], *by_group: Array) -> Sums:
        calls, places = [], []
        for number, present in self.objective.spanning[self.batch].present.items():
            _, mine, theirs = np.intersect1d(self.groups, present, assume_unique=True, return_indices=True)
            if len(mine):
                own = (one[mine] for one in by_group)
                calls.append((self.objective.plans[number], self.step, self.batch, theirs, function, *own))
                places.append(mine)
        parts = run_all(self.objective.client, partition.member_sums, calls)
        totals = tuple(np.zeros((len(self.groups), *sums.shape[1:])) for sums in parts[0])
        for mine, part in zip(places, parts, strict=True):
            for total, sums in zip(totals, part, strict=True):
                total[mine] += sums
        return totals

    def gathered(self) -> Members:
        logp, weights = self.total(partition.in_slots)
        return Members(np.ascontiguousarray(logp.transpose(1, 0, 2)), weights)


class _SpreadRowSources(RowSources):
    """EM from the partitions' sums. A linear model stands for the rows' log-probabilities."""

    def __init__(self, objective: "PartitionedObjective", width: int) -> None:
        super().__init__(objective.evidence)
        self.objective, self.width, self.has_learnt_channels = objective, width, bool(self._learnt)

    def has_second_opinions(self) -> bool:
        return sum(len(source.voters) for source in self.sources) > 1

    @cached_property
    def majority_statistics(self) -> Statistics:
        return _summed(outline.statistics for outline in self.objective.outlines)

    @cached_property
    def vote_counts(self) -> Array:
        return np.asarray(np.sum([outline.vote_counts for outline in self.objective.outlines], axis=0))

    def expect(self, channels: Channels, logp: Array | Linear) -> tuple[Statistics, Array]:
        model = logp if isinstance(logp, Linear) else Linear(np.zeros((len(logp), self.width)), logp[:, 0])
        parts = self.objective.each(partition.expect, channels, model)
        return _summed(statistics for statistics, _ in parts), np.sum([totals for _, totals in parts], axis=0)


class PartitionedObjective(Objective):
    """It offers what the training schedule and the linear model ask of an objective; its blocks live on the workers."""

    def __init__(self, client: Any, plans: list[Any], layout: Layout, spanning: list[Spanning], width: int) -> None:
        self.client, self.plans, self.spanning = client, plans, spanning
        self.n_rows, self.n_classes = layout.n_rows, len(layout.classes)
        self.criterion, self.temperature = LIKELIHOOD, 1.0
        self.outlines: list[Outline] = self.each(partition.outline)
        self.evidence = self.outlines[0].evidence
        self.row_sources = _SpreadRowSources(self, width)
        self.channels = self.row_sources.featureless_channels()

    def each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return run_all(self.client, function, ((plan, *arguments) for plan in self.plans))

    def _read_rows(self, channels: Channels) -> None:
        self.channels = channels

    def sampled(self) -> None:
        return None

    @property
    def has_ambiguous_rows(self) -> bool:
        return any(one.has_ambiguous_rows for one in self.outlines)

    @property
    def is_convex(self) -> bool:
        return all(one.is_convex for one in self.outlines) and not self.spanning

    @property
    def total_masses(self) -> tuple[float, float]:
        mass, share = np.sum([one.masses for one in self.outlines], axis=0)
        mass += sum(
            one.weights @ (one.sizes if one.term.counts_members else np.ones(len(one.sizes))) for one in self.spanning
        )
        return float(mass), float(share + sum(one.weights.sum() for one in self.spanning if len(one.sizes) > 1))

    def loss_and_gradient(self, model: Linear) -> tuple[float, Array, Array]:
        step, loss = Step(model, self.temperature, self.channels), 0.0
        messages: list[dict[int, Any]] = [{} for _ in self.plans]
        for batch, one in enumerate(self.spanning):
            losses, message = one.term.solve(
                _SpreadMembers(self, step, batch, np.arange(len(one.weights))), self.temperature
            )
            loss += float(losses @ one.weights)
            for number, groups in one.present.items():
                own = tuple(part[groups] for part in message)
                messages[number][batch] = type(one.term).gradient, one.weights[groups], own
        calls = ((plan, step, own) for plan, own in zip(self.plans, messages, strict=True))
        parts = run_all(self.client, partition.loss_and_gradient, calls)
        within, in_coefficients, in_intercept = (np.sum(sums, axis=0) for sums in zip(*parts, strict=True))
        return loss + float(within), in_coefficients, in_intercept


def _summed(parts: Iterator[Statistics]) -> Statistics:
    every = list(parts)
    return {name: np.sum([part[name] for part in every], axis=0) for name in every[0]}
