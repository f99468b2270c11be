"""A user who answers sheets from the truth, through the real commands: `python -m benchmarks.checks DATA [SEEDS]`."""

import io
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stdout
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from joblib import cpu_count

from benchmarks import judges
from benchmarks.common import markdown, publish, read
from dimly.checking.drawing import adaptive_design, draw_rows
from dimly.cli.main import main
from dimly.estimation import ChecksNeeded, Sample, SamplingPriorities, find_threshold

SETS = [f"judges_{name}" for name in judges.SETS]
SETS += [f"rules_{name}" for name in ("youtube", "sms", "trec", "agnews", "imdb")]
RARE = {"rare_onto": "yes", "rules_sms": "spam"}
HABITS = ["answers all", "answers all", "skips some", "adds rows"]


class User:
    """It works in the current folder."""

    def __init__(self, table, seed, flags=""):
        table = table.sample(frac=1, random_state=seed).assign(truth=table["truth"].astype(str))
        # Some sets' test rows come from other sources, so as many are held out at random instead.
        is_new = np.arange(len(table)) < np.sum(table.get("split") == "test")
        self.table, self.new = (table[rows].reset_index(drop=True) for rows in (~is_new, is_new))
        self.table = self.table.rename_axis("id").reset_index()
        self.truth, self.rng = self.table["truth"].to_numpy(str), np.random.default_rng(seed)
        self.flags = ["--rule" if "text" in table else "--vote", "s_*", "--seed", str(seed), *flags.split()]

    def run(self, *arguments):
        with redirect_stdout(io.StringIO()):
            main(list(arguments))

    def fit(self, *more, rows=slice(None), out="out", **columns):
        self.table.filter(regex="^(id|text|s_.*|p_.*)$").assign(**columns).iloc[rows].to_parquet("rows.parquet")
        self.run("fit", "rows.parquet", "--id", "id", *self.flags, *more, "--out", out)
        return self.read(out)

    def read(self, out="out"):
        self.summary = json.loads(Path(out, "summary.json").read_bytes())
        self.labels = pd.read_csv(f"{out}/predictions.csv", dtype={"label": str}, keep_default_na=False)
        self.right = self.labels["label"].to_numpy(str) == self.truth[self.labels["id"]]
        return self.right.mean()

    def answer(self, skipping=0.0, rows=slice(None)):
        """Rows whose labels are wrong are the likeliest to be left blank."""
        sheet = pd.read_csv("out/to_label.csv", dtype=str, keep_default_na=False)
        ids = sheet["id"].astype(int).to_numpy()
        is_blank = self.rng.random(len(ids)) < skipping * np.where(self.right[ids], 0.2, 1)
        sheet.assign(answer=np.where(is_blank, "", self.truth[ids])).to_csv("out/to_label.csv", index=False)
        return self.fit("--answers", "out/to_label.csv", rows=rows)

    def intervals(self):
        """Each kind of interval, with its width and whether it holds the truth."""
        stated, truth, given = (
            self.summary["accuracy"],
            self.truth[self.labels["id"]],
            self.labels["label"].to_numpy(str),
        )
        found = [("labels", stated["labels"]["lower"], stated["labels"]["upper"], self.right.mean(), "")]
        for line in (one for one in self.summary["by_class"] if one["of"] == "labels"):
            for kind, rows in (("precision", given == str(line["class"])), ("recall", truth == str(line["class"]))):
                if line[kind] is not None and rows.any():
                    found += [
                        (kind, line[f"{kind}_lower"], line[f"{kind}_upper"], self.right[rows].mean(), line["class"])
                    ]
        found += [
            ("class shares", one["lower"], one["upper"], np.mean(truth == str(one["class"])), "")
            for one in self.summary["shares"]
        ]
        if len(self.new):
            one, value = stated["predictions"], np.mean(self.predicted() == self.new["truth"])
            # The held-out rows are only a sample themselves.
            own = 1.96 * np.sqrt(value * (1 - value) / len(self.new))
            below, above = (np.hypot(one[end] - one["accuracy"], own) for end in ("lower", "upper"))
            found += [("predictions", one["accuracy"] - below, one["accuracy"] + above, value, "")]
        return [(kind, high - low, low - 1e-6 <= value <= high + 1e-6, name) for kind, low, high, value, name in found]

    def predicted(self, *flags):
        self.new[["text"]].to_parquet("new.parquet")
        self.run("predict", "out/model.dimly", "new.parquet", "--out", "new.csv", *flags)
        return pd.read_csv("new.csv", dtype={"label": str}, keep_default_na=False)["label"]

    def acceptance(self, target):
        """Whether the accepted unchecked rows miss the target; their share; and that which hindsight allows."""
        is_open = ~self.labels["id"].isin(pd.read_csv("out/answers.csv")["id"]).to_numpy()
        right, accepted = self.right[is_open], self.labels["accepted"].to_numpy()[is_open]
        ranked = right[np.argsort(-self.labels["confidence"].to_numpy()[is_open], kind="stable")]
        best = np.flatnonzero(np.cumsum(ranked) >= target * np.arange(1, len(right) + 1)).max(initial=-1) + 1
        return accepted.any() and right[accepted].mean() < target, accepted.mean(), best / len(right)


