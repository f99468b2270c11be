"""Decide which models the search tries, on which rows, and whether a search is needed at all."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from dimly.arrays import Array, Matrix
from dimly.errors import warn
from dimly.fitting.effort import EFFORTS, Stream
from dimly.fitting.recipes import USER_MODEL, Learners, Recipe, Settings
from dimly.label_model.calibration import calibration_rows, can_calibrate
from dimly.models.trees import lightgbm_import_error
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import Tunable
from dimly.supervision.splitting import linked_rows

# The smallest share of unlabelled rows worth using. Fewer cannot move a boundary, and would only cost time.
_MIN_UNLABELLED_SHARE = 0.2
# The search's limit on rows times classes, and the number of units with evidence that it keeps regardless.
_SEARCH_CELLS, _MIN_SEARCH_UNITS = 1_000_000, 40
# The labels needed for a search, in total and per class. With fewer, cross-validation would choose by chance.
MIN_LABELS_FOR_SEARCH, _MIN_LABELS_PER_CLASS = 24, 4
# The numbers of statements and of rows up to which the normal effort is raised to thorough.
_FEW_STATEMENTS, _SMALL_TABLE = 500, 5000
# The rows needed to try trees or a graph. On fewer, they can only win by chance.
_MIN_FLEXIBLE_ROWS = 200
# The limits on classes, and on columns times classes, for trying trees. Boosting grows trees per class, so it is slow.
_TREE_CLASSES, _TREE_CELLS = 30, 5000
# On sparse tables with more columns than this the linear model wins, so kernels and trees are not tried.
_WIDE_COLUMNS = 1000
# The multiple of the default penalty for rules alone. Held-out rules would favour memorising their keywords.
_RULES_PENALTY_FACTOR = 16.0


def default_recipe(learners: Learners, evidence: Evidence) -> Recipe:
    """Return the recipe to fit when no search is run: the default model with its default or given penalty."""
    recipe = _recipe_on_best_view(learners, _default_model(learners, evidence))
    settings = learners.settings
    penalties = penalties_for(learners, recipe, evidence)
    anneals = may_use_unlabelled_rows(learners, evidence) and (evidence.has_balance or settings.unlabelled != "auto")
    penalty = penalties[0] if len(penalties) == 1 else learners[recipe].default_penalty()
    return replace(recipe, penalty=penalty, annealed=anneals and recipe.traits.refits)


def penalties_for(learners: Learners, recipe: Recipe, evidence: Evidence) -> list[float]:
    """Return the regularisation strengths to try for the recipe's model, strongest first.

    There is only one where `alpha` fixes it, or where rules are the only weak evidence.
    """
    if evidence.has_only_pseudo_labels and learners.settings.alpha is None:
        return [learners[recipe].default_penalty() * (_RULES_PENALTY_FACTOR if recipe.traits.refits else 1)]
    return learners[recipe].penalties(learners.settings.alpha)[:: learners.settings.effort.stride]


def _recipe_on_best_view(learners: Learners, model: str) -> Recipe:
    """Return a recipe for the model on the columns that suit it.

    Where there are embeddings, dimly's non-linear models use only the "vectors" view, because distances between texts
    are more meaningful by embedding than by word counts.
    """
    return Recipe(model, view="vectors" if learners.views and model not in ("linear", USER_MODEL) else "")


def _default_model(learners: Learners, evidence: Evidence) -> str:
    """Return the name of the model to use when models are not compared: the user's choice, a graph, or linear."""
    if learners.learns_only_class_shares:
        return "linear"
    if learners.settings.model != "auto":
        return learners.settings.model
    has_graph = learners.settings.adjacency is not None
    has_few_labels = _suits_a_graph(learners, evidence) and not evidence.has_only_pseudo_labels
    return "graph" if has_graph or has_few_labels else "linear"


def candidate_recipes(learners: Learners, evidence: Evidence) -> list[Recipe]:
    """Return the recipes that the search compares, simplest first.

    With `model="auto"`, models that are too costly or cannot win on this table are left out.
    """
    X, n_classes, settings = learners.X, learners.n_classes, learners.settings
    kernels = [replace(_recipe_on_best_view(learners, "kernel"), size=width) for width in settings.effort.kernel_widths]
    if settings.model == "kernel" and not learners.is_featureless:
        return kernels
    if settings.model != "auto" or learners.is_featureless or settings.adjacency is not None:
        return [_recipe_on_best_view(learners, _default_model(learners, evidence))]
    recipes = [Recipe("linear")]
    if evidence.has_only_pseudo_labels or _linear_is_saturated(X):
        return recipes
    graph = [_recipe_on_best_view(learners, "graph")] if _suits_a_graph(learners, evidence) else []
    if learners.views:
        return [Recipe("linear", view=view) for view in ("vectors", "", "words")] + kernels[:1] + graph
    if sparse.issparse(X) and X.shape[1] > _WIDE_COLUMNS:
        return recipes + graph
    recipes += kernels[:1]
    affordable = n_classes <= _TREE_CLASSES and X.shape[1] * n_classes <= _TREE_CELLS
    if affordable and evidence.covered().sum() >= _MIN_FLEXIBLE_ROWS:
        if problem := lightgbm_import_error():
            warn(problem)
        else:
            recipes.append(Recipe("trees"))
    # The other widths come last, since they are tried only if the kernel then leads.
    return recipes + graph + kernels[1:]


