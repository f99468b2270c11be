"""Exact labels, noisy labels, and rows with none."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array, Label, first, softmax
from dimly.errors import DimlyError, classes_option, listed, shown
from dimly.findings import Finding
from dimly.kinds.class_sets import ClassSets
from dimly.kinds.votes import NoisyLabels, Votes
from dimly.supervision.classes import Classes, Vocabulary, masks_of, read_flags
from dimly.supervision.core import Supervision
from dimly.supervision.inputs import as_column, class_columns, numbers_of, pandas_index
from dimly.supervision.options import finish, place
from dimly.supervision.roles import Exact, Forecastable
from dimly.supervision.source import Beliefs, Source, Unlabelled


@dataclass(frozen=True, eq=False, kw_only=True)
class Labels(ClassSets, Exact, Forecastable):
    """Sets of one class each."""

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        sample = ", and their rows are a random sample" if self.is_random_sample else ""
        yield self.assumes(f"the labels in {shown(self.name)} are right{sample}.")

    def events(self, beliefs: Beliefs) -> tuple[Array, Array]:
        return softmax(beliefs.out_of_fold[:, self.rows]).T.ravel(), self.class_masks().ravel()


def reviewed(values: Array, name: str, representative: bool, classes: Classes = None) -> Supervision:
    """Exact labels that were given in review."""
    (source,) = labels(values, name=name, representative=representative, classes=classes).sources
    assert isinstance(source, Labels)
    return Supervision((replace(source, kind="answers", is_final=True),), len(values))


def labels(
    values: Any,
    *,
    noise: Any = None,
    missing: Any = None,
    representative: bool = True,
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
    representative : Whether the labelled rows are a random sample, and so may measure accuracy and shares.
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
