"""Exact labels, noisy labels, and rows with none."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array, Label, first, softmax
from dimly.errors import DimlyError, RowError, classes_option, listed, shown, warn
from dimly.estimation import Sample
from dimly.findings import Finding
from dimly.kinds.class_sets import ClassSets
from dimly.kinds.votes import NoisyLabels, Votes
from dimly.supervision.classes import Classes, Vocabulary, masks_of, read_flags
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence
from dimly.supervision.inputs import as_column, class_columns, common_index, numbers_of, pandas_index
from dimly.supervision.options import finish, place
from dimly.supervision.roles import Exact, Forecastable, RowLikelihood
from dimly.supervision.source import Beliefs, Facts, Learnt, Source, Unlabelled

# Chances may miss their total by this share, so that rounding and unanswered rows are not refused.
_SLACK = 0.15
# The kind of the sources that a review makes, which no user can leave out.
ANSWERED = "answers"


@dataclass(frozen=True, eq=False, kw_only=True)
class Labels(ClassSets, Exact, Forecastable):
    """Sets of one class each. `unlike_the_rest` says how a fit found them to be no random sample."""

    unlike_the_rest: str = ""

    per_statement = ("answer", "chance")

    def having(self, numbers: Facts) -> Self:
        how = numbers.get("unlike_the_rest")
        return replace(self, is_random_sample=False, unlike_the_rest=how) if how else self

    def learnt(self, channel: Any) -> Learnt:
        return Learnt({"unlike_the_rest": self.unlike_the_rest} if self.unlike_the_rest else {})

    def take(self, rows: Array, n_rows: int) -> Self:
        return replace(
            super().take(rows, n_rows),
            stated_chances=None if self.stated_chances is None else self.chances_of(n_rows)[rows],
            batch=None if self.batch is None else self.batch_of(n_rows)[rows],
        )

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        if self.unlike_the_rest:
            text = (
                f"The rows of {shown(self.name)} are no random sample: they {self.unlike_the_rest}. So they teach, and "
                "measure nothing. If each had a known chance, give it as --chance COL, or chance= in Python."
            )
            yield Finding("not_random", text, self.name, warns=True)
        sample = ", and their rows are a random sample" if self.is_random_sample else ""
        if self.chance is not None or (self.is_final and self.is_random_sample):
            sample = ", and their rows were drawn with known chances"
        yield self.assumes(f"the labels in {shown(self.name)} are right{sample}.")

    def events(self, beliefs: Beliefs) -> tuple[Array, Array]:
        return softmax(beliefs.out_of_fold[:, self.rows]).T.ravel(), self.class_masks().ravel()


def reviewed(values: Array, name: str, representative: bool, classes: Classes = None) -> Supervision:
    """Exact labels that were given in review."""
    (source,) = labels(values, name=name, representative=representative, classes=classes).sources
    assert isinstance(source, Labels)
    return Supervision((replace(source, kind=ANSWERED, is_final=True),), len(values))


def overruled(source: Source, given: Array, classes: tuple[Any, ...]) -> Source:
    """The source without the certain statements that an answer contradicts."""
    masks = source.aligned(classes).class_masks()
    if masks is None or not (isinstance(source, RowLikelihood) and source.can_contradict):
        return source
    wrong = (given[source.rows] >= 0) & ~masks[np.arange(len(source)), given[source.rows]]
    if wrong.any():
        warn(f"{wrong.sum():,} answer(s) contradict {source.where}, and overrule it.")
    return source.select(np.flatnonzero(~wrong)) if wrong.any() else source


def labels(
    values: Any,
    *,
    noise: Any = None,
    missing: Any = None,
    representative: bool = True,
    chance: Any = None,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Each row's class, exact or noisy.

    Parameters
    ----------
    values : A class for each row. None, NaN and "" say nothing.
    noise : The share of labels that are wrong, a true-by-given table of probabilities, or "estimate" to learn that
        table.
    missing : A further value that marks no label, such as -1.
    representative : Whether the labelled rows are a random sample, and so may measure accuracy and shares. The fit
        tests that, and does not measure with rows that differ from the others.
    chance : For a stratified or targeted sample, each row's chance of having been checked. Rows with 0 are not
        vouched for.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.labels(["cat", None, "dog"], noise=0.1)
    Supervision(3 rows; labels: 2 rows)
    """
    vocabulary = Vocabulary(place("labels", name), classes, missing)
    codes, answers = vocabulary.read(as_column(values, vocabulary.where), sets=False)
    own = vocabulary.classes(label for answer in answers for label in answer)
    vocabulary.warn_of_marker(own)
    rows = np.flatnonzero(codes >= 0)
    source: Source
    if chance is not None and (noise is not None or not representative):
        raise DimlyError(f"{vocabulary.where}: chances go only with exact labels on rows that were drawn. Remove them.")
    if noise is None or (isinstance(noise, Real) and noise == 0):
        masks = masks_of(answers, own)
        source = Labels(
            kind="labels",
            name=name,
            classes=own,
            rows=rows,
            answer=codes[rows],
            masks=masks,
            is_random_sample=bool(representative),
        )
        if chance is not None:
            common_index(pandas_index(values), pandas_index(chance), f"{source.where} and its chance")
            source = _with_chances(source, chance, len(codes))
    else:
        own, channel = _read_noise(noise, own, vocabulary)
        ballots = (np.ones(len(rows)), codes[rows], np.arange(len(rows) + 1))
        build: Any = Votes if channel is None else partial(NoisyLabels, noise=channel)
        source = build(
            kind="labels",
            name=name,
            classes=own,
            rows=rows,
            ballots=sparse.csr_array(ballots, shape=(len(rows), len(answers))),
            ballot_annotator=np.zeros(len(answers), dtype=int),
            ballot_mask=masks_of(answers, own),
            annotators=(None,),
        )
    return finish(source, len(codes), pandas_index(values), weight, loss)


