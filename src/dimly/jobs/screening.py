"""Whether the folder's checks show a language model not to be worth its price, before most of it is paid."""

import warnings
from dataclasses import replace

import numpy as np

from dimly.arrays import Array
from dimly.diagnosis.diagnose import diagnose
from dimly.errors import counted
from dimly.estimation import CONFIRMING_CHECKS, RISK
from dimly.estimation.sequential import Tally, wealth
from dimly.jobs.inputs import Inputs
from dimly.jobs.replies import REPLIES
from dimly.labelling.asker import NOT_ASKED, Asker
from dimly.labelling.questions import random_order
from dimly.supervision.evidence import resolve

# More checks would cost more requests than a clear verdict needs. Past the first few, they get this share of a limit.
_MOST_CHECKS, _SHARE_OF_LIMIT = 100, 1 / 3
# Answers say nothing of the class if their kappa may be 0, and is shown to be under this.
_USEFUL_KAPPA = 0.4
# With fewer checks outside the commonest class, a good model may miss them all by chance.
_FEW_OTHERS = 10


def reason_to_stop(inputs: Inputs, asker: Asker) -> str:
    """Ask about drawn checks, and say why the model is of no use. The text is empty unless that is clear."""
    evidence = resolve(inputs.y, len(inputs.y), asker.classes, inputs.job.other)
    sample = inputs.y.sample or evidence.sample
    places = np.flatnonzero(sample.measures)
    order = random_order([asker.questions.ids[number] for number in asker.questions.of_row[sample.rows[places]]], 0)
    places = places[order[:_MOST_CHECKS]]
    n_requests = np.cumsum(asker.answers[asker.questions.of_row[sample.rows[places]]] == NOT_ASKED)
    places = places[n_requests <= max(CONFIRMING_CHECKS, _SHARE_OF_LIMIT * asker.budget.max_requests)]
    if len(places) < CONFIRMING_CHECKS:
        return ""
    asker.ask(numbers := asker.questions.of_row[sample.rows[places]])
    places, given = (values[asker.answers[numbers] >= 0] for values in (places, asker.answers[numbers]))
    if len(places) < CONFIRMING_CHECKS or not np.any(asker.answers == NOT_ASKED):
        return ""
    rows, weights = sample.rows[places], sample.weights.rows[places]
    truth = evidence.exact_labels()[rows]

    def right(labels: Array) -> str:
        return f"{np.average(labels == truth, weights=weights):.0%}"

    said = f"On {counted(len(rows), 'checked row')} the language model is {right(given)} right"
    commonest = np.full(len(rows), np.bincount(truth, weights).argmax())
    is_beaten = _is_clearly_worse(given == truth, commonest == truth, weights) and not _finds_each_class(given, truth)
    if is_beaten or _guesses(given, truth):
        return f"{said}, which is no better than always giving the commonest class ({right(commonest)})."
    if (free := _labels_from_free_sources(inputs, asker.classes)) is not None and _is_clearly_worse(
        given == truth, free[rows] == truth, weights
    ):
        return f"{said}, which is clearly worse than the sources that cost nothing ({right(free[rows])})."
    return ""


def _is_clearly_worse(is_right: Array, rival_is_right: Array, weights: Array) -> bool:
    """Test that the model wins under half of the rows on which only one of the two is right."""
    differs = is_right != rival_is_right
    tally = Tally.of(is_right[differs], weights[differs] / weights.max())
    return bool(differs.any() and wealth(tally, 0.5)[-1] >= 1 / RISK)


def _finds_each_class(given: Array, truth: Array) -> bool:
    """Return whether the balanced accuracy is nearer to 1 than to chance. Such a model is of use for a rare class."""
    recalls = [np.mean(given[truth == label] == label) for label in np.unique(truth)]
    return bool(np.mean(recalls) > (1 + 1 / len(recalls)) / 2)


def _guesses(given: Array, truth: Array) -> bool:
    """Return whether the answers are right only as often as by chance, on checks that are varied enough to tell."""
    shares = [
        np.bincount(labels, minlength=max(given.max(), truth.max()) + 1) / len(truth) for labels in (given, truth)
    ]
    chance, n_others = shares[0] @ shares[1], len(truth) * (1 - shares[1].max())
    # Fleiss's variance of the agreement, where the two are independent.
    error = np.sqrt(max(chance + chance**2 - (shares[0] * shares[1]) @ np.sum(shares, axis=0), 0) / len(truth))
    excess = np.mean(given == truth) - chance
    return bool(
        n_others >= _FEW_OTHERS
        and excess <= 1.645 * error + 1e-9
        and excess + 1.96 * error < _USEFUL_KAPPA * (1 - chance)
    )


def _labels_from_free_sources(inputs: Inputs, classes: list[str]) -> Array | None:
    """Return each row's number among `classes` from a quick fit without any reply, and without the row's own check."""
    y = replace(inputs.y, sources=tuple(source for source in inputs.y.sources if source.name != REPLIES))
    if not resolve(y, len(y), classes, inputs.job.other).weak:
        return None
    with warnings.catch_warnings(action="ignore"):
        model = inputs.job.classifier().set_params(effort="quick").fit(inputs.X, y)
        standing = diagnose(model, inputs.X, y).standing
    return np.asarray(np.take([classes.index(label) for label in standing.classes], standing.labels))
