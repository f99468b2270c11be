"""Model files of earlier format versions, as today's state."""

from collections import defaultdict
from dataclasses import fields
from typing import Any

import numpy as np

from dimly.archive import Builders
from dimly.findings import Finding
from dimly.fitting.calibration import Calibration
from dimly.fitting.multilabel import MultiLabelState
from dimly.fitting.recipes import Recipe
from dimly.fitting.state import FitState
from dimly.fitting.vote_weights import VoteWeights
from dimly.kinds.positives import flag_table
from dimly.models.base import Blend
from dimly.supervision.source import Learnt


def _fit_state(predictor: Any, judgement: VoteWeights | None = None, **kept: Any) -> FitState:
    """A blend held its own bias."""
    if isinstance(predictor, dict):
        kept["calibration"] = Calibration(bias=predictor.pop("bias", None))
        predictor = Blend(**predictor)
    return FitState(predictor=predictor, vote_weights=judgement or VoteWeights(), **kept)


def _multi_label_state(**old: Any) -> MultiLabelState:
    return MultiLabelState(**{one.name: old[one.name] for one in fields(MultiLabelState) if one.name in old})


def _learnt(numbers: dict[str, Any], **kept: Any) -> Learnt:
    renamed = {"trust": "voter_weights", "weights": "answer_weights"}
    return Learnt({renamed.get(name, name): value for name, value in numbers.items()}, **kept)


OLDER: Builders = {
    "fit_state": _fit_state,
    "multi_label_state": _multi_label_state,
    "judgement": lambda scale, bias, **kept: VoteWeights(Calibration(scale, bias), **kept),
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
