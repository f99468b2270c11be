"""`dimly demo`: four simulated weak sources on scikit-learn's digits, alone and together."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from dimly.cli import runs
from dimly.cli.printing import say, show_table
from dimly.errors import DimlyError
from dimly.files import read_table
from dimly.files.writing import staged_folder, write_table
from dimly.jobs.job import Job, read_job
from dimly.jobs.schema import Spec

PARENTS = {"low": ["0", "1", "2", "3", "4"], "high": ["5", "6", "7", "8", "9"]}
N_TEST, N_COARSE, N_CANDIDATES, N_BAGS, BAG_SIZE = 600, 100, 30, 3, 120
SOURCES: dict[str, Spec] = {
    "1 exact label a class": {"kind": "labels", "column": "label"},
    f"{N_COARSE} coarse labels (low or high)": {"kind": "coarse", "column": "half", "parents": PARENTS},
    f"{N_CANDIDATES} sets of 5 candidates": {"kind": "candidates", "column": "maybe"},
    f"class counts of {N_BAGS} bags of {BAG_SIZE}": {"kind": "counts", "file": "counts.csv"},
}
FILES = ("digits.csv", "counts.csv", "test.csv", "job.toml", "README.txt")
_README = (
    "Written by `dimly demo`. The images are scikit-learn's digits (E. Alpaydin and C. Kaynak, UCI).\n"
    "The weak labels are simulated from the true ones.\n"
)


def simulate(seed: int) -> tuple[Any, Any, Any, Any]:
    """The training rows with their weak labels, the bags' counts, the test rows, and the training rows' truth."""
    rng = np.random.default_rng(seed)
    pixels, digits = load_digits(return_X_y=True)
    order = rng.permutation(len(digits))
    images = pd.DataFrame(pixels[order].astype(int)).add_prefix("pixel_")
    images.insert(0, "id", [f"d{i:04}" for i in order])
    test, train, truth = (images[:N_TEST].assign(digit=digits[order][:N_TEST]), images[N_TEST:], digits[order][N_TEST:])
    label, half, maybe, bag = np.full((4, len(truth)), "", dtype=object)
    exact = np.unique(truth, return_index=True)[1]
    label[exact] = truth[exact]
    rest = rng.permutation(np.setdiff1d(np.arange(len(truth)), exact))
    coarse, ambiguous, others = np.split(rest, [N_COARSE, N_COARSE + N_CANDIDATES])
    half[coarse] = np.where(truth[coarse] < 5, "low", "high")
    for row in ambiguous:
        wrong = rng.choice(np.delete(np.arange(10), truth[row]), 4, replace=False)
        maybe[row] = "|".join(map(str, sorted([truth[row], *wrong])))
    bagged = others[: N_BAGS * BAG_SIZE]
    bag[bagged] = [f"bag{i // BAG_SIZE + 1}" for i in range(len(bagged))]
    counts = pd.crosstab(pd.Series(bag[bagged], name="bag"), truth[bagged]).rename(columns=str).reset_index()
    weak = pd.DataFrame({"id": train["id"], "label": label, "half": half, "maybe": maybe, "bag": bag})
    return weak.join(train.drop(columns="id")), counts, test, truth


def demo(out: Path, seed: int) -> None:
    train, counts, test, truth = simulate(seed)
    ours = (out / "README.txt").is_file() and (out / "README.txt").read_bytes().startswith(_README[:24].encode())
    clashes = [name for name in FILES if (out / name).exists()]
    if clashes and not ours:
        raise DimlyError(f"{out / clashes[0]} exists, and the demo did not write it. Choose another --out.")
    with staged_folder(out, FILES) as stage:
        for name, frame in zip(FILES, (train, counts, test), strict=False):
            write_table(frame, stage / name)
        sources = [spec | ({"file": str(out / spec["file"])} if "file" in spec else {}) for spec in SOURCES.values()]
        (stage / "job.toml").write_text(Job(str(out / "digits.csv"), id=["id"], source=sources).as_toml(out), "utf-8")
        (stage / "README.txt").write_text(_README, "utf-8")
    say(f"Simulated four weak sources on {len(train):,} handwritten digits, and wrote them to {out}.")
    say(f"\n$ dimly fit --job {out / 'job.toml'} --out {out / 'result'}", "bold")
    job = read_job(out / "job.toml")
    together = runs.fit(job, out / "result")
    held_out = read_table(out / "test.csv").to_frame(text=["id", "digit"])
    say("\nFitting each source alone, and every true label, for comparison.")
    results = []
    with TemporaryDirectory() as scratch:
        write_table(train.assign(label=truth), Path(scratch) / "full.csv")
        alone = replace(job, ignore=["label", "half", "maybe", "bag"], diagnose=False)
        jobs = {title: replace(alone, source=[spec]) for title, spec in zip(SOURCES, job.source, strict=True)}
        jobs[f"all {len(train):,} true labels"] = replace(
            alone, data=str(Path(scratch) / "full.csv"), source=job.source[:1]
        )
        for title, one in jobs.items():
            results.append((title, runs.fit(one, Path(scratch) / "result", quiet=True)))
    results.insert(len(SOURCES), ("all four together", together))
    say()
    show_table(
        ["Supervision", "Test accuracy"],
        [(title, f"{model.score(held_out, held_out['digit']):.3f}") for title, model in results],
    )
    say(f"\nNext: dimly predict {out / 'result' / 'model.dimly'} {out / 'test.csv'} --out {out / 'predicted.csv'}")
