"""The drift test: whether new rows differ from those that a model was measured on, and what moved."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import log_ndtr, xlogy

from dimly.arrays import Array
from dimly.errors import listed, shown
from dimly.monitoring.profile import CONFIDENCE, NUMBER, Reference, Seen, Tokens, n_above
from dimly.monitoring.reading import measured_columns
from dimly.monitoring.traits import column_name, gap_in_words, measure_in_words, token_in_words
from dimly.supervision.target import SeveralLabels

LEAST_ROWS = 100
COLUMNS = ["what", "column", "trait", "before", "now"]
# A trait has moved once its share of the rows has changed by so much, and chance alone has only this risk.
_LEAST_SHIFT, _RISK = 0.05, 0.005
# Held-out rows show only roughly what the final model says of new ones.
_LEAST_SHIFT_OF_OUTPUTS = 0.1
# So many ordinary rows may be unfamiliar once they are new.
_UNFAMILIAR = 0.02
_OUTPUTS, _WHATS = ("class shares", "confidence"), 5
_MOST_TRAITS, _MOST_LINES = 5, 8


@dataclass(frozen=True, eq=False)
class Drift:
    """What `drift` returns, which has an example. Printed, it says all in words.

    Attributes
    ----------
    shifted : Whether the rows differ. It is None where that cannot be judged, and `reason` says why.
    moved : A table of the traits that moved, with the share of the rows that had each `before` and have it `now`.
        `what` is "words", "columns", "class shares", "confidence" or "unfamiliar rows".
    n_rows : How many rows were compared, up to 5,000.
    """

    shifted: bool | None
    n_rows: int
    moved: Any = field(default_factory=lambda: pd.DataFrame(columns=COLUMNS))
    reason: str = ""

    @classmethod
    def unjudged(cls, reference: Reference, n_rows: int) -> "Drift":
        """Return a result without a judgement. Its `reason` is empty where the rows could be judged."""
        reasons = {
            "the model has no features to compare": not reference.encoder.n_columns,
            "this model has no summary of its rows. Fit it again, with this dimly": not reference.profile.n_rows,
            f"it takes {LEAST_ROWS} rows": n_rows < LEAST_ROWS,
        }
        return cls(None, n_rows, reason=next((reason for reason, holds in reasons.items() if holds), ""))

    @property
    def headline(self) -> str:
        if self.shifted is None:
            return f"Drift is not judged: {self.reason}."
        if self.shifted:
            return f"These rows differ from those that the model was measured on, in {_and(self._aspects)}."
        return "No drift: these rows are like those that the model was measured on."

    @property
    def _aspects(self) -> list[str]:
        columns = [name for name in self.moved.query("what == 'columns'")["column"].unique() if name]
        return [listed(columns, 3) if what == "columns" and columns else what for what in self.moved["what"].unique()]

    def lines(self) -> list[str]:
        """Describe the largest changes, taking each kind of trait in turn."""
        turn = self.moved.groupby("what").cumcount()
        first = self.moved.loc[turn.sort_values(kind="stable").index[:_MOST_LINES].sort_values()]
        return [f"{one.now:.0%} {one.trait}, against {one.before:.0%}." for one in first.itertuples()]

    def summary(self) -> dict[str, Any]:
        return {
            "shifted": self.shifted,
            "rows": self.n_rows,
            "message": self.headline,
            "moved": self.moved.to_dict("records"),
        }

    def __repr__(self) -> str:
        return "\n".join([self.headline, *(f"- {line}" for line in self.lines())])


class _Traits(NamedTuple):
    """Counts of rows: `before` in both ways, and `now`. They were chosen from e to the power `choice` traits."""

    what: str
    column: str
    before: Array
    now: Array
    words: Callable[[int], str]
    most: int = 1
    choice: float = 0


def detect_drift(reference: Reference, seen: Seen) -> Drift:
    """Test whether the share of the rows with any trait differs from that in the training rows."""
    n_rows, profile = len(seen.rows), reference.profile
    if (unjudged := Drift.unjudged(reference, n_rows)).reason:
        return unjudged
    tokens = Tokens.by_column(seen.rows)
    traits = [
        *_of_tokens(reference, seen, tokens),
        *_of_measures(reference, seen, tokens),
        *_of_outputs(reference, seen),
    ]
    n_tests = pd.Series([len(one.now) for one in traits]).groupby([one.what for one in traits]).sum()
    lines = [line for one in traits for line in _moved(one, profile.n_rows, n_rows, n_tests[one.what])]
    moved = pd.DataFrame(sorted(lines, key=lambda line: -abs(line[-1] - line[-2])), columns=COLUMNS)
    # The confidence may describe a drift, but not prove one. Nor may the classes, without held-out rows.
    if moved["what"].isin(_OUTPUTS[profile.has_held_out :]).all():
        return Drift(False, n_rows)
    return Drift(
        True, n_rows, moved.drop_duplicates("trait").groupby("what").head(3 * _MOST_TRAITS).reset_index(drop=True)
    )


def _moved(traits: _Traits, n_before: int, n_now: int, n_tests: int) -> list[tuple[str, str, str, float, float]]:
    now = traits.now / n_now
    before = np.clip(now, *np.sort(traits.before / n_before, axis=0))
    least = _LEAST_SHIFT_OF_OUTPUTS if traits.what in _OUTPUTS else _LEAST_SHIFT
    if not len(large := np.flatnonzero(np.abs(now - before) >= least)):
        return []
    log_p = _log_p(before[large], n_before, now[large], n_now) + traits.choice
    found = large[log_p < np.log(_RISK / _WHATS / n_tests)]
    found = found[np.argsort(-np.abs(now - before)[found], kind="stable")[: traits.most]]
    return [(traits.what, traits.column, traits.words(i), float(before[i]), float(now[i])) for i in found]


def _log_p(one: Array, n_one: int, other: Array, n_other: int) -> Array:
    """Return the log p-value of the likelihood ratio test of equal shares. Unlike a z-test, it holds near 0."""

    def likelihood(share: Array, n: int) -> Array:
        return np.asarray(n * (xlogy(share, share) + xlogy(1 - share, 1 - share)))

    pooled = (one * n_one + other * n_other) / (n_one + n_other)
    gain = likelihood(one, n_one) + likelihood(other, n_other) - likelihood(pooled, n_one + n_other)
    return np.asarray(np.log(2) + log_ndtr(-np.sqrt(2 * np.maximum(gain, 0))))


def _of_tokens(reference: Reference, seen: Seen, tokens: dict[int, Tokens]) -> Iterator[_Traits]:
    for j, own in tokens.items():
        hashes = np.union1d(own.hash, reference.profile.tokens[j][0])
        now, counts = (
            np.bincount(np.searchsorted(hashes, own.hash), minlength=len(hashes)),
            reference.profile.counts_of(j, hashes),
        )
        # Only these can have moved. A token that a single row had is not in the profile.
        common = (now >= _LEAST_SHIFT * len(seen.rows)) | (counts >= _LEAST_SHIFT * reference.profile.n_rows)
        before = np.array([counts, np.maximum(counts, 1)])[:, common]

        def words(i: int, j: int = j, hashes: Array = hashes[common]) -> str:
            return token_in_words(reference, seen, j, hashes[i])

        yield _Traits(
            "words" if j in seen.rows.words else "columns",
            column_name(reference, j),
            before,
            now[common],
            words,
            _MOST_TRAITS,
        )


def _of_measures(reference: Reference, seen: Seen, tokens: dict[int, Tokens]) -> Iterator[_Traits]:
    profile = reference.profile
    if len(profile.gaps):
        names = [column_name(reference, j) for j in measured_columns(reference.encoder)]
        for name, before, lacking in zip(names, profile.gaps, seen.rows.gaps.sum(axis=0), strict=True):
            yield _Traits("columns", name, np.full((2, 1), before), np.array([lacking]), partial(gap_in_words, name))
    now = n_above(profile.measures(seen, tokens, reference.target), profile.cuts)
    for m, (measure, j) in enumerate(profile.measure_names):
        what = (
            "confidence"
            if measure == CONFIDENCE
            else "words"
            if measure != NUMBER and j in seen.rows.words
            else "columns"
        )
        column = (
            "" if j < 0 else column_name(reference, reference.encoder.dense_positions[j] if measure == NUMBER else j)
        )

        def words(i: int, m: int = m, measure: str = measure, j: int = j, column: str = column) -> str:
            return measure_in_words(reference, measure, j, shown(column), profile.cuts[i, m], i, j in seen.rows.words)

        yield _Traits(what, column, profile.above[:, :, m].astype(int), now[:, m], words)


def _of_outputs(reference: Reference, seen: Seen) -> Iterator[_Traits]:
    profile, now = reference.profile, reference.target.decided(seen.probabilities).sum(axis=0)
    yield _Traits(
        "class shares",
        "",
        profile.given,
        now,
        lambda k: f"are labelled {shown(reference.target.classes[k])}",
        _MOST_TRAITS,
    )
    if len(now) > _MOST_TRAITS and not isinstance(reference.target, SeveralLabels):
        # Many classes can each grow a little. Any set of them could have been chosen.
        grown = now / len(seen.rows) > profile.given.max(axis=0) / profile.n_rows
        counts = profile.given[:, grown].sum(axis=1, keepdims=True), now[grown].sum(keepdims=True)
        words = f"get one of the {grown.sum()} classes that have grown"
        yield _Traits("class shares", "", *counts, lambda _: words, choice=len(now) * np.log(2))
    counts = profile.n_unfamiliar + np.array([[0], [_UNFAMILIAR * profile.n_rows]]), seen.unfamiliar.sum(keepdims=True)
    yield _Traits("unfamiliar rows", "", *counts, lambda _: "are unfamiliar")


def _and(names: list[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else str(last)
