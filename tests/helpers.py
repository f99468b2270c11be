"""Small data, and one simulated source of every kind."""

import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import dimly
from dimly.cli.main import main
from dimly.objective.compiled import Criterion, Objective
from dimly.simplex.losses import Brier, CostWeighted, Log, ProperLoss, Spherical, Tsallis
from dimly.supervision.evidence import resolve_evidence

TWO_BLOBS = np.array([[0], [0.1], [0.2], [5], [5.1], [5.2]])


class Exponential(ProperLoss):
    """A user's own loss: nothing but a convex function."""

    def phi(self, p):
        return np.exp(2 * p).sum(axis=-1)


def all_losses(n_classes):
    costs = np.arange(1.0, n_classes + 1)
    return [
        Log(),
        Brier(),
        Spherical(),
        Tsallis(0.5),
        Tsallis(1.5),
        Tsallis(3),
        CostWeighted(costs),
        CostWeighted(costs, Brier()),
        Exponential(),
    ]


def blobs(n=120, n_classes=3, seed=0, spread=0.5):
    rng = np.random.default_rng(seed)
    truth = rng.permutation(n) % n_classes
    angle = 2 * np.pi * truth / n_classes
    return 2.5 * np.column_stack([np.cos(angle), np.sin(angle)]) + spread * rng.normal(size=(n, 2)), truth


def flip(truth, rate, rng):
    n_classes = truth.max() + 1
    wrong = (truth + rng.integers(1, n_classes, len(truth))) % n_classes
    return np.where(rng.random(len(truth)) < rate, wrong, truth)


def tally(groups, truth):
    return pd.crosstab(pd.Series(groups, name="group"), truth).rename_axis(columns=None)


def objective_of(y, n_rows=None, rows_per_block=None, **reading):
    return Objective(resolve_evidence(y, n_rows or len(y)), Criterion(**reading), rows_per_block=rows_per_block)


