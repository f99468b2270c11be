"""Opening a saved model."""

import os
from collections import defaultdict
from typing import Any

import numpy as np

from dimly import archive
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.clustering import WeakClustering
from dimly.estimators.multilabel import WeakMultiLabelClassifier
from dimly.findings import Finding
from dimly.fitting.recipes import Recipe
from dimly.fitting.state import FitState
from dimly.kinds.positives import flag_table
from dimly.supervision.source import Learnt

_ESTIMATORS = {one.__name__: one for one in (WeakClassifier, WeakClustering, WeakMultiLabelClassifier)}


def load(path: str | os.PathLike[str]) -> Any:
    """The model that `save` wrote. Opening a file runs no code from it.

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
    content = archive.read(path)
    with archive.opening(path):
        model = _ESTIMATORS[content["estimator"]](**content["parameters"])
        state = content["state"]
        model.state_ = state if isinstance(state, FitState) else _from_version_1(state)
    return model


# Version 1 kept the estimator's attributes by name, and two records that have since been reshaped.
archive.stored("recipe")(dict)
archive.stored("learnt_sources")(dict)


def _from_version_1(old: dict[str, Any]) -> FitState:
    recipes = [
        Recipe(
            one["model"],
            one["size"],
            one["strength"] ** (-1 if one["model"] == "trees" else 1),
            one["annealed"],
            one["weight"],
        )
        for one in old["_recipes"]
    ]
    classes = old.get("classes_", np.arange(old["probabilities_"].shape[1]))
    learnt = defaultdict(dict, old.get("_learnt", {}))
    sources = {name: Learnt({}, *votes) for name, votes in learnt["votes"].items()}
    sources |= {name: flag_table(rate * (classes == label)) for name, (label, rate) in learnt["flags"].items()}
    sources |= {
        name: Learnt({fact: value}) for fact in ("dependence", "spread") for name, value in learnt[f"{fact}s"].items()
    }
    return FitState(
        **{name: old[f"_{name}"] for name in ("encoder", "predictor", "id_columns")},
        **{
            name: old[f"{name}_"]
            for name in ("principle", "alpha", "probabilities", "converged", "n_iter", "objective")
        },
        recipes=recipes,
        classes=tuple(classes.tolist()),
        posterior=old.get("posterior_", old["probabilities_"][:0]),
        sources=sources,
        findings=[Finding("note", text, warns=True) for text in old.get("notes_", [])],
    )
