"""Quick fits without a source or some voters, all on the same folds, and what the labels lose by that."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.cross_fitting import cross_fitted_posterior
from dimly.diagnosis.sources.cast_votes import Voter
from dimly.estimation import Estimate, mean
from dimly.fitting.candidates import search_sample
from dimly.fitting.crossvalidation import THREADED_CELLS
from dimly.fitting.effort import Stream
from dimly.fitting.heldout import HeldOut
from dimly.fitting.recipes import Recipe
from dimly.fitting.stand_ins import exact_evidence
from dimly.fitting.training import anneal, temperatures, train, with_unlabelled_rows
from dimly.label_model.calibration import can_calibrate
from dimly.label_model.stacking import stack
from dimly.models.base import Fitter
from dimly.objective.compiled import Objective
from dimly.parallel import thread_map
from dimly.supervision.evidence import Evidence
from dimly.supervision.voted import Voted

# More rows or folds would cost more time than the fit that is being judged.
_SAMPLE_ROWS, _N_FOLDS = 10_000, 3


class Removal(NamedTuple):
    """What a refit goes without: whole sources by their names, and single voters."""

    sources: frozenset[str] = frozenset()
    voters: frozenset[Voter] = frozenset()

    def applied_to(self, evidence: Evidence) -> Evidence:
        """Return what is left of the evidence."""
        left = []
        for source in (source for source in evidence.sources if source.name not in self.sources):
            names = {voter.name for voter in self.voters if voter.source == source.name}
            left.append(source.without_voters(names) if names and isinstance(source, Voted) else source)
        return evidence.with_sources(left)


class Refits:
    """Each refit has the fit's leading model, and is made when it is first wanted. Scores are classes by rows."""

    def __init__(self, audit: Audit) -> None:
        self.audit, settings = audit, audit.settings
        rows = search_sample(audit.evidence, settings, _SAMPLE_ROWS)
        self._rows = np.arange(audit.n_rows) if rows is None else rows
        self.evidence = audit.evidence if rows is None else audit.evidence.take(rows)
        self._learners, self._recipe = audit.learners.on_rows(rows), replace(audit.leading_recipe, exact_only=False)
        rng, duplicates = settings.rng(Stream.WORTH), self._learners.duplicates
        n_folds = _N_FOLDS if audit.n_rows < settings.effort.two_fold_rows else 2
        self.held_out = HeldOut(self.evidence, settings.criterion, audit.channels, n_folds, rng, duplicates)
        self._scores: dict[Removal, list[Array]] = {}
        self._posteriors: dict[Removal, Array] = {}
        self._whole: dict[int, Fitter] = {}

    def fold_scores(self, removal: Removal) -> list[Array]:
        """Return each fold's scores of all rows, from a model that has seen neither that fold nor what is removed."""
        if removal not in self._scores:
            if any(removal):
                self.fold_scores(Removal())
            is_threaded = self.evidence.n_rows >= THREADED_CELLS
            folds = range(self.held_out.n_folds)
            self._scores[removal] = thread_map(lambda fold: self._scores_of(fold, removal), folds, is_threaded)
        return self._scores[removal]

    def _scores_of(self, fold: int, removal: Removal) -> Array:
        recipe, training = self._recipe, removal.applied_to(self.held_out.folds.split(fold)[0])
        fitter, settings = self._trained(recipe, training), self.audit.settings
        learner, objective = self._learners[recipe].sketch(settings.effort.sketch), fitter.objective
        if not any(removal):
            self._whole[fold] = fitter
        elif recipe.traits.refits and not objective.is_convex and len(objective.rows):
            # A cold start may end in a poor minimum. A warm one alone would keep what only the removed source knew.
            start = learner.start(objective, warm=self._whole[fold])
            warm = anneal(start, recipe.penalty, temperatures(objective)[-1:], settings.rough(recipe))
            fitter = warm if warm.value < fitter.value - 1 else fitter
        if objective.evidence.observed:
            fitter = with_unlabelled_rows(learner, recipe, settings, fitter, settings.rough(recipe))
        return self.audit.fair(recipe.weight * fitter.scores())

    def _trained(self, recipe: Recipe, evidence: Evidence) -> Fitter:
        settings = self.audit.settings
        objective = Objective(evidence, settings.criterion, self.audit.channels)
        return train(
            self._learners[recipe].sketch(settings.effort.sketch), objective, recipe.penalty, settings.rough(recipe)
        )

    def _pooled(self, fold_scores: list[Array]) -> Array:
        pooled = self.held_out.pooled([scores[:, self.held_out.rows(fold)] for fold, scores in enumerate(fold_scores)])
        return np.where(self.evidence.covered(), pooled, fold_scores[0])

    @cached_property
    def _from_exact_labels(self) -> list[Array]:
        """The held-out scores of the exact labels' own model, if the fit had one. A refit may lean on it more."""
        if not (self.audit.state.baseline and can_calibrate(self.evidence.exact_labels())):
            return []
        recipe, parts = self.audit.state.baseline[0], map(self.held_out.folds.split, range(self.held_out.n_folds))
        fitters = (self._trained(recipe, exact_evidence(training, with_stand_ins=True)) for training, _ in parts)
        return [self._pooled([self.audit.fair(recipe.weight * fitter.scores()) for fitter in fitters])]

    def _posterior(self, removal: Removal) -> Array:
        """Return the refit's posterior by row and class, in which no check has had a part in its own row."""
        if removal not in self._posteriors:
            audit, evidence = self.audit, removal.applied_to(self.evidence)
            evidence = evidence.with_sources(filter(len, evidence.sources))
            channels = {name: channel for name, channel in audit.channels.items() if name not in removal.sources}
            scores = self._pooled(self.fold_scores(removal))
            if self._from_exact_labels:
                shares, calibration = stack(models := [scores, *self._from_exact_labels], evidence, channels)
                scores = calibration(np.tensordot(shares, models, axes=1))
            checked = np.flatnonzero(np.isin(self._rows, audit.sample.checked))
            given = audit.state.label_model, evidence, channels, scores, checked, None
            self._posteriors[removal] = cross_fitted_posterior(*given).T
        return self._posteriors[removal]

    def loss(self, removal: Removal) -> Estimate:
        """Return the accuracy that the unchecked labels lose by the removal, with its 95% interval.

        It is known on which rows the two refits differ. The checks among those show which refit is right.
        """
        audit, sample, target = self.audit, self.audit.sample, self.audit.target
        whole, lacking = (target.decided(self._posterior(part)) for part in (Removal(), removal))
        differs, gain = np.zeros(audit.n_rows, dtype=bool), np.zeros(audit.n_rows)
        differs[self._rows] = np.any(whole != lacking, axis=1)
        gain[self._rows] = (1.0 * whole - lacking)[np.arange(len(whole)), self.evidence.exact_labels()]
        wins = mean((1 + gain[sample.checked]) / 2, sample, among=differs[: sample.n_rows], new_rows=True)
        share = differs[self._rows].mean()
        value, lower, upper = (share * (2 * rate - 1) for rate in (wins[:3] if wins.n else (0.5, 0, 1)))
        return Estimate(value, lower, upper, wins.n)
