"""Draw a sample of a folder's rows, for the steps that need the rows in one place."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet

from dimly.distributed.cluster import run_all
from dimly.distributed.layout import Reader, with_path_in_errors
from dimly.supervision.core import Supervision
from dimly.supervision.roles import Exact

# The sample size. Up to this many more rows with exact labels are added, since they measure the other sources.
SAMPLE_ROWS = 20_000


def sample_files(client: Any, files: list[Path], reader: Reader, seed: int) -> tuple[Any, Supervision]:
    """Return the features and the supervision of a random sample of the files' rows.

    If the reader names no features, all columns are returned.
    """
    share = SAMPLE_ROWS / sum(pyarrow.parquet.read_metadata(path).num_rows for path in files)
    calls = ((path, reader, share, [seed, number]) for number, path in enumerate(files))
    frame = pd.concat(run_all(client, _sample_file, calls), ignore_index=True)
    return frame[reader.features or frame.columns], reader.row_evidence(frame)


def _sample_file(path: Path, reader: Reader, share: float, seed: list[int]) -> Any:
    """Return about `share` of one file's rows at random, plus up to as many again that have exact labels."""
    frame = with_path_in_errors(path, lambda: reader.frame(path))
    y = with_path_in_errors(path, lambda: reader.row_evidence(frame))
    draws = np.random.default_rng(seed).random(len(frame))
    is_exact = np.zeros(len(frame), dtype=bool)
    for source in (candidate for candidate in y.sources if isinstance(candidate, Exact)):
        is_exact[source.rows] = True
    return frame[draws < np.where(is_exact, share * (1 + len(frame) / max(is_exact.sum(), 1)), share)]
