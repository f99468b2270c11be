"""Forecast from a voter's pilot what its votes on more rows would add, and choose the rows to ask about."""

from functools import cached_property

import numpy as np

from dimly.arrays import Array, indices_by_key
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.cross_fitting import cross_fitted_posterior
from dimly.diagnosis.planning.forecast import Gain, margins
from dimly.diagnosis.sources.cast_votes import CastVotes, Voter
from dimly.diagnosis.sources.refits import Removal
from dimly.errors import short_repr
from dimly.estimation import MIN_CHECKS

# The forecast uses at most this many of the pilot's rows, and as many of the other rows.
_SAMPLE_ROWS = 2000
# Pilot rows are matched with the others in at most this many bins of uncertainty, each of at least this many rows.
_MAX_BANDS, _MIN_ROWS_PER_BAND = 4, 40
# The typical error of the label model's expected gain, beyond sampling, as a share of the labels that a voter changes.
_MODEL_ERROR = 0.15


def rows_to_vote_on(audit: Audit, n_rows: int, has_voted: Array | None = None) -> Array:
    """Return the `n_rows` rows with the smallest margin between their top two classes, smallest first.

    Rows in the mask `has_voted` are left out. Checked rows are ranked as if they had no check. Otherwise they would get
    fewer votes than the rows that they represent, and the accuracy would be underestimated.
    """
    margin = margins(audit.held_out_probabilities("labels", as_settled=False))
    order = np.lexsort((np.random.default_rng(0).random(len(margin)), margin))
    return order[:n_rows] if has_voted is None else order[~has_voted[order]][:n_rows]


class MoreVotes:
    """The option of asking one voter about more rows, with a forecast of its gain in accuracy.

    The forecast comes from the pilot: the rows that the voter has already answered. Each is labelled twice, without and
    with the voter's votes. Its gain is the posterior probability of the new label minus that of the old, and the checks
    correct the mean gain. A language model is assumed to be asked about random rows, and any other voter about the
    least confident rows first.
    """

    def __init__(self, audit: Audit, votes: CastVotes, number: int) -> None:
        self._audit, self._votes, self._voter, n_rows = audit, votes, votes.voters[number], audit.sample.n_rows
        self.has_voted = np.isin(np.arange(n_rows), votes.row[votes.voter == number])
        self.has_voted[audit.unanswered.get(str(self._voter.title), [])] = True
        self.n_open, self.n_asked = int(np.sum(~self.has_voted)), int(self.has_voted.sum())
        (source,) = (source for source in audit.given.sources if source.name == self._voter.source)
        self.is_asked_at_random = bool(getattr(source, "follows_checks", False))
        is_measured = self.has_voted[audit.sample.rows[audit.sample.is_random_check]].sum() >= MIN_CHECKS
        self.needs = (
            "" if is_measured or not self.n_open else f"a pilot of {short_repr(self._voter.title)} on the checked rows"
        )

    def gain(self, n_rows: int) -> Gain:
        """Forecast the gain in accuracy from this voter's votes on `n_rows` more rows."""
        if self.needs or not n_rows:
            return Gain() if self.needs else Gain(0.0, 0.0, 0.0)
        gains, errors = self._gains_by_unanswered_row
        scale = self.n_open / len(gains) / self._audit.sample.n_rows
        bought = np.clip(n_rows / self.n_open * len(gains) - np.arange(len(gains)), 0, 1)
        bought = np.full(len(gains), n_rows / self.n_open) if self.is_asked_at_random else bought
        return Gain.around(scale * bought @ gains, scale * bought @ errors)

    @cached_property
    def _gains_by_unanswered_row(self) -> tuple[Array, Array]:
        """The expected gain on each of a sample of unanswered rows, and its part of the total's standard error.

        The least confident rows come first.
        """
        audit, rng = self._audit, np.random.default_rng(0)
        is_checked = np.isin(np.arange(len(self.has_voted)), audit.sample.checked)
        pilot, others = (rng.permutation(np.flatnonzero(rows)) for rows in (self.has_voted, ~self.has_voted))
        pilot, others = pilot[np.argsort(~is_checked[pilot], kind="stable")][:_SAMPLE_ROWS], others[:_SAMPLE_ROWS]
        # Label the pilot's rows as the other rows are labelled, and then again with this voter's votes.
        absent = self._pilot_only_voters(others)
        before = self._posterior_without(absent, np.append(pilot, others))
        after = self._posterior_without(absent - {self._voter}, pilot)
        change = 1.0 * audit.target.predicted_mask(after) - audit.target.predicted_mask(before[: len(pilot)])
        expected_gains = np.sum(change * self._posterior_without(frozenset(), pilot), axis=1)
        checked = np.flatnonzero(is_checked[pilot])
        observed_gains = change[checked, audit.evidence.exact_labels()[pilot[checked]]]
        gains, error = _correct_by_checks(expected_gains, np.abs(change).sum(axis=1) > 0, checked, observed_gains)
        # Carry the gains over to the other rows by their uncertainty. A checked row gains nothing.
        uncertainty = 1 - margins(before)
        pilot_uncertainty, order = uncertainty[: len(pilot)], np.argsort(-uncertainty[len(pilot) :], kind="stable")
        other_uncertainty = uncertainty[len(pilot) :][order]
        is_open = ~is_checked[others[order]]
        spread = other_uncertainty / max(pilot_uncertainty.mean(), 1e-9)
        return is_open * _extrapolate_gains(gains, pilot_uncertainty, other_uncertainty), is_open * error * spread

    def _pilot_only_voters(self, rows: Array) -> frozenset[Voter]:
        """Return this voter, and any other that most pilot rows have but most of `rows` lack, like another pilot."""
        votes = self._votes
        coverage = votes.totals(np.isin(votes.row, rows)) / len(rows)
        pilot_coverage = votes.totals(np.isin(votes.row, np.flatnonzero(self.has_voted))) / self.n_asked
        return frozenset([self._voter, *(votes.voters[i] for i in np.flatnonzero(pilot_coverage - coverage > 0.5))])

    def _posterior_without(self, voters: frozenset[Voter], rows: Array) -> Array:
        """Return the class probabilities of `rows` without the votes of `voters`, and without each row's check."""
        audit, sorted_rows = self._audit, np.sort(rows)
        evidence = Removal(voters=voters).applied_to(audit.evidence).take(sorted_rows)
        checked = np.flatnonzero(np.isin(sorted_rows, audit.sample.checked))
        arguments = audit.state.label_model, evidence, audit.channels, audit.out_of_fold[:, sorted_rows], checked, None
        return cross_fitted_posterior(*arguments).T[np.searchsorted(sorted_rows, rows)]


