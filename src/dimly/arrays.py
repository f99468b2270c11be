"""Array types, and the few numerical helpers that every layer uses."""

import hashlib
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Any  # a two-dimensional array, dense or sparse
Label: TypeAlias = str | int | bool

# A floor that prevents division by zero and log(0).
TINY = 1e-300
# The log-probability of an impossible event. It is finite, so that no sum or product of it is NaN.
LOG_ZERO = -1e4
# Added to a class's log-probability to rule the class out, whatever the other evidence says.
BARRED = -1e30


def namespace(array: Any) -> Any:
    """Return the array API module for an array or a tensor.

    Code that calls the module's functions runs on the tensor's device.
    """
    if isinstance(array, np.ndarray | np.generic):
        return np
    from array_api_compat import array_namespace

    return array_namespace(array)


def as_array_like(values: Any, array: Any) -> Any:
    """Convert `values` to the library, dtype and device of `array`."""
    return namespace(array).asarray(values, dtype=array.dtype, device=array.device)


def at_least(array: Any, minimum: float) -> Any:
    """Clip an array or a tensor from below.

    For a tensor, a positive `minimum` is raised to the dtype's smallest normal number, so that it cannot round to 0.
    """
    if isinstance(array, np.ndarray | np.generic):
        return np.maximum(array, minimum)
    return array.clamp(min=max(minimum, namespace(array).finfo(array.dtype).tiny) if minimum > 0 else minimum)


def softmax_and_logsumexp(logs: Array, axis: int = 0) -> tuple[Array, Array]:
    """Return the softmax and the log-sum-exp of `logs` along an axis."""
    largest = logs.max(axis=axis, keepdims=True)
    probabilities = logs - largest
    # Subnormal numbers slow every later product a hundredfold.
    np.maximum(probabilities, -60.0 if probabilities.dtype == np.float32 else -700.0, out=probabilities)
    np.exp(probabilities, out=probabilities)
    total = probabilities.sum(axis=axis, keepdims=True)
    probabilities /= total
    return probabilities, np.squeeze(np.log(total) + largest, axis=axis)


def softmax(scores: Array, axis: int = 0) -> Array:
    """Return the softmax along an axis. The default axis suits arrays of shape (n_classes, n_rows)."""
    return softmax_and_logsumexp(scores, axis)[0]


def log_softmax(scores: Array, axis: int = 0) -> Array:
    """Return the log-softmax along an axis. The default axis suits arrays of shape (n_classes, n_rows)."""
    return np.asarray(scores - np.expand_dims(softmax_and_logsumexp(scores, axis)[1], axis))


def safe_log(values: Array) -> Array:
    """Return the elementwise logarithm, with the finite `LOG_ZERO` in place of log(0)."""
    xp = namespace(values)
    logs: Array = xp.where(values > 0, xp.log(at_least(values, TINY)), LOG_ZERO)
    return logs


def first_true(flags: ArrayLike) -> int:
    """Return the index of the first true flag, or 0 if there is none."""
    return int(np.argmax(flags))


def indices_by_key(keys: Array) -> list[Array]:
    """Group indices by key, and return an array of indices for each distinct key, in sorted key order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def log_mass(logp: Array, masks: Array) -> Array:
    """Return the log of each row's total probability on the classes in its mask.

    Both arguments have shape (n_rows, n_classes).
    """
    return np.asarray(np.logaddexp.reduce(np.where(masks, logp, -1e5), axis=1))


def digest(values: Iterable[Any]) -> str:
    """Return a SHA-256 hex digest of the arrays, sparse matrices and floats in `values`, ignoring the rest."""
    hasher = hashlib.sha256()
    for value in values:
        for part in (value.data, value.indices, value.indptr) if sparse.issparse(value) else (value,):
            if isinstance(part, np.ndarray) and part.dtype != object:
                hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
            elif isinstance(part, float):
                hasher.update(repr(part).encode())
    return hasher.hexdigest()
