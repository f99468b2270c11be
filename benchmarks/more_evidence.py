"""Labels beside the plainest baseline that the same evidence allows: `python -m benchmarks.more_evidence DATA`.

Each figure is dimly's accuracy less the baseline's, so that a negative one is a loss.
"""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import dimly
from benchmarks import asking, rules
from benchmarks.common import credit, crowd, read, run_table, thinned, votes_by_class
from benchmarks.reviewer import Reviewer

CROWDS = ["bluebirds", "rte", "dog", "web", "music"]
VOTES_A_ROW = {f"{count} votes a row": count for count in (2, 3, 5)}
RULES_AS_VOTES = {"the votes alone": False, "with the features": True}
CHECKS = {f"{count} checks": count for count in (20, 100, 300)}
SEEDS = range(5)


def gain_over_the_majority(X, votes, truth):
    """Return the gain on the rows that have a vote. A tie gets its expected credit."""
    model = dimly.WeakClassifier().fit(X, dimly.votes(votes, classes=list(np.unique(truth))))
    ours, majority = (
        credit(scores, model.classes_, truth) for scores in (model.posterior_, votes_by_class(votes, model.classes_))
    )
    return np.mean((ours - majority)[votes.notna().any(axis=1)])


def thinned_crowd(folder, name, method):
    votes, truth = crowd(folder, name)
    tables = (thinned(votes, VOTES_A_ROW[method], np.random.default_rng(seed)) for seed in SEEDS)
    return np.mean([gain_over_the_majority(None, table, truth) for table in tables])


def rules_as_votes(folder, name, method):
    rule_set = rules.RuleSet(folder, name)
    return gain_over_the_majority(rule_set.X if RULES_AS_VOTES[method] else None, rule_set.fired, rule_set.truth)


def labelled_project(folder, name, seed, place):
    """Run `label` with a stand-in that replays the set's answers. Return the project, and the truth by id."""
    table = read(folder, name).dropna(subset=asking.SETS[name]).sample(frac=1, random_state=seed).head(4000)
    table = table.assign(text=table["text"].str.strip()).reset_index(drop=True).rename_axis("id")
    answer_of = table[asking.SETS[name]].astype(str).groupby(table["text"]).first()

    def replay(texts):
        return answer_of[texts].tolist()

    table[["text"]].to_csv(place / "rows.csv")
    project, classes = dimly.Project(place / "result"), {label: label for label in sorted(set(answer_of))}
    project.label(place / "rows.csv", llm=replay, describe=classes, id="id", seed=seed)
    return project, table["truth"].astype(str).rename(index=str)


def gains_from_checks(project, truth):
    """Answer the page's questions, and fit after each count. Return the gains on the rows that were not checked."""

    def is_right():
        return project.labels["label"].astype(str).to_numpy() == truth.to_numpy()

    before, checked, gains, reviewer = is_right(), [], {}, Reviewer(project.folder)
    reviewer.look()
    for method, count in CHECKS.items():
        checked += [question["id"] for question in reviewer.answer(truth, count - len(checked))]
        project.fit(diagnose=False)
        gains[method] = np.mean((1.0 * is_right() - before)[~truth.index.isin(checked)])
    assert len(set(checked)) == max(CHECKS.values())
    return gains


@cache
def runs_of_label(folder, name):
    runs = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as place:
            runs.append(gains_from_checks(*labelled_project(folder, name, seed, Path(place))))
        print(name, seed, runs[-1], flush=True)
    return pd.DataFrame(runs)


def checks_after_label(folder, name, method):
    return runs_of_label(folder, name)[method].mean()


if __name__ == "__main__":
    run_table("thinned_crowds", thinned_crowd, CROWDS, VOTES_A_ROW)
    run_table("rules_as_votes", rules_as_votes, rules.SETS, RULES_AS_VOTES)
    run_table("checks_after_label", checks_after_label, list(asking.SETS), CHECKS)
