"""What a worker does with one file. Every function here is a task, and returns only sums."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from distributed import get_worker
from scipy import sparse

from dimly.arrays import Array, Label, Matrix, log_softmax
from dimly.distributed.layout import Reader, in_file
from dimly.features.encoder import Encoder
from dimly.findings import Finding
from dimly.fitting.recipes import Learners, Settings
from dimly.fitting.search import SearchResult, search
from dimly.kinds.copies import Voter, overlaps, thinned
from dimly.kinds.reading import as_read
from dimly.label_model.calibration import Calibration
from dimly.models.kernel import Nystrom
from dimly.models.products import BlockedRows, Linear
from dimly.objective.block import through_softmax
from dimly.objective.compiled import Objective
from dimly.objective.inference import refuse_contradictions
from dimly.objective.padded_groups import Bags
from dimly.objective.pseudo_labels import pseudo_labels, unbalanced_pseudo_labels
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence, resolve
from dimly.supervision.groups import Groups, as_groups
from dimly.supervision.source import Channels, Facts, Source, Statistics
from dimly.supervision.term import Members, Sums


@dataclass(frozen=True)
class Share:
    """A partition's part in a batch of groups that span partitions. Without a `column`, the group is every row."""

    column: str | None
    ids: Any
    people: Array
    conditioned: bool
    first_slots: Array | None = None
    width: int | None = None


@dataclass(frozen=True)
class Plan:
    """All that is needed to build a partition again. `whole` are the group sources' statements that lie within it."""

    key: str
    path: Path
    reader: Reader
    encoder: Encoder
    dtype: type
    classes: tuple[Label, ...]
    whole: list[tuple[str, Source]]
    shares: dict[int, Share]
    feature_map: Nystrom | None = None
    originals: dict[Voter, Voter] = field(default_factory=dict)
    facts: dict[str, Facts] = field(default_factory=dict)
    target_totals: Array | None = None


@dataclass(frozen=True)
class Step:
    """What changes between iterations."""

    model: Linear
    temperature: float
    channels: Channels


class Partition:
    def __init__(self, plan: Plan) -> None:
        self.plan, frame = plan, plan.reader.frame(plan.path)
        self.X = plan.encoder.transform(frame, plan.dtype)
        if plan.feature_map is not None:
            self.X = plan.feature_map.transform(self.X, plan.dtype)
        columns = {column for column, _ in plan.whole} | {share.column for share in plan.shares.values()}
        groups = {column: as_groups(frame[column], column)[0] for column in columns if column is not None}
        sources = list(resolve(plan.reader.row_evidence(frame), len(frame), plan.classes).sources)
        for column, source in plan.whole:
            assert source.groups is not None
            real = groups[column].named(source.groups.ids, source.where)
            sources.append(
                replace(source, groups=Groups(real.membership.multiply((source.sizes / real.sizes)[:, None]), real.ids))
            )
        self.evidence = thinned(Evidence(len(frame), plan.classes, tuple(sources)), plan.originals)[0]
        self.shares = {}
        self.evidence = as_read(self.evidence, plan.facts)
        for batch, share in plan.shares.items():
            membership = (
                np.ones((1, len(frame)))
                if share.column is None
                else groups[share.column].named(share.ids, "").membership
            )
            membership = sparse.csr_array(sparse.csr_array(membership).multiply(share.people[:, None]))
            rows, membership.indices = np.unique(membership.indices, return_inverse=True)
            self.shares[batch] = rows, Bags(membership, share.first_slots, share.width)
        self._objective: Objective | None = None
        self._log_evidence: Array | None = None

    def objective(self, channels: Channels, temperature: float = 1.0) -> Objective:
        if self._objective is None:
            self._objective = Objective(
                self.evidence, channels=channels, targets=pseudo_labels(self.evidence, self.plan.target_totals)
            )
        elif any(not np.array_equal(table, self._objective.channels[name]) for name, table in channels.items()):
            self._objective, self._log_evidence = self._objective.with_channels(channels), None
        return self._objective.at(temperature)

    @cached_property
    def rows(self) -> BlockedRows:
        assert self._objective is not None
        return BlockedRows(self.X, self._objective)

    def scores(self, model: Linear, rows: Array) -> Array:
        return Linear(model.coefficients.astype(self.X.dtype), model.intercept).scores(self.X[rows]).astype(float)

    def logp(self, step: Step, batch: int) -> Array:
        rows, sources = self.shares[batch][0], self.objective(step.channels).row_sources
        scores = self.scores(step.model, rows)
        if self.plan.shares[batch].conditioned and len(sources.rows):
            if self._log_evidence is None:
                self._log_evidence = np.zeros((len(scores), self.X.shape[0]))
                self._log_evidence[:, sources.rows] = sources.log_evidence(step.channels)[0]
            scores += self._log_evidence[:, rows]
        return log_softmax(scores)


_cache: dict[str, Partition] = {}


def loaded(plan: Plan) -> Partition:
    """The partition, kept while the worker uses under half its memory, and otherwise read again each time.

    Every iteration visits every partition, so evicting one for another would never gain a hit.
    """
    partition = _cache.get(plan.key)
    if partition is None:
        partition = in_file(plan.path, lambda: Partition(plan))
        worker = get_worker()
        # Dask pauses a worker at 80% of its limit, and cannot spill what is kept here.
        if worker.monitor.get_process_memory() < 0.5 * (worker.memory_manager.memory_limit or np.inf):
            _cache[plan.key] = partition
    return partition


