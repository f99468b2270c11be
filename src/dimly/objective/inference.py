"""Compute the posterior and each statement's loss from the scores, and detect contradictory evidence."""

from dataclasses import dataclass

import numpy as np

from dimly.arrays import LOG_ZERO, TINY, Array, first_true, log_softmax, safe_log, softmax, softmax_and_logsumexp
from dimly.errors import RowError, format_list, option, python_or_cli, short_repr
from dimly.objective.block import Block
from dimly.objective.compiled import Objective
from dimly.parallel import thread_map
from dimly.supervision.term import Members


def posterior(objective: Objective, scores: Array) -> Array:
    """Return each row's class probabilities given the statements about it, with shape (n_classes, n_rows).

    Pseudo-labels and a balance are not applied here.
    """
    result, uncovered = (
        np.empty(scores.shape),
        np.setdiff1d(np.arange(scores.shape[1]), objective.rows, assume_unique=True),
    )
    result[:, uncovered] = softmax(scores[:, uncovered].astype(float))
    if objective.has_pair_blocks:
        # Messages must pass along whole chains of pairs, so recompile into a single block.
        objective = Objective(objective.evidence, objective.criterion, objective.channels, objective.n_rows)

    def fill(block: Block) -> None:
        """Compute the posterior of one block's rows."""
        logp = block.conditioned(log_softmax(scores.take(block.rows, axis=1).astype(float, copy=False)))
        belief = softmax(logp + _group_tilts(block, logp) if block.groups else logp)
        result[:, block.selector] = np.where(belief < 1e-250, 0, belief)

    thread_map(fill, objective.blocks)
    return result


def _groups_per_row(block: Block) -> Array:
    """Return the number of groups that each row of a block belongs to."""
    members = np.concatenate([batch.bags.rows[batch.bags.real] for batch in block.groups])
    return np.bincount(members, minlength=len(block.rows))


def _has_overlapping_groups(block: Block) -> bool:
    """Return whether any row of a block belongs to several groups."""
    return bool(_groups_per_row(block).max() > 1)


def _group_tilts(block: Block, logp: Array) -> Array:
    """Return the log-factors (tilts) that the group statements add to each row's log-probabilities.

    Groups that overlap are reconciled by damped belief propagation. A group's message is its members' log-posterior
    minus the `cavity`, their log-probabilities without that message.
    """
    degree, overlap = _groups_per_row(block), _has_overlapping_groups(block)
    messages = [np.zeros((len(logp), *batch.bags.rows.shape)) for batch in block.groups]
    total, belief = np.zeros_like(logp), np.zeros_like(logp)
    for _ in range(100 if overlap else 1):
        joint, total = logp + total, np.zeros_like(logp)
        for batch, message in zip(block.groups, messages, strict=True):
            cavity = joint.take(batch.bags.rows, axis=1)
            cavity = log_softmax(cavity - message) if overlap else cavity
            tilt = safe_log(batch.term.posterior(Members(cavity, batch.bags.weights))) - np.maximum(cavity, -690.0)
            tilt -= tilt.max(axis=0)
            # Simultaneous updates would overshoot, so damp each message by the row's number of groups.
            message += (np.maximum(tilt, -1e3) - message) / degree[batch.bags.rows].clip(1)
            batch.bags.add_to(total, message)
        belief, before = softmax(logp + total) if overlap else belief, belief
        if np.abs(belief - before).max() < 1e-6:
            break
    return total


@dataclass(frozen=True)
class Losses:
    """The unweighted losses of the statements, and their weights.

    `of_rows` has one loss for each row, for all its single-row evidence together. `of_groups` has, by source name, one
    loss for each statement about a group.
    """

    of_rows: Array
    row_weights: Array
    of_groups: dict[str, Array]
    group_weights: dict[str, Array]

    @property
    def weight(self) -> float:
        """The total weight of the rows and the group statements."""
        return float(self.row_weights.sum() + sum(weights.sum() for weights in self.group_weights.values()))

    @property
    def mean(self) -> float:
        """The weighted mean loss, or 0 if the total weight is 0."""
        total = self.of_rows @ self.row_weights + sum(
            self.of_groups[name] @ weights for name, weights in self.group_weights.items()
        )
        return float(total / self.weight) if self.weight else 0.0


