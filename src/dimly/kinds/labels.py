"""Define the sources of exact labels, noisy labels and unlabelled rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array, Label, first_true, softmax
from dimly.errors import DimlyError, RowError, classes_option, format_list, short_repr, warn
from dimly.estimation import Sample
from dimly.findings import Finding
from dimly.kinds.class_sets import ClassSets
from dimly.kinds.votes import NoisyLabels, Votes
from dimly.supervision.classes import Classes, Vocabulary, masks_of, read_flags
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence
from dimly.supervision.inputs import as_column, as_float_array, class_columns, common_index, pandas_index
from dimly.supervision.options import build_supervision, source_description
from dimly.supervision.roles import Exact, Forecastable, RowLikelihood
from dimly.supervision.source import Beliefs, FittedSource, Source, SourceParameters, Unlabelled

# The relative error allowed in the total that inclusion probabilities imply, for rounding and unanswered rows.
_TOTAL_TOLERANCE = 0.15
# The `kind` of the sources that hold a reviewer's answers. A user cannot leave these sources out.
REVIEW_KIND = "answers"


@dataclass(frozen=True, eq=False, kw_only=True)
class Labels(ClassSets, Exact, Forecastable):
    """A source of exact labels, held as sets of one class each.

    If a fit finds that the labelled rows are not a random sample, `unlike_the_rest` describes how they differ from the
    other rows.
    """

    unlike_the_rest: str = ""

    per_statement = ("answer", "chance")

    def with_parameters(self, numbers: SourceParameters) -> Self:
        """Return the source marked as not a random sample, if `numbers` says how its rows differ from the rest."""
        difference = numbers.get("unlike_the_rest")
        return replace(self, is_random_sample=False, unlike_the_rest=difference) if difference else self

    def fitted_state(self, channel: Any) -> FittedSource:
        """Return how the labelled rows differ from the rest, if they do, for the model to store."""
        return FittedSource({"unlike_the_rest": self.unlike_the_rest} if self.unlike_the_rest else {})

    def take(self, rows: Array, n_rows: int) -> Self:
        """Return the labels of `rows`, together with those rows' inclusion probabilities and batch numbers."""
        return replace(
            super().take(rows, n_rows),
            stated_chances=None if self.stated_chances is None else self.chances_of(n_rows)[rows],
            batch=None if self.batch is None else self.batch_of(n_rows)[rows],
        )

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        """Yield a warning if the rows are not a random sample, and the assumption that the labels are right."""
        if self.unlike_the_rest:
            text = (
                f"The rows of {short_repr(self.name)} are not a random sample: they {self.unlike_the_rest}. So they "
                "are used for training, but not to measure accuracy. If you know each row's sampling probability, "
                "give it as --chance COL, or chance= in Python."
            )
            yield Finding("not_random", text, self.name, warns=True)
        sampling = ", and their rows are a random sample" if self.is_random_sample else ""
        if self.chance is not None or (self.is_final and self.is_random_sample):
            sampling = ", and their rows were drawn with known probabilities"
        yield self.assumption_finding(f"the labels in {short_repr(self.name)} are right{sampling}.")

    def report_probabilities(self, beliefs: Beliefs) -> tuple[Array, Array]:
        """Return the out-of-fold probability of each class on each labelled row, and whether it is the label."""
        return softmax(beliefs.out_of_fold[:, self.rows]).T.ravel(), self.class_masks().ravel()


def reviewed_labels(values: Array, name: str, representative: bool, classes: Classes = None) -> Supervision:
    """Create a source of exact labels from a reviewer's answers, which are final."""
    (source,) = labels(values, name=name, representative=representative, classes=classes).sources
    assert isinstance(source, Labels)
    return Supervision((replace(source, kind=REVIEW_KIND, is_final=True),), len(values))


