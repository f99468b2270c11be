"""Things in the input that would make a result look better than it is."""

from dataclasses import replace

import numpy as np

from dimly.arrays import softmax
from dimly.diagnosis.audit import Audit
from dimly.errors import listed, shown
from dimly.findings import Finding
from dimly.fitting.training import ROUGH, train
from dimly.models.base import Effort
from dimly.models.linear import LinearLearner
from dimly.objective.compiled import Objective
from dimly.objective.paper_reading import set_term
from dimly.simplex.losses import Log
from dimly.supervision.roles import Exact

# The nats by which the evidence must reject a balance, and the gap in a share that makes that matter.
_REJECTED, _GAP = 6.0, 0.1


def wrong_balance(audit: Audit) -> list[Finding]:
    """The stated shares, against those that the other evidence shows without them and without the features."""
    evidence = audit.given
    telling = audit.evidence.showing_shares
    stands_for = np.zeros(audit.n_rows)
    stands_for[audit.sample.rows] = audit.sample.weights.rows * audit.sample.measures
    # Weighted by their chances, the checks add up to their effective number.
    stands_for *= stands_for.sum() / max(stands_for @ stands_for, 1)
    checked = [replace(one, weight=stands_for[one.rows]) for one in audit.evidence.of(Exact)]
    checked = [one for one in checked if np.count_nonzero(one.weights) >= 20]
    alone = evidence.with_sources(checked or telling)
    if not (evidence.has_balance and alone.observed) or any(
        one.code in ("no_prior", "dependent_bags") for one in alone.findings()
    ):
        return []
    objective = Objective(alone)
    fitter = train(LinearLearner(np.zeros((audit.n_rows, 0))), objective, 1.0, Effort(200, ROUGH / 100))
    shares, findings = softmax(fitter.scores(np.zeros(1, dtype=int)))[:, 0], []
    for source in (source for source in evidence.sources if source.is_balance):
        stated = set_term(source, Log(), anneals=False).of_means(shares[None], 1.0)[2][0]
        loss = objective(np.repeat(np.log(stated + 1e-9)[:, None], audit.n_rows, axis=1))[0]
        k = int(np.argmax(np.abs(stated - shares)))
        if loss - fitter.value > _REJECTED + len(shares) / 2 and abs(stated[k] - shares[k]) > _GAP:
            text = (
                f"The balance {shown(source.name)} contradicts the other evidence: it gives {shown(audit.classes[k])} "
                f"{stated[k]:.0%} of the rows, and {listed(one.name for one in alone.sources)} about {shares[k]:.0%}. "
                "Correct it"
            )
            fix = (
                ", or say that the labels were picked: --picked-label, or representative=False in Python."
                if checked
                else "."
            )
            findings.append(Finding("wrong_balance", text + fix, source.name))
    return findings


def repeated_rows(audit: Audit) -> list[Finding]:
    ties, every = (audit.learners.duplicates, audit.near_copies), np.arange(audit.n_rows)
    identical, alike = (0 if one is None else np.sum(one != every) for one in ties)
    found = {
        "repeats": (identical, "rows repeat an earlier row's features. Identical rows are held out together."),
        "near_repeats": (
            alike - identical,
            "texts nearly repeat a checked one. The figures for new rows allow for that.",
        ),
    }
    of_rows = any(source.rows is not None for source in audit.evidence.observed)
    return [Finding(code, f"{n:,} {text}") for code, (n, text) in found.items() if of_rows and n >= 0.01 * audit.n_rows]
