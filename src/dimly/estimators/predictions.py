"""`Predictions`: what every command says of each row."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.fitting.state import State
from dimly.supervision.target import Target


@dataclass(frozen=True)
class Predictions:
    """The label follows from `decisive`. `tables` are written as the columns NAME_CLASS."""

    target: Target
    decisive: Array
    tables: dict[str, Array]
    accepted: Array
    unfamiliar: Array
    has_label: Array | None = None

    @classmethod
    def of_new_rows(
        cls, state: State, tables: dict[str, Array], has_evidence: bool, unfamiliar: Array, accuracy: float | None
    ) -> "Predictions":
        """A model's own keywords add a posterior, but the label stays that of the features."""
        decisive = tables["posterior" if has_evidence else "p"]
        accepted = state.accepted(decisive, "labels" if has_evidence else "predictions", accuracy)
        return cls(state.target, decisive, tables, accepted & ~unfamiliar, unfamiliar)

    def lapsed(self) -> "Predictions":
        return replace(self, accepted=np.zeros_like(self.accepted))

    def demanding(self, min_confidence: float, accuracy: float | None) -> "Predictions":
        """Under either demand, an unfamiliar row has no label."""
        is_sure = (self.target.confidence(self.decisive) >= min_confidence) & ~self.unfamiliar
        has_label = self.accepted & is_sure if accuracy else is_sure if min_confidence else None
        return replace(self, accepted=self.accepted & is_sure, has_label=has_label)

    def _reliance(self) -> dict[str, Array]:
        confidence = self.target.confidence(self.decisive)
        return {"confidence": confidence, "accepted": self.accepted, "unfamiliar": self.unfamiliar}

    def table(self) -> Any:
        first = pd.DataFrame(self.target.columns(self.decisive))
        if self.has_label is not None:
            first["label"] = first["label"].convert_dtypes().where(self.has_label)
        classes = self.target.classes
        frames = [pd.DataFrame(one, columns=[f"{name}_{k}" for k in classes]) for name, one in self.tables.items()]
        return pd.concat([first, *frames, pd.DataFrame(self._reliance())], axis=1)

    def records(self) -> list[dict[str, Any]]:
        """The same as plain values, with the probabilities that decide."""
        columns = {name: one.tolist() for name, one in (self.target.columns(self.decisive) | self._reliance()).items()}
        if self.has_label is not None:
            columns["label"] = [
                label if has else None for label, has in zip(columns["label"], self.has_label, strict=True)
            ]
        names = list(map(str, self.target.classes))
        columns["probabilities"] = [dict(zip(names, line, strict=True)) for line in self.decisive.tolist()]
        return [dict(zip(columns, line, strict=True)) for line in zip(*columns.values(), strict=True)]
