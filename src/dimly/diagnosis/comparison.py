"""Which of two voters is more accurate. They can differ in that only on the rows where their answers differ."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.sources.cast_votes import CastVotes
from dimly.errors import DimlyError, counted, listed, nearest, shown
from dimly.estimation import Sample, binomial
from dimly.estimation.difference import sequential_mean
from dimly.supervision.classes import named_sets
from dimly.supervision.evidence import Evidence
from dimly.supervision.voted import Voted

# A difference that is surely smaller than this settles a comparison too.
NEGLIGIBLE = 0.02
# The interval reaches about this many standard errors from the estimate. It serves only to plan.
_ERRORS = 3.0
_NO_ANSWER = "(no answer)"


def voter_titles(votes: CastVotes) -> list[str]:
    """Return each voter's name, with its source in front where two sources have a voter of that name."""
    names = [str(voter.title) for voter in votes.voters]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{voter.source}/{name}" for name, voter in zip(names, votes.voters, strict=True)
    ]


def voter_number(votes: CastVotes, name: Any) -> int:
    """Return a voter's place among the votes' voters, or refuse the name with a list of them."""
    if str(name) not in (titles := voter_titles(votes)):
        near = "".join(f" Did you mean {shown(title)}?" for title in nearest(name, titles))
        known = f"The voters are {listed(titles, 40)}." if titles else "There are no voters at all."
        raise DimlyError(f"There is no voter {shown(name)}.{near} {known}")
    return titles.index(str(name))


