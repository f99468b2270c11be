"""Find likely label errors: rank the statements by how strongly the out-of-fold model disagrees with them."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from dimly.arrays import Array, log_mass
from dimly.objective.paper_reading import set_term
from dimly.simplex.losses import Log
from dimly.supervision.classes import format_class_sets
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import Exact
from dimly.supervision.source import PRIOR_ERROR_LOG_ODDS, Beliefs, Source, Suspicion

COLUMNS = ["source", "row", "group", "given", "suggestion", "doubt", "reason"]


def suspect_table(evidence: Evidence, n_rows: int, beliefs: Beliefs) -> Any:
    """Return every statement with the probability that it is wrong (`doubt`), highest first.

    Statements about checked rows come last. Rows from `n_rows` on have left the table, and are not listed.
    """
    parts, checked = [], evidence.exact_labels() >= 0
    answered = evidence.covered(source for source in evidence.of(Exact) if source.is_final)
    for source in filter(len, evidence.observed):
        odds, given, suggestion, reason = source.assess_statements(beliefs)
        rows = pd.array([None] * len(source) if source.rows is None else source.rows, dtype="Int64")
        groups = pd.Series([None] * len(source) if source.groups is None else list(source.groups.ids), dtype=object)
        reason = np.where(odds < logit(0.2), np.array("there is no reason to doubt it", dtype=object), reason)
        if source.rows is not None:
            is_checked = (answered if isinstance(source, Exact) else checked)[source.rows]
            odds = np.where(is_checked, -np.inf, odds)
            reason = np.where(is_checked, "the row has been checked", reason)
        given, suggestion = (pd.Series(values, dtype=object) for values in (given, suggestion))
        parts.append(
            pd.DataFrame(dict(zip(COLUMNS, (source.name, rows, groups, given, suggestion, odds, reason), strict=True)))
        )
    table = pd.concat(parts) if parts else pd.DataFrame(columns=COLUMNS).astype({"doubt": float})
    table = table[table["row"].fillna(0) < n_rows].sort_values(
        "doubt", ascending=False, kind="stable", ignore_index=True
    )
    return table.assign(doubt=expit(table["doubt"]))


def suspicion_of_class_sets(source: Source, logp: Array) -> Suspicion:
    """Return the log-odds that each statement is wrong, for statements that give one row a set of classes.

    `logp` has the log-probabilities of each statement's row, with shape (n_statements, n_classes).
    """
    given, classes = np.asarray(source.class_masks()), np.array(source.classes, dtype=object)
    set_sizes = given.sum(axis=1)
    odds = log_mass(logp, ~given) - log_mass(logp, given) + np.log(set_sizes / np.maximum(len(classes) - set_sizes, 1))
    reason = np.array("rows like it are of another class", dtype=object)
    return Suspicion(
        PRIOR_ERROR_LOG_ODDS + odds, format_class_sets(given, source.classes), classes[logp.argmax(axis=1)], reason
    )


def suspicion_of_shares(source: Source, means: Array) -> Suspicion:
    """Return the log-odds that each statement is wrong, for statements that constrain class shares.

    `means` has the mean predicted probabilities of each statement's rows. The texts name the class whose predicted
    share lies furthest from what the statement allows.
    """
    losses, _, nearest = set_term(source, Log(), anneals=False).loss_at_means(means, 1.0)
    worst = np.arange(len(source)), np.abs(nearest - means).argmax(axis=1)
    lines = list(zip(np.array(source.classes, dtype=object)[worst[1]], nearest[worst], means[worst], strict=True))
    given = [f"{label}: at {'least' if bound > mean else 'most'} {bound:.2f}" for label, bound, mean in lines]
    reason = np.array("the model expects a share outside it", dtype=object)
    return Suspicion(
        PRIOR_ERROR_LOG_ODDS + losses * source.sizes,
        given,
        [f"{label}: {mean:.2f}" for label, _, mean in lines],
        reason,
    )
