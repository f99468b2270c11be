"""Compute the out-of-fold scores and posteriors that every part of a diagnosis uses."""

import warnings
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import compress, groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone

from dimly.arrays import Array, Matrix, log_softmax, safe_log, softmax
from dimly.diagnosis.cross_fitting import cross_fitted_posterior
from dimly.diagnosis.sources.suspects import suspicion_of_class_sets, suspicion_of_shares
from dimly.estimation import Sample
from dimly.estimators.base import state_of
from dimly.estimators.classifier import WeakClassifier, read_inputs
from dimly.features.text import Text
from dimly.fitting.blending import stack_out_of_fold
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.duplicate_rows import merge_groupings, near_duplicate_groups
from dimly.fitting.gate import GateFit, with_other_logits
from dimly.fitting.heldout import HeldOut
from dimly.fitting.recipes import Learners, Recipe
from dimly.fitting.state import FitState, digest_of
from dimly.fitting.tuned import texts_of
from dimly.kinds.copies import without_copies
from dimly.kinds.descriptions import with_descriptions
from dimly.kinds.labels import as_supervision, sample_of_checks
from dimly.label_model.calibration import can_calibrate
from dimly.label_model.pilots import thin_pilot_votes
from dimly.label_model.voter_structure import is_part_of_multilabel
from dimly.objective.compiled import LIKELIHOOD, Objective
from dimly.progress import logger
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import fingerprint
from dimly.supervision.inputs import pandas_index
from dimly.supervision.roles import Exact
from dimly.supervision.source import Source, Suspicion
from dimly.supervision.voted import Voted

# Near-duplicates are ignored unless this share of the checked rows has one. Fewer hardly change an estimate.
_MIN_DUPLICATED_SHARE = 0.05


class CheckedRows(NamedTuple):
    """The checked rows, their true classes, and their class probabilities computed without their own checks.

    `labels` uses each row's features and weak evidence, and `predictions` its features alone. Both have shape
    (n_checked, n_classes).
    """

    rows: Array
    truth: Array
    labels: Array
    predictions: Array


