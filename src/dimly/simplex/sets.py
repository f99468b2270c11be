"""Define the sets of class distributions that a statement can allow (the set P in eq. 24 of the paper)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dimly.arrays import Array, as_array_like, namespace, safe_log
from dimly.errors import DimlyError, short_repr
from dimly.simplex.losses import Log, ProperLoss
from dimly.simplex.projection import minimise_convex, minimise_linear, project_kl

# The rounding error that is tolerated in the bounds of a `Box`.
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
        """Return the distribution p in this set that minimises `loss.cross_entropy(p, m) - T * loss.entropy(p)`.

        Here m is the model's mean class probabilities, and T the temperature. At T = 0 this is eq. 24, and at T = 1 it
        is the Bregman projection of m onto the set.
        """


class SetBatch(AllowedSet):
    """A batch of allowed sets, one for each statement along the first axis."""

    @abstractmethod
    def take(self, statements: Array) -> "SetBatch":
        """Return the batch of sets for the statements at these indices."""


class Box(SetBatch):
    """The set of class distributions that lie between a lower and an upper bound for each class.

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
            raise DimlyError(
                f"Box({short_repr(lower)}, {short_repr(upper)}): each class needs 0 <= lower <= upper <= 1."
            )
        if np.any(low.sum(axis=-1) > 1 + SLACK) or np.any(high.sum(axis=-1) < 1 - SLACK):
            raise DimlyError(
                f"Box({short_repr(lower)}, {short_repr(upper)}) contains no probability distribution. "
                "The lower bounds must sum to at most 1, and the upper bounds to at least 1."
            )
        self.lower, self.upper = np.maximum(low, 0), np.maximum(high, low)

    def __repr__(self) -> str:
        return f"Box({self.lower.tolist()}, {self.upper.tolist()})"

    def take(self, statements: Array) -> "Box":
        """Return the boxes of the statements at these indices."""
        return Box(self.lower[statements], self.upper[statements])

    def argmin(self, m: Any, loss: ProperLoss, T: float) -> Any:
        """Return the p within the bounds that minimises `loss.cross_entropy(p, m) - T * loss.entropy(p)`."""
        m = np.asarray(m, dtype=float) if isinstance(m, list | tuple) else m
        xp, shape = namespace(m), np.broadcast_shapes(m.shape, self.lower.shape)
        m, lower, upper = (
            xp.broadcast_to(as_array_like(part, m), shape).reshape(-1, shape[-1])
            for part in (m, self.lower, self.upper)
        )
        if np.array_equal(self.lower, self.upper):
            return lower.reshape(shape) + 0
        if T == 0:
            return minimise_linear(loss.by_class(m), lower, upper).reshape(shape)
        if isinstance(loss, Log):
            return project_kl(safe_log(m) / T, lower, upper).reshape(shape)
        costs = _linear_part(m, loss, T)

        def annealed(problems: Array, p: Array) -> tuple[Array, Array]:
            """Return the objective divided by T, and its gradient in p."""
            return (p * costs[problems]).sum(axis=-1) + loss.phi(p), costs[problems] + loss.gradient(p)

        return minimise_convex(annealed, lower, upper, steep=_is_steep(loss, shape[-1])).reshape(shape)


