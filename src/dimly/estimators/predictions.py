"""The table of predictions, as every command writes it."""

from typing import Any

import pandas as pd

from dimly.arrays import Array
from dimly.supervision.target import Target


def prediction_table(
    target: Target, decisive: Array, tables: dict[str, Array], accepted: Array, unfamiliar: Array
) -> Any:
    """The label that follows from `decisive`, each table's columns as NAME_CLASS, and how far it can be relied on."""
    frames = [
        pd.DataFrame(one, columns=[f"{name}_{label}" for label in target.classes]) for name, one in tables.items()
    ]
    last = pd.DataFrame({"confidence": target.confidence(decisive), "accepted": accepted, "unfamiliar": unfamiliar})
    return pd.concat([pd.DataFrame(target.columns(decisive)), *frames, last], axis=1)


def with_unsure_blank(table: Any, min_confidence: float, accuracy: float | None) -> Any:
    """Under either demand, an unfamiliar row has no label."""
    is_sure = (table["confidence"] >= min_confidence) & ~table["unfamiliar"]
    table = table.assign(accepted=table["accepted"] & is_sure)
    if min_confidence or accuracy:
        table["label"] = table["label"].convert_dtypes().where(table["accepted"] if accuracy else is_sure)
    return table
