"""The posterior of rows that a fit has not seen, given their own evidence."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array
from dimly.errors import DimlyError, shown
from dimly.fitting.judge import posterior_given
from dimly.fitting.learnt import recall
from dimly.fitting.state import FitState
from dimly.kinds.keywords import matches
from dimly.objective.compiled import Objective
from dimly.objective.inference import refuse_contradictions
from dimly.supervision.classes import Vocabulary
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Source


def posterior_of(state: FitState, evidence: Evidence, scores: Array, X: Any) -> Array:
    """By row and class. A source that the fit knew by another name is recognised by its voters."""
    pools = [name for name, one in state.sources.items() if one.voters not in ([], [None])]
    sources: list[Source] = []
    for source in filter(len, evidence.observed):
        free = [name for name in pools if all(name != one.name for one in (*evidence.sources, *sources))]
        common = {name: len(set(source.voters).intersection(state.sources[name].voters)) for name in free}
        alike = [
            name
            for name in free
            if common[name] or source.gives_pseudo_labels == ("weights" in state.sources[name].numbers)
        ]
        alike = [name for name in alike if common[name] or "phrases" not in state.sources[name].numbers]
        is_new = source.name not in state.sources and None not in source.voters and alike
        sources.append(replace(source, name=max(alike, key=common.__getitem__)) if is_new else source)
    for name, learnt in state.sources.items():
        if "phrases" in learnt.numbers and all(name != source.name for source in sources):
            pairs = zip(evidence.classes, state.classes, strict=True)
            spelt = {own: label for label, own in pairs}
            phrases = [(spelt[label], phrase) for label, phrase in learnt.numbers["phrases"]]
            found = matches(_texts(state, X, name), phrases, Vocabulary(name, None))
            sources.append(replace(found, name=name).aligned(evidence.classes))
    evidence, channels = recall(state.sources, evidence.with_sources(sources))
    objective = Objective(evidence, channels=channels)
    refuse_contradictions(objective)
    return np.ascontiguousarray(posterior_given(evidence, channels, scores, state.judgement, objective).T)


def _texts(state: FitState, X: Any, source: str) -> Any:
    """The columns that the keywords were matched in: by name, or else the model's columns of text."""
    frame = pd.DataFrame(None if X is None or sparse.issparse(X) else X)
    named = state.sources[source].numbers["columns"]
    if named and set(named) <= set(frame.columns):
        return frame[named]
    texts = [j for j, kind in enumerate(state.encoder.kinds) if kind == "text"]
    texts = texts or [j for j, kind in enumerate(state.encoder.kinds) if kind == "category"]
    if not texts or not frame.size:
        raise DimlyError(
            f"The keywords {shown(source)} need the texts, and X has none. Add the column, or add dimly.keywords to y."
        )
    return state.encoder.in_training_order(frame).iloc[:, texts]
