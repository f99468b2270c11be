"""Define proper losses, each built from a convex function φ (eqs. 8, 9 and 21 of the paper).

Classes lie along the last axis. The built-in losses accept tensors as well as arrays.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dimly.arrays import TINY, Array, Label, as_array_like, at_least, namespace, safe_log
from dimly.errors import DimlyError, check_choice, format_list, short_repr


def _floats(values: Any) -> Any:
    """Convert the values to a float array, but return a tensor unchanged."""
    return values if hasattr(values, "is_floating_point") else np.asarray(values, dtype=float)


def expectation(p: Array, values: Array) -> Any:
    """Return the sum of `p * values` over the last axis. An infinite value with probability 0 adds nothing."""
    return (p * namespace(p).where(p > 0, values, 0.0)).sum(axis=-1)


class ProperLoss(ABC):
    """The base class of proper losses: losses that are lowest on average for the true class probabilities.

    The loss of predicting q for class y is `l(y, q) = B(e_y, q)`, where B is the Bregman divergence of a convex
    function φ, and e_y is the one-hot vector of y (eq. 8).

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
        """Return the convex function φ(p), with classes along the last axis.

        It is also called at points slightly off the simplex.
        """

    def gradient(self, p: Array) -> Any:
        """Return the gradient ∇φ(p), by default from five-point finite differences.

        The steps are relative to p, so that they never cross zero.
        """
        p = at_least(p, 1e-9)
        result = np.empty_like(p)
        for k, axis in enumerate(np.eye(p.shape[-1])):
            step = 2e-3 * p * axis
            near_difference = self.phi(p + step) - self.phi(p - step)
            far_difference = self.phi(p + 2 * step) - self.phi(p - 2 * step)
            result[..., k] = (8 * near_difference - far_difference) / (12 * step[..., k])
        return result

    def at_vertices(self, n_classes: int) -> Any:
        """Return φ(e_k) for each class k, where e_k is the one-hot vector of k."""
        return self.phi(np.eye(n_classes))

    def by_class(self, q: Array) -> Any:
        """Return the loss of predicting q for each possible true class, in an array shaped like q."""
        slope = self.gradient(q)
        return (
            as_array_like(self.at_vertices(q.shape[-1]), q) - slope + (expectation(q, slope) - self.phi(q))[..., None]
        )

    def log_slope(self, p: Array, q: Array) -> Any:
        """Return the gradient of `cross_entropy(p, q)` with respect to log q, which is `q * ∇²φ(q) (q - p)`."""
        q = at_least(q, 1e-8)
        result = np.empty(np.broadcast_shapes(p.shape, q.shape))
        for k, axis in enumerate(np.eye(q.shape[-1])):
            step = 1e-3 * q * axis
            result[..., k] = ((self.gradient(q + step) - self.gradient(q - step)) * (q - p)).sum(axis=-1) / 2e-3
        return result

    def entropy(self, p: ArrayLike) -> Any:
        """Return the entropy `J(p) = Σ p_k φ(e_k) - φ(p)` (the Jensen gap): the least expected loss when p is true."""
        shares = _floats(p)
        return shares @ as_array_like(self.at_vertices(shares.shape[-1]), shares) - self.phi(shares)

    def cross_entropy(self, p: ArrayLike, q: ArrayLike) -> Any:
        """Return the expected loss of predicting q when p is true: `H(p, q) = J(p) + B(p, q)` (eq. 9)."""
        return expectation(_floats(p), self.by_class(_floats(q)))

    def divergence(self, p: ArrayLike, q: ArrayLike) -> Any:
        """Return the Bregman divergence `B(p, q)`: the excess loss of predicting q when p is true."""
        return self.cross_entropy(p, q) - self.entropy(p)

    def is_uncertainty(self, n_classes: int) -> bool:
        """Return whether the entropy is highest at the uniform distribution c.

        The condition is eq. 21: `∇φ(c) = φ(e)` up to a constant.
        """
        return bool(np.ptp(self.by_class(np.full(n_classes, 1 / n_classes))) < 1e-7)

    @property
    def is_built_in(self) -> bool:
        """Whether this loss, and any base loss that it wraps, is one of dimly's own and not a user's subclass."""
        return type(self).__module__ == __name__ and getattr(self, "base", Log).__module__ == __name__

    def for_classes(self, classes: Sequence[Label]) -> "ProperLoss":
        """Return this loss, set up for arrays whose last axis is in the order of `classes`."""
        return self


@dataclass(frozen=True)
class Log(ProperLoss):
    """The log loss `-log q_y`, from `φ(p) = Σ p log p`.

    Its entropy is Shannon's, and its divergence is the Kullback–Leibler divergence.

    Examples
    --------
    >>> import dimly
    >>> round(float(dimly.losses.Log().entropy([0.5, 0.5])), 3)
    0.693
    """

    def phi(self, p: Array) -> Any:
        """Return the convex function that defines this loss: `Σ p log p`."""
        return (p * safe_log(p)).sum(axis=-1)

    def gradient(self, p: Array) -> Any:
        """Return `log p + 1`."""
        return namespace(p).log(at_least(p, TINY)) + 1

    def by_class(self, q: Array) -> Any:
        """Return `-log q`."""
        with np.errstate(divide="ignore"):
            return -namespace(q).log(q)

    def log_slope(self, p: Array, q: Array) -> Any:
        """Return the gradient of `cross_entropy(p, q)` with respect to log q, in closed form."""
        return q - p