def _correct_by_checks(expected: Array, is_changed: Array, checked: Array, observed: Array) -> tuple[Array, float]:
    """Correct the pilot's expected gains by the gains observed on its `checked` rows.

    The correction is shrunk by the relative precision of the checks and the model. It applies only to rows whose label
    changed. Return the corrected gains, and the standard error of their mean.
    """
    changed_share = (is_changed.sum() + 1) / (len(expected) + 2)
    model_variance, check_variance = (_MODEL_ERROR * changed_share) ** 2, changed_share / len(checked)
    check_weight = model_variance / (model_variance + check_variance)
    shift = check_weight * np.mean(observed - expected[checked])
    error = np.sqrt(check_weight * check_variance + expected.var() / len(expected) + changed_share / len(expected))
    return expected + shift * is_changed / changed_share, float(error)


def _extrapolate_gains(gains: Array, uncertainty: Array, new_uncertainty: Array) -> Array:
    """Predict the gain on rows with `new_uncertainty` from the pilot's `gains` and `uncertainty`.

    Within each quantile bin of uncertainty, the gain is taken to be proportional to the uncertainty.
    """
    n_bands = int(np.clip(len(uncertainty) // _MIN_ROWS_PER_BAND, 1, _MAX_BANDS))
    edges = np.quantile(uncertainty, np.arange(1, n_bands) / n_bands)
    band, rates = np.searchsorted(edges, uncertainty), np.full(n_bands, gains.sum() / max(uncertainty.sum(), 1e-9))
    for rows in indices_by_key(band):
        rates[band[rows[0]]] = gains[rows].sum() / max(uncertainty[rows].sum(), 1e-9)
    return np.asarray(rates[np.searchsorted(edges, new_uncertainty)] * new_uncertainty)
