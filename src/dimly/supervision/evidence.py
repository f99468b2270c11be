"""Turn a `Supervision` into `Evidence`, whose rows and classes are fixed, ready to be compiled into an objective."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeVar

import numpy as np

from dimly import limits
from dimly.arrays import Array, Label, digest
from dimly.errors import DimlyError, classes_option, format_list, python_or_cli, short_repr
from dimly.estimation.sample import Sample
from dimly.findings import Finding
from dimly.supervision.classes import sorted_classes
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups
from dimly.supervision.roles import Exact, PseudoLabels
from dimly.supervision.source import Source, SourceParameters, Unlabelled
from dimly.supervision.voted import Voted

Role = TypeVar("Role", bound=Source)


@dataclass(frozen=True, eq=False)
class Evidence:
    """Uniquely named sources about the same rows, all aligned to one list of classes."""

    n_rows: int
    classes: tuple[Label, ...]
    sources: tuple[Source, ...]
    # The classes from lowest to highest. It is empty if they are not ordered.
    order: tuple[Label, ...] = ()
    # The index of the catch-all class, for rows that belong to none of the others.
    other: int | None = None

    def with_class_order(self, order: tuple[Label, ...]) -> "Evidence":
        """Return the evidence with its classes ordered as in `order`, and give each source the classes' ranks."""
        ranks = [order.index(label) for label in self.classes]
        return replace(
            self.with_sources(source.with_parameters({"ranks": ranks}) for source in self.sources), order=order
        )

    def of(self, role: type[Role]) -> list[Role]:
        """Return the sources that are instances of `role`."""
        return [source for source in self.sources if isinstance(source, role)]

    @property
    def observed(self) -> list[Source]:
        """The sources whose statements can be held out: all except a balance and unlabelled rows."""
        return [source for source in self.sources if source.is_observed and not source.is_balance]

    @property
    def weak(self) -> list[Source]:
        """The observed sources other than exact labels."""
        return [source for source in self.observed if not isinstance(source, Exact)]

    @property
    def has_only_pseudo_labels(self) -> bool:
        """Whether there are weak sources and all of them give pseudo-labels (rules, keywords or descriptions)."""
        return 0 < len(self.of(PseudoLabels)) == len(self.weak)

    @property
    def has_balance(self) -> bool:
        """Whether a source states the class shares of the whole population."""
        return any(source.is_balance for source in self.sources)

    def covered(self, sources: Iterable[Source] | None = None) -> Array:
        """Return a mask of the rows that are in any statement of `sources`, by default the observed sources."""
        mask = np.zeros(self.n_rows, dtype=bool)
        for source in self.observed if sources is None else sources:
            mask[source.membership(self.n_rows).indices] = True
        return mask

    def exact_labels(self, random_only: bool = False) -> Array:
        """Return each row's class index from the exact labels, or -1 where it has none.

        Labels of weight 0 are ignored. With `random_only`, so are sources that are not a uniform random sample.
        """
        known = np.full(self.n_rows, -1)
        for source in self.of(Exact):
            if source.is_random_sample or not random_only:
                counted = source.weights > 0
                known[np.asarray(source.rows)[counted]] = np.asarray(source.strata())[counted]
        return known

    def n_votes(self) -> Array:
        """Return the number of answers from voters and rules on each row."""
        total = np.zeros(self.n_rows)
        for source in self.of(Voted):
            total[source.rows] += source.ballots.sum(axis=1)
        return total

    def tally(self, rows: Array) -> Array:
        """Return the vote counts of `rows`, summed over all sources, with shape (len(rows), classes)."""
        tallies = (
            source.membership(self.n_rows).T.tocsr()[rows] @ source.tally() for source in self.of(Voted) if len(source)
        )
        return np.asarray(sum(tallies, np.zeros((len(rows), len(self.classes)))))

    @property
    def has_mostly_single_votes(self) -> bool:
        """Whether at least half of the rows with a vote have only one, so that agreement cannot show reliability."""
        return bool(2 * np.count_nonzero((n_votes := self.n_votes()) > 1) <= np.count_nonzero(n_votes))

    @property
    def sample(self) -> Sample:
        """The exact labels as a `Sample` of one round, with each labelled row's inclusion probability.

        A random sample has the sampling rate of its batch. Stated probabilities are used only if there is no random
        sample. Other labels get probability 0, as rows that were known before the round.
        """
        is_known, is_drawn = self.exact_labels() >= 0, self.exact_labels(random_only=True) >= 0
        cohort = np.max(
            [np.zeros(self.n_rows, dtype=int), *(source.batch_of(self.n_rows) for source in self.of(Exact))], axis=0
        )
        sampling_rates = np.bincount(cohort, is_drawn) / np.maximum(np.bincount(cohort, is_drawn | ~is_known), 1)
        rows, chance, stated = np.flatnonzero(is_known), is_drawn * sampling_rates[cohort], None
        for source in (source for source in self.of(Exact) if source.chance is not None and not is_drawn.any()):
            stated = source.chances_of(self.n_rows)
            # Rows that could not be drawn form a cohort of their own.
            chance[source.rows], cohort[stated == 0] = source.chance, len(sampling_rates)
        return replace(Sample.of(rows, chance[rows], self.n_rows), cohort=cohort, stated_chances=stated)

    def without_weak_sources(self) -> "Evidence":
        """Return the evidence without its weak sources: exact labels, any balance and unlabelled rows remain."""
        return self.with_sources(source for source in self.sources if source not in self.weak)

    def without_labels_of(self, rows: Array) -> "Evidence":
        """Return the evidence without the exact labels on `rows`."""
        return self.with_sources(
            source.select(np.flatnonzero(~np.isin(np.asarray(source.rows), rows)))
            if isinstance(source, Exact)
            else source
            for source in self.sources
        )

    @property
    def labels_reflect_class_shares(self) -> bool:
        """Whether at least half of the exact labels are on rows chosen regardless of class: at random or in review.

        Only then may the exact labels be used to fit a bias for each class.
        """
        is_unbiased = self.covered(source for source in self.of(Exact) if source.is_random_sample or source.is_final)
        return bool(2 * is_unbiased.sum() >= np.sum(self.exact_labels() >= 0))

    @property
    def class_share_sources(self) -> list[Source]:
        """The observed sources that are informative about the class shares.

        Pseudo-labels, pairs and exact labels that are not a random sample are left out.
        """
        return [
            source
            for source in self.observed
            if (source.is_random_sample if isinstance(source, Exact) else source.shows_shares)
        ]

    def for_testing(self, whole: "Evidence | None" = None) -> "Evidence":
        """Return the evidence on which to score a model: the observed sources, preferably without pseudo-labels.

        Rules reward a model for memorising their keywords, so pseudo-label sources are kept only if there is nothing
        else. For a fold, pass the full evidence as `whole`, so that all folds decide this alike.
        """
        has_others = any(len(source) for source in (whole or self).observed if not isinstance(source, PseudoLabels))
        return self.with_sources(
            source for source in self.observed if not (has_others and isinstance(source, PseudoLabels))
        )

    def unlabelled_source(self) -> Unlabelled:
        """Return an `Unlabelled` source of the rows that are in no statement, apart from a balance."""
        is_covered = self.covered(source for source in self.sources if not source.is_balance)
        return Unlabelled(name="", classes=self.classes, rows=np.flatnonzero(~is_covered))

    def findings(self) -> list[Finding]:
        """Return the findings of all non-empty sources: their assumptions, warnings and remarks."""
        observed = [source for source in self.observed if len(source)]
        sources = filter(len, self.sources)
        return [finding for source in sources for finding in source.findings(observed, self.has_balance)]

    def indistinguishable_classes(self) -> list[list[Label]]:
        """Return the groups of classes that every statement treats alike, so that swapping them fits equally well."""
        tables = [table for source in self.sources for table in source.class_signatures()]
        by_signature = defaultdict(list)
        for k, label in enumerate(self.classes):
            columns = b"".join(np.nan_to_num(table[:, k].astype(float), nan=-1e300).tobytes() for table in tables)
            by_signature[hashlib.sha256(columns).digest()].append(label)
        return [labels for labels in by_signature.values() if len(labels) > 1]

    def with_parameters(self, by_name: Mapping[str, SourceParameters]) -> "Evidence":
        """Return the evidence with each source given the fitted parameters under its name in `by_name`."""
        return self.with_sources(source.with_parameters(by_name.get(str(source.name), {})) for source in self.sources)

    def with_sources(self, sources: Iterable[Source]) -> "Evidence":
        """Return evidence with the same rows and classes, but with `sources` as its sources."""
        return replace(self, sources=tuple(sources))

    def take(self, rows: Array) -> "Evidence":
        """Return the evidence about `rows`, renumbered from 0. Raise DimlyError if the selection splits a group."""
        return replace(self, n_rows=len(rows), sources=tuple(source.take(rows, self.n_rows) for source in self.sources))


