"""What the answers alone say of each row, before any model is fitted."""

import numpy as np

from dimly.arrays import Array, softmax
from dimly.kinds.rules import Rules
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence


def posterior_from_agreement(evidence: Evidence) -> Array:
    """Return each row's class probabilities from the votes, the rules and the exact labels, by row and class."""
    sources, scores = RowSources(evidence), np.zeros((evidence.n_rows, len(evidence.classes)))
    for source in evidence.of(Rules):
        scores[source.rows] += source.log_likelihoods(None)
    channels = sources.featureless_channels()
    shares = np.log(sources.expect(channels, np.zeros((scores.shape[1], 1)))[1] + 1)
    scores[sources.rows] += sources.log_evidence(channels)[0].T + shares
    return softmax(scores, axis=1)
