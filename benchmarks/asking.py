"""How many rows a language model is asked about: `python -m benchmarks.asking DATA [SEEDS]`."""

import sys
import warnings

import numpy as np
import pandas as pd

import dimly
from benchmarks.common import markdown, publish, read

SETS = dict.fromkeys(["llm_requests", "llm_warming"], "s_gpt4o")
SETS |= {f"rules_{name}": "truth" for name in ("agnews", "trec", "sms", "youtube")}
TARGETS = 0.9, 0.95


def replayed(folder, name, agreement, seed):
    """The requests as a share of the rows, and the true agreement."""
    table = read(folder, name).dropna(subset=SETS[name]).sample(frac=1, random_state=seed).head(4000)
    answer_of = table[SETS[name]].astype(str).groupby(table["text"]).first()
    found = dimly.label(
        table["text"],
        sorted(set(answer_of)),
        lambda texts: answer_of[texts].tolist(),
        agreement=agreement,
        embed=True,
        random_state=seed,
    )
    line = name, agreement, found.n_requests / len(table), np.mean(found.labels == answer_of[table["text"]].to_numpy())
    print(*line, flush=True)
    return line


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    seeds = range(int((sys.argv[2:] or [3])[0]))
    runs = [replayed(sys.argv[1], name, target, seed) for seed in seeds for name in SETS for target in TARGETS]
    lines = []
    for target, own in pd.DataFrame(runs, columns=["set", "target", "asked", "agreement"]).groupby("target"):
        asked = own.groupby("set", sort=False)["asked"].mean()
        missed = f"{np.sum(own['agreement'] < target)} of {len(own)}"
        lines.append(
            [
                f"{target:.0%}",
                *(f"{one:.2f}" for one in (*asked, asked.mean())),
                f"{own['agreement'].mean():.1%}",
                missed,
            ]
        )
    publish("asking", markdown(["Agreement", *SETS, "Mean", "True agreement", "Missed"], lines))
