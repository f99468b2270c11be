"""`Evidence`: supervision whose rows and classes are settled, ready to be compiled."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeVar

import numpy as np

from dimly import limits
from dimly.arrays import Array, Label, digest
from dimly.errors import DimlyError, classes_option, listed, shown, worded
from dimly.estimation.sample import Sample
from dimly.findings import Finding
from dimly.supervision.classes import sorted_classes
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups
from dimly.supervision.roles import Exact, PseudoLabels
from dimly.supervision.source import Facts, Source, Unlabelled
from dimly.supervision.voted import Voted

Role = TypeVar("Role", bound=Source)


@dataclass(frozen=True, eq=False)
class Evidence:
    """Named sources over the same rows, each with a column for every class."""

    n_rows: int
    classes: tuple[Label, ...]
    sources: tuple[Source, ...]
    order: tuple[Label, ...] = ()
    # The number of the class of rows that belong to none of the others.
    other: int | None = None

    def ordered(self, order: tuple[Label, ...]) -> "Evidence":
        ranks = [order.index(label) for label in self.classes]
        return replace(self.with_sources(source.having({"ranks": ranks}) for source in self.sources), order=order)

    def of(self, role: type[Role]) -> list[Role]:
        return [source for source in self.sources if isinstance(source, role)]

    @property
    def observed(self) -> list[Source]:
        """The sources whose statements can be held out: all but a balance and unlabelled rows."""
        return [one for one in self.sources if one.is_observed and not one.is_balance]

    @property
    def weak(self) -> list[Source]:
        return [one for one in self.observed if not isinstance(one, Exact)]

    @property
    def has_only_rules(self) -> bool:
        """Whether there are weak sources, and all of them give pseudo-labels."""
        return 0 < len(self.of(PseudoLabels)) == len(self.weak)

    @property
    def has_balance(self) -> bool:
        return any(source.is_balance for source in self.sources)

    def covered(self, sources: Iterable[Source] | None = None) -> Array:
        """Which rows are in a statement of these sources; by default, of the observed ones."""
        mask = np.zeros(self.n_rows, dtype=bool)
        for source in self.observed if sources is None else sources:
            mask[source.membership(self.n_rows).indices] = True
        return mask

    def exact_labels(self, random_only: bool = False) -> Array:
        """The number of each row's class where it is known, and otherwise -1."""
        known = np.full(self.n_rows, -1)
        for source in self.of(Exact):
            if source.is_random_sample or not random_only:
                counted = source.weights > 0
                known[np.asarray(source.rows)[counted]] = np.asarray(source.strata())[counted]
        return known

    def n_votes(self) -> Array:
        """How many voters and rules answer for each row."""
        total = np.zeros(self.n_rows)
        for source in self.of(Voted):
            total[source.rows] += source.ballots.sum(axis=1)
        return total

    def tally(self, rows: Array) -> Array:
        """All the sources' votes on these rows, by row and class."""
        tallies = (one.membership(self.n_rows).T.tocsr()[rows] @ one.tally() for one in self.of(Voted) if len(one))
        return np.asarray(sum(tallies, np.zeros((len(rows), len(self.classes)))))

    @property
    def has_lone_votes(self) -> bool:
        """Whether most rows with a vote have no other, so that agreement cannot show how reliable a voter is."""
        return bool(2 * np.count_nonzero((n_votes := self.n_votes()) > 1) <= np.count_nonzero(n_votes))

    @property
    def sample(self) -> Sample:
        """The exact labels as one round. Those that are no sample were known before it."""
        is_known, is_drawn = self.exact_labels() >= 0, self.exact_labels(random_only=True) >= 0
        cohort = np.max(
            [np.zeros(self.n_rows, dtype=int), *(one.batch_of(self.n_rows) for one in self.of(Exact))], axis=0
        )
        shares = np.bincount(cohort, is_drawn) / np.maximum(np.bincount(cohort, is_drawn | ~is_known), 1)
        rows, chance, stated = np.flatnonzero(is_known), is_drawn * shares[cohort], None
        for source in (one for one in self.of(Exact) if one.chance is not None and not is_drawn.any()):
            stated = source.chances_of(self.n_rows)
            chance[source.rows], cohort[stated == 0] = source.chance, len(shares)
        return replace(Sample.of(rows, chance[rows], self.n_rows), cohort=cohort, stated_chances=stated)

    def only_exact(self) -> "Evidence":
        return self.with_sources(one for one in self.sources if one not in self.weak)

    def without_labels_of(self, rows: Array) -> "Evidence":
        return self.with_sources(
            one.select(np.flatnonzero(~np.isin(np.asarray(one.rows), rows))) if isinstance(one, Exact) else one
            for one in self.sources
        )

    @property
    def labels_show_shares(self) -> bool:
        """Whether most exact labels are on rows that were chosen blind to their class: at random, or by a review.

        Only then may they set a bias for each class.
        """
        blind = self.covered(one for one in self.of(Exact) if one.is_random_sample or one.is_final)
        return bool(2 * blind.sum() >= np.sum(self.exact_labels() >= 0))

    @property
    def showing_shares(self) -> list[Source]:
        """Rules, pairs and picked labels say nothing of the classes' shares."""
        return [one for one in self.observed if (one.is_random_sample if isinstance(one, Exact) else one.shows_shares)]

    def for_testing(self, whole: "Evidence | None" = None) -> "Evidence":
        """The statements that test a model. Rules reward it for memorising their keywords, so they come last.

        A fold is tested as the `whole` that it is part of.
        """
        has_others = any(len(one) for one in (whole or self).observed if not isinstance(one, PseudoLabels))
        return self.with_sources(one for one in self.observed if not (has_others and isinstance(one, PseudoLabels)))

    def silent_rows(self) -> Unlabelled:
        """The rows that no source names."""
        named = self.covered(source for source in self.sources if not source.is_balance)
        return Unlabelled(name="", classes=self.classes, rows=np.flatnonzero(~named))

    def findings(self) -> list[Finding]:
        observed = [one for one in self.observed if len(one)]
        sources = filter(len, self.sources)
        return [finding for source in sources for finding in source.findings(observed, self.has_balance)]

    def indistinguishable_classes(self) -> list[list[Label]]:
        """Return the groups of classes that every statement treats alike, so that swapping them fits equally well."""
        tables = [table for source in self.sources for table in source.by_class()]
        alike = defaultdict(list)
        for k, label in enumerate(self.classes):
            columns = b"".join(np.nan_to_num(table[:, k].astype(float), nan=-1e300).tobytes() for table in tables)
            alike[hashlib.sha256(columns).digest()].append(label)
        return [labels for labels in alike.values() if len(labels) > 1]

    def having(self, facts: Mapping[str, Facts]) -> "Evidence":
        """Each source with the numbers under its name."""
        return self.with_sources(source.having(facts.get(str(source.name), {})) for source in self.sources)

    def with_sources(self, sources: Iterable[Source]) -> "Evidence":
        return replace(self, sources=tuple(sources))

    def take(self, rows: Array) -> "Evidence":
        return replace(self, n_rows=len(rows), sources=tuple(one.take(rows, self.n_rows) for one in self.sources))


