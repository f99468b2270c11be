"""Measure what each source adds to the labels' accuracy, and to the held-out likelihood of the other sources."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.advice import NEEDED, NEGLIGIBLE, REMOVABLE, UNDECIDED, RemovalAdvice
from dimly.diagnosis.sources.annotators import krippendorff_alpha
from dimly.diagnosis.sources.refits import Refits, Removal
from dimly.estimation import Estimate
from dimly.fitting.heldout import paired_difference
from dimly.kinds.copies import MIN_SHARED_ROWS
from dimly.kinds.labels import REVIEW_KIND
from dimly.objective.compiled import Objective
from dimly.objective.inference import statement_losses
from dimly.progress import logger
from dimly.supervision.evidence import fingerprint
from dimly.supervision.roles import Exact, Fallible
from dimly.supervision.source import Source

COLUMNS = ["source", "kind", "statements", "rows", "worth", "error", "flag", "krippendorff_alpha"]
COLUMNS += ["points", "points_lower", "points_upper", "advice"]


def source_table(audit: Audit, advice: RemovalAdvice) -> Any:
    """Return each source's size, value, warning flags and advice, the most valuable first.

    `worth` is the held-out log-likelihood that each statement of the other sources loses without this source. It is NaN
    if there is no other source. `points` is the accuracy, in percentage points, that the labels lose without a weak
    source. It is NaN if the checks cannot tell.
    """
    ablated_names = [source.name for source in audit.evidence.sources if len(source) and source.is_observed]
    ablated_names = ablated_names if len(ablated_names) > 1 and audit.can_hold_out else []
    if ablated_names:
        logger.info("Measuring what each source adds")
    lines, name_by_fingerprint = [], dict[tuple[str, str], str | None]()
    for source in audit.given.sources:
        name, is_weak = str(source.name), source in audit.given.weak
        worth, error = _likelihood_gain(advice.refits, name) if name in ablated_names else (np.nan, np.nan)
        loss = advice.loss_without_source(name) if name in ablated_names and is_weak else Estimate()
        flags = ["harms"] if _is_harmful(audit, source, worth < min(-2 * error, -1e-3), loss) else []
        flags += [
            f"{copy} is a copy of {original}" for source_name, copy, original in audit.copies if source_name == name
        ]
        original = name_by_fingerprint.setdefault(fingerprint(source), name)
        if original != name and len(source) >= MIN_SHARED_ROWS and not any("copy" in flag for flag in flags):
            flags.append(f"a copy of {original!r}")
        sizes = len(source), int(audit.given.covered([source]).sum())
        added = _points_and_advice(advice, name, loss) if is_weak else (np.nan, np.nan, np.nan, "")
        lines.append((name, source.kind, *sizes, worth, error, "; ".join(flags), krippendorff_alpha(source), *added))
    return pd.DataFrame(lines, columns=COLUMNS).sort_values("worth", ascending=False, kind="stable", ignore_index=True)


def _points_and_advice(advice: RemovalAdvice, name: str, loss: Estimate) -> tuple[float, float, float, str]:
    """Return the accuracy lost without a source in percentage points, its two limits, and the advice.

    The points are NaN if the advice is undecided. A source whose voters are all removable is removable, and adds at
    most 0 points.
    """
    voter_advice = advice.by_voter[np.array([voter.source == name for voter in advice.votes.voters], dtype=bool)]
    points, lower, upper = (100 * figure for figure in loss[:3])
    if lower > 0:
        return points, lower, upper, NEEDED
    if loss.upper < NEGLIGIBLE:
        return points, lower, upper, REMOVABLE
    if set(voter_advice) == {REMOVABLE}:
        return float(np.minimum(0, upper)), lower, upper, REMOVABLE
    return np.nan, lower, upper, UNDECIDED


def _is_harmful(audit: Audit, source: Source, lowers_the_score: bool, loss: Estimate) -> bool:
    """Return whether the result is shown to be better without `source`.

    The interval of the accuracy `loss` decides, if there is one. Otherwise the source harms if it `lowers_the_score` of
    the other sources, and one of those is reliable.
    """
    # If exact labels and weak sources disagree, the exact labels are not at fault.
    if source.kind == REVIEW_KIND or audit.given.of(Exact) == [source]:
        return False
    # Without the only source that names a class, that class would be lost.
    others = [_named_classes(other) for other in audit.given.observed if other.name != source.name]
    if np.any(_named_classes(source) & ~np.any(others, axis=0)):
        return False
    if not np.isnan(loss.upper):
        return loss.upper < 0
    # Fallible sources can show that they disagree, but not which is wrong. Picked checks are not representative.
    unreliable_roles = Fallible if audit.n_random_checks else Fallible | Exact
    reliable_sources = [other.name for other in audit.evidence.observed if not isinstance(other, unreliable_roles)]
    return bool(lowers_the_score and set(reliable_sources) - {source.name})


def _named_classes(source: Source) -> Array:
    """Return a mask of the classes that the source's statements mention."""
    tables = [table.any(axis=0) for table in source.class_signatures() if table.dtype == bool]
    return np.asarray(np.any(tables, axis=0) if tables else np.full(len(source.classes), source.is_observed))


def _likelihood_gain(refits: Refits, name: str) -> tuple[float, float]:
    """Return the held-out log-likelihood per statement that the other sources lose without one, and its error."""
    held_out, removal, weight = refits.held_out, Removal(sources=frozenset([name])), 0.0
    losses = np.zeros((2, held_out.n_units))
    for fold, score_pair in enumerate(zip(refits.fold_scores(removal), refits.fold_scores(Removal()), strict=True)):
        testing = removal.applied_to(held_out.folds.split(fold)[1]).for_testing(removal.applied_to(refits.evidence))
        others = Objective(testing, channels=refits.audit.channels)
        without_source, with_source = (statement_losses(others, scores) for scores in score_pair)
        losses += [held_out.by_unit(without_source, fold), held_out.by_unit(with_source, fold)]
        weight += without_source.weight
    gain, error = paired_difference(*losses)
    return (gain / weight, error / weight) if weight else (np.nan, np.nan)
