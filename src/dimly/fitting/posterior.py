"""The posterior: a row's scores joined with its own evidence, and then made no surer than such evidence warrants."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from dimly.arrays import TINY, Array, softmax
from dimly.fitting.vote_weights import VoteWeights, weighted_ballots
from dimly.kinds.votes import Votes
from dimly.objective.compiled import Objective
from dimly.objective.inference import posterior
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import Fallible, PseudoLabels
from dimly.supervision.source import Channels
from dimly.supervision.voted import Voted

# Errors that voters share leave no trace in their votes. So any two are presumed to be correlated by this much.
_CORRELATION = 0.3
# All of them are presumed to be beside the point on a share of the rows: more, once some shared errors have shown.
_DOUBT, _DOUBT_OF_FAMILIES = 0.1, 0.17
# A lone voter is presumed to err on the first share of rows, and also where the features disagree, up to the second.
_LEAST_ERROR, _MOST_ERROR = 0.04, 0.24
# Up to this many rows of each class are presumed to be unlike the others.
_UNSEEN_ROWS = 1.5
# Half of these presumptions is left at this many exact labels, and a twentieth at four times as many.
_PRESUMED_LABELS = 10
# Copies of a text are presumed to have one class this often, once their labels agree by this much beyond chance.
_SAME_CLASS, _CLEAR_AGREEMENT = 0.95, 0.15


def posterior_given(
    evidence: Evidence, channels: Channels, scores: Array, vote_weights: VoteWeights, objective: Objective | None = None
) -> Array:
    """Class probabilities by class and row, from the scores and all the evidence, of which `objective` is compiled."""
    weighed = [one for one in evidence.of(Fallible) if isinstance(one, PseudoLabels) or one.name in vote_weights.usual]
    if weighed:
        scores, answered = scores.astype(float), evidence.covered(weighed)
        scores[:, answered] = vote_weights.calibration(scores[:, answered])
    if vote_weights.blind:
        scores, voted = scores.astype(float), evidence.covered(evidence.of(Votes))
        scores[:, voted] = np.log(
            (1 - vote_weights.blind) * softmax(scores[:, voted]) + vote_weights.blind / len(scores)
        )
    for source in weighed:
        opinions = source.opinions(channels.get(str(source.name)))
        weights = vote_weights.of_voters(source)[opinions.voter]
        by_ballot = weights[:, :1] * opinions.logs + weights[:, 1:] * opinions.votes
        scores[:, source.rows] += (weighted_ballots(source, opinions, source) @ by_ballot).T
    if weighed or objective is None:
        objective = Objective(
            evidence.with_sources(one for one in evidence.observed if one not in weighed), channels=channels
        )
    return posterior(objective.with_channels(channels), scores)


def with_blind_spots(vote_weights: VoteWeights, evidence: Evidence, scores: Array) -> VoteWeights:
    """A lone voter's errors look just like rows of a kind that the model has never seen, which few rows make likely.

    So a vote is overruled where the features are sure of another class, and not where they only disbelieve the vote.
    """
    voted = evidence.covered(evidence.of(Votes))
    if vote_weights.usual or not (voted.any() and evidence.has_lone_votes):
        return vote_weights
    ignorance = 1 - softmax(scores[:, voted]).max(axis=0).mean()
    return replace(vote_weights, blind=float(ignorance * min(_UNSEEN_ROWS * len(scores) / voted.sum(), 0.5)))


def hedging(vote_weights: VoteWeights, evidence: Evidence, scores: Array, posterior: Array) -> VoteWeights:
    """With a presumption of the errors that the votes cannot show. It fades as exact labels choose the weights."""
    shares, voters = (posterior.sum(axis=1) + 1) / (posterior.sum() + len(posterior)), evidence.of(Votes)
    doubt = _DOUBT_OF_FAMILIES if any(one.shared for one in voters) else _DOUBT
    if voters and evidence.has_lone_votes:
        rows = np.concatenate([np.asarray(one.rows) for one in voters])
        given = np.concatenate([one.tally().argmax(axis=1) for one in voters])
        presumed = min(_LEAST_ERROR + np.mean(scores[:, rows].argmax(axis=0) != given), _MOST_ERROR)
        found = 1 - posterior[given, rows].mean()
        doubt = float(min(max(presumed - found, _LEAST_ERROR) / (1 - shares @ shares), 0.5))
    n_labels = np.sum(evidence.exact_labels() >= 0) if vote_weights.usual else 0
    left = float(1 / (1 + (n_labels / _PRESUMED_LABELS) ** 2))
    return replace(vote_weights, correlation=left * _CORRELATION, doubt=left * doubt, shares=shares)


def delivered(
    posterior: Array, evidence: Evidence, scores: Array, vote_weights: VoteWeights, copies: Array | None = None
) -> Array:
    """`posterior_given`, as users get it. `copies` names for each row the first that has the same text or image."""
    fallible = [one for one in evidence.of(Fallible) if isinstance(one, Voted | PseudoLabels)]
    if vote_weights.shares is None or not fallible:
        return posterior
    n_votes = np.zeros(evidence.n_rows)
    for source in fallible:
        n_votes[source.rows] += source.ballots @ source.ballot_weights.clip(max=1) if isinstance(source, Voted) else 1
    # A group's totals would no longer add up, and what is certain stays so.
    others = [one for one in evidence.observed if one not in fallible]
    is_free = ~evidence.covered(one for one in others if one.rows is None)
    allowed = (posterior > 0) | ~evidence.covered(others)
    result = posterior
    if copies is not None:
        result, n_votes = _with_copies(posterior, vote_weights.calibration(scores), n_votes, copies, evidence.covered())
    hedged = _hedged(result, np.maximum(n_votes, 1), allowed * vote_weights.shares[:, None], vote_weights)
    return np.where(is_free & (n_votes > 0), hedged, posterior)


def _with_copies(
    posterior: Array, scores: Array, n_votes: Array, copies: Array, is_covered: Array
) -> tuple[Array, Array]:
    """Each row hears what is said of its copies, as far as copies are seen to agree."""
    rows = np.flatnonzero(np.bincount(copies)[copies] > 1)
    heard, n_classes = rows[is_covered[rows]], len(posterior)
    # Copies have one score, which must count once.
    with np.errstate(divide="ignore"):
        logs = np.log(posterior[:, rows])
    own = softmax(logs - scores[:, rows])
    favoured = own[:, is_covered[rows]].argmax(axis=0)
    counts = sparse.csr_array((np.ones(len(heard)), (copies[heard], favoured)), (len(copies), n_classes))
    sizes = counts.sum(axis=1)
    if not (pairs := sizes @ (sizes - 1)):
        return posterior, n_votes
    agreement, chance = (counts.data @ (counts.data - 1)) / pairs, np.sum((counts.sum(axis=0) / len(heard)) ** 2)
    beyond = (agreement - chance - np.sqrt(2 * chance * (1 - chance) / pairs)) / max(1 - chance, 1e-9)
    same = _SAME_CLASS * np.clip(beyond / _CLEAR_AGREEMENT, 0, 1)
    said = np.log(same * own + (1 - same) / n_classes) * is_covered[rows]
    group = np.unique(copies[rows], return_inverse=True)[1]
    members = sparse.csr_array((np.ones(len(rows)), (np.arange(len(rows)), group)))
    posterior, n_votes = posterior.copy(), n_votes.copy()
    posterior[:, rows] = softmax(logs + (said @ members)[:, group] - said) * (posterior[:, rows] > 0)
    n_votes[rows] += same * (np.bincount(group, n_votes[rows])[group] - n_votes[rows])
    return posterior, n_votes


def _hedged(posterior: Array, n_votes: Array, shares: Array, vote_weights: VoteWeights) -> Array:
    """It changes no row's likeliest class."""
    tempered = np.maximum(posterior, TINY * (shares > 0)) ** (1 / (1 + vote_weights.correlation * (n_votes - 1)))
    tempered, shares = tempered / tempered.sum(axis=0), shares / shares.sum(axis=0)
    top = tempered.argmax(axis=0), np.arange(tempered.shape[1])
    lead, lag = tempered[top] - tempered, shares - shares[top]
    most = np.divide(lead, lead + lag, out=np.ones_like(lead), where=lag > 0).min(axis=0)
    mixed = np.minimum(vote_weights.doubt, most / 2)
    return np.asarray((1 - mixed) * tempered + mixed * shares)
