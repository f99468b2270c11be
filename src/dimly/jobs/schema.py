"""The keys of a job file and their types. A job keeps its tables as plain dictionaries, once they are checked."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from dimly.errors import DimlyError, shown, suggestion

Spec = dict[str, Any]
List = list[Any]
Names = str | List
ByClass = List | Spec
Value = str | int | bool
NumberOrColumn = float | str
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


def _keys(*needs: str, **types: Any) -> type[Keys]:
    fields: Spec = {key: (kind, None) for key, kind in types.items()}
    model = create_model("Keys", __base__=Keys, **fields)
    model.needs = needs
    return model


def _source(*needs: str, **types: Any) -> type[Keys]:
    return _keys(*needs, kind=str, name=str, classes=List, weight=NumberOrColumn, loss=str | Spec, **types)


_FILE: Spec = {"file": str, "read": Spec}
_OUTCOME: Spec = {"column": str, "positive": Value, "negative": Value, "missing": Value}
_TALLY = (
    _FILE | {"group": Names, "columns": List} | dict.fromkeys(("total", "class_column", "value_column", "rest"), str)
)
_ANSWERS = _FILE | {"format": str, "item": Names, "annotator": str, "label": str, "missing": Value, "columns": Names}
_TEST: Spec = dict.fromkeys(("sensitivity", "specificity", "dependence"), NumberOrColumn)
_ROWS: Spec = {"data": str, "margins": str, "id": Names, "ignore": Names, "by": Names, "skip_unmatched": bool}

JobKeys = _keys(
    **_ROWS,
    answers=Names,
    seed=int,
    diagnose=bool,
    rename=dict[str, str],
    where=dict[str, Value],
    read=Spec,
    model=Spec,
    columns=Spec,
    source=List,
)
ReadKeys = _keys(encoding=str, separator=str, decimal=str, dates=str, sheet=str, header=int, totals_row=bool)
ModelKeys = _keys(
    model=str,
    principle=str,
    unlabelled=str,
    covariance=str,
    loss=str | Spec,
    alpha=float | str,
    max_iter=int,
    embed=bool | str,
    effort=str,
    order=List,
    multi_label=bool,
    empty=Value,
    images=Names | Spec,
)
LossKeys = _keys(tsallis=float, costs=dict[str, float], base=str | Spec)
SOURCES = {
    "labels": _source("column", column=str, noise=float | str | List | Spec, representative=bool, missing=Value),
    "candidates": _source("column columns", column=str, columns=ByClass, missing=Value),
    "excluded": _source("column columns", column=str, columns=ByClass, missing=Value),
    "coarse": _source("column", "parents", column=str, parents=Spec),
    "votes": _source("file columns", **_ANSWERS, confidence=Names, unknown=str),
    "rules": _source("file columns", **_ANSWERS),
    "keywords": _source("file phrases", **_FILE, phrases=Spec, column=Names),
    "descriptions": _source("file sentences", **_FILE, sentences=Spec),
    "positives": _source("column", **_OUTCOME, prior=float),
    "soft": _source("columns", columns=ByClass),
    "intervals": _source("lower upper", **_FILE, lower=Spec, upper=Spec, group=Names),
    "proportions": _source("file", **_TALLY, sample_size=NumberOrColumn),
    "counts": _source("file", **_TALLY, noise_sd=NumberOrColumn, totals=bool | NumberOrColumn),
    "presence": _source("column columns", **_FILE, **_OUTCOME, **_TEST, group=Names, size=str, columns=ByClass),
    "pairs": _source("file", **_FILE, error=float),
    "balance": _source("shares", shares=Spec),
    "unlabelled": _source(column=str),
    "allowed": _source("group", "sets", "classes", group=Names, sets=Spec),
}


def takes(spec: Spec, key: str) -> bool:
    """Whether a source of this kind may have the key."""
    return key in SOURCES[spec["kind"]].model_fields
