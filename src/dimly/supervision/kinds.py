"""The kinds of source. Every constructor produces one of these."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dimly import limits
from dimly.arrays import Array, Label, first
from dimly.errors import DimlyError, listed, warn
from dimly.supervision.classes import widen
from dimly.supervision.inputs import rounding_tolerance
from dimly.supervision.source import Source


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassSets(Source):
    """Each row's class is among `masks[answer]`: exact, candidate, excluded and coarse labels."""

    answer: Array
    masks: Array
    allows_other_classes: bool = False

    per_statement = ("answer",)

    def aligned(self, classes: Sequence[Label]) -> Self:
        masks = widen(self.masks, self.classes, classes, self.allows_other_classes)
        empty = masks.sum(axis=1)[self.answer] == 0
        if empty.any():
            raise self.refusal(
                first(empty),
                f"it rules out every class ({listed(classes)}). "
                "Correct it, or declare the class that remains with classes=[...].",
            )
        return replace(self, classes=tuple(classes), masks=masks)


@dataclass(frozen=True, eq=False, kw_only=True)
class Votes(Source):
    """Answers that may be wrong: annotators' votes, and noisy labels. A statement is all of a row's votes.

    A ballot is one annotator giving one answer. `ballots` counts them: a sparse matrix of
    statements by ballots. `noise` is a known flip rate or true-by-given table, or None to learn it.
    """

    ballots: Any
    ballot_annotator: Array
    ballot_mask: Array
    annotators: tuple[Any, ...]
    noise: float | Array | None = None

    per_statement = ("ballots",)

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


@dataclass(frozen=True, eq=False, kw_only=True)
class Positives(Source):
    """A random sample of the positive rows is flagged. `rate` is the chance of that, where a prior fixes it."""

    flagged: Array
    positive: Label
    prior: float | None
    rate: float | None

    per_statement = ("flagged",)


@dataclass(frozen=True, eq=False, kw_only=True)
class Bounds(Source):
    """Bounds on the mean probabilities of a row, a group or everyone: soft labels, intervals and balance.

    An unreported bound is NaN until the source is aligned.
    """

    lower: Array
    upper: Array

    per_statement = ("lower", "upper")

    def aligned(self, classes: Sequence[Label]) -> Self:
        lower = np.nan_to_num(widen(self.lower, self.classes, classes, np.nan), nan=0.0)
        upper = np.nan_to_num(widen(self.upper, self.classes, classes, np.nan), nan=1.0)
        lower, upper = _within_simplex(self, lower, upper)
        return replace(self, classes=tuple(classes), lower=lower, upper=upper)


@dataclass(frozen=True, eq=False, kw_only=True)
class Counts(Source):
    """Each group's class counts, with NaN for an unreported class. Shares are held as counts too."""

    counts: Array
    noise_sd: Array
    sample_size: Array | None = None
    # The correlation between members that a fit has found, beyond what their features explain.
    spread: float = 0.0

    per_statement = ("counts", "noise_sd", "sample_size")

    def aligned(self, classes: Sequence[Label]) -> Self:
        counts, sizes = widen(self.counts, self.classes, classes, np.nan), self.sizes
        if self.kind == "proportions":
            shares = counts / sizes[:, None]
            lower, _ = _within_simplex(self, np.nan_to_num(shares, nan=0.0), np.nan_to_num(shares, nan=1.0))
            counts = np.where(np.isnan(counts), np.nan, lower * sizes[:, None])
            if self.sample_size is None:
                counts = _whole_where_rounded(counts, sizes)
        else:
            counts = self._matched_to_sizes(counts)
        return replace(self, classes=tuple(classes), counts=counts)

    def _matched_to_sizes(self, counts: Array) -> Array:
        sizes, totals, complete = self.sizes, np.nansum(counts, axis=1), ~np.isnan(counts).any(axis=1)
        # Whole counts of whole people have no rounding to forgive.
        whole = (np.nan_to_num(counts) % 1 == 0).all(axis=1) & (np.abs(sizes - np.round(sizes)) < 1e-6)
        slack = np.where(whole, 1e-6, np.minimum(0.5 * counts.shape[1], 0.02 * sizes))
        slack = slack + 8 * self.noise_sd * np.sqrt(counts.shape[1])
        wrong = (totals > sizes + slack) | (complete & (totals < sizes - slack))
        if wrong.any():
            i, reported = first(wrong), self.classes
            raise self.refusal(
                i,
                f"the counts of {listed(reported)} sum to {totals[i]:.10g}, but the group has "
                f"{sizes[i]:.10g} rows or people. "
                "Pass totals= if the rows are only a sample of those counted, noise_sd= if the counts are "
                "noisy, or add the class that is left out (such as those who did not vote).",
            )
        rounded = (self.noise_sd == 0) & (complete | (totals > sizes))
        scale = np.divide(sizes, totals, out=np.ones(len(self)), where=rounded)
        if np.any(np.abs(scale - 1) > 1e-4):
            warn(f"{self.where}: counts that miss their group's size by rounding are scaled to match it.")
        return np.asarray(counts * scale[:, None])


