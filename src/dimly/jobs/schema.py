"""The keys of a job file and their types. A job keeps its tables as plain dictionaries, once they are checked."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError

from dimly.errors import DimlyError, shown, suggestion

Spec = dict[str, Any]
List = list[Any]
Names = str | List | None
ByClass = List | Spec | None
Value = str | int | bool | None
NumberOrColumn = float | str | None
_TYPE_NAMES = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "list": "a list",
    "dict": "a table",
}


class Keys(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)
    # One key is needed from each of these groups.
    needs: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def check(cls, table: Spec, where: str) -> None:
        try:
            cls.model_validate(table)
        except ValidationError as error:
            key, *inner = map(str, error.errors()[0]["loc"])
            if key not in cls.model_fields:
                if key in JobKeys.model_fields:
                    raise DimlyError(
                        f"{where}: the key {shown(key)} belongs at the top. Move it above the first table."
                    ) from None
                raise DimlyError(
                    f"{where}: the key {shown(key)} is unknown. {suggestion(key, cls.model_fields)}"
                ) from None
            wanted = dict.fromkeys(
                _TYPE_NAMES[one["type"].split("_")[0]] for one in error.errors() if one["loc"][0] == key
            )
            value = table[key]
            if inner and isinstance(value, dict) and inner[0] in value:
                where, key, value = f"{where}, [{key}]", inner[0], value[inner[0]]
            raise DimlyError(f"{where}: {key} = {shown(value)}. Give {' or '.join(wanted)}.") from None
        for keys in map(str.split, cls.needs):
            if not any(map(table.get, keys)):
                raise DimlyError(f"{where}: {table['kind']} needs the key {' or '.join(map(shown, keys))}. Add it.")


class JobKeys(Keys):
    data: str = ""
    margins: str = ""
    id: Names = None
    ignore: Names = None
    by: Names = None
    seed: int = 0
    diagnose: bool = True
    skip_unmatched: bool = False
    rename: dict[str, str] | None = None
    read: Spec | None = None
    model: Spec | None = None
    columns: Spec | None = None
    source: List | None = None


class ReadKeys(Keys):
    encoding: str = ""
    separator: str = ""
    decimal: str = ""
    dates: str = ""
    sheet: str = ""
    header: int = 0
    totals_row: bool = False


class ModelKeys(Keys):
    model: str = ""
    principle: str = ""
    unlabelled: str = ""
    covariance: str = ""
    loss: str | Spec = ""
    alpha: float | str = ""
    max_iter: int = 0


class LossKeys(Keys):
    tsallis: float = 1
    costs: dict[str, float] | None = None
    base: str | Spec = ""


class SourceKeys(Keys):
    # Whether it can do with an id that is listed twice: one specimen in several pools.
    allows_repeats: ClassVar[bool] = False
    kind: str
    name: str = ""
    classes: List | None = None
    weight: NumberOrColumn = None
    loss: str | Spec = ""


class InFile(SourceKeys):
    file: str = ""
    read: Spec | None = None


class InColumn(SourceKeys):
    column: str = ""


class LabelKeys(InColumn):
    needs = ("column",)
    noise: float | str | List | Spec = ""
    missing: Value = None


class SetKeys(InColumn):
    needs = ("column columns",)
    columns: ByClass = None
    missing: Value = None


class CoarseKeys(InColumn):
    needs = ("column", "parents")
    parents: Spec | None = None


class VoteKeys(InFile):
    needs = ("file columns",)
    format: str = ""
    item: Names = None
    annotator: str = ""
    label: str = ""
    missing: Value = None
    columns: List | None = None


class OutcomeKeys(InColumn):
    positive: Value = None
    negative: Value = None
    missing: Value = None


class PositiveKeys(OutcomeKeys):
    needs = ("column",)
    prior: float = 0


class SoftKeys(SourceKeys):
    needs = ("columns",)
    columns: ByClass = None


class IntervalKeys(InFile):
    needs = ("lower upper",)
    lower: Spec | None = None
    upper: Spec | None = None
    group: Names = None


class TallyKeys(InFile):
    needs = ("file",)
    group: Names = None
    columns: List | None = None
    total: str = ""
    class_column: str = ""
    value_column: str = ""
    rest: str = ""


class ProportionKeys(TallyKeys):
    sample_size: NumberOrColumn = None


class CountKeys(TallyKeys):
    noise_sd: NumberOrColumn = None
    totals: bool | NumberOrColumn = None


class PresenceKeys(InFile, OutcomeKeys):
    needs, allows_repeats = ("column columns",), True
    group: Names = None
    size: str = ""
    columns: ByClass = None
    sensitivity: NumberOrColumn = None
    specificity: NumberOrColumn = None
    dependence: NumberOrColumn = None


class BalanceKeys(SourceKeys):
    needs, allows_repeats = ("shares",), True
    shares: Spec | None = None


class AllowedKeys(SourceKeys):
    needs = ("group", "sets", "classes")
    group: Names = None
    sets: Spec | None = None


SOURCES: dict[str, type[SourceKeys]] = {
    "labels": LabelKeys,
    "candidates": SetKeys,
    "excluded": SetKeys,
    "coarse": CoarseKeys,
    "votes": VoteKeys,
    "positives": PositiveKeys,
    "soft": SoftKeys,
    "intervals": IntervalKeys,
    "proportions": ProportionKeys,
    "counts": CountKeys,
    "presence": PresenceKeys,
    "balance": BalanceKeys,
    "unlabelled": InColumn,
    "allowed": AllowedKeys,
}


def takes(spec: Spec, key: str) -> bool:
    """Whether a source of this kind may have the key."""
    return key in SOURCES[spec["kind"]].model_fields
