"""Hold the rows and evidence of one fit in memory, and carry out the steps of `procedure.fit` on them."""

from typing import Any, NamedTuple

import numpy as np

from dimly.arrays import Array, Matrix, softmax
from dimly.errors import format_list
from dimly.features.encoder import Encoder
from dimly.findings import NOT_CONVERGED, Finding
from dimly.fitting.balance import bias_for_balance
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.effort import Stream
from dimly.fitting.gate import Gate, GateFit, with_other_logits
from dimly.fitting.heldout import FoldScores, HeldOut
from dimly.fitting.recipes import Learners, Recipe, Settings
from dimly.fitting.search import SearchResult, search
from dimly.fitting.state import FitState, digest_of
from dimly.input_checks.randomness import find_non_random_labels
from dimly.kinds.descriptions import with_descriptions
from dimly.label_model.calibration import Calibration
from dimly.label_model.model import LabelModel
from dimly.label_model.voter_structure import detect_voter_structure
from dimly.models.base import Fitter, Learner, Predictor
from dimly.objective.compiled import Objective
from dimly.objective.inference import check_no_contradictions
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import PseudoLabels, RowLikelihood
from dimly.supervision.source import Channels


class Outcome(NamedTuple):
    """The result of the last step of a fit.

    `probabilities` (from the features alone) and `posterior` are the training rows', with shape (n_rows, n_classes).
    The other fields were fitted or updated while those were computed.
    """

    probabilities: Array
    posterior: Array
    calibration: Calibration
    label_model: LabelModel
    folds: FoldScores | None = None
    gate: Gate | None = None


