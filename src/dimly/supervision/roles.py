"""Define the roles that a source can take: base classes that each add one capability.

A kind of evidence inherits the roles that suit it, and the rest of dimly selects sources by role. A `channel` is a
source's learnt noise model, such as its voters' confusion matrices, or None if it has none.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dimly.arrays import Array, Matrix
from dimly.supervision.source import Beliefs, FittedSource, Source, SourceParameters


class RowLikelihood(Source, ABC):
    """A source whose statements are about single rows and have a likelihood under each true class."""

    # Whether a likelihood of zero rules a class out.
    can_contradict: ClassVar[bool] = True

    @abstractmethod
    def log_likelihoods(self, channel: Any) -> Array:
        """Return each statement's log-likelihood under each true class, with shape (statements, classes)."""

    def certain_masks(self) -> Array | None:
        """Return a mask of each row's possible classes if the source is only such a hard constraint, or else None."""
        return None


class LearntChannel(RowLikelihood):
    """A source whose noise model is learnt by expectation-maximisation (EM).

    `channel` is None in the first call of `sufficient_statistics` and of `estimate_channel`.
    """

    @abstractmethod
    def sufficient_statistics(self, channel: Any, posterior: Array) -> Array:
        """Return the expected sufficient statistics of the noise model (the E step).

        `posterior` has the class probabilities of the statements' rows. The result is a sum over the statements.
        """

    @abstractmethod
    def estimate_channel(self, channel: Any, statistics: Array) -> Array:
        """Return the noise model estimated from the sufficient `statistics` (the M step)."""

    @property
    def has_free_tables(self) -> bool:
        """Whether each voter has an unconstrained confusion matrix, so that EM needs a prior."""
        return False

    def with_less_noise(self, channel: Array, share: float) -> Array:
        """Return the noise model with its error rates multiplied by `share`. By default it is unchanged."""
        return channel

    def stored_channel(self, learnt: FittedSource) -> Array | None:
        """Return the noise model for this source's new statements, from what a fitted model stored about it."""
        return learnt.tables


@dataclass(frozen=True, eq=False, kw_only=True)
class Exact(Source):
    """A source of true labels, which can calibrate and evaluate the other sources.

    Its `strata` method returns each label's class index.
    """

    # Whether the labelled rows are a uniform random sample.
    is_random_sample: bool = True
    # The inclusion probability of each labelled row, if the user stated them.
    chance: Array | None = None
    # The stated inclusion probability of every row, labelled or not, with NaN where it is not given.
    stated_chances: Array | None = None
    # Each row's batch number, if the rows came in batches. The labels are then a separate sample of each batch.
    batch: Array | None = None
    # Whether the labels are a reviewer's final answers, which are not questioned again.
    is_final: bool = False

    def chances_of(self, n_rows: int) -> Array:
        """Return the stated inclusion probability of each of `n_rows` rows, with NaN where none is stated.

        Rows that are no longer in the user's table come last, and get NaN.
        """
        stated = np.zeros(0) if self.stated_chances is None else self.stated_chances
        return np.pad(stated, (0, n_rows - len(stated)), constant_values=np.nan)

    def batch_of(self, n_rows: int) -> Array:
        """Return the batch number of each of `n_rows` rows.

        Rows that are no longer in the user's table come last, and count as batch 0.
        """
        return np.zeros(n_rows, dtype=int) if self.batch is None else np.pad(self.batch, (0, n_rows - len(self.batch)))


class BallotScores(NamedTuple):
    """A source's answers in the form that the label model weighs. A ballot is one voter giving one answer.

    Attributes
    ----------
    ballots : A sparse matrix of counts, with shape (statements, ballots).
    voter : The index of each ballot's voter.
    logs : Each ballot's log-likelihood under each class, with shape (ballots, classes).
    votes : What each ballot adds to each class in a plain vote count, with shape (ballots, classes).
    """

    ballots: Matrix
    voter: Array
    logs: Array
    votes: Array


class Fallible(Source, ABC):
    """A source whose answers may be wrong, and whose weight in the label model can be fitted on exact labels."""

    @abstractmethod
    def ballot_scores(self, channel: Any) -> BallotScores:
        """Return the source's ballots with their voters, log-likelihoods and plain votes under `channel`."""


class PseudoLabels(Fallible):
    """A source with no reliable likelihood, whose answers are turned into soft pseudo-labels to train on."""

    shows_shares = False

    @abstractmethod
    def pseudo_label_logits(self) -> Array:
        """Return the evidence for each class in nats, by statement and class."""


class Tunable(Source):
    """A source with hyperparameters that are set on held-out evidence, and applied by `with_parameters`."""

    def parameter_grid(self) -> list[SourceParameters]:
        """Return the hyperparameter settings to compare by cross-validation, with the default first."""
        return []

    def estimate_parameters(self, probabilities: Callable[[], Array]) -> SourceParameters:
        """Estimate the source's parameters from out-of-fold predictions, and return them by name.

        `probabilities` returns an array of shape (classes, rows). It is a function because the array is costly to
        compute and not always needed.
        """
        return {}


class Forecastable(Source, ABC):
    """A source whose reports the model can predict, so that its calibration can be tested on them."""

    @abstractmethod
    def report_probabilities(self, beliefs: Beliefs) -> tuple[Array, Array]:
        """Return the out-of-fold probability of each report that the source could make, and whether it made it."""
