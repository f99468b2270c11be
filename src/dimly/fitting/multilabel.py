"""The fitted state of several labels a row."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dimly.archive import stored
from dimly.arrays import Array, Label, softmax
from dimly.errors import listed
from dimly.features.encoder import Encoder
from dimly.findings import Finding
from dimly.fitting.state import FitState, State
from dimly.kinds.by_label import by_label
from dimly.supervision.core import Supervision
from dimly.supervision.target import SeveralLabels


@stored("multi_label_state")
@dataclass(frozen=True, eq=False, kw_only=True)
class MultiLabelState(State):
    """`classes` are the labels, and each of `parts` is one's yes-or-no fit. The tables hold each label's own chance."""

    parts: list[FitState]
    empty: Label | None

    @classmethod
    def of(cls, parts: list[FitState], labels: tuple[Label, ...], empty: Label | None) -> "MultiLabelState":
        notes: dict[Finding, list[Label]] = defaultdict(list)
        for label, part in zip(labels, parts, strict=True):
            for finding in (one for one in part.findings if one.code != "class_without_rule"):
                notes[finding].append(label)
        findings = [
            one if len(own) == len(labels) else replace(one, text=f"For {listed(own)}: {one.text}")
            for one, own in notes.items()
        ]
        shared = {
            name: getattr(parts[0], name) for name in ("encoder", "recipes", "principle", "alpha", "seed", "encoded")
        }
        return cls(
            **shared,
            classes=labels,
            probabilities=np.column_stack([part.probabilities[:, 1] for part in parts]),
            posterior=np.column_stack([part.posterior[:, 1] for part in parts]),
            converged=all(part.converged for part in parts),
            n_iter=max(part.n_iter for part in parts),
            objective=sum(part.objective for part in parts),
            findings=findings,
            takes_rows_as_given=parts[0].takes_rows_as_given,
            parts=[replace(part, encoder=Encoder.fit(np.zeros((1, 0)))) for part in parts],
            empty=empty,
        )

    def part(self, j: int) -> FitState:
        """One label's fit. The encoder is kept only once."""
        return replace(self.parts[j], encoder=self.encoder)

    @property
    def target(self) -> SeveralLabels:
        return SeveralLabels(self.classes, empty=self.empty)

    @property
    def keyword_columns(self) -> list[str] | None:
        found = [names for part in self.parts if (names := part.keyword_columns) is not None]
        return [name for names in found for name in names] if found else None

    @property
    def voters(self) -> dict[str, bool]:
        return {name: is_rule for part in self.parts for name, is_rule in part.voters.items()}

    def probabilities_of(self, X: Any, owner: str = "the model") -> Array:
        encoded = self._encoded(X, owner)
        return np.column_stack([softmax(part.scores_of_encoded(encoded))[1] for part in self.parts])

    def posterior_of(self, y: Supervision, probabilities: Array, X: Any) -> Array:
        parts = zip(by_label(y, self.target), probabilities.T, strict=True)
        return np.column_stack(
            [self.part(j).posterior_of(own, np.column_stack([1 - p, p]), X)[:, 1] for j, (own, p) in enumerate(parts)]
        )
