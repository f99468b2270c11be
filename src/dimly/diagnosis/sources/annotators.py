"""Build the table of voters, their confusion matrices, and the inter-annotator agreement."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.advice import REMOVABLE, UNDECIDED, RemovalAdvice
from dimly.diagnosis.sources.cast_votes import CastVotes
from dimly.diagnosis.sources.voter_accuracy import CHECKS, majority_labels, voter_accuracy
from dimly.supervision.roles import PseudoLabels
from dimly.supervision.source import Source
from dimly.supervision.voted import Voted

COLUMNS = ["source", "annotator", "count", "coverage", "accuracy", "lower", "upper", "measured_by", "checks", "about"]
COLUMNS += ["majority_accuracy", "agreement", "copy_of", "family", "share_of_votes", "can_drop", "advice"]
# A voter with at least this coverage is expected to vote on every new row.
_REGULAR_COVERAGE = 0.9


def voter_table(audit: Audit, advice: RemovalAdvice) -> Any:
    """Return each voter's and rule's coverage, accuracy and agreement, least accurate first.

    The index is the voter's position in `advice.votes.voters`. The advice is only what is known without a refit.
    """
    votes, sources = advice.votes, audit.given.of(Voted)
    originals, counts = {copy: original for _, copy, original in audit.copies}, votes.totals()
    families = {
        (name, voter): number
        for name, learnt in audit.state.sources.items()
        for number, members in enumerate(learnt.numbers.get("families", ()), start=1)
        for voter in members
    }
    table = voter_accuracy(audit, votes).assign(
        source=[voter.source for voter in votes.voters],
        annotator=pd.Series([voter.title for voter in votes.voters]),
        count=counts.astype(int),
        coverage=np.minimum(counts / audit.n_rows, 1),
        agreement=votes.means(votes.probability_right(majority_labels(audit))) if len(counts) else np.nan,
        copy_of=[originals.get(source.voter_name(i), "") for source in sources for i in range(len(source.voters))],
        family=pd.array([families.get(voter) for voter in votes.voters], dtype="Int64"),
        share_of_votes=counts / max(counts.sum(), 1),
        can_drop=advice.adds_nothing,
        advice=np.where(advice.adds_nothing, REMOVABLE, UNDECIDED),
    )
    return table[COLUMNS].sort_values("accuracy", kind="stable")


def with_advice_from_refits(voters: Any, advice: RemovalAdvice) -> Any:
    """Return a `voter_table` with its `advice` and `can_drop` columns updated by refits.

    The voters that are marked `can_drop` can all be removed together.
    """
    by_voter = advice.by_voter[voters.index]
    return voters.assign(can_drop=by_voter == REMOVABLE, advice=by_voter).reset_index(drop=True)


def regular_voters(audit: Audit) -> list[str]:
    """Return the names of the voters, other than rules and duplicates, that answered nearly every row."""
    sources = [source for source in audit.evidence.of(Voted) if not isinstance(source, PseudoLabels)]
    votes = CastVotes.of(sources, len(audit.classes))
    is_regular = votes.totals() >= _REGULAR_COVERAGE * audit.sample.n_rows
    return [str(votes.voters[number].title) for number in np.flatnonzero(is_regular)]


def confusion_tables(audit: Audit, voters: Any) -> dict[tuple[str, Any], Any]:
    """Return each voter's confusion matrix by (source, voter), as expected votes by true and given class.

    A matrix comes from the checks if those measured the voter's accuracy, and otherwise from the posterior. For a voter
    whose accuracy is unknown, it shows only what the fit assumes.
    """
    true, given = (pd.Index(audit.classes, name=name) for name in ("true", "given"))
    sample, checks = audit.sample, np.zeros_like(audit.posterior.T)
    checks[sample.checked, audit.checks.truth] = sample.weights.rows[sample.answered]
    is_checked = set(voters.loc[voters["measured_by"] == CHECKS, ["source", "annotator"]].itertuples(index=False))
    tables = {}
    for source in audit.given.of(Voted):
        expected, checked = (source.confusion_counts(table[source.rows]) for table in (audit.posterior.T, checks))
        for name, counts, sampled in zip(source.voters, expected, checked, strict=True):
            key = str(source.name), source.name if name is None else name
            counts = sampled * counts.sum() / sampled.sum() if key in is_checked else counts
            tables[key] = pd.DataFrame(counts, true, given)
    return tables


def krippendorff_alpha(source: Source) -> float:
    """Return Krippendorff's alpha for unordered classes: the voters' agreement beyond chance, where 1 is perfect.

    It is NaN for rules, for a source without votes, and if no row has two votes.
    """
    if not isinstance(source, Voted) or isinstance(source, PseudoLabels):
        return np.nan
    tally = source.tally()
    if not len(tally := tally[tally.sum(axis=1) > 1.5]):
        return np.nan
    by_row, by_class = tally.sum(axis=1), tally.sum(axis=0)
    observed = ((by_row**2 - (tally**2).sum(axis=1)) / (by_row - 1)).sum()
    expected = (by_class.sum() ** 2 - by_class @ by_class) / (by_class.sum() - 1)
    return float(1 - observed / expected) if expected > 0 else np.nan
