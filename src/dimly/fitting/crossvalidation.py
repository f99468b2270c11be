"""Fitting models on folds of the evidence, and finding each one's best penalty."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dimly.arrays import Array, first
from dimly.fitting import policy
from dimly.fitting.blending import rescaled
from dimly.fitting.candidates import candidate_recipes, has_only_rules, penalties_for
from dimly.fitting.heldout import HeldOut, Trial, best_of, excess
from dimly.fitting.recipes import Learners, Recipe
from dimly.fitting.training import train, with_unlabelled_rows
from dimly.models.base import Fitter
from dimly.parallel import thread_map
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels, Facts


class CrossValidation:
    def __init__(self, learners: Learners, evidence: Evidence, channels: Channels) -> None:
        self.learners, self.evidence, self.channels, self.settings = learners, evidence, channels, learners.settings
        self.held_out = HeldOut.dealt(evidence, channels, learners)
        has_groups = any(source.groups is not None for source in evidence.sources)
        least = policy.THREADED_GROUP_CELLS if has_groups else policy.THREADED_CELLS
        self._threaded = evidence.n_rows * learners.n_classes >= least
        self._explored: dict[Recipe, Trial | None] = {}

    def having(self, facts: dict[str, Facts]) -> "CrossValidation":
        return CrossValidation(self.learners, self.evidence.having(facts), self.channels)

    def with_channels(self, channels: Channels) -> "CrossValidation":
        return CrossValidation(self.learners, self.evidence, channels)

    def finalists(self, most: int | None = None) -> list[Trial]:
        """The best trial of each model that is in the running, among the simplest `most`."""
        finalists: list[Trial] = []
        dropped = set()
        for recipe in candidate_recipes(self.learners, self.evidence)[:most]:
            if (recipe.model, recipe.view) not in dropped and recipe not in self._explored:
                self._explored[recipe] = self._explore(recipe, best_of(finalists) if finalists else None)
            if (trial := self._explored.get(recipe)) is None:
                dropped.add((recipe.model, recipe.view))
            else:
                finalists.append(trial)
        return finalists

    def pilot(self, n_models: int = 1) -> Trial:
        return best_of(self.finalists(n_models))

    def best_of_model(self, recipe: Recipe) -> Trial:
        trial = self._explore(Recipe(recipe.model, recipe.size, view=recipe.view), None)
        assert trial is not None
        return trial

    def scores(self, recipe: Recipe) -> list[Array]:
        return self._walk(recipe, {}, range(self.held_out.n_folds))

    def unseen_scores(self, trial: Trial) -> Array:
        """Out of fold, for all rows. Those without evidence take the first fold's model."""
        scores, silent = self.held_out.pooled(trial.scores), np.flatnonzero(~self.evidence.covered())
        if len(silent):
            fitters: dict[int, Fitter] = {}
            self._walk(trial.recipe, fitters, range(1))
            scores[:, silent] = trial.recipe.weight * fitters[0].scores(silent)
        return scores

    def blended_scores(self, recipes: Sequence[Recipe]) -> list[Array]:
        by_recipe = [[recipe.weight * part for part in self.scores(recipe)] for recipe in recipes]
        return [np.sum(parts, axis=0) for parts in zip(*by_recipe, strict=True)]

    def judged(self, recipe: Recipe, scores: list[Array], guess: float = 1.0) -> Trial:
        if self.settings.may_rescale or recipe.annealed or (self.settings.may_judge and has_only_rules(self.evidence)):
            return rescaled(self.held_out, recipe, scores, guess)
        return Trial(recipe, scores, self.held_out.unit_losses(scores))

    def _walk(self, recipe: Recipe, fitters: dict[int, Fitter], folds: range) -> list[Array]:
        """Move each fold's fitter on to the recipe's penalty. Returns the held-out scores."""
        learner, effort = self.learners[recipe], self.settings.rough(recipe)

        def step(fold: int) -> Array:
            if fold not in fitters or self.settings.criterion.is_paper:
                fitters[fold] = train(learner, self.held_out.training(fold, recipe.exact_only), recipe.penalty, effort)
            else:
                fitters[fold].fit(recipe.penalty, effort)
            return with_unlabelled_rows(self.learners, recipe, fitters[fold], effort).scores(self.held_out.rows(fold))

        return thread_map(step, folds, self._threaded)

    def _explore(self, recipe: Recipe, rival: Trial | None) -> Trial | None:
        """The best penalty along a model's path, or None if it falls clearly behind `rival` on the first folds."""
        logger.info(f"Trying the {recipe.model} model on held-out evidence")
        folds, penalties = range(self.held_out.n_folds), penalties_for(self.learners, recipe, self.evidence)
        fitters: dict[int, Fitter] = {}
        early: list[Trial] = []
        whole: list[Trial] = []

        def extend() -> None:
            step = replace(recipe, penalty=penalties[len(early)])
            scores = self._walk(step, fitters, folds[: policy.QUALIFYING_FOLDS])
            early.append(self.judged(step, scores, early[-1].recipe.weight if early else 1.0))

        while len(early) < len(penalties) and not self._is_past_the_best(early):
            extend()
            if not recipe.traits.refits and len(early) >= policy.LEAST_BOOSTING_STEPS:
                hope = policy.BOOSTING_PATIENCE * max(early[-2].total - early[-1].total, 0)
                if self._is_outclassed(best_of(early), rival, hope):
                    return None
        if self._is_outclassed(best_of(early), rival):
            return None
        while len(whole) < len(penalties) and not self._is_past_the_best(whole):
            if len(whole) == len(early):
                extend()
            step, scores = early[len(whole)].recipe, early[len(whole)].scores
            scores = [part / step.weight for part in scores] + self._walk(step, fitters, folds[len(scores) :])
            whole.append(self.judged(step, scores, step.weight))
        errors = policy.NEARLY_BEST_RESCALED if self.settings.may_rescale else policy.NEARLY_BEST
        gaps = [excess(trial.losses, best_of(whole).losses) for trial in whole]
        return whole[first([gap <= errors * error for gap, error in gaps])]

    def _is_outclassed(self, trial: Trial, rival: Trial | None, hope: float = 0.0) -> bool:
        tried = self.held_out.folds.fold_of_unit < policy.QUALIFYING_FOLDS
        gap, error = excess(trial.losses[tried], (rival or trial).losses[tried])
        return gap > policy.OUTCLASSED_ERRORS * error + hope

    def _is_past_the_best(self, path: list[Trial]) -> bool:
        few = self.held_out.n_units <= policy.FEW_UNITS and len(self.held_out.rows(0)) <= policy.FEW_FOLD_ROWS
        if len(path) < (
            policy.LEAST_CHEAP_STEPS if few and path and path[0].recipe.traits.is_cheap else policy.LEAST_STEPS
        ):
            return False
        totals = [trial.total for trial in path]
        best, span = int(np.argmin(totals)), np.ptp(totals)
        gap, error = excess(path[-1].losses, path[best].losses)
        gain, gain_error = excess(path[-2].losses, path[-1].losses)
        levelled = span > policy.LEAST_SPAN and abs(gain) < np.clip(gain_error, *span * np.array(policy.LEVEL_SHARES))
        return bool(gap > error or best < len(path) - policy.STEPS_PAST_BEST or levelled)