def without_contradicted(source: Source, answers: Array, classes: tuple[Any, ...]) -> Source:
    """Return the source without the hard constraints that a reviewer's answer contradicts, and warn of any.

    `answers` holds each row's index in `classes`, or -1 where it has no answer. Votes and other sources that cannot
    rule a class out are returned unchanged.
    """
    masks = source.aligned(classes).class_masks()
    if masks is None or not (isinstance(source, RowLikelihood) and source.can_contradict):
        return source
    wrong = (answers[source.rows] >= 0) & ~masks[np.arange(len(source)), answers[source.rows]]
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
    """Create a source that gives each row's class, as an exact or a noisy label.

    Parameters
    ----------
    values : A class for each row. None, NaN and "" mark an unlabelled row.
    noise : The share of labels that are wrong, a confusion matrix of probabilities (rows are true classes, columns are
        given labels), or "estimate" to learn that matrix.
    missing : A further value that marks no label, such as -1.
    representative : Whether the labelled rows are a random sample, and so may measure accuracy and shares. The fit
        tests that, and does not measure with rows that differ from the others.
    chance : For a stratified or targeted sample, each row's probability of having been checked. The checks say
        nothing about rows with 0.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.labels(["cat", None, "dog"], noise=0.1)
    Supervision(3 rows; labels: 2 rows)
    """
    vocabulary = Vocabulary(source_description("labels", name), classes, missing)
    codes, answers = vocabulary.read(as_column(values, vocabulary.where), sets=False)
    source_classes = vocabulary.classes(label for answer in answers for label in answer)
    vocabulary.warn_if_minus_one_is_a_class(source_classes)
    rows = np.flatnonzero(codes >= 0)
    source: Source
    if chance is not None and (noise is not None or not representative):
        raise DimlyError(
            f"{vocabulary.where}: chances apply only to exact labels on sampled rows, not to noisy or picked labels. "
            "Remove them."
        )
    if noise is None or (isinstance(noise, Real) and noise == 0):
        masks = masks_of(answers, source_classes)
        source = Labels(
            kind="labels",
            name=name,
            classes=source_classes,
            rows=rows,
            answer=codes[rows],
            masks=masks,
            is_random_sample=bool(representative),
        )
        if chance is not None:
            common_index(pandas_index(values), pandas_index(chance), f"{source.where} and its chance")
            source = _with_chances(source, chance, len(codes))
    else:
        source_classes, channel = _read_noise(noise, source_classes, vocabulary)
        ballots = (np.ones(len(rows)), codes[rows], np.arange(len(rows) + 1))
        build: Any = Votes if channel is None else partial(NoisyLabels, noise=channel)
        source = build(
            kind="labels",
            name=name,
            classes=source_classes,
            rows=rows,
            ballots=sparse.csr_array(ballots, shape=(len(rows), len(answers))),
            ballot_annotator=np.zeros(len(answers), dtype=int),
            ballot_mask=masks_of(answers, source_classes),
            annotators=(None,),
        )
    return build_supervision(source, len(codes), pandas_index(values), weight, loss)


