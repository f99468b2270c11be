"""Answers that may be wrong: annotators' votes, and noisy labels. Each voter has a true-by-given table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from dimly import limits
from dimly.arrays import TINY, Array, Label, first, log_mass, safe_log, softmax
from dimly.errors import DimlyError, listed, shown, suggestion
from dimly.findings import Finding
from dimly.simplex.sets import Box, SetBatch
from dimly.supervision.classes import Classes, Vocabulary, masks_of, named_sets, widen
from dimly.supervision.core import Supervision
from dimly.supervision.inputs import SORTED_ITEMS, id_index, pandas_index
from dimly.supervision.options import finish, place
from dimly.supervision.source import Beliefs, Learnt, Source, Suspicion

ASSUMED_ACCURACY = 0.8
# Priors, as numbers of votes: pooled toward the assumed accuracy, each annotator toward the pool,
# and each row of an annotator's table toward their own accuracy.
_POOL_PRIOR, _ANNOTATOR_PRIOR, _TABLE_PRIOR = 10.0, 2.0, 2.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Votes(Source):
    """A statement is all of a row's votes.

    A ballot is one annotator giving one answer. `ballots` counts them: a sparse matrix of
    statements by ballots. `noise` is a known flip rate or true-by-given table, or None to learn it.
    """

    ballots: Any
    ballot_annotator: Array
    ballot_mask: Array
    annotators: tuple[Any, ...]
    noise: float | Array | None = None

    per_statement = ("ballots",)
    has_row_likelihood = True

    def aligned(self, classes: Sequence[Label]) -> Self:
        limits.check(
            f"{self.where}: annotators times classes squared",
            len(self.annotators) * len(classes) ** 2,
            limits.ANNOTATOR_TABLE_CELLS,
            "Give annotators with very few votes one shared name.",
        )
        if isinstance(self.noise, np.ndarray) and self.classes != tuple(classes):
            absent = [label for label in classes if label not in self.classes]
            raise DimlyError(f"{self.where}: the noise table lacks {listed(absent)}. Give it a row for each class.")
        if isinstance(self.noise, float) and self.noise >= 1 - 1 / len(classes):
            raise DimlyError(
                f"{self.where}: with {len(classes)} classes, labels with noise={self.noise:g} are no better than "
                "chance. Give the share of labels that are wrong, or a true-by-given table."
            )
        return replace(self, classes=tuple(classes), ballot_mask=widen(self.ballot_mask, self.classes, classes, 0))

    @property
    def is_learnt(self) -> bool:
        return self.noise is None

    @property
    def can_contradict(self) -> bool:
        return not self.is_learnt

    @property
    def voters(self) -> tuple[Any, ...]:
        return self.annotators

    def voter_name(self, annotator: int) -> str:
        name = self.annotators[annotator]
        return shown(self.name) if name is None else f"{shown(name)} of {shown(self.name)}"

    def class_masks(self) -> Array | None:
        if not self.is_learnt:
            return None
        masks = self.ballots @ self.ballot_mask.astype(float) > 0
        return np.asarray(masks | ~masks.any(axis=1, keepdims=True))

    def allowed_sets(self) -> SetBatch:
        if self.noise is None:
            return super().allowed_sets()
        if isinstance(self.noise, np.ndarray):
            return Box(self.tally() * np.diag(self.noise) / np.maximum(self.noise.sum(axis=0), TINY), 1.0)
        return Box(self.tally() * (1 - self.noise), 1.0)

    def tally(self) -> Array:
        """A set is shared among its members."""
        return np.asarray(self.ballots @ (self.ballot_mask / self.ballot_mask.sum(axis=1, keepdims=True).clip(1)))

    def majority(self) -> Array:
        """Which classes have the most votes, by statement."""
        tally = self.tally()
        return np.asarray(tally >= tally.max(axis=1, keepdims=True) - 1e-9)

    def _tables(self, channel: Any) -> Array:
        if isinstance(self.noise, float):
            return symmetric_tables(np.array([1 - self.noise]), len(self.classes))
        return np.asarray(channel) if self.noise is None else self.noise[None]

    def _ballot_likelihoods(self, tables: Array) -> Array:
        """The probability of each ballot under each true class. A set is the event that the answer lies in it."""
        ballot, given = np.nonzero(self.ballot_mask)
        likelihoods = np.zeros(self.ballot_mask.shape)
        np.add.at(likelihoods, ballot, tables[self.ballot_annotator[ballot], :, given])
        return likelihoods

    def log_likelihoods(self, channel: Any) -> Array:
        return np.asarray(self.ballots @ safe_log(self._ballot_likelihoods(self._tables(channel))))

    def statistics(self, channel: Any, posterior: Array) -> Array:
        return self.confusion_counts(posterior * self.weights[:, None], channel)

    def confusion_counts(self, posterior: Array, tables: Array | None = None) -> Array:
        """Expected votes by annotator, true class and given class. A set is shared as `tables` expect."""
        ballot, given = np.nonzero(self.ballot_mask)
        annotator, share = self.ballot_annotator[ballot], 1 / self.ballot_mask.sum(axis=1)[ballot, None]
        if tables is not None:
            share = tables[annotator, :, given] / np.maximum(self._ballot_likelihoods(tables)[ballot], TINY)
        counts = np.zeros((len(self.annotators), len(self.classes), len(self.classes)))
        np.add.at(counts.transpose(0, 2, 1), (annotator, given), (self.ballots.T @ posterior)[ballot] * share)
        return counts

    def updated(self, channel: Any, statistics: Array) -> Array:
        if channel is None:
            return symmetric_tables(
                np.maximum(_shrunk_accuracies(statistics), 1 / len(self.classes)), len(self.classes)
            )
        return _updated_tables(statistics, channel)

    def learnt(self, channel: Any) -> Learnt:
        # A source on a cluster leaves its statements with the workers, so its idle voters are unknown.
        active = np.unique(self.ballot_annotator[self.ballots.indices if len(self) else slice(None)])
        return Learnt({}, [self.annotators[i] for i in active], self._tables(channel)[active] if len(active) else None)

    def recalled(self, learnt: Learnt) -> Array | None:
        """A voter who was never seen gets the average table."""
        if learnt.tables is None:
            return None
        known, average = dict(zip(learnt.voters, learnt.tables, strict=True)), learnt.tables.mean(axis=0)
        return np.array([known.get(one, average) for one in self.annotators])

    def by_class(self) -> list[Array]:
        named = self.ballot_mask[np.unique(self.ballots.indices)]
        return super().by_class() if isinstance(self.noise, np.ndarray) else [named]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        name = shown(self.name)
        if not self.is_learnt:
            yield self.assumes(f"{name} errs at the rates given, whatever the features.")
            return
        if len(observed) == 1 and self.ballots.sum(axis=1).max() <= 1:
            text = (
                f"No row of {name} has a second opinion, so the source's accuracy is assumed: it starts well "
                "above chance, and only the features can correct it. Add some exact labels to measure it."
            )
            yield Finding("accuracy_assumed", text, self.name, warns=True)
        yield self.assumes(
            f"each voter in {name} errs independently of the others and of the features, and most beat chance."
        )

    def suspicion(self, beliefs: Beliefs) -> Suspicion:
        given, logp = self.majority(), safe_log(beliefs.posterior[:, self.rows].T)
        tied, likeliest = given.sum(axis=1) > 1, logp.argmax(axis=1)
        best = np.eye(len(self.classes), dtype=bool)[np.where(given, logp, -np.inf).argmax(axis=1)]
        # Whichever way a tie is broken, it is as likely wrong as right on the votes' own word.
        odds = np.maximum(log_mass(logp, ~best) - log_mass(logp, best), np.where(tied, 0, -np.inf))
        overruled = "the features and the voters' records favour another class"
        reasons = np.array(["the evidence is divided", overruled, "the votes are tied"], dtype=object)
        reason = reasons[np.where(tied, 2, ~given[np.arange(len(self)), likeliest])]
        return Suspicion(odds, named_sets(given, self.classes), np.array(self.classes, dtype=object)[likeliest], reason)

    def events(self, beliefs: Beliefs) -> tuple[Array, Array]:
        cast, eta = self.ballots.tocoo(), softmax(beliefs.out_of_fold[:, self.rows]).T
        single = np.flatnonzero(self.ballot_mask.sum(axis=1)[cast.col] == 1)[: 2_000_000 // eta.shape[1] ** 2 + 50]
        tables = self._tables(beliefs.channels.get(str(self.name)))[self.ballot_annotator[cast.col[single]]]
        return np.einsum("vk,vkg->vg", eta[cast.row[single]], tables).ravel(), self.ballot_mask[
            cast.col[single]
        ].ravel()


def symmetric_tables(accuracy: Array, n_classes: int) -> Array:
    """Tables whose errors are spread evenly over the wrong classes."""
    accuracy, right = accuracy[:, None, None], np.eye(n_classes)
    return np.asarray(accuracy * right + (1 - accuracy) / (n_classes - 1) * (1 - right))


def _shrunk_accuracies(counts: Array) -> Array:
    right, cast = np.einsum("akk->a", counts), counts.sum(axis=(1, 2))
    pooled = (right.sum() + _POOL_PRIOR * ASSUMED_ACCURACY) / (cast.sum() + _POOL_PRIOR)
    return np.asarray((right + _ANNOTATOR_PRIOR * pooled) / (cast + _ANNOTATOR_PRIOR))


def _updated_tables(counts: Array, tables: Array) -> Array:
    n_classes = counts.shape[1]
    prior = symmetric_tables(_shrunk_accuracies(counts), n_classes)
    # Annotators tend to confuse the same classes, so each one's prior leans toward the crowd's errors.
    even = 2 * n_classes * prior.mean(axis=0)
    prior *= np.sqrt((counts.sum(axis=0) + even) / ((counts.sum(axis=2, keepdims=True) * prior).sum(axis=0) + even))
    smoothed = counts + _TABLE_PRIOR * prior / prior.sum(axis=2, keepdims=True)
    # A rule that only ever gives one answer would learn that every class gives it, and so say nothing.
    one_sided = np.count_nonzero(counts.sum(axis=1), axis=1) == 1
    return np.where(one_sided[:, None, None], tables, smoothed / smoothed.sum(axis=2, keepdims=True))


def votes(
    table: Any,
    *,
    item: Any = None,
    annotator: Any = None,
    label: Any = None,
    index: Any = None,
    missing: Any = None,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Answers from annotators or rules, whose reliability is learnt. A vote may be a set, such as `"a|b"`.

    The table has a row for each row of X and a column for each annotator. Naming the columns `item`,
    `annotator` and `label` selects the long form, with a line for each vote; `index` then lists the
    items in the order of X's rows (by default, the sorted items). `missing` marks an abstention.

    >>> votes({"a": ["cat", "dog", None], "b": ["cat", "cat|dog", None]})
    Supervision(3 rows; votes: 2 rows)
    """
    vocabulary = Vocabulary(place("votes", name), classes, missing)
    try:
        plain = isinstance(table, list | tuple | dict)
        frame = pd.DataFrame(table, dtype=object) if plain else pd.DataFrame(table)
    except (TypeError, ValueError) as error:
        raise DimlyError(f"{vocabulary.where}: give a table with a column for each annotator ({error}).") from error
    if item is None and annotator is None and label is None:
        if index is not None:
            raise DimlyError(f"{vocabulary.where}: index= belongs to the long form. Name item=, annotator= and label=.")
        n_rows, row_index, names = len(frame), pandas_index(table), list(frame.columns)
        if len(set(names)) < len(names):
            raise DimlyError(f"{vocabulary.where}: two columns have one name. Give each annotator one column.")
        if any(str(column).lower() in ("task", "item", "worker", "annotator") for column in names):
            raise DimlyError(
                f"{vocabulary.where}: the columns {listed(names)} look like the long form, but each would be read as "
                "an annotator. Name item=, annotator= and label=, or make the items the table's index."
            )
        cells = frame.to_numpy(dtype=None if frame.dtypes.nunique() == 1 else object)
        rows, voters = np.nonzero(pd.notna(cells))
        values = pd.Series(cells[rows, voters], dtype=object if cells.dtype == object else None)
    else:
        rows, voters, names, items = _long_form(frame, item, annotator, label, index, vocabulary.where)
        n_rows, values = len(items), frame[label]
        row_index = items.rename(SORTED_ITEMS) if index is None else pandas_index(index)
    codes, answers = vocabulary.read(values, sets=True, rows=rows)
    own = vocabulary.classes(member for answer in answers for member in answer)
    vocabulary.warn_of_marker(own)
    cast = codes >= 0
    voted, statement = np.unique(rows[cast], return_inverse=True)
    width = max(len(answers), 1)
    kinds, ballot = np.unique(voters[cast] * width + codes[cast], return_inverse=True)
    source = Votes(
        kind="votes",
        name=name,
        classes=own,
        rows=voted,
        ballots=sparse.csr_array((np.ones(len(ballot)), (statement, ballot)), shape=(len(voted), len(kinds))),
        ballot_annotator=kinds // width,
        ballot_mask=masks_of(answers, own)[kinds % width],
        annotators=tuple(one if isinstance(one, str | int) else str(one) for one in names),
    )
    return finish(source, n_rows, row_index, weight, loss)


