"""L-BFGS for coordinates that are already well scaled.

SciPy's works in float64 only and costs more than the objective itself on wide problems; it also
treats the rounding noise of float32 blocks as a failure.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dimly.arrays import Array
from dimly.models.base import Effort

Function = Callable[[Array], tuple[float, Array]]
_MEMORY = 12


@dataclass(frozen=True)
class Solution:
    x: Array
    value: float
    converged: bool
    n_iter: int


def minimise(function: Function, x: Array, effort: Effort, on_step: Callable[[Array], None] | None = None) -> Solution:
    """Stop once two steps in a row gain less than `tolerance` times the value, or nothing can be gained."""
    value, gradient = function(x)
    history: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)
    small_steps = 0
    for iteration in range(effort.max_iter):
        direction = _direction(gradient, history)
        slope, negligible = float(np.vdot(gradient, direction)), effort.tolerance * max(abs(value), 1e-2)
        if -slope <= 1e-3 * negligible:
            return Solution(x, value, True, iteration)
        found = _line_search(function, x, value, slope, direction, negligible)
        if found is None:
            if not history:
                return Solution(x, value, bool(np.isfinite(value)), iteration)
            history.clear()
            continue
        step, new_value, new_gradient = found
        change = new_gradient - gradient
        bend = float(np.vdot(step, change))
        if bend > 1e-10 * float(np.vdot(change, change)):
            history.append((step, change, bend))
        small_steps = small_steps + 1 if value - new_value <= negligible else 0
        x, value, gradient = x + step, new_value, new_gradient
        if on_step is not None:
            on_step(x)
        if small_steps == 2:
            return Solution(x, value, True, iteration + 1)
    return Solution(x, value, False, effort.max_iter)


def _direction(gradient: Array, history: deque[tuple[Array, Array, float]]) -> Array:
    direction, amounts = -gradient, []
    for step, change, bend in reversed(history):
        amounts.append(float(np.vdot(step, direction)) / bend)
        direction -= amounts[-1] * change
    if history:
        direction *= history[-1][2] / float(np.vdot(history[-1][1], history[-1][1]))
    for (step, change, bend), amount in zip(history, reversed(amounts), strict=True):
        direction += (amount - float(np.vdot(change, direction)) / bend) * step
    return direction


def _line_search(
    function: Function, x: Array, value: float, slope: float, direction: Array, negligible: float
) -> tuple[Array, float, Array] | None:
    """A step that lowers the value enough; a longer one while the slope has not begun to flatten."""
    length, found, shrunk = 1.0, None, False
    for _ in range(30):
        step = length * direction
        new_value, new_gradient = function(x + step)
        if new_value <= value + 1e-4 * length * slope and (found is None or new_value < found[1]):
            found = step, new_value, new_gradient
            if shrunk or float(np.vdot(new_gradient, direction)) >= 0.9 * slope:
                break
            length *= 4
        elif found is not None or -length * slope < 0.1 * negligible:
            break
        else:
            parabola = -slope * length / (2 * (new_value - value - length * slope)) if np.isfinite(new_value) else 0
            length, shrunk = length * min(max(parabola, 0.1), 0.5), True
    return found
