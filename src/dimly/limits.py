"""The documented size limits, which are checked before anything large is allocated."""

from dimly.errors import DimlyError

# Fitting.
CLASSES = 2_000
ROWS_TIMES_CLASSES = 1_000_000_000
COLUMNS_TIMES_CLASSES = 200_000_000
# Cells in all the confusion matrices of a source's voters.
ANNOTATOR_TABLE_CELLS = 100_000_000
# Dense encoded columns in a fit on Dask.
PARTITIONED_COLUMNS = 4_000
# Systems on a leaderboard.
SYSTEMS = 2_000
# Groups times classes, when class shares are estimated by group.
SHARE_CELLS = 400
# Rows times terms times classes in a regression.
REGRESSION_CELLS = 50_000_000
# Files. A model file is measured unpacked.
MODEL_FILE_BYTES = 4 << 30
TABLE_BYTES = 8 << 30
TABLE_ROWS = 50_000_000
TABLE_COLUMNS = 20_000
TABLE_CELLS = 1_000_000_000
IMAGE_PIXELS = 80_000_000
IMAGE_BYTES = 200_000_000
CELL_CHARACTERS = 1_000_000
# One HTTP request to a served model.
REQUEST_BYTES = 10_000_000
REQUEST_ROWS = 10_000


def check(what: str, size: int, limit: int, fix: str) -> None:
    """Raise DimlyError if `size` exceeds `limit`. `what` names the quantity, and `fix` says what to do."""
    if size > limit:
        raise DimlyError(f"{what}: {size:,} is past the limit of {limit:,}. {fix}")
