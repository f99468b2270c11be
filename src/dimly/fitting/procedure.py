"""The whole fit, from encoded rows and evidence to a predictor and a posterior."""

from dataclasses import dataclass, field, replace

import numpy as np

from dimly.arrays import Array, Matrix
from dimly.errors import listed, shown
from dimly.fitting.heldout import HeldOut, Trial
from dimly.fitting.recipes import Learners, Recipe, Settings
from dimly.fitting.selection import Selection, wants_unlabelled
from dimly.fitting.training import FINE, ROUGH, best_of_restarts, bring_in_unlabelled, learn_channels, train
from dimly.models.base import Blend, Effort, Fitter
from dimly.objective.channels import Channels, is_learnt
from dimly.objective.compiled import Objective
from dimly.objective.copies import without_copies
from dimly.objective.inference import posterior, refuse_contradictions
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.kinds import Counts, Positives, Presence, Votes
from dimly.supervision.splitting import linked_rows

# The budget of "auto" is counted in work and not in seconds, so that the same seed gives the same choice.
SELECTION_ROWS, SELECTION_CELLS = 40_000, 1_000_000
DEPENDENCES = (0.0, 0.5, 1.0)


@dataclass
class Fit:
    """`scores` and `posterior` are classes by rows. `held_out` is kept where it covered every statement."""

    predictor: Blend
    recipes: list[Recipe]
    scores: Array
    posterior: Array
    channels: Channels
    evidence: Evidence
    value: float
    converged: bool
    n_iter: int
    notes: list[str] = field(default_factory=list)
    held_out: tuple[HeldOut, Trial] | None = None


def fit(X: Matrix, evidence: Evidence, settings: Settings) -> Fit:
    learners = Learners(X, len(evidence.classes), settings)
    notes: list[str] = []
    paper = settings.reading.principle == "min_entropy"
    if not paper:
        evidence, copies = without_copies(evidence)
        notes += [f"{copy} repeats {original}, so the two are counted once." for _, copy, original in copies]
    logger.info("Reading the evidence")
    likelihood = Objective(evidence)
    if not paper:
        refuse_contradictions(likelihood)
        notes += assumptions(evidence)
    settled, channels, recipes, held_out = _choose(learners, evidence, likelihood.channels)
    if settled is not evidence:
        evidence, likelihood = settled, Objective(settled, channels=channels)
    likelihood.set_channels(channels)
    objective = Objective(evidence, settings.reading, channels) if paper else likelihood
    fitters = [_final_fit(learners, recipe, objective, leads=i == 0) for i, recipe in enumerate(recipes)]
    predictor = Blend([recipe.weight for recipe in recipes], [fitter.predictor() for fitter in fitters])
    scores = np.asarray(
        sum(recipe.weight * fitter.scores() for recipe, fitter in zip(recipes, fitters, strict=True))
    )
    value, n_iter, converged = (
        fitters[0].value,
        fitters[0].n_iter,
        all(fitter.converged for fitter in fitters),
    )
    del fitters, learners
    logger.info("Finding the posterior")
    likelihood.temperature = 1.0
    given = posterior(likelihood, scores)
    if not converged:
        notes.append(
            f"The fit has not converged in max_iter={settings.max_iter} iterations. Raise max_iter, or alpha."
        )
    unsolved = _unsolved_groups(likelihood)
    notes += unsolved
    converged = converged and not unsolved
    return Fit(
        predictor,
        recipes,
        scores,
        given,
        likelihood.channels,
        evidence,
        value,
        converged,
        n_iter,
        notes,
        held_out,
    )


def _choose(
    learners: Learners, evidence: Evidence, channels: Channels
) -> tuple[Evidence, Channels, list[Recipe], tuple[HeldOut, Trial] | None]:
    """The evidence with every dependence settled, the channels to start from, and the recipes to fit."""
    settings, rows = learners.settings, selection_sample(evidence, learners.settings)
    whole, whole_learners = evidence, learners
    if rows is not None:
        evidence, learners = evidence.take(rows), Learners(learners.X[rows], learners.n_classes, settings)
    unsettled = any(isinstance(source, Presence) and source.dependence is None for source in evidence.sources)
    candidates = learners.candidates(evidence)
    bare = learners.is_featureless and settings.adjacency is None
    open_choice = len(candidates) > 1 or (not bare and len(learners.strengths(candidates[0])) > 1)
    open_choice |= settings.unlabelled == "auto" and wants_unlabelled(settings, evidence) and not bare
    if not bare and (open_choice or unsettled or not learners[candidates[0]].refits):
        channels = _pilot_channels(learners, evidence, channels)
    if not (has_enough_statements(evidence) and (open_choice or unsettled)):
        annealed = (
            wants_unlabelled(settings, whole)
            and not bare
            and (whole.has_balance or settings.unlabelled != "auto")
        )
        recipe = whole_learners.default(whole)
        recipe = replace(recipe, annealed=annealed and whole_learners[recipe].refits)
        return with_dependence(whole, 0.0) if unsettled else whole, channels, [recipe], None

    def selection_for(evidence: Evidence) -> Selection:
        n_folds = 5 if evidence.covered().sum() <= 5000 else 3
        return Selection(learners, HeldOut(evidence, settings.reading, channels, n_folds, settings.rng(3)))

    if unsettled:
        trials = [
            selection_for(with_dependence(evidence, value)).explore(candidates[0]) for value in DEPENDENCES
        ]
        dependence = DEPENDENCES[int(np.argmin([trial.total if trial else np.inf for trial in trials]))]
        evidence, whole = with_dependence(evidence, dependence), with_dependence(whole, dependence)
    selection = selection_for(evidence)
    recipes, record = selection.choose()
    return whole, channels, recipes, (selection.held_out, record) if rows is None else None


