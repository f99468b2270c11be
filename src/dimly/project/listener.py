"""`Listener`: what a command tells its caller while it is still running."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dimly.diagnosis.comparison import Comparison
    from dimly.diagnosis.planning.plan import Plan
    from dimly.files.table import Table
    from dimly.jobs.dataset import Dataset
    from dimly.jobs.parquet_folder import FileReader
    from dimly.jobs.result import Result
    from dimly.monitoring.drift import Drift
    from dimly.report.page import Part
    from dimly.supervision.core import Supervision


class Listener:
    """It ignores everything. The command line has a subclass that prints."""

    def note(self, text: str) -> None:
        """Hear a sentence that should not wait for the end, such as where rows are about to be sent."""

    def table_read(self, dataset: "Dataset", kinds: dict[str, str], y: "Supervision | None") -> None:
        """Hear how the files, the columns and the sources were understood."""

    def parquet_read(self, folder: str, reader: "FileReader") -> None:
        """Hear how the columns of a folder of Parquet files were understood."""

    def batch_read(self, batch: "Table", n_earlier_rows: int, drift: "Drift | None") -> None:
        """Hear which rows are about to be added, and whether they have drifted."""

    def estimated(self, parts: "list[Part]") -> None:
        """Hear the tables of an estimate, as its page shows them."""

    def compared(self, comparison: "Comparison", differences: Any, costs: dict[str, float]) -> None:
        """Hear a comparison, the answers that differ most with an example of each, and the cost of 1,000 rows."""

    def planned(self, plan: "Plan", steps: list[str]) -> None:
        """Hear a plan, and the steps that carry out its recommendation."""

    def page_opened(self, address: str) -> None:
        """Hear the review page's address. Nobody could open the page without it, so it is always printed."""
        print(f"Review at {address}", flush=True)

    def finished(self, result: "Result") -> None:
        """Hear the result of a command that still has more to do or to say."""
