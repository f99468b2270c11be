"""Minimisers over a box within the simplex. Each row of the arrays is a problem of its own.

The arrays may be NumPy's or tensors.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dimly.arrays import NEVER, at_least, namespace, safe_log


def _total(values: Any) -> Any:
    return values.sum(axis=-1, keepdims=True)


def cheapest(costs: Any, lower: Any, upper: Any) -> Any:
    """Minimise `p · costs`: start at the lower bounds, and fill the cheapest classes first."""
    xp = namespace(costs)
    order = xp.argsort(costs, axis=-1, stable=True)
    room = xp.take_along_axis(upper - lower, order, axis=-1)
    spare = 1 - _total(lower) - (room.cumsum(-1) - room)
    # A rounding error must not put mass on a class of infinite cost.
    added = xp.minimum(xp.where(spare < 1e-13, 0, spare), room)
    return lower + xp.take_along_axis(added, xp.argsort(order, axis=-1), axis=-1)


def project_logs(logs: Any, lower: Any, upper: Any) -> Any:
    """`clip(s * exp(logs))` with s such that it sums to 1: the Kullback–Leibler projection."""
    xp = namespace(logs)

    def spread(free: Any, mass: Any) -> Any:
        open_logs = xp.where(free, logs, -1e30)
        shares = xp.exp(at_least(open_logs - xp.max(open_logs, axis=-1, keepdims=True), -700.0))
        return mass * shares / _total(shares)

    return _fix_bounds(spread, lower, upper)


def project_points(points: Any, lower: Any, upper: Any) -> Any:
    """`clip(points + s)` with s such that it sums to 1: the Euclidean projection."""

    def spread(free: Any, mass: Any) -> Any:
        return points - (_total(points * free) - mass) / _total(free).clip(1)

    return _fix_bounds(spread, lower, upper)


def _fix_bounds(spread: Callable[[Any, Any], Any], lower: Any, upper: Any) -> Any:
    """Solve without bounds, pin the side that oversteps most, and repeat. A pinned class stays pinned."""
    xp = namespace(lower)
    p, free = lower, upper > lower
    for _ in range(lower.shape[-1] + 1):
        trial = xp.where(free, spread(free, at_least(1 - _total(p * ~free), 0)), p)
        p = xp.minimum(xp.maximum(trial, lower), upper)
        # To ask a device whether it is done would make the host wait for it.
        if xp is np and np.array_equal(p, trial):
            break
        free = free & ~xp.where(_total(p - trial) > 0, trial < lower, trial > upper)
    return p


def minimise_convex(
    value_and_gradient: Callable[[Any, Any], tuple[Any, Any]], lower: Any, upper: Any, *, steep: bool
) -> Any:
    """Projected gradient descent with Barzilai–Borwein steps.

    The function receives the numbers of the problems still open, and their points. One that is
    `steep` at the boundary, as entropies are, moves in the logarithms, where it is well conditioned.
    """
    xp = namespace(lower)
    p = project_logs(xp.zeros_like(lower), lower, upper)
    active, step = xp.arange(len(p), device=p.device), xp.ones_like(p[:, 0])
    value, gradient = value_and_gradient(active, p)
    for _ in range(300):
        low, high, here = lower[active], upper[active], p[active]
        gap = (gradient * (here - cheapest(gradient, low, high))).sum(axis=-1)
        unsolved = (gap > 1e-8 * (1 + abs(value))) & (step > 1e-12)
        if not unsolved.any():
            break
        active, value, gradient, step, low, high, here = (
            part[unsolved] for part in (active, value, gradient, step, low, high, here)
        )
        move = step[:, None] * (gradient - _total(here * gradient))
        if steep:
            logs = at_least(safe_log(here), -40.0)
            trial = project_logs(logs - move.clip(NEVER, -NEVER), low, high)
            distance = ((trial - here) * (at_least(safe_log(trial), -40.0) - logs)).sum(axis=-1)
        else:
            trial = project_points(here - move, low, high)
            distance = ((trial - here) ** 2).sum(axis=-1)
        new_value, new_gradient = value_and_gradient(active, trial)
        better = new_value <= value + 1e-15 * abs(value)
        bend = ((trial - here) * (new_gradient - gradient)).sum(axis=-1)
        step = xp.where(better, xp.minimum(distance / at_least(bend, 1e-30), 10 * step), step / 4)
        p[active[better]] = trial[better]
        value = xp.where(better, new_value, value)
        gradient = xp.where(better[:, None], new_gradient, gradient)
    return p