@dataclass(frozen=True)
class Brier(ProperLoss):
    """The Brier score `|e_y - q|²`, from `φ(p) = |p|²`. Its entropy is the Gini impurity.

    Examples
    --------
    >>> import dimly
    >>> round(float(dimly.losses.Brier().entropy([0.5, 0.5])), 3)
    0.5
    """

    def phi(self, p: Array) -> Any:
        """Return the convex function that defines this loss: the squared Euclidean norm of p."""
        return (p * p).sum(axis=-1)

    def gradient(self, p: Array) -> Any:
        """Return the gradient of `phi`, in closed form."""
        return 2 * p

    def log_slope(self, p: Array, q: Array) -> Any:
        """Return the gradient of `cross_entropy(p, q)` with respect to log q, in closed form."""
        return 2 * q * (q - p)


@dataclass(frozen=True)
class Spherical(ProperLoss):
    """The spherical loss `1 - q_y / |q|`, from `φ(p) = |p|`.

    Examples
    --------
    >>> import dimly
    >>> round(float(dimly.losses.Spherical().entropy([0.5, 0.5])), 3)
    0.293
    """

    def phi(self, p: Array) -> Any:
        """Return the convex function that defines this loss: the Euclidean norm of p."""
        return (p * p).sum(axis=-1) ** 0.5

    def gradient(self, p: Array) -> Any:
        """Return the gradient of `phi`, in closed form."""
        return p / self.phi(p)[..., None]

    def log_slope(self, p: Array, q: Array) -> Any:
        """Return the gradient of `cross_entropy(p, q)` with respect to log q, in closed form."""
        unit = self.gradient(q)
        return unit * (unit * (unit * p).sum(axis=-1, keepdims=True) - p)


@dataclass(frozen=True)
class Tsallis(ProperLoss):
    """The Tsallis loss, from `φ(p) = (Σ p^q - 1) / (q - 1)`. It is the log loss at q = 1, and Brier at q = 2.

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
            raise DimlyError(f"Tsallis(q={short_repr(self.q)}) is not convex. Give a q above 0.")

    def phi(self, p: Array) -> Any:
        """Return the convex function that defines this loss: the negative Tsallis entropy of p."""
        return Log().phi(p) if self.q == 1 else ((p**self.q).sum(axis=-1) - 1) / (self.q - 1)

    def gradient(self, p: Array) -> Any:
        """Return the gradient of `phi`, in closed form."""
        if self.q == 1:
            return Log().gradient(p)
        return self.q / (self.q - 1) * at_least(p, TINY) ** (self.q - 1)

    def log_slope(self, p: Array, q: Array) -> Any:
        """Return the gradient of `cross_entropy(p, q)` with respect to log q, in closed form."""
        return self.q * at_least(q, TINY) ** (self.q - 1) * (q - p)


@dataclass(frozen=True, eq=False)
class CostWeighted(ProperLoss):
    """A proper loss under which an error on class k matters `costs[k]` times as much.

    Multiplying a loss by the costs would make it improper, so the costs c go into the convex function instead:
    `φ(p) = -(c·p) J(c∘p / c·p)`, with J the entropy of `base`.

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
            raise DimlyError(f"costs={short_repr(self.costs)}: give one positive, finite cost for each class.")

    @property
    def _costs(self) -> Any:
        """Each class's cost, as an array."""
        return np.array(list(self.costs.values()) if isinstance(self.costs, Mapping) else self.costs, float)

    def _reweighted(self, p: Array) -> tuple[Array, Array]:
        """Return p reweighted by the costs and normalised, and the normaliser `c·p`."""
        costs = as_array_like(self._costs, p)
        total = p @ costs
        return p * costs / total[..., None], total

    def phi(self, p: Array) -> Any:
        """Return the convex function that defines this loss: minus the expected cost times a reweighted entropy.

        The entropy is the base loss's, of the class probabilities p multiplied by the costs and normalised.
        """
        tilted, total = self._reweighted(p)
        return -total * self.base.entropy(tilted)

    def gradient(self, p: Array) -> Any:
        """Return a gradient of `phi`, which is minus each class's loss."""
        return -self.by_class(at_least(p, TINY))

    def by_class(self, q: Array) -> Any:
        """Return each class's base loss at the reweighted prediction, times that class's cost."""
        return as_array_like(self._costs, q) * self.base.by_class(self._reweighted(q)[0])

    def log_slope(self, p: Array, q: Array) -> Any:
        """Return the gradient of `cross_entropy(p, q)` with respect to log q, in closed form."""
        (p, total), (q, _) = self._reweighted(p), self._reweighted(q)
        slope = self.base.log_slope(p, q)
        return total[..., None] * (slope - q * slope.sum(axis=-1, keepdims=True))

    def for_classes(self, classes: Sequence[Label]) -> ProperLoss:
        """Return this loss with its costs in the order of `classes`. Raise DimlyError unless each class has one."""
        costs = self.costs if isinstance(self.costs, Mapping) else dict(zip(classes, self.costs, strict=False))
        if len(self.costs) != len(classes) or set(costs) != set(classes):
            raise DimlyError(f"costs={short_repr(self.costs)}: give one cost for each of {format_list(classes)}.")
        return CostWeighted({label: costs[label] for label in classes}, self.base)


# The losses that users can choose by name.
NAMED_LOSSES: dict[str, ProperLoss] = {"log": Log(), "brier": Brier(), "spherical": Spherical()}


def as_loss(loss: object) -> ProperLoss:
    """Return the `ProperLoss` for a name such as "log", or an instance unchanged. Raise DimlyError otherwise."""
    if isinstance(loss, ProperLoss):
        return loss
    if isinstance(loss, type) and issubclass(loss, ProperLoss):
        raise DimlyError(f"loss={loss.__name__} is a class. Give an instance: {loss.__name__}().")
    check_choice("loss", loss, NAMED_LOSSES)
    return NAMED_LOSSES[str(loss)]
