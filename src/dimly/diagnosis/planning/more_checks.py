"""What more checks would gain: the errors that they mend, and what they teach. They also narrow and accept."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from dimly.arrays import Array
from dimly.diagnosis.accuracy.acceptance import Acceptance
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.planning.forecast import Gain
from dimly.estimation import CONFIRMING_CHECKS, Sample

# How far what the next checks teach may be from its forecast: this share of it, and this share of the open rows.
_RELATIVE_ERROR, _LEAST_ERROR = 0.5, 0.02
# The figures after the checks are the medians of so many simulations.
_SIMULATIONS = 5


class MoreChecks:
    """The errors that more checks could teach away are taken to fall with the square root of their number.

    How many there are is measured by a refit with half of today's checks: today's belief in its own labels, less that
    in the refit's. `picked_share` of the new checks go to the least sure rows, and the others are drawn at random.
    """

    def __init__(self, audit: Audit, accepting: Acceptance, picked_share: float) -> None:
        self._audit, self._accepting, self._picked_share = audit, accepting, picked_share
        self._open = np.flatnonzero(audit.evidence.exact_labels()[: audit.sample.n_rows] < 0)
        self.n_open = len(self._open)
        is_measured = audit.n_measuring >= CONFIRMING_CHECKS and not audit.sample.is_unreached.mean() > 0.5
        self.needs = "" if is_measured or not self.n_open else f"{CONFIRMING_CHECKS} checks of random rows"

    @cached_property
    def _errors(self) -> Array:
        """Each open row's chance of being wrong, highest first, scaled to the accuracy that the checks measure."""
        measured = self._accepting.measured
        doubt = -np.sort(measured.confidence[self._open] - 1)
        n_wrong = (1 - measured.accuracy().value) * measured.sample.n_rows
        return np.asarray(np.minimum(doubt * (n_wrong + 1) / (doubt.sum() + 1), 1))

    @cached_property
    def _teachable(self) -> float:
        """The share of the errors that endless checks would teach away."""
        audit, beliefs = self._audit, self._accepting.measured.probabilities[self._open]
        checked = np.random.default_rng(0).permutation(audit.sample.checked)
        with_half = audit.refitted_without(checked[::2]).posterior[self._open]
        gained = np.sum(beliefs * (1.0 * audit.target.decided(beliefs) - audit.target.decided(with_half)))
        return float(np.clip(gained / (np.sqrt(2) - 1) / (self._errors.sum() + 1e-9), 0, 1))

    def gain(self, n_rows: int) -> Gain:
        if self.needs or not n_rows:
            return Gain() if self.needs else Gain(0.0, 0.0, 0.0)
        errors, sample, n_picked = self._errors, self._audit.sample, round(self._picked_share * n_rows)
        mended = errors[:n_picked].sum() + errors[n_picked:].sum() * (n_rows - n_picked) / max(
            self.n_open - n_picked, 1
        )
        progress = 1 - np.sqrt(len(sample.checked) / (len(sample.checked) + n_rows))
        taught = (errors.sum() - mended) * self._teachable * progress
        unsure_of_errors = mended / np.sqrt(1 + self._audit.n_measuring * errors.mean())
        unsure_of_lesson = _RELATIVE_ERROR * taught + _LEAST_ERROR * (self.n_open - n_rows) * progress
        return Gain.around(
            (mended + taught) / sample.n_rows, np.hypot(unsure_of_errors, unsure_of_lesson) / sample.n_rows
        )

    def afterwards(self, n_rows: int) -> tuple[float, float]:
        """Return the width of the accuracy's interval, and the share of the rows that are checked or accepted.

        The new checks are simulated, with answers as today's fit expects them.
        """
        if self.needs:
            return np.nan, np.nan
        rng, figures = np.random.default_rng(0), []
        for _ in range(_SIMULATIONS):
            accepting = self._after_simulated(n_rows, rng)
            _, lower, upper, _ = accepting.measured.accuracy()
            is_done = accepting.accepted | np.isin(
                np.arange(len(accepting.accepted)), accepting.measured.sample.checked
            )
            figures.append((upper - lower, is_done.mean()))
        width, share = np.median(figures, axis=0)
        return float(width), float(share)

    def _after_simulated(self, n_rows: int, rng: np.random.Generator) -> Acceptance:
        measured, n_picked = self._accepting.measured, round(self._picked_share * n_rows)
        ranked = self._open[np.argsort(measured.confidence[self._open], kind="stable")]
        rows = np.append(ranked[:n_picked], rng.permutation(ranked[n_picked:])[: n_rows - n_picked])
        chance = (np.arange(n_rows) >= n_picked) * (n_rows - n_picked) / max(self.n_open - n_picked, 1)
        sample, truth, chance_wrong = (
            measured.sample,
            np.full(measured.sample.n_rows, -1),
            np.zeros(measured.sample.n_rows),
        )
        chance_wrong[ranked] = self._errors
        is_wrong = rng.random(n_rows) < chance_wrong[rows]
        truth[rows] = (measured.given[rows] + is_wrong) % len(measured.target.classes)
        truth[sample.checked] = measured.truth
        sample = sample.then(Sample.of(rows, chance, sample.n_rows))
        return replace(self._accepting, measured=replace(measured, sample=sample, truth=truth[sample.checked]))
