"""How often guarantees, coefficients and voters' figures are true: `python -m benchmarks.figures DATA [PART ...]`."""

import os
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit

import dimly
from benchmarks import judges
from benchmarks.checks import looking_often, with_a_round
from benchmarks.common import markdown, publish, read
from benchmarks.more_evidence import labelled_project
from dimly.checking.drawing import draw_rows
from dimly.estimation import Sample, SamplingPriorities, mean, ratio
from dimly.estimation.agreement import most_differing
from dimly.estimation.certifying import certify_accuracy
from dimly.estimation.estimable import estimable_part
from dimly.estimation.regression import Regression, RegressionDesign

N_RUNS, MOST_ANSWERS, TARGET = 500, 400, 0.9
PANELS = [f"judges_{name}" for name in judges.SETS]


def with_errors(n_rows, n_wrong, rng, likelihood=1.0):
    """Return whether each row is right. The wrong ones are chosen in proportion to `likelihood`."""
    return np.argsort(np.argsort(rng.exponential(size=n_rows) / likelihood)) >= n_wrong


def accepts_wrongly(n_rows, slope, rng):
    """All rows together are just short of the target, and the surer ones are better by `slope`."""
    confidence = rng.uniform(0.85, 1, n_rows)
    likelihood = 1 + slope * (0.925 - confidence) / 0.075
    right = with_errors(n_rows, round((1 - TARGET) * n_rows) + 1, rng, likelihood)
    return looking_often(confidence, right, TARGET, rng, MOST_ANSWERS)


def certifies_wrongly(rng, n_rows=5000):
    """A claim is false if the labels are short of the target once the answers have put their rows right."""
    wrong, every = ~with_errors(n_rows, 0.108 * n_rows, rng), np.ones(n_rows, dtype=bool)
    for n in range(10, MOST_ANSWERS + 1, 10):
        if certify_accuracy(wrong[:n], every[:n], every[:n], n_rows, TARGET, 0.05).lower >= TARGET:
            return wrong[n:].sum() > (1 - TARGET) * n_rows
    return False


def overstates_agreement(rng, n_rows=5000):
    """Any bound that is too low counts, whatever the target."""
    differs = ~with_errors(n_rows, 0.1 * n_rows, rng)[:MOST_ANSWERS]
    bound = most_differing(differs, np.ones(MOST_ANSWERS), np.ones(MOST_ANSWERS, dtype=bool), n_rows)
    # What a look has ruled out stays so, and the last one misses wherever an earlier one did.
    return bound < 0.1 * n_rows - differs.sum()


def misses_the_margin(rng, n_rows=3000, margin=0.1):
    """The user stops when a class's precision and recall are both known to within the margin."""
    chance = rng.beta(0.15, 0.6, n_rows)
    is_of, given, sample = rng.random(n_rows) < chance, chance > 0.5, Sample.of(np.zeros(0, dtype=int), 0, n_rows)
    while len(sample.rows) < 2 * MOST_ANSWERS:
        sample = with_a_round(
            sample, SamplingPriorities(np.maximum(chance, 1 - chance), None, (chance, given)), 10, rng
        )
        checked = is_of[sample.checked]
        precision, recall = (
            mean(checked, sample, chance, among=given),
            ratio(checked & given[sample.checked], checked, sample),
        )
        limits = np.array([precision[1:3], recall[1:3]])
        if len(checked) >= 30 and np.all(np.diff(limits) <= 2 * margin):
            return bool(np.any(np.abs(limits.mean(axis=1) - [is_of[given].mean(), given[is_of].mean()]) > margin))
    return False


CLAIMS = {
    "Accept: 5,000 rows, sure and unsure ones alike": partial(accepts_wrongly, 5000, 0),
    "Accept: 5,000 rows, the surer ones a little better": partial(accepts_wrongly, 5000, 0.5),
    "Accept: 600 rows, the surer ones much better": partial(accepts_wrongly, 600, 0.95),
    "Certify an accuracy": certifies_wrongly,
    "Agreement with a language model": overstates_agreement,
    "Precision and recall to within ten points": misses_the_margin,
}


