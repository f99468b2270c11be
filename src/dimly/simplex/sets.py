"""Sets of allowed class distributions: the P of eq. 24."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dimly.arrays import Array, like, namespace, safe_log
from dimly.errors import DimlyError, shown
from dimly.simplex.losses import Log, ProperLoss
from dimly.simplex.projection import cheapest, minimise_convex, project_logs

SLACK = 1e-9


class AllowedSet(ABC):
    """A closed set of class distributions. Subclass it and write `argmin`.

    Examples
    --------
    >>> import dimly
    >>> class Even(dimly.AllowedSet):
    ...     def argmin(self, m, loss, T):
    ...         return 0 * m + 1 / len(m)
    >>> dimly.information([[0.5, 0.5]], dimly.allowed(["g"], {"g": Even()}, classes=["a", "b"])) > 0
    True
    """

    @abstractmethod
    def argmin(self, m: Array, loss: ProperLoss, T: float) -> Array:
        """The p in this set that minimises `loss.cross_entropy(p, m) - T * loss.entropy(p)`.

        At T = 0 that is eq. 24, and at T = 1 the Bregman projection of the distribution m.
        """


class SetBatch(AllowedSet):
    """A set for each statement, along a leading axis."""

    @abstractmethod
    def take(self, statements: Array) -> "SetBatch":
        """The sets of these statements."""


class Box(SetBatch):
    """The distributions that lie between two bounds, class by class.

    Parameters
    ----------
    lower, upper : A bound for each class.

    Examples
    --------
    >>> import dimly
    >>> import numpy as np
    >>> dimly.Box([0.2, 0.0], [0.6, 1.0]).argmin(np.array([0.9, 0.1]), dimly.losses.Log(), 0.0)
    array([0.6, 0.4])
    """

    def __init__(self, lower: ArrayLike, upper: ArrayLike) -> None:
        try:
            low, high = np.broadcast_arrays(np.array(lower, dtype=float), np.array(upper, dtype=float))
        except (TypeError, ValueError) as error:
            raise DimlyError("Box needs two lists of numbers, each with one bound for each class.") from error
        if low.ndim == 0 or not np.all((low >= -SLACK) & (low <= high + SLACK) & (high <= 1 + SLACK)):
            raise DimlyError(f"Box({shown(lower)}, {shown(upper)}): each class needs 0 <= lower <= upper <= 1.")
        if np.any(low.sum(axis=-1) > 1 + SLACK) or np.any(high.sum(axis=-1) < 1 - SLACK):
            raise DimlyError(
                f"Box({shown(lower)}, {shown(upper)}) holds no distribution. "
                "The lower bounds must sum to at most 1, and the upper bounds to at least 1."
            )
        self.lower, self.upper = np.maximum(low, 0), np.maximum(high, low)

    def __repr__(self) -> str:
        return f"Box({self.lower.tolist()}, {self.upper.tolist()})"

    def take(self, statements: Array) -> "Box":
        return Box(self.lower[statements], self.upper[statements])

    def argmin(self, m: Any, loss: ProperLoss, T: float) -> Any:
        m = np.asarray(m, dtype=float) if isinstance(m, list | tuple) else m
        xp, shape = namespace(m), np.broadcast_shapes(m.shape, self.lower.shape)
        m, lower, upper = (
            xp.broadcast_to(like(part, m), shape).reshape(-1, shape[-1]) for part in (m, self.lower, self.upper)
        )
        if np.array_equal(self.lower, self.upper):
            return lower.reshape(shape) + 0
        if T == 0:
            return cheapest(loss.by_class(m), lower, upper).reshape(shape)
        if isinstance(loss, Log):
            return project_logs(safe_log(m) / T, lower, upper).reshape(shape)
        costs = _linear_part(m, loss, T)

        def annealed(problems: Array, p: Array) -> tuple[Array, Array]:
            return (p * costs[problems]).sum(axis=-1) + loss.phi(p), costs[problems] + loss.gradient(p)

        return minimise_convex(annealed, lower, upper, steep=_is_steep(loss, shape[-1])).reshape(shape)


class Points(SetBatch):
    """A few distributions.

    Parameters
    ----------
    points : A distribution in each row.
    hull : Whether all their mixtures are allowed too.

    Examples
    --------
    >>> import dimly
    >>> import numpy as np
    >>> dimly.Points([[1, 0], [0.5, 0.5]]).argmin(np.array([0.9, 0.1]), dimly.losses.Log(), 0.0)
    array([1., 0.])
    """

    def __init__(self, points: ArrayLike, hull: bool = False) -> None:
        try:
            self.points, self.hull = np.array(points, dtype=float, ndmin=2), hull
        except (TypeError, ValueError) as error:
            raise DimlyError("Points needs a table of numbers, with a distribution in each row.") from error
        totals = self.points.sum(axis=-1)
        if not (self.points.size and np.all(self.points >= 0) and np.allclose(totals, 1, rtol=0, atol=1e-6)):
            raise DimlyError(f"Points({shown(points)}): each point must be non-negative and sum to 1.")

    def __repr__(self) -> str:
        return f"Points({self.points.tolist()}, hull={self.hull})"

    def take(self, statements: Array) -> "Points":
        return Points(self.points[statements], self.hull)

    def argmin(self, m: Any, loss: ProperLoss, T: float) -> Any:
        m = np.asarray(m, dtype=float) if isinstance(m, list | tuple) else m
        xp, shape = namespace(m), np.broadcast_shapes(m.shape, self.points[..., 0, :].shape)
        count, width = self.points.shape[-2:]
        points = xp.broadcast_to(like(self.points, m), (*shape[:-1], count, width)).reshape(-1, count, width)
        m = xp.broadcast_to(m, shape).reshape(-1, width)
        if T == 0 or not self.hull:
            values = loss.cross_entropy(points, m[:, None]) - T * loss.entropy(points)
            return points[xp.arange(len(m), device=m.device), values.argmin(1)].reshape(shape)
        costs = _linear_part(m, loss, T)

        def annealed(problems: Any, mixture: Any) -> tuple[Any, Any]:
            p = (mixture[:, :, None] * points[problems]).sum(axis=1)
            slope = ((costs[problems] + loss.gradient(p))[:, None] * points[problems]).sum(axis=2)
            return (p * costs[problems]).sum(axis=-1) + loss.phi(p), slope

        steep = _is_steep(loss, width) and not self.points.all()
        none = xp.zeros_like(points[:, :, 0])
        return (minimise_convex(annealed, none, none + 1, steep=steep)[:, :, None] * points).sum(axis=1).reshape(shape)


class _OneByOne(SetBatch):
    """Sets of the user's own kinds, which need only know about one distribution at a time."""

    def __init__(self, sets: Sequence[AllowedSet]) -> None:
        self.sets = sets

    def take(self, statements: Array) -> SetBatch:
        return _OneByOne([self.sets[i] for i in statements])

    def argmin(self, m: Array, loss: ProperLoss, T: float) -> Array:
        result = np.empty_like(m)
        for i, allowed in enumerate(self.sets):
            p = np.asarray(allowed.argmin(m[i], loss, T), dtype=float)
            if p.shape != m[i].shape or not (np.all(p >= -1e-6) and abs(p.sum() - 1) < 1e-6):
                raise DimlyError(
                    f"{type(allowed).__name__}.argmin returned {shown(p.tolist())}. "
                    f"It must return a distribution over the {m.shape[1]} classes."
                )
            result[i] = np.maximum(p, 0)
        return result


