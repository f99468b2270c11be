"""The whole fit, from encoded rows and evidence to a predictor and a posterior."""

from dataclasses import dataclass, field

from dimly.arrays import Array, Matrix
from dimly.errors import listed, shown
from dimly.fitting.choice import SELECTION_ROWS, choose
from dimly.fitting.heldout import HeldOut, Trial
from dimly.fitting.recipes import Learners, Recipe, Settings
from dimly.fitting.training import FINE, ROUGH, best_of_restarts, bring_in_unlabelled, learn_channels, relaxed
from dimly.models.base import Blend, Effort, Fitter, Learner
from dimly.objective.channels import Channels
from dimly.objective.compiled import Objective
from dimly.objective.copies import without_copies
from dimly.objective.inference import posterior, refuse_contradictions
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.kinds import Positives, Votes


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
    choice = choose(learners, evidence, likelihood.channels)
    recipes, channels = choice.recipes, choice.channels
    if choice.evidence is not evidence:
        evidence, likelihood = choice.evidence, Objective(choice.evidence, channels=channels)
    elif channels is not likelihood.channels:
        likelihood.set_channels(channels)
    objective = Objective(evidence, settings.reading, channels) if paper else likelihood
    fitters = [
        final_fit(learners, recipe, objective, refines_channels=i == 0 and choice.calibrated is None)
        for i, recipe in enumerate(recipes)
    ]
    if choice.calibrated is not None:
        likelihood.set_channels(choice.calibrated)
    predictor = Blend([recipe.weight for recipe in recipes], [fitter.predictor() for fitter in fitters])
    scores = recipes[0].weight * fitters[0].scores()
    for recipe, fitter in zip(recipes[1:], fitters[1:], strict=True):
        scores += recipe.weight * fitter.scores()
    value, n_iter, converged = (fitters[0].value, fitters[0].n_iter, all(fitter.converged for fitter in fitters))
    del fitters, learners
    logger.info("Finding the posterior")
    likelihood.temperature = 1.0
    prior = scores
    if choice.calibrated is not None and choice.held_out is not None:
        # A flexible model has partly memorised a row's votes, which its posterior would then count twice.
        prior, voted = scores.copy(), likelihood.row_sources.rows
        prior[:, voted] = choice.held_out[0].pooled(choice.held_out[1].scores)[:, voted]
    given = posterior(likelihood, prior)
    if not converged:
        notes.append(f"The fit has not converged in max_iter={settings.max_iter} iterations. Raise max_iter, or alpha.")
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
        choice.held_out,
    )


def final_fit(learners: Learners, recipe: Recipe, objective: Objective, refines_channels: bool) -> Fitter:
    logger.info(f"Fitting the {recipe.model} model")
    learner, settings = learners[recipe], learners.settings
    effort = Effort(settings.max_iter, FINE)
    sources = objective.evidence.observed
    few_bags = all(source.groups is not None for source in sources) and sum(map(len, sources)) < 50
    restarts = 3 if few_bags and objective.n_rows <= SELECTION_ROWS and not learners.is_featureless else 0
    fitter = best_of_restarts(learner, objective, recipe.strength, effort, restarts, settings.rng(5))
    if not learners.is_featureless:
        fitter = smooth_start_if_better(fitter, learner, recipe.strength, effort)
    if refines_channels and learner.refits:
        learn_channels(fitter, recipe.strength, effort)
    if recipe.annealed:
        logger.info("Bringing in the unlabelled rows")
        effort = Effort(settings.max_iter, ROUGH / 100)
        fitter = bring_in_unlabelled(learner, fitter, recipe.strength, effort, settings.unlabelled == "entropy")
    return fitter


def smooth_start_if_better(fitter: Fitter, learner: Learner, strength: float, effort: Effort) -> Fitter:
    """A second try at an objective with local minima.

    With very many rows they are rare, and it is not worth the time.
    """
    objective = fitter.objective
    if not learner.refits or objective.is_convex or objective.n_rows > SELECTION_ROWS:
        return fitter
    other = relaxed(learner, objective, strength, effort)
    return other if other.value < fitter.value - 1e-6 * abs(fitter.value) else fitter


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
            i for one in objective.placed if one.source == source.name for i in one.statements[one.term.unsolved()]
        ]
        if stuck and source.groups is not None:
            notes.append(f"{source.where}: the counts of {listed(source.groups.ids[stuck])} have not converged.")
    return notes
