"""Each source's worth: what the other sources' held-out score loses without it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.annotators import krippendorff_alpha
from dimly.fitting.candidates import search_sample
from dimly.fitting.crossvalidation import THREADED_CELLS
from dimly.fitting.effort import Stream
from dimly.fitting.heldout import HeldOut, excess
from dimly.fitting.training import anneal, temperatures, train, with_unlabelled_rows
from dimly.kinds.labels import ANSWERED
from dimly.models.base import Fitter
from dimly.objective.compiled import Objective
from dimly.objective.inference import statement_losses
from dimly.parallel import thread_map
from dimly.progress import logger
from dimly.supervision.evidence import Evidence, fingerprint
from dimly.supervision.roles import Exact, Fallible
from dimly.supervision.source import Source

_SAMPLE_ROWS = 10_000


def source_table(audit: Audit) -> Any:
    """`worth` is in log-likelihood for each of the other statements; NaN where there is no other source.

    `points` is what the labels' accuracy loses without the source, where random exact labels can measure that.
    """
    worths, lines = _worths(audit), []
    seen: dict[tuple[str, str], str | None] = {}
    # Fallible sources can show that they disagree, but not which of them is wrong. Picked rows show no typical error.
    witnesses = [
        one
        for one in audit.evidence.observed
        if not isinstance(one, Fallible if audit.n_measuring else Fallible | Exact)
    ]
    for source in audit.given.sources:
        worth, error, points = worths.get(str(source.name), (np.nan,) * 3)
        # True labels do no harm, whatever a few hundred checks happen to show.
        points = max(points, 0) if isinstance(source, Exact) else points
        # Where exact labels and weak sources disagree, it is not the exact labels that are to blame.
        blameless = source.kind == ANSWERED or audit.given.of(Exact) == [source]
        # Without the only source that names a class, that class would be lost.
        others = [_named_classes(one) for one in audit.given.observed if one.name != source.name]
        blameless |= bool(np.any(_named_classes(source) & ~np.any(others, axis=0)))
        has_witness = any(one.name != source.name for one in witnesses)
        # Rules can lower the others' likelihood while they raise the accuracy, which is what counts.
        flags = ["harms"] if worth < min(-2 * error, -1e-3) and has_witness and not (blameless or points > 0) else []
        flags += [f"{copy} is a copy of {original}" for name, copy, original in audit.copies if name == source.name]
        original = seen.setdefault(fingerprint(source), source.name)
        if original != source.name and len(source) >= 30 and not any("copy" in flag for flag in flags):
            flags.append(f"a copy of {original!r}")
        alpha = krippendorff_alpha(source)
        rows = int(audit.given.covered([source]).sum())
        lines.append((source.name, source.kind, len(source), rows, worth, error, "; ".join(flags), alpha, points))
    table = pd.DataFrame(
        lines,
        columns=["source", "kind", "statements", "rows", "worth", "error", "flag", "krippendorff_alpha", "points"],
    )
    return table.sort_values("worth", ascending=False, kind="stable", ignore_index=True)


def _named_classes(source: Source) -> Array:
    tables = [table.any(axis=0) for table in source.by_class() if table.dtype == bool]
    return np.asarray(np.any(tables, axis=0) if tables else np.full(len(source.classes), source.is_observed))


def _worths(audit: Audit) -> dict[str, tuple[float, float, float]]:
    evidence, settings = audit.evidence, audit.settings
    names = [str(source.name) for source in evidence.sources if len(source) and source.is_observed]
    if len(names) < 2 or not audit.can_hold_out:
        return {}
    logger.info("Measuring each source's worth")
    rows = search_sample(evidence, settings, _SAMPLE_ROWS)
    evidence = evidence if rows is None else evidence.take(rows)
    learners = audit.learners.on_rows(rows)
    held_out = HeldOut(evidence, settings.criterion, audit.channels, 3, settings.rng(Stream.WORTH), learners.duplicates)
    recipe = replace(audit.leading_recipe, exact_only=False)
    learner, effort = learners[recipe].sketch(settings.effort.sketch), settings.rough(recipe)

    def without(name: str, part: Evidence) -> Evidence:
        return part.with_sources(source for source in part.sources if source.name != name)

    def finished(fitter: Fitter) -> Array:
        if fitter.objective.evidence.observed:
            fitter = with_unlabelled_rows(learner, recipe, settings, fitter, effort)
        return audit.fair(recipe.weight * fitter.scores())

    def n_right(testing: Evidence, scores: Array, left_out: str = "") -> float:
        """How many rows the scores and the weak evidence get right, as the fold's checks show."""
        rows = np.flatnonzero((testing.exact_labels() >= 0) & (stands_for > 0))
        if not len(rows):
            return 0.0
        weak = without(left_out, testing.without_labels_of(rows))
        posterior = audit.state.label_model.untempered_posterior(weak, audit.channels, scores)[:, rows].T
        return float(stands_for[rows] @ audit.target.credit(posterior, known[rows]))

    known, stands_for = evidence.exact_labels(), np.zeros(audit.n_rows)
    stands_for[audit.sample.checked] = audit.sample.weights.rows[audit.sample.answered]
    stands_for = stands_for if rows is None else stands_for[rows]

    def one_fold(fold: int) -> dict[str, tuple[Array, Array, float, float]]:
        training, testing = held_out.folds.split(fold)
        whole = train(learner, held_out.training(fold), recipe.penalty, effort)
        with_all, results = finished(whole), {}
        for name in names:
            objective = Objective(without(name, training), settings.criterion, audit.channels)
            # A warm start alone would keep what only this source knew, such as which class is which.
            fitter = train(learner, objective, recipe.penalty, effort)
            if recipe.traits.refits and not objective.is_convex and len(objective.rows):
                warm = anneal(
                    learner.start(objective, warm=whole), recipe.penalty, temperatures(objective)[-1:], effort
                )
                fitter = warm if warm.value < fitter.value - 1 else fitter
            others = Objective(without(name, testing).for_testing(without(name, evidence)), channels=audit.channels)
            lacking = finished(fitter)
            both = [statement_losses(others, scores) for scores in (lacking, with_all)]
            gained = n_right(testing, with_all) - n_right(testing, lacking, name)
            results[name] = held_out.by_unit(both[0], fold), held_out.by_unit(both[1], fold), both[0].weight, gained
        return results

    folds = thread_map(one_fold, range(held_out.n_folds), evidence.n_rows >= THREADED_CELLS)
    worths = {}
    for name in names:
        lacking, having, weight, gained = (
            np.sum(parts, axis=0) for parts in zip(*(fold[name] for fold in folds), strict=True)
        )
        if weight:
            gain, error = excess(lacking, having)
            worths[name] = (
                gain / float(weight),
                error / float(weight),
                100 * float(gained) / (stands_for.sum() or np.nan),
            )
    return worths
