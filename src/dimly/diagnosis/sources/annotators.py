"""Annotators and rules: how much each said, and how often it was right."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.removable import removable_voters
from dimly.supervision.roles import PseudoLabels
from dimly.supervision.source import Learnt, Source
from dimly.supervision.voted import Voted

COLUMNS = ["source", "annotator", "count", "coverage", "accuracy", "lower", "upper"]
COLUMNS += ["majority_accuracy", "agreement", "copy_of", "family", "share_of_votes", "can_drop"]


def annotator_table(audit: Audit) -> Any:
    """`accuracy` is the expected share of right votes. `majority_accuracy` is the majority's, on the same rows.

    Those marked `can_drop` could all be dropped together at no loss.
    """
    parts, originals = [], {copy: original for _, copy, original in audit.copies}
    spare = removable_voters(audit)
    n_votes = sum(source.ballots.sum() for source in audit.given.of(Voted))
    for source in audit.given.of(Voted):
        posterior, winners = audit.posterior[:, source.rows].T, source.majority()
        winners = winners / winners.sum(axis=1, keepdims=True)
        cast = source.ballots.tocoo()
        facts = audit.state.sources.get(str(source.name), Learnt()).numbers
        family = {name: number for number, kin in enumerate(facts.get("families", ()), start=1) for name in kin}
        voter, masks = source.ballot_annotator[cast.col], source.ballot_mask[cast.col]

        def total(
            values: Any, voter: Array = voter, weights: Array = cast.data, n: int = len(source.annotators)
        ) -> Array:
            return np.bincount(voter, weights * values, minlength=n)

        count, right = total(1.0), np.einsum("vk,vk->v", posterior[cast.row], masks).clip(0, 1)
        some = np.where(count > 0, count, np.nan)
        accuracy = total(right) / some
        # Votes whose truth is itself in doubt tell less, by the share of the variance that is hidden.
        hidden = total(right * (1 - right)) / some / np.maximum(accuracy * (1 - accuracy), 1e-9)
        effective = some * np.clip(1 - hidden, 0.02, 1)
        lower, upper = stats.beta.ppf([[0.025], [0.975]], accuracy * effective + 0.5, (1 - accuracy) * effective + 0.5)
        values = [
            source.name,
            [source.name if name is None else name for name in source.annotators],
            count.astype(int),
            np.minimum(count / audit.n_rows, 1),
            accuracy,
            np.minimum(lower, accuracy),
            np.maximum(upper, accuracy),
            total((posterior * winners).sum(axis=1)[cast.row]) / some,
            total(np.einsum("vk,vk->v", winners[cast.row], masks)) / some,
            [originals.get(source.voter_name(i), "") for i in range(len(count))],
            [family.get(name) for name in source.annotators],
            count / max(n_votes, 1),
            [(source.name, name) in spare for name in source.annotators],
        ]
        parts.append(pd.DataFrame(dict(zip(COLUMNS, values, strict=True))))
    table = pd.concat(parts) if parts else pd.DataFrame(columns=COLUMNS)
    return table.astype({"family": "Int64", "can_drop": bool}).sort_values("accuracy", kind="stable", ignore_index=True)


def confusion_tables(audit: Audit) -> dict[tuple[str, Any], Any]:
    """By source and annotator, the expected number of votes for each true and given class."""
    true = pd.Index(audit.classes, name="true")
    given = pd.Index(audit.classes, name="given")
    tables = {}
    for source in audit.given.of(Voted):
        for name, counts in zip(source.voters, source.confusion_counts(audit.posterior[:, source.rows].T), strict=True):
            tables[str(source.name), source.name if name is None else name] = pd.DataFrame(counts, true, given)
    return tables


def krippendorff_alpha(source: Source) -> float:
    """Agreement beyond chance, for unordered classes: 1 is perfect and 0 is chance. NaN where no row has two votes."""
    if not isinstance(source, Voted) or isinstance(source, PseudoLabels):
        return np.nan
    tally = source.tally()
    if not len(tally := tally[tally.sum(axis=1) > 1.5]):
        return np.nan
    by_row, by_class = tally.sum(axis=1), tally.sum(axis=0)
    observed = ((by_row**2 - (tally**2).sum(axis=1)) / (by_row - 1)).sum()
    expected = (by_class.sum() ** 2 - by_class @ by_class) / (by_class.sum() - 1)
    return float(1 - observed / expected) if expected > 0 else np.nan
