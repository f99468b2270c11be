"""The commands beside a plain scikit-learn script, as whole processes: `python -m benchmarks.script [ROWS] [DATA]`.

The voter is simulated. So are the texts, unless DATA names the folder with `text_banking77`.
"""

import os
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.common import flipped, markdown, publish, read

N_CLASSES, N_EXACT = 20, 300
# Beyond this, only dimly's own growth is measured.
MOST_FOR_THE_SCRIPT = 200_000
FIT = """
import joblib, pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
rows = pd.read_csv("rows.csv")
words, model = TfidfVectorizer(min_df=2, ngram_range=(1, 2)), LogisticRegression()
X = words.fit_transform(rows["text"])
pd.DataFrame(model.fit(X, rows["llm"]).predict_proba(X)).to_csv("script.csv")
joblib.dump(make_pipeline(words, model), "script.joblib")
"""
PREDICT = """
import sys, joblib, pandas as pd
pd.DataFrame(joblib.load("script.joblib").predict_proba(pd.read_csv(sys.argv[1])["text"])).to_csv("script.csv")
"""


def simulated_texts(n_rows, rng):
    """Return texts of common words and a few of each class's own, and their classes."""
    truth, words = rng.integers(N_CLASSES, size=n_rows), rng.zipf(1.2, (n_rows, 20)) % 20_000
    words = np.where(rng.random(words.shape) < 0.15, 20_000 + 200 * truth[:, None] + words % 200, words)
    sizes = rng.integers(8, 21, n_rows)
    return [" ".join(f"w{word}" for word in line[:size]) for line, size in zip(words, sizes, strict=True)], truth


def real_texts(n_rows, rng, folder):
    """Return texts of the commonest intents, drawn with replacement and each with eight random words appended."""
    table = read(folder, "text_banking77")
    words = rng.choice(table["text"].str.split().explode().to_numpy(), (n_rows, 8))
    table = table[table["truth"].isin(table["truth"].value_counts().index[:N_CLASSES])]
    table = table.sample(n_rows, replace=True, random_state=0)
    texts = [" ".join([text, *more]) for text, more in zip(table["text"], words, strict=True)]
    return texts, pd.factorize(table["truth"])[0]


def write_rows(n_rows, folder=None):
    rng = np.random.default_rng(0)
    texts, truth = real_texts(n_rows, rng, folder) if folder else simulated_texts(n_rows, rng)
    names = np.array([f"topic {k}" for k in range(N_CLASSES)])
    checked = np.where(rng.permutation(n_rows) < N_EXACT, names[truth], "")
    rows = pd.DataFrame(
        {"id": range(n_rows), "text": texts, "llm": names[flipped(truth, 0.25, rng)], "checked": checked}
    )
    rows.to_csv("rows.csv", index=False)
    rows[:10].to_csv("ten.csv", index=False)


def cost(*arguments):
    """Seconds, and the peak of memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-W", "ignore", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def lines_for(n_rows, folder):
    write_rows(n_rows, folder)
    jobs = [("`dimly fit`", [FIT], "fit rows.csv --vote llm --label checked --out out", 1)]
    for title, file, repeats in (("`dimly predict`", "rows.csv", 1), ("`dimly predict`, ten rows", "ten.csv", 5)):
        jobs.append((title, [PREDICT, file], f"predict out/model.dimly {file} --out labels.csv", repeats))
    for title, script, command, repeats in jobs:
        has_peer = n_rows <= MOST_FOR_THE_SCRIPT
        runs = [
            (cost("-c", *script)[0] if has_peer else np.nan, *cost("-m", "dimly", *command.split()))
            for _ in range(repeats)
        ]
        theirs, ours, memory = np.median(runs, axis=0)
        peer = [f"{theirs:.1f}", f"{ours / theirs:.2f}"] if has_peer else ["–", "–"]
        print(line := [title, f"{ours:.1f}", f"{memory:,.0f}", *peer], flush=True)
        yield line
    seconds = np.median([cost("-m", "dimly", "status", "out")[0] for _ in range(5)])
    yield ["`dimly status`", f"{seconds:.1f}", "–", "–", "–"]


if __name__ == "__main__":
    n_rows, folder = int((sys.argv[1:] or [100_000])[0]), Path(sys.argv[2]).resolve() if sys.argv[2:] else None
    header = [
        f"{n_rows:,} {'real' if folder else 'simulated'} texts",
        "dimly, s",
        "Its peak, MB",
        "The script, s",
        "Ratio",
    ]
    with TemporaryDirectory() as scratch, chdir(scratch):
        text = markdown(header, list(lines_for(n_rows, folder)))
        text += f"\n\nThe model's file has {Path('out/model.dimly').stat().st_size / 1e6:.0f} MB."
    print(text)
    publish(f"script {n_rows}" + " real" * bool(folder), text)
