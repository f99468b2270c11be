"""The likelihood of held-out statements, beside that of a model without features."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.cross_fitting import relearnt_channels
from dimly.objective.inference import statement_losses

# Stricter than the usual 0.975, since the model was chosen among several on these statements.
_LEVEL = 0.995


@dataclass(frozen=True)
class HeldOutScore:
    """Mean log-likelihoods of the held-out statements that test a model, and standard errors. Higher is better."""

    model: float
    error: float
    without_features: float
    gain_error: float
    n_units: int

    @property
    def gain(self) -> float:
        return self.model - self.without_features

    @property
    def is_better(self) -> bool:
        return bool(self.gain > stats.t.ppf(_LEVEL, self.n_units - 1) * self.gain_error and self.gain > 1e-4)


def held_out_score(audit: Audit) -> HeldOutScore | None:
    """Each fold is judged under channels, and at a confidence, that the other folds chose."""
    if not audit.can_hold_out:
        return None
    held_out, folds = audit.held_out, range(audit.held_out.n_folds)
    channels = (relearnt_channels(held_out.folds.split(fold)[0], audit.channels, audit.out_of_fold) for fold in folds)
    tests = [held_out.testing(fold).with_channels(relearnt) for fold, relearnt in enumerate(channels)]

    def losses(fold: int, scores: Array) -> Array:
        return held_out.by_unit(statement_losses(tests[fold], held_out.padded(fold, audit.fair(scores))), fold)

    plain = [losses(fold, audit.featureless_scores[fold]) for fold in folds]
    tried = np.array([[losses(fold, scale * audit.fold_scores[fold]) for fold in folds] for scale in _scales(audit)])
    totals = tried.sum(axis=2)
    ours = sum(tried[np.argmin(totals.sum(axis=1) - totals[:, fold]), fold] for fold in folds)
    weights = np.sum([held_out.unit_weights(fold) for fold in folds], axis=0)
    ours, gains = np.asarray(ours), np.sum(plain, axis=0) - ours
    (loss, error), (gain, gain_error) = (
        _mean_and_error(one[weights > 0], weights[weights > 0]) for one in (ours, gains)
    )
    return HeldOutScore(-loss, error, -loss - gain, gain_error, int(np.count_nonzero(weights)))


def _mean_and_error(totals: Array, weights: Array) -> tuple[float, float]:
    """For each statement, from the totals of units that hold different numbers of them."""
    weight, n = weights.sum() or 1.0, len(totals)
    residuals = totals - weights * totals.sum() / weight
    return float(totals.sum() / weight), float(np.sqrt(residuals @ residuals * n / max(n - 1, 1)) / weight)


def _scales(audit: Audit) -> tuple[float, ...]:
    """Multiples of the scores to choose among again, where the fit chose their scale on these same folds."""
    was_rescaled = abs(audit.leading_recipe.weight - 1) > 1e-9
    return (1.0, 0.5, 0.7, 1.4) if was_rescaled and not audit.state.baseline else (1.0,)
