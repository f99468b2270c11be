"""Combining and rescaling models' scores on held-out evidence."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize_scalar

from dimly.fitting.heldout import HeldOut, Trial
from dimly.fitting.recipes import Recipe

_BLEND_STEPS = 4


def rescaled(held_out: HeldOut, trial: Trial) -> Trial:
    """The trial with its scores divided by the best held-out temperature, since annealing inflates confidence."""

    def at(log_scale: float) -> Trial:
        scale = float(np.exp(log_scale))
        scores = [scale * part for part in trial.scores]
        return Trial(replace(trial.recipe, weight=scale), scores, held_out.unit_losses(scores))

    found = minimize_scalar(lambda x: at(x).total + x**2, bounds=(-3, 0.5), options={"xatol": 0.03})
    return at(found.x)


def blend(held_out: HeldOut, trials: list[Trial]) -> tuple[list[Recipe], Trial]:
    """An average of scores, built greedily from the best model. Coarse weights cannot overfit few statements."""
    best = current = min(trials, key=lambda trial: trial.total)
    shares = best_shares = np.array([trial is best for trial in trials], dtype=float)
    for step in range(2, _BLEND_STEPS + 1 if len(trials) > 1 else 0):
        options = []
        for trial in trials:
            scores = [old + (new - old) / step for old, new in zip(current.scores, trial.scores, strict=True)]
            options.append(Trial(current.recipe, scores, held_out.unit_losses(scores)))
        pick = int(np.argmin([option.total for option in options]))
        current, shares = options[pick], shares + (np.eye(len(trials))[pick] - shares) / step
        if current.total < best.total - 0.5:
            best, best_shares = current, shares
    order = sorted(np.flatnonzero(best_shares), key=lambda i: (-round(best_shares[i], 6), trials[i].total))
    return [
        replace(trials[i].recipe, weight=float(trials[i].recipe.weight * best_shares[i])) for i in order
    ], best
