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
from dimly.monitoring.profile import CONFIDENCE, LEAST_SHIFT, NUMBER, Reference, Seen, n_above
from dimly.monitoring.reading import measured_columns
from dimly.monitoring.tokens import Tokens
from dimly.monitoring.traits import column_name, common_trait_in_words, gap_in_words, measure_in_words, token_in_words
from dimly.supervision.target import SeveralLabels

LEAST_ROWS = 100
COLUMNS = ["what", "column", "trait", "before", "now"]
# The risk that chance alone moves a trait. The kinds of trait share it equally.
_RISK, _N_KINDS = 0.005, 6
# Held-out rows show only roughly what the final model says of new ones.
_LEAST_SHIFT_OF_OUTPUTS = 0.1
# So many ordinary rows may be unfamiliar once they are new.
_UNFAMILIAR = 0.02
_OUTPUTS, _PAIRS = ("class shares", "confidence"), "pairs of columns"
_MOST_TRAITS, _MOST_LINES = 5, 8


@dataclass(frozen=True, eq=False)
class Drift:
    """What `drift` returns, which has an example. Printed, it says all in words.

    Attributes
    ----------
    shifted : Whether the rows differ. It is None where that cannot be judged, and `reason` says why.
    moved : A table of the traits that moved, with the share of the rows that had each `before` and have it `now`.
        `what` is "words", "columns", "pairs of columns", "class shares", "confidence" or "unfamiliar rows".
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
        in_words = {_PAIRS: "how columns go together", "columns": listed(columns, 3) if columns else "columns"}
        return [in_words.get(what, what) for what in self.moved["what"].unique()]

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
    """Some traits of one kind, with the rows that have each.

    Attributes
    ----------
    positions : The columns that they depend on, with any for each trait on the last axis. -1 stands for all.
    before, now : Counts of rows. `before` has a first axis for the two ways of counting the training rows.
    words : Describes a trait, by its number.
    most : How many of them to report.
    choice : They were chosen from e to this power times as many.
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
    """A number of rows, and by column how many of them are worth one independent row."""

    n_rows: int
    design_effects: dict[int, float]

    def effective(self, positions: Array | int) -> Array | float:
        """Return how many independent rows they are worth, for traits of these columns."""
        if not self.design_effects:
            return self.n_rows
        effects = pd.Series(self.design_effects | {-1: max(self.design_effects.values())})
        by_column = effects.reindex(np.ravel(positions), fill_value=1).to_numpy()
        return np.asarray(self.n_rows / by_column.reshape(np.atleast_1d(positions).shape).max(axis=0))


def detect_drift(reference: Reference, seen: Seen) -> Drift:
    """Test whether the share of the rows with any trait differs from that in the training rows.

    The rows must be in the order in which they came, so that bursts of similar ones count for less.
    """
    n_rows, profile = len(seen.rows), reference.profile
    if (unjudged := Drift.unjudged(reference, n_rows)).reason:
        return unjudged
    tokens = Tokens.by_column(seen.rows)
    measures = profile.measures(seen, tokens, reference.target)
    before = _SampleSize(profile.n_rows, profile.design_effects)
    now = _SampleSize(n_rows, profile.design_effects_of(measures, tokens, reference.encoder))
    groups = [
        *_of_tokens(reference, seen, tokens),
        *_of_measures(reference, seen, measures),
        *_of_outputs(reference, seen),
    ]
    n_tests = pd.Series([len(group.now) for group in groups]).groupby([group.what for group in groups]).sum()
    lines = [line for group in groups for line in _moved(group, before, now, n_tests[group.what])]
    if len(profile.pairs.counts):
        pairs = _of_pairs(reference, seen, measures, tokens, {column for _, column, *_ in lines})
        lines += _moved(pairs, before, now, profile.pairs.n_candidates)
    moved = pd.DataFrame(sorted(lines, key=lambda line: -abs(line[-1] - line[-2])), columns=COLUMNS)
    # These may describe a drift, but not prove one, since their usual level is not known well enough.
    unsure = ["confidence"] + ["class shares"] * (not profile.has_held_out)
    if moved["what"].isin(unsure + ["unfamiliar rows"] * bool(profile.design_effects)).all():
        return Drift(False, n_rows)
    return Drift(
        True, n_rows, moved.drop_duplicates("trait").groupby("what").head(3 * _MOST_TRAITS).reset_index(drop=True)
    )


