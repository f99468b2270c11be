"""Flags on a random sample of the positive rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from dimly.arrays import Array, Label, safe_log, softmax
from dimly.errors import DimlyError, shown
from dimly.findings import UNDETERMINED, Finding
from dimly.kinds.bounds import Bounds
from dimly.supervision.classes import Classes, Vocabulary, outcome_classes, read_flags
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups
from dimly.supervision.inputs import as_column, pandas_index
from dimly.supervision.options import finish, place
from dimly.supervision.roles import Forecastable, LearntChannel, RowLikelihood
from dimly.supervision.source import Beliefs, Learnt, Source, Suspicion


@dataclass(frozen=True, eq=False, kw_only=True)
class Positives(RowLikelihood, Forecastable):
    """`rate` is a positive row's chance of a flag, where a prior fixes it."""

    flagged: Array
    positive: Label
    prior: float | None
    rate: float | None

    per_statement = ("flagged",)

    @property
    def _is_positive(self) -> Array:
        return np.array([label == self.positive for label in self.classes])

    def class_masks(self) -> Array:
        return np.asarray(~self.flagged[:, None] | self._is_positive)

    def implied(self, n_rows: int) -> list[Source]:
        if self.prior is None or not len(self):
            return []
        everyone = Groups(sparse.csr_array(np.ones((1, len(self)))) @ self.membership(n_rows), ["all"])
        lower, upper = (np.where(self._is_positive, self.prior, other)[None] for other in (0.0, 1.0))
        return [
            Bounds(
                kind="prior", name=f"{self.name} prior", classes=self.classes, groups=everyone, lower=lower, upper=upper
            )
        ]

    def _flagging(self, channel: Any) -> Array:
        """Each class's chance of a flag."""
        return np.asarray((channel[0] if self.rate is None else self.rate) * self._is_positive)

    def log_likelihoods(self, channel: Any) -> Array:
        return safe_log(np.where(self.flagged[:, None], self._flagging(channel), 1 - self._flagging(channel)))

    def learnt(self, channel: Any) -> Learnt:
        return flag_table(self._flagging(channel))

    def strata(self) -> Array:
        return self.flagged

    def in_words(self) -> list[str]:
        return [str(self.positive) if flag else "" for flag in self.flagged]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        if not has_balance and all(isinstance(one, PositivesWithoutPrior) for one in observed):
            text = (
                f"The prevalence of {shown(self.positive)} is {UNDETERMINED}. Give a prior, or label some rows at "
                "random; until then, trust the ranking and not the probabilities."
            )
            yield Finding("no_prior", text, self.name, "undetermined", warns=True)
        share = ", whose share is as given" if self.prior else ""
        yield self.assumes(f"the flags in {shown(self.name)} are a random sample of the positives{share}.")

    def suspicion(self, beliefs: Beliefs) -> Suspicion:
        doubts = beliefs.doubts(self)
        return doubts._replace(given=np.where(self.flagged, doubts.given, np.array("unflagged", dtype=object)))

    def events(self, beliefs: Beliefs) -> tuple[Array, Array]:
        flagging = self._flagging(beliefs.channels.get(str(self.name)))
        return flagging @ softmax(beliefs.out_of_fold[:, self.rows]), self.flagged


class PositivesWithoutPrior(Positives, LearntChannel):
    """The channel is a positive row's chance of a flag."""

    def statistics(self, channel: Any, posterior: Array) -> Array:
        """The flagged rows, and the expected positives."""
        positive = 1 if channel is None else posterior @ self._is_positive
        return np.array([self.weights @ self.flagged, np.sum(self.weights * positive)])

    def updated(self, channel: Any, statistics: Array) -> Array:
        flagged, positive = statistics
        return np.array([(1 + flagged / max(positive, 1)) / 2 if channel is None else (flagged + 0.5) / (positive + 1)])

    def recalled(self, learnt: Learnt) -> Array | None:
        return None if learnt.tables is None else learnt.tables[:, :, 1].max(axis=1)


def flag_table(flagging: Array) -> Learnt:
    return Learnt({}, [None], np.column_stack([1 - flagging, flagging])[None], ["unflagged", "flagged"])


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
    """A random sample of the positive rows is flagged. The other rows may be of any class.

    Parameters
    ----------
    flags : True or False for each row. If none is False, the gaps are the unflagged rows.
    positive, negative : The two classes' names. `negative=None` names only the first.
    prior : The share of rows that are positive. Without it or other labels, that share is not determined.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.positives([True, False, False, False], prior=0.5)
    Supervision(4 rows; positives: 4 rows)
    """
    vocabulary = Vocabulary(place("positives", name), classes)
    where = vocabulary.where
    yes, no = outcome_classes(positive, negative, vocabulary)
    marks = read_flags(as_column(flags, where), where, yes, no)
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
            f"{where}: prior={shown(prior)}, but {flagged.mean():.4g} of the rows are flagged already. "
            "Give the share of all rows that are positive: at least that, and below 1."
        )
    source = (PositivesWithoutPrior if prior is None else Positives)(
        kind="positives",
        name=name,
        classes=vocabulary.classes([yes] if no is None else [yes, no]),
        rows=rows,
        flagged=flagged,
        positive=yes,
        prior=None if prior is None else float(prior),
        rate=None if prior is None else min(float(flagged.mean() / prior), 1.0),
    )
    return finish(source, len(marks), pandas_index(flags), weight, loss)
