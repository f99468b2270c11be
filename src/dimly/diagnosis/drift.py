"""`drift`: whether new rows differ from those that a model was measured on, and what moved."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import log_ndtr, xlogy

from dimly.arrays import Array
from dimly.errors import DimlyError, listed, shown
from dimly.estimators.base import WeakEstimator, state_of
from dimly.estimators.scoring import unwrapped
from dimly.features.columns import Category
from dimly.features.reading import EMPTY, measured_columns
from dimly.fitting.profile import (
    ASIDE,
    CONFIDENCE,
    DISTANCE,
    FIRST,
    LENGTH,
    NUMBER,
    RARITY,
    USUALNESS,
    Seen,
    Tokens,
    hashes_of,
    n_above,
    tokens_of,
)
from dimly.fitting.state import State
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
    def unjudged(cls, state: State, n_rows: int) -> "Drift":
        """Its `reason` is empty where the rows could be judged."""
        reasons = {
            "the model has no features to compare": not state.encoder.n_columns,
            "this model has no summary of its rows. Fit it again, with this version of dimly": not state.profile.n_rows,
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
        """Each kind of trait gets its turn."""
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


def drift(model: Any, X: Any) -> Drift:
    """Compare new rows with those that a model was measured on. If they differ, its stated accuracy no longer holds.

    It takes 100 rows. Rows like the model's own are called shifted in under one run in 200, however many there are.

    Parameters
    ----------
    model : A fitted estimator of dimly's, or a pipeline or search that ends in one.
    X : The new rows.

    Examples
    --------
    >>> import dimly
    >>> X = np.random.default_rng(0).normal(size=(600, 2))
    >>> model = dimly.WeakClassifier("linear").fit(X[:300], X[:300, 0] > 0)
    >>> dimly.drift(model, X[300:]).shifted, dimly.drift(model, X[300:] + [0, 1]).shifted
    (False, True)
    """
    model, X = unwrapped(model, X)
    if not isinstance(model, WeakEstimator):
        raise DimlyError(f"drift needs a fitted estimator of dimly's, not {type(model).__name__}.")
    return drift_in(state := state_of(model), state.sample_of(X))


class _Traits(NamedTuple):
    """Counts of rows: `before` in both ways, and `now`. They were chosen from e to the power `choice` traits."""

    what: str
    column: str
    before: Array
    now: Array
    words: Callable[[int], str]
    most: int = 1
    choice: float = 0


def drift_in(state: State, seen: Seen) -> Drift:
    n_rows, profile = len(seen.rows), state.profile
    if (unjudged := Drift.unjudged(state, n_rows)).reason:
        return unjudged
    tokens = Tokens.by_column(seen.rows)
    traits = [*_of_tokens(state, seen, tokens), *_of_measures(state, seen, tokens), *_of_outputs(state, seen)]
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
    """Of the likelihood ratio test that two shares are equal. Unlike a z-test, it holds for a share near 0."""

    def likelihood(share: Array, n: int) -> Array:
        return np.asarray(n * (xlogy(share, share) + xlogy(1 - share, 1 - share)))

    pooled = (one * n_one + other * n_other) / (n_one + n_other)
    gain = likelihood(one, n_one) + likelihood(other, n_other) - likelihood(pooled, n_one + n_other)
    return np.asarray(np.log(2) + log_ndtr(-np.sqrt(2 * np.maximum(gain, 0))))


def _name_of(state: State, position: int) -> str:
    return state.encoder.names[position] if state.encoder.names else f"column {position}"


def _of_tokens(state: State, seen: Seen, tokens: dict[int, Tokens]) -> Iterator[_Traits]:
    for j, own in tokens.items():
        hashes = np.union1d(own.hash, state.profile.tokens[j][0])
        now, counts = (
            np.bincount(np.searchsorted(hashes, own.hash), minlength=len(hashes)),
            state.profile.counts_of(j, hashes),
        )
        # Only these can have moved. A token that a single row had is not in the profile.
        common = (now >= _LEAST_SHIFT * len(seen.rows)) | (counts >= _LEAST_SHIFT * state.profile.n_rows)
        before = np.array([counts, np.maximum(counts, 1)])[:, common]

        def words(i: int, j: int = j, hashes: Array = hashes[common]) -> str:
            return _token_in_words(state, seen, j, hashes[i])

        yield _Traits(
            "words" if j in seen.rows.words else "columns", _name_of(state, j), before, now[common], words, _MOST_TRAITS
        )


def _token_in_words(state: State, seen: Seen, j: int, wanted: int) -> str:
    """The profile has only its hash, so it is sought in the new rows, and in what the model itself keeps."""
    is_text, column = j in seen.rows.words, shown(_name_of(state, j))
    own = {word for text in seen.rows.words[j] for word in tokens_of(text)} if is_text else set(seen.rows.names[j])
    levels = [
        name for one in state.encoder.others if isinstance(one, Category) and one.position == j for name in one.levels
    ]
    known = [*own, *state.familiarity.words.get(j, ()), *levels]
    found = [known[i] for i in np.flatnonzero(hashes_of(known) == wanted)[:1]]
    if "text" not in state.encoder.kinds and is_text:
        return f"have a number in {f'column {found[0]}' if found else 'a certain column'}"
    if is_text and found and found[0].startswith(FIRST):
        return f"begin {column} with {shown(found[0].removeprefix(FIRST))}"
    if is_text:
        return f"have {f'the word {shown(found[0])}' if found else 'a certain word'} in {column}"
    return f"have no {column}" if found == [EMPTY] else f"have {shown(found[0]) if found else 'a value'} as {column}"


def _of_measures(state: State, seen: Seen, tokens: dict[int, Tokens]) -> Iterator[_Traits]:
    profile = state.profile
    if len(profile.gaps):
        names = [_name_of(state, j) for j in measured_columns(state.encoder)]
        for name, before, lacking in zip(names, profile.gaps, seen.rows.gaps.sum(axis=0), strict=True):
            yield _Traits("columns", name, np.full((2, 1), before), np.array([lacking]), partial(_lacking, name))
    now = n_above(profile.measures(seen, tokens, state.target), profile.cuts)
    for m, (measure, j) in enumerate(profile.measure_names):
        what = (
            "confidence"
            if measure == CONFIDENCE
            else "words"
            if measure != NUMBER and j in seen.rows.words
            else "columns"
        )
        column = "" if j < 0 else _name_of(state, state.encoder.dense_positions[j] if measure == NUMBER else j)

        def words(i: int, m: int = m, measure: str = measure, j: int = j, column: str = column) -> str:
            return _measure_in_words(state, measure, j, shown(column), profile.cuts[i, m], i, j in seen.rows.words)

        yield _Traits(what, column, profile.above[:, :, m].astype(int), now[:, m], words)


def _lacking(column: str, _: int) -> str:
    return f"have no {shown(column)}"


def _measure_in_words(state: State, measure: str, j: int, column: str, cut: float, level: int, is_text: bool) -> str:
    if measure == NUMBER and j < state.encoder.n_dense_numbers:
        value = round(state.encoder.value_of(j, cut - ASIDE[level]), 9)
        digits = np.format_float_positional(value, 4, fractional=False, trim="-")
        return f"have {column} above {digits}" if ASIDE[level] > 0 else f"have {column} of {digits} or more"
    if measure == RARITY:
        many = f"over {cut:.0%} " * bool(cut > 0.005)
        return f"have {many}rare or new words in {column}" if is_text else f"have a rare or new {column}"
    if measure == USUALNESS:
        what = "words" if is_text else "a value"
        return f"have {what} in {column} that typically {np.exp(cut):,.0f} or more of the model's rows had"
    if measure == LENGTH:
        return f"have {max(np.floor(cut), 1):.0f} or more different words in {column}"
    return {
        NUMBER: f"lie on one side of the usual {column}",
        DISTANCE: "have vectors far from the average",
        CONFIDENCE: f"get a confidence above {cut:.2f}",
    }[measure]


def _of_outputs(state: State, seen: Seen) -> Iterator[_Traits]:
    profile, now = state.profile, state.target.decided(seen.probabilities).sum(axis=0)
    yield _Traits(
        "class shares", "", profile.given, now, lambda k: f"are labelled {shown(state.classes[k])}", _MOST_TRAITS
    )
    if len(now) > _MOST_TRAITS and not isinstance(state.target, SeveralLabels):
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
