"""Find problems in the input that would make a result look better than it is."""

from dataclasses import replace

import numpy as np

from dimly.arrays import softmax
from dimly.diagnosis.audit import Audit
from dimly.errors import format_list, short_repr
from dimly.findings import Finding
from dimly.fitting.training import ROUGH_TOLERANCE, train
from dimly.models.base import StoppingRule
from dimly.models.linear import LinearLearner
from dimly.objective.compiled import Objective
from dimly.objective.paper_reading import set_term
from dimly.simplex.losses import Log
from dimly.supervision.roles import Exact

# A stated balance is reported if it costs this much log-likelihood (in nats), and misses a class's share by this much.
_MIN_LOG_LIKELIHOOD_RATIO, _MIN_SHARE_DIFFERENCE = 6.0, 0.1


def balance_findings(audit: Audit) -> list[Finding]:
    """Return a finding for each stated class balance that the other evidence contradicts.

    The class shares are estimated without the balance and without the features: from the checks if there are enough,
    and otherwise from the sources that can show shares. A likelihood-ratio test compares them with the stated shares.
    """
    evidence = audit.given
    share_sources = audit.evidence.class_share_sources
    weights = np.zeros(audit.n_rows)
    weights[audit.sample.rows] = audit.sample.weights.rows * audit.sample.is_random_check
    # Scale the sampling weights so that they sum to the effective sample size.
    weights *= weights.sum() / max(weights @ weights, 1)
    checked = [replace(exact, weight=weights[exact.rows]) for exact in audit.evidence.of(Exact)]
    checked = [exact for exact in checked if np.count_nonzero(exact.weights) >= 20]
    other_evidence = evidence.with_sources(checked or share_sources)
    if not (evidence.has_balance and other_evidence.observed) or any(
        finding.code in ("no_prior", "dependent_bags") for finding in other_evidence.findings()
    ):
        return []
    objective = Objective(other_evidence)
    fitter = train(LinearLearner(np.zeros((audit.n_rows, 0))), objective, 1.0, StoppingRule(200, ROUGH_TOLERANCE / 100))
    shares, findings = softmax(fitter.scores(np.zeros(1, dtype=int)))[:, 0], []
    for source in (source for source in evidence.sources if source.is_balance):
        stated = set_term(source, Log(), anneals=False).loss_at_means(shares[None], 1.0)[2][0]
        loss = objective(np.repeat(np.log(stated + 1e-9)[:, None], audit.n_rows, axis=1))[0]
        k = int(np.argmax(np.abs(stated - shares)))
        if (
            loss - fitter.value > _MIN_LOG_LIKELIHOOD_RATIO + len(shares) / 2
            and abs(stated[k] - shares[k]) > _MIN_SHARE_DIFFERENCE
        ):
            names = format_list(other.name for other in other_evidence.sources)
            text = (
                f"The balance {short_repr(source.name)} contradicts the other evidence: it gives "
                f"{short_repr(audit.classes[k])} {stated[k]:.0%} of the rows, but the estimate from {names} is about "
                f"{shares[k]:.0%}. Correct the balance"
            )
            fix = (
                ", or say that the labels are not a random sample: --picked-label, or representative=False in Python."
                if checked
                else "."
            )
            findings.append(Finding("wrong_balance", text + fix, source.name))
    return findings


def duplicate_findings(audit: Audit) -> list[Finding]:
    """Return findings on duplicate and near-duplicate rows, for each kind that is at least 1% of the rows."""
    first_copies, positions = (audit.learners.duplicates, audit.near_copies), np.arange(audit.n_rows)
    n_identical, n_similar = (
        0 if first_copy is None else np.sum(first_copy != positions) for first_copy in first_copies
    )
    counts_and_texts = {
        "repeats": (n_identical, "rows have the same features as an earlier row. Duplicates are held out together."),
        "near_repeats": (
            n_similar - n_identical,
            "texts are near-duplicates of a checked text. The accuracy on new rows is measured without their help.",
        ),
    }
    has_row_evidence = any(source.rows is not None for source in audit.evidence.observed)
    return [
        Finding(code, f"{n:,} {text}")
        for code, (n, text) in counts_and_texts.items()
        if has_row_evidence and n >= 0.01 * audit.n_rows
    ]
