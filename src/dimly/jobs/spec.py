"""`SourceSpec`: one `[[source]]` of a job. Each kind is a subclass in `sources/`, with its keys and its `build`."""

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from dimly.jobs.keys import Keys, Names, NumberOrColumn, ReadKeys, Toml, Value
from dimly.supervision.core import Supervision

if TYPE_CHECKING:
    from dimly.jobs.dataset import Dataset

_COLUMN_KEYS: tuple[str, ...] = ("column", "columns", "group", "size", "weight", "chance", "confidence", "total")
_COLUMN_KEYS += ("class_column", "value_column")


class SourceSpec(Keys):
    kind: str
    name: str | None = None
    classes: list[Any] | None = None
    weight: NumberOrColumn | None = None
    loss: str | Toml | None = None

    # One key is needed from each of these groups.
    needs: ClassVar[tuple[str, ...]] = ()
    # Whether DATA may list a row twice, as it does a specimen that is in two pools.
    allows_repeated_ids: ClassVar[bool] = False

    @abstractmethod
    def build(self, dataset: "Dataset") -> Supervision: ...

    def claim(self, dataset: "Dataset") -> None:
        """Mark its columns as no features, where its turn is too late for that."""

    def turn(self, dataset: "Dataset") -> int:
        """Sources with a later turn are built after the others, and can use what those have found."""
        return 0

    @property
    def path(self) -> Path | None:
        return None

    @property
    def named_classes(self) -> list[Any]:
        return self.classes or []

    def columns_named(self, in_own_file: bool) -> list[str]:
        """Those that it expects in its own file, or in DATA."""
        keys = _COLUMN_KEYS if in_own_file or self.path is None else ("group",)
        values = [value for key, value in self if key in keys]
        lists = [
            value.values() if isinstance(value, dict) else value if type(value) is list else [value] for value in values
        ]
        return [name for names in lists for name in names if isinstance(name, str)]

    def as_table(self) -> Toml:
        return {"kind": self.kind} | super().as_table()


class FileSpec(SourceSpec):
    """A source that may have a file of its own."""

    file: str | None = None
    read: ReadKeys = ReadKeys()

    @property
    def path(self) -> Path | None:
        return None if self.file is None else Path(self.file)


class ExportSpec(FileSpec):
    """Its file is a tool's export, whose items are the rows where there is no DATA."""

    format: str | None = None
    item: Names | None = None
    annotator: str | None = None
    label: str | None = None
    missing: Value | None = None

    @property
    def export_keywords(self) -> Toml:
        return self.model_dump(include={"format", "item", "annotator", "label", "missing"}, exclude_none=True)


class GroupSpec(SourceSpec):
    """`group` names the columns that say which group a row is in."""

    group: Names = []


class TallySpec(FileSpec, GroupSpec):
    """Its file has totals by group."""

    columns: list[Any] | None = None
    total: str | None = None
    class_column: str | None = None
    value_column: str | None = None
    rest: str | None = None

    needs = ("file",)
