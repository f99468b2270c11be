"""The small parts that a source may play. A kind takes those that suit it, and the rest of dimly asks by role.

A `channel` is a source's own learnt parameters, or None where it has none.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dimly.arrays import Array, Matrix
from dimly.supervision.source import Beliefs, Facts, Learnt, Source


class RowLikelihood(Source, ABC):
    """Statements about single rows that have a likelihood."""

    # Whether a likelihood of zero rules a class out.
    can_contradict: ClassVar[bool] = True

    @abstractmethod
    def log_likelihoods(self, channel: Any) -> Array:
        """By statement and class."""

    def certain_masks(self) -> Array | None:
        """The classes that each row may have, where the source vouches for that and says nothing more."""
        return None


class LearntChannel(RowLikelihood):
    """A likelihood with parameters, which EM learns. The first call of each step has no channel."""

    @abstractmethod
    def statistics(self, channel: Any, posterior: Array) -> Array:
        """Sums over the statements, given their rows' class probabilities."""

    @abstractmethod
    def updated(self, channel: Any, statistics: Array) -> Array:
        """The channel that the statistics favour."""

    @property
    def has_free_tables(self) -> bool:
        """Whether the channel has a table for each voter that nothing else ties down, so that EM needs a prior."""
        return False

    def with_less_noise(self, channel: Array, share: float) -> Array:
        """Return the channel with this share of its errors."""
        return channel

    def recalled(self, learnt: Learnt) -> Array | None:
        """The channel for new statements from a source that a model knows."""
        return learnt.tables


@dataclass(frozen=True, eq=False, kw_only=True)
class Exact(Source):
    """True labels, which may calibrate and measure the other sources. `strata` numbers their classes."""

    # Whether the rows were drawn with equal chances.
    is_random_sample: bool = True
    # Where chances are stated: that of each labelled row; and that of every row, with NaN where it is not given.
    chance: Array | None = None
    stated_chances: Array | None = None
    # Where the rows came in batches, each row's. The labels are then a sample of each batch by itself.
    batch: Array | None = None
    # Whether they are a reviewer's last word on the rows, which is not doubted again.
    is_final: bool = False

    def chances_of(self, n_rows: int) -> Array:
        """Return every row's stated chance. Rows that have left the table follow the others, and have none."""
        stated = np.zeros(0) if self.stated_chances is None else self.stated_chances
        return np.pad(stated, (0, n_rows - len(stated)), constant_values=np.nan)

    def batch_of(self, n_rows: int) -> Array:
        """Rows that have left the table follow the others, and count as the first batch's."""
        return np.zeros(n_rows, dtype=int) if self.batch is None else np.pad(self.batch, (0, n_rows - len(self.batch)))


class Opinions(NamedTuple):
    """`ballots` counts answers by statement. Each has a voter, log-likelihoods, and a plain vote."""

    ballots: Matrix
    voter: Array
    logs: Array
    votes: Array


class Fallible(Source, ABC):
    """Answers whose weight exact labels may choose."""

    @abstractmethod
    def opinions(self, channel: Any) -> Opinions: ...


class PseudoLabels(Fallible):
    """Hints with no likelihood that a model could trust, so that it learns from soft labels instead."""

    shows_shares = False

    @abstractmethod
    def pseudo_label_logits(self) -> Array:
        """Return the evidence for each class in nats, by statement and class."""


class Tunable(Source):
    """A source with facts that held-out evidence settles. It takes them in `having`."""

    def choices(self) -> list[Facts]:
        """The readings to choose among, the default first."""
        return []

    def measured(self, probabilities: Callable[[], Array]) -> Facts:
        """What the rows' out-of-fold probabilities, which are costly to find, show of the source."""
        return {}


class Forecastable(Source, ABC):
    """A source whose reports the model can give chances for."""

    @abstractmethod
    def events(self, beliefs: Beliefs) -> tuple[Array, Array]:
        """Out-of-fold chances of things that the source might have reported, and whether it did."""