class Audit:
    """A fitted classifier together with its data, and the out-of-fold scores that a diagnosis needs.

    Scores and posteriors have shape (n_classes, n_rows), unless a method says otherwise. Costly parts are computed on
    first use.

    Attributes
    ----------
    state : The fit, without any fine-tuned model.
    given : The evidence as the user gave it, including voters that duplicate another. `copies` lists those.
    evidence, channels : The evidence as the label model reads it, and the sources' confusion matrices.
    scores : The fitted model's scores, which are not held out.
    held_out : The cross-validation folds.
    sample : The checks and their inclusion probabilities. It is empty if they cannot measure accuracy.
    n_random_checks : The number of checks that were drawn at random and answered.
    n_rows : The number of rows. The first `sample.n_rows` are in today's table, and any others have left it.
    """

    scores: Array

    def __init__(self, model: WeakClassifier, X: Any, y: Any, adjacency: Any, encoded: Matrix = None) -> None:
        self.state = state = state_of(model).untuned
        self._tuned = state_of(model).tuned
        self.classes, self._fitted = list(state.classes), (model, X, y, adjacency)
        self.table, self.given, settings = read_inputs(model, X, y, adjacency, self.classes)
        self.unanswered = y.unanswered if isinstance(y, Supervision) else {}
        self.index, self.n_rows = pandas_index(self.table), self.given.n_rows
        encoded = state.encoded if state.encoded is not None and self._is_training_table else encoded
        self.encoded = state.encoder.transform_for_training(self.table) if encoded is None else encoded
        self.given = with_descriptions(self.given, state.encoder, self.encoded)
        self.copies = [] if is_part_of_multilabel(self.given) else without_copies(self.given)[1]
        self.evidence, self.channels = state.label_model.apply_learnt_sources(self.given)
        transductive = model.model_ == "laplacian" or adjacency is not None or X is None
        has_stored_probabilities = self.n_rows == len(state.probabilities) and (
            transductive or self._has_stored_posterior
        )
        scores = (
            safe_log(state.probabilities.T)
            if has_stored_probabilities
            else state.scores(X if state.takes_rows_as_given else self.table)
        )
        self.scores = np.maximum(scores - scores.max(axis=0), -300)
        self.settings = settings if state.seed is None else replace(settings, seed=state.seed)
        self.held_out = HeldOut.for_fit(self.evidence, self.channels, self.learners)
        self.can_hold_out = self.held_out.n_units >= 2
        sample = sample_of_checks(y, self.evidence)
        self.sample = (
            sample
            if self.can_hold_out and sample.is_random_check.any()
            else Sample.of(sample.rows[:0], 0, sample.n_rows)
        )
        self.n_random_checks, self.target = int(self.sample.is_random_check.sum()), state.target

    def refitted_without(self, rows: Array) -> FitState:
        """Refit the estimator without the exact labels of `rows` and without fine-tuning, and return its state."""
        model, X, y, adjacency = self._fitted
        y = as_supervision(y)
        sources = tuple(
            source.select(np.flatnonzero(~np.isin(np.asarray(source.rows), rows)))
            if isinstance(source, Exact)
            else source
            for source in y.sources
        )
        with warnings.catch_warnings(action="ignore"):
            refitted: WeakClassifier = clone(model).set_params(tune=False, embed=model.embed or model.tune)
            refitted.fit(X, replace(y, sources=sources, sample=None), adjacency=adjacency)
        return state_of(refitted)

    @cached_property
    def learners(self) -> Learners:
        """The learners that refit the model on folds of the encoded rows."""
        encoder = self.state.encoder
        return Learners(self.encoded, len(self.classes), self.settings, encoder.views, encoder.has_unique_content)

    @cached_property
    def near_copies(self) -> Array | None:
        """For each row, the position of the first row that it duplicates or nearly duplicates.

        It is None if there is no text, or if few checked rows have a near-duplicate.
        """
        word_columns, checked = np.flatnonzero(self.state.encoder.column_mask(Text)), self.sample.checked
        if (
            not (len(word_columns) and len(checked))
            or (first_near_copy := near_duplicate_groups(self.encoded[:, word_columns], checked)) is None
        ):
            return None
        has_copies = np.bincount(first_near_copy)[first_near_copy[checked]] > 1
        return (
            merge_groupings(self.learners.duplicates, first_near_copy)
            if has_copies.mean() >= _MIN_DUPLICATED_SHARE
            else None
        )

    @cached_property
    def new_row_validation(self) -> CrossValidation:
        """The cross-validation that holds out near-duplicates together, to estimate the accuracy on new rows.

        A text's near-duplicates help to label this table, but a new text has none.
        """
        learners = copy(self.learners)
        learners.duplicates = learners.duplicates if self.near_copies is None else self.near_copies
        return CrossValidation(learners, self.evidence, self.channels)

    @cached_property
    def new_row_scores(self) -> Array:
        """Out-of-fold scores for which each row's near-duplicates are held out with it."""
        if self.near_copies is None:
            return self.out_of_fold
        held_out, shift = self.new_row_validation.held_out, replace(self.state.calibration, scale=1.0)
        scores = list(map(shift, self.new_row_validation.blended_scores(self.state.scaled_recipes)))
        return self._join_folds(held_out, self._apply_gate(held_out, scores))

    def _join_folds(self, held_out: HeldOut, scores: list[Array]) -> Array:
        """Join the folds' scores into one array. A row without evidence keeps the fitted model's scores."""
        return np.where(self.evidence.covered(), held_out.pooled(scores), self.scores)

    def _apply_gate(self, held_out: HeldOut, scores: list[Array]) -> list[Array]:
        """Apply the gate for the `other` class, if any, to each fold's scores. It is fitted on the other folds."""
        if (gate := self.state.gate) is None:
            return scores
        logits = GateFit(
            self.state.encoder, self.encoded, held_out, self._join_folds(held_out, scores)
        ).out_of_fold_logits
        return [with_other_logits(part, gate.other, logits[held_out.rows(fold)]) for fold, part in enumerate(scores)]

    @cached_property
    def unfamiliar(self) -> Array:
        """For each row of the table, whether it is out of distribution."""
        return self.state.unfamiliar(self.table)[: self.sample.n_rows]

    @property
    def has_features(self) -> bool:
        """Whether the model has a graph, or gives different rows different scores."""
        return self.settings.adjacency is not None or bool(np.ptp(self.scores, axis=1).max() > 0)

    @cached_property
    def _has_stored_posterior(self) -> bool:
        """Whether the state's stored posterior is for exactly these rows."""
        return len(self.state.posterior) == self.n_rows and self._is_training_table

    @cached_property
    def _is_training_table(self) -> bool:
        """Whether the model was fitted on this very table."""
        return self.state.was_fitted_on(self.table)

    @cached_property
    def fold_scores(self) -> list[Array]:
        """Each fold's scores for its held-out rows, from a model fitted on the other folds."""
        return self._apply_gate(self.held_out, self._ungated_fold_scores())

    def _ungated_fold_scores(self) -> list[Array]:
        """Return each fold's held-out scores, before the gate for the `other` class.

        The scores that the fit stored are reused if the rows and the evidence are unchanged. Otherwise the chosen
        recipes are refitted on each fold, blended and calibrated.
        """
        stored_folds = self.state.folds if self._has_stored_posterior else None
        if stored_folds is not None and stored_folds.fingerprints == list(map(fingerprint, self.evidence.sources)):
            return stored_folds.scores
        logger.info("Fitting on folds of the evidence")
        validation = CrossValidation(self.learners, self.evidence, self.channels)
        recipes = [self.leading_recipe] if self.n_rows > 100_000 else self.state.scaled_recipes
        scores_by_model = [
            validation.blended_scores(list(group)) for _, group in groupby(recipes, lambda recipe: recipe.exact_only)
        ]
        if self.state.baseline and can_calibrate(self.evidence.exact_labels()) and not self.evidence.has_balance:
            return stack_out_of_fold(self.held_out, scores_by_model)
        shift = replace(self.state.calibration, scale=1.0)
        return [shift(np.sum(parts, axis=0)) for parts in zip(*scores_by_model, strict=True)]

    @property
    def leading_recipe(self) -> Recipe:
        """The first recipe with the weight of the whole blend, for use where refitting the blend costs too much."""
        return replace(self.state.recipes[0], weight=sum(recipe.weight for recipe in self.state.scaled_recipes))

    @cached_property
    def featureless_scores(self) -> list[Array]:
        """Each fold's held-out scores from a baseline that knows only the class prior."""
        settings = replace(self.settings, model="linear", criterion=LIKELIHOOD, adjacency=None, pipeline_input=None)
        learners = Learners(np.zeros((self.n_rows, 0)), len(self.classes), settings)
        learners.duplicates = self.learners.duplicates
        return CrossValidation(learners, self.evidence, self.channels).scores(Recipe("linear", penalty=1.0))

    def floor_scores(self, scores: Array) -> Array:
        """Return the scores with each row's maximum at 0 and a floor below it, for comparing fits.

        Without the floor, a class that one fold happens to lack would decide the comparison.
        """
        return np.asarray(np.maximum(scores - scores.max(axis=0), -np.log(2 * self.n_rows * len(scores))))

    @cached_property
    def out_of_fold(self) -> Array:
        """Each row's scores from a model that was fitted without the row's own evidence.

        If the evidence is too little to split into folds, these are the fitted model's scores.
        """
        return self._join_folds(self.held_out, self.fold_scores) if self.can_hold_out else self.scores

    @cached_property
    def log_evidence(self) -> Array:
        """For each class and row, the log-likelihood of the statements about that single row."""
        total = np.zeros_like(self.scores)
        total[:, self.objective.row_sources.rows] = self.objective.row_sources.log_evidence(self.channels)[0]
        return total

    @cached_property
    def objective(self) -> Objective:
        """The likelihood objective of the observed statements that can test a model."""
        return Objective(self.evidence.for_testing(), channels=self.channels)

    @cached_property
    def posterior(self) -> Array:
        """The class probabilities given the out-of-fold scores and all the evidence, without tempering."""
        return self.posterior_from(self.out_of_fold)

    @cached_property
    def tempered_posterior(self) -> Array:
        """The out-of-fold posterior, tempered for correlated votes as the confidence that users get is."""
        arguments = self.evidence, self.channels, self.out_of_fold, self.objective, self.learners.copies
        return self.state.label_model.posterior(*arguments)

    def posterior_from(self, scores: Array) -> Array:
        """Return the untempered posterior given `scores` and all the evidence."""
        return self.state.label_model.untempered_posterior(self.evidence, self.channels, scores, self.objective)

    @cached_property
    def checks(self) -> CheckedRows:
        """The checked rows, with the probabilities that they would have had without their own exact labels."""
        rows = self.sample.checked
        labels = softmax(self.out_of_fold[:, rows])
        if self.evidence.weak and len(rows):
            arguments = self.evidence, self.channels, self.out_of_fold, rows, self.learners.copies
            thinned_evidence = thin_pilot_votes(self.evidence, rows)
            labels = cross_fitted_posterior(self.state.label_model, *arguments, thinned_evidence)[:, rows]
        predictions = softmax(self.new_row_scores[:, rows]).T
        if self._tuned is not None and self.tuned_sample is not None:
            is_unseen = np.isin(rows, self.tuned_sample.checked)
            texts = texts_of(self.state.encoder, self.table.iloc[rows[is_unseen]])
            predictions[is_unseen] = self._tuned.averaged_with(predictions[is_unseen], texts)
        return CheckedRows(rows, self.evidence.exact_labels()[rows], labels.T, predictions)

    @cached_property
    def tuned_sample(self) -> Sample | None:
        """The checks that the fine-tuned model was not trained on, which alone can measure its predictions.

        It is None if the predictions use no fine-tuned model.
        """
        if self._tuned is None or not self._tuned.is_delivered:
            return None
        is_training_table = self._tuned.digest == digest_of(self.state.encoder.align_columns(self.table))
        return self.sample.subsample(self._tuned.held_out if is_training_table else self._tuned.held_out[:0])

    def held_out_probabilities(self, of: str, as_settled: bool = True) -> Array:
        """Return the table's class probabilities as they would be without each row's own exact label.

        `of` is "labels" (from the features and the weak evidence) or "predictions" (from the features alone). With
        `as_settled`, labels that were frozen earlier are kept. The shape is (sample.n_rows, n_classes).
        """
        if of != "labels":
            probabilities = softmax(self.new_row_scores).T
        elif self._has_stored_posterior:
            probabilities = self.state.posterior
        else:
            probabilities = self.tempered_posterior.T
        probabilities = probabilities[: self.sample.n_rows].copy()
        probabilities[self.checks.rows] = getattr(self.checks, of)
        if of == "labels" and as_settled and self.state.fixed_labels is not None:
            return self.target.shifted_toward(probabilities, self.state.fixed_labels.labels[: len(probabilities)])
        return probabilities

    @cached_property
    def people(self) -> Array:
        """The number of people that each row stands for.

        It is the row's weight in the groups if those have weights. Otherwise it is 1, or 0 if the row has left the
        table.
        """
        memberships = [
            source.groups.membership for source in self.evidence.observed if source.groups is not None and len(source)
        ]
        weighted = [
            membership.max(axis=0).toarray().ravel() for membership in memberships if np.any(membership.data != 1)
        ]
        return np.asarray(np.max(weighted, axis=0)) if weighted else 1.0 * (np.arange(self.n_rows) < self.sample.n_rows)

    @property
    def has_people(self) -> bool:
        """Whether any row of the table is weighted, and so stands for other than one person."""
        return bool(np.any(self.people[: self.sample.n_rows] != 1))

    @property
    def has_only_group_evidence(self) -> bool:
        """Whether all the evidence is about groups of rows, as totals and pooled tests are."""
        return all(source.rows is None and source.keeps_groups_whole for source in self.evidence.observed)

    def texts(self, rows: Any) -> list[str | None]:
        """Return the free text of each of `rows`, with several columns joined by " | ".

        The entry is None for a missing value in `rows`, and for every row if X has no text.
        """
        columns = [j for j, kind in enumerate(self.state.encoder.kinds) if kind == "text"]
        if not columns:
            return [None] * len(rows)
        frame = pd.DataFrame(self.state.encoder.align_columns(self.table))
        is_missing = np.asarray(pd.isna(rows), dtype=bool)
        text_cells = frame.iloc[np.where(is_missing, 0, rows).astype(int), columns]
        cells = zip(
            is_missing, text_cells.to_numpy(dtype=object).tolist(), text_cells.notna().to_numpy().tolist(), strict=True
        )
        return [
            None if missing else " | ".join(map(str, compress(values, filled))) for missing, values, filled in cells
        ]

    def statement_sums(self, source: Source, function: Callable[[Array], Array], conditioned: bool = True) -> Array:
        """Sum a function of the out-of-fold log-probabilities over the rows of each statement of `source`.

        With `conditioned`, the probabilities also use the statements about single rows. The shape is (n_statements,
        n_classes).
        """
        total, held_out = np.zeros((len(source), len(self.classes))), self.held_out
        folds = held_out.folds.fold_of_unit[held_out.folds.unit_of[source.name]]
        for fold in np.unique(folds):
            scores = held_out.padded(fold, self.fold_scores[fold]) if self.can_hold_out else self.scores
            values = function(log_softmax(scores + conditioned * self.log_evidence))
            total[folds == fold] = source.membership(self.n_rows)[np.flatnonzero(folds == fold)] @ values.T
        return total

    def assess_by_allowed_sets(self, source: Source) -> Suspicion:
        """Return how likely each statement of `source` is to be wrong, and what to suggest instead.

        A set of classes for one row is judged by the out-of-fold scores and the other sources' votes. Any other
        statement is judged by the mean out-of-fold probabilities of its rows.
        """
        if source.class_masks() is None or source.rows is None:
            return suspicion_of_shares(
                source, self.statement_sums(source, np.exp, conditioned=False) / source.sizes[:, None]
            )
        log_scores = self.out_of_fold.T.copy()
        for other in self.objective.row_sources.sources:
            if isinstance(other, Voted) and other.name != source.name:
                log_scores[other.rows] += other.log_likelihoods(self.channels.get(str(other.name)))
        return suspicion_of_class_sets(source, log_softmax(log_scores[source.rows], axis=1))
