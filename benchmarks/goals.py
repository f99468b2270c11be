"""A user who sets a goal on the page, and looks after every ten answers: `python -m benchmarks.goals DATA [SEEDS]`."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from joblib import cpu_count

from benchmarks.checks import SETS, User
from benchmarks.common import markdown, publish, read
from benchmarks.reviewer import Reviewer

MOST_ANSWERS = 400
GOALS = {
    "Certify the accuracy that the first labels have": lambda first: {"certify": round(first, 2)},
    "Accept half of the rows at ten points above that": lambda first: {
        "accept": 0.5,
        "at": min(round(first + 0.1, 2), 0.95),
    },
}


def played(folder, job):
    """The goals lie near the truth, where a wrong claim is likeliest."""
    name, title, seed = job
    with TemporaryDirectory() as own, chdir(own):
        user = User(read(folder, name), seed)
        goal, truth = GOALS[title](float(user.fit())), dict(zip(map(str, user.table["id"]), user.truth, strict=True))
        (page := Reviewer()).call("keys", {"keys": {"goal": goal}})
        while (status := page.look())["goal"]["advice"].startswith("Next") and status["answered"] < MOST_ANSWERS:
            page.answer(truth, 10)
        is_reached = status["goal"]["is_reached"]
        if is_reached:
            user.run("fit", "--job", "out/job.toml", "--out", "out")
            user.read()
        is_open = ~user.labels["id"].isin(page.session.checks().labels)
        claimed = user.right[user.labels["accepted"] & is_open] if "at" in goal else user.right
        is_false = is_reached and claimed.size and claimed.mean() < goal.get("at", goal.get("certify"))
        is_delivered = is_reached and "goal is reached" in user.summary["advice"][0]
    print(line := (title, name, is_reached, is_delivered, bool(is_false), status["answered"]), flush=True)
    return line


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    jobs = [(name, title, seed) for seed in range(int((sys.argv[2:] or [1])[0])) for name in SETS for title in GOALS]
    with ProcessPoolExecutor(cpu_count(), mp_context=get_context("spawn")) as pool:
        runs = list(pool.map(partial(played, Path(sys.argv[1]).resolve()), jobs))
    table = pd.DataFrame(runs, columns=["goal", "set", "reached", "delivered", "false", "answers"])
    lines = [
        [
            title,
            len(own),
            *own[["reached", "delivered", "false"]].sum(),
            f"{own.query('reached')['answers'].median():.0f}",
        ]
        for title, own in table.groupby("goal", sort=False)
    ]
    header = ["Goal", "Runs", "Declared reached", "Still so after Finish", "Wrongly", "Answers, median"]
    print(text := markdown(header, lines))
    publish("goals", text)
