"""Forecast what more checks would add to the accuracy, its interval and the accepted rows."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from dimly.arrays import Array
from dimly.diagnosis.accuracy.acceptance import Acceptance
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.planning.forecast import Gain
from dimly.estimation import CONFIRMING_CHECKS, Sample

# The standard error of the gain from retraining has two parts: a share of that gain, and one of the unchecked rows.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 0.5, 0.02
# The interval's width and the accepted share after more checks are medians over this many simulations.
_SIMULATIONS = 5


class MoreChecks:
    """The option of checking more rows, with a forecast of its gain in accuracy.

    A check corrects its own row, and improves the model on the others. The errors that the model can still learn to
    avoid are assumed to fall as one over the square root of the number of checks. `picked_share` of the new checks go
    to the least confident rows, and the others are drawn at random.
    """

    def __init__(self, audit: Audit, acceptance: Acceptance, picked_share: float) -> None:
        self._audit, self._acceptance, self._picked_share = audit, acceptance, picked_share
        self._unchecked = np.flatnonzero(audit.evidence.exact_labels()[: audit.sample.n_rows] < 0)
        self.n_open = len(self._unchecked)
        is_measured = audit.n_random_checks >= CONFIRMING_CHECKS and not audit.sample.is_unreached.mean() > 0.5
        self.needs = "" if is_measured or not self.n_open else f"{CONFIRMING_CHECKS} checks of random rows"

    @cached_property
    def _error_probabilities(self) -> Array:
        """The unchecked rows' error probabilities, highest first, scaled to match the measured accuracy."""
        measured = self._acceptance.measured
        uncertainty = -np.sort(measured.confidence[self._unchecked] - 1)
        n_wrong = (1 - measured.accuracy().value) * measured.sample.n_rows
        return np.asarray(np.minimum(uncertainty * (n_wrong + 1) / (uncertainty.sum() + 1), 1))

    @cached_property
    def _learnable_share(self) -> float:
        """The share of the errors that the model would learn to avoid with unlimited checks.

        It is extrapolated from a refit with half of the checks: the expected number of right labels now, minus that of
        the refit, both under the current probabilities.
        """
        audit, probabilities = self._audit, self._acceptance.measured.probabilities[self._unchecked]
        checked = np.random.default_rng(0).permutation(audit.sample.checked)
        half_posterior = audit.refitted_without(checked[::2]).posterior[self._unchecked]
        gained = np.sum(
            probabilities
            * (1.0 * audit.target.predicted_mask(probabilities) - audit.target.predicted_mask(half_posterior))
        )
        return float(np.clip(gained / (np.sqrt(2) - 1) / (self._error_probabilities.sum() + 1e-9), 0, 1))

    def gain(self, n_rows: int) -> Gain:
        """Forecast the gain from `n_rows` more checks: the errors that they correct, and those retraining avoids."""
        if self.needs or not n_rows:
            return Gain() if self.needs else Gain(0.0, 0.0, 0.0)
        errors, sample, n_picked = self._error_probabilities, self._audit.sample, round(self._picked_share * n_rows)
        n_corrected = errors[:n_picked].sum() + errors[n_picked:].sum() * (n_rows - n_picked) / max(
            self.n_open - n_picked, 1
        )
        progress = 1 - np.sqrt(len(sample.checked) / (len(sample.checked) + n_rows))
        n_avoided = (errors.sum() - n_corrected) * self._learnable_share * progress
        corrected_error = n_corrected / np.sqrt(1 + self._audit.n_random_checks * errors.mean())
        avoided_error = _RELATIVE_ERROR * n_avoided + _ABSOLUTE_ERROR * (self.n_open - n_rows) * progress
        return Gain.around(
            (n_corrected + n_avoided) / sample.n_rows, np.hypot(corrected_error, avoided_error) / sample.n_rows
        )

    def forecast_width_and_accepted(self, n_rows: int) -> tuple[float, float]:
        """Forecast the accuracy interval's width, and the share of rows checked or accepted, after more checks.

        The `n_rows` new checks are simulated, with errors as the current fit expects them. Both values are NaN if there
        are too few checks to forecast from.
        """
        if self.needs:
            return np.nan, np.nan
        rng, figures = np.random.default_rng(0), []
        for _ in range(_SIMULATIONS):
            acceptance = self._simulate_checks(n_rows, rng)
            _, lower, upper, _ = acceptance.measured.accuracy()
            is_done = acceptance.accepted | np.isin(
                np.arange(len(acceptance.accepted)), acceptance.measured.sample.checked
            )
            figures.append((upper - lower, is_done.mean()))
        width, share = np.median(figures, axis=0)
        return float(width), float(share)

    def _simulate_checks(self, n_rows: int, rng: np.random.Generator) -> Acceptance:
        """Simulate `n_rows` more checks, and return the `Acceptance` that they would lead to."""
        measured, n_picked = self._acceptance.measured, round(self._picked_share * n_rows)
        ranked = self._unchecked[np.argsort(measured.confidence[self._unchecked], kind="stable")]
        rows = np.append(ranked[:n_picked], rng.permutation(ranked[n_picked:])[: n_rows - n_picked])
        inclusion_probability = (np.arange(n_rows) >= n_picked) * (n_rows - n_picked) / max(self.n_open - n_picked, 1)
        sample = measured.sample
        truth, error_probability = np.full(sample.n_rows, -1), np.zeros(sample.n_rows)
        error_probability[ranked] = self._error_probabilities
        is_wrong = rng.random(n_rows) < error_probability[rows]
        truth[rows] = (measured.label_indices[rows] + is_wrong) % len(measured.target.classes)
        truth[sample.checked] = measured.truth
        sample = sample.followed_by(Sample.of(rows, inclusion_probability, sample.n_rows))
        return replace(self._acceptance, measured=replace(measured, sample=sample, truth=truth[sample.checked]))
