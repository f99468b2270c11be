"""How well `plan` forecasts, and what choosing rows for votes gains: `python -m benchmarks.planning DATA [PART]`."""

import numpy as np
import pandas as pd

import dimly
from benchmarks.common import credit, crowd, markdown, read, run_parts
from benchmarks.judges import SETS, panel

N_CHECKS, N_PILOT, MORE_CHECKS, SEEDS = 100, 100, 200, range(3)
RULE_SETS = ["youtube", "sms", "trec", "agnews", "imdb", "banking"]
CROWDS = ["dog", "rte", "web", "bluebirds"]


def fitted(X, y, truth, seed):
    """Return the model, and the accuracy of its labels."""
    model = dimly.WeakClassifier(random_state=seed).fit(X, y)
    return model, credit(model.posterior_, model.classes_.astype(str), truth).mean()


def voter_forecasts(folder, name, seed):
    """One voter has all rows, and three others a pilot each. Return the plan, with each one's true gain."""
    (votes, truth), rng = panel(folder, name), np.random.default_rng([seed, SETS.index(name)])
    votes, place = votes[rng.permutation(votes.columns)[:4]].astype(str), rng.permutation(len(truth))
    checks, pilots = dimly.labels(np.where(place < N_CHECKS, truth, None)), votes.copy()
    pilots.loc[place >= N_CHECKS + N_PILOT, pilots.columns[1:]] = None
    model, before = fitted(None, y := dimly.votes(pilots) + checks, truth, seed)
    plan = dimly.diagnose(model, None, y).plan(len(truth), dict.fromkeys(votes.columns[1:], 1))
    bought = (dimly.votes(pilots.assign(**{voter: votes[voter]})) + checks for voter in plan.index)
    return plan.assign(true=[fitted(None, y, truth, seed)[1] - before for y in bought])


def check_forecast(folder, name, seed):
    table = read(folder, f"rules_{name}").query("split == 'train'").reset_index(drop=True)
    truth, place = table["truth"].to_numpy(str), np.random.default_rng(seed).permutation(len(table))
    X, rules = table[["text"]], dimly.rules(table.filter(regex="^s_"))
    few, more = (rules + dimly.labels(np.where(place < n, truth, None)) for n in (N_CHECKS, N_CHECKS + MORE_CHECKS))
    model, before = fitted(X, few, truth, seed)
    plan = dimly.diagnose(model, X, few).plan(MORE_CHECKS, {"check": 1})
    return plan.assign(true=fitted(X, more, truth, seed)[1] - before)


def forecast_line(title, plans):
    table = pd.concat(plans)
    errors = [np.abs(table["true"] - guess).mean() for guess in (table["gain"], table["true"].median())]
    holds = table["true"].between(table["lower"], table["upper"]).mean()
    return [title, len(table), f"{table['true'].mean():.3f}", *(f"{error:.3f}" for error in errors), f"{holds:.0%}"]


def forecasts(folder):
    voters = [voter_forecasts(folder, name, seed) for name in SETS for seed in SEEDS]
    checks = [check_forecast(folder, name, seed) for name in RULE_SETS for seed in SEEDS]
    header = ["Option", "Forecasts", "Mean true gain", "Mean error", "That of the best constant", "Range holds"]
    lines = [forecast_line("A voter on all rows", voters), forecast_line(f"{MORE_CHECKS} more checks", checks)]
    advised, at_random = np.mean(
        [plan["true"].max() - np.array([plan["true"].iloc[0], plan["true"].mean()]) for plan in voters], axis=0
    )
    choice = f"Taking the first of the voters loses {advised:.3f} against the best, and a random one {at_random:.3f}."
    return f"{markdown(header, lines)}\n\n{choice}"


def voting_gain(folder, name, seed):
    """Return the accuracy with three votes for every row, and with as many spent in five rounds from two a row."""
    (votes, truth), rng = crowd(folder, name), np.random.default_rng(seed)
    turn = np.where(votes.notna(), rng.random(votes.shape), 2).argsort(axis=1).argsort(axis=1)
    counts, available = np.full(len(truth), 2), votes.notna().sum(axis=1).to_numpy()
    n_more = np.minimum(available, 3).sum() - np.minimum(available, 2).sum()
    for _ in range(5):
        y = dimly.votes(votes.where(turn < counts[:, None]))
        order = dimly.diagnose(fitted(None, y, truth, seed)[0], None, y).next_votes(len(truth))
        counts[order[(counts < available)[order]][: n_more // 5]] += 1
    return [fitted(None, dimly.votes(votes.where(turn < n)), truth, seed)[1] for n in (3, counts[:, None])]


def next_votes(folder):
    table = pd.DataFrame(
        {name: np.mean([voting_gain(folder, name, seed) for seed in SEEDS], axis=0) for name in CROWDS}
    )
    table["Mean"] = table.mean(axis=1)
    titles = "Three votes for every row", "As many, where `next_votes` says"
    return markdown(
        ["", *table],
        [[title, *map("{:.3f}".format, line)] for title, line in zip(titles, table.to_numpy(), strict=True)],
    )


if __name__ == "__main__":
    run_parts(next_votes, forecasts)