def forget(prefix: str) -> None:
    for key in [key for key in _cache if key.startswith(prefix)]:
        _cache.pop(key, None)


def moments(plan: Plan) -> tuple[Array, Array]:
    """The columns' sums, and those of their products; or, of sparse columns, only of their squares."""
    if sparse.issparse(X := loaded(plan).X):
        return X.sum(axis=0, dtype=float), X.multiply(X).sum(axis=0, dtype=float)
    parts = [part.astype(float) for part in np.array_split(X, 1 + X.size // 2_000_000)]
    return np.sum([part.sum(axis=0) for part in parts], axis=0), np.sum([part.T @ part for part in parts], axis=0)


def target_totals(plan: Plan) -> Array:
    targets = unbalanced_pseudo_labels(loaded(plan).evidence)
    return np.zeros(len(plan.classes)) if targets is None else np.asarray(targets.sum(axis=0))


def encoded_rows(plan: Plan, rows: Array) -> Array:
    return np.asarray(loaded(plan).X[rows])


def voters_overlaps(plan: Plan) -> tuple[Evidence, tuple[Array, Matrix, Matrix]]:
    """The row sources by name, without their statements; and `overlaps` in that order."""
    evidence = loaded(plan).evidence
    sources = sorted((one for one in evidence.sources if one.rows is not None), key=lambda one: str(one.name))
    return evidence.with_sources(one.select(np.zeros(0, dtype=int)) for one in sources), overlaps(sources)


def findings(plan: Plan, others: list[Source]) -> list[Finding]:
    """Those of the row sources, beside `others`: the sources about groups."""
    evidence = loaded(plan).evidence
    own = [source for source in evidence.sources if source.rows is not None]
    return [
        one
        for one in evidence.with_sources(own + others).findings()
        if any(one.source == source.name for source in own)
    ]


def best_recipes(plan: Plan, settings: Settings) -> SearchResult:
    """What the statements within one partition favour."""
    X, evidence = loaded(plan).X, loaded(plan).evidence
    found = search(Learners(X, len(plan.classes), settings), evidence, RowSources(evidence).featureless_channels())
    return SearchResult(found.recipes, {}, calibration=Calibration(found.calibration.scale))


@dataclass(frozen=True)
class Outline:
    statistics: Statistics
    vote_counts: Array
    masses: tuple[float, float]
    has_ambiguous_rows: bool
    is_convex: bool
    evidence: Evidence


def outline(plan: Plan) -> Outline:
    """What the driver must know of the evidence. `evidence` keeps each source's description, and no statement."""
    partition = loaded(plan)
    sources = RowSources(partition.evidence)
    statistics = sources.majority_statistics
    objective = partition.objective(sources.updated({}, statistics))
    in_file(plan.path, lambda: refuse_contradictions(objective))
    empty = partition.evidence.with_sources(
        source.select(np.zeros(0, dtype=int)) for source in partition.evidence.sources if source.rows is not None
    )
    return Outline(
        statistics,
        sources.vote_counts,
        objective.total_masses,
        objective.has_ambiguous_rows,
        objective.is_convex,
        empty,
    )


def expect(plan: Plan, channels: Channels, model: Linear) -> tuple[Statistics, Array]:
    partition = loaded(plan)
    sources = partition.objective(channels).row_sources
    return sources.expect(channels, partition.scores(model, sources.rows))


def member_sums(
    plan: Plan, step: Step, batch: int, groups: Array, function: Callable[..., Sums], *by_group: Array
) -> Sums:
    partition = loaded(plan)
    return function(partition.shares[batch][1].members(partition.logp(step, batch)).subset(groups), *by_group)


def in_slots(members: Members) -> Sums:
    """The members of small groups, each in its own slot, so that the partitions' arrays add up to the groups."""
    return (members.logp * (members.weights > 0)).transpose(1, 0, 2), members.weights


def loss_and_gradient(
    plan: Plan, step: Step, messages: dict[int, tuple[Callable[..., Array], Array, Sums]]
) -> tuple[float, Array, Array]:
    """The loss of the statements within the partition, and its rows' share of the whole gradient."""
    partition = loaded(plan)
    objective = partition.objective(step.channels, step.temperature)
    used = slice(None) if partition.rows.columns is None else partition.rows.columns
    in_coefficients = np.zeros(step.model.coefficients.shape)
    own = Linear(step.model.coefficients[:, used], step.model.intercept)
    loss, in_coefficients[:, used], in_intercept = partition.rows.loss_and_gradient(objective, own)
    for batch, (gradient_of, weights, message) in messages.items():
        (rows, bags), logp = partition.shares[batch], partition.logp(step, batch)
        in_logs = np.zeros_like(logp)
        bags.add_to(in_logs, gradient_of(bags.members(logp), *message) * weights[:, None])
        gradient = through_softmax(in_logs, logp)
        in_coefficients = in_coefficients + gradient.astype(partition.X.dtype) @ partition.X[rows]
        in_intercept = in_intercept + gradient.sum(axis=1)
    return loss, in_coefficients, in_intercept