def has_enough_statements(evidence: Evidence) -> bool:
    """Whether held-out statements can tell models apart. A count tells of every class, and a label of one."""
    n_classes, sources = len(evidence.classes), evidence.observed
    statements = sum(np.count_nonzero(source.weights) for source in sources if source.groups is not None)
    statements += evidence.covered(source for source in sources if source.groups is None).sum()
    worth = statements + sum(
        len(source) * (n_classes - 2) for source in sources if isinstance(source, Counts)
    )
    return bool(statements >= 16 and worth >= max(24, 4 * n_classes))


def selection_sample(evidence: Evidence, settings: Settings) -> Array | None:
    """Whole groups of rows within the budget, rows with evidence first. None where no sample is needed or possible."""
    budget = min(SELECTION_ROWS, max(SELECTION_CELLS // len(evidence.classes), 2000))
    if evidence.n_rows <= budget or settings.adjacency is not None:
        return None
    linked, covered = linked_rows(evidence.sources, evidence.n_rows), evidence.covered()
    sizes, informative = np.bincount(linked), np.bincount(linked, covered) > 0
    order, chosen = settings.rng(4).permutation(len(sizes)), np.zeros(len(sizes), dtype=bool)
    for kind, room in ((True, budget - min((~covered).sum(), budget // 2)), (False, budget)):
        units = order[informative[order] == kind]
        fitting = np.cumsum(sizes[units]) <= room - sizes[chosen].sum()
        chosen[units[fitting | (kind & (np.arange(len(units)) < 40))]] = True
    return None if chosen.all() else np.flatnonzero(chosen[linked])


def with_dependence(evidence: Evidence, dependence: float) -> Evidence:
    return evidence.with_sources(
        replace(one, dependence=dependence) if isinstance(one, Presence) and one.dependence is None else one
        for one in evidence.sources
    )


def _pilot_channels(learners: Learners, evidence: Evidence, channels: Channels) -> Channels:
    """Channels learnt with the default model, to be frozen while models are compared."""
    if not any(is_learnt(source) for source in evidence.sources):
        return channels
    logger.info("Learning the sources' reliability")
    learner, effort = learners[Recipe("linear")], Effort(min(learners.settings.max_iter, 200), ROUGH)
    fitter = train(learner, Objective(evidence, channels=channels), learner.default_strength() / 4, effort)
    learn_channels(fitter, learner.default_strength() / 4, effort)
    return fitter.objective.channels


def _final_fit(learners: Learners, recipe: Recipe, objective: Objective, leads: bool) -> Fitter:
    """The leading model also refines the channels, which the others then share."""
    logger.info(f"Fitting the {recipe.model} model")
    learner, settings = learners[recipe], learners.settings
    effort = Effort(settings.max_iter, FINE)
    sources = objective.evidence.observed
    few_bags = all(source.groups is not None for source in sources) and sum(map(len, sources)) < 50
    restarts = 3 if few_bags and objective.n_rows <= SELECTION_ROWS and not learners.is_featureless else 0
    fitter = best_of_restarts(learner, objective, recipe.strength, effort, restarts, settings.rng(5))
    if leads and learner.refits:
        learn_channels(fitter, recipe.strength, effort)
    if recipe.annealed:
        logger.info("Bringing in the unlabelled rows")
        effort = Effort(settings.max_iter, ROUGH / 100)
        fitter = bring_in_unlabelled(
            learner, fitter, recipe.strength, effort, settings.unlabelled == "entropy"
        )
    return fitter


def assumptions(evidence: Evidence) -> list[str]:
    """What the fit must assume, because nothing in the evidence can check it."""
    if len(evidence.observed) != 1:
        return []
    source = evidence.observed[0]
    if isinstance(source, Votes) and source.noise is None and source.ballots.sum(axis=1).max(initial=0) <= 1:
        return [
            f"No row of {shown(source.name)} has a second opinion, so the source's accuracy is assumed: "
            "it starts well above chance, and only the features can correct it. Add some exact labels to measure it."
        ]
    if isinstance(source, Positives) and source.prior is None and not evidence.has_balance:
        return [
            f"The prevalence of {shown(source.positive)} is not determined by these labels. "
            "Give prior=, or other labels; until then, trust the ranking and not the probabilities."
        ]
    return []


def _unsolved_groups(objective: Objective) -> list[str]:
    notes = []
    for source in objective.evidence.sources:
        stuck = [
            i
            for one in objective.placed
            if one.source == source.name
            for i in one.statements[one.term.unsolved()]
        ]
        if stuck and source.groups is not None:
            notes.append(
                f"{source.where}: the counts of {listed(source.groups.ids[stuck])} have not converged."
            )
    return notes
