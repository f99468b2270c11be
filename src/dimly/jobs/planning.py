"""Recompute the spending plan that is stored in a folder's record."""

from dimly.checking.drawing import drawn_share
from dimly.checking.events import Planned
from dimly.diagnosis.comparison import voter_titles
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.planning.plan import CHECK, Plan
from dimly.diagnosis.sources.cast_votes import CastVotes
from dimly.jobs.inputs import Inputs
from dimly.supervision.voted import Voted


def cast_votes(inputs: Inputs) -> CastVotes:
    """Return all the votes of a job's sources and recorded replies."""
    evidence = inputs.source_evidence(inputs.checks.history)
    return CastVotes.of(evidence.of(Voted), len(evidence.classes))


def recorded_plan(inputs: Inputs, diagnosis: Diagnosis) -> Plan | None:
    """Return an up-to-date plan for the last recorded budget and costs, or None if there is none.

    Voters that no longer exist are left out.
    """
    for event in inputs.checks.history.of(Planned)[-1:]:
        known = [CHECK, *voter_titles(cast_votes(inputs))]
        if costs := {name: cost for name, cost in event.costs.items() if name in known}:
            return diagnosis.make_plan(event.budget, costs, 1 - drawn_share(diagnosis.snapshot.sample))
    return None
