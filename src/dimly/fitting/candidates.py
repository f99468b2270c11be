"""What the search may try: which models, on which rows, and whether it is worth running at all."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from dimly.arrays import Array, Matrix
from dimly.errors import warn
from dimly.fitting.effort import EFFORTS, Stream
from dimly.fitting.recipes import OWN, Learners, Recipe, Settings
from dimly.label_model.calibration import calibration_rows, can_calibrate
from dimly.models.trees import why_no_trees
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import Tunable
from dimly.supervision.splitting import linked_rows

# Under this share of unlabelled rows, they cannot move a boundary, and would only cost time.
_SOME_UNLABELLED = 0.2
# To bound its time the search sees at most this many rows times classes, but no fewer groups than it can judge by.
_SEARCH_CELLS, _LEAST_SEARCH_UNITS = 1_000_000, 40
# With fewer labels, in all or for each class, held-out evidence would choose a model by chance.
ENOUGH_LABELS, _ENOUGH_LABELS_A_CLASS = 24, 4
# Up to so many statements the choice is unsteady, and up to so many rows the thorough effort costs little.
_FEW_STATEMENTS, _SMALL_TABLE = 500, 5000
# On fewer rows, trees and graphs can only win by chance.
_LEAST_FLEXIBLE_ROWS = 200
# A tree grows for each class, so past so many classes, or columns times classes, trees would take most of the time.
_TREE_CLASSES, _TREE_CELLS = 30, 5000
# On sparse rows with more columns the linear model wins, and the others would only cost time.
_WIDE_COLUMNS = 1000
# Held-out rules cannot choose a penalty, and a weak one only memorises their keywords: this times the default.
_RULES_PENALTY = 16.0


def default_recipe(learners: Learners, evidence: Evidence) -> Recipe:
    """The recipe for when nothing is compared."""
    recipe = _on_its_view(learners, _default_model(learners, evidence))
    settings = learners.settings
    penalties = penalties_for(learners, recipe, evidence)
    anneals = wants_unlabelled(learners, evidence) and (evidence.has_balance or settings.unlabelled != "auto")
    penalty = penalties[0] if len(penalties) == 1 else learners[recipe].default_penalty()
    return replace(recipe, penalty=penalty, annealed=anneals and recipe.traits.refits)


def penalties_for(learners: Learners, recipe: Recipe, evidence: Evidence) -> list[float]:
    if evidence.has_only_rules and learners.settings.alpha is None:
        return [learners[recipe].default_penalty() * (_RULES_PENALTY if recipe.traits.refits else 1)]
    return learners[recipe].penalties(learners.settings.alpha)[:: learners.settings.effort.stride]


def _on_its_view(learners: Learners, model: str) -> Recipe:
    """Distances between texts are better by their vectors than by their words."""
    return Recipe(model, view="vectors" if learners.views and model not in ("linear", OWN) else "")


def _default_model(learners: Learners, evidence: Evidence) -> str:
    if learners.has_only_shares:
        return "linear"
    if learners.settings.model != "auto":
        return learners.settings.model
    has_graph = learners.settings.adjacency is not None
    has_few_labels = _suits_a_graph(learners, evidence) and not evidence.has_only_rules
    return "graph" if has_graph or has_few_labels else "linear"


def candidate_recipes(learners: Learners, evidence: Evidence) -> list[Recipe]:
    """The models worth comparing, simplest first. `"auto"` leaves out those that would break its budget."""
    X, n_classes, settings = learners.X, learners.n_classes, learners.settings
    kernels = [replace(_on_its_view(learners, "kernel"), size=width) for width in settings.effort.kernel_widths]
    if settings.model == "kernel" and not learners.is_featureless:
        return kernels
    if settings.model != "auto" or learners.is_featureless or settings.adjacency is not None:
        return [_on_its_view(learners, _default_model(learners, evidence))]
    recipes = [Recipe("linear")]
    if evidence.has_only_rules or _linear_is_saturated(X):
        return recipes
    graph = [_on_its_view(learners, "graph")] if _suits_a_graph(learners, evidence) else []
    if learners.views:
        return [Recipe("linear", view=view) for view in ("vectors", "", "words")] + kernels[:1] + graph
    if sparse.issparse(X) and X.shape[1] > _WIDE_COLUMNS:
        return recipes + graph
    recipes += kernels[:1]
    affordable = n_classes <= _TREE_CLASSES and X.shape[1] * n_classes <= _TREE_CELLS
    if affordable and evidence.covered().sum() >= _LEAST_FLEXIBLE_ROWS:
        if problem := why_no_trees():
            warn(problem)
        else:
            recipes.append(Recipe("trees"))
    # The other widths come last, since they are tried only if the kernel then leads.
    return recipes + graph + kernels[1:]


def _linear_is_saturated(X: Matrix) -> bool:
    """Whether there are so few kinds of row that a linear model can give each its own probabilities."""
    if sparse.issparse(X) or X.shape[1] > 100:
        return False
    kinds = np.unique(X[:: 1 + X.shape[0] // 20_000], axis=0)
    return bool(len(kinds) <= min(X.shape[0] / 5, 101) and np.linalg.matrix_rank(kinds - kinds[0]) == len(kinds) - 1)


def _suits_a_graph(learners: Learners, evidence: Evidence) -> bool:
    has_rows = learners.settings.may_use_graph and evidence.n_rows >= _LEAST_FLEXIBLE_ROWS
    return bool(has_rows and 1 - evidence.covered().mean() > _SOME_UNLABELLED)


def wants_unlabelled(learners: Learners, evidence: Evidence) -> bool:
    """Whether unlabelled rows may be brought in after the fit. The paper's principle has them from the start."""
    settings = learners.settings
    if (
        settings.unlabelled == "ignore"
        or settings.criterion.is_min_entropy
        or learners.has_only_shares
        or settings.model == OWN
    ):
        return False
    if evidence.has_only_rules and settings.unlabelled == "auto":
        return False
    share = np.mean(~evidence.covered() | evidence.covered(one for one in evidence.sources if not one.is_observed))
    return bool(share >= _SOME_UNLABELLED or (share > 0 and settings.unlabelled != "auto"))


