"""What every part of a diagnosis rests on: the evidence, and scores for statements that a fit has not seen."""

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
from dimly.diagnosis.sources.suspects import doubts_of_means, doubts_of_sets
from dimly.estimation import Sample
from dimly.estimators.base import state_of
from dimly.estimators.classifier import WeakClassifier, read_inputs
from dimly.features.text import Text
from dimly.fitting.blending import stacked_without_peeking
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.gate import GateFit, with_odds
from dimly.fitting.heldout import HeldOut
from dimly.fitting.recipes import Learners, Recipe
from dimly.fitting.repeats import joined, near_copies
from dimly.fitting.state import FitState, digest_of
from dimly.fitting.tuned import texts_of
from dimly.kinds.copies import without_copies
from dimly.kinds.descriptions import with_descriptions
from dimly.kinds.labels import as_supervision, sample_of_checks
from dimly.label_model.calibration import can_calibrate
from dimly.label_model.pilots import without_pilots_favour
from dimly.label_model.voter_structure import is_one_label_of_several
from dimly.objective.compiled import LIKELIHOOD, Objective
from dimly.progress import logger
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import fingerprint
from dimly.supervision.inputs import pandas_index
from dimly.supervision.roles import Exact
from dimly.supervision.source import Source, Suspicion
from dimly.supervision.voted import Voted

# Near copies of fewer checked rows than this share hardly move a figure.
_SOME_COPIES = 0.05


class CheckedRows(NamedTuple):
    """The checked rows' true classes, and their held-out probabilities with and without their weak evidence."""

    rows: Array
    truth: Array
    labels: Array
    predictions: Array


