"""What follows from scores and the likelihood: the posterior, each statement's loss, and contradictions."""

from dataclasses import dataclass

import numpy as np

from dimly.arrays import NEVER, TINY, Array, first, log_softmax, normalise_logs, safe_log, softmax
from dimly.errors import RowError, listed, option, shown, worded
from dimly.objective.block import Block
from dimly.objective.compiled import Objective
from dimly.parallel import thread_map
from dimly.supervision.term import Members


def posterior(objective: Objective, scores: Array) -> Array:
    """Each row's class probabilities (classes by rows), given all the statements that it is in."""
    result, alone = np.empty(scores.shape), np.setdiff1d(np.arange(scores.shape[1]), objective.rows, assume_unique=True)
    result[:, alone] = softmax(scores[:, alone].astype(float))
    if objective.has_guests:
        # Tilts must pass along whole chains.
        objective = Objective(objective.evidence, objective.criterion, objective.channels, objective.n_rows)

    def fill(block: Block) -> None:
        logp = block.conditioned(log_softmax(scores.take(block.rows, axis=1).astype(float, copy=False)))
        belief = softmax(logp + _group_tilts(block, logp) if block.groups else logp)
        result[:, block.selector] = np.where(belief < 1e-250, 0, belief)

    thread_map(fill, objective.blocks)
    return result


def _degrees(block: Block) -> Array:
    """How many groups each row is in."""
    members = np.concatenate([batch.bags.rows[batch.bags.real] for batch in block.groups])
    return np.bincount(members, minlength=len(block.rows))


def _overlap(block: Block) -> bool:
    return bool(_degrees(block).max() > 1)


def _group_tilts(block: Block, logp: Array) -> Array:
    """The sum of the groups' log-tilts on each row. Overlapping groups pass theirs back and forth."""
    degree, overlap = _degrees(block), _overlap(block)
    messages = [np.zeros((len(logp), *batch.bags.rows.shape)) for batch in block.groups]
    total, belief = np.zeros_like(logp), np.zeros_like(logp)
    for _ in range(100 if overlap else 1):
        joint, total = logp + total, np.zeros_like(logp)
        for batch, message in zip(block.groups, messages, strict=True):
            cavity = joint.take(batch.bags.rows, axis=1)
            cavity = log_softmax(cavity - message) if overlap else cavity
            tilt = safe_log(batch.term.posterior(Members(cavity, batch.bags.weights))) - np.maximum(cavity, -690.0)
            tilt -= tilt.max(axis=0)
            # Groups that all answer at once would overshoot together, so each goes only part of the way.
            message += (np.maximum(tilt, -1e3) - message) / degree[batch.bags.rows].clip(1)
            batch.bags.add_to(total, message)
        belief, before = softmax(logp + total) if overlap else belief, belief
        if np.abs(belief - before).max() < 1e-6:
            break
    return total


@dataclass(frozen=True)
class Losses:
    """Unweighted losses: of all that is said of each row, and of each group source's statements."""

    of_rows: Array
    row_weights: Array
    of_groups: dict[str, Array]
    group_weights: dict[str, Array]

    @property
    def weight(self) -> float:
        return float(self.row_weights.sum() + sum(weights.sum() for weights in self.group_weights.values()))

    @property
    def mean(self) -> float:
        total = self.of_rows @ self.row_weights + sum(self.of_groups[s] @ w for s, w in self.group_weights.items())
        return float(total / self.weight) if self.weight else 0.0


def statement_losses(objective: Objective, scores: Array) -> Losses:
    """The negative log-likelihoods, at T = 1."""
    of_rows, row_weights = np.zeros(objective.n_rows), np.zeros(objective.n_rows)
    sizes = {str(source.name): len(source) for source in objective.evidence.sources}
    names = dict.fromkeys(batch.source for batch in objective.batches)
    of_groups, group_weights = ({name: np.zeros(sizes[name]) for name in names} for _ in range(2))
    for block in objective.blocks:
        own = scores[:, block.selector]
        logp = log_softmax(own.astype(float) if block.groups else objective.row_sources.rounded(own))
        if (term := block.likelihood) is not None and not block.of_guests:
            rows = block.rows[term.rows]
            of_rows[rows] = -normalise_logs(logp[:, term.rows] + term.log_evidence)[1]
            row_weights[rows] = term.weights
        if block.targets is not None:
            total = of_rows[block.rows] * row_weights[block.rows] - np.einsum("kn,kn->n", block.targets.targets, logp)
            row_weights[block.rows] += block.targets.weights
            of_rows[block.rows] = total / np.maximum(row_weights[block.rows], TINY)
        given = block.conditioned(logp) if block.groups else logp
        for batch in block.groups:
            members = batch.bags.members(given if batch.term.conditioned else logp)
            of_groups[batch.source][batch.statements] = batch.term.solve(members, 1.0)[0]
            group_weights[batch.source][batch.statements] = batch.weights
    return Losses(of_rows, row_weights, of_groups, group_weights)


def refuse_contradictions(objective: Objective) -> None:
    """Raise where certain statements leave a row no class, or a group no labelling."""
    evidence = objective.evidence
    if objective.contradicted.any():
        raise _no_class_left(objective, objective.row_sources.rows[first(objective.contradicted)])
    for block in objective.blocks:
        if not block.groups or (block.likelihood is None and not _overlap(block)):
            continue
        own = block.conditioned(np.zeros((objective.n_classes, len(block.rows)))) < NEVER * 0.99
        barred = own.astype(float)
        for batch in block.groups:
            if (forbidden := batch.term.forbidden()) is not None:
                batch.bags.add_to(barred, forbidden.T[:, :, None] * batch.bags.real.astype(float))
        if barred.all(axis=0).any():
            raise _no_class_left(objective, block.rows[first(barred.all(axis=0))])
        # A statement that can be met puts no weight on what is ruled out, however slight its chance.
        logp = log_softmax(np.where(barred > 0, -60.0, 0.0))
        for batch in block.groups:
            ruled_out = (barred > 0).take(batch.bags.rows, axis=1) & batch.bags.real
            if not np.any(ruled_out.any(axis=(0, 2)) & batch.term.certain):
                continue
            breach = (batch.term.posterior(batch.bags.members(logp)) * ruled_out * batch.bags.weights).sum(axis=(0, 2))
            impossible = (breach > 0.01) & batch.term.certain
            if impossible.any():
                source = next(source for source in evidence.sources if source.name == batch.source)
                raise source.refusal(
                    batch.statements[first(impossible)],
                    "it is impossible, given what other statements say of its rows. Correct one of them, or "
                    f"allow for error: {worded('noise= on labels', '--noisy-label')}, {option('noise_sd')} on counts, "
                    f"{option('sensitivity')} and {option('specificity')} on tests.",
                )


def _no_class_left(objective: Objective, row: int) -> RowError:
    parts = []
    for source in objective.evidence.observed:
        statements = source.membership(objective.n_rows)[:, [row]].nonzero()[0]
        if len(statements):
            where = "" if source.groups is None else f" (group {listed(source.groups.ids[statements])})"
            parts.append(f"{shown(source.name)}{where}")
    return RowError(
        f"The statements about {{row}} contradict each other: no class satisfies {' and '.join(parts)}. "
        f"The classes are {listed(objective.evidence.classes, 8)}. Correct a statement or a name, or allow for error "
        f"with {option('noise', flag='noisy-label')}, votes, {option('noise_sd')} or {option('sensitivity')}.",
        row,
    )
