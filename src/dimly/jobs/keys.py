"""Validate the tables of a job file as typed values, with plain error messages for a wrong key or type."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from dimly.errors import DimlyError, did_you_mean, short_repr
from dimly.simplex.losses import CostWeighted, ProperLoss, Tsallis, as_loss

Toml = dict[str, Any]
Value = str | int | bool
NumberOrColumn = float | str
# One name, or a list of them.
Names = Annotated[
    list[str],
    BeforeValidator(
        lambda value: [value] if isinstance(value, str) else list(map(str, value)) if type(value) is list else value
    ),
]
# What error messages call each of pydantic's types.
_TYPE_NAMES = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "list": "a list",
    "dict": "a table",
}


class Keys(BaseModel):
    """Base class for a table of a job file. Types are strict, and unknown keys are errors."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)

    @classmethod
    def parsed(cls, table: Toml, where: str) -> Self:
        """Validate a TOML table and return it as an instance.

        Raise DimlyError, prefixed with `where`, for the first unknown key or wrong type.
        """
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            key, *inner = map(str, error.errors()[0]["loc"])
            if key not in cls.model_fields:
                raise DimlyError(
                    f"{where}: the key {short_repr(key)} is unknown. {did_you_mean(key, cls.model_fields)}"
                ) from None
            expected_types = dict.fromkeys(
                _TYPE_NAMES[problem["type"].split("_")[0]] for problem in error.errors() if problem["loc"][0] == key
            )
            value = table[key]
            if inner and isinstance(value, dict) and inner[0] in value:
                where, key, value = f"{where}, [{key}]", inner[0], value[inner[0]]
            raise DimlyError(f"{where}: {key} = {short_repr(value)}. Give {' or '.join(expected_types)}.") from None

    def as_table(self) -> Toml:
        """Return a dictionary of the keys that differ from their defaults."""
        return self.model_dump(exclude_defaults=True)


class ReadKeys(Keys):
    """A `[read]` table, which says how to parse a file. Whatever is None is detected from the file."""

    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None
    sheet: str | None = None
    header: int | None = None
    totals_row: bool | None = None


class LossKeys(Keys):
    """A loss given as a table: a `tsallis` exponent, or `costs` by class on top of a `base` loss."""

    tsallis: float = 1
    costs: dict[str, float] | None = None
    base: str | Toml = "log"


def parse_loss(value: Any) -> ProperLoss:
    """Parse a loss from its name, `{tsallis = q}`, or `{costs = {...}, base = ...}`."""
    if not isinstance(value, dict):
        return as_loss(value)
    keys = LossKeys.parsed(value, "loss")
    return Tsallis(keys.tsallis) if keys.costs is None else CostWeighted(keys.costs, parse_loss(keys.base))
