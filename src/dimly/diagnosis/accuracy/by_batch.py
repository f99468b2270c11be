"""Measure the accuracy of each batch of rows, and compare the model with the one from before the last batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.accuracy.measured import HeldOutPredictions, estimates_table
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.verdict.sentences import accuracy_phrase
from dimly.errors import format_count, short_repr
from dimly.estimation import Estimate, mean


@dataclass(frozen=True)
class BatchAccuracy:
    """The accuracy of each batch, and a comparison of the new and the earlier model on the last batch.

    `table` has the labels' accuracy by batch. `models` has the lines "new", "earlier" and "gain", or is empty if the
    models cannot be compared.
    """

    table: Any
    models: Any

    @classmethod
    def of(cls, audit: Audit, batch: Array, names: list[str], earlier: Mapping[int, str] | None) -> "BatchAccuracy":
        """Measure each batch and compare the two models, where `batch` is each row's index into `names`.

        `earlier` maps each checked row of the last batch to the class that the earlier model predicts. That model has
        seen none of those rows.
        """
        labels = HeldOutPredictions.of(audit, "labels")
        table = estimates_table({number: labels.accuracy(batch == number) for number in range(len(names))})
        table = table.assign(batch=names, rows=np.bincount(batch, minlength=len(names)))
        models = {}
        if (
            earlier
            and (
                new_accuracy := (predictions := HeldOutPredictions.of(audit, "predictions")).accuracy(
                    batch == batch.max()
                )
            ).n
        ):
            sample, is_last = predictions.sample, batch == batch.max()
            truth = [str(audit.classes[k]) for k in predictions.truth]
            earlier_is_right = np.array(
                [earlier.get(row) == label for row, label in zip(sample.checked.tolist(), truth, strict=True)]
            )
            # `mean` needs values from 0 to 1, so the paired difference is rescaled from -1 to 1, and back again.
            rescaled_gain = mean((predictions.right - earlier_is_right + 1) / 2, sample, among=is_last, new_rows=True)
            models = {
                "new": new_accuracy,
                "earlier": mean(earlier_is_right, sample, among=is_last, new_rows=True),
                "gain": Estimate(
                    2 * rescaled_gain.value - 1,
                    2 * rescaled_gain.lower - 1,
                    2 * rescaled_gain.upper - 1,
                    rescaled_gain.n,
                ),
            }
        return cls(table, estimates_table(models) if models else pd.DataFrame())

    @property
    def last_batch_sentence(self) -> str:
        """A sentence on the accuracy of the last batch."""
        last = self.table.iloc[-1]
        subject = f"The {format_count(last['rows'], 'row')} of the last batch, {short_repr(last['batch'])},"
        has, verb = ("has", "is") if last["rows"] == 1 else ("have", "are")
        if not last["n"]:
            return f"{subject} {has} no checks yet."
        return f"{subject} {verb} {accuracy_phrase(last)}, from {format_count(last['n'], 'check')}."

    @property
    def comparison_sentences(self) -> list[str]:
        """A sentence on the new model's gain over the earlier one, or no sentence if they were not compared."""
        if not len(self.models):
            return []
        gain = self.models.loc["gain"]
        relation = (
            "beats" if gain["lower"] > 0 else "is worse than" if gain["upper"] < 0 else "cannot be told apart from"
        )
        points = f"{100 * gain['accuracy']:+.0f} points ({100 * gain['lower']:+.0f} to {100 * gain['upper']:+.0f})"
        return [f"On the same checks of that batch, the new model {relation} the earlier one: {points}."]
