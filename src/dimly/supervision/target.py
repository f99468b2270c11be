"""`Target`: what a label is. It parses an answer, decides from probabilities, and scores a decision.

Probabilities are rows by classes. The parsing needs no classes, so a job has its target before it has read a file.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, Label
from dimly.supervision.classes import members_of

# Always means "no label", so that an answer can say so where `empty` names nothing.
NO_LABEL = "(none)"


@dataclass(frozen=True)
class Target:
    """One class a row."""

    classes: tuple[Label, ...] = ()

    def parts(self, answer: str) -> list[str]:
        """The choices that an answer is made of. A skip has none."""
        return [answer] if answer else []

    def spelt(self, answer: str) -> str:
        """The same text for answers that mean the same."""
        return answer

    def choices(self, answers: Iterable[str]) -> list[str]:
        """What a person may choose from, where these answers are known."""
        return sorted(set(answers))

    def decided(self, probabilities: Array) -> Array:
        """For each row and class, whether the row gets it."""
        return np.asarray(np.arange(probabilities.shape[1]) == self._chosen(probabilities)[:, None])

    def _chosen(self, probabilities: Array) -> Array:
        return np.asarray(probabilities.argmax(axis=1))

    def labels(self, probabilities: Array) -> Array:
        return np.asarray(np.array(self.classes)[self._chosen(probabilities)])

    def confidence(self, probabilities: Array) -> Array:
        """The probability of each row's label."""
        return np.asarray(probabilities[np.arange(len(probabilities)), self._chosen(probabilities)])

    def favouring(self, probabilities: Array, labels: Array) -> Array:
        """The probabilities, moved toward each row's label just until it is the one chosen. -1 leaves a row alone."""
        probabilities, rows = probabilities.copy(), np.flatnonzero(labels >= 0)
        while len(rows := rows[self._chosen(probabilities[rows]) != labels[rows]]):
            probabilities[rows] *= 0.95
            probabilities[rows, labels[rows]] += 0.05
        return probabilities

    def columns(self, probabilities: Array) -> dict[str, Array]:
        """What a table of predictions says of each row."""
        return {"label": self.labels(probabilities)}

    def credit(self, probabilities: Array, truth: Array) -> Array:
        """Whether each row's label is right. A tie gets its expected credit."""
        best = probabilities >= probabilities.max(axis=1, keepdims=True) - 1e-12
        return np.asarray(best[np.arange(len(truth)), truth] / best.sum(axis=1))

    def errors(self, probabilities: Array, truth: Array) -> Array | None:
        """How far off each label is, where classes have distances."""
        return None


@dataclass(frozen=True, kw_only=True)
class Ordered(Target):
    """Classes from lowest to highest. A row's label is its median, which errs by the fewest steps."""

    order: tuple[Label, ...]

    @cached_property
    def _ranks(self) -> Array:
        return np.array([self.order.index(label) for label in self.classes])

    @cached_property
    def values(self) -> Array:
        """The classes' own numbers, or else their places from 1."""
        numbers = pd.to_numeric(pd.Series(list(map(str, self.classes))), errors="coerce").to_numpy(dtype=float)
        steps = np.diff(numbers[np.argsort(self._ranks)])
        return np.asarray(numbers if np.all(steps > 0) or np.all(steps < 0) else self._ranks + 1.0)

    def choices(self, answers: Iterable[str]) -> list[str]:
        return list(map(str, self.order))

    def _chosen(self, probabilities: Array) -> Array:
        """A median that lies between two classes goes up."""
        order = np.argsort(self._ranks)
        below = np.cumsum(probabilities[:, order], axis=1)
        return np.asarray(order[np.minimum(np.sum(below <= (0.5 + 1e-9) * below[:, -1:], axis=1), len(order) - 1)])

    def columns(self, probabilities: Array) -> dict[str, Array]:
        return super().columns(probabilities) | {"expected": probabilities @ self.values}

    def credit(self, probabilities: Array, truth: Array) -> Array:
        return np.asarray(self._chosen(probabilities) == truth, dtype=float)

    def errors(self, probabilities: Array, truth: Array) -> Array:
        return np.asarray(np.abs(self.values[self._chosen(probabilities)] - self.values[truth]))


def one_class(classes: Sequence[Label], order: Sequence[Label] = ()) -> Target:
    return Ordered(tuple(classes), order=tuple(order)) if order else Target(tuple(classes))


@dataclass(frozen=True, kw_only=True)
class SeveralLabels(Target):
    """Any number of labels a row, written as "a|b". `empty` is the answer for none. Each label has its own chance."""

    empty: Any = None

    @property
    def none(self) -> str:
        return str(NO_LABEL if self.empty is None else self.empty)

    def labels_in(self, answer: Label) -> list[Label]:
        return [one for one in members_of(answer) if str(one) not in (NO_LABEL, self.none, "")]

    def parts(self, answer: str) -> list[str]:
        return [part.strip() for part in answer.split("|")] if answer else []

    def spelt(self, answer: str) -> str:
        return answer and ("|".join(sorted(set(map(str, self.labels_in(answer))))) or self.none)

    def choices(self, answers: Iterable[str]) -> list[str]:
        return [*sorted({str(label) for answer in answers for label in self.labels_in(answer)}), self.none]

    def decided(self, probabilities: Array) -> Array:
        return probabilities > 0.5

    def labels(self, probabilities: Array) -> Array:
        names = np.array(list(map(str, self.classes)), dtype=object)
        return np.array(["|".join(names[line]) or self.none for line in self.decided(probabilities)], dtype=object)

    def confidence(self, probabilities: Array) -> Array:
        return np.asarray(np.maximum(probabilities, 1 - probabilities).prod(axis=1))

    def credit(self, probabilities: Array, truth: Array) -> Array:
        """Whether all of a row's labels are right. `truth` has 1, 0, or -1 where a label is not known."""
        return np.asarray(((self.decided(probabilities) == truth) | (truth < 0)).all(axis=1), dtype=float)
