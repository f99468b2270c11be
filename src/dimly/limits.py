"""The stated limits. Input past one is refused before anything large is allocated."""

from dimly.errors import DimlyError

CLASSES = 2_000
ROWS_TIMES_CLASSES = 1_000_000_000
COLUMNS_TIMES_CLASSES = 200_000_000
ANNOTATOR_TABLE_CELLS = 100_000_000
PARTITIONED_COLUMNS = 4_000
SYSTEMS = 2_000
SHARE_CELLS = 400
REGRESSION_CELLS = 50_000_000
MODEL_FILE_BYTES = 4 << 30
TABLE_BYTES = 8 << 30
TABLE_ROWS = 50_000_000
TABLE_COLUMNS = 20_000
TABLE_CELLS = 1_000_000_000
IMAGE_PIXELS = 80_000_000
IMAGE_BYTES = 200_000_000
CELL_CHARACTERS = 1_000_000
REQUEST_BYTES = 10_000_000
REQUEST_ROWS = 10_000


def check(what: str, size: int, limit: int, fix: str) -> None:
    if size > limit:
        raise DimlyError(f"{what}: {size:,} is past the limit of {limit:,}. {fix}")
