"""Estimate each voter's accuracy on the rows that it answered, for every table and sentence that shows it."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, indices_by_key
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.cast_votes import CastVotes
from dimly.estimation import Z_95, Estimate, mean
from dimly.supervision.roles import PseudoLabels
from dimly.supervision.voted import Voted

# The values of the columns `measured_by` and `about`.
CHECKS, AGREEMENT = "checks", "agreement"
ITS_ROWS, ALL_ROWS = "its rows", "all rows"
# With fewer voters than this, agreement cannot show which of them is wrong.
_MIN_VOTERS = 3
# With fewer checks than this, agreement is the better estimate: the checks would rank a crowd at random.
_MIN_CHECKS = 10


def voter_accuracy(audit: Audit, votes: CastVotes) -> Any:
    """Return each voter's `accuracy` with a 95% interval, its number of `checks`, and how it was measured.

    `measured_by` is "checks", which are weighted by their inclusion probabilities; "agreement" with other voters, if
    the checks are too few; or "", and then the accuracy is NaN. `about` is "its rows", or "all rows" for a voter that
    was asked about rows because they were checked, as in a pilot. `majority_accuracy` is the accuracy of the majority
    vote on the same rows, measured in the same way.
    """
    winners = majority_labels(audit)
    from_checks, from_agreement = (
        _accuracy_from_checks(audit, votes, winners),
        _accuracy_from_agreement(audit, votes, winners),
    )
    n_checks, is_pilot = from_checks.pop("checks").astype(int), from_checks.pop("is_pilot") == 1
    by_agreement = (n_checks < _MIN_CHECKS) & from_agreement["accuracy"].notna()
    basis = np.select([by_agreement, n_checks > 0], [AGREEMENT, CHECKS], "")
    about = np.select([is_pilot & ~by_agreement, basis != ""], [ALL_ROWS, ITS_ROWS], "")
    table = from_checks.mask(by_agreement, from_agreement, axis=0)
    return table.assign(checks=n_checks, measured_by=basis, about=about)


def majority_labels(audit: Audit) -> Array:
    """Return the majority vote of all sources, with shape (n_rows, n_classes). Tied classes share the weight 1."""
    tally = audit.given.tally(np.arange(audit.n_rows))
    winners = tally >= tally.max(axis=1, keepdims=True) - 1e-9
    return np.asarray(winners / winners.sum(axis=1, keepdims=True))


def _accuracy_from_checks(audit: Audit, votes: CastVotes, winners: Array) -> Any:
    """Estimate each voter's accuracy from the drawn checks among its rows. `winners` is the majority vote."""
    sample, truth = audit.sample, audit.evidence.exact_labels()
    lines = np.tile([*Estimate(), np.nan, 0], (len(votes.voters), 1))
    n_measured = votes.totals(np.isin(votes.row, sample.rows[sample.is_random_check]))
    votes = votes.where((n_measured[votes.voter] > 0) & (votes.row < sample.n_rows))
    majority_is_right = winners[sample.checked, truth[sample.checked]]
    for voter_votes in map(votes.where, indices_by_key(votes.voter)):
        n_right, n_cast = (
            np.bincount(voter_votes.row, voter_votes.count * values, sample.n_rows)
            for values in (voter_votes.masks[voter_votes.ballot, truth[voter_votes.row]], 1)
        )
        right, is_pilot = (n_right / np.maximum(n_cast, 1e-9))[sample.checked], sample.is_oversampled(n_cast > 0)
        estimate = mean(right, sample, among=n_cast > 0, new_rows=is_pilot)
        weights = sample.weights.rows[sample.answered] * (n_cast > 0)[sample.checked]
        lines[voter_votes.voter[0]] = *estimate, np.average(majority_is_right, weights=weights), is_pilot
    return pd.DataFrame(lines, columns=["accuracy", "lower", "upper", "checks", "majority_accuracy", "is_pilot"])


def _accuracy_from_agreement(audit: Audit, votes: CastVotes, winners: Array) -> Any:
    """Estimate each voter's accuracy under the posterior, which assumes that voters err independently.

    They seldom do. So the interval also covers the accuracy under the tempered posterior, plus or minus all the label
    errors which that posterior expects, since they could all favour the voter or all go against it. The figures are NaN
    for a voter with too few others to compare with.
    """
    independent, tempered = audit.posterior.T, audit.tempered_posterior.T
    accuracy, tempered_accuracy = (votes.means(votes.probability_right(table)) for table in (independent, tempered))
    sampling_margin = Z_95 * np.sqrt(tempered_accuracy * (1 - tempered_accuracy) / votes.totals().clip(1))
    margin = np.hypot(sampling_margin, votes.means(1 - tempered.max(axis=1)[votes.row]))
    figures = {
        "accuracy": accuracy,
        "lower": np.minimum(tempered_accuracy - margin, accuracy - sampling_margin).clip(0),
        "upper": np.maximum(tempered_accuracy + margin, accuracy + sampling_margin).clip(max=1),
        "majority_accuracy": votes.means(np.sum(independent * winners, axis=1)[votes.row]),
    }
    return pd.DataFrame(figures).where(pd.Series(_has_enough_overlap(audit, votes)), axis=0)


def _has_enough_overlap(audit: Audit, votes: CastVotes) -> Array:
    """Return a mask of the voters whose accuracy can be estimated from agreement.

    That needs three voters in all, and another vote on most of the voter's rows. Duplicate voters count once. Rules
    agree because they were written alike, so they neither count nor get an estimate.
    """
    sources = [source for source in audit.evidence.of(Voted) if len(source) and not isinstance(source, PseudoLabels)]
    has_other_vote = audit.evidence.with_sources(sources).n_votes()[votes.row] > votes.count
    are_enough = sum(len(source.active_voters) for source in sources) >= _MIN_VOTERS
    return np.asarray(are_enough & ~votes.are_rules(audit.evidence) & (votes.means(has_other_vote) > 0.5))
