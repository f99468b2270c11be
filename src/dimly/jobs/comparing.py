"""The comparison that a folder's record asks for, as its answers stand. It needs no fit."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from dimly.checking.checks import Checks
from dimly.checking.drawing import Design, restricted_design
from dimly.checking.events import Compared
from dimly.diagnosis.comparison import Comparison, VoterPair
from dimly.diagnosis.verdict.verdict import Verdict
from dimly.errors import DimlyError
from dimly.jobs.inputs import Inputs
from dimly.supervision.evidence import Evidence


class StandingComparison(NamedTuple):
    """`design` draws the rows that would settle it, and is None once it is no longer open."""

    comparison: Comparison
    design: Design | None

    def told_in(self, verdict: Verdict) -> Verdict:
        """Return a verdict that leads with the comparison, and while that is open advises on it."""
        advice = [self.comparison.advice] if self.comparison.is_open else verdict.advice
        return replace(verdict, news=[self.comparison.sentence, *verdict.news], advice=advice)


def compare_voters(inputs: Inputs, checks: Checks, evidence: Evidence, a: str, b: str) -> StandingComparison:
    """Compare two voters on the job's own exact labels and the record's answers. `evidence` is the job's own."""
    if inputs.job.model.multi_label:
        raise DimlyError(f"{inputs.folder} has several labels a row, and a comparison needs one class a row.")
    sample, truth = inputs.sample(checks, evidence), evidence.exact_labels().copy()
    answers = {row: label for row, label in checks.labels.items() if label}
    truth[list(answers)] = pd.Index(map(str, evidence.classes)).get_indexer(inputs.renamed(answers.values()))
    pair = VoterPair.of(evidence, inputs.sources.unanswered, a, b, sample.n_rows)
    comparison = pair.compared(sample, truth[sample.checked])
    can_draw = comparison.is_open and np.delete(pair.differs, sample.rows).any()
    return StandingComparison(comparison, restricted_design(sample, pair.differs) if can_draw else None)


def recorded_comparison(inputs: Inputs, checks: Checks, evidence: Evidence) -> StandingComparison | None:
    """Return the last comparison that was asked for, unless it was closed or one of its voters has gone."""
    for event in checks.history.of(Compared)[-1:]:
        with suppress(DimlyError):
            return compare_voters(inputs, checks, evidence, *event.voters) if event.voters else None
    return None
