"""Defines the callbacks through which a command reports to its caller while it runs."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dimly.diagnosis.comparison import Comparison
    from dimly.diagnosis.planning.plan import Plan
    from dimly.files.table import Table
    from dimly.jobs.dataset import Dataset
    from dimly.jobs.parquet_folder import FileReader
    from dimly.jobs.result import Result
    from dimly.monitoring.drift import Drift
    from dimly.report.page import EstimateSection
    from dimly.supervision.core import Supervision


class Listener:
    """Callbacks for a command's messages and intermediate results.

    This base class ignores all but the review page's address. The command line's subclass prints everything.
    """

    def note(self, text: str) -> None:
        """Receive a message that should be shown at once, such as where rows are about to be sent."""

    def table_read(self, dataset: "Dataset", kinds: dict[str, str], y: "Supervision | None") -> None:
        """Receive the dataset that was read, each feature's kind, and the sources (None if there are none to show)."""

    def parquet_read(self, folder: str, reader: "FileReader") -> None:
        """Receive the reader of a folder of Parquet files, which knows how each column is read."""

    def batch_read(self, batch: "Table", n_earlier_rows: int, drift: "Drift | None") -> None:
        """Receive the rows that are about to be added, and their drift test (None if it could not be run)."""

    def estimated(self, parts: "list[EstimateSection]") -> None:
        """Receive the tables of estimates, as `estimates.html` shows them."""

    def compared(self, comparison: "Comparison", differences: Any, costs: dict[str, float]) -> None:
        """Receive a comparison, the two voters' commonest disagreements with examples, and costs per 1,000 rows."""

    def planned(self, plan: "Plan", steps: list[str]) -> None:
        """Receive a plan, and the steps that carry out its recommendation."""

    def page_opened(self, address: str) -> None:
        """Print the review page's address, without which nobody could open the page."""
        print(f"Review at {address}", flush=True)

    def finished(self, result: "Result") -> None:
        """Receive a command's result before the command returns, since it may still wait, warn or raise."""
