"""Minimisers over a box within the simplex. Each row of the arrays is a problem of its own."""

from collections.abc import Callable

import numpy as np

from dimly.arrays import NEVER, Array, normalise_logs, safe_log


def cheapest(costs: Array, lower: Array, upper: Array) -> Array:
    """Minimise `p · costs`: start at the lower bounds, and fill the cheapest classes first."""
    order = np.argsort(costs, axis=-1, kind="stable")
    room = np.take_along_axis(upper - lower, order, axis=-1)
    spare = 1 - lower.sum(axis=-1, keepdims=True) - (np.cumsum(room, axis=-1) - room)
    # A rounding error must not put mass on a class of infinite cost.
    spare[spare < 1e-13] = 0
    added = np.empty_like(room)
    np.put_along_axis(added, order, np.minimum(spare, room), axis=-1)
    return np.asarray(lower + added)


def project_logs(logs: Array, lower: Array, upper: Array) -> Array:
    """`clip(s * exp(logs))` with s such that it sums to 1: the Kullback–Leibler projection."""

    def spread(free: Array, mass: Array) -> Array:
        return np.asarray(mass * normalise_logs(np.where(free, logs, -1e300), axis=-1)[0])

    return _fix_bounds(spread, lower, upper)


def project_points(points: Array, lower: Array, upper: Array) -> Array:
    """`clip(points + s)` with s such that it sums to 1: the Euclidean projection."""

    def spread(free: Array, mass: Array) -> Array:
        excess = (points * free).sum(axis=-1, keepdims=True) - mass
        return np.asarray(points - excess / np.maximum(free.sum(axis=-1, keepdims=True), 1))

    return _fix_bounds(spread, lower, upper)


def _fix_bounds(spread: Callable[[Array, Array], Array], lower: Array, upper: Array) -> Array:
    """Solve without bounds, pin the side that oversteps most, and repeat. A pinned class stays pinned."""
    p, free = lower.copy(), upper > lower
    for _ in range(lower.shape[-1] + 1):
        mass = np.maximum(1 - (p * ~free).sum(axis=-1, keepdims=True), 0)
        trial = np.where(free, spread(free, mass), p)
        p = np.clip(trial, lower, upper)
        if np.array_equal(p, trial):
            break
        surplus = (p - trial).sum(axis=-1, keepdims=True)
        free &= ~np.where(surplus > 0, trial < lower, trial > upper)
    return p


def minimise_convex(
    value_and_gradient: Callable[[Array, Array], tuple[Array, Array]], lower: Array, upper: Array, *, steep: bool
) -> Array:
    """Projected gradient descent with Barzilai–Borwein steps.

    The function receives the numbers of the problems still open, and their points. One that is
    `steep` at the boundary, as entropies are, moves in the logarithms, where it is well conditioned.
    """
    p = project_logs(np.zeros_like(lower), lower, upper)
    active, step = np.arange(len(p)), np.ones(len(p))
    value, gradient = value_and_gradient(active, p)
    for _ in range(300):
        low, high, here = lower[active], upper[active], p[active]
        gap = (gradient * (here - cheapest(gradient, low, high))).sum(axis=-1)
        unsolved = (gap > 1e-9 * (1 + np.abs(value))) & (step > 1e-12)
        if not unsolved.any():
            break
        active, value, gradient, step, low, high, here = (
            part[unsolved] for part in (active, value, gradient, step, low, high, here)
        )
        move = step[:, None] * (gradient - (here * gradient).sum(axis=-1, keepdims=True))
        if steep:
            logs = np.maximum(safe_log(here), -40.0)
            trial = project_logs(logs - np.clip(move, NEVER, -NEVER), low, high)
            distance = ((trial - here) * (np.maximum(safe_log(trial), -40.0) - logs)).sum(axis=-1)
        else:
            trial = project_points(here - move, low, high)
            distance = ((trial - here) ** 2).sum(axis=-1)
        new_value, new_gradient = value_and_gradient(active, trial)
        better = new_value <= value + 1e-15 * np.abs(value)
        bend = ((trial - here) * (new_gradient - gradient)).sum(axis=-1)
        step = np.where(better, np.minimum(distance / np.maximum(bend, 1e-30), 10 * step), step / 4)
        p[active[better]] = trial[better]
        value, gradient = (np.where(better, new_value, value), np.where(better[:, None], new_gradient, gradient))
    return p