@dataclass(frozen=True)
class VoterPair:
    """Two voters' answers to the `rows` that both were asked about.

    `credits` is by voter, row and class: how right the voter is if that class is the true one.
    """

    names: tuple[str, str]
    classes: tuple[Any, ...]
    rows: Array
    credits: Array
    n_rows: int

    @classmethod
    def of(cls, evidence: Evidence, unanswered: Mapping[str, Array], a: Any, b: Any, n_rows: int) -> "VoterPair":
        """Find two voters by name. An empty cell was not asked about, and an `unanswered` row is wrong."""
        votes = CastVotes.of(evidence.of(Voted), len(evidence.classes))
        numbers = [voter_number(votes, name) for name in (a, b)]
        if numbers[0] == numbers[1]:
            raise DimlyError(f"{shown(a)} is named twice. Name two voters, from {listed(voter_titles(votes), 40)}.")
        cast = [votes.where((votes.voter == number) & (votes.row < n_rows)) for number in numbers]
        failed = [unanswered.get(str(votes.voters[number].title), votes.row[:0]) for number in numbers]
        rows = np.intersect1d(np.append(cast[0].row, failed[0]), np.append(cast[1].row, failed[1]))
        credits = np.zeros((2, len(rows), len(evidence.classes)))
        for credit, part in zip(credits, cast, strict=True):
            part = part.where(np.isin(part.row, rows))
            place = np.searchsorted(rows, part.row)
            share = part.count / np.bincount(place, part.count)[place]
            np.add.at(credit, place, share[:, None] * part.masks[part.ballot])
        return cls((str(a), str(b)), tuple(evidence.classes), rows, credits, n_rows)

    @cached_property
    def differs(self) -> Array:
        """Over all rows, whether both were asked and their answers differ."""
        return np.isin(
            np.arange(self.n_rows), self.rows[np.any(np.abs(self.credits[0] - self.credits[1]) > 1e-9, axis=1)]
        )

    def compared(self, sample: Sample, truth: Array) -> "Comparison":
        """Return what the checks show. `truth` has the class of each of `sample.checked`."""
        n_common, n_differing = len(self.rows), int(self.differs.sum())
        n_open = int(n_differing - self.differs[sample.checked].sum())
        if not n_differing:
            # On other rows than these, they may differ after all.
            most = self._share_differing()[2]
            return Comparison(
                *self.names, 0.0, -most, most, n_common, 0, 0, 0, self.n_rows, self._answers(sample, truth)
            )
        gains = self._credit_on(sample.checked, truth)
        wins = sequential_mean((1 + gains[0] - gains[1]) / 2, sample, self.differs, self.n_rows / n_common)
        share, *share_limits = self._share_differing()
        corners = np.outer(share_limits, [2 * wins.lower - 1, 2 * wins.upper - 1])
        figures = share * (2 * wins.value - 1), float(corners.min()), float(corners.max())
        return Comparison(
            *self.names, *figures, n_common, n_differing, wins.n, n_open, self.n_rows, self._answers(sample, truth)
        )

    def _share_differing(self) -> tuple[float, float, float]:
        """Return the share of all rows on which they differ, with its 95% limits where only some were asked."""
        if not (n_common := len(self.rows)):
            return 0.0, 0.0, 1.0
        share = float(self.differs.sum() / n_common)
        if n_common == self.n_rows:
            return share, share, share
        return binomial(share, n_common / (1 - n_common / self.n_rows))[:3]

    def _credit_on(self, rows: Array, truth: Array) -> Array:
        """Return each voter's credit on these rows. It is 0 on those that they do not share."""
        places = pd.Index(self.rows).get_indexer(rows)
        return np.asarray(np.pad(self.credits, ((0, 0), (0, 1), (0, 0)))[:, places, truth])

    def _answers(self, sample: Sample, truth: Array) -> Any:
        """Return a line for each row on which they differ: the two answers, and who is right where that is known."""
        rows = np.flatnonzero(self.differs)
        masks = self.credits[:, np.searchsorted(self.rows, rows)] > 0
        said = [np.where(mask.any(axis=1), named_sets(mask, self.classes), _NO_ANSWER) for mask in masks]
        right = pd.DataFrame(self._credit_on(sample.checked, truth).T, sample.checked, ["a_right", "b_right"])
        return pd.DataFrame({"row": rows, "a": said[0], "b": said[1]}).join(right, on="row")


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `Diagnosis.compare` returns. `Diagnosis` has an example. Printed, it says all in words.

    Attributes
    ----------
    estimate, lower, upper : The accuracy of `a` less that of `b`, with a 95% interval that holds at every look.
    better : The name of the better voter, or None while the interval holds 0.
    is_settled : Whether one is better, or the whole interval lies within two points of 0.
    more_checks : About how many more of the rows where they differ must be checked for that.
    by_class : For each two answers that differ: the `rows`, the `checks` among them, how often each voter was right
        there, and an `example` row.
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
        return self.a if self.lower > 0 else self.b if self.upper < 0 else None

    @property
    def is_settled(self) -> bool:
        return self.better is not None or max(-self.lower, self.upper) <= NEGLIGIBLE

    @property
    def is_open(self) -> bool:
        """Whether it is unsettled, and there are rows left whose checks could settle it."""
        return not self.is_settled and self.n_open > 0

    @property
    def more_checks(self) -> int:
        if not self.is_open:
            return 0
        share, n_all = self.n_differing / self.n_common, self.n_differing * self.n_rows / self.n_common
        # The next checks may show a difference of about one standard error more than those so far.
        gap = np.hypot(self.estimate / share, 1 / np.sqrt(self.n_checks + 10))
        needed = 1 / ((max(gap, NEGLIGIBLE / share - gap) / _ERRORS) ** 2 + 1 / n_all)
        return int(min(max(np.ceil((needed - self.n_checks) / 10), 1) * 10, self.n_open))

    @property
    def by_class(self) -> Any:
        sums = {"rows": ("row", "size"), "checks": ("a_right", "count")}
        sums |= {name: (name, "sum") for name in ("a_right", "b_right")} | {"example": ("row", "first")}
        table = self._answers.astype({"a": str, "b": str}).groupby(["a", "b"]).agg(**sums).reset_index()
        return table.sort_values("rows", ascending=False, kind="stable", ignore_index=True)

    @property
    def sentence(self) -> str:
        """What is known of the difference."""
        a, b = shown(self.a), shown(self.b)
        if not self.n_common:
            return f"{a} and {b} have no row in common, so they cannot be compared."
        if not self.n_differing:
            return f"{a} and {b} never differ, on the {counted(self.n_common, 'row')} that both were asked about."
        checks = f"from {counted(self.n_checks, 'check')} of the {counted(self.n_differing, 'row')} where they differ"
        if self.better is not None:
            gaps = np.sort(np.abs([self.lower, self.estimate, self.upper]))
            interval = f"{np.floor(1000 * gaps[0]) / 10:g} to {np.ceil(1000 * gaps[2]) / 10:g}"
            better, worse = (a, b) if self.better == self.a else (b, a)
            points = f"{100 * gaps[1]:.0f} points ({interval})"
            return f"{better} is more accurate than {worse}, by about {points}, {checks}."
        interval = f"{np.floor(1000 * self.lower) / 10:+g} to {np.ceil(1000 * self.upper) / 10:+g} points"
        if self.is_settled:
            return f"{a} and {b} are within two points of each other: {interval}, {checks}."
        return f"It is not yet settled. The accuracy of {a} less that of {b} is {interval}, {checks}."

    @property
    def advice(self) -> str:
        if self.is_open:
            return f"Next: check about {self.more_checks:,} more of the rows where they differ."
        if not self.is_settled:
            return "Next: ask both about more of the same rows, as with a larger --pilot."
        return "Stop checking: the comparison is settled."

    def summary(self) -> dict[str, Any]:
        """Return the four figures of `comparison.json`."""
        return {"estimate": self.estimate, "lower": self.lower, "upper": self.upper, "better": self.better}

    def __repr__(self) -> str:
        return f"{self.sentence}\n{self.advice}"