class Audit:
    """A fit beside its evidence. Scores are classes by rows. `given` is the evidence with its copies still in."""

    scores: Array

    def __init__(self, model: WeakClassifier, X: Any, y: Any, adjacency: Any, encoded: Matrix = None) -> None:
        self.state = state = state_of(model).untuned
        self._tuned = state_of(model).tuned
        self.classes, self._fitted = list(state.classes), (model, X, y, adjacency)
        self.table, self.given, settings = read_inputs(model, X, y, adjacency, self.classes)
        self.unanswered = y.unanswered if isinstance(y, Supervision) else {}
        self.index, self.n_rows = pandas_index(self.table), self.given.n_rows
        encoded = state.encoded if state.encoded is not None and self._has_its_rows else encoded
        self.encoded = state.encoder.for_training(self.table) if encoded is None else encoded
        self.given = with_descriptions(self.given, state.encoder, self.encoded)
        self.copies = [] if is_one_label_of_several(self.given) else without_copies(self.given)[1]
        self.evidence, self.channels = state.label_model.recall(self.given)
        transductive = model.model_ == "laplacian" or adjacency is not None or X is None
        own_rows = self.n_rows == len(state.probabilities) and (transductive or self._is_of_the_fit)
        scores = (
            safe_log(state.probabilities.T)
            if own_rows
            else state.scores(X if state.takes_rows_as_given else self.table)
        )
        self.scores = np.maximum(scores - scores.max(axis=0), -300)
        self.settings = settings if state.seed is None else replace(settings, seed=state.seed)
        self.held_out = HeldOut.dealt(self.evidence, self.channels, self.learners)
        self.can_hold_out = self.held_out.n_units >= 2
        sample = sample_of_checks(y, self.evidence)
        self.sample = (
            sample if self.can_hold_out and sample.measures.any() else Sample.of(sample.rows[:0], 0, sample.n_rows)
        )
        self.n_measuring, self.target = int(self.sample.measures.sum()), state.target

    def refitted_without(self, rows: Array) -> FitState:
        """Fit the same estimator afresh, without the exact labels of these rows."""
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
        encoder = self.state.encoder
        return Learners(self.encoded, len(self.classes), self.settings, encoder.views, encoder.reads_items)

    @cached_property
    def near_copies(self) -> Array | None:
        """For each row the first that it repeats, or nearly. None where few checked rows have near copies."""
        words, checked = np.flatnonzero(self.state.encoder.columns_of(Text)), self.sample.checked
        if not (len(words) and len(checked)) or (near := near_copies(self.encoded[:, words], checked)) is None:
            return None
        has_copies = np.bincount(near)[near[checked]] > 1
        return joined(self.learners.duplicates, near) if has_copies.mean() >= _SOME_COPIES else None

    @cached_property
    def for_new_rows(self) -> CrossValidation:
        """A text's near copies help with the labels of this table, but a new text has none."""
        learners = copy(self.learners)
        learners.duplicates = learners.duplicates if self.near_copies is None else self.near_copies
        return CrossValidation(learners, self.evidence, self.channels)

    @cached_property
    def as_if_new(self) -> Array:
        """`out_of_fold`, where a row's near copies have had no part either."""
        if self.near_copies is None:
            return self.out_of_fold
        held_out, shift = self.for_new_rows.held_out, replace(self.state.calibration, scale=1.0)
        scores = list(map(shift, self.for_new_rows.blended_scores(self.state.scaled_recipes)))
        return self._pooled(held_out, self._gated(held_out, scores))

    def _pooled(self, held_out: HeldOut, scores: list[Array]) -> Array:
        return np.where(self.evidence.covered(), held_out.pooled(scores), self.scores)

    def _gated(self, held_out: HeldOut, scores: list[Array]) -> list[Array]:
        """Each fold's scores, under a gate that the other folds chose."""
        if (gate := self.state.gate) is None:
            return scores
        logits = GateFit(self.state.encoder, self.encoded, held_out, self._pooled(held_out, scores)).unseen_logits
        return [with_odds(one, gate.other, logits[held_out.rows(fold)]) for fold, one in enumerate(scores)]

    @cached_property
    def unfamiliar(self) -> Array:
        return self.state.unfamiliar(self.table)[: self.sample.n_rows]

    @property
    def has_features(self) -> bool:
        return self.settings.adjacency is not None or bool(np.ptp(self.scores, axis=1).max() > 0)

    @cached_property
    def _is_of_the_fit(self) -> bool:
        return len(self.state.posterior) == self.n_rows and self._has_its_rows

    @cached_property
    def _has_its_rows(self) -> bool:
        return self.state.is_of(self.table)

    @cached_property
    def fold_scores(self) -> list[Array]:
        return self._gated(self.held_out, self._before_the_gate())

    def _before_the_gate(self) -> list[Array]:
        """The folds that the fit already made, or else the fitted recipes again on each fold."""
        kept = self.state.folds if self._is_of_the_fit else None
        if kept is not None and kept.fingerprints == list(map(fingerprint, self.evidence.sources)):
            return kept.scores
        logger.info("Fitting on folds of the evidence")
        validation = CrossValidation(self.learners, self.evidence, self.channels)
        recipes = [self.leading_recipe] if self.n_rows > 100_000 else self.state.scaled_recipes
        rivals = [validation.blended_scores(list(own)) for _, own in groupby(recipes, lambda one: one.exact_only)]
        if self.state.baseline and can_calibrate(self.evidence.exact_labels()) and not self.evidence.has_balance:
            return stacked_without_peeking(self.held_out, rivals)
        shift = replace(self.state.calibration, scale=1.0)
        return [shift(np.sum(parts, axis=0)) for parts in zip(*rivals, strict=True)]

    @property
    def leading_recipe(self) -> Recipe:
        """It stands for the whole blend, where that would cost too much."""
        return replace(self.state.recipes[0], weight=sum(recipe.weight for recipe in self.state.scaled_recipes))

    @cached_property
    def featureless_scores(self) -> list[Array]:
        """Each fold's scores from the class shares alone."""
        settings = replace(self.settings, model="linear", criterion=LIKELIHOOD, adjacency=None, given=None)
        learners = Learners(np.zeros((self.n_rows, 0)), len(self.classes), settings)
        learners.duplicates = self.learners.duplicates
        return CrossValidation(learners, self.evidence, self.channels).scores(Recipe("linear", penalty=1.0))

    def fair(self, scores: Array) -> Array:
        """Scores with a floor, for comparing fits. A class that a fold happens to lack must not decide between them."""
        return np.asarray(np.maximum(scores - scores.max(axis=0), -np.log(2 * self.n_rows * len(scores))))

    @cached_property
    def out_of_fold(self) -> Array:
        """Scores for all rows that their own evidence has had no part in."""
        return self._pooled(self.held_out, self.fold_scores) if self.can_hold_out else self.scores

    @cached_property
    def log_evidence(self) -> Array:
        """The log-likelihood of all that is said of each row by itself."""
        total = np.zeros_like(self.scores)
        total[:, self.objective.row_sources.rows] = self.objective.row_sources.log_evidence(self.channels)[0]
        return total

    @cached_property
    def objective(self) -> Objective:
        """The likelihood of the observed statements."""
        return Objective(self.evidence.for_testing(), channels=self.channels)

    @cached_property
    def posterior(self) -> Array:
        """Class probabilities given out-of-fold scores and all the evidence."""
        return self.posterior_from(self.out_of_fold)

    @cached_property
    def tempered_posterior(self) -> Array:
        """`posterior`, with the allowance for shared errors that the delivered confidence has."""
        given = self.evidence, self.channels, self.out_of_fold, self.objective, self.learners.copies
        return self.state.label_model.posterior(*given)

    def posterior_from(self, scores: Array) -> Array:
        return self.state.label_model.untempered_posterior(self.evidence, self.channels, scores, self.objective)

    @cached_property
    def checks(self) -> CheckedRows:
        """What the fit would have said of the checked rows, had it not known their labels."""
        rows = self.sample.checked
        labels = softmax(self.out_of_fold[:, rows])
        if self.evidence.weak and len(rows):
            given = self.evidence, self.channels, self.out_of_fold, rows, self.learners.copies
            like_the_rest = without_pilots_favour(self.evidence, rows)
            labels = cross_fitted_posterior(self.state.label_model, *given, like_the_rest)[:, rows]
        predictions = softmax(self.as_if_new[:, rows]).T
        if self._tuned is not None and self.tuned_sample is not None:
            is_unseen = np.isin(rows, self.tuned_sample.checked)
            texts = texts_of(self.state.encoder, self.table.iloc[rows[is_unseen]])
            predictions[is_unseen] = self._tuned.joined(predictions[is_unseen], texts)
        return CheckedRows(rows, self.evidence.exact_labels()[rows], labels.T, predictions)

    @cached_property
    def tuned_sample(self) -> Sample | None:
        """Where a tuned model has a part in the predictions, the checks that it has not seen. They alone measure."""
        if self._tuned is None or not self._tuned.is_delivered:
            return None
        is_its_table = self._tuned.digest == digest_of(self.state.encoder.in_training_order(self.table))
        return self.sample.within(self._tuned.held_out if is_its_table else self._tuned.held_out[:0])

    def unchecked(self, of: str, as_settled: bool = True) -> Array:
        """By row and class, the table's "labels" or "predictions" as they would be without each row's exact label."""
        if of != "labels":
            every = softmax(self.as_if_new).T
        elif self._is_of_the_fit:
            every = self.state.posterior
        else:
            every = self.tempered_posterior.T
        every = every[: self.sample.n_rows].copy()
        every[self.checks.rows] = getattr(self.checks, of)
        if of == "labels" and as_settled and self.state.settled is not None:
            return self.target.favouring(every, self.state.settled.labels[: len(every)])
        return every

    @cached_property
    def people(self) -> Array:
        """How many people each row stands for: 1, unless memberships say otherwise or it has left the table."""
        memberships = [one.groups.membership for one in self.evidence.observed if one.groups is not None and len(one)]
        weighted = [
            membership.max(axis=0).toarray().ravel() for membership in memberships if np.any(membership.data != 1)
        ]
        return np.asarray(np.max(weighted, axis=0)) if weighted else 1.0 * (np.arange(self.n_rows) < self.sample.n_rows)

    @property
    def has_people(self) -> bool:
        return bool(np.any(self.people[: self.sample.n_rows] != 1))

    @property
    def is_of_groups(self) -> bool:
        """Whether all the evidence is totals or tests of groups."""
        return all(one.rows is None and one.ties_rows for one in self.evidence.observed)

    def texts(self, rows: Any) -> list[str | None]:
        """The rows' own words, where X has free text. A gap in `rows` stays one."""
        columns = [j for j, kind in enumerate(self.state.encoder.kinds) if kind == "text"]
        if not columns:
            return [None] * len(rows)
        frame = pd.DataFrame(self.state.encoder.in_training_order(self.table))
        is_gap = np.asarray(pd.isna(rows), dtype=bool)
        part = frame.iloc[np.where(is_gap, 0, rows).astype(int), columns]
        cells = zip(is_gap, part.to_numpy(dtype=object).tolist(), part.notna().to_numpy().tolist(), strict=True)
        return [None if gap else " | ".join(map(str, compress(own, filled))) for gap, own, filled in cells]

    def sums(self, source: Source, function: Callable[[Array], Array], conditioned: bool = True) -> Array:
        total, held_out = np.zeros((len(source), len(self.classes))), self.held_out
        folds = held_out.folds.fold_of_unit[held_out.folds.unit_of[source.name]]
        for fold in np.unique(folds):
            scores = held_out.padded(fold, self.fold_scores[fold]) if self.can_hold_out else self.scores
            values = function(log_softmax(scores + conditioned * self.log_evidence))
            total[folds == fold] = source.membership(self.n_rows)[np.flatnonzero(folds == fold)] @ values.T
        return total

    def doubts(self, source: Source) -> Suspicion:
        if source.class_masks() is None or source.rows is None:
            return doubts_of_means(source, self.sums(source, np.exp, conditioned=False) / source.sizes[:, None])
        logs = self.out_of_fold.T.copy()
        for other in self.objective.row_sources.sources:
            if isinstance(other, Voted) and other.name != source.name:
                logs[other.rows] += other.log_likelihoods(self.channels.get(str(other.name)))
        return doubts_of_sets(source, log_softmax(logs[source.rows], axis=1))
