"""How often each voter is right on the rows that it answered. Every table and sentence takes the figure from here."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, split_by
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.cast_votes import CastVotes
from dimly.estimation import Estimate, mean
from dimly.supervision.roles import PseudoLabels
from dimly.supervision.voted import Voted

CHECKS, AGREEMENT = "checks", "agreement"
ITS_ROWS, ALL_ROWS = "its rows", "all rows"
# Agreement cannot tell which of fewer voters is the one that errs.
_LEAST_VOTERS = 3
# Fewer checks of a voter say less than agreement does, and would rank a crowd by chance.
_FEW_CHECKS = 10


def voter_accuracy(audit: Audit, votes: CastVotes) -> Any:
    """Return a line for each voter: `accuracy`, `lower`, `upper`, its number of `checks`, and what it is `measured_by`.

    That is "checks", weighted by their chances; or for want of those, "agreement"; or else nothing, and there is no
    figure. It is `about` the voter's own rows; or about all rows, for one who was asked about rows because they were
    checked. `majority_accuracy` is the majority vote's on the same rows, by the same means.
    """
    winners = majority_labels(audit)
    from_checks, from_agreement = _from_checks(audit, votes, winners), _from_agreement(audit, votes, winners)
    n_checks, is_pilot = from_checks.pop("checks").astype(int), from_checks.pop("is_pilot") == 1
    by_agreement = (n_checks < _FEW_CHECKS) & from_agreement["accuracy"].notna()
    basis = np.select([by_agreement, n_checks > 0], [AGREEMENT, CHECKS], "")
    about = np.select([is_pilot & ~by_agreement, basis != ""], [ALL_ROWS, ITS_ROWS], "")
    table = from_checks.mask(by_agreement, from_agreement, axis=0)
    return table.assign(checks=n_checks, measured_by=basis, about=about)


def majority_labels(audit: Audit) -> Array:
    """Return the majority vote of all sources, by row and class. A tie is shared."""
    tally = audit.given.tally(np.arange(audit.n_rows))
    winners = tally >= tally.max(axis=1, keepdims=True) - 1e-9
    return np.asarray(winners / winners.sum(axis=1, keepdims=True))


def _from_checks(audit: Audit, votes: CastVotes, winners: Array) -> Any:
    sample, truth = audit.sample, audit.evidence.exact_labels()
    lines = np.tile([*Estimate(), np.nan, 0], (len(votes.voters), 1))
    n_measured = votes.totals(np.isin(votes.row, sample.rows[sample.measures]))
    votes = votes.where((n_measured[votes.voter] > 0) & (votes.row < sample.n_rows))
    majority_is_right = winners[sample.checked, truth[sample.checked]]
    for own in map(votes.where, split_by(votes.voter)):
        n_right, n_cast = (
            np.bincount(own.row, own.count * values, sample.n_rows)
            for values in (own.masks[own.ballot, truth[own.row]], 1)
        )
        right, is_pilot = (n_right / np.maximum(n_cast, 1e-9))[sample.checked], sample.is_favoured(n_cast > 0)
        found = mean(right, sample, among=n_cast > 0, new_rows=is_pilot)
        weights = sample.weights.rows[sample.answered] * (n_cast > 0)[sample.checked]
        lines[own.voter[0]] = *found, np.average(majority_is_right, weights=weights), is_pilot
    return pd.DataFrame(lines, columns=["accuracy", "lower", "upper", "checks", "majority_accuracy", "is_pilot"])


def _from_agreement(audit: Audit, votes: CastVotes, winners: Array) -> Any:
    """Return the expected share of right votes, if voters err independently.

    They seldom do. So the interval also holds that share under the tempered posterior, give or take all the errors
    that this expects in the labels, which could all favour the voter or all go against it.
    """
    independent, tempered = audit.posterior.T, audit.tempered_posterior.T
    accuracy, hedged = (votes.means(votes.chance_right(table)) for table in (independent, tempered))
    sampling = 1.96 * np.sqrt(hedged * (1 - hedged) / votes.totals().clip(1))
    margin = np.hypot(sampling, votes.means(1 - tempered.max(axis=1)[votes.row]))
    figures = {
        "accuracy": accuracy,
        "lower": np.minimum(hedged - margin, accuracy - sampling).clip(0),
        "upper": np.maximum(hedged + margin, accuracy + sampling).clip(max=1),
        "majority_accuracy": votes.means(np.sum(independent * winners, axis=1)[votes.row]),
    }
    return pd.DataFrame(figures).where(pd.Series(_is_seconded(audit, votes)), axis=0)


def _is_seconded(audit: Audit, votes: CastVotes) -> Array:
    """Return which voters are among enough others, on most of their rows, for agreement to show their accuracy.

    Rules agree where they were written alike, so they neither count nor get such a figure. Copies count once.
    """
    sources = [source for source in audit.evidence.of(Voted) if len(source) and not isinstance(source, PseudoLabels)]
    has_company = audit.evidence.with_sources(sources).n_votes()[votes.row] > votes.count
    are_enough = sum(len(source.active_voters) for source in sources) >= _LEAST_VOTERS
    return np.asarray(are_enough & ~votes.are_rules(audit.evidence) & (votes.means(has_company) > 0.5))
