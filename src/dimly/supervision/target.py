"""Define the kinds of prediction target: one class, an ordered class, or several labels for each row.

A target parses answers, turns probabilities into labels, and scores those labels. Probabilities have shape (rows,
classes). Parsing needs no classes, so a job can have its target before it reads any file.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, Label
from dimly.supervision.classes import members_of

# The multi-label answer that always means "no label", even if the user has not named one with `empty`.
NO_LABEL = "(none)"


@dataclass(frozen=True)
class Target:
    """A multi-class target: each row has one class, and its label is the most probable class."""

    classes: tuple[Label, ...] = ()

    def split_answer(self, answer: str) -> list[str]:
        """Split a reviewer's answer into the choices that it consists of. A skip (an empty answer) has none."""
        return [answer] if answer else []

    def canonical_answer(self, answer: str) -> str:
        """Return the canonical spelling of an answer, so that equivalent answers compare equal."""
        return answer

    def choices(self, answers: Iterable[str]) -> list[str]:
        """Return the options to offer a reviewer, given the answers that are already known."""
        return sorted(set(answers))

    def predicted_mask(self, probabilities: Array) -> Array:
        """Return a Boolean array of shape (rows, classes) that marks the classes predicted for each row."""
        return np.asarray(np.arange(probabilities.shape[1]) == self._predicted_indices(probabilities)[:, None])

    def _predicted_indices(self, probabilities: Array) -> Array:
        """Return the index of each row's predicted class."""
        return np.asarray(probabilities.argmax(axis=1))

    def labels(self, probabilities: Array) -> Array:
        """Return each row's predicted label."""
        return np.asarray(np.array(self.classes)[self._predicted_indices(probabilities)])

    def confidence(self, probabilities: Array) -> Array:
        """Return the probability of each row's predicted label."""
        return np.asarray(probabilities[np.arange(len(probabilities)), self._predicted_indices(probabilities)])

    def shifted_toward(self, probabilities: Array, labels: Array) -> Array:
        """Return the probabilities, moved toward each row's class in `labels` just until that class is predicted.

        `labels` holds class indices, and -1 leaves a row unchanged.
        """
        probabilities, rows = probabilities.copy(), np.flatnonzero(labels >= 0)
        while len(rows := rows[self._predicted_indices(probabilities[rows]) != labels[rows]]):
            probabilities[rows] *= 0.95
            probabilities[rows, labels[rows]] += 0.05
        return probabilities

    def columns(self, probabilities: Array) -> dict[str, Array]:
        """Return the label columns of a table of predictions, by name."""
        return {"label": self.labels(probabilities)}

    def row_accuracy(self, probabilities: Array, truth: Array) -> Array:
        """Return each row's accuracy: 1 if its label is right and 0 if not.

        `truth` holds class indices. If the true class is one of n tied classes, the row scores 1 / n.
        """
        best = probabilities >= probabilities.max(axis=1, keepdims=True) - 1e-12
        return np.asarray(best[np.arange(len(truth)), truth] / best.sum(axis=1))

    def absolute_errors(self, probabilities: Array, truth: Array) -> Array | None:
        """Return the absolute error of each row's label, or None if the classes are not ordered."""
        return None


