"""Evidence about several labels a row, as one yes-or-no problem for each label.

An exact label or a vote lists all that its row has, so the other labels are absent. A rule or a flag speaks only of
the label that it names.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dimly.arrays import Array, Label, first
from dimly.errors import DimlyError, listed
from dimly.kinds.agreement import posterior_from_agreement
from dimly.kinds.copies import without_copies
from dimly.kinds.labels import Labels
from dimly.kinds.positives import Positives
from dimly.kinds.rules import Rules, looks_like_rules
from dimly.kinds.votes import NoisyLabels, Votes
from dimly.supervision.classes import masks_of, sorted_classes
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Facts, Source
from dimly.supervision.target import SeveralLabels
from dimly.supervision.voted import Voted

_YES_OR_NO = (False, True)


def _own_labels(source: Source, target: SeveralLabels) -> list[Label]:
    if isinstance(source, Positives):
        return [source.name or "positive"] if source.positive is True else [source.positive]
    return [label for name in source.classes for label in target.labels_in(name)]


def all_labels(y: Supervision, target: SeveralLabels) -> tuple[Label, ...]:
    if others := [one for one in y.sources if not isinstance(one, Labels | Voted | Positives)]:
        raise DimlyError(
            f"{others[0].where} cannot speak of several labels a row. Give exact labels, votes, rules or positives."
        )
    return sorted_classes((label for source in y.sources for label in _own_labels(source, target)), "the labels")


def by_label(y: Supervision, target: SeveralLabels) -> list[Supervision]:
    """For each label, the sources that speak of it, with the classes False and True."""
    labels = target.classes
    if unknown := [label for label in all_labels(y, target) if label not in labels]:
        raise DimlyError(
            f"The supervision names {listed(unknown)}, but the labels are {listed(labels)}. Correct the names."
        )
    parts: list[list[Source]] = [[] for _ in labels]
    for source in y.named_sources():
        if isinstance(source, Positives):
            parts[list(labels).index(_own_labels(source, target)[0])].append(
                replace(source, classes=_YES_OR_NO, positive=True)
            )
            continue
        holds = masks_of([target.labels_in(name) for name in source.classes], labels)
        if isinstance(source, Voted):
            own = _of_votes(source, holds, labels, len(y))
        else:
            assert isinstance(source, Labels)
            own = [replace(source, classes=_YES_OR_NO, masks=_either(has)) for has in (source.masks @ holds).T]
        for part, one in zip(parts, own, strict=True):
            part += [one] if len(one) else []
    return [replace(y, sources=tuple(part)) for part in parts]


def _either(has: Array) -> Array:
    return np.column_stack([~has, has])


def _of_votes(source: Voted, holds: Array, labels: Sequence[Label], n_rows: int) -> list[Source]:
    named = source.ballot_mask @ holds
    if isinstance(source, Rules) or (isinstance(source, Votes) and looks_like_rules(source, n_rows)):
        return [
            _rules_for(source, label, has, named.sum(axis=1) == 0, n_rows)
            for label, has in zip(labels, named.T, strict=True)
        ]
    if isinstance(source, NoisyLabels) and isinstance(source.noise, np.ndarray):
        raise DimlyError(f"{source.where}: a table of noise does not suit several labels a row. Give a rate.")
    (source,) = without_copies(Evidence(n_rows, source.classes, (source,)))[0].of(Voted)
    parts = [replace(source, classes=_YES_OR_NO, ballot_mask=_either(has)) for has in named.T]
    return list(_sharing_reliability(parts, n_rows) if isinstance(source, Votes) else parts)


def _rules_for(source: Voted, label: Label, has: Array, is_empty: Array, n_rows: int) -> Source:
    kept = np.flatnonzero(has | is_empty)
    voters, annotator = np.unique(source.ballot_annotator[kept], return_inverse=True)
    facts: Facts = {}
    if isinstance(source, Rules) and source.phrases:
        own = [(bool(has[kept][first(annotator == i)]), source.phrases[j][1]) for i, j in enumerate(voters)]
        facts = {"phrases": own, "columns": source.columns}
    one = replace(
        source,
        kind="rules" if source.kind == "votes" else source.kind,
        classes=_YES_OR_NO,
        ballots=source.ballots[:, kept],
        ballot_annotator=annotator,
        ballot_mask=_either(has[kept]),
        ballot_confidence=None,
        annotators=tuple(source.annotators[j] for j in voters),
    )
    return Rules.of(one.select(np.flatnonzero(np.diff(one.ballots.indptr))), n_rows).having(facts)


def _sharing_reliability(parts: list[Voted], n_rows: int) -> list[Voted]:
    """Give each label every voter's counts over all labels: against the votes' shares, and then the posterior."""
    parts = _with_counts(parts, [part.tally() / part.tally().sum(axis=1, keepdims=True) for part in parts])
    evidences = (Evidence(n_rows, _YES_OR_NO, (part,)) for part in parts)
    return _with_counts(parts, [posterior_from_agreement(one)[one.sources[0].rows] for one in evidences])


def _with_counts(parts: list[Voted], posteriors: list[Array]) -> list[Voted]:
    counts = np.sum([part.confusion_counts(truth) for part, truth in zip(parts, posteriors, strict=True)], axis=0)
    return [part.having({"borrowed": dict(zip(part.voters, counts.tolist(), strict=True))}) for part in parts]