def every_kind(truth, seed=0):
    """By name, supervision of every kind that is consistent with `truth`, which has classes 0, 1 and 2."""
    rng, n, classes = np.random.default_rng(seed), len(truth), [0, 1, 2]
    onehot = np.eye(3)[truth]
    small, pairs = np.arange(n) // 4, np.arange(n) // 2
    # Large groups differ in their make-up, or they would say nothing.
    large = np.argsort(np.argsort((truth + rng.normal(0, 0.45, n)) % 3)) * 6 // n
    counts, shares = tally(large, truth), tally(large, truth).pipe(lambda t: t.div(t.sum(axis=1), axis=0))
    membership = sparse.csr_array(
        (rng.random((n // 2, n)) < 5 / n) * rng.integers(1, 30, (n // 2, n)) + np.eye(n // 2, n)
    )
    people = pd.DataFrame(membership @ onehot).rename_axis("group")
    few = np.where(np.arange(n) < n // 3, truth, None)
    others = dimly.candidates([{0} if k == 0 else None for k in truth]) + dimly.candidates(
        [{1} if k == 1 and i % 2 else None for i, k in enumerate(truth)], classes=classes
    )
    ends = np.column_stack([np.arange(n - 1), np.arange(1, n)])
    agree = np.diff(truth) == 0
    table = [[0.8, 0.2, 0], [0.1, 0.8, 0.1], [0, 0.2, 0.8]]
    return {
        "labels": dimly.labels(few, weight=rng.uniform(0.5, 2, n)),
        "noisy": dimly.labels(flip(truth, 0.1, rng), noise=0.1),
        "noise_table": dimly.labels([rng.choice(3, p=table[k]) for k in truth], noise=table, classes=classes),
        "estimated_noise": dimly.labels(flip(truth, 0.1, rng), noise="estimate"),
        "candidates": dimly.candidates([{k, rng.integers(3)} for k in truth]),
        "excluded": dimly.excluded([{k} for k in flip(truth, 1, rng)]),
        "coarse": dimly.coarse(np.where(truth < 2, "low", "high"), {"low": [0, 1], "high": [2]}) + dimly.labels(few),
        "votes": dimly.votes(np.column_stack([flip(truth, rate, rng) for rate in (0.1, 0.2, 0.3)])),
        "set_votes": dimly.votes({"a": [{k, rng.integers(3)} for k in truth], "b": flip(truth, 0.2, rng)}),
        "rules": dimly.rules({k: np.where((truth == k) & (np.arange(n) % 5 > k), k, None) for k in classes}),
        "positives": dimly.positives((truth == 2) & (np.arange(n) % 3 > 0), positive=2, prior=1 / 3) + others,
        "soft": dimly.soft(0.7 * onehot + 0.1),
        "intervals": dimly.intervals(0.6 * onehot, 0.3 + 0.7 * onehot),
        "group_intervals": dimly.intervals(
            (shares - 0.05).clip(0), (shares + 0.05).clip(0, 1), groups=large, weight=20
        ),
        "small_counts": dimly.counts(small, tally(small, truth)),
        "large_counts": dimly.counts(large, counts * 3, totals=counts.sum(axis=1) * 3),
        "noisy_counts": dimly.counts(large, counts + rng.normal(0, 0.5, counts.shape), noise_sd=0.5),
        "partial_counts": dimly.counts(small, tally(small, truth)[[0, 1]], classes=classes),
        "overlapping_counts": dimly.counts(dimly.Groups(membership, range(n // 2)), people),
        "proportions": dimly.proportions(large, shares),
        "survey": dimly.proportions(large, shares, sample_size=50),
        "presence_table": dimly.presence(pairs, tally(pairs, truth) > 0, sensitivity=0.95),
        "presence": dimly.presence(pairs, tally(pairs, truth)[2] > 0, positive=2, specificity=0.99) + others,
        "dependent_presence": dimly.presence(pairs, tally(pairs, truth) > 0, dependence=0.5),
        "pairs": dimly.labels(few) + dimly.pairs(ends[agree], ends[~agree], n_rows=n, error=0.05),
        "balance": dimly.labels(few) + dimly.balance({0: 1 / 3, 1: (0.3, 0.4)}),
        "unlabelled": dimly.labels(few) + dimly.unlabelled(pd.isna(few), weight=0.1),
        "allowed": dimly.allowed(
            large,
            {
                g: dimly.Points([row[::-1], 0.9 * row[::-1] + 0.1 / 3], hull=True)
                for g, row in enumerate(shares.to_numpy())
            },
            classes=[2, 1, 0],
            weight=20,
        ),
        "mixed": dimly.labels(few)
        + dimly.counts(small, tally(small, truth))
        + dimly.proportions(large, shares)
        + dimly.labels(flip(truth, 0.2, rng), noise=0.2),
    }


KINDS = list(every_kind(blobs(24)[1]))


BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
TOPICS = {
    "billing": "refund invoice charge card",
    "delivery": "courier parcel late box",
    "login": "password reset lock code",
}


def tickets(n_rows=150, seed=0):
    """Simulated texts with ids that a spreadsheet would mangle, and their topics."""
    rng = np.random.default_rng(seed)
    truth = rng.choice(list(TOPICS), n_rows)
    filler = ["please", "help", "with", "my", "the", "today", "again", "still", "order", "account"]
    texts = [" ".join([*rng.choice(TOPICS[one].split(), 2), *rng.choice(filler, 4)]) for one in truth]
    return pd.DataFrame({"id": [f"{i:04}" for i in range(n_rows)], "text": texts}), truth


def write_tickets(folder, n_rows=150):
    """`rows.csv` and `keywords.csv`. Returns each id's topic."""
    rows, truth = tickets(n_rows)
    rows.to_csv(folder / "rows.csv", index=False)
    (folder / "keywords.csv").write_text(
        "class,phrase\nbilling,refund\ndelivery,courier\nlogin,password\nlogin,today\n"
    )
    return dict(zip(rows["id"], truth, strict=True))


def run(command):
    main(shlex.split(command))


def refused(command, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run(command)
    assert stop.value.code == 2
    return capsys.readouterr().err


def read_text_table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def tagged(n_rows=150):
    """Simulated texts with any number of topics, as a 0/1 table and as "a|b"."""
    rng = np.random.default_rng(0)
    truth = rng.random((n_rows, 3)) < 0.35
    words = [
        [word for topic in np.array(list(TOPICS))[line] for word in rng.choice(TOPICS[topic].split(), 3)]
        for line in truth
    ]
    texts = [" ".join([*own, *rng.choice(["please", "help", "me", "now", "again", "today"], 4)]) for own in words]
    return pd.DataFrame({"id": [f"t{i}" for i in range(n_rows)], "text": texts}), truth, as_sets(truth)


def as_sets(table):
    return np.array(["|".join(np.array(list(TOPICS))[line]) or "none" for line in table], dtype=object)
