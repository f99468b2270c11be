"""Proper losses from convex functions (eqs. 8, 9 and 21). Classes lie along the last axis.

The built-in losses take tensors as well as arrays.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dimly.arrays import TINY, Array, Label, at_least, like, namespace, safe_log
from dimly.errors import DimlyError, check_choice, listed, shown


def _floats(values: Any) -> Any:
    """An array of floats; a tensor stays as it is."""
    return values if hasattr(values, "is_floating_point") else np.asarray(values, dtype=float)


def expectation(p: Array, values: Array) -> Any:
    """The sum of `p * values`, where an infinite value of probability zero counts nothing."""
    return (p * namespace(p).where(p > 0, values, 0.0)).sum(axis=-1)


class ProperLoss(ABC):
    """The loss `l(y, q) = B(e_y, q)` of a convex function φ, with B its Bregman divergence (eq. 8).

    Subclass it and write `phi`. Derivatives are then numerical; override `gradient` for speed.

    Examples
    --------
    >>> import dimly
    >>> class Cubic(dimly.losses.ProperLoss):
    ...     def phi(self, p):
    ...         return (p**3).sum(axis=-1)
    >>> float(Cubic().entropy([0.5, 0.5]))
    0.75
    """

    @abstractmethod
    def phi(self, p: Array) -> Any:
        """The convex function, over the last axis. It is also called just off the simplex."""

    def gradient(self, p: Array) -> Any:
        """∇φ, by five-point differences whose steps are relative, so that they never cross zero."""
        p = at_least(p, 1e-9)
        result = np.empty_like(p)
        for k, axis in enumerate(np.eye(p.shape[-1])):
            step = 2e-3 * p * axis
            near = self.phi(p + step) - self.phi(p - step)
            far = self.phi(p + 2 * step) - self.phi(p - 2 * step)
            result[..., k] = (8 * near - far) / (12 * step[..., k])
        return result

    def at_vertices(self, n_classes: int) -> Any:
        """φ(e_k) for each class k."""
        return self.phi(np.eye(n_classes))

    def by_class(self, q: Array) -> Any:
        """The loss of predicting q, for each class that might be true."""
        slope = self.gradient(q)
        return like(self.at_vertices(q.shape[-1]), q) - slope + (expectation(q, slope) - self.phi(q))[..., None]

    def log_slope(self, p: Array, q: Array) -> Any:
        """The derivative of `cross_entropy(p, q)` in log q, which is `q * ∇²φ(q) (q - p)`."""
        q = at_least(q, 1e-8)
        result = np.empty(np.broadcast_shapes(p.shape, q.shape))
        for k, axis in enumerate(np.eye(q.shape[-1])):
            step = 1e-3 * q * axis
            result[..., k] = ((self.gradient(q + step) - self.gradient(q - step)) * (q - p)).sum(axis=-1) / 2e-3
        return result

    def entropy(self, p: ArrayLike) -> Any:
        """The Jensen gap `J(p) = Σ p_k φ(e_k) - φ(p)`: the least expected loss when p is true."""
        shares = _floats(p)
        return shares @ like(self.at_vertices(shares.shape[-1]), shares) - self.phi(shares)

    def cross_entropy(self, p: ArrayLike, q: ArrayLike) -> Any:
        """`H(p, q) = J(p) + B(p, q)`: the expected loss of predicting q when p is true (eq. 9)."""
        return expectation(_floats(p), self.by_class(_floats(q)))

    def divergence(self, p: ArrayLike, q: ArrayLike) -> Any:
        """The Bregman divergence `B(p, q)`: the regret of predicting q when p is true."""
        return self.cross_entropy(p, q) - self.entropy(p)

    def is_uncertainty(self, n_classes: int) -> bool:
        """Whether the entropy peaks at the centre c: eq. 21, `∇φ(c) = φ(e)` up to a constant."""
        return bool(np.ptp(self.by_class(np.full(n_classes, 1 / n_classes))) < 1e-7)

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__ == __name__ and getattr(self, "base", Log).__module__ == __name__

    def for_classes(self, classes: Sequence[Label]) -> "ProperLoss":
        """This loss for arrays whose last axis follows `classes`."""
        return self


@dataclass(frozen=True)
class Log(ProperLoss):
    """`φ(p) = Σ p log p`: the loss `-log q_y`, Shannon's entropy and the Kullback–Leibler divergence.

    Examples
    --------
    >>> import dimly
    >>> round(float(dimly.losses.Log().entropy([0.5, 0.5])), 3)
    0.693
    """

    def phi(self, p: Array) -> Any:
        return (p * safe_log(p)).sum(axis=-1)

    def gradient(self, p: Array) -> Any:
        return namespace(p).log(at_least(p, TINY)) + 1

    def by_class(self, q: Array) -> Any:
        with np.errstate(divide="ignore"):
            return -namespace(q).log(q)

    def log_slope(self, p: Array, q: Array) -> Any:
        return q - p


@dataclass(frozen=True)
class Brier(ProperLoss):
    """`φ(p) = |p|²`: the loss `|e_y - q|²`, whose entropy is the Gini impurity.

    Examples
    --------
    >>> import dimly
    >>> round(float(dimly.losses.Brier().entropy([0.5, 0.5])), 3)
    0.5
    """

    def phi(self, p: Array) -> Any:
        return (p * p).sum(axis=-1)

    def gradient(self, p: Array) -> Any:
        return 2 * p

    def log_slope(self, p: Array, q: Array) -> Any:
        return 2 * q * (q - p)


@dataclass(frozen=True)
class Spherical(ProperLoss):
    """`φ(p) = |p|`: the loss `1 - q_y / |q|`.

    Examples
    --------
    >>> import dimly
    >>> round(float(dimly.losses.Spherical().entropy([0.5, 0.5])), 3)
    0.293
    """

    def phi(self, p: Array) -> Any:
        return (p * p).sum(axis=-1) ** 0.5

    def gradient(self, p: Array) -> Any:
        return p / self.phi(p)[..., None]

    def log_slope(self, p: Array, q: Array) -> Any:
        unit = self.gradient(q)
        return unit * (unit * (unit * p).sum(axis=-1, keepdims=True) - p)


@dataclass(frozen=True)
class Tsallis(ProperLoss):
    """`φ(p) = (Σ p^q - 1) / (q - 1)`: log loss at q = 1, and Brier at q = 2.

    Parameters
    ----------
    q : A number above 0.

    Examples
    --------
    >>> import dimly
    >>> round(float(dimly.losses.Tsallis(2).entropy([0.5, 0.5])), 3)
    0.5
    """

    q: float

    def __post_init__(self) -> None:
        if not 0 < self.q < np.inf:
            raise DimlyError(f"Tsallis(q={shown(self.q)}) is not convex. Give a q above 0.")

    def phi(self, p: Array) -> Any:
        return Log().phi(p) if self.q == 1 else ((p**self.q).sum(axis=-1) - 1) / (self.q - 1)

    def gradient(self, p: Array) -> Any:
        if self.q == 1:
            return Log().gradient(p)
        return self.q / (self.q - 1) * at_least(p, TINY) ** (self.q - 1)

    def log_slope(self, p: Array, q: Array) -> Any:
        return self.q * at_least(q, TINY) ** (self.q - 1) * (q - p)


@dataclass(frozen=True, eq=False)
class CostWeighted(ProperLoss):
    """A proper loss under which an error on class k matters `costs[k]` times as much.

    Cost times loss is not proper, so the costs go into the convex function instead: `φ(p) = -(c·p) J(c∘p / c·p)`,
    with J the entropy of `base`.

    Parameters
    ----------
    costs : A positive number for each class: a mapping, or a list in the order of the sorted classes.
    base : The loss to weigh.

    Examples
    --------
    >>> import dimly
    >>> round(float(dimly.losses.CostWeighted([1, 1]).entropy([0.5, 0.5])), 3)
    0.693
    """

    costs: Mapping[Any, float] | Sequence[float] | Array
    base: ProperLoss = field(default_factory=Log)

    def __post_init__(self) -> None:
        object.__setattr__(self, "base", as_loss(self.base))
        if hasattr(self.costs, "items"):
            object.__setattr__(self, "costs", dict(self.costs.items()))
        if self._costs.ndim != 1 or not np.all((self._costs > 0) & np.isfinite(self._costs)):
            raise DimlyError(f"costs={shown(self.costs)}: give one positive, finite cost for each class.")

    @property
    def _costs(self) -> Any:
        return np.array(list(self.costs.values()) if isinstance(self.costs, Mapping) else self.costs, float)

    def _tilted(self, p: Array) -> tuple[Array, Array]:
        costs = like(self._costs, p)
        total = p @ costs
        return p * costs / total[..., None], total

    def phi(self, p: Array) -> Any:
        tilted, total = self._tilted(p)
        return -total * self.base.entropy(tilted)

    def gradient(self, p: Array) -> Any:
        return -self.by_class(at_least(p, TINY))

    def by_class(self, q: Array) -> Any:
        return like(self._costs, q) * self.base.by_class(self._tilted(q)[0])

    def log_slope(self, p: Array, q: Array) -> Any:
        (p, total), (q, _) = self._tilted(p), self._tilted(q)
        slope = self.base.log_slope(p, q)
        return total[..., None] * (slope - q * slope.sum(axis=-1, keepdims=True))

    def for_classes(self, classes: Sequence[Label]) -> ProperLoss:
        costs = self.costs if isinstance(self.costs, Mapping) else dict(zip(classes, self.costs, strict=False))
        if len(self.costs) != len(classes) or set(costs) != set(classes):
            raise DimlyError(f"costs={shown(self.costs)}: give one cost for each of {listed(classes)}.")
        return CostWeighted({label: costs[label] for label in classes}, self.base)


NAMED_LOSSES: dict[str, ProperLoss] = {"log": Log(), "brier": Brier(), "spherical": Spherical()}


def as_loss(loss: object) -> ProperLoss:
    """The loss that a name or an instance stands for."""
    if isinstance(loss, ProperLoss):
        return loss
    if isinstance(loss, type) and issubclass(loss, ProperLoss):
        raise DimlyError(f"loss={loss.__name__} is a class. Give an instance: {loss.__name__}().")
    check_choice("loss", loss, NAMED_LOSSES)
    return NAMED_LOSSES[str(loss)]
