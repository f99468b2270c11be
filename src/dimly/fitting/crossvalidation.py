"""Fitting models on folds of the evidence, and finding each one's best penalty."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dimly.arrays import Array
from dimly.fitting.blending import rescaled
from dimly.fitting.candidates import candidate_recipes, penalties_for
from dimly.fitting.heldout import HeldOut, Trial, best_of, excess
from dimly.fitting.recipes import Learners, Recipe
from dimly.fitting.training import train, with_unlabelled_rows
from dimly.models.base import Fitter
from dimly.parallel import thread_map
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels, Facts

# Threads get in each other's way under these rows times classes; groups take many small steps.
THREADED_CELLS, _THREADED_GROUP_CELLS = 3000, 20_000
# A path of penalties is noisy, so it goes on for this many steps past its start, and past a best that is not clear.
_PATIENCE = 3
# To save time, it also ends once a step gains only such a share of all the gain.
_LEVEL_SHARES = 0.01, 0.03

# A model's place in `CrossValidation.starts`.
Family = tuple[str, float, str, bool, bool]


def _family(recipe: Recipe) -> Family:
    return recipe.model, recipe.size, recipe.view, recipe.exact_only, recipe.stand_ins


class CrossValidation:
    """`starts` has each model's best penalty so far, and each fold's fitter there.

    They outlast a change of channels or facts, since the folds stay the same. No fold starts from another's fit.
    """

    def __init__(
        self,
        learners: Learners,
        evidence: Evidence,
        channels: Channels,
        starts: dict[Family, tuple[float, dict[int, Fitter]]] | None = None,
    ) -> None:
        self.learners, self.evidence, self.channels, self.settings = learners, evidence, channels, learners.settings
        self.held_out = HeldOut.dealt(evidence, channels, learners)
        self.starts = dict(starts or {})
        has_groups = any(source.groups is not None for source in evidence.sources)
        least = _THREADED_GROUP_CELLS if has_groups else THREADED_CELLS
        self._threaded = evidence.n_rows * learners.n_classes >= least
        self._explored: dict[Recipe, Trial | None] = {}
        self._folds = range(self.held_out.n_folds)
        self._racing = self._folds[
            : 1 if self.held_out.n_units >= self.settings.effort.racing_units * len(self._folds) else 2
        ]

    def having(self, facts: dict[str, Facts]) -> "CrossValidation":
        return CrossValidation(self.learners, self.evidence.having(facts), self.channels, self.starts)

    def with_channels(self, channels: Channels) -> "CrossValidation":
        return CrossValidation(self.learners, self.evidence, channels, self.starts)

    def starting_from(self, other: "CrossValidation") -> "CrossValidation":
        return CrossValidation(self.learners, self.evidence, self.channels, other.starts)

    def finalists(self, most: int | None = None) -> list[Trial]:
        """The best trial of each model that is in the running, among the simplest `most`."""
        finalists: list[Trial] = []
        for recipe in candidate_recipes(self.learners, self.evidence)[:most]:
            leader = best_of(finalists) if finalists else None
            if recipe not in self._explored and self._deserves_a_try(recipe, leader):
                self._explored[recipe] = self._explore(recipe, leader)
            if (trial := self._explored.get(recipe)) is not None:
                finalists.append(trial)
        return finalists

    def _deserves_a_try(self, recipe: Recipe, leader: Trial | None) -> bool:
        """A model gets another size only while it leads."""
        is_new = all((one.model, one.view) != (recipe.model, recipe.view) for one in self._explored)
        return is_new or (leader is not None and leader.recipe.model == recipe.model)

    def pilot(self, n_models: int = 1) -> Trial:
        return best_of(self.finalists(n_models))

    def best_of_model(self, recipe: Recipe) -> Trial:
        trial = self._explore(Recipe(recipe.model, recipe.size, view=recipe.view), None)
        assert trial is not None
        return trial

    def start_for(self, recipe: Recipe) -> Fitter | None:
        """A fold's fitter, from which a fit on all the evidence can go on."""
        return self.starts.get(_family(recipe), (0, {}))[1].get(0)

    def scores(self, recipe: Recipe) -> list[Array]:
        return self.walk(recipe, {}, self._folds)

    def unseen_scores(self, trial: Trial) -> Array:
        """Out of fold, for all rows. Those without evidence take the first fold's model."""
        scores = self.held_out.pooled(trial.scores)
        silent = np.flatnonzero(~self.evidence.covered())
        if len(silent):
            fitters: dict[int, Fitter] = {}
            self.walk(trial.recipe, fitters, range(1))
            scores[:, silent] = trial.recipe.weight * fitters[0].scores(silent)
        return scores

    def blended_scores(self, recipes: Sequence[Recipe]) -> list[Array]:
        by_recipe = [[recipe.weight * part for part in self.scores(recipe)] for recipe in recipes]
        return [np.sum(parts, axis=0) for parts in zip(*by_recipe, strict=True)]

    def trial(self, recipe: Recipe, scores: list[Array]) -> Trial:
        if (
            self.settings.may_rescale
            or recipe.annealed
            or (self.settings.may_calibrate and self.evidence.has_only_rules)
        ):
            return rescaled(self.held_out, recipe, scores)
        return Trial(recipe, scores, self.held_out.unit_losses(scores))

    def walk(self, recipe: Recipe, fitters: dict[int, Fitter], folds: range) -> list[Array]:
        """Move each fold's fitter on to the recipe's penalty. Returns the held-out scores."""
        learner = self.learners[recipe].sketch(self.settings.effort.sketch)
        effort = self.settings.rough(recipe)
        starts = self.starts.get(_family(recipe), (0, {}))[1]

        def step(fold: int) -> Array:
            objective = self.held_out.training(fold, recipe.exact_only, recipe.stand_ins)
            if fold not in fitters and fold in starts:
                fitters[fold] = learner.start(objective, warm=starts[fold])
            if fold not in fitters or self.settings.criterion.is_min_entropy:
                fitters[fold] = train(learner, objective, recipe.penalty, effort)
            else:
                fitters[fold].fit(recipe.penalty, effort)
            return with_unlabelled_rows(learner, recipe, self.settings, fitters[fold], effort).scores(
                self.held_out.rows(fold)
            )

        return thread_map(step, folds, self._threaded)

    def _explore(self, recipe: Recipe, rival: Trial | None) -> Trial | None:
        """The best penalty along a model's path, or None if it falls clearly behind `rival` on the first folds."""
        logger.info(f"Trying the {recipe.model} model on held-out evidence")
        path = _Path(self, recipe)
        while path.can_go_on and not self._is_past_the_best(path.early, path.has_been_walked):
            path.extend(self._racing)
            if not recipe.traits.refits and len(path.early) >= _PATIENCE:
                # Boosting is slow, so it is dropped once even another such gain would not catch up.
                hope = max(path.early[-2].total - path.early[-1].total, 0)
                if self._is_outclassed(best_of(path.early), rival, hope):
                    return None
        if self._is_outclassed(best_of(path.early), rival):
            return None
        # The other folds try only the steps that the first could not tell from the best.
        close = self._close_to_the_best(path.early) if len(self._racing) > 1 else [self._chosen(path.early)]
        whole = [path.completed(step, self._folds) for step in range(close[0], close[-1] + 1)]
        while len(whole) > 1 and best_of(whole) is whole[-1] and not self._is_past_the_best(whole, True):
            if (step := close[0] + len(whole)) == len(path.early):
                if not path.can_go_on:
                    break
                path.extend(self._racing)
            whole.append(path.completed(step, self._folds))
        chosen = self._chosen(whole)
        if recipe.traits.refits and not self.settings.criterion.is_min_entropy:
            self.starts[_family(recipe)] = whole[chosen].recipe.penalty, path.fitters_at[close[0] + chosen]
        return whole[chosen]

    def _close_to_the_best(self, path: list[Trial]) -> list[int]:
        """Return the steps whose losses are within a standard error of the least."""
        gaps = [excess(trial.losses, best_of(path).losses) for trial in path]
        return [step for step, (gap, error) in enumerate(gaps) if gap <= error]

    def _chosen(self, path: list[Trial]) -> int:
        return int(np.argmin([trial.total for trial in path]))

    def _is_outclassed(self, trial: Trial, rival: Trial | None, hope: float = 0.0) -> bool:
        tried = self.held_out.folds.fold_of_unit < len(self._racing)
        gap, error = excess(trial.losses[tried], (rival or trial).losses[tried])
        return gap > self.settings.effort.outclassed * error + hope

    def _is_past_the_best(self, path: list[Trial], began_near_it: bool) -> bool:
        if len(path) < (2 if began_near_it else max((_PATIENCE + 1) // self.settings.effort.stride, 2)):
            return False
        totals = [trial.total for trial in path]
        best, span = int(np.argmin(totals)), np.ptp(totals)
        gap, error = excess(path[-1].losses, path[best].losses)
        gain, gain_error = excess(path[-2].losses, path[-1].losses)
        levelled = abs(gain) < np.clip(gain_error, *span * np.array(_LEVEL_SHARES))
        return bool(
            gap > error or best < len(path) - _PATIENCE or levelled or (began_near_it and gain < gain_error / 2)
        )


class _Path:
    """One model's fitters on their way down its penalties. `early` has a trial on the first folds for each step."""

    def __init__(self, validation: CrossValidation, recipe: Recipe) -> None:
        self.validation, self.recipe = validation, recipe
        self.penalties = penalties_for(validation.learners, recipe, validation.evidence)
        self.has_been_walked = _family(recipe) in validation.starts
        if self.has_been_walked:
            self.penalties = self.penalties[max(self.penalties.index(validation.starts[_family(recipe)][0]) - 1, 0) :]
        self.early: list[Trial] = []
        self.fitters_at: dict[int, dict[int, Fitter]] = defaultdict(dict)
        self._fitters: dict[int, Fitter] = {}

    @property
    def can_go_on(self) -> bool:
        return len(self.early) < len(self.penalties)

    def _walk(self, step: int, folds: range) -> list[Array]:
        scores = self.validation.walk(replace(self.recipe, penalty=self.penalties[step]), self._fitters, folds)
        self.fitters_at[step] |= {fold: self._fitters[fold].snapshot() for fold in folds}
        return scores

    def extend(self, folds: range) -> None:
        step = len(self.early)
        self.early.append(
            self.validation.trial(replace(self.recipe, penalty=self.penalties[step]), self._walk(step, folds))
        )

    def completed(self, step: int, folds: range) -> Trial:
        """The step's trial on all folds. A stronger penalty comes first, which avoids poor minima."""
        early, rest = self.early[step], folds[len(self.early[step].scores) :]
        if step and rest and rest[0] not in self._fitters and self.recipe.traits.refits and not self.has_been_walked:
            self._walk(max(step - 2, 0), rest)
        scores = [part / early.recipe.weight for part in early.scores] + self._walk(step, rest)
        return self.validation.trial(early.recipe, scores)
