"""Active learning: choose uncertain and diverse rows to label next."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics.pairwise import euclidean_distances

from dimly.arrays import Array, Matrix
from dimly.diagnosis.audit import Audit
from dimly.fitting.effort import Stream
from dimly.fitting.multilabel import MultiLabelState
from dimly.fitting.state import State
from dimly.kinds.presence import Presence
from dimly.supervision.evidence import Evidence

COLUMNS = ["action", "row", "group", "source", "cost", "uncertainty", "likeliest"]


def next_table(audit: Audit, budget: int) -> Any:
    """Return the pools to retest and the rows to label that would help most, within a budget.

    Positive pools come first, the most uncertain first. The rest of the budget goes to single rows outside those pools.
    `cost` is the number of labels or tests that an action takes. `uncertainty` is 1 minus the margin between the two
    most probable classes.
    """
    posterior = audit.posterior_from(audit.scores)
    uncertainty = _margin_uncertainty(posterior, audit.evidence)
    classes, lines = np.array(audit.classes, dtype=object), []
    for source in audit.evidence.sources:
        if isinstance(source, Presence) and source.groups is not None and not source.dependence:
            membership = source.groups.membership
            pool_uncertainty = membership @ uncertainty / source.sizes
            for i in np.flatnonzero((source.found == 1).any(axis=1) & (pool_uncertainty > 0) & (source.sizes > 1)):
                detected_class, pool = classes[np.argmax(source.found[i] == 1)], source.groups.ids[i]
                lines.append(
                    (
                        "retest each member",
                        None,
                        pool,
                        source.name,
                        round(source.sizes[i]),
                        pool_uncertainty[i],
                        detected_class,
                    )
                )
    pools = pd.DataFrame(lines, columns=COLUMNS).sort_values("uncertainty", ascending=False, kind="stable")
    pools = pools[pools["cost"].cumsum() <= budget]
    # The members of a retested pool need no label of their own.
    for source in audit.evidence.sources:
        if source.groups is not None:
            is_retested = source.groups.ids.isin(pools["group"][pools["source"] == source.name])
            uncertainty[source.groups.membership[np.flatnonzero(is_retested)].indices] = 0
    # A row that stands for many people has no single label to ask for.
    uncertainty[audit.people != 1] = 0
    rows = _select_diverse_rows(
        uncertainty, audit.encoded, budget - int(pools["cost"].sum()), audit.settings.rng(Stream.QUERIES)
    )
    values = (
        "label the row",
        rows,
        None,
        None,
        1,
        uncertainty[rows],
        audit.target.labels(audit.held_out_probabilities("labels")[rows]).astype(object),
    )
    single_rows = pd.DataFrame(dict(zip(COLUMNS, values, strict=True)))
    table = pd.concat([pools, single_rows], ignore_index=True) if len(pools) else single_rows
    return table.astype({"row": "Int64"})


def pick_rows(state: State, posterior: Array, evidence: Evidence, encoded: Matrix, count: int) -> Array:
    """Return the positions of up to `count` uncertain and diverse rows that have no exact label.

    `posterior` has shape (n_rows, n_classes).
    """
    if isinstance(state, MultiLabelState):
        uncertainty = 1 - state.target.confidence(posterior)
    else:
        uncertainty = _margin_uncertainty(posterior.T, evidence)
    uncertainty = np.maximum(uncertainty, 1e-12) * (evidence.exact_labels() < 0)
    return _select_diverse_rows(uncertainty, encoded, count, np.random.default_rng([state.seed or 0, Stream.QUERIES]))


def reasons_for_picking(state: State, posterior: Array, evidence: Evidence, rows: Array) -> list[str]:
    """Return a short reason for each of the `rows` that active learning picked, to show to the user."""
    if isinstance(state, MultiLabelState):
        return [f"least sure of {state.classes[k]}" for k in np.abs(posterior[rows] - 0.5).argmin(axis=1)]
    tally, covered = evidence.tally(rows), evidence.covered()[rows]
    cases = {
        "no source covers it": ~covered,
        "the sources disagree": np.count_nonzero(tally, axis=1) > 1,
        "the model doubts the sources": tally.any(axis=1) & (tally.argmax(axis=1) != posterior[rows].argmax(axis=1)),
    }
    return list(np.select(list(cases.values()), list(cases), "the evidence is weak").tolist())


def _margin_uncertainty(posterior: Array, evidence: Evidence) -> Array:
    """Return 1 minus the margin between each row's two most probable classes, or 0 for a certain row.

    `posterior` has shape (n_classes, n_rows).
    """
    second, top = np.partition(posterior, -2, axis=0)[-2:]
    uncertainty = np.where(top < 1, np.maximum(1 - top + second, 1e-12), 0)
    # Where no statement tells some classes apart, the model's choice among them is arbitrary, however confident.
    for indistinguishable in evidence.indistinguishable_classes():
        uncertainty = np.maximum(
            uncertainty, posterior[[evidence.classes.index(label) for label in indistinguishable]].sum(axis=0)
        )
    return uncertainty


def _select_diverse_rows(uncertainty: Array, encoded: Matrix, count: int, rng: np.random.Generator) -> Array:
    """Select up to `count` rows that are both uncertain and unlike each other.

    The candidates are the 2,000 most uncertain rows. Each greedy step takes the candidate with the most uncertainty in
    itself and its neighbours, and then discounts those neighbours. Without features, or with too few candidates, the
    most uncertain rows are returned.
    """
    shuffled = rng.permutation(len(uncertainty))
    candidates = shuffled[np.argsort(-uncertainty[shuffled], kind="stable")[: min(np.count_nonzero(uncertainty), 2000)]]
    if encoded.shape[1] == 0 or len(candidates) < 12 or count > len(candidates):
        return np.argsort(-uncertainty, kind="stable")[: min(count, np.count_nonzero(uncertainty))]
    squared_distances = euclidean_distances(encoded[candidates], squared=True)
    # The kernel's bandwidth is the median squared distance to the tenth nearest neighbour.
    bandwidth = np.median(np.partition(squared_distances, 10, axis=1)[:, 10]) + 1e-12
    similarity, remaining, chosen = np.exp(-squared_distances / bandwidth), uncertainty[candidates] ** 2, []
    available = np.ones(len(candidates), dtype=bool)
    for _ in range(count):
        pick = int(np.argmax(np.where(available, remaining * np.sqrt(similarity @ remaining), -1)))
        remaining, available[pick] = remaining * (1 - np.sqrt(similarity[pick])), False
        chosen.append(pick)
    return np.asarray(candidates[np.array(chosen, dtype=int)])
