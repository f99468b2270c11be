"""Tests whether new rows differ from a model's training rows (data drift), and describes what changed.

A trait is a yes-or-no property of a row, such as having a word, or having a number above a threshold. The test compares
the share of the rows with each trait.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import log_ndtr, xlogy

from dimly.arrays import Array
from dimly.errors import format_list, short_repr
from dimly.monitoring.profile import CONFIDENCE, MIN_SHIFT, NUMBER, DriftReference, ScoredRows, n_above
from dimly.monitoring.reading import number_and_date_columns
from dimly.monitoring.tokens import Tokens
from dimly.monitoring.traits import (
    column_name,
    describe_common_trait,
    describe_measure,
    describe_missing,
    describe_token,
)
from dimly.supervision.target import MultiLabelTarget

# The fewest new rows that the test runs on.
MIN_ROWS = 100
# The columns of `Drift.moved`.
COLUMNS = ["what", "column", "trait", "before", "now"]
# The probability of a false alarm, and the number of kinds of trait, which share it equally.
_RISK, _N_KINDS = 0.005, 6
# Outputs must shift by more than other traits, since held-out predictions only approximate the final model's.
_MIN_OUTPUT_SHIFT = 0.1
# This further share of new rows may be flagged as out of distribution without any drift.
_USUAL_UNFAMILIAR_SHARE = 0.02
_OUTPUTS, _PAIRS = ("class shares", "confidence"), "pairs of columns"
# The most traits to report from one group, and the most changes to print.
_MAX_TRAITS, _MAX_LINES = 5, 8


@dataclass(frozen=True, eq=False)
class Drift:
    """The result of the drift test, as returned by `drift`, which has an example. Print it for a summary in words.

    Attributes
    ----------
    shifted : Whether the new rows differ from the training rows. It is None if the test cannot run, and `reason`
        says why.
    moved : A table of the traits that changed, with their share of the training rows (`before`) and new rows (`now`).
        `what` is "words", "columns", "pairs of columns", "class shares", "confidence" or "unfamiliar rows".
    n_rows : How many rows were compared, up to 5,000.
    """

    shifted: bool | None
    n_rows: int
    moved: Any = field(default_factory=lambda: pd.DataFrame(columns=COLUMNS))
    reason: str = ""

    @classmethod
    def untested(cls, reference: DriftReference, n_rows: int) -> "Drift":
        """Return a result with `shifted` None. Its `reason` says why the test cannot run, or is empty if it can."""
        reasons = {
            "the model has no features to compare": not reference.encoder.n_columns,
            "this model has no summary of its rows. Refit it with this version of dimly": not reference.profile.n_rows,
            f"the test needs {MIN_ROWS} rows": n_rows < MIN_ROWS,
        }
        return cls(None, n_rows, reason=next((reason for reason, holds in reasons.items() if holds), ""))

    @property
    def headline(self) -> str:
        """One sentence that says whether the rows have drifted, and in what."""
        if self.shifted is None:
            return f"Drift is not judged: {self.reason}."
        if self.shifted:
            return f"These rows differ from those that the model was measured on, in {_join_with_and(self._aspects)}."
        return "No drift: these rows are like those that the model was measured on."

    @property
    def _aspects(self) -> list[str]:
        """The kinds of trait that changed, as phrases for the headline."""
        columns = [name for name in self.moved.query("what == 'columns'")["column"].unique() if name]
        phrases = {_PAIRS: "how columns go together", "columns": format_list(columns, 3) if columns else "columns"}
        return [phrases.get(what, what) for what in self.moved["what"].unique()]

    def lines(self) -> list[str]:
        """Return one sentence for each of the largest changes, taking from each kind of trait in turn."""
        rank_in_kind = self.moved.groupby("what").cumcount()
        largest = self.moved.loc[rank_in_kind.sort_values(kind="stable").index[:_MAX_LINES].sort_values()]
        return [f"{change.now:.0%} {change.trait}, against {change.before:.0%}." for change in largest.itertuples()]

    def summary(self) -> dict[str, Any]:
        """Return the result as a dict that can be written as JSON."""
        return {
            "shifted": self.shifted,
            "rows": self.n_rows,
            "message": self.headline,
            "moved": self.moved.to_dict("records"),
        }

    def __repr__(self) -> str:
        return "\n".join([self.headline, *(f"- {line}" for line in self.lines())])


class _Traits(NamedTuple):
    """A group of traits of one kind, with the number of training rows and of new rows that have each.

    Attributes
    ----------
    positions : The positions of the columns that the traits depend on; -1 means all. An array has the shape
        (columns, traits).
    before, now : Counts of rows. `before` has a first axis of length 2: the two ends of the training rows' range.
    words : A function that describes the trait with a given index.
    most : The most traits to report.
    choice : The log of the number of candidates that each trait was selected from, for multiple testing.
    """

    what: str
    column: str
    positions: Array | int
    before: Array
    now: Array
    words: Callable[[int], str]
    most: int = 1
    choice: float = 0


class _SampleSize(NamedTuple):
    """A number of rows, and each column's design effect: how many of the rows are worth one independent row."""

    n_rows: int
    design_effects: dict[int, float]

    def effective(self, positions: Array | int) -> Array | float:
        """Return the effective sample size for traits of the columns at `positions`, where -1 means all columns."""
        if not self.design_effects:
            return self.n_rows
        effects = pd.Series(self.design_effects | {-1: max(self.design_effects.values())})
        by_column = effects.reindex(np.ravel(positions), fill_value=1).to_numpy()
        return np.asarray(self.n_rows / by_column.reshape(np.atleast_1d(positions).shape).max(axis=0))


