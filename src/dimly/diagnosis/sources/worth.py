"""What each source adds: to the labels' accuracy, and to the held-out score of the other sources."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.advice import NEEDED, NEGLIGIBLE, REMOVABLE, UNDECIDED, Advice
from dimly.diagnosis.sources.annotators import krippendorff_alpha
from dimly.diagnosis.sources.refits import Refits, Removal
from dimly.estimation import Estimate
from dimly.fitting.heldout import excess
from dimly.kinds.copies import MIN_SHARED_ROWS
from dimly.kinds.labels import ANSWERED
from dimly.objective.compiled import Objective
from dimly.objective.inference import statement_losses
from dimly.progress import logger
from dimly.supervision.evidence import fingerprint
from dimly.supervision.roles import Exact, Fallible
from dimly.supervision.source import Source

COLUMNS = ["source", "kind", "statements", "rows", "worth", "error", "flag", "krippendorff_alpha"]
COLUMNS += ["points", "points_lower", "points_upper", "advice"]


def source_table(audit: Audit, advice: Advice) -> Any:
    """Return a line for each source, the most valuable first.

    `worth` is in log-likelihood for each of the other statements; NaN where there is no other source. `points` is what
    the labels' accuracy loses without a weak source; NaN where the checks cannot tell.
    """
    measured = [source.name for source in audit.evidence.sources if len(source) and source.is_observed]
    measured = measured if len(measured) > 1 and audit.can_hold_out else []
    if measured:
        logger.info("Measuring each source's worth")
    lines, seen = [], dict[tuple[str, str], str | None]()
    for source in audit.given.sources:
        name, is_weak = str(source.name), source in audit.given.weak
        worth, error = _worth(advice.refits, name) if name in measured else (np.nan, np.nan)
        loss = advice.loss_without_source(name) if name in measured and is_weak else Estimate()
        flags = ["harms"] if _harms(audit, source, worth < min(-2 * error, -1e-3), loss) else []
        flags += [f"{copy} is a copy of {original}" for own, copy, original in audit.copies if own == name]
        original = seen.setdefault(fingerprint(source), name)
        if original != name and len(source) >= MIN_SHARED_ROWS and not any("copy" in flag for flag in flags):
            flags.append(f"a copy of {original!r}")
        sizes = len(source), int(audit.given.covered([source]).sum())
        added = _points_and_advice(advice, name, loss) if is_weak else (np.nan, np.nan, np.nan, "")
        lines.append((name, source.kind, *sizes, worth, error, "; ".join(flags), krippendorff_alpha(source), *added))
    return pd.DataFrame(lines, columns=COLUMNS).sort_values("worth", ascending=False, kind="stable", ignore_index=True)


def _points_and_advice(advice: Advice, name: str, loss: Estimate) -> tuple[float, float, float, str]:
    """A source whose voters are all removable adds nothing. Otherwise its points are given where they are clear."""
    of_voters = advice.by_voter[np.array([voter.source == name for voter in advice.votes.voters], dtype=bool)]
    points, lower, upper = (100 * figure for figure in loss[:3])
    if lower > 0:
        return points, lower, upper, NEEDED
    if loss.upper < NEGLIGIBLE:
        return points, lower, upper, REMOVABLE
    if set(of_voters) == {REMOVABLE}:
        return float(np.minimum(0, upper)), lower, upper, REMOVABLE
    return np.nan, lower, upper, UNDECIDED


def _harms(audit: Audit, source: Source, lowers_the_score: bool, loss: Estimate) -> bool:
    """Return whether the labels are shown to be better without a source; or for want of checks, the other evidence."""
    # Where exact labels and weak sources disagree, it is not the exact labels that are to blame.
    if source.kind == ANSWERED or audit.given.of(Exact) == [source]:
        return False
    # Without the only source that names a class, that class would be lost.
    others = [_named_classes(other) for other in audit.given.observed if other.name != source.name]
    if np.any(_named_classes(source) & ~np.any(others, axis=0)):
        return False
    if not np.isnan(loss.upper):
        return loss.upper < 0
    # Fallible sources can show that they disagree, but not which of them is wrong. Picked rows show no typical error.
    no_witness = Fallible if audit.n_measuring else Fallible | Exact
    witnesses = [other.name for other in audit.evidence.observed if not isinstance(other, no_witness)]
    return bool(lowers_the_score and set(witnesses) - {source.name})


def _named_classes(source: Source) -> Array:
    tables = [table.any(axis=0) for table in source.by_class() if table.dtype == bool]
    return np.asarray(np.any(tables, axis=0) if tables else np.full(len(source.classes), source.is_observed))


def _worth(refits: Refits, name: str) -> tuple[float, float]:
    """Return the held-out log-likelihood that each of the other statements loses without a source, and its error."""
    held_out, removal, weight = refits.held_out, Removal(sources=frozenset([name])), 0.0
    losses = np.zeros((2, held_out.n_units))
    for fold, both in enumerate(zip(refits.fold_scores(removal), refits.fold_scores(Removal()), strict=True)):
        testing = removal.applied_to(held_out.folds.split(fold)[1]).for_testing(removal.applied_to(refits.evidence))
        others = Objective(testing, channels=refits.audit.channels)
        lacking, having = (statement_losses(others, scores) for scores in both)
        losses += [held_out.by_unit(lacking, fold), held_out.by_unit(having, fold)]
        weight += lacking.weight
    gain, error = excess(*losses)
    return (gain / weight, error / weight) if weight else (np.nan, np.nan)
