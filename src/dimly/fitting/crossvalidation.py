"""Cross-validate models on folds of the evidence, and find each model's best penalty."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dimly.arrays import Array
from dimly.fitting.blending import rescaled_trial
from dimly.fitting.candidates import candidate_recipes, penalties_for
from dimly.fitting.heldout import HeldOut, Trial, best_of, paired_difference
from dimly.fitting.recipes import Learners, Recipe
from dimly.fitting.training import anneal_unlabelled_rows, train
from dimly.models.base import Fitter
from dimly.parallel import thread_map
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels, SourceParameters

# The rows times classes from which threads pay off. Groups take many small steps, so they need a larger table.
THREADED_CELLS, _THREADED_GROUP_CELLS = 3000, 20_000
# Held-out losses are noisy, so a path takes this many steps past its start, and past a best step that is not clear.
_PATIENCE = 3
# A path also ends once a step's gain is under its standard error, clipped to these shares of the losses' range.
_PLATEAU_SHARES = 0.01, 0.03

# A model's key in `CrossValidation.starts`: the recipe's model, size, view, exact_only and stand_ins.
ModelKey = tuple[str, float, str, bool, bool]


def _model_key(recipe: Recipe) -> ModelKey:
    """Return the key that identifies a recipe's model regardless of its penalty, weight and annealing."""
    return recipe.model, recipe.size, recipe.view, recipe.exact_only, recipe.stand_ins


