"""Each source's worth: what the other sources' held-out score loses without it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.study import Study
from dimly.fitting.choice import selection_sample
from dimly.fitting.heldout import HeldOut, excess
from dimly.fitting.recipes import Learners
from dimly.fitting.training import ROUGH, anneal, bring_in_unlabelled, temperatures, train
from dimly.models.base import Effort, Fitter
from dimly.objective.compiled import Objective
from dimly.objective.inference import statement_losses
from dimly.parallel import thread_map
from dimly.progress import logger
from dimly.supervision.evidence import Evidence, fingerprint
from dimly.supervision.kinds import Unlabelled

_SAMPLE_ROWS = 10_000


def source_table(study: Study) -> Any:
    """`worth` is in log-likelihood for each of the other statements; NaN where there is no other source."""
    worths, lines = _worths(study), []
    seen: dict[tuple[str, str], str | None] = {}
    for source in study.given.sources:
        worth, error = worths.get(str(source.name), (np.nan, np.nan))
        flags = ["harms"] * bool(worth < -2 * error and worth < -1e-3)
        flags += [f"{copy} is a copy of {original}" for name, copy, original in study.copies if name == source.name]
        original = seen.setdefault(fingerprint(source), source.name)
        if original != source.name and len(source) >= 30 and not any("copy" in flag for flag in flags):
            flags.append(f"a copy of {original!r}")
        rows = int(study.given.covered([source]).sum())
        lines.append((source.name, source.kind, len(source), rows, worth, error, "; ".join(flags)))
    table = pd.DataFrame(lines, columns=["source", "kind", "statements", "rows", "worth", "error", "flag"])
    return table.sort_values("worth", ascending=False, kind="stable", ignore_index=True)


def _worths(study: Study) -> dict[str, tuple[float, float]]:
    evidence, settings = study.evidence, study.settings
    names = [str(source.name) for source in evidence.sources if len(source) and not isinstance(source, Unlabelled)]
    if len(names) < 2 or not study.can_hold_out:
        return {}
    logger.info("Measuring each source's worth")
    rows, learners = selection_sample(evidence, settings, _SAMPLE_ROWS), None
    if rows is not None:
        evidence, learners = evidence.take(rows), Learners(study.encoded[rows], len(study.classes), settings)
    held_out = HeldOut(evidence, settings.reading, study.channels, 3, settings.rng(8))
    recipe = replace(study.model._recipes[0], weight=sum(recipe.weight for recipe in study.model._recipes))
    learner, effort = (learners or study.learners)[recipe], Effort(200, ROUGH)

    def without(name: str, part: Evidence) -> Evidence:
        return part.with_sources(source for source in part.sources if source.name != name)

    def finished(fitter: Fitter) -> Array:
        if recipe.annealed and fitter.objective.evidence.observed:
            fitter = bring_in_unlabelled(learner, fitter, recipe.strength, effort, settings.unlabelled == "entropy")
        return study.fair(recipe.weight * fitter.scores())

    def one_fold(fold: int) -> dict[str, tuple[Array, Array, float]]:
        training, testing = held_out.folds.split(fold)
        whole = train(learner, held_out.training(fold), recipe.strength, effort)
        with_all, results = finished(whole), {}
        for name in names:
            objective = Objective(without(name, training), settings.reading, study.channels)
            # A warm start alone would keep what only this source knew, such as which class is which.
            fitter = train(learner, objective, recipe.strength, effort)
            if learner.refits and not objective.is_convex and len(objective.rows):
                warm = anneal(
                    learner.start(objective, warm=whole), recipe.strength, temperatures(objective)[-1:], effort
                )
                fitter = warm if warm.value < fitter.value - 1 else fitter
            others = Objective(without(name, testing), channels=study.channels)
            both = [statement_losses(others, scores) for scores in (finished(fitter), with_all)]
            results[name] = held_out.by_unit(both[0], fold), held_out.by_unit(both[1], fold), both[0].weight
        return results

    folds, worths = thread_map(one_fold, range(held_out.n_folds), evidence.n_rows >= 3000), {}
    for name in names:
        lacking, having, weight = (np.sum(parts, axis=0) for parts in zip(*(fold[name] for fold in folds), strict=True))
        if weight:
            gain, error = excess(lacking, having)
            worths[name] = gain / float(weight), error / float(weight)
    return worths
