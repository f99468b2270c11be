"""Things in the input that would make a result look better than it is."""

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

from dimly.arrays import softmax
from dimly.diagnosis.audit import Audit
from dimly.errors import listed, shown
from dimly.features.text import Text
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
# Texts with such a cosine are near copies. The search is quadratic, so it is on a sample.
_NEAR, _SAMPLE = 0.9, 3000


def wrong_balance(audit: Audit) -> list[Finding]:
    """The stated shares, against those that the other evidence shows without them and without the features."""
    evidence = audit.given
    telling = audit.evidence.showing_shares
    checked = [one for one in audit.evidence.of(Exact) if one.is_random_sample and len(one) >= 20]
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
    findings, duplicates = [], audit.learners.duplicates
    is_first = np.ones(audit.n_rows, dtype=bool) if duplicates is None else duplicates == np.arange(audit.n_rows)
    if np.mean(~is_first) >= 0.01 and any(source.rows is not None for source in audit.evidence.observed):
        text = f"{np.sum(~is_first):,} rows repeat an earlier row's features. Identical rows are held out together."
        findings.append(Finding("repeats", text))
    encoder, rows = audit.state.encoder, np.flatnonzero(is_first)
    if "text" in encoder.kinds:
        sample = rows[:: 1 + len(rows) // _SAMPLE]
        words = normalize(sparse.csr_array(audit.encoded[sample])[:, np.flatnonzero(encoder.columns_of(Text))])
        near = np.count_nonzero(np.diff(sparse.tril((words @ words.T) >= _NEAR, -1, "csr").indptr))
        if near >= 0.01 * len(sample):
            text = (
                f"{near:,} of {len(sample):,} texts nearly repeat another, so accuracy on new texts may be lower than "
                "measured."
            )
            findings.append(Finding("near_repeats", text))
    return findings
