"""Rank systems by mean score or win rate, from judges' votes corrected by the checks."""

from typing import Any

import numpy as np
import pandas as pd

from dimly import limits
from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.population.regression import cluster_numbers, require_random_checks
from dimly.diagnosis.population.shares import resolve_column
from dimly.errors import DimlyError, RowError, format_list, option
from dimly.estimation import MIN_CHECKS
from dimly.estimation.ranking import ScoreEntries, rank_systems
from dimly.supervision.target import OrdinalTarget


def score_table(audit: Audit, by: Any, cluster: Any) -> Any:
    """Return a leaderboard of each system's mean score, where the classes are numbers or are ordered."""
    values = pd.to_numeric(pd.Series(list(map(str, audit.classes))), errors="coerce").to_numpy(dtype=float)
    if not np.isfinite(values).all():
        values = _require_ordered(
            audit, "A mean score needs classes that are numbers, or ordered from lowest to highest"
        ).values
    lowest, scale = values.min(), np.ptp(values)
    table = _leaderboard(audit, [_system_column(audit, by)], [(values - lowest) / scale], cluster)
    table[["estimate", "lower", "upper"]] = lowest + scale * table[["estimate", "lower", "upper"]]
    return table


def win_rate_table(audit: Audit, a: Any, b: Any, cluster: Any) -> Any:
    """Return a leaderboard of each system's win rate. A class between the two wins counts as a partial win."""
    order = _require_ordered(audit, 'Win rates need classes that are ordered from "a wins" to "b wins"').order
    b_wins = np.array([order.index(label) for label in audit.classes]) / (len(order) - 1)
    return _leaderboard(audit, [_system_column(audit, a), _system_column(audit, b)], [1 - b_wins, b_wins], cluster)


def _require_ordered(audit: Audit, need: str) -> OrdinalTarget:
    """Return the audit's ordered target, or raise DimlyError with the text `need` if the classes have no order."""
    if not isinstance(audit.target, OrdinalTarget):
        raise DimlyError(f"{need}. Fit again with {option('order')}, for the classes {format_list(audit.classes)}.")
    return audit.target


def _system_column(audit: Audit, by: Any) -> Any:
    """Return each row's system, or raise RowError for the first row where it is missing."""
    column = resolve_column(audit, by)
    if (is_missing := (column.isna() | (column == "")).to_numpy()).any():
        raise RowError(
            "There is no system in {row}. Fill it in, or leave the row out of the fit.", int(is_missing.argmax())
        )
    return column


def _leaderboard(audit: Audit, sides: list[Any], values: list[Array], cluster: Any) -> Any:
    """Return each system's mean value, with its 95% interval and its possible ranks, best first.

    A row has one side for a score, and two for a contest. For each side, `sides` has every row's system, and `values`
    has what each class is worth to that system, from 0 to 1.
    """
    require_random_checks(audit, MIN_CHECKS)
    sample, probabilities = audit.sample, audit.held_out_probabilities("labels")
    system, names = pd.factorize(pd.concat([side.astype(object) for side in sides]), sort=True)
    limits.check("Systems", len(names), limits.SYSTEMS, "Is this a column of ids?")
    scores = np.full((len(sides), sample.n_rows), np.nan)
    scores[:, sample.checked] = np.array(values)[:, audit.checks.truth]
    rows, predicted = np.tile(np.arange(sample.n_rows), len(sides)), (np.array(values) @ probabilities.T).ravel()
    cluster = None if cluster is None else resolve_column(audit, cluster)
    clusters = cluster_numbers(audit, pd.DataFrame(index=range(sample.n_rows)), cluster)
    table = pd.DataFrame(
        rank_systems(ScoreEntries(rows, system, predicted, scores.ravel()), sample, clusters)._asdict()
    )
    table = table.assign(rows=np.bincount(system)).set_axis(pd.Index(names.tolist(), name="system"))
    return table.sort_values("estimate", ascending=False, kind="stable")
