"""Evidence about new rows, read as a fit read its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from scipy import sparse

from dimly.arrays import Label
from dimly.errors import DimlyError, shown
from dimly.features.encoder import Encoder
from dimly.kinds.keywords import matches
from dimly.label_model.recall import recall
from dimly.supervision.classes import Vocabulary
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import PseudoLabels
from dimly.supervision.source import Channels, Learnt, Source


def recognised(
    evidence: Evidence, known: Mapping[str, Learnt], classes: Sequence[Label], encoder: Encoder, X: Any
) -> tuple[Evidence, Channels]:
    """A source that the fit knew by another name is recognised by its voters. The fit's keywords are matched again."""
    pools = [name for name, one in known.items() if one.voters not in ([], [None])]
    sources: list[Source] = []
    for source in filter(len, evidence.observed):
        free = [name for name in pools if all(name != one.name for one in (*evidence.sources, *sources))]
        common = {name: len(set(source.voters).intersection(known[name].voters)) for name in free}
        alike = [
            name
            for name in free
            if common[name] or isinstance(source, PseudoLabels) == ("answer_weights" in known[name].numbers)
        ]
        alike = [name for name in alike if common[name] or "phrases" not in known[name].numbers]
        is_new = source.name not in known and None not in source.voters and alike
        sources.append(replace(source, name=max(alike, key=common.__getitem__)) if is_new else source)
    for name, learnt in known.items():
        if "phrases" in learnt.numbers and all(name != source.name for source in sources):
            pairs = zip(evidence.classes, classes, strict=True)
            spelt = {own: label for label, own in pairs}
            phrases = [(spelt[label], phrase) for label, phrase in learnt.numbers["phrases"]]
            found = matches(
                _texts(encoder, X, name, learnt.numbers.get("columns", [])), phrases, Vocabulary(name, None)
            )
            sources.append(replace(found, name=name).aligned(evidence.classes))
    return recall(known, evidence.with_sources(sources))


def _texts(encoder: Encoder, X: Any, source: str, named: list[str]) -> Any:
    """The columns that the keywords were matched in: by name, or else the model's columns of text."""
    frame = pd.DataFrame(None if X is None or sparse.issparse(X) else X)
    if named and set(named) <= set(frame.columns):
        return frame[named]
    texts = [j for j, kind in enumerate(encoder.kinds) if kind == "text"]
    texts = texts or [j for j, kind in enumerate(encoder.kinds) if kind == "category"]
    if not texts or not frame.size:
        raise DimlyError(
            f"The keywords {shown(source)} need the texts, and X has none. Add the column, or add dimly.keywords to y."
        )
    return encoder.in_training_order(frame).iloc[:, texts]
