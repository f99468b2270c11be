"""Define the tasks that a worker runs on one file. They return sums, summaries and a kernel's landmark rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from distributed import get_worker
from scipy import sparse

from dimly.arrays import Array, Label, Matrix, log_softmax
from dimly.distributed.layout import Reader, with_path_in_errors
from dimly.features.encoder import Encoder
from dimly.findings import Finding
from dimly.fitting.recipes import Learners, Settings
from dimly.fitting.search import SearchResult, search
from dimly.kinds.copies import Voter, drop_copied_votes, voter_overlaps
from dimly.kinds.vote_preparation import apply_voter_parameters
from dimly.label_model.calibration import Calibration
from dimly.models.kernel import Nystrom
from dimly.models.products import BlockedRows, Linear
from dimly.objective.block import backprop_log_softmax
from dimly.objective.compiled import Objective
from dimly.objective.inference import check_no_contradictions
from dimly.objective.padded_groups import PaddedGroups
from dimly.objective.pseudo_labels import pseudo_labels, unbalanced_pseudo_labels
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence, fingerprint, resolve_evidence
from dimly.supervision.groups import Groups, as_groups
from dimly.supervision.source import Channels, Source, SourceParameters, Statistics
from dimly.supervision.term import Members, Sums


@dataclass(frozen=True)
class SpanningPart:
    """One partition's part in a batch of groups that span partitions.

    `column` holds the group ids, or is None for the one group of all rows. `ids` are the groups that have members here,
    and `membership_weights` is the membership of one row in each. `first_slots` and `width` place the members in the
    batch's padded arrays, for a term that needs all its members in one place.
    """

    column: str | None
    ids: Any
    membership_weights: Array
    conditioned: bool
    first_slots: Array | None = None
    width: int | None = None


@dataclass(frozen=True)
class Plan:
    """Everything that a worker needs to build a partition from its file.

    `whole` has the group statements that lie entirely within the file, each with its column of group ids. `shares` has
    the file's part in the groups that span files, by batch. `originals` maps duplicate voters to the voters they copy.
    `facts` and `target_totals` are the sources' parameters and the pseudo-label totals for all files.
    """

    key: str
    path: Path
    reader: Reader
    encoder: Encoder
    dtype: type
    classes: tuple[Label, ...]
    whole: list[tuple[str, Source]]
    shares: dict[int, SpanningPart]
    feature_map: Nystrom | None = None
    originals: dict[Voter, Voter] = field(default_factory=dict)
    facts: dict[str, SourceParameters] = field(default_factory=dict)
    target_totals: Array | None = None


@dataclass(frozen=True)
class Step:
    """The state that changes between iterations, and is sent to the workers with each task."""

    model: Linear
    temperature: float
    channels: Channels


class Partition:
    """One file in a worker's memory: its encoded features, its evidence, and its part in spanning groups."""

    def __init__(self, plan: Plan) -> None:
        self.plan, frame = plan, plan.reader.frame(plan.path)
        self.X = plan.encoder.transform(frame, plan.dtype)
        if plan.feature_map is not None:
            self.X = plan.feature_map.transform(self.X, plan.dtype)
        columns = {column for column, _ in plan.whole} | {share.column for share in plan.shares.values()}
        groups = {column: as_groups(frame[column], column)[0] for column in columns if column is not None}
        sources = list(resolve_evidence(plan.reader.row_evidence(frame), len(frame), plan.classes).sources)
        # Replace each group's placeholder row with its real rows in this file.
        for column, source in plan.whole:
            assert source.groups is not None
            file_groups = groups[column].select_by_id(source.groups.ids, source.where)
            sources.append(
                replace(
                    source,
                    groups=Groups(
                        file_groups.membership.multiply((source.sizes / file_groups.sizes)[:, None]), file_groups.ids
                    ),
                )
            )
        self.evidence = drop_copied_votes(Evidence(len(frame), plan.classes, tuple(sources)), plan.originals)[0]
        self.shares = {}
        self.evidence = apply_voter_parameters(self.evidence, plan.facts)
        for batch, share in plan.shares.items():
            membership = (
                np.ones((1, len(frame)))
                if share.column is None
                else groups[share.column].select_by_id(share.ids, "").membership
            )
            membership = sparse.csr_array(sparse.csr_array(membership).multiply(share.membership_weights[:, None]))
            rows, membership.indices = np.unique(membership.indices, return_inverse=True)
            self.shares[batch] = rows, PaddedGroups(membership, share.first_slots, share.width)
        self._objective: Objective | None = None
        self._log_evidence: Array | None = None

    def objective(self, channels: Channels, temperature: float = 1.0) -> Objective:
        """Return the partition's objective under these noise models and this temperature, compiling it only once."""
        if self._objective is None:
            self._objective = Objective(
                self.evidence, channels=channels, targets=pseudo_labels(self.evidence, self.plan.target_totals)
            )
        elif any(not np.array_equal(table, self._objective.channels[name]) for name, table in channels.items()):
            self._objective, self._log_evidence = self._objective.with_channels(channels), None
        return self._objective.at_temperature(temperature)

    @cached_property
    def rows(self) -> BlockedRows:
        """The features, arranged in the objective's blocks. `objective` must have been called first."""
        assert self._objective is not None
        return BlockedRows(self.X, self._objective)

    def scores(self, model: Linear, rows: Array) -> Array:
        """Return a linear model's scores for some rows of the partition."""
        return Linear(model.coefficients.astype(self.X.dtype), model.intercept).scores(self.X[rows]).astype(float)

    def logp(self, step: Step, batch: int) -> Array:
        """Return the log-probabilities of this partition's rows in a batch of spanning groups.

        They are conditioned on the single-row evidence if the batch's term asks for that.
        """
        rows, sources = self.shares[batch][0], self.objective(step.channels).row_sources
        scores = self.scores(step.model, rows)
        if self.plan.shares[batch].conditioned and len(sources.rows):
            if self._log_evidence is None:
                self._log_evidence = np.zeros((len(scores), self.X.shape[0]))
                self._log_evidence[:, sources.rows] = sources.log_evidence(step.channels)[0]
            scores += self._log_evidence[:, rows]
        return log_softmax(scores)


