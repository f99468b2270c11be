"""Run ablations: refit quickly without a source or some voters, and estimate the accuracy that is lost."""

from dataclasses import replace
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
from dimly.fitting.stand_ins import exact_evidence, stand_in_labels
from dimly.fitting.training import anneal, anneal_unlabelled_rows, temperatures, train
from dimly.label_model.calibration import can_calibrate
from dimly.label_model.stacking import stack
from dimly.models.base import Fitter
from dimly.objective.compiled import Objective
from dimly.parallel import thread_map
from dimly.supervision.evidence import Evidence
from dimly.supervision.voted import Voted

# The rows and folds of a refit. With more, the refits would take longer than the fit itself.
_SAMPLE_ROWS, _N_FOLDS = 10_000, 3


class Removal(NamedTuple):
    """The sources, by name, and the single voters that a refit leaves out. `Removal()` leaves out nothing."""

    sources: frozenset[str] = frozenset()
    voters: frozenset[Voter] = frozenset()

    def applied_to(self, evidence: Evidence) -> Evidence:
        """Return `evidence` without these sources and voters."""
        left = []
        for source in (source for source in evidence.sources if source.name not in self.sources):
            names = {voter.name for voter in self.voters if voter.source == source.name}
            left.append(source.without_voters(names) if names and isinstance(source, Voted) else source)
        return evidence.with_sources(left)


class Refits:
    """Cached refits of the fit's leading model without some evidence, all on the same rows and folds.

    Each refit is made when it is first needed. Scores have shape (n_classes, n_rows).
    """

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
        self._exact_scores: dict[tuple[int, Removal], Array] = {}
        self._full_fitters: dict[int, Fitter] = {}

    def fold_scores(self, removal: Removal) -> list[Array]:
        """Return each fold's scores for all rows, from a model fitted without that fold and without `removal`."""
        if removal not in self._scores:
            if any(removal):
                # The refit with all the evidence comes first, since it is the warm start of the others.
                self.fold_scores(Removal())
            is_threaded = self.evidence.n_rows >= THREADED_CELLS
            folds = range(self.held_out.n_folds)
            self._scores[removal] = thread_map(lambda fold: self._fit_and_score(fold, removal), folds, is_threaded)
        return self._scores[removal]

    def _fit_and_score(self, fold: int, removal: Removal) -> Array:
        """Fit a model without `fold` and without `removal`, and return its scores for all rows."""
        recipe, training = self._recipe, removal.applied_to(self.held_out.folds.split(fold)[0])
        fitter, settings = self._train_quickly(recipe, training), self.audit.settings
        learner, objective = self._learners[recipe].approximation(settings.effort.sketch), fitter.objective
        if not any(removal):
            self._full_fitters[fold] = fitter
        elif recipe.traits.refits and not objective.is_convex and len(objective.rows):
            # A cold start may end in a poor local minimum, but a warm start retains what the removed source taught.
            # So the warm start is used only if its loss is clearly lower.
            start = learner.start(objective, warm=self._full_fitters[fold])
            warm = anneal(start, recipe.penalty, temperatures(objective)[-1:], settings.rough_effort(recipe))
            fitter = warm if warm.value < fitter.value - 1 else fitter
        if objective.evidence.observed:
            fitter = anneal_unlabelled_rows(learner, recipe, settings, fitter, settings.rough_effort(recipe))
        return self.audit.floor_scores(recipe.weight * fitter.scores())

    def _train_quickly(self, recipe: Recipe, evidence: Evidence) -> Fitter:
        """Train `recipe` on `evidence` from a cold start, with reduced effort."""
        settings = self.audit.settings
        objective = Objective(evidence, settings.criterion, self.audit.channels)
        return train(
            self._learners[recipe].approximation(settings.effort.sketch),
            objective,
            recipe.penalty,
            settings.rough_effort(recipe),
        )

    def _join_folds(self, fold_scores: list[Array]) -> Array:
        """Join the folds' scores into out-of-fold scores. A row without evidence gets the first fold's scores."""
        pooled = self.held_out.pooled([scores[:, self.held_out.rows(fold)] for fold, scores in enumerate(fold_scores)])
        return np.where(self.evidence.covered(), pooled, fold_scores[0])

    def _exact_model_scores(self, removal: Removal) -> list[Array]:
        """Return the out-of-fold scores of the model of exact labels, in a list that is empty if the fit had none.

        A refit is stacked with this model, and may give it more weight than the fit did.
        """
        if not (self.audit.state.baseline and can_calibrate(self.evidence.exact_labels())):
            return []
        return [self._join_folds([self._exact_fold_scores(fold, removal) for fold in range(self.held_out.n_folds)])]

    def _exact_fold_scores(self, fold: int, removal: Removal) -> Array:
        """Return the scores of a model trained on the exact labels outside `fold`."""
        recipe, training = self.audit.state.baseline[0], self.held_out.folds.split(fold)[0]
        # A class without exact labels gets stand-ins from the weak sources, which must not include the removed ones.
        # Without stand-ins, all removals share one model.
        removal = removal if len(stand_in_labels(training)) else Removal()
        if (fold, removal) not in self._exact_scores:
            fitter = self._train_quickly(recipe, exact_evidence(removal.applied_to(training), with_stand_ins=True))
            self._exact_scores[fold, removal] = self.audit.floor_scores(recipe.weight * fitter.scores())
        return self._exact_scores[fold, removal]

    def _posterior(self, removal: Removal) -> Array:
        """Return the refit's posterior, of shape (n_rows, n_classes), with each row's own check left out."""
        if removal not in self._posteriors:
            audit, evidence = self.audit, removal.applied_to(self.evidence)
            evidence = evidence.with_sources(filter(len, evidence.sources))
            channels = {name: channel for name, channel in audit.channels.items() if name not in removal.sources}
            scores = self._join_folds(self.fold_scores(removal))
            if exact_scores := self._exact_model_scores(removal):
                shares, calibration = stack(models := [scores, *exact_scores], evidence, channels)
                scores = calibration(np.tensordot(shares, models, axes=1))
            checked = np.flatnonzero(np.isin(self._rows, audit.sample.checked))
            arguments = audit.state.label_model, evidence, channels, scores, checked, None
            self._posteriors[removal] = cross_fitted_posterior(*arguments).T
        return self._posteriors[removal]

    def accuracy_loss(self, removal: Removal) -> Estimate:
        """Estimate the accuracy that the unchecked labels lose by `removal`, with a 95% interval.

        The rows on which the refits with and without the removal differ are known exactly. The checks among those rows
        show which refit is right more often.
        """
        audit, sample, target = self.audit, self.audit.sample, self.audit.target
        full, ablated = (target.predicted_mask(self._posterior(part)) for part in (Removal(), removal))
        differs, gain = np.zeros(audit.n_rows, dtype=bool), np.zeros(audit.n_rows)
        differs[self._rows] = np.any(full != ablated, axis=1)
        gain[self._rows] = (1.0 * full - ablated)[np.arange(len(full)), self.evidence.exact_labels()]
        win_rate = mean((1 + gain[sample.checked]) / 2, sample, among=differs[: sample.n_rows], new_rows=True)
        share = differs[self._rows].mean()
        value, lower, upper = (share * (2 * rate - 1) for rate in (win_rate[:3] if win_rate.n else (0.5, 0, 1)))
        return Estimate(value, lower, upper, win_rate.n)
