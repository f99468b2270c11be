"""Rescaling and averaging models' scores, on held-out evidence."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from dimly.arrays import TINY, Array
from dimly.fitting.heldout import CLEAR_ERRORS, HeldOut, Trial, best_of, excess
from dimly.fitting.recipes import Recipe
from dimly.label_model.calibration import best_scale
from dimly.label_model.stacking import stack

# A model with a smaller share of a blend is not worth its fit.
_LEAST_SHARE = 0.1


def rescaled(held_out: HeldOut, recipe: Recipe, scores: list[Array]) -> Trial:
    """The trial at the scale of scores that held-out evidence likes best.

    A weak penalty or annealing often ranks rows best but is overconfident. A scale sets the confidence apart.
    """
    losses = cache(lambda scale: held_out.unit_losses([scale * part for part in scores]))
    calibration = best_scale(lambda scale: losses(scale).sum())
    return Trial(replace(recipe, weight=calibration.scale), list(map(calibration, scores)), losses(calibration.scale))


def without_slivers(shares: Array) -> Array:
    """Return a blend's shares without those that are too small to be worth a fit."""
    shares = shares * (shares >= min(_LEAST_SHARE, shares.max()))
    return np.asarray(shares / shares.sum())


def blend(held_out: HeldOut, trials: list[Trial]) -> tuple[list[Recipe], Trial]:
    """Average the trials' scores. Return the recipes with their weights, heaviest first, and the average's trial.

    Held-out likelihood is only a guide to accuracy. So a model's share falls with the standard errors by which it
    trails the best, and those that the evidence cannot tell apart are averaged. The shares then move half way to one
    of those, if that gains a nat.
    """
    gaps = [excess(trial.losses, best_of(trials).losses) for trial in trials]
    behind = np.array([gap / max(error, TINY) for gap, error in gaps]).clip(max=100)
    shares = np.exp(-((behind / CLEAR_ERRORS) ** 2) / 2)
    # Several sizes or views of one model count as one.
    is_kin = np.equal.outer(*[[trial.recipe.model for trial in trials]] * 2)
    shares = shares / (is_kin @ (shares >= _LEAST_SHARE)).clip(1)
    shares = without_slivers(shares / shares.sum())

    def mixed(shares: Array) -> Trial:
        by_fold = zip(*(trial.scores for trial in trials), strict=True)
        scores = [np.tensordot(shares, parts, axes=1) for parts in by_fold]
        return Trial(trials[0].recipe, scores, held_out.unit_losses(scores))

    best = mixed(shares)
    if np.count_nonzero(shares) > 1:
        moves = [without_slivers((shares + corner) / 2) for corner in np.eye(len(trials))[shares > 0]]
        moved, option = min(((move, mixed(move)) for move in moves), key=lambda pair: pair[1].total)
        shares, best = (moved, option) if option.total < best.total - 1 else (shares, best)
    best = rescaled(held_out, best.recipe, best.scores)
    order = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
    recipes = [
        replace(trials[i].recipe, weight=float(trials[i].recipe.weight * shares[i] * best.recipe.weight)) for i in order
    ]
    return recipes, best


def stacked_without_peeking(held_out: HeldOut, rivals: Sequence[list[Array]]) -> list[Array]:
    """Each fold's scores, under the shares and the calibration that the other folds' labels choose."""
    pooled, result = [held_out.pooled(scores) for scores in rivals], []
    for fold, parts in enumerate(zip(*rivals, strict=True)):
        others = held_out.evidence.without_labels_of(held_out.own_rows(fold))
        if np.any(others.exact_labels() >= 0):
            shares, calibration = stack(pooled, others, held_out.channels)
            result.append(calibration(np.tensordot(shares, parts, axes=1)))
        else:
            result.append(parts[0])
    return result
