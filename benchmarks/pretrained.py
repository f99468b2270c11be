"""Pretrained features for text and images. Run it with `python -m benchmarks.pretrained DATA [PART]...`."""

import sys
import time
import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import dimly
from benchmarks.common import markdown, publish, read
from dimly.features.text_models import DEFAULT_TEXT_MODEL, text_model


def split(folder, name):
    table = read(folder, name)
    return table[table["split"] == "train"], table[table["split"] == "test"]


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
    five = np.where(train.sample(frac=1, random_state=0).groupby("truth").cumcount().sort_index() < 5, truth, None)
    names = dimly.descriptions({label: label.replace("_", " ") for label in set(truth)})
    lines = [line("class names alone", dimly.WeakClassifier(embed=True).fit(X, names), test)]
    for title, labels in (("five labels a class", five), ("every label", truth)):
        lines.append(line(title, dimly.WeakClassifier(embed=True).fit(X, labels), test, train, labels))
    return markdown(["`text_banking77`", "dimly", "Logistic regression"], lines)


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


def speed(folder):
    from sentence_transformers import SentenceTransformer

    sample, rates = split(folder, "text_banking77")[0]["text"].tolist()[::5], []
    for encode in (
        text_model(DEFAULT_TEXT_MODEL),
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
    for part in (speed, texts, images):
        if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            print(text := part(sys.argv[1]), flush=True)
            publish("pretrained.md", part.__name__, text)
