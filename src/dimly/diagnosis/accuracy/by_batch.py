"""The accuracy of each batch of rows, and the model against the one from before the last batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.accuracy.measured import Measured, estimates_table
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.verdict.sentences import how_right
from dimly.errors import counted, shown
from dimly.estimation import Estimate, mean


@dataclass(frozen=True)
class Batches:
    """`table` has the labels' accuracy by batch. `models` has that of both models on the last one, and the `gain`."""

    table: Any
    models: Any

    @classmethod
    def of(cls, audit: Audit, batch: Array, names: list[str], earlier: Mapping[int, str] | None) -> "Batches":
        """`earlier` is the older model's class for the last batch's checked rows, none of which it had seen."""
        labels = Measured.of(audit, "labels")
        table = estimates_table({number: labels.accuracy(batch == number) for number in range(len(names))})
        table = table.assign(batch=names, rows=np.bincount(batch, minlength=len(names)))
        models = {}
        if earlier and (new := (predictions := Measured.of(audit, "predictions")).accuracy(batch == batch.max())).n:
            sample, is_last = predictions.sample, batch == batch.max()
            truth = [str(audit.classes[k]) for k in predictions.truth]
            old = np.array(
                [earlier.get(row) == label for row, label in zip(sample.checked.tolist(), truth, strict=True)]
            )
            half = mean((predictions.right - old + 1) / 2, sample, among=is_last, new_rows=True)
            models = {
                "new": new,
                "earlier": mean(old, sample, among=is_last, new_rows=True),
                "gain": Estimate(2 * half.value - 1, 2 * half.lower - 1, 2 * half.upper - 1, half.n),
            }
        return cls(table, estimates_table(models) if models else pd.DataFrame())

    @property
    def latest(self) -> str:
        last = self.table.iloc[-1]
        about = f"The {counted(last['rows'], 'row')} of the last batch, {shown(last['batch'])},"
        if not last["n"]:
            return f"{about} have no checks yet."
        return f"{about} are {how_right(last)}, from {counted(last['n'], 'check')}."

    @property
    def comparison(self) -> list[str]:
        if not len(self.models):
            return []
        gain = self.models.loc["gain"]
        said = "beats" if gain["lower"] > 0 else "is worse than" if gain["upper"] < 0 else "cannot be told from"
        points = f"{100 * gain['accuracy']:+.0f} points ({100 * gain['lower']:+.0f} to {100 * gain['upper']:+.0f})"
        return [f"On the same checks of that batch, the new model {said} the earlier one: {points}."]
