"""Compare two voters on the checks in a folder's record. No fit is needed."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from dimly.checking.checks import Checks
from dimly.checking.drawing import SamplingDesign, restricted_design
from dimly.checking.events import Compared
from dimly.diagnosis.comparison import Comparison, VoterPair
from dimly.diagnosis.verdict.verdict import Verdict
from dimly.errors import DimlyError
from dimly.jobs.inputs import Inputs
from dimly.supervision.evidence import Evidence


class CurrentComparison(NamedTuple):
    """The current result of comparing two voters, and how to draw further rows for it.

    `design` samples the rows on which the voters differ. It is None once the comparison is decided or no such row is
    left.
    """

    comparison: Comparison
    design: SamplingDesign | None

    def added_to(self, verdict: Verdict) -> Verdict:
        """Return the verdict with the comparison's result as its first piece of news.

        While the comparison is undecided, its advice replaces the verdict's.
        """
        advice = [self.comparison.advice] if self.comparison.is_open else verdict.advice
        return replace(verdict, news=[self.comparison.sentence, *verdict.news], advice=advice)


def compare_voters(inputs: Inputs, checks: Checks, evidence: Evidence, a: str, b: str) -> CurrentComparison:
    """Compare the voters `a` and `b` on the job's exact labels and the record's answers.

    `evidence` must come from the job's sources alone, without the answers.
    """
    if inputs.job.model.multi_label:
        raise DimlyError(f"{inputs.folder} has several labels a row, and a comparison needs one class a row.")
    sample, truth = inputs.sample(checks, evidence), evidence.exact_labels().copy()
    answers = {row: label for row, label in checks.labels.items() if label}
    truth[list(answers)] = pd.Index(map(str, evidence.classes)).get_indexer(inputs.renamed(answers.values()))
    pair = VoterPair.of(evidence, inputs.sources.unanswered, a, b, sample.n_rows)
    comparison = pair.compare(sample, truth[sample.checked])
    can_draw = comparison.is_open and np.delete(pair.differs, sample.rows).any()
    return CurrentComparison(comparison, restricted_design(sample, pair.differs) if can_draw else None)


def recorded_comparison(inputs: Inputs, checks: Checks, evidence: Evidence) -> CurrentComparison | None:
    """Evaluate the last comparison that the user asked for.

    Return None if there is none, if it was closed, or if one of its voters no longer exists.
    """
    for event in checks.history.of(Compared)[-1:]:
        with suppress(DimlyError):
            return compare_voters(inputs, checks, evidence, *event.voters) if event.voters else None
    return None
