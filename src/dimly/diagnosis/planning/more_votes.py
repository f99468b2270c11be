"""What a voter would gain on the rows that it has not answered, forecast from its pilot; and which rows to send."""

from functools import cached_property

import numpy as np

from dimly.arrays import Array, split_by
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.cross_fitting import cross_fitted_posterior
from dimly.diagnosis.planning.forecast import Gain, margins
from dimly.diagnosis.sources.cast_votes import CastVotes, Voter
from dimly.diagnosis.sources.refits import Removal
from dimly.errors import shown
from dimly.estimation import LEAST_CHECKS

# The forecast looks at so many of the pilot's rows, and of the others.
_SAMPLE_ROWS = 2000
# The pilot's rows are matched with the others in so many bands of doubt, each of at least so many rows.
_BANDS, _ROWS_A_BAND = 4, 40
# How far a label model's own belief in a gain is off, beyond sampling: so much of the labels that the voter changes.
_MODEL_ERROR = 0.15


def rows_to_vote_on(audit: Audit, n_rows: int, has_voted: Array | None = None) -> Array:
    """Return the rows whose two likeliest classes are closest, without those that the voter `has_voted` on.

    Checked rows are ranked as if they had no answer. Left out, they would get fewer votes than the rows that they
    stand for, and the labels would measure worse than they are.
    """
    closeness = margins(audit.unchecked("labels", as_settled=False))
    order = np.lexsort((np.random.default_rng(0).random(len(closeness)), closeness))
    return order[:n_rows] if has_voted is None else order[~has_voted[order]][:n_rows]


class MoreVotes:
    """The pilot's rows are labelled twice: as the rows that the voter has not answered are, and with its votes too.

    The fit's belief in the new label, less that in the old, is the gain on a row. The checks correct its mean. A
    language model is asked about rows at random, and any other voter about the least sure first.
    """

    def __init__(self, audit: Audit, votes: CastVotes, number: int) -> None:
        self._audit, self._votes, self._voter, n_rows = audit, votes, votes.voters[number], audit.sample.n_rows
        self.has_voted = np.isin(np.arange(n_rows), votes.row[votes.voter == number])
        self.has_voted[audit.unanswered.get(str(self._voter.title), [])] = True
        self.n_open, self.n_asked = int(np.sum(~self.has_voted)), int(self.has_voted.sum())
        (source,) = (source for source in audit.given.sources if source.name == self._voter.source)
        self.is_asked_at_random = bool(getattr(source, "follows_checks", False))
        is_measured = self.has_voted[audit.sample.rows[audit.sample.measures]].sum() >= LEAST_CHECKS
        self.needs = (
            "" if is_measured or not self.n_open else f"a pilot of {shown(self._voter.title)} on the checked rows"
        )

    def gain(self, n_rows: int) -> Gain:
        if self.needs or not n_rows:
            return Gain() if self.needs else Gain(0.0, 0.0, 0.0)
        gains, errors = self._by_open_row
        scale = self.n_open / len(gains) / self._audit.sample.n_rows
        bought = np.clip(n_rows / self.n_open * len(gains) - np.arange(len(gains)), 0, 1)
        bought = np.full(len(gains), n_rows / self.n_open) if self.is_asked_at_random else bought
        return Gain.around(scale * bought @ gains, scale * bought @ errors)

    @cached_property
    def _by_open_row(self) -> tuple[Array, Array]:
        """The gain on a sample of the open rows, least sure first, and what each adds to the sum's standard error."""
        audit, rng = self._audit, np.random.default_rng(0)
        is_checked = np.isin(np.arange(len(self.has_voted)), audit.sample.checked)
        pilot, others = (rng.permutation(np.flatnonzero(rows)) for rows in (self.has_voted, ~self.has_voted))
        pilot, others = pilot[np.argsort(~is_checked[pilot], kind="stable")][:_SAMPLE_ROWS], others[:_SAMPLE_ROWS]
        absent = self._absent_from(others)
        old = self._labels_without(absent, np.append(pilot, others))
        new = self._labels_without(absent - {self._voter}, pilot)
        change = 1.0 * audit.target.decided(new) - audit.target.decided(old[: len(pilot)])
        believed = np.sum(change * self._labels_without(frozenset(), pilot), axis=1)
        checked = np.flatnonzero(is_checked[pilot])
        seen = change[checked, audit.evidence.exact_labels()[pilot[checked]]]
        gains, error = _corrected(believed, np.abs(change).sum(axis=1) > 0, checked, seen)
        doubt = 1 - margins(old)
        doubt_of_pilot, order = doubt[: len(pilot)], np.argsort(-doubt[len(pilot) :], kind="stable")
        doubt_of_others = doubt[len(pilot) :][order]
        is_open = ~is_checked[others[order]]
        spread = doubt_of_others / max(doubt_of_pilot.mean(), 1e-9)
        return is_open * _matched(gains, doubt_of_pilot, doubt_of_others), is_open * error * spread

    def _absent_from(self, rows: Array) -> frozenset[Voter]:
        """Return the voters that the pilot's rows mostly have and these mostly lack, such as other pilots."""
        votes = self._votes
        of_rows = votes.totals(np.isin(votes.row, rows)) / len(rows)
        of_pilot = votes.totals(np.isin(votes.row, np.flatnonzero(self.has_voted))) / self.n_asked
        return frozenset([self._voter, *(votes.voters[i] for i in np.flatnonzero(of_pilot - of_rows > 0.5))])

    def _labels_without(self, voters: frozenset[Voter], rows: Array) -> Array:
        """Return these rows' probabilities without some voters, each found without the row's own check."""
        audit, places = self._audit, np.sort(rows)
        evidence = Removal(voters=voters).applied_to(audit.evidence).take(places)
        checked = np.flatnonzero(np.isin(places, audit.sample.checked))
        given = audit.state.label_model, evidence, audit.channels, audit.out_of_fold[:, places], checked, None
        return cross_fitted_posterior(*given).T[np.searchsorted(places, rows)]


def _corrected(believed: Array, is_changed: Array, checked: Array, seen: Array) -> tuple[Array, float]:
    """Return the pilot's gains, moved toward those `seen` on its checks as far as they are surer; and their error."""
    share = (is_changed.sum() + 1) / (len(believed) + 2)
    of_model, of_checks = (_MODEL_ERROR * share) ** 2, share / len(checked)
    trust = of_model / (of_model + of_checks)
    shift = trust * np.mean(seen - believed[checked])
    error = np.sqrt(trust * of_checks + believed.var() / len(believed) + share / len(believed))
    return believed + shift * is_changed / share, float(error)


def _matched(gains: Array, doubt: Array, wanted_doubt: Array) -> Array:
    """Return the gain for rows of some doubt: the same part of it as the pilot's rows of like doubt have gained."""
    n_bands = int(np.clip(len(doubt) // _ROWS_A_BAND, 1, _BANDS))
    edges = np.quantile(doubt, np.arange(1, n_bands) / n_bands)
    band, rates = np.searchsorted(edges, doubt), np.full(n_bands, gains.sum() / max(doubt.sum(), 1e-9))
    for rows in split_by(band):
        rates[band[rows[0]]] = gains[rows].sum() / max(doubt[rows].sum(), 1e-9)
    return np.asarray(rates[np.searchsorted(edges, wanted_doubt)] * wanted_doubt)
