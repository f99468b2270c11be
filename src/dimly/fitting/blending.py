"""Rescaling and averaging models' scores, on held-out evidence."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from dimly.arrays import TINY, Array
from dimly.fitting import policy
from dimly.fitting.heldout import HeldOut, Trial, best_of, excess
from dimly.fitting.recipes import Recipe


def rescaled(held_out: HeldOut, recipe: Recipe, scores: list[Array], guess: float = 1.0) -> Trial:
    """The trial at the scale of scores that held-out evidence likes best.

    A weak penalty or annealing often ranks rows best but is overconfident. A scale sets the confidence apart.
    """
    losses = cache(lambda scale: held_out.unit_losses([scale * part for part in scores]))
    scale = best_scale(lambda scale: losses(scale).sum(), guess)
    return Trial(replace(recipe, weight=scale), [scale * part for part in scores], losses(scale))


def best_scale(loss: Callable[[float], float], guess: float = 1.0) -> float:
    """Under a standard normal prior on its logarithm: a walk on a grid, and then a parabola."""
    cost = cache(lambda x: loss(np.exp(x)) + 0.5 * x * x)
    step = policy.SCALE_STEP
    lowest = np.log(policy.LEAST_SCALE)
    highest = np.log(policy.MOST_SCALE)
    x = step * round(np.log(guess) / step)
    for move in (-step, step):
        while lowest <= x + move <= highest and cost(x + move) < cost(x):
            x += move
    bend = cost(x - step) - 2 * cost(x) + cost(x + step)
    vertex = x + float(np.clip(step * (cost(x - step) - cost(x + step)) / (2 * max(bend, 1e-9)), -step / 2, step / 2))
    return float(np.exp(min((x, vertex), key=cost)))


def blend(held_out: HeldOut, trials: list[Trial]) -> tuple[list[Recipe], Trial]:
    """An average of scores: the recipes with their weights, heaviest first, and its held-out record.

    A model's share falls with the standard errors by which it trails the best, so that those which the evidence
    cannot tell apart are averaged. A share then grows only while that clearly helps.
    """

    gaps = [excess(trial.losses, best_of(trials).losses) for trial in trials]
    behind = np.array([gap / max(error, TINY) for gap, error in gaps]).clip(max=100)
    trials = [trial for trial, errors in zip(trials, behind, strict=True) if errors <= policy.HOPELESS_ERRORS]
    kin = [sum(other.recipe.model == one.recipe.model for other in trials) for one in trials]

    def mixed(shares: Array) -> Trial:
        scores = [
            np.tensordot(shares, parts, axes=1) for parts in zip(*(trial.scores for trial in trials), strict=True)
        ]
        return Trial(trials[0].recipe, scores, held_out.unit_losses(scores))

    def without_slivers(shares: Array) -> Array:
        shares = shares * (shares >= min(policy.LEAST_SHARE, shares.max()))
        return np.asarray(shares / shares.sum())

    shares = np.exp(-((behind[behind <= policy.HOPELESS_ERRORS] / policy.BLEND_ERRORS) ** 2) / 2) / kin
    shares = without_slivers(shares / shares.sum())
    best = mixed(shares)
    for _ in range(policy.SHARE_STEPS if len(trials) > 1 else 0):
        moves = [without_slivers(shares + policy.SHARE_STEP * (corner - shares)) for corner in np.eye(len(trials))]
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
