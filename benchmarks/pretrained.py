"""Pretrained features for text and images. Run it with `python -m benchmarks.pretrained DATA [PART]...`."""

import os
import sys
import time
import warnings
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import dimly
from benchmarks.common import markdown, publish, read
from dimly.features.text_models import DEFAULT_TEXT_MODEL, load_text_model


def split(folder, name):
    table = read(folder, name)
    return table[table["split"] == "train"], table[table["split"] == "test"]


def five_a_class(train):
    place = train.sample(frac=1, random_state=0).groupby("truth").cumcount().sort_index()
    return np.where(place < 5, train["truth"].to_numpy(object), None)


def line(title, model, test, train=None, labels=None):
    """dimly's test accuracy, and that of logistic regression on the same vectors."""
    reader = model.state_.encoder.others[-1]
    column, peer = model.feature_names_in_[0], "–"
    if train is not None:
        known = pd.notna(labels)
        fitted = LogisticRegression(C=30 if column == "text" else 1, max_iter=500).fit(
            reader.transform(train[column])[known], labels[known]
        )
        peer = f"{fitted.score(reader.transform(test[column]), test['truth']):.3f}"
    print(cells := [title, f"{model.score(test, test['truth'].to_numpy()):.3f}", peer], flush=True)
    return cells


def texts(folder):
    train, test = split(folder, "text_banking77")
    X, truth = train[["text"]], train["truth"].to_numpy(object)
    names = dimly.descriptions({label: label.replace("_", " ") for label in set(truth)})
    lines = [line("class names alone", dimly.WeakClassifier(embed=True).fit(X, names), test)]
    for title, labels in (("five labels a class", five_a_class(train)), ("every label", truth)):
        lines.append(line(title, dimly.WeakClassifier(embed=True).fit(X, labels), test, train, labels))
    return markdown(["`text_banking77`", "dimly", "Logistic regression"], lines)


def setfit(folder):
    """Both start from all-MiniLM-L6-v2, on the CPU. The times include reading the test texts."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    train, test = split(folder, "text_banking77")
    known = train[pd.notna(five_a_class(train))]

    def ours():
        return dimly.WeakClassifier(embed=True).fit(known[["text"]], known["truth"]).predict(test[["text"]])

    def theirs():
        model = SetFitModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        rows = Dataset.from_dict({"text": known["text"].tolist(), "label": known["truth"].tolist()})
        options = TrainingArguments(scratch, num_iterations=5, save_strategy="no", report_to="none")
        Trainer(model, options, rows).train()
        return model.predict(test["text"].tolist())

    lines = []
    with TemporaryDirectory() as scratch, patch.dict(os.environ, DIMLY_CACHE=scratch):
        for title, predict in (("dimly, with `embed`", ours), ("SetFit, with `num_iterations=5`", theirs)):
            start = time.perf_counter()
            accuracy = np.mean(np.asarray(predict()) == test["truth"].to_numpy(object))
            lines.append([title, f"{accuracy:.3f}", f"{time.perf_counter() - start:.0f}"])
    return markdown(["Five labels a class, and no other rows", "Accuracy", "Seconds"], lines)


def images(folder):
    train, test = split(folder, "images_cifar10n")
    worst, truth = (train[name].to_numpy(object) for name in ("worst_label", "truth"))
    cases = [
        ("the worst of three votes (61% right)", dimly.labels(worst, noise="estimate"), worst),
        ("three votes; the peer has every true label", dimly.votes(train.filter(regex="^s_")), truth),
    ]
    lines = [
        line(title, dimly.WeakClassifier(images=["image"]).fit(train[["image"]], y), test, train, labels)
        for title, y, labels in cases
    ]
    return markdown(["`images_cifar10n`", "dimly", "Logistic regression"], lines)


def encoder(folder):
    from sentence_transformers import SentenceTransformer

    sample, rates = split(folder, "text_banking77")[0]["text"].tolist()[::5], []
    for encode in (
        load_text_model(DEFAULT_TEXT_MODEL),
        SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode,
    ):
        encode(sample[:50])
        start = time.perf_counter()
        encode(sample)
        rates.append(len(sample) / (time.perf_counter() - start))
    return (
        f"On two cores it reads {rates[0]:,.0f} short texts a second, {rates[0] / rates[1]:.1f} times as many as "
        "sentence-transformers with the same model in the same run."
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in (encoder, texts, setfit, images):
        if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            print(text := part(sys.argv[1]), flush=True)
            publish(part.__name__, text)
