"""What a paper needs to say of a run: a paragraph on its methods, and the checked rows themselves."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import cohen_kappa_score

from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.cast_votes import CastVotes
from dimly.diagnosis.sources.voter_accuracy import ALL_ROWS, CHECKS
from dimly.errors import counted, listed, shown
from dimly.estimation import CONFIRMING_CHECKS, LEAST_CHECKS
from dimly.features.vectors import Image, TextVector
from dimly.supervision.roles import Exact, PseudoLabels
from dimly.supervision.voted import Voted
from dimly.version import __version__

# More voters would crowd the paragraph.
_VOTERS = 12
_PAPER = "García-García and Williamson, *Degrees of supervision* (2011)"
_CORRECTION = (
    "Angelopoulos, Bates, Fannjiang, Jordan and Zrnic, *Prediction-powered inference* (2023); Angelopoulos, Duchi and "
    "Zrnic, *PPI++: efficient prediction-powered inference* (2023); Egami, Hinck, Stewart and Wei, *Using imperfect "
    "surrogates for downstream inference* (2023)"
)
_ROUNDS = "Farquhar, Gal and Rainforth, *On statistical bias in active learning* (2021)"


def checks_table(audit: Audit) -> Any:
    """A line for each row that was asked about. A skip has no answer, and a picked row no chance."""
    sample, answers = audit.sample, np.full(len(audit.sample.rows), None, dtype=object)
    answers[sample.answered] = np.array(audit.classes, dtype=object)[audit.checks.truth]
    chance = np.where(sample.chance > 0, sample.chance, np.nan)
    table = pd.DataFrame({"row": sample.rows, "answer": answers, "chance": chance, "weight": sample.weights.rows})
    held_out = pd.DataFrame(audit.unchecked("labels")[sample.rows], columns=[f"p_{one}" for one in audit.classes])
    return pd.concat([table, held_out], axis=1).sort_values("row", ignore_index=True)


def paragraph(audit: Audit, accuracy: Any, voters: Any, estimated: str = "") -> str:
    """Return the methods of a run, with references. `estimated` is a sentence on the estimate that was made."""
    is_corrected = audit.n_measuring >= LEAST_CHECKS
    parts = [_sources(audit), _drawing(audit), _voters(audit, voters)]
    if audit.n_measuring:
        one = accuracy.loc["labels"]
        parts.append(
            f"The final labels are an estimated {one['accuracy']:.1%} right "
            f"(95% interval {one['lower']:.1%} to {one['upper']:.1%})."
        )
    if is_corrected:
        parts.append(
            "Estimates average the model's class probabilities over all rows, and correct them by their errors on the "
            "checked rows, each weighted for its chance of being drawn and predicted without its own answer. So the "
            "intervals do not assume that any other source is right."
        )
    elif audit.evidence.weak:
        parts.append(
            "There are too few checks to correct an estimate, so class shares rest on the sources' own assumptions."
        )
    rounds = len(np.unique(audit.sample.round[audit.sample.chance > 0]))
    cited = [_PAPER, *([_CORRECTION] if is_corrected else []), *([_ROUNDS] if rounds > 1 else [])]
    return f"{' '.join(filter(None, [*parts, estimated]))}\n\nReferences: {'; '.join(cited)}.\n"


def _sources(audit: Audit) -> str:
    described = []
    for source in (one for one in audit.given.sources if one.is_balance or (one.is_observed and len(one))):
        kind = "exact labels" if isinstance(source, Exact) else source.kind
        who = "rule" if isinstance(source, PseudoLabels) else "voter"
        voters = (
            f" from {len(source.voters):,} {who}{'s' * (len(source.voters) > 1)}" if None not in source.voters else ""
        )
        size = "" if source.is_balance else f" on {len(source):,} {'rows' if source.groups is None else 'groups'}"
        what = voters.removeprefix(" from ") if kind == "rules" and voters else kind + voters
        described.append(f"{what}{size}" + (f" ({shown(source.name)})" if source.name != source.kind else ""))
    encoder = audit.state.encoder
    models = dict.fromkeys(one.model for one in encoder.others if isinstance(one, TextVector | Image))
    pretrained = f", read with the pretrained {listed(models)}" if models else ""
    features = f"{encoder.n_columns:,} feature column(s){pretrained}"
    return (
        f"We classified {audit.sample.n_rows:,} rows as {listed(audit.classes, 12)} with dimly {__version__} (seed "
        f"{audit.settings.seed}), using {features if encoder.n_columns else 'no features'}. Its sources were: "
        f"{'; '.join(described)}."
    )


def _drawing(audit: Audit) -> str:
    sample = audit.sample
    if not audit.n_measuring:
        return "No exact label was on a row that was drawn with a known chance, so the accuracy was not measured."
    is_drawn = sample.chance > 0
    chances, rounds = sample.chance[is_drawn], len(np.unique(sample.round[is_drawn]))
    how = f"with known chances from {chances.min():.2g} to {chances.max():.2g}"
    how = "uniformly at random" if np.ptp(chances) < 1e-9 and rounds == 1 else how
    skipped, picked = np.sum(is_drawn & ~sample.answered), np.sum(~is_drawn & sample.answered)
    unreached = sample.is_unreached.sum()
    return (
        f"For checking, {is_drawn.sum():,} rows were drawn {how}{f', in {rounds} rounds' * (rounds > 1)}; "
        f"{f'{skipped:,}' if skipped else 'none'} of them {'was' if skipped < 2 else 'were'} skipped."
        + (f" Another {picked:,} rows with exact labels were picked, and not drawn." if picked else "")
        + (f" {unreached:,} rows had no chance of being drawn." if unreached else "")
        + (
            " The intervals allow for the rows left unchecked in this way having any class."
            if skipped or unreached
            else ""
        )
    )


def _voters(audit: Audit, voters: Any) -> str:
    """Give the busiest voters' accuracies, where checks measure them."""
    rules, votes = [source.name for source in audit.evidence.of(PseudoLabels)], audit.given.of(Voted)
    measured = voters[(voters["measured_by"] == CHECKS) & ~voters["source"].isin(rules)]
    checked = CastVotes.of(votes, len(audit.classes))
    checked = checked.where(np.isin(checked.row, audit.sample.checked))
    lines = [
        f"{shown(voter['annotator'])} on {voter['accuracy']:.1%} ({_kappa(audit, checked, number)}"
        f"95% interval {voter['lower']:.1%} to {voter['upper']:.1%}; from {counted(voter['checks'], 'check')} among "
        f"its {counted(voter['count'], 'answer')}{', which stand for all rows' * (voter['about'] == ALL_ROWS)})"
        for number, voter in measured.sort_values("count", ascending=False, kind="stable").head(_VOTERS).iterrows()
    ]
    more = f"; {len(measured) - _VOTERS:,} less active voters are not listed" if len(measured) > _VOTERS else ""
    return f"On the rows that each answered, the voters were right as follows: {'; '.join(lines)}{more}." * bool(lines)


def _kappa(audit: Audit, votes: CastVotes, voter: int) -> str:
    """Give Cohen's kappa of one voter's single answers with the checks, if there are enough of them."""
    votes = votes.where(votes.voter == voter)
    votes, weights = votes.where(votes.masks[votes.ballot].sum(axis=1) == 1), np.zeros(audit.n_rows)
    weights[audit.sample.rows] = audit.sample.weights.rows
    given, truth = votes.masks[votes.ballot].argmax(axis=1), audit.evidence.exact_labels()[votes.row]
    if len(given) < CONFIRMING_CHECKS or len({*given, *truth}) < 2:
        return ""
    return f"Cohen's kappa {cohen_kappa_score(given, truth, sample_weight=weights[votes.row]):.2f}; "
