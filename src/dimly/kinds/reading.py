"""How the votes are read: as rules where they look so, with the rules' silence, and without copies."""

from collections.abc import Mapping

import numpy as np

from dimly.kinds.copies import thinned
from dimly.kinds.rules import Rules, looks_like_rules
from dimly.kinds.votes import Votes
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Facts, Source
from dimly.supervision.voted import Voted


def with_rules(evidence: Evidence) -> Evidence:
    """Read votes that look like rules as rules, and let the silence of all rules speak for the classes with none."""
    sources = evidence.of(Voted)
    facts: dict[str, Facts] = {
        str(one.name): {"answer_weights": {}}
        for one in evidence.of(Votes)
        if not one.borrowed and looks_like_rules(one, evidence.n_rows)
    }
    first_rules = next((one for one in sources if isinstance(one, Rules) or one.name in facts), None)
    if first_rules is not None and len(first_rules):
        named = np.any([one.ballot_mask.any(axis=0) for one in sources], axis=0)
        if evidence.other is not None and len(named) > 2:
            # Rules leave out many rows of their own classes too, and silence would hide the rows that fit no class.
            named |= np.isin(np.arange(len(named)), evidence.exact_labels())
            named[evidence.other] |= np.delete(named, evidence.other).all()
        added = {label for source in sources for label in source.added_classes}
        named |= [str(label) in added for label in evidence.classes]
        ruleless = [str(label) for label, has_votes in zip(evidence.classes, named, strict=True) if not has_votes]
        facts[str(first_rules.name)] = facts.get(str(first_rules.name), {}) | {"silence": ruleless}
    return as_read(evidence, facts)


def as_read(evidence: Evidence, facts: Mapping[str, Facts]) -> Evidence:
    """Return the evidence as these facts have it, whether they are its own or those that a model has kept."""
    silent = np.flatnonzero(~evidence.covered(evidence.of(Voted)))

    def read(source: Source) -> Source:
        own = facts.get(str(source.name), {})
        if isinstance(source, Votes) and "answer_weights" in own:
            source = Rules.of(source, evidence.n_rows).having(own).weighed(evidence.n_rows)
        else:
            source = source.having(own)
        if isinstance(source, Rules) and source.silence and len(silent):
            return source.with_silence(silent).weighed(evidence.n_rows)
        return source

    evidence = evidence.with_sources(map(read, evidence.sources))
    numbers = {
        (str(one.name), voter): (str(one.name), i) for one in evidence.of(Voted) for i, voter in enumerate(one.voters)
    }
    pairs = [((str(one.name), copy), original) for one in evidence.of(Voted) for copy, original in one.copies]
    return thinned(
        evidence, {numbers[one]: numbers[other] for one, other in pairs if one in numbers and other in numbers}
    )[0]
