"""Write and read the votes that a project stores with a batch: ids, voters and answers, from any tool."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from dimly.arrays import Array
from dimly.files.exports.export import Export, ExportTraits
from dimly.files.readers import first_bytes
from dimly.files.table import Table

# The first bytes of such a file, with the format's version.
_START = b'{"dimly votes": 1'


def is_stored_votes(path: Path) -> bool:
    """Return whether a file was written by `serialise_votes`, or raise DimlyError if it is unreadable."""
    first_bytes(path)
    with path.open("rb") as file:
        return file.read(len(_START)) == _START


def serialise_votes(export: Export, rows: Array | None = None) -> bytes:
    """Serialise an export's votes as JSON, for all its items or only those at the positions `rows`."""
    items = export.items if rows is None else export.items.take(rows)
    kept = set(items.keys(export.key))
    content = {
        "dimly votes": 1,
        "items": {name: items.keys([name]).tolist() for name in export.key},
        "votes": export.votes[export.votes["item"].isin(kept)].to_dict("list"),
        "gold": {item: label for item, label in export.gold.items() if item in kept},
        "traits": asdict(export.traits),
    }
    return json.dumps(content).encode()


def read_stored_votes(path: Path) -> Export:
    """Read an `Export` from a file that was written by `serialise_votes`."""
    content = json.loads(path.read_bytes())
    columns = {name: pa.array(cells, pa.string()) for name, cells in content["items"].items()}
    items = Table(path, columns, max(map(len, columns.values())), "item {}".format)
    votes = pd.DataFrame(content["votes"], dtype=object)
    votes = votes.astype({"confidence": np.float64} if "confidence" in votes else {})
    key = list(columns)
    return Export("stored", votes, items.keys(key), items, key, content["gold"], ExportTraits(**content["traits"]))