def statement_losses(objective: Objective, scores: Array) -> Losses:
    """Return the negative log-likelihood of each row's evidence and each group statement, at temperature 1."""
    of_rows, row_weights = np.zeros(objective.n_rows), np.zeros(objective.n_rows)
    sizes = {str(source.name): len(source) for source in objective.evidence.sources}
    names = dict.fromkeys(batch.source for batch in objective.batches)
    of_groups, group_weights = ({name: np.zeros(sizes[name]) for name in names} for _ in range(2))
    for block in objective.blocks:
        block_scores = scores[:, block.selector]
        logp = log_softmax(
            block_scores.astype(float) if block.groups else objective.row_sources.to_working_dtype(block_scores)
        )
        if (term := block.likelihood) is not None and not block.is_pair_block:
            rows = block.rows[term.rows]
            of_rows[rows] = -softmax_and_logsumexp(logp[:, term.rows] + term.log_evidence)[1]
            row_weights[rows] = term.weights
        if block.targets is not None:
            total = of_rows[block.rows] * row_weights[block.rows] - np.einsum("kn,kn->n", block.targets.targets, logp)
            row_weights[block.rows] += block.targets.weights
            of_rows[block.rows] = total / np.maximum(row_weights[block.rows], TINY)
        conditioned_logp = block.conditioned(logp) if block.groups else logp
        for batch in block.groups:
            members = batch.bags.members(conditioned_logp if batch.term.conditioned else logp)
            of_groups[batch.source][batch.statements] = batch.term.solve(members, 1.0)[0]
            group_weights[batch.source][batch.statements] = batch.weights
    return Losses(of_rows, row_weights, of_groups, group_weights)


def check_no_contradictions(objective: Objective) -> None:
    """Raise DimlyError if statements that allow no error contradict each other.

    This checks in turn that single-row statements leave each row a class, that they still do together with the classes
    that groups forbid, and that each group statement can be met with the classes that remain.
    """
    evidence = objective.evidence
    if objective.contradicted.any():
        raise _contradiction_error(objective, objective.row_sources.rows[first_true(objective.contradicted)])
    for block in objective.blocks:
        if not block.groups or (block.likelihood is None and not _has_overlapping_groups(block)):
            continue
        barred_by_row_evidence = block.conditioned(np.zeros((objective.n_classes, len(block.rows)))) < LOG_ZERO * 0.99
        barred = barred_by_row_evidence.astype(float)
        for batch in block.groups:
            if (forbidden := batch.term.forbidden()) is not None:
                batch.bags.add_to(barred, forbidden.T[:, :, None] * batch.bags.real.astype(float))
        if barred.all(axis=0).any():
            raise _contradiction_error(objective, block.rows[first_true(barred.all(axis=0))])
        # Make the ruled-out classes very unlikely. Only a statement that cannot be met still gives them posterior mass.
        logp = log_softmax(np.where(barred > 0, -60.0, 0.0))
        for batch in block.groups:
            ruled_out = (barred > 0).take(batch.bags.rows, axis=1) & batch.bags.real
            if not np.any(ruled_out.any(axis=(0, 2)) & batch.term.certain):
                continue
            mass_ruled_out = (batch.term.posterior(batch.bags.members(logp)) * ruled_out * batch.bags.weights).sum(
                axis=(0, 2)
            )
            impossible = (mass_ruled_out > 0.01) & batch.term.certain
            if impossible.any():
                source = next(source for source in evidence.sources if source.name == batch.source)
                raise source.statement_error(
                    batch.statements[first_true(impossible)],
                    "it is impossible, given what other statements say of its rows. Correct one of them, or "
                    f"allow for error: {python_or_cli('noise= on labels', '--noisy-label')}, {option('noise_sd')} on "
                    f"counts, {option('sensitivity')} and {option('specificity')} on tests.",
                )


def _contradiction_error(objective: Objective, row: int) -> RowError:
    """Return the error for a row whose statements rule out every class, naming their sources."""
    parts = []
    for source in objective.evidence.observed:
        statements = source.membership(objective.n_rows)[:, [row]].nonzero()[0]
        if len(statements):
            where = "" if source.groups is None else f" (group {format_list(source.groups.ids[statements])})"
            parts.append(f"{short_repr(source.name)}{where}")
    return RowError(
        f"The statements about {{row}} contradict each other: no class satisfies {' and '.join(parts)}. "
        f"The classes are {format_list(objective.evidence.classes, 8)}. Correct a statement or a name, or allow for "
        f"error with {option('noise', flag='noisy-label')}, votes, {option('noise_sd')} or {option('sensitivity')}.",
        row,
    )