@dataclass(frozen=True, kw_only=True)
class OrdinalTarget(Target):
    """An ordinal target, whose classes run from lowest to highest.

    A row's label is its median class, which minimises the expected number of steps of error.
    """

    order: tuple[Label, ...]

    @cached_property
    def _ranks(self) -> Array:
        """The position of each class in `order`, from 0."""
        return np.array([self.order.index(label) for label in self.classes])

    @cached_property
    def values(self) -> Array:
        """The numeric value of each class: its name if the names are monotonic numbers, or else its rank from 1."""
        numbers = pd.to_numeric(pd.Series(list(map(str, self.classes))), errors="coerce").to_numpy(dtype=float)
        steps = np.diff(numbers[np.argsort(self._ranks)])
        return np.asarray(numbers if np.all(steps > 0) or np.all(steps < 0) else self._ranks + 1.0)

    def choices(self, answers: Iterable[str]) -> list[str]:
        """Return all the classes, from lowest to highest."""
        return list(map(str, self.order))

    def _predicted_indices(self, probabilities: Array) -> Array:
        """Return the index of each row's median class. A median between two classes is rounded up."""
        order = np.argsort(self._ranks)
        cumulative = np.cumsum(probabilities[:, order], axis=1)
        return np.asarray(
            order[np.minimum(np.sum(cumulative <= (0.5 + 1e-9) * cumulative[:, -1:], axis=1), len(order) - 1)]
        )

    def columns(self, probabilities: Array) -> dict[str, Array]:
        """Return the `label` column and the `expected` column, which is the mean of the class values."""
        return super().columns(probabilities) | {"expected": probabilities @ self.values}

    def row_accuracy(self, probabilities: Array, truth: Array) -> Array:
        """Return 1 for each row whose median class is the true class, and 0 for the others."""
        return np.asarray(self._predicted_indices(probabilities) == truth, dtype=float)

    def absolute_errors(self, probabilities: Array, truth: Array) -> Array:
        """Return the absolute difference between the values of each row's predicted and true classes."""
        return np.asarray(np.abs(self.values[self._predicted_indices(probabilities)] - self.values[truth]))


def single_label_target(classes: Sequence[Label], order: Sequence[Label] = ()) -> Target:
    """Return the target for one class per row: `OrdinalTarget` if `order` is given, or else a plain `Target`."""
    return OrdinalTarget(tuple(classes), order=tuple(order)) if order else Target(tuple(classes))


@dataclass(frozen=True, kw_only=True)
class MultiLabelTarget(Target):
    """A multi-label target: each row has any number of labels, written as "a|b".

    Each label has its own probability. `empty` is the answer that means no label.
    """

    empty: Any = None

    @property
    def no_label_text(self) -> str:
        """The text that stands for a row with no label."""
        return str(NO_LABEL if self.empty is None else self.empty)

    def labels_in(self, answer: Label) -> list[Label]:
        """Return the labels that an answer lists, without the markers for no label."""
        return [label for label in members_of(answer) if str(label) not in (NO_LABEL, self.no_label_text, "")]

    def split_answer(self, answer: str) -> list[str]:
        """Split an answer at each "|". A skip (an empty answer) has no parts."""
        return [part.strip() for part in answer.split("|")] if answer else []

    def canonical_answer(self, answer: str) -> str:
        """Return the answer's distinct labels, sorted and joined by "|", or `no_label_text`. A skip stays empty."""
        return answer and ("|".join(sorted(set(map(str, self.labels_in(answer))))) or self.no_label_text)

    def choices(self, answers: Iterable[str]) -> list[str]:
        """Return the sorted labels that occur in `answers`, followed by the option for no label."""
        return [*sorted({str(label) for answer in answers for label in self.labels_in(answer)}), self.no_label_text]

    def predicted_mask(self, probabilities: Array) -> Array:
        """Return a Boolean array that marks the labels whose probability is above 0.5."""
        return probabilities > 0.5

    def labels(self, probabilities: Array) -> Array:
        """Return each row's predicted labels joined by "|", or `no_label_text` if it has none."""
        names = np.array(list(map(str, self.classes)), dtype=object)
        return np.array(
            ["|".join(names[line]) or self.no_label_text for line in self.predicted_mask(probabilities)], dtype=object
        )

    def confidence(self, probabilities: Array) -> Array:
        """Return the probability that all of a row's label decisions are right, taking them as independent."""
        return np.asarray(np.maximum(probabilities, 1 - probabilities).prod(axis=1))

    def row_accuracy(self, probabilities: Array, truth: Array) -> Array:
        """Return 1 for each row whose known labels are all predicted correctly, and 0 for the others.

        `truth` has shape (rows, labels), and holds 1, 0, or -1 where a label is not known.
        """
        return np.asarray(((self.predicted_mask(probabilities) == truth) | (truth < 0)).all(axis=1), dtype=float)
