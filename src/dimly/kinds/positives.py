"""Define the source for positive-unlabelled (PU) learning: flags on a random sample of the positive rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from dimly.arrays import Array, Label, safe_log, softmax
from dimly.errors import DimlyError, short_repr
from dimly.findings import UNDETERMINED, Finding
from dimly.kinds.bounds import Bounds
from dimly.supervision.classes import Classes, Vocabulary, outcome_classes, read_flags
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups
from dimly.supervision.inputs import as_column, pandas_index
from dimly.supervision.options import build_supervision, source_description
from dimly.supervision.roles import Forecastable, LearntChannel, RowLikelihood
from dimly.supervision.source import Beliefs, FittedSource, Source, Suspicion


@dataclass(frozen=True, eq=False, kw_only=True)
class Positives(RowLikelihood, Forecastable):
    """A source of flags on a random sample of the positive rows.

    `prior` is the share of rows that are positive, and `rate` is the probability that a positive row is flagged, which
    follows from it. Both are None if the user gave no prior.
    """

    flagged: Array
    positive: Label
    prior: float | None
    rate: float | None

    per_statement = ("flagged",)

    @property
    def _is_positive(self) -> Array:
        """A mask of the positive class."""
        return np.array([label == self.positive for label in self.classes])

    def class_masks(self) -> Array:
        """Return a mask that allows only the positive class on flagged rows, and every class on the others."""
        return np.asarray(~self.flagged[:, None] | self._is_positive)

    def implied_sources(self, n_rows: int) -> list[Source]:
        """Return a source that fixes the positive share of this source's rows at `prior`, if there is a prior."""
        if self.prior is None or not len(self):
            return []
        all_rows = Groups(sparse.csr_array(np.ones((1, len(self)))) @ self.membership(n_rows), ["all"])
        lower, upper = (np.where(self._is_positive, self.prior, other)[None] for other in (0.0, 1.0))
        return [
            Bounds(
                kind="prior", name=f"{self.name} prior", classes=self.classes, groups=all_rows, lower=lower, upper=upper
            )
        ]

    def _flag_probabilities(self, channel: Any) -> Array:
        """Return the probability of a flag under each true class, which is 0 for all but the positive class."""
        return np.asarray((channel[0] if self.rate is None else self.rate) * self._is_positive)

    def log_likelihoods(self, channel: Any) -> Array:
        """Return the log-probability of each row's flag, or lack of one, under each true class."""
        return safe_log(
            np.where(self.flagged[:, None], self._flag_probabilities(channel), 1 - self._flag_probabilities(channel))
        )

    def fitted_state(self, channel: Any) -> FittedSource:
        """Return the flag probabilities as a confusion matrix, for the model to store."""
        return flag_table(self._flag_probabilities(channel))

    def strata(self) -> Array:
        """Return whether each row is flagged, so that folds share the flags evenly."""
        return self.flagged

    def describe_statements(self) -> list[str]:
        """Return the positive class's name for each flagged row, and an empty string for the others."""
        return [str(self.positive) if flag else "" for flag in self.flagged]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        """Yield a warning if nothing determines the prevalence, and the assumption that the flags are random."""
        if not has_balance and all(isinstance(source, PositivesWithoutPrior) for source in observed):
            text = (
                f"The prevalence of {short_repr(self.positive)} is {UNDETERMINED}. Give a prior, or label some rows at "
                "random; until then, trust the ranking and not the probabilities."
            )
            yield Finding("no_prior", text, self.name, "undetermined", warns=True)
        share = ", and the stated prior is right" if self.prior else ""
        yield self.assumption_finding(
            f"the flags in {short_repr(self.name)} are a random sample of the positives{share}."
        )

    def assess_statements(self, beliefs: Beliefs) -> Suspicion:
        """Return the default assessment, with rows that have no flag shown as "unflagged"."""
        doubts = beliefs.assess_by_allowed_sets(self)
        return doubts._replace(given=np.where(self.flagged, doubts.given, np.array("unflagged", dtype=object)))

    def report_probabilities(self, beliefs: Beliefs) -> tuple[Array, Array]:
        """Return each row's out-of-fold probability of being flagged, and whether it is flagged."""
        flag_probabilities = self._flag_probabilities(beliefs.channels.get(str(self.name)))
        return flag_probabilities @ softmax(beliefs.out_of_fold[:, self.rows]), self.flagged