def _long_form(
    frame: Any, item: Any, annotator: Any, label: Any, index: Any, where: str
) -> tuple[Array, Array, list[Any], Any]:
    """Each vote's row and annotator, the annotators' names, and the items in row order."""
    for keyword, column in (("item", item), ("annotator", annotator), ("label", label)):
        if column is None:
            raise DimlyError(f"{where}: the long form needs item=, annotator= and label=. Name {keyword}= too.")
        if column not in frame.columns:
            raise DimlyError(f"{where}: there is no column {shown(column)}. {suggestion(column, frame.columns)}")
        if keyword != "label" and frame[column].isna().any():
            line = frame.index[first(frame[column].isna().to_numpy())]
            raise DimlyError(f"{where}: vote {shown(line)} has no {keyword}. Fill it in, or remove that vote.")
    items = id_index(pd.factorize(frame[item], sort=True)[1] if index is None else index)
    if not items.is_unique:
        raise DimlyError(f"{where}: index lists {shown(items[first(items.duplicated())])} twice. List each item once.")
    rows = items.get_indexer(frame[item])
    if (rows < 0).any():
        raise DimlyError(
            f"{where}: item {shown(frame[item].iloc[first(rows < 0)])} has votes but is not in index "
            f"({(rows < 0).sum():,} such votes). Add its row, or remove its votes."
        )
    voters, names = pd.factorize(frame[annotator], sort=True)
    return rows, voters, names.tolist(), items
