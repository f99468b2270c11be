"""Choosing models and their strengths by the likelihood of held-out statements."""

from dataclasses import replace

import numpy as np

from dimly.arrays import Array
from dimly.fitting.blending import blend, rescaled
from dimly.fitting.heldout import HeldOut, Trial, excess
from dimly.fitting.recipes import Learners, Recipe, Settings
from dimly.fitting.training import (
    ROUGH,
    anneal,
    bring_in_unlabelled,
    learn_channels,
    temperatures,
    train,
    unlabelled_rows,
)
from dimly.models.base import Effort, Fitter
from dimly.objective.channels import Channels
from dimly.objective.compiled import Objective
from dimly.parallel import thread_map
from dimly.progress import logger
from dimly.supervision.evidence import Evidence

# A model must keep up with the best on this many folds to be tried on the rest.
_QUALIFYING_FOLDS = 2


class Selection:
    def __init__(self, learners: Learners, held_out: HeldOut) -> None:
        self.learners, self.held_out, self.settings = learners, held_out, learners.settings
        self.effort = Effort(min(self.settings.max_iter, 200), ROUGH)
        # Threads only get in each other's way on small problems, above all with groups' many small steps.
        has_groups = any(source.groups is not None for source in held_out.evidence.sources)
        self._threaded = learners.X.shape[0] * learners.n_classes >= (20_000 if has_groups else 3000)
        # A model that the user names is fitted as it is; only "auto" may change its confidence.
        automatic = self.settings.model == "auto" and self.settings.alpha is None
        self.rescales = automatic and held_out.reading.principle == "likelihood"
        self._explored: dict[Recipe, Trial | None] = {}

    def _walk(self, recipe: Recipe, fitters: dict[int, Fitter], folds: range) -> list[Array]:
        """Move each fold's fitter on to the recipe's strength. Returns the held-out scores."""
        learner = self.learners[recipe]

        def step(fold: int) -> Array:
            objective = self.held_out.training(fold)
            if fold not in fitters or objective.reading.principle == "min_entropy":
                fitters[fold] = train(learner, objective, recipe.strength, self.effort)
            else:
                anneal(fitters[fold], recipe.strength, temperatures(objective)[-1:], self.effort)
            fitter = fitters[fold]
            if recipe.annealed:
                upper_bound = self.settings.unlabelled == "entropy"
                fitter = bring_in_unlabelled(learner, fitter, recipe.strength, self.effort, upper_bound)
            return fitter.scores(self.held_out.rows(fold))

        return thread_map(step, folds, self._threaded)

    def held_out_scores(self, recipe: Recipe) -> list[Array]:
        return self._walk(recipe, {}, range(self.held_out.n_folds))

    def _judged(self, recipe: Recipe, scores: list[Array], path: list[Trial]) -> Trial:
        if self.rescales or recipe.annealed:
            return rescaled(self.held_out, recipe, scores, path[-1].recipe.weight if path else 1.0)
        return Trial(recipe, scores, self.held_out.unit_losses(scores))

    def _explore(self, recipe: Recipe, rival: Trial | None) -> Trial | None:
        """The best strength along a model's path, or None if it falls clearly behind `rival` early on."""
        logger.info(f"Trying the {recipe.model} model on held-out evidence")
        n_folds = self.held_out.n_folds
        first, rest = range(min(_QUALIFYING_FOLDS, n_folds)), range(min(_QUALIFYING_FOLDS, n_folds), n_folds)
        early: dict[int, Fitter] = {}
        path: list[Trial] = []
        strengths = self.learners.strengths(recipe)

        def extend() -> None:
            step = replace(recipe, strength=strengths[len(path)])
            scores = self._walk(step, early, first)
            path.append(self._judged(step, scores, path))

        def is_outclassed(patience: float) -> bool:
            """Whether the rival leads clearly, even if the last gain were to come `patience` times more."""
            if rival is None:
                return False
            tried, best = self.held_out.folds.fold_of_unit < len(first), min(path, key=lambda trial: trial.total)
            gap, error = excess(best.losses[tried], rival.losses[tried])
            return gap > 2.5 * error + (patience and patience * max(path[-2].total - path[-1].total, 0))

        while len(path) < len(strengths) and not self._past_the_best(path):
            extend()
            if recipe.model == "trees" and len(path) >= 3 and is_outclassed(patience=1.5):
                return None
        if is_outclassed(patience=0):
            return None
        late: dict[int, Fitter] = {}
        whole: list[Trial] = []
        while len(whole) < len(strengths) and not self._past_the_best(whole):
            if len(whole) == len(path):
                extend()
            step = path[len(whole)]
            scores = [part / step.recipe.weight for part in step.scores] + self._walk(step.recipe, late, rest)
            whole.append(self._judged(step.recipe, scores, [*whole, step]))
        return smoothest_nearly_best(whole, 0.1 if self.rescales else 0.5)

    def _past_the_best(self, path: list[Trial]) -> bool:
        # With few statements the path is noisy and a step is cheap, so a linear model walks most of it.
        few = self.held_out.n_units <= 200 and len(self.held_out.rows(0)) <= 500
        if len(path) < 4 or (few and path[0].recipe.model == "linear" and len(path) < 7):
            return False
        totals = [trial.total for trial in path]
        best = int(np.argmin(totals))
        gap, error = excess(path[-1].losses, path[best].losses)
        last_gain, last_error = excess(path[-2].losses, path[-1].losses)
        spanned = max(totals) - totals[best]
        levelled = spanned > 5 and abs(last_gain) < max(0.01 * spanned, min(0.03 * spanned, last_error))
        return (best < len(path) - 1 and gap > error) or best < len(path) - 3 or levelled

    def finalists(self, most: int | None = None) -> list[Trial]:
        """The best trial of each model that is in the running, among the simplest `most`."""
        finalists: list[Trial] = []
        for recipe in self.learners.candidates(self.held_out.evidence)[:most]:
            if recipe.model == "kernel" and self._explored.get(Recipe("kernel"), True) is None:
                continue
            if recipe not in self._explored:
                self._explored[recipe] = self._explore(recipe, min(finalists, key=lambda one: one.total, default=None))
            trial = self._explored[recipe]
            finalists += [] if trial is None else [trial]
        return finalists

    def pilot(self, n_models: int) -> Trial:
        return min(self.finalists(n_models), key=lambda trial: trial.total)

    def joint_channels(self) -> Channels:
        """Channels learnt by EM together with the simplest model, which has the least room to memorise noise."""
        recipe = self.pilot(1).recipe
        objective = Objective(self.held_out.evidence, channels=self.held_out.channels)
        if self.learners[recipe].refits:
            fitter = train(self.learners[recipe], objective, recipe.strength, self.effort)
            learn_channels(fitter, recipe.strength, self.effort)
        return objective.channels

    def with_unlabelled(self, plain: Trial) -> Trial:
        """The annealed form of a trial, if the balance is known and the evidence does not object, or it favours it."""
        evidence = self.held_out.evidence
        if not self.learners[plain.recipe].refits:
            return plain
        logger.info(f"Trying the unlabelled rows with the {plain.recipe.model} model")
        recipe = replace(plain.recipe, annealed=True)
        annealed = self._judged(recipe, self.held_out_scores(recipe), [])
        gap, error = excess(annealed.losses, plain.losses)
        forced = self.settings.unlabelled != "auto"
        return annealed if forced or gap < (2 * error if evidence.has_balance else -2 * error) else plain

    def choose(self) -> tuple[list[Recipe], Trial]:
        """The recipes to fit, heaviest first, and the held-out record of their blend."""
        finalists = self.finalists()
        if wants_unlabelled(self.settings, self.held_out.evidence):
            leaders = sorted(finalists, key=lambda trial: trial.total)[:2]
            finalists = [
                self.with_unlabelled(trial)
                if trial.recipe.model == "graph" or any(trial is one for one in leaders)
                else trial
                for trial in finalists
                if self.settings.unlabelled == "auto" or any(trial is one for one in leaders)
            ]
        if not self.rescales:
            best = min(finalists, key=lambda trial: trial.total)
            return [best.recipe], best
        return blend(self.held_out, finalists, self.settings.rng(7))


def wants_unlabelled(settings: Settings, evidence: Evidence) -> bool:
    """Whether unlabelled rows may be brought in after the fit. The paper's principle has them from the start."""
    if settings.unlabelled == "ignore" or settings.reading.principle == "min_entropy":
        return False
    share = unlabelled_rows(evidence).mean()
    return bool(share >= 0.2 or (share > 0 and settings.unlabelled != "auto"))


def smoothest_nearly_best(path: list[Trial], standard_errors: float) -> Trial:
    best = min(path, key=lambda trial: trial.total)
    for trial in path:
        gap, error = excess(trial.losses, best.losses)
        if gap <= standard_errors * error:
            return trial
    return best