class Points(SetBatch):
    """A finite set of class distributions, or optionally their convex hull.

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
            raise DimlyError(f"Points({short_repr(points)}): each point must be non-negative and sum to 1.")

    def __repr__(self) -> str:
        return f"Points({self.points.tolist()}, hull={self.hull})"

    def take(self, statements: Array) -> "Points":
        """Return the sets of points of the statements at these indices."""
        return Points(self.points[statements], self.hull)

    def argmin(self, m: Any, loss: ProperLoss, T: float) -> Any:
        """Return the point or mixture p that minimises `loss.cross_entropy(p, m) - T * loss.entropy(p)`."""
        m = np.asarray(m, dtype=float) if isinstance(m, list | tuple) else m
        xp, shape = namespace(m), np.broadcast_shapes(m.shape, self.points[..., 0, :].shape)
        n_points, n_classes = self.points.shape[-2:]
        points = xp.broadcast_to(as_array_like(self.points, m), (*shape[:-1], n_points, n_classes)).reshape(
            -1, n_points, n_classes
        )
        m = xp.broadcast_to(m, shape).reshape(-1, n_classes)
        # At T = 0 the objective is linear, so even over the hull one of the points is optimal.
        if T == 0 or not self.hull:
            values = loss.cross_entropy(points, m[:, None]) - T * loss.entropy(points)
            return points[xp.arange(len(m), device=m.device), values.argmin(1)].reshape(shape)
        costs = _linear_part(m, loss, T)

        def annealed(problems: Any, mixture: Any) -> tuple[Any, Any]:
            """Return the objective divided by T, and its gradient in the mixture weights."""
            p = (mixture[:, :, None] * points[problems]).sum(axis=1)
            slope = ((costs[problems] + loss.gradient(p))[:, None] * points[problems]).sum(axis=2)
            return (p * costs[problems]).sum(axis=-1) + loss.phi(p), slope

        steep = _is_steep(loss, n_classes) and not self.points.all()
        zeros = xp.zeros_like(points[:, :, 0])
        return (
            (minimise_convex(annealed, zeros, zeros + 1, steep=steep)[:, :, None] * points).sum(axis=1).reshape(shape)
        )


class _LoopedBatch(SetBatch):
    """A batch that calls its sets one at a time, for user-defined sets or a mix of types."""

    def __init__(self, sets: Sequence[AllowedSet]) -> None:
        self.sets = sets

    def take(self, statements: Array) -> SetBatch:
        """Return the sets of the statements at these indices."""
        return _LoopedBatch([self.sets[i] for i in statements])

    def argmin(self, m: Array, loss: ProperLoss, T: float) -> Array:
        """Call each set's `argmin` on its row of m, and raise DimlyError if a result is not a distribution."""
        result = np.empty_like(m)
        for i, allowed in enumerate(self.sets):
            p = np.asarray(allowed.argmin(m[i], loss, T), dtype=float)
            if p.shape != m[i].shape or not (np.all(p >= -1e-6) and abs(p.sum() - 1) < 1e-6):
                raise DimlyError(
                    f"{type(allowed).__name__}.argmin returned {short_repr(p.tolist())}. "
                    f"It must return a distribution over the {m.shape[1]} classes."
                )
            result[i] = np.maximum(p, 0)
        return result


def stack_sets(sets: Sequence[AllowedSet]) -> SetBatch:
    """Combine the sets into one batch, which is vectorised if they are all of the same built-in type."""
    boxes = [allowed for allowed in sets if type(allowed) is Box]
    if sets and len(boxes) == len(sets):
        return Box([box.lower for box in boxes], [box.upper for box in boxes])
    points = [allowed for allowed in sets if type(allowed) is Points]
    if sets and len(points) == len(sets) and len({point_set.hull for point_set in points}) == 1:
        # Pad the smaller sets by repeating their points.
        max_points = max(len(point_set.points) for point_set in points)
        return Points(
            [point_set.points[np.arange(max_points) % len(point_set.points)] for point_set in points], points[0].hull
        )
    return _LoopedBatch(sets)


def _linear_part(m: Array, loss: ProperLoss, T: float) -> Any:
    """Return the costs c for which `H(p, m) - T J(p) = T (c·p + φ(p))`, with H the cross-entropy and J the entropy."""
    return loss.by_class(m).clip(None, 1e30) / T - as_array_like(loss.at_vertices(m.shape[-1]), m)


def _is_steep(loss: ProperLoss, n_classes: int) -> bool:
    """Return whether the loss's φ has far more curvature near the boundary of the simplex than in its middle."""
    shares = np.array([1e-4, 2e-4, 0.3, 0.3 + 1e-4])[:, None]
    slope = loss.gradient(np.hstack([shares, np.repeat((1 - shares) / (n_classes - 1), n_classes - 1, axis=1)]))
    return bool(slope[1, 0] - slope[0, 0] > 100 * (slope[3, 0] - slope[2, 0]))
