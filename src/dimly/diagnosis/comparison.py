"""Compare the accuracy of two voters, using checks of the rows where their answers differ."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.sources.cast_votes import CastVotes
from dimly.errors import DimlyError, closest_name, format_count, format_list, short_repr
from dimly.estimation import Sample, wilson_interval
from dimly.estimation.difference import sequential_mean
from dimly.supervision.classes import format_class_sets
from dimly.supervision.evidence import Evidence
from dimly.supervision.voted import Voted

# A comparison is also settled once the whole interval of the difference is within this much of 0.
NEGLIGIBLE = 0.02
# The confidence sequence's approximate half-width in standard errors. It is used only to plan further checks.
_HALF_WIDTH_Z = 3.0
_NO_ANSWER = "(no answer)"


def voter_titles(votes: CastVotes) -> list[str]:
    """Return each voter's name, with its source in front where two sources have a voter of that name."""
    names = [str(voter.title) for voter in votes.voters]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{voter.source}/{name}" for name, voter in zip(names, votes.voters, strict=True)
    ]


def voter_index(votes: CastVotes, name: Any) -> int:
    """Return the index in `votes.voters` of the voter called `name`, or raise DimlyError with the known names."""
    if str(name) not in (titles := voter_titles(votes)):
        hint = "".join(f" Did you mean {short_repr(title)}?" for title in closest_name(name, titles))
        known_voters = f"The voters are {format_list(titles, 40)}." if titles else "The evidence has no voters."
        raise DimlyError(f"There is no voter {short_repr(name)}.{hint} {known_voters}")
    return titles.index(str(name))