def detect_drift(reference: DriftReference, seen: ScoredRows) -> Drift:
    """Test whether the share of the rows with any trait differs between the new rows and the training rows.

    Tokens, numeric measures and the model's outputs are tested first, and then pairs of traits of the columns that have
    not changed by themselves. The rows must be in their order of arrival, so that bursts of similar rows count for
    less.
    """
    n_rows, profile = len(seen.rows), reference.profile
    if (unjudged := Drift.untested(reference, n_rows)).reason:
        return unjudged
    tokens = Tokens.by_column(seen.rows)
    measures = profile.measures(seen, tokens, reference.target)
    before = _SampleSize(profile.n_rows, profile.design_effects)
    now = _SampleSize(n_rows, profile.design_effects_of(measures, tokens, reference.encoder))
    groups = [
        *_token_traits(reference, seen, tokens),
        *_measure_traits(reference, seen, measures),
        *_output_traits(reference, seen),
    ]
    n_tests = pd.Series([len(group.now) for group in groups]).groupby([group.what for group in groups]).sum()
    lines = [line for group in groups for line in _significant_changes(group, before, now, n_tests[group.what])]
    if len(profile.pairs.counts):
        pairs = _pair_traits(reference, seen, measures, tokens, {column for _, column, *_ in lines})
        lines += _significant_changes(pairs, before, now, profile.pairs.n_candidates)
    moved = pd.DataFrame(sorted(lines, key=lambda line: -abs(line[-1] - line[-2])), columns=COLUMNS)
    # These kinds can describe a drift but not prove one, since their usual level is not known well enough.
    inconclusive = ["confidence"] + ["class shares"] * (not profile.has_held_out)
    if moved["what"].isin(inconclusive + ["unfamiliar rows"] * bool(profile.design_effects)).all():
        return Drift(False, n_rows)
    return Drift(
        True, n_rows, moved.drop_duplicates("trait").groupby("what").head(3 * _MAX_TRAITS).reset_index(drop=True)
    )


def _significant_changes(
    traits: _Traits, size_before: _SampleSize, size_now: _SampleSize, n_tests: int
) -> list[tuple[str, str, str, float, float]]:
    """Return a line of `COLUMNS` for each of the traits whose share changed most, among the significant changes.

    The new share is compared with the nearest value between the two training shares. The significance level has a
    Bonferroni correction for `n_tests` tests.
    """
    now = traits.now / size_now.n_rows
    before = np.clip(now, *np.sort(traits.before / size_before.n_rows, axis=0))
    change = np.abs(now - before)
    if not (is_large := change >= (_MIN_OUTPUT_SHIFT if traits.what in _OUTPUTS else MIN_SHIFT)).any():
        return []
    log_p = _log_p_value(before, size_before.effective(traits.positions), now, size_now.effective(traits.positions))
    significant = np.flatnonzero(is_large & (log_p + traits.choice < np.log(_RISK / _N_KINDS / n_tests)))
    significant = significant[np.argsort(-change[significant], kind="stable")[: traits.most]]
    return [
        (traits.what, traits.column, traits.words(i), float(before[i]), float(now[i])) for i in significant.tolist()
    ]


def _log_p_value(share_a: Array, n_a: Array | float, share_b: Array, n_b: Array | float) -> Array:
    """Return the log p-value of the likelihood ratio test that two shares are equal.

    Unlike a z-test, it stays accurate for shares near 0.
    """

    def log_likelihood(share: Array, n: Array | float) -> Array:
        """Return the maximised binomial log-likelihood of a share among n rows."""
        return np.asarray(n * (xlogy(share, share) + xlogy(1 - share, 1 - share)))

    pooled = np.minimum((share_a * n_a + share_b * n_b) / (n_a + n_b), 1)
    gain = log_likelihood(share_a, n_a) + log_likelihood(share_b, n_b) - log_likelihood(pooled, n_a + n_b)
    return np.asarray(np.log(2) + log_ndtr(-np.sqrt(2 * np.maximum(gain, 0))))


