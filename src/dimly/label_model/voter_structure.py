"""Detect rules, duplicate voters, correlated voters and useful confidences, before any model is fitted."""

from typing import Any

import numpy as np
from scipy.special import logit

from dimly.arrays import Array, indices_by_key
from dimly.kinds.agreement import posterior_from_agreement
from dimly.kinds.copies import Copy, without_copies
from dimly.kinds.pairs import check_pairs_consistent
from dimly.kinds.vote_preparation import detect_rules
from dimly.kinds.votes import Votes
from dimly.label_model.families import family_facts
from dimly.supervision.evidence import Evidence
from dimly.supervision.voted import PRIOR_VOTES, Voted

# The number of quantile bins for a voter's confidences. More bins would each have too few votes.
_N_BINS = 3


def detect_voter_structure(evidence: Evidence, paper: bool = False) -> tuple[Evidence, list[Copy]]:
    """Analyse the votes, and return the evidence with the fitted parameters applied, and the duplicate voters.

    It finds the voters that are rules, sets duplicate voters aside, weights votes by their confidence, and detects
    families of correlated voters. Contradictory pairs raise DimlyError. `paper` stands for the minimum-entropy
    principle, which counts no votes, so that only the rules are detected.
    """
    evidence = detect_rules(evidence)
    if paper:
        return evidence, []
    check_pairs_consistent(evidence.sources, evidence.exact_labels())
    if is_part_of_multilabel(evidence):
        return _with_confidence_curves(evidence), []
    evidence, copies = without_copies(evidence)
    return _with_families(_with_confidence_curves(evidence)), copies


def _with_confidence_curves(evidence: Evidence) -> Evidence:
    """Return the evidence with a curve from confidence to vote weight for each voter that reports confidences."""
    if not (scored := [source for source in evidence.of(Voted) if source.ballot_confidence is not None]):
        return evidence
    posterior, facts = posterior_from_agreement(evidence), {}
    # Use only rows with a second vote or an exact label, since a lone vote would confirm itself.
    has_second_opinion = (evidence.n_votes() > 1) | (evidence.exact_labels() >= 0)
    for source in scored:
        verifiable = source.select(np.flatnonzero(has_second_opinion[source.rows]))
        facts[str(source.name)] = {"curves": _confidence_curves(verifiable, posterior[verifiable.rows])}
    return evidence.with_parameters(facts)


def _with_families(evidence: Evidence) -> Evidence:
    """Return the evidence with correlated voters down-weighted, in each source with three or more voters."""
    if not (panels := [source for source in evidence.of(Votes) if len(source.voters) > 2 and len(source)]):
        return evidence
    posterior, known = posterior_from_agreement(evidence), evidence.exact_labels()
    return evidence.with_parameters(
        {str(panel.name): family_facts(panel, posterior[panel.rows], known[panel.rows]) for panel in panels}
    )


def is_part_of_multilabel(evidence: Evidence) -> bool:
    """Return whether the evidence is the binary problem of one label in a multi-label fit.

    There, the many "absent" votes would make all voters look correlated.
    """
    return any(source.borrowed for source in evidence.of(Votes))


def _confidence_curves(source: Voted, posterior: Array) -> dict[Any, tuple[list[float], list[float]]]:
    """Return for each voter the mean confidence in each quantile bin, and the weight of a vote in that bin.

    A weight is relative to the voter's average vote, and follows the bin's accuracy under `posterior`. Only the order
    of a voter's confidences matters, so an overconfident voter does no harm.
    """
    n_cast, confidences = source.ballots.sum(axis=0), np.asarray(source.ballot_confidence)
    n_right, curves = ((source.ballots.T @ posterior) * source.ballot_mask).sum(axis=1), {}
    scored = np.flatnonzero(~np.isnan(confidences) & (n_cast > 0))
    for ballots in (scored[part] for part in indices_by_key(source.ballot_annotator[scored])):
        edges = np.quantile(
            confidences[ballots], np.arange(1, _N_BINS) / _N_BINS, weights=n_cast[ballots], method="inverted_cdf"
        )
        level = np.unique(np.searchsorted(edges, confidences[ballots]), return_inverse=True)[1]
        votes, hits, confidence_sum = (
            np.bincount(level, values[ballots]) for values in (n_cast, n_right, n_cast * confidences)
        )
        overall_accuracy = (hits.sum() + 1) / (votes.sum() + 2)
        log_odds = logit(
            np.append((hits + PRIOR_VOTES * overall_accuracy) / (votes + PRIOR_VOTES), overall_accuracy)
        ) + np.log(len(source.classes) - 1)
        weights = np.clip(1 + (log_odds[:-1] - log_odds[-1]) / max(log_odds[-1], 0.5), 0, 2)
        curves[source.voters[source.ballot_annotator[ballots[0]]]] = (confidence_sum / votes).tolist(), weights.tolist()
    return curves
