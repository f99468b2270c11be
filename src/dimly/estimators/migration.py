"""Model files of earlier format versions, as today's state."""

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
from dimly.supervision.source import Learnt


def _fit_state(predictor: Any, sources: dict[str, Learnt], **kept: Any) -> FitState:
    """The sources stood apart from the rest of the label model, and up to version 2 a blend held its own bias."""
    if isinstance(predictor, dict):
        kept.setdefault("calibration", Calibration(bias=predictor.pop("bias", None)))
        predictor = Blend(**predictor)
    label_model = kept.pop("vote_weights", None) or kept.pop("judgement", None) or LabelModel()
    return FitState(predictor=predictor, label_model=replace(label_model, sources=sources), **kept)


def _label_model(
    calibration: Calibration, weights: Any, usual: Any, shares: Any = None, blind: float = 0.0, **presumed: float
) -> LabelModel:
    """`blind` kept the features from overruling a lone voter, and made the labels no more accurate."""
    tempering = None if shares is None else Tempering(shares=shares, **presumed)
    return LabelModel({}, calibration, VoterWeights(weights, usual), tempering)


def _multi_label_state(**old: Any) -> MultiLabelState:
    return MultiLabelState(**{one.name: old[one.name] for one in fields(MultiLabelState) if one.name in old})


def _learnt(numbers: dict[str, Any], **kept: Any) -> Learnt:
    renamed = {"trust": "voter_weights", "weights": "answer_weights"}
    return Learnt({renamed.get(name, name): value for name, value in numbers.items()}, **kept)


OLDER: Builders = {
    "fit_state": _fit_state,
    "multi_label_state": _multi_label_state,
    "judgement": lambda scale, bias, **kept: _label_model(Calibration(scale, bias), **kept),
    "vote_weights": _label_model,
    "learnt": _learnt,
    "blend": dict,
    "recipe": dict,
    "learnt_sources": dict,
}


def from_version_1(old: dict[str, Any]) -> FitState:
    """It kept the estimator's attributes by name."""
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
