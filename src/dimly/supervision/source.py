"""`Source`: what every kind of evidence can say. What only some can do is in `roles.py`.

A kind overrides what applies to it. The least is `class_masks` or `allowed_sets`, the paper's reading.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from dimly.archive import stored
from dimly.arrays import Array, Label
from dimly.findings import Finding
from dimly.simplex.sets import Box, SetBatch
from dimly.supervision.classes import named_sets
from dimly.supervision.groups import Groups
from dimly.supervision.statements import Statements
from dimly.supervision.term import Family

# By source, what a fit learns of its reliability; and the sums over rows from which it is learnt.
Channels = dict[str, Array]
Statistics = dict[str, Array]
# What is settled about a source before the final fit, by name. A model file must be able to hold the values.
Facts = dict[str, Any]


@stored("learnt")
@dataclass(frozen=True)
class Learnt:
    """What a fit found out about a source. `tables` are voters by true class by `reports` (None: the classes)."""

    numbers: Facts = field(default_factory=dict)
    voters: list[Any] = field(default_factory=list)
    tables: Array | None = None
    reports: list[str] | None = None


class Beliefs(Protocol):
    """What a diagnosis believes of the rows, as classes by rows. Out of fold, no statement judges itself."""

    channels: Channels

    @property
    def out_of_fold(self) -> Array: ...

    @property
    def tempered_posterior(self) -> Array: ...

    def sums(self, source: "Source", function: Callable[[Array], Array], conditioned: bool = True) -> Array:
        """For each statement, the sum over its rows of a function of their out-of-fold log-probabilities."""

    def doubts(self, source: "Source") -> "Suspicion":
        """The suspicion that follows from a source's allowed sets alone."""


class Suspicion(NamedTuple):
    """For each statement, the log-odds that it is wrong, and three columns of words."""

    odds: Array
    given: Any
    suggestion: Any
    reason: Any


@dataclass(frozen=True, eq=False, kw_only=True)
class Source(Statements):
    # Whether the statements are seen, and so can be held out.
    is_observed: ClassVar[bool] = True
    # Whether the statements, as they were collected, can show how common each class is.
    shows_shares: ClassVar[bool] = True

    @property
    def voters(self) -> tuple[Any, ...]:
        return (None,)

    # The paper's reading

    def class_masks(self) -> Array | None:
        """The classes that each row may have, where the allowed sets are faces of the simplex."""
        return None

    def allowed_sets(self) -> SetBatch:
        masks = np.asarray(self.class_masks())
        return Box(masks & (masks.sum(axis=1, keepdims=True) == 1), masks)

    def set_axes(self) -> tuple[Label, ...]:
        """The classes in the order of the allowed sets' axes."""
        return self.classes

    def implied(self, n_rows: int) -> list["Source"]:
        """What the source says of all its rows together."""
        return []

    # The likelihood of groups

    def terms(self, row_counts: Array, unit: Array) -> Iterable[Family] | None:
        """None stands for the distance to the allowed sets. `unit` marks the groups whose memberships are all 1."""
        return None

    def on_sample(self, sample: Groups) -> Self:
        """The statements for a sample of each group's rows, which stands for the group and weighs its share."""
        share = sample.sizes / self.sizes
        scaled = Groups(sample.membership.multiply(1 / share[:, None]), sample.ids)
        return replace(self, groups=scaled, weight=self.weights * share)

    # What a fit finds out

    def having(self, numbers: Facts) -> Self:
        """The source with numbers that were chosen or measured."""
        return self

    def learnt(self, channel: Any) -> Learnt:
        """What a model keeps of this source. `channel` is its own learnt parameters, or None."""
        return Learnt(tables=channel)

    def strata(self) -> Array | int:
        """A small number for each statement, which folds share out evenly."""
        return 0

    def labels_each(self) -> int:
        """How many labels a statement is worth, for telling models apart."""
        return 1

    # Findings

    def findings(self, observed: Sequence["Source"], has_balance: bool) -> Iterable[Finding]:
        """What the source assumes, and what it leaves open. `observed` includes it."""
        return []

    def assumes(self, text: str) -> Finding:
        return Finding(f"assumes_{self.kind}", text, self.name, "assumption")

    def by_class(self) -> list[Array]:
        """Tables with a column for each class. Classes whose columns are equal cannot be told apart."""
        masks = self.class_masks()
        return [np.arange(len(self.classes))[None] if masks is None else masks]

    def in_words(self) -> Sequence[str]:
        """What each statement about a row says, for someone who checks that row."""
        masks = self.class_masks()
        return [""] * len(self) if masks is None else list(map(str, named_sets(masks, self.classes)))

    def suspicion(self, beliefs: Beliefs) -> Suspicion:
        """How far the rest of the evidence disbelieves each statement."""
        return beliefs.doubts(self)


@dataclass(frozen=True, eq=False, kw_only=True)
class Unlabelled(Source):
    """Rows of which nothing is said, with their own weight or loss."""

    kind: str = "unlabelled"
    is_observed = False

    def class_masks(self) -> Array:
        return np.ones((len(self), len(self.classes)), dtype=bool)

    def by_class(self) -> list[Array]:
        return []


# A statement that claims to be certain is taken for a blunder one time in twenty, before the model has its say.
BLUNDER_ODDS = float(np.log(1 / 19))
