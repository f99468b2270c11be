"""Hold the fitted state of a multi-label classifier, as one binary fit per label."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dimly.archive import stored
from dimly.arrays import Array, Label, softmax
from dimly.errors import format_list
from dimly.features.encoder import Encoder
from dimly.findings import Finding
from dimly.fitting.state import FitState, State
from dimly.kinds.by_label import split_by_label
from dimly.supervision.core import Supervision
from dimly.supervision.target import MultiLabelTarget


@stored("multi_label_state")
@dataclass(frozen=True, eq=False, kw_only=True)
class MultiLabelState(State):
    """The fitted state of a multi-label classifier.

    `classes` are the labels, and `parts` has each label's binary fit. `probabilities` and `posterior` hold each label's
    marginal probability, so a row need not sum to 1. `empty` is the answer that means no label.
    """

    parts: list[FitState]
    empty: Label | None

    @classmethod
    def of(cls, parts: list[FitState], labels: tuple[Label, ...], empty: Label | None) -> "MultiLabelState":
        """Combine the labels' binary fits into one state.

        Equal findings are merged, and one that does not hold for all labels names the labels that it is about. The
        finding that a class has no rule is dropped, since a label's absence needs none.
        """
        labels_by_finding: dict[Finding, list[Label]] = defaultdict(list)
        for label, part in zip(labels, parts, strict=True):
            for finding in part.findings:
                if finding.code != "class_without_rule":
                    labels_by_finding[finding].append(label)
        findings = [
            finding
            if len(affected) == len(labels)
            else replace(finding, text=f"For {format_list(affected)}: {finding.text}")
            for finding, affected in labels_by_finding.items()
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
        """Return the binary fit of label `j`, with the shared encoder, which is stored only once."""
        return replace(self.parts[j], encoder=self.encoder)

    @property
    def target(self) -> MultiLabelTarget:
        """The `Target` that turns probabilities into sets of labels."""
        return MultiLabelTarget(self.classes, empty=self.empty)

    @property
    def keyword_columns(self) -> list[str] | None:
        """The columns in which any label's keywords are matched, or None if no label has keywords."""
        column_lists = [names for part in self.parts if (names := part.keyword_columns) is not None]
        return [name for names in column_lists for name in names] if column_lists else None

    @property
    def voters(self) -> dict[str, bool]:
        """The names of all labels' voters, each mapped to whether it is a rule."""
        return {name: is_rule for part in self.parts for name, is_rule in part.voters.items()}

    def probabilities_of(self, X: Any, owner: str = "the model") -> Array:
        """Return each label's probability from the features alone, with shape (n_rows, n_labels)."""
        encoded = self._encoded(X, owner)
        return np.column_stack([softmax(part.scores_of_encoded(encoded))[1] for part in self.parts])

    def posterior_of(self, y: Supervision, probabilities: Array, X: Any) -> Array:
        """Return each label's posterior probability for new rows, with shape (n_rows, n_labels)."""
        parts = zip(split_by_label(y, self.target), probabilities.T, strict=True)
        return np.column_stack(
            [
                self.part(j).posterior_of(label_y, np.column_stack([1 - p, p]), X)[:, 1]
                for j, (label_y, p) in enumerate(parts)
            ]
        )
