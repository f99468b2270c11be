"""Threads for work that NumPy does outside the interpreter's lock."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from joblib import cpu_count
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")
_worker = threading.local()


# It heeds a container's quota too, which takes some file reads.
_cores: Callable[[], int] = cache(cpu_count)


def n_threads() -> int:
    """The threads that this thread may use: all the process's cores, up to `OMP_NUM_THREADS`."""
    if getattr(_worker, "busy", False):
        return 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(_cores(), int(limit) if limit.isdigit() and int(limit) > 0 else 16)


def thread_map(function: Callable[[Item], Result], items: Iterable[Item], worthwhile: bool = True) -> list[Result]:
    """The results in order, so that sums of them do not depend on the number of threads."""
    items = list(items)
    threads = min(n_threads(), len(items)) if worthwhile else 1
    if threads <= 1:
        return [function(item) for item in items]
    return list(_pool(n_threads(), os.getpid()).map(function, items))


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Return a process's pool. Starting threads anew would be a tenth of a fit's time, and a fork inherits none."""
    return ThreadPoolExecutor(threads, initializer=lambda: setattr(_worker, "busy", True))


@cache
def _libraries() -> Any:
    return ThreadpoolController()


@contextmanager
def single_threaded() -> Iterator[None]:
    """For work that something else already spreads over the cores."""
    busy, _worker.busy = getattr(_worker, "busy", False), True
    try:
        with single_threaded_blas():
            yield
    finally:
        _worker.busy = busy


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """NumPy's and SciPy's own thread pools fight each other, and ours, over many small products."""
    with _libraries().limit(limits=1, user_api="blas"):
        yield
