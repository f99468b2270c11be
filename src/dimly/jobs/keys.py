"""`Keys`: a table of a job file as a typed value. A wrong key or type is refused in a user's words."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from dimly.errors import DimlyError, shown, suggestion
from dimly.simplex.losses import CostWeighted, ProperLoss, Tsallis, as_loss

Toml = dict[str, Any]
Value = str | int | bool
NumberOrColumn = float | str
# One name, or a list of them.
Names = Annotated[
    list[str],
    BeforeValidator(lambda one: [one] if isinstance(one, str) else list(map(str, one)) if type(one) is list else one),
]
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

    @classmethod
    def parsed(cls, table: Toml, where: str) -> Self:
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            key, *inner = map(str, error.errors()[0]["loc"])
            if key not in cls.model_fields:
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

    def as_table(self) -> Toml:
        """The keys that differ from their defaults."""
        return self.model_dump(exclude_defaults=True)


class ReadKeys(Keys):
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None
    sheet: str | None = None
    header: int | None = None
    totals_row: bool | None = None


class LossKeys(Keys):
    tsallis: float = 1
    costs: dict[str, float] | None = None
    base: str | Toml = "log"


def loss_in(value: Any) -> ProperLoss:
    """A loss from its name, `{tsallis = q}`, or `{costs = {...}, base = ...}`."""
    if not isinstance(value, dict):
        return as_loss(value)
    keys = LossKeys.parsed(value, "loss")
    return Tsallis(keys.tsallis) if keys.costs is None else CostWeighted(keys.costs, loss_in(keys.base))
