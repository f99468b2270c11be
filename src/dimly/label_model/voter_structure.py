"""What the voters show of themselves before any model is fitted: rules, copies, families, and their confidence."""

from typing import Any

import numpy as np
from scipy.special import logit

from dimly.arrays import Array, split_by
from dimly.kinds.agreement import posterior_from_agreement
from dimly.kinds.copies import Copy, without_copies
from dimly.kinds.pairs import refuse_broken_chains
from dimly.kinds.reading import with_rules
from dimly.kinds.votes import Votes
from dimly.label_model.families import family_facts
from dimly.supervision.evidence import Evidence
from dimly.supervision.voted import PRIOR_VOTES, Voted

# A voter's confidences are split into this many levels. More would each have too few votes.
_LEVELS = 3


def detect_voter_structure(evidence: Evidence, paper: bool = False) -> tuple[Evidence, list[Copy]]:
    """Return the evidence with each source's facts, and the voters that repeat another.

    The `paper`'s principle counts no votes, so it needs only the rules.
    """
    evidence = with_rules(evidence)
    if paper:
        return evidence, []
    refuse_broken_chains(evidence.sources, evidence.exact_labels())
    if is_one_label_of_several(evidence):
        return _with_confidence_curves(evidence), []
    evidence, copies = without_copies(evidence)
    return _with_families(_with_confidence_curves(evidence)), copies


def _with_confidence_curves(evidence: Evidence) -> Evidence:
    if not (scored := [source for source in evidence.of(Voted) if source.ballot_confidence is not None]):
        return evidence
    posterior, facts = posterior_from_agreement(evidence), {}
    # A vote that stands alone would only confirm itself.
    is_seconded = (evidence.n_votes() > 1) | (evidence.exact_labels() >= 0)
    for source in scored:
        seconded = source.select(np.flatnonzero(is_seconded[source.rows]))
        facts[str(source.name)] = {"curves": _curves(seconded, posterior[seconded.rows])}
    return evidence.having(facts)


def _with_families(evidence: Evidence) -> Evidence:
    if not (panels := [source for source in evidence.of(Votes) if len(source.voters) > 2 and len(source)]):
        return evidence
    posterior, known = posterior_from_agreement(evidence), evidence.exact_labels()
    return evidence.having(
        {str(panel.name): family_facts(panel, posterior[panel.rows], known[panel.rows]) for panel in panels}
    )


def is_one_label_of_several(evidence: Evidence) -> bool:
    """Return whether this is one label's yes-or-no problem, whose many "absent" votes make everyone look related."""
    return any(one.borrowed for one in evidence.of(Votes))


def _curves(source: Voted, belief: Array) -> dict[Any, tuple[list[float], list[float]]]:
    """Return for each voter some scores, and how much a vote with each is worth, beside their average vote.

    Only the order of a voter's scores matters, so an overconfident one does no harm.
    """
    cast, scores = source.ballots.sum(axis=0), np.asarray(source.ballot_confidence)
    right, curves = ((source.ballots.T @ belief) * source.ballot_mask).sum(axis=1), {}
    scored = np.flatnonzero(~np.isnan(scores) & (cast > 0))
    for ballots in (scored[part] for part in split_by(source.ballot_annotator[scored])):
        edges = np.quantile(
            scores[ballots], np.arange(1, _LEVELS) / _LEVELS, weights=cast[ballots], method="inverted_cdf"
        )
        level = np.unique(np.searchsorted(edges, scores[ballots]), return_inverse=True)[1]
        votes, hits, total = (np.bincount(level, one[ballots]) for one in (cast, right, cast * scores))
        overall = (hits.sum() + 1) / (votes.sum() + 2)
        odds = logit(np.append((hits + PRIOR_VOTES * overall) / (votes + PRIOR_VOTES), overall)) + np.log(
            len(source.classes) - 1
        )
        weights = np.clip(1 + (odds[:-1] - odds[-1]) / max(odds[-1], 0.5), 0, 2)
        curves[source.voters[source.ballot_annotator[ballots[0]]]] = (total / votes).tolist(), weights.tolist()
    return curves
