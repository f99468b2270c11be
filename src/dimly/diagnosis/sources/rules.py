"""Report each rule's coverage, overlap, conflicts and precision, and the rows that no rule covers."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, softmax
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.cast_votes import CastVotes
from dimly.diagnosis.sources.voter_accuracy import voter_accuracy
from dimly.kinds.rules import FALLBACK_RULE, Rules
from dimly.supervision.classes import format_class_sets

COLUMNS = ["source", "rule", "answer", "fires", "coverage", "overlap", "conflicts", "precision"]
COLUMNS += ["exact_rows", "exact_precision", "weight", "exact_lower", "exact_upper"]


def rule_table(audit: Audit) -> Any:
    """Return each rule's coverage, overlap, conflicts, precision and weight.

    `overlap` and `conflicts` are the shares of a rule's rows where another rule fires too, or gives another class.
    `precision` is measured by randomly drawn checks, with the interval `exact_lower` to `exact_upper`, and is NaN
    without any. `exact_precision` then falls back on all `exact_rows`, drawn or not. `weight` is what the rule's vote
    adds to a class's log-odds.
    """
    sources = audit.evidence.of(Rules)
    exact_labels = audit.evidence.exact_labels()
    n_firing, by_class = np.zeros(audit.n_rows), np.zeros((audit.n_rows, len(audit.classes)))
    for source in sources:
        fired = source.ballots * _is_real_rule(source)
        n_firing[source.rows] += fired.sum(axis=1)
        by_class[source.rows] += fired @ source.ballot_mask
    parts = []
    for source in sources:
        cast, opinions = source.ballots.tocoo(), source.ballot_scores(None)
        row = np.asarray(source.rows)[cast.row]
        masks = source.ballot_mask[cast.col]
        rule = source.ballot_annotator[cast.col]
        rule_weights = audit.state.label_model.voter_weights.for_source(source)[rule]
        votes = pd.DataFrame(
            {
                "overlap": n_firing[row] > 1,
                "conflicts": (by_class[row] * masks).max(axis=1) < n_firing[row],
                "exact_precision": np.where(
                    exact_labels[row] >= 0, masks[np.arange(len(row)), exact_labels[row]], np.nan
                ),
                "weight": rule_weights[:, 0] * opinions.logs.max(axis=1)[cast.col]
                + rule_weights[:, 1] * opinions.votes.max(axis=1)[cast.col],
            }
        ).groupby(rule)
        rule_indices = np.arange(len(source.voters))
        table = (
            votes.mean().assign(fires=votes.size(), exact_rows=votes["exact_precision"].count()).reindex(rule_indices)
        )
        measured = voter_accuracy(audit, CastVotes.of([source], len(audit.classes)))
        table[["precision", "exact_lower", "exact_upper"]] = measured[["accuracy", "lower", "upper"]].to_numpy()
        table["exact_precision"] = table["precision"].fillna(table["exact_precision"])
        classes_of_rule = np.zeros((len(rule_indices), len(audit.classes)), dtype=bool)
        np.logical_or.at(classes_of_rule, source.ballot_annotator, source.ballot_mask)
        answers = np.where(
            classes_of_rule.any(axis=1), format_class_sets(classes_of_rule, audit.classes), np.array(None)
        )
        table = table.fillna({"fires": 0, "exact_rows": 0}).astype({"fires": int, "exact_rows": int})
        parts.append(
            table.assign(
                source=source.name, rule=source.voters, answer=answers, coverage=table["fires"] / audit.n_rows
            )[COLUMNS]
        )
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=COLUMNS)


def _is_real_rule(source: Rules) -> Array:
    """Return a mask of the source's ballots that come from real rules, and not from the `FALLBACK_RULE` stand-in."""
    return np.array([voter != FALLBACK_RULE for voter in source.voters], dtype=bool)[source.ballot_annotator]


def uncovered_table(audit: Audit) -> Any:
    """Return the rows where no rule fires, with the model's prediction, least confident first.

    These rows show which rules are missing. The table is empty if there are no rules.
    """
    sources = audit.evidence.of(Rules)
    is_uncovered = (np.arange(audit.n_rows) < audit.sample.n_rows) & bool(sources)
    for source in sources:
        is_uncovered[np.asarray(source.rows)[source.ballots @ _is_real_rule(source) > 0]] = False
    rows = np.flatnonzero(is_uncovered)
    probabilities = softmax(audit.scores[:, rows])
    table = pd.DataFrame(
        {
            "row": rows,
            "likeliest": np.array(audit.classes)[probabilities.argmax(axis=0)],
            "confidence": probabilities.max(axis=0),
        }
    )
    return table.sort_values("confidence", kind="stable", ignore_index=True)