def _false_claims(title):
    rng = np.random.default_rng(0)
    return [title, N_RUNS, f"{np.mean([CLAIMS[title](rng) for _ in range(N_RUNS)]):.1%}"]


def false_claims(pool, folder):
    return markdown(["Claim", "Runs", "False"], pool.map(_false_claims, CLAIMS))


def coefficients_hold(accuracy, n_checks, errors, family, rng, n_rows=2000):
    """Return whether each interval holds, for the shares of three groups. A term that has no figure is left out."""
    shares, group = np.array([0.2, 0.4, 0.5]), rng.integers(3, size=n_rows)
    truth = 1 * (rng.random(n_rows) < shares[group])
    error_rate = (1 - accuracy) * (1 if errors == "both ways" else (truth == 0) / np.mean(truth == 0))
    said = truth ^ (rng.random(n_rows) < error_rate)
    chance = np.array([truth[:n_checks][said[:n_checks] == answer].mean() for answer in (0, 1)]).clip(0.01, 0.99)[said]
    model = RegressionDesign(np.array([np.eye(3)[group]] * 2), np.outer([0, 1], np.ones(n_rows)), family == "logistic")
    sample = Sample.of(np.arange(n_checks), n_checks / n_rows, n_rows)
    part = estimable_part(model, truth[:n_checks], sample.checked)
    found = Regression(part.model, truth[:n_checks], sample, np.column_stack([1 - chance, chance])).corrected()
    true = (logit(shares) if family == "logistic" else shares)[part.columns]
    return np.mean((found.lower <= true) & (true <= found.upper))


def _coverage(setting):
    rng = np.random.default_rng(0)
    return np.mean([coefficients_hold(*setting, rng) for _ in range(N_RUNS)])


def coefficients(pool, folder):
    accuracies, counts, ways = (
        (0.7, 0.85, 0.94, 0.98),
        (100, 500),
        list(product(("both ways", "one way"), ("linear", "logistic"))),
    )
    settings = [(accuracy, count, *way) for count in counts for accuracy in accuracies for way in ways]
    worst = np.reshape(list(pool.map(_coverage, settings)), (len(counts), len(accuracies), -1)).min(axis=2)
    lines = [[count, *(f"{share:.1%}" for share in line)] for count, line in zip(counts, worst, strict=True)]
    return markdown(["Checks", *(f"Weak labels {accuracy:.0%} right" for accuracy in accuracies)], lines)


def panel(folder, name):
    """Return a set's votes as text, and its truth."""
    table = read(folder, name).dropna(subset="truth").reset_index(drop=True)
    votes = table.filter(regex="^s_").astype(object)
    return votes.where(votes.isna(), votes.astype(str)), table["truth"].astype(str).to_numpy(str)


def diagnosed(votes, truth, n_checks, rng, X=None, weights=None):
    """Return the diagnosis of a fit with random checks, and the accuracy of its labels on the other rows."""
    rows, chances = draw_rows(np.ones(len(truth)) if weights is None else weights, n_checks, rng)
    checked, chance = np.full(len(truth), None), np.full(len(truth), np.nan)
    checked[rows], chance[rows] = truth[rows], chances
    y = dimly.votes(votes, classes=list(np.unique(truth)))
    y = y + dimly.labels(checked, chance=chance) if n_checks else y
    model = dimly.WeakClassifier().fit(X, y)
    return dimly.diagnose(model, X, y), np.delete(model.classes_[model.posterior_.argmax(axis=1)] == truth, rows).mean()


def _intervals_of_voters(diagnosis, votes, truth):
    table = diagnosis.voters.set_index("annotator").dropna(subset="accuracy")
    true = (votes.eq(truth, axis=0).sum() / votes.count())[table.index]
    return list(zip(table["lower"].le(true) & table["upper"].ge(true), table["upper"] - table["lower"], strict=True))


def _on_a_panel(folder, n_checks, name):
    (votes, truth), rng = panel(folder, name), np.random.default_rng(0)
    diagnoses = (diagnosed(votes, truth, n_checks, rng)[0] for _ in range(10 if n_checks else 1))
    return [line for diagnosis in diagnoses for line in _intervals_of_voters(diagnosis, votes, truth)]


