"""Comparing two voters, and ranking systems: `python -m benchmarks.comparing DATA [RUNS]`."""

import sys
import warnings

import numpy as np
import pandas as pd

import dimly
from benchmarks.common import markdown, publish, read
from benchmarks.judges import SETS, panel
from dimly.diagnosis.comparison import VoterPair
from dimly.estimation import Sample
from dimly.supervision.evidence import resolve_evidence

N_CHECKS, N_DRAWS, MOST_CHECKS = 50, 30, 200


def drawn_among(differs, rows):
    """Return the sample of a comparison's draws, as the record makes it."""
    sample = Sample.of(rows, len(rows) / differs.sum(), len(differs))
    return Sample(**vars(sample) | {"least_weights": {0: np.ones(1)}, "is_restricted": True, "reach": 1 * differs})


def compared(folder, name):
    """Return the true difference, the two widths, and how often the interval ever misses or names the worse voter."""
    (votes, truth), rng = panel(folder, name), np.random.default_rng(0)
    right = votes.astype(str).eq(truth, axis=0)
    best = right.mean().nlargest(2).index
    evidence = resolve_evidence(
        dimly.votes(votes[best].astype(str)), len(truth), np.unique([*truth, *votes[best].astype(str).stack()]).tolist()
    )
    pair, classes = VoterPair.of(evidence, {}, *best, len(truth)), np.searchsorted(evidence.classes, truth)
    gains, runs = right[best[0]] - 1.0 * right[best[1]], []
    for _ in range(N_DRAWS):
        order = rng.permutation(np.flatnonzero(pair.differs))
        # The interval is the intersection of those at all earlier looks.
        early, late = (
            pair.compare(drawn_among(pair.differs, order[:n]), classes[order[:n]]) for n in (N_CHECKS, MOST_CHECKS)
        )
        uniform = 2 * 1.96 * gains.sample(N_CHECKS, random_state=rng).sem()
        misses = any(not look.lower - 1e-9 <= gains.mean() <= look.upper + 1e-9 for look in (early, late))
        runs.append((uniform, early.upper - early.lower, misses, best[1] in (early.better, late.better)))
    return [gains.mean(), *np.mean(runs, axis=0)]


def comparisons(folder):
    table = pd.DataFrame([compared(folder, name) for name in SETS], SETS)
    table.loc["Mean"] = table.mean()
    lines = [
        [name, *(f"{x:.3f}" for x in line[:3]), *(f"{x:.1%}" for x in line[3:])] for name, *line in table.itertuples()
    ]
    header = [
        "Panel",
        "True difference",
        "Width, 50 uniform checks",
        "Width, dimly's 50",
        "Ever misses",
        "Worse called better",
    ]
    return markdown(header, lines)


def leaderboard(table, sides, order, n_checks, seed):
    """Return each method's estimate and limits for each system, beside the mean of all the person's ratings."""
    from ppi_py import ppi_mean_ci, ppi_mean_pointestimate

    is_checked, judges = np.random.default_rng(seed).permutation(len(table)) < n_checks, table.filter(regex="^s_")
    y = dimly.votes(judges, classes=order) + dimly.labels(
        table["truth"].astype(object).where(is_checked), classes=order
    )
    model = dimly.WeakClassifier(order=order, random_state=seed).fit(None, y)
    diagnosis, columns = dimly.diagnose(model, None, y), [table[side] for side in sides]
    ours = diagnosis.win_rates(*columns) if len(sides) == 2 else diagnosis.scores(columns[0])
    values = [
        dict(zip(order, line, strict=True)) for line in ([(1, 0.5, 0), (0, 0.5, 1)] if len(sides) == 2 else [order])
    ]
    entries = pd.concat(
        pd.DataFrame(
            {"system": column, "truth": table["truth"].map(value), "judges": judges.map(value.get).mean(axis=1)}
        ).assign(checked=is_checked)
        for column, value in zip(columns, values, strict=True)
    )
    for system, rows in entries.groupby("system"):
        checked, rest, true = rows[rows["checked"]], rows[~rows["checked"]], rows["truth"].mean()
        if len(checked) < 2:
            continue
        alone, margin = checked["truth"].mean(), 1.96 * checked["truth"].sem()
        given = [part.to_numpy(dtype=float) for part in (checked["truth"], checked["judges"], rest["judges"])]
        theirs = np.nan_to_num(np.ravel([ppi_mean_pointestimate(*given), *ppi_mean_ci(*given, alpha=0.05)]), nan=alone)
        judged, judges_margin = rows["judges"].mean(), 1.96 * rows["judges"].sem()
        yield "The ratings alone", true, alone, alone - margin, alone + margin
        yield "The judges alone", true, judged, judged - judges_margin, judged + judges_margin
        yield "ppi_py", true, *theirs
        yield "dimly", true, *ours.loc[system, ["estimate", "lower", "upper"]]


def leaderboards(folder, n_runs):
    summaries, arena, lines = read(folder, "evals_summaries"), read(folder, "evals_arena"), []
    aspects = [part.reset_index(drop=True) for _, part in summaries.groupby("aspect")]
    tasks = {
        "Mean scores": [(part, ["system"], [1, 2, 3, 4, 5], 320) for part in aspects],
        "Win rates": [(arena, ["model_a", "model_b"], ["a", "tie", "b"], 1000)],
    }
    for title, parts in tasks.items():
        runs = [line for seed in range(n_runs) for part in parts for line in leaderboard(*part, seed)]
        runs = pd.DataFrame(runs, columns=["method", "true", "estimate", "lower", "upper"])
        runs = runs.eval("error = (estimate - true) ** 2\nwidth = upper - lower\nholds = lower <= true <= upper")
        means = runs.groupby("method", sort=False).mean()
        lines += [
            [title, line.Index, f"{line.width:.3f}", f"{means['error'].iloc[0] / line.error:.2f}", f"{line.holds:.1%}"]
            for line in means.itertuples()
        ]
    return markdown(["", "Method", "Mean width", "A rating is worth", "Covered"], lines)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(text := comparisons(sys.argv[1]), flush=True)
    publish("comparing", text)
    print(text := leaderboards(sys.argv[1], int((sys.argv[2:] or [20])[0])))
    publish("leaderboards", text)