def _token_traits(reference: DriftReference, seen: ScoredRows, tokens: dict[int, Tokens]) -> Iterator[_Traits]:
    """Yield a group of traits for each text or categorical column: having each common word or value."""
    for j, column_tokens in tokens.items():
        hashes = np.union1d(column_tokens.hash, reference.profile.tokens[j][0])
        now, counts = (
            np.bincount(np.searchsorted(hashes, column_tokens.hash), minlength=len(hashes)),
            reference.profile.counts_of(j, hashes),
        )
        # Only common tokens can shift enough. The profile omits tokens of a single row, so a count of 0 may be 1.
        common = (now >= MIN_SHIFT * len(seen.rows)) | (counts >= MIN_SHIFT * reference.profile.n_rows)
        before = np.array([counts, np.maximum(counts, 1)])[:, common]

        def words(i: int, j: int = j, hashes: Array = hashes[common]) -> str:
            """Describe a token's trait for the drift message."""
            return describe_token(reference, seen, j, hashes[i])

        yield _Traits(
            "words" if j in seen.rows.words else "columns",
            column_name(reference, j),
            j,
            before,
            now[common],
            words,
            _MAX_TRAITS,
        )


def _measure_traits(reference: DriftReference, seen: ScoredRows, measures: Array) -> Iterator[_Traits]:
    """Yield groups of traits for missing values, and for each numeric measure being above its thresholds."""
    profile = reference.profile
    if len(profile.gaps):
        gaps = zip(number_and_date_columns(reference.encoder), profile.gaps, seen.rows.gaps.sum(axis=0), strict=True)
        for j, before, n_missing in gaps:
            name, counts = column_name(reference, j), (np.full((2, 1), before), np.array([n_missing]))
            # Dates always come in runs, so they have no design effect of their own. Use the largest one.
            position = -1 if reference.encoder.kinds[j] == "date" else j
            yield _Traits("columns", name, position, *counts, partial(describe_missing, name))
    now, positions = n_above(measures, profile.cuts), profile.measure_columns(reference.encoder).tolist()
    for m, (measure, j) in enumerate(profile.measure_names):
        is_of_words = measure != NUMBER and j in seen.rows.words
        what = "confidence" if measure == CONFIDENCE else "words" if is_of_words else "columns"
        column = "" if j < 0 else column_name(reference, positions[m])

        def words(i: int, m: int = m, measure: str = measure, j: int = j, column: str = column) -> str:
            """Describe a measure's trait for the drift message."""
            return describe_measure(
                reference, measure, j, short_repr(column), profile.cuts[i, m], i, j in seen.rows.words
            )

        yield _Traits(what, column, positions[m], profile.above[:, :, m].astype(int), now[:, m], words)


def _pair_traits(
    reference: DriftReference, seen: ScoredRows, measures: Array, tokens: dict[int, Tokens], moved_columns: set[str]
) -> _Traits:
    """Return the group of traits that pair two columns.

    A column that has changed by itself changes all its pairs, so those are left out.
    """
    pairs, common = reference.profile.pairs, reference.profile.common_traits(measures, tokens, reference.encoder)
    has_moved = np.array([column_name(reference, j) in moved_columns for j in common.columns])
    kept = ~has_moved[pairs.traits[pairs.pairs]].any(axis=0)
    traits = pairs.traits[pairs.pairs[:, kept]]

    def words(i: int) -> str:
        """Describe a pair of traits for the drift message."""
        return " and ".join(describe_common_trait(reference, seen, trait) for trait in traits[:, i].tolist())

    before, now = np.tile(pairs.counts[kept], (2, 1)), pairs.count_in(common)[kept]
    return _Traits(_PAIRS, "", common.columns[traits], before, now, words, _MAX_TRAITS)


def _output_traits(reference: DriftReference, seen: ScoredRows) -> Iterator[_Traits]:
    """Yield groups of traits for the model's outputs: the predicted classes, and being out of distribution."""
    profile, now = reference.profile, reference.target.predicted_mask(seen.probabilities).sum(axis=0)
    yield _Traits(
        "class shares",
        "",
        -1,
        profile.given,
        now,
        lambda k: f"are labelled {short_repr(reference.target.classes[k])}",
        _MAX_TRAITS,
    )
    if len(now) > _MAX_TRAITS and not isinstance(reference.target, MultiLabelTarget):
        # Many classes may each grow a little, so test them together, correcting for the choice of the subset.
        grown = now / len(seen.rows) > profile.given.max(axis=0) / profile.n_rows
        counts = profile.given[:, grown].sum(axis=1, keepdims=True), now[grown].sum(keepdims=True)
        words = f"get one of the {grown.sum()} classes that have grown"
        yield _Traits("class shares", "", -1, *counts, lambda _: words, choice=len(now) * np.log(2))
    counts = (
        profile.n_unfamiliar + np.array([[0], [_USUAL_UNFAMILIAR_SHARE * profile.n_rows]]),
        seen.unfamiliar.sum(keepdims=True),
    )
    yield _Traits("unfamiliar rows", "", -1, *counts, lambda _: "are unfamiliar")


def _join_with_and(names: list[str]) -> str:
    """Join names in the form "a, b and c"."""
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else str(last)
