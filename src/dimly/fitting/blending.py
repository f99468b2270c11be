"""Rescaling and averaging models' scores, on held-out evidence."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from dimly.arrays import Array, softmax
from dimly.fitting import policy
from dimly.fitting.heldout import HeldOut, Trial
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
    step, lowest, highest = policy.SCALE_STEP, np.log(policy.LEAST_SCALE), np.log(policy.MOST_SCALE)
    x = step * round(np.log(guess) / step)
    for move in (-step, step):
        while lowest <= x + move <= highest and cost(x + move) < cost(x):
            x += move
    bend = cost(x - step) - 2 * cost(x) + cost(x + step)
    vertex = x + float(np.clip(step * (cost(x - step) - cost(x + step)) / (2 * max(bend, 1e-9)), -step / 2, step / 2))
    return float(np.exp(min((x, vertex), key=cost)))


def blend(held_out: HeldOut, trials: list[Trial], rng: np.random.Generator) -> tuple[list[Recipe], Trial]:
    """An average of scores: the recipes with their weights, heaviest first, and its held-out record.

    Each model starts with its chance of being the best, so that those which the evidence cannot tell
    apart are averaged. A share then grows only while that clearly helps.
    """

    def mixed(shares: Array) -> Trial:
        scores = [
            np.tensordot(shares, parts, axes=1) for parts in zip(*(trial.scores for trial in trials), strict=True)
        ]
        return Trial(trials[0].recipe, scores, held_out.unit_losses(scores))

    def without_slivers(shares: Array) -> Array:
        shares = shares * (shares >= min(policy.LEAST_SHARE, shares.max()))
        return np.asarray(shares / shares.sum())

    gaps = np.array([trial.losses - trials[0].losses for trial in trials])
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(gaps, bias=True)) * gaps.shape[1])
    draws = rng.normal(size=(len(trials), policy.BLEND_DRAWS))
    totals = gaps.sum(axis=1)[:, None] + vectors * np.sqrt(np.maximum(values, 0)) @ draws
    shares = without_slivers(softmax(-totals).mean(axis=1))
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