def played(folder, name, seed):
    """Lines of a measure, the set and a value."""
    target, habit = (0.9, 0.95)[(seed + seed // 4) % 2], HABITS[seed % 4]
    with TemporaryDirectory() as own, chdir(own):
        user, found = User(read(folder, name), seed, f"--accuracy {target}"), []
        n_rows, is_plain = len(user.truth), habit == HABITS[0]
        if habit == "adds rows":
            # The rows that come late are of another kind.
            user.table = user.table.sort_values("truth", kind="stable").assign(id=np.arange(n_rows))
            user.truth = user.table["truth"].to_numpy(str)
        first, offers = user.fit(rows=slice(n_rows * 7 // 10 if habit == "adds rows" else None)), []
        confidence = user.labels["confidence"].to_numpy()
        found += [("missed, looking often", looking_often(confidence, user.right, target, user.rng)) for _ in range(5)]
        for sheet in range(1, 5 if n_rows >= 1000 and is_plain else 3):
            now, intervals = user.answer(0.3 * (habit == "skips some")), user.intervals()
            offers.append(user.acceptance(target))
            found += [(f"{kind} held" if is_plain else f"held, {habit}", held) for kind, _, held, _ in intervals]
            found += [("width", intervals[0][1]), ("gain", now - first)] * (is_plain and sheet == 2)
        found += [("missed at the first offer", next((missed for missed, share, _ in offers if share), False))]
        if sheet == 4:
            found += zip((f"{one} {target}" for one in ("missed", "accepted", "allowed")), offers[-1], strict=True)
        if sheet == 4 and len(user.new):
            given = user.predicted("--accuracy", str(target))
            found += [("new rows missed", (given == user.new["truth"])[given != ""].mean() < target)]
        if is_plain:
            checked = np.where(user.rng.permutation(n_rows) < 200, user.truth, None)
            found += [("random gain", user.fit("--label", "checked", out="plain", checked=checked) - first)]
            found += [("taken for picked", "no random sample" in str(user.summary["warnings"]))]
    print(
        name,
        seed,
        [
            (measure, round(float(value), 3))
            for measure, value in found
            if "held" not in measure and "often" not in measure
        ],
        flush=True,
    )
    return [(measure, name, float(value)) for measure, value in found]


def with_a_round(sample, sampling_priorities, count, rng):
    """Return the sample with one more round, drawn and recorded as on the page."""
    design = adaptive_design(sample, count, sampling_priorities)
    rows, chances = draw_rows(design.weights, count, rng)
    weights = {"least_weights": {0: design.least_interest}, "draw_weights": design.interest[rows]}
    return sample.followed_by(replace(Sample.of(rows, chances, sample.n_rows), **weights))


def looking_often(confidence, right, target, rng, most=400):
    """Whether the first offer misses, with a look after every ten answers. The first fit's labels stay."""
    sample, found = Sample.of(np.zeros(0, dtype=int), 0, len(right)), ChecksNeeded()
    while len(sample.rows) < min(most, len(right) / 2) and isinstance(found, ChecksNeeded):
        sample = with_a_round(sample, SamplingPriorities(confidence, confidence >= found.reachable_confidence), 10, rng)
        found = find_threshold(confidence, right[sample.checked], sample, target)
    accepted = np.delete(right, sample.rows)[np.delete(confidence, sample.rows) >= getattr(found, "confidence", 2)]
    return len(accepted) > 0 and accepted.mean() < target


def just_short(folder, target, seed):
    """The hardest case, simulated: sure and unsure rows are alike, and all half a point short of the target."""
    rng = np.random.default_rng(seed)
    draws = ((rng.uniform(0.8, 1, 5000), rng.permutation(5000) < (target - 0.005) * 5000) for _ in range(25))
    return [("just short", "simulated", float(looking_often(*one, target, rng, most=600))) for one in draws]


def focused(folder, name, seed):
    table, rare = read(folder, name).query("truth == truth"), RARE[name]
    if "split" in table:
        table = table[table["split"] == "train"]
        common = table[table["truth"] != rare]
        table = pd.concat([common, table[table["truth"] == rare].sample(len(common) * 3 // 97, random_state=seed)])
    with TemporaryDirectory() as own, chdir(own):
        user = User(table, seed, f"--focus {rare}" + " --confidence p_*" * (name == "rare_onto"))
        user.fit(), user.answer(), user.answer()
        found = [one for one in user.intervals() if one[3] == rare]
    print(name, seed, found, flush=True)
    return [
        (f"focus {kind} {what}", name, float(value))
        for kind, *pair, _ in found
        for what, value in zip(("width", "held"), pair, strict=True)
    ]


def in_words(table):
    means, counts = (getattr(table.groupby("measure")["value"], how)() for how in ("mean", "size"))

    def line(title, measure, shape="{:.0%}", over=None):
        return [title, shape.format(means[measure] / (means[over] if over else 1)), counts[measure]]

    lines = [
        line("Width of the labels' interval, after two sheets", "width", "{:.3f}"),
        line("The labels' gain from them, over that of 200 random answers", "gain", "{:.2f}", "random gain"),
        *(
            line(f"Intervals that hold: {one}", f"{one} held")
            for one in ("labels", "predictions", "precision", "recall", "class shares")
        ),
        *(line(f"All kinds, for a user who {one}", f"held, {one}") for one in HABITS[2:]),
        line("Accepted rows below the target, for a user who stops at the first offer", "missed at the first offer"),
        line("The same, for one who looks after every ten answers", "missed, looking often"),
        line("The same, where all rows are half a point short (simulated)", "just short"),
        *(line(f"The same after four sheets, at {one:.0%}", f"missed {one}") for one in (0.9, 0.95)),
        line("The same for `predict --accuracy`", "new rows missed"),
        *(
            line(
                f"Rows accepted at {one:.0%}, of those that hindsight allows", f"accepted {one}", over=f"allowed {one}"
            )
            for one in (0.9, 0.95)
        ),
        *(line(f"With `--focus`: width for {one}", f"focus {one} width", "{:.2f}") for one in ("precision", "recall")),
        *(line(f"With `--focus`: {one} holds", f"focus {one} held") for one in ("precision", "recall")),
        line("Random `--label` columns that are taken for picked", "taken for picked"),
    ]
    worst = table.query("measure == 'labels held'").groupby("set")["value"].mean()
    least = f"The labels' interval holds least often on `{worst.idxmin()}`: {worst.min():.0%}."
    return f"{markdown(['Measure', 'Result', 'Cases'], lines)}\n\n{least}"


def task(folder, job):
    return job[0](folder, *job[1:])


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    seeds = range(int((sys.argv[2:] or [8])[0]))
    ways = (played, SETS), (focused, RARE), (just_short, (0.9, 0.95))
    jobs = [(way, name, seed) for seed in seeds for way, names in ways for name in names]
    with ProcessPoolExecutor(cpu_count(), mp_context=get_context("spawn")) as pool:
        lines = [line for run in pool.map(partial(task, Path(sys.argv[1]).resolve()), jobs) for line in run]
    print(text := in_words(pd.DataFrame(lines, columns=["measure", "set", "value"])))
    publish("checks", text)
