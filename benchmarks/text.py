"""Raw text through the command line, beside TF-IDF and logistic regression.

Run it with `python -m benchmarks.text DATA`.
"""

import sys
import tempfile
import time

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import dimly
from benchmarks.common import publish, read
from dimly.cli.main import main

table = read(sys.argv[1], "text_banking77")
train, test = table[table["split"] == "train"], table[table["split"] != "train"]
with tempfile.TemporaryDirectory() as folder:
    train[["text", "truth"]].to_csv(f"{folder}/train.csv", index=False)
    start = time.perf_counter()
    main(["fit", f"{folder}/train.csv", "--label", "truth", "--out", f"{folder}/out"])
    seconds = time.perf_counter() - start
    ours = dimly.load(f"{folder}/out/model.dimly").score(test, test["truth"])
peers = [
    make_pipeline(TfidfVectorizer(ngram_range=(1, n), sublinear_tf=True), LogisticRegression(C=30, max_iter=300))
    .fit(train["text"], train["truth"])
    .score(test["text"], test["truth"])
    for n in (1, 2)
]
text = (
    f"On `text_banking77` (77 classes, every label), `dimly fit` scores {ours:.3f} in "
    f"{seconds:.0f} s, diagnosis included. "
    f"TF-IDF and logistic regression score {peers[0]:.3f} with words, and {peers[1]:.3f} with pairs of words too."
)
print(text)
publish("text", text)