@dataclass(frozen=True)
class VoterPair:
    """Two voters' answers on the `rows` that both were asked about.

    `credits` has shape (2, len(rows), n_classes). It is the share of a voter's votes on a row that are right if that
    class is the true one.
    """

    names: tuple[str, str]
    classes: tuple[Any, ...]
    rows: Array
    credits: Array
    n_rows: int

    @classmethod
    def of(cls, evidence: Evidence, unanswered: Mapping[str, Array], a: Any, b: Any, n_rows: int) -> "VoterPair":
        """Collect the answers of the voters named `a` and `b`.

        An empty cell means that the voter was not asked. A row in `unanswered` was asked, and counts as wrong.
        """
        votes = CastVotes.of(evidence.of(Voted), len(evidence.classes))
        numbers = [voter_index(votes, name) for name in (a, b)]
        if numbers[0] == numbers[1]:
            raise DimlyError(
                f"{short_repr(a)} is named twice. Name two voters, from {format_list(voter_titles(votes), 40)}."
            )
        votes_by_voter = [votes.where((votes.voter == number) & (votes.row < n_rows)) for number in numbers]
        unanswered_rows = [unanswered.get(str(votes.voters[number].title), votes.row[:0]) for number in numbers]
        rows = np.intersect1d(
            np.append(votes_by_voter[0].row, unanswered_rows[0]), np.append(votes_by_voter[1].row, unanswered_rows[1])
        )
        credits = np.zeros((2, len(rows), len(evidence.classes)))
        for credit, voter_votes in zip(credits, votes_by_voter, strict=True):
            voter_votes = voter_votes.where(np.isin(voter_votes.row, rows))
            position = np.searchsorted(rows, voter_votes.row)
            share = voter_votes.count / np.bincount(position, voter_votes.count)[position]
            np.add.at(credit, position, share[:, None] * voter_votes.masks[voter_votes.ballot])
        return cls((str(a), str(b)), tuple(evidence.classes), rows, credits, n_rows)

    @cached_property
    def differs(self) -> Array:
        """For each row of the table, whether both voters were asked and their answers differ."""
        return np.isin(
            np.arange(self.n_rows), self.rows[np.any(np.abs(self.credits[0] - self.credits[1]) > 1e-9, axis=1)]
        )

    def compare(self, sample: Sample, truth: Array) -> "Comparison":
        """Estimate the accuracy of the first voter minus that of the second, with a 95% confidence sequence.

        The difference is the share of rows where they differ, times the first voter's net rate of wins on those rows.
        `truth` has the true class of each row in `sample.checked`.
        """
        n_common, n_differing = len(self.rows), int(self.differs.sum())
        n_open = int(n_differing - self.differs[sample.checked].sum())
        if not n_differing:
            # They may still differ on rows that they were not both asked about.
            max_difference = self._share_differing()[2]
            return Comparison(
                *self.names,
                0.0,
                -max_difference,
                max_difference,
                n_common,
                0,
                0,
                0,
                self.n_rows,
                self._answers(sample, truth),
            )
        checked_credits = self._credit_on(sample.checked, truth)
        win_rate = sequential_mean(
            (1 + checked_credits[0] - checked_credits[1]) / 2, sample, self.differs, self.n_rows / n_common
        )
        share, *share_limits = self._share_differing()
        corners = np.outer(share_limits, [2 * win_rate.lower - 1, 2 * win_rate.upper - 1])
        figures = share * (2 * win_rate.value - 1), float(corners.min()), float(corners.max())
        return Comparison(
            *self.names, *figures, n_common, n_differing, win_rate.n, n_open, self.n_rows, self._answers(sample, truth)
        )

    def _share_differing(self) -> tuple[float, float, float]:
        """Return the share of all rows on which the voters differ, and its lower and upper 95% limits.

        The limits equal the share if both were asked about every row.
        """
        if not (n_common := len(self.rows)):
            return 0.0, 0.0, 1.0
        share = float(self.differs.sum() / n_common)
        if n_common == self.n_rows:
            return share, share, share
        return wilson_interval(share, n_common / (1 - n_common / self.n_rows))[:3]

    def _credit_on(self, rows: Array, truth: Array) -> Array:
        """Return each voter's credit on `rows`, given their true classes. It is 0 unless both were asked."""
        places = pd.Index(self.rows).get_indexer(rows)
        return np.asarray(np.pad(self.credits, ((0, 0), (0, 1), (0, 0)))[:, places, truth])

    def _answers(self, sample: Sample, truth: Array) -> Any:
        """Return a table of the rows where the voters differ: both answers, and who is right if it is checked."""
        rows = np.flatnonzero(self.differs)
        masks = self.credits[:, np.searchsorted(self.rows, rows)] > 0
        answers = [np.where(mask.any(axis=1), format_class_sets(mask, self.classes), _NO_ANSWER) for mask in masks]
        right = pd.DataFrame(self._credit_on(sample.checked, truth).T, sample.checked, ["a_right", "b_right"])
        return pd.DataFrame({"row": rows, "a": answers[0], "b": answers[1]}).join(right, on="row")


