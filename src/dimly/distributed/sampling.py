"""A sample of a folder's rows, on which the driver does what needs the rows in one place."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet

from dimly.distributed.cluster import run_all
from dimly.distributed.layout import Reader, in_file
from dimly.supervision.core import Supervision
from dimly.supervision.roles import Exact

# Rows with an exact label are all taken, up to as many again, since they judge the rest.
SAMPLE_ROWS = 20_000


def sampled(client: Any, files: list[Path], reader: Reader, seed: int) -> tuple[Any, Supervision]:
    """Return a sample's features, or all its columns where none is named, and the evidence on its rows."""
    share = SAMPLE_ROWS / sum(pyarrow.parquet.read_metadata(path).num_rows for path in files)
    calls = ((path, reader, share, [seed, number]) for number, path in enumerate(files))
    frame = pd.concat(run_all(client, _sample_of, calls), ignore_index=True)
    return frame[reader.features or frame.columns], reader.row_evidence(frame)


def _sample_of(path: Path, reader: Reader, share: float, seed: list[int]) -> Any:
    frame = in_file(path, lambda: reader.frame(path))
    y = in_file(path, lambda: reader.row_evidence(frame))
    draws = np.random.default_rng(seed).random(len(frame))
    is_exact = np.zeros(len(frame), dtype=bool)
    for source in (one for one in y.sources if isinstance(one, Exact)):
        is_exact[source.rows] = True
    return frame[draws < np.where(is_exact, share * (1 + len(frame) / max(is_exact.sum(), 1)), share)]
