"""Rescale and blend the scores of several models, using held-out evidence."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from dimly.arrays import TINY, Array
from dimly.fitting.heldout import SIGNIFICANT_STANDARD_ERRORS, HeldOut, Trial, best_of, paired_difference
from dimly.fitting.recipes import Recipe
from dimly.label_model.calibration import best_scale
from dimly.label_model.stacking import stack

# The smallest share of a blend that justifies the cost of fitting a model.
_LEAST_SHARE = 0.1


def rescaled_trial(held_out: HeldOut, recipe: Recipe, scores: list[Array]) -> Trial:
    """Return the recipe's trial, with its scores multiplied by the scale that minimises the held-out loss.

    This is temperature scaling. A weakly regularised or annealed model often ranks rows best but is overconfident, and
    the scale corrects its confidence without changing the ranking. The scale becomes the recipe's `weight`.
    """
    losses = cache(lambda scale: held_out.unit_losses([scale * part for part in scores]))
    calibration = best_scale(lambda scale: losses(scale).sum())
    return Trial(replace(recipe, weight=calibration.scale), list(map(calibration, scores)), losses(calibration.scale))


def drop_small_shares(shares: Array) -> Array:
    """Set the blend shares that are too small to be worth a fit to zero, and renormalise the rest."""
    shares = shares * (shares >= min(_LEAST_SHARE, shares.max()))
    return np.asarray(shares / shares.sum())


def blend(held_out: HeldOut, trials: list[Trial]) -> tuple[list[Recipe], Trial]:
    """Blend the trials' scores, and return the weighted recipes, heaviest first, with the trial of the blend.

    Held-out likelihood is only a guide to accuracy, so models that the evidence cannot tell apart are averaged:

    1. A model's share falls with the number of standard errors by which its loss trails the best.
    2. The shares move halfway towards one of the remaining models, if that lowers the loss by more than one nat.
    3. The blended scores are rescaled.
    """
    excess_losses = [paired_difference(trial.losses, best_of(trials).losses) for trial in trials]
    errors_behind = np.array([gap / max(error, TINY) for gap, error in excess_losses]).clip(max=100)
    shares = np.exp(-((errors_behind / SIGNIFICANT_STANDARD_ERRORS) ** 2) / 2)
    # Several sizes or views of one model count as one.
    is_same_model = np.equal.outer(*[[trial.recipe.model for trial in trials]] * 2)
    shares = shares / (is_same_model @ (shares >= _LEAST_SHARE)).clip(1)
    shares = drop_small_shares(shares / shares.sum())

    def blended_trial(shares: Array) -> Trial:
        """Return the trial whose scores are the average of all trials' scores, weighted by `shares`."""
        by_fold = zip(*(trial.scores for trial in trials), strict=True)
        scores = [np.tensordot(shares, parts, axes=1) for parts in by_fold]
        return Trial(trials[0].recipe, scores, held_out.unit_losses(scores))

    best = blended_trial(shares)
    if np.count_nonzero(shares) > 1:
        moves = [drop_small_shares((shares + corner) / 2) for corner in np.eye(len(trials))[shares > 0]]
        moved_shares, moved_trial = min(((move, blended_trial(move)) for move in moves), key=lambda pair: pair[1].total)
        shares, best = (moved_shares, moved_trial) if moved_trial.total < best.total - 1 else (shares, best)
    best = rescaled_trial(held_out, best.recipe, best.scores)
    order = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
    recipes = [
        replace(trials[i].recipe, weight=float(trials[i].recipe.weight * shares[i] * best.recipe.weight)) for i in order
    ]
    return recipes, best


def stack_out_of_fold(held_out: HeldOut, rivals: Sequence[list[Array]]) -> list[Array]:
    """Return each fold's stacked scores, with shares and a calibration fitted without that fold's exact labels.

    `rivals` has each model's held-out scores by fold. Where the other folds have no exact label, the first model's
    scores are used as they are.
    """
    pooled, result = [held_out.pooled(scores) for scores in rivals], []
    for fold, parts in enumerate(zip(*rivals, strict=True)):
        other_folds = held_out.evidence.without_labels_of(held_out.single_rows_of(fold))
        if np.any(other_folds.exact_labels() >= 0):
            shares, calibration = stack(pooled, other_folds, held_out.channels)
            result.append(calibration(np.tensordot(shares, parts, axes=1)))
        else:
            result.append(parts[0])
    return result
