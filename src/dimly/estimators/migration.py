"""Convert model files of earlier format versions to the current state classes."""

from collections import defaultdict
from dataclasses import fields, replace
from typing import Any

import numpy as np

from dimly.archive import Builders
from dimly.findings import Finding
from dimly.fitting.multilabel import MultiLabelState
from dimly.fitting.recipes import Recipe
from dimly.fitting.state import FitState
from dimly.kinds.positives import flag_table
from dimly.label_model.calibration import Calibration
from dimly.label_model.model import LabelModel
from dimly.label_model.tempering import Tempering
from dimly.label_model.weights import VoterWeights
from dimly.models.base import Blend
from dimly.supervision.source import FittedSource


def _fit_state(predictor: Any, sources: dict[str, FittedSource], **unchanged: Any) -> FitState:
    """Build a `FitState` from the fields of an older file.

    Older files keep the sources outside the label model. Up to version 2, the bias is in the blend.
    """
    if isinstance(predictor, dict):
        unchanged.setdefault("calibration", Calibration(bias=predictor.pop("bias", None)))
        predictor = Blend(**predictor)
    label_model = unchanged.pop("vote_weights", None) or unchanged.pop("judgement", None) or LabelModel()
    return FitState(predictor=predictor, label_model=replace(label_model, sources=sources), **unchanged)


def _label_model(
    calibration: Calibration,
    weights: Any,
    usual: Any,
    shares: Any = None,
    blind: float = 0.0,
    **tempering_fields: float,
) -> LabelModel:
    """Build a `LabelModel`, without its sources, from the fields of an older file.

    `blind` is ignored. It kept the features from overruling a lone voter, which made the labels no more accurate.
    """
    tempering = None if shares is None else Tempering(shares=shares, **tempering_fields)
    return LabelModel({}, calibration, VoterWeights(weights, usual), tempering)


def _multi_label_state(**old: Any) -> MultiLabelState:
    """Build a `MultiLabelState` from the fields of an older file, dropping those that the class lacks."""
    return MultiLabelState(**{field.name: old[field.name] for field in fields(MultiLabelState) if field.name in old})


def _learnt(numbers: dict[str, Any], **unchanged: Any) -> FittedSource:
    """Build a `FittedSource` from the fields of an older file, renaming the parameters whose keys have changed."""
    renamed = {"trust": "voter_weights", "weights": "answer_weights"}
    return FittedSource({renamed.get(name, name): value for name, value in numbers.items()}, **unchanged)


# For each tag in an older file, the function that builds the current object from its fields.
LEGACY_BUILDERS: Builders = {
    "fit_state": _fit_state,
    "multi_label_state": _multi_label_state,
    "judgement": lambda scale, bias, **unchanged: _label_model(Calibration(scale, bias), **unchanged),
    "vote_weights": _label_model,
    "learnt": _learnt,
    "blend": dict,
    "recipe": dict,
    "learnt_sources": dict,
}


def from_version_1(old: dict[str, Any]) -> FitState:
    """Build a `FitState` from a version 1 file, which holds the estimator's attributes by name."""
    recipes = [
        Recipe(
            recipe["model"],
            recipe["size"],
            recipe["strength"] ** (-1 if recipe["model"] == "trees" else 1),
            recipe["annealed"],
            recipe["weight"],
        )
        for recipe in old["_recipes"]
    ]
    classes = old.get("classes_", np.arange(old["probabilities_"].shape[1]))
    learnt = defaultdict(dict, old.get("_learnt", {}))
    sources = {name: FittedSource({}, *votes) for name, votes in learnt["votes"].items()}
    sources |= {name: flag_table(rate * (classes == label)) for name, (label, rate) in learnt["flags"].items()}
    sources |= {
        name: FittedSource({fact: value})
        for fact in ("dependence", "spread")
        for name, value in learnt[f"{fact}s"].items()
    }
    return _fit_state(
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
