"""Estimate each row's class probabilities from the answers alone, without features."""

import numpy as np

from dimly.arrays import Array, softmax
from dimly.kinds.rules import Rules
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence


def posterior_from_agreement(evidence: Evidence) -> Array:
    """Return class probabilities of shape (rows, classes) from the statements about single rows, without features.

    The voters' confusion matrices and the class prior are estimated from their agreement (Dawid and Skene). The rules'
    log-odds are added to the result.
    """
    sources, scores = RowSources(evidence), np.zeros((evidence.n_rows, len(evidence.classes)))
    for source in evidence.of(Rules):
        scores[source.rows] += source.log_likelihoods(None)
    channels = sources.channels_from_agreement()
    log_prior = np.log(sources.e_step(channels, np.zeros((scores.shape[1], 1)))[1] + 1)
    scores[sources.rows] += sources.log_evidence(channels)[0].T + log_prior
    return softmax(scores, axis=1)