def _with_chances(source: Labels, chance: Any, n_rows: int) -> Labels:
    """Validate the rows' inclusion probabilities, and return the labels with them attached.

    Raise DimlyError if a probability is missing or out of range, or if together they do not match the number of checked
    rows.
    """
    where = f"{source.where}: chance"
    values = pd.Series([chance] * n_rows) if np.isscalar(chance) else as_column(chance, where).replace("", None)
    if len(values) != n_rows:
        raise DimlyError(f"{where} has {len(values):,} values. Give one for each of the {n_rows:,} rows.")
    chances = pd.to_numeric(values, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    is_checked, is_empty = np.isin(np.arange(n_rows), np.asarray(source.rows)), values.isna().to_numpy()
    # The chances may be given for the checked rows alone.
    is_needed = is_checked | np.any(~is_checked & (chances > 0))
    problems = {
        "is missing. Give its probability of being checked, or 0 if it could not be": is_needed & is_empty,
        "is {}. Give a probability from 0 to 1, not a weight": ~(is_empty | ((chances >= 0) & (chances <= 1))),
        "is 0, but the row has a label. Correct it, or give such rows as picked labels": is_checked & (chances == 0),
    }
    for problem, wrong in problems.items():
        if wrong.any():
            value = short_repr(values.iloc[first_true(wrong)]).replace("{", "(").replace("}", ")")
            raise RowError(f"{source.where}, {{row}}: its chance {problem.format(value)}.", first_true(wrong))
    checked_chances = chances[is_checked]
    # Compare a total that the chances imply with the actual one. With chances for the checked rows only, that is the
    # Horvitz-Thompson estimate of the number of rows. With chances for all rows, it is the expected number of checks.
    if is_empty.any():
        n_eligible = np.sum(chances != 0)
        implied, actual, variance, unit = (
            np.sum(1 / checked_chances),
            n_eligible,
            np.sum((1 - checked_chances) / checked_chances**2),
            "rows in all",
        )
    else:
        implied, actual, variance, unit = chances.sum(), len(checked_chances), chances @ (1 - chances), "checked rows"
    if abs(implied - actual) > 4 * np.sqrt(variance) + _TOTAL_TOLERANCE * actual + 1:
        raise DimlyError(
            f"{source.where}: the chances imply about {implied:,.0f} {unit}, but there are {actual:,}. Give every "
            "row its chance: 0.05 where 20 of 400 rows were checked, and 0 where none could be."
        )
    return replace(source, is_random_sample=False, chance=chances[source.rows], stated_chances=chances)


def as_supervision(y: Any) -> Supervision:
    """Return `y` as a `Supervision`, reading a plain column as exact labels."""
    return y if isinstance(y, Supervision) else labels(y)


def _read_noise(
    noise: Any, source_classes: tuple[Label, ...], vocabulary: Vocabulary
) -> tuple[tuple[Label, ...], float | Array | None]:
    """Parse the `noise` argument, and return the source's classes and a noise rate, a confusion matrix or None.

    None stands for "estimate". The matrix has true classes in its rows and given labels in its columns, and may add
    classes that no label names.
    """
    where = f"{vocabulary.where}: noise"
    if isinstance(noise, str) and noise == "estimate":
        return source_classes, None
    if np.isscalar(noise):
        if isinstance(noise, Real) and 0 < float(noise) < 1:
            return source_classes, float(noise)
        raise DimlyError(f"{where}={short_repr(noise)}. Give a rate from 0 to 1, a confusion matrix, or 'estimate'.")
    if isinstance(noise, Mapping):
        noise = pd.DataFrame(list(noise.values()), index=list(noise)).fillna(0)
    if not isinstance(noise, pd.DataFrame):
        order = vocabulary.declared or list(source_classes)
        if np.shape(np.asarray(noise, dtype=object)) != (len(order), len(order)):
            raise DimlyError(
                f"{where} must have a row and a column for each of {format_list(order)}. "
                f"If the table has further classes, list them all with {classes_option()}."
            )
        noise = pd.DataFrame(noise, index=order, columns=order)
    true_classes = [vocabulary.label(label) for label in noise.index]
    given_classes, frame = class_columns(noise, vocabulary)
    if sorted(map(str, true_classes)) != sorted(map(str, given_classes)) or not set(source_classes) <= set(
        given_classes
    ):
        raise DimlyError(
            f"{where} needs one row and one column for each of "
            f"{format_list(dict.fromkeys(source_classes + given_classes))}."
        )
    table = as_float_array(frame.set_axis(true_classes).loc[list(given_classes)], where)
    wrong = ~((table >= 0).all(axis=1) & (np.abs(table.sum(axis=1) - 1) < 0.011))
    if wrong.any():
        raise DimlyError(
            f"{where}: the row of true class {short_repr(given_classes[first_true(wrong)])} is not a distribution. "
            "Rows are true classes and columns are given labels, so each row must sum to 1."
        )
    for label in source_classes:
        if not table[:, given_classes.index(label)].any():
            raise DimlyError(f"{where} says that the label {short_repr(label)} is never given. Correct its column.")
    return given_classes, table / table.sum(axis=1, keepdims=True)


def unlabelled(
    mask: Any, *, name: str | None = None, classes: Classes = None, weight: Any = None, loss: Any = None
) -> Supervision:
    """Create a source that marks rows as unlabelled. It is needed only to give them their own weight or loss.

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
    vocabulary = Vocabulary(source_description("unlabelled", name), classes)
    marks = read_flags(as_column(mask, vocabulary.where), vocabulary.where)
    source = Unlabelled(name=name, classes=vocabulary.classes([]), rows=np.flatnonzero(marks == 1))
    return build_supervision(source, len(marks), pandas_index(mask), weight, loss)


def sample_of_checks(y: Any, evidence: Evidence) -> Sample:
    """Return the `Sample` that describes how the exact labels were drawn.

    Labels that a fit has found not to be a random sample count as picked, with inclusion probability 0.
    """
    sample = (y.sample if isinstance(y, Supervision) else None) or evidence.sample
    picked = evidence.covered(source for source in evidence.of(Labels) if source.unlike_the_rest)
    return sample.with_picked(np.flatnonzero(picked))