def _after_label(folder, name):
    """The checks are drawn as a sheet draws them: more often among the less sure labels."""
    with tempfile.TemporaryDirectory() as place:
        project, truth = labelled_project(folder, name, 0, Path(place))
        confidence, (source,) = project.labels["confidence"].to_numpy(), project.inputs().y.sources
    answers = pd.Series(np.array(source.classes)[source.majority().argmax(axis=1)], source.rows, dtype=object)
    votes, truth, rng = (
        answers.reindex(range(len(truth))).to_frame("model"),
        truth.to_numpy(str),
        np.random.default_rng(0),
    )
    doubt = np.sqrt(confidence * (1 - confidence))
    diagnoses = (diagnosed(votes, truth, 100, rng, weights=2 + doubt / doubt.mean())[0] for _ in range(N_RUNS // 2))
    return [line for diagnosis in diagnoses for line in _intervals_of_voters(diagnosis, votes, truth)]


def voters(pool, folder):
    ways = {
        "The seven panels, from agreement": (partial(_on_a_panel, folder, 0), PANELS),
        "The seven panels, with 50 checks": (partial(_on_a_panel, folder, 50), PANELS),
        "GPT-4o after `dimly label`, with 100 checks": (partial(_after_label, folder), ["llm_requests", "llm_warming"]),
    }
    lines = []
    for title, (way, names) in ways.items():
        holds, widths = np.transpose([line for found in pool.map(way, names) for line in found])
        lines.append([title, len(holds), f"{holds.mean():.1%}", f"{widths.mean():.2f}"])
    return markdown(["A voter's accuracy", "Intervals", "Hold", "Mean width"], lines)


def _advice_beside_guessers(folder, job):
    """A real voter has two who guess beside it, or a real panel has one. Return whether the advice is right."""
    name, is_alone, seed = job
    (votes, truth), rng = panel(folder, name), np.random.default_rng(seed)
    X = read(folder, name).dropna(subset="truth")[["text"]] if name.startswith("llm_") else None
    votes = votes.iloc[:, [rng.integers(votes.shape[1])]].set_axis(["real"], axis=1) if is_alone else votes
    votes = votes.assign(**{f"guess {i}": rng.choice(np.unique(truth), len(truth)) for i in range(1 + is_alone)})
    advice = diagnosed(votes, truth, 300, rng, X)[0].annotators.set_index("annotator")["advice"]
    return advice["guess 0"] == "removable", advice["real"] == "needed" if is_alone else np.nan


def _advice_on_a_panel(folder, name):
    """Return the different lists of removable voters over 30 draws, and the worst loss in a refit without them."""
    (votes, truth), lists, losses = panel(folder, name), set(), [0.0]
    for seed in range(30):
        diagnosis, accuracy = diagnosed(votes, truth, 100, np.random.default_rng(seed))
        if names := diagnosis.annotators.query("can_drop")["annotator"].tolist():
            lists.add(frozenset(names))
            losses.append(accuracy - diagnosed(votes.drop(columns=names), truth, 100, np.random.default_rng(seed))[1])
    return len(lists), np.mean(losses[1:] or 0)


def advice(pool, folder):
    jobs = [(name, False, seed) for name in PANELS for seed in range(5)]
    jobs += [(name, True, seed) for name in ("judges_framing", "judges_stars", "llm_warming") for seed in range(10)]
    removable, needed = np.nanmean(list(pool.map(partial(_advice_beside_guessers, folder), jobs)), axis=0)
    n_lists, losses = np.transpose(list(pool.map(partial(_advice_on_a_panel, folder), PANELS)))
    return (
        f"With 300 checks, a simulated voter who guesses is called removable in {removable:.0%} of {len(jobs)} runs "
        f"beside real ones. The only real voter among guessers is called needed in {needed:.0%} of 30. On each panel, "
        f"30 draws of 100 checks give at most {n_lists.max():.0f} list(s) of removable voters, and the other draws "
        f"cannot tell. Refits without those lose at most {max(losses.max(), 0):.3f} on average."
    )


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    warnings.simplefilter("ignore")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as processes:
        for part in (false_claims, coefficients, voters, advice):
            if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
                print(text := part(processes, sys.argv[1]), flush=True)
                publish(part.__name__, text)