def classes_of(y: Supervision, other: Label | None = None) -> tuple[Label, ...]:
    where, named = " + ".join(source.where for source in y.sources), [one.classes for one in y.sources]
    if other is not None:
        where, named = f"{where} and other={shown(other)}", [*named, (other,)]
    return sorted_classes((label for classes in named for label in classes), where)


def resolve(
    y: Supervision, n_rows: int, classes: Sequence[Label] | None = None, other: Label | None = None
) -> Evidence:
    """Settle the rows and classes: the sources' sorted union, or those of a model that is being scored."""
    if y.n_rows is not None and y.n_rows != n_rows:
        raise DimlyError(
            f"X has {n_rows:,} rows, but the supervision has {y.n_rows:,}: inconsistent numbers of samples. "
            "Give it a value for each row of X, with None where nothing is known."
        )
    own = classes_of(y, other)
    classes = own if classes is None else tuple(classes)
    unknown = [label for label in own if label not in classes]
    if unknown:
        raise DimlyError(
            f"The supervision names {listed(unknown)}, but the model's classes are {listed(classes)}. "
            f"Correct the names, or declare every class with {classes_option()} before fitting."
        )
    if len(classes) < 2:
        found = f"only one class ({listed(classes)})" if classes else "no class"
        raise DimlyError(
            f"The supervision names {found}. Label a second class, or declare it with {classes_option()} "
            f"or negative=. With no labels at all, use {worded('dimly.WeakClustering', 'dimly cluster')}."
        )
    limits.check("Rows times classes", n_rows * len(classes), limits.ROWS_TIMES_CLASSES, "Fit on a sample.")
    if other is None:
        sources = [source.aligned(classes) for source in y.named_sources()]
    else:
        rows = np.concatenate([np.zeros(0, dtype=int), *(one.rows for one in y.sources if one.rows is not None)])
        is_shared = np.bincount(rows, minlength=n_rows) > 1
        sources = [source.aligned_beside(classes, other, is_shared) for source in y.named_sources()]
    # An order that depends on content alone makes the result independent of the order of `+`.
    sources = sorted(sources, key=fingerprint) if len(sources) > 1 else sources
    return Evidence(n_rows, classes, tuple(sources), other=None if other is None else classes.index(other))


def fingerprint(source: Source) -> tuple[str, str]:
    """Equal for two sources that say the same, whatever their names."""
    values = (getattr(source, field.name) for field in fields(source))
    return source.kind, digest(value.membership if isinstance(value, Groups) else value for value in values)
