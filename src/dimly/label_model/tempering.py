"""Temper the posterior to allow for errors that all voters share, which leave no trace in their votes."""

from dataclasses import dataclass

import numpy as np

from dimly.archive import stored
from dimly.arrays import TINY, Array, softmax
from dimly.kinds.votes import Votes
from dimly.label_model.calibration import MIN_CALIBRATION_LABELS
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels

# The assumed correlation of any two voters. Without it, ten language models would make every label certain.
_CORRELATION = 0.3
# The assumed share of rows on which the votes are uninformative. Without it, unanimous errors would look impossible.
_DOUBT = 0.1
# The cap on a lone voter's presumed error rate, so that useless features cannot make it look random.
_MAX_LONE_ERROR = 0.24


@stored("tempering")
@dataclass(frozen=True)
class Tempering:
    """A correction that lowers the posterior's confidence without changing any row's likeliest class.

    `correlation` is the assumed correlation between any two votes. `doubt` is the assumed share of the rows on which
    the votes are uninformative, so that the class follows the prior `shares` alone.
    """

    correlation: float
    doubt: float
    shares: Array

    @classmethod
    def fit(cls, evidence: Evidence, channels: Channels, scores: Array, n_labels: int) -> "Tempering":
        """Return the tempering for these voters, from assumed values that fade as exact labels come in.

        `n_labels` is the number of exact labels, or 0 if they have not been used to weight the voters.
        """
        shares = (softmax(scores).sum(axis=1, dtype=float) + 1) / (scores.shape[1] + len(scores))
        sources = [source for source in evidence.of(Votes) if len(source)]
        doubt = _DOUBT * (1 + max((source.anchor for source in sources), default=0))
        if sources and evidence.has_mostly_single_votes:
            doubt = _doubt_of_lone_votes(sources, channels, scores, shares)
        # Exact labels reveal shared errors directly, so the assumptions fade as their number grows.
        fading = 1 / (1 + (n_labels / MIN_CALIBRATION_LABELS) ** 2)
        return cls(float(fading * _CORRELATION), float(fading * doubt), shares)

    def __call__(self, posterior: Array, n_votes: Array, is_allowed: Array) -> Array:
        """Temper the posterior for correlated votes and mix in the class prior. The argmax is unchanged.

        `posterior` and the mask `is_allowed` have shape (n_classes, n_rows). The prior goes only to allowed classes.
        """
        shares = is_allowed * self.shares[:, None]
        tempered = np.maximum(posterior, TINY * is_allowed) ** (1 / (1 + self.correlation * (n_votes.clip(1) - 1)))
        tempered, shares = tempered / tempered.sum(axis=0), shares / shares.sum(axis=0)
        # Mix in at most half as much of the prior as would make another class tie with the likeliest.
        top = tempered.argmax(axis=0), np.arange(tempered.shape[1])
        lead, lag = tempered[top] - tempered, shares - shares[top]
        doubt_that_ties = np.divide(lead, lead + lag, out=np.ones_like(lead), where=lag > 0).min(axis=0)
        doubt = np.minimum(self.doubt, doubt_that_ties / 2)
        return np.asarray((1 - doubt) * tempered + doubt * shares)


def _doubt_of_lone_votes(sources: list[Votes], channels: Channels, scores: Array, shares: Array) -> float:
    """Return the `doubt` for lone voters, raised by any error rate that their confusion matrices do not explain.

    They are presumed to be wrong wherever the features disagree with them, up to a limit.
    """
    rows = np.concatenate([np.asarray(source.rows) for source in sources])
    voted_class = np.concatenate([source.tally().argmax(axis=1) for source in sources])
    accuracies = [np.einsum("akk->ak", channels[str(source.name)]).mean(axis=0) @ shares for source in sources]
    presumed_error = min(np.mean(scores[:, rows].argmax(axis=0) != voted_class), _MAX_LONE_ERROR)
    unexplained_error = max(presumed_error - (1 - np.average(accuracies, weights=list(map(len, sources)))), 0)
    return float(min(_DOUBT / 2 + unexplained_error / (1 - shares @ shares), 0.5))