def classes_of(y: Supervision, other: Label | None = None) -> tuple[Label, ...]:
    """Return the sorted union of the classes that the sources name, plus the class `other` if given."""
    where, class_lists = " + ".join(source.where for source in y.sources), [source.classes for source in y.sources]
    if other is not None:
        where, class_lists = f"{where} and other={short_repr(other)}", [*class_lists, (other,)]
    return sorted_classes((label for classes in class_lists for label in classes), where)


def resolve_evidence(
    y: Supervision, n_rows: int, classes: Sequence[Label] | None = None, other: Label | None = None
) -> Evidence:
    """Validate `y` against the number of rows, and return it as `Evidence` with every source aligned to the classes.

    The classes are the sorted union of the sources' classes, unless `classes` gives those of a fitted model. `other` is
    the class for rows that fit none of the rest.
    """
    if y.n_rows is not None and y.n_rows != n_rows:
        raise DimlyError(
            f"X has {n_rows:,} rows, but the supervision has {y.n_rows:,}: inconsistent numbers of samples. "
            "Give it a value for each row of X, with None where nothing is known."
        )
    named_classes = classes_of(y, other)
    classes = named_classes if classes is None else tuple(classes)
    unknown = [label for label in named_classes if label not in classes]
    if unknown:
        raise DimlyError(
            f"The supervision names {format_list(unknown)}, but the model's classes are {format_list(classes)}. "
            f"Correct the names, or declare every class with {classes_option()} before fitting."
        )
    if len(classes) < 2:
        too_few = f"only one class ({format_list(classes)})" if classes else "no class"
        raise DimlyError(
            f"The supervision names {too_few}. Label a second class, or declare it with {classes_option()} "
            f"or negative=. With no labels at all, use {python_or_cli('dimly.WeakClustering', 'dimly cluster')}."
        )
    limits.check("Rows times classes", n_rows * len(classes), limits.ROWS_TIMES_CLASSES, "Fit on a sample.")
    if other is None:
        sources = [source.aligned(classes) for source in y.named_sources()]
    else:
        rows = np.concatenate(
            [np.zeros(0, dtype=int), *(source.rows for source in y.sources if source.rows is not None)]
        )
        is_shared = np.bincount(rows, minlength=n_rows) > 1
        sources = [source.aligned_with_other(classes, other, is_shared) for source in y.named_sources()]
    # Sort by content, so that the result does not depend on the order in which the sources were added.
    sources = sorted(sources, key=fingerprint) if len(sources) > 1 else sources
    return Evidence(n_rows, classes, tuple(sources), other=None if other is None else classes.index(other))


def fingerprint(source: Source) -> tuple[str, str]:
    """Return a sort key made of a source's kind and a hash of its numeric content, regardless of its name."""
    values = (getattr(source, field.name) for field in fields(source))
    return source.kind, digest(value.membership if isinstance(value, Groups) else value for value in values)