class PositivesWithoutPrior(Positives, LearntChannel):
    """Flags on positive rows with no class prior, so that EM learns the probability that a positive is flagged.

    The channel is an array that holds that single probability.
    """

    def sufficient_statistics(self, channel: Any, posterior: Array) -> Array:
        """Return the weighted number of flagged rows and the expected number of positives.

        In the first call, every row counts as positive.
        """
        positive = 1 if channel is None else posterior @ self._is_positive
        return np.array([self.weights @ self.flagged, np.sum(self.weights * positive)])

    def estimate_channel(self, channel: Any, statistics: Array) -> Array:
        """Return the smoothed share of positives that are flagged. It starts midway between the flagged share and 1."""
        flagged, positive = statistics
        return np.array([(1 + flagged / max(positive, 1)) / 2 if channel is None else (flagged + 0.5) / (positive + 1)])

    def stored_channel(self, learnt: FittedSource) -> Array | None:
        """Return the stored probability that a positive row is flagged, or None if the model has none."""
        return None if learnt.tables is None else learnt.tables[:, :, 1].max(axis=1)


def flag_table(flag_probabilities: Array) -> FittedSource:
    """Return each class's flag probability as a stored confusion matrix, with the reports unflagged and flagged."""
    return FittedSource(
        {}, [None], np.column_stack([1 - flag_probabilities, flag_probabilities])[None], ["unflagged", "flagged"]
    )


def positives(
    flags: Any,
    *,
    positive: Any = True,
    negative: Any = False,
    prior: float | None = None,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Create a source for positive-unlabelled (PU) learning, in which a random sample of the positives is flagged.

    The other rows may be of any class.

    Parameters
    ----------
    flags : True or False for each row. If none is False, the missing values are the unflagged rows.
    positive, negative : The two classes' names. `negative=None` names only the first.
    prior : The share of rows that are positive. Without it or other labels, that share is not determined.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.positives([True, False, False, False], prior=0.5)
    Supervision(4 rows; positives: 4 rows)
    """
    vocabulary = Vocabulary(source_description("positives", name), classes)
    where = vocabulary.where
    positive_class, negative_class = outcome_classes(positive, negative, vocabulary)
    marks = read_flags(as_column(flags, where), where, positive_class, negative_class)
    # Where only the flagged rows are filled in, the others are the unflagged ones.
    marks = marks if (marks == 0).any() else np.nan_to_num(marks)
    rows = np.flatnonzero(~np.isnan(marks))
    flagged = marks[rows] == 1
    if flagged.all() or not flagged.any():
        raise DimlyError(
            f"{where}: {flagged.sum()} of {len(rows)} rows are flagged. Mark some True and the rest False."
        )
    if prior is not None and not (isinstance(prior, Real) and flagged.mean() - 1e-12 <= prior < 1):
        raise DimlyError(
            f"{where}: prior={short_repr(prior)}, but {flagged.mean():.4g} of the rows are flagged already. "
            "Give the share of all rows that are positive: at least that, and below 1."
        )
    source = (PositivesWithoutPrior if prior is None else Positives)(
        kind="positives",
        name=name,
        classes=vocabulary.classes([positive_class] if negative_class is None else [positive_class, negative_class]),
        rows=rows,
        flagged=flagged,
        positive=positive_class,
        prior=None if prior is None else float(prior),
        rate=None if prior is None else min(float(flagged.mean() / prior), 1.0),
    )
    return build_supervision(source, len(marks), pandas_index(flags), weight, loss)