class CrossValidation:
    """The cross-validation of candidate models on one body of evidence, under fixed channels.

    A model's penalties are screened on the first one or two folds, and only the best are fitted on the other folds.

    `starts` has each model's best penalty so far, with each fold's fitter at that penalty. These warm starts remain
    valid when the channels or the sources' parameters change, since the folds stay the same. No fold starts from
    another fold's fit.
    """

    def __init__(
        self,
        learners: Learners,
        evidence: Evidence,
        channels: Channels,
        starts: dict[ModelKey, tuple[float, dict[int, Fitter]]] | None = None,
    ) -> None:
        self.learners, self.evidence, self.channels, self.settings = learners, evidence, channels, learners.settings
        self.held_out = HeldOut.for_fit(evidence, channels, learners)
        self.starts = dict(starts or {})
        has_groups = any(source.groups is not None for source in evidence.sources)
        min_threaded_cells = _THREADED_GROUP_CELLS if has_groups else THREADED_CELLS
        self._threaded = evidence.n_rows * learners.n_classes >= min_threaded_cells
        self._best_trials: dict[Recipe, Trial | None] = {}
        self._folds = range(self.held_out.n_folds)
        self._screening_folds = self._folds[
            : 1 if self.held_out.n_units >= self.settings.effort.screening_units * len(self._folds) else 2
        ]

    def with_parameters(self, facts: dict[str, SourceParameters]) -> "CrossValidation":
        """Return a new cross-validation in which the sources have these parameters, keeping the warm starts."""
        return CrossValidation(self.learners, self.evidence.with_parameters(facts), self.channels, self.starts)

    def with_channels(self, channels: Channels) -> "CrossValidation":
        """Return a new cross-validation under these channels, keeping the warm starts."""
        return CrossValidation(self.learners, self.evidence, channels, self.starts)

    def starting_from(self, other: "CrossValidation") -> "CrossValidation":
        """Return a new cross-validation of this evidence that uses the warm starts of `other`."""
        return CrossValidation(self.learners, self.evidence, self.channels, other.starts)

    def finalists(self, n_models: int | None = None) -> list[Trial]:
        """Cross-validate the candidate models, and return the best trial of each that does not fall clearly behind.

        `n_models` limits the comparison to that many of the simplest candidates. Results are cached.
        """
        finalists: list[Trial] = []
        for recipe in candidate_recipes(self.learners, self.evidence)[:n_models]:
            leader = best_of(finalists) if finalists else None
            if recipe not in self._best_trials and self._should_try(recipe, leader):
                self._best_trials[recipe] = self._search_penalties(recipe, leader)
            if (trial := self._best_trials.get(recipe)) is not None:
                finalists.append(trial)
        return finalists

    def _should_try(self, recipe: Recipe, leader: Trial | None) -> bool:
        """Return whether to try the recipe: its model and view are new, or it is another size of the leading model."""
        is_new = all((tried.model, tried.view) != (recipe.model, recipe.view) for tried in self._best_trials)
        return is_new or (leader is not None and leader.recipe.model == recipe.model)

    def best_simple_trial(self, n_models: int = 1) -> Trial:
        """Return the best trial among the `n_models` simplest candidates, as a cheap stand-in for the final model."""
        return best_of(self.finalists(n_models))

    def best_of_model(self, recipe: Recipe) -> Trial:
        """Search the penalties of the recipe's model, and return the trial with the lowest held-out loss."""
        trial = self._search_penalties(Recipe(recipe.model, recipe.size, view=recipe.view), None)
        assert trial is not None
        return trial

    def warm_start_for(self, recipe: Recipe) -> Fitter | None:
        """Return the first fold's fitter for the recipe's model, to warm-start the final fit, or else None."""
        return self.starts.get(_model_key(recipe), (0, {}))[1].get(0)

    def scores(self, recipe: Recipe) -> list[Array]:
        """Fit the recipe on every fold, and return each fold's held-out scores, without the recipe's weight."""
        return self.fit_folds(recipe, {}, self._folds)

    def out_of_fold_scores(self, trial: Trial) -> Array:
        """Return the trial's out-of-fold scores for all rows, with shape (n_classes, n_rows).

        Rows without evidence are in no fold, and are scored by the first fold's model.
        """
        scores = self.held_out.pooled(trial.scores)
        unlabelled = np.flatnonzero(~self.evidence.covered())
        if len(unlabelled):
            fitters: dict[int, Fitter] = {}
            self.fit_folds(trial.recipe, fitters, range(1))
            scores[:, unlabelled] = trial.recipe.weight * fitters[0].scores(unlabelled)
        return scores

    def blended_scores(self, recipes: Sequence[Recipe]) -> list[Array]:
        """Fit the recipes on every fold, and return each fold's held-out scores, summed with the recipes' weights."""
        by_recipe = [[recipe.weight * part for part in self.scores(recipe)] for recipe in recipes]
        return [np.sum(parts, axis=0) for parts in zip(*by_recipe, strict=True)]

    def trial(self, recipe: Recipe, scores: list[Array]) -> Trial:
        """Return a `Trial` with the held-out losses of these scores.

        The scores are rescaled first if the settings allow it, the recipe is annealed, or rules are the only weak
        evidence and `alpha` is automatic.
        """
        if (
            self.settings.may_rescale
            or recipe.annealed
            or (self.settings.may_calibrate and self.evidence.has_only_pseudo_labels)
        ):
            return rescaled_trial(self.held_out, recipe, scores)
        return Trial(recipe, scores, self.held_out.unit_losses(scores))

    def fit_folds(self, recipe: Recipe, fitters: dict[int, Fitter], folds: range) -> list[Array]:
        """Fit the recipe on each of `folds`, and return their held-out scores.

        `fitters` maps a fold to its fitter and is updated in place, so that a call with the next penalty continues from
        it. Under the minimum-entropy principle, every fit starts afresh.
        """
        learner = self.learners[recipe].approximation(self.settings.effort.sketch)
        effort = self.settings.rough_effort(recipe)
        starts = self.starts.get(_model_key(recipe), (0, {}))[1]

        def fit_fold(fold: int) -> Array:
            """Fit one fold, warm-started where possible, and return the scores of its held-out rows."""
            objective = self.held_out.training_objective(fold, recipe.exact_only, recipe.stand_ins)
            if fold not in fitters and fold in starts:
                fitters[fold] = learner.start(objective, warm=starts[fold])
            if fold not in fitters or self.settings.criterion.is_min_entropy:
                fitters[fold] = train(learner, objective, recipe.penalty, effort)
            else:
                fitters[fold].fit(recipe.penalty, effort)
            return anneal_unlabelled_rows(learner, recipe, self.settings, fitters[fold], effort).scores(
                self.held_out.rows(fold)
            )

        return thread_map(fit_fold, folds, self._threaded)

    def _search_penalties(self, recipe: Recipe, rival: Trial | None) -> Trial | None:
        """Search a model's regularisation path, and return the trial at its best penalty.

        Return None if the model falls clearly behind `rival` on the screening folds. The fitters at the best penalty
        are kept in `starts`, where the model can be warm-started.
        """
        logger.info(f"Trying the {recipe.model} model on held-out evidence")
        path = _PenaltyPath(self, recipe)
        # Lower the penalty on the screening folds until the loss stops improving.
        while path.has_next_penalty and not self._is_past_the_best(path.screening_trials, path.was_searched_before):
            path.extend(self._screening_folds)
            if not recipe.traits.refits and len(path.screening_trials) >= _PATIENCE:
                # Boosting is slow, so drop it if even a repeat of the last step's gain would not catch up.
                last_gain = max(path.screening_trials[-2].total - path.screening_trials[-1].total, 0)
                if self._is_outclassed(best_of(path.screening_trials), rival, last_gain):
                    return None
        if self._is_outclassed(best_of(path.screening_trials), rival):
            return None
        # Fit the other folds only at the steps that the screening could not tell from the best.
        close_steps = (
            self._steps_near_best(path.screening_trials)
            if len(self._screening_folds) > 1
            else [self._best_step(path.screening_trials)]
        )
        full_trials = [
            path.trial_on_all_folds(step, self._folds) for step in range(close_steps[0], close_steps[-1] + 1)
        ]
        # While the weakest penalty is the best on all folds, try a weaker one.
        while (
            len(full_trials) > 1
            and best_of(full_trials) is full_trials[-1]
            and not self._is_past_the_best(full_trials, True)
        ):
            if (step := close_steps[0] + len(full_trials)) == len(path.screening_trials):
                if not path.has_next_penalty:
                    break
                path.extend(self._screening_folds)
            full_trials.append(path.trial_on_all_folds(step, self._folds))
        chosen = self._best_step(full_trials)
        if recipe.traits.refits and not self.settings.criterion.is_min_entropy:
            self.starts[_model_key(recipe)] = (
                full_trials[chosen].recipe.penalty,
                path.fitters_at[close_steps[0] + chosen],
            )
        return full_trials[chosen]

    def _steps_near_best(self, path: list[Trial]) -> list[int]:
        """Return the steps of the path whose held-out loss is within one standard error of the lowest."""
        excess_losses = [paired_difference(trial.losses, best_of(path).losses) for trial in path]
        return [step for step, (gap, error) in enumerate(excess_losses) if gap <= error]

    def _best_step(self, path: list[Trial]) -> int:
        """Return the step of the path with the lowest held-out loss."""
        return int(np.argmin([trial.total for trial in path]))

    def _is_outclassed(self, trial: Trial, rival: Trial | None, allowance: float = 0.0) -> bool:
        """Return whether the trial's loss on the screening folds is clearly above the rival's.

        The gap must exceed the effort's number of standard errors plus `allowance`. With no rival, return False.
        """
        in_screening_folds = self.held_out.folds.fold_of_unit < len(self._screening_folds)
        gap, error = paired_difference(trial.losses[in_screening_folds], (rival or trial).losses[in_screening_folds])
        return gap > self.settings.effort.drop_at_standard_errors * error + allowance

    def _is_past_the_best(self, path: list[Trial], began_near_best: bool) -> bool:
        """Return whether to stop lowering the penalty, because the held-out loss has risen or levelled off.

        A path that began near an earlier best penalty may stop sooner.
        """
        if len(path) < (2 if began_near_best else max((_PATIENCE + 1) // self.settings.effort.stride, 2)):
            return False
        totals = [trial.total for trial in path]
        best, span = int(np.argmin(totals)), np.ptp(totals)
        gap, error = paired_difference(path[-1].losses, path[best].losses)
        gain, gain_error = paired_difference(path[-2].losses, path[-1].losses)
        has_levelled_off = abs(gain) < np.clip(gain_error, *span * np.array(_PLATEAU_SHARES))
        return bool(
            gap > error
            or best < len(path) - _PATIENCE
            or has_levelled_off
            or (began_near_best and gain < gain_error / 2)
        )


class _PenaltyPath:
    """One model's regularisation path: its fits at a sequence of decreasing penalties.

    `screening_trials` has a trial on the screening folds for each step taken so far. `fitters_at` has a snapshot of the
    fitters by step and fold. A model that was searched before starts one step above its best penalty.
    """

    def __init__(self, validation: CrossValidation, recipe: Recipe) -> None:
        self.validation, self.recipe = validation, recipe
        self.penalties = penalties_for(validation.learners, recipe, validation.evidence)
        self.was_searched_before = _model_key(recipe) in validation.starts
        if self.was_searched_before:
            self.penalties = self.penalties[
                max(self.penalties.index(validation.starts[_model_key(recipe)][0]) - 1, 0) :
            ]
        self.screening_trials: list[Trial] = []
        self.fitters_at: dict[int, dict[int, Fitter]] = defaultdict(dict)
        self._fitters: dict[int, Fitter] = {}

    @property
    def has_next_penalty(self) -> bool:
        """Whether any penalty remains to be tried."""
        return len(self.screening_trials) < len(self.penalties)

    def _fit_step(self, step: int, folds: range) -> list[Array]:
        """Fit these folds at the step's penalty, snapshot their fitters, and return their held-out scores."""
        scores = self.validation.fit_folds(replace(self.recipe, penalty=self.penalties[step]), self._fitters, folds)
        self.fitters_at[step] |= {fold: self._fitters[fold].snapshot() for fold in folds}
        return scores

    def extend(self, folds: range) -> None:
        """Fit the next penalty on these folds, and append its trial to `screening_trials`."""
        step = len(self.screening_trials)
        self.screening_trials.append(
            self.validation.trial(replace(self.recipe, penalty=self.penalties[step]), self._fit_step(step, folds))
        )

    def trial_on_all_folds(self, step: int, folds: range) -> Trial:
        """Fit the folds that the screening left out at this step, and return the step's trial on all folds.

        A fold that has not been fitted yet starts at a stronger penalty, which avoids poor local minima.
        """
        screening_trial, other_folds = self.screening_trials[step], folds[len(self.screening_trials[step].scores) :]
        if (
            step
            and other_folds
            and other_folds[0] not in self._fitters
            and self.recipe.traits.refits
            and not self.was_searched_before
        ):
            self._fit_step(max(step - 2, 0), other_folds)
        scores = [part / screening_trial.recipe.weight for part in screening_trial.scores] + self._fit_step(
            step, other_folds
        )
        return self.validation.trial(screening_trial.recipe, scores)
