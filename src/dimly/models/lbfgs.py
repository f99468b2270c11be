"""Minimise a well-scaled function by L-BFGS, in float32 or float64.

SciPy's works in float64 only and costs more than the objective itself on wide problems; it also
treats the rounding noise of float32 blocks as a failure.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dimly.arrays import Array
from dimly.models.base import StoppingRule

Function = Callable[[Array], tuple[float, Array]]
# The number of pairs of step and gradient change that are kept, and the number needed to trust their curvature.
_MEMORY, _MIN_TRUSTED_PAIRS = 12, 5


@dataclass(frozen=True)
class Solution:
    """The result of `minimise`: the final point, its value, whether it converged, and the iterations taken."""

    x: Array
    value: float
    converged: bool
    n_iter: int


class _History:
    """The latest steps and gradient changes, in the compact L-BFGS form of Byrd, Nocedal and Schnabel (1994)."""

    def __init__(self, like: Array) -> None:
        self._pairs = np.empty((_MEMORY, 2, like.size), dtype=like.dtype)
        # `_products` has the dot products of steps with changes, and of changes with changes. `_slots` is oldest first.
        self._products, self._slots = np.zeros((2, _MEMORY, _MEMORY)), list[int]()

    def __len__(self) -> int:
        return len(self._slots)

    def _dot_products(self, vector: Array) -> Array:
        """Return the dot products of a vector with the stored steps and gradient changes, with shape (2, n_pairs)."""
        return (
            np.asarray(self._pairs[: len(self)].reshape(2 * len(self), -1) @ vector.ravel(), dtype=float)
            .reshape(-1, 2)
            .T
        )

    def add(self, step: Array, change: Array) -> None:
        """Store a step and its gradient change, replacing the oldest pair if the memory is full."""
        self._slots.append(slot := len(self) if len(self) < _MEMORY else self._slots.pop(0))
        self._pairs[slot, 0], self._pairs[slot, 1] = step.ravel(), change.ravel()
        self._products[:, : len(self), slot] = products = self._dot_products(self._pairs[slot, 1])
        # A step's product with an older change is not needed, which makes that table triangular in order of age.
        self._products[:, slot, : len(self)] = products[0] * (np.arange(len(self)) == slot), products[1]

    def direction(self, gradient: Array) -> Array:
        """Return the search direction: minus the approximate inverse Hessian times the gradient."""
        if not self._slots:
            return -gradient
        n, last = len(self), self._slots[-1]
        step_change_products, change_products = self._products[:, :n, :n]
        along_steps, along_changes = self._dot_products(gradient.astype(self._pairs.dtype, copy=False))
        inverse, scale = (
            np.linalg.inv(step_change_products),
            step_change_products[last, last] / change_products[last, last],
        )
        first = inverse @ along_steps
        second = (step_change_products.diagonal() * first + scale * (change_products @ first - along_changes)) @ inverse
        amounts = np.column_stack([-second, scale * first]).astype(self._pairs.dtype).ravel()
        return np.asarray(
            (amounts @ self._pairs[:n].reshape(2 * n, -1)).reshape(gradient.shape) - float(scale) * gradient
        )


def minimise(
    function: Function, x: Array, effort: StoppingRule, on_step: Callable[[Array], None] | None = None
) -> Solution:
    """Minimise `function`, which returns a value and its gradient, by L-BFGS from the point `x`.

    The search stops once two consecutive steps each gain less than `effort.tolerance` times the value, once nothing can
    be gained, or after `effort.max_iter` iterations. `on_step` is called with each new point.
    """
    value, gradient = function(x)
    history, small_steps = _History(x), 0
    for iteration in range(effort.max_iter):
        direction = history.direction(gradient)
        slope = float(np.vdot(gradient, direction))
        negligible = effort.tolerance * max(abs(value), 1e-2)
        if history and not slope < 0:
            history = _History(x)
            continue
        # Once the curvature is known, the slope predicts a second small step, which need not be taken.
        if -slope <= negligible * (1 if small_steps and len(history) >= _MIN_TRUSTED_PAIRS else 1e-3):
            return Solution(x, value, True, iteration)
        accepted = _line_search(function, x, value, slope, direction, negligible)
        if accepted is None:
            if not history:
                return Solution(x, value, bool(np.isfinite(value)), iteration)
            history = _History(x)
            continue
        step, new_value, new_gradient = accepted
        change = new_gradient - gradient
        curvature = float(np.vdot(step, change))
        if curvature > 1e-10 * float(np.vdot(change, change)):
            history.add(step, change)
        small_steps = small_steps + 1 if value - new_value <= negligible else 0
        x, value, gradient = x + step, new_value, new_gradient
        if on_step is not None:
            on_step(x)
        if small_steps == 2:
            return Solution(x, value, True, iteration + 1)
    return Solution(x, value, False, effort.max_iter)


def _line_search(
    function: Function, x: Array, value: float, slope: float, direction: Array, negligible: float
) -> tuple[Array, float, Array] | None:
    """Return a step along `direction` with the new value and gradient, or None if no step lowers the value enough.

    The step is shortened until it meets the Armijo condition, or lengthened while the slope has not begun to flatten.
    """
    length, best, shrunk = 1.0, None, False
    for _ in range(30):
        step = length * direction
        new_value, new_gradient = function(x + step)
        if new_value <= value + 1e-4 * length * slope and (best is None or new_value < best[1]):
            best = step, new_value, new_gradient
            if shrunk or float(np.vdot(new_gradient, direction)) >= 0.9 * slope:
                break
            length *= 4
        elif best is not None or -length * slope < 0.1 * negligible:
            break
        else:
            parabola = -slope * length / (2 * (new_value - value - length * slope)) if np.isfinite(new_value) else 0
            length, shrunk = length * min(max(parabola, 0.1), 0.5), True
    return best
