"""Prepare votes for a fit: detect rules among them, add a fallback rule, and remove duplicate voters."""

from collections.abc import Mapping

import numpy as np

from dimly.kinds.copies import drop_copied_votes
from dimly.kinds.rules import Rules, looks_like_rules
from dimly.kinds.votes import Votes
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Source, SourceParameters
from dimly.supervision.voted import Voted


def detect_rules(evidence: Evidence) -> Evidence:
    """Return the evidence with rule-like votes converted to rules, and a fallback rule for classes that have none.

    The fallback rule belongs to the first source of rules. It votes for the classes that no voter or rule ever names,
    on the rows that have no vote.
    """
    sources = evidence.of(Voted)
    # The key "answer_weights" tells `apply_voter_parameters` to convert a source of votes to rules.
    facts: dict[str, SourceParameters] = {
        str(source.name): {"answer_weights": {}}
        for source in evidence.of(Votes)
        if not source.borrowed and looks_like_rules(source, evidence.n_rows)
    }
    first_rules = next((source for source in sources if isinstance(source, Rules) or source.name in facts), None)
    if first_rules is not None and len(first_rules):
        is_accounted_for = np.any([source.ballot_mask.any(axis=0) for source in sources], axis=0)
        if evidence.other is not None and len(is_accounted_for) > 2:
            # Rules also miss many rows of their own classes, so a fallback rule would hide the rows that fit no class.
            # Skip it for classes with exact labels, and for `other` if no further class needs it.
            is_accounted_for |= np.isin(np.arange(len(is_accounted_for)), evidence.exact_labels())
            is_accounted_for[evidence.other] |= np.delete(is_accounted_for, evidence.other).all()
        added = {label for source in sources for label in source.added_classes}
        is_accounted_for |= [str(label) in added for label in evidence.classes]
        ruleless = [
            str(label) for label, has_votes in zip(evidence.classes, is_accounted_for, strict=True) if not has_votes
        ]
        facts[str(first_rules.name)] = facts.get(str(first_rules.name), {}) | {"silence": ruleless}
    return apply_voter_parameters(evidence, facts)


def apply_voter_parameters(evidence: Evidence, facts: Mapping[str, SourceParameters]) -> Evidence:
    """Apply each source's parameters in `facts`, which come from this evidence or from a stored model.

    This converts votes to rules where the parameters say so, adds the fallback rule, and removes the votes of duplicate
    voters.
    """
    unvoted_rows = np.flatnonzero(~evidence.covered(evidence.of(Voted)))

    def read(source: Source) -> Source:
        """Return one source with its parameters applied, as rules and with the fallback rule where they say so."""
        parameters = facts.get(str(source.name), {})
        if isinstance(source, Votes) and "answer_weights" in parameters:
            source = Rules.of(source, evidence.n_rows).with_parameters(parameters).with_answer_weights(evidence.n_rows)
        else:
            source = source.with_parameters(parameters)
        if isinstance(source, Rules) and source.silence and len(unvoted_rows):
            return source.with_fallback_rule(unvoted_rows).with_answer_weights(evidence.n_rows)
        return source

    evidence = evidence.with_sources(map(read, evidence.sources))
    voter_ids = {
        (str(source.name), voter): (str(source.name), i)
        for source in evidence.of(Voted)
        for i, voter in enumerate(source.voters)
    }
    pairs = [((str(source.name), copy), original) for source in evidence.of(Voted) for copy, original in source.copies]
    return drop_copied_votes(
        evidence,
        {
            voter_ids[copy]: voter_ids[original]
            for copy, original in pairs
            if copy in voter_ids and original in voter_ids
        },
    )[0]
