"""Errors that all voters share leave no trace in their votes, so the posterior presumes some. No label changes."""

from dataclasses import dataclass

import numpy as np

from dimly.archive import stored
from dimly.arrays import TINY, Array, softmax
from dimly.kinds.votes import Votes
from dimly.label_model.calibration import LEAST_LABELS
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels

# Any two voters are presumed to be correlated by this much, or ten language models would make every label certain.
_CORRELATION = 0.3
# The votes are presumed to be beside the point on this share of the rows, or unanimous errors would look impossible.
_DOUBT = 0.1
# A lone voter is presumed to err where the features disagree, but useless features must not make it look random.
_MOST_LONE_ERROR = 0.24


@stored("tempering")
@dataclass(frozen=True)
class Tempering:
    """The votes' `correlation`, and the share of `doubt` on which a row's class follows the class `shares` alone."""

    correlation: float
    doubt: float
    shares: Array

    @classmethod
    def fit(cls, evidence: Evidence, channels: Channels, scores: Array, n_labels: int) -> "Tempering":
        """Return what is presumed of these voters, once `n_labels` exact labels have weighed them."""
        shares = (softmax(scores).sum(axis=1, dtype=float) + 1) / (scores.shape[1] + len(scores))
        sources = [source for source in evidence.of(Votes) if len(source)]
        doubt = _DOUBT * (1 + max((source.anchor for source in sources), default=0))
        if sources and evidence.has_lone_votes:
            doubt = _doubt_of_lone_votes(sources, channels, scores, shares)
        # Exact labels can show the errors themselves.
        left = 1 / (1 + (n_labels / LEAST_LABELS) ** 2)
        return cls(float(left * _CORRELATION), float(left * doubt), shares)

    def __call__(self, posterior: Array, n_votes: Array, is_allowed: Array) -> Array:
        """Temper the posterior for correlated votes, and mix in the allowed classes' shares. The argmax stays."""
        shares = is_allowed * self.shares[:, None]
        tempered = np.maximum(posterior, TINY * is_allowed) ** (1 / (1 + self.correlation * (n_votes.clip(1) - 1)))
        tempered, shares = tempered / tempered.sum(axis=0), shares / shares.sum(axis=0)
        top = tempered.argmax(axis=0), np.arange(tempered.shape[1])
        lead, lag = tempered[top] - tempered, shares - shares[top]
        doubt_that_ties = np.divide(lead, lead + lag, out=np.ones_like(lead), where=lag > 0).min(axis=0)
        doubt = np.minimum(self.doubt, doubt_that_ties / 2)
        return np.asarray((1 - doubt) * tempered + doubt * shares)


def _doubt_of_lone_votes(sources: list[Votes], channels: Channels, scores: Array, shares: Array) -> float:
    """Return the doubt that makes up the gap between the errors in the voters' tables and those that are presumed."""
    rows = np.concatenate([np.asarray(source.rows) for source in sources])
    given = np.concatenate([source.tally().argmax(axis=1) for source in sources])
    accuracies = [np.einsum("akk->ak", channels[str(source.name)]).mean(axis=0) @ shares for source in sources]
    presumed = min(np.mean(scores[:, rows].argmax(axis=0) != given), _MOST_LONE_ERROR)
    unexplained = max(presumed - (1 - np.average(accuracies, weights=list(map(len, sources)))), 0)
    return float(min(_DOUBT / 2 + unexplained / (1 - shares @ shares), 0.5))
