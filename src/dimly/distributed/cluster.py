"""Start or connect to a Dask cluster, and run tasks on it."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Client, LocalCluster

from dimly.errors import DimlyError, DimlyWarning
from dimly.parallel import n_threads, single_threaded


def local_cluster(n_workers: int | None = None, memory_limit: str = "auto") -> Any:
    """Start and return a local Dask cluster of processes that listens on 127.0.0.1 only.

    Dask's own defaults reach beyond this machine. `fit` has an example.

    Parameters
    ----------
    n_workers : The number of worker processes. By default, one for each core.
    memory_limit : The memory limit of each worker, such as "2GB".
    """
    return LocalCluster(
        n_workers=n_workers or n_threads(),
        threads_per_worker=1,
        memory_limit=memory_limit,
        host="127.0.0.1",
        protocol="tcp://",
        processes=True,
        scheduler_port=0,
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.ERROR,
    )


@contextmanager
def connect_client(scheduler: Any) -> Iterator[Any]:
    """Yield a Dask client for `scheduler`: a client, a cluster, an address, or None for a new local cluster."""
    if isinstance(scheduler, Client):
        yield scheduler
    elif scheduler is None:
        with local_cluster() as cluster, Client(cluster, set_as_default=False) as client:
            yield client
    else:
        try:
            client = Client(scheduler, timeout=15, set_as_default=False)
        except (OSError, ValueError) as error:
            raise DimlyError(f"Cannot reach the scheduler {scheduler} ({error}). Check that it is running.") from error
        with client:
            yield client


def _run_task(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function on a worker, on one thread and with dimly's warnings silenced."""
    # Dask already gives each core a task.
    with single_threaded(), warnings.catch_warnings():
        # Warnings about one file alone would mislead. The driver issues warnings from a sample of all files.
        warnings.simplefilter("ignore", DimlyWarning)
        return function(*arguments)


def run_all(client: Any, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> list[Any]:
    """Run `function` on the cluster once for each tuple of arguments, and return the results in order.

    A task holds no state that it cannot rebuild, so a lost worker costs only time.
    """
    futures = [client.submit(_run_task, function, *arguments, pure=False) for arguments in calls]
    return list(client.gather(futures))