def _with_chances(source: Labels, chance: Any, n_rows: int) -> Labels:
    where = f"{source.where}: chance"
    given = pd.Series([chance] * n_rows) if np.isscalar(chance) else as_column(chance, where).replace("", None)
    if len(given) != n_rows:
        raise DimlyError(f"{where} has {len(given):,} values. Give one for each of the {n_rows:,} rows.")
    chances = pd.to_numeric(given, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    is_checked, is_empty = np.isin(np.arange(n_rows), np.asarray(source.rows)), given.isna().to_numpy()
    # The chances may be given for the checked rows alone.
    is_needed = is_checked | np.any(~is_checked & (chances > 0))
    problems = {
        "is missing. Give the chance that it had of being checked, or 0 if it had none": is_needed & is_empty,
        "is {}. Give a number from 0 to 1: a chance, and not a weight": ~(is_empty | ((chances >= 0) & (chances <= 1))),
        "is 0, but the row has a label. Correct it, or give such rows as picked labels": is_checked & (chances == 0),
    }
    for problem, wrong in problems.items():
        if wrong.any():
            value = shown(given.iloc[first(wrong)]).replace("{", "(").replace("}", ")")
            raise RowError(f"{source.where}, {{row}}: its chance {problem.format(value)}.", first(wrong))
    own = chances[is_checked]
    if is_empty.any():
        n_reached = np.sum(chances != 0)
        implied, actual, variance, what = np.sum(1 / own), n_reached, np.sum((1 - own) / own**2), "rows in all"
    else:
        implied, actual, variance, what = chances.sum(), len(own), chances @ (1 - chances), "checked rows"
    if abs(implied - actual) > 4 * np.sqrt(variance) + _SLACK * actual + 1:
        raise DimlyError(
            f"{source.where}: the chances imply about {implied:,.0f} {what}, but there are {actual:,}. Give every "
            "row its chance: 0.05 where 20 of 400 rows were checked, and 0 where none could be."
        )
    return replace(source, is_random_sample=False, chance=chances[source.rows], stated_chances=chances)


def as_supervision(y: Any) -> Supervision:
    return y if isinstance(y, Supervision) else labels(y)


def _read_noise(
    noise: Any, own: tuple[Label, ...], vocabulary: Vocabulary
) -> tuple[tuple[Label, ...], float | Array | None]:
    where = f"{vocabulary.where}: noise"
    if isinstance(noise, str) and noise == "estimate":
        return own, None
    if np.isscalar(noise):
        if isinstance(noise, Real) and 0 < float(noise) < 1:
            return own, float(noise)
        raise DimlyError(f"{where}={shown(noise)}. Give a rate from 0 to 1, a true-by-given table, or 'estimate'.")
    if isinstance(noise, Mapping):
        noise = pd.DataFrame(list(noise.values()), index=list(noise)).fillna(0)
    if not isinstance(noise, pd.DataFrame):
        order = vocabulary.declared or list(own)
        if np.shape(np.asarray(noise, dtype=object)) != (len(order), len(order)):
            raise DimlyError(
                f"{where} must have a row and a column for each of {listed(order)}. "
                f"If the table has further classes, list them all with {classes_option()}."
            )
        noise = pd.DataFrame(noise, index=order, columns=order)
    true = [vocabulary.label(label) for label in noise.index]
    given, frame = class_columns(noise, vocabulary)
    if sorted(map(str, true)) != sorted(map(str, given)) or not set(own) <= set(given):
        raise DimlyError(f"{where} needs one row and one column for each of {listed(dict.fromkeys(own + given))}.")
    table = numbers_of(frame.set_axis(true).loc[list(given)], where)
    wrong = ~((table >= 0).all(axis=1) & (np.abs(table.sum(axis=1) - 1) < 0.011))
    if wrong.any():
        raise DimlyError(
            f"{where}: the row of true class {shown(given[first(wrong)])} is not a distribution. "
            "Rows are true classes and columns are given labels, so each row must sum to 1."
        )
    for label in own:
        if not table[:, given.index(label)].any():
            raise DimlyError(f"{where} says that the label {shown(label)} is never given. Correct its column.")
    return given, table / table.sum(axis=1, keepdims=True)


def unlabelled(
    mask: Any, *, name: str | None = None, classes: Classes = None, weight: Any = None, loss: Any = None
) -> Supervision:
    """Rows of which nothing is known. It is needed only to give them a weight or a loss of their own.

    Parameters
    ----------
    mask : True for each such row.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.unlabelled([False, True, True], weight=0.5)
    Supervision(3 rows; unlabelled: 2 rows)
    """
    vocabulary = Vocabulary(place("unlabelled", name), classes)
    marks = read_flags(as_column(mask, vocabulary.where), vocabulary.where)
    source = Unlabelled(name=name, classes=vocabulary.classes([]), rows=np.flatnonzero(marks == 1))
    return finish(source, len(marks), pandas_index(mask), weight, loss)


def sample_of_checks(y: Any, evidence: Evidence) -> Sample:
    """Return how the exact labels were drawn. Those that a fit has found to be no random sample count as picked."""
    sample = (y.sample if isinstance(y, Supervision) else None) or evidence.sample
    picked = evidence.covered(one for one in evidence.of(Labels) if one.unlike_the_rest)
    return sample.with_picked(np.flatnonzero(picked))