# The partitions that this worker process has loaded, by `Plan.key`.
_cache: dict[str, Partition] = {}


def load_partition(plan: Plan) -> Partition:
    """Return a plan's partition, from the worker's cache or by reading its file.

    A partition is cached only while the worker uses under half its memory. Nothing is evicted: every iteration visits
    every partition, so replacing one with another would never gain a hit.
    """
    partition = _cache.get(plan.key)
    if partition is None:
        partition = with_path_in_errors(plan.path, lambda: Partition(plan))
        worker = get_worker()
        # Dask pauses a worker at 80% of its limit, and cannot spill what is kept here.
        if worker.monitor.get_process_memory() < 0.5 * (worker.memory_manager.memory_limit or np.inf):
            _cache[plan.key] = partition
    return partition


def clear_cache(prefix: str) -> None:
    """Remove from this worker's cache the partitions whose keys start with `prefix`."""
    for key in [key for key in _cache if key.startswith(prefix)]:
        _cache.pop(key, None)


def moments(plan: Plan) -> tuple[Array, Array]:
    """Return the features' column sums and `X.T @ X`, or only that matrix's diagonal if X is sparse."""
    if sparse.issparse(X := load_partition(plan).X):
        return X.sum(axis=0, dtype=float), X.multiply(X).sum(axis=0, dtype=float)
    parts = [part.astype(float) for part in np.array_split(X, 1 + X.size // 2_000_000)]
    return np.sum([part.sum(axis=0) for part in parts], axis=0), np.sum([part.T @ part for part in parts], axis=0)


def target_totals(plan: Plan) -> Array:
    """Return each class's total pseudo-label weight in the partition, before balancing."""
    targets = unbalanced_pseudo_labels(load_partition(plan).evidence)
    return np.zeros(len(plan.classes)) if targets is None else np.asarray(targets.sum(axis=0))


def encoded_rows(plan: Plan, rows: Array) -> Array:
    """Return the encoded features of some rows of the partition."""
    return np.asarray(load_partition(plan).X[rows])


def voters_overlaps(plan: Plan) -> tuple[Evidence, tuple[Array, Matrix, Matrix]]:
    """Return the single-row sources, sorted by name and without statements, and their voters' `voter_overlaps`."""
    evidence = load_partition(plan).evidence
    sources = sorted(
        (source for source in evidence.sources if source.rows is not None), key=lambda source: str(source.name)
    )
    return evidence.with_sources(source.select(np.zeros(0, dtype=int)) for source in sources), voter_overlaps(sources)


def findings(plan: Plan, others: list[Source]) -> dict[str | None, list[Finding]]:
    """Return the findings about each single-row source that has statements in the partition, by its name.

    `others` are the sources about groups of rows.
    """
    evidence = load_partition(plan).evidence
    row_sources = [source for source in evidence.sources if source.rows is not None and len(source)]
    found = evidence.with_sources(row_sources + others).findings()
    return {source.name: [finding for finding in found if finding.source == source.name] for source in row_sources}


def best_recipes(plan: Plan, settings: Settings) -> SearchResult:
    """Run the model search on one partition alone, and return the chosen recipes and the calibration's scale."""
    X, evidence = load_partition(plan).X, load_partition(plan).evidence
    result = search(Learners(X, len(plan.classes), settings), evidence, RowSources(evidence).channels_from_agreement())
    return SearchResult(result.recipes, {}, calibration=Calibration(result.calibration.scale))


@dataclass(frozen=True)
class EvidenceSummary:
    """The summary of one partition's evidence that the driver needs.

    `statistics` are those of the majority vote. `evidence` describes each single-row source, but has no statements.
    `fingerprints` identify the statements of those sources.
    """

    statistics: Statistics
    vote_counts: Array
    masses: tuple[float, float]
    has_ambiguous_rows: bool
    is_convex: bool
    evidence: Evidence
    fingerprints: list[tuple[str, str]]


def summarise_evidence(plan: Plan) -> EvidenceSummary:
    """Compile a partition's objective, check it for contradictions, and return its summary."""
    partition = load_partition(plan)
    sources = RowSources(partition.evidence)
    statistics = sources.majority_statistics
    objective = partition.objective(sources.m_step({}, statistics))
    with_path_in_errors(plan.path, lambda: check_no_contradictions(objective))
    empty = partition.evidence.with_sources(
        source.select(np.zeros(0, dtype=int)) for source in partition.evidence.sources if source.rows is not None
    )
    return EvidenceSummary(
        statistics,
        sources.vote_counts,
        objective.total_masses,
        objective.has_ambiguous_rows,
        objective.is_convex,
        empty,
        [fingerprint(source) for source in partition.evidence.sources if source.rows is not None],
    )


def e_step(plan: Plan, channels: Channels, model: Linear) -> tuple[Statistics, Array]:
    """Run the E step on a partition, and return the sufficient statistics and each class's expected weight."""
    partition = load_partition(plan)
    sources = partition.objective(channels).row_sources
    return sources.e_step(channels, partition.scores(model, sources.rows))


def member_sums(
    plan: Plan, step: Step, batch: int, groups: Array, function: Callable[..., Sums], *by_group: Array
) -> Sums:
    """Return `function(members, *by_group)` for the partition's members of some groups of a spanning batch."""
    partition = load_partition(plan)
    return function(partition.shares[batch][1].members(partition.logp(step, batch)).subset(groups), *by_group)


def padded_members(members: Members) -> Sums:
    """Return the members' log-probabilities and memberships, with zeros in the slots of other partitions.

    Summing these arrays over the partitions assembles the whole groups. It is used only for small groups.
    """
    return (members.logp * (members.weights > 0)).transpose(1, 0, 2), members.weights


def loss_and_gradient(
    plan: Plan, step: Step, messages: dict[int, tuple[Callable[..., Array], Array, Sums]]
) -> tuple[float, Array, Array]:
    """Return the loss of the statements within a partition, and its rows' part of the two gradients.

    The gradients are with respect to the coefficients and the intercept. For each batch of spanning groups, `messages`
    has the term's gradient function, the groups' weights, and the message from `Term.solve`.
    """
    partition = load_partition(plan)
    objective = partition.objective(step.channels, step.temperature)
    used = slice(None) if partition.rows.columns is None else partition.rows.columns
    coefficient_gradient = np.zeros(step.model.coefficients.shape)
    local_model = Linear(step.model.coefficients[:, used], step.model.intercept)
    loss, coefficient_gradient[:, used], intercept_gradient = partition.rows.loss_and_gradient(objective, local_model)
    for batch, (gradient_of, weights, message) in messages.items():
        (rows, bags), logp = partition.shares[batch], partition.logp(step, batch)
        logp_gradient = np.zeros_like(logp)
        bags.add_to(logp_gradient, gradient_of(bags.members(logp), *message) * weights[:, None])
        gradient = backprop_log_softmax(logp_gradient, logp)
        coefficient_gradient = coefficient_gradient + gradient.astype(partition.X.dtype) @ partition.X[rows]
        intercept_gradient = intercept_gradient + gradient.sum(axis=1)
    return loss, coefficient_gradient, intercept_gradient
