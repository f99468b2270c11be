"""Compare the model's held-out log-likelihood with that of a baseline without features."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.cross_fitting import refit_channels
from dimly.objective.inference import statement_losses

# The quantile of the t-test. It is stricter than the usual 0.975, since these statements also chose the model.
_TEST_QUANTILE = 0.995


@dataclass(frozen=True)
class HeldOutScore:
    """The mean held-out log-likelihood per statement, of the `model` and `without_features`. Higher is better.

    `error` and `gain_error` are the standard errors of `model` and `gain`. `n_units` counts the units that tested the
    model, where a unit is the statements that are held out together.
    """

    model: float
    error: float
    without_features: float
    gain_error: float
    n_units: int

    @property
    def gain(self) -> float:
        """The log-likelihood per statement that the features add."""
        return self.model - self.without_features

    @property
    def is_better(self) -> bool:
        """Whether the gain from the features is statistically significant, by a one-sided t-test."""
        return bool(self.gain > stats.t.ppf(_TEST_QUANTILE, self.n_units - 1) * self.gain_error and self.gain > 1e-4)


def held_out_score(audit: Audit) -> HeldOutScore | None:
    """Cross-validate the model and the featureless baseline, or return None if no evidence can be held out.

    Each fold is scored with confusion matrices and a temperature that were chosen on the other folds.
    """
    if not audit.can_hold_out:
        return None
    held_out, folds = audit.held_out, range(audit.held_out.n_folds)
    channels = (refit_channels(held_out.folds.split(fold)[0], audit.channels, audit.out_of_fold) for fold in folds)
    tests = [held_out.test_objective(fold).with_channels(fold_channels) for fold, fold_channels in enumerate(channels)]

    def losses(fold: int, scores: Array) -> Array:
        """Return the loss of each unit that is held out in `fold`, and 0 for the other units."""
        return held_out.by_unit(statement_losses(tests[fold], held_out.padded(fold, audit.floor_scores(scores))), fold)

    baseline_losses = [losses(fold, audit.featureless_scores[fold]) for fold in folds]
    losses_by_scale = np.array(
        [[losses(fold, scale * audit.fold_scores[fold]) for fold in folds] for scale in _candidate_scales(audit)]
    )
    totals = losses_by_scale.sum(axis=2)
    model_losses = sum(losses_by_scale[np.argmin(totals.sum(axis=1) - totals[:, fold]), fold] for fold in folds)
    weights = np.sum([held_out.unit_weights(fold) for fold in folds], axis=0)
    model_losses, gains = np.asarray(model_losses), np.sum(baseline_losses, axis=0) - model_losses
    (loss, error), (gain, gain_error) = (
        _mean_and_error(values[weights > 0], weights[weights > 0]) for values in (model_losses, gains)
    )
    return HeldOutScore(-loss, error, -loss - gain, gain_error, int(np.count_nonzero(weights)))


def _mean_and_error(totals: Array, weights: Array) -> tuple[float, float]:
    """Return the mean per statement and its standard error, from each unit's total and number of statements."""
    weight, n = weights.sum() or 1.0, len(totals)
    residuals = totals - weights * totals.sum() / weight
    return float(totals.sum() / weight), float(np.sqrt(residuals @ residuals * n / max(n - 1, 1)) / weight)


def _candidate_scales(audit: Audit) -> tuple[float, ...]:
    """Return the inverse temperatures to try on the held-out scores.

    There are several only if the fit chose its scale on these same folds, which would otherwise flatter the score.
    """
    was_rescaled = abs(audit.leading_recipe.weight - 1) > 1e-9
    return (1.0, 0.5, 0.7, 1.4) if was_rescaled and not audit.state.baseline else (1.0,)
