"""`Problem`: the rows and evidence of one fit, held in memory. A fit on partitions overrides how each step is done."""

from typing import Any, NamedTuple

import numpy as np

from dimly.arrays import Array, Matrix, softmax
from dimly.errors import listed
from dimly.features.encoder import Encoder
from dimly.findings import NOT_CONVERGED, Finding
from dimly.fitting.balance import bias_for_balance
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.effort import Stream
from dimly.fitting.gate import Gate, GateFit, with_odds
from dimly.fitting.heldout import FoldScores, HeldOut
from dimly.fitting.recipes import Learners, Recipe, Settings
from dimly.fitting.search import SearchResult, search
from dimly.fitting.state import FitState, digest_of
from dimly.input_checks.randomness import picked_labels
from dimly.kinds.descriptions import with_descriptions
from dimly.label_model.calibration import Calibration
from dimly.label_model.model import LabelModel
from dimly.label_model.voter_structure import detect_voter_structure
from dimly.models.base import Fitter, Learner, Predictor
from dimly.objective.compiled import Objective
from dimly.objective.inference import refuse_contradictions
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import PseudoLabels, RowLikelihood
from dimly.supervision.source import Channels


class Outcome(NamedTuple):
    """The training rows' probabilities and posterior, by row and class, and the last things that they settled."""

    probabilities: Array
    posterior: Array
    calibration: Calibration
    label_model: LabelModel
    folds: FoldScores | None = None
    gate: Gate | None = None


class Problem:
    def __init__(
        self,
        encoder: Encoder,
        table: Any,
        evidence: Evidence,
        settings: Settings,
        last: FitState | None = None,
        encoded: Matrix = None,
    ) -> None:
        logger.info("Reading the evidence")
        self.encoder, self.settings, self.classes = encoder, settings, evidence.classes
        self.table, self.has_same_rows = table, last is not None and last.is_of(table)
        kept = last.encoded if last is not None and self.has_same_rows else encoded
        encoded = encoder.for_training(table) if kept is None else kept
        self.learners = Learners(encoded, len(evidence.classes), settings, encoder.views, encoder.reads_items)
        evidence = evidence.having(picked_labels(evidence, self.learners.X, settings.rng(Stream.RANDOMNESS)))
        evidence = with_descriptions(evidence, encoder, self.learners.X)
        self.evidence, self.copies = detect_voter_structure(evidence, settings.criterion.is_min_entropy)
        self.likelihood = Objective(self.evidence)
        if not settings.criterion.is_min_entropy:
            refuse_contradictions(self.likelihood)

    def search(self) -> SearchResult:
        return search(self.learners, self.evidence, self.likelihood.channels)

    def objective(self, found: SearchResult) -> Objective:
        """What the final fit minimises, now that the sources' facts are settled."""
        evidence = self.evidence.having(found.facts)
        if evidence.sources != self.evidence.sources:
            self.evidence = evidence
            self.likelihood = Objective(evidence, channels=found.channels)
        if self.settings.criterion.is_min_entropy:
            return Objective(evidence, self.settings.criterion, found.channels)
        return self.likelihood.with_channels(found.channels)

    def predictor(self, recipe: Recipe, fitter: Fitter) -> Predictor:
        return self.learners.predictor(recipe, fitter)

    def learner(self, recipe: Recipe) -> Learner:
        return self.learners[recipe]

    @property
    def has_features(self) -> bool:
        return not self.learners.is_featureless or self.settings.given is not None

    def outcome(self, found: SearchResult, fitters: list[Fitter], channels: Channels) -> Outcome:
        """Blend the fitters' scores, fit the label model, and find the posterior. It empties `fitters`, for memory."""
        evidence, calibration, folds = self.evidence, found.calibration, found.folds
        unseen = None
        if found.recipes[0].traits.memorises and folds is None:
            unseen = fitters[0].unseen_scores()
        scores = found.recipes[0].weight * fitters.pop(0).scores()
        for recipe in found.recipes[1:]:
            scores += recipe.weight * fitters.pop(0).scores()
        scores = calibration(scores)
        if self._needs_a_gate and folds is None:
            folds = self._folds_of(found)
        self.learners.forget()
        logger.info("Finding the posterior")
        prior, known = scores if unseen is None else unseen, evidence.exact_labels()
        answered = evidence.covered([*evidence.of(PseudoLabels), *evidence.of(RowLikelihood)])
        is_held_out = found.posterior_channels is not None or calibration.bias is not None or evidence.has_only_rules
        if is_held_out and folds is not None:
            # A flexible model has partly memorised a row's votes, which its posterior would then count twice.
            prior = folds.over(scores, answered | (known >= 0))
        if evidence.has_balance and evidence.of(PseudoLabels):
            # Rules leave the shares open, so nothing is lost.
            shift = bias_for_balance(scores, evidence)
            scores, prior, folds = shift(scores), shift(prior), folds and folds.under(shift)
            calibration = calibration.then(shift)
        gate = None
        if self._needs_a_gate:
            held_out = HeldOut.dealt(evidence, channels, self.learners)
            unseen = scores if folds is None else folds.over(scores, evidence.covered())
            fit = GateFit(self.encoder, self.learners.X, held_out, unseen)
            scores, prior = (gate := fit.gate)(scores, fit.points), with_odds(prior, fit.other, fit.unseen_logits)
        if self.settings.may_calibrate:
            checks = self._checks(folds if is_held_out else None)
            label_model = LabelModel.fit(evidence, channels, prior, checks)
        else:
            label_model = LabelModel.of_channels(evidence, channels)
        first_copy = self.learners.copies if label_model.tempering else None
        posterior = label_model.posterior(evidence, channels, prior, self.likelihood, first_copy)
        return Outcome(softmax(scores).T, posterior.T, calibration, label_model, folds, gate)

    def _checks(self, folds: FoldScores | None) -> Array:
        """Return the exact label of each row whose scores have not seen it, and -1 for the other rows."""
        known = self.evidence.exact_labels()
        if folds is None:
            return np.full_like(known, -1) if self.has_features else known
        return np.where(np.isin(np.arange(len(known)), folds.rows), known, -1)

    @property
    def _needs_a_gate(self) -> bool:
        """Without features of dimly's own, `other` is a class like any other."""
        return self.evidence.other is not None and not self.learners.is_featureless and self.settings.given is None

    def _folds_of(self, found: SearchResult) -> FoldScores | None:
        """Where nothing had to be searched for."""
        validation = CrossValidation(self.learners, self.evidence, found.channels)
        if validation.held_out.n_units < 2:
            return None
        return FoldScores.of(validation.held_out, validation.blended_scores(found.recipes), None).under(
            found.calibration
        )

    def findings(self) -> list[Finding]:
        found = [copy.finding for copy in self.copies]
        found += [one for one in self.evidence.findings() if not (one.warns and self.settings.criterion.is_min_entropy)]
        for source in self.evidence.sources:
            batches = [batch for batch in self.likelihood.batches if batch.source == source.name]
            stuck = [i for batch in batches for i in batch.statements[batch.term.unsolved()]]
            if stuck and source.groups is not None:
                text = f"{source.where}: the counts of {listed(source.groups.ids[stuck])} have not converged."
                found.append(Finding(NOT_CONVERGED, text, source.name, warns=True))
        return found

    def digest(self) -> str:
        return digest_of(self.encoder.in_training_order(self.table))
