"""Real rule sets, beside the majority vote and Snorkel. Run it with `python -m benchmarks.rules DATA`."""

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.preprocessing import StandardScaler

import dimly
from benchmarks.common import credit, features, fifty_labels, read, run_table, votes_by_class

SETS = ["youtube", "sms", "trec", "agnews", "imdb", "spambase", "banking"]
SEEDS = range(3)


class RuleSet:
    def __init__(self, folder, name):
        table = read(folder, f"rules_{name}")
        self.name, self.train, self.test = name, table[table["split"] == "train"], table[table["split"] == "test"]
        self.X, self.X_test = (part.filter(regex=r"^(text|x\d+)$") for part in (self.train, self.test))
        self.fired, self.truth = self.train.filter(regex="^s_"), self.train["truth"].to_numpy(str)
        self.classes, self.covered = np.unique(self.truth), self.fired.notna().any(axis=1).to_numpy()
        self.rules = dimly.rules(self.fired)

    def of_labels(self, probabilities):
        return credit(probabilities, self.classes, self.truth)[self.covered].mean()

    def of_predictions(self, predicted):
        truth = self.test["truth"].to_numpy(str)
        return f1_score(truth, predicted, pos_label="spam") if self.name == "sms" else np.mean(truth == predicted)

    def dimly(self, y, embed=False):
        return self.of_predictions(
            dimly.WeakClassifier(embed=embed and "text" in self.X).fit(self.X, y).predict(self.X_test)
        )

    def logistic(self, probabilities):
        """Class-balanced logistic regression on the rows where the labels are not tied."""
        if "text" in self.X:
            reader = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
            X = reader.fit_transform(self.X["text"])
            X_test = reader.transform(self.X_test["text"])
        else:
            reader = StandardScaler()
            X = reader.fit_transform(features(self.train))
            X_test = reader.transform(features(self.test))
        clear = self.covered & ((probabilities == probabilities.max(axis=1, keepdims=True)).sum(axis=1) == 1)
        labels = self.classes[probabilities.argmax(axis=1)]
        return self.of_predictions(
            LogisticRegression(class_weight="balanced", max_iter=1000).fit(X[clear], labels[clear]).predict(X_test)
        )

    def balance(self):
        return dimly.balance(pd.Series(self.truth).value_counts(normalize=True))

    def majority(self):
        return votes_by_class(self.fired, self.classes)

    def snorkel(self):
        from snorkel.labeling.model import LabelModel

        matrix = np.column_stack([pd.Index(self.classes).get_indexer(column) for _, column in self.fired.items()])
        model = LabelModel(len(self.classes), verbose=False)
        model.fit(matrix, seed=0, progress_bar=False)
        return model.predict_proba(matrix)

    def random_rules(self, seed):
        """Five simulated rules, each of which gives a random class on a random 15% of the rows."""
        rng = np.random.default_rng([1, seed])
        junk = {
            f"random_{j}": np.where(rng.random(len(self.X)) < 0.15, rng.choice(self.classes), None) for j in range(5)
        }
        return dimly.rules(self.fired.assign(**junk))

    def four_a_class(self, seed):
        order = np.random.default_rng(seed).permutation(len(self.X))
        rank = pd.Series(self.truth[order], order).groupby(self.truth[order]).cumcount().sort_index()
        return dimly.labels(np.where(rank < 4, self.truth, None))


def averaged(one, supervision, embed=False):
    return np.mean([one.dimly(supervision(seed), embed) for seed in SEEDS])


METHODS = {
    "Labels: majority vote": lambda one: one.of_labels(one.majority()),
    "Labels: Snorkel": lambda one: one.of_labels(one.snorkel()),
    "Labels: **dimly**": lambda one: one.of_labels(dimly.WeakClassifier().fit(None, one.rules).posterior_),
    "Model: majority, then logistic regression": lambda one: one.logistic(one.majority()),
    "Model: Snorkel, then logistic regression": lambda one: one.logistic(one.snorkel()),
    "Model: **dimly**": lambda one: one.dimly(one.rules),
    "**dimly**, with the true balance": lambda one: one.dimly(one.rules + one.balance()),
    "**dimly**, with 50 exact labels": lambda one: averaged(
        one, lambda seed: one.rules + fifty_labels(one.truth, seed)
    ),
    "the same, and five random rules": lambda one: averaged(
        one, lambda seed: one.random_rules(seed) + fifty_labels(one.truth, seed)
    ),
    "four exact labels a class, alone": lambda one: averaged(one, one.four_a_class),
    "four exact labels a class, and the rules": lambda one: averaged(
        one, lambda seed: one.rules + one.four_a_class(seed)
    ),
    "With `embed`: **dimly**": lambda one: one.dimly(one.rules, True),
    "With `embed` and the true balance": lambda one: one.dimly(one.rules + one.balance(), True),
    "With `embed` and 50 exact labels": lambda one: averaged(
        one, lambda seed: one.rules + fifty_labels(one.truth, seed), True
    ),
}


def cell(folder, name, method):
    return METHODS[method](RuleSet(folder, name))


if __name__ == "__main__":
    run_table("rules", cell, SETS, METHODS)
