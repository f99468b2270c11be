"""Load a saved model."""

import os
from dataclasses import replace
from typing import Any

from dimly import archive
from dimly.estimators.base import warm_start_key
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.clustering import WeakClustering
from dimly.estimators.migration import LEGACY_BUILDERS, from_version_1
from dimly.estimators.multilabel import WeakMultiLabelClassifier
from dimly.fitting.state import State

_ESTIMATORS = {
    estimator.__name__: estimator for estimator in (WeakClassifier, WeakClustering, WeakMultiLabelClassifier)
}


def load(path: str | os.PathLike[str]) -> Any:
    """Load a fitted estimator from a file that `save` wrote. Loading runs no code from the file.

    Parameters
    ----------
    path : The model's file.

    Examples
    --------
    >>> import dimly
    >>> import tempfile
    >>> X, y = [[0], [0.1], [5], [5.1]], ["cat", "cat", "dog", "dog"]
    >>> model = dimly.WeakClassifier().fit(X, y)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     model.save(f"{folder}/pets.dimly")
    ...     print(dimly.load(f"{folder}/pets.dimly").predict([[4]]))
    ['dog']
    """
    content = archive.read(path, LEGACY_BUILDERS)
    with archive.translate_read_errors(path):
        model: Any = _ESTIMATORS[content["estimator"]](**content["parameters"])
        state = content["state"]
        state = state if isinstance(state, State) else from_version_1(state)
        model.state_ = replace(state, parameters=warm_start_key(model))
    return model
