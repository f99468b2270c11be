"""Which rows should be labelled next? Those that the model is torn about, and that are unlike each other."""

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
    """Return the rows to label and the pools to retest that would help most, within a budget.

    `cost` is the labels or tests that an action takes. `uncertainty` is 1 less the gap between the top two classes.
    """
    belief = audit.posterior_from(audit.scores)
    doubt = _margin_uncertainty(belief, audit.evidence)
    labels, lines = np.array(audit.classes, dtype=object), []
    for source in audit.evidence.sources:
        if isinstance(source, Presence) and source.groups is not None and not source.dependence:
            membership = source.groups.membership
            mean = membership @ doubt / source.sizes
            for i in np.flatnonzero((source.found == 1).any(axis=1) & (mean > 0) & (source.sizes > 1)):
                found, pool = labels[np.argmax(source.found[i] == 1)], source.groups.ids[i]
                lines.append(("retest each member", None, pool, source.name, round(source.sizes[i]), mean[i], found))
    pools = pd.DataFrame(lines, columns=COLUMNS).sort_values("uncertainty", ascending=False, kind="stable")
    pools = pools[pools["cost"].cumsum() <= budget]
    for source in audit.evidence.sources:
        if source.groups is not None:
            chosen = source.groups.ids.isin(pools["group"][pools["source"] == source.name])
            doubt[source.groups.membership[np.flatnonzero(chosen)].indices] = 0
    # A row that stands for many people has no one label to ask for.
    doubt[audit.people != 1] = 0
    rows = _select_diverse_rows(
        doubt, audit.encoded, budget - int(pools["cost"].sum()), audit.settings.rng(Stream.QUERIES)
    )
    values = (
        "label the row",
        rows,
        None,
        None,
        1,
        doubt[rows],
        audit.target.labels(audit.unchecked("labels")[rows]).astype(object),
    )
    singles = pd.DataFrame(dict(zip(COLUMNS, values, strict=True)))
    table = pd.concat([pools, singles], ignore_index=True) if len(pools) else singles
    return table.astype({"row": "Int64"})


def pick_rows(state: State, posterior: Array, evidence: Evidence, encoded: Matrix, count: int) -> Array:
    """Return the unlabelled rows whose answers should help most. `posterior` is by row and class."""
    if isinstance(state, MultiLabelState):
        doubt = 1 - state.target.confidence(posterior)
    else:
        doubt = _margin_uncertainty(posterior.T, evidence)
    doubt = np.maximum(doubt, 1e-12) * (evidence.exact_labels() < 0)
    return _select_diverse_rows(doubt, encoded, count, np.random.default_rng([state.seed or 0, Stream.QUERIES]))


def reasons_for_picking(state: State, posterior: Array, evidence: Evidence, rows: Array) -> list[str]:
    """Return a few words on why each of these rows was picked."""
    if isinstance(state, MultiLabelState):
        return [f"least sure of {state.classes[k]}" for k in np.abs(posterior[rows] - 0.5).argmin(axis=1)]
    tally, covered = evidence.tally(rows), evidence.covered()[rows]
    cases = {
        "no source covers it": ~covered,
        "the sources disagree": np.count_nonzero(tally, axis=1) > 1,
        "the model doubts the sources": tally.any(axis=1) & (tally.argmax(axis=1) != posterior[rows].argmax(axis=1)),
    }
    return list(np.select(list(cases.values()), list(cases), "the evidence is weak").tolist())


def _margin_uncertainty(belief: Array, evidence: Evidence) -> Array:
    """Return one minus the gap between each row's two likeliest classes. `belief` is by class and row."""
    second, top = np.partition(belief, -2, axis=0)[-2:]
    doubt = np.where(top < 1, np.maximum(1 - top + second, 1e-12), 0)
    # The model's confidence between classes that nothing tells apart is arbitrary.
    for alike in evidence.indistinguishable_classes():
        doubt = np.maximum(doubt, belief[[evidence.classes.index(label) for label in alike]].sum(axis=0))
    return doubt


def _select_diverse_rows(doubt: Array, encoded: Matrix, count: int, rng: np.random.Generator) -> Array:
    """Select rows greedily, each time the one whose label would settle the most doubt among its neighbours."""
    shuffled = rng.permutation(len(doubt))
    pool = shuffled[np.argsort(-doubt[shuffled], kind="stable")[: min(np.count_nonzero(doubt), 2000)]]
    if encoded.shape[1] == 0 or len(pool) < 12 or count > len(pool):
        return np.argsort(-doubt, kind="stable")[: min(count, np.count_nonzero(doubt))]
    squares = euclidean_distances(encoded[pool], squared=True)
    reach = np.median(np.partition(squares, 10, axis=1)[:, 10]) + 1e-12
    nearness, open_doubt, chosen = np.exp(-squares / reach), doubt[pool] ** 2, []
    available = np.ones(len(pool), dtype=bool)
    for _ in range(count):
        pick = int(np.argmax(np.where(available, open_doubt * np.sqrt(nearness @ open_doubt), -1)))
        open_doubt, available[pick] = open_doubt * (1 - np.sqrt(nearness[pick])), False
        chosen.append(pick)
    return np.asarray(pool[np.array(chosen, dtype=int)])
