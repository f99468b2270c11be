"""Combine a row's feature scores and its evidence into the posterior probability of each true class."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dimly.archive import stored
from dimly.arrays import Array, safe_log
from dimly.kinds.bounds import Soft
from dimly.label_model.calibration import Calibration
from dimly.label_model.duplicates import pool_duplicates
from dimly.label_model.recall import apply_learnt, learnt_by_source
from dimly.label_model.tempering import Tempering
from dimly.label_model.weights import VoterWeights, fit_weights
from dimly.objective import inference
from dimly.objective.compiled import Objective
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import Fallible, PseudoLabels
from dimly.supervision.source import Channels, FittedSource
from dimly.supervision.voted import Voted


@stored("label_model")
@dataclass(frozen=True)
class LabelModel:
    """The label model, which combines the features' scores and the sources' votes into a posterior.

    Scores and posteriors have shape (n_classes, n_rows).

    For a row with held-out scores s from the features, and n votes, the log-odds of class k are

        z[k] = scale * s[k] + bias[k] + sum over votes v of c[v] * (w[v] * log T[v][k, answer] + u[v] * [answer = k])

    - T[v] is the voter's confusion matrix (Dawid and Skene, 1979), and c[v] discounts a voter who shares errors or is
      unsure. A rule has its own log-odds in place of log T. All are in `sources`.
    - `calibration` has the scale and the bias, and `voter_weights` has w and u. They are 1, 0, 1 and 0, which is Bayes'
      rule, until exact labels choose them. A row without a vote keeps its scores as they are.
    - A soft label takes the place of softmax(s), where there are votes too and no exact labels have weighed it.

    All other evidence, such as exact labels, candidates and totals, then conditions p = softmax(z) by Bayes' rule.
    Duplicate rows pool their evidence. Last, with the correlation r, the doubt d and the class shares of `tempering`,

        posterior = (1 - d) * normalised(p ** (1 / (1 + r * (n - 1)))) + d * shares
    """

    sources: dict[str, FittedSource] = field(default_factory=dict)
    calibration: Calibration = field(default_factory=Calibration)
    voter_weights: VoterWeights = field(default_factory=VoterWeights)
    tempering: Tempering | None = None

    @classmethod
    def of_channels(cls, evidence: Evidence, channels: Channels) -> Self:
        """Return a label model that applies plain Bayes' rule with these channels, without weights or tempering."""
        return cls(learnt_by_source(evidence, channels))

    @classmethod
    def fit(cls, evidence: Evidence, channels: Channels, scores: Array, checks: Array) -> Self:
        """Fit the calibration, the voters' weights and the tempering, and return the label model.

        `checks` has the exact label of each row whose `scores` are out of fold, and -1 for the other rows.
        """
        model = cls.of_channels(evidence, channels).with_weights_from(evidence, channels, scores, checks)
        n_labels = int(np.sum(evidence.exact_labels() >= 0)) * model.has_fitted_weights
        return replace(model, tempering=Tempering.fit(evidence, channels, scores, n_labels))

    def with_weights_from(self, evidence: Evidence, channels: Channels, scores: Array, checks: Array) -> Self:
        """Return a copy with the calibration and the voters' weights fitted to the exact labels in `checks`.

        With too few labels, both are reset to plain Bayes' rule.
        """
        if (fitted := fit_weights(evidence, channels, [scores], checks)) is None:
            return replace(self, calibration=Calibration(), voter_weights=VoterWeights())
        calibration = Calibration(float(fitted.model_weights[0]), fitted.bias)
        return replace(self, calibration=calibration, voter_weights=fitted.voter_weights)

    @property
    def has_fitted_weights(self) -> bool:
        """Whether the voters' weights have been fitted to exact labels."""
        return bool(self.voter_weights.by_source)

    def apply_learnt_sources(self, evidence: Evidence) -> tuple[Evidence, Channels]:
        """Return the evidence with its sources' fitted parameters, and their channels, ready to pass to `posterior`."""
        return apply_learnt(self.sources, evidence)

    def posterior(
        self,
        evidence: Evidence,
        channels: Channels,
        scores: Array,
        objective: Objective | None = None,
        first_copy: Array | None = None,
    ) -> Array:
        """Return each row's posterior class probabilities, after pooling duplicate rows and tempering.

        Pass the evidence's `objective` to save compiling it again. `first_copy` has for each row the position of the
        first row with the same content. If it is None, nothing is pooled.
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
        # Tempering must not revive a class that other evidence rules out, or change the totals of a group.
        others = [source for source in evidence.observed if source not in voters]
        is_allowed = (posterior > 0) | ~evidence.covered(others)
        is_in_group = evidence.covered(source for source in others if source.rows is None)
        return np.where((n_votes > 0) & ~is_in_group, self.tempering(pooled, n_votes, is_allowed), posterior)

    def untempered_posterior(
        self, evidence: Evidence, channels: Channels, scores: Array, objective: Objective | None = None
    ) -> Array:
        """Return the posterior before duplicate rows are pooled and before tempering.

        Soft labels update the scores first, where there are votes too. Then come the weighted votes and rules, and last
        all other evidence by Bayes' rule.
        """
        weighted_names = self.voter_weights.by_source
        weighted = [
            source
            for source in evidence.of(Fallible)
            if isinstance(source, PseudoLabels) or source.name in weighted_names
        ]
        soft_labels = [source for source in evidence.of(Soft) if source not in weighted and evidence.of(Voted)]
        if soft_labels:
            scores = safe_log(inference.posterior(Objective(evidence.with_sources(soft_labels)), scores))
        if weighted:
            scores = np.where(evidence.covered(weighted), self.calibration(scores), scores)
            scores = self.voter_weights.add_votes(scores, weighted, channels)
        if weighted or soft_labels or objective is None:
            rest = [source for source in evidence.observed if source not in (*weighted, *soft_labels)]
            objective = Objective(evidence.with_sources(rest), channels=channels)
        return inference.posterior(objective.with_channels(channels), scores)
