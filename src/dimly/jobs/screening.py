"""Test a language model on the folder's checks, to stop a useless one before most of its cost is paid."""

import warnings
from dataclasses import replace

import numpy as np

from dimly.arrays import Array
from dimly.diagnosis.diagnose import diagnose
from dimly.errors import format_count
from dimly.estimation import CONFIRMING_CHECKS, RISK, Z_95
from dimly.estimation.sequential import Tally, wealth
from dimly.jobs.inputs import Inputs
from dimly.jobs.replies import REPLIES
from dimly.labelling.asker import NOT_ASKED, Asker
from dimly.labelling.questions import random_order
from dimly.supervision.evidence import resolve_evidence

# The test uses at most this many checks and, beyond the first few, at most this share of the allowed requests.
_MAX_CHECKS, _SHARE_OF_LIMIT = 100, 1 / 3
# Answers count as guesses if their Cohen's kappa is not significantly above 0, and is significantly below this.
_USEFUL_KAPPA = 0.4
# With fewer checks outside the commonest class, a good model may miss them all by chance.
_MIN_MINORITY_CHECKS = 10


def reason_to_stop(inputs: Inputs, asker: Asker) -> str:
    """Ask the language model about randomly drawn checks, and return why it is not worth using, or "" to go on.

    The model is rejected only if it is clearly no better than always giving the commonest class, or clearly worse than
    the free sources. With too few checks, or nothing left to pay for, it is never rejected.
    """
    evidence = resolve_evidence(inputs.y, len(inputs.y), asker.classes, inputs.job.other)
    sample = inputs.y.sample or evidence.sample
    # Choose a random subset of the drawn checks that the request limit can afford.
    positions = np.flatnonzero(sample.is_random_check)
    order = random_order([asker.questions.ids[number] for number in asker.questions.of_row[sample.rows[positions]]], 0)
    positions = positions[order[:_MAX_CHECKS]]
    n_requests = np.cumsum(asker.answers[asker.questions.of_row[sample.rows[positions]]] == NOT_ASKED)
    positions = positions[n_requests <= max(CONFIRMING_CHECKS, _SHARE_OF_LIMIT * asker.budget.max_requests)]
    if len(positions) < CONFIRMING_CHECKS:
        return ""
    # Ask about them, and keep those that got an answer.
    asker.ask(question_indices := asker.questions.of_row[sample.rows[positions]])
    positions, answers = (
        values[asker.answers[question_indices] >= 0] for values in (positions, asker.answers[question_indices])
    )
    if len(positions) < CONFIRMING_CHECKS or not np.any(asker.answers == NOT_ASKED):
        return ""
    rows, weights = sample.rows[positions], sample.weights.rows[positions]
    truth = evidence.exact_labels()[rows]

    def percent_right(labels: Array) -> str:
        """Format the weighted accuracy of these labels on the checks."""
        return f"{np.average(labels == truth, weights=weights):.0%}"

    opening = f"On {format_count(len(rows), 'checked row')} the language model is {percent_right(answers)} right"
    commonest = np.full(len(rows), np.bincount(truth, weights).argmax())
    is_beaten = _is_clearly_worse(answers == truth, commonest == truth, weights) and not _has_good_balanced_accuracy(
        answers, truth
    )
    if is_beaten or _is_at_chance_level(answers, truth):
        return f"{opening}, which is no better than always giving the commonest class ({percent_right(commonest)})."
    if (free_labels := _labels_from_free_sources(inputs, asker.classes)) is not None and _is_clearly_worse(
        answers == truth, free_labels[rows] == truth, weights
    ):
        free_accuracy = percent_right(free_labels[rows])
        return f"{opening}, which is clearly worse than the sources that cost nothing ({free_accuracy})."
    return ""


def _is_clearly_worse(is_right: Array, rival_is_right: Array, weights: Array) -> bool:
    """Return whether the model is significantly less accurate than a rival, by a weighted sequential sign test.

    The test is whether the model wins under half of the rows on which exactly one of the two is right.
    """
    differs = is_right != rival_is_right
    tally = Tally.of(is_right[differs], weights[differs] / weights.max())
    return bool(differs.any() and wealth(tally, 0.5)[-1] >= 1 / RISK)


def _has_good_balanced_accuracy(answers: Array, truth: Array) -> bool:
    """Return whether the balanced accuracy is nearer to 1 than to chance level.

    Such a model is useful for a rare class, even if its plain accuracy is low.
    """
    recalls = [np.mean(answers[truth == label] == label) for label in np.unique(truth)]
    return bool(np.mean(recalls) > (1 + 1 / len(recalls)) / 2)


def _is_at_chance_level(answers: Array, truth: Array) -> bool:
    """Return whether the answers agree with the true classes only at chance level, by a test of Cohen's kappa.

    The result is False if too few checks lie outside the commonest class to tell.
    """
    shares = [
        np.bincount(labels, minlength=max(answers.max(), truth.max()) + 1) / len(truth) for labels in (answers, truth)
    ]
    chance, n_others = shares[0] @ shares[1], len(truth) * (1 - shares[1].max())
    # Fleiss's variance of the agreement, where the two are independent.
    standard_error = np.sqrt(max(chance + chance**2 - (shares[0] * shares[1]) @ np.sum(shares, axis=0), 0) / len(truth))
    excess = np.mean(answers == truth) - chance
    return bool(
        n_others >= _MIN_MINORITY_CHECKS
        and excess <= 1.645 * standard_error + 1e-9
        and excess + Z_95 * standard_error < _USEFUL_KAPPA * (1 - chance)
    )


def _labels_from_free_sources(inputs: Inputs, classes: list[str]) -> Array | None:
    """Return each row's class index from a quick fit without the replies, or None if no other weak source exists.

    A checked row is predicted without its own check.
    """
    y = replace(inputs.y, sources=tuple(source for source in inputs.y.sources if source.name != REPLIES))
    if not resolve_evidence(y, len(y), classes, inputs.job.other).weak:
        return None
    with warnings.catch_warnings(action="ignore"):
        model = inputs.job.make_classifier().set_params(effort="quick").fit(inputs.X, y)
        snapshot = diagnose(model, inputs.X, y).snapshot
    return np.asarray(np.take([classes.index(label) for label in snapshot.classes], snapshot.labels))