def _linear_is_saturated(X: Matrix) -> bool:
    """Return whether X has so few distinct rows that a linear model can give each any probabilities."""
    if sparse.issparse(X) or X.shape[1] > 100:
        return False
    distinct = np.unique(X[:: 1 + X.shape[0] // 20_000], axis=0)
    return bool(
        len(distinct) <= min(X.shape[0] / 5, 101) and np.linalg.matrix_rank(distinct - distinct[0]) == len(distinct) - 1
    )


def _suits_a_graph(learners: Learners, evidence: Evidence) -> bool:
    """Return whether a graph model is allowed, and there are enough rows and enough unlabelled ones to try it."""
    has_rows = learners.settings.may_use_graph and evidence.n_rows >= _MIN_FLEXIBLE_ROWS
    return bool(has_rows and 1 - evidence.covered().mean() > _MIN_UNLABELLED_SHARE)


def may_use_unlabelled_rows(learners: Learners, evidence: Evidence) -> bool:
    """Return whether to try a semi-supervised stage, which adds the unlabelled rows after the fit to the evidence.

    This is false under the minimum-entropy principle, which uses the unlabelled rows from the start.
    """
    settings = learners.settings
    if (
        settings.unlabelled == "ignore"
        or settings.criterion.is_min_entropy
        or learners.learns_only_class_shares
        or settings.model == USER_MODEL
    ):
        return False
    if evidence.has_only_pseudo_labels and settings.unlabelled == "auto":
        return False
    unlabelled_share = np.mean(
        ~evidence.covered() | evidence.covered(source for source in evidence.sources if not source.is_observed)
    )
    return bool(unlabelled_share >= _MIN_UNLABELLED_SHARE or (unlabelled_share > 0 and settings.unlabelled != "auto"))


def needs_search(learners: Learners, evidence: Evidence) -> bool:
    """Return whether the settings leave anything for the search to choose.

    That can be a source's parameters, the model, its penalty, its calibration, or the use of unlabelled rows.
    """
    if any(source.parameter_grid() for source in evidence.of(Tunable)):
        return True
    if learners.learns_only_class_shares:
        return False
    settings, recipes = learners.settings, candidate_recipes(learners, evidence)
    if recipes[0].traits.memorises:
        return can_calibrate(evidence.exact_labels()) and bool(evidence.weak)
    if settings.alpha is None or settings.model == "auto" or len(recipes) > 1:
        return True
    may_anneal = settings.unlabelled == "auto" and may_use_unlabelled_rows(learners, evidence)
    return may_anneal or len(learners[recipes[0]].penalties(settings.alpha)) > 1


def _count_statements(evidence: Evidence) -> int:
    """Count the observed statements, treating all statements about one row as one."""
    sources = evidence.observed
    n_group_statements = sum(np.count_nonzero(source.weights) for source in sources if source.groups is not None)
    return int(n_group_statements + evidence.covered(source for source in sources if source.groups is None).sum())


def with_effort_raised_if_small(settings: Settings, evidence: Evidence) -> Settings:
    """Return the settings with the normal effort raised to thorough, if the table is small and has few statements.

    Model selection on few statements is noisy, and on a small table a more careful search costs little.
    """
    is_small = evidence.n_rows <= _SMALL_TABLE and _count_statements(evidence) <= _FEW_STATEMENTS
    return (
        replace(settings, effort=EFFORTS["thorough"]) if is_small and settings.effort == EFFORTS["normal"] else settings
    )


def has_enough_statements(evidence: Evidence) -> bool:
    """Return whether there are enough statements for cross-validation to tell models apart.

    A group's class counts are worth several labels.
    """
    n_labels = _count_statements(evidence) + sum(
        len(source) * (source.labels_per_statement() - 1) for source in evidence.observed
    )
    return bool(n_labels >= max(MIN_LABELS_FOR_SEARCH, _MIN_LABELS_PER_CLASS * len(evidence.classes)))


def search_sample(evidence: Evidence, settings: Settings, max_rows: int | None = None) -> Array | None:
    """Return the positions of the rows that the search runs on, or None to use all rows.

    Rows that groups tie together are sampled as one unit. Units with evidence come first, but up to half of the budget
    is kept for unlabelled rows. `max_rows` replaces the effort's limit. A table with an adjacency matrix is never
    sampled.
    """
    n_classes = len(evidence.classes)
    budget = min(max_rows or settings.effort.rows, max(_SEARCH_CELLS // n_classes, _MIN_LABELS_PER_CLASS * n_classes))
    if evidence.n_rows <= budget or settings.adjacency is not None:
        return None
    unit_of_row, covered = linked_rows(evidence.sources, evidence.n_rows), evidence.covered()
    sizes, has_evidence = np.bincount(unit_of_row), np.bincount(unit_of_row, covered) > 0
    order = settings.rng(Stream.SAMPLE).permutation(len(sizes))
    chosen = np.zeros(len(sizes), dtype=bool)
    if evidence.weak:
        # Exact labels calibrate the weak sources, so they are sampled first.
        calibrating = np.isin(order, unit_of_row[calibration_rows(evidence.exact_labels() >= 0)])
        order = order[np.argsort(~calibrating, kind="stable")]
    for with_evidence, room in ((True, budget - min((~covered).sum(), budget // 2)), (False, budget)):
        units = order[has_evidence[order] == with_evidence]
        within_budget = np.cumsum(sizes[units]) <= room - sizes[chosen].sum()
        chosen[units[within_budget | (with_evidence & (np.arange(len(units)) < _MIN_SEARCH_UNITS))]] = True
    return None if chosen.all() else np.flatnonzero(chosen[unit_of_row])
