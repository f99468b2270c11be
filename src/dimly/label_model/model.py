"""`LabelModel`: from a row's scores and its evidence to the probability of each true class."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dimly.archive import stored
from dimly.arrays import Array, safe_log
from dimly.kinds.bounds import Soft
from dimly.label_model.calibration import Calibration
from dimly.label_model.duplicates import pool_duplicates
from dimly.label_model.recall import learnt_from, recall
from dimly.label_model.tempering import Tempering
from dimly.label_model.weights import VoterWeights, fit_weights
from dimly.objective import inference
from dimly.objective.compiled import Objective
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import Fallible, PseudoLabels
from dimly.supervision.source import Channels, Learnt
from dimly.supervision.voted import Voted


@stored("label_model")
@dataclass(frozen=True)
class LabelModel:
    """How far to trust each source and the features. Scores and posteriors are classes by rows.

    For a row with held-out scores s from the features, and n votes, the log-odds of class k are

        z[k] = scale * s[k] + bias[k] + sum over votes v of c[v] * (w[v] * log T[v][k, answer] + u[v] * [answer = k])

    - T[v] is the voter's confusion matrix (Dawid and Skene, 1979), and c[v] discounts a voter who shares errors or is
      unsure. A rule has its own log-odds in place of log T. All are in `sources`.
    - `calibration` has the scale and the bias, and `voter_weights` has w and u. They are 1, 0, 1 and 0, which is Bayes'
      rule, until exact labels choose them. A row without a vote keeps its scores as they are.
    - A soft label takes the place of softmax(s), where there are votes too and no exact labels have weighed it.

    All other evidence, such as exact labels, candidates and totals, then conditions p = softmax(z) by Bayes' rule.
    Copies of a text pool their evidence. Last, with the correlation r, the doubt d and the shares of `tempering`,

        posterior = (1 - d) * normalised(p ** (1 / (1 + r * (n - 1)))) + d * shares
    """

    sources: dict[str, Learnt] = field(default_factory=dict)
    calibration: Calibration = field(default_factory=Calibration)
    voter_weights: VoterWeights = field(default_factory=VoterWeights)
    tempering: Tempering | None = None

    @classmethod
    def of_channels(cls, evidence: Evidence, channels: Channels) -> Self:
        """Return plain Bayes' rule with these channels."""
        return cls(learnt_from(evidence, channels))

    @classmethod
    def fit(cls, evidence: Evidence, channels: Channels, scores: Array, checks: Array) -> Self:
        """Learn the weights and the tempering. `checks` has the exact label of each row whose scores are held out."""
        model = cls.of_channels(evidence, channels).with_weights_from(evidence, channels, scores, checks)
        n_labels = int(np.sum(evidence.exact_labels() >= 0)) * model.is_weighed
        return replace(model, tempering=Tempering.fit(evidence, channels, scores, n_labels))

    def with_weights_from(self, evidence: Evidence, channels: Channels, scores: Array, checks: Array) -> Self:
        """Return the model with the weights that these exact labels choose, or Bayes' rule's if they are too few."""
        if (fitted := fit_weights(evidence, channels, [scores], checks)) is None:
            return replace(self, calibration=Calibration(), voter_weights=VoterWeights())
        calibration = Calibration(float(fitted.of_models[0]), fitted.bias)
        return replace(self, calibration=calibration, voter_weights=fitted.of_voters)

    @property
    def is_weighed(self) -> bool:
        """Whether exact labels have chosen the weights."""
        return bool(self.voter_weights.by_source)

    def recall(self, evidence: Evidence) -> tuple[Evidence, Channels]:
        """Return evidence with what is known of its sources, and their channels, as `posterior` takes them."""
        return recall(self.sources, evidence)

    def posterior(
        self,
        evidence: Evidence,
        channels: Channels,
        scores: Array,
        objective: Objective | None = None,
        first_copy: Array | None = None,
    ) -> Array:
        """Return each row's class probabilities, as users get them.

        `objective` saves compiling the evidence again. `first_copy` names for each row the first with its content.
        """
        posterior = self.untempered_posterior(evidence, channels, scores, objective)
        voters = [source for source in evidence.of(Fallible) if isinstance(source, Voted | PseudoLabels)]
        if self.tempering is None or not voters:
            return posterior
        n_votes, pooled = np.zeros(evidence.n_rows), posterior
        for source in voters:
            n_cast = source.ballots @ source.ballot_weights.clip(max=1) if isinstance(source, Voted) else 1
            n_votes[source.rows] += n_cast
        if first_copy is not None:
            pooled, n_votes = pool_duplicates(pooled, self.calibration(scores), n_votes, first_copy, evidence.covered())
        # What is certain stays so, and a group's totals must still add up.
        others = [source for source in evidence.observed if source not in voters]
        is_allowed = (posterior > 0) | ~evidence.covered(others)
        is_in_group = evidence.covered(source for source in others if source.rows is None)
        return np.where((n_votes > 0) & ~is_in_group, self.tempering(pooled, n_votes, is_allowed), posterior)

    def untempered_posterior(
        self, evidence: Evidence, channels: Channels, scores: Array, objective: Objective | None = None
    ) -> Array:
        """Return the posterior before copies are pooled and shared errors are presumed."""
        names = self.voter_weights.by_source
        weighed = [one for one in evidence.of(Fallible) if isinstance(one, PseudoLabels) or one.name in names]
        priors = [source for source in evidence.of(Soft) if source not in weighed and evidence.of(Voted)]
        if priors:
            scores = safe_log(inference.posterior(Objective(evidence.with_sources(priors)), scores))
        if weighed:
            scores = np.where(evidence.covered(weighed), self.calibration(scores), scores)
            scores = self.voter_weights.added_to(scores, weighed, channels)
        if weighed or priors or objective is None:
            rest = [source for source in evidence.observed if source not in (*weighed, *priors)]
            objective = Objective(evidence.with_sources(rest), channels=channels)
        return inference.posterior(objective.with_channels(channels), scores)
