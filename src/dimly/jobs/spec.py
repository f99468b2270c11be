"""Define the base classes for a job's `[[source]]` tables. Each kind of source is a subclass in `sources/`."""

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from dimly.jobs.keys import Keys, Names, NumberOrColumn, ReadKeys, Toml, Value
from dimly.supervision.core import Supervision

if TYPE_CHECKING:
    from dimly.jobs.dataset import Dataset

# The keys of a source whose values may name columns.
_COLUMN_KEYS: tuple[str, ...] = ("column", "columns", "group", "size", "weight", "chance", "confidence", "total")
_COLUMN_KEYS += ("class_column", "value_column")


class SourceSpec(Keys):
    """The settings of one `[[source]]`. A subclass adds the keys of its kind, and a `build` method that uses them."""

    kind: str
    name: str | None = None
    classes: list[Any] | None = None
    weight: NumberOrColumn | None = None
    loss: str | Toml | None = None

    # The required keys. Each entry lists alternatives, separated by spaces, of which at least one must be set.
    required_keys: ClassVar[tuple[str, ...]] = ()
    # Whether DATA may list a row twice, as it does a specimen that is in two pools.
    allows_repeated_ids: ClassVar[bool] = False

    @abstractmethod
    def build(self, dataset: "Dataset") -> Supervision:
        """Read the source's columns or file, and return its evidence about the dataset's rows."""

    def claim_columns(self, dataset: "Dataset") -> None:
        """Exclude the source's columns from the features before any source is built.

        Only a source that is built late needs this. The others claim their columns in `build`.
        """

    def build_order(self, dataset: "Dataset") -> int:
        """Return the source's build order. A higher number is built later, and can use what earlier sources found."""
        return 0

    @property
    def path(self) -> Path | None:
        """The path of the source's file, or None if it has no file."""
        return None

    @property
    def named_classes(self) -> list[Any]:
        """The classes that the source's keys mention."""
        return self.classes or []

    def columns_named(self, in_own_file: bool) -> list[str]:
        """Return the column names that the source expects in its own file if `in_own_file`, and otherwise in DATA."""
        keys = _COLUMN_KEYS if in_own_file or self.path is None else ("group",)
        values = [value for key, value in self if key in keys]
        lists = [
            value.values() if isinstance(value, dict) else value if type(value) is list else [value] for value in values
        ]
        return [name for names in lists for name in names if isinstance(name, str)]

    def as_table(self) -> Toml:
        """Return a dictionary of `kind` and the keys that differ from their defaults."""
        return {"kind": self.kind} | super().as_table()


class FileSpec(SourceSpec):
    """A source that may have a file of its own."""

    file: str | None = None
    read: ReadKeys = ReadKeys()

    @property
    def path(self) -> Path | None:
        """The key `file` as a path, or None if it is not set."""
        return None if self.file is None else Path(self.file)


class ExportSpec(FileSpec):
    """A source whose file is a labelling tool's export. Without DATA, the export's items are the rows."""

    format: str | None = None
    item: Names | None = None
    annotator: str | None = None
    label: str | None = None
    missing: Value | None = None

    @property
    def export_keywords(self) -> Toml:
        """The keyword arguments for `read_votes` that the source sets."""
        return self.model_dump(include={"format", "item", "annotator", "label", "missing"}, exclude_none=True)


class GroupSpec(SourceSpec):
    """A source about groups of rows. `group` names the columns that say which group a row is in."""

    group: Names = []


class TallySpec(FileSpec, GroupSpec):
    """A source whose file has each group's counts or proportions of the classes."""

    columns: list[Any] | None = None
    total: str | None = None
    class_column: str | None = None
    value_column: str | None = None
    rest: str | None = None

    required_keys = ("file",)
