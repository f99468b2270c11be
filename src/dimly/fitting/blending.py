"""Rescaling and averaging models' scores, on held-out evidence."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from dimly.arrays import TINY, Array
from dimly.fitting.calibration import to_evidence
from dimly.fitting.heldout import HeldOut, Trial, best_of, excess
from dimly.fitting.recipes import Recipe
from dimly.label_model.stacking import stack

# A model with less of a blend is not worth its fit. A share grows by a step while that gains a nat.
_LEAST_SHARE, _SHARE_STEP, _SHARE_STEPS = 0.1, 0.25, 3
# Held-out likelihood is only a guide to accuracy. A share fades over these standard errors, and ends at those.
_BLEND_ERRORS, _HOPELESS_ERRORS = 2.0, 5.0


def rescaled(held_out: HeldOut, recipe: Recipe, scores: list[Array]) -> Trial:
    """The trial at the scale of scores that held-out evidence likes best.

    A weak penalty or annealing often ranks rows best but is overconfident. A scale sets the confidence apart.
    """
    losses = cache(lambda scale: held_out.unit_losses([scale * part for part in scores]))
    calibration = to_evidence(lambda scale: losses(scale).sum())
    return Trial(replace(recipe, weight=calibration.scale), list(map(calibration, scores)), losses(calibration.scale))


def blend(held_out: HeldOut, trials: list[Trial]) -> tuple[list[Recipe], Trial]:
    """An average of scores: the recipes with their weights, heaviest first, and its held-out record.

    A model's share falls with the standard errors by which it trails the best, so that those which the evidence
    cannot tell apart are averaged. A share then grows only while that clearly helps.
    """

    gaps = [excess(trial.losses, best_of(trials).losses) for trial in trials]
    behind = np.array([gap / max(error, TINY) for gap, error in gaps]).clip(max=100)
    trials = [trial for trial, errors in zip(trials, behind, strict=True) if errors <= _HOPELESS_ERRORS]
    kin = [sum(other.recipe.model == one.recipe.model for other in trials) for one in trials]

    def mixed(shares: Array) -> Trial:
        scores = [
            np.tensordot(shares, parts, axes=1) for parts in zip(*(trial.scores for trial in trials), strict=True)
        ]
        return Trial(trials[0].recipe, scores, held_out.unit_losses(scores))

    def without_slivers(shares: Array) -> Array:
        shares = shares * (shares >= min(_LEAST_SHARE, shares.max()))
        return np.asarray(shares / shares.sum())

    shares = np.exp(-((behind[behind <= _HOPELESS_ERRORS] / _BLEND_ERRORS) ** 2) / 2) / kin
    shares = without_slivers(shares / shares.sum())
    best = mixed(shares)
    for _ in range(_SHARE_STEPS if len(trials) > 1 else 0):
        moves = [without_slivers(shares + _SHARE_STEP * (corner - shares)) for corner in np.eye(len(trials))]
        moved, option = min(((move, mixed(move)) for move in moves), key=lambda pair: pair[1].total)
        if option.total > best.total - 1:
            break
        shares, best = moved, option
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
