"""Run NumPy work, which releases the GIL, on several threads."""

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
# `_worker.busy` is true in a thread that must not start parallel work.
_worker = threading.local()


# Cached because joblib reads files to find a container's CPU quota.
_cores: Callable[[], int] = cache(cpu_count)


def n_threads() -> int:
    """Return the number of threads that the calling thread may use.

    This is the number of cores, capped by `OMP_NUM_THREADS` or else at 16. It is 1 inside a `thread_map` worker and
    under `single_threaded`.
    """
    if getattr(_worker, "busy", False):
        return 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(_cores(), int(limit) if limit.isdigit() and int(limit) > 0 else 16)


def thread_map(function: Callable[[Item], Result], items: Iterable[Item], worthwhile: bool = True) -> list[Result]:
    """Apply a function to each item on a thread pool, or serially if `worthwhile` is false.

    The results are returned in order, so that sums of them do not depend on the number of threads.
    """
    items = list(items)
    threads = min(n_threads(), len(items)) if worthwhile else 1
    if threads <= 1:
        return [function(item) for item in items]
    return list(_pool(n_threads(), os.getpid()).map(function, items))


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Return the cached thread pool of a process.

    Starting new threads for each call would take a tenth of a fit's time. `process` is part of the cache key because a
    forked process inherits no threads.
    """
    return ThreadPoolExecutor(threads, initializer=lambda: setattr(_worker, "busy", True))


@cache
def _threadpool_controller() -> Any:
    """Return the cached controller of the native libraries' thread pools."""
    return ThreadpoolController()


@contextmanager
def single_threaded() -> Iterator[None]:
    """Limit `thread_map` and BLAS to one thread, for work that is already parallelised at a higher level."""
    busy, _worker.busy = getattr(_worker, "busy", False), True
    try:
        with single_threaded_blas():
            yield
    finally:
        _worker.busy = busy


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread within a `with` block.

    On many small matrix products, NumPy's and SciPy's thread pools compete with each other and with `thread_map`.
    """
    with _threadpool_controller().limit(limits=1, user_api="blas"):
        yield