def stack(sets: Sequence[AllowedSet]) -> SetBatch:
    """One batch for all these sets, vectorised where they are of one built-in kind."""
    boxes = [one for one in sets if type(one) is Box]
    if sets and len(boxes) == len(sets):
        return Box([box.lower for box in boxes], [box.upper for box in boxes])
    points = [one for one in sets if type(one) is Points]
    if sets and len(points) == len(sets) and len({one.hull for one in points}) == 1:
        most = max(len(one.points) for one in points)
        return Points([one.points[np.arange(most) % len(one.points)] for one in points], points[0].hull)
    return _OneByOne(sets)


def _linear_part(m: Array, loss: ProperLoss, T: float) -> Any:
    """The c for which `H(p, m) - T J(p) = T (c·p + φ(p))`."""
    return loss.by_class(m).clip(None, 1e30) / T - like(loss.at_vertices(m.shape[-1]), m)


def _is_steep(loss: ProperLoss, n_classes: int) -> bool:
    """Whether φ bends far more near the boundary than in the middle."""
    shares = np.array([1e-4, 2e-4, 0.3, 0.3 + 1e-4])[:, None]
    slope = loss.gradient(np.hstack([shares, np.repeat((1 - shares) / (n_classes - 1), n_classes - 1, axis=1)]))
    return bool(slope[1, 0] - slope[0, 0] > 100 * (slope[3, 0] - slope[2, 0]))
