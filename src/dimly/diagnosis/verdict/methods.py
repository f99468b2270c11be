"""Write what a paper needs to report of a run: a methods paragraph, and a table of the checked rows."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import cohen_kappa_score

from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.cast_votes import CastVotes
from dimly.diagnosis.sources.voter_accuracy import ALL_ROWS, CHECKS
from dimly.errors import format_count, format_list, short_repr
from dimly.estimation import CONFIRMING_CHECKS, MIN_CHECKS
from dimly.features.vectors import Image, TextVector
from dimly.supervision.roles import Exact, PseudoLabels
from dimly.supervision.voted import Voted
from dimly.version import __version__

# The paragraph lists at most this many voters.
_MAX_VOTERS = 12
# References: for dimly's method, for correcting estimates by checks, and for weighting several rounds of checks.
_METHOD_REFERENCE = "García-García and Williamson, *Degrees of supervision* (2011)"
_CORRECTION_REFERENCES = (
    "Angelopoulos, Bates, Fannjiang, Jordan and Zrnic, *Prediction-powered inference* (2023); Angelopoulos, Duchi and "
    "Zrnic, *PPI++: efficient prediction-powered inference* (2023); Egami, Hinck, Stewart and Wei, *Using imperfect "
    "surrogates for downstream inference* (2023)"
)
_ROUNDS_REFERENCE = "Farquhar, Gal and Rainforth, *On statistical bias in active learning* (2021)"


def checks_table(audit: Audit) -> Any:
    """Return each checked row's answer, inclusion probability (`chance`), weight and held-out probabilities.

    A skipped row has no answer, and a row that was picked instead of drawn has no `chance`.
    """
    sample, answers = audit.sample, np.full(len(audit.sample.rows), None, dtype=object)
    answers[sample.answered] = np.array(audit.classes, dtype=object)[audit.checks.truth]
    chance = np.where(sample.chance > 0, sample.chance, np.nan)
    table = pd.DataFrame({"row": sample.rows, "answer": answers, "chance": chance, "weight": sample.weights.rows})
    held_out = pd.DataFrame(
        audit.held_out_probabilities("labels")[sample.rows], columns=[f"p_{label}" for label in audit.classes]
    )
    return pd.concat([table, held_out], axis=1).sort_values("row", ignore_index=True)


def paragraph(audit: Audit, accuracy: Any, voters: Any, estimated: str = "") -> str:
    """Return a paragraph for the methods section of a paper, followed by its references.

    `accuracy` and `voters` are the diagnosis's tables. `estimated` is an optional last sentence on the estimate that
    was made.
    """
    is_corrected = audit.n_random_checks >= MIN_CHECKS
    parts = [_describe_sources(audit), _describe_sampling(audit), _describe_voters(audit, voters)]
    if audit.n_random_checks:
        labels = accuracy.loc["labels"]
        parts.append(
            f"The final labels have an estimated accuracy of {labels['accuracy']:.1%} "
            f"(95% confidence interval {labels['lower']:.1%} to {labels['upper']:.1%})."
        )
    if is_corrected:
        parts.append(
            "Estimates average the model's class probabilities over all rows, and correct them by their errors on the "
            "checked rows, each weighted by its inverse inclusion probability and predicted without its own answer. "
            "The confidence intervals therefore do not assume that any other source is accurate."
        )
    elif audit.evidence.weak:
        parts.append(
            "There are too few checks to correct an estimate, so class shares depend on the sources' noise models."
        )
    n_rounds = len(np.unique(audit.sample.round[audit.sample.chance > 0]))
    cited = [
        _METHOD_REFERENCE,
        *([_CORRECTION_REFERENCES] if is_corrected else []),
        *([_ROUNDS_REFERENCE] if n_rounds > 1 else []),
    ]
    return f"{' '.join(filter(None, [*parts, estimated]))}\n\nReferences: {'; '.join(cited)}.\n"


def _describe_sources(audit: Audit) -> str:
    """Return the sentences on the rows, the classes, the features and the sources."""
    descriptions = []
    for source in (
        candidate
        for candidate in audit.given.sources
        if candidate.is_balance or (candidate.is_observed and len(candidate))
    ):
        kind = "exact labels" if isinstance(source, Exact) else source.kind
        noun = "rule" if isinstance(source, PseudoLabels) else "voter"
        voters = (
            f" from {len(source.voters):,} {noun}{'s' * (len(source.voters) > 1)}" if None not in source.voters else ""
        )
        size = "" if source.is_balance else f" on {len(source):,} {'rows' if source.groups is None else 'groups'}"
        description = voters.removeprefix(" from ") if kind == "rules" and voters else kind + voters
        descriptions.append(
            f"{description}{size}" + (f" ({short_repr(source.name)})" if source.name != source.kind else "")
        )
    encoder = audit.state.encoder
    models = dict.fromkeys(reader.model for reader in encoder.others if isinstance(reader, TextVector | Image))
    pretrained = f", embedded with the pretrained {format_list(models)}" if models else ""
    features = f"{encoder.n_columns:,} feature column(s){pretrained}"
    return (
        f"We classified {audit.sample.n_rows:,} rows as {format_list(audit.classes, 12)} with dimly {__version__} "
        f"(seed {audit.settings.seed}), using {features if encoder.n_columns else 'no features'}. The label sources "
        f"were: {'; '.join(descriptions)}."
    )


def _describe_sampling(audit: Audit) -> str:
    """Return the sentences on how the checked rows were sampled."""
    sample = audit.sample
    if not audit.n_random_checks:
        return "No exact label came from a sample with known inclusion probabilities, so the accuracy was not measured."
    is_drawn = sample.chance > 0
    chances, n_rounds = sample.chance[is_drawn], len(np.unique(sample.round[is_drawn]))
    design = f"with known inclusion probabilities from {chances.min():.2g} to {chances.max():.2g}"
    design = "uniformly at random" if np.ptp(chances) < 1e-9 and n_rounds == 1 else design
    n_skipped, n_picked = np.sum(is_drawn & ~sample.answered), np.sum(~is_drawn & sample.answered)
    n_unreached = sample.is_unreached.sum()
    return (
        f"For checking, {is_drawn.sum():,} rows were drawn {design}{f', in {n_rounds} rounds' * (n_rounds > 1)}; "
        f"{f'{n_skipped:,}' if n_skipped else 'none'} of them {'was' if n_skipped < 2 else 'were'} skipped."
        + (f" Another {n_picked:,} rows with exact labels were not drawn at random." if n_picked else "")
        + (f" {n_unreached:,} rows had no chance of being drawn." if n_unreached else "")
        + (
            " The intervals hold whatever the classes of the rows that were skipped or could not be drawn."
            if n_skipped or n_unreached
            else ""
        )
    )


def _describe_voters(audit: Audit, voters: Any) -> str:
    """Return a sentence on the accuracy of the most active voters, or "" if checks measure none."""
    rules, votes = [source.name for source in audit.evidence.of(PseudoLabels)], audit.given.of(Voted)
    measured = voters[(voters["measured_by"] == CHECKS) & ~voters["source"].isin(rules)]
    checked = CastVotes.of(votes, len(audit.classes))
    checked = checked.where(np.isin(checked.row, audit.sample.checked))
    lines = [
        f"{short_repr(voter['annotator'])} {voter['accuracy']:.1%} ({_describe_kappa(audit, checked, number)}"
        f"95% interval {voter['lower']:.1%} to {voter['upper']:.1%}; from {format_count(voter['checks'], 'check')} "
        f"among its {format_count(voter['count'], 'answer')}{', weighted to all rows' * (voter['about'] == ALL_ROWS)})"
        for number, voter in measured.sort_values("count", ascending=False, kind="stable").head(_MAX_VOTERS).iterrows()
    ]
    more = f"; {len(measured) - _MAX_VOTERS:,} less active voters are not listed" if len(measured) > _MAX_VOTERS else ""
    return f"Each voter's accuracy on the rows that it answered was: {'; '.join(lines)}{more}." if lines else ""


def _describe_kappa(audit: Audit, votes: CastVotes, voter: int) -> str:
    """Return a phrase with Cohen's kappa between one voter's single-class answers and the checks.

    It is "" if there are too few such answers, or only one class among them.
    """
    votes = votes.where(votes.voter == voter)
    votes, weights = votes.where(votes.masks[votes.ballot].sum(axis=1) == 1), np.zeros(audit.n_rows)
    weights[audit.sample.rows] = audit.sample.weights.rows
    given, truth = votes.masks[votes.ballot].argmax(axis=1), audit.evidence.exact_labels()[votes.row]
    if len(given) < CONFIRMING_CHECKS or len({*given, *truth}) < 2:
        return ""
    return f"Cohen's kappa {cohen_kappa_score(given, truth, sample_weight=weights[votes.row]):.2f}; "
