"""Everything that is settled before the final fit: the sources' reliability, the models and their strengths."""

from dataclasses import dataclass, replace

import numpy as np

from dimly.arrays import Array, softmax
from dimly.fitting.heldout import HeldOut, Trial, fold_count
from dimly.fitting.recipes import Learners, Recipe, Settings
from dimly.fitting.reliability import calibrated_channels, group_spread, with_spreads
from dimly.fitting.selection import Selection, wants_unlabelled
from dimly.objective.channels import Channels, is_learnt, largest_change
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.kinds import Counts, Presence, Votes
from dimly.supervision.splitting import linked_rows

# The budget of "auto" is counted in work and not in seconds, so that the same seed gives the same choice.
SELECTION_ROWS, SELECTION_CELLS = 40_000, 1_000_000
DEPENDENCES = (0.0, 0.5, 1.0)
_RELIABILITY_ROUNDS = 4


@dataclass
class Choice:
    """`channels` are those to fit with. `calibrated` are those for the posterior, or None to learn them in the fit.

    `held_out` is kept where it covered every statement.
    """

    evidence: Evidence
    recipes: list[Recipe]
    channels: Channels
    calibrated: Channels | None = None
    held_out: tuple[HeldOut, Trial] | None = None


def choose(learners: Learners, evidence: Evidence, channels: Channels) -> Choice:
    settings = learners.settings
    bare = learners.is_featureless and settings.adjacency is None
    unsettled = any(isinstance(source, Presence) and source.dependence is None for source in evidence.sources)
    unlabelled = wants_unlabelled(settings, evidence) and not bare
    fixed = settings.alpha is not None and settings.model not in ("auto", "kernel", "trees")
    nothing_open = bare or (fixed and not (unlabelled and settings.unlabelled == "auto"))
    if not has_enough_statements(evidence) or (nothing_open and not unsettled):
        recipe = learners.default(evidence)
        annealed = unlabelled and (evidence.has_balance or settings.unlabelled != "auto") and learners[recipe].refits
        return Choice(
            with_dependence(evidence, 0.0) if unsettled else evidence, [replace(recipe, annealed=annealed)], channels
        )
    rows = selection_sample(evidence, settings)
    sample = evidence if rows is None else evidence.take(rows)
    learners = learners if rows is None else Learners(learners.X[rows], learners.n_classes, settings)

    def selection_for(evidence: Evidence, channels: Channels) -> Selection:
        return Selection(learners, HeldOut(evidence, settings.reading, channels, fold_count(evidence), settings.rng(3)))

    if unsettled:
        logger.info("Choosing the bags' dependence")
        totals = [selection_for(with_dependence(sample, value), channels).pilot(1).total for value in DEPENDENCES]
        sample, evidence = (with_dependence(one, DEPENDENCES[int(np.argmin(totals))]) for one in (sample, evidence))
    selection = selection_for(sample, channels)
    likelihood = settings.reading.principle == "likelihood"
    tallies = [source for source in sample.sources if isinstance(source, Counts) and source.sizes.max(initial=0) > 8]
    if tallies and likelihood and settings.alpha is None:
        eta = softmax(selection.held_out.pooled(selection.pilot(1).scores))
        spreads = {str(source.name): group_spread(source, eta) for source in tallies}
        if any(spreads.values()):
            sample, evidence = with_spreads(sample, spreads), with_spreads(evidence, spreads)
            selection = selection_for(sample, channels)
    learns = likelihood and not bare and any(map(is_learnt, sample.sources))
    lone = learns and not has_second_opinions(sample)
    if learns:
        logger.info("Learning the sources' reliability")
        selection = selection_for(sample, selection.joint_channels())
    if lone:
        pilot = selection.pilot(2)
        scores = pilot.scores
        for _ in range(_RELIABILITY_ROUNDS):
            before = selection.held_out.channels
            selection = selection_for(sample, calibrated_channels(selection.held_out, scores, shift=True)[0])
            if largest_change(selection.held_out.channels, before) < 0.03:
                break
            scores = selection.held_out_scores(pilot.recipe)
    recipes, record = selection.choose()
    held_out = selection.held_out
    choice = Choice(evidence, recipes, held_out.channels, held_out=(held_out, record) if rows is None else None)
    if lone and selection.rescales:
        choice.calibrated, scale = calibrated_channels(held_out, record.scores, shift=False)
        choice.recipes = [replace(recipe, weight=recipe.weight * scale) for recipe in recipes]
        if rows is None:
            choice.held_out = held_out, replace(record, scores=[scale * part for part in record.scores])
    elif learns and selection.rescales:
        choice.calibrated = held_out.channels
    return choice


def has_second_opinions(evidence: Evidence) -> bool:
    """Whether most rows with a vote have another, so that agreement shows how reliable each voter is."""
    opinions = np.zeros(evidence.n_rows)
    for source in evidence.sources:
        if isinstance(source, Votes):
            opinions[source.rows] += source.ballots.sum(axis=1)
    return bool(np.count_nonzero(opinions > 1) > 0.5 * np.count_nonzero(opinions))


def has_enough_statements(evidence: Evidence) -> bool:
    """Whether held-out statements can tell models apart. A count tells of every class, and a label of one."""
    n_classes, sources = len(evidence.classes), evidence.observed
    statements = sum(np.count_nonzero(source.weights) for source in sources if source.groups is not None)
    statements += evidence.covered(source for source in sources if source.groups is None).sum()
    worth = statements + sum(len(source) * (n_classes - 2) for source in sources if isinstance(source, Counts))
    return bool(statements >= 16 and worth >= max(24, 4 * n_classes))


def selection_sample(evidence: Evidence, settings: Settings, most: int = SELECTION_ROWS) -> Array | None:
    """Whole groups of rows within the budget, rows with evidence first. None where no sample is needed or possible."""
    budget = min(most, max(SELECTION_CELLS // len(evidence.classes), 2000))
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
