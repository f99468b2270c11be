"""Fit and predict on a folder of Parquet files with Dask. Only samples of the rows reach the client."""

from dimly.errors import needs_extra

try:
    import distributed as _distributed  # noqa: F401
except ImportError as error:
    raise ImportError(needs_extra("dimly.distributed", "dask")) from error

from dimly.distributed.cluster import local_cluster
from dimly.distributed.driver import fit, predict, sample
from dimly.distributed.layout import GroupSource

__all__ = ["GroupSource", "fit", "local_cluster", "predict", "sample"]
