"""Keep model files of the current format version, with their predictions. Files of older versions never change."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import dimly
from dimly.archive import FORMAT_VERSION
from dimly.simplex.losses import CostWeighted, Tsallis

folder = Path(__file__).parent / f"version_{FORMAT_VERSION}"
folder.mkdir()
rng, truth = np.random.default_rng(0), np.arange(24) % 3
rows = pd.DataFrame((np.eye(3)[truth, :2] + rng.normal(0, 0.2, (24, 2))).round(3), columns=["x", "y"])
rows["gaps"], rows["colour"] = np.where(truth, truth, np.nan), np.array(list("rgb"))[truth]
rows["day"] = [f"2024-0{1 + k}-{1 + i:02}" for i, k in enumerate(truth)]
rows["note"] = [f"a note of kind {k} number {i}" for i, k in enumerate(truth)]
rows.to_csv(folder / "rows.csv", index=False)
X, table = rows[["x", "y"]].to_numpy(), rows.assign(day=pd.to_datetime(rows["day"]))
y = dimly.votes({"p": truth, "q": np.where(np.arange(24) % 5, truth, 0)}) + dimly.positives(
    np.arange(24) == 2, positive=2
)
models = {name: dimly.WeakClassifier(name).fit(X, y) for name in ("kernel", "graph", "laplacian", "mixture", "trees")}
models["table"] = dimly.WeakClassifier().fit(table, y)
models["sparse"] = dimly.WeakClassifier("kernel", loss=CostWeighted([1, 2, 3], Tsallis(2))).fit(
    sparse.csr_array(X), truth
)
models["clustering"] = dimly.WeakClustering(3).fit(X)
names = np.array(list("abc"), dtype=object)[truth]
votes = dimly.votes(
    {"p": names, "q": np.where(np.arange(24) % 5, names, "a"), "r": np.where(np.arange(24) % 7, names, "b")}
)
weak = votes + dimly.keywords(rows["note"], {"a": ["kind 0"], "b": ["kind 1"], "c": ["number 2"]})
checked = np.where(np.arange(24) < 16, np.where(np.arange(24) % 4, names, "a"), None)
voted = {
    "weighed": dimly.WeakClassifier().fit(table, weak + dimly.labels(checked)),
    "several": dimly.WeakMultiLabelClassifier().fit(table, weak),
}
posteriors = {name: model.predict_posterior(table, votes).round(8).tolist() for name, model in voted.items()}
(folder / "posteriors.json").write_text(json.dumps(posteriors) + "\n")
predictions = {}
for name, model in (models | voted).items():
    model.save(folder / f"{name}.dimly")
    predict = model.predict_membership if name == "clustering" else model.predict_proba
    predictions[name] = predict(table if hasattr(model, "feature_names_in_") else X).round(8).tolist()
(folder / "predictions.json").write_text(json.dumps(predictions) + "\n")
