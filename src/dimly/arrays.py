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

TINY = 1e-300
# The logarithm of an impossible event. It is finite, so that no sum or product of it is NaN.
NEVER = -1e4
# A tilt that no evidence can outweigh.
BARRED = -1e30


def namespace(array: Any) -> Any:
    """NumPy, or its counterpart for a tensor. Code that goes through it runs on the tensor's own device."""
    if isinstance(array, np.ndarray | np.generic):
        return np
    from array_api_compat import array_namespace

    return array_namespace(array)


def like(values: Any, array: Any) -> Any:
    """Numbers as an array of the same library, device and type as another."""
    return namespace(array).asarray(values, dtype=array.dtype, device=array.device)


def at_least(array: Any, least: float) -> Any:
    if isinstance(array, np.ndarray | np.generic):
        return np.maximum(array, least)
    return array.clamp(min=max(least, namespace(array).finfo(array.dtype).tiny) if least > 0 else least)


def normalise_logs(logs: Array, axis: int = 0) -> tuple[Array, Array]:
    """The softmax along an axis, and the logarithm of the sum that it was divided by."""
    top = logs.max(axis=axis, keepdims=True)
    shares = logs - top
    # Subnormal numbers slow every later product a hundredfold.
    np.maximum(shares, -60.0 if shares.dtype == np.float32 else -700.0, out=shares)
    np.exp(shares, out=shares)
    total = shares.sum(axis=axis, keepdims=True)
    shares /= total
    return shares, np.squeeze(np.log(total) + top, axis=axis)


def softmax(scores: Array, axis: int = 0) -> Array:
    return normalise_logs(scores, axis)[0]


def log_softmax(scores: Array, axis: int = 0) -> Array:
    return np.asarray(scores - np.expand_dims(normalise_logs(scores, axis)[1], axis))


def safe_log(values: Array) -> Array:
    """The logarithm, with `NEVER` for zero."""
    xp = namespace(values)
    logs: Array = xp.where(values > 0, xp.log(at_least(values, TINY)), NEVER)
    return logs


def first(flags: ArrayLike) -> int:
    """The position of the first true flag."""
    return int(np.argmax(flags))


def split_by(keys: Array) -> list[Array]:
    """The positions of each distinct key, in order of key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def log_mass(logp: Array, masks: Array) -> Array:
    """The logarithm of each row's probability within its mask."""
    return np.asarray(np.logaddexp.reduce(np.where(masks, logp, -1e5), axis=1))


def digest(values: Iterable[Any]) -> str:
    """A hash of the numbers among the values: arrays, sparse matrices and floats."""
    total = hashlib.sha256()
    for value in values:
        for part in (value.data, value.indices, value.indptr) if sparse.issparse(value) else (value,):
            if isinstance(part, np.ndarray) and part.dtype != object:
                total.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
            elif isinstance(part, float):
                total.update(repr(part).encode())
    return total.hexdigest()
