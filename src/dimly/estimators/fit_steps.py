"""Run the steps before and after a fit that the single-label, multi-label and partitioned fits share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic

from dimly.arrays import Array, Label
from dimly.errors import warn
from dimly.estimators.base import StateT, WeakEstimator, encoder_for, warm_start_key
from dimly.features.encoder import Encoder
from dimly.fitting.problem import Problem
from dimly.input_checks.confounding import without_confounded
from dimly.input_checks.leaks import without_leaks
from dimly.objective.compiled import criterion_for
from dimly.supervision.classes import suspicious_class_warnings
from dimly.supervision.evidence import Evidence


@dataclass
class PreparedFit(Generic[StateT]):
    """The validated inputs of a fit. `last` is the previous state for a warm start, or None for a fresh fit."""

    model: WeakEstimator[StateT]
    table: Any
    evidence: Evidence
    last: StateT | None
    # What a later warm start compares: see `warm_start_key`.
    key: str

    @cached_property
    def encoder(self) -> Encoder:
        """The previous fit's feature encoder in a warm start, or else a new one without confounded columns.

        A partitioned fit builds its own encoder instead, from all its files.
        """
        if self.last is not None:
            return self.last.encoder
        return without_confounded(encoder_for(self.model, self.table), self.table, self.evidence)


def prepare(
    model: WeakEstimator[StateT],
    table: Any,
    classes: Sequence[Label],
    parts: Sequence[Evidence],
    has_adjacency: bool = False,
) -> PreparedFit[StateT]:
    """Warn about suspicious class names, drop or report leaking columns, and decide whether to warm-start.

    `parts` has the evidence: a single item, or one for each label in a multi-label fit.
    """
    for remark in suspicious_class_warnings([label for label in classes if label != getattr(model, "other", None)]):
        warn(remark)
    table = without_leaks(table, classes, [part.sources for part in parts])
    key = warm_start_key(model, has_adjacency)
    last = model.state_.untuned if _can_warm_start(model, key, table, classes, parts[0]) else None
    return PreparedFit(model, table, parts[0], last, key)


def _can_warm_start(
    model: WeakEstimator[Any], key: str, table: Any, classes: Sequence[Label], evidence: Evidence
) -> bool:
    """Return whether `warm_start` is set, and the parameters, columns and classes are those of the previous fit."""
    if not (model.warm_start and model.__sklearn_is_fitted__()):
        return False
    last, encoder = model.state_, model.state_.encoder
    kinds = dict(zip(encoder.names or (), encoder.kinds, strict=False))
    criterion = criterion_for(getattr(model, "principle", "auto"), getattr(model, "loss", "log"), evidence.sources)
    return bool(
        last.parameters == key
        and (last.classes, last.principle) == (tuple(classes), criterion.principle)
        and table.shape[1] == encoder.n_columns
        and kinds.keys() <= set(getattr(table, "columns", ()))
        and all(kinds.get(name, "text") == "text" for name in getattr(table, "attrs", {}).get("text", ()))
    )


def finish(state: StateT, prepared: PreparedFit[StateT], problem: Problem | None, covered: Array | None = None) -> None:
    """Add the monitoring summaries to the state, and store it in the model.

    `problem` is None for a partitioned fit that drew no sample, which gets no summaries. `covered` marks the rows that
    have evidence, where that is more than the problem's.
    """
    store_state(state if problem is None else with_monitoring_summaries(state, prepared, problem, covered), prepared)


def with_monitoring_summaries(
    state: StateT, prepared: PreparedFit[StateT], problem: Problem, covered: Array | None = None
) -> StateT:
    """Return the state with summaries of the prepared rows, for detecting drift and out-of-distribution rows.

    Those rows may be a sample of the fit's. If they are all of them, `warm_start` also keeps their encoding.
    """
    table, last = prepared.table, prepared.last
    is_sample = len(state.probabilities) != table.shape[0]
    probabilities = state.probabilities_of(table) if is_sample else None
    familiarity = last.familiarity if last is not None and problem.has_same_rows else None
    covered = problem.evidence.covered() if covered is None else covered
    state = state.with_monitoring_reference(table, covered, probabilities, familiarity)
    return replace(state, encoded=problem.learners.X if prepared.model.warm_start and not is_sample else None)


def store_state(state: StateT, prepared: PreparedFit[StateT]) -> None:
    """Set the model's `state_`, with the parameters that a warm start compares, and issue the fit's warnings."""
    prepared.model.state_ = replace(state, parameters=prepared.key)
    for note in state.notes:
        warn(note)