@dataclass(frozen=True, eq=False, kw_only=True)
class Presence(Source):
    """Whether a test found each class in each group: 1, 0, or NaN where it did not look.

    `dependence` is None until it has been chosen on held-out bags.
    """

    found: Array
    sensitivity: Array
    specificity: Array
    dependence: float | None

    per_statement = ("found", "sensitivity", "specificity")

    def aligned(self, classes: Sequence[Label]) -> Self:
        found = widen(self.found, self.classes, classes, np.nan)
        crowded = ((found == 1).sum(axis=1) > np.ceil(self.sizes - 1e-9)) & (self.specificity == 1)
        if crowded.any():
            raise self.refusal(first(crowded), "it has fewer rows than classes found. Correct it, or set specificity=.")
        nothing = (found == 0).all(axis=1) & (self.sensitivity == 1)
        if nothing.any():
            raise self.refusal(
                first(nothing), "no class at all was found in it. Declare a background class with classes=[...]."
            )
        return replace(self, classes=tuple(classes), found=found)


@dataclass(frozen=True, eq=False, kw_only=True)
class Allowed(Source):
    """The paper's general form. Each of `sets` lists its classes as `order` does."""

    sets: Array
    order: tuple[Label, ...]

    per_statement = ("sets",)

    def aligned(self, classes: Sequence[Label]) -> Self:
        absent = [label for label in classes if label not in self.order]
        if absent:
            raise DimlyError(f"{self.where}: its sets lack {listed(absent)}. Give them, and classes=, every class.")
        return replace(self, classes=tuple(classes))


@dataclass(frozen=True, eq=False, kw_only=True)
class Unlabelled(Source):
    """Rows of which nothing is said, with their own weight or loss."""


def _within_simplex(source: Source, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Bounds that hold a distribution. A total that is off by more than rounding is refused."""
    least, most = lower.sum(axis=1), upper.sum(axis=1)
    tolerance = rounding_tolerance(lower.shape[1])
    wrong = (least > 1 + tolerance) | (most < 1 - tolerance)
    if wrong.any():
        i = first(wrong)
        if least[i] > 1:
            raise source.refusal(i, f"the shares sum to {least[i]:.4g}, more than 1. Give fractions of the whole.")
        raise source.refusal(
            i,
            f"the shares sum to {most[i]:.4g}, less than 1. "
            "Correct them, or declare the class that has the rest with classes=[...].",
        )
    total = np.where(least > 1, least, np.minimum(most, 1))[:, None]
    if np.any(np.abs(total - 1) > 1e-4):
        warn(f"{source.where}: shares that miss a total of 1 by rounding are scaled to match it.")
    return lower / total, np.minimum(np.where(upper == 1, 1, upper / total), 1)


def _whole_where_rounded(counts: Array, sizes: Array) -> Array:
    """Counts from rounded shares, made whole again: 33% of three rows is one row."""
    whole = np.round(counts)
    near = ~(np.abs(counts - whole) > np.minimum(0.006 * sizes, 0.25)[:, None]).any(axis=1)
    spare = sizes - np.nansum(whole, axis=1)
    fits = np.where(np.isnan(counts).any(axis=1), spare >= 0, spare == 0)
    return np.where((near & fits)[:, None], whole, counts)