@dataclass(frozen=True, repr=False)
class Comparison:
    """The difference in accuracy between two voters, as returned by `Diagnosis.compare`.

    Printing it gives the result and the next step in words.

    Attributes
    ----------
    estimate, lower, upper : The accuracy of `a` minus that of `b`, with a 95% confidence sequence: an interval that
        stays valid however often you look.
    better : The name of the more accurate voter, or None while the interval contains 0.
    is_settled : Whether one voter is better, or the whole interval lies within two percentage points of 0.
    more_checks : About how many more of the rows where they differ must be checked to settle it.
    by_class : For each pair of differing answers: the number of `rows`, the `checks` among them, how often each voter
        was right there, and an `example` row.

    Examples
    --------
    >>> import dimly
    >>> import pandas as pd
    >>> answers = pd.DataFrame({"old": ["cat", "dog", "dog", "dog"], "new": ["cat", "cat", "dog", "dog"]})
    >>> X, y = [[0], [0.1], [5], [5.1]], dimly.votes(answers)
    >>> dimly.diagnose(dimly.WeakClassifier().fit(X, y), X, y).compare("new", "old").is_settled
    False
    """

    a: str
    b: str
    estimate: float
    lower: float
    upper: float
    n_common: int
    n_differing: int
    n_checks: int
    n_open: int
    n_rows: int
    _answers: Any = field(compare=False)

    @property
    def better(self) -> str | None:
        """The name of the more accurate voter, or None while the interval contains 0."""
        return self.a if self.lower > 0 else self.b if self.upper < 0 else None

    @property
    def is_settled(self) -> bool:
        """Whether one voter is shown to be better, or the difference is shown to be negligible."""
        return self.better is not None or max(-self.lower, self.upper) <= NEGLIGIBLE

    @property
    def is_open(self) -> bool:
        """Whether the comparison is unsettled, and some rows where the voters differ are still unchecked."""
        return not self.is_settled and self.n_open > 0

    @property
    def more_checks(self) -> int:
        """The approximate number of further checks that would settle the comparison, or 0 if it is not open."""
        if not self.is_open:
            return 0
        share, n_differing_overall = self.n_differing / self.n_common, self.n_differing * self.n_rows / self.n_common
        # The next checks may show a difference of about one standard error more than those so far.
        effect = np.hypot(self.estimate / share, 1 / np.sqrt(self.n_checks + 10))
        needed = 1 / ((max(effect, NEGLIGIBLE / share - effect) / _HALF_WIDTH_Z) ** 2 + 1 / n_differing_overall)
        return int(min(max(np.ceil((needed - self.n_checks) / 10), 1) * 10, self.n_open))

    @property
    def by_class(self) -> Any:
        """A table with a line for each pair of differing answers, the most frequent first."""
        aggregations = {"rows": ("row", "size"), "checks": ("a_right", "count")}
        aggregations |= {name: (name, "sum") for name in ("a_right", "b_right")} | {"example": ("row", "first")}
        table = self._answers.astype({"a": str, "b": str}).groupby(["a", "b"]).agg(**aggregations).reset_index()
        return table.sort_values("rows", ascending=False, kind="stable", ignore_index=True)

    @property
    def sentence(self) -> str:
        """The result of the comparison in words."""
        a, b = short_repr(self.a), short_repr(self.b)
        if not self.n_common:
            return f"{a} and {b} have no row in common, so they cannot be compared."
        if not self.n_differing:
            return f"{a} and {b} never differ, on the {format_count(self.n_common, 'row')} that both were asked about."
        checks = (
            f"from {format_count(self.n_checks, 'check')} of the {format_count(self.n_differing, 'row')} where they "
            "differ"
        )
        if self.better is not None:
            magnitudes = np.sort(np.abs([self.lower, self.estimate, self.upper]))
            interval = f"{np.floor(1000 * magnitudes[0]) / 10:g} to {np.ceil(1000 * magnitudes[2]) / 10:g}"
            better, worse = (a, b) if self.better == self.a else (b, a)
            points = f"{100 * magnitudes[1]:.0f} points ({interval})"
            return f"{better} is more accurate than {worse}, by about {points}, {checks}."
        interval = f"{np.floor(1000 * self.lower) / 10:+g} to {np.ceil(1000 * self.upper) / 10:+g} points"
        if self.is_settled:
            return f"{a} and {b} are within two points of each other: {interval}, {checks}."
        return f"The comparison is not yet settled. The accuracy of {a} minus that of {b} is {interval}, {checks}."

    @property
    def advice(self) -> str:
        """The next step in words: check more rows, ask the voters about more rows, or stop."""
        if self.is_open:
            return f"Next: check about {self.more_checks:,} more of the rows where they differ."
        if not self.is_settled:
            return "Next: have both voters answer more of the same rows, for example with a larger --pilot."
        return "Stop checking: the comparison is settled."

    def summary(self) -> dict[str, Any]:
        """Return the estimate, its interval and the better voter, for `comparison.json`."""
        return {"estimate": self.estimate, "lower": self.lower, "upper": self.upper, "better": self.better}

    def __repr__(self) -> str:
        return f"{self.sentence}\n{self.advice}"