def _moved(
    traits: _Traits, size_before: _SampleSize, size_now: _SampleSize, n_tests: int
) -> list[tuple[str, str, str, float, float]]:
    """Return a line of `COLUMNS` for the traits whose share has changed most, of those that chance does not explain."""
    now = traits.now / size_now.n_rows
    before = np.clip(now, *np.sort(traits.before / size_before.n_rows, axis=0))
    change = np.abs(now - before)
    if not (is_large := change >= (_LEAST_SHIFT_OF_OUTPUTS if traits.what in _OUTPUTS else LEAST_SHIFT)).any():
        return []
    log_p = _log_p(before, size_before.effective(traits.positions), now, size_now.effective(traits.positions))
    found = np.flatnonzero(is_large & (log_p + traits.choice < np.log(_RISK / _N_KINDS / n_tests)))
    found = found[np.argsort(-change[found], kind="stable")[: traits.most]]
    return [(traits.what, traits.column, traits.words(i), float(before[i]), float(now[i])) for i in found.tolist()]


def _log_p(one: Array, n_one: Array | float, other: Array, n_other: Array | float) -> Array:
    """Return the log p-value of the likelihood ratio test of equal shares. Unlike a z-test, it holds near 0."""

    def likelihood(share: Array, n: Array | float) -> Array:
        return np.asarray(n * (xlogy(share, share) + xlogy(1 - share, 1 - share)))

    pooled = np.minimum((one * n_one + other * n_other) / (n_one + n_other), 1)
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
        common = (now >= LEAST_SHIFT * len(seen.rows)) | (counts >= LEAST_SHIFT * reference.profile.n_rows)
        before = np.array([counts, np.maximum(counts, 1)])[:, common]

        def words(i: int, j: int = j, hashes: Array = hashes[common]) -> str:
            return token_in_words(reference, seen, j, hashes[i])

        yield _Traits(
            "words" if j in seen.rows.words else "columns",
            column_name(reference, j),
            j,
            before,
            now[common],
            words,
            _MOST_TRAITS,
        )


def _of_measures(reference: Reference, seen: Seen, measures: Array) -> Iterator[_Traits]:
    profile = reference.profile
    if len(profile.gaps):
        gaps = zip(measured_columns(reference.encoder), profile.gaps, seen.rows.gaps.sum(axis=0), strict=True)
        for j, before, lacking in gaps:
            name, counts = column_name(reference, j), (np.full((2, 1), before), np.array([lacking]))
            # Bursts are not sought in a date, which always has them.
            position = -1 if reference.encoder.kinds[j] == "date" else j
            yield _Traits("columns", name, position, *counts, partial(gap_in_words, name))
    now, positions = n_above(measures, profile.cuts), profile.measure_columns(reference.encoder).tolist()
    for m, (measure, j) in enumerate(profile.measure_names):
        is_of_words = measure != NUMBER and j in seen.rows.words
        what = "confidence" if measure == CONFIDENCE else "words" if is_of_words else "columns"
        column = "" if j < 0 else column_name(reference, positions[m])

        def words(i: int, m: int = m, measure: str = measure, j: int = j, column: str = column) -> str:
            return measure_in_words(reference, measure, j, shown(column), profile.cuts[i, m], i, j in seen.rows.words)

        yield _Traits(what, column, positions[m], profile.above[:, :, m].astype(int), now[:, m], words)


def _of_pairs(
    reference: Reference, seen: Seen, measures: Array, tokens: dict[int, Tokens], moved_columns: set[str]
) -> _Traits:
    """Return the pairs of traits. A column that has moved by itself moves all its pairs, which are left out."""
    pairs, common = reference.profile.pairs, reference.profile.common_traits(measures, tokens, reference.encoder)
    has_moved = np.array([column_name(reference, j) in moved_columns for j in common.columns])
    kept = ~has_moved[pairs.traits[pairs.pairs]].any(axis=0)
    traits = pairs.traits[pairs.pairs[:, kept]]

    def words(i: int) -> str:
        return " and ".join(common_trait_in_words(reference, seen, trait) for trait in traits[:, i].tolist())

    before, now = np.tile(pairs.counts[kept], (2, 1)), pairs.count_in(common)[kept]
    return _Traits(_PAIRS, "", common.columns[traits], before, now, words, _MOST_TRAITS)


def _of_outputs(reference: Reference, seen: Seen) -> Iterator[_Traits]:
    profile, now = reference.profile, reference.target.decided(seen.probabilities).sum(axis=0)
    yield _Traits(
        "class shares",
        "",
        -1,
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
        yield _Traits("class shares", "", -1, *counts, lambda _: words, choice=len(now) * np.log(2))
    counts = profile.n_unfamiliar + np.array([[0], [_UNFAMILIAR * profile.n_rows]]), seen.unfamiliar.sum(keepdims=True)
    yield _Traits("unfamiliar rows", "", -1, *counts, lambda _: "are unfamiliar")


def _and(names: list[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else str(last)
