"""Minimise functions over the probability vectors that lie between a lower and an upper bound for each class.

Each row of the arrays is a separate problem. The arrays may be NumPy arrays or tensors.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dimly.arrays import LOG_ZERO, at_least, namespace, safe_log


def _total(values: Any) -> Any:
    """Sum over the classes, keeping the axis."""
    return values.sum(axis=-1, keepdims=True)


def minimise_linear(costs: Any, lower: Any, upper: Any) -> Any:
    """Return the distribution p within the bounds that minimises the linear cost `p · costs`.

    It starts at the lower bounds, and gives the remaining mass to the cheapest classes first.
    """
    xp = namespace(costs)
    order = xp.argsort(costs, axis=-1, stable=True)
    room = xp.take_along_axis(upper - lower, order, axis=-1)
    spare = 1 - _total(lower) - (room.cumsum(-1) - room)
    # A rounding error must not put mass on a class of infinite cost.
    added = xp.minimum(xp.where(spare < 1e-13, 0, spare), room)
    return lower + xp.take_along_axis(added, xp.argsort(order, axis=-1), axis=-1)


def project_kl(logs: Any, lower: Any, upper: Any) -> Any:
    """Return the Kullback–Leibler projection of `exp(logs)` onto the distributions within the bounds.

    The result is `clip(s * exp(logs), lower, upper)`, with s chosen so that it sums to 1.
    """
    xp = namespace(logs)

    def spread(free: Any, mass: Any) -> Any:
        """Share `mass` among the `free` classes in proportion to `exp(logs)`."""
        free_logs = xp.where(free, logs, -1e30)
        shares = xp.exp(at_least(free_logs - xp.max(free_logs, axis=-1, keepdims=True), -700.0))
        return mass * shares / _total(shares)

    return _project_by_pinning(spread, lower, upper)


def project_euclidean(points: Any, lower: Any, upper: Any) -> Any:
    """Return the Euclidean projection of `points` onto the distributions within the bounds.

    The result is `clip(points + s, lower, upper)`, with s chosen so that it sums to 1.
    """

    def spread(free: Any, mass: Any) -> Any:
        """Shift the points by a constant so that the `free` classes sum to `mass`."""
        return points - (_total(points * free) - mass) / _total(free).clip(1)

    return _project_by_pinning(spread, lower, upper)


def _project_by_pinning(spread: Callable[[Any, Any], Any], lower: Any, upper: Any) -> Any:
    """Return the projection onto the bounds, by pinning violating classes until none is left (an active-set method).

    `spread(free, mass)` solves the problem without bounds, giving `mass` to the `free` classes. Each step pins the
    classes on the side, lower or upper, with the larger total violation. A pinned class stays pinned.
    """
    xp = namespace(lower)
    p, free = lower, upper > lower
    for _ in range(lower.shape[-1] + 1):
        trial = xp.where(free, spread(free, at_least(1 - _total(p * ~free), 0)), p)
        p = xp.minimum(xp.maximum(trial, lower), upper)
        # Stop early only for NumPy: testing a tensor would force the host to wait for the GPU.
        if xp is np and np.array_equal(p, trial):
            break
        free = free & ~xp.where(_total(p - trial) > 0, trial < lower, trial > upper)
    return p


def minimise_convex(
    value_and_gradient: Callable[[Any, Any], tuple[Any, Any]], lower: Any, upper: Any, *, steep: bool
) -> Any:
    """Minimise a convex function over the distributions within the bounds, and return the minimisers.

    The method is projected gradient descent with Barzilai–Borwein steps. `value_and_gradient` receives the indices of
    the unsolved problems and their current points. If the function is `steep` at the boundary, as entropies are, the
    steps are taken in log space (mirror descent), where it is well conditioned.
    """
    xp = namespace(lower)
    p = project_kl(xp.zeros_like(lower), lower, upper)
    active, step = xp.arange(len(p), device=p.device), xp.ones_like(p[:, 0])
    value, gradient = value_and_gradient(active, p)
    for _ in range(300):
        low, high, current = lower[active], upper[active], p[active]
        # The Frank–Wolfe duality gap bounds the distance from the minimum value.
        gap = (gradient * (current - minimise_linear(gradient, low, high))).sum(axis=-1)
        unsolved = (gap > 1e-8 * (1 + abs(value))) & (step > 1e-12)
        if not unsolved.any():
            break
        active, value, gradient, step, low, high, current = (
            part[unsolved] for part in (active, value, gradient, step, low, high, current)
        )
        move = step[:, None] * (gradient - _total(current * gradient))
        if steep:
            logs = at_least(safe_log(current), -40.0)
            trial = project_kl(logs - move.clip(LOG_ZERO, -LOG_ZERO), low, high)
            distance = ((trial - current) * (at_least(safe_log(trial), -40.0) - logs)).sum(axis=-1)
        else:
            trial = project_euclidean(current - move, low, high)
            distance = ((trial - current) ** 2).sum(axis=-1)
        new_value, new_gradient = value_and_gradient(active, trial)
        # An improving step is kept and sets the next step size. Otherwise the step size shrinks.
        better = new_value <= value + 1e-15 * abs(value)
        curvature = ((trial - current) * (new_gradient - gradient)).sum(axis=-1)
        step = xp.where(better, xp.minimum(distance / at_least(curvature, 1e-30), 10 * step), step / 4)
        p[active[better]] = trial[better]
        value = xp.where(better, new_value, value)
        gradient = xp.where(better[:, None], new_gradient, gradient)
    return p
