"""Opening a saved model."""

import os
from typing import Any

from dimly import archive
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.clustering import WeakClustering

_ESTIMATORS = {"WeakClassifier": WeakClassifier, "WeakClustering": WeakClustering}


def load(path: str | os.PathLike[str]) -> Any:
    """The model that `save` wrote. Opening a file runs no code from it."""
    content = archive.read(path)
    with archive.opening(path):
        model = _ESTIMATORS[content["estimator"]](**content["parameters"])
        for name in model._saved:
            setattr(model, name, content["state"][name])
    return model
