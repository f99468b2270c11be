"""The fitted state of several labels a row."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit

from dimly.archive import stored
from dimly.arrays import Array, Label, Matrix, safe_log
from dimly.errors import listed
from dimly.features.encoder import Encoder
from dimly.findings import Finding
from dimly.fitting.new_rows import posterior_of
from dimly.fitting.state import FitState
from dimly.kinds.by_label import NO_LABEL, by_label
from dimly.models.base import Blend
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import resolve


@stored("multi_label_state")
@dataclass(frozen=True, eq=False, kw_only=True)
class MultiLabelState(FitState):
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
            predictor=Blend([], []),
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

    def _scores_of(self, encoded: Matrix) -> Array:
        """Each label's log-odds."""
        return np.vstack([np.diff(part.predictor.scores(encoded), axis=0) for part in self.parts])

    def probabilities_of(self, X: Any, owner: str = "the model") -> Array:
        return np.ascontiguousarray(expit(self.scores(X, owner)).T)

    def labels_of(self, probabilities: Array) -> Array:
        """Such as "a|b"."""
        names = np.array(list(map(str, self.classes)), dtype=object)
        present = probabilities > 0.5
        return np.array(
            ["|".join(names[line]) or str(NO_LABEL if self.empty is None else self.empty) for line in present],
            dtype=object,
        )

    def confidence_in(self, probabilities: Array) -> Array:
        return np.asarray(np.maximum(probabilities, 1 - probabilities).prod(axis=1))

    def posterior_of(self, y: Supervision, probabilities: Array, X: Any) -> Array:
        columns = []
        for j, own in enumerate(by_label(y, self.classes, self.empty)):
            scores = safe_log(np.array([1 - probabilities[:, j], probabilities[:, j]]))
            columns.append(posterior_of(self.part(j), resolve(own, len(probabilities), (False, True)), scores, X)[:, 1])
        return np.column_stack(columns)