def has_open_choices(learners: Learners, evidence: Evidence) -> bool:
    if any(source.choices() for source in evidence.of(Tunable)):
        return True
    if learners.has_only_shares:
        return False
    settings, recipes = learners.settings, candidate_recipes(learners, evidence)
    if recipes[0].traits.memorises:
        return can_calibrate(evidence.exact_labels()) and bool(evidence.weak)
    if settings.alpha is None or settings.model == "auto" or len(recipes) > 1:
        return True
    may_anneal = settings.unlabelled == "auto" and wants_unlabelled(learners, evidence)
    return may_anneal or len(learners[recipes[0]].penalties(settings.alpha)) > 1


def _count_statements(evidence: Evidence) -> int:
    """All that is said of one row is one."""
    sources = evidence.observed
    of_groups = sum(np.count_nonzero(source.weights) for source in sources if source.groups is not None)
    return int(of_groups + evidence.covered(source for source in sources if source.groups is None).sum())


def with_effort_to_suit(settings: Settings, evidence: Evidence) -> Settings:
    """Few statements choose unsteadily, and on a small table it costs little to choose with more care."""
    is_small = evidence.n_rows <= _SMALL_TABLE and _count_statements(evidence) <= _FEW_STATEMENTS
    return (
        replace(settings, effort=EFFORTS["thorough"]) if is_small and settings.effort == EFFORTS["normal"] else settings
    )


def has_enough_statements(evidence: Evidence) -> bool:
    """Return whether held-out evidence can tell models apart. A group's counts are several labels."""
    n_labels = _count_statements(evidence) + sum(len(one) * (one.labels_each() - 1) for one in evidence.observed)
    return bool(n_labels >= max(ENOUGH_LABELS, _ENOUGH_LABELS_A_CLASS * len(evidence.classes)))


def search_sample(evidence: Evidence, settings: Settings, most: int | None = None) -> Array | None:
    """Whole groups of rows within the budget, rows with evidence first. None where no sample is needed or possible."""
    n_classes = len(evidence.classes)
    budget = min(most or settings.effort.rows, max(_SEARCH_CELLS // n_classes, _ENOUGH_LABELS_A_CLASS * n_classes))
    if evidence.n_rows <= budget or settings.adjacency is not None:
        return None
    linked, covered = linked_rows(evidence.sources, evidence.n_rows), evidence.covered()
    sizes, informative = np.bincount(linked), np.bincount(linked, covered) > 0
    order = settings.rng(Stream.SAMPLE).permutation(len(sizes))
    chosen = np.zeros(len(sizes), dtype=bool)
    if evidence.weak:
        # Exact labels calibrate the rest, so they go first.
        calibrating = np.isin(order, linked[calibration_rows(evidence.exact_labels() >= 0)])
        order = order[np.argsort(~calibrating, kind="stable")]
    for kind, room in ((True, budget - min((~covered).sum(), budget // 2)), (False, budget)):
        units = order[informative[order] == kind]
        fitting = np.cumsum(sizes[units]) <= room - sizes[chosen].sum()
        chosen[units[fitting | (kind & (np.arange(len(units)) < _LEAST_SEARCH_UNITS))]] = True
    return None if chosen.all() else np.flatnonzero(chosen[linked])
