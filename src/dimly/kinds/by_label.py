"""Split multi-label evidence into one binary problem for each label (binary relevance).

An exact label or a vote lists all the labels of its row, so the other labels are absent. A rule or a flag is evidence
only about the label that it names.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dimly.arrays import Array, Label, first_true
from dimly.errors import DimlyError, format_list
from dimly.kinds.agreement import posterior_from_agreement
from dimly.kinds.copies import without_copies
from dimly.kinds.labels import Labels
from dimly.kinds.positives import Positives
from dimly.kinds.rules import Rules, looks_like_rules
from dimly.kinds.votes import NoisyLabels, Votes
from dimly.supervision.classes import masks_of, sorted_classes
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Source, SourceParameters
from dimly.supervision.target import MultiLabelTarget
from dimly.supervision.voted import Voted

# The classes of each label's binary problem.
_BINARY_CLASSES = (False, True)


def _labels_named_by(source: Source, target: MultiLabelTarget) -> list[Label]:
    """Return the labels that a source names. Flags without a named positive class use the source's name."""
    if isinstance(source, Positives):
        return [source.name or "positive"] if source.positive is True else [source.positive]
    return [label for name in source.classes for label in target.labels_in(name)]


def all_labels(y: Supervision, target: MultiLabelTarget) -> tuple[Label, ...]:
    """Return the sorted labels that the sources name. Raise DimlyError if a source cannot be multi-label."""
    if unsupported := [source for source in y.sources if not isinstance(source, Labels | Voted | Positives)]:
        raise DimlyError(
            f"{unsupported[0].where} does not support several labels a row. "
            "Use exact labels, votes, rules or positives."
        )
    return sorted_classes((label for source in y.sources for label in _labels_named_by(source, target)), "the labels")


def split_by_label(y: Supervision, target: MultiLabelTarget) -> list[Supervision]:
    """Return a binary `Supervision` for each label of `target`, with the classes False and True.

    Each holds only the sources that have statements about its label.
    """
    labels = target.classes
    if unknown := [label for label in all_labels(y, target) if label not in labels]:
        raise DimlyError(
            f"The supervision names {format_list(unknown)}, but the labels are {format_list(labels)}. Correct the "
            "names."
        )
    parts: list[list[Source]] = [[] for _ in labels]
    for as_given, source in zip(y.sources, y.named_sources(), strict=True):
        if isinstance(source, Positives):
            parts[list(labels).index(_labels_named_by(as_given, target)[0])].append(
                replace(source, classes=_BINARY_CLASSES, positive=True)
            )
            continue
        labels_of_class = masks_of([target.labels_in(name) for name in source.classes], labels)
        if isinstance(source, Voted):
            binary_sources = _split_votes_by_label(source, labels_of_class, labels, len(y))
        else:
            assert isinstance(source, Labels)
            binary_sources = [
                replace(source, classes=_BINARY_CLASSES, masks=_binary_mask(has_label))
                for has_label in (source.masks @ labels_of_class).T
            ]
        for part, binary_source in zip(parts, binary_sources, strict=True):
            part += [binary_source] if len(binary_source) else []
    return [replace(y, sources=tuple(part)) for part in parts]


def _binary_mask(has_label: Array) -> Array:
    """Convert a Boolean for each answer to a mask over the classes (False, True)."""
    return np.column_stack([~has_label, has_label])


def _split_votes_by_label(source: Voted, labels_of_class: Array, labels: Sequence[Label], n_rows: int) -> list[Source]:
    """Return a binary source for each label from multi-label votes, noisy labels or rules.

    `labels_of_class` has shape (the source's classes, labels), and marks the labels that each class name lists.
    """
    labels_of_ballot = source.ballot_mask @ labels_of_class
    if isinstance(source, Rules) or (isinstance(source, Votes) and looks_like_rules(source, n_rows)):
        return [
            _rules_for_label(source, label, has_label, labels_of_ballot.sum(axis=1) == 0, n_rows)
            for label, has_label in zip(labels, labels_of_ballot.T, strict=True)
        ]
    if isinstance(source, NoisyLabels) and isinstance(source.noise, np.ndarray):
        raise DimlyError(f"{source.where}: a noise matrix cannot be used with several labels a row. Give a noise rate.")
    (source,) = without_copies(Evidence(n_rows, source.classes, (source,)))[0].of(Voted)
    parts = [
        replace(source, classes=_BINARY_CLASSES, ballot_mask=_binary_mask(has_label))
        for has_label in labels_of_ballot.T
    ]
    return list(_pool_reliability(parts, n_rows) if isinstance(source, Votes) else parts)


def _rules_for_label(source: Voted, label: Label, has_label: Array, is_empty: Array, n_rows: int) -> Source:
    """Return the binary rules for one label, made of the ballots that name the label or name no label at all.

    `has_label` marks the first kind of ballot, which votes True. `is_empty` marks the second, which votes False.
    """
    kept = np.flatnonzero(has_label | is_empty)
    voters, annotator = np.unique(source.ballot_annotator[kept], return_inverse=True)
    facts: SourceParameters = {}
    if isinstance(source, Rules) and source.phrases:
        phrases = [
            (bool(has_label[kept][first_true(annotator == i)]), source.phrases[j][1]) for i, j in enumerate(voters)
        ]
        facts = {"phrases": phrases, "columns": source.columns}
    binary_source = replace(
        source,
        kind="rules" if source.kind == "votes" else source.kind,
        classes=_BINARY_CLASSES,
        ballots=source.ballots[:, kept],
        ballot_annotator=annotator,
        ballot_mask=_binary_mask(has_label[kept]),
        ballot_confidence=None,
        annotators=tuple(source.annotators[j] for j in voters),
    )
    return Rules.of(
        binary_source.select(np.flatnonzero(np.diff(binary_source.ballots.indptr))), n_rows
    ).with_parameters(facts)


def _pool_reliability(parts: list[Voted], n_rows: int) -> list[Voted]:
    """Return the labels' binary sources, each with every voter's confusion counts pooled over all labels.

    The counts are first taken against the vote shares, and then again against the resulting posterior.
    """
    parts = _with_pooled_counts(parts, [part.tally() / part.tally().sum(axis=1, keepdims=True) for part in parts])
    evidences = (Evidence(n_rows, _BINARY_CLASSES, (part,)) for part in parts)
    return _with_pooled_counts(
        parts, [posterior_from_agreement(evidence)[evidence.sources[0].rows] for evidence in evidences]
    )


def _with_pooled_counts(parts: list[Voted], posteriors: list[Array]) -> list[Voted]:
    """Sum each voter's confusion counts over all labels under `posteriors`, and give the sums to every source."""
    counts = np.sum([part.confusion_counts(truth) for part, truth in zip(parts, posteriors, strict=True)], axis=0)
    return [part.with_parameters({"borrowed": dict(zip(part.voters, counts.tolist(), strict=True))}) for part in parts]
