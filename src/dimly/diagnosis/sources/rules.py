"""A table for the rules' author."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, softmax
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.cast_votes import CastVotes
from dimly.diagnosis.sources.voter_accuracy import voter_accuracy
from dimly.kinds.rules import SILENCE, Rules
from dimly.supervision.classes import named_sets

COLUMNS = ["source", "rule", "answer", "fires", "coverage", "overlap", "conflicts", "precision"]
COLUMNS += ["exact_rows", "exact_precision", "weight", "exact_lower", "exact_upper"]


def rule_table(audit: Audit) -> Any:
    """Return a line for each rule.

    `overlap` and `conflicts` are the shares of a rule's rows where another fires too, or gives another class.
    `precision` is measured by drawn checks, with the interval `exact_lower` to `exact_upper`, and is NaN without any.
    `exact_precision` falls back on all `exact_rows`, picked or not. `weight` is what a vote adds to a class's log-odds.
    """
    sources = audit.evidence.of(Rules)
    known = audit.evidence.exact_labels()
    firing, by_class = np.zeros(audit.n_rows), np.zeros((audit.n_rows, len(audit.classes)))
    for source in sources:
        fired = source.ballots * _written(source)
        firing[source.rows] += fired.sum(axis=1)
        by_class[source.rows] += fired @ source.ballot_mask
    parts = []
    for source in sources:
        cast, opinions = source.ballots.tocoo(), source.opinions(None)
        row = np.asarray(source.rows)[cast.row]
        masks = source.ballot_mask[cast.col]
        rule = source.ballot_annotator[cast.col]
        chosen = audit.state.label_model.voter_weights.of(source)[rule]
        votes = pd.DataFrame(
            {
                "overlap": firing[row] > 1,
                "conflicts": (by_class[row] * masks).max(axis=1) < firing[row],
                "exact_precision": np.where(known[row] >= 0, masks[np.arange(len(row)), known[row]], np.nan),
                "weight": chosen[:, 0] * opinions.logs.max(axis=1)[cast.col]
                + chosen[:, 1] * opinions.votes.max(axis=1)[cast.col],
            }
        ).groupby(rule)
        every = np.arange(len(source.voters))
        table = votes.mean().assign(fires=votes.size(), exact_rows=votes["exact_precision"].count()).reindex(every)
        measured = voter_accuracy(audit, CastVotes.of([source], len(audit.classes)))
        table[["precision", "exact_lower", "exact_upper"]] = measured[["accuracy", "lower", "upper"]].to_numpy()
        table["exact_precision"] = table["precision"].fillna(table["exact_precision"])
        given = np.zeros((len(every), len(audit.classes)), dtype=bool)
        np.logical_or.at(given, source.ballot_annotator, source.ballot_mask)
        answers = np.where(given.any(axis=1), named_sets(given, audit.classes), np.array(None))
        table = table.fillna({"fires": 0, "exact_rows": 0}).astype({"fires": int, "exact_rows": int})
        parts.append(
            table.assign(
                source=source.name, rule=source.voters, answer=answers, coverage=table["fires"] / audit.n_rows
            )[COLUMNS]
        )
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=COLUMNS)


def _written(source: Rules) -> Array:
    return np.array([voter != SILENCE for voter in source.voters], dtype=bool)[source.ballot_annotator]


def uncovered_table(audit: Audit) -> Any:
    """The rows where no rule fires, with the model's guess, least sure first. They show which rules are missing."""
    sources = audit.evidence.of(Rules)
    open_rows = (np.arange(audit.n_rows) < audit.sample.n_rows) & bool(sources)
    for source in sources:
        open_rows[np.asarray(source.rows)[source.ballots @ _written(source) > 0]] = False
    rows = np.flatnonzero(open_rows)
    eta = softmax(audit.scores[:, rows])
    table = pd.DataFrame(
        {"row": rows, "likeliest": np.array(audit.classes)[eta.argmax(axis=0)], "confidence": eta.max(axis=0)}
    )
    return table.sort_values("confidence", kind="stable", ignore_index=True)