class Problem:
    """The encoded rows, evidence and settings of one in-memory fit, with a method for each step.

    `PartitionedProblem` overrides the steps to run them on a cluster.
    """

    def __init__(
        self,
        encoder: Encoder,
        table: Any,
        evidence: Evidence,
        settings: Settings,
        last: FitState | None = None,
        encoded: Matrix = None,
    ) -> None:
        """Encode the table, analyse the sources, and compile their likelihood.

        `last` is the previous state in a warm refit, and `encoded` the rows if they are already encoded. Under the
        likelihood principle, contradictory statements raise DimlyError.
        """
        logger.info("Reading the evidence")
        self.encoder, self.settings, self.classes = encoder, settings, evidence.classes
        self.table, self.has_same_rows = table, last is not None and last.was_fitted_on(table)
        reused = last.encoded if last is not None and self.has_same_rows else encoded
        encoded = encoder.transform_for_training(table) if reused is None else reused
        self.learners = Learners(encoded, len(evidence.classes), settings, encoder.views, encoder.has_unique_content)
        evidence = evidence.with_parameters(
            find_non_random_labels(evidence, self.learners.X, settings.rng(Stream.RANDOMNESS))
        )
        evidence = with_descriptions(evidence, encoder, self.learners.X)
        self.evidence, self.copies = detect_voter_structure(evidence, settings.criterion.is_min_entropy)
        self.likelihood = Objective(self.evidence)
        if not settings.criterion.is_min_entropy:
            check_no_contradictions(self.likelihood)

    def search(self) -> SearchResult:
        """Choose the models, their penalties and the sources' parameters by cross-validation."""
        return search(self.learners, self.evidence, self.likelihood.channels)

    def objective(self, selection: SearchResult) -> Objective:
        """Apply the chosen source parameters to `self.evidence`, and return the objective for the final fit."""
        evidence = self.evidence.with_parameters(selection.facts)
        if evidence.sources != self.evidence.sources:
            self.evidence = evidence
            self.likelihood = Objective(evidence, channels=selection.channels)
        if self.settings.criterion.is_min_entropy:
            return Objective(evidence, self.settings.criterion, selection.channels)
        return self.likelihood.with_channels(selection.channels)

    def predictor(self, recipe: Recipe, fitter: Fitter) -> Predictor:
        """Return the predictor of a fitted recipe, which scores new encoded rows."""
        return self.learners.predictor(recipe, fitter)

    def learner(self, recipe: Recipe) -> Learner:
        """Return the learner that fits the recipe's model to these rows."""
        return self.learners[recipe]

    @property
    def has_features(self) -> bool:
        """Whether any encoded column varies, or a user's pipeline reads X itself."""
        return not self.learners.is_featureless or self.settings.pipeline_input is not None

    def compute_outcome(self, selection: SearchResult, fitters: list[Fitter], channels: Channels) -> Outcome:
        """Blend the fitters' scores, fit the gate and the label model, and compute the posterior.

        `fitters` is emptied, to free memory.
        """
        evidence, calibration, folds = self.evidence, selection.calibration, selection.folds
        out_of_fold = None
        if selection.recipes[0].traits.memorises and folds is None:
            out_of_fold = fitters[0].out_of_fold_scores()
        scores = selection.recipes[0].weight * fitters.pop(0).scores()
        for recipe in selection.recipes[1:]:
            scores += recipe.weight * fitters.pop(0).scores()
        scores = calibration(scores)
        if self._needs_a_gate and folds is None:
            folds = self._cross_validate(selection)
        self.learners.clear_cache()
        logger.info("Finding the posterior")
        prior, exact_labels = scores if out_of_fold is None else out_of_fold, evidence.exact_labels()
        has_row_evidence = evidence.covered([*evidence.of(PseudoLabels), *evidence.of(RowLikelihood)])
        is_held_out = (
            selection.posterior_channels is not None or calibration.bias is not None or evidence.has_only_pseudo_labels
        )
        if is_held_out and folds is not None:
            # Use out-of-fold scores: a flexible model partly memorises a row's votes, which would then count twice.
            prior = folds.substitute_into(scores, has_row_evidence | (exact_labels >= 0))
        if evidence.has_balance and evidence.of(PseudoLabels):
            # Rules say nothing about the class shares, so the stated balance may set them.
            shift = bias_for_balance(scores, evidence)
            scores, prior, folds = shift(scores), shift(prior), folds and folds.calibrated(shift)
            calibration = calibration.then(shift)
        gate = None
        if self._needs_a_gate:
            held_out = HeldOut.for_fit(evidence, channels, self.learners)
            out_of_fold = scores if folds is None else folds.substitute_into(scores, evidence.covered())
            gate_fit = GateFit(self.encoder, self.learners.X, held_out, out_of_fold)
            scores, prior = (
                (gate := gate_fit.gate)(scores, gate_fit.points),
                with_other_logits(prior, gate_fit.other, gate_fit.out_of_fold_logits),
            )
        if self.settings.may_calibrate:
            checks = self._held_out_labels(folds if is_held_out else None)
            label_model = LabelModel.fit(evidence, channels, prior, checks)
        else:
            label_model = LabelModel.of_channels(evidence, channels)
        first_copy = self.learners.copies if label_model.tempering else None
        posterior = label_model.posterior(evidence, channels, prior, self.likelihood, first_copy)
        return Outcome(softmax(scores).T, posterior.T, calibration, label_model, folds, gate)

    def _held_out_labels(self, folds: FoldScores | None) -> Array:
        """Return each row's exact label if its scores were computed without that label, and -1 otherwise."""
        exact_labels = self.evidence.exact_labels()
        if folds is None:
            return np.full_like(exact_labels, -1) if self.has_features else exact_labels
        return np.where(np.isin(np.arange(len(exact_labels)), folds.rows), exact_labels, -1)

    @property
    def _needs_a_gate(self) -> bool:
        """Whether the class `other` needs an out-of-distribution gate.

        Without features that dimly has encoded itself, `other` is treated as an ordinary class.
        """
        return (
            self.evidence.other is not None
            and not self.learners.is_featureless
            and self.settings.pipeline_input is None
        )

    def _cross_validate(self, selection: SearchResult) -> FoldScores | None:
        """Cross-validate the chosen recipes, and return their out-of-fold scores, for when the search produced none.

        Return None if there is too little evidence for two folds.
        """
        validation = CrossValidation(self.learners, self.evidence, selection.channels)
        if validation.held_out.n_units < 2:
            return None
        return FoldScores.of(validation.held_out, validation.blended_scores(selection.recipes), None).calibrated(
            selection.calibration
        )

    def findings(self) -> list[Finding]:
        """Return the findings about the sources: duplicate voters, assumptions, and counts that did not converge."""
        findings = [copy.finding for copy in self.copies]
        findings += [
            finding
            for finding in self.evidence.findings()
            if not (finding.warns and self.settings.criterion.is_min_entropy)
        ]
        for source in self.evidence.sources:
            batches = [batch for batch in self.likelihood.batches if batch.source == source.name]
            unsolved = [i for batch in batches for i in batch.statements[batch.term.unsolved()]]
            if unsolved and source.groups is not None:
                text = f"{source.where}: the counts of {format_list(source.groups.ids[unsolved])} have not converged."
                findings.append(Finding(NOT_CONVERGED, text, source.name, warns=True))
        return findings

    def digest(self) -> str:
        """Return a hash of the table, by which a later call recognises the training rows."""
        return digest_of(self.encoder.align_columns(self.table))
