"""`Problem`: the rows and evidence of one fit, held in memory. A fit on partitions overrides how each step is done."""

from typing import Any, NamedTuple

import numpy as np

from dimly.arrays import Array, Matrix, softmax
from dimly.errors import listed
from dimly.features.encoder import Encoder
from dimly.findings import NOT_CONVERGED, Finding
from dimly.fitting import policy
from dimly.fitting.balancing import balancing_shift
from dimly.fitting.candidates import has_only_rules
from dimly.fitting.heldout import FoldScores
from dimly.fitting.judge import Judgement, can_calibrate, judged, posterior_given
from dimly.fitting.recipes import Learners, Recipe, Settings
from dimly.fitting.search import SearchResult, search
from dimly.fitting.state import FitState, digest_of
from dimly.kinds.appraisal import appraised
from dimly.kinds.descriptions import with_descriptions
from dimly.models.base import Fitter, Learner, Predictor
from dimly.objective.compiled import Objective
from dimly.objective.inference import refuse_contradictions
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels


class Outcome(NamedTuple):
    """The training rows' probabilities and posterior, by row and class, and the last things that they settled."""

    probabilities: Array
    posterior: Array
    bias: Array | None = None
    judgement: Judgement = Judgement()
    folds: FoldScores | None = None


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
        self.learners = Learners(
            encoder.for_training(table) if kept is None else kept, len(evidence.classes), settings, encoder.views
        )
        evidence = with_descriptions(evidence, encoder, self.learners.X)
        self.evidence, self.copies = appraised(evidence, settings.criterion.is_min_entropy)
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
    def restarts(self) -> int:
        sources = self.evidence.observed
        few_groups = all(source.groups is not None for source in sources) and sum(map(len, sources)) < policy.FEW_GROUPS
        return policy.RESTARTS if few_groups else 0

    @property
    def has_features(self) -> bool:
        return not self.learners.is_featureless or self.settings.given is not None

    def outcome(self, found: SearchResult, fitters: list[Fitter], channels: Channels) -> Outcome:
        """It uses the fitters up, to make room."""
        evidence, bias, folds = self.evidence, found.bias, found.folds
        unseen = None
        if found.recipes[0].traits.memorises and folds is None:
            unseen = fitters[0].unseen_scores()
        scores = found.recipes[0].weight * fitters.pop(0).scores()
        for recipe in found.recipes[1:]:
            scores += recipe.weight * fitters.pop(0).scores()
        scores += 0 if bias is None else bias[:, None]
        self.learners.forget()
        logger.info("Finding the posterior")
        prior, known = scores if unseen is None else unseen, evidence.exact_labels()
        answered = evidence.covered(
            one for one in evidence.sources if one.gives_pseudo_labels or one.has_row_likelihood
        )
        is_held_out = found.calibrated is not None or found.bias is not None or has_only_rules(evidence)
        if is_held_out and folds is not None:
            # A flexible model has partly memorised a row's votes, which its posterior would then count twice.
            prior = folds.over(scores, answered | (known >= 0))
        if evidence.has_balance and any(source.gives_pseudo_labels for source in evidence.sources):
            shift = balancing_shift(scores, evidence)
            scores = scores + shift[:, None]
            prior = prior + shift[:, None]
            bias = shift + (0 if bias is None else bias)
            folds = folds and folds.shifted(shift)
        judgement = Judgement()
        if self.settings.may_calibrate and ((is_held_out and folds is not None) or not self.has_features):
            judges = known if folds is None else np.where(np.isin(np.arange(len(known)), folds.rows), known, -1)
            judgement = judged(evidence, channels, prior, judges) if can_calibrate(judges) else judgement
        given = posterior_given(evidence, channels, prior, judgement, self.likelihood)
        return Outcome(softmax(scores).T, given.T, bias, judgement, folds)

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
