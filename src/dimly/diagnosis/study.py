"""What every part of a diagnosis rests on: the evidence, and scores for statements that a fit has not seen."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from dimly.arrays import Array, Matrix, safe_log
from dimly.estimators.classifier import WeakClassifier
from dimly.fitting.heldout import HeldOut, fold_count
from dimly.fitting.recipes import Learners, Recipe
from dimly.fitting.reliability import with_spreads
from dimly.fitting.selection import Selection
from dimly.objective.compiled import LIKELIHOOD, Objective
from dimly.objective.copies import without_copies
from dimly.objective.inference import posterior
from dimly.objective.row_sources import RowSources
from dimly.progress import logger
from dimly.supervision.evidence import fingerprint
from dimly.supervision.inputs import pandas_index


class Study:
    """Scores are classes by rows. `given` is the evidence as the user gave it, copies included."""

    def __init__(self, model: WeakClassifier, X: Any, y: Any, adjacency: Any) -> None:
        model._check_fitted()
        self.model, self.classes = model, model.classes_.tolist()
        self.table, self.given, settings = model._read(X, y, adjacency, self.classes)
        self.index = pandas_index(self.table)
        evidence, self.copies = without_copies(self.given)
        evidence, self.channels = model._learnt.applied_to(evidence)
        self.evidence, self.n_rows = with_spreads(evidence, model._learnt.spreads), evidence.n_rows
        own_rows = self.n_rows == len(model.probabilities_)
        transductive = model.model_ == "laplacian" or adjacency is not None or X is None
        self.scores = safe_log(model.probabilities_.T) if own_rows and transductive else model._scores(self.table)
        self.scores = np.maximum(self.scores - self.scores.max(axis=0), -300)
        folds, prints = model._folds, [fingerprint(source) for source in self.evidence.sources]
        same = folds is not None and own_rows and folds.fingerprints == prints and self._repeats_the_fit()
        self._kept_scores = folds.scores if folds is not None and same else None
        self.settings = replace(settings, seed=folds.seed) if folds is not None else settings
        n_folds = fold_count(self.evidence)
        self.held_out = HeldOut(self.evidence, self.settings.reading, self.channels, n_folds, self.settings.rng(3))
        self.can_hold_out = self.held_out.n_units >= 2

    def _repeats_the_fit(self) -> bool:
        eta = np.exp(self.scores[:, :2000])
        return bool(np.allclose(eta / eta.sum(axis=0), self.model.probabilities_[:2000].T, atol=1e-2))

    @cached_property
    def encoded(self) -> Matrix:
        return self.model._encoder.for_training(self.table)

    @cached_property
    def learners(self) -> Learners:
        return Learners(self.encoded, len(self.classes), self.settings)

    @property
    def has_features(self) -> bool:
        return self.settings.adjacency is not None or bool(np.ptp(self.scores, axis=1).max() > 0)

    @cached_property
    def fold_scores(self) -> list[Array]:
        """The folds that the fit already made, or else the fitted recipes again on each fold."""
        if self._kept_scores is not None:
            return self._kept_scores
        logger.info("Fitting on folds of the evidence")
        selection, recipes = Selection(self.learners, self.held_out), self.model._recipes
        if self.n_rows > 100_000:
            recipes = [replace(recipes[0], weight=sum(recipe.weight for recipe in recipes))]
        by_recipe = [[recipe.weight * part for part in selection.held_out_scores(recipe)] for recipe in recipes]
        return [np.sum(parts, axis=0) for parts in zip(*by_recipe, strict=True)]

    @cached_property
    def featureless_scores(self) -> list[Array]:
        """Each fold's scores from the class shares alone."""
        learners = Learners(
            np.zeros((self.n_rows, 0)), len(self.classes), replace(self.settings, model="linear", adjacency=None)
        )
        held_out = self.held_out
        if held_out.reading != LIKELIHOOD:
            held_out = HeldOut(self.evidence, LIKELIHOOD, self.channels, held_out.n_folds, self.settings.rng(3))
        return Selection(learners, held_out).held_out_scores(Recipe("linear", strength=1.0))

    def fair(self, scores: Array) -> Array:
        """Scores with a floor, for comparing fits. A class that a fold happens to lack must not decide between them."""
        return np.asarray(np.maximum(scores - scores.max(axis=0), -np.log(2 * self.n_rows * len(scores))))

    @cached_property
    def out_of_fold(self) -> Array:
        """Scores for all rows that their own evidence has had no part in."""
        if not self.can_hold_out:
            return self.scores
        return np.where(self.evidence.covered(), self.held_out.pooled(self.fold_scores), self.scores)

    @cached_property
    def row_sources(self) -> RowSources:
        return RowSources(self.evidence)

    @cached_property
    def log_evidence(self) -> Array:
        """The log-likelihood of all that is said of each row by itself."""
        total = np.zeros_like(self.scores)
        total[:, self.row_sources.rows] = self.row_sources.log_evidence(self.channels)[0]
        return total

    @cached_property
    def objective(self) -> Objective:
        """The likelihood of the observed statements."""
        return Objective(self.evidence.with_sources(self.evidence.observed), channels=self.channels)

    @cached_property
    def posterior(self) -> Array:
        """Class probabilities given out-of-fold scores and all the evidence."""
        return posterior(self.objective, self.out_of_fold)
